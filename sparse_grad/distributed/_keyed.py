"""A keyed table whose keys are divided among the ranks by their hashes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rowtensor.lowlevel import KeyedStore, Layout, Shard, as_int
from sparse_grad.nn._init import Init, Seed
from sparse_grad.nn._keyed import KeyedLayer
from sparse_grad.ops import embedding_lookup

from ._agreement import agreement
from ._group import Group
from ._moves import move_rows
from ._partition import check_fits
from ._rounds import incoming_counts, run
from ._sharded import exchange_rows, serial_numbers
from ._world import Comm, group_of


class _Requests(NamedTuple):
    """The distinct keys of each rank, once they have gone to their owners."""

    keys: np.ndarray  # that this rank was asked for, in order of the asking ranks
    occurrences: np.ndarray  # of each, in that rank's batch
    answered: np.ndarray  # how many each rank asked of this one
    asked: np.ndarray  # and this one of each
    slots: np.ndarray  # for each key of this rank's batch, its place among the answers
    trains: bool  # on any rank, so that all make the same calls


class ShardedKeyedEmbedding(KeyedLayer):
    """An `nn.KeyedEmbedding` of which each rank holds the keys that hash to it.

    Occurrences add up over the ranks. `max_rows`, `max_candidates`, `len` and `keys()` are per rank. Creating
    it and all other methods are collective; a rank without keys passes an empty array. The gradient of
    `weight` is summed over all ranks' lookups.
    """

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
        comm: Comm = None,
    ) -> None:
        group = group_of(comm)
        policy: dict[str, Any] = {
            "min_count": min_count,
            "max_rows": max_rows,
            "max_candidates": max_candidates,
        }
        with agreement(group, type(self).__name__) as terms:
            super().__init__(dim, init=init, dtype=dtype, seed=seed, **policy)
            allocator = self._table.allocator
            terms.same["(dim, min_count)"] = [self.weight.shape[1], allocator.policy.min_count]
            terms.same["dtype"] = self.weight.dtype.name
            terms.own = [next(serial_numbers), allocator.seed]
        self._serial_number, allocator.seed = terms.each[0]
        self.weight._store.layout = Layout(placement="sharded", shard=Shard(None, group.rank, group.size))
        self.comm = comm

    def forward(self, keys: ArrayLike) -> Any:
        """Return the vectors of `keys`, whichever ranks hold them, in shape ``keys.shape + (dim,)``."""
        group, name = group_of(self.comm), type(self).__name__
        requests = self._send(group, name, keys)
        if requests.trains:
            rows = self._admitted(
                requests.keys, occurrences=requests.occurrences, consent=agreement(group, name)
            )
        else:
            rows = self._table.allocator.admitted.find(requests.keys)
        fetched = exchange_rows(group, name, self.weight, rows, requests.answered, requests.asked)
        return embedding_lookup(fetched, requests.slots)

    def vectors(self, keys: ArrayLike) -> np.ndarray:
        """Return a copy of the vectors of `keys`, with zeros for unknown ones. It admits and counts none."""
        group = group_of(self.comm)
        requests = self._send(group, f"{type(self).__name__}.vectors", keys)
        answers = move_rows(group, self._table.vectors(requests.keys), requests.answered, requests.asked)
        return np.take(answers, requests.slots, axis=0)

    def admit(self, keys: ArrayLike) -> None:
        """Count the keys of all ranks, and give rows to those that have occurred often enough."""
        group, name = group_of(self.comm), f"{type(self).__name__}.admit"
        requests = self._send(group, name, keys)
        self._table.admit(requests.keys, requests.occurrences, agreement(group, name))

    def remove(self, keys: ArrayLike) -> int:
        """Forget the keys that any rank names, and return how many had a row, on all ranks together."""
        name = f"{type(self).__name__}.remove"
        requests = self._send(group_of(self.comm), name, keys)
        return self._total(name, lambda: self._table.remove(requests.keys))

    def evict(self, idle_steps: int) -> int:
        """Forget the keys that no rank used in the last `idle_steps` updates, and return how many in all."""
        name = f"{type(self).__name__}.evict"
        with agreement(group_of(self.comm), name) as terms:
            terms.same["idle_steps"] = as_int(idle_steps, "idle_steps", minimum=0)
        return self._total(name, lambda: self._table.evict(idle_steps))

    def _total(self, name: str, count: Callable[[], int]) -> int:
        with agreement(group_of(self.comm), name) as terms:
            terms.own = count()
        return sum(terms.each)

    def _send(self, group: Group, name: str, keys: ArrayLike) -> _Requests:
        with agreement(group, name) as terms:
            check_fits(self._table.layout.shard, group, "weight")  # type: ignore[arg-type]
            terms.same["the table, numbered in order of creation,"] = self._serial_number
            terms.same["training"] = self.training
            terms.own = self._is_trained()
            keys = KeyedStore.as_keys(keys)
            unique, places = KeyedStore.distinct(keys.ravel())
            owners = KeyedStore.owners_of(unique, group.size)
            by_owner = np.argsort(owners.astype(np.min_scalar_type(group.size)), kind="stable")
            asked = np.bincount(owners, minlength=group.size)
        answered = run(group, incoming_counts(group, asked))
        arrived = move_rows(group, np.stack([unique, np.bincount(places)], axis=1)[by_owner], asked, answered)
        slot_of = np.empty(len(unique), np.int64)
        slot_of[by_owner] = np.arange(len(unique))
        slots = slot_of[places].reshape(keys.shape)
        return _Requests(arrived[:, 0], arrived[:, 1], answered, asked, slots, any(terms.each))
