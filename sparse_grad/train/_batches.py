"""Turn the arguments of a step into micro-batches, each with its weight."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from rowtensor import COOTensor, RowTensor
from sparse_grad.autodiff import Parameter
from sparse_grad.nn import Module
from sparse_grad.optim._settings import as_number

_ADVICE = "split the batch yourself and call accumulate(batches, weights)"


class MicroBatch(NamedTuple):
    arguments: tuple[Any, ...]
    weight: float


def split(batch: tuple[Any, ...], pieces: int, *, shared: bool) -> list[MicroBatch]:
    """Cut each argument on axis 0. A batch that is `shared` with other processes may be short, or empty."""
    lengths = list(_lengths(batch))
    if pieces == 1 and not shared and (any(lengths) or not lengths):
        return [MicroBatch(batch, 1)]  # nothing depends on its size, so it may be ragged
    if len(set(lengths)) > 1:
        raise ValueError(
            f"the arguments have the unequal lengths {lengths}, so their examples can't be counted; {_ADVICE}"
        )
    if pieces == 1 and shared:
        return [MicroBatch(batch, lengths[0] if lengths else 1)]
    rows = lengths[0] if lengths else 0
    if not lengths or (rows < pieces and not shared):
        raise ValueError(
            f"the batch has {rows} rows, fewer than micro_batches={pieces}; to vary their number, {_ADVICE}"
        )
    size, longer = divmod(rows, pieces)
    bounds = [i * size + min(i, longer) for i in range(pieces + 1)]
    return [MicroBatch(_cut(batch, slice(start, stop)), stop - start) for start, stop in pairwise(bounds)]


def weighted(batches: Iterable[Any], weights: Iterable[float] | None) -> list[MicroBatch]:
    batches = list(batches)
    weights = [1.0] * len(batches) if weights is None else list(weights)
    if len(weights) != len(batches):
        raise ValueError(f"weights has {len(weights)} entries for {len(batches)} batches")
    for i, batch in enumerate(batches):
        if not isinstance(batch, tuple | list):
            raise TypeError(f"batches[{i}] must be a tuple of arguments, got {type(batch).__name__}")
    return [
        MicroBatch(tuple(batch), as_number(weights[i], f"weights[{i}]")) for i, batch in enumerate(batches)
    ]


def _has_rows(value: Any) -> bool:
    return isinstance(value, list | range) or (
        not isinstance(value, Parameter) and bool(getattr(value, "shape", ()))
    )


def _fields_of(value: Any) -> dict[str, Any]:
    """The fields of a dataclass that is data; otherwise none."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type | Module):
        return {}
    return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}


def _lengths(value: Any) -> Iterator[int]:
    if isinstance(value, tuple | Mapping):
        for item in value if isinstance(value, tuple) else value.values():
            yield from _lengths(item)
    elif _has_rows(value):
        yield len(value) if isinstance(value, list | range) else value.shape[0]
    elif fields := _fields_of(value):
        yield from _lengths(fields)


def _cut(value: Any, rows: slice) -> Any:
    if isinstance(value, tuple):
        items = [_cut(item, rows) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, Mapping):
        return {key: _cut(item, rows) for key, item in value.items()}
    if not _has_rows(value):
        return _cut_fields(value, rows)
    if isinstance(value, RowTensor | COOTensor):
        raise TypeError(f"a {type(value).__name__} can't be cut into micro-batches; {_ADVICE}")
    return (value.tocsr() if hasattr(value, "tocsr") else value)[rows]  # not every SciPy format can be sliced


def _cut_fields(value: Any, rows: slice) -> Any:
    fields = _fields_of(value)
    if not list(_lengths(fields)):
        return value
    piece = copy.copy(value)  # not dataclasses.replace, which would run __post_init__ a second time
    for name, item in fields.items():
        object.__setattr__(piece, name, _cut(item, rows))
    return piece
