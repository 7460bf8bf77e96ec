"""Time sg.save and sg.load with the file in the page cache, and measure the memory that they take.

    python bench/checkpoints.py [--folder DIR] [--against OTHER_CHECKOUT]

Saving waits for the disk; give a folder in memory, such as /dev/shm, to time the processor's share alone.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import sparse_grad as sg

Figures = dict[str, tuple[float, float]]  # by case: milliseconds and MiB

CASES: dict[str, Callable[[], dict[str, Any]]] = {
    "one table of 256 MiB": lambda: {"weight": np.ones((1 << 20, 64), np.float32)},
    "one table of 16 MiB": lambda: {"weight": np.ones((1 << 16, 64), np.float32)},
    "1,000 arrays of 16 KiB": lambda: {str(n): np.ones((64, 64), np.float32) for n in range(1000)},
    "100,000 JSON numbers": lambda: {"losses": np.linspace(0, 1, 100_000).tolist()},
}


def measure(call: Callable[[], None], repeats: int) -> tuple[float, float]:
    """The least milliseconds of `call`, and the most MiB that it allocates."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return 1000 * min(seconds), peak / 2**20


def measure_all(folder: str | None, repeats: int) -> Figures:
    results = {}
    with tempfile.TemporaryDirectory(dir=folder) as directory:
        for case, build in CASES.items():
            part = build()
            for call in (sg.save, sg.load):
                results[f"{call.__name__} {case}"] = measure(
                    partial(call, Path(directory, "run"), part=part), repeats
                )
    return results


def take_turns(other: str | None, rounds: int) -> tuple[Figures, Figures]:
    """The best figures of this checkout and of the other, each turn in a process of its own."""
    ours: Figures = {}
    theirs: Figures = {}
    turns = [(ours, {}), (theirs, {"PYTHONPATH": other})] if other else [(ours, {})]
    for best, environment in turns * rounds:
        output = subprocess.check_output([sys.executable, *sys.argv, "--json"], env=os.environ | environment)
        for case, figures in json.loads(output).items():
            best[case] = min(figures, best.get(case, figures))
    return ours, theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", help="where to write; by default, the temporary folder")
    parser.add_argument("--against", help="a built checkout of another commit, to compare with")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=7, help="how often each checkout has its turn")
    parser.add_argument("--json", action="store_true", help="print this checkout's figures as JSON")
    options = parser.parse_args()
    if options.json:
        print(json.dumps(measure_all(options.folder, options.repeats)))
        return
    ours, theirs = take_turns(options.against, options.rounds)
    for case, (milliseconds, peak) in ours.items():
        line = f"{case:30}{milliseconds:8.1f} ms{peak:6.1f} MiB"
        if theirs:
            line += f"{milliseconds / theirs[case][0]:7.2f} times the other's {theirs[case][0]:.1f} ms"
        print(line)


if __name__ == "__main__":
    main()
