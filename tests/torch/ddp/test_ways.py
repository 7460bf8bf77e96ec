"""Each way in, before and after wrapping, with each optimizer and each kind of table."""

from functools import partial
from unittest import mock

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import sparse_grad.torch as sgt
from tests.torch.ddp.replicas import (
    ADAMW,
    ALL_WAYS,
    BATCH,
    MOMENTUM,
    OPTIMIZERS,
    STEPS,
    Model,
    assert_as_stock,
    assert_dense,
    assert_same_bits,
    backward,
    each_way,
    each_way_with_core,
    ids_of,
    lookup_loss,
    on,
    optimizer_of,
    outcome,
    rank,
    stock,
    train,
    training,
)
from tests.torch.devices import DEVICE
from tests.torch.twins import ROWS, WIDTH, assert_sparse

pytestmark = pytest.mark.ranks(2, 3)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("way", ALL_WAYS)
def test_each_way(way):
    assert_sparse(assert_as_stock(way))


@on(("accelerate, wrap", 3), ("wrap, convert", 2), core="wrap, convert")
def test_float32(way):
    assert_sparse(assert_as_stock(way, dtype=torch.float32, tolerance=2e-5))


@on(("wrap, accelerate", 3), ("convert, wrap", 2))
@pytest.mark.parametrize("name", ["Adam", "Adagrad", "RMSprop", "SGD"])
def test_each_optimizer(name, way):
    assert_sparse(assert_as_stock(way, make_optimizer=optimizer_of(name)))


@on(("enable, wrap", 2), ("wrap, enable", 3), ("accelerate, wrap", 3), ("wrap, accelerate", 2))
def test_a_call_on_rank_0_alone_leaves_all_ranks_dense(way):
    """So it is when Lightning starts the other ranks, which it does without our launcher."""
    with mock.patch("sparse_grad.torch._ddp.vote.WAITED_SECONDS", 0.1):
        report = assert_as_stock(way if rank() == 0 else stock(way))
    if rank() == 0:
        assert "some rank has not called" in report["users.weight"], report


def test_the_line_twice():
    assert_sparse(assert_as_stock("enable, accelerate, wrap, accelerate"))


def between_steps(replica, line):
    train(replica, range(3))
    line(replica.wrapper, replica.optimizer)
    train(replica, range(3, STEPS))


def between_a_forward_pass_and_its_backward_pass(replica, line):
    loss = replica.wrapper(0)
    line(replica.wrapper, replica.optimizer)
    loss.backward()
    replica.optimizer.step()
    train(replica)


@pytest.mark.parametrize("run", [between_steps, between_a_forward_pass_and_its_backward_pass])
def test_the_line_in_the_middle_of_training(run):
    _, expected = outcome("wrap", partial(run, line=lambda model, optimizer: None))
    report, actual = outcome("wrap", partial(run, line=sgt.accelerate))
    assert_close(actual, expected, rtol=1e-5, atol=1e-6)
    assert_same_bits(actual)
    assert_sparse(report)


def test_training_goes_on_after_disable():
    assert_as_stock(
        "enable, wrap", training(after_step=lambda replica, step: sgt.disable() if step == 5 else None)
    )


@pytest.mark.parametrize("way", ["accelerate, wrap", "wrap, accelerate", "convert, wrap"])
def test_the_wrapper_gives_all_ranks_the_first_ones_tables(way):
    _, expected = outcome("wrap", lambda replica: None)
    _, actual = outcome(way, lambda replica: None)
    assert_close(actual["weights"], expected["weights"], rtol=0, atol=0)
    assert_same_bits(actual["weights"])


def test_an_optimizer_for_each_table():
    def run(replica):
        optimizers = [MOMENTUM(torch.optim, replica.model.users), ADAMW(torch.optim, replica.model.items)]
        for step in range(STEPS):
            replica.model.zero_grad()
            backward(replica, step)
            for optimizer in optimizers:
                optimizer.step()
        return [optimizer.state_dict()["state"] for optimizer in optimizers]

    assert_sparse(assert_as_stock("enable, wrap", run, alike=["weights", "seen"]))


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow, self.wide = nn.Embedding(ROWS, 3), nn.Embedding(2 * ROWS, 17)

    def forward(self, step):
        return lookup_loss(self.narrow, step) * lookup_loss(self.wide, step + 1)


class BareTables(nn.Module):
    """With a vector as a table, and a large matrix that is no table."""

    def __init__(self):
        super().__init__()
        self.factors, self.biases, self.matrix = (
            nn.Parameter(torch.randn(shape)) for shape in [(ROWS, WIDTH), (ROWS,), (WIDTH, ROWS)]
        )

    def forward(self, step):
        ids = ids_of(step).flatten()
        return (self.factors[ids] @ self.matrix + self.biases.index_select(0, ids)[:, None]).sin().mean()


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.max = (
            nn.EmbeddingBag(ROWS, WIDTH, mode=mode, padding_idx=0) for mode in ("mean", "max")
        )
        self.weighted, self.padded = nn.EmbeddingBag(ROWS, WIDTH, mode="sum"), nn.Embedding(ROWS, WIDTH, 0)
        self.weights = nn.Parameter(torch.randn(2 * BATCH))

    def forward(self, step):
        ids, offsets = ids_of(step).flatten(), torch.tensor([0, 3, 3, 4], device=DEVICE)
        ids[rank()] = 0
        bags = self.mean(ids, offsets) + self.max(ids, offsets) + self.weighted(ids, offsets, self.weights)
        return (bags + self.padded(ids[:4])).sin().sum()


class Shared(Model):
    def __init__(self):
        super().__init__()
        self.items.weight = self.users.weight


@each_way
@pytest.mark.parametrize("make_model", [Tables, Shared])
def test_nothing_but_tables_and_a_table_in_two_layers(make_model, way):
    assert_sparse(assert_as_stock(way, make_model=make_model))


@each_way_with_core
def test_bags_and_padding(way):
    assert_sparse(assert_as_stock(way, make_model=Bags))


@on(("accelerate, wrap", 2), ("wrap, accelerate", 3), ("enable, wrap", 2))
def test_bare_parameters(way):
    assert assert_as_stock(way, make_model=BareTables) == {"factors": "sparse", "biases": "sparse"}


@each_way
def test_a_frozen_table(way):
    def make_model():
        model = Model()
        model.users.requires_grad_(False)
        return model

    assert_dense(assert_as_stock(way, make_model=make_model), "users.weight", "frozen")


def test_a_parameter_that_is_frozen_between_wrapping_and_the_line():
    def run(replica, is_ours):
        replica.model.head.bias.requires_grad_(False)
        if is_ours:
            sgt.accelerate(replica.wrapper, replica.optimizer)
        replica.model.head.bias.requires_grad_(True)
        train(replica)

    _, expected = outcome("wrap", partial(run, is_ours=False))
    report, actual = outcome("wrap", partial(run, is_ours=True))
    assert_close(actual, expected, rtol=1e-5, atol=1e-6)
    assert "frozen or unfrozen" in report["users.weight"], report


def test_a_table_that_the_wrapper_ignores_stays_each_ranks_own():
    def make_model():
        model = Model()
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["users.weight"])
        return model

    assert_sparse(assert_as_stock("wrap, accelerate", make_model=make_model, alike=[]))


def test_our_own_layers():
    _, expected = outcome("wrap")
    report, actual = outcome(
        "wrap",
        make_model=partial(Model, layer=sgt.Embedding, sparse=True),
        make_optimizer=lambda family, model: ADAMW(sgt.optim, model),
    )
    assert_close(actual, expected, rtol=1e-5, atol=1e-6)
    assert_same_bits([actual["weights"], actual["state"]])
    assert_sparse(report)


@pytest.mark.cpu_backend
def test_stock_sparse_layers_keep_their_own_road():
    def make_model():
        model = Model()
        model.users.sparse = True
        return model

    def sgd(family, model):
        return family.SGD(model.parameters(), lr=0.02)

    assert_sparse(assert_as_stock("wrap, accelerate", make_model=make_model, make_optimizer=sgd))


@on(("convert, wrap", 2), ("wrap, convert", 3))
@pytest.mark.parametrize("name", ["SparseAdam", "lazy"])
def test_lazy_updates_move_the_rows_that_any_rank_listed(name, way):
    def make_optimizer(family, model):
        options = {"lr": 0.05, "eps": 1e-20}  # SparseAdam and Adam add `eps` in different places.
        if family is sgt.optim and name == "lazy":
            return family.Adam(model.parameters(), lazy=True, **options)
        return family.SparseAdam(model.parameters(), **options)

    def list_rows(replica, step):
        """Stock SparseAdam refuses dense gradients, and NCCL sparse ones."""
        for table in replica.model.parameters():
            assert table.grad.is_sparse == (replica.clipping is sgt)
            if not table.grad.is_sparse:
                table.grad = table.grad.to_sparse(1)

    def run(replica):
        train(replica, before_step=list_rows)
        for state in replica.optimizer.state.values():
            state["step"] = int(state["step"])  # Adam keeps a tensor.

    assert_sparse(assert_as_stock(way, run, make_model=Tables, make_optimizer=make_optimizer))


def test_a_converted_model_with_a_sweeping_optimizer():
    def is_sparse(replica, step):
        assert replica.model.users.weight.grad.is_sparse == (replica.clipping is sgt)

    def make_optimizer(family, model):
        return family.AdamW(model.parameters(), **OPTIMIZERS["AdamW"])

    assert_as_stock("convert, wrap", training(before_step=is_sparse), make_optimizer=make_optimizer)


@on(("convert, wrap", 2), ("wrap, convert", 3))
def test_bfloat16(way):
    def loss(model, step):
        return sum(table(ids_of(step)).float().sin().sum() for table in (model.users, model.items))

    def make_model():
        model = Model(loss).bfloat16()
        del model.head
        return model

    def sgd(family, model):
        return family.SGD(model.parameters(), lr=0.5, **{"deferred": True} if family is sgt.optim else {})

    report = assert_as_stock(
        way, make_model=make_model, make_optimizer=sgd, dtype=torch.bfloat16, tolerance=4e-3
    )
    assert_sparse(report)


def test_tables_of_several_dtypes_in_one_exchange():
    def make_model():
        model = Tables()
        model.narrow.float()
        model.wide.double()
        return model

    assert_sparse(assert_as_stock("wrap, accelerate", make_model=make_model, dtype=None, tolerance=2e-5))
