"""Tables under DistributedDataParallel. This is all that the engine knows of ranks.

The wrapper's reducer would average a table's whole gradient. So the tables are taken out of it, and the ranks
exchange the rows that they have listed.
"""

import gc
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from .._heap import instances

Chooser = Callable[[nn.Module], Iterable[Tensor] | None]
_choosers: list[Chooser] = []


def chooses_tables(chooser: Chooser) -> Chooser:
    """Register a face's way to find the tables of a model that is wrapped.

    It gives None if the face has nothing to do with the model. That must be so on all ranks or on none, since
    it decides whether they ask each other. Which tables it gives may differ.
    """
    _choosers.append(chooser)
    return chooser


def wrappers_of(model: nn.Module | None) -> list[DistributedDataParallel]:
    """Those that have a Parameter of `model`, or without one, all. Each rank finds them in the same order."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return []
    gc.collect()  # Otherwise a wrapper that has been dropped could be found on some ranks only.
    wrappers = sorted(filter(_is_in_use, instances(DistributedDataParallel)), key=_signature)
    if model is None:
        return wrappers
    parameters = set(model.parameters())
    return [wrapper for wrapper in wrappers if not parameters.isdisjoint(wrapper.parameters())]


def review(wrappers: Iterable[DistributedDataParallel]) -> None:
    """Have them choose their tables again. Call it on every rank."""
    for wrapper in wrappers:
        if (tables := _tables_of(wrapper)) is not None:
            _wrapping().take_out(wrapper, tables)


def obstacle(wrapper: DistributedDataParallel) -> str | None:
    """Why a review would leave it as it is."""
    return _wrapping().obstacle_to_rebuilding(wrapper)


def _wrapping() -> Any:
    """Some builds of PyTorch have no `distributed`, and so can't import this."""
    from . import wrapper

    return wrapper


def is_running_with(parameter: Tensor) -> bool:
    """Whether the forward pass of a wrapper that reduces `parameter` is under way."""
    wrapper = getattr(DistributedDataParallel, "_active_ddp_module", None)
    return any(other is parameter for other in getattr(wrapper, "_module_parameters", ()))


def _is_in_use(wrapper: DistributedDataParallel) -> bool:
    return "reducer" in vars(wrapper) and wrapper.process_group in distributed.distributed_c10d._world.pg_map


def _signature(wrapper: DistributedDataParallel) -> tuple[Any, ...]:
    return wrapper.process_group.group_name, [(name, *p.shape) for name, p in wrapper.named_parameters()]


def _tables_of(wrapper: DistributedDataParallel) -> set[Tensor] | None:
    choices = [tables for choose in _choosers if (tables := choose(wrapper.module)) is not None]
    return set().union(*choices) if choices else None


def _notice_wrapping(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and name == "module" and "reducer" not in vars(parent):
        vars(parent)["_ddp_init_helper"] = partial(_build_first_reducer, parent)


def _build_first_reducer(wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
    """The constructor has by now given rank 0's values to all ranks, those of the tables too."""
    del vars(wrapper)["_ddp_init_helper"]
    tables = _tables_of(wrapper)
    if tables is None or not _wrapping().take_out_at_start(wrapper, tables):
        wrapper._ddp_init_helper(*args, **kwargs)


torch.nn.modules.module.register_module_module_registration_hook(_notice_wrapping)
