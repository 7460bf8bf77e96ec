"""Train a classifier whose weight matrix, and its optimizer state, are divided among the ranks.

    mpiexec -n 2 python examples/sharded_dense.py

The forward pass gathers the matrix. The gradient of `allgather` is a reduce-scatter, so each rank gets the
gradient of its own rows, summed over all ranks' examples. The result is that of a plain `python` run.
"""

import numpy as np

import sparse_grad as sg
from sparse_grad import distributed as dist

N_FEATURES, N_CLASSES = 25, 10


def main():
    rng = np.random.default_rng(0)
    truth = rng.standard_normal((N_FEATURES, N_CLASSES))
    own_rows = sg.Parameter(dist.shard(np.zeros_like(truth)).copy(), placement="sharded")
    bias = sg.Parameter(np.zeros(N_CLASSES))

    def loss(features, labels):
        return sg.losses.softmax_cross_entropy(features @ dist.allgather(own_rows) + bias, labels)

    optimizer = sg.optim.Adam([own_rows, bias], lr=0.1)
    step = sg.TrainStep(loss, optimizer, clip_norm=0.5, reducer=dist.GradReducer())
    for number in range(1, 101):
        features = rng.standard_normal((250, N_FEATURES))
        result = step(dist.shard(features), dist.shard((features @ truth).argmax(axis=1)))
        if dist.rank() == 0 and number % 20 == 0:
            print(f"step {number}: loss {result.loss:.5f}")


if __name__ == "__main__":
    main()
