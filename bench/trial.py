"""What an engine hands to the harness: ways to run a workload, and how to read the result."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench.workloads import Dlrm, Step, StepBatch, first_rows

Run = Callable[[int], Any]
Result = dict[str, np.ndarray]
Reader = Callable[[Run], Result]
_SAMPLE = 4096


class Unsupported(Exception):
    """The engine lacks a feature that the workload needs."""


@dataclass
class Trial:
    """A workload that is set up in one engine.

    Attributes:
        methods: Ways to do one call on the batch of a given number. The fastest is checked and timed.
        result: Makes the first calls with a method, and returns arrays that all engines must agree on.
        reset: Undoes the calls that chose among several methods.
        state: The tables and optimizer state that the engine may allocate or touch only once it runs.
        close: Frees what the death of the process wouldn't.
        pooled: Whether calls draw on a pool that is already resident, which hides their memory.
    """

    methods: dict[str, Run]
    result: Reader
    reset: Callable[[], object] = lambda: None
    state: Callable[[], Iterable[np.ndarray]] = list
    close: Callable[[], object] = lambda: None
    pooled: bool = False


def _watched_rows(ids: np.ndarray, rows: int) -> np.ndarray:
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


def step_result(step: Step, batch: StepBatch, table: Any) -> Reader:
    """The result of a `Step` that updates `table`."""
    rows = _watched_rows(step.fused_ids(batch), len(table))
    return training_result(step.checked_steps, table=lambda: table[rows])


def dlrm_result(dlrm: Dlrm, ids: np.ndarray, table: Any, first_weight: np.ndarray) -> Reader:
    """The result of a `Dlrm`: the loss, and the two parameters that are farthest from it."""
    rows = _watched_rows(ids + first_rows(dlrm.rows), len(table))
    return training_result(3, table=lambda: table[rows], weight=lambda: first_weight)


def sparse_result(run: Run) -> Result:
    """The result of a call that returns distinct indices, in any order, and their values."""
    indices, values = map(np.asarray, run(0))
    order = np.argsort(indices.ravel())
    return {"indices": indices.ravel()[order], "values": values[order]}


def segment_result(ids: np.ndarray) -> Reader:
    """The result of a call that returns (output, gradient). Engines differ on what an empty segment is."""

    def result(run: Run) -> Result:
        output, gradient = map(np.asarray, run(0))
        return {"output": output[np.unique(ids)], "gradient": np.array(gradient)}

    return result
