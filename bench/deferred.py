"""Time deferred optimizers beside the lazy step and the dense one, and draw their loss curves.

    python -m bench.deferred steps      BPR on 1,000,000 users and 200,000 items, four optimizers
    python -m bench.deferred rows       the same from 100,000 to 10,000,000 users
    python -m bench.deferred history    time and memory over a million steps
    python -m bench.deferred curve ratings.csv --chart deferred.png

A time is the mean of a whole run from its first step, with the final flush. The engines take turns, 50 steps
at a time. Sweeps cost the same at every step, so they take fewer.
"""

import argparse
import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import sparse_grad as sg
from bench.data import fill_table, random_ids
from rowtensor import RowTensor

WIDTH, BATCH, TURN = 64, 2048, 50
OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "Adam": ("Adam", {}),
    "AdamW, decay 0.01": ("AdamW", {"weight_decay": 0.01}),
    "momentum 0.9, decay 1e-4": ("SGD", {"momentum": 0.9, "weight_decay": 1e-4}),
    "Adam, coupled decay 1e-6": ("Adam", {"weight_decay": 1e-6}),
}
MODES: dict[str, dict[str, bool]] = {"lazy": {"lazy": True}, "deferred": {}, "dense": {"deferred": False}}

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]  # users, positives, negatives
Engine = tuple[Callable[[Batch], Any], Callable[[], Any]]  # a step, and what ends a run


def batches(users: int, items: int, count: int) -> list[Batch]:
    """All differ: were they to rotate, no row would ever have far to catch up."""
    rng, size = np.random.default_rng(0), count * BATCH
    columns = (
        random_ids(rng, users, size, 0.7),
        random_ids(rng, items, size, 1.05),
        rng.integers(items, size=size),
    )
    return list(zip(*(column.reshape(count, BATCH) for column in columns), strict=True))


def table(rows: int) -> np.ndarray:
    return fill_table(sg.nn.Embedding(rows, WIDTH, init=0).weight.data)


def ours(tables: list[np.ndarray], name: str, settings: dict[str, Any]) -> Engine:
    users, items = map(sg.nn.Embedding.from_weight, tables)
    tables.clear()  # while anyone else holds them, the default would not defer
    optimizer = getattr(sg.optim, name)([users, items], **settings)
    # The first touch of the state's pages can take seconds, which would drown what is compared.
    # Going through `optimizer.state` would tell it that the state may no longer be zero.
    for state in optimizer._states:
        for array in state.arrays.values():
            array.fill(0)

    def loss(user: np.ndarray, positive: np.ndarray, negative: np.ndarray) -> Any:
        margins = (users(user) * (items(positive) - items(negative))).sum(1)
        return np.mean(np.logaddexp(0, -margins))

    gradient = sg.value_and_grad(loss, wrt=optimizer.params)

    def step(batch: Batch) -> float:
        value, grads = gradient(*batch)
        optimizer.step(grads)
        return value

    return step, optimizer.flush


def fused_pytorch(tables: list[np.ndarray], name: str, settings: dict[str, Any]) -> Engine:
    """The optimizer's step alone, on gradients that are there already: a bound on any PyTorch loop."""
    import torch

    params = [torch.nn.Parameter(torch.from_numpy(array)) for array in tables]
    for param in params:
        param.grad = torch.from_numpy(table(len(param)))
    optimizer = getattr(torch.optim, name)(params, fused=True, **settings)
    optimizer.step()
    return lambda batch: optimizer.step(), lambda: None


def milliseconds(engines: dict[str, Engine], data: list[Batch]) -> dict[str, float]:
    seconds, steps = dict.fromkeys(engines, 0.0), dict.fromkeys(engines, 0)
    for start in range(0, len(data), TURN):
        for name, (step, finish) in engines.items():
            turn = data[start : start + (TURN if name in ("lazy", "deferred") else 1)]
            began = time.perf_counter()
            for batch in turn:
                step(batch)
            if start + TURN >= len(data):
                finish()
            seconds[name] += time.perf_counter() - began
            steps[name] += len(turn)
    return {name: 1000 * seconds[name] / steps[name] for name in engines}


def compared(label: str, users: int, items: int, steps: int, engines: list[str]) -> str:
    name, settings = OPTIMIZERS[label]
    built = {
        engine: (ours if engine in MODES else fused_pytorch)(
            [table(users), table(items)], name, settings | MODES.get(engine, {})
        )
        for engine in engines
    }
    times = milliseconds(built, batches(users, items, steps))
    cells = ", ".join(f"{engine} {value:.2f} ms" for engine, value in times.items())
    return f"{label}, {users:,} users: {cells}; deferred over lazy {times['deferred'] / times['lazy']:.2f}"


def history(steps: int) -> Iterator[str]:
    rows = 100_000
    optimizer = sg.optim.AdamW(sg.Parameter(table(rows)))
    rng, values = np.random.default_rng(0), np.ones((4, WIDTH), np.float32)
    for part in range(1, 6):
        began = time.perf_counter()
        for ids in rng.integers(rows, size=(steps // 5, 4)):
            optimizer.step(RowTensor(ids, values, (rows, WIDTH)))
        each, peak = (
            (time.perf_counter() - began) / (steps // 5),
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        )
        yield f"to step {part * steps // 5:,}: {each * 1e6:.0f} µs a step, peak memory {peak / 1024:.0f} MiB"


def curve(ratings: Path, steps: int, chart: Path | None) -> Iterator[str]:
    """Train on a MovieLens ratings.csv, or on Gowalla's train.txt, where a line is a user and their items."""
    if ratings.suffix == ".csv":
        pairs = np.loadtxt(ratings, np.int64, delimiter=",", skiprows=1, usecols=(0, 1))
    else:
        lines = (
            list(map(int, line.split())) for line in np.lib.npyio.DataSource(None).open(str(ratings), "rt")
        )
        pairs = np.array([(line[0], item) for line in lines for item in line[1:]])
    (users, user), (items, item) = (np.unique(column, return_inverse=True) for column in pairs.T)
    rng = np.random.default_rng(0)
    drawn = rng.integers(len(pairs), size=(steps, 512))
    data = [(user[rows], item[rows], rng.integers(len(items), size=512)) for rows in drawn]
    losses, seconds = {}, {}
    for mode in ("dense", "deferred", "lazy"):
        tables = [sg.nn.Embedding(len(ids), WIDTH, seed=len(ids)).weight.data for ids in (users, items)]
        step, finish = ours(tables, "Adam", {"lr": 1e-3, **MODES[mode]})
        began = time.perf_counter()
        losses[mode] = np.array([step(batch) for batch in data])
        finish()
        seconds[mode] = time.perf_counter() - began
        gap = np.abs(losses[mode] - losses["dense"]).max()
        last = losses[mode][-TURN:].mean()
        yield f"{mode}: {seconds[mode]:.1f} s, last loss {last:.4f}, at most {gap:.1e} from dense"
    if chart:
        draw(losses, seconds, chart)


def draw(losses: dict[str, np.ndarray], seconds: dict[str, float], chart: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.4), dpi=130, layout="constrained")
    axes = figure.subplots()
    styles = {
        "dense": ("deferred=False", "0.75", 6),
        "deferred": ("the default", "C0", 1.5),
        "lazy": ("lazy=True", "C1", 1.5),
    }
    for mode, (label, color, width) in styles.items():
        means = losses[mode].reshape(-1, TURN).mean(axis=1)
        middles = (np.arange(len(means)) + 0.5) * TURN
        axes.plot(middles, means, color=color, linewidth=width, label=f"{label}: {seconds[mode]:.1f} s")
    axes.set(xlabel="step of Adam", ylabel=f"BPR loss, mean of {TURN} steps", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(chart)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.deferred", None, __doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["steps", "rows", "history", "curve"])
    parser.add_argument("ratings", nargs="?", type=Path, help="for curve")
    parser.add_argument("--chart", type=Path, help="for curve")
    parser.add_argument("--only", default="", help="the optimizers whose label has this text")
    parser.add_argument("--quick", action="store_true", help="tiny sizes: checks this script only")
    options = parser.parse_args()
    if options.what == "curve" and options.ratings is None:
        parser.error("curve needs a file of ratings")
    shrink = 100 if options.quick else 1
    labels, steps = [label for label in OPTIMIZERS if options.only in label], 1000 // shrink
    lines = {
        "steps": (
            compared(label, 1_000_000 // shrink, 200_000 // shrink, steps, [*MODES, "PyTorch's fused step"])
            for label in labels
        ),
        "rows": (
            compared(label, users // shrink, 200_000 // shrink, steps, ["lazy", "deferred"])
            for label in labels
            if "coupled" not in label
            for users in (100_000, 1_000_000, 10_000_000)
        ),
        "history": history(1_000_000 // shrink),
        "curve": curve(options.ratings, 4 * 1000 // (10 if options.quick else 1), options.chart),
    }
    for line in lines[options.what]:
        print(line, flush=True)


if __name__ == "__main__":
    main()
