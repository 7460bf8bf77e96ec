"""Ranks on one host divide its cores."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from rowtensor import get_num_threads, lowlevel

from ._group import Group
from ._timeout import watchdog

_BLAS_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS")


def divide_cores(mpi: Any, comm: Any) -> None:
    """Lower the default thread counts of the kernels and of BLAS to this rank's share. Collective."""
    with watchdog("the other ranks to name their hosts"):
        host = comm.Split_type(mpi.COMM_TYPE_SHARED)
    rivals = _count_rivals(Group(host))
    host.Free()
    if rivals > 1:
        lowlevel.share_cores(rivals)
        _limit_blas(get_num_threads())


def _count_rivals(host: Group) -> int:
    """Count the ranks that may run on this one's cores: a launcher that pins them has divided already."""
    if not hasattr(os, "sched_getaffinity"):
        return host.size
    cores = list(os.sched_getaffinity(0))
    allowed = np.zeros(host.stack(np.array([max(cores) + 1])).max(), bool)
    allowed[cores] = True
    return int((host.stack(allowed) & allowed).any(axis=1).sum())


def _limit_blas(threads: int) -> None:
    if any(os.environ.get(name) for name in _BLAS_SETTINGS):
        return
    try:
        from threadpoolctl import ThreadpoolController
    except ModuleNotFoundError:  # mpi4py was installed without the extra; only speed is at stake
        return

    def lower() -> None:
        for library in ThreadpoolController().select(user_api="blas").lib_controllers:
            if library.num_threads > threads:
                library.set_num_threads(threads)

    # A thread that sets the process's count keeps all others from setting it, for as long as it lives.
    with ThreadPoolExecutor(1) as passing:
        passing.submit(lower).result()
    lower()  # some builds have a count for each thread
