"""Train LightGCN (He and others, 2020), which smooths embeddings over a graph, on made-up interactions.

python examples/lightgcn.py --steps 100
"""

import argparse

import numpy as np
import scipy.sparse

import sparse_grad as sg

N_USERS, N_GENRES, ITEMS_PER_GENRE, DIM = 1000, 20, 25, 32
N_ITEMS = N_GENRES * ITEMS_PER_GENRE


class LightGCN(sg.nn.Module):
    """Users and items are the nodes of one graph, users first, and each has a row of one table."""

    def __init__(self, users, items, rng, n_layers=3):
        edges = np.ones(len(users), np.float32), (users, N_USERS + items)
        graph = scipy.sparse.csr_array(edges, shape=(N_USERS + N_ITEMS,) * 2)
        graph = graph + graph.T
        scale = scipy.sparse.diags_array(np.maximum(graph.sum(axis=1), 1) ** -0.5)
        self.graph, self.n_layers = scale @ graph @ scale, n_layers
        self.nodes = sg.Parameter(rng.normal(0, 0.1, (N_USERS + N_ITEMS, DIM)).astype(np.float32))

    def forward(self):
        """Return the mean of the table and of its averages over ever wider neighbourhoods."""
        total = layer = self.nodes
        for _ in range(self.n_layers):
            layer = sg.sparse_matmul(self.graph, layer)
            total = total + layer
        return total / (self.n_layers + 1)

    def loss(self, users, liked, others):
        nodes = np.stack([users, N_USERS + liked, N_USERS + others])
        user, positive, negative = self()[nodes]
        penalty = np.square(self.nodes[nodes]).sum() / len(users)
        return sg.losses.bpr(np.vecdot(user, positive), np.vecdot(user, negative)) + 1e-4 * penalty


def sample_interactions(rng, per_user):
    """Each user keeps to one genre, nine times in ten."""
    users = np.repeat(np.arange(N_USERS), per_user)
    genres = np.where(rng.random(len(users)) < 0.9, users % N_GENRES, rng.integers(N_GENRES, size=len(users)))
    return users, genres * ITEMS_PER_GENRE + rng.integers(ITEMS_PER_GENRE, size=len(users))


def recall(model, k=ITEMS_PER_GENRE):
    """How often a user's next item is among the top `k` of the whole catalogue."""
    users, items = sample_interactions(np.random.default_rng(12345), 1)
    nodes = model()
    top = np.argpartition(-nodes[users] @ nodes[N_USERS:].T, k)[:, :k]
    return (top == items[:, None]).any(axis=1).mean()


def train(steps, seed=0):
    rng = np.random.default_rng(seed)
    users, items = sample_interactions(rng, 8)
    model = LightGCN(users, items, rng)
    step = sg.TrainStep(model.loss, sg.optim.Adam(model, lr=0.01))
    for _ in range(steps):
        batch = rng.integers(len(users), size=1024)
        step(users[batch], items[batch], rng.integers(N_ITEMS, size=len(batch)))
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train LightGCN on made-up interactions.")
    parser.add_argument("--steps", type=int, default=100)
    found = recall(train(parser.parse_args().steps))
    print(f"recall@{ITEMS_PER_GENRE}: {found:.3f} (by chance: {ITEMS_PER_GENRE / N_ITEMS:.3f})")
