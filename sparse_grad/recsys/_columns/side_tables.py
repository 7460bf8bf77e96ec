"""Tables that describe users or items: an id, and then its features."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from .._notices import listed, notify, option, shown
from .features import Encoder
from .kinds import GivenKinds, feature_values, given_kinds, kind_of
from .lists import Lists, split_lists
from .side_ids import with_ids_first
from .table import Table, are_unnamed
from .vocabulary import Ids, Vocabulary

_BINS = 10


class Features(NamedTuple):
    """What is known of some ids. `bags` has a row for each, of weights for the `encoder`'s rows."""

    kinds: dict[str, str]
    encoder: Encoder
    ids: Vocabulary
    bags: scipy.sparse.csr_array

    @classmethod
    def of(cls, table: Table, role: str, name: str, known: Vocabulary, given: GivenKinds) -> Features:
        """Learn the features of a table. In the main table, the ids of that `role` are `known`, in `name`."""
        kinds, table = given_kinds(table, given, {}), with_ids_first(table, role, name, known)
        found = {column: kinds.get(column) or kind_of(table, column)[0] for column in table.names[1:]}
        kinds = {column: kind for column, kind in found.items() if kind and kind != "ignore"}
        ids, values = _read(table, kinds, {column: column for column in kinds})
        owners = (vocabulary := Vocabulary.of(ids)).rows(ids)
        _refuse_long_form(table, owners, kinds)
        kinds = {column: kind for column, kind in kinds.items() if _is_shared(values[column], owners)}
        if not kinds:
            first = shown(table.names[0])
            raise table.error(f"besides the ids in {first}, no column has values that several ids share")
        values = {column: values[column] for column in kinds}
        encoder = Encoder.of(values, np.zeros(len(ids)), set(kinds), _BINS, min_count=2)
        return cls(kinds, encoder, vocabulary, _mean_by_id(encoder.as_bags(values), owners))

    def updated(self, table: Table, role: str, name: str, known: Vocabulary) -> Features:
        """These features and those of a table with the same columns, which wins where both have an id."""
        table = with_ids_first(table, role, name, known, features=self.kinds)
        if are_unnamed(self.kinds) != table.is_unnamed and len(table.names) == 1 + len(self.kinds):
            sources: dict[str, Any] = dict(zip(self.kinds, table.names[1:], strict=True))
        else:
            sources = table.find_all(self.kinds)
        if missing := [column for column, own in sources.items() if own is None]:
            raise table.error(f"it lacks the columns {listed(missing)}")
        ids, values = _read(table, self.kinds, sources)
        changed, vocabulary = Vocabulary.of(ids), self.ids.extended(ids)
        rows = np.arange(len(vocabulary))
        rows[vocabulary.rows(changed.all())] = len(self.ids) + np.arange(len(changed))
        new = _mean_by_id(self.encoder.as_bags(values), changed.rows(ids))
        return self._replace(ids=vocabulary, bags=scipy.sparse.vstack([self.bags, new], format="csr")[rows])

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


def kinds_by_table(given: GivenKinds, tables: Mapping[str, Table]) -> dict[str, GivenKinds]:
    """For each table, those of the `given` columns that it has. Raises for one that none has."""
    for kind, names in given.items():
        if lacking := [name for name in names if not any(table.find(name) for table in tables.values())]:
            raise ValueError(f"no table of features has the column {shown(lacking[0])} for {option(kind)}")
    return {
        role: {kind: [name for name in names if table.find(name)] for kind, names in given.items()}
        for role, table in tables.items()
    }


def _read(table: Table, kinds: dict[str, str], sources: dict[str, str]) -> tuple[Ids, dict[str, Any]]:
    """The id of each usable row, and its features."""

    def read(table: Table) -> tuple[Ids, dict[str, Any]]:
        values = {column: feature_values(table, sources[column], kind) for column, kind in kinds.items()}
        return table[table.names[0]].ids(), values

    (ids, values), usable = table.read_usable(read)
    if usable is not None:
        ids, values = ids[usable], {column: each[usable] for column, each in values.items()}
    if len(Vocabulary.of(ids)) < len(ids):
        notify(f"{table.name}: ids repeat in column {shown(table.names[0])}; each gets the mean of its rows")
    return ids, values


def _refuse_long_form(table: Table, owners: np.ndarray, kinds: dict[str, str]) -> None:
    """Where every id has a row for every tag, only the amounts beside the tags tell the ids apart."""
    n_ids = owners.max() + 1
    if len(owners) == len(table) >= 2 * n_ids > 2 and "numeric" in kinds.values():
        for name in (name for name in kinds if kinds[name] in ("categorical", "numeric")):
            cells = table[name]
            if (
                len(cells.values) * n_ids
                == len(table)
                == len(np.unique(cells.codes * np.int64(n_ids) + owners))
            ):
                raise table.error(f"each id has a row for each {shown(name)}; give each of those a column")


def _is_shared(values: Any, owners: np.ndarray) -> bool:
    """Whether several ids have one of these values, as they don't have a title."""
    if not isinstance(values, Ids):
        return True
    held = pd.DataFrame({"value": values.codes, "owner": owners})[values.codes >= 0].drop_duplicates()
    if not isinstance(values, Lists):
        return bool(held["value"].duplicated().any())
    parts, lists = split_lists(values)
    return bool(
        held["value"].duplicated().any()
        or pd.Index(parts.codes[np.isin(lists, held["value"])]).has_duplicates
    )


def _mean_by_id(bags: scipy.sparse.csr_array, owners: np.ndarray) -> scipy.sparse.csr_array:
    counts = np.bincount(owners)
    if len(counts) == len(owners):
        return bags
    shares = (1 / counts[owners]).astype(np.float32)
    return scipy.sparse.csr_array((shares, (owners, np.arange(len(owners))))) @ bags
