"""Stock PyTorch's code and settings, with `sgt.accelerate` or the layers and optimizers of `sgt`."""

from dataclasses import replace
from importlib import import_module
from typing import Any

import torch

from bench.engines import pytorch, torch_loops
from bench.harness.trial import Trial
from bench.workloads.loops import Loop
from bench.workloads.steps import StepBatch, TableStep
from bench.workloads.training import Dlrm

VERSION = pytorch.VERSION


def library() -> Any:
    """Import `sgt`, and run the kernels on PyTorch's threads, as in a user's program.

    The library declines in a forked process, as each case's is. Here it is safe: the parent ran no threads.
    """
    sgt = import_module("sparse_grad.torch")
    import_module("rowtensor._kernels").join_openmp_team()
    return sgt


def step(work: TableStep, batches: list[StepBatch]) -> Trial:
    """A step with our classes in place of PyTorch's."""
    sgt = library()
    return pytorch.step(work, batches, sgt, sgt.optim)


def dlrm(work: Dlrm, batches: list[Any]) -> Trial:
    """The stock model after `convert`, with one optimizer for all of it."""
    sgt, model = library(), pytorch.DlrmModel(work)
    sgt.convert(model)
    optimizer = sgt.optim.AdamW if work.optimizer == "adamw" else sgt.optim.Adagrad
    return pytorch.train_dlrm(work, batches, model, optimizer(model.parameters(), lr=work.lr, eps=work.eps))


def loop(work: Loop, batches: list[Any], accelerate: bool = False, lazy: bool = False) -> Trial:
    """The one line on top of `fused=True`, or else `convert` and our optimizer. `state_dict` flushes."""
    sgt, model = library(), torch_loops.model_of(work)
    if accelerate:
        stock = getattr(torch.optim, work.optimizer)(model.parameters(), fused=True, **work.settings)
        optimizer = sgt.accelerate(model, stock)
    else:
        sgt.convert(model)
        mode = {} if work.is_sparse else {"lazy" if lazy else "deferred": True}
        optimizer = getattr(sgt.optim, work.optimizer)(model.parameters(), **work.settings, **mode)
    return replace(torch_loops.train(work, batches, model, optimizer, lazy), flush=model.state_dict)
