"""Dense layers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rowtensor.lowlevel import as_int, dtypes
from sparse_grad.autodiff import Parameter
from sparse_grad.autodiff._authoring import resolve
from sparse_grad.ops import relu
from sparse_grad.ops._affine import affine
from sparse_grad.ops._shape import as_operand
from sparse_grad.ops._support import as_floating, as_inexact, masked, narrow, widen

from ._init import Seed
from ._module import Module


def _floating_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    dtype = dtypes.as_dtype(dtype)
    if not dtypes.is_floating(dtype):
        raise TypeError(f"dtype must be floating, got {dtype}")
    return dtype


def _generator(seed: Seed) -> np.random.Generator:
    is_ready = seed is None or isinstance(seed, np.random.Generator)
    return np.random.default_rng(seed if is_ready else as_int(seed, "seed", minimum=0))


def _check_width(x: Any, width: int) -> None:
    if x.shape[-1:] != (width,):
        raise ValueError(f"x must have shape (..., {width}), got {x.shape}")


class Linear(Module):
    """The layer ``x @ weight + bias``, on the last axis of `x`.

    `weight` has shape (n_in, n_out), the transpose of PyTorch's. As there, it and `bias` start uniform
    within ``±1 / sqrt(n_in)``. With ``bias=False`` the attribute `bias` is None.
    """

    def __init__(
        self, n_in: int, n_out: int, *, bias: bool = True, dtype: DTypeLike = np.float32, seed: Seed = None
    ) -> None:
        n_in, n_out = as_int(n_in, "n_in", minimum=1), as_int(n_out, "n_out", minimum=1)
        dtype, rng, bound = _floating_dtype(dtype), _generator(seed), 1 / math.sqrt(n_in)
        self.weight = Parameter(dtypes.cast(rng.uniform(-bound, bound, (n_in, n_out)), dtype))
        self.bias = Parameter(dtypes.cast(rng.uniform(-bound, bound, n_out), dtype)) if bias else None

    def forward(self, x: Any) -> Any:
        """Map `x` of shape (..., n_in) to (..., n_out)."""
        return self._apply(x, rectify=False)

    def _apply(self, x: Any, rectify: bool) -> Any:
        x, weight = as_operand(x), resolve(self.weight)
        _check_width(x, len(weight))
        return affine(x, weight, resolve(self.bias), rectify)


class MLP(Module):
    """`Linear` layers of the given `sizes`, from the input's to the result's, in the list `layers`.

    `activation` follows each layer but the last, which gets `final_activation`. None means no activation.
    """

    def __init__(
        self,
        sizes: Iterable[int],
        *,
        activation: Callable[[Any], Any] | None = relu,
        final_activation: Callable[[Any], Any] | None = None,
        dtype: DTypeLike = np.float32,
        seed: Seed = None,
    ) -> None:
        sizes = [as_int(size, "sizes", minimum=1) for size in sizes]
        if len(sizes) < 2:
            raise ValueError(f"sizes must hold at least the input's and the result's, got {sizes}")
        for name, function in (("activation", activation), ("final_activation", final_activation)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, such as np.tanh, or None; got {function!r}")
        rng = _generator(seed)
        self.layers = [
            Linear(n_in, n_out, dtype=dtype, seed=rng) for n_in, n_out in itertools.pairwise(sizes)
        ]
        self.activation = activation
        self.final_activation = final_activation

    def forward(self, x: Any) -> Any:
        """Map `x` of shape (..., sizes[0]) to (..., sizes[-1])."""
        for number, layer in enumerate(self.layers, 1):
            activation = self.activation if number < len(self.layers) else self.final_activation
            if activation is relu and type(layer) is Linear:
                x = layer._apply(x, rectify=True)
            else:
                x = layer(x) if activation is None else activation(layer(x))
        return x


class LayerNorm(Module):
    """The layer ``(x - mean) / sqrt(variance + eps) * weight + bias``, over the last axis of `x`."""

    def __init__(self, dim: int, *, eps: float = 1e-5, dtype: DTypeLike = np.float32) -> None:
        dim, dtype = as_int(dim, "dim", minimum=1), _floating_dtype(dtype)
        if not eps >= 0:
            raise ValueError(f"eps must not be negative, got {eps}")
        self.eps = float(eps)
        self.weight = Parameter(np.ones(dim, dtype))
        self.bias = Parameter(np.zeros(dim, dtype))

    def forward(self, x: Any) -> Any:
        """Normalise `x`, of shape (..., dim). Half precision is computed in float32."""
        x, weight, bias = as_floating(x, "x"), resolve(self.weight), resolve(self.bias)
        _check_width(x, len(weight))
        wide = widen(x)
        centred = wide - wide.mean(-1, keepdims=True)
        scale = (np.square(centred).mean(-1, keepdims=True) + self.eps) ** -0.5
        return narrow(centred * scale * widen(weight) + widen(bias), x.dtype)


class Dropout(Module):
    """In training, zero each entry with probability `p` and scale the others by ``1 / (1 - p)``.

    The state of its generator, `rng`, is in `state_dict`, so a resumed run draws the same masks.
    """

    def __init__(self, p: float = 0.5, *, seed: Seed = None) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"p must be from 0 to 1, got {p}")
        self.p = float(p)
        self.rng = _generator(seed)

    def forward(self, x: Any) -> Any:
        """Return `x` with entries dropped, or unchanged after `eval`."""
        x = as_inexact(x, "x")
        if not self.training or self.p == 0:
            return x
        kept = masked(x, self.rng.random(x.shape, np.float32) >= self.p)
        return kept if self.p == 1 else narrow(widen(kept) * (1 / (1 - self.p)), x.dtype)
