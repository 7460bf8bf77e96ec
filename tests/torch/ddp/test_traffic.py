"""What the ranks send. PyTorch's profiler sees every collective, those of the C++ reducer too."""

import math
from functools import partial
from unittest import mock

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.testing import assert_close

from rowtensor.lowlevel import exchange_cost
from tests.torch.ddp.replicas import (
    Model,
    assert_as_stock,
    bits,
    each_way,
    each_way_with_core,
    ids_of,
    is_last_rank,
    model_with,
    on,
    outcome,
    rank,
    replica_for,
    train,
    training,
    usual_loss,
    whole_loss,
)
from tests.torch.devices import DEVICE
from tests.torch.twins import ROWS, WIDTH, assert_sparse

pytestmark = pytest.mark.ranks(2, 3)
BYTES = {"unsigned char": 1, "int": 4, "float": 4, "long int": 8, "long": 8, "double": 8}


def messages(way, run, **options):
    """The name and the bytes of each of this rank's collectives, once the wrapper has settled down."""
    with replica_for(way, **options) as replica:
        train(replica, range(100, 103))
        with torch.autograd.profiler.profile(record_shapes=True, use_kineto=True) as profile:
            run(replica)
    events = [
        event for event in profile.kineto_results.events() if event.name().startswith(("gloo:", "nccl:"))
    ]
    return [
        (
            event.name().partition(":")[2],
            sum(
                math.prod(shape) * BYTES[dtype]
                for shape, dtype in zip(event.shapes(), event.dtypes(), strict=True)
            ),
        )
        for event in events
    ]


def loss_of_distinct_rows(model, step, size):
    ids = (torch.arange(2 * size, device=DEVICE) + 7 * step + 31 * rank()) % ROWS
    return model.head(model.users(ids) * model.items(ids)).sin().sum()


def bytes_sent(way, rows, batch):
    def make_model():
        model = Model(partial(loss_of_distinct_rows, size=batch))
        model.users, model.items = nn.Embedding(rows, WIDTH), nn.Embedding(rows, WIDTH)
        return model

    return sum(size for _, size in messages(way, training(steps=range(3)), make_model=make_model))


@each_way
def test_bytes_follow_the_batch_and_not_the_table(way):
    small = bytes_sent(way, ROWS, 4)
    assert bytes_sent(way, 100 * ROWS, 4) == small
    assert 2 * small < bytes_sent(way, ROWS, 16) < 4 * small


@each_way
def test_rows_travel_with_the_notes_while_their_number_holds(way):
    """Step 2 has more than there is room for, and later steps fit into the room that it leaves."""

    def loss(model, step):
        return loss_of_distinct_rows(model, step, {2: 12, 4: 1}.get(step, 4))

    sent = messages(way, training(steps=range(6)), make_model=model_with(loss))
    assert [name for name, _ in sent].count("all_to_all") == 6 + 1
    assert_sparse(assert_as_stock(way, make_model=model_with(loss)))


@pytest.mark.ranks(2)
def test_the_count_sees_stocks_whole_tables():
    assert bytes_sent("wrap", ROWS, 4) == 3 * 8 * (2 * ROWS * WIDTH + WIDTH + 1)


def choosing(algorithm):
    return mock.patch.object(exchange_cost, "choose", return_value=algorithm)


@on(("wrap, accelerate", 3), ("convert, wrap", 2))
@pytest.mark.parametrize("algorithm", ["allgather", "owner"])
def test_only_collectives_that_nccl_has_too(algorithm, way):
    """With a dense step and a repair. Gloo gives its reduction of sparse tensors another name."""

    def loss(model, step):
        return usual_loss(model, step) + (whole_loss(model.items) if step == 1 and is_last_rank() else 0)

    def read(replica, step):
        return replica.model.users.weight.sum().item() if (step, rank()) == (2, 1) else None

    with choosing(algorithm):
        sent = messages(way, training(steps=range(5), before_step=read), make_model=model_with(loss))
    assert {name for name, _ in sent} == {"all_reduce", "all_to_all", "broadcast"}, sent


def overlapping_loss(model, step):
    """Most rows that a step lists are listed by several ranks, and a rank sometimes lists none."""
    ids = ids_of(step, 0 if step == rank() else 12) % 16 + 10 * step
    return model.head(model.users(ids) * model.items(ids.flip(0))).sin().sum()


@each_way_with_core
def test_summing_by_owners(way):
    with choosing("owner") as choose:
        assert_sparse(assert_as_stock(way, make_model=model_with(overlapping_loss)))
    choose.assert_called()


@pytest.mark.ranks(4)
def test_gathering_and_owners_give_the_same_bits():
    """Both add in rank order. They divide at different points, which on four ranks doesn't round."""
    results = []
    for algorithm in "allgather", "owner":
        with choosing(algorithm):
            results.append(bits(outcome("wrap, accelerate", make_model=model_with(overlapping_loss))[1]))
    assert_close(*results, rtol=0, atol=0)
