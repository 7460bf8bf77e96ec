"""Turn the arguments of a step into micro-batches, each with its weight."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from rowtensor import COOTensor, RowTensor
from sparse_grad.autodiff import Parameter
from sparse_grad.autodiff._tree import tuple_like
from sparse_grad.nn import Module
from sparse_grad.optim._settings import as_number

_ADVICE = "split the batch yourself and call accumulate(batches, weights)"
_NO_SIZE = -1  # matches no dataclass


class MicroBatch(NamedTuple):
    arguments: tuple[Any, ...]
    weight: float


def split(batch: tuple[Any, ...], pieces: int, *, shared: bool) -> list[MicroBatch]:
    """Cut each argument on axis 0. A batch that is `shared` with other processes may be short, or empty."""
    size = next(_lengths(batch, _NO_SIZE), None)
    lengths = list(_lengths(batch, size))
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
    least, longer = divmod(rows, pieces)
    bounds = [i * least + min(i, longer) for i in range(pieces + 1)]
    return [MicroBatch(_cut(batch, size, slice(a, b)), b - a) for a, b in pairwise(bounds)]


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


def _fields_of(value: Any, size: int | None) -> dict[str, Any]:
    """The fields of a dataclass of examples. One that has no field of the batch's `size` is settings."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type | Module):
        return {}
    fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
    return fields if any(size in (None, length) for length in _lengths(fields, None)) else {}


def _lengths(value: Any, size: int | None) -> Iterator[int]:
    if isinstance(value, tuple | Mapping):
        for item in value if isinstance(value, tuple) else value.values():
            yield from _lengths(item, size)
    elif _has_rows(value):
        yield len(value) if isinstance(value, list | range) else value.shape[0]
    elif fields := _fields_of(value, size):
        yield from _lengths(fields, size)


def _cut(value: Any, size: int | None, rows: slice) -> Any:
    if isinstance(value, tuple):
        return tuple_like(value, [_cut(item, size, rows) for item in value])
    if isinstance(value, Mapping):
        return {key: _cut(item, size, rows) for key, item in value.items()}
    if not _has_rows(value):
        fields = _fields_of(value, size)
        return _rebuilt(value, _cut(fields, size, rows)) if fields else value
    if isinstance(value, RowTensor | COOTensor):
        raise TypeError(f"a {type(value).__name__} can't be cut into micro-batches; {_ADVICE}")
    return (value.tocsr() if hasattr(value, "tocsr") else value)[rows]  # not every SciPy format can be sliced


def _rebuilt(value: Any, fields: dict[str, Any]) -> Any:
    is_plain = all(f.init for f in dataclasses.fields(value)) and not hasattr(value, "__post_init__")
    if not is_plain or getattr(value, "__dict__", {}).keys() - fields.keys():
        raise TypeError(f"a {type(value).__name__} has derived attributes, so it can't be cut; {_ADVICE}")
    return dataclasses.replace(value, **fields)
