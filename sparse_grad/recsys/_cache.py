"""Results that are worth keeping between calls, but not worth storing."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

C = TypeVar("C", bound="Caching")
T = TypeVar("T")


class Caching:
    """An object with `cached` methods. A copy or a pickle of it starts without their results."""

    def _forget(self) -> None:
        vars(self).pop("_cache", None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).copy().items() if name != "_cache"}


def cached(method: Callable[[C], T]) -> Callable[[C], T]:
    """Keep the result of a method until its object's `_forget`. Threads that ask at once share a call."""

    @functools.wraps(method)
    def keeping(self: C) -> T:
        cache = vars(self).setdefault("_cache", {})
        if method not in cache:
            with cache.setdefault((method, "lock"), threading.Lock()):
                if method not in cache:
                    cache[method] = method(self)
        return cache[method]

    return keeping
