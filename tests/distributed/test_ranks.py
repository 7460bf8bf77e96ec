"""One test for each check and world size, from one launch for each size."""

import json

import pytest

from tests.distributed.launch import launch
from tests.distributed.on_every_rank import collect

CHECKS = [(size, name) for size in (1, 2, 3, 4) for name, (_, least) in collect().items() if size >= least]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    found = {}

    def of_size(size):
        if size not in found:
            folder = tmp_path_factory.mktemp("ranks")
            try:
                job = launch(size, "-m", "tests.distributed.on_every_rank", folder, timeout=240)
                trouble = job.stderr if job.returncode else None
            except pytest.fail.Exception as hang:
                trouble = str(hang)
            found[size] = trouble, [json.loads(file.read_text()) for file in folder.glob("*.json")]
        return found[size]

    return of_size


@pytest.mark.parametrize(("size", "name"), CHECKS)
def test_on_every_rank(reports, size, name):
    trouble, by_rank = reports(size)
    assert trouble is None, trouble
    assert len(by_rank) == size
    failures = [report[name] for report in by_rank if report[name]]
    assert not failures, "\n".join(failures)
