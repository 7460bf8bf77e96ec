"""What the models of users and items share: their ids, and recommending."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
import pandas as pd
import scipy.sparse
from numpy.typing import ArrayLike

from rowtensor.lowlevel import factors

from .._cache import cached
from .._columns.answers import frame_of
from .._columns.dataset import Dataset
from .._columns.id_lists import checked_ids
from .._columns.pairs import PairSchema
from .._columns.table import ColumnName, Table
from .._columns.vocabulary import Ids, Vocabulary
from .._notices import notify, shown
from .._top_k import best_items, pairs_matrix
from .base import Model

_BLOCK_PAIRS = 1 << 16
_FEW_QUERIES = 5  # a product of matrices pays off only for more
_NO_ROWS = np.zeros(0, np.int32)
_SKETCHED_BYTES = 1 << 20  # a smaller table is read from the cache
_SKETCHED_WIDTH = 32  # a narrower row's sketch is hardly shorter


class Filter(NamedTuple):
    """The item rows to choose `among`, in ascending order, or else those to `exclude`.

    With `include_met`, what the user has met stays in.
    """

    among: np.ndarray | None = None
    exclude: np.ndarray | None = None
    include_met: bool = False

    def without(self, rows: np.ndarray) -> Filter:
        """This filter, with these distinct item rows left out too."""
        if self.among is not None:
            return self._replace(among=np.setdiff1d(self.among, rows, assume_unique=True))
        return self._replace(exclude=rows if self.exclude is None else np.append(self.exclude, rows))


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
        """A score for each row of a table, or each stored entry of a sparse matrix in `tocoo` order."""
        self._check_fitted()
        if (ids := cast(PairSchema, self.schema_).requested(data)) is None:
            rows = self._rows_of(data, None, "predicting")
            ids = rows.users, rows.items
        return self._predict(self._rows("user", ids[0]), self._rows("item", ids[1]))

    def recommend(
        self, user: Any, n: int = 10, *, among: Any = None, exclude: Any = None, include_met: bool = False
    ) -> pd.DataFrame:
        """The `n` best items that a user has not met in training, as rows of `user`, `item` and `score`.

        `user` is one id, or any list, array or table of them. So are `among`, the only items to choose from,
        and `exclude`, items to leave out. A user gets fewer than `n` if no more are left. `include_met` also
        lists the items that the user has met, apart from dislikes.
        """
        n, (given, users) = self._length(n), self._query("user", user, "user")
        allowed = self._filter(among, exclude, include_met)
        return self._as_table(("user", "item"), given, *self._best(users, n, allowed))

    def user_vectors(self, users: Any = None) -> np.ndarray:
        """A new float32 row for each of `users`, by default for those of `users_`.

        Its dot products with `item_vectors` rank the items as `recommend` does, but leave none out. An
        unknown user gives a DataWarning, and a row that ranks as `recommend` does for such a user.
        """
        self._check_fitted()
        rows = np.arange(len(self._users)) if users is None else self._query("user", users, "users")[1]
        return self._whole_users(rows)

    def item_vectors(self, items: Any = None) -> np.ndarray:
        """A new float32 row for each of `items`, by default for those of `items_`. See `user_vectors`.

        An unknown item raises ValueError, since `recommend` never lists one.
        """
        self._check_fitted()
        if items is None:
            return self._whole_items(slice(len(self._items)))
        given, rows = self._query("item", items, "items", quiet=True)
        if (unknown := rows == len(self._items)).any():
            raise ValueError(
                f"{unknown.sum():,} of the {len(rows):,} ids in items were not in training, and have no "
                f"vector; the first is {shown(given[unknown.argmax()])}"
            )
        return self._whole_items(rows)

    def similar_items(
        self, item: Any, n: int = 10, *, among: Any = None, exclude: Any = None
    ) -> pd.DataFrame:
        """The `n` items nearest to an item, as rows of `item`, `similar` and `score`.

        The score is the cosine of the vectors, times m / (m + 5) for a similar item with m users: the
        direction of a rare item's vector is mostly chance. `item` is one id or a list of them. An unknown
        item gets the most popular ones, with a score of 0. `among` and `exclude` are those of `recommend`.
        """
        n, (given, items) = self._length(n), self._query("item", item, "item", "popularity")
        allowed, known = self._filter(among, exclude), items < len(self._items)
        queries = self._item_vectors()[np.where(known, items, 0)]
        queries *= _inverse_norms(queries)[:, None]
        itself, scale = self._neighbourhood()
        found, scores = self._rank(queries, itself, items, n, allowed, scale=scale)
        scores = scores.clip(-1, 1)  # rounding may pass them
        if not known.all():
            found[~known], scores[~known] = self._rank_by(self._user_counts(), n, allowed)[0], 0
        return self._as_table(("item", "similar"), given, found, scores)

    @abstractmethod
    def _scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """The scores of some pairs of rows."""

    @abstractmethod
    def _best(self, users: np.ndarray, n: int, allowed: Filter = ANY_ITEM) -> tuple[np.ndarray, np.ndarray]:
        """The result of `top_k` for some user rows."""

    @abstractmethod
    def _whole_users(self, users: np.ndarray) -> np.ndarray:
        """`user_vectors` for some rows."""

    @abstractmethod
    def _whole_items(self, items: np.ndarray | slice) -> np.ndarray:
        """`item_vectors` for some rows of known items."""

    def _item_vectors(self) -> np.ndarray:
        return self._network.items.weight.data[:-1]

    @cached
    def _sketch(self) -> factors.Sketch:
        return factors.Sketch(self._item_vectors())

    @cached
    def _neighbourhood(self) -> tuple[scipy.sparse.csr_array, np.ndarray]:
        """For `similar_items`: a list of just itself for each item, and the factor for its dot products."""
        vectors, items = self._item_vectors(), np.arange(len(self._items))
        itself = pairs_matrix(items, items, (len(items) + 1, len(items)))
        return itself, self._trust() * _inverse_norms(vectors)

    def _trust(self) -> np.ndarray:
        """How far each item's direction can be relied on, from 0 to 1."""
        users = self._user_counts()[:-1]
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
        vectors, (among, exclude, _) = self._item_vectors()[:, : queries.shape[1]], allowed
        if not 0 < len(queries) <= _FEW_QUERIES:
            if exclude is not None:
                bias = np.zeros(len(vectors), np.float32) if bias is None else bias.copy()
                bias[exclude] = -np.inf
            return best_items(queries, vectors, n, met, rows=rows, among=among, scale=scale, bias=bias)
        is_large = vectors.nbytes >= _SKETCHED_BYTES and vectors.shape[1] >= _SKETCHED_WIDTH
        sketch = self._sketch() if is_large and among is None else None
        found, scores = np.empty((len(queries), n), np.int64), np.empty((len(queries), n), np.float32)
        for place, row in enumerate(rows.tolist()):
            listed = _NO_ROWS if met is None else met.indices[met.indptr[row] : met.indptr[row + 1]]
            listed = listed if exclude is None else np.union1d(listed, exclude)
            found[place], scores[place] = factors.best_for_one(
                queries[place], vectors, n, listed, among=among, scale=scale, bias=bias, sketch=sketch
            )
        return found, scores

    def _rank_by(
        self, scores: np.ndarray, n: int, allowed: Filter, users: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """`_rank` by the items' float32 `scores`: for one query, or for `users` less what they have met."""
        met, rows = (None, np.zeros(1, int)) if users is None else (self._left_out(allowed), users)
        bias = scores[: len(self._items)]
        return self._rank(np.zeros((len(rows), 0), np.float32), met, rows, n, allowed, bias=bias)

    def _left_out(self, allowed: Filter) -> scipy.sparse.csr_array | None:
        """The pairs that lists leave out."""
        return None if allowed.include_met else self._seen

    def _filter(self, among: Any, exclude: Any, include_met: bool = False) -> Filter:
        if not isinstance(include_met, (bool, np.bool_)):
            raise TypeError(f"include_met must be True or False, got {include_met!r}")
        allowed = Filter(None if among is None else self._known_items(among, "among"), None, include_met)
        return (
            allowed if exclude is None else allowed.without(self._known_items(exclude, "exclude", quiet=True))
        )

    def _known_items(self, ids: Any, argument: str, quiet: bool = False) -> np.ndarray:
        """The distinct rows of the ids in an `argument`, with a notice of unknown ones."""
        given, rows = self._query("item", ids, argument, quiet=True)
        if (unknown := rows == len(self._items)).any() and not quiet:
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

    @cached
    def _user_counts(self) -> np.ndarray:
        """`_popularity` as scores."""
        return self._popularity().astype(np.float32)

    def _length(self, n: int) -> int:
        self._check_fitted()
        if not isinstance(n, (int, Integral)) or n < 1:
            raise ValueError(f"n must be a whole number of at least 1, got {n!r}")
        return min(int(n), len(self._items))

    def _query(
        self, role: str, ids: Any, argument: str, fallback: str | None = None, quiet: bool = False
    ) -> tuple[Any, np.ndarray]:
        """One id or several as an array, and their rows."""
        known = self._users if role == "user" else self._items
        if (row := known.row(ids)) is not None:
            return np.array([ids], object if isinstance(ids, str) else None), np.array([row])
        given, checked = checked_ids(ids, argument, role, self.columns_[role], known)
        return given, self._rows(role, checked, quiet=quiet, fallback=fallback)

    def _as_table(
        self, names: tuple[str, str], given: Any, found: np.ndarray, scores: np.ndarray
    ) -> pd.DataFrame:
        real = found >= 0
        owners, items = given.take(real.nonzero()[0]), self._items.column(found[real])
        return frame_of({names[0]: owners, names[1]: items, "score": scores[real]})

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
        self._users, self._items = Vocabulary.of(data.users), Vocabulary.of(data.items)
        self._note_pairs(data)
        self.network_ = self._new_network(rng)

    def _note_pairs(self, data: Dataset) -> None:
        """Set `_seen`, the matrix of who has met what."""
        self._seen = pairs_matrix(*self._pair_rows(data), (len(self._users) + 1, len(self._items)))

    def _pair_rows(self, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
        return self._users.rows(data.users), self._items.rows(data.items)

    def _choose_schema(self, table: Table, y: ArrayLike | None) -> PairSchema:
        roles = ["user", "item", *([self._target] if self._target and y is None else [])]
        wanted = {role: getattr(self, role) for role in roles}
        return PairSchema.of(table, self._target, wanted, self.weight, getattr(self, "dislikes", False))

    def _saved_schema(self, state: dict[str, Any]) -> PairSchema:
        finds = getattr(self, "dislikes", False) is True
        return PairSchema(
            names=state["trained_on"], columns=state["columns"], target=self._target, finds_dislikes=finds
        )

    def _state(self) -> dict[str, Any]:
        return {"users": self._users.state(), "items": self._items.state(), "seen": pairs_state(self._seen)}

    def _restore(self, state: dict[str, Any]) -> None:
        self._users, self._items = (
            Vocabulary.from_state(state["users"]),
            Vocabulary.from_state(state["items"]),
        )
        self._seen = self._saved_pairs(state["seen"])

    def _saved_pairs(self, state: dict[str, np.ndarray]) -> scipy.sparse.csr_array:
        """The reverse of `pairs_state`."""
        parts = np.ones(len(state["items"]), bool), state["items"], state["offsets"]
        pairs = scipy.sparse.csr_array(parts, shape=(len(self._users) + 1, len(self._items)))
        pairs.check_format()
        return pairs


def pairs_state(pairs: scipy.sparse.csr_array) -> dict[str, np.ndarray]:
    """A matrix of users by items, for a checkpoint."""
    return {"offsets": pairs.indptr, "items": pairs.indices}


def _inverse_norms(vectors: np.ndarray) -> np.ndarray:
    """0 for a vector that is too short to have a direction in float32."""
    norms = np.sqrt(np.einsum("id,id->i", vectors, vectors, dtype=np.float64))
    return (1 / np.where(norms > 1e-30, norms, np.inf)).astype(np.float32)
