"""Which model a file and the flags call for."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import pandas as pd

from .._columns.ratings import has_scale, is_constant
from .._columns.roles import (
    column,
    dislike_columns,
    guess_roles,
    is_unnamed,
    named,
    names_of,
    sample_of,
    usual,
)
from .._models.base import Model
from .._notices import notify, shown
from .options import FEATURES, ROLES, given

_SETTINGS = (
    *ROLES,
    "categorical",
    "numeric",
    "ignore",
    "weight",
    "seed",
    "epochs",
    "dim",
    "lr",
    "batch_size",
    "l2",
    "alpha",
)
_FOR_RATINGS, _FOR_POSITIVES, _FOR_CLICKS = "mf", "als", "fm"


def new_model(frame: pd.DataFrame, arguments: Namespace) -> Model:
    """An untrained model with the settings of the command line."""
    settings = given(arguments, _SETTINGS)
    tables = given(arguments, FEATURES)
    kind = arguments.model or ("two-tower" if tables else _fitting_kind(frame, settings))
    model = Model._kinds[kind]()  # type: ignore[call-arg]
    taken = {*model.get_params(), *(FEATURES if kind == "two-tower" else ())}
    if foreign := sorted((settings | tables).keys() - taken):
        raise ValueError(f"--{foreign[0].replace('_', '-')} doesn't apply to --model {kind}")
    return model.set_params(**settings)


def _fitting_kind(frame: pd.DataFrame, settings: dict[str, Any]) -> str:
    """The kind of model. If it takes a column of likes and dislikes for its label, `settings` gains that."""
    if settings.keys() & {"label", "categorical", "numeric", "ignore"}:
        return _FOR_CLICKS
    if "rating" in settings:
        return _FOR_RATINGS
    if "alpha" in settings:
        return _FOR_POSITIVES
    weight = named(frame, settings["weight"]) if "weight" in settings else None
    ids_given = bool(settings.keys() & {"user", "item"})
    if is_unnamed(names_of(frame)):
        roles = guess_roles(frame, for_clicks=False)
        if not roles and not ids_given and guess_roles(frame, for_clicks=True):
            return _FOR_CLICKS
        if weight is not None and roles.get("rating") == weight:
            return _FOR_POSITIVES
        if "rating" in roles:
            return _by_ratings(frame, roles["rating"], is_named=False)
        if not roles and frame.shape[1] != 2:
            return _FOR_RATINGS  # whose error asks for all three columns
    else:
        has_ids = all(role in settings or usual(frame, role) for role in ("user", "item"))
        ratings = [name for name in usual(frame, "rating") if name != weight]
        if usual(frame, "label") and not ids_given and not (has_ids and ratings):
            return _FOR_CLICKS
        if len(ratings) > 1 or not has_ids:
            return _FOR_RATINGS
        if ratings:
            return _by_ratings(frame, ratings[0], is_named=True)

    likes = [name for name in dislike_columns(frame) if column(frame, name).is_binary]
    if len(likes) == 1 and not ids_given:
        notify(f"taking the likes and dislikes in column {shown(likes[0])} as the label; see --model")
        settings["label"] = likes[0]
        return _FOR_CLICKS
    if frame.shape[1] > 2 + (weight is not None):
        notify(
            "no column is named like a rating, so every row counts as a positive; if one is, give --rating"
        )
    return _FOR_POSITIVES


def _by_ratings(frame: pd.DataFrame, name: str, is_named: bool) -> str:
    sample = column(sample_of(frame), name)
    if is_constant(sample) and is_constant(column(frame, name)):
        reason = f"is always {sample.parsed[0]:g}"
    elif not is_named and not has_scale(sample):
        reason = "has no scale that ratings have"
    else:
        return _FOR_RATINGS
    notify(f"column {shown(name)} {reason}, so every row counts as a positive; to predict it, give --rating")
    return _FOR_POSITIVES
