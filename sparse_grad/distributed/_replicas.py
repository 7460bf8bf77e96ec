"""Making replicas equal."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rowtensor.lowlevel import KeyedStore
from sparse_grad.autodiff import Parameter
from sparse_grad.train._format import blocks

from ._agreement import agreement
from ._call import as_rank
from ._dense import contiguous
from ._group import Group
from ._world import Comm, group_of


def broadcast_parameters(module: Any, root: int = 0, *, comm: Comm = None) -> None:
    """Overwrite, in place, the replicated Parameters of a Module or a sequence with those of `root`.

    Sharded and local Parameters, and random states, stay as they are.
    """
    group = group_of(comm)
    with agreement(group, "broadcast_parameters") as terms:
        terms.same["root"] = root = as_rank(root, "root", group)
        params = [param for param in _parameters_of(module) if param.placement == "replicated"]
        refuse_keyed(params, group)
        terms.same["the number of replicated Parameters"] = len(params)
        for number, param in enumerate(params):
            terms.same[f"the shape of replicated Parameter {number}"] = param.shape
            terms.same[f"the dtype of replicated Parameter {number}"] = param.dtype.name
            if group.rank != root and not param.data.flags.writeable:
                raise ValueError(f"{param!r} is read-only")
    for param in params:
        overwrite(group, param.data, root)
        param._store.mark_loaded()


def overwrite(group: Group, array: np.ndarray, root: int) -> None:
    """Give `array` the values that it has on `root`."""
    for block in blocks(np.asarray(array)):
        buffer = contiguous(block)
        group.broadcast(buffer, root)
        if group.rank != root and buffer is not block:
            block[...] = buffer


def refuse_keyed(params: Iterable[Parameter], group: Group) -> None:
    """Raise for a replicated keyed table: each rank gives its own rows to the keys that it meets."""
    for param in params if group.size > 1 else ():
        if isinstance(param._store, KeyedStore) and param.placement == "replicated":
            raise ValueError(
                f"{param!r} is a keyed table, whose rows belong to different keys on each rank, so it can't "
                "be replicated; use dist.ShardedKeyedEmbedding"
            )


def _parameters_of(module: Any) -> list[Parameter]:
    found = module.parameters() if hasattr(module, "parameters") else module
    params = list(found) if isinstance(found, Iterable) and not isinstance(found, Parameter) else [found]
    for param in params:
        if not isinstance(param, Parameter):
            raise TypeError(
                f"module must be a Module or a sequence of Parameters, but holds a {type(param).__name__}"
            )
    return params
