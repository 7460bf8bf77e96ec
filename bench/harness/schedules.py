"""The three ways to measure, within an engine's process.

The harness calls `prepare`, `plan`, `round` as often as the plan says, `conclude` and `close`.
"""

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from bench.harness import machine, memory
from bench.harness.results import Settings
from bench.harness.trial import Job, Report, Run, Trial, timed
from bench.workloads import Workload

_WARM_UP_CALLS = 3
_HEAP_GROWTH, _MOST_TRIES = 2**25, 6


class Plan(NamedTuple):
    """How many turns an engine takes, the calls in each, and whether they are parts of one run."""

    rounds: int
    calls: int = 1
    is_one_run: bool = False


def _timed_round(calls: int, make_calls: Callable[[], object]) -> Report:
    """The mean seconds of a call, and the share of that time that threads queued for a core."""
    queued = machine.queued_seconds()
    seconds = timed(make_calls)[1]
    return Report({"seconds": seconds / calls, "queued": max(0, machine.queued_seconds() - queued) / seconds})


class Steady:
    """Calls that all cost the same, on batches in rotation, for a given time in each round."""

    def __init__(self, trial: Trial, batches: int, workload: Workload, settings: Settings) -> None:
        self.trial, self.batches, self.period, self.settings = trial, batches, workload.period, settings
        # Ranks must all make the same calls, and a workload with a period is meant to grow.
        self.most_tries = _MOST_TRIES if workload.ranks == workload.period == 1 else 1
        self.conclude, self.close = trial.conclude, trial.close
        self.state_bytes = memory.commit(trial.state())
        self.done = 0

    def prepare(self) -> Report:
        """Settle on the fastest method. Report its result, and the memory that its calls hold or keep."""
        method = self._fastest_method()
        self.run = self.trial.methods[method]
        baseline = memory.resident()
        result = self.trial.result(self.run)
        baseline += sum(array.nbytes for array in result.values())
        baseline += memory.commit(self.trial.state()) - self.state_bytes
        memory.restart_peak()
        self._advance(self.run, _WARM_UP_CALLS)
        peak = memory.peak()
        if peak is None or self.trial.pooled:
            return Report({}, result, method)
        return Report({"peak bytes": max(0, peak - baseline)}, result, method)

    def plan(self) -> Plan:
        """Reach the steady state, and see how many calls fill a round."""
        self._advance(self.run, _WARM_UP_CALLS)
        calls = max(2, round(self.settings.seconds / self._advance(self.run, _WARM_UP_CALLS)))
        return Plan(self.settings.rounds, calls + -calls % self.period)

    def round(self, number: int, plan: Plan) -> Report:
        """Time the plan's calls, and again if the heap grew: fresh pages can cost several times a call."""
        self._advance(self.run, math.ceil(plan.calls / 4))  # Wakes threads and refills caches.
        tries = []
        for _ in range(self.most_tries):
            before = memory.in_use()
            tries.append(_timed_round(plan.calls, lambda: self._advance(self.run, plan.calls)))
            if memory.in_use() - before < _HEAP_GROWTH:
                break
        return min(tries, key=lambda report: report.figures["seconds"])

    def _advance(self, run: Run, calls: int) -> float:
        start, batches = time.perf_counter(), self.batches
        for number in range(self.done, self.done + calls):
            run(number % batches)
        self.trial.wait()
        self.done += calls
        return (time.perf_counter() - start) / calls

    def _fastest_method(self) -> str:
        """By three alternating rounds, which the methods share."""
        methods = self.trial.methods
        if len(methods) == 1:
            return next(iter(methods))
        calls = {}
        for name, run in methods.items():
            run(0)  # May compile.
            calls[name] = max(1, int(self.settings.seconds / (len(methods) * self._advance(run, 1))))
        rounds = [{name: self._advance(run, calls[name]) for name, run in methods.items()} for _ in range(3)]
        self.trial.reset()
        return min(methods, key=lambda name: statistics.median(seconds[name] for seconds in rounds))


class LongRun:
    """Each batch once, and then the flush. Were batches to repeat, no row would have far to catch up."""

    def __init__(self, trial: Trial, batches: int, flush: Callable[[], object], settings: Settings) -> None:
        self.trial, self.flush, self.settings = trial, flush, settings
        self.steps = batches - trial.untimed_steps
        self.conclude, self.close = trial.conclude, trial.close
        (self.run,) = trial.methods.values()

    def prepare(self) -> Report:
        """Report the result of the untimed steps."""
        return Report(result=self.trial.result(self.run))

    def plan(self) -> Plan:
        """Cut the run into equal parts that leave no step out."""
        rounds = max(count for count in range(1, self.settings.rounds + 1) if self.steps % count == 0)
        return Plan(rounds, self.steps // rounds, is_one_run=True)

    def round(self, number: int, plan: Plan) -> Report:
        """Time one part."""
        first = self.trial.untimed_steps + number * plan.calls

        def make_calls() -> None:
            for batch in range(first, first + plan.calls):
                self.run(batch)
            if number == plan.rounds - 1:
                self.flush()
            self.trial.wait()

        return _timed_round(plan.calls, make_calls)


class JobRuns:
    """A round for each run of a job."""

    def __init__(self, job: Job) -> None:
        self.job, self.conclude, self.close = job, Report, job.close

    def prepare(self) -> Report:
        """A job's result comes with its figures."""
        return Report()

    def plan(self) -> Plan:
        """The job knows how often it runs."""
        return Plan(self.job.runs, is_one_run=self.job.is_one_run)

    def round(self, number: int, plan: Plan) -> Report:
        """Run it."""
        return self.job.run(number)
