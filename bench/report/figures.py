"""Figures for the manual's sentences. A page calls these by name; see `pages`.

`term` selects cases as on the command line. `over` is an engine or a role, as in `CaseResult.speedup`.
"""

import statistics

from bench.cases import select
from bench.harness.results import Results
from bench.report import text


def names(results: Results, term: str) -> list[str]:
    """The selected cases, in the catalogue's order."""
    return [case.name for case in select(term.split(","), results.machine["cores"])]


def _speedups(results: Results, term: str, engine: str, over: str) -> list[float]:
    return [ratio for name in names(results, term) if (ratio := results[name].speedup(engine, over))]


def speedup(results: Results, term: str, engine: str, over: str = "peer") -> str:
    """The geometric mean of the cases' speed-ups."""
    ratios = _speedups(results, term, engine, over)
    return text.times(statistics.geometric_mean(ratios)) if ratios else ""


def speedup_range(results: Results, term: str, engine: str, over: str = "peer") -> str:
    """The least and the greatest of them."""
    ratios = _speedups(results, term, engine, over)
    return f"{text.times(min(ratios))} to {text.times(max(ratios))}" if ratios else ""


def value(results: Results, case: str, engine: str, figure: str = "seconds") -> str:
    """A figure of one engine on one case."""
    return text.quantity(figure, results[case][engine].value(figure))


def value_range(results: Results, case: str, engine: str, figure: str = "seconds") -> str:
    """The least and the greatest of its rounds."""
    values = results[case][engine].figures.get(figure)
    return " to ".join(text.quantity(figure, end(values)) for end in (min, max)) if values else ""


def in_round(results: Results, number: str, case: str, engine: str, figure: str) -> str:
    """Its value in one round; -1 is the last."""
    values = results[case][engine].figures.get(figure)
    return text.quantity(figure, values[int(number)]) if values else ""


def difference(results: Results, case: str, engine: str) -> str:
    """How far the engine's result was from the first engine's."""
    found = results[case][engine].difference
    return "" if found is None else f"{found:.0e}"


def ratio(results: Results, case: str, engine: str, other_case: str, other_engine: str) -> str:
    """The time of one engine and case over that of another."""
    own, other = results[case][engine].value(), results[other_case][other_engine].value()
    return text.times(own / other) if own and other else ""


def machine(results: Results) -> str:
    """The processor, and a warning if the figures mean nothing."""
    warning = ", **at toy sizes, which measure nothing**" if results.settings.quick else ""
    return f"{results.machine['cores']} cores of an {results.machine['cpu']}{warning}"


def host(results: Results) -> str:
    """The processor and the software of a suite that is recorded apart."""
    return f"{machine(results)}; {software(results)}" if results.cases else ""


def gpu(results: Results) -> str:
    """The GPU, its host and its software."""
    name = results.machine.get("gpu")
    return f"{name}, with {host(results)}" if name else ""


def setting(results: Results, name: str) -> str:
    """One of the run's settings."""
    return str(getattr(results.settings, name))


def software(results: Results) -> str:
    """The rest of the machine's description, and the engines' versions."""
    facts = [
        f"{key} {results.machine[key]}" for key in ("system", "L3", "huge pages") if results.machine.get(key)
    ]
    versions = set(results.versions.values())
    distinct = [
        version for version in versions if not any(version in other for other in versions - {version})
    ]
    return "; ".join([*facts, *sorted(distinct, key=str.lower)])
