"""Tables are found by how they are used, and the report says what became of each."""

import warnings
from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional as F

import sparse_grad.torch as sgt
from sparse_grad.torch._backend import runs_ahead
from tests.torch.devices import DEVICE, tensor
from tests.torch.twins import (
    ROWS,
    WIDTH,
    Bare,
    Factors,
    adamw,
    assert_sparse,
    assert_unchanged,
    batch,
    build,
    line_of,
    train,
)

pytestmark = pytest.mark.usefixtures("each_precision")


class Scaled(nn.Embedding):
    def forward(self, ids):
        return self.weight[ids] * self.weight.shape[1] ** 0.5 + self.weight.new_ones(1)


OFFSETS = tensor([0, 0, 5])
LOOKUPS = {
    "index": lambda w, ids: w[ids],
    "negative": lambda w, ids: w[-ids],
    "int32": lambda w, ids: w[ids.int()],
    "columns": lambda w, ids: w[ids, 1:],
    "ellipsis": lambda w, ids: w[ids, ...],
    "list": lambda w, ids: w[ids[0].tolist()],
    "array": lambda w, ids: w[ids.numpy(force=True)],
    "no ids": lambda w, ids: w[ids[:0]],
    "index_select": lambda w, ids: w.index_select(0, ids[0]) * torch.index_select(w, dim=0, index=ids[1]),
    "embedding": lambda w, ids: F.embedding(ids, w),
    "operator": lambda w, ids: torch.embedding(w, ids % 9, 3),
    "padding": lambda w, ids: F.embedding(ids % 9, w, padding_idx=3 - ROWS),
    "frequency": lambda w, ids: F.embedding(ids % 9, w, scale_grad_by_freq=True),
    "max_norm": lambda w, ids: F.embedding(ids, w, max_norm=1.0),
    "in place": lambda w, ids: w[ids].mul_(2),
    "mean": lambda w, ids: F.embedding_bag(ids.flatten(), w, OFFSETS, max_norm=1.0),
    "max": lambda w, ids: F.embedding_bag(ids % 9, w, mode="max", padding_idx=3),
    "weighted": lambda w, ids: F.embedding_bag(ids, w, mode="sum", per_sample_weights=w[ids // 2, :].sum(2)),
    "learned weights": lambda w, ids: F.embedding_bag(
        ids, w, mode="sum", per_sample_weights=nn.Parameter(ids.to(w.dtype) / ROWS)
    ),
    "checkpoint": lambda w, ids: torch.utils.checkpoint.checkpoint(
        lambda i: w[i].sin(), ids, use_reentrant=False
    ),
}
SQUARES = "pow" if runs_ahead(DEVICE) else "squares"  # Only the CPU's back end looks for a penalty.
WHOLE_USES = {
    "linear": lambda w, ids: F.linear(w[ids], w),
    "transpose": lambda w, ids: w[ids] @ w.T,
    "norm": lambda w, ids: w[ids] + w.norm(3),
    SQUARES: lambda w, ids: (w**2).sum(1).sqrt().mean() + w[ids],
    "cat": lambda w, ids: w[ids] + torch.cat([w, w])[ids],
    "getitem": lambda w, ids: w[ids] + w[3] + w[ids[0, 0]] + w[torch.arange(ROWS, device=DEVICE) < 1],
    "embedding_bag": lambda w, ids: F.embedding_bag(ids, w, scale_grad_by_freq=True),
}


@pytest.mark.parametrize("use", LOOKUPS)
def test_lookups_in_a_plain_parameter(use):
    assert assert_unchanged(make_model=partial(Bare, LOOKUPS[use])) == {"table": "sparse"}


@pytest.mark.parametrize("shape", [(ROWS,), (ROWS, 2, 3)])
def test_tables_of_other_ranks(shape):
    assert_sparse(assert_unchanged(make_model=partial(Bare, LOOKUPS["index"], shape)))


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag, Scaled, sgt.Embedding, sgt.EmbeddingBag])
def test_layers(layer):
    report = assert_unchanged(make_model=partial(Factors, layer))
    assert report == {"users.weight": "sparse", "items.weight": "sparse"}


@pytest.mark.parametrize("use", WHOLE_USES)
def test_a_table_that_is_used_whole_is_dense(use):
    reason = assert_unchanged(make_model=partial(Bare, WHOLE_USES[use]))["table"]
    assert use in reason
    assert reason.endswith(line_of(WHOLE_USES[use]))


def test_a_table_can_turn_dense_and_sparse_again():
    def run(model, optimizer):
        for start, use in enumerate([LOOKUPS["index"], WHOLE_USES["norm"]] * 2 + [LOOKUPS["index"]]):
            model.use = use
            train(model, optimizer, range(3 * start, 3 * start + 3))

    assert_sparse(assert_unchanged(run, partial(Bare, None)))


def test_a_table_that_stays_dense_is_a_plain_parameter_for_a_while():
    def run(model, optimizer):
        model.table.register_hook(lambda gradient: gradient / 2)
        seen = train(model, optimizer, range(3))
        model.use = WHOLE_USES["norm"]
        seen += train(model, optimizer, range(20))
        assert type(model.table) is nn.Parameter
        assert all("norm" in reason for reason in sgt.report(model).values())
        model.use = LOOKUPS["index"]
        return seen + train(model, optimizer, range(70))

    assert_sparse(assert_unchanged(run, partial(Bare, LOOKUPS["index"]), tolerance=1e-5))


@pytest.mark.cpu_backend
def test_a_small_table_with_many_ids_is_a_plain_parameter_while_they_last(monkeypatch):
    monkeypatch.setattr("sparse_grad.torch._backend.cpu._LEAST_SIZE", ROWS * WIDTH // 2)

    def run(model, optimizer):
        model.use = lambda w, ids: w[ids.repeat(200, 1)] / 100
        seen = train(model, optimizer, range(20))
        assert type(model.table) is nn.Parameter
        assert all("so many ids" in reason for reason in sgt.report(model).values())
        model.use = LOOKUPS["index"]
        return seen + train(model, optimizer, range(70))

    assert_sparse(assert_unchanged(run, partial(Bare, None), tolerance=1e-5))


def test_second_derivatives():
    def penalized(w, ids):
        (gradient,) = torch.autograd.grad(w[ids].pow(3).sum(), w, create_graph=True)
        return gradient.square().sum() / 100

    assert_unchanged(make_model=partial(Bare, penalized))


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_layers_are_left_alone():
    adagrad = partial(torch.optim.Adagrad, lr=0.1)
    assert_sparse(assert_unchanged(make_model=partial(Factors, sparse=True), make_optimizer=adagrad))


@pytest.mark.parametrize("use", ["index", "embedding", "mean", "max_norm"])
@pytest.mark.parametrize("ids", [[[ROWS] * 6], [[-ROWS - 1] * 6], [[0.5] * 6]])
@pytest.mark.cpu_tensors
def test_errors_are_pytorchs(use, ids):
    errors = []
    for accelerated in False, True:
        model, _ = build(partial(Bare, LOOKUPS[use]), accelerated=accelerated)
        with pytest.raises((IndexError, RuntimeError)) as caught:
            model(torch.tensor(ids))
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


@pytest.mark.cpu_backend
def test_the_report_gives_a_reason_for_each_table(monkeypatch):
    monkeypatch.undo()
    sizes = {"large": 100_000, "small": 1000, "half": 100_000, "frozen": 100_000, "other": 100_000}
    model = nn.ModuleDict({f"{name}_ids": nn.Embedding(rows, 16) for name, rows in sizes.items()})
    model.half_ids.bfloat16(), model.frozen_ids.requires_grad_(False)
    optimizer = sgt.accelerate(model, adamw(list(model.parameters())[:-1]))
    assert "no gradient yet" in sgt.report(model)["large_ids.weight"]
    sum(layer(batch(0)).sum() for layer in model.values()).backward()
    optimizer.step(), optimizer.zero_grad()
    assert str(sgt.report(model)).splitlines() == [
        "large_ids.weight   sparse",
        "small_ids.weight   dense: it is too small to gain",
        "half_ids.weight    dense: it is of dtype torch.bfloat16, which the optimizer rounds at every step",
        "frozen_ids.weight  dense: it is frozen",
        "other_ids.weight   dense: no accelerated optimizer trains it",
    ]


def test_a_large_table_that_turns_dense_warns_once(monkeypatch):
    monkeypatch.setattr("rowtensor.lowlevel.dense_cost.WARNED_BYTES", ROWS * WIDTH * 4)
    model, optimizer = build(partial(Bare, LOOKUPS["index"]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(model, optimizer)
        assert not caught
        model.use = WHOLE_USES["norm"]
        train(model, optimizer)
    assert [str(warning.message) for warning in caught] == [
        f"every step passes over the whole of table: it is used whole, in `norm` at {line_of(model.use)}"
    ]


def test_bad_arguments():
    model, optimizer = build(accelerated=False)
    with pytest.raises(TypeError, match=r"model must be .* got AdamW"):
        sgt.accelerate(optimizer, model)
    with pytest.raises(TypeError, match=r"optimizer must be .* got list"):
        sgt.accelerate(model, [optimizer])
    with pytest.raises(TypeError, match=r"model must be .* got AdamW"):
        sgt.report(optimizer)
