"""A job that goes wrong ends, as it does in stock PyTorch."""

import os
import signal
from functools import partial

import pytest

pytest.importorskip("torch")

from torch import distributed

from tests.torch.ddp.replicas import (
    WAYS,
    Replica,
    ids_of,
    is_last_rank,
    model_with,
    replica_for,
    train,
    usual_loss,
)
from tests.torch.ranks import backend_for

pytestmark = pytest.mark.ranks


@pytest.fixture
def gloo_pool(request, pool):
    if backend_for(request.config.getoption("--tables-on"), 2) == "nccl":
        pytest.skip("NCCL's ranks wait for their timeout, or for the launcher to end them")
    return pool


def without_items(is_left_out):
    def loss(model, step):
        if step == 3 and is_left_out():
            return model.head(model.users(ids_of(step))).sum()
        return usual_loss(model, step)

    return model_with(loss)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", WAYS)
def test_an_unused_table_is_an_error_at_the_next_forward(way):
    with replica_for(way, make_model=without_items(lambda: True)) as replica:
        train(replica, range(4))
        with pytest.raises(
            RuntimeError, match=r"^items\.weight got no gradient.*find_unused_parameters=True"
        ):
            replica.wrapper(4)


def train_while_one_rank_leaves_a_table_unused():
    train(Replica("wrap, accelerate", without_items(is_last_rank)))


def test_the_rank_that_leaves_a_table_unused_ends_the_job(gloo_pool):
    failures = gloo_pool.run(2, train_while_one_rank_leaves_a_table_unused)
    assert "items.weight got no gradient" in failures[1]
    assert "Connection" in failures[0]


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def train_until_a_rank_dies(moment):
    replica = Replica("wrap, accelerate")
    train(replica, range(3))
    if is_last_rank() and moment == "between steps":
        die()
    elif is_last_rank():
        send, calls = distributed.all_to_all_single, []

        def send_once(*args, **kwargs):
            calls.append(die() if calls else send(*args, **kwargs))

        distributed.all_to_all_single = send_once
    train(replica)


@pytest.mark.parametrize("moment", ["between steps", "within an exchange"])
def test_a_rank_that_dies_ends_the_others(moment, gloo_pool):
    failures = gloo_pool.run(3, partial(train_until_a_rank_dies, moment))
    assert failures[2] == f"died with exit code {-signal.SIGKILL}"
    for rank in 0, 1:
        assert "loss.backward()" in failures[rank]
        assert "Timed out" not in failures[rank]
