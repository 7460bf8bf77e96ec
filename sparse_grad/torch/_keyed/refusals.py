"""The parts of PyTorch that take a row for the same parameter for good, and so can't follow a keyed table."""

import functools
from typing import Any, NoReturn

import numpy as np
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.swa_utils import AveragedModel

from .. import _ddp
from .._internals import is_capturing, uncompiled, watch_all_optimizers


@functools.cache
def watch_for_misuse(keyed: type[Tensor]) -> None:
    """Install two global hooks. That waits for the first table, of type `keyed`."""

    @uncompiled
    def before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        if hasattr(optimizer, "_keyed_states") or hasattr(optimizer, "optimizer"):  # ours, or a mere wrapper
            return
        for group in optimizer.param_groups:
            if any(type(parameter) is keyed and parameter.requires_grad for parameter in group["params"]):
                raise TypeError(
                    f"{type(optimizer).__name__} can't train a keyed table: it doesn't know when a row "
                    "passes to another key, nor tell the table of its steps; use sparse_grad.torch.optim"
                )

    def before_nesting(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(parent, AveragedModel) and child and keyed in map(type, child.parameters()):
            raise TypeError(
                "AveragedModel averages by row, but the rows of a keyed table pass from one key to another; "
                "average the model's other layers, or average table.vectors(keys) by key"
            )

    watch_all_optimizers(before_step)
    register_module_module_registration_hook(before_nesting)


def refuse_sharing() -> NoReturn:
    raise TypeError(
        "a keyed table can't be in shared memory: each process would give the same rows to keys of its own; "
        "send it a copy"
    )


def refuse_other_keys(weights: list[Any]) -> None:
    """Refuse an operation on several tables, such as a running average, unless their keys agree."""
    first, *others = (weight._table.synced().allocator.admitted for weight in weights)
    if not all(other is first or np.array_equal(other.row_keys, first.row_keys) for other in others):
        raise ValueError(
            "the rows of these keyed tables belong to different keys; combine their vectors(keys) instead"
        )


def refuse_capture() -> None:
    if is_capturing():
        raise TypeError(
            "a keyed table can't be traced or exported, as its keys are found outside PyTorch's operators; "
            "export table.vectors(table.keys()) as an nn.Embedding"
        )


def refuse_replicas(weight: Tensor) -> None:
    if _ddp.is_running_with(weight):
        raise ValueError(
            "a keyed table's rows belong to different keys on each rank, so DistributedDataParallel can't "
            "reduce it; use sparse_grad.distributed.ShardedKeyedEmbedding"
        )
