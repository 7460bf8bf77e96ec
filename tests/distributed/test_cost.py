"""The cost model at sizes that can't be launched. Its traffic is measured in checks_allreduce.py."""

import json

import pytest

from bench.traffic import CASES, PREDICTED_RANKS, table_row
from tests.distributed.launch import launch


def cells(case, ranks, measured):
    return table_row(case, ranks, measured).strip("| ").split(" | ")


def megabytes(cell):
    return float(cell.strip("()").replace(",", ""))


@pytest.mark.parametrize("ranks", PREDICTED_RANKS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_with_many_ranks_the_default_is_close_to_the_least_traffic(case, ranks):
    *_, allgather, owner, dense, default = cells(case, ranks, {})
    traffic = {"(allgather)": megabytes(allgather), "(owner)": megabytes(owner), "(dense)": megabytes(dense)}
    assert traffic[default] <= 1.1 * min(traffic.values())


def test_the_traffic_report_measures_what_it_predicts():
    job = launch(2, "-m", "bench.traffic", "--worker")
    assert job.returncode == 0, job.stderr
    for case in CASES:
        _, _, allgather, owner, dense, _ = cells(case, 2, json.loads(job.stdout)[case.name])
        for cell in (allgather, owner, dense):
            measured, predicted = map(megabytes, cell.split())
            assert measured == pytest.approx(predicted, rel=0.01)
