"""Where `sg.fuse` meets the tape. It lives in `fusion`; ops ask here whether their result is to be lazy."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from ._registry import Function
from ._trace import active_traces, innermost

# The Fuser, within a fused function and during the backward pass of its trace.
fusing: ContextVar[Any] = ContextVar("sparse_grad_fuser", default=None)


def fused(name: str, rule: Function | None, args: Sequence[Any], **settings: Any) -> Any:
    """Return the lazy result of an op, recorded with `rule`, or None if the caller is to compute it."""
    fuser = fusing.get()
    return None if fuser is None else fuser.apply(name, rule, args, settings)


def before_write(array: np.ndarray | None = None) -> None:
    """Compute the lazy arrays that would read `array`, or else all: someone may be about to change it."""
    if fusing.get() is not None or innermost.get() is not None:
        for fuser in {fusing.get(), *(trace.fuser for trace in active_traces())} - {None}:
            fuser.before_write(array)


def handed_out(value: Any) -> Any:
    """Return a plain value for the user's code, which may write to it."""
    if isinstance(value, np.ndarray):
        before_write(value)
    return value
