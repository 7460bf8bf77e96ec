"""Which model a table and some settings call for."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._columns.cells import Column
from .._columns.dislikes import are_dislikes, dislike_columns
from .._columns.names import names_dislikes
from .._columns.ratings import has_scale, is_constant
from .._columns.roles import find_roles, guess_label, guess_roles, usual
from .._columns.table import Table, as_table
from .._notices import listed, notify, shown
from .base import Model

_FOR_RATINGS, _FOR_POSITIVES, _FOR_CLICKS = "mf", "als", "fm"


def choose_model(data: Any, kind: str | None = None, **settings: Any) -> Model:
    """An untrained model with these settings, of that `kind`, or else of the one that suits the table.

    That is "mf" if there are ratings, "fm" if there is a label or there are likes and dislikes, and otherwise
    "als". The other kinds are "two-tower", "bpr" and "dlrm". A DataWarning tells of any doubt.
    """
    if kind is None:
        given = {name: value for name, value in settings.items() if value is not None}
        kind, settings = _fitting_kind(as_table(data), given), given
    if kind not in Model._kinds:
        raise ValueError(f"kind must be one of {listed(sorted(Model._kinds))}, got {kind!r}")
    model = Model._kinds[kind]()  # type: ignore[call-arg]
    if foreign := sorted(settings.keys() - model.get_params().keys()):
        flag, name = foreign[0].replace("_", "-"), type(model).__name__
        raise ValueError(f"--{flag} doesn't apply to --model {kind}: {name} has no setting {foreign[0]!r}")
    return model.set_params(**settings)


def _fitting_kind(table: Table, settings: dict[str, Any]) -> str:
    """The kind of model. If it takes a column of likes and dislikes for its label, `settings` gains that."""
    if settings.keys() & {"label", "categorical", "numeric", "ignore"}:
        return _FOR_CLICKS
    if "rating" in settings:
        return _FOR_RATINGS
    if settings.keys() & {"alpha", "dislikes", "weight_power"}:
        return _FOR_POSITIVES
    if not len(table):
        raise table.error("data has no rows")
    weight = table.find(settings["weight"]) if "weight" in settings else None
    ids: dict[str, str] = {
        role: table.require(settings[role], role) for role in ("user", "item") if role in settings
    }
    if table.is_unnamed:
        roles = guess_roles(table, ids)
        if not roles and guess_label(table):
            return _FOR_CLICKS
        if weight is not None and roles.get("rating") == weight:
            return _FOR_POSITIVES
        if "rating" in roles:
            return _by_ratings(table, roles["rating"], is_named=False)
        if len(roles) < 2 and len(table.names) != 2:
            return _FOR_RATINGS  # whose error asks for all three columns
    else:
        has_ids = all(role in ids or usual(table, role) for role in ("user", "item"))
        ratings = [name for name in usual(table, "rating") if name != weight]
        if usual(table, "label") and not ids and not (has_ids and ratings):
            return _FOR_CLICKS
        if len(ratings) > 1 or not has_ids:
            return _FOR_RATINGS
        if ratings and not _is_in_words(table.sample[ratings[0]]):
            return _by_ratings(table, ratings[0], is_named=True)

    pair = (
        guess_roles(table, ids)
        if table.is_unnamed
        else find_roles(table, {role: ids.get(role) for role in ("user", "item")})
    )
    outspoken, by_number = dislike_columns(table, pair | ({"weight": weight} if weight else {}))
    dislikes = [name for name in outspoken or by_number if are_dislikes(table[name]).any()]
    if len(dislikes) == 1 and not ids and weight is None and _is_label_of_likes(table, dislikes[0]):
        notify(f"taking the likes and dislikes in column {shown(dislikes[0])} as the label; see --model")
        settings["label"] = dislikes[0]
        return _FOR_CLICKS
    if len(table.names) > 2 + (weight is not None) and not dislikes:
        notify(
            "no column is named like a rating, so every row counts as a positive; if one is, give --rating"
        )
    return _FOR_POSITIVES


def _is_in_words(cells: Column) -> bool:
    """Whether a column that is named like a rating holds "up" and "down", or the like."""
    return cells.is_binary and bool(np.isnan(cells.parsed).all())


def _is_label_of_likes(table: Table, name: str) -> bool:
    """Whether a click model would learn the likes from it, which it would not if 1 is a dislike."""
    return table[name].is_binary and not names_dislikes(name)


def _by_ratings(table: Table, name: str, is_named: bool) -> str:
    sample = table.sample[name]
    if is_constant(sample) and is_constant(table[name]):
        reason = f"is always {sample.parsed[0]:g}"
    elif not is_named and not has_scale(sample):
        reason = "has no scale that ratings have"
    else:
        return _FOR_RATINGS
    notify(f"column {shown(name)} {reason}, so every row counts as a positive; to predict it, give --rating")
    return _FOR_POSITIVES
