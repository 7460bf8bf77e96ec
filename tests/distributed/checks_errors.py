"""A fault on the last rank raises the same error on all, and leaves them in step."""

import numpy as np
import pytest

import sparse_grad as sg
from rowtensor import RowTensor
from sparse_grad import distributed as dist
from tests.distributed.support import LAST, RANK, SIZE, cases, several_ranks

X = np.ones((4, 2))


def pick(good, bad):
    return bad if RANK == LAST else good


def rows(shape=(4, 2), dtype=np.float64):
    return RowTensor([0], np.ones((1, *shape[1:]), dtype), shape)


def bad_batch():
    param = sg.Parameter(np.ones(2))
    step = sg.TrainStep(
        lambda a, b: param.sum(), sg.optim.SGD([param], lr=1), micro_batches=2, reducer=dist.GradReducer()
    )
    step(X, pick(X, X[:3]))


def empty_batch():
    param = sg.Parameter(np.ones(2))
    sg.TrainStep(lambda a: param.sum(), sg.optim.SGD([param], lr=1), reducer=dist.GradReducer())(X[:0])


BAD_ARGUMENTS = {
    "op": (lambda: dist.allreduce(X, pick("sum", "avg")), ValueError, "op must be one of .* got 'avg'"),
    "algorithm": (lambda: dist.allreduce(rows(), algorithm=pick(None, "ring")), ValueError, "'ring'"),
    "text": (lambda: dist.allgather(pick(X, "text")), TypeError, "must hold numbers"),
    "sparse_max": (lambda: dist.allreduce(pick(X, rows()), "max"), TypeError, "needs a dense x"),
    "complex_max": (lambda: dist.allreduce(pick(X, X * 1j), "max"), TypeError, "complex128"),
    "sparse_allgather": (lambda: dist.allgather(pick(X, rows())), TypeError, "must be dense"),
    "root": (lambda: dist.broadcast(X, pick(0, SIZE)), ValueError, f"root must be a rank .* got {SIZE}"),
    "scalar_scatter": (lambda: dist.scatter(1.0, LAST), ValueError, "an axis to split"),
    "scalar_reduce_scatter": (lambda: dist.reduce_scatter(pick(X, 1.0)), ValueError, "an axis to split"),
    "axis": (lambda: dist.alltoall(X, pick(0, 2)), ValueError, "axis 2 is out of bounds"),
    "counts": (lambda: dist.alltoallv(X, [pick(4, 5)] + [0] * LAST), ValueError, "add up to the 4 rows"),
    "neighbor": (lambda: dist.neighbor_exchange(pick({}, {-1: X})), ValueError, "got -1"),
    "id": (lambda: dist.ShardedEmbedding(9, 2)(pick([1], [1, 9])), IndexError, r"ids\[1\] is 9"),
    "negative_id": (lambda: dist.ShardedEmbedding(9, 2)(pick([1], [-1])), IndexError, "is -1"),
    "float_id": (lambda: dist.ShardedEmbedding(9, 2)(pick([1], [1.0])), TypeError, "integers"),
    "offsets": (lambda: dist.ShardedEmbeddingBag(9, 2)([0, 1, 2], [0, pick(3, 2)]), ValueError, "offsets"),
    "mode": (lambda: dist.ShardedEmbeddingBag(9, 2, mode=pick("sum", "min")), ValueError, "'min'"),
    "gradients": (lambda: dist.GradReducer()(pick([X], X)), TypeError, "a sequence of gradients"),
    "wire_dtype": (lambda: dist.GradReducer(wire_dtype=np.int8), ValueError, "int8"),
    "module": (lambda: dist.broadcast_parameters(pick([], [X])), TypeError, "ndarray"),
    "batch": (bad_batch, ValueError, "batch|accumulate"),
    "empty_batch": (empty_batch, ValueError, "empty on every rank"),
    "part": (lambda: dist.save("unwritten", notes=pick({}, {"a": object()})), TypeError, "notes.a"),
}

MISMATCHES = {
    "shape": (
        lambda: dist.allreduce(pick(X, X.T)),
        ValueError,
        rf"\(4, 2\) on rank 0 and \(2, 4\) on rank {LAST}",
    ),
    "dtype": (
        lambda: dist.allreduce(pick(X, X.astype(np.int64))),
        TypeError,
        "'float64' on rank 0 and 'int64'",
    ),
    "table_rows": (lambda: dist.allreduce(pick(rows(), rows((5, 2)))), ValueError, "shape"),
    "table_dtype": (lambda: dist.allreduce(pick(rows(), rows(dtype=np.float32))), TypeError, "dtype"),
    "op": (lambda: dist.allreduce(X, pick("sum", "max")), ValueError, "op must be the same"),
    "algorithm": (lambda: dist.allreduce(rows(), algorithm=pick(None, "owner")), ValueError, "algorithm"),
    "root": (lambda: dist.gather(X, RANK), ValueError, "root must be the same"),
    "row_shape": (lambda: dist.allgather(pick(X, X.T)), ValueError, "shape"),
    "scalar_and_table": (lambda: dist.allgather(pick(X, 1.0)), ValueError, "shape"),
    "alltoall": (lambda: dist.alltoall(pick(X, X[:3]), 0, 1), ValueError, "apart from concat_axis"),
    "call": (lambda: pick(dist.allreduce, dist.allgather)(X), RuntimeError, "same calls in the same order"),
    "count": (lambda: dist.GradReducer()([X] * pick(30, 31)), ValueError, "number of replicated gradients"),
    "gradient": (lambda: dist.GradReducer()([X] * 30 + [pick(X, X.T)]), ValueError, r"shape of grads\[30\]"),
    "table": (lambda: dist.ShardedEmbedding(pick(9, 10), 2), ValueError, "rows"),
    "parameters": (lambda: dist.broadcast_parameters([sg.Parameter(pick(X, X.T))]), ValueError, "shape"),
    "differentiation": (
        lambda: pick(lambda f: f, sg.grad)(lambda x: dist.allreduce(x))(1.0),
        ValueError,
        "enclosing differentiations",
    ),
}


def assert_raises_everywhere(call, kind, pattern):
    with pytest.raises(kind, match=pattern):
        call()
    assert dist.allreduce(1) == SIZE


@cases(BAD_ARGUMENTS)
def check_bad_argument(name):
    assert_raises_everywhere(*BAD_ARGUMENTS[name])


@several_ranks
@cases(MISMATCHES)
def check_mismatch(name):
    assert_raises_everywhere(*MISMATCHES[name])


def check_bad_message_raises_at_both_ends():
    with pytest.raises(TypeError, match="must hold numbers"):
        dist.send("text", (RANK + 1) % SIZE)
    with pytest.raises(TypeError, match="must hold numbers"):
        dist.recv((RANK - 1) % SIZE)
    with pytest.raises(RuntimeError, match="from itself"):
        dist.recv(RANK)


def check_traced_message_needs_a_differentiating_receiver():
    _, pullback = sg.vjp(lambda x: dist.send(x, (RANK + 1) % SIZE), X)
    with pytest.raises(ValueError, match="stop_gradient"):
        dist.recv((RANK - 1) % SIZE)
    with pytest.raises(ValueError, match="stop_gradient"):
        pullback(None)


@several_ranks
def check_strict_mode_raises_everywhere():
    shape = (2**20, 8)  # the checks run with warnings as errors
    x = rows(shape) if RANK == LAST else np.zeros(shape) if RANK == 0 else None
    assert_raises_everywhere(lambda: dist.allreduce(x), sg.DensifyWarning, "64 MiB")
