"""The floor of a keyed table: our plain one, given the rows that the keys stand for."""

from dataclasses import replace

from bench.engines import ours
from bench.harness.trial import Result, Run, Trial, Unsupported
from bench.workloads.keyed import Keyed
from bench.workloads.steps import StepBatch

VERSION = ""


def keyed(work: Keyed, batches: list[StepBatch]) -> Trial:
    if work.grows:
        raise Unsupported("a plain table does not grow")

    def result(run: Run) -> Result:
        before = run(0)
        return {"change": run(0) - before}

    return replace(ours.step(work, batches), result=result)
