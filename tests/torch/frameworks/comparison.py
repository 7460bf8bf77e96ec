"""Training a framework's model twice from one seed, in float64, with `enable` and without.

A framework is a module here with `MODELS`, and `train(name)`, which returns the model and its outputs.
Its `VARIANTS`, if any, give other settings for some of the models.
"""

import contextlib
import io
import os
import tempfile
from typing import NamedTuple
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import sparse_grad.torch as sgt
from tests.torch.frameworks import float64

TOLERANCE = 1e-10  # a single step moves a weight by about 1e-3
NOISE_FACTOR = 10  # how much further apart than two stock runs we may be
LARGEST_NOISE = 1e-8  # stock runs that are further apart than this prove nothing


class Run(NamedTuple):
    values: dict[str, torch.Tensor]  # the state dict, the losses and the predictions
    report: dict[str, str]


@float64.by_default()
@mock.patch("sparse_grad.torch._backend.cpu._LEAST_SIZE", 50)  # these tables are too small to gain
def run(train, enabled=False):
    torch.manual_seed(0)
    with scratch_folder(), silence(), sgt.enable() if enabled else contextlib.nullcontext():
        model, outputs = train()
        report = sgt.report() if enabled else {}  # first, since reading the weights is a pass over them
        values = {name: tensor.to_dense().clone() for name, tensor in model.state_dict().items()}
    assert {parameter.dtype for parameter in model.parameters()} <= {torch.float64}
    for name, series in outputs.items():
        values |= {
            f"{name}[{n}]": torch.as_tensor(item, dtype=torch.float64) for n, item in enumerate(series)
        }
    return Run(values, report)


def gaps(first, second):
    """The largest difference in each value, relative for numbers above 1. NaN counts as infinitely far."""
    assert first.values.keys() == second.values.keys()

    def gap(a, b):
        distance = ((a - b).abs() / (1 + a.abs())).nan_to_num(torch.inf, torch.inf)
        return distance.masked_fill(a == b, 0).max().item() if a.numel() else 0.0

    return {name: gap(value.double(), second.values[name].double()) for name, value in first.values.items()}


def differences(train, stock, enabled):
    """The gaps that rounding doesn't explain.

    Adam magnifies a gradient that is nothing but rounding errors, such as a bias has before a batch norm. So
    a gap above the tolerance is held against that between PyTorch's own two kernels for the optimizer.
    """
    large = {name: gap for name, gap in gaps(stock, enabled).items() if gap > TOLERANCE}
    if not large:
        return {}
    with other_kernel():
        noise = gaps(stock, run(train))
    return {name: gap for name, gap in large.items() if gap > NOISE_FACTOR * min(noise[name], LARGEST_NOISE)}


def other_kernel():
    """While this lasts, optimizers are fused unless they were asked to be."""

    def switch(optimizer, *_):
        for group in optimizer.param_groups:
            group["fused"] = not optimizer.defaults["fused"]

    return register_optimizer_step_pre_hook(switch)


@contextlib.contextmanager
def scratch_folder():
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(before)


@contextlib.contextmanager
def silence():
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield
