"""The cost model at sizes that can't be launched. Its traffic is measured in checks_allreduce.py."""

import contextlib

import pytest

from bench.cases import select
from bench.engines import formulas
from bench.harness.results import Settings
from bench.harness.runner import Runner


@pytest.mark.parametrize("case", select(["traffic/64", "traffic/1024"], 1), ids=lambda case: case.name)
def test_with_many_ranks_the_default_is_close_to_the_least_traffic(case):
    report = formulas.traffic(case.workload, []).run(0)
    assert report.figures[f"{report.method} bytes"] <= 1.1 * min(report.figures.values())


@pytest.mark.parametrize("case", select(["traffic/2"], 1), ids=lambda case: case.name)
def test_the_traffic_benchmark_measures_what_it_predicts(case):
    with contextlib.closing(Runner(Settings(threads=1, rounds=1, seconds=0.1))) as runner:
        result = runner.run(case)
    measured, predicted = result["ours-mpi"], result["formulas"]
    assert len(measured.figures) == len(predicted.figures) == 3, (measured.reason, predicted.reason)
    for figure in predicted.figures:
        assert measured.value(figure) == pytest.approx(predicted.value(figure), rel=0.01)
