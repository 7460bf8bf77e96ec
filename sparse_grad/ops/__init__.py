"""Differentiable functions that NumPy lacks. Importing this package gives NumPy's own their rules."""

from . import _arithmetic, _shape, _sums  # noqa: F401

__all__: list[str] = []
