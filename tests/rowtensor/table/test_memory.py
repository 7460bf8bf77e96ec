"""Tables too large to copy, and allocations that fail."""

import mmap
import os
import resource
import sys
from pathlib import Path

import numpy as np
import pytest

import rowtensor as rt
from rowtensor._kernels import apply_updates
from rowtensor._sparse.measure import measure
from rowtensor._table.updates import prepare_update
from rowtensor.lowlevel import BagPlan
from tests.rowtensor.rules import RULES, new_state, updated
from tests.rowtensor.samples import assert_same, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads memory use as Linux reports it")

N_ROWS = 2**28 + 5
VIEWS = {
    "contiguous": lambda buffer: np.ndarray((N_ROWS, 8), "f4", buffer),
    "fortran": lambda buffer: np.ndarray((N_ROWS, 8), "f4", buffer, order="F"),
    "three axes, transposed": lambda buffer: np.ndarray((N_ROWS, 2, 4), "f4", buffer).transpose(0, 2, 1),
    "spaced columns": lambda buffer: np.ndarray((N_ROWS, 16), "f2", buffer)[:, ::2],
    "reversed": lambda buffer: np.ndarray((N_ROWS, 8), "f4", buffer)[::-1],
    "byte-swapped": lambda buffer: np.ndarray((N_ROWS, 8), np.dtype("f4").newbyteorder(), buffer),
    "unaligned": lambda buffer: np.ndarray((N_ROWS, 8), "f4", buffer, offset=1),
    "more than 2**32 rows": lambda buffer: np.ndarray((2**32 + 5,), "f2", buffer),
    "rows 2**32 bytes apart": lambda buffer: np.ndarray((3, 8), "f4", buffer, strides=(2**32, 4)),
    "columns 2**32 bytes apart": lambda buffer: np.ndarray((3, 3), "f4", buffer, strides=(4, 2**32)),
}

without_sanitizer = pytest.mark.skipif(
    "asan" in os.environ.get("LD_PRELOAD", ""), reason="the sanitizer needs the address space"
)


@pytest.fixture
def huge_buffer(tmp_path):
    """8 GiB of zeros in a sparse file. The test fails if much of it is ever resident."""
    path = tmp_path / "table"
    with path.open("w+b") as file:
        path.unlink()
        file.truncate(N_ROWS * 32 + 1)
        buffer = mmap.mmap(file.fileno(), 0)
    buffer.madvise(mmap.MADV_RANDOM)
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    yield buffer
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < peak_kib + 2**18


@pytest.mark.parametrize("layout", VIEWS)
def test_a_table_of_more_than_2_to_the_31_elements(layout, huge_buffer):
    table = VIEWS[layout](huge_buffer)
    last = len(table) - 1
    table[last], table[1] = 3, 1
    frozen = table.view()
    frozen.flags.writeable = False

    def rows(*numbers):
        return np.multiply.outer(numbers, np.ones(table.shape[1:])).astype(table.dtype)

    assert_same(rt.embedding_lookup(frozen, [last, 1, 0]), rows(3, 1, 0))
    assert_same(rt.embedding_bag(frozen, [[1, last]], mode="max"), rows(3))
    out, plan = BagPlan.run(frozen, [[last, 1, last]], weights=[[1.0, 2.0, 3.0]])
    assert_same(out, rows(14))
    assert plan.weights_gradient(frozen, rows(1)).tolist() == [[n * table[0].size for n in (3, 1, 3)]]

    gradient = plan.gradient(rows(2))
    assert measure(gradient).norm == pytest.approx(np.sqrt(80 * table[0].size))
    for lazy in (True, False):
        apply_updates([prepare_update(RULES["sgd"], table, gradient, [], lazy=lazy)])
    assert_same(table[[last, 1, 0]], rows(-1, -1, 0))
    table += gradient
    assert_same(table[[last, 1, 0]], rows(7, 3, 0))


def test_a_read_only_memory_mapped_table(tmp_path):
    table = np.arange(12.0).reshape(6, 2)
    np.save(tmp_path / "table.npy", table)
    mapped = np.load(tmp_path / "table.npy", mmap_mode="r")
    for result, expected in [
        (rt.embedding_lookup(mapped, [5]), table[[5]]),
        (rt.embedding_bag(mapped, [[5]]), table[[5]]),
        (rt.segment_sum(mapped, np.arange(6)), table),
    ]:
        assert type(result) is np.ndarray
        assert_same(result, expected)


def step_under_rising_memory_limits():
    """Update two tables with ever more room. Each attempt must do all of the step or none of it."""
    rng = np.random.default_rng(0)
    rule, start = RULES["adam"], np.ones((50_000, 8), np.float32)
    ids = rng.integers(0, len(start), (100_000, 4))
    layouts = [start.copy(), np.asfortranarray(start)]
    states = [new_state(rule, table) for table in layouts]
    original = resource.getrlimit(resource.RLIMIT_AS)
    rt.set_num_threads(3)

    def gradient():
        out, plan = BagPlan.run(start, ids)
        return plan.gradient(out)

    def step():
        pairs = zip(layouts, states, strict=True)
        apply_updates([prepare_update(rule, table, gradient(), state) for table, state in pairs])

    for failures in range(500):
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (in_use + (failures + 1) * 2**19, original[1]))
        try:
            step()
            break
        except MemoryError:
            pass
        finally:
            resource.setrlimit(resource.RLIMIT_AS, original)
        assert all((table == 1).all() for table in layouts)
        assert all((array == 0.5).all() for state in states for array in state)
    for table in layouts:
        assert_same(table, updated(rule, start, gradient())[0])
    return failures


@without_sanitizer
def test_a_failed_allocation_changes_nothing():
    code = "from tests.rowtensor.table.test_memory import step_under_rising_memory_limits as f; print(f())"
    assert int(run_python(code)) > 2


@pytest.mark.parametrize(
    "call",
    [
        lambda: rt.RowTensor([0], np.ones((1, 4)), (2**55, 4)).to_dense(),
        lambda: rt.RowTensor([0], np.ones((1, 4)), (2**62, 4)).to_dense(),
        lambda: rt.segment_sum(np.ones((1, 4)), [2**55]),
        lambda: rt.segment_max(np.ones((1, 4)), [0], 2**62),
        lambda: rt.segment_prod(np.ones((1, 4)), [2**63 - 1]),
        lambda: rt.embedding_lookup(np.broadcast_to(1.0, (1, 2**55)), [0] * 64),
    ],
)
def test_absurd_sizes_are_refused(call):
    with pytest.raises((MemoryError, ValueError)):
        call()


@without_sanitizer
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_a_growing_table_reserves_no_addresses_under_a_limit(limit):
    code = f"""
import resource, numpy as np, rowtensor as rt
resource.setrlimit(resource.{limit}, (20 * 2**30,) * 2)
index = rt.KeyIndex()
index.add(np.arange(1_000_000))
np.empty(8 * 2**30, np.uint8)
"""
    run_python(code)
