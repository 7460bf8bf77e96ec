"""Runs one case across its engines: build, check, then time in alternating rounds."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from bench import agreement, memory
from bench.cases import Case
from bench.engines import ENGINES
from bench.process import EngineError, Worker
from bench.results import CaseResult, Timing
from bench.trial import Result

_WORKING_BYTES = 1 << 30  # An engine's libraries, inputs and temporaries.


@dataclass(frozen=True)
class Settings:
    """How to measure; the command line's options of the same names."""

    threads: int
    rounds: int
    seconds: float
    default_malloc: bool = False


def _room(held_bytes: int) -> int:
    """How many engines fit in memory together."""
    available = memory.available()
    return len(ENGINES) if available is None else max(1, available // (held_bytes + _WORKING_BYTES))


class Runner:
    """Runs cases, keeping each engine's worker from one case to the next. Close it when done."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.versions: dict[str, str] = {}
        self._workers: dict[tuple[str, int, int], Worker] = {}

    def close(self) -> None:
        """End every worker."""
        while self._workers:
            self._workers.popitem()[1].close()

    def run(self, case: Case) -> CaseResult:
        """Measure a case. An engine that is missing, fails or disagrees is reported, and not timed."""
        workload: Any = case.workload
        result = CaseResult(case.name, case.threads or self.settings.threads, asdict(workload))
        result.timings = {name: Timing(ENGINES[name].role) for name in case.engines}
        computed: dict[str, Result] = {}
        waiting = list(case.engines)
        while waiting:
            heat, room = _Heat(self, case, result, computed), _room(workload.held_bytes())
            while waiting and (free := room - len(heat.workers)):
                heat.build(waiting[:free])
                del waiting[:free]
            heat.measure()
        return result

    def worker(self, name: str, threads: int, ranks: int) -> Worker:
        """The engine's worker, started if need be."""
        key = name, threads, ranks
        if key not in self._workers:
            self._workers[key] = Worker(*key)
        return self._workers[key]

    def discard(self, worker: Worker) -> None:
        """End a worker that can't serve another case."""
        self._workers = {key: other for key, other in self._workers.items() if other is not worker}
        worker.close()


class _Heat:
    """The engines of a case that are in memory together."""

    def __init__(self, runner: Runner, case: Case, result: CaseResult, computed: dict[str, Result]) -> None:
        self.runner, self.case, self.result, self.computed = runner, case, result, computed
        self.settings = runner.settings
        self.workers: dict[str, Worker] = {}
        self.calls: dict[str, int] = {}

    def build(self, engines: Sequence[str]) -> None:
        """Admit those of `engines` that can run the case. This is not timed, so they do it side by side."""
        workload = self.case.workload
        for name in engines:
            with self._reporting(name):
                self.workers[name] = self.runner.worker(name, self.result.threads, workload.ranks)
        for name in filter(self.workers.__contains__, engines):
            with self._reporting(name):
                self.workers[name].begin_case(workload)
                self.runner.versions[name] = str(self.workers[name].version)
        for name in filter(self.workers.__contains__, engines):
            with self._reporting(name):
                self.result.units = self.workers[name].receive()[0]
                self.workers[name].suspend()

    def measure(self) -> None:
        """Check the engines, time them, and release them."""
        for name, worker in list(self.workers.items()):
            with self._reporting(name), worker.turn():
                self._prepare(name, worker)
        for number in range(self.settings.rounds):
            for name, worker in list(self.workers.items())[:: -1 if number % 2 else 1]:
                with self._reporting(name), worker.turn():
                    seconds, queued = max(worker.call("round", self.calls[name]))  # Of the slowest rank.
                    self.result.timings[name].rounds.append(seconds)
                    self.result.timings[name].queued.append(queued)
        for name, worker in list(self.workers.items()):
            with self._reporting(name), worker.turn():
                worker.call("close")
                self._release(name)

    def _prepare(self, name: str, worker: Worker) -> None:
        timing = self.result.timings[name]
        timing.method = worker.call("choose", 3 * self.settings.seconds)[0]
        for computed in worker.call("result"):
            self._check(name, computed)
        timing.peak_bytes = max(worker.call("peak_bytes"), key=lambda peak: peak or 0)
        estimate = max(
            worker.call("warm_up", ENGINES[name].tuned_malloc and not self.settings.default_malloc)
        )
        calls = max(2, round(self.settings.seconds / estimate))
        self.calls[name] = calls + -calls % self.case.workload.period

    def _check(self, name: str, computed: Result) -> None:
        """Compare with the first engine of the case, whose result is kept."""
        if not self.computed:
            self.computed[name] = computed
            return
        ((first, reference),) = self.computed.items()
        difference = agreement.difference(reference, computed)
        if difference > self.case.workload.tolerance:
            raise EngineError("failed", f"its result differs from that of {first} by {difference:.2g}")
        self.result.timings[name].difference = difference

    def _release(self, name: str, broken: bool = False) -> None:
        worker = self.workers.pop(name)
        if broken or ENGINES[name].mpi:  # MPI can't be initialised twice under one launcher.
            self.runner.discard(worker)
        else:
            worker.end_case()

    @contextlib.contextmanager
    def _reporting(self, name: str) -> Iterator[None]:
        try:
            yield
        except EngineError as error:
            self.result.timings[name] = Timing(ENGINES[name].role, status=error.status, reason=str(error))
            if name in self.workers:
                self._release(name, broken=error.status != "unsupported")
