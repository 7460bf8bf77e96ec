"""What the click models share: their columns, their linear part and their loss."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import expit

import sparse_grad as sg

from ._features import Encoder, Inputs, holds_amounts
from ._metrics import auc, log_loss
from ._model import Dataset, Model, Scorer, target_column
from ._notices import listed, notify, option, shown
from ._roles import (
    ColumnName,
    column,
    complain,
    find_roles,
    in_order_of,
    is_row_number,
    is_time,
    is_unnamed,
    named,
    names_of,
    notify_of_positions,
    required,
    roles_again,
    usual,
)
from ._training import Task
from ._vectors import squared_norm

_LABELS = "\0labels"  # a key of a Dataset that is no column's name
_BLOCK_ROWS = 4096
_ROWS_TO_NOTICE = 20  # that fewer hold only new categories is usual
_COLUMN_KINDS = ("categorical", "numeric", "ignore")


class ClickNetwork(sg.nn.Module):
    """A logistic regression, plus the interactions that a subclass computes from a vector per field."""

    def __init__(self, encoder: Encoder, dim: int, rng: np.random.Generator, init: float = 0.01) -> None:
        self.vectors = sg.nn.Embedding(encoder.n_rows, dim, init=init, seed=rng)
        self.weights = sg.Parameter(np.zeros(encoder.n_rows, np.float32))
        self.slopes = sg.Parameter(np.zeros(encoder.n_amounts, np.float32))
        self.bias = sg.Parameter(np.zeros((), np.float32))

    @abstractmethod
    def interactions(self, vectors: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """One logit per row, from (rows, fields, dim) and (rows, numeric fields)."""

    def logits(self, vectors: np.ndarray, weights: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """The logits for rows already looked up."""
        return self.bias + weights.sum(axis=1) + ranks @ self.slopes + self.interactions(vectors, ranks)

    def forward(self, ids: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """The logit of a click for each row."""
        return self.logits(self.vectors(ids), self.weights[ids], ranks)


@dataclass(kw_only=True, eq=False)
class ClickModel(Model):
    """A model of the probability of a click, from categorical and numeric columns."""

    dim: int = 8
    lr: float = 0.1
    linear_lr: float = 0.2
    prior: float = 5.0
    linear_prior: float = 5.0
    batch_size: int = 1024
    bins: int = 10
    min_count: int = 2
    label: ColumnName | None = None
    categorical: Sequence[ColumnName] = ()
    numeric: Sequence[ColumnName] = ()
    ignore: Sequence[ColumnName] = ()

    _roles = ("label",)
    _watched = ("logloss", 1)
    _metrics = ("auc", "logloss")

    def predict(self, data: Any) -> np.ndarray:
        """The probability of a click for each row of a data frame."""
        self._check_fitted()
        return self._predict(self._encoded(self._read_features(self._frame(data))))

    def _encoded(self, data: Dataset, quiet: bool = False) -> Inputs:
        inputs = self._encoder(data)
        if (
            not quiet
            and len(inputs.ids) >= _ROWS_TO_NOTICE
            and (strange := self._encoder.strange_columns(inputs))
        ):
            notify(f"training saw no value of {listed(strange)} often enough; all are taken as rare ones")
        return inputs

    def _predict(self, inputs: Inputs) -> np.ndarray:
        logits = np.empty(len(inputs.ids))
        for start in range(0, len(logits), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            logits[block] = self.network_(inputs.ids[block], inputs.ranks[block])
        return expit(logits)

    def _start(self, data: Dataset, rng: np.random.Generator) -> Task:
        labels, features = data[_LABELS], {name: data[name] for name in self.features_}
        self._encoder = Encoder.of(features, labels, self._given_numeric, self.bins, self.min_count)
        ids, ranks = self._encoder(features)
        counts = np.bincount(ids.ravel(), minlength=self._encoder.n_rows)
        # Each of a value's n rows carries 1/n of its prior, so a step only touches the rows of its batch.
        shares = 1 / np.maximum(counts, 1).astype(np.float32)
        net = self.network_ = self._new_network(rng)
        net.vectors.weight.data[counts == 0] = 0
        net.bias.data[...] = np.log((labels.sum() + 1) / (len(labels) - labels.sum() + 1))

        def loss(ids: np.ndarray, ranks: np.ndarray, labels: np.ndarray) -> np.ndarray:
            vectors, weights = net.vectors(ids), net.weights[ids]
            fit = sg.losses.binary_cross_entropy(net.logits(vectors, weights, ranks), labels, reduction="sum")
            # With more fields there are more pairs, each of which should explain less.
            squares = self.prior * ids.shape[1] * squared_norm(vectors) + self.linear_prior * weights**2
            return (fit + np.sum(shares[ids] * squares) / 2) / max(len(labels), 1)

        # A step moves every field at once, so more fields need smaller steps.
        damping = self._encoder.n_fields**-0.5
        groups = [
            {"params": [net.vectors.weight], "lr": self.lr * damping},
            {"params": [net.weights, net.slopes, net.bias], "lr": self.linear_lr * damping},
        ]
        optimizer = sg.optim.Adagrad(groups + self._more_groups())
        return Task(loss, optimizer, lambda rows, _: (ids[rows], ranks[rows], labels[rows]), len(labels))

    def _more_groups(self) -> list[dict[str, Any]]:
        """The optimizer's groups for parameters that a subclass adds to the network."""
        return []

    def _scorer(self, data: Dataset, validating: bool) -> Scorer:
        inputs, labels = self._encoded(data, quiet=validating), data[_LABELS]
        has_both = len(labels) > 0 and labels.min() < labels.max()
        if not has_both and not validating:
            notify("AUC is undefined, since the rows to score don't have both labels")

        def score() -> dict[str, float]:
            clicks = self._predict(inputs)
            return ({"auc": auc(labels, clicks)} if has_both else {}) | {"logloss": log_loss(labels, clicks)}

        return score

    def _check_settings(self) -> None:
        super()._check_settings()
        for kind in _COLUMN_KINDS:  # one name, None or any collection becomes a list, which can be saved
            names = self._fitted_settings[kind]
            if not isinstance(names, list):
                names = sorted(names, key=str) if pd.api.types.is_list_like(names) else [names]
            self._fitted_settings[kind] = [name for name in names if name is not None]

    def _prepare(self, data: Any, y: ArrayLike | None) -> Dataset:
        prepared = super()._prepare(data, y)
        if (labels := prepared[_LABELS]).min() == labels.max():
            raise ValueError(f"every label is {labels[0]:g}; a click model needs both 0 and 1")
        return prepared

    def _choose_columns(self, frame: pd.DataFrame, y: ArrayLike | None) -> dict[str, str]:
        roles = find_roles(frame, {"label": self.label}) if y is None else {}
        notify_of_positions(frame, roles, {"label": self.label})
        kinds = dict.fromkeys(roles.values(), "label")
        if y is not None:  # the labels come as y, and a copy of them among the columns would leak
            copies = [named(frame, self.label)] if self.label is not None else usual(frame, "label")
            copies += [name for name in names_of(frame) if name == str(getattr(y, "name", None))]
            kinds = {name: "label" for name in copies if name and column(frame, name).is_binary}
        for kind in _COLUMN_KINDS:
            for name in (required(frame, name, kind) for name in self._fitted_settings[kind]):
                if kinds.setdefault(name, kind) != kind:
                    raise complain(frame, f"column {shown(name)} is given as both {kinds[name]} and {kind}")
        self._given_numeric = {name for name, kind in kinds.items() if kind == "numeric"}

        for name, dtype in zip(names_of(frame), frame.dtypes, strict=True):
            if name not in kinds:
                cells = column(frame, name)
                is_constant = len(cells.values) + (cells.codes.min() < 0) < 2
                if is_constant or is_row_number(cells) or is_time(cells):
                    continue
                is_amount = not isinstance(dtype, pd.CategoricalDtype) and holds_amounts(cells)
                kinds[name] = "numeric" if is_amount else "categorical"
        if unused := [name for name in names_of(frame) if name not in kinds]:
            notify(
                f"leaving out {listed(unused)}: row numbers, timestamps and constants are features only if "
                f"given as {option('numeric')} or --categorical"
            )
        self.features_ = {name: kind for name, kind in kinds.items() if kind in ("numeric", "categorical")}
        if not self.features_:
            raise complain(frame, "no column is left to use as a feature")
        return roles

    def _dataset(self, frame: pd.DataFrame, y: ArrayLike | None, given: Mapping[str, ColumnName]) -> Dataset:
        wanted = {"label": given.get("label")} if y is None else {}
        label = roles_again(frame, wanted, self.columns_, self._trained_on).get("label")
        return {_LABELS: target_column(frame, y, label).labels(), **self._read_features(frame, label)}

    def _read_features(self, frame: pd.DataFrame, label: str | None = None) -> Dataset:
        names, trained_on = names_of(frame), self._trained_on
        if is_unnamed(names) or is_unnamed(trained_on):
            if label is not None or len(names) < len(trained_on):
                names = [name for name in names if name != label]
                trained_on = [name for name in trained_on if name != self.columns_.get("label")]
            if len(names) != len(trained_on):
                raise complain(
                    frame, f"{frame.shape[1]} columns, but the model was trained on {len(self._trained_on)}"
                )
            found: dict[str, str | None] = dict(zip(trained_on, in_order_of(trained_on, names), strict=True))
        else:
            found = {name: named(frame, name, by_position=False) for name in self.features_}
        if missing := [name for name in self.features_ if found[name] is None]:
            raise complain(frame, f"the model needs the missing columns {listed(missing)}")

        data: Dataset = {}
        advice = f"; if the column holds categories, train with {option('categorical')}"
        for name, kind in self.features_.items():
            cells = column(frame, str(found[name]))
            if kind == "numeric":
                data[name] = cells.per_row(cells.numbers(allow_missing=True, advice=advice), np.nan)
            else:
                data[name] = cells.categories()
        return data

    def _state(self) -> dict[str, Any]:
        return {"features": self.features_, "fields": self._encoder.state()}

    def _restore(self, state: dict[str, Any]) -> None:
        self.features_, self._encoder = state["features"], Encoder.from_state(state["fields"])
