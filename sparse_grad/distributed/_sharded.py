"""Embedding layers whose table is divided among the ranks."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rowtensor.lowlevel import Entries, Layout, LookupPlan, Shard, as_ids, as_int
from sparse_grad.autodiff import Parameter
from sparse_grad.autodiff._authoring import is_sparse, keeps_sparse, make_sparse, select
from sparse_grad.nn import Module
from sparse_grad.nn._embedding import checked_mode, checked_padding
from sparse_grad.nn._init import DEFAULT_INIT, Init, Seed, new_table
from sparse_grad.ops import embedding_bag, embedding_lookup

from ._agreement import agreement
from ._call import collective
from ._group import Group
from ._moves import move_rows, route
from ._partition import Dealt, check_fits
from ._rounds import incoming_counts, run
from ._world import Comm, group_of

_PADDING = -1
serial_numbers = itertools.count()


class ShardedTable(Module):
    """What the sharded layers share: this rank's rows, and the way to fetch anyone's."""

    def __init__(
        self,
        rows: int,
        dim: int,
        *,
        padding_idx: int | None = None,
        init: Init = DEFAULT_INIT,
        dtype: DTypeLike = np.float32,
        seed: Seed = None,
        comm: Comm = None,
    ) -> None:
        group = group_of(comm)
        with agreement(group, type(self).__name__) as terms:
            partition = Dealt(as_int(rows, "rows", minimum=0), group.size)
            held = partition.rows_of(group.rank, 0, partition.n_rows)
            table = new_table(rows, dim, init, dtype, seed, keep=held)
            self.padding_idx = checked_padding(padding_idx)
            if self.padding_idx is not None:
                table[held == self.padding_idx] = 0
            terms.same["(rows, dim, padding_idx)"] = [partition.n_rows, table.shape[1], self.padding_idx]
            terms.same["dtype"] = table.dtype.name
            terms.own = next(serial_numbers)
        self._serial_number = terms.each[0]  # tells tables of one shape apart
        self.weight = Parameter(table)
        self.weight._store.layout = Layout(
            placement="sharded", shard=Shard(partition, group.rank, group.size)
        )
        self.comm = comm

    @property
    def _shard(self) -> Shard:
        shard = self.weight._store.layout.shard
        if shard is None:
            raise ValueError(f"weight must be the Parameter that a sharded layer made, got {self.weight!r}")
        return shard

    def global_ids(self) -> np.ndarray:
        """Return, in ascending order, the number in the whole table of each row of `weight`."""
        partition, rank, _ = self._shard
        return partition.rows_of(rank, 0, partition.n_rows)

    def __repr__(self) -> str:
        partition, (held, dim) = self._shard.partition, self.weight.shape
        return (
            f"{type(self).__name__}({partition.n_rows}, {dim}, dtype={self.weight.dtype}; {held} rows here)"
        )

    def _fetch(self, ids: ArrayLike) -> tuple[Any, np.ndarray]:
        """Return the distinct rows that `ids` name, and for each id its position among them, or _PADDING."""
        group, partition, name = group_of(self.comm), self._shard.partition, type(self).__name__
        with agreement(group, name) as terms:
            check_fits(self._shard, group, "weight")
            terms.same["the shape of the table"] = [partition.n_rows, self.weight.shape[1]]
            terms.same["the table, numbered in order of creation,"] = self._serial_number
            ids = as_ids(ids, "ids")
            _, counted, positions = LookupPlan.resolve(ids, partition.n_rows, self.padding_idx)
            distinct, inverse = _unique(counted, partition.n_rows)
            owners = partition.owners(distinct)
            by_owner = np.argsort(owners.astype(np.min_scalar_type(group.size)), kind="stable")
            asked = np.bincount(owners, minlength=group.size)

        answered = run(group, incoming_counts(group, asked))
        wanted_here = move_rows(group, distinct[by_owner] // group.size, asked, answered)
        fetched = exchange_rows(group, name, self.weight, wanted_here, answered, asked)

        position_of = np.empty(len(distinct), np.int64)
        position_of[by_owner] = np.arange(len(distinct))
        slots = np.full(ids.size, _PADDING)
        slots[slice(None) if positions is None else positions] = position_of[inverse]
        return fetched, slots.reshape(ids.shape)


def _unique(ids: np.ndarray, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with its inverse, by the kernels' grouping."""
    groups = Entries(ids, n_rows, np.empty((len(ids), 0))).groups()
    inverse = np.empty(len(ids), np.int64)
    inverse[groups.members] = np.repeat(np.arange(len(groups.rows)), np.diff(groups.starts))
    return groups.rows, inverse


def exchange_rows(
    group: Group, name: str, shard: Parameter, wanted: np.ndarray, answered: np.ndarray, asked: np.ndarray
) -> Any:
    """Send rank r the next `answered[r]` of the `wanted` rows, and return the `asked[r]` that each sends.

    A row of -1 is sent as zeros, and has no gradient.
    """
    with collective(group, name) as call:
        call.operands.append(shard)
        answers, plan = LookupPlan.run(shard._store, wanted, padding_idx=_PADDING)

    @keeps_sparse  # the gradient lists every fetched row, so making it dense deserves no DensifyWarning
    def pullback(g: Any) -> list[Any]:
        with collective(group, f"the gradient of {name}") as back:
            back.own = g is not None
            if g is None:
                g_rows = np.empty((0, *shard.shape[1:]), shard.dtype)
            else:
                g_rows = back.operand(g.to_dense() if is_sparse(g) else g)
        if not any(back.each):
            return [None]
        # Zeros from a rank that didn't use its rows would list them, and a lazy optimizer would move them.
        values = route(group, back, g_rows, asked * back.own, answered * back.each)
        rows = wanted[np.repeat(back.each, answered)]
        if plan.positions is not None:
            rows, values = rows[rows >= 0], select(values, np.flatnonzero(rows >= 0), False)
        return [make_sparse(rows, values, plan.table_shape)]

    return call.record(move_rows(group, answers, answered, asked), lambda *_: pullback)


class ShardedEmbedding(ShardedTable):
    """An `nn.Embedding` of which each rank holds 1/P of the rows, in `weight`; see `global_ids`.

    Creating it and calling it are collective; a rank without ids passes an empty array. The gradient of
    `weight` is a RowTensor, summed over all ranks' lookups. A `seed` gives the values of `nn.Embedding`,
    whatever the number of ranks.
    """

    def forward(self, ids: ArrayLike) -> Any:
        """Return the vectors of `ids`, rows of the whole table, in shape ``ids.shape + (dim,)``."""
        rows, slots = self._fetch(ids)
        return embedding_lookup(rows, slots, padding_idx=_PADDING)


class ShardedEmbeddingBag(ShardedTable):
    """An `nn.EmbeddingBag` whose table is divided as that of `ShardedEmbedding`."""

    def __init__(
        self,
        rows: int,
        dim: int,
        *,
        mode: str = "sum",
        padding_idx: int | None = None,
        init: Init = DEFAULT_INIT,
        dtype: DTypeLike = np.float32,
        seed: Seed = None,
        comm: Comm = None,
    ) -> None:
        with agreement(group_of(comm), type(self).__name__):
            self.mode = checked_mode(mode)
        super().__init__(rows, dim, padding_idx=padding_idx, init=init, dtype=dtype, seed=seed, comm=comm)

    def forward(self, ids: ArrayLike, offsets: ArrayLike | None = None, weights: Any = None) -> Any:
        """Return one vector for each bag: ``ids[offsets[b]:offsets[b + 1]]``, or a row of 2-D `ids`."""
        rows, slots = self._fetch(ids)
        with agreement(group_of(self.comm), type(self).__name__):  # so that bad offsets raise on every rank
            return embedding_bag(rows, slots, offsets, mode=self.mode, weights=weights, padding_idx=_PADDING)
