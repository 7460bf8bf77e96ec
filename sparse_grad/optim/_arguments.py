"""Bring what users pass to an optimizer, Parameters and gradients, into one form."""

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rowtensor import COOTensor, RowTensor
from rowtensor.lowlevel import as_values, dtypes
from sparse_grad.autodiff import Gradients, Parameter
from sparse_grad.autodiff._transforms import _is_module

Directory = str | os.PathLike[str] | None
Params = Any  # a Parameter, a Module, or an iterable of those or of groups
Group = tuple[list[Parameter], dict[str, Any]]  # its Parameters, and its other keys


def parse_groups(params: Params) -> list[Group]:
    items = _listed(params)
    groups = []
    for group in items if items and all(isinstance(item, Mapping) for item in items) else [{"params": items}]:
        if "params" not in group:
            raise ValueError(f"a parameter group needs the key 'params', got the keys {list(group)}")
        groups.append((_listed(group["params"]), {key: group[key] for key in group if key != "params"}))
    seen: set[int] = set()
    for position, param in enumerate(param for members, _ in groups for param in members):
        if not isinstance(param, Parameter):
            raise TypeError(f"params[{position}] must be a Parameter, got {type(param).__name__}")
        if id(param) in seen:
            raise ValueError(f"{describe(param, position)} is repeated; list each Parameter once")
        seen.add(id(param))
    if not seen:
        raise ValueError("params is empty")
    return groups


def describe(param: Parameter, position: int) -> str:
    return f"params[{position}]" if param.name is None else f"params[{position}] ({param.name})"


def in_order(grads: Any, params: list[Parameter]) -> Sequence[Any]:
    """One gradient, or None, for each of `params`."""
    if isinstance(grads, Gradients):
        if len(grads) == len(params) and all(map(operator.is_, grads.params, params)):
            return grads
        given, wanted = list(map(id, grads.params)), list(map(id, params))
        by_id = dict(zip(given, grads, strict=True))
        if not (by_id.keys() <= set(wanted) or by_id.keys() >= set(wanted)):
            position = next(i for i, key in enumerate(wanted) if key not in by_id)
            raise ValueError(
                f"grads belong to other Parameters: there is none for {describe(params[position], position)}"
            )
        return [by_id.get(key) for key in wanted]
    if isinstance(grads, np.ndarray | np.generic | RowTensor | COOTensor):
        grads = [grads]
    elif isinstance(grads, Mapping) or not isinstance(grads, Iterable):
        raise TypeError(f"grads must be a Gradients or a sequence of gradients, got {type(grads).__name__}")
    grads = list(grads)
    if len(grads) != len(params):
        raise ValueError(f"grads has {len(grads)} gradients for {len(params)} Parameters")
    return grads


def as_gradient(grad: Any, name: str) -> np.ndarray | RowTensor:
    """A floating or complex array or RowTensor."""
    if isinstance(grad, COOTensor):
        grad = widened(grad).to_row_tensor()
    elif not isinstance(grad, RowTensor):
        grad = as_values(grad, f"the gradient of {name}")
    return grad if dtypes.is_inexact(grad.dtype) else grad.astype(np.float64)


def widened(grad: Any) -> Any:
    """A half-precision gradient in float32, so that its duplicates add up in that. Others as they are."""
    if not dtypes.is_half(grad.dtype):
        return grad
    return (
        dtypes.cast(grad, np.dtype(np.float32)) if isinstance(grad, np.ndarray) else grad.astype(np.float32)
    )


def _listed(params: Params) -> list[Any]:
    if isinstance(params, Parameter | Mapping):
        return [params]
    if _is_module(params):
        return list(params.parameters())
    # The order of a set changes between runs, and with it the meaning of a checkpoint.
    if isinstance(params, set | frozenset | np.ndarray) or not isinstance(params, Iterable):
        raise TypeError(f"params must be a Module or a sequence of Parameters, got {type(params).__name__}")
    return [member for item in params for member in (item.parameters() if _is_module(item) else [item])]
