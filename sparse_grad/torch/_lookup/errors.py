"""Errors for bad input that code written for the stock layers still catches."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class LayerIndexError(IndexError, RuntimeError):
    """An id is out of range."""


class LayerValueError(ValueError, RuntimeError):
    """An argument of a layer has a wrong value."""


class LayerTypeError(TypeError, RuntimeError):
    """An argument of a layer has a wrong type."""


_TWINS = {IndexError: LayerIndexError, ValueError: LayerValueError, TypeError: LayerTypeError}


def also_runtime_errors(function: Callable[P, T]) -> Callable[P, T]:
    """Make what `function` refuses a RuntimeError too, which is what PyTorch's operators raise."""

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (IndexError, ValueError, TypeError) as error:
            if twin := _TWINS.get(type(error)):
                raise twin(*error.args).with_traceback(error.__traceback__) from None
            raise

    return checked
