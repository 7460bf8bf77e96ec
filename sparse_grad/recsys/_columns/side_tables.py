"""Tables that describe users or items: an id, and then its features."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from .._notices import listed, shown
from .cells import Column
from .features import Encoder, feature_kind, feature_values
from .roles import all_named, complain, is_unnamed, names_of
from .vocabulary import Ids, Vocabulary

_BINS = 10


def first_ids(table: pd.DataFrame, name: str) -> Ids:
    """The first column of the table that the argument `name` gave, checked to hold each id once."""
    if table.shape[1] < 2 or not len(table):
        raise complain(table, f"{name} needs rows with an id and more columns, got shape {table.shape}")
    ids = Column(table.iloc[:, 0]).ids()
    if (repeats := pd.Index(Vocabulary.of(ids).rows(ids)).duplicated()).any():
        first = ids.text[ids.codes[repeats.argmax()]].as_py()
        raise complain(table, f"{name} has several rows for {shown(first)}; the first column must be the id")
    return ids


class Features(NamedTuple):
    """What is known of some ids. `bags` has a row for each, of weights for the `encoder`'s rows."""

    kinds: dict[str, str]
    encoder: Encoder
    ids: Vocabulary
    bags: scipy.sparse.csr_array

    @classmethod
    def of(cls, table: pd.DataFrame, name: str) -> Features:
        """Learn the features of a table."""
        ids = first_ids(table, name)
        found = {column: feature_kind(table[column]) for column in names_of(table)[1:]}
        kinds = {column: kind for column, kind in found.items() if kind}
        values = {column: feature_values(table[column], kind) for column, kind in kinds.items()}
        for column, each in list(values.items()):  # such as titles, which no two ids share
            if kinds[column] == "categorical" and np.bincount(each.codes + 1)[1:].max(initial=0) < 2:
                del kinds[column], values[column]
        if not kinds:
            raise complain(table, f"{name} has no column with values that several ids share")
        encoder = Encoder.of(values, np.zeros(len(table)), set(kinds), _BINS, min_count=2)
        return cls(kinds, encoder, Vocabulary.of(ids), encoder.as_bags(values))

    def updated(self, table: pd.DataFrame, name: str) -> Features:
        """These features and those of a table with the same columns, which wins where both have an id."""
        ids = first_ids(table, name)
        by_place = {column: column if column in table else None for column in self.kinds}
        found = by_place if is_unnamed(names_of(table)) else all_named(table, self.kinds)
        if missing := [column for column, own in found.items() if own is None]:
            raise complain(table, f"{name} lacks the columns {listed(missing)}")
        values = {column: feature_values(table[found[column]], kind) for column, kind in self.kinds.items()}
        vocabulary = self.ids.extended(ids)
        rows = np.arange(len(vocabulary))
        rows[vocabulary.rows(ids)] = len(self.ids) + np.arange(len(ids))
        bags = scipy.sparse.vstack([self.bags, self.encoder.as_bags(values)], format="csr")
        return self._replace(ids=vocabulary, bags=bags[rows])

    def bags_for(self, ids: Vocabulary) -> scipy.sparse.csr_array:
        """A row for each of `ids` and a last one, which is empty like those of the ids without features."""
        padded = self.bags.copy()
        padded.resize(len(self.ids) + 1, self.encoder.n_rows)
        return padded[np.append(self.ids.rows(ids.all()), [len(self.ids)])]

    def state(self) -> dict[str, Any]:
        """The features, for a checkpoint."""
        bags = [self.bags.data, self.bags.indices, self.bags.indptr]
        return {"kinds": self.kinds, "fields": self.encoder.state(), "ids": self.ids.state(), "bags": bags}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Features:
        """The reverse of `state`."""
        encoder, ids = Encoder.from_state(state["fields"]), Vocabulary.from_state(state["ids"])
        bags = scipy.sparse.csr_array(tuple(state["bags"]), shape=(len(ids), encoder.n_rows))
        bags.check_format()
        return cls(state["kinds"], encoder, ids, bags)
