"""What the click models share: their columns, their linear part and their loss."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import expit

import sparse_grad as sg

from .._columns.features import Encoder, Inputs, feature_kind, feature_values
from .._columns.lists import has_list_cells
from .._columns.roles import (
    ColumnName,
    all_named,
    column,
    complain,
    find_roles,
    in_order_of,
    is_row_number,
    is_unnamed,
    named,
    names_of,
    notify_of_positions,
    required,
    roles_again,
    usual,
)
from .._columns.times import is_time
from .._columns.vocabulary import Ids
from .._metrics import auc, log_loss
from .._notices import listed, notify, option, shown
from .base import (
    WEIGHTS,
    Curve,
    Dataset,
    Model,
    Scorer,
    Validation,
    count_rows,
    relative_weights,
    target_column,
)
from .category_dropout import CategoryDropout
from .training import Run, Task, train_epochs
from .tuning import UsualFloat, UsualInt, is_usual
from .vectors import squared_norm

_LABELS = "\0labels"  # a key of a Dataset that is no column's name
_BLOCK_ROWS = 4096
_ROWS_TO_NOTICE = 20  # that fewer hold only new categories is usual
_COLUMNS_TO_NOTICE = 12
_LOOSER = {"prior": 1 / 8, "dim": 2, "lr": 2}  # the factors from one trial to the next
_ROWS_TO_CHOOSE = 1500  # with fewer, the validation rows would choose a prior by chance
_FEW_DIFFERENT_ROWS = 100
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

    def look_up(self, ids: np.ndarray, bags: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        """Each field's vector and weight. Those of a list are the mean of its values'."""
        vectors, weights = self.vectors(ids), self.weights[ids]
        if not bags:
            return vectors, weights

        def means(table: sg.Parameter) -> list[np.ndarray]:
            return [
                sg.embedding_bag(table, bag.indices, bag.indptr, weights=bag.data)[:, None] for bag in bags
            ]

        return np.concatenate([vectors, *means(self.vectors.weight)], 1), np.concatenate(
            [weights, *means(self.weights)], 1
        )

    def logits(self, vectors: np.ndarray, weights: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """The logits for rows already looked up."""
        return self.bias + weights.sum(axis=1) + ranks @ self.slopes + self.interactions(vectors, ranks)

    def forward(self, ids: np.ndarray, ranks: np.ndarray, bags: Sequence[Any] = ()) -> np.ndarray:
        """The logit of a click for each row."""
        return self.logits(*self.look_up(ids, bags), ranks)


@dataclass(kw_only=True, eq=False)
class ClickModel(Model):
    """A model of the probability of a click, from categorical and numeric columns."""

    dim: int = UsualInt(8)
    lr: float = UsualFloat(0.1)
    linear_lr: float = 0.2
    prior: float = UsualFloat(5.0)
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
    _baseline = "the click rate"
    _click_rate = cast(float | None, None)  # None in models that were stored without it
    _loosening = 0  # the steps from the usual settings that the validation rows chose

    def predict(self, data: Any) -> np.ndarray:
        """The probability of a click for each row of a data frame."""
        self._check_fitted()
        return self._predict(self._encoded(self._read_features(self._frame(data))))

    def predict_proba(self, data: Any) -> np.ndarray:
        """For each row the probabilities of `classes_`: no click, and a click."""
        clicks = self.predict(data)
        return np.column_stack([1 - clicks, clicks])

    @property
    def classes_(self) -> np.ndarray:
        """The labels, as the columns of `predict_proba` have them."""
        return np.array([0, 1])

    @property
    def settings_(self) -> dict[str, Any]:
        """The settings that were trained with, given or chosen."""
        return super().settings_ | {name: self._chosen(name) for name in _LOOSER}

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags  # only scikit-learn calls this

        tags = super().__sklearn_tags__()
        tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags(multi_class=False)
        return tags

    def _chosen(self, name: str) -> Any:
        """One of the settings that the trials change, unless the user gave it."""
        value = self._fitted_settings[name]
        return value * _LOOSER[name] ** self._loosening if is_usual(value) else value

    def _choose_curve(self, validation: Validation, run: Run) -> Curve:
        def settle(step: int) -> None:
            self._loosening = step

        may_choose = is_usual(self.prior) and count_rows(validation.training) >= _ROWS_TO_CHOOSE
        return self._best_curve(validation, run, settle, 3 if may_choose else 1)

    def _encoded(self, data: Dataset, quiet: bool = False) -> Inputs:
        inputs = self._encoder(data)
        if not quiet and (n_rows := len(inputs.ids)) >= _ROWS_TO_NOTICE:
            strange = self._encoder.strange_columns(inputs)
            for name, count in list(strange.items())[:_COLUMNS_TO_NOTICE]:
                notify(
                    f"in {count:,} of {n_rows:,} rows, training saw no value of {shown(name)} like theirs "
                    "often enough; these new categories are taken as rare ones"
                )
        return inputs

    def _predict(self, inputs: Inputs) -> np.ndarray:
        logits = np.empty(len(inputs.ids))
        for start in range(0, len(logits), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            logits[block] = self._network(*inputs.part(block))
        return expit(logits)

    def _start(self, data: Dataset, rng: np.random.Generator) -> None:
        labels, features = data[_LABELS], {name: data[name] for name in self.features_}
        self._encoder = Encoder.of(features, labels, self._given_numeric, self.bins, self.min_count)
        self._click_rate = float(labels.mean(dtype=np.float64))
        self.network_ = self._new_network(rng)

    def _train(self, data: Dataset, run: Run) -> Generator[float, None, None]:
        inputs, labels, row_weights = self._encoder(data), data[_LABELS], relative_weights(data)
        listed_rows = np.concatenate([inputs.ids.ravel(), *(bag.indices for bag in inputs.bags)])
        counts: np.ndarray = np.bincount(listed_rows, minlength=self._encoder.n_rows)
        del listed_rows
        dropout = CategoryDropout(self._encoder.rare_rows(), counts, len(labels), self.seed)
        counts = counts + dropout.counts
        # Each of a value's n rows carries 1/n of its prior, so a step only touches the rows of its batch.
        shares = 1 / np.maximum(counts, 1).astype(np.float32)
        net = self.network_
        net.vectors.weight.data[counts == 0] = 0
        clicks = np.sum(row_weights * labels, dtype=np.float64)
        net.bias.data[...] = np.log((clicks + 1) / (len(labels) - clicks + 1))
        # With more fields there are more pairs, each of which should explain less.
        prior = self._chosen("prior") * self._encoder.n_fields

        def penalty(vectors: np.ndarray, weights: np.ndarray, ids: np.ndarray) -> np.ndarray:
            return np.sum(shares[ids] * (prior * squared_norm(vectors) + self.linear_prior * weights**2)) / 2

        def batch(rows: np.ndarray, _: np.random.Generator) -> tuple[Any, ...]:
            ids, ranks, bags = inputs.part(rows)
            return dropout(ids, rows), ranks, bags, labels[rows], row_weights[rows]

        def loss(
            ids: np.ndarray, ranks: np.ndarray, bags: Any, labels: np.ndarray, weight: np.ndarray
        ) -> np.ndarray:
            vectors, weights = net.look_up(ids, bags)
            logits = net.logits(vectors, weights, ranks)
            total = np.sum(weight * sg.losses.binary_cross_entropy(logits, labels, reduction="none"))
            if not bags:
                return (total + penalty(vectors, weights, ids)) / max(len(labels), 1)
            used = np.concatenate([ids.ravel(), *(bag.indices for bag in bags)])
            return (total + penalty(net.vectors(used), net.weights[used], used)) / max(len(labels), 1)

        # A step moves every field at once, so more fields need smaller steps.
        damping = self._encoder.n_fields**-0.5
        groups = [
            {"params": [net.vectors.weight], "lr": self._chosen("lr") * damping},
            {"params": [net.weights, net.slopes, net.bias], "lr": self.linear_lr * damping},
        ]
        optimizer = sg.optim.Adagrad(groups + self._more_groups())
        return train_epochs(Task(loss, optimizer, batch, len(labels)), self.batch_size, self.seed, run)

    def _more_groups(self) -> list[dict[str, Any]]:
        """The optimizer's groups for parameters that a subclass adds to the network."""
        return []

    def _keys(self, data: Dataset) -> np.ndarray:
        n_rows = count_rows(data)
        keys = np.zeros(n_rows, np.uint64)
        for values in (data[name] for name in self.features_):
            keys = pd.util.hash_array(
                keys ^ pd.util.hash_array(values.codes if isinstance(values, Ids) else values)
            )
        # If the features allow only a few different rows, equal ones are separate events, not copies.
        codes, distinct = pd.factorize(keys)
        return codes if len(distinct) >= max(_FEW_DIFFERENT_ROWS, n_rows // 20) else np.arange(n_rows)

    def _scorer(self, data: Dataset, validating: bool, k: int = 10) -> Scorer:
        inputs, labels = self._encoded(data, quiet=validating), data[_LABELS]
        has_both = len(labels) > 0 and labels.min() < labels.max()
        if not has_both and not validating:
            notify("AUC is undefined, since the rows to score don't have both labels")
        rate = labels.mean() if self._click_rate is None else self._click_rate

        def metrics(clicks: np.ndarray) -> dict[str, float]:
            if validating and WEIGHTS in data:  # it has to stop by what it trains for
                losses = -np.log(np.maximum(np.where(labels == 1, clicks, 1 - clicks), 1e-15))
                return {"logloss": float(np.mean(relative_weights(data) * losses))}
            return ({"auc": auc(labels, clicks)} if has_both else {}) | {"logloss": log_loss(labels, clicks)}

        return Scorer(lambda: metrics(self._predict(inputs)), lambda: metrics(np.full(len(labels), rate)))

    def _check_settings(self) -> None:
        super()._check_settings()
        for kind in _COLUMN_KINDS:  # one name, None or any collection becomes a list, which can be saved
            names = self._fitted_settings[kind]
            if not isinstance(names, list):
                names = sorted(names, key=str) if pd.api.types.is_list_like(names) else [names]
            self._fitted_settings[kind] = [name for name in names if name is not None]

    def _rows_to_fit(self, frame: pd.DataFrame, y: ArrayLike | None) -> Dataset:
        prepared = super()._rows_to_fit(frame, y)
        if (labels := prepared[_LABELS]).min() == labels.max():
            raise ValueError(f"every label is {labels[0]:g}; a click model needs both 0 and 1")
        return prepared

    def _choose_columns(self, frame: pd.DataFrame, y: ArrayLike | None) -> dict[str, str]:
        roles = find_roles(frame, {"label": self.label}) if y is None else {}
        notify_of_positions(frame, roles, {"label": self.label})
        kinds = dict.fromkeys(roles.values() if y is None else self._label_columns(frame, y), "label")
        if self.weight is not None:
            kinds.setdefault(required(frame, self.weight, "weight"), "weight")
        for kind in _COLUMN_KINDS:
            for name in (required(frame, name, kind) for name in self._fitted_settings[kind]):
                if kinds.setdefault(name, kind) != kind:
                    raise complain(frame, f"column {shown(name)} is given as both {kinds[name]} and {kind}")
        self._given_numeric = {name for name, kind in kinds.items() if kind == "numeric"}

        for name in names_of(frame):
            if kinds.get(name) in (None, "categorical") and has_list_cells(frame[name]):
                kinds[name] = "list"
            elif name not in kinds:
                cells = column(frame, name)
                if (
                    (found := feature_kind(frame[name], cells))
                    and not is_row_number(cells)
                    and not is_time(cells)
                ):
                    kinds[name] = found
        if unused := [name for name in names_of(frame) if name not in kinds]:
            notify(
                f"leaving out {listed(unused)}: row numbers, timestamps and constants are features only if "
                f"given as {option('numeric')} or --categorical"
            )
        self.features_ = {
            name: kind for name, kind in kinds.items() if kind in ("numeric", "categorical", "list")
        }
        if not self.features_:
            raise complain(frame, "no column is left to use as a feature")
        return roles

    def _label_columns(self, frame: pd.DataFrame, y: ArrayLike) -> list[str]:
        """The columns that would leak the labels `y`: copies of them, and those that are named as labels."""
        labels, leaks = target_column(frame, y, None).labels(), []
        features = self._fitted_settings["categorical"] + self._fitted_settings["numeric"]
        wanted = {named(frame, name) for name in features}
        by_name = usual(frame, "label") if self.label is None else [named(frame, self.label)]
        # A number, or the name of `y`, may also be that of an unrelated column: only the values can tell.
        for name in names_of(frame):
            if name not in (*by_name, str(getattr(y, "name", ""))) or name in wanted:
                continue
            if not (cells := column(frame, name)).is_binary:
                continue
            if np.array_equal(cells.per_row(cells.as_labels, np.nan), labels):
                leaks.append(name)
            elif name in by_name and not name.isdigit():
                notify(
                    f"leaving out {shown(name)}, which differs from y but is named as a label; "
                    f"if it is a feature, give {option('categorical')}"
                )
                leaks.append(name)
        return leaks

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
            found = all_named(frame, self.features_)
        absent = frame.attrs.get("zero_if_absent", ())  # how the names of libsvm's columns start
        if missing := [
            name for name in self.features_ if found[name] is None and not name.startswith(absent)
        ]:
            raise complain(frame, f"the model needs the missing columns {listed(missing)}")

        return {
            name: feature_values(
                pd.Series(np.zeros(len(frame))) if (own := found[name]) is None else frame[own], kind
            )
            for name, kind in self.features_.items()
        }

    def _state(self) -> dict[str, Any]:
        return {
            "features": self.features_,
            "fields": self._encoder.state(),
            "click_rate": self._click_rate,
            "loosening": self._loosening,
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self.features_, self._encoder = state["features"], Encoder.from_state(state["fields"])
        self._click_rate = state.get("click_rate")
        self._loosening = int(state.get("loosening", 0))
