"""Results as text: lines for the terminal, and Markdown tables for the manual."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from bench.results import CaseResult, Results, Timing, geometric_means

_LINE = "{:<32} {:<10} {:>9} {:>6} {:>8} {:>8} {:>8} {:>7}  {}"
HEADER = _LINE.format("case", "engine", "median", "spread", "speed-up", "÷ limit", "peak MB", "differs", "")


def duration(seconds: float) -> str:
    """Three significant digits, in the unit that suits them."""
    rounded = float(f"{seconds:.3g}")
    scale, unit = next(
        ((s, u) for s, u in ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs")) if rounded >= s), (1e-9, "ns")
    )
    return f"{rounded / scale:#.3g}".rstrip(".") + f" {unit}"


def times(ratio: float | None) -> str:
    """A ratio, or nothing if there is none."""
    return "" if ratio is None else f"{ratio:.2f}\N{MULTIPLICATION SIGN}"


def _megabytes(timing: Timing) -> str:
    return "" if timing.peak_bytes is None else f"{timing.peak_bytes / 1e6:.0f}"


def _rates(case: CaseResult, timing: Timing) -> list[str]:
    return [
        f"{count / timing.median / 1e9:.1f} GB/s"
        if unit == "byte"
        else f"{duration(timing.median / count)}/{unit}"
        for unit, count in case.units.items()
    ]


def _over_limit(case: CaseResult, engine: str) -> str:
    limit = next((name for name, timing in case.timings.items() if timing.role == "limit"), "limit")
    return times(case.speedup(limit, engine)) if case.timings[engine].role == "ours" else ""


def case_lines(case: CaseResult) -> Iterator[str]:
    """A line for each engine, under `HEADER`."""
    for number, (engine, timing) in enumerate(case.timings.items()):
        name = "" if number else case.name
        if not timing.rounds:
            yield f"{name:<32} {engine:<10} {timing.status}: {timing.reason}"
            continue
        yield _LINE.format(
            name,
            engine,
            duration(timing.median),
            f"±{timing.spread:.0%}",
            times(case.speedup(engine)),
            _over_limit(case, engine),
            _megabytes(timing),
            "" if timing.difference is None else f"{timing.difference:.0e}",
            ", ".join(filter(None, [*_rates(case, timing), timing.method, "CONTENDED" * timing.contended])),
        ).rstrip()


def _table(rows: Sequence[dict[str, str]]) -> str:
    """A Markdown table of the columns that have any text."""
    titles = dict.fromkeys(title for row in rows for title in row)
    widths = {t: max(3, len(t), *(len(row.get(t, "")) for row in rows)) for t in titles}
    widths = {title: width for title, width in widths.items() if any(row.get(title) for row in rows)}
    lines = [{t: t for t in widths}, {t: "-" * width for t, width in widths.items()}, *rows]
    return "\n".join(
        "| " + " | ".join(line.get(title, "").ljust(width) for title, width in widths.items()) + " |"
        for line in lines
    )


def _means_table(cases: list[CaseResult]) -> str:
    rows: dict[str, dict[str, str]] = {}
    for mean in geometric_means(cases):
        partial = f", {mean.cases} of {mean.expected}" if mean.cases < mean.expected else ""
        row = rows.setdefault(mean.title, {"geometric mean (worst case)": mean.title})
        row[mean.optimizer] = f"{times(mean.mean)} ({times(mean.worst)}{partial})"
    return _table(list(rows.values())) if rows else ""


def _facts(facts: Iterable[tuple[str, object]]) -> str:
    return "; ".join(f"{name}: {value}" for name, value in facts if value != "") + "."


def summary(results: Results) -> str:
    """The geometric means, the machine, the settings and the versions."""
    facts = (_facts(part.items()) for part in (results.machine, results.settings, results.versions))
    return "\n\n".join(filter(None, [_means_table(results.cases), "\n".join(facts)]))


def _case_row(case: CaseResult, engines: Iterable[str]) -> dict[str, str]:
    row = {"case": case.name.partition("/")[2]}
    for engine in engines:
        timing = case.timings.get(engine, Timing("", status=""))
        row[engine] = timing.status
        if timing.rounds:
            row[engine] = (
                f"{duration(timing.median)} ±{timing.spread:.0%}" + " (contended)" * timing.contended
            )
    ours = [engine for engine, timing in case.timed.items() if timing.role == "ours"]
    row |= {f"{engine}: speed-up": times(case.speedup(engine)) for engine in ours}
    if ours:
        row["÷ limit"] = _over_limit(case, ours[0])
        row["rate"] = ", ".join(_rates(case, case.timed[ours[0]])) if case.suite != "steps" else ""
    row["peak MB"] = " / ".join((e in case.timed and _megabytes(case.timed[e])) or "-" for e in engines)
    return row


def markdown(results: Results) -> str:
    """A table for each suite, with a row for each case, and the summary."""
    sections = []
    for suite, group in groupby(results.cases, lambda case: case.suite):
        cases = list(group)
        engines = dict.fromkeys(engine for case in cases for engine in case.timings)
        sections.append(f"### {suite}\n\n{_table([_case_row(case, engines) for case in cases])}")
    return "\n\n".join([*sections, summary(results)]) + "\n"
