"""A read makes rows catch up, which rounds. One on a single rank must neither hang nor part the replicas."""

import copy
import gc
import io
import pickle
import time
import weakref
from unittest import mock

import pytest

pytest.importorskip("torch")

import torch
from torch.nn.parallel import DistributedDataParallel

import sparse_grad.torch as sgt
from tests.torch.ddp.replicas import (
    ADAMW,
    STEPS,
    Replica,
    assert_as_stock,
    assert_same_bits,
    each_way,
    ids_of,
    on,
    rank,
    replica_for,
    train,
    training,
    usual_loss,
)
from tests.torch.twins import assert_sparse

pytestmark = pytest.mark.ranks(2, 3)


def save(replica, step):
    file = io.BytesIO()
    torch.save([replica.wrapper.state_dict(), replica.optimizer.state_dict()["state"]], file)
    gc.collect()  # PyTorch 2.8 leaves the saved tensors in a cycle.
    return torch.load(io.BytesIO(file.getvalue()))


@torch.no_grad()
def validate(replica, step):
    return usual_loss(replica.model, 100 + step, size=30)


@torch.no_grad()
def score_all_items(replica, step):
    return replica.model.users(ids_of(100 + step)) @ replica.model.items.weight.T


def read_some_rows(replica, step):
    return replica.model.users.weight.data[ids_of(100 + step, 30)]


def read_the_optimizers_state(replica, step):
    return replica.optimizer.state[replica.model.items.weight]["exp_avg"].sum()


def copy_the_model(replica, step):
    return copy.deepcopy(replica.model).state_dict()


def read_the_gradient(replica, step):
    return replica.model.users.weight.grad.to_dense().cpu().numpy().copy()


READS = [save, validate, score_all_items, read_some_rows, read_the_optimizers_state, copy_the_model]


def only_on(reader, read):
    """The steps are early, so that in the end the report doesn't call the table dense."""
    return lambda replica, step: read(replica, step) if rank() == reader and step in (2, 5) else None


@each_way
@pytest.mark.parametrize("read", READS)
def test_a_read_on_rank_0_between_steps(read, way):
    assert_sparse(assert_as_stock(way, training(after_step=only_on(0, read))))


@on(("wrap, accelerate", 3), ("convert, wrap", 2))
@pytest.mark.parametrize("reader", [0, 1])
@pytest.mark.parametrize("read", [save, validate, read_the_gradient])
def test_a_read_on_one_rank_between_backward_and_step(read, reader, way):
    assert_sparse(assert_as_stock(way, training(before_step=only_on(reader, read))))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("moment", ["before_step", "after_step"])
def test_a_read_of_more_ids_than_a_rank_keeps_track_of(moment):
    def read(replica, step):
        with mock.patch("sparse_grad.torch._table.replica._MOST_IDS", 10):
            return validate(replica, step)

    assert_sparse(assert_as_stock("wrap, accelerate", training(**{moment: only_on(1, read)})))


@pytest.mark.core
@pytest.mark.ranks(2)
def test_each_rank_reads_something_else_at_another_time():
    def read(replica, step):
        return READS[step % len(READS)](replica, step) if step % 2 == rank() else None

    run = training(before_step=only_on(1, save), after_step=read)
    assert_as_stock("wrap, accelerate", run, dtype=torch.float32, tolerance=2e-5)


@each_way
def test_rank_0_validates_after_every_step(way):
    run = training(after_step=lambda replica, step: validate(replica, step) if rank() == 0 else None)
    assert_sparse(assert_as_stock(way, run))


@on(("wrap, accelerate", 3))
@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}], ids=["plain", "momentum"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_rank_0_logs_the_gradients_norm_in_every_step(dtype, options, way):
    """That sums its duplicates, which the other ranks leave to their update."""

    def log(replica, step):
        return replica.model.items.weight.grad.norm().item() if rank() == 0 else None

    def sgd(family, model):
        return family.SGD(model.parameters(), lr=0.02, **options)

    report = assert_as_stock(way, training(before_step=log), 2e-5, make_optimizer=sgd, dtype=dtype)
    assert_sparse(report)


@each_way
@pytest.mark.parametrize("kept", ["a state_dict", "a view"])
def test_rank_0_keeps_the_tables_memory_for_a_while(kept, way):
    def run(replica):
        model = replica.model
        train(replica, range(4))
        if rank() == 0:
            view = (
                model.state_dict()["users.weight"] if kept == "a state_dict" else model.users.weight.data[:9]
            )
        train(replica, range(4, 7))
        seen = view.clone() if rank() == 0 else None
        view = None
        train(replica, range(7, 16))
        return seen

    assert_sparse(assert_as_stock(way, run))


@each_way
def test_all_ranks_write_to_a_table(way):
    def write(replica, step):
        replica.model.users.weight.data[step].zero_()
        if step == 4:
            replica.model.items.weight.data.clamp_(-1, 1)

    assert_sparse(assert_as_stock(way, training(after_step=write)))


@each_way
@pytest.mark.parametrize("into", ["a new job", "the running job"])
def test_resuming_from_rank_0s_checkpoint(into, way, tmp_path):
    def run(replica):
        path = tmp_path / f"{replica.way}.pt"
        train(replica, range(5))
        if rank() == 0:
            torch.save([replica.wrapper.state_dict(), replica.optimizer.state_dict()], path)
        train(replica, range(5, 8))
        resumed = Replica(replica.way) if into == "a new job" else replica
        weights, state = torch.load(path, map_location="cpu")
        resumed.wrapper.load_state_dict(weights)
        resumed.optimizer.load_state_dict(state)
        train(resumed, range(5, STEPS))
        if resumed.way == way:
            assert_sparse(sgt.report(resumed.model))
        return resumed.state()

    assert_as_stock(way, run, alike=["weights", "state", "seen"])


def pickled(wrapper):
    return pickle.loads(pickle.dumps(wrapper))


@each_way
@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_of_the_wrapper_trains_and_so_does_the_original(duplicate, way):
    def run(replica):
        train(replica, range(4))
        twin = copy.copy(replica)
        twin.wrapper = duplicate(replica.wrapper)
        twin.model = twin.wrapper.module
        twin.optimizer = ADAMW(sgt.optim if replica.clipping is sgt else torch.optim, twin.model)
        train(twin, range(100, 104))
        train(replica, range(4, STEPS))
        return twin.state()

    assert_sparse(assert_as_stock(way, run, alike=["weights", "state", "seen"]))


@each_way
def test_a_wrapper_is_freed_and_its_model_trains_on(way):
    """First in a new wrapper, and then alone."""

    def run(replica):
        for start in 0, 100:
            train(replica, range(start, start + 4))
            wrapper, replica.wrapper = weakref.ref(replica.wrapper), replica.model
            gc.collect()
            assert wrapper() is None
            if start == 0:
                replica.wrapper = DistributedDataParallel(replica.model)
        assert_same_bits(replica.state())
        train(replica, range(STEPS))

    assert_sparse(assert_as_stock(way, run, alike=[]))


@each_way
def test_the_tables_are_freed(way):
    with replica_for(way) as replica:
        train(replica, range(4))
        table, is_cuda = weakref.ref(replica.model.users.weight), replica.model.users.weight.is_cuda
        vars(replica).clear()
        gc.collect()
        # On a GPU the backward pass has a thread of its own, which may be slow to let go of its graph.
        deadline = time.monotonic() + 10
        while is_cuda and table() is not None and time.monotonic() < deadline:
            time.sleep(0.01)
            gc.collect()
        assert table() is None
