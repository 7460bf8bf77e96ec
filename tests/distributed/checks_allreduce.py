from unittest import mock

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

import sparse_grad as sg
from bench.engines.ours_mpi import metered_world
from rowtensor import COOTensor, RowTensor
from rowtensor.lowlevel import exchange_cost
from sparse_grad import distributed as dist
from sparse_grad.distributed import _group
from tests.distributed.support import (
    ALGORITHMS,
    LAST,
    RANK,
    SIZE,
    assert_replicated,
    cases,
    dense64,
    normal,
    random_rows,
    several_ranks,
)

TOLERANCES = {"float32": 1e-5, "float64": 1e-12, "float16": 1e-3, "bfloat16": 8e-3}
TABLES = {
    "few_rows": (7, (1000, 3)),
    "full": (400, (37, 5)),
    "one_axis": (30, (50,)),
    "three_axes": (9, (11, 2, 3)),
    "fewer_rows_than_ranks": (3, (1, 4)),
    "no_columns": (5, (9, 0)),
    "large": (3000, (5000, 70)),
}


@cases(TABLES)
def check_algorithms_match_numpy_and_each_other(table):
    n, shape = TABLES[table]
    for dtype, tolerance in TOLERANCES.items():
        # Rank 1 has no rows, and the others different numbers.
        parts = [random_rows(r, 0 if r == 1 else n + r, shape, np.dtype(dtype)) for r in range(SIZE)]
        for op, divisor in (("sum", 1), ("mean", SIZE)):
            outs = [dist.allreduce(parts[RANK], op, algorithm=a) for a in (None, *ALGORITHMS)]
            for out in outs:
                assert (type(out), out.dtype, out.shape, out.is_coalesced) == (RowTensor, dtype, shape, True)
                assert_array_equal(out.indices, np.unique(np.concatenate([p.indices for p in parts])))
                assert out.values.tobytes() == outs[0].values.tobytes()
            assert_allclose(
                dense64(outs[0]), sum(map(dense64, parts)) / divisor, tolerance, 20 * tolerance**1.5 + 2e-5
            )
            assert_replicated(outs[0].values)


@cases(ALGORITHMS)
def check_sparse_corners(algorithm):
    def mean(x):
        return dist.allreduce(x, "mean", algorithm=algorithm)

    def rows(ids, values, dtype=np.float32):
        return RowTensor(ids, np.array(values, dtype), (5,))

    for nothing in (None, rows([], [])):
        out = mean(rows([2], [6]) if RANK == LAST else nothing)
        assert (out.indices.tolist(), out.values.tolist()) == ([2], [6 / SIZE])
    assert mean(None) is None
    assert mean(rows([], [])).values.shape == (0,)

    out = mean(rows([4, 0, 0, 1], [np.nan if RANK == LAST else 1, 3, -3, np.inf]))
    assert out.indices.tolist() == [0, 1, 4]
    assert_array_equal(out.values, [0, np.inf, np.nan])

    assert mean(rows([3] * 4096, [1] * 4096, np.float16)).values.tolist() == [4096]
    if SIZE > 1:  # one rank's sum is beyond float16, but the mean isn't
        assert np.isfinite(mean(rows([3, 3], [4e4, 4e4], np.float16) if RANK == 0 else None).values).all()

    integers = rows([1, 1], [2**60, 1], np.int64)
    assert dist.allreduce(integers, algorithm=algorithm).values.tolist() == [SIZE * (2**60 + 1)]
    assert mean(rows([1], [RANK], np.int32)).values.tolist() == [LAST / 2]
    assert_allclose(mean(rows([1, 1], [1j, RANK], np.complex64)).values, [1j + LAST / 2], 1e-6)


def check_ids_beyond_32_bits():
    for algorithm in (None, "allgather", "owner"):
        out = dist.allreduce(RowTensor([2**62, RANK], [1.0, 2.0], (2**62 + 1,)), algorithm=algorithm)
        assert (out.indices.tolist(), out.values.tolist()) == ([*range(SIZE), 2**62], [2] * SIZE + [SIZE])


def check_results_do_not_alias_inputs():
    values = np.ones((2, 3))
    for out in (dist.allreduce(RowTensor([0, 1], values, (2, 3))).values, dist.allreduce(values)):
        assert not np.shares_memory(out, values)
    assert_array_equal(values, 1)


def check_one_dense_value_makes_the_result_dense():
    out = dist.allreduce(np.ones(3) if RANK == 0 else RowTensor([1], [2.0], (3,)) if RANK == LAST else None)
    assert out.tolist() == ([1, 3, 1] if SIZE > 1 else [1, 1, 1])


def check_coo_stays_coo():
    def part(rank):
        return COOTensor([[rank, 2], [0, 1], [0, 1]], [1.0, 2.0, rank], (4, 3))

    out = dist.allreduce(part(RANK))
    assert (type(out), len(out.indices), out.is_coalesced) == (COOTensor, SIZE + 1, True)
    assert_array_equal(out.to_dense(), sum(part(r).to_dense() for r in range(SIZE)))


@cases(["sum", "mean", "prod", "max", "min"])
def check_dense(op):
    for shape in ((), (0, 3), (5, 3), (20_001,)):
        for dtype in (np.float32, np.float16, bfloat16, np.int32, bool, ">f8"):
            parts = [(2 * normal(r, *shape)).astype(dtype) for r in range(SIZE)]
            out = dist.allreduce(parts[RANK].T, op).T
            exact = getattr(np, op)(np.array([part.astype(np.float64) for part in parts]), axis=0)
            assert out.shape == shape
            assert_allclose(out.astype(np.float64), exact, TOLERANCES.get(out.dtype.name, 0), 1e-6)
            if dtype not in (np.int32, bool):
                assert out.dtype.name == np.dtype(dtype).name
            assert_replicated(out)
    for rank in {0, LAST}:
        assert np.isnan(dist.allreduce(np.full(20_001, np.nan if rank == RANK else 1.0), op)).all()
        assert np.isnan(dist.allreduce(np.nan if rank == RANK else 1.0, op))


def check_half_precision_sums_in_float32():
    out = dist.allreduce(np.float16(2048 if RANK == 0 else 1))
    assert out == np.float16(2048 + LAST)
    assert dist.allreduce(np.float16(60_000), "mean") == 60_000


@several_ranks
def check_long_messages_are_split():
    comm, rows, array = metered_world(), random_rows(RANK, 300, (400, 9)), normal(RANK, 9001)

    def everything():
        dist.send(array, (RANK + 1) % SIZE, comm=comm)
        return [
            *(dist.allreduce(rows, algorithm=algorithm, comm=comm).values for algorithm in ALGORITHMS),
            *(f(array, comm=comm) for f in (dist.allreduce, dist.allgather, dist.broadcast, dist.alltoall)),
            dist.recv((RANK - 1) % SIZE, comm=comm),
        ]

    whole = everything()
    assert comm.longest > 8000
    comm.reset()
    with mock.patch.object(_group, "MAX_MESSAGE_BYTES", 1001):
        in_pieces = everything()
    assert comm.longest == 1001
    for a, b in zip(whole, in_pieces, strict=True):
        assert_array_equal(a, b)


@several_ranks
@cases(ALGORITHMS)
def check_traffic_follows_the_cost_model(algorithm):
    comm, shape = metered_world(), (20_000, 16)
    # Only the first tenth of the table is used, which must not burden one owner.
    ids = np.random.default_rng(RANK).integers(0, 2000, 1500)
    out = dist.allreduce(
        RowTensor(ids, np.ones((1500, 16), np.float32), shape), algorithm=algorithm, comm=comm
    )
    listed = dist.allreduce(len(np.unique(ids)), "mean")
    predicted = exchange_cost.received_bytes(algorithm, SIZE, listed, len(out.indices), shape[0], 64)
    assert_allclose(dist.allreduce(comm.received, "mean"), predicted, 0.01)
    assert_allclose(dist.allgather(comm.sent), predicted, 0.15)


def mixed_gradients(rank):
    return [
        random_rows(rank, 20 + rank, (30, 4)),
        normal(rank, 3, 2).astype(np.float32),
        None,
        normal(rank, 70_000).astype(np.float32),
        None if rank == 0 else random_rows(rank, 5, (30,), np.float64),
        normal(rank)[()],
        normal(rank, 30, 2) if rank == LAST else random_rows(rank, 5 * rank, (30, 2), np.float64),
    ]


def as_dense(gradient):
    return 0 if gradient is None else dense64(gradient) if isinstance(gradient, RowTensor) else gradient


@cases(["float32", "float16", "bfloat16"])
def check_reducer_on_mixed_gradients(wire):
    wire_dtype, grads = None if wire == "float32" else wire, mixed_gradients(RANK)
    for mean in (True, False):
        outs = [dist.GradReducer(mean, wire_dtype, algorithm=algorithm)(grads) for algorithm in ALGORITHMS]
        assert (type(outs[0][0]), outs[0][0].dtype, outs[0][1].dtype, outs[0][2]) == (
            RowTensor,
            "f4",
            "f4",
            None,
        )
        for position, parts in enumerate(zip(*map(mixed_gradients, range(SIZE)), strict=True)):
            got = [np.asarray(as_dense(out[position])) for out in outs]
            expected = sum(map(as_dense, parts)) / (SIZE if mean else 1)
            assert_allclose(got[0], expected, TOLERANCES[wire], 10 * TOLERANCES[wire])
            assert got[0].tobytes() == got[1].tobytes() == got[2].tobytes()
            assert_replicated(got[0])


def check_reducer_follows_placement():
    params = [
        sg.Parameter(np.zeros(2 + RANK * (p != "replicated")), placement=p)
        for p in ("local", "replicated", "sharded")
    ]
    grads = sg.Gradients([np.full(param.shape, RANK + 1.0) for param in params], params)
    for mean, divisor in ((True, SIZE), (False, 1)):
        local, replicated, sharded = out = dist.GradReducer(mean)(grads)
        assert all(a is b for a, b in zip(out.params, params, strict=True))
        assert_array_equal(local, RANK + 1)
        assert_array_equal(replicated, SIZE * (SIZE + 1) / 2 / divisor)
        assert_array_equal(sharded, (RANK + 1) / divisor)
    norm, loss = dist.GradReducer().summarize(params, [1.0, 2.0, 3.0], RANK)
    assert (norm, loss) == (pytest.approx((4 + 10 * SIZE) ** 0.5), LAST / 2)


@several_ranks
def check_the_default_algorithm_suits_the_data():
    def traffic(gradient, algorithm):
        comm.reset()
        dist.allreduce(gradient, algorithm=algorithm, comm=comm)
        return dist.allreduce([comm.messages, comm.received]).tolist()

    comm = metered_world()
    few_rows = random_rows(RANK, 20, (10**6, 64))
    assert traffic(few_rows, None)[0] == min(traffic(few_rows, name)[0] for name in ALGORITHMS)
    # Many rows of a large table, wide rows that fill a table, and narrow ones whose indices outweigh them.
    for n, shape in [(4000, (10**5, 64)), (8000, (2000, 64)), (200_000, (50_000, 1))]:
        gradient = random_rows(RANK, n, shape)
        assert traffic(gradient, None)[1] <= 1.25 * min(traffic(gradient, name)[1] for name in ALGORITHMS)


@several_ranks
def check_reducer_messages_do_not_grow_with_parameters():
    def traffic(count, wire_dtype=None):
        comm = metered_world()
        sparse = [random_rows(RANK, 40, (50, 16 + k), salt=k) for k in range(count)]
        dist.GradReducer(wire_dtype=wire_dtype, comm=comm)([*sparse, *[np.ones(99, np.float32)] * count])
        return comm.messages, comm.received

    (few, _), (many, full) = traffic(1), traffic(40)
    assert many <= few + LAST  # the dense ones, once large enough, take a second round
    assert traffic(40, np.float16)[1] < 0.6 * full


def check_broadcast_parameters():
    model = sg.nn.Module()
    model.table = sg.nn.Embedding(70_000, 16, seed=RANK)
    model.strided = sg.Parameter(normal(RANK, 4, 6).astype(bfloat16)[:, ::2])
    model.scalar = sg.Parameter(np.array(float(RANK)))
    model.own = sg.Parameter(np.full(RANK + 1, float(RANK)), placement="local")
    dist.broadcast_parameters(model, root=LAST)
    assert_array_equal(model.table.weight.data, sg.nn.Embedding(70_000, 16, seed=LAST).weight.data)
    assert_array_equal(model.strided.data, normal(LAST, 4, 6).astype(bfloat16)[:, ::2])
    assert (model.scalar.data, model.own.data[0]) == (LAST, RANK)


@several_ranks
def check_other_communicators():
    from mpi4py import MPI

    half = MPI.COMM_WORLD.Split(RANK % 2)
    members = list(range(RANK % 2, SIZE, 2))
    assert (dist.rank(half), dist.size(half)) == (RANK // 2, len(members))
    assert dist.allgather(RANK, comm=half).tolist() == members
    assert dist.allreduce(RowTensor([RANK], [1.0], (4,)), comm=half).indices.tolist() == members
    table = dist.ShardedEmbedding(9, 2, seed=0, comm=half)
    assert_array_equal(table([8, RANK]), sg.nn.Embedding(9, 2, seed=0)([8, RANK]))
    assert dist.allreduce(1, comm=MPI.COMM_WORLD) == SIZE
    half.Free()
    with pytest.raises(TypeError, match=r"comm must be.*freed"):
        dist.rank(half)


@several_ranks
def check_communicators_that_cannot_be_used():
    from mpi4py import MPI

    half = MPI.COMM_WORLD.Split(RANK % 2)
    bridge = half.Create_intercomm(0, MPI.COMM_WORLD, 1 - RANK % 2)
    left_out = MPI.COMM_WORLD.Split(MPI.UNDEFINED)
    for comm, cause in [
        (bridge, "Merge"),
        (left_out, "COMM_NULL"),
        (MPI.COMM_NULL, "COMM_NULL"),
        (0, "not 0"),
    ]:
        with pytest.raises(TypeError, match=f"comm must be.*{cause}"):
            dist.allreduce(1, comm=comm)
    assert dist.allreduce(1, comm=bridge.Merge()) == SIZE
    assert dist.allreduce(1, comm=MPI.COMM_SELF) == 1


@several_ranks
def check_a_duplicate_has_its_own_messages():
    from mpi4py import MPI

    first = MPI.COMM_WORLD.Dup()
    dist.send(1, (RANK + 1) % SIZE, comm=first)
    second = first.Dup()
    dist.send(2, (RANK + 1) % SIZE, comm=second)
    assert [dist.recv((RANK - 1) % SIZE, comm=comm) for comm in (second, first)] == [2, 1]
