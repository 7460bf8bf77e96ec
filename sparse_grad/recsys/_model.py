"""What all models share: settings, early stopping, saving and loading."""

from __future__ import annotations

import copy
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike

import sparse_grad as sg

from ._cells import Column
from ._notices import listed, notify
from ._roles import ColumnName, column, names_of
from ._training import Task, agreed, has_stalled, train_epochs

Dataset: TypeAlias = dict[str, Any]
"""Checked columns of one length, each an array or `Ids`."""

Scorer: TypeAlias = Callable[[], dict[str, float]]
M = TypeVar("M", bound="Model")

_FORMAT_VERSION = 1
_VALIDATION_ROWS = (20, 200_000)  # fewer say nothing, and more add nothing
_EPOCHS_WITHOUT_VALIDATION = 10


class NothingToScoreError(ValueError):
    """No row of the data can be used for the model's metrics."""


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


@dataclass(kw_only=True, eq=False)
class Model(ABC):
    """The base of the recommender models. Settings go to the constructor, by keyword.

    With `epochs=None`, `fit` sets `validation_fraction` of its rows aside and trains on the rest until
    `patience` epochs bring no gain on them, or for `max_epochs`. Then it trains afresh on all rows, for the
    number of epochs that did best. With a number of `epochs` it only does the last. `seed` fixes the result.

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

    _kind: ClassVar[str]
    _roles: ClassVar[tuple[str, ...]]
    _watched: ClassVar[tuple[str, int]]  # the metric that stops training, and its sign as a loss
    _metrics: ClassVar[tuple[str, ...]]
    _kinds: ClassVar[dict[str, type[Model]]] = {}

    if TYPE_CHECKING:  # set by fit, and not a setting
        network_: Any = field(init=False)

    def __init_subclass__(cls) -> None:
        if "_kind" in vars(cls):
            Model._kinds[cls._kind] = cls

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The settings, by name. `deep` is for scikit-learn, and changes nothing."""
        return {setting.name: getattr(self, setting.name) for setting in fields(self)}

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
        vars(self).update(vars(model))
        return self

    def evaluate(
        self, data: Any, y: ArrayLike | None = None, *, columns: Mapping[str, ColumnName] | None = None
    ) -> dict[str, float]:
        """The model's metrics on `data`. `columns` maps roles to columns, if their names have changed."""
        self._check_fitted()
        if foreign := [role for role in columns or {} if role not in self._roles]:
            raise ValueError(f"{self._kind} has no {foreign[0]!r} column, only {listed(self._roles)}")
        if not len(frame := self._frame(data, y)):
            raise ValueError("data has no rows")
        return self._scorer(self._dataset(frame, y, columns or {}), validating=False)()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights, the ids and the settings to one checkpoint file, atomically."""
        self._check_fitted()
        state = {
            "version": _FORMAT_VERSION,
            "kind": self._kind,
            "settings": self._fitted_settings,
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
        sg.load(path, recommender=state)
        if state.get("version") != _FORMAT_VERSION:
            raise sg.CheckpointError(
                f"{path} has model format {state.get('version')!r}, not {_FORMAT_VERSION}"
            )
        try:
            kind = cls if getattr(cls, "_kind", None) == state["kind"] else Model._kinds[state["kind"]]
            model = kind(**state["settings"])
            model._check_settings()
            model.epochs_, model.history_ = state["epochs"], state["history"]
            model.columns_, model._trained_on = state["columns"], state["trained_on"]
            model._restore(state)
            model.network_ = model._new_network(np.random.default_rng(0))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise sg.CheckpointError(f"{path} holds a damaged model: {error!r}") from error
        if not isinstance(model, cls):
            raise sg.CheckpointError(f"{path} holds a {type(model).__name__}, not a {cls.__name__}")
        sg.load(path, network=model.network_)
        return model

    def _prepare(self, data: Any, y: ArrayLike | None) -> Dataset:
        """Choose the columns, and check every row."""
        self._check_settings()
        frame = self._frame(data, y)
        if not len(frame):
            raise ValueError("data has no rows")
        self._trained_on = names_of(frame)
        self.columns_ = self._choose_columns(frame, y)
        return self._dataset(frame, y, self.columns_)

    def _fit(self, data: Dataset, progress: bool, distributed: bool) -> None:
        self.history_: list[dict[str, float]] = []
        self._train_on_all(
            data, self.epochs or self._search(data, progress, distributed), progress, distributed
        )

    def _train_on_all(self, data: Dataset, epochs: int, progress: bool, distributed: bool) -> None:
        task, title = self._start(data, np.random.default_rng(self.seed)), "training" if progress else None
        losses = list(
            train_epochs(task, epochs, self.batch_size, self.seed, title=title, distributed=distributed)
        )
        self.epochs_ = epochs
        self.history_ = self.history_ or [{"epoch": n, "loss": loss} for n, loss in enumerate(losses, 1)]

    def _search(self, data: Dataset, progress: bool, distributed: bool) -> int:
        """The number of epochs that does best on a validation part of `data`."""
        rng, n_rows = np.random.default_rng(self.seed), count_rows(data)
        n_held = min(int(n_rows * self.validation_fraction), _VALIDATION_ROWS[1])
        held = np.zeros(n_rows, bool)
        held[rng.choice(n_rows, n_held, replace=False)] = True
        try:
            if n_held < _VALIDATION_ROWS[0]:
                raise NothingToScoreError
            task = self._start(select_rows(data, ~held), rng)
            score = self._scorer(select_rows(data, held), validating=True)
        except NothingToScoreError:
            epochs = min(_EPOCHS_WITHOUT_VALIDATION, self.max_epochs)
            notify(f"too few rows to validate on; training for {epochs} epochs")
            return epochs

        (metric, sign), watched = self._watched, []
        title = "early stopping" if progress else None
        run = train_epochs(
            task, self.max_epochs, self.batch_size, self.seed, title=title, distributed=distributed
        )
        with closing(run):
            for epoch, loss in enumerate(run, 1):
                self.history_.append({"epoch": epoch, "loss": loss, **score()})
                watched.append(agreed(sign * self.history_[-1][metric], distributed))
                if has_stalled(watched, self.patience):
                    break
        return int(np.argmin(watched)) + 1

    def _check_settings(self) -> None:
        """Check the settings, and keep a copy that `set_params` can't put at odds with the weights."""
        settings = copy.deepcopy(self.get_params())
        for setting in fields(self):
            name, value = setting.name, settings[setting.name]
            if setting.type == "int" or (setting.type == "int | None" and value is not None):
                lowest = 0 if name == "seed" else 1
                if not isinstance(value, Integral) or value < lowest:
                    raise ValueError(f"{name} must be a whole number of at least {lowest}, got {value!r}")
            elif setting.type == "float" and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
                raise ValueError(f"{name} must be a finite number of at least 0, got {value!r}")
        if not 0 < self.validation_fraction < 1:
            raise ValueError(f"validation_fraction must be between 0 and 1, got {self.validation_fraction!r}")
        self._fitted_settings = {name: np.asarray(value, object).tolist() for name, value in settings.items()}

    def _check_fitted(self) -> None:
        if not hasattr(self, "epochs_"):
            raise ValueError(f"this {type(self).__name__} is not trained yet; call fit or load first")

    def _frame(self, data: Any, y: ArrayLike | None = None) -> pd.DataFrame:
        if isinstance(data, Mapping):
            return pd.DataFrame(dict(data))
        if isinstance(data, np.ndarray) and data.ndim == 2:
            return pd.DataFrame(data, columns=range(1, data.shape[1] + 1))
        if not isinstance(data, pd.DataFrame) and hasattr(data, "__arrow_c_stream__"):  # Polars, Arrow, ...
            return pa.table(data).to_pandas(types_mapper=pd.ArrowDtype)
        if not isinstance(data, pd.DataFrame):
            kind = type(data).__name__
            raise TypeError(f"data must be a data frame or a 2-D array, got {kind}; read_table reads a file")
        if len(set(names := names_of(data))) < len(names):
            raise ValueError(f"several columns are called {max(names, key=names.count)!r}")
        return data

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
    def _start(self, data: Dataset, rng: np.random.Generator) -> Task:
        """Learn the ids of `data`, and set `network_` to a new one."""

    @abstractmethod
    def _scorer(self, data: Dataset, validating: bool) -> Scorer:
        """A function that gives the metrics on `data` for the weights as they are at the time."""

    @abstractmethod
    def _state(self) -> dict[str, Any]:
        """What `_start` learnt, for a checkpoint."""

    @abstractmethod
    def _restore(self, state: dict[str, Any]) -> None:
        """The reverse of `_state`."""
