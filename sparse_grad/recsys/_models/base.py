"""What all models share: settings, early stopping, saving and loading."""

from __future__ import annotations

import copy
import math
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike

import sparse_grad as sg
from sparse_grad import _migrations
from sparse_grad.train._file import CheckpointFile

from .._cache import Caching
from .._columns.cells import Column, as_frame, skipping_bad_cells
from .._columns.roles import ColumnName, column, complain, names_of, required
from .._notices import listed, notify, shown
from .splits import hold_out
from .training import Run, agreed, has_stalled
from .tuning import is_usual

Dataset: TypeAlias = dict[str, Any]
"""Checked columns of one length, each an array or `Ids`."""

KEPT = "\0kept"
"""In a Dataset that lacks some rows of its frame, the key of the positions of the others."""

WEIGHTS = "\0weights"
"""In a Dataset to train on, the key of the rows' weights, if they have any."""

M = TypeVar("M", bound="Model")

_FORMAT_VERSION = 1
_VALIDATION_ROWS = (20, 200_000)  # fewer say nothing, and more add nothing
_EPOCHS_WITHOUT_VALIDATION = 10


class NothingToScoreError(ValueError):
    """No row of the data can be used for the model's metrics."""


class Scorer(NamedTuple):
    """The metrics on some rows: of the weights as they are at the time, and of the model's `_baseline`."""

    model: Callable[[], dict[str, float]]
    baseline: Callable[[], dict[str, float]]


class Validation(NamedTuple):
    """The rows that a model was started on, and the metrics of its present weights on the others."""

    training: Dataset
    metrics: Callable[[], dict[str, float]]


class Curve(NamedTuple):
    """For each epoch its entry of `history_`, and the metric that stops training, as a loss."""

    history: list[dict[str, float]]
    watched: list[float]


def check_k(k: int) -> int:
    """The length of the lists that ranking metrics look at."""
    if not isinstance(k, Integral) or k < 1:
        raise ValueError(f"k must be a whole number of at least 1, got {k!r}")
    return int(k)


def count_rows(data: Dataset) -> int:
    """The length of the columns."""
    return len(next(iter(data.values())))


def select_rows(data: Dataset, mask: np.ndarray) -> Dataset:
    """The rows where `mask` is true."""
    return {name: values[mask] for name, values in data.items()}


def target_column(frame: pd.DataFrame, y: ArrayLike | None, name: str | None) -> Column:
    """The targets: `y` if it is given, else the column `name`."""
    if y is None:
        return column(frame, str(name))
    if np.shape(y) != (len(frame),):
        raise ValueError(f"y must have one value for each of the {len(frame)} rows, got shape {np.shape(y)}")
    series = pd.Series(np.asarray(y), frame.index, name="y")
    series.attrs = frame.attrs
    return Column(series)


def _weights(frame: pd.DataFrame, columns: Mapping[str, ColumnName]) -> Dataset:
    if "weight" not in columns:
        return {}
    cells = column(frame, required(frame, columns["weight"], "weight"))
    numbers = cells.numbers()
    cells.reject(is_bad := (numbers < 0) | (numbers > 1e15), "is not a weight from 0 to 1e15")
    weights = np.where(is_bad, 0, numbers).astype(np.float32)
    if not (weights > 0).any():
        raise complain(frame, f"no weight in column {shown(cells.name)} is above 0")
    return {WEIGHTS: cells.per_row(weights, 0)}


def relative_weights(data: Dataset) -> np.ndarray:
    """The rows' weights with a mean of 1, so that their unit doesn't change the strength of a penalty."""
    if WEIGHTS not in data:
        return np.broadcast_to(np.float32(1), count_rows(data))
    return data[WEIGHTS] / np.float32(data[WEIGHTS].mean(dtype=np.float64) or 1)


@dataclass(kw_only=True, eq=False)
class Model(Caching, ABC):
    """The base of the recommender models. Settings go to the constructor, by keyword.

    With `epochs=None`, `fit` sets `validation_fraction` of its rows aside and trains on the rest until
    `patience` epochs bring no gain on them, or for `max_epochs`. Then it trains afresh on all rows, for the
    number of epochs that did best. With a number of `epochs` it only does the last. `seed` fixes the result.
    `weight` names a column that says how much each row counts in training.

    After `fit`: `network_` is the `sg.nn.Module`, `epochs_` the number of epochs that it was trained for,
    `history_` each epoch's loss and validation metrics, and `columns_` the column that had each role.
    """

    dim: int
    lr: float
    batch_size: int
    epochs: int | None = None
    max_epochs: int = 100
    patience: int = 3
    validation_fraction: float = 0.1
    seed: int = 0
    weight: ColumnName | None = None

    _kind: ClassVar[str]
    _roles: ClassVar[tuple[str, ...]]
    _watched: ClassVar[tuple[str, int]]  # the metric that stops training, and its sign as a loss
    _metrics: ClassVar[tuple[str, ...]]
    _baseline: ClassVar[str]  # what a model has to beat, in words
    _kinds: ClassVar[dict[str, type[Model]]] = {}

    @property
    def network_(self) -> Any:
        """The trained `sg.nn.Module`."""
        self._forget()  # the caller may change its weights
        return self._network

    @network_.setter
    def network_(self, network: Any) -> None:
        self._forget()
        self._network = network

    @property
    def settings_(self) -> dict[str, Any]:
        """The settings that were trained with, given or chosen."""
        return self._fitted_settings | {"epochs": self.epochs_}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_migrations.recommender_attributes(state))

    def __init_subclass__(cls) -> None:
        if "_kind" in vars(cls):
            Model._kinds[cls._kind] = cls

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The settings, by name. `deep` is for scikit-learn, and changes nothing."""
        return {setting.name: getattr(self, setting.name) for setting in fields(self) if setting.init}

    def set_params(self: M, **settings: Any) -> M:
        """Change settings for the next `fit`, and return the model."""
        if unknown := sorted(settings.keys() - self.get_params().keys()):
            raise ValueError(f"{type(self).__name__} has no setting {unknown[0]!r}")
        vars(self).update(settings)
        return self

    def fit(
        self: M, data: Any, y: ArrayLike | None = None, *, progress: bool = False, distributed: bool = False
    ) -> M:
        """Train on `data` and return the model. If this raises, the model stays as it was.

        `y` holds the targets if no column of `data` does. `progress` shows a bar on a terminal. With
        `distributed`, every MPI rank makes this call with the same data, and they share each batch.
        """
        model = replace(self)
        model._fit(model._prepare(data, y), progress, distributed)
        return self._become(model)

    def _become(self: M, trained: M) -> M:
        self._forget()
        vars(self).update(vars(trained))
        return self

    def score(self, data: Any, y: ArrayLike | None = None) -> float:
        """One metric, for which higher is better: `ndcg@10`, `auc`, or minus `rmse`."""
        name = self._metrics[0].format(k=10)
        return self.evaluate(data, y).get(name, math.nan) * (-1 if name == "rmse" else 1)

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags  # only scikit-learn calls this

        inputs = InputTags(categorical=True, string=True, allow_nan=True)
        return Tags(estimator_type=None, target_tags=TargetTags(required=False), input_tags=inputs)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "epochs_")

    def evaluate(
        self,
        data: Any,
        y: ArrayLike | None = None,
        *,
        columns: Mapping[str, ColumnName] | None = None,
        k: int = 10,
    ) -> dict[str, float]:
        """The model's metrics on `data`. `columns` maps roles to columns, if their names have changed.

        Ranking metrics look at each user's first `k` items.
        """
        self._check_fitted()
        k, rows = check_k(k), self._rows_to_score(data, y, columns or {})
        return self._scorer(rows, validating=False, k=k).model()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights, the ids and the settings to one checkpoint file, atomically."""
        self._check_fitted()
        state = {
            "version": _FORMAT_VERSION,
            "kind": self._kind,
            "settings": self._fitted_settings,
            "usual": [name for name, value in self._fitted_settings.items() if is_usual(value)],
            "epochs": self.epochs_,
            "history": self.history_,
            "columns": self.columns_,
            "trained_on": self._trained_on,
        }
        sg.save(path, recommender={**state, **self._state()}, network=self.network_)

    @classmethod
    def load(cls: type[M], path: str | os.PathLike[str]) -> M:
        """Read a saved model of this class. `Model.load` reads one of any class."""
        state: dict[str, Any] = {}
        with CheckpointFile(path) as file:  # both reads see one file, even if a save replaces it
            sg.load(file, recommender=state)
            model = cls._from_state(state, path)
            sg.load(file, network=model.network_)
        return model

    @classmethod
    def _from_state(cls: type[M], state: dict[str, Any], path: str | os.PathLike[str]) -> M:
        """The model that was saved to `path`, with a network of the right shape that is not trained."""
        if state.get("version") != _FORMAT_VERSION:
            raise sg.CheckpointError(
                f"{path} has model format {state.get('version')!r}, not {_FORMAT_VERSION}"
            )
        try:
            kind = cls if getattr(cls, "_kind", None) == state["kind"] else Model._kinds[state["kind"]]
            usual = {name: getattr(kind, name) for name in state.get("usual", ())}
            model = kind(**state["settings"] | usual)
            model._check_settings()
            model.epochs_, model.history_ = state["epochs"], state["history"]
            model.columns_, model._trained_on = state["columns"], state["trained_on"]
            model._restore(state)
            model.network_ = model._new_network(np.random.default_rng(0))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise sg.CheckpointError(f"{path} holds a damaged model: {error!r}") from error
        if not isinstance(model, cls):
            raise sg.CheckpointError(f"{path} holds a {type(model).__name__}, not a {cls.__name__}")
        return model

    def _prepare(self, data: Any, y: ArrayLike | None) -> Dataset:
        """Choose the columns, and check every row."""
        return self._rows_to_fit(self._take_columns(data, y), y)

    def _take_columns(self, data: Any, y: ArrayLike | None) -> pd.DataFrame:
        """Set `columns_`, and return `data` as a frame."""
        self._check_settings()
        frame = self._frame(data, y)
        if not len(frame):
            raise ValueError("data has no rows")
        self._trained_on = names_of(frame)
        weights = {} if self.weight is None else {"weight": required(frame, self.weight, "weight")}
        self.columns_ = self._choose_columns(frame, y) | weights
        return frame

    def _rows_to_fit(self, frame: pd.DataFrame, y: ArrayLike | None) -> Dataset:
        return self._usable_rows(frame, y, self.columns_)

    def _rows_to_score(self, data: Any, y: ArrayLike | None, columns: Mapping[str, ColumnName]) -> Dataset:
        """Find the columns again, and check every row."""
        if foreign := [role for role in columns if role not in self._roles]:
            raise ValueError(f"{self._kind} has no {foreign[0]!r} column, only {listed(self._roles)}")
        if not len(frame := self._frame(data, y)):
            raise ValueError("data has no rows")
        return self._usable_rows(frame, y, columns)

    def _usable_rows(
        self, frame: pd.DataFrame, y: ArrayLike | None, given: Mapping[str, ColumnName]
    ) -> Dataset:
        """`_dataset` and any weights, less the rows with a bad cell if `skip_bad_rows` read the frame."""
        if "skipped_rows" not in frame.attrs:
            return self._dataset(frame, y, given) | _weights(frame, given)
        with skipping_bad_cells() as skipped:
            data = self._dataset(frame, y, given) | _weights(frame, given)
        if not skipped:
            return data
        usable = np.ones(len(frame), bool)
        usable[np.concatenate([rows for rows, _ in skipped])] = False
        if not usable.any():
            raise complain(frame, f"every row has a bad cell. {skipped[0][1]}")
        bad = frame.index[~usable]
        places = ", ".join(map(str, bad[:5])) + ", ..." * (len(bad) > 5)
        notify(
            f"skipped {len(bad):,} row(s) with a bad cell, at {bad.name or 'row'} {places}. {skipped[0][1]}"
        )
        return select_rows(data, usable) | {KEPT: np.flatnonzero(usable)}

    def _fit(self, data: Dataset, progress: bool, distributed: bool) -> None:
        self.history_: list[dict[str, float]] = []
        epochs = self.epochs or self._search(
            data, Run(self.max_epochs, "early stopping" * progress, distributed)
        )
        self._train_on_all(data, Run(epochs, "training" * progress, distributed))

    def _train_on_all(self, data: Dataset, run: Run) -> None:
        self._start(data, np.random.default_rng(self.seed))
        losses = list(self._train(data, run))
        self._forget()
        self.epochs_ = len(losses)
        self.history_ = self.history_ or [{"epoch": n, "loss": loss} for n, loss in enumerate(losses, 1)]

    def _start_validating(self, data: Dataset) -> Validation | None:
        """Start on most rows of `data`, to be scored on the others. None if those are too few."""
        rng, n_rows = np.random.default_rng(self.seed), count_rows(data)
        n_held = min(int(n_rows * self.validation_fraction), _VALIDATION_ROWS[1])
        held = hold_out(self._keys(data), n_held, rng)
        if held.sum() < _VALIDATION_ROWS[0]:
            return None
        training = select_rows(data, ~held)
        self._start(training, rng)
        try:
            scorer = self._scorer(select_rows(data, held), validating=True)
        except NothingToScoreError:
            return None

        def metrics() -> dict[str, float]:
            self._forget()
            return scorer.model()

        return Validation(training, metrics)

    def _search(self, data: Dataset, run: Run) -> int:
        """The number of epochs that does best on a validation part of `data`."""
        if (validation := self._start_validating(data)) is None:
            epochs = min(_EPOCHS_WITHOUT_VALIDATION, run.epochs)
            notify(f"too few rows to validate on; training for {epochs} epochs")
            return epochs
        self.history_, watched = self._choose_curve(validation, run)
        return int(np.argmin(watched)) + 1

    def _choose_curve(self, validation: Validation, run: Run) -> Curve:
        """The curve to take the epochs from. A model that tries several settings keeps the best here."""
        return self._curve(validation, run)

    def _best_curve(
        self, validation: Validation, run: Run, settle: Callable[[int], None], trials: int
    ) -> Curve:
        """Try the settings that `settle` makes of 0, 1, 2, ... while they gain, and keep the best."""
        curves: list[Curve] = []
        for step in range(max(trials, 1)):
            settle(step)
            self.network_ = self._new_network(np.random.default_rng(self.seed))
            curve = self._curve(validation, run)
            if curves and has_stalled([min(curves[-1].watched), min(curve.watched)], patience=1):
                break
            curves.append(curve)
        settle(len(curves) - 1)
        return curves[-1]

    def _curve(self, validation: Validation, run: Run) -> Curve:
        """Train until the validation rows gain no more."""
        (metric, sign), curve = self._watched, Curve([], [])
        with closing(self._train(validation.training, run)) as losses:
            for epoch, loss in enumerate(losses, 1):
                curve.history.append({"epoch": epoch, "loss": loss, **validation.metrics()})
                curve.watched.append(agreed(sign * curve.history[-1][metric], run.distributed))
                if has_stalled(curve.watched, self.patience):
                    break
        return curve

    def _check_settings(self) -> None:
        """Check the settings, and keep a copy that `set_params` can't put at odds with the weights."""
        settings = copy.deepcopy(self.get_params())
        for setting in (setting for setting in fields(self) if setting.init):
            name, value = setting.name, settings[setting.name]
            kind = setting.type if value is None else str(setting.type).removesuffix(" | None")
            if kind == "int":
                lowest = 0 if name == "seed" else 1
                if not isinstance(value, Integral) or value < lowest:
                    raise ValueError(f"{name} must be a whole number of at least {lowest}, got {value!r}")
            elif kind == "float" and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
                raise ValueError(f"{name} must be a finite number of at least 0, got {value!r}")
        if not 0 < self.validation_fraction < 1:
            raise ValueError(f"validation_fraction must be between 0 and 1, got {self.validation_fraction!r}")
        self._fitted_settings = {name: np.asarray(value, object).tolist() for name, value in settings.items()}

    def _check_fitted(self) -> None:
        if not hasattr(self, "epochs_"):
            raise ValueError(f"this {type(self).__name__} is not trained yet; call fit or load first")

    def _frame(self, data: Any, y: ArrayLike | None = None) -> pd.DataFrame:
        """`data` as a frame whose columns have distinct strings for names."""
        if isinstance(data, Mapping):
            data = pd.DataFrame(dict(data))
        elif isinstance(data, np.ndarray) and data.ndim == 2:
            data = pd.DataFrame(data, columns=range(1, data.shape[1] + 1))
        elif not isinstance(data, pd.DataFrame) and hasattr(data, "__arrow_c_stream__"):  # Polars, Arrow, ...
            data = as_frame(pa.table(data))
        elif not isinstance(data, pd.DataFrame):
            kind = type(data).__name__
            raise TypeError(f"data must be a data frame or a 2-D array, got {kind}; read_table reads a file")
        if len(set(names := names_of(data))) < len(names):
            raise ValueError(f"several columns are called {Counter(names).most_common(1)[0][0]!r}")
        frame = data.copy(deep=False)
        frame.columns = names
        return frame

    @abstractmethod
    def _choose_columns(self, frame: pd.DataFrame, y: ArrayLike | None) -> dict[str, str]:
        """The column of each role."""

    @abstractmethod
    def _dataset(self, frame: pd.DataFrame, y: ArrayLike | None, given: Mapping[str, ColumnName]) -> Dataset:
        """The checked inputs and targets."""

    @abstractmethod
    def _new_network(self, rng: np.random.Generator) -> Any:
        """An untrained Module that fits the ids."""

    @abstractmethod
    def _start(self, data: Dataset, rng: np.random.Generator) -> None:
        """Learn the ids of `data`, and set `network_` to a new one."""

    @abstractmethod
    def _train(self, data: Dataset, run: Run) -> Generator[float, None, None]:
        """Go on training `network_` on the `data` that it was started on, and yield each epoch's loss."""

    @abstractmethod
    def _keys(self, data: Dataset) -> np.ndarray:
        """An integer for each row, equal for rows that repeat each other and so must be held out together."""

    @abstractmethod
    def _scorer(self, data: Dataset, validating: bool, k: int = 10) -> Scorer:
        """The metrics on `data`, with lists of `k` items if they are of lists."""

    @abstractmethod
    def _state(self) -> dict[str, Any]:
        """What `_start` learnt, for a checkpoint."""

    @abstractmethod
    def _restore(self, state: dict[str, Any]) -> None:
        """The reverse of `_state`."""
