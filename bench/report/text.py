"""Figures as text, and the lines of a run in the terminal."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from bench.engines import OTHER
from bench.harness.results import CaseResult, Measurement, Results

_LINE = "{:<32} {:<18} {:>14} {:>8}  {}"
HEADER = _LINE.format("case", "engine", "time", "speed-up", "").rstrip()


def _digits(value: float) -> str:
    """Three significant digits, or all of those before the point."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def duration(seconds: float) -> str:
    """Three significant digits, in the unit that suits them."""
    rounded = float(f"{seconds:.3g}")
    units = (1.0, "s"), (1e-3, "ms"), (1e-6, "µs")
    scale, unit = next(((scale, unit) for scale, unit in units if rounded >= scale), (1e-9, "ns"))
    return f"{_digits(rounded / scale)} {unit}"


def times(ratio: float | None) -> str:
    """A ratio, or nothing if there is none."""
    if ratio is None:
        return ""
    return f"{ratio:.{2 if ratio < 2 else 1 if ratio < 10 else 0}f}\N{MULTIPLICATION SIGN}"


def quantity(figure: str, value: float | None) -> str:
    """A figure's value, in the unit that its name calls for."""
    if value is None:
        return ""
    if figure.endswith("seconds"):
        return duration(value)
    if figure.endswith("tables"):
        return f"{value:.0f}"
    if figure.endswith("log loss"):
        return f"{value:.4f}"
    if figure.startswith("same"):
        return "yes" if value else "NO"
    if figure.endswith("bytes"):
        return f"{_digits(value / 1e6) if value >= 1e6 else round(value / 1e6, 1)} MB"
    return f"{value:.3f}" if abs(value) < 10 else _digits(value)


def time_of(measurement: Measurement) -> str:
    """The time, with its spread if it has one."""
    spread = "" if measurement.spread is None else f" ±{measurement.spread:.0%}"
    return quantity("seconds", measurement.value()) + spread


def _over_other(case: CaseResult, engine: str) -> float | None:
    """The engine's time over its twin's."""
    return case.speedup(engine + OTHER, over=engine)


def _notes(case: CaseResult, engine: str) -> Iterator[str]:
    measurement = case[engine]
    if ratio := _over_other(case, engine):
        yield f"{ratio:.3f} OF THE OTHER'S TIME"
    for figure in measurement.figures:
        if figure != "seconds":
            yield f"{figure} {quantity(figure, measurement.value(figure))}"
    if seconds := measurement.value():
        for unit, count in case.units.items():
            yield (
                f"{count / seconds / 1e9:.1f} GB/s"
                if unit == "byte"
                else f"{duration(seconds / count)}/{unit}"
            )
    if measurement.difference is not None:
        yield f"differs {measurement.difference:.0e}"
    yield from filter(None, [measurement.method, "CONTENDED" * measurement.is_contended])


def case_lines(name: str, case: CaseResult) -> Iterator[str]:
    """A line for each engine, under `HEADER`."""
    for engine, measurement in case.engines.items():
        if measurement.status:
            yield f"{name:<32} {engine:<18} {measurement.status}: {measurement.reason}"
        else:
            speedup, notes = times(case.speedup(engine)), ", ".join(_notes(case, engine))
            yield _LINE.format(name, engine, time_of(measurement), speedup, notes).rstrip()
        name = ""


def comparison_lines(results: Results) -> Iterator[str]:
    """For each suite, the geometric mean of our times over the other checkout's, in all and by engine."""
    suites: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name, case in results.cases.items():
        for engine in case.engines:
            if ratio := _over_other(case, engine):
                for group in ("all", engine):
                    suites[name.split("/")[0]][group].append(ratio)
    for suite, groups in suites.items():
        means = (
            f"{group} {statistics.geometric_mean(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"
            for group, ratios in groups.items()
        )
        yield f"{suite:<12} {', '.join(means)}"
