"""TorchScript's entry points. Each skips the test that calls it where it is gone, as in PyTorch 2.16."""

import io

import pytest
import torch


def _function(name):
    if not hasattr(torch.jit, name):
        pytest.skip(f"this PyTorch has no torch.jit.{name}")
    return getattr(torch.jit, name)


def script(module):
    return _function("script")(module)


def trace(module, example):
    return _function("trace")(module, example)


def reloaded(module):
    file = io.BytesIO()
    _function("save")(module, file)
    file.seek(0)
    return _function("load")(file)
