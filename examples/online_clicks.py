"""Train a click model online, in one pass over rows in Criteo's raw format, with no vocabulary.

    python examples/online_clicks.py train.csv --checkpoint clicks.safetensors

The file has a header, a Label, counts I1 to I13 and hex strings C1 to C26, and any cell may be empty. Without
a file, it makes up rows. Stop it and run it again: it goes on from the checkpoint, to the same bits. Give it
tomorrow's file, under any name, and it learns all of that.
"""

import argparse
import csv
import hashlib
import itertools
import math
from pathlib import Path

import numpy as np

import rowtensor as rt
import sparse_grad as sg

COUNTS, CATEGORIES = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
BATCH, DIM, SAVE_EVERY = 128, 8, 50


class ClickModel(sg.nn.Module):
    """A factorization machine. A value gets its rows once it has been seen twice."""

    def __init__(self, max_rows):
        self.factors = sg.nn.KeyedEmbedding(DIM, min_count=2, max_rows=max_rows, seed=0)
        self.weights = sg.nn.KeyedEmbeddingBag(1, min_count=2, max_rows=max_rows, init=0, seed=0)
        self.bias = sg.Parameter(np.zeros(1, np.float32))

    def forward(self, keys):
        v = self.factors(keys)
        pairs = 0.5 * (v.sum(1) ** 2 - (v**2).sum(1)).sum(1)
        return self.bias + self.weights(keys)[:, 0] + pairs

    def loss(self, keys, clicks):
        logits = self(keys)
        return np.mean(np.logaddexp(0, logits) - clicks * logits)


def features(row):
    """One text for each column. It starts with the column's name, so that all can share a table."""
    sizes = [f"{name}={row[name] and int(math.asinh(float(row[name])) * 2)}" for name in COUNTS]
    return sizes + [f"{name}={row[name]}" for name in CATEGORIES]


def read_rows(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        yield from csv.DictReader(file)


def made_up_rows(count=12_000):
    """New values keep arriving, and the first three columns decide the click."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        values = rng.zipf(1.3, len(CATEGORIES)) * 2654435761 % 2**32
        row = dict(zip(CATEGORIES, map("{:08x}".format, values.tolist()), strict=True))
        row |= {name: str(n or "") for name, n in zip(COUNTS, rng.poisson(3, 13).tolist(), strict=True)}
        yield row | {"Label": str(int(rng.logistic() < 2 * np.sum(values[:3] % 3 - 1.0)))}


def as_bytes(row):
    return repr(row).encode()


def unlearned(open_rows, progress):
    """The rows to go on with, and a hash of those before them. Only learned rows are skipped."""
    rows, digest = open_rows(), hashlib.sha256()
    for row in itertools.islice(rows, progress["rows"]):
        digest.update(as_bytes(row))
    if digest.hexdigest() == progress["digest"]:
        return rows, digest
    progress["rows"] = 0
    return open_rows(), hashlib.sha256()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--rows", type=int, help="stop after the batch that reaches this many")
    parser.add_argument("--max-rows", type=int, default=1_000_000, help="of each table")
    options = parser.parse_args()

    model, progress = ClickModel(options.max_rows), {"rows": 0, "digest": ""}
    optimizer = sg.optim.Adagrad(
        [{"params": [model.weights, model.bias]}, {"params": model.factors, "lr": 0.01}], lr=0.05, eps=1e-3
    )
    step = sg.TrainStep(model.loss, optimizer)
    parts = {"model": model, "optimizer": optimizer, "step": step, "progress": progress}
    if options.checkpoint and options.checkpoint.exists():
        sg.load(options.checkpoint, **parts)

    def report():
        # Each batch is scored before it is learned, so this is a loss on unseen rows.
        print(f"{progress['rows']:,} rows, {len(model.factors):,} keys, loss {np.mean(losses):.4f}")
        losses.clear()
        if options.checkpoint:
            sg.save(options.checkpoint, **parts)

    losses = []
    rows, digest = unlearned(lambda: read_rows(options.file) if options.file else made_up_rows(), progress)
    while progress["rows"] < (options.rows or math.inf) and (batch := list(itertools.islice(rows, BATCH))):
        keys = rt.hash_keys([features(row) for row in batch])  # once for both tables
        losses.append(step(keys, np.array([row["Label"] for row in batch], np.float32)).loss)
        digest.update(b"".join(map(as_bytes, batch)))
        progress.update(rows=progress["rows"] + len(batch), digest=digest.hexdigest())
        if len(losses) == SAVE_EVERY:
            report()
    if losses:
        report()


if __name__ == "__main__":
    main()
