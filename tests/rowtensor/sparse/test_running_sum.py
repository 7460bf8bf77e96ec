"""The running sum against dense arrays."""

import itertools
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rowtensor import COOTensor, RowTensor
from rowtensor.lowlevel import RunningSum

TERMS = {
    "rows": RowTensor([2, 0, 2], np.arange(6, dtype=np.float32).reshape(3, 2), (4, 2)),
    "scaled half": 0.5 * RowTensor([1, 2], np.ones((2, 2), np.float16), (4, 2)),
    "elements": COOTensor([[3, 1], [2, 0]], [5.0, 7.0], (4, 2)),
    "empty": RowTensor([], np.empty((0, 2), np.float32), (4, 2)),
}


@pytest.mark.parametrize("coalesce_from", [np.inf, 1])
def test_any_mix_of_terms_adds_up(coalesce_from):
    for terms in itertools.product(TERMS.values(), repeat=3):
        running = RunningSum(coalesce_from)
        for term in terms:
            running.add(term)
        total, expected = running.total(), sum(term.to_dense() for term in terms)
        assert_array_equal(total.to_dense(), expected, strict=True)
        assert isinstance(total, RowTensor) == any(isinstance(term, RowTensor) for term in terms)


def test_memory_follows_the_distinct_rows():
    running, term_bytes = RunningSum(coalesce_from=2**18), 100 * 100 * 8
    tracemalloc.start()
    try:
        for _ in range(300):
            running.add(RowTensor(np.arange(100), np.ones((100, 100)), (10**6, 100)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 30 * term_bytes
    assert (running.total().coalesce().values == 300).all()
