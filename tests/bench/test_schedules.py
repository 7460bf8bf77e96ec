from types import SimpleNamespace

import numpy as np
import pytest

from bench.cases import select
from bench.harness import trial
from bench.harness.results import Measurement, Settings
from bench.harness.schedules import LongRun
from bench.workloads.loops import Bpr, Loop


@pytest.mark.parametrize("rounds", [1, 3, 4, 50])
def test_a_long_run_takes_each_batch_once_and_pays_for_its_flush(rounds, monkeypatch):
    work, events = Bpr((50, 50), steps=12), []
    monkeypatch.setattr(trial, "time", SimpleNamespace(perf_counter=lambda: len(events)))
    batches = work.batches()
    built = trial.Trial({"": events.append}, work.result(batches[0], np.asarray))
    run = LongRun(built, len(batches), lambda: events.extend(["flush"] * 6), Settings(1, rounds, 0.1))
    run.prepare()
    plan = run.plan()
    seconds = [run.round(number, plan).figures["seconds"] for number in range(plan.rounds)]
    assert events == [*range(len(batches)), *["flush"] * 6]
    assert Measurement(figures={"seconds": seconds}, is_one_run=plan.is_one_run).value() == pytest.approx(
        18 / 12
    )


def test_the_batches_of_every_loop_differ():
    for work in (case.workload.shrunk() for case in select((), 2) if isinstance(case.workload, Loop)):
        batches = work.batches()
        assert len({work.first_ids(batch).tobytes() for batch in batches}) == len(batches) > work.steps
