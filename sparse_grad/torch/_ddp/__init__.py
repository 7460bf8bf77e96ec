"""Tables under DistributedDataParallel. This is all that the engine knows of ranks.

The wrapper's reducer would average a table's whole gradient. So the tables are taken out of it, and the ranks
exchange the rows that they have listed.
"""

import gc
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from .._heap import instances
from . import vote

Chooser = Callable[[nn.Module], Iterable[Tensor] | None]
_choosers: list[Chooser] = []


def chooses_tables(chooser: Chooser) -> Chooser:
    """Register a face's way to find the tables of a wrapped model. For another's, it gives None."""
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


def review(wrappers: Iterable[DistributedDataParallel], is_needed: bool = False) -> None:
    """Have them choose their tables again. If that `is_needed`, wait for the ranks as PyTorch would."""
    for wrapper, cast in [(wrapper, _vote(wrapper, wrapper.module)) for wrapper in wrappers]:
        if cast is not None:
            _wrapping().take_out(wrapper, cast, None if is_needed else vote.PATIENCE)


def has_stock_ranks() -> bool:
    """Whether other ranks are known to do without us. Replicas then stay equal only under stock steps."""
    return bool(vote.with_stock_ranks) and any(map(vote.store_of, vote.with_stock_ranks))


def obstacle(wrapper: DistributedDataParallel) -> str | None:
    """Why a review would leave it as it is."""
    if vote.store_of(wrapper.process_group) is None:
        return "its process group has no store"
    return _wrapping().obstacle_to_rebuilding(wrapper)


def _wrapping() -> Any:
    """Some builds of PyTorch have no `distributed`, and so can't import this."""
    from . import wrapper

    return wrapper


def is_running_with(parameter: Tensor) -> bool:
    """Whether the forward pass of a wrapper that reduces `parameter` is under way."""
    wrapper = getattr(DistributedDataParallel, "_active_ddp_module", None)
    return any(other is parameter for other in getattr(wrapper, "_module_parameters", ()))


def _vote(wrapper: DistributedDataParallel, model: nn.Module) -> vote.Vote | None:
    choices = [tables for choose in _choosers if (tables := choose(model)) is not None]
    if not choices or vote.store_of(wrapper.process_group) is None:
        return None
    return vote.Vote(wrapper.process_group, model, set().union(*choices))


def _notice_wrapping(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    is_new = (
        isinstance(parent, DistributedDataParallel) and name == "module" and "reducer" not in vars(parent)
    )
    if is_new and (cast := _vote(parent, model)) is not None:  # type: ignore[arg-type]
        vars(parent)["_ddp_init_helper"] = partial(_build_first_reducer, parent, cast)


def _build_first_reducer(wrapper: Any, cast: vote.Vote, *args: Any, **kwargs: Any) -> None:
    """The constructor has by now given rank 0's values to all ranks. So any that votes has done so."""
    del vars(wrapper)["_ddp_init_helper"]
    patience = 0 if sys._getframe(1).f_locals.get("init_sync", True) else vote.PATIENCE
    if not _wrapping().take_out_at_start(wrapper, cast, patience):
        wrapper._ddp_init_helper(*args, **kwargs)


torch.nn.modules.module.register_module_module_registration_hook(_notice_wrapping)
