"""Turn the arguments of a step into micro-batches, each with its weight."""

import dataclasses
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from rowtensor import COOTensor, RowTensor
from sparse_grad.autodiff import Parameter
from sparse_grad.autodiff._tree import children, leaves, map_tree
from sparse_grad.optim._settings import as_number

_ADVICE = "split the batch yourself and call accumulate(batches, weights)"
_NO_SIZE = -1  # matches no dataclass


class MicroBatch(NamedTuple):
    arguments: tuple[Any, ...]
    weight: float


def split(batch: tuple[Any, ...], pieces: int, *, shared: bool) -> list[MicroBatch]:
    """Cut each argument on axis 0. A batch that is `shared` with other processes may be short, or empty."""
    size = next(iter(_lengths(batch, _NO_SIZE)), None)
    lengths = _lengths(batch, size)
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


def _holds_examples(value: Any, size: int | None) -> bool:
    """Tell whether to look inside `value`. A dataclass with no field of the batch's `size` is settings."""
    if isinstance(value, tuple | Mapping):
        return True
    if _has_rows(value) or not dataclasses.is_dataclass(value):
        return False
    return any(size in (None, length) for length in _lengths(children(value), None))


def _lengths(batch: Any, size: int | None) -> list[int]:
    columns = filter(_has_rows, leaves(batch, lambda value: not _holds_examples(value, size)))
    return [len(column) if isinstance(column, list | range) else column.shape[0] for column in columns]


def _cut(batch: Any, size: int | None, rows: slice) -> Any:
    def is_leaf(value: Any) -> bool:
        if not _holds_examples(value, size):
            return True
        if not isinstance(value, tuple | Mapping) and _has_derived_attributes(value):
            raise TypeError(f"a {type(value).__name__} has derived attributes, so it can't be cut; {_ADVICE}")
        return False

    return map_tree(lambda value: _rows_of(value, rows) if _has_rows(value) else value, batch, is_leaf)


def _rows_of(column: Any, rows: slice) -> Any:
    if isinstance(column, RowTensor | COOTensor):
        raise TypeError(f"a {type(column).__name__} can't be cut into micro-batches; {_ADVICE}")
    return (column.tocsr() if hasattr(column, "tocsr") else column)[rows]  # some SciPy formats have no slices


def _has_derived_attributes(record: Any) -> bool:
    given = {field.name for field in dataclasses.fields(record) if field.init}
    return hasattr(record, "__post_init__") or not given.issuperset(children(record) or ())
