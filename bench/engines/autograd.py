"""HIPS autograd, the reference for a tape over NumPy."""

from functools import partial
from importlib.metadata import version

import autograd
import autograd.numpy
import numpy as np

from bench.harness.trial import Trial, training_result
from bench.workloads.training import Chain

VERSION = f"autograd {version('autograd')}"


def chain(work: Chain, batches: list[np.ndarray]) -> Trial:
    """The gradient of the chain."""
    gradient = autograd.grad(partial(work.loss, autograd.numpy))
    return Trial({"": lambda number: gradient(batches[number])}, training_result(1))
