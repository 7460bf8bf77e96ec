"""The limit on a wait for other ranks, and a watchdog for the waits inside MPI that can't be polled.

MPI_Init and MPI_Finalize hold the GIL, so the watchdog is a process. It runs this file as a script.
"""

import math
import os
import select
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_VARIABLE = "ROWTENSOR_MPI_TIMEOUT"
_LONGEST_SELECT_SECONDS = 10**8


def timeout_seconds() -> float:
    """Return how long a rank may wait for others: for ever, unless the user has set a limit."""
    text = os.environ.get(_VARIABLE, "").strip()
    with suppress(ValueError):
        if (seconds := float(text or "inf")) > 0:
            return seconds
    raise ValueError(f"{_VARIABLE} must be a positive number of seconds, or unset for no limit, got {text!r}")


def waited_too_long(seconds: float, awaited: str) -> str:
    """Return the reason for which a rank ends the job."""
    return f"waited for {awaited} longer than {_VARIABLE}={seconds:g} seconds"


@contextmanager
def watchdog(awaited: str) -> Iterator[None]:
    """Kill this process, for which its launcher ends the job, if the block outlasts the timeout."""
    started = start_watchdog(awaited)
    try:
        yield
    finally:
        if started is not None:
            pid, pipe = started
            with suppress(BrokenPipeError, ChildProcessError):
                os.write(pipe, b"done")  # closing wouldn't do if a forked child held the pipe too
                os.waitpid(pid, 0)
            os.close(pipe)


def start_watchdog(awaited: str) -> tuple[int, int] | None:
    """Give this process the timeout to end, or to write to a pipe. Return the watchdog's id and that pipe."""
    seconds = timeout_seconds()
    if seconds == math.inf:
        return None
    read_end, write_end = os.pipe()
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(seconds), awaited]
    pid = os.posix_spawn(command[0], command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, read_end, 0)])
    os.close(read_end)
    return pid, write_end


def _watch(parent: int, seconds: float, awaited: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer
    released, _, _ = select.select([sys.stdin], [], [], min(seconds, _LONGEST_SELECT_SECONDS))
    if not released and os.getppid() == parent:
        try:
            print(f"a rank {waited_too_long(seconds, awaited)}; ending the job", file=sys.stderr, flush=True)
            select.select([], [], [], 0.3)  # for the launcher to forward that
        finally:
            os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3])
