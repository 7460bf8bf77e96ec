"""`fuse`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from sparse_grad.autodiff._fusing import fusing
from sparse_grad.autodiff._trace import active_traces

from ._explain import explanation
from ._fuser import Fuser


class Fused:
    """What `fuse` returns."""

    __wrapped__: Callable[..., Any]
    _is_transparent = True  # a Module that holds this one finds what it wraps, under the same name

    def __init__(self, f: Callable[..., Any]) -> None:
        functools.update_wrapper(self, f, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        traces = active_traces()
        if len(traces) != 1:
            return self.__wrapped__(*args, **kwargs)
        trace, before = traces[0], fusing.get()
        if trace.fuser is None:
            trace.fuser = Fuser(trace)
        try:
            fusing.set(trace.fuser)
            return self.__wrapped__(*args, **kwargs)
        finally:
            fusing.set(before)

    def __get__(self, instance: Any, owner: Any = None) -> Fused:
        is_method = instance is not None and hasattr(self.__wrapped__, "__get__")
        return Fused(self.__wrapped__.__get__(instance, owner)) if is_method else self

    def __reduce__(self) -> Any:
        f = self.__wrapped__
        name = getattr(f, "__qualname__", "")
        if getattr(f, "__globals__", {}).get(name) is self:  # a decorated function is pickled by its name
            return name
        return fuse, (f,)

    def __repr__(self) -> str:
        return f"fuse({self.__wrapped__!r})"

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Call the function, and return a text that says which of its ops were fused, and which were not.

        It is taken to be differentiated with respect to the Parameters that it reads or, if it reads none, to
        its floating arguments.
        """
        return explanation(self, args, kwargs)


def fuse(f: Callable[..., Any]) -> Fused:
    """Return `f`, made to compute its value and gradient without writing batch-sized temporaries.

    Pass the result to `TrainStep`, `grad`, `value_and_grad` or `vjp`. The body of `f` still runs at each
    call, and may hold any code: an op that can't be fused computes what it needs and goes on. Results agree
    with those of `f` within rounding. ``fused.explain(*args)`` tells what was fused.
    """
    if not callable(f):
        raise TypeError(f"f must be callable, got {f!r}")
    return f if isinstance(f, Fused) else Fused(f)
