"""The names under which pickles find our classes and functions, whichever file holds them."""

import contextlib
import functools
import importlib.util
import inspect
import pkgutil
import sys
from types import ModuleType
from typing import Any

# Where an earlier release had something that its pickles name, and where that is now. A row is for a whole
# module that is gone, or for one "module:name", which takes precedence.
MOVED: dict[str, str] = {
    "rowtensor._bag": "rowtensor",
    "rowtensor._coo_tensor": "rowtensor",
    "rowtensor._growing_store": "rowtensor._keyed.growing_store",
    "rowtensor._keyed_store": "rowtensor._keyed.store",
    "rowtensor._lookup": "rowtensor",
    "rowtensor._roster": "rowtensor._keyed.allocator",
    "rowtensor._roster:Roster": "rowtensor._keyed.allocator:RowAllocator",
    "rowtensor._row_tensor": "rowtensor",
    "rowtensor._segments": "rowtensor",
    "rowtensor._sparse:to_dense": "rowtensor:to_dense",
    "rowtensor._store": "rowtensor._table.store",
    "rowtensor._threads": "rowtensor",
    "sparse_grad.recsys._bpr": "sparse_grad.recsys._models.bpr",
    "sparse_grad.recsys._columns.features:_Amounts": "sparse_grad.recsys._columns.fields:Amounts",
    "sparse_grad.recsys._columns.features:_Categories": "sparse_grad.recsys._columns.fields:Categories",
    "sparse_grad.recsys._columns.features:_Values": "sparse_grad.recsys._columns.fields:Values",
    "sparse_grad.recsys._dlrm": "sparse_grad.recsys._models.dlrm",
    "sparse_grad.recsys._features": "sparse_grad.recsys._columns.features",
    "sparse_grad.recsys._fm": "sparse_grad.recsys._models.fm",
    "sparse_grad.recsys._mf": "sparse_grad.recsys._models.mf",
    "sparse_grad.recsys._model": "sparse_grad.recsys._models.base",
    "sparse_grad.recsys._reader": "sparse_grad.recsys._io.reader",
    "sparse_grad.recsys._training": "sparse_grad.recsys._models.training",
    "sparse_grad.recsys._vocabulary": "sparse_grad.recsys._columns.vocabulary",
    "sparse_grad.autodiff._accumulate:DensifyWarning": "sparse_grad:DensifyWarning",
    "sparse_grad.distributed._partition:DealtParameter": "sparse_grad:Parameter",
    "sparse_grad.optim._adagrad": "sparse_grad.optim",
    "sparse_grad.optim._adam": "sparse_grad.optim",
    "sparse_grad.optim._proximal": "sparse_grad.optim",
    "sparse_grad.optim._rmsprop": "sparse_grad.optim",
    "sparse_grad.optim._sgd": "sparse_grad.optim",
    "sparse_grad.torch._clip": "sparse_grad.torch",
    "sparse_grad.torch._errors": "sparse_grad.torch._lookup.errors",
    "sparse_grad.torch._keyed_weight:KeyedWeight": "sparse_grad.torch._keyed.weight:KeyedWeight",
    "sparse_grad.torch._keyed_weight:TensorStore": "sparse_grad.torch._keyed.store:TensorStore",
    "sparse_grad.torch._sparse": "sparse_grad.torch",
    "sparse_grad.torch.optim._adagrad": "sparse_grad.torch.optim",
    "sparse_grad.torch.optim._adam": "sparse_grad.torch.optim",
    "sparse_grad.torch.optim._sgd": "sparse_grad.torch.optim",
}


def publish(package: str) -> None:
    """Make the public names of `package` report it as their module, and serve its moved names.

    A package calls this at the end of its `__init__`, which pickle runs before it looks for a module inside.
    """
    module = sys.modules[package]
    for name in module.__all__:
        thing = getattr(module, name)
        if getattr(thing, "__qualname__", None) == name and "._" in thing.__module__:
            if inspect.isclass(thing):  # `typing` looks up the names in a class's hints in its `__module__`.
                with contextlib.suppress(NameError, TypeError):
                    thing.__annotations__ = inspect.get_annotations(thing, eval_str=True)
            thing.__module__ = package
    for old in {row.partition(":")[0] for row in MOVED}:
        if old.rpartition(".")[0] == package:
            exists = old in sys.modules or (old not in MOVED and importlib.util.find_spec(old))
            home = sys.modules[old] = importlib.import_module(old) if exists else ModuleType(old)
            vars(home)["__getattr__"] = functools.partial(_find, old)


def _find(old: str, name: str) -> Any:
    if f"{old}:{name}" in MOVED:
        return pkgutil.resolve_name(MOVED[f"{old}:{name}"])
    if old in MOVED and not name.startswith("__"):
        return pkgutil.resolve_name(f"{MOVED[old]}:{name}")
    raise AttributeError(f"module {old!r} has no attribute {name!r}")
