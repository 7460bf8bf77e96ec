"""Large matrix products on the library's number of threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

import rowtensor as rt

T = TypeVar("T")

_controller = cache(ThreadpoolController)
_lock, _limits = threading.Lock(), list[Any]()


@contextmanager
def serial_blas() -> Iterator[None]:
    """Keep BLAS to one thread. Its idle threads spin against ours, and their number changes its rounding.

    Some builds have one thread count for the process: the first caller lowers it, and the last restores it.
    Others have one for each thread, so each caller also limits its own.
    """
    with _lock:
        _limits.append(None if _limits else _in_passing(_limit))
    try:
        with _limit():
            yield
    finally:
        with _lock:
            if limit := _limits.pop():
                _in_passing(limit.restore_original_limits)


def in_blocks(function: Callable[[slice], T], n_rows: int, height: int) -> list[T]:
    """`function` of each block of `height` rows. The blocks don't depend on the number of threads."""
    blocks = [slice(top, top + height) for top in range(0, n_rows, height)]
    with serial_blas():
        if (threads := min(rt.get_num_threads(), len(blocks))) < 2:
            return [function(block) for block in blocks]
        with ThreadPoolExecutor(threads, initializer=_limit) as pool:
            return list(pool.map(function, blocks))


def _limit() -> Any:
    return _controller().limit(limits=1, user_api="blas")


def _in_passing(function: Callable[[], T]) -> T:
    """Call it in a thread that ends: threadpoolctl ignores all others while one that set the count lives."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()
