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
_DEFAULT_SECONDS = 1800.0
_LONGEST_SELECT_SECONDS = 10**8
_is_leaving = False


def timeout_seconds() -> float:
    """Return how long a rank may wait for others now."""
    text = os.environ.get(_VARIABLE, "").strip()
    if not text:
        return math.inf if _is_leaving else _DEFAULT_SECONDS
    with suppress(ValueError):
        if (seconds := float(text)) >= 0:
            return seconds or math.inf
    raise ValueError(f"{_VARIABLE} must be a positive number of seconds, or 0 for no limit, got {text!r}")


def start_leaving() -> None:
    """Lift the default limit: a rank that is done may wait for another's long, final evaluation."""
    global _is_leaving
    _is_leaving = True


def waited_too_long(seconds: float, awaited: str) -> str:
    """Return the reason for which a rank ends the job."""
    return f"waited for {awaited} longer than {_VARIABLE}={seconds:g} seconds (0 is no limit)"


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
