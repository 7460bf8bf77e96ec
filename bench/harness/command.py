"""The output, the time and the peak memory of a whole process.

A process's peak counts from that of its parent. So the parent is this file, run as a small script.
"""

import json
import resource
import subprocess
import sys
import time
from typing import NamedTuple


class Finished(NamedTuple):
    """A process's standard output, its "seconds", and its "peak bytes" of resident memory."""

    output: str
    figures: dict[str, float]


def run_module(module: str, *arguments: object) -> Finished:
    """Run `python -m MODULE ARGUMENTS`. A failure is a RuntimeError, with what the process said."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run([sys.executable, "-I", __file__, *command], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} ended with status {done.returncode}:\n{done.stderr}")
    return Finished(*json.loads(done.stdout))


def _main(command: list[str]) -> int:
    start = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps([done.stdout, {"seconds": seconds, "peak bytes": peak}]))
    return done.returncode if done.returncode >= 0 else 128 - done.returncode


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
