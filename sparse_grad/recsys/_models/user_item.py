"""What the models of users and items share: their ids, and recommending."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from numpy.typing import ArrayLike

from rowtensor.lowlevel import factors

from .._cache import cached
from .._columns.cells import Column
from .._columns.ratings import notify_of_odd_ratings
from .._columns.roles import ColumnName, column, find_roles, notify_of_positions, roles_again
from .._columns.vocabulary import Ids, Vocabulary
from .._notices import notify, shown
from .._top_k import best_for_one, best_items, pairs_matrix
from .base import Dataset, Model, target_column

_BLOCK_PAIRS = 1 << 16
_SKETCHED_BYTES = 1 << 22  # a smaller table is read from the cache


class Filter(NamedTuple):
    """The item rows to choose `among`, in ascending order, or else those to `exclude`."""

    among: np.ndarray | None = None
    exclude: np.ndarray | None = None


ANY_ITEM = Filter()


@dataclass(kw_only=True, eq=False)
class UserItemModel(Model):
    """A model that scores a user and an item by a dot product.

    Both tables have one more row than there are ids. It stays zero, and serves all unknown ids.
    """

    user: ColumnName | None = None
    item: ColumnName | None = None

    _fallback: ClassVar[str]

    @property
    def users_(self) -> np.ndarray:
        """The users' ids, in the order of their rows in `network_.users`."""
        return self._users.ids(np.arange(len(self._users)))

    @property
    def items_(self) -> np.ndarray:
        """The items' ids, in the order of their rows in `network_.items`."""
        return self._items.ids(np.arange(len(self._items)))

    def predict(self, data: Any) -> np.ndarray:
        """A score for each row of a data frame, or each stored entry of a sparse matrix in `tocoo` order."""
        self._check_fitted()
        frame = _entries(data) if scipy.sparse.issparse(data) else self._frame(data)
        roles = roles_again(frame, {"user": None, "item": None}, self.columns_, self._trained_on)
        users, items = (self._rows(role, column(frame, name).ids()) for role, name in roles.items())
        return self._predict(users, items)

    def recommend(self, user: Any, n: int = 10, *, among: Any = None, exclude: Any = None) -> pd.DataFrame:
        """The `n` best items that a user has not met in training, as rows of `user`, `item` and `score`.

        `user` is one id or a list of them. `among` lists the only items to choose from, and `exclude` items
        to leave out. A user gets fewer than `n` if no more are left.
        """
        n, (given, users) = self._length(n), self._query("user", user)
        return self._as_table(("user", "item"), given, *self._best(users, n, self._filter(among, exclude)))

    def similar_items(
        self, item: Any, n: int = 10, *, among: Any = None, exclude: Any = None
    ) -> pd.DataFrame:
        """The `n` items nearest to an item, as rows of `item`, `similar` and `score`.

        The score is the cosine of the vectors, times m / (m + 5) for a similar item with m users: the
        direction of a rare item's vector is mostly chance. `item` is one id or a list of them. An unknown
        item gets the most popular ones, with a score of 0. `among` and `exclude` are those of `recommend`.
        """
        n, (given, items) = self._length(n), self._query("item", item, "popularity")
        allowed, known = self._filter(among, exclude), items < len(self._items)
        queries = self._item_vectors()[np.where(known, items, 0)]
        queries /= np.maximum(np.linalg.norm(queries, axis=1, keepdims=True), 1e-30)
        itself, scale = self._neighbourhood()
        found, scores = self._rank(queries, itself, items, n, allowed, scale=scale)
        if not known.all():
            found[~known], scores[~known] = self._rank_by(self._popularity(), n, allowed)[0], 0
        return self._as_table(("item", "similar"), given, found, scores)

    @abstractmethod
    def _scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """The scores of some pairs of rows."""

    @abstractmethod
    def _best(self, users: np.ndarray, n: int, allowed: Filter = ANY_ITEM) -> tuple[np.ndarray, np.ndarray]:
        """The result of `top_k` for some user rows."""

    def _item_vectors(self) -> np.ndarray:
        return self._network.items.weight.data[:-1]

    @cached
    def _sketch(self) -> factors.Sketch:
        return factors.Sketch(self._item_vectors())

    @cached
    def _neighbourhood(self) -> tuple[scipy.sparse.csr_array, np.ndarray]:
        """For `similar_items`: a list of just itself for each item, and the factor for its dot products."""
        vectors, items = self._item_vectors(), np.arange(len(self._items))
        norms = np.sqrt(np.einsum("id,id->i", vectors, vectors))
        itself = pairs_matrix(items, items, (len(items) + 1, len(items)))
        return itself, self._trust() / np.maximum(norms, 1e-30)

    def _trust(self) -> np.ndarray:
        """How far each item's direction can be relied on, from 0 to 1."""
        users = self._popularity()[:-1].astype(np.float32)
        return users / (users + 5)

    def _rank(
        self,
        queries: np.ndarray,
        met: scipy.sparse.csr_array | None,
        rows: np.ndarray,
        n: int,
        allowed: Filter,
        *,
        scale: np.ndarray | None = None,
        bias: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """`best_items` of the allowed ones, without those in each query's row of `met`."""
        # A query of no width scores by the bias alone.
        vectors, among = self._item_vectors()[:, : queries.shape[1]], allowed.among
        if allowed.exclude is not None:
            bias = np.zeros(len(vectors), np.float32) if bias is None else bias.copy()
            bias[allowed.exclude] = -np.inf
        if among is None and len(queries) == 1 and vectors.nbytes >= _SKETCHED_BYTES:
            return best_for_one(queries, vectors, self._sketch(), n, met, rows, scale, bias)
        if among is None:
            return best_items(queries, vectors, n, met, rows=rows, scale=scale, bias=bias)
        met = None if met is None else met[rows][:, among].sorted_indices()
        scale, bias = (None if each is None else each[among] for each in (scale, bias))
        found, scores = best_items(queries, vectors[among], n, met, scale=scale, bias=bias)
        return np.append(among, [-1])[found], scores

    def _rank_by(self, scores: np.ndarray, n: int, allowed: Filter) -> tuple[np.ndarray, np.ndarray]:
        """`_rank` for one query that has these `scores` for the items."""
        bias = scores[: len(self._items)].astype(np.float32)
        return self._rank(np.zeros((1, 0), np.float32), None, np.zeros(1, int), n, allowed, bias=bias)

    def _filter(self, among: Any, exclude: Any) -> Filter:
        banned = None if exclude is None else self._known_items(exclude, None)
        if among is None:
            return Filter(exclude=banned)
        rows = self._known_items(among, "among")
        return Filter(among=rows if banned is None else np.setdiff1d(rows, banned))

    def _known_items(self, ids: Any, argument: str | None) -> np.ndarray:
        """The distinct rows of some ids. With the name of their `argument`, unknown ones get a notice."""
        given, rows = self._query("item", ids, quiet=True)
        if (unknown := rows == len(self._items)).any() and argument:
            notify(
                f"leaving out {unknown.sum():,} of the {len(rows):,} ids in {argument}, which were not in "
                f"training; the first is {shown(given[unknown.argmax()])}"
            )
        return np.unique(rows[~unknown])

    def _predict(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        scores = np.empty(len(users))
        for start in range(0, len(users), _BLOCK_PAIRS):
            block = slice(start, start + _BLOCK_PAIRS)
            scores[block] = self._scores(users[block], items[block])
        return scores

    @cached
    def _popularity(self) -> np.ndarray:
        """How many users have met each item row."""
        return np.bincount(self._seen.indices, minlength=len(self._items) + 1)

    def _length(self, n: int) -> int:
        self._check_fitted()
        if not isinstance(n, Integral) or n < 1:
            raise ValueError(f"n must be a whole number of at least 1, got {n!r}")
        return min(int(n), len(self._items))

    def _query(
        self, role: str, ids: Any, fallback: str | None = None, quiet: bool = False
    ) -> tuple[Any, np.ndarray]:
        """One id or several as an array, and their rows."""
        if (row := (self._users if role == "user" else self._items).row(ids)) is not None:
            return np.array([ids]), np.array([row])
        given = pd.Series(list(ids) if pd.api.types.is_list_like(ids) else [ids], name=role, dtype=object)
        return given.infer_objects().array, self._rows(
            role, Column(given).ids(), quiet=quiet, fallback=fallback
        )

    def _as_table(
        self, names: tuple[str, str], given: Any, found: np.ndarray, scores: np.ndarray
    ) -> pd.DataFrame:
        real = found >= 0
        columns = {names[0]: given.repeat(real.sum(axis=1)), names[1]: self._items.ids(found[real])}
        return pd.DataFrame(columns | {"score": scores[real]}, copy=False)

    def _rows(self, role: str, ids: Ids, *, quiet: bool = False, fallback: str | None = None) -> np.ndarray:
        """The table rows of `ids`, with a notice if some are unknown."""
        vocabulary = self._users if role == "user" else self._items
        rows = vocabulary.rows(ids)
        if not quiet and (unknown := rows == len(vocabulary)).any():
            first = f"{role} {shown(ids.text[ids.codes[unknown.argmax()]].as_py())}"
            subject = first if len(rows) == 1 else f"in {unknown.sum():,} of {len(rows):,} rows the {role}"
            example = "" if len(rows) == 1 else f" (the first is {first})"
            notify(
                f"{subject} was not seen in training{example}; falling back to {fallback or self._fallback}"
            )
        return rows

    def _start(self, data: Dataset, rng: np.random.Generator) -> None:
        self._users, self._items = Vocabulary.of(data["user"]), Vocabulary.of(data["item"])
        self._note_pairs(data)
        self.network_ = self._new_network(rng)

    def _note_pairs(self, data: Dataset) -> None:
        """Set `_seen`, the matrix of who has met what."""
        self._seen = pairs_matrix(*self._pair_rows(data), (len(self._users) + 1, len(self._items)))

    def _pair_rows(self, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
        return self._users.rows(data["user"]), self._items.rows(data["item"])

    def _frame(self, data: Any, y: ArrayLike | None = None) -> pd.DataFrame:
        if not scipy.sparse.issparse(data):
            return super()._frame(data, y)
        if y is not None:
            raise ValueError("y must be None with a sparse matrix, whose entries are the targets")
        matrix = scipy.sparse.csr_array(data, copy=True)
        matrix.sum_duplicates()
        if "rating" not in self._roles:
            _keep_positives(matrix)
        elif data.format in ("coo", "csr", "csc") and matrix.nnz < data.nnz:
            notify(
                f"{data.nnz - matrix.nnz:,} entries of the matrix repeat a pair; their ratings are added up"
            )
        return _entries(matrix)

    def _choose_columns(self, frame: pd.DataFrame, y: ArrayLike | None) -> dict[str, str]:
        given = {role: getattr(self, role) for role in self._roles if y is None or role != "rating"}
        found = find_roles(frame, given)
        notify_of_positions(frame, found, given)
        return found

    def _dataset(self, frame: pd.DataFrame, y: ArrayLike | None, given: Mapping[str, ColumnName]) -> Dataset:
        if y is not None and "rating" not in self._roles:
            raise ValueError(f"{type(self).__name__} takes every row as a positive, so y must be None")
        wanted = {role: given.get(role) for role in self._roles if y is None or role != "rating"}
        roles = roles_again(frame, wanted, self.columns_, self._trained_on)
        data: Dataset = {role: column(frame, roles[role]).ids() for role in ("user", "item")}
        if "rating" in self._roles:
            ratings = target_column(frame, y, roles.get("rating"))
            ratings.reject(np.abs(ratings.numbers()) > 1e30, "is too large for a rating")
            notify_of_odd_ratings(ratings, training=not hasattr(self, "epochs_"))
            data["rating"] = ratings.per_row(ratings.parsed, np.nan)
        return data

    def _keys(self, data: Dataset) -> np.ndarray:
        users, items = (Vocabulary.of(data[role]).rows(data[role]) for role in ("user", "item"))
        keys = users.astype(np.int64)
        keys <<= 32
        keys |= items
        return keys

    def _count_trained_on(self, data: Dataset) -> int:
        """How many rows of `data` have a pair that was in training."""
        users, items = self._pair_rows(data)
        known = items < len(self._items)
        return int(self._seen[users[known], items[known]].sum()) if known.any() else 0

    def _state(self) -> dict[str, Any]:
        seen = {"offsets": self._seen.indptr, "items": self._seen.indices}
        return {"users": self._users.state(), "items": self._items.state(), "seen": seen}

    def _restore(self, state: dict[str, Any]) -> None:
        self._users, self._items = (
            Vocabulary.from_state(state["users"]),
            Vocabulary.from_state(state["items"]),
        )
        items, offsets = state["seen"]["items"], state["seen"]["offsets"]
        shape = (len(self._users) + 1, len(self._items))
        self._seen = scipy.sparse.csr_array((np.ones(len(items), bool), items, offsets), shape=shape)
        self._seen.check_format()


def _keep_positives(matrix: scipy.sparse.csr_array) -> None:
    """Remove the entries that don't say that a user likes an item."""
    if (is_nan := np.isnan(matrix.data)).any():
        place = tuple(int(each[is_nan.argmax()]) for each in matrix.tocoo().coords)
        raise ValueError(f"the matrix holds NaN at {place}; remove such entries, or set them to 0")
    if (is_negative := matrix.data < 0).any():
        notify(f"{is_negative.sum():,} negative entries of the matrix are not likes, and are left out")
        matrix.data[is_negative] = 0
    matrix.eliminate_zeros()


def _entries(matrix: Any) -> pd.DataFrame:
    """A sparse matrix of users by items, whose ids are the row and column numbers."""
    if matrix.ndim != 2:
        raise ValueError(f"a sparse matrix must be users by items, got shape {matrix.shape}")
    entries = matrix.tocoo()
    return pd.DataFrame({"user": entries.row, "item": entries.col, "rating": entries.data})
