"""Sums of entries, at a cost that follows the term that is added and not the total so far."""

from __future__ import annotations

from typing import Any

import numpy as np

from .entries import Entries
from .moments import Moment

# Terms within this ratio of sizes are joined at once. A total then grows geometrically, so the copies of it
# add up to a few times its final size.
_COMPARABLE = 4


def add(a: Entries, b: Entries) -> Entries:
    """The sum of entries of one shape and dtype, neither of them empty. It shares no values with them."""
    if not (is_waiting(a) or is_waiting(b)):
        smaller, larger = sorted((a.nbytes, b.nbytes))
        if larger <= _COMPARABLE * smaller:
            return Entries.concatenate([a, b])
    return LazySum(a, b)


class LazySum(Entries):
    """A sum whose terms are joined when one of its arrays is first read.

    Until then it holds a tree: a leaf is a copy of a term, and a branch is two pairs of a tree and its
    factor. Nobody can reach a tree to change it, so a later sum takes it over without a copy.
    """

    __slots__ = ("_count", "_nbytes", "_row_shape", "_tree")
    _ARRAYS: tuple[str, ...] = ("indices", "source_rows", "weights", "source")

    def __init__(self, a: Entries, b: Entries) -> None:
        self.n_rows, self.dtype, self.is_coalesced, self._groups = a.n_rows, a.dtype, False, [None]
        self.moment = a.moment
        self.scale = a.scale if a.scale == b.scale else 1.0
        self._count, self._nbytes, self._row_shape = a.count + b.count, a.nbytes + b.nbytes, a.row_shape
        self._tree: Any = tuple((_tree_of(term), term.scale / self.scale) for term in (a, b))

    @property
    def count(self) -> int:
        return len(self.indices) if self._tree is None else self._count

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self._row_shape

    @property
    def nbytes(self) -> int:
        return super().nbytes if self._tree is None else self._nbytes

    def copy(self) -> Entries:
        return self._waiting_twin(self.scale) or super().copy()

    def with_scale(self, scale: float) -> Entries:
        return self._waiting_twin(scale) or super().with_scale(scale)

    def as_of(self, moment: Moment) -> Entries:
        if (twin := self._waiting_twin(self.scale)) is None:
            return super().as_of(moment)
        twin.n_rows, twin.moment = moment.n_rows, moment  # each term keeps its own until they are joined
        return twin

    def _waiting_twin(self, scale: float) -> LazySum | None:
        """The same terms under another scale, unless they have been joined."""
        twin = object.__new__(type(self))
        twin._tree, twin.scale, twin._groups = self._tree, scale, [None]
        for name in ("_count", "_nbytes", "_row_shape", "dtype", "is_coalesced", "moment", "n_rows"):
            setattr(twin, name, getattr(self, name))
        return None if twin._tree is None else twin

    def __getattr__(self, name: str) -> Any:
        """Python comes here for a slot that is still empty."""
        if name in self._ARRAYS and (tree := self._tree) is not None:
            self._fill(Entries.concatenate(_leaves(tree)))
            self._tree = None  # The values can be written to from now on, and the tree would not follow.
        return object.__getattribute__(self, name)

    def _fill(self, joined: Entries) -> None:
        self.indices, self.source_rows, self.weights = joined.indices, joined.source_rows, joined.weights
        self.source = joined.source
        if joined.scale != 1:  # the terms that had other factors have lost all their rows
            self.weights = joined.scale * (
                np.ones(joined.count) if joined.weights is None else joined.weights
            )


class RankedSum(LazySum):
    """A LazySum of terms that have coordinates for `indices`. Its own are their ranks in `distinct`."""

    __slots__ = ("distinct",)
    _ARRAYS = (*LazySum._ARRAYS, "distinct")

    def __init__(self, a: Entries, b: Entries) -> None:
        super().__init__(a, b)
        self.n_rows = self.count

    def _fill(self, joined: Entries) -> None:
        self.distinct, ranks = np.unique(joined.indices, axis=0, return_inverse=True)
        super()._fill(joined.moved(ranks.reshape(-1), self.n_rows))


def is_waiting(entries: Entries) -> bool:
    """Whether `entries` is a sum that has not been joined yet."""
    return isinstance(entries, LazySum) and entries._tree is not None


def _tree_of(term: Entries) -> Any:
    """The tree of `term`, without its scale."""
    tree: Any = term._tree if isinstance(term, LazySum) else None
    if tree is None:
        tree = term.copy()
        tree.is_coalesced, tree._groups = False, [None]  # the sum has no use for the grouping
    return tree


def _leaves(tree: Any) -> list[Entries]:
    """The terms in order, each with the product of the factors above it as its scale."""
    leaves, stack = [], [(tree, 1.0)]
    while stack:
        tree, scale = stack.pop()
        if isinstance(tree, Entries):
            leaves.append(tree.with_scale(scale))
        else:
            stack += [(branch, scale * factor) for branch, factor in reversed(tree)]
    return leaves
