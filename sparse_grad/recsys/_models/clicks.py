"""What the click models share: their columns, their linear part and their loss."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

import sparse_grad as sg

from .._columns.click_logs import ClickSchema
from .._columns.dataset import Dataset
from .._columns.features import Encoder, Inputs
from .._columns.table import ColumnName, Table
from .._metrics import auc, log_loss
from .._notices import notify, shown
from .base import Model
from .category_dropout import CategoryDropout
from .scores import Scorer
from .training import Run, Task, train_epochs
from .tuning import Ladders, UsualFloat, UsualInt, is_usual
from .vectors import squared_norm

_BLOCK_ROWS = 4096
_ROWS_TO_NOTICE = 20  # that fewer hold only new categories is usual
_COLUMNS_TO_NOTICE = 12
_LOOSER = {"prior": 1 / 8, "dim": 2, "lr": 2}  # the factors from one trial to the next
_ROWS_TO_CHOOSE = 1500  # with fewer, the validation rows would choose a prior by chance


class ClickNetwork(sg.nn.Module):
    """A logistic regression, plus the interactions that a subclass computes from a vector per field."""

    vector_rows: Sequence[np.ndarray] = ()  # for models that were stored without them

    def __init__(self, encoder: Encoder, dim: int, rng: np.random.Generator, init: float = 0.01) -> None:
        self.vectors = sg.nn.Embedding(encoder.n_rows, dim, init=init, seed=rng)
        self.weights = sg.Parameter(np.zeros(encoder.n_rows, np.float32))
        self.slopes = sg.Parameter(np.zeros(encoder.n_amounts, np.float32))
        self.bias = sg.Parameter(np.zeros((), np.float32))
        self.vector_rows = encoder.vector_rows()

    @abstractmethod
    def interactions(self, vectors: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """One logit per row, from (rows, fields, dim) and (rows, numeric fields)."""

    def look_up(
        self, ids: np.ndarray, bags: Sequence[Any], dense: Sequence[Any]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each field's vector and weight. A list takes the mean of its rows, and a vector a weighted sum."""

        def fields(table: sg.Parameter, singles: np.ndarray) -> np.ndarray:
            sums = [sg.embedding_bag(table, bag.indices, bag.indptr, weights=bag.data) for bag in bags]
            sums += [each @ table[rows] for each, rows in zip(dense, self.vector_rows, strict=True)]
            return np.concatenate([singles, *(each[:, None] for each in sums)], 1) if sums else singles

        return fields(self.vectors.weight, self.vectors(ids)), fields(self.weights, self.weights[ids])

    def logits(self, vectors: np.ndarray, weights: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """The logits for rows already looked up."""
        return self.bias + weights.sum(axis=1) + ranks @ self.slopes + self.interactions(vectors, ranks)

    def forward(
        self, ids: np.ndarray, ranks: np.ndarray, bags: Sequence[Any] = (), dense: Sequence[Any] = ()
    ) -> np.ndarray:
        """The logit of a click for each row."""
        return self.logits(*self.look_up(ids, bags, dense), ranks)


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

    _target = "label"
    _watched = ("logloss", 1)
    _metrics = ("auc", "logloss")
    _baseline = "the click rate"
    _click_rate = cast(float | None, None)  # None in models that were stored without it
    _loosening = 0  # the steps from the usual settings that the validation rows chose

    def predict(self, data: Any) -> np.ndarray:
        """The probability of a click for each row of a data frame."""
        return self._predict(self._encoded(self._rows_of(data, None, "predicting")))

    def predict_proba(self, data: Any) -> np.ndarray:
        """For each row the probabilities of `classes_`."""
        clicks = self.predict(data)
        return np.column_stack([1 - clicks, clicks])[:, np.argsort(self._click_schema.classes)]

    @property
    def classes_(self) -> np.ndarray:
        """The labels that `fit` saw, in ascending order, as scikit-learn needs."""
        return np.sort(self._click_schema.classes)

    @property
    def features_(self) -> dict[str, str]:
        """The kind of each column that is a feature."""
        return self.schema_.features

    @property
    def codes_(self) -> list[str]:
        """The numeric features that are categories too, since their numbers act like codes."""
        return self._encoder.numeric_categories

    @property
    def _click_schema(self) -> ClickSchema:
        return cast(ClickSchema, self.schema_)

    @property
    def settings_(self) -> dict[str, Any]:
        """The settings that were trained with, given or chosen. With them, `fit` needs no trials."""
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

    def _ladders(self, data: Dataset) -> Ladders:
        is_open = any(is_usual(getattr(self, name)) for name in _LOOSER)
        has_rows = len(data) * (1 - self.validation_fraction) >= _ROWS_TO_CHOOSE
        return {"_loosening": range(3 if is_open and has_rows else 1)}

    def _encoded(self, data: Dataset, quiet: bool = False) -> Inputs:
        inputs = self._encoder(data.features)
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
        labels = data.targets
        self._encoder = Encoder.of(
            data.features, labels, self._click_schema.amounts, self.bins, self.min_count
        )
        self._click_rate = float(labels.mean(dtype=np.float64))
        self.network_ = self._new_network(rng)

    def _train(self, data: Dataset, run: Run) -> Generator[float, None, None]:
        inputs, labels, row_weights = self._encoder(data.features), data.targets, data.relative_weights()
        listed_rows = np.concatenate([inputs.ids.ravel(), *(bag.indices for bag in inputs.bags)])
        counts: np.ndarray = np.bincount(listed_rows, minlength=self._encoder.n_rows)
        del listed_rows
        vector_rows = np.concatenate([np.zeros(0, int), *self._encoder.vector_rows()])
        counts[vector_rows] = len(labels)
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
            ids, *others = inputs.part(rows)
            return dropout(ids, rows), *others, labels[rows], row_weights[rows]

        def loss(
            ids: np.ndarray, ranks: np.ndarray, bags: Any, dense: Any, labels: np.ndarray, weight: np.ndarray
        ) -> np.ndarray:
            vectors, weights = net.look_up(ids, bags, dense)
            logits = net.logits(vectors, weights, ranks)
            total = np.sum(weight * sg.losses.binary_cross_entropy(logits, labels, reduction="none"))
            if not bags and not dense:
                return (total + penalty(vectors, weights, ids)) / max(len(labels), 1)
            if dense:  # every row uses all of these
                total += len(labels) * penalty(
                    net.vectors(vector_rows), net.weights[vector_rows], vector_rows
                )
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

    def _scorer(self, data: Dataset, validating: bool, k: int = 10) -> Scorer:
        inputs, labels = self._encoded(data, quiet=validating), data.targets
        has_both = len(labels) > 0 and labels.min() < labels.max()
        if not has_both and not validating:
            notify("AUC is undefined, since the rows to score don't have both labels")
        rate = labels.mean() if self._click_rate is None else self._click_rate

        def metrics(clicks: np.ndarray) -> dict[str, float]:
            if validating and data.weights is not None:  # it has to stop by what it trains for
                losses = -np.log(np.maximum(np.where(labels == 1, clicks, 1 - clicks), 1e-15))
                return {"logloss": float(np.mean(data.relative_weights() * losses))}
            return ({"auc": auc(labels, clicks)} if has_both else {}) | {"logloss": log_loss(labels, clicks)}

        return Scorer(lambda: metrics(self._predict(inputs)), lambda: metrics(np.full(len(labels), rate)))

    def _choose_schema(self, table: Table, y: ArrayLike | None) -> ClickSchema:
        return ClickSchema.of(table, y, self.label, self.weight, self._given_kinds())

    def _saved_schema(self, state: dict[str, Any]) -> ClickSchema:
        return ClickSchema(
            names=state["trained_on"],
            columns=state["columns"],
            target=self._target,
            features=state["features"],
            amounts=frozenset(state.get("amounts", ())),
            classes=state.get("classes", [0, 1]),
        )

    def _state(self) -> dict[str, Any]:
        return {
            "features": self.features_,
            "amounts": sorted(self._click_schema.amounts),
            "classes": self._click_schema.classes,
            "fields": self._encoder.state(),
            "click_rate": self._click_rate,
            "loosening": self._loosening,
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self._encoder = Encoder.from_state(state["fields"])
        self._click_rate = state.get("click_rate")
        self._loosening = int(state.get("loosening", 0))
