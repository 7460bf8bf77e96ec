"""Drive a KeyIndex and a dict through the same random calls.

python -m tests.fuzz.key_index --runs 1000 --seed 0
"""

import argparse
import heapq
import pickle

import numpy as np

import rowtensor as rt
from tests.rowtensor.samples import threads

EXTREMES = [0, -1, 1, -(2**63), 2**63 - 1, 2**32, -(2**32)]
SIZES = [0, 1, 2, 5, 63, 64, 65, 300, 4097]


class DictIndex:
    def __init__(self):
        self.rows, self.free = {}, []

    def add(self, keys):
        for key in keys:
            if key not in self.rows:
                self.rows[key] = heapq.heappop(self.free) if self.free else len(self.rows)
        return self.find(keys)

    def find(self, keys):
        return [self.rows.get(key, -1) for key in keys]

    def remove(self, keys):
        gone = self.rows.keys() & keys
        for key in gone:
            heapq.heappush(self.free, self.rows.pop(key))
        return len(gone)


def check_one_run(seed):
    rng = np.random.default_rng(seed)
    count = rng.choice([3, 20, 400, 9000])
    pool = np.concatenate(
        [EXTREMES, rng.integers(-(2**63), 2**63, count), np.arange(count) << rng.integers(50)]
    )
    index, oracle = rt.KeyIndex(), DictIndex()
    for call in rng.choice(["add", "add", "find", "remove", "copy"], 25):
        keys = rng.choice(pool, 2 * rng.choice(SIZES))[:: rng.choice([2, -2])]
        given = [keys, keys.view(np.uint64), keys.astype(">i8"), keys.copy()][rng.integers(4)]
        if call == "copy":
            index = pickle.loads(pickle.dumps(index))
            continue
        with threads(rng.integers(1, 4)):
            assert np.array_equal(getattr(index, call)(given), getattr(oracle, call)(keys.tolist()))
        assert len(index) == len(oracle.rows)
    assert index.keys().tolist() == sorted(oracle.rows, key=oracle.rows.get)
    assert index.find(pool).tolist() == oracle.find(pool.tolist())


def run(runs, seed):
    for number in range(runs):
        try:
            check_one_run([seed, number])
        except Exception as error:
            raise AssertionError(f"run {number} of --seed {seed} failed") from error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    run(**vars(parser.parse_args()))
