"""Measure the bytes that a rank receives in a sparse allreduce, beside what the cost model says.

    python -m bench.traffic

Bytes are counted where they enter MPI, by a communicator that meters its calls. They don't depend on the
machine. The dense exchange takes about 400 MB of memory on each rank.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from typing import Any, NamedTuple

import numpy as np

from rowtensor import RowTensor
from sparse_grad import distributed as dist
from sparse_grad.distributed._cost import ALGORITHMS, choose, received_bytes

IDS_PER_RANK = 65_536
WIDTH = 32
ROW_BYTES = 4 * WIDTH
PREDICTED_RANKS = (64, 1024)


class Case(NamedTuple):
    """A table, and how its ids are drawn: the k-th most popular with probability proportional to k**-skew."""

    name: str
    rows: int
    skew: float

    def probabilities(self) -> np.ndarray:
        """Return the probability of each row, the most popular first."""
        weights = np.arange(1.0, self.rows + 1) ** -self.skew
        return weights / weights.sum()

    def gradient(self, rank: int) -> RowTensor:
        """Return the gradient of one rank's batch."""
        places = np.random.default_rng(rank).choice(self.rows, IDS_PER_RANK, p=self.probabilities())
        values = np.ones((IDS_PER_RANK, WIDTH), np.float32)
        return RowTensor(places * 2654435761 % self.rows, values, (self.rows, WIDTH))

    def expected_rows(self, ranks: int) -> float:
        """Return the expected number of distinct rows in the batches of `ranks` ranks."""
        return float(-np.expm1(ranks * IDS_PER_RANK * np.log1p(-self.probabilities())).sum())


CASES = (
    Case("Zipf over 1M", 1_000_000, 1.05),
    Case("uniform over 1M", 1_000_000, 0),
    Case("uniform over 20k", 20_000, 0),
)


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


def measure_on_this_rank() -> None:
    """Run every algorithm on every case; rank 0 prints the mean bytes received, as JSON."""
    comm = metered_world()
    results: dict[str, dict[str, float]] = {}
    for case in CASES:
        gradient, results[case.name] = case.gradient(dist.rank()), {}
        for algorithm in (*ALGORITHMS, None):
            comm.reset()
            dist.allreduce(gradient, "mean", algorithm=algorithm, comm=comm)
            results[case.name][algorithm or "default"] = float(dist.allreduce(comm.received, "mean"))
    if dist.rank() == 0:
        print(json.dumps(results))


def measure(ranks: int) -> dict[str, dict[str, float]]:
    """Start a job of `ranks` processes, and return its bytes by case and algorithm."""
    mpiexec = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or shutil.which("mpiexec")
    if mpiexec is None:
        sys.exit("mpiexec was not found; `pip install mpich` supplies one")
    command = [sys.executable, "-m", "bench.traffic", "--worker"]
    job = subprocess.run([mpiexec, "-n", str(ranks), *command], stdout=subprocess.PIPE, check=True)
    return json.loads(job.stdout)


def table_row(case: Case, ranks: int, measured: dict[str, float]) -> str:
    """Return a line of megabytes, with the model's in brackets. The model sees no measured figure."""
    listed, union = case.expected_rows(1), case.expected_rows(ranks)
    cells = [case.name, f"{ranks:,}"]
    for algorithm in ALGORITHMS:
        model = f"({received_bytes(algorithm, ranks, listed, union, case.rows, ROW_BYTES) / 1e6:,.2f})"
        cells.append(f"{measured[algorithm] / 1e6:,.2f} {model}" if algorithm in measured else model)
    if measured:
        chosen = next(name for name in ALGORITHMS if measured[name] == measured["default"])
    else:
        chosen = f"({choose(np.full(ranks, round(listed)), case.rows, ROW_BYTES)})"
    return f"| {' | '.join(cells)} | {chosen} |"


def main() -> None:
    """Print the measured table and the predicted one, in Markdown."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8], help="the world sizes to measure")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        measure_on_this_rank()
        return
    if min(options.ranks) < 2:
        parser.error(f"--ranks must each be at least 2, got {options.ranks}")
    results = {ranks: measure(ranks) for ranks in options.ranks}
    header = f"| ids | ranks | {' | '.join(ALGORITHMS)} | default |\n| --- |{' ---: |' * 4} --- |"
    print("Measured megabytes received per rank (the model's in brackets)\n", header, sep="\n")
    for case in CASES:
        for ranks, measured in results.items():
            print(table_row(case, ranks, measured[case.name]))
    print("\nPredicted, not measured\n", header, sep="\n")
    for case in CASES:
        for ranks in PREDICTED_RANKS:
            print(table_row(case, ranks, {}))


if __name__ == "__main__":
    main()
