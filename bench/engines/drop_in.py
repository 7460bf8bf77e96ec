"""Stock PyTorch's code and settings, with the layers and optimizers of `sparse_grad.torch`."""

from importlib import import_module
from typing import Any

from bench.engines import pytorch
from bench.trial import Trial
from bench.workloads import Dlrm, Step, StepBatch

VERSION = pytorch.VERSION


def _drop_ins() -> Any:
    """Import them in the case's own process: if its parent had, they would not use PyTorch's threads."""
    return import_module("sparse_grad.torch")


def step(work: Step, batches: list[StepBatch]) -> Trial:
    """A step with our classes in place of PyTorch's."""
    sgt = _drop_ins()
    return pytorch.step(work, batches, sgt, sgt.optim)


def dlrm(work: Dlrm, batches: list[Any]) -> Trial:
    """The stock model after `convert`, with one optimizer for all of it."""
    sgt, model = _drop_ins(), pytorch.DlrmModel(work)
    sgt.convert(model)
    optimizer = sgt.optim.AdamW if work.optimizer == "adamw" else sgt.optim.Adagrad
    return pytorch.train_dlrm(work, batches, model, optimizer(model.parameters(), lr=work.lr, eps=work.eps))
