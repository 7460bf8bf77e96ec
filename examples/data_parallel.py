"""Train a matrix factorisation on several processes, each taking its share of every batch.

    mpiexec -n 2 python examples/data_parallel.py [--sharded] [--checkpoint FILE]

Every rank holds both tables or, with --sharded, its share of their rows. Either way the result is that of a
plain `python` run.
"""

import argparse

import numpy as np

import sparse_grad as sg
from sparse_grad import distributed as dist

N_USERS, N_ITEMS, DIM = 300, 200, 8


class Factorisation(sg.nn.Module):
    def __init__(self, table):
        self.users = table(N_USERS, DIM, init=0.1, seed=0)
        self.items = table(N_ITEMS, DIM, init=0.1, seed=1)
        self.offset = sg.Parameter(np.zeros((), np.float32))

    def forward(self, users, items, ratings):
        predicted = self.offset + (self.users(users) * self.items(items)).sum(axis=1)
        return np.mean((predicted - ratings) ** 2)


def batches(steps, size=1000):
    """Made-up ratings. All ranks draw the same ones."""
    rng = np.random.default_rng(0)
    tastes, traits = rng.standard_normal((N_USERS, 2)), rng.standard_normal((N_ITEMS, 2))
    for _ in range(steps):
        users, items = rng.integers(N_USERS, size=size), rng.integers(N_ITEMS, size=size)
        yield users, items, (3 + (tastes[users] * traits[items]).sum(axis=1)).astype(np.float32)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sharded", action="store_true", help="divide the tables among the ranks")
    parser.add_argument("--checkpoint", help="save the model and the optimizer to this file")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()

    model = Factorisation(dist.ShardedEmbedding if options.sharded else sg.nn.Embedding)
    optimizer = sg.optim.Adam(model.parameters(), lr=0.1)
    step = sg.TrainStep(sg.fuse(model), optimizer, clip_norm=1.0, reducer=dist.GradReducer())
    for number, batch in enumerate(batches(options.steps), 1):
        result = step(*map(dist.shard, batch))
        if dist.rank() == 0 and number % 20 == 0:
            print(f"step {number}: loss {result.loss:.5f}")
    if options.checkpoint:
        dist.save(options.checkpoint, model=model, optimizer=optimizer, step=step)


if __name__ == "__main__":
    main()
