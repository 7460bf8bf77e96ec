"""BLAS has one thread inside our blocks, and its own count after them, however calls overlap."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import threadpoolctl

import rowtensor as rt
from sparse_grad.recsys import _blas, top_k


def counts():
    return {each["num_threads"] for each in _blas._controller().select(user_api="blas").info()}


def set_count(count):
    with ThreadPoolExecutor(1) as passing:
        return passing.submit(threadpoolctl.threadpool_limits, count, "blas").result()


class CountForEachThread(threading.local):
    """Stands for threadpoolctl over MKL, or over an OpenBLAS that is built with OpenMP."""

    num_threads = 3

    def select(self, user_api):
        return self

    def info(self):
        return [{"num_threads": self.num_threads}]

    def limit(self, limits, user_api):
        undo = ExitStack()
        undo.callback(setattr, self, "num_threads", self.num_threads)
        undo.restore_original_limits, self.num_threads = undo.close, limits
        return undo


@pytest.fixture(params=["installed", "for each thread"], autouse=True)
def three_threads(request, monkeypatch):
    if request.param == "for each thread":
        library = CountForEachThread()
        monkeypatch.setattr(_blas, "_controller", lambda: library)
    limit = set_count(3)
    if counts() == {3}:
        yield
    else:
        pytest.skip("this BLAS has no count for the whole process")
    _blas._in_passing(limit.restore_original_limits)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_threads_that_live_on_may_leave_in_any_order(order):
    with ExitStack() as stack:
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in order]
        inside = {n: ExitStack() for n in range(3)}
        for n, call in inside.items():
            threads[n].submit(call.enter_context, _blas.serial_blas()).result()
        for n in order:
            assert all(threads[each].submit(counts).result() == {1} for each in inside)
            threads[n].submit(inside.pop(n).close).result()
        assert [thread.submit(counts).result() for thread in threads] == [{3}] * 3
        assert counts() == {3}


def test_every_block_has_one_thread_and_an_error_restores_the_count():
    before = rt.get_num_threads()
    rt.set_num_threads(2)
    try:
        assert _blas.in_blocks(lambda _: counts(), 4, 1) == [{1}] * 4
        with pytest.raises(ValueError, match="NaN"):
            top_k(np.full((2000, 2), np.nan), np.ones((5, 2)), 1)
    finally:
        rt.set_num_threads(before)
    assert counts() == {3}


def test_the_callers_own_limit_comes_back():
    with _blas._controller().limit(limits=2, user_api="blas"):
        assert _blas.in_blocks(lambda _: counts(), 1, 1) == [{1}]
        assert counts() == {2}
    assert counts() == {3}


def test_any_thread_can_set_the_count_afterwards():
    def limited():
        with _blas._controller().limit(limits=2, user_api="blas"):
            return counts()

    _blas.in_blocks(lambda _: None, 1, 1)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(limited).result() == {2}
