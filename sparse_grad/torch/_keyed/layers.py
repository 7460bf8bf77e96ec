"""Embedding layers that are called with raw keys, and whose tables grow."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rowtensor.lowlevel import BagPlan, Entries, KeyedStore, LookupPlan
from sparse_grad import _migrations

from .._backend import TABLE_DTYPES
from .._backend.cpu import ARRAY_DTYPES, bag_boundaries, check_tensor, numpy_view, tensor_view
from .._internals import uncompiled
from .._lookup.arguments import check_sample_weights, checked_offsets
from .._lookup.errors import also_runtime_errors
from .._lookup.functions import strided
from .gradient import collected
from .lookups import Admitted
from .owner import KeyedTable
from .refusals import refuse_capture, refuse_replicas
from .store import TensorStore
from .weight import KeyedWeight

Keys = Tensor | ArrayLike
Init = float | Callable[[np.random.Generator, tuple[int, int]], ArrayLike]


class KeyedLayer(nn.Module):
    """A layer whose only Parameter, `weight`, has a row for each key that it has admitted."""

    weight: KeyedWeight

    def __init__(
        self,
        dim: int,
        *,
        min_count: int = KeyedStore.MIN_COUNT,
        max_rows: int | None = KeyedStore.MAX_ROWS,
        init: Init = KeyedStore.INIT,
        dtype: torch.dtype | None = None,
        seed: int | np.random.Generator | None = None,
        max_candidates: int = KeyedStore.MAX_CANDIDATES,
    ) -> None:
        super().__init__()
        dtype = torch.get_default_dtype() if dtype is None else dtype
        if dtype not in TABLE_DTYPES:
            raise TypeError(f"dtype must be one of {', '.join(map(str, TABLE_DTYPES))}, got {dtype!r}")
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        allocator = KeyedStore.new_allocator(min_count, max_rows, max_candidates, init, seed)
        self.weight = KeyedWeight(TensorStore(KeyedStore.no_rows(dim, ARRAY_DTYPES[dtype]), allocator))

    def __len__(self) -> int:
        return len(self._store().allocator)

    def __bool__(self) -> bool:
        return True  # libraries test a module for None this way

    def keys(self) -> Tensor:
        """Return the keys that have a row, as int64, in the order of their rows."""
        return torch.from_numpy(self._store().keys())

    def vectors(self, keys: Keys) -> Tensor:
        """Return a copy of the vectors of `keys`, with zeros for unknown ones. It admits and counts none."""
        return tensor_view(self._store().vectors(_keys(keys)))

    def admit(self, keys: Keys) -> None:
        """Count `keys`, and give rows to those that have occurred often enough, as training does."""
        self._releasing_store().admit(_keys(keys))

    def remove(self, keys: Keys) -> int:
        """Forget these keys and their counts, and return how many had a row."""
        return self._store().remove(_keys(keys))

    def evict(self, idle_steps: int) -> int:
        """Forget the keys that were not used in the last `idle_steps` updates, and return how many."""
        return self._releasing_store().evict(idle_steps)

    def extra_repr(self) -> str:
        return self._store().describe()

    def _store(self) -> KeyedStore:
        if not isinstance(weight := self.weight, KeyedWeight):
            raise ValueError("weight must be the Parameter that a keyed layer made, but it has no keys")
        return weight._table.synced()

    def _releasing_store(self) -> KeyedStore:
        store = self._store()
        self.weight._table.release_if_dropped(self.weight)
        return store

    def _read(
        self, keys: np.ndarray, read: Callable[..., Any], sample_weights: Tensor | None = None
    ) -> Tensor:
        store, weight = self._store(), self.weight
        table, admitted = weight._table, None
        if (collector := table.collector(weight)) is not None:
            refuse_replicas(weight)
        if self.training and weight.requires_grad:
            table.release_if_dropped(weight)
            admitted = table.lookups.admit(store, keys)
        with store.finding(keys) if admitted is None else nullcontext(admitted.rows) as rows:
            out, plan = read(store, rows, padding_idx=KeyedStore.NO_ROW)
        if collector is None and sample_weights is None:
            return tensor_view(out)
        return _Read.apply(collector, sample_weights, table, out, plan, admitted)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for entry, array in self._store().saved_entries().items():
            destination[f"{prefix}weight.{entry}"] = torch.from_numpy(array)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        store, name = self._store(), f"{prefix}weight"
        names = {entry: f"{name}.{entry}" for entry in store.entries()}
        for key in _migrations.missing_policies(state_dict, names.values()):
            state_dict[key] = torch.from_numpy(store.entries()["policy"])
        if missing := [key for key in (name, *names.values()) if key not in state_dict]:
            missing_keys.extend(missing)
            return
        try:
            saved = {entry: state_dict[key].numpy(force=True) for entry, key in names.items()}
            store.prepare_load(saved, tuple(state_dict[name].shape))()
        except (AttributeError, TypeError, ValueError) as error:
            error_msgs.append(f"the state of the keyed table {name!r} is refused: {error}")
            return
        rest = {key: value for key, value in state_dict.items() if key not in names.values()}
        in_place = {**local_metadata, "assign_to_params_buffers": False}
        super()._load_from_state_dict(
            rest, prefix, in_place, strict, missing_keys, unexpected_keys, error_msgs
        )


class KeyedEmbedding(KeyedLayer):
    """`sg.nn.KeyedEmbedding` for PyTorch, with the same arguments and starting values.

    Its gradient is always sparse. Train it with `sparse_grad.torch.optim`, whose state follows its rows.
    Without a `seed` it takes one from PyTorch's generator.
    """

    @uncompiled
    @also_runtime_errors
    def forward(self, input: Keys) -> Tensor:
        """Return the vectors of these integers or texts, with shape `(*input.shape, dim)`."""
        return self._read(_keys(input), LookupPlan.run)


class KeyedEmbeddingBag(KeyedLayer):
    """A `KeyedEmbedding` that is called as `torch.nn.EmbeddingBag`. A key without a row counts as padding."""

    def __init__(
        self,
        dim: int,
        *,
        mode: str = "sum",
        include_last_offset: bool = False,
        min_count: int = KeyedStore.MIN_COUNT,
        max_rows: int | None = KeyedStore.MAX_ROWS,
        init: Init = KeyedStore.INIT,
        dtype: torch.dtype | None = None,
        seed: int | np.random.Generator | None = None,
        max_candidates: int = KeyedStore.MAX_CANDIDATES,
    ) -> None:
        BagPlan.check(np.empty((0, 0), np.int64), None, mode, None)
        policy: dict[str, Any] = {
            "min_count": min_count,
            "max_rows": max_rows,
            "max_candidates": max_candidates,
        }
        super().__init__(dim, init=init, dtype=dtype, seed=seed, **policy)
        self.mode, self.include_last_offset = mode, include_last_offset

    @uncompiled
    @also_runtime_errors
    def forward(
        self, input: Keys, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Reduce each bag: a row of a 2-D `input`, or the run of a 1-D `input` that starts at an offset."""
        keys, weights = _keys(input), None
        offsets = checked_offsets(offsets, keys.shape, self.weight)
        boundaries = bag_boundaries(offsets, self.include_last_offset, keys.size)
        if per_sample_weights is not None:
            check_sample_weights(per_sample_weights, keys.shape, self.weight, self.mode)
            weights = numpy_view(per_sample_weights)
        BagPlan.check(keys, boundaries, self.mode, weights)  # before any key is admitted
        read = partial(BagPlan.run, offsets=boundaries, mode=self.mode, weights=weights)
        return self._read(keys, read, per_sample_weights)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


class _Read(torch.autograd.Function):
    """Gives a lookup or a bag that has been computed its gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        collector: Tensor | None,
        sample_weights: Tensor | None,
        table: KeyedTable,
        out: np.ndarray,
        plan: Any,
        admitted: Admitted | None,
    ) -> Tensor:
        store = table.synced()
        ctx.saved = collector, table, plan, store.version, store.moment(), admitted
        return tensor_view(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        collector, table, plan, version, moment, admitted = ctx.saved
        if admitted is not None:
            table.lookups.note_gradient(admitted)
        source, gradients = numpy_view(strided(dout)), list[Tensor | None]([None] * 6)
        if ctx.needs_input_grad[0]:
            gradients[0] = collected(Entries.of(plan.gradient(source)), moment, collector)
        if ctx.needs_input_grad[1]:
            store = table.synced()
            if store.version != version or moment.lost(plan.indices) is not None:
                raise RuntimeError(
                    "the gradient of per_sample_weights needs the table as it was before a step"
                )
            gradients[1] = tensor_view(plan.weights_gradient(store, source))
        return tuple(gradients)


def _keys(keys: Keys) -> np.ndarray:
    refuse_capture()
    if isinstance(keys, Tensor):
        check_tensor(keys, "input")
        keys = numpy_view(keys)
    return KeyedStore.as_keys(keys)
