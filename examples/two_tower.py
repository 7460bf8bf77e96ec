"""Train a two-tower retrieval model on made-up listening histories.

    python examples/two_tower.py --steps 300 --checkpoint two_tower.safetensors

Stop it and run it again: it goes on from the checkpoint, and ends with the same bits.
"""

import argparse
from pathlib import Path

import numpy as np

import sparse_grad as sg

N_GENRES, ITEMS_PER_GENRE, DIM = 40, 25, 32
N_ITEMS = N_GENRES * ITEMS_PER_GENRE
TEMPERATURE = 0.2
SAVE_EVERY = 50


class TwoTower(sg.nn.Module):
    """One tower pools a user's history, the other looks up a candidate. They share the item table."""

    def __init__(self, seed):
        self.items = sg.nn.Embedding(N_ITEMS, DIM, seed=seed)
        self.history = sg.nn.EmbeddingBag.from_weight(self.items.weight, mode="mean")
        self.dropout = sg.nn.Dropout(0.1, seed=seed + 1)
        self.project = sg.nn.Linear(DIM, DIM, seed=seed + 2)

    def scores(self, history, offsets, candidates):
        users = self.project(self.dropout(self.history(history, offsets)))
        return unit_length(users) @ unit_length(self.items(candidates)).T / TEMPERATURE

    @sg.fuse
    def loss(self, history, offsets, targets):
        """In-batch softmax: the other users' targets serve as negatives."""
        scores = self.scores(history, offsets, targets)
        return sg.losses.softmax_cross_entropy(scores, np.arange(len(scores)))


def unit_length(x):
    return x / np.sqrt((x * x).sum(axis=1, keepdims=True) + 1e-12)


def sample_users(rng, n_users):
    """Each user has played 2 to 11 items, mostly of one genre, and plays one of that genre next."""
    lengths = rng.integers(2, 12, n_users)
    first_of_genre = rng.integers(N_GENRES, size=n_users) * ITEMS_PER_GENRE
    history = np.repeat(first_of_genre, lengths) + rng.integers(ITEMS_PER_GENRE, size=lengths.sum())
    strays = rng.random(len(history)) < 0.1
    history[strays] = rng.integers(N_ITEMS, size=strays.sum())
    targets = first_of_genre + rng.integers(ITEMS_PER_GENRE, size=n_users)
    return history, np.append(0, lengths.cumsum()), targets


def recall(model, k=ITEMS_PER_GENRE):
    """How often a new user's next item is among the top `k` of the whole catalogue."""
    history, offsets, targets = sample_users(np.random.default_rng(12345), 1000)
    model.eval()
    scores = model.scores(history, offsets, np.arange(N_ITEMS))
    model.train()
    top = np.argpartition(-scores, k, axis=1)[:, :k]
    return (top == targets[:, None]).any(axis=1).mean()


def train(steps, checkpoint, seed=0):
    model, rng = TwoTower(seed), np.random.default_rng(seed)
    optimizer = sg.optim.AdamW(model, lr=lambda step: 0.01 * min(1, (step + 1) / 20))
    step = sg.TrainStep(model.loss, optimizer, clip_norm=1.0)
    progress = {"batches": 0}
    run = {"model": model, "optimizer": optimizer, "step": step, "rng": rng, "progress": progress}
    if checkpoint.exists():
        sg.load(checkpoint, **run)
        print(f"resuming after step {progress['batches']}")

    while progress["batches"] < steps:
        # Histories are ragged, so the micro-batches are made here, not cut from one batch.
        result = step.accumulate([sample_users(rng, 64) for _ in range(2)])
        progress["batches"] += 1
        if progress["batches"] % SAVE_EVERY == 0 or progress["batches"] == steps:
            sg.save(checkpoint, **run)
            print(f"step {progress['batches']}: loss {result.loss:.3f}, gradient norm {result.grad_norm:.3f}")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a two-tower retrieval model.")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--checkpoint", type=Path, default=Path("two_tower.safetensors"))
    arguments = parser.parse_args()
    trained = train(arguments.steps, arguments.checkpoint)
    print(f"recall@{ITEMS_PER_GENRE}: {recall(trained):.3f} (by chance: {ITEMS_PER_GENRE / N_ITEMS:.3f})")
