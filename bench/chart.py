"""Results as a picture: a panel of bars for each case, or a curve for each sweep."""

import math
from itertools import groupby
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch

from bench.engines import ENGINES
from bench.results import CaseResult, Results
from bench.tables import duration, times

_OPTIMIZERS = {"sgd": "SGD", "adagrad": "Adagrad", "rowwise": "row-wise Adagrad", "adam": "Adam"}
_ROLES = ("ours", "peer", "limit")
_LAYOUT = ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.07)
_INK = "#24292f"
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.color": _INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.hashsalt": "bench",
}


def _bars(axes: Axes, case: CaseResult, slots: int) -> None:
    timed = sorted(case.timed.items(), key=lambda item: _ROLES.index(item[1].role))
    longest = max(timing.median for _, timing in timed)
    for slot, (engine, timing) in enumerate(timed):
        axes.barh(slot, timing.median, 0.8, color=ENGINES[engine].colour)
        speedup = case.speedup(engine) if timing.role == "ours" else None
        label = duration(timing.median) + (f"   {times(speedup)}" if speedup else "")
        weight = "bold" if engine == "ours" else "normal"
        axes.text(timing.median + 0.025 * longest, slot, label, va="center", size=8, weight=weight)
    workload, _, optimizer = case.name.partition("/")[2].partition("/")
    title = f"{workload}, {_OPTIMIZERS[optimizer]}" if optimizer else workload
    axes.set_title(title, loc="left", size=9, pad=3)
    axes.set(xlim=(0, 1.5 * longest), ylim=(slots - 0.4, -0.6), xticks=[], yticks=[])
    axes.spines["bottom"].set_visible(False)
    axes.spines["left"].set_color("#afb8c1")


def _curves(axes: Axes, cases: list[CaseResult]) -> None:
    for engine in dict.fromkeys(engine for case in cases for engine in case.timed):
        rates = [
            c.units["byte"] / c.timed[engine].median / 1e9 if engine in c.timed else math.nan for c in cases
        ]
        axes.plot(rates, "o-", markersize=3, color=ENGINES[engine].colour)
    labels = [case.name.split("/")[2] for case in cases]
    axes.set_xticks(range(len(cases)), labels, rotation=90 if len("".join(labels)) > 32 else 0, size=7)
    axes.set_title(cases[0].name.split("/")[1], loc="left", size=9)
    axes.set(ylabel="GB/s", ylim=(0, 1.1 * axes.get_ylim()[1]))


def draw(results: Results, path: Path) -> None:
    """Draw the first suite of `results`, in the format that the suffix of `path` names."""
    timed = [case for case in results.cases if case.timed]
    if not timed:
        raise ValueError("nothing was timed, so there is no chart to draw")
    cases = [case for case in timed if case.suite == timed[0].suite]
    sweeping = cases[0].suite == "sweeps"
    panels = [
        list(group) for _, group in groupby(cases, lambda c: c.name.split("/")[1] if sweeping else c.name)
    ]
    columns = min(len(panels), 3 if sweeping else 4)
    rows = math.ceil(len(panels) / columns)
    engines = [engine for engine in ENGINES if any(engine in case.timed for case in cases)]
    heading = (
        "Bytes that a step must move, per second (higher is better)"
        if sweeping
        else "Time per step (shorter is better), and speed-up over the fastest peer"
    )
    caveat = ", toy sizes" if results.settings.get("quick") else ""
    with matplotlib.rc_context(_STYLE):
        figure = Figure((10, 0.9 + rows * (2.6 if sweeping else 1.2)), dpi=160, layout=_LAYOUT)
        for number, panel in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, number)
            if sweeping:
                _curves(axes, panel)
            else:
                _bars(axes, panel[0], max(len(case.timed) for case in cases))
        figure.suptitle(f"{heading}\n{results.machine['cpu']}, threads: {cases[0].threads}{caveat}", size=11)
        handles = [Patch(color=ENGINES[engine].colour, label=ENGINES[engine].title) for engine in engines]
        figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
        figure.savefig(path, facecolor="white")
