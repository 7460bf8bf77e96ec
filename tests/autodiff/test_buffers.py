"""What the caller does to an array later changes no gradient, with `sg.fuse` or without."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rowtensor as rt
import sparse_grad as sg
from tests.rowtensor.samples import allocating_less_than

SHAPE = (8192, 64)  # large enough to be fused
IDS = np.arange(SHAPE[0]) % 100
plain_and_fused = pytest.mark.parametrize("wrap", [lambda f: f, sg.fuse], ids=["plain", "fused"])


@plain_and_fused
@pytest.mark.parametrize("shape", [(3,), (40, 8), SHAPE])
@pytest.mark.parametrize(
    "view",
    [
        lambda b: b,
        lambda b: b[::-1],
        lambda b: np.broadcast_to(b[:1], b.shape),
        lambda b: np.lib.stride_tricks.sliding_window_view(b, b.shape).reshape(b.shape),
        lambda b: np.asarray(b.data.toreadonly()),
    ],
)
def test_a_refilled_constant(view, shape, wrap):
    def loss(w):
        buffer, total = np.empty(shape), 0
        for value in 1.0, 2.0, 3.0:
            buffer[:] = value
            total = total + (w * view(buffer)).sum()
        buffer[:] = np.nan
        return total

    assert_array_equal(sg.grad(wrap(loss))(np.ones(shape)), np.full(shape, 6))


def test_a_refilled_list_and_column():
    pd = pytest.importorskip("pandas")
    numbers, column = [1.0, 2.0], pd.Series([3.0, 4.0])

    def loss(w):
        total = np.dot(w, numbers) + np.dot(w, column) + (w * column).sum()
        numbers[0] = column.iloc[0] = 0
        return total

    assert sg.grad(loss)(np.ones(2)).tolist() == [7, 10]


@plain_and_fused
@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T.T, lambda w: w.reshape(-1)[:]])
@pytest.mark.parametrize("kind", [np.array, sg.Parameter])
def test_an_argument_or_a_parameter_that_is_overwritten(kind, view, wrap):
    w = kind(np.full(SHAPE, 3.0))

    def loss(x):
        total = (view(x) * view(x)).sum()
        (w if kind is np.array else w.data)[...] = 5
        return total

    value, gradient = sg.value_and_grad(wrap(loss))(w)
    assert value == 9 * w.size
    assert_array_equal(gradient, np.full(SHAPE, 6))


def test_a_second_derivative():
    x, scale = np.full(1000, 2.0), np.full(1000, 3.0)

    def cubic(y):
        total = (scale * y * y * y).sum()
        x[:] = scale[:] = 0
        return total

    assert_array_equal(sg.grad(lambda y: sg.grad(cubic)(y).sum())(x), np.full(1000, 36))


@plain_and_fused
@pytest.mark.parametrize(
    "reach", [sg.stop_gradient, lambda h: h.data, sg.custom_op(lambda h: h.fill(7) or h, lambda *_: None)]
)
def test_a_value_that_is_taken_off_the_tape(reach, wrap):
    def loss(x):
        h = np.exp(x)
        total = h.sum()
        if isinstance(taken := reach(h), np.ndarray):
            taken[...] = 7
        return total

    assert_allclose(sg.grad(wrap(loss))(np.zeros(SHAPE)), 1)


def test_a_custom_op_that_reuses_its_buffer():
    buffer = np.empty(3)
    double = sg.custom_op(lambda x: np.multiply(x, 2, out=buffer), lambda x, out, dout: 2 * dout)
    gradient = sg.grad(lambda x: (double(x) ** 2).sum() + double(0 * x).sum())(np.ones(3))
    assert gradient.tolist() == [8, 8, 8]


def test_a_custom_lookup_copies_its_table_only_if_that_is_written_to():
    def bprop(table, ids, out, dout):
        return rt.RowTensor(ids, 2 * table[ids] * dout, table.shape), None

    squares, table = sg.custom_op(lambda t, ids: t[ids] ** 2, bprop), sg.Parameter(np.ones((100_000, 8)))
    gradient = sg.grad(lambda: squares(table, [1]).sum() + squares(table, [2]).sum(), wrt=table)
    with allocating_less_than(table.nbytes / 10):
        gradient()

    def overwriting():
        total = squares(table, [1]).sum()
        table.data[:] = 9
        return total

    assert_array_equal(sg.grad(overwriting, wrt=table)().values, np.full((1, 8), 2))


@pytest.mark.parametrize(
    "use",
    [
        lambda t, w: t[[1, 2]],
        lambda t, w: t.reshape(-1, 2, 4)[[1, 2]],
        lambda t, w: t[[1, 2], [3, 4]],
        lambda t, w: sg.ops.gather(t, [1, 2]),
        lambda t, w: sg.embedding_bag(t, [[1, 2]], weights=w),
    ],
)
@plain_and_fused
def test_a_table_that_is_only_looked_up_is_never_copied(use, wrap):
    table = np.ones((100_000, 8))
    gradient = sg.grad(wrap(lambda t, w: (use(t, w) ** 2).sum()), wrt=[0, 1])
    with allocating_less_than(table.nbytes / 10):
        gradient(table, np.ones((1, 2)))


@pytest.mark.parametrize(("is_writable", "copies"), [(True, 1), (False, 0)])
def test_a_matrix_that_many_ops_keep_is_copied_once_and_a_read_only_one_never(is_writable, copies):
    matrix = np.eye(500)
    matrix.flags.writeable = is_writable

    def loss(x):
        for _ in range(20):
            x = matrix @ x
        return x.sum()

    with allocating_less_than((copies + 0.5) * matrix.nbytes):
        sg.grad(loss)(np.ones(500))


WRITES = {
    "data": lambda table: table.weight.data.fill(3),
    "state_dict": lambda table: table.state_dict()["weight"].fill(3),
    "load": lambda table: table.load_state_dict({"weight": np.full((100, 64), 3)}),
    "step": lambda table: sg.optim.SGD(table, lr=1).step([np.full((100, 64), -2.0)]),
}
WRITES_OF_ANOTHER_THREAD = WRITES | {
    "item": lambda table: table.weight.__setitem__(..., 3),
    "view": lambda table: table.weight.T.fill(3),
}


def assert_reads_the_rows_of_its_line(table, write):
    @sg.fuse
    def loss(ids):
        rows = table(ids)
        write()
        return (rows * rows).sum() + table(ids).sum()

    value, gradient = sg.value_and_grad(loss, wrt=table.weight)(IDS)
    assert value == 4 * np.prod(SHAPE)
    assert gradient.to_dense()[99, 0] == 3 * 81


@pytest.mark.parametrize("write", WRITES)
def test_a_fused_lookup_before_a_write(write):
    table = sg.nn.Embedding.from_weight(np.ones((100, 64)))
    assert_reads_the_rows_of_its_line(table, lambda: WRITES[write](table))


@pytest.mark.parametrize("write", WRITES_OF_ANOTHER_THREAD)
def test_a_fused_lookup_before_a_write_of_another_thread(write):
    table = sg.nn.Embedding.from_weight(np.ones((100, 64)))
    writer = threading.Thread(target=WRITES_OF_ANOTHER_THREAD[write], args=[table])
    assert_reads_the_rows_of_its_line(table, lambda: (writer.start(), writer.join()))


def test_a_fused_lookup_of_a_table_that_is_held():
    table = sg.nn.Embedding.from_weight(array := np.ones((100, 64)))
    assert "shares the table's memory" in sg.fuse(table).explain(IDS)
    assert_reads_the_rows_of_its_line(table, lambda: array.fill(3))
