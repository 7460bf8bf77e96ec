"""The suite ddp, on real gloo ranks."""

import contextlib
import sys

import numpy as np
import pytest

from bench.cases import Case
from bench.harness.results import CaseResult, Measurement, Results, Settings
from bench.harness.runner import Runner
from bench.report import tables
from bench.workloads.ddp import DdpBpr, DdpBytes

BRIEF = Settings(threads=1, rounds=2, seconds=0.001)
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="the runner needs /proc")


def run(work, *engines):
    pytest.importorskip("torch")
    with contextlib.closing(Runner(BRIEF)) as runner:
        result = runner.run(Case("ddp/tiny", work, engines))
    assert [each.reason for each in result.engines.values() if each.status] == []
    return result


def test_a_row_that_a_batch_repeats_is_listed_once_in_each_table():
    batch = np.array([[5, 5, 7], [5, 1, 1], [1, 2, 5]])
    assert DdpBytes((10, 10), 1, width=3).listed_bytes(batch) == (2 + 3) * (3 * 4 + 8)


@needs_linux
def test_the_ranks_agree_with_one_process_that_takes_all_of_their_examples():
    work = DdpBpr((20_000, 10_000), 2, width=16)
    result = run(work, "ddp-alone", "ddp-fused", "ddp-drop-in")
    assert max(result["ddp-fused"].difference, result["ddp-drop-in"].difference) < 1e-4


@needs_linux
def test_the_counted_bytes_are_a_ring_allreduce_for_stock_and_the_listed_rows_for_ours():
    work = DdpBytes((60_000, 30_000), 2, width=16, ranks=3)
    result = run(work, "ddp-fused", "ddp-accelerate")
    ring = 2 * (work.ranks - 1) / work.ranks * sum(work.rows) * work.width * 4
    assert result["ddp-fused"].value("sent bytes") == pytest.approx(ring, rel=0.01)
    ours = result["ddp-accelerate"]
    assert 1 < ours.value("sent bytes") / ours.value("listed bytes") < work.ranks


def test_the_table_of_bytes_leaves_blank_what_was_not_counted():
    ours = Measurement(figures={"sent bytes": [6e6], "listed bytes": [1.5e6]})
    results = Results({"cores": 2}, BRIEF, cases={"ddp/1000000/8": CaseResult({"ddp-accelerate": ours})})
    assert tables.markdown(results, "ddp-bytes").splitlines()[-2:] == [
        "| 1,000,000 | 4 |  |  |  |  |",
        "| 1,000,000 | 8 | 1.50 MB | 6.00 MB | 4.0\N{MULTIPLICATION SIGN} |  |",
    ]
