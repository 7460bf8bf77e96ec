"""The curves of training."""

from __future__ import annotations

from pathlib import Path

from sparse_grad.recsys import Model, RunningScores

from .._extra import require


def check_plot_path(path: str) -> None:
    """Raise unless matplotlib is there and can write such a file."""
    require("matplotlib", "recsys")
    from matplotlib.backend_bases import FigureCanvasBase

    formats = sorted(FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"})  # that needs TeX
    if Path(path).suffix[1:].lower() not in formats:
        raise ValueError(f"--plot {path} must end in one of .{', .'.join(formats)}")


def plot_history(model: Model, path: str) -> None:
    """Draw the training loss and each validation metric by epoch, and mark the epoch that was chosen."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    epochs = [entry["epoch"] for entry in model.history_]
    names = [name for name in model.history_[0] if name != "epoch"]
    figure = Figure(figsize=(4.2 * len(names), 3.4), dpi=150, layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        axes.plot(epochs, [entry[name] for entry in model.history_], marker=".")
        axes.set(
            xlabel="epoch", title="training loss, with penalties" if name == "loss" else f"validation {name}"
        )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        if name != "loss":
            axes.axvline(model.epochs_, color="grey", linestyle="--", label=f"chosen: epoch {model.epochs_}")
            axes.legend()
    figure.savefig(path)


def plot_online(scores: RunningScores, path: str) -> None:
    """Draw the running loss beside the baseline's, and the click rate against the prediction."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.8, 3.6), dpi=150, layout="constrained")
    (loss, calibration), curve, groups = figure.subplots(1, 2), scores.curve(), scores.calibration()
    curve = curve[curve["rows"] >= scores.rows / 100]  # the first losses would dwarf all later change
    loss.plot("rows", "logloss", data=curve, label="all rows so far")
    loss.plot("rows", "recent", ".", data=curve, label="the latest rows", markersize=3)
    loss.plot("rows", "baseline", "--", data=curve, label="baseline: the click rate", color="grey")
    loss.set(xlabel="rows", xscale="log", title="log loss on rows before they are learned")
    ends = 0, 1.1 * groups[["mean_prediction", "click_rate"]].to_numpy().max()
    calibration.plot("mean_prediction", "click_rate", "o-", data=groups, label="rows in ten equal groups")
    calibration.plot(ends, ends, "--", color="grey", label="perfect")
    calibration.set(xlabel="mean prediction", ylabel="click rate", title="calibration")
    for axes in (loss, calibration):
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path)
