import numpy as np
import pytest

from sparse_grad.distributed._cost import choose
from tests.distributed.launch import ROOT, launch


@pytest.mark.parametrize(
    ("ranks", "listed", "rows", "row_bytes", "expected"),
    [
        (8, 20, 10**6, 256, "allgather"),  # little data: one round
        (2, 65_000, 4 * 10**6, 256, "allgather"),  # with two ranks owners save no traffic
        (64, 25_000, 4 * 10**6, 256, "owner"),
        (8, 19_000, 20_000, 256, "owner"),
        (
            8,
            90_000,
            100_000,
            4,
            "dense",
        ),  # narrow rows that fill the table: indices would be most of the bytes
        (2, 0, 0, 0, "allgather"),
    ],
)
def test_choice(ranks, listed, rows, row_bytes, expected):
    assert choose(np.full(ranks, listed), rows, row_bytes) == expected


def test_the_manual_has_the_measured_and_the_predicted_traffic():
    pytest.importorskip("mpi4py")
    job = launch(None, "-m", "bench.traffic", "--ranks", "2")
    assert job.returncode == 0, job.stderr
    rows = [line for line in job.stdout.splitlines() if " over " in line]
    assert len(rows) == 9
    assert set(rows) <= set((ROOT / "docs" / "distributed.md").read_text(encoding="utf-8").splitlines())
