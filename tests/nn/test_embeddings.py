import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rowtensor as rt
import sparse_grad as sg
from sparse_grad.nn._init import new_table

ROWS = [3, 1, 5]


def test_default_table():
    table = sg.nn.Embedding(5000, 40, seed=0, padding_idx=2).weight.data
    assert table.dtype == np.float32
    assert table.ctypes.data % 64 == 0
    assert table.std() == pytest.approx(0.01, rel=0.02)
    assert len(np.unique(table, axis=0)) == len(table)
    assert not table[2].any()
    assert_array_equal(table[3:], sg.nn.Embedding(5000, 40, seed=0).weight.data[3:])
    assert not np.array_equal(sg.nn.Embedding(4, 2).weight.data, sg.nn.Embedding(4, 2).weight.data)


@pytest.mark.parametrize(
    "keep", [range(1, 5000, 3), range(1700, 3300), np.array([0, 4999]), np.zeros(0, int)]
)
def test_a_part_of_a_table_has_the_values_of_the_whole(keep):
    whole = new_table(5000, 40, 0.01, np.float32, 7)
    assert_array_equal(new_table(5000, 40, 0.01, np.float32, 7, keep=keep), whole[keep])


def test_a_table_is_initialised_without_a_second_copy():
    tracemalloc.start()
    table = sg.nn.Embedding(100_000, 32, dtype=np.float16, seed=0).weight.data
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.6 * table.nbytes


def test_init():
    assert not sg.nn.Embedding(4, 2, init=0).weight.data.any()
    layer = sg.nn.Embedding(4, 2, init=lambda rng, shape: rng.uniform(1, 2, shape), dtype="bfloat16")
    assert layer.weight.dtype == "bfloat16"
    assert (layer.weight.data >= 1).all()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: sg.nn.Embedding(-1, 2), ValueError, "rows"),
        (lambda: sg.nn.Embedding(4, 2.0), TypeError, "dim"),
        (lambda: sg.nn.Embedding(4, 2, dtype=int), TypeError, "dtype"),
        (lambda: sg.nn.Embedding(4, 2, init="normal"), TypeError, "init"),
        (lambda: sg.nn.Embedding(4, 2, init=-1), ValueError, "init"),
        (lambda: sg.nn.Embedding(4, 2, init=lambda rng, shape: 0), ValueError, "init"),
        (lambda: sg.nn.Embedding(4, 2, padding_idx=0.5), TypeError, "padding_idx"),
        (lambda: sg.nn.EmbeddingBag(4, 2, mode="avg"), ValueError, "'avg'"),
        (lambda: sg.nn.EmbeddingCollection([], 2), ValueError, "rows_per_field"),
        (lambda: sg.nn.EmbeddingCollection.from_weight(np.ones((4, 2)), ROWS), ValueError, "adds up to 9"),
        (lambda: sg.nn.EmbeddingCollection(ROWS, 2)([[0, 1, 0]]), IndexError, "field 1"),
        (lambda: sg.nn.EmbeddingCollection(ROWS, 2)([[0, 0]]), ValueError, "3 fields"),
        (lambda: sg.nn.EmbeddingBagCollection(ROWS, 2)([3], [0, 1, 1, 1]), IndexError, "field 0"),
        (lambda: sg.nn.EmbeddingBagCollection(ROWS, 2)([0], [0, 1]), ValueError, "3 fields"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_padding_gives_a_gradient_with_no_rows():
    layer = sg.nn.Embedding(3, 1, padding_idx=0)
    assert len(sg.grad(lambda: layer([0, 0]).sum(), wrt=layer.weight)().indices) == 0


def test_memory_mapped_table(tmp_path):
    table = np.memmap(tmp_path / "table", np.float32, "w+", shape=(4, 2))
    table[:] = np.arange(8).reshape(4, 2)
    layer = sg.nn.EmbeddingBag.from_weight(table, mode="mean")
    assert layer.weight.data is table
    assert_array_equal(layer([[1, 3]]), [[4, 5]])
    gradient = sg.grad(lambda: layer([[1, 3]]).sum(), wrt=layer.weight)()
    assert_array_equal(gradient.to_dense()[:, 0], [0, 0.5, 0, 0.5])


def compare_with_separate_tables(layer, fused, separate):
    tables = [layer.table(field) for field in range(len(ROWS))]
    out, pullback = sg.vjp(fused, wrt=layer)
    expected, expected_pullback = sg.vjp(
        lambda tables: np.stack([separate(field, table) for field, table in enumerate(tables)], axis=1),
        tables,
    )
    assert_array_equal(fused(), out)
    assert_allclose(out, expected, rtol=1e-6)
    (gradient,) = pullback(out)
    assert isinstance(gradient, rt.RowTensor)
    assert_allclose(
        gradient.to_dense(), np.concatenate([g.to_dense() for g in expected_pullback(out)[0]]), 1e-5
    )


@pytest.mark.parametrize("padding_idx", [None, 0])
def test_collection(padding_idx):
    layer = sg.nn.EmbeddingCollection(ROWS, 4, seed=0, padding_idx=padding_idx)
    ids = np.array([[2, 0, 4], [0, 0, 4]])
    compare_with_separate_tables(
        layer,
        lambda: layer(ids),
        lambda f, table: sg.embedding_lookup(table, ids[:, f], padding_idx=padding_idx),
    )


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bag_collection(mode, ragged):
    layer = sg.nn.EmbeddingBagCollection(ROWS, 4, seed=0, mode=mode, padding_idx=-1)
    ids = np.array([[[2, 1], [-1, -1], [4, 0]], [[0, -1], [0, 0], [4, 3]]])
    weights = None if mode == "max" else np.arange(1.0, 13).reshape(ids.shape)
    args = (ids, None, weights)
    if ragged:
        kept = ids >= 0
        args = (ids[kept], np.cumsum([0, *kept.sum(axis=2).flat]), None if weights is None else weights[kept])

    def separate(f, table):
        w = None if weights is None else weights[:, f]
        return sg.embedding_bag(table, ids[:, f], mode=mode, weights=w, padding_idx=-1)

    compare_with_separate_tables(layer, lambda: layer(*args), separate)
