"""What an engine hands to the harness: a `Trial`, which the harness times, or a `Job`, which reports."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Run = Callable[[int], Any]
Result = dict[str, np.ndarray]
Reader = Callable[[Run], Result]
UNTIMED_STEPS = 4
_SAMPLE = 4096


class Unsupported(Exception):
    """The engine lacks a feature that the workload needs."""


class Missing(Exception):
    """The engine lacks a package that the workload needs."""


@dataclass
class Report:
    """What one turn of an engine found.

    Attributes:
        figures: Numbers or series by name. "seconds" is the one that speed-ups compare.
        result: Arrays that all engines must agree on.
        method: The way that the engine chose, if it had a choice.
    """

    figures: dict[str, Any] = field(default_factory=dict)
    result: Result = field(default_factory=dict)
    method: str = ""


@dataclass
class Trial:
    """A workload that is set up in one engine, to be timed.

    Attributes:
        methods: Ways to do one call on the batch of a given number. The fastest is checked and timed.
        result: Makes the first calls with a method, and returns arrays that all engines must agree on.
        reset: Undoes the calls that chose among several methods.
        state: The tables and optimizer state that the engine may allocate or touch only once it runs.
        flush: Does all work that calls have deferred. With it the trial is one long run, in which no batch
            repeats and which ends with this call.
        close: Frees what the death of the process wouldn't.
        pooled: Whether calls draw on a pool that is already resident, which hides their memory.
        untimed_steps: The batches that `result` may use, where none may repeat.
        wait: Returns once a device has done the work of all calls so far.
        conclude: Gives further figures, after the last round.
    """

    methods: dict[str, Run]
    result: Reader
    reset: Callable[[], object] = lambda: None
    state: Callable[[], Iterable[np.ndarray]] = list
    flush: Callable[[], object] | None = None
    close: Callable[[], object] = lambda: None
    pooled: bool = False
    untimed_steps: int = UNTIMED_STEPS
    wait: Callable[[], object] = lambda: None
    conclude: Callable[[], Report] = Report


@dataclass
class Job:
    """A workload that takes its own figures, such as quality, bytes or memory, in each of a few `runs`.

    With `is_one_run` they are equal parts of one run.
    """

    run: Callable[[int], Report]
    runs: int = 1
    close: Callable[[], object] = lambda: None
    is_one_run: bool = False


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The result of a call, and its seconds."""
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def watched_rows(ids: np.ndarray, rows: int) -> np.ndarray:
    """A sample of the ids as they come, so hot rows are in it, and the rows after them, mostly unlisted."""
    sample = ids.ravel()[:_SAMPLE].astype(np.int64)
    return np.union1d(sample, (sample + 1) % rows)


def training_result(steps: int, **parameters: Callable[[], np.ndarray]) -> Reader:
    """Reads the first call's output, and how far `steps` calls on two batches move each parameter.

    Changes are compared because the parameters themselves would agree after nearly any small update.
    """

    def result(run: Run) -> Result:
        before = {name: read().astype(np.float64) for name, read in parameters.items()}
        output = np.asarray(run(0)).astype(np.float32).ravel()
        for number in range(1, steps):
            run(number % 2)
        changes = {name: read().astype(np.float64) - before[name] for name, read in parameters.items()}
        return {"output": output, **changes}

    return result
