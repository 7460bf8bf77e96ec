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
    """Keep BLAS to one thread. Its idle threads spin against ours, and their number changes its rounding."""
    with _lock:
        _limits.append(None if _limits else _controller().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _lock:  # the limit is the whole process's, so the last to leave lifts it
            if limit := _limits.pop():
                limit.restore_original_limits()


def in_blocks(function: Callable[[slice], T], n_rows: int, height: int) -> list[T]:
    """`function` of each block of `height` rows. The blocks don't depend on the number of threads."""
    blocks = [slice(top, top + height) for top in range(0, n_rows, height)]
    with serial_blas():
        if (threads := min(rt.get_num_threads(), len(blocks))) < 2:
            return [function(block) for block in blocks]
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(function, blocks))
