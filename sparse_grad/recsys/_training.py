"""The training loop that all models share."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

import sparse_grad as sg
from sparse_grad import distributed as dist

from ._notices import option

_MIN_STEPS = 16  # a small data set still needs some updates in each epoch
_BAR = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"  # with tqdm's counts, 80 columns leave no room for it


class DivergedError(ValueError):
    """The gradient is no longer finite. All ranks raise this in the same step."""


class Task(NamedTuple):
    """What a model trains on. `batch(rows, rng)` gives the arguments of `loss` for some of the `n_rows`."""

    loss: Callable[..., Any]
    optimizer: sg.optim.Optimizer
    batch: Callable[[np.ndarray, np.random.Generator], tuple[np.ndarray, ...]]
    n_rows: int


def train_epochs(
    task: Task, epochs: int, batch_size: int, seed: int, *, title: str | None, distributed: bool
) -> Generator[float, None, None]:
    """Yield each epoch's mean loss. With a `title`, a terminal shows a progress bar.

    Distributed ranks shuffle alike and take a slice of each batch, so the batches are those of one process.
    """
    rank, ranks = (dist.rank(), dist.size()) if distributed else (0, 1)
    step = sg.TrainStep(task.loss, task.optimizer, reducer=dist.GradReducer() if ranks > 1 else None)
    shuffler, sampler = np.random.default_rng(seed), np.random.default_rng([seed, 1 + rank])
    steps = min(max(-(-task.n_rows // batch_size), _MIN_STEPS), task.n_rows)
    hidden = True if title is None or rank else None  # None: tqdm asks whether it writes to a terminal
    with tqdm(desc=title, total=epochs * steps, bar_format=_BAR, leave=False, disable=hidden) as bar:
        for epoch in range(1, epochs + 1):
            total = 0.0
            for rows in np.array_split(shuffler.permutation(task.n_rows), steps):
                mine = rows[len(rows) * rank // ranks : len(rows) * (rank + 1) // ranks]
                with np.errstate(over="ignore", invalid="ignore"):
                    result = step(*task.batch(mine, sampler))
                if result.skipped:
                    raise DivergedError(f"training diverged in epoch {epoch}; try a lower {option('lr')}")
                total += float(result.loss)
                bar.update()
            bar.set_postfix(epoch=epoch, loss=total / steps, refresh=False)
            yield total / steps


def has_stalled(losses: list[float], patience: int, tolerance: float = 1e-3) -> bool:
    """Whether the last `patience` losses together gained less than `tolerance`, relative, on those before."""
    if len(losses) <= patience:
        return False
    before = min(losses[:-patience])
    return not min(losses[-patience:]) < before - tolerance * abs(before)


def agreed(value: float, distributed: bool) -> float:
    """Rank 0's `value`. BLAS may round differently on another machine, yet all ranks must stop together."""
    return float(dist.broadcast(np.array([value]))[0]) if distributed else value
