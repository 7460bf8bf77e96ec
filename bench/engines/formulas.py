"""The cost model of the sparse allreduce, for any number of ranks. It sees no measured figure."""

from typing import Any

from bench.harness.trial import Job
from bench.workloads.traffic import ALGORITHMS, Traffic
from rowtensor.lowlevel import exchange_cost

VERSION = ""


def traffic(work: Traffic, batches: list[Any]) -> Job:
    """The bytes for the numbers of rows that the distribution of ids leads one to expect."""
    listed, union, row_bytes = work.expected_rows(1), work.expected_rows(work.ranks), 4 * work.width
    received = {
        name: exchange_cost.received_bytes(name, work.ranks, listed, union, work.rows, row_bytes)
        for name in ALGORITHMS
    }
    counts = [round(listed)] * work.ranks
    return Job(lambda _: work.report(received, exchange_cost.choose(counts, work.rows, row_bytes)))
