"""What frameworks do around a wrapper, beyond a plain loop."""

import copy
import gc
from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch.distributed._composable import replicate
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import sparse_grad.torch as sgt
from tests.torch.ddp.replicas import (
    Model,
    assert_as_stock,
    assert_same_bits,
    each_way,
    ids_of,
    lookup_loss,
    model_with,
    rank,
    replica_for,
    train,
    training,
    usual_loss,
    whole_loss,
)
from tests.torch.devices import DEVICE
from tests.torch.twins import WIDTH, Factors, assert_sparse

pytestmark = pytest.mark.ranks(2)


@pytest.mark.cpu_backend
@pytest.mark.parametrize("way", ["enable, wrap", "wrap, accelerate"])
def test_a_compiled_wrapper(way):
    def run(replica):
        compiled = torch.compile(replica.wrapper, backend="eager")
        train(replica, range(3), lambda _, step: compiled(ids_of(step)).backward())
        torch.compiler.reset()

    assert_as_stock(way, run, make_model=Factors)


@pytest.mark.parametrize("is_leaf", [True, False])
def test_whole_passes_within_the_hook_of_another_backward_pass(is_leaf):
    """That is how gradient caching works."""

    def backward(replica, step):
        @torch.enable_grad()
        def replay(_):
            for part in range(2):
                replica.wrapper(2 * step + part).backward()

        loss = torch.zeros((), requires_grad=True)
        loss = loss if is_leaf else 2 * loss
        loss.register_hook(replay)
        loss.backward()

    assert_sparse(assert_as_stock("enable, wrap", training(backward=backward)))


@each_way
def test_a_rank_that_has_read_rows_joins(way):
    @torch.no_grad()
    def read(replica, step):
        replica.model.users(ids_of(500 + step, 20))

    def run(replica):
        with replica.wrapper.join():
            train(replica, range(5 + 4 * rank()), after_step=read)

    assert_as_stock(way, run, alike=["weights"])


def test_a_table_goes_back_to_the_reducer_while_two_backward_passes_share_a_step():
    def loss(model, step):
        tables = lookup_loss(model.users, step) + lookup_loss(model.items, step) + whole_loss(model.users)
        return tables, model.head(tables.new_full((WIDTH,), rank() + step / 9)).square().sum()

    def backward(replica, step):
        for part in replica.wrapper(step):
            part.backward()

    run = training(steps=range(66), backward=backward)
    assert_as_stock("wrap, accelerate", run, make_model=model_with(loss))


@pytest.mark.parametrize(
    "options",
    [{"init_sync": False}, {"make_model": partial(Model, max_norm=1.0)}],
    ids=["init_sync", "max_norm"],
)
def test_replicas_that_differ_in_stock_are_not_repaired(options):
    def read(replica, step):
        return replica.model.users.weight.norm().item() if (rank(), step) == (0, 5) else None

    assert_as_stock("wrap, accelerate", training(before_step=read), alike=[], **options)


def test_rank_0_has_a_copy_of_the_wrapper_when_all_enable():
    with replica_for("wrap") as replica:
        average = copy.deepcopy(replica.wrapper) if rank() == 0 else None
        sgt.enable()
        train(replica)
        assert_sparse(sgt.report(replica.model))
        assert_same_bits(replica.state())
    del average


def test_rank_0_alone_repeats_the_line():
    def repeat(replica, step):
        if (rank(), step) == (0, 3) and replica.way != "wrap":
            sgt.accelerate(replica.wrapper, replica.optimizer)

    assert_sparse(assert_as_stock("wrap, accelerate", training(after_step=repeat)))


def test_a_table_is_sparse_again_without_its_wrapper():
    def loss(model, step):
        return usual_loss(model, step) + (whole_loss(model.users) if step == 3 else 0)

    with replica_for("wrap, accelerate", make_model=model_with(loss)) as replica:
        train(replica, range(4))
        replica.wrapper = replica.model
        gc.collect()
        train(replica, range(4, 16))
        assert_sparse(sgt.report(replica.model))


@pytest.mark.parametrize("way", ["wrap, accelerate", "enable, wrap"])
@pytest.mark.parametrize("layer", [torch.nn.Embedding, torch.nn.EmbeddingBag])
def test_a_table_behind_an_output_that_the_loss_leaves_out_takes_no_step(layer, way):
    def outputs(model, step):
        return lookup_loss(model.users, step), lookup_loss(model.items, step)

    def backward(replica, step):
        sum(replica.wrapper(step)[: 1 + (step < 4)]).backward()

    options = {"make_model": partial(Model, outputs, layer), "find_unused_parameters": True}
    assert_sparse(assert_as_stock(way, training(backward=backward), **options))


def test_replicate():
    results = []
    for is_ours in False, True:
        torch.manual_seed(rank())
        model = replicate(Model().to(DEVICE, torch.float64))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        if is_ours:
            sgt.accelerate(model, optimizer)
        for step in range(8):
            optimizer.zero_grad()
            model(step).backward()
            optimizer.step()
        results.append(dict(model.state_dict()))
    assert_close(*results, rtol=1e-5, atol=1e-6)
    assert_same_bits(results[1])
    assert_sparse(sgt.report(model))


def test_a_subclass_that_only_holds_other_wrappers():
    class Separate(DistributedDataParallel):
        def __init__(self, module):
            super(DistributedDataParallel, self).__init__()
            self.module = module

    with sgt.enable():
        assert set(vars(Separate(Model()))) == set(vars(torch.nn.Module()))
