"""A sharded keyed table against a plain one in one process, on the joined batch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sparse_grad as sg
from sparse_grad import distributed as dist
from tests.distributed.support import LAST, RANK, SIZE, cases, several_ranks

KEYS = np.random.default_rng(0).integers(-(2**63), 2**63, 60)


def trainer(kind, reducer=None, deferred=False, **options):
    table = kind(3, **{"min_count": 2, "init": 0.5, "dtype": np.float64, "seed": 0, **options})
    optimizer = sg.optim.Adam(table, lr=0.05, lazy=True, deferred=deferred)

    def loss(a, b):
        return np.mean(((table(a) * table(b)).sum(1) - 1) ** 2)

    return {"table": table, "optimizer": optimizer}, sg.TrainStep(
        loss, optimizer, reducer=reducer, clip_norm=0.3
    )


def sharded(comm=None, **options):
    return trainer(dist.ShardedKeyedEmbedding, dist.GradReducer(comm=comm), comm=comm, **options)


def batch(number, n=16):
    return tuple(np.random.default_rng(number).choice(KEYS, (2, n)))


def assert_same_table(ours, alone, comm=None):
    assert_allclose(ours["table"].vectors(KEYS), alone["table"].vectors(KEYS), 1e-6, 1e-9)
    assert sorted(dist.allgather(ours["table"].keys(), comm=comm)) == sorted(alone["table"].keys())


@cases(["lazy", "deferred"])
def check_keyed_training_matches_one_process(case):
    deferred = case == "deferred"
    (ours, step), (alone, reference) = (
        sharded(deferred=deferred),
        trainer(sg.nn.KeyedEmbedding, None, deferred),
    )
    for number, n in enumerate([24, 13, 1, 5, 24]):
        got, expected = step(*dist.shard(batch(number, n))), reference(*batch(number, n))
        assert_allclose([got.loss, got.grad_norm], [expected.loss, expected.grad_norm], 1e-6)
        if number == 2:
            assert ours["table"].remove(dist.shard(KEYS[:20])) == alone["table"].remove(KEYS[:20]) > 0
    assert ours["table"].evict(idle_steps=1) == alone["table"].evict(idle_steps=1) > 0
    assert_same_table(ours, alone)


def check_a_keyed_checkpoint_resumes_on_any_ranks(folder):
    from mpi4py import MPI

    ours, step = sharded(seed=None)
    for number in range(3):
        step(*dist.shard(batch(number)))
    ours["table"].remove(KEYS[:9])
    dist.save(folder / "file", **ours)
    fewer = MPI.COMM_WORLD.Split(RANK == 0)
    (same, same_step), (other, other_step) = sharded(), sharded(fewer)
    alone, alone_step = trainer(sg.nn.KeyedEmbedding)
    dist.load(folder / "file", **same), dist.load(folder / "file", comm=fewer, **other)
    sg.load(folder / "file", **alone)
    for number in range(3, 6):
        step(*dist.shard(batch(number))), same_step(*dist.shard(batch(number)))
        other_step(*dist.shard(batch(number), comm=fewer)), alone_step(*batch(number))
    for name, array in ours["table"].state_dict().items():
        assert_array_equal(same["table"].state_dict()[name], array)
    assert_same_table(ours, alone), assert_same_table(other, alone, fewer)
    with pytest.raises(sg.CheckpointError, match="with its layer"):
        dist.load(folder / "file", optimizer=same["optimizer"])


def check_a_keyed_lookup_that_fails_anywhere_admits_nothing():
    table = dist.ShardedKeyedEmbedding(2, max_rows=3 if RANK == LAST else 100)
    with pytest.raises(ValueError, match="max_rows is 3"):
        sg.grad(lambda: table(KEYS).sum(), wrt=table)()
    with pytest.raises(TypeError, match="float"):
        table(np.ones(2) if RANK == LAST else KEYS[:2])
    assert len(table) == 0


def check_patterned_keys_are_spread_evenly():
    table = dist.ShardedKeyedEmbedding(1)
    assert not table(KEYS).any()
    assert len(table) == 0
    table.admit(np.arange(6000) * 12 << 32)
    assert abs(len(table) - 6000 / SIZE) < 150


@several_ranks
def check_a_plain_keyed_table_cannot_be_replicated():
    parts, step = trainer(sg.nn.KeyedEmbedding, dist.GradReducer())
    with pytest.raises(ValueError, match="ShardedKeyedEmbedding"):
        step(*batch(RANK))
    with pytest.raises(ValueError, match="ShardedKeyedEmbedding"):
        dist.broadcast_parameters(parts["table"])


def check_a_keyed_gradient_that_one_rank_reduces_alone_keeps_its_keys():
    from mpi4py import MPI

    table = sg.nn.KeyedEmbedding(1, max_rows=2, init=0)
    grads = sg.grad(lambda: table([1, 2]).sum(), wrt=table)()
    late = dist.allreduce(grads[0], comm=MPI.COMM_SELF) + dist.GradReducer(comm=MPI.COMM_SELF)(grads)[0]
    table.remove([1]), table.admit([3])
    sg.optim.SGD(table, lr=1).step([late])
    assert_array_equal(table.vectors([2, 3]), [[-2], [0]])


@several_ranks
def check_the_gradient_of_a_keyed_table_cannot_be_reduced():
    table = sg.nn.KeyedEmbedding(2)
    gradient = sg.grad(lambda: table(KEYS[[RANK]]).sum(), wrt=table.weight)()
    for value in (gradient, 0.5 * gradient, gradient.coalesce(), gradient.to_coo()):
        with pytest.raises(ValueError, match="gradient of a keyed table"):
            dist.allreduce(value)
