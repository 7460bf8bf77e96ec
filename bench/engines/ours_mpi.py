"""`sparse_grad.distributed` under mpiexec. On one host MPI talks through shared memory."""

from importlib.metadata import version
from typing import Any

import numpy as np

import rowtensor as rt
from bench.harness.trial import Job, Report, Trial
from bench.workloads.ops import Allreduce, sparse_result
from bench.workloads.traffic import ALGORITHMS, Traffic

VERSION = f"mpi4py {version('mpi4py')}"


def _start(ranks: int) -> tuple[Any, Any]:
    """`distributed` and `MPI`. Importing them starts MPI, which must come after the worker's fork."""
    from mpi4py import MPI

    from sparse_grad import distributed as dist

    if dist.size() != ranks:
        raise RuntimeError(f"mpiexec started a world of {dist.size()}, not {ranks}; is it mpi4py's MPI?")
    return dist, MPI


def allreduce(work: Allreduce, batches: list[Any]) -> Trial:
    """The mean, by the algorithm that the library chooses."""
    dist, mpi = _start(work.ranks)

    def run(number: int) -> tuple[np.ndarray, np.ndarray]:
        ids, values = batches[number]
        mean = dist.allreduce(rt.RowTensor(ids, values, (work.rows, work.width)), op="mean")
        return mean.indices, mean.values

    return Trial({"": run}, sparse_result, close=mpi.Finalize)


def traffic(work: Traffic, batches: list[Any]) -> Job:
    """Bytes are counted where they enter MPI. The default algorithm is known by its count."""
    (dist, mpi), comm = _start(work.ranks), metered_world()
    gradient = rt.RowTensor(batches[0], np.ones((work.size, work.width), np.float32), (work.rows, work.width))

    def received(algorithm: str | None) -> float:
        comm.reset()
        dist.allreduce(gradient, "mean", algorithm=algorithm, comm=comm)
        return float(dist.allreduce(comm.received, "mean"))

    def run(_: int) -> Report:
        counts, default = {name: received(name) for name in ALGORITHMS}, received(None)
        return work.report(counts, next(name for name in ALGORITHMS if counts[name] == default))

    return Job(run, close=mpi.Finalize)


def metered_world() -> Any:
    """Return a copy of the world that counts the messages and bytes handed to MPI. Collective."""
    from mpi4py import MPI

    class Metered(MPI.Intracomm):
        messages = sent = received = longest = 0

        def reset(self) -> None:
            self.messages = self.sent = self.received = self.longest = 0

        def count(self, sent: int, received: int) -> None:
            self.messages += sent > 0
            self.sent += sent
            self.received += received
            self.longest = max(self.longest, sent, received)

        def Isend(self, buf: Any, *args: Any, **kwargs: Any) -> Any:
            self.count(buf.nbytes, 0)
            return super().Isend(buf, *args, **kwargs)

        def Irecv(self, buf: Any, *args: Any, **kwargs: Any) -> Any:
            self.count(0, buf.nbytes)
            return super().Irecv(buf, *args, **kwargs)

        def Iallgather(self, sendbuf: Any, recvbuf: Any) -> Any:
            self.count(recvbuf.nbytes - sendbuf.nbytes, recvbuf.nbytes - sendbuf.nbytes)
            return super().Iallgather(sendbuf, recvbuf)

        def Ibcast(self, buf: Any, root: int = 0) -> Any:
            self.count(*((buf.nbytes, 0) if root == self.Get_rank() else (0, buf.nbytes)))
            return super().Ibcast(buf, root)

    return Metered(MPI.COMM_WORLD.Dup())
