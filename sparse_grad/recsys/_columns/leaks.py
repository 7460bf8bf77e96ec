"""Columns that would give a click model its label away."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike

from .._notices import listed, notify, option
from .cells import ENOUGH_ROWS, Column
from .lists import has_list_cells
from .names import names_outcome, rank_as
from .table import ColumnName, Table

_BY_CHANCE = 1e-6
_FEW_VALUES = 5
_WITHOUT_A_CLICK = 0.05  # of an outcome's rows: some buy after only seeing an advertisement


def labels_among_features(
    table: Table, y: ArrayLike | None, label: ColumnName | None, clicked: np.ndarray, settled: Collection[str]
) -> list[str]:
    """The columns of 0 and 1 that are named as labels, or are the copy of `y` that has its name."""
    given, copies, others = None if label is None else table.find(label), [], []
    for name in (name for name in table.names if name not in settled):
        is_named = name == given or rank_as("label", name) is not None
        if not (is_named or name == str(getattr(y, "name", ""))) or has_list_cells(table.frame[name]):
            continue
        if not (cells := table[name]).is_binary:
            continue
        # A number, or the name of `y`, may also be that of an unrelated column: only the values can tell.
        if y is not None and np.array_equal(cells.per_row(cells.as_labels, np.nan), clicked):
            copies.append(name)
        elif is_named and not name.isdigit():
            others.append(name)
    if others:
        notify(
            f"leaving out {listed(others)}, named as another label; for a feature, give "
            f"{option('categorical')}"
        )
    return copies + others


def gives_label_away(cells: Column, clicked: np.ndarray) -> bool:
    """Whether a column is 0, false or empty wherever there was no click, or has a few values that decide."""
    is_nothing = cells.is_missing | (cells.as_labels == 0) | (cells.parsed == -1)
    labels = clicked[~cells.per_row(is_nothing, True)]
    rate, misses = np.mean(clicked == 1), np.count_nonzero(labels == 0)
    if len(cells.values) <= _FEW_VALUES and min(np.sum(clicked == 0), np.sum(clicked == 1)) >= ENOUGH_ROWS:
        yes, no = (np.bincount(cells.codes + 1, clicked == label) for label in (1, 0))
        if not (yes * no).any():
            return True
    allowed = _WITHOUT_A_CLICK * (1 - rate) * len(labels) * names_outcome(cells.name)
    return bool(rate > 0 and misses <= allowed and rate ** (len(labels) - misses) < _BY_CHANCE)


def outcomes(names: list[str]) -> list[str]:
    """Of the columns that give the label away, those named as what comes of a click. All get a notice."""
    later = [name for name in names if names_outcome(name)]
    if later:
        notify(
            f"leaving out {listed(later)}, which gives the label away, as an outcome of the click; if it is "
            f"known beforehand, give {option('numeric')} or --categorical"
        )
    if others := [name for name in names if name not in later]:
        notify(
            f"a value in {listed(others)} gives the label away; if it is not known before the click, the "
            f"score is too good: give {option('ignore')}"
        )
    return later
