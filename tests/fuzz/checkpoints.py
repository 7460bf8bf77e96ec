"""Fuzz sg.load with damaged files: `python -m tests.fuzz.checkpoints --calls N --seed S`.

A file must be refused with CheckpointError, every part left as it was, or load what was saved. Half of the
files lack checksums, as older ones do, so that the damage reaches the other checks. Such a file, if it is not
refused, must load the very bytes that the safetensors library finds in it.
"""

import argparse
import json
import random
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import safetensors

import sparse_grad as sg
from tests.train.runs import frozen, new_run, train
from tests.train.stored import joined, split, without_checksums

HOSTILE = [
    *(
        None,
        True,
        -1,
        0,
        1,
        2,
        7,
        2**31,
        2**63 - 1,
        2**64,
        10**400,
        -(2**63),
        0.5,
        float("nan"),
        float("inf"),
    ),
    *("", "F32", "U8", "BOOL", "F8_E4M3", "O", "<U0", "<U99999999999", "<M8[x]", "|S4", "model", "\ud800"),
    *([], [0], [-1, -1], [2**40, 2**40], [0, 2**62], [1] * 70, [[]], {}, {"a": None}),
]


def new_parts(seed):
    rng = np.random.Generator(np.random.MT19937(seed))
    fields = sg.nn.EmbeddingCollection([2, 600], 2, seed=seed)
    return train(new_run(seed), 2) | {"twister": rng, "fields": fields}


def mutate_tree(tree, rng):
    """Change one place, at any depth, in parsed JSON."""
    while tree:
        key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
        value, draw = tree[key], rng.random()
        if isinstance(value, dict | list) and value and draw < 0.85:
            tree = value
            continue
        action = rng.randrange(8)
        if action == 0:
            del tree[key]
        elif action == 1 and isinstance(tree, dict):
            tree[f"{key}x"] = value
        elif action < 4 and type(value) is int:
            tree[key] += rng.choice([-8, -1, 1, 4])
        else:
            tree[key] = rng.choice(HOSTILE)
        return


def mutate(data, rng):
    length = int.from_bytes(data[:8], "little")
    action = rng.randrange(10)
    if action == 0:
        return data[: rng.randrange(len(data))] + rng.randbytes(rng.choice([0, 0, 1, 64]))
    if action == 1:
        claimed = rng.choice([0, 1, length - 1, length + 1, len(data), rng.getrandbits(rng.randint(1, 64))])
        return claimed.to_bytes(8, "little") + data[8:]
    if action < 4:
        damaged = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(rng.choice([8 + length, len(data)]))] ^= 1 << rng.randrange(8)
        return bytes(damaged)
    header, arrays = split(data)
    if action < 6:
        mutate_tree(header, rng)
    else:
        key = rng.choice(
            [key for key in ("parts", "parts", "arrays", "checksums") if key in header["__metadata__"]]
        )
        tree = json.loads(header["__metadata__"][key])
        mutate_tree(tree, rng)
        header["__metadata__"][key] = json.dumps(tree, separators=(",", ":"))
    return joined(header, arrays)


def check_loaded(data, parts):
    # The library is stricter about metadata, which it has no need of here.
    header, arrays = split(data)
    del header["__metadata__"]
    tensors = dict(safetensors.deserialize(joined(header, arrays)))
    for part in ("model", "optimizer", "fields"):
        for key, array in parts[part].state_dict().items():
            if isinstance(array, np.ndarray):
                assert array.tobytes() == tensors[f"{part}.{key}"]["data"], f"{part}.{key} is wrong"
    parts["twister"].random()


def fuzz(calls, seed):
    """Return how many files were loaded and how many refused."""
    outcomes = Counter()
    parts = new_parts(0)
    with tempfile.TemporaryDirectory() as directory:
        path, pristine = Path(directory, "damaged"), Path(directory, "pristine")
        saved = new_parts(1) | {"meta": {"ids": np.array(["a", "bc"]), "more": [np.ones((0, 2), complex), 1]}}
        sg.save(path, **saved)
        sg.save(pristine, **parts)
        original, before = path.read_bytes(), frozen(parts)
        for call in range(calls):
            rng = random.Random(f"{seed}/{call}")
            guarded = rng.random() < 0.5
            path.write_bytes(data := mutate(original if guarded else without_checksums(original), rng))
            meta = {}
            try:
                try:
                    sg.load(path, grow=rng.random() < 0.5, meta=meta, **parts)
                except sg.CheckpointError:
                    assert (frozen(parts), meta) == (before, {}), "a refused file changed something"
                    outcomes["refused"] += 1
                else:
                    if guarded:
                        assert frozen(parts | {"meta": meta}) == frozen(saved), "damage went unnoticed"
                    check_loaded(data, parts)
                    outcomes["loaded"] += 1
                    sg.load(pristine, **parts)
            except Exception as error:
                raise AssertionError(f"call {call} of seed {seed} failed") from error
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(dict(fuzz(arguments.calls, arguments.seed)))
