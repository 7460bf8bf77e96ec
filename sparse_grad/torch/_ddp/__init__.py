"""Tables under DistributedDataParallel. This is all that the engine knows of ranks.

The wrapper's reducer would average a table's whole gradient. So the tables are taken out of it, and the ranks
exchange the rows that they have listed.
"""

import gc
import sys
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from .._heap import instances
from .._table.parameter import GuardedParameter
from . import vote

Chooser = Callable[[nn.Module], Collection[Tensor] | None]
_choosers: list[Chooser] = []


def chooses_tables(chooser: Chooser) -> Chooser:
    """Register a way to find a wrapped model's unguarded tables. It gives None if it has no concern there."""
    _choosers.append(chooser)
    return chooser


def wrappers_of(model: nn.Module | None) -> list[DistributedDataParallel]:
    """Those that have a Parameter of `model`, or without one, all."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return []
    gc.collect()  # Otherwise a wrapper that has been dropped could be found on some ranks only.
    wrappers = [wrapper for wrapper in instances(DistributedDataParallel) if "reducer" in vars(wrapper)]
    if model is None:
        return wrappers
    parameters = set(model.parameters())
    return [wrapper for wrapper in wrappers if not parameters.isdisjoint(wrapper.parameters())]


def review(
    wrappers: Iterable[DistributedDataParallel],
    tables: Collection[Tensor] | None = None,
    is_needed: bool = False,
) -> None:
    """Have them choose their tables again, with these too. If that `is_needed`, wait longer for the ranks."""
    for wrapper, cast in [(wrapper, _vote(wrapper, wrapper.module, tables)) for wrapper in wrappers]:
        if cast is not None:
            _wrapping().take_out(wrapper, cast, None if is_needed else vote.WAITED_SECONDS)


def obstacle(wrapper: DistributedDataParallel) -> str | None:
    """Why a review would leave it as it is."""
    if vote.store_of(wrapper.process_group) is None:
        return "its process group has no store"
    return _wrapping().obstacle_to_rebuilding(wrapper)


def has_stock_ranks() -> bool:
    """Whether other ranks are known to do without us. Replicas then stay equal only under stock steps."""
    return any(not has_all and vote.store_of(group) for group, has_all in vote.has_all_ranks.items())


def is_running_with(parameter: Tensor) -> bool:
    """Whether the forward pass of a wrapper that reduces `parameter` is under way."""
    wrapper = getattr(DistributedDataParallel, "_active_ddp_module", None)
    return any(other is parameter for other in getattr(wrapper, "_module_parameters", ()))


def _wrapping() -> Any:
    """Some builds of PyTorch have no `distributed`, and so can't import this."""
    from . import wrapper

    return wrapper


def _vote(wrapper: Any, model: nn.Module, more: Collection[Tensor] | None = None) -> vote.Vote | None:
    if vote.store_of(group := getattr(wrapper, "process_group", None)) is None:
        return None
    guarded = [parameter for parameter in model.parameters() if type(parameter) is GuardedParameter]
    choices = [guarded or None, more, *(choose(model) for choose in _choosers)]
    if all(choice is None for choice in choices):
        return None
    tables = set().union(*filter(None, choices)) & set(model.parameters())
    present = getattr(vars(wrapper).get("reducer"), "tables", None)
    return None if present and tables <= present.keys() else vote.Vote(group, model, tables)


def _notice_wrapping(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or name != "module" or "reducer" in vars(parent):
        return
    if model is not None and (cast := _vote(parent, model)) is not None:
        vars(parent)["_ddp_init_helper"] = partial(_build_first_reducer, parent, cast)


def _build_first_reducer(wrapper: Any, cast: vote.Vote, *args: Any, **kwargs: Any) -> None:
    """The constructor has by now given rank 0's values to all ranks. So any that votes has done so."""
    del vars(wrapper)["_ddp_init_helper"]
    seconds = 0 if sys._getframe(1).f_locals.get("init_sync", True) else vote.WAITED_SECONDS
    if not _wrapping().take_out_at_start(wrapper, cast, seconds):
        wrapper._ddp_init_helper(*args, **kwargs)


torch.nn.modules.module.register_module_module_registration_hook(_notice_wrapping)
