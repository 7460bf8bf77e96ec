"""Fourier transforms. The adjoint of a transform is its inverse, with the scale moved to the other side."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sparse_grad.autodiff._authoring import implements, rule_for

from ._support import along

_ADJOINT_NORM: dict[Any, Any] = {
    None: "forward",
    "backward": "forward",
    "forward": "backward",
    "ortho": "ortho",
}


def _fitted(g: Any, length: int, axis: int) -> Any:
    """Undo the cropping or padding of a transform's input, which had `length` entries along `axis`."""
    axis = normalize_axis_index(axis, g.ndim)
    if g.shape[axis] >= length:
        return g[along(axis, slice(length))]
    return np.pad(g, [(0, length - n if i == axis else 0) for i, n in enumerate(g.shape)])


def _complex_rule(inverse: Any) -> Any:
    def rule(out: Any, a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
        length = a.shape[axis]
        return lambda g: _fitted(inverse(g, None, axis, _ADJOINT_NORM[norm]), length, axis)

    return rule


rule_for(np.fft.fft)(_complex_rule(np.fft.ifft))
rule_for(np.fft.ifft)(_complex_rule(np.fft.fft))


def _multiplicities(n: int, spectrum: Any, axis: int) -> np.ndarray:
    """Return how often each frequency of a one-sided `spectrum` occurs in the full one, of length `n`."""
    counts = np.ones(n // 2 + 1, np.float32)
    counts[1 : (n + 1) // 2] = 2
    return counts.reshape(-1, *[1] * (spectrum.ndim - 1 - normalize_axis_index(axis, spectrum.ndim)))


@rule_for(np.fft.rfft)
def _rfft(out: Any, a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
    length = a.shape[axis]
    used = length if n is None else n

    def pullback(g: Any) -> Any:
        signal = np.fft.irfft(g / _multiplicities(used, g, axis), used, axis, _ADJOINT_NORM[norm])
        return _fitted(signal, length, axis)

    return pullback


@rule_for(np.fft.irfft)
def _irfft(out: Any, a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Any:
    length = a.shape[axis]

    def pullback(g: Any) -> Any:
        spectrum = np.fft.rfft(g, None, axis, _ADJOINT_NORM[norm])
        return _fitted(spectrum * _multiplicities(g.shape[axis], g, axis), length, axis)

    return pullback


def _one_axis_at_a_time(on_last: Any, on_others: Any, default_axes: tuple[int, ...] | None) -> Any:
    def transform(a: Any, s: Any = None, axes: Any = default_axes, norm: str | None = None) -> Any:
        if axes is None:
            axes = range(a.ndim) if s is None else range(-len(s), 0)
        if s is None:
            s = [None] * len(axes)
        if len(s) != len(axes):
            raise ValueError(f"s and axes must have one length, got {s} and {axes}")
        functions = [on_last if i == len(axes) - 1 else on_others for i in range(len(axes))]
        steps = [
            (f, a.shape[axis] if n == -1 else n, axis) for f, n, axis in zip(functions, s, axes, strict=True)
        ]
        # A real signal is the input of the first step or the result of the last.
        for function, n, axis in steps if on_last is np.fft.irfft else reversed(steps):
            a = function(a, n, axis, norm)
        return a

    return transform


_TRANSFORMS: list[tuple[Any, ...]] = [
    (np.fft.fft2, np.fft.fftn, np.fft.fft, np.fft.fft),
    (np.fft.ifft2, np.fft.ifftn, np.fft.ifft, np.fft.ifft),
    (np.fft.rfft2, np.fft.rfftn, np.fft.rfft, np.fft.fft),
    (np.fft.irfft2, np.fft.irfftn, np.fft.irfft, np.fft.ifft),
]
for _two_axes, _any_axes, _on_last, _on_others in _TRANSFORMS:
    implements(_two_axes)(_one_axis_at_a_time(_on_last, _on_others, (-2, -1)))
    implements(_any_axes)(_one_axis_at_a_time(_on_last, _on_others, None))


@rule_for(np.fft.fftshift)
def _fftshift(out: Any, x: Any, axes: Any = None) -> Any:
    return lambda g: np.fft.ifftshift(g, axes)


@rule_for(np.fft.ifftshift)
def _ifftshift(out: Any, x: Any, axes: Any = None) -> Any:
    return lambda g: np.fft.fftshift(g, axes)
