"""`sparse_grad.distributed` under mpiexec. On one host MPI talks through shared memory."""

from importlib.metadata import version
from typing import Any

import numpy as np

import rowtensor as rt
from bench.trial import Trial, sparse_result
from bench.workloads import Allreduce

VERSION = f"mpi4py {version('mpi4py')}"


def allreduce(work: Allreduce, batches: list[Any]) -> Trial:
    """The mean, by the algorithm that the library chooses."""
    from mpi4py import MPI  # This starts MPI, which must come after the worker's fork.

    from sparse_grad import distributed as dist

    if dist.size() != work.ranks:
        raise RuntimeError(f"mpiexec started a world of {dist.size()}, not {work.ranks}; is it mpi4py's MPI?")

    def run(number: int) -> tuple[np.ndarray, np.ndarray]:
        ids, values = batches[number]
        mean = dist.allreduce(rt.RowTensor(ids, values, (work.rows, work.width)), op="mean")
        return mean.indices, mean.values

    return Trial({"": run}, sparse_result, close=MPI.Finalize)
