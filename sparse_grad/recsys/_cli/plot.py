"""The learning curve."""

from __future__ import annotations

from pathlib import Path

from sparse_grad.recsys import Model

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
