"""What defines a back end: each of its calls, on several tables at once, against stock PyTorch."""

import gc
from functools import partial
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")

import torch
from torch.nn import functional as F
from torch.testing import assert_close

from rowtensor.lowlevel import rules
from sparse_grad.torch._backend import Bags, Lookup, Record, Rows, Update
from sparse_grad.torch._table.memory import Memory

SHAPES = [(40, 5), (9, 1), (300, 33)]
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"weight_decay": 0.1, "maximize": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.01}),
    ("SGD", {"momentum": 0.8, "nesterov": True}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("Adagrad", {"weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {"weight_decay": 0.1, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1}),
]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_optimizer = pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_near(found, exact):
    """`exact` is in float64, and `found` may have been rounded a few times."""
    tolerance = max(8 * torch.finfo(found.dtype).eps, 1e-7)
    assert_close(found.double(), exact, rtol=tolerance, atol=tolerance)


def to_dense(rows):
    values = rows.values.double() if rows.sources is None else rows.values.double()[rows.sources]
    if rows.weights is not None:
        values = values * rows.weights[:, None]
    return values.new_zeros(rows.shape).index_add_(0, rows.indices, values)


def assert_plain(rows, dtype):
    assert (rows.sources, rows.weights, rows.values.dtype) == (None, None, dtype)


def assert_like_stock(result, weight, stock, inputs, padding=None):
    """Check the output, and the gradient in both forms, though the caller refills all that it passed."""
    (out, pullback), exact = result, weight.double().detach().requires_grad_()
    expected = stock(exact)
    assert out.dtype == weight.dtype
    assert_near(out, expected.detach())
    dout = torch.randn_like(out)
    (gradient,) = torch.autograd.grad(expected, exact, dout.double())
    for tensor in inputs:
        tensor.zero_()
    rows, summed = (pullback.table_gradient(dout, dtype) for dtype in (None, weight.dtype))
    dout.zero_()
    assert_plain(summed, weight.dtype)
    assert summed.is_merged or weight.dtype in DTYPES[:2]
    assert padding not in summed.indices.tolist() or not gradient.any()
    for found in rows, summed:
        assert_near(to_dense(found).to(weight.dtype), gradient)


@each_dtype
@pytest.mark.parametrize("ids_shape", [(0,), (), (17,), (3, 2, 4)], ids=str)
@pytest.mark.parametrize(("padding", "by_frequency"), [(None, False), (2, False), (2, True)])
def test_look_up(backend, device, dtype, ids_shape, padding, by_frequency):
    weights = [torch.randn(shape, device=device).to(dtype) for shape in SHAPES]
    batches = [
        torch.randint(9, ids_shape, device=device, dtype=kind)
        for kind in (torch.int32, torch.int64, torch.int64)
    ]
    lookups = [Lookup(w, None, ids, padding, by_frequency) for w, ids in zip(weights, batches, strict=True)]
    for lookup, result in zip(lookups, backend.look_up(lookups), strict=True):
        ids = lookup.ids.long().clone()
        scales = by_frequency and ids.numel() > 0  # PyTorch's CUDA kernel can't count none.
        stock = partial(F.embedding, ids, padding_idx=padding, scale_grad_by_freq=scales)
        assert_like_stock(result, lookup.weight, stock, [lookup.ids], padding)
        assert_close(result[1].ids(), ids.flatten())


@pytest.mark.parametrize("shape", [(7,), (7, 2, 3)])
def test_look_up_wraps_negative_ids_in_tables_of_any_rank(backend, device, shape):
    weight, ids = torch.randn(shape, device=device), torch.tensor([[-7, 0], [-1, 3]], device=device)
    (result,) = backend.look_up([Lookup(weight, None, ids.clone(), wraps=True)])
    assert_like_stock(result, weight, lambda table: table[ids], [])


@each_dtype
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
@pytest.mark.parametrize("offsets", [None, [0, 0, 5, 11], [0, 3, 3, 12, 12]], ids=str)
@pytest.mark.parametrize("padding", [None, 2])
def test_pool(backend, device, dtype, mode, offsets, padding):
    bags = []
    for shape in SHAPES:
        ids = torch.randint(9, (12,) if offsets else (3, 4), device=device)
        starts, has_last = offsets and torch.tensor(offsets, device=device), len(offsets or ()) == 5
        factors = torch.randn(ids.shape, device=device).to(dtype) if mode == "weighted" else None
        weight = torch.randn(shape, device=device).to(dtype)
        bags.append(
            Bags(weight, None, ids, starts, has_last, mode.replace("weighted", "sum"), factors, padding)
        )

    for bag, result in zip(bags, backend.pool(bags), strict=True):
        factors = None if bag.sample_weights is None else bag.sample_weights.double().clone().requires_grad_()
        options = bag.mode, False, factors, bag.include_last_offset, padding

        def stock(table, bag=bag, options=options):
            starts = None if bag.offsets is None else bag.offsets.clone()
            return F.embedding_bag(bag.ids.clone(), table, starts, None, 2, False, *options)

        if factors is not None:
            dout = torch.randn_like(result[0])
            (expected,) = torch.autograd.grad(stock(bag.weight.double()), factors, dout.double())
            assert_near(result[1].sample_weights_gradient(bag.weight, dout).to(dtype), expected)
        inputs = [x for x in (bag.ids, bag.offsets, bag.sample_weights) if x is not None]
        assert_like_stock(result, bag.weight, stock, inputs, padding)


@pytest.mark.cpu_tensors
@pytest.mark.parametrize("bad", [-1, 40, 2**40])
def test_an_id_out_of_range_is_refused(backend, device, bad):
    weight, ids = torch.ones(40, 2, device=device), torch.tensor([[3, bad]], device=device)
    with pytest.raises(IndexError, match=str(bad)):
        backend.look_up([Lookup(weight, None, ids)])
    with pytest.raises(IndexError, match=str(bad)):
        backend.pool([Bags(weight, None, ids)])
    with pytest.raises(IndexError, match=rf"the user's.*{bad}"):
        backend.sum_duplicates([Rows(40, ids[0], weight[:2], unchecked="the user's")], [torch.float32])


def random_rows(weight, count, form="plain"):
    """A gradient with duplicates, in which the last half of the rows is rare."""
    device, length = weight.device, len(weight)
    indices = (torch.rand(count, device=device) ** 4 * length).long()
    sources = torch.randint(3, (count,), device=device) if form != "plain" else None
    weights = torch.randn(count, device=device).double() if form == "weighted" else None
    values = torch.randn((count if sources is None else 3, *weight.shape[1:]), device=device)
    return Rows(length, indices, values.to(weight.dtype), sources, weights)


@each_dtype
@pytest.mark.parametrize("form", ["plain", "factored", "weighted"])
@pytest.mark.parametrize("count", [0, 30])
def test_sum_duplicates(backend, device, dtype, form, count):
    gradients = [random_rows(torch.empty(shape, dtype=dtype, device=device), count, form) for shape in SHAPES]
    dtypes = [dtype, torch.promote_types(dtype, torch.float32), dtype]
    for rows, summed, wanted in zip(
        gradients, backend.sum_duplicates(gradients, dtypes), dtypes, strict=True
    ):
        assert_plain(summed, wanted)
        distinct = rows.indices.unique()
        assert_close(summed.indices[: len(distinct)], distinct)
        assert summed.has_spares or (summed.is_summed and len(summed.indices) == len(distinct))
        assert len(summed.indices) <= rows.length
        assert summed.indices[len(distinct) :].eq(distinct[:1]).all()
        assert not summed.values[len(distinct) :].any()
        assert_near(to_dense(summed).to(wanted), to_dense(rows))


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_a_hot_row_is_not_summed_in_half_precision(backend, device, dtype):
    ids, ones = (
        torch.zeros(4096, dtype=torch.int64, device=device),
        torch.ones(4096, 1, dtype=dtype, device=device),
    )
    assert backend.sum_duplicates([Rows(1, ids, ones)], [dtype])[0].values.item() == 4096
    assert backend.pool([Bags(ones, None, ids[None])])[0][0].item() == 4096


class Training:
    """Three tables under a back end, and their twins in float64 under a stock optimizer."""

    def __init__(self, backend, device, name, options, dtype=torch.float64, algorithm=None):
        self.backend, self.steps = backend, 0
        self.weights = [backend.zeros(shape, dtype, device).normal_() for shape in SHAPES]
        self.twins = [weight.double().clone() for weight in self.weights]
        self.stock = getattr(torch.optim, name)(self.twins, lr=0.01, **options)
        self.group, self.algorithm = self.stock.param_groups[0], algorithm or getattr(rules, name.upper())
        initial, wide = self.algorithm.initial(self.group), torch.promote_types(dtype, torch.float32)
        self.states = [
            {
                key: backend.zeros(shape[: 1 if self.algorithm.row_wise else 2], wide, device).fill_(
                    initial.get(key, 0)
                )
                for key in self.algorithm.rule(self.group, 1).state
            }
            for shape in SHAPES
        ]
        self.stores = [None] * len(SHAPES)

    def open_stores(self):
        self.stores = [
            self.backend.open_store(*pair, False) for pair in zip(self.weights, self.states, strict=True)
        ]

    def updates(self, gradients, unlisted):
        rule = self.algorithm.rule(self.group, self.steps + 1)
        tables = zip(self.weights, self.stores, self.states, gradients, strict=True)
        return [Update(*table, rule, unlisted, f"table {number}") for number, table in enumerate(tables)]

    def step(self, unlisted, form="plain", count=6):
        gradients = [random_rows(weight, count, form) for weight in self.weights]
        for twin, rows in zip(self.twins, gradients, strict=True):
            twin.grad = to_dense(rows)
        if form == "dense":
            gradients = [twin.grad.to(self.weights[0].dtype) for twin in self.twins]
        self.backend.prepare_updates(self.updates(gradients, unlisted))()
        self.stock.step()
        self.steps += 1
        return gradients

    def assert_level(self, tolerance=1e-6):
        for weight, state, twin in zip(self.weights, self.states, self.twins, strict=True):
            found = {key: tensor.double() for key, tensor in (state | {"weight": weight}).items()}
            expected = {key: self.stock.state[twin][key] for key in state} | {"weight": twin}
            assert_close(found, expected, rtol=tolerance, atol=tolerance)


@each_optimizer
@pytest.mark.parametrize("form", ["plain", "factored", "weighted", "dense"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)], ids=str)
def test_a_sweep_is_the_dense_step(backend, device, name, options, form, dtype, tolerance):
    training = Training(backend, device, name, options, dtype)
    for count in 6, 0, 50:
        training.step("sweep", form, count)
    training.assert_level(tolerance)


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_half_precision_is_updated_in_float32_and_rounded_once(backend, device, dtype):
    training = Training(backend, device, "AdamW", {}, dtype)
    training.step("sweep")
    for weight, state, twin in zip(training.weights, training.states, training.twins, strict=True):
        assert_close(weight, twin.to(dtype))
        assert_close(state["exp_avg"], training.stock.state[twin]["exp_avg"].float())


@each_optimizer
def test_rows_that_stay_do_not_move_and_the_others_take_the_dense_step(backend, device, name, options):
    training = Training(backend, device, name, options)
    before = [weight.clone() for weight in training.weights]
    gradients = training.step("stay")
    for weight, twin, expected, rows in zip(training.weights, training.twins, before, gradients, strict=True):
        expected[rows.indices] = twin[rows.indices]
        assert_close(weight, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.cpu_backend
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)], ids=str)
def test_a_sweep_records_the_old_weights_and_the_new_norm(backend, device, dtype, tolerance):
    training = Training(backend, device, "Adam", {"weight_decay": 0.1}, dtype)
    training.open_stores()
    before = [weight.clone() for weight in training.weights]
    updates = training.updates([random_rows(weight, 6, "plain") for weight in before], "sweep")
    for update in updates:
        update.record = Record(backend.empty(update.weight.shape, dtype, device))
    backend.prepare_updates(updates)()
    for update, old in zip(updates, before, strict=True):
        assert torch.equal(update.record.before, old)
        assert not torch.equal(update.weight, old)
        assert update.record.squared_norm == pytest.approx(
            update.weight.double().square().sum().item(), tolerance
        )


def test_row_wise_adagrad(backend, device):
    training = Training(backend, device, "Adagrad", {"eps": 0.1}, algorithm=rules.ROW_WISE_ADAGRAD)
    before = [weight.clone() for weight in training.weights]
    training.step("stay")
    for weight, state, twin, start in zip(
        training.weights, training.states, training.twins, before, strict=True
    ):
        sums = twin.grad.square().mean(1)
        assert_close(state["sum"], sums)
        assert_close(weight, start - 0.01 * twin.grad / (sums.sqrt()[:, None] + 0.1))


@each_optimizer
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 2e-5)], ids=str)
def test_deferred_rows_are_read_and_caught_up_as_dense_ones(backend, device, name, options, dtype, tolerance):
    training = Training(backend, device, name, options, dtype)
    training.open_stores()
    tables, near = (
        list(zip(training.weights, training.stores, strict=True)),
        {"rtol": tolerance, "atol": tolerance},
    )
    for step in range(12):
        training.group["lr"] *= 0.9
        training.step("sweep" if step == 4 else "defer", "weighted" if step % 2 else "plain")
        ids = torch.randint(9, (2, 2), device=device)
        found = backend.look_up([Lookup(*table, ids) for table in tables])
        pooled = backend.pool([Bags(*table, 8 - ids) for table in tables])
        for (rows, _), (bags, _), twin in zip(found, pooled, training.twins, strict=True):
            assert_close((rows.double(), bags.double()), (twin[ids], twin[8 - ids].sum(1)), **near)

    some = torch.tensor([8, 3, 8], device=device)
    backend.catch_up(training.stores, [some] * 3)
    assert_close(
        [w[some].double() for w in training.weights], [twin[some] for twin in training.twins], **near
    )
    backend.catch_up(training.stores, [None] * 3)
    assert not any(store.is_behind for store in training.stores)
    training.assert_level(tolerance)


def test_a_table_may_be_read_while_its_update_is_on_its_way(backend, device):
    """Another thread or a signal's handler can do that."""
    training = Training(backend, device, "AdamW", {})
    training.open_stores()

    def prepare_and_read(updates):
        apply = backend.prepare_updates(updates)
        backend.catch_up(training.stores, [None] * 3)
        return apply

    training.step("defer")
    training.backend = SimpleNamespace(prepare_updates=prepare_and_read)
    training.step("defer")
    backend.catch_up(training.stores, [None] * 3)
    training.assert_level()


def test_a_deferred_step_leaves_the_other_rows_alone(backend, device):
    training = Training(backend, device, "AdamW", {})
    training.open_stores()
    before = training.weights[-1].clone()
    rows = training.step("defer")[-1]
    assert training.stores[-1].is_behind
    assert_close((training.weights[-1] != before).any(1).nonzero()[:, 0], rows.indices.unique())


@pytest.mark.parametrize("name", ["SGD", "Adam"])
@pytest.mark.parametrize("unlisted", ["stay", "sweep", "defer"])
def test_nothing_is_written_until_all_updates_are_checked_and_applied(backend, device, name, unlisted):
    training = Training(backend, device, name, {})
    training.open_stores()
    good = [random_rows(weight, 4) for weight in training.weights]
    last = good[-1]
    outside = Rows(last.length, last.indices + last.length, last.values, unchecked="the last gradient")
    too_long = Rows(last.length + 1, last.indices, last.values)
    refusals = [(too_long, ValueError, "table 2")]
    if device.type == "cpu":  # Elsewhere it is an assertion on the device.
        refusals.append((outside, IndexError, "the last gradient"))
    for bad, error, message in refusals:
        with pytest.raises(error, match=message):
            backend.prepare_updates(training.updates([*good[:-1], bad], unlisted))
    backend.prepare_updates(training.updates(good, unlisted))
    backend.catch_up(training.stores, [None] * 3)
    assert_close(training.weights, training.twins, rtol=0, atol=0)
    assert not any(tensor.any() for state in training.states for tensor in state.values())


@each_dtype
def test_only_the_store_holds_a_table_and_by_one_alias(backend, device, dtype):
    weight, state = torch.ones(9, 2, dtype=dtype, device=device), torch.zeros(9, 2, device=device)
    state = state.to(torch.promote_types(dtype, torch.float32))
    store = backend.open_store(weight.detach(), {"momentum_buffer": state.detach()}, False)
    ids, rule = torch.tensor([[1, 2]], device=device), rules.SGD.rule({"lr": 0.1, "momentum": 0.9}, 1)
    results = backend.look_up([Lookup(weight, store, ids)]) + backend.pool([Bags(weight, store, ids)])
    rows = results[0][1].table_gradient(results[0][0], None)
    backend.prepare_updates([Update(weight, store, {"momentum_buffer": state}, rows, rule, "defer", "w")])()
    gc.collect()
    for tensor in weight, state:
        memory = Memory(tensor)
        assert not memory.has_other_holders()
        alias = tensor.detach()
        assert memory.has_other_holders(), alias


def test_shared_memory_is_told_from_private(backend, device):
    tensor = torch.ones(3, device=device)
    assert not backend.is_shared(tensor.untyped_storage())
    assert backend.is_shared(tensor.share_memory_().untyped_storage()) == (device.type == "cpu")
    if device.type == "cuda":
        ForkingPickler.dumps(tensor)  # as a queue of `torch.multiprocessing` does
        assert backend.is_shared(tensor.untyped_storage())
