"""The figures of a run, and their file."""

from __future__ import annotations

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from bench.engines import engine_named


@dataclass(frozen=True)
class Settings:
    """How to measure; the command line's options of the same names."""

    threads: int
    rounds: int
    seconds: float
    default_malloc: bool = False
    quick: bool = False


@dataclass
class Measurement:
    """One engine on one case.

    Attributes:
        status: Why there are no figures: "missing", "unsupported", "skipped", "out of memory" or "failed".
        figures: By name, a value for each round, or a series.
        is_one_run: Whether the rounds are equal parts of one run.
        is_contended: Whether other programs, or a surplus of the engine's own threads, held up most rounds.
        difference: From the result of the case's first engine; see `agreement.difference`.
    """

    status: str = ""
    reason: str = field(default="", compare=False)
    method: str = ""
    figures: dict[str, list[float]] = field(default_factory=dict)
    is_one_run: bool = False
    is_contended: bool = False
    difference: float | None = None

    def value(self, figure: str = "seconds") -> float | None:
        """The median of the rounds, or their mean if they are one run."""
        values = self.figures.get(figure)
        return (statistics.mean if self.is_one_run else statistics.median)(values) if values else None

    @property
    def spread(self) -> float | None:
        """Half of the range of times that measure the same thing, as a fraction of their median."""
        seconds = self.figures.get("seconds", [])
        if self.is_one_run or len(seconds) < 2:
            return None
        return (max(seconds) - min(seconds)) / (2 * statistics.median(seconds))


@dataclass
class CaseResult:
    """Every engine on one case. `units` says how many ids, bytes or ops a call handles."""

    engines: dict[str, Measurement] = field(default_factory=dict)
    units: dict[str, int] = field(default_factory=dict)

    def __getitem__(self, engine: str) -> Measurement:
        return self.engines.get(engine, Measurement())

    def speedup(self, engine: str, over: str = "peer") -> float | None:
        """How many times as fast `engine` is as `over`: another engine, or else the fastest of a role."""
        rivals = [over] if over in self.engines else [e for e in self.engines if engine_named(e).role == over]
        own, others = self[engine].value(), [seconds for e in rivals if (seconds := self[e].value())]
        return min(others) / own if own and others else None


@dataclass
class Results:
    """Cases by name, all measured on one machine with the same settings."""

    machine: dict[str, Any]
    settings: Settings
    versions: dict[str, str] = field(default_factory=dict)
    cases: dict[str, CaseResult] = field(default_factory=dict)

    def __getitem__(self, case: str) -> CaseResult:
        return self.cases.get(case, CaseResult())

    def differences(self, other: Results) -> list[str]:
        """What keeps the figures of `other` out of this file."""
        own, theirs = ({**each.machine, **asdict(each.settings)} for each in (self, other))
        return [
            f"{key} is {value}, not {own.get(key)}" for key, value in theirs.items() if own.get(key) != value
        ]

    def add(self, name: str, case: CaseResult) -> None:
        """Replace a case's figures, but not by the news that it was skipped."""
        if name not in self.cases or any(each.status != "skipped" for each in case.engines.values()):
            self.cases[name] = case

    def save(self, path: Path) -> None:
        """Write JSON, with a line for each case. Reasons are left out, since tracebacks name local paths."""

        def compact(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            return {k: v for k, v in fields if k != "reason" and (v or isinstance(v, float))}

        head = {"machine": self.machine, "settings": asdict(self.settings), "versions": self.versions}
        cases = (
            f"{json.dumps(name)}: {json.dumps(asdict(case, dict_factory=compact), separators=(',', ':'))}"
            for name, case in self.cases.items()
        )
        lines = [f'"{key}": {json.dumps(value)},' for key, value in head.items()]
        unfinished = path.with_name(f"{path.name}.part")
        unfinished.write_text("\n".join(["{", *lines, '"cases": {', ",\n".join(cases), "}}\n"]))
        unfinished.replace(path)

    @classmethod
    def load(cls, path: Path) -> Results:
        """Read what `save` wrote."""
        document = json.loads(path.read_text())
        results = cls(document["machine"], Settings(**document["settings"]), document["versions"])
        for name, case in document["cases"].items():
            engines = {engine: Measurement(**fields) for engine, fields in case["engines"].items()}
            results.cases[name] = CaseResult(engines, case.get("units", {}))
        return results
