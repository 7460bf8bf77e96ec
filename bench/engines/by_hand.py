"""NumPy with no tape: the backward pass is written out, in place wherever it can be."""

from typing import Any

import numpy as np

from bench.harness.machine import blas
from bench.harness.trial import Trial, training_result
from bench.workloads import LR
from bench.workloads.training import Mlp, dense_weights

VERSION = blas()


def mlp(work: Mlp, batches: list[Any]) -> Trial:
    """An SGD step, without the gradient of the input."""
    weights = dense_weights(work.sizes)
    biases = [np.zeros(size, np.float32) for size in work.sizes[1:]]

    def run(number: int) -> np.ndarray:
        x, target = batches[number]
        inputs = []
        for layer, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
            inputs.append(np.maximum(x, 0, out=x) if layer else x)
            x = x @ weight
            x += bias
        error = x - target
        dout = error * (2 / error.size)
        for layer in reversed(range(len(weights))):
            x = inputs.pop()
            dweight, dbias = x.T @ dout, dout.sum(axis=0)
            if layer:
                dout = dout @ weights[layer].T
                dout *= x > 0
            dweight *= LR
            weights[layer] -= dweight
            biases[layer] -= LR * dbias
        return np.mean(error * error)

    return Trial({"": run}, training_result(3, weight=lambda: weights[0]))
