"""The back end for main memory: tensors are viewed as NumPy arrays, on which rowtensor's kernels work."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowtensor import RowTensor, lowlevel
from rowtensor.lowlevel import (
    BagPlan,
    Entries,
    LookupPlan,
    RowState,
    RowStore,
    Step,
    array_at,
    checked_ids,
    dtypes,
    from_entries,
    short_addition,
)

from . import FULL_DTYPES, Bags, BagsPullback, Lookup, LookupPullback, Rows, Update

runs_ahead = False
ARRAY_DTYPES: dict[torch.dtype, np.dtype] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
    torch.float16: np.dtype(np.float16),
    torch.bfloat16: dtypes.bfloat16,
    torch.complex64: np.dtype(np.complex64),
    torch.complex128: np.dtype(np.complex128),
}
# Below this many numbers, a dense gradient and update cost less than our calls from Python.
_LEAST_SIZE = 2**17
# Sorting this many ids and catching up their rows costs as much again. In large batches PyTorch's own
# backward pass costs more than that.
_IDS_LIKE_OUR_CALLS, _MOST_FACTOR = 1500, 8
_ID_DTYPES: dict[torch.dtype, np.dtype] = {torch.int64: np.dtype(np.int64), torch.int32: np.dtype(np.int32)}
_BFLOAT16 = dtypes.bfloat16.type
# What `zeros` has allocated, by address. Any other memory that PyTorch borrows may be a file's.
_own_arrays: "weakref.WeakValueDictionary[int, np.ndarray]" = weakref.WeakValueDictionary()


def check_tensor(tensor: Tensor, name: str) -> None:
    """Raise unless `tensor` is a tensor in main memory."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(tensor).__name__}")
    if not tensor.is_cpu:
        raise ValueError(f"{name} is on device '{tensor.device}', but must be on the CPU")


def numpy_view(tensor: Tensor) -> np.ndarray:
    """View a tensor. The view is good until the tensor moves, as it does in `share_memory_`."""
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.int16).numpy().view(dtypes.bfloat16)
    return tensor.numpy(force=True)


def tensor_view(array: np.ndarray) -> Tensor:
    """View a writable array."""
    if array.dtype.type is _BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class EntryRows(Rows):
    """A view of Entries without a scale. Most go straight back to a kernel, so tensors are made on demand."""

    __slots__ = ("entries",)
    _COLUMNS: ClassVar = {
        "indices": "indices",
        "values": "source",
        "sources": "source_rows",
        "weights": "weights",
    }

    def __init__(self, entries: Entries) -> None:
        self.entries, self.length = entries, entries.n_rows
        self.is_summed, self.has_spares = entries.is_coalesced and entries.is_plain, False
        self.unchecked = self.buffers = None

    def __getattr__(self, name: str) -> Tensor | None:
        """Python comes here for a slot that is still empty."""
        if name not in self._COLUMNS:
            raise AttributeError(name)
        if (column := getattr(self.entries, self._COLUMNS[name])) is not None:
            column = tensor_view(column if column.flags.writeable else column.copy())
        setattr(self, name, column)
        return column


def _as_entries(rows: Rows) -> Entries:
    if isinstance(rows, EntryRows):
        return rows.entries
    indices, sources, weights = rows.indices.numpy(), rows.sources, rows.weights
    return Entries(
        indices if rows.unchecked is None else checked_ids(indices, rows.length, rows.unchecked),
        rows.length,
        numpy_view(rows.values),
        None if sources is None else sources.numpy(),
        weights=None if weights is None else weights.numpy(),
        is_coalesced=rows.is_summed,
    )


def as_row_tensor(rows: Rows) -> RowTensor:
    return from_entries(_as_entries(rows))


def copy_of_row_tensor(value: RowTensor) -> Rows:
    values = tensor_view(np.array(value.values, value.dtype.newbyteorder("="), order="C"))
    return Rows(value.shape[0], torch.from_numpy(value.indices.copy()), values, is_summed=value.is_coalesced)


def least_size(device: torch.device, gradient: Rows | None = None) -> int:
    # For bags, a dense step costs much for each id too.
    lookups = 0 if gradient is None or gradient.sources is not None else len(gradient.indices)
    return int(_LEAST_SIZE * min(1 + lookups / _IDS_LIKE_OUR_CALLS, _MOST_FACTOR))


def least_traffic(device: torch.device, n_tables: int) -> int:
    """A table that has the least size gains alone."""
    return 0


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On huge pages, which PyTorch doesn't ask for by default."""
    array = lowlevel.zeros(tuple(shape), ARRAY_DTYPES[dtype])
    _own_arrays[array.ctypes.data] = array
    return tensor_view(array)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """From rowtensor's freed blocks, since the page faults of a fresh one cost more than filling it."""
    return tensor_view(lowlevel.empty(tuple(shape), ARRAY_DTYPES[dtype]))


def is_shared(storage: torch.UntypedStorage) -> bool:
    return storage.is_shared()


class Store(NamedTuple):
    table: RowStore
    state: RowState

    @property
    def is_behind(self) -> bool:
        return not self.table.is_settled


class _TensorRows(RowStore):
    """A store over a tensor's memory, of whose other holders only the engine knows."""

    def __init__(self, array: np.ndarray, is_borrowed: bool) -> None:
        super().__init__(array)
        self._is_foreign = is_borrowed and array.ctypes.data not in _own_arrays

    def may_be_file(self) -> bool:
        return self._is_foreign

    def _outlasts_store(self) -> bool:
        return self._is_foreign


def open_store(weight: Tensor, state: dict[str, Tensor], is_borrowed: bool) -> Store:
    arrays = {name: numpy_view(tensor) for name, tensor in state.items()}
    return Store(_TensorRows(numpy_view(weight), is_borrowed), RowState(arrays))


def catch_up(stores: Sequence[Any], rows: Sequence[Tensor | None]) -> None:
    for store, listed in zip(stores, rows, strict=True):
        store.table.settle(None if listed is None else np.ascontiguousarray(listed.numpy(), np.int64))


def look_up(lookups: Sequence[Lookup]) -> list[tuple[Tensor, LookupPullback]]:
    results: list[Any] = []
    for weight, store, ids, padding_idx, by_frequency, wraps in lookups:
        table = _table(weight, store)
        flat_ids = ids.contiguous()
        found = LookupPlan.gather(
            table, array_at(flat_ids.data_ptr(), ids.numel(), _ID_DTYPES[ids.dtype]), wraps
        )
        if found is None:
            out, plan = LookupPlan.run(table, ids.numpy(), wrap=wraps)
            found = out, plan.indices
        out, shape = found[0], table.unsettled.shape
        out = out if ids.dim() == 1 else out.reshape(ids.shape + shape[1:])
        results.append((tensor_view(out), _LookupPullback(found[1], shape, padding_idx, by_frequency)))
    return results


def pool(bags: Sequence[Bags]) -> list[tuple[Tensor, BagsPullback]]:
    results: list[Any] = []
    for weight, store, ids, offsets, include_last_offset, mode, sample_weights, padding_idx in bags:
        out, plan = BagPlan.run(
            _table(weight, store),
            ids.numpy(),
            bag_boundaries(offsets, include_last_offset, ids.numel()),
            mode=mode,
            weights=None if sample_weights is None else numpy_view(sample_weights),
            padding_idx=padding_idx,
        )
        results.append((tensor_view(out), _BagsPullback(plan)))
    return results


def bag_boundaries(offsets: Tensor | None, include_last_offset: bool, n_ids: int) -> np.ndarray | None:
    """Turn PyTorch's offsets into rowtensor's, which always include the last."""
    if offsets is None:
        return None
    return offsets.numpy() if include_last_offset else np.concatenate([offsets.numpy(), [n_ids]])


def _table(weight: Tensor, store: Any) -> RowStore:
    return RowStore(numpy_view(weight)) if store is None else store.table


class _LookupPullback(NamedTuple):
    indices: np.ndarray
    table_shape: tuple[int, ...]
    padding_idx: int | None
    by_frequency: bool

    def ids(self) -> Tensor:
        return torch.from_numpy(self.indices.copy())

    def table_gradient(self, dout: Tensor, summed_as: torch.dtype | None) -> Rows:
        indices, positions, factors = self.indices, None, None
        source = numpy_view(dout).reshape(len(indices), *self.table_shape[1:])
        if summed_as is None and self.padding_idx is None and not self.by_frequency:
            return EntryRows(Entries(indices, self.table_shape[0], source.copy()))
        if self.padding_idx is not None:
            positions = np.flatnonzero(indices != self.padding_idx)
            indices = indices[positions]
        if self.by_frequency:
            _, inverse, counts = np.unique(indices, return_inverse=True, return_counts=True)
            factors = 1 / counts[inverse]
        return _own_rows(Entries(indices, self.table_shape[0], source, positions, weights=factors), summed_as)


class _BagsPullback(NamedTuple):
    plan: Any

    def table_gradient(self, dout: Tensor, summed_as: torch.dtype | None) -> Rows:
        return _own_rows(Entries.of(self.plan.gradient(numpy_view(dout))), summed_as)

    def sample_weights_gradient(self, weight: Tensor, dout: Tensor) -> Tensor:
        return tensor_view(self.plan.weights_gradient(numpy_view(weight), numpy_view(dout)))


def _own_rows(entries: Entries, summed_as: torch.dtype | None) -> Rows:
    return EntryRows(entries.copy() if summed_as is None else entries.summed(ARRAY_DTYPES[summed_as]))


def sum_duplicates(gradients: Sequence[Rows], summed_as: Sequence[torch.dtype]) -> list[Rows]:
    pairs = zip(gradients, summed_as, strict=True)
    return [EntryRows(_as_entries(rows).summed(ARRAY_DTYPES.get(dtype))) for rows, dtype in pairs]


def prepare_updates(updates: Sequence[Update]) -> Callable[[], None]:
    step, additions, records = Step(), [], []
    for update in updates:
        gradient, record = update.gradient, update.record
        if not isinstance(gradient, Rows):
            if update.store is None and (arrays := _flat_arrays(update, gradient)):
                step.add_flat(update.rule, *arrays)
                continue
        elif record is None and (addition := _short_addition(update, gradient)):
            additions.append(addition)
            continue
        store: Any = update.store or open_store(update.weight, update.state, False)
        operand = as_row_tensor(gradient) if isinstance(gradient, Rows) else numpy_view(gradient)
        lazy, deferred = update.unlisted == "stay", update.unlisted == "defer"
        step.add(
            store.table, update.rule, operand, store.state, lazy=lazy, deferred=deferred, name=update.name
        )
        if record is not None:
            records.append((record, step.record_last(numpy_view(record.before))))

    def apply(_operands: object = updates) -> None:  # They keep the memory of the flat arrays.
        step.apply()
        for addition in additions:
            addition.apply()
        for record, squares in records:
            record.squared_norm = float(squares.sum())

    return apply


def _flat_arrays(update: Update, gradient: Tensor) -> list[np.ndarray] | None:
    """The table, its dense gradient and its state, if they are all alike and contiguous.

    Unlike `numpy_view` this is quick, and leaves the tensors resizable.
    """
    weight, arrays = update.weight, []
    dtype, shape, size = weight.dtype, weight.shape, weight.numel()
    if dtype not in FULL_DTYPES or update.rule.row_wise:
        return None
    for tensor in (weight, gradient, *update.state.values()):
        if tensor.dtype is not dtype or tensor.shape != shape or not tensor.is_contiguous():
            return None
        if tensor.is_neg() or not tensor.is_cpu or not (address := tensor.data_ptr()):
            return None
        arrays.append(array_at(address, size, ARRAY_DTYPES[dtype]))
    return arrays


def _short_addition(update: Any, rows: Rows) -> Any:
    """The kernel for a small update of plain SGD, which takes less time than planning a `Step` does."""
    rule, store = update.rule, update.store
    if rule.formula != "sgd" or rule.decay:
        return None
    if store is not None and type(store.table) is not _TensorRows:  # A keyed table counts its steps.
        return None
    if isinstance(rows, EntryRows) and rows.entries.is_plain:
        indices, values = rows.entries.indices, rows.entries.source
    elif rows.sources is None and rows.weights is None:
        indices, values = rows.indices.numpy(), numpy_view(rows.values)
    else:
        return None
    table = numpy_view(update.weight) if store is None else store.table.read()
    factor = rule.settings.lr if rule.maximize else -rule.settings.lr
    return short_addition(table, indices, values, factor) if len(table) == rows.length else None
