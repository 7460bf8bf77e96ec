"""What the models of users and items share: their ids, and recommending."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import scipy.sparse
from numpy.typing import ArrayLike

from ._cells import Column
from ._model import Dataset, Model, target_column
from ._notices import notify, shown
from ._roles import ColumnName, column, find_roles, notify_of_positions, roles_again
from ._top_k import pairs_matrix, top_k
from ._vocabulary import Ids, Vocabulary

_BLOCK_PAIRS = 1 << 16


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

    def recommend(self, user: Any, n: int = 10) -> pd.DataFrame:
        """The `n` best items that a user has not met in training, as rows of `user`, `item` and `score`.

        `user` is one id or a list of them. A user who has met nearly every item gets fewer than `n`.
        """
        given, users = self._query("user", user, n)
        found, scores = self._best(users, min(n, len(self._items)))
        return self._as_table(("user", "item"), given, found, scores)

    def similar_items(self, item: Any, n: int = 10) -> pd.DataFrame:
        """The `n` items nearest to an item, as rows of `item`, `similar` and `score`.

        The score is the cosine of the vectors, times m / (m + 5) for a similar item with m users: the
        direction of a rare item's vector is mostly chance. `item` is one id or a list of them. An unknown
        item gets the most popular ones, with a score of 0.
        """
        given, items = self._query("item", item, n)
        n, known, vectors = (
            min(n, len(self._items)),
            items < len(self._items),
            self.network_.items.weight.data,
        )
        vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
        itself = pairs_matrix(np.flatnonzero(known), items[known], (len(items), len(self._items)))
        users = self._popularity()[:-1].astype(np.float32)
        found, scores = top_k(vectors[items], vectors[:-1] * (users / (users + 5))[:, None], n, itself)
        if not known.all():
            found[~known] = np.argsort(-users, kind="stable")[:n]
        return self._as_table(("item", "similar"), given, found, scores)

    @abstractmethod
    def _scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """The scores of some pairs of rows."""

    @abstractmethod
    def _best(self, users: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
        """The result of `top_k` for some user rows."""

    def _predict(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        scores = np.empty(len(users))
        for start in range(0, len(users), _BLOCK_PAIRS):
            block = slice(start, start + _BLOCK_PAIRS)
            scores[block] = self._scores(users[block], items[block])
        return scores

    def _popularity(self) -> np.ndarray:
        """How many users have met each item row."""
        return np.bincount(self._seen.indices, minlength=len(self._items) + 1)

    def _query(self, role: str, ids: Any, n: int) -> tuple[pd.Series, np.ndarray]:
        self._check_fitted()
        if not isinstance(n, Integral) or n < 1:
            raise ValueError(f"n must be a whole number of at least 1, got {n!r}")
        given = pd.Series(list(ids) if pd.api.types.is_list_like(ids) else [ids], name=role, dtype=object)
        fallback = "popularity" if role == "item" else None
        return given.infer_objects(), self._rows(role, Column(given).ids(), fallback=fallback)

    def _as_table(
        self, names: tuple[str, str], given: pd.Series, found: np.ndarray, scores: np.ndarray
    ) -> pd.DataFrame:
        real = found >= 0
        queries = given.repeat(real.sum(axis=1)).reset_index(drop=True)
        return pd.DataFrame(
            {names[0]: queries, names[1]: self._items.ids(found[real]), "score": scores[real]}
        )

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

    def _learn_ids(self, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
        """Number the users and items of `data`, note who has met what, and return their rows."""
        self._users, self._items = Vocabulary.of(data["user"]), Vocabulary.of(data["item"])
        users, items = self._users.rows(data["user"]), self._items.rows(data["item"])
        self._seen = pairs_matrix(users, items, (len(self._users) + 1, len(self._items)))
        return users, items

    def _frame(self, data: Any, y: ArrayLike | None = None) -> pd.DataFrame:
        if not scipy.sparse.issparse(data):
            return super()._frame(data, y)
        if y is not None:
            raise ValueError("y must be None with a sparse matrix, whose entries are the targets")
        matrix = scipy.sparse.csr_array(data, copy=True)
        matrix.sum_duplicates()
        if "rating" not in self._roles:
            matrix.eliminate_zeros()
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
            ratings.refuse(np.abs(ratings.numbers()) > 1e30, "is too large for a rating")
            data["rating"] = ratings.parsed[ratings.codes]
        return data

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


def _entries(matrix: Any) -> pd.DataFrame:
    """A sparse matrix of users by items, whose ids are the row and column numbers."""
    if matrix.ndim != 2:
        raise ValueError(f"a sparse matrix must be users by items, got shape {matrix.shape}")
    entries = matrix.tocoo()
    return pd.DataFrame({"user": entries.row, "item": entries.col, "rating": entries.data})
