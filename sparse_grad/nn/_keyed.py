"""Embedding layers that are called with raw keys, and whose tables grow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rowtensor.lowlevel import BagPlan, KeyedStore, locked
from sparse_grad.autodiff import Parameter
from sparse_grad.autodiff._authoring import is_traced, plain
from sparse_grad.autodiff._fusing import is_explaining
from sparse_grad.autodiff._trace import active_traces
from sparse_grad.ops._embedding import bag, lookup

from ._embedding import checked_mode
from ._init import Init, Seed
from ._module import Module


class KeyedLayer(Module):
    """A layer whose only Parameter, `weight`, has a row for each key that it has admitted."""

    def __init__(
        self,
        dim: int,
        *,
        min_count: int = KeyedStore.MIN_COUNT,
        max_rows: int | None = KeyedStore.MAX_ROWS,
        init: Init = KeyedStore.INIT,
        dtype: DTypeLike = np.float32,
        seed: Seed = None,
        max_candidates: int = KeyedStore.MAX_CANDIDATES,
    ) -> None:
        self.weight = Parameter(KeyedStore.no_rows(dim, dtype))
        allocator = KeyedStore.new_allocator(min_count, max_rows, max_candidates, init, seed)
        self.weight._store = KeyedStore(self.weight.data, allocator)

    def __len__(self) -> int:
        return len(self._table.allocator)

    def keys(self) -> np.ndarray:
        """Return the keys that have a row, as int64, in the order of their rows."""
        return self._table.keys()

    def vectors(self, keys: ArrayLike) -> np.ndarray:
        """Return a copy of the vectors of `keys`, with zeros for unknown ones. It admits and counts none."""
        return self._table.vectors(keys)

    def admit(self, keys: ArrayLike) -> None:
        """Count `keys`, and give rows to those that have occurred often enough, as training does."""
        self._table.admit(KeyedStore.as_keys(keys))

    def remove(self, keys: ArrayLike) -> int:
        """Forget these keys and their counts, and return how many had a row."""
        return self._table.remove(keys)

    def evict(self, idle_steps: int) -> int:
        """Forget the keys that were not used in the last `idle_steps` updates, and return how many."""
        return self._table.evict(idle_steps)

    def __repr__(self) -> str:
        mode = f", mode={self.mode!r}" if hasattr(self, "mode") else ""
        return f"{type(self).__name__}({self._table.describe()}{mode})"

    @property
    def _table(self) -> KeyedStore:
        if not isinstance(store := self.weight._store, KeyedStore):
            raise ValueError(f"weight must be the Parameter that a keyed layer made, got {self.weight!r}")
        return store

    def _is_trained(self) -> bool:
        """Whether a lookup is part of training, which alone changes the table."""
        return self.training and is_traced(self.weight) and not is_explaining.get()

    def _admitted(self, keys: np.ndarray, **options: Any) -> np.ndarray:
        rows, claim = self._table.admit(keys, **options)
        for trace in active_traces():
            trace.claims.append(claim)
        return rows

    def _read(self, keys: np.ndarray, read: Callable[[np.ndarray], Any]) -> Any:
        """Return what `read` makes of the rows of `keys`."""
        if self._is_trained():
            return read(self._admitted(keys))
        # A fused lookup takes the table's lock, which a writer takes first.
        with locked([self._table] if is_traced(self.weight) else []), self._table.finding(keys) as rows:
            return read(rows)


class KeyedEmbedding(KeyedLayer):
    """Vectors of length `dim`, looked up by 64-bit integers or by text, with no vocabulary.

    Only `admit` and training change the table: a lookup in training mode that is differentiated with respect
    to `weight`. There a key gets its row with its `min_count`-th occurrence. A key without a row gives zeros
    and no gradient. At `max_rows`, the least recently used keys make room. Occurrences are counted for
    `max_candidates` waiting keys at most.

    A new row's values depend only on `seed` and the key. `init` is their deviation, or a function
    ``init(rng, shape)`` that is called for each new key.

    >>> table = KeyedEmbedding(4, min_count=2)
    >>> table.admit(["ada", "bob", "ada"])
    >>> table(["ada", "bob"]).any(axis=1), len(table)
    (array([ True, False]), 1)
    """

    def forward(self, keys: ArrayLike) -> Any:
        """Return the vectors of `keys`, in shape ``keys.shape + (dim,)``."""
        keys = KeyedStore.as_keys(keys)
        return self._read(keys, lambda rows: lookup(self.weight, rows, None, KeyedStore.NO_ROW))


class KeyedEmbeddingBag(KeyedLayer):
    """A `KeyedEmbedding` whose vectors are reduced over bags by `mode`: ``"sum"``, ``"mean"`` or ``"max"``.

    A key without a row counts as padding.
    """

    def __init__(
        self,
        dim: int,
        *,
        mode: str = "sum",
        min_count: int = KeyedStore.MIN_COUNT,
        max_rows: int | None = KeyedStore.MAX_ROWS,
        init: Init = KeyedStore.INIT,
        dtype: DTypeLike = np.float32,
        seed: Seed = None,
        max_candidates: int = KeyedStore.MAX_CANDIDATES,
    ) -> None:
        self.mode = checked_mode(mode)
        super().__init__(
            dim,
            min_count=min_count,
            max_rows=max_rows,
            init=init,
            dtype=dtype,
            seed=seed,
            max_candidates=max_candidates,
        )

    def forward(self, keys: ArrayLike, offsets: ArrayLike | None = None, weights: Any = None) -> Any:
        """Return one vector for each bag: ``keys[offsets[b]:offsets[b + 1]]``, or a row of 2-D `keys`."""
        keys = KeyedStore.as_keys(keys)
        BagPlan.check(keys, offsets, self.mode, plain(weights))  # before any key is admitted
        options = {"mode": self.mode, "weights": weights, "padding_idx": KeyedStore.NO_ROW}
        return self._read(keys, lambda rows: bag(self.weight, rows, offsets, **options))
