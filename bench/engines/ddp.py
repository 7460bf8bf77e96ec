"""The loops of `pytorch` and `drop_in` under DistributedDataParallel, on gloo."""

import statistics
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.distributed as dist

from bench.engines import drop_in, gloo, pytorch
from bench.harness import machine
from bench.harness.trial import Job, Report, Trial
from bench.workloads.ddp import DdpBpr, DdpBytes

VERSION = pytorch.VERSION
Variant = Literal["fused", "sparse", "accelerate", "drop-in", "alone"]


def _mean_over_ranks(loss: float) -> float:
    total = torch.tensor(loss)
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def ddp_loop(work: DdpBpr, batches: list[Any], variant: Variant) -> Trial:
    """The variant "alone" is `accelerate` in one process, with no wrapper.

    It is timed on one rank's batches. Its untimed steps take those of all ranks, so its result is theirs.
    """
    if variant == "alone":
        return drop_in.loop(work, work.joined_batches() + batches[work.untimed_steps :], accelerate=True)
    gloo.join_group(work.ranks)
    if variant == "fused":
        trial = pytorch.loop(work, batches)
    elif variant == "sparse":
        trial = pytorch.loop(replace(work, optimizer="SparseAdam", is_sparse=True), batches)
    else:
        trial = drop_in.loop(work, batches, accelerate=variant == "accelerate")
    return replace(trial, result=lambda run: trial.result(lambda number: _mean_over_ranks(run(number))))


def ddp_bytes(work: DdpBytes, batches: list[Any], variant: Variant) -> Job:
    """The kernel counts what the process writes, and in a step it writes only to gloo's sockets."""
    trial = ddp_loop(work, batches, variant)
    (run,) = trial.methods.values()
    counted = range(work.untimed_steps, len(batches))

    def count(_: int) -> Report:
        result = trial.result(run)
        before = machine.written_bytes()
        for number in counted:
            run(number)
        sent = (machine.written_bytes() - before) / len(counted)
        listed = statistics.mean(work.listed_bytes(batches[number]) for number in counted)
        return Report({"sent bytes": sent, "listed bytes": listed}, result)

    return Job(count)
