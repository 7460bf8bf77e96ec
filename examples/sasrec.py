"""Train SASRec (Kang and McAuley, 2018), which predicts the next item of a sequence, on made-up sessions.

python examples/sasrec.py --steps 200
"""

import argparse

import numpy as np

import sparse_grad as sg

N_ITEMS, LENGTH, DIM, HEADS = 200, 12, 32, 2
PADDING = 0  # items count from 1


class Block(sg.nn.Module):
    """Causal self-attention, then a feed-forward network, each added to its input."""

    def __init__(self, rng):
        self.before_attention, self.before_network = sg.nn.LayerNorm(DIM), sg.nn.LayerNorm(DIM)
        self.split, self.merge = sg.nn.Linear(DIM, 3 * DIM, seed=rng), sg.nn.Linear(DIM, DIM, seed=rng)
        self.network = sg.nn.MLP([DIM, DIM, DIM], activation=sg.ops.gelu, seed=rng)

    def forward(self, x, is_item):
        heads = self.split(self.before_attention(x)).reshape(len(x), LENGTH, 3, HEADS, -1)
        query, key, value = heads.transpose(2, 0, 3, 1, 4)  # each (session, head, position, feature)
        mixed = sg.ops.attention(query, key, value, mask=is_item[:, None, None, :], causal=True)
        x = x + self.merge(mixed.swapaxes(1, 2).reshape(x.shape))
        return x + self.network(self.before_network(x))


class SASRec(sg.nn.Module):
    """One table embeds both the items seen and the candidates."""

    def __init__(self, rng, n_blocks=1):
        self.items = sg.nn.Embedding(N_ITEMS + 1, DIM, padding_idx=PADDING, seed=rng)
        self.positions = sg.Parameter(rng.normal(0, 0.1, (LENGTH, DIM)).astype(np.float32))
        self.blocks = [Block(rng) for _ in range(n_blocks)]
        self.norm = sg.nn.LayerNorm(DIM)

    def forward(self, sessions):
        """Return, for each position, a vector that sums up the session so far."""
        x = self.items(sessions) + self.positions
        for block in self.blocks:
            x = block(x, sessions != PADDING)
        return self.norm(x)

    def loss(self, sessions, targets, negatives):
        """At each position, a softmax over the next item and negatives that the batch shares."""
        is_item = sessions != PADDING
        states, targets = self(sessions)[is_item], targets[is_item]
        wanted = (states * self.items(targets)).sum(axis=1, keepdims=True)
        others = np.where(negatives == targets[:, None], -np.inf, states @ self.items(negatives).T)
        return -sg.ops.log_softmax(np.hstack([wanted, others]))[:, 0].mean()


def sample_sessions(rng, count):
    """Sessions, padded on the left, and each position's next item.

    A viewer takes turns between two series, so the next item follows from the last but one.
    """
    steps = np.arange(LENGTH + 1)
    items = (rng.integers(N_ITEMS, size=(count, 2))[:, steps % 2] + steps // 2) % N_ITEMS + 1
    items[steps < rng.integers(LENGTH - 2, size=(count, 1))] = PADDING
    return items[:, :-1], items[:, 1:]


def hit_rate(model, k=10):
    """How often the next item of a new session is among the top `k` of the whole catalogue."""
    sessions, targets = sample_sessions(np.random.default_rng(12345), 500)
    catalogue = np.arange(1, N_ITEMS + 1)
    scores = model(sessions)[:, -1] @ model.items(catalogue).T
    return (catalogue[np.argpartition(-scores, k)[:, :k]] == targets[:, -1:]).any(axis=1).mean()


def train(steps, seed=0):
    rng = np.random.default_rng(seed)
    model = SASRec(rng)
    step = sg.TrainStep(model.loss, sg.optim.Adam(model, lr=0.01))
    for _ in range(steps):
        step(*sample_sessions(rng, 64), rng.integers(1, N_ITEMS + 1, 32))
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train SASRec on made-up sessions.")
    parser.add_argument("--steps", type=int, default=200)
    print(f"hit rate@10: {hit_rate(train(parser.parse_args().steps)):.3f} (by chance: {10 / N_ITEMS:.3f})")
