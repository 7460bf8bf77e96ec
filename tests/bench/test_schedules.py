from types import SimpleNamespace

import numpy as np
import pytest

from bench.cases import select
from bench.harness import schedules, trial
from bench.harness.results import Measurement, Settings
from bench.harness.schedules import LongRun, Steady
from bench.workloads.loops import Bpr, Loop


@pytest.mark.parametrize("rounds", [1, 3, 4, 5, 50])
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


@pytest.mark.parametrize("defers", [False, True])
def test_a_round_lasts_until_the_device_has_done_its_calls_and_no_others(defers, monkeypatch):
    work, queued, done = Bpr((50, 50), steps=12, untimed_steps=7), [], []

    def wait():
        done.extend(queued)
        queued.clear()

    for module in (trial, schedules):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: len(done)))
    built, settings = (
        trial.Trial({"": queued.append}, lambda _: {}, untimed_steps=7, wait=wait),
        Settings(1, 3, 8),
    )
    run = LongRun(built, 19, list, settings) if defers else Steady(built, 19, work, settings)
    run.prepare()
    plan = run.plan()
    assert [run.round(number, plan).figures["seconds"] for number in range(plan.rounds)] == [1, 1, 1]
    assert not defers or done == list(range(7, 19))


def test_the_batches_of_every_loop_differ():
    for work in (case.workload.shrunk() for case in select((), 2) if case.workload.task == Loop.task):
        batches = work.batches()
        assert len({work.first_ids(batch).tobytes() for batch in batches}) == len(batches) > work.steps
