"""Shared by the checks that run on every rank."""

import numpy as np

from rowtensor import RowTensor
from sparse_grad import distributed as dist

RANK, SIZE = dist.rank(), dist.size()
LAST = SIZE - 1
ALGORITHMS = ("allgather", "owner", "dense")


def cases(names):
    def mark(check):
        check.cases = list(names)
        return check

    return mark


def several_ranks(check):
    check.least_ranks = 2
    return check


def normal(rank, *shape, salt=0):
    """What `rank` holds; every rank can work it out, to compute what one process would."""
    return np.random.default_rng([rank, salt]).standard_normal(shape)


def random_rows(rank, n, shape, dtype=np.float32, salt=0):
    ids = np.random.default_rng([rank, salt, 1]).integers(0, shape[0], n)
    return RowTensor(ids, (4 * normal(rank, n, *shape[1:], salt=salt)).astype(dtype), shape)


def dense64(sparse):
    total = np.zeros(sparse.shape)
    np.add.at(total, sparse.indices, sparse.values.astype(np.float64))
    return total


def assert_replicated(*arrays):
    """The arrays have the same bits on all ranks, as mpi4py itself finds."""
    if SIZE > 1:
        from mpi4py import MPI

        dist.allreduce(0)  # raises if a rank has already failed and won't come
        assert len(set(MPI.COMM_WORLD.allgather(b"".join(np.asarray(a).tobytes() for a in arrays)))) == 1
