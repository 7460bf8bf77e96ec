"""Ranks that use their tables differently from one another, or from step to step."""

import pytest

pytest.importorskip("torch")

import torch

from tests.torch.ddp.replicas import (
    WAYS,
    assert_as_stock,
    assert_dense,
    each_way,
    each_way_with_core,
    ids_of,
    is_last_rank,
    lookup_loss,
    model_with,
    on,
    rank,
    training,
    usual_loss,
    whole_loss,
)
from tests.torch.devices import DEVICE
from tests.torch.twins import ROWS, assert_sparse

pytestmark = pytest.mark.ranks(2, 3)


def head_loss(model, step):
    return model.head(ids_of(step).repeat(1, 2).double().sin()).square().mean()


@each_way_with_core
def test_uneven_and_empty_batches(way):
    """In one step no rank has any ids."""

    def loss(model, step):
        return usual_loss(model, step, size=0 if step == 5 else [0, 1, 9][(step + rank()) % 3])

    assert_sparse(assert_as_stock(way, make_model=model_with(loss)))


@each_way
def test_all_ranks_list_the_same_rows(way):
    def loss(model, step):
        ids = torch.tensor([step, 0, ROWS - 1, 0], device=DEVICE)
        return model.head(model.users(ids) * model.items(ids) + rank()).square().mean()

    assert_sparse(assert_as_stock(way, make_model=model_with(loss)))


def without_items(model, step):
    return lookup_loss(model.users, step) + head_loss(model, step)


def only_tables(model, step):
    return lookup_loss(model.users, step) + lookup_loss(model.items, step)


# What a rank leaves out, and when.
OMISSIONS = {
    "a table on one rank": (without_items, lambda step: is_last_rank()),
    "a table on each rank in turn": (without_items, lambda step: step % 3 == rank()),
    "a table on all ranks": (without_items, lambda step: step in (0, 1, 5, 6)),
    "all tables on one rank": (head_loss, lambda step: rank() == 0 and step % 4 < 3),
    "all tables on all ranks": (head_loss, lambda step: step in (0, 4, 5)),
    "the dense parameters on one rank": (only_tables, lambda step: is_last_rank()),
    "the dense parameters on all ranks": (only_tables, lambda step: step in (0, 4, 5)),
}


@each_way
@pytest.mark.parametrize("omission", OMISSIONS)
def test_unused_parameters(omission, way):
    partial_loss, applies = OMISSIONS[omission]

    def loss(model, step):
        return (partial_loss if applies(step) else usual_loss)(model, step)

    def have_gradients(replica, step):
        return [parameter.grad is not None for parameter in replica.model.parameters()]

    run = training(before_step=have_gradients)
    assert_sparse(assert_as_stock(way, run, make_model=model_with(loss), find_unused_parameters=True))


def with_extra_loss(extra, applies):
    def loss(model, step):
        return usual_loss(model, step) + (extra(model.items) if applies(step) else 0)

    return model_with(loss)


@each_way_with_core
def test_a_table_that_one_rank_uses_whole_for_a_moment(way):
    make_model = with_extra_loss(whole_loss, lambda step: step in (2, 3) and is_last_rank())
    assert_sparse(assert_as_stock(way, make_model=make_model))


@each_way
def test_one_rank_uses_a_table_whole_while_another_leaves_it_unused(way):
    def loss(model, step):
        if step not in (2, 3):
            return usual_loss(model, step)
        return without_items(model, step) + (whole_loss(model.items) if is_last_rank() else 0)

    assert_sparse(assert_as_stock(way, make_model=model_with(loss), find_unused_parameters=True))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("who", ["one rank", "all ranks"])
def test_a_table_that_is_used_whole_for_long(who, way):
    """Long enough for it to rest, to go back to the reducer, and to be tried again."""
    make_model = with_extra_loss(whole_loss, lambda step: who == "all ranks" or is_last_rank())
    assert_dense(assert_as_stock(way, training(steps=range(100)), make_model=make_model), "items.weight")


@pytest.mark.ranks(3)
def test_a_table_that_rested_on_one_rank_becomes_sparse_again():
    make_model = with_extra_loss(whole_loss, lambda step: 2 <= step < 25 and is_last_rank())
    assert_sparse(assert_as_stock("wrap, accelerate", training(steps=range(100)), make_model=make_model))


@on(("wrap, accelerate", 3), ("enable, wrap", 2))
@pytest.mark.parametrize("who", ["one rank", "all ranks"])
def test_a_penalty_on_a_whole_table(who, way):
    make_model = with_extra_loss(
        lambda table: 0.01 * table.weight.square().sum(), lambda step: who == "all ranks" or is_last_rank()
    )
    assert_dense(assert_as_stock(way, make_model=make_model), "items.weight")


def test_a_slice_of_a_table_in_one_ranks_loss():
    make_model = with_extra_loss(lambda table: table.weight[3:8].sin().sum(), lambda step: is_last_rank())
    assert_sparse(assert_as_stock("wrap, accelerate", make_model=make_model))
