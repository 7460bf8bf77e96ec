"""Double precision for code that asks for single precision by name."""

import contextlib
import types
from unittest import mock

import torch


@contextlib.contextmanager
def by_default():
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextlib.contextmanager
def for_float():
    with (
        mock.patch("torch.Tensor.float", torch.Tensor.double),
        mock.patch("torch.FloatTensor", torch.DoubleTensor),
        mock.patch("torch.sparse.FloatTensor", torch.sparse.DoubleTensor),
    ):
        yield


def in_module(name):
    """Only that module sees other dtypes under these names, since we read them too."""
    doubled = {"float": torch.double, "float32": torch.double, "cfloat": torch.cdouble}
    return mock.patch(f"{name}.torch", types.SimpleNamespace(**vars(torch) | doubled))
