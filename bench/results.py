"""The figures of a run, what follows from them, and their JSON form."""

from __future__ import annotations

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from bench.cases import LARGE_STEPS, STEPS
from bench.models import DENSE_HEAVY, LOOKUP_HEAVY
from bench.workloads import OPTIMIZERS


@dataclass
class Timing:
    """One engine on one case.

    Attributes:
        rounds: Each round's seconds per call.
        queued: The share of each round that the engine's threads spent waiting for a core.
        difference: From the result of the case's first engine; see `agreement.difference`.
    """

    role: str
    status: str = "ok"
    reason: str = ""
    method: str = ""
    rounds: list[float] = field(default_factory=list)
    queued: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    difference: float | None = None

    @property
    def median(self) -> float:
        """The median of the rounds."""
        return statistics.median(self.rounds)

    @property
    def spread(self) -> float:
        """Half of the range of the rounds, as a fraction of the median."""
        return (max(self.rounds) - min(self.rounds)) / (2 * self.median)

    @property
    def contended(self) -> bool:
        """Whether other programs, or a surplus of the engine's own threads, held up most rounds."""
        return statistics.median(self.queued) > 0.1


@dataclass
class CaseResult:
    """Every engine on one case."""

    name: str
    threads: int
    workload: dict[str, Any]
    units: dict[str, int] = field(default_factory=dict)
    timings: dict[str, Timing] = field(default_factory=dict)

    @property
    def suite(self) -> str:
        """The first part of the name."""
        return self.name.split("/")[0]

    @property
    def timed(self) -> dict[str, Timing]:
        """The engines that have a figure."""
        return {name: timing for name, timing in self.timings.items() if timing.rounds}

    def speedup(self, engine: str, over: str | None = None) -> float | None:
        """How many times faster `engine` is than `over`, by default than the fastest peer."""
        timed = self.timed
        others = [t.median for name, t in timed.items() if (name == over if over else t.role == "peer")]
        return min(others) / timed[engine].median if others and engine in timed else None


@dataclass
class Mean:
    """A geometric mean of ratios over `cases` of the `expected` number, and the least favourable ratio."""

    title: str
    optimizer: str
    mean: float
    worst: float
    worst_case: str
    cases: int
    expected: int


def geometric_means(cases: list[CaseResult]) -> list[Mean]:
    """For each optimizer, the means over workloads that sum up the step suites."""
    variants = {case.name.split("/")[1] for case in cases if case.suite == "variants"}
    by_name = {case.name: case for case in cases}
    means = []
    for title, suite, workloads, engine, over, worst in (
        ("Speed-up over the fastest peer, all workloads", "steps", STEPS, "ours", None, min),
        ("Time as a multiple of the limit, large workloads", "steps", LARGE_STEPS, "limit", "ours", max),
        ("Drop-ins' speed-up over PyTorch, large workloads", "steps", LARGE_STEPS, "drop-in", "pytorch", min),
        ("Speed-up over the fastest peer, variants", "variants", variants, "ours", None, min),
        (
            "Fused steps as a multiple of the floor",
            "models",
            LOOKUP_HEAVY | DENSE_HEAVY,
            "floor",
            "fused",
            max,
        ),
        ("Fused speed-up over PyTorch, lookup-heavy", "models", LOOKUP_HEAVY, "fused", "pytorch", min),
        ("Fused speed-up over PyTorch, dense-heavy", "models", DENSE_HEAVY, "fused", "pytorch", min),
    ):
        for optimizer in OPTIMIZERS:
            found = {name: by_name.get(f"{suite}/{name}/{optimizer}") for name in workloads}
            ratios = [(r, name) for name, case in found.items() if case and (r := case.speedup(engine, over))]
            if ratios:
                mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
                means.append(Mean(title, optimizer, mean, *worst(ratios), len(ratios), len(workloads)))
    return means


@dataclass
class Results:
    """A whole run."""

    machine: dict[str, Any]
    settings: dict[str, Any]
    versions: dict[str, str] = field(default_factory=dict)
    cases: list[CaseResult] = field(default_factory=list)

    def save(self, path: Path) -> None:
        """Write JSON: the measurements, and under `summary` what is derived from them."""
        document = asdict(self)
        for case, written in zip(self.cases, document["cases"], strict=True):
            written["summary"] = {
                name: {"median": timing.median, "spread": timing.spread, "speedup": case.speedup(name)}
                for name, timing in case.timed.items()
            }
        document["summary"] = [asdict(mean) for mean in geometric_means(self.cases)]
        path.write_text(json.dumps(document, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Results:
        """Read what `save` wrote."""
        document = json.loads(path.read_text())
        results = cls(document["machine"], document["settings"], document["versions"])
        for case in document["cases"]:
            timings = {name: Timing(**timing) for name, timing in case["timings"].items()}
            results.cases.append(
                CaseResult(case["name"], case["threads"], case["workload"], case["units"], timings)
            )
        return results
