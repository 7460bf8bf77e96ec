"""Train a model in two stages: rank 0 holds the embedding table, and rank 1 the dense layers.

    mpiexec -n 2 python examples/pipeline.py

Rank 0 sends each micro-batch on and starts the next, while rank 1 works on it. The gradient of `recv` is a
`send` back, so the backward pass needs no code of its own. A plain `python` run does both stages in turn,
with the same result.
"""

import numpy as np

import sparse_grad as sg
from sparse_grad import distributed as dist

N_WORDS, DIM, MICRO_BATCHES = 200, 16, 4


def main():
    if dist.size() > 2:
        raise SystemExit(f"there are two stages, but {dist.size()} ranks")
    first, last = 0, dist.size() - 1
    if dist.rank() == first:
        words = sg.nn.EmbeddingBag(N_WORDS, DIM, init=0.1, seed=0)
        table_optimizer = sg.optim.Adagrad(words.parameters(), lr=0.1)
    if dist.rank() == last:
        head = sg.nn.MLP([DIM, 32, 1], seed=1)
        head_step = sg.TrainStep(
            lambda targets: np.mean((head(dist.recv(first))[:, 0] - targets) ** 2),
            sg.optim.Adam(head.parameters(), lr=0.01),
        )

    rng = np.random.default_rng(0)
    sentiment = rng.standard_normal(N_WORDS)
    for number in range(1, 101):
        sentences = rng.integers(N_WORDS, size=(MICRO_BATCHES, 64, 5))
        if dist.rank() == first:
            pullbacks = [
                sg.vjp(lambda ids: dist.send(words(ids), last), ids, wrt=words)[1] for ids in sentences
            ]
        if dist.rank() == last:
            result = head_step.accumulate([(sentiment[ids].mean(axis=1),) for ids in sentences])
            if number % 20 == 0:
                print(f"step {number}: loss {result.loss:.5f}")
        if dist.rank() == first:
            # `send` has no result whose gradient to pass in: each pullback waits for that of the next stage.
            gradients = [pullback(None)[0] for pullback in pullbacks]
            table_optimizer.step([sum(gradients[1:], gradients[0])])


if __name__ == "__main__":
    main()
