"""Measure a keyed table's memory for each key, and a long stream of new keys through `max_rows`.

python -m bench.keyed_memory [--quick]
"""

import argparse
import time

import numpy as np

import sparse_grad as sg
from bench import memory
from bench.keyed import keys_of


class Run:
    """Adagrad steps on keys that are all new."""

    def __init__(self, width: int, size: int, max_rows: int | None = None) -> None:
        self.table = sg.nn.KeyedEmbedding(width, max_rows=max_rows, seed=0)
        self.optimizer = sg.optim.Adagrad(self.table)
        self.dout, self.seen = np.ones((size, width), np.float32), 0
        self.dout.flags.writeable = False  # so that it is not copied

    def advance_to(self, total: int) -> float:
        """Return the mean seconds of a step."""
        size, seconds = len(self.dout), []
        while self.seen < total:
            keys = keys_of(np.arange(self.seen, self.seen + size))
            start = time.perf_counter()
            _, pullback = sg.vjp(self.table, keys, wrt=self.optimizer.params)
            self.optimizer.step(pullback(self.dout))
            seconds.append(time.perf_counter() - start)
            self.seen += size
        return float(np.mean(seconds))


def resident() -> int:
    memory.restart_peak()
    return memory.peak() or 0


def bytes_per_key(keys: int, size: int, width: int = 16) -> None:
    run = Run(width, size)
    before = resident()
    run.advance_to(keys)
    peak, held, own = memory.peak() or 0, resident(), 2 * 4 * width
    kept, most = ((total - before) / run.seen - own for total in (held, peak))
    print(f"{run.seen:,} keys: {kept:.1f} bytes a key beyond its row and state, and {most:.1f} at the peak")


def stream(keys: int, max_rows: int, size: int, width: int = 64) -> None:
    run = Run(width, size, max_rows)
    for tenth in range(1, 11):
        seconds = run.advance_to(keys * tenth // 10)
        figures = f"{1e3 * seconds:7.2f} ms a step{resident() / 1e6:7.0f} MB"
        print(f"{run.seen:>12,} keys through {max_rows:,} rows{figures}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.keyed_memory", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes: measures nothing of use")
    shrink = 1000 if parser.parse_args().quick else 1
    bytes_per_key(20_000_000 // shrink, 65_536 // shrink)
    stream(100_000_000 // shrink, 1_000_000 // shrink, 65_536 // shrink)


if __name__ == "__main__":
    main()
