import copy
import tracemalloc
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import rowtensor as rt
import sparse_grad as sg
from sparse_grad.nn import KeyedEmbedding, KeyedEmbeddingBag
from tests.rowtensor.samples import threads


def assert_same_state(a, b):
    assert a.keys() == b.keys()
    for name, value in a.items():
        assert_array_equal(value, b[name], name)


def admitted(table, keys):
    table.admit(keys)
    return table(keys)


def gradient_of(table, keys):
    return sg.grad(lambda: table(keys).sum(), wrt=table.parameters())()


def test_starting_values_are_normal_and_independent():
    values = admitted(KeyedEmbedding(7, init=2.0, seed=0), np.arange(20_000) << 32)
    assert stats.kstest(values.ravel() / 2, "norm").pvalue > 0.01
    neighbours = np.hstack([values[1:], values[:-1]])
    assert np.abs(np.corrcoef(neighbours.T) - np.eye(14)).max() < 0.03


def test_starting_values_never_change():
    assert_array_equal(admitted(KeyedEmbedding(2, seed=0), [5]), np.float32([[0.0051841065, -0.004900914]]))


@pytest.mark.parametrize("init", [0.1, lambda rng, shape: rng.uniform(size=shape)])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_starting_values_depend_on_the_seed_and_the_key_alone(dtype, init):
    keys, build = np.arange(-50, 50), partial(KeyedEmbedding, 5, init=init, dtype=dtype)
    values, other = admitted(build(seed=3), keys), build(seed=3, max_rows=30)
    assert values.dtype == dtype
    for part in np.split(np.arange(100)[::-1], 5):
        assert_array_equal(admitted(other, keys[part]), values[part])
    assert (admitted(build(seed=4), keys) != values).any(axis=1).all()
    assert (admitted(build(), keys) != admitted(build(), keys)).any()
    assert_allclose(
        values.astype(np.float32), admitted(KeyedEmbedding(5, init=init, seed=3), keys), 0.01, 1e-7
    )


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"dim": 0}, ValueError),
        ({"min_count": 0}, ValueError),
        ({"max_rows": 0}, ValueError),
        ({"max_rows": 1e6}, TypeError),
        ({"max_candidates": -1}, ValueError),
        ({"init": -1}, ValueError),
        ({"init": "normal"}, TypeError),
        ({"dtype": np.int32}, TypeError),
        ({"seed": -1}, ValueError),
        ({"mode": "min"}, ValueError),
    ],
)
def test_bad_arguments(options, error):
    with pytest.raises(error, match=next(iter(options))):
        KeyedEmbeddingBag(**{"dim": 2, **options})


@pytest.mark.parametrize(
    "arguments",
    [
        ([7, 7, 8], [0, 2]),
        ([7, 7, 8],),
        ([[7, 7]], None, [1.0]),
        ([[7, 7, 1.5]],),
        ([[7, 7, 8, 8, 9, 9, 6]],),
        ([[13, 13]],),
    ],
)
def test_a_lookup_that_raises_changes_nothing(arguments):
    def init(rng, shape):
        return np.ones(shape if arguments[0] != [[13, 13]] or len(table) < 2 else 1)

    table = KeyedEmbeddingBag(2, min_count=2, max_rows=2, init=init)
    table.admit([1, 1, 2, 2, 7])
    before = copy.deepcopy(table.state_dict())
    with pytest.raises((TypeError, ValueError)):
        sg.vjp(table, *arguments, wrt=table)
    assert_same_state(table.state_dict(), before)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_bag_is_that_of_a_plain_table(mode):
    table = KeyedEmbeddingBag(3, mode=mode, min_count=2, seed=0)
    keys, offsets = ["a", "b", "a", "c", "d", "c"], [0, 3, 3, 6]
    weights = np.arange(1.0, 7)

    def loss(layer, ids, weights):
        return (layer(ids, offsets, None if mode == "max" else weights) ** 2).sum()

    def then_grown(weights):
        return loss(table, keys, weights) + 0 * table([["e", "e"]]).sum()

    got = sg.grad(then_grown, wrt=[table.weight, 0])(weights)
    plain = sg.nn.EmbeddingBag.from_weight(table.vectors(["a", "c", "e"]), mode=mode, padding_idx=-1)
    expected = sg.grad(loss, wrt=[plain.weight, 2])(plain, [0, -1, 0, 1, -1, 1], weights)
    assert_allclose(got[0].to_dense(), expected[0].to_dense(), 1e-6)
    assert_allclose(got[1], expected[1], atol=1e-9)


@pytest.mark.parametrize("penalty", [0, 0.1])
@pytest.mark.parametrize("micro_batches", [1, 3])
def test_a_train_step_is_that_of_a_plain_table(micro_batches, penalty):
    rng = np.random.default_rng(0)
    keyed, start = (KeyedEmbedding(4, init=0.3, dtype=np.float64, seed=0) for _ in range(2))
    plain = sg.nn.Embedding.from_weight(admitted(start, np.arange(200)))

    def step_for(table):
        def loss(a, b):
            error = np.mean(((table(a) * table(b)).sum(1) - 1) ** 2)
            return error + penalty * (table.weight[:1] ** 2).sum() if penalty else error

        return sg.TrainStep(loss, sg.optim.Adagrad(table, lr=0.1), micro_batches=micro_batches, clip_norm=0.1)

    steps = step_for(keyed), step_for(plain)
    for _ in range(5):
        batch = rng.integers(200, size=(2, 12))
        batch[0, 0] = 0
        assert steps[0](*batch).grad_norm == pytest.approx(steps[1](*batch).grad_norm)
    assert_allclose(keyed.weight.data, plain.weight.data[keyed.keys()])


def test_a_pullback_and_a_dense_gradient_outlive_growth():
    table = KeyedEmbedding(2, init=0)
    optimizer = sg.optim.SGD(table, lr=1)
    out, pullback = sg.vjp(table, [4, 5], wrt=table.parameters())
    table.admit(np.arange(10, 1000))
    (gradient,) = pullback(np.ones_like(out))
    optimizer.step([gradient]), optimizer.step([gradient.to_dense()])
    assert_array_equal(table.vectors([4, 5, 10])[:, 0], [-2, -2, 0])
    with pytest.raises(ValueError, match="shape"):
        optimizer.step([np.ones((1000, 2), np.float32)])


@pytest.mark.parametrize("ending", ["skipped", "failed loss", "failed update"])
def test_rows_are_pending_until_the_step_ends(ending):
    table = KeyedEmbedding(2, max_rows=2)
    optimizer = sg.optim.SGD(table, lr=1)
    waiting = gradient_of(table, [1, 2])
    with pytest.raises(ValueError, match="max_rows is 2, but 3 rows"):
        table.admit([3])
    if ending == "skipped":
        assert sg.TrainStep(lambda: table([1]).sum() * np.inf, optimizer, loss_scale=2.0)().skipped
    else:
        with pytest.raises(ValueError, match=r"max_rows|2 gradients"):
            optimizer.step([1, 2]) if ending == "failed update" else sg.TrainStep(table, optimizer)([5])
    assert table.evict(idle_steps=0) == 0  # no update has been applied
    table.admit([3, 4])
    assert sorted(table.keys()) == [3, 4]
    before = table.vectors([3, 4])
    optimizer.step(waiting)
    assert_array_equal(table.vectors([3, 4]), before)


def test_the_oldest_waiting_keys_are_forgotten():
    table = KeyedEmbedding(1, min_count=3, max_candidates=3)
    for keys in ([1], [2], [3], [1], [4]):
        table.admit(keys)
    table.admit([1, 2, 2, 3, 3, 4, 4])
    assert table.keys().tolist() == [1, 3, 4]
    table.admit(np.arange(100, 200))
    table.admit(np.repeat(np.arange(100, 200), 2))
    assert table.keys().tolist() == [1, 3, 4, 197, 198, 199]


def run_stream(table, optimizer, batches):
    step = sg.TrainStep(lambda keys: ((table(keys).astype(np.float32) - 1) ** 2).sum(), optimizer)
    for number in batches:
        step(np.random.default_rng(number).zipf(1.1, 4500))
        if number % 4 == 1:
            table.evict(idle_steps=1)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_resuming_is_bit_for_bit_on_any_threads(dtype, tmp_path):
    def build(seed):
        table = KeyedEmbedding(8, min_count=2, max_rows=480, max_candidates=3000, dtype=dtype, seed=seed)
        return {"table": table, "optimizer": sg.optim.AdamW(table, deferred=True)}

    first, second = build(0), build(None)
    with threads(1):
        run_stream(**first, batches=range(6))
        sg.save(tmp_path / "file", **first)
        run_stream(**first, batches=range(6, 13))
    with threads(3):
        sg.load(tmp_path / "file", **second)
        run_stream(**second, batches=range(6, 13))
    assert len(first["table"]) == 480
    for name, part in first.items():
        assert_same_state(part.state_dict(), second[name].state_dict())


def test_state_on_disk_follows_the_table(tmp_path):
    tables = [KeyedEmbedding(4, seed=0) for _ in range(2)]
    optimizers = [sg.optim.Adam(tables[0]), sg.optim.Adam(tables[1], state_dir=tmp_path)]
    for table, optimizer in zip(tables, optimizers, strict=True):
        run_stream(table, optimizer, range(4))
    assert isinstance(optimizers[1].state[0]["exp_avg"], np.memmap)
    assert_same_state(*(optimizer.state_dict() for optimizer in optimizers))


def test_loading_only_the_table_restarts_the_state_of_rows_that_change_keys():
    table, other = KeyedEmbedding(1), KeyedEmbedding(1)
    optimizer = sg.optim.Adagrad(table)
    optimizer.step(gradient_of(table, [1, 2]))
    saved = copy.deepcopy([optimizer.state_dict(), table.state_dict()])
    other.admit([1, 7])
    table.load_state_dict(other.state_dict())
    assert optimizer.state[0]["sum"].tolist() == [[1], [0]]
    optimizer.load_state_dict(saved[0]), table.load_state_dict(saved[1])
    assert optimizer.state[0]["sum"].tolist() == [[1], [1]]


def test_state_without_its_table_is_refused():
    table, empty = KeyedEmbedding(1), KeyedEmbedding(1)
    optimizer, other = sg.optim.Adagrad(table), sg.optim.Adagrad(empty)
    optimizer.step(gradient_of(table, [1, 2]))
    other.load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="load the table too"):
        empty.admit([5])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("weight.keys", [4, 4, 5], "more than one row"),
        ("weight.keys", [4, 5], "length"),
        ("weight.keys", [1.0, 2.0, 3.0], "int64"),
        ("weight.last_used", [1, -5, 1], "-5"),
        ("weight.seed", 3, "vector"),
        ("weight", np.ones((2, 2), np.float32), "shape"),
        ("weight", np.ones((3, 1), np.float32), "shape"),
    ],
)
def test_a_bad_state_changes_nothing(name, value, message, tmp_path):
    source, table = KeyedEmbedding(2), KeyedEmbedding(2)
    source.admit([1, 2, 3]), table.admit([9])
    state, before = {**source.state_dict(), name: np.array(value)}, copy.deepcopy(table.state_dict())
    with pytest.raises(ValueError, match=message):
        table.load_state_dict(state)
    sg.save(tmp_path / "file", table=state)
    with pytest.raises(sg.CheckpointError, match=message):
        sg.load(tmp_path / "file", table=table)
    assert_same_state(table.state_dict(), before)


def test_a_refused_checkpoint_leaves_the_table(tmp_path):
    source, table = KeyedEmbedding(2), KeyedEmbedding(2, max_rows=2)
    source.admit([1, 2, 3]), table.admit([9])
    sg.save(tmp_path / "file", table=source)
    with pytest.raises(sg.CheckpointError, match="max_rows is 2"):
        sg.load(tmp_path / "file", table=table)
    source.remove([2])
    sg.save(tmp_path / "file", table=source, optimizer=sg.optim.SGD(source, lr=1))
    with pytest.raises(sg.CheckpointError, match="optimizer refused"):
        sg.load(
            tmp_path / "file", table=table, optimizer=sg.optim.SGD([table.weight, sg.Parameter(0.0)], lr=1)
        )
    assert table.keys().tolist() == [9]
    sg.load(tmp_path / "file", table=table)
    assert_array_equal(table.weight.data, source.vectors([1, 3]))


def test_a_stream_of_new_keys_takes_flat_memory():
    table = KeyedEmbedding(4, min_count=2, max_rows=2000, max_candidates=2000)
    optimizer, sizes = sg.optim.Adagrad(table), []
    tracemalloc.start()
    for number in range(150):
        optimizer.step(gradient_of(table, np.arange(1500) % 1000 + 1000 * number))
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert len(table.weight) == 2000
    assert max(sizes[100:]) < max(sizes[20:50]) + 50_000


def test_the_weight_keeps_its_shape_and_its_keys():
    table = KeyedEmbedding(2)
    table.admit(["a", "b"])
    with pytest.raises(ValueError, match="one for each key"):
        table.weight.data = np.ones((3, 2), np.float32)
    table.weight.data = np.asfortranarray([[1, 2], [3, 4]], np.float32)
    assert_array_equal(admitted(table, ["b", "c"])[0], [3, 4])
    assert_array_equal(table.keys(), rt.hash_keys(["a", "b", "c"]))
    assert repr(table) == "KeyedEmbedding(3 keys, dim=2, min_count=1, max_rows=None, dtype=float32)"


def test_a_fused_loss_gives_the_plain_result():
    def trained(wrap):
        table = KeyedEmbedding(32, min_count=2, max_rows=5000, init=0.3, dtype=np.float64, seed=0)
        loss = wrap(lambda a, b: np.mean(((table(a) * table(b)).sum(1) - 1) ** 2))
        step = sg.TrainStep(loss, sg.optim.Adam(table, lr=0.1, deferred=True), clip_norm=0.01)
        for number in range(4):
            step(*np.random.default_rng(number).integers(4000, size=(2, 4096)) + 1500 * number)
        return table, loss

    (fused, loss), (plain, _) = trained(sg.fuse), trained(lambda loss: loss)
    assert_array_equal(fused.keys(), plain.keys())
    assert_allclose(fused.weight.data, plain.weight.data, atol=1e-8)
    assert "embedding_lookup" in loss.explain(np.arange(4096), np.arange(4096))
