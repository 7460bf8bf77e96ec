"""A row of the op table, and the inputs that rows are made from."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np


@dataclass(frozen=True)
class Input:
    """A differentiable argument, drawn anew for each dtype."""

    shape: tuple
    low: float = -2.0
    high: float = 2.0
    prepare: Callable | None = None
    real_only: bool = False

    def draw(self, rng, dtype):
        x = rng.uniform(self.low, self.high, self.shape)
        if np.dtype(dtype).kind == "c" and not self.real_only:
            x = x + 1j * rng.uniform(0.2, 0.8, self.shape) * rng.choice([-1, 1], self.shape)
        else:
            dtype = np.finfo(dtype).dtype
        x = np.array(self.prepare(x) if self.prepare else x, dtype)
        x.flags.writeable = False
        return x


def array(*shape):
    return Input(shape)


def real(*shape):
    return Input(shape, real_only=True)


def positive(*shape):
    return Input(shape, 0.5, 2.0)


def between(low, high, *shape):
    return Input(shape, low, high)


def invertible(*shape):
    return Input(shape, -1, 1, lambda x: x + 3 * np.eye(*shape[-2:]))


def with_zeros(count, *shape):
    def prepare(x):
        x.flat[:count] = 0
        return x

    return Input(shape, prepare=prepare)


@dataclass(frozen=True)
class Row:
    """A call. Each `Input` among its arguments, also inside a list, is differentiated."""

    function: Callable
    args: tuple
    kwargs: dict = field(default_factory=dict)
    reference: Callable | None = None
    takes_complex: bool = False

    @property
    def name(self):
        return self.function.__name__.strip("<>")

    def equals(self, reference):
        """Name the oracle of the forward pass, for a function that is not NumPy's or SciPy's own."""
        return replace(self, reference=reference)

    def draw(self, rng, dtype):
        """Return the inputs, and the function and its oracle as functions of the inputs alone."""
        inputs = []

        def number(arg):
            if isinstance(arg, Input):
                inputs.append(arg.draw(rng, dtype))
                return _Slot(len(inputs) - 1)
            return [number(item) for item in arg] if isinstance(arg, list) else arg

        args = [number(arg) for arg in self.args]
        kwargs = {name: number(arg) for name, arg in self.kwargs.items()}

        def bind(function):
            return lambda *xs: function(
                *(_fill(arg, xs) for arg in args), **{name: _fill(arg, xs) for name, arg in kwargs.items()}
            )

        return inputs, bind(self.function), bind(self.reference or self.function)


@dataclass(frozen=True)
class _Slot:
    position: int


def _fill(arg, inputs):
    if isinstance(arg, _Slot):
        return inputs[arg.position]
    return [_fill(item, inputs) for item in arg] if isinstance(arg, list) else arg


def row(function, /, *args, **kwargs):
    """A call that is checked on real and on complex inputs."""
    return Row(function, args, kwargs, takes_complex=True)


def real_row(function, /, *args, **kwargs):
    """A call that is checked on real inputs only."""
    return Row(function, args, kwargs)
