"""Stock PyTorch's code and settings, with the layers and optimizers of `sparse_grad.torch`."""

from typing import Any

import sparse_grad.torch as sgt
from bench.engines import pytorch
from bench.trial import Trial
from bench.workloads import Dlrm, Step, StepBatch

VERSION = pytorch.VERSION


def step(work: Step, batches: list[StepBatch]) -> Trial:
    """A step with our classes in place of PyTorch's."""
    return pytorch.step(work, batches, sgt, sgt.optim)


def dlrm(work: Dlrm, batches: list[Any]) -> Trial:
    """The stock model after `convert`, with one optimizer for all of it."""
    model = pytorch.DlrmModel(work)
    sgt.convert(model)
    optimizer = sgt.optim.AdamW if work.optimizer == "adamw" else sgt.optim.Adagrad
    return pytorch.train_dlrm(work, batches, model, optimizer(model.parameters(), lr=work.lr, eps=work.eps))
