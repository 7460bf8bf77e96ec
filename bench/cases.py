"""The catalogue of cases, and how to select from it. A new case is one more line in `_catalogue`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from bench.keyed import Keyed
from bench.models import MODELS
from bench.workloads import (
    CRITEO_ROWS,
    OPTIMIZERS,
    Allreduce,
    Chain,
    Coalesce,
    Dlrm,
    GuardedStep,
    Mlp,
    Segment,
    Step,
    Workload,
)


@dataclass(frozen=True)
class Case:
    """A workload, the engines that run it by default, and a thread count if the case fixes one."""

    name: str
    workload: Workload
    engines: tuple[str, ...]
    threads: int | None = None


_LOOKUP = Step()
_BAG = Step(size=4096, bag=32)
LARGE_STEPS = {
    "lookup-zipf": _LOOKUP,
    "lookup-uniform": Step(skew=0),
    "bag-zipf": _BAG,
    "criteo26": Step(rows=CRITEO_ROWS, width=16, size=2048),
}
STEPS = {**LARGE_STEPS, "small": Step(rows=(100_000,), width=32, size=256)}
_VARIANTS = {
    **{f"lookup-width{width}": replace(_LOOKUP, width=width) for width in (8, 10, 100, 128)},
    **{f"bag-width{width}": replace(_BAG, width=width) for width in (8, 10, 100, 128)},
    "bag-ragged": replace(_BAG, ragged=True),
    "lookup-int32": replace(_LOOKUP, id_dtype="int32"),
    "bag-int32": replace(_BAG, id_dtype="int32"),
}
_WIDTHS = (8, 9, 10, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96, 100, 127, 128, 129, 192, 255, 256)


def _sweeps(cores: int) -> Iterator[Case]:
    ours = ("ours",)
    for rows in (100_000, 400_000, 1_000_000, 4_000_000, 10_000_000, 40_000_000):
        yield Case(f"sweeps/rows/{rows}", Step(rows=(rows,), width=32), ours)
    for size in (2**power for power in range(6, 19)):
        yield Case(f"sweeps/batch/{size}", Step(size=size), ours)
    for width in _WIDTHS:
        yield Case(f"sweeps/width/{width}", Step(rows=(1_000_000,), width=width), ours)
    for skew in (0, 0.5, 0.8, 1.05, 1.3, 1.6, 2, 4):
        yield Case(f"sweeps/skew/{skew}", Step(skew=skew), ours)
    for threads in sorted({cores, *(2**power for power in range(cores.bit_length()))}):
        yield Case(f"sweeps/threads/{threads}", _LOOKUP, ours, threads)
    for dtype in ("float16", "bfloat16", "float32", "float64"):
        yield Case(f"sweeps/dtype/{dtype}", Step(dtype=dtype), ours)


def _catalogue(cores: int) -> Iterator[Case]:
    rivals = ("ours", "pytorch", "fbgemm")
    for suite, steps, engines in (
        ("steps", STEPS, (*rivals, "limit", "drop-in")),
        ("variants", _VARIANTS, rivals),
    ):
        for name, step in steps.items():
            for optimizer in OPTIMIZERS:
                yield Case(f"{suite}/{name}/{optimizer}", replace(step, optimizer=optimizer), engines)

    frameworks = ("ours", "pytorch", "tensorflow", "mindspore")
    yield Case("ops/coalesce", Coalesce(), frameworks)
    for kind in ("sum", "prod", "max"):
        yield Case(f"ops/segment-{kind}", Segment(kind), frameworks)

    yield Case("allreduce/zipf", Allreduce(), ("ours-mpi", "gloo"), threads=1)
    yield Case("allreduce/uniform", Allreduce(skew=0), ("ours-mpi", "gloo"), threads=1)
    yield Case("allreduce/full", Allreduce(rows=20_000, skew=0), ("ours-mpi", "gloo"), threads=1)

    capped = tuple(min(rows, 1_000_000) for rows in CRITEO_ROWS)
    yield Case("training/tape", Chain(), ("ours", "autograd"))
    yield Case("training/mlp", Mlp(), ("ours", "by-hand"))
    yield Case("training/clip-and-scale", GuardedStep(size=4096, bag=32), ("ours", "plain"))
    yield Case("training/convert-adamw", Dlrm(rows=capped, optimizer="adamw"), ("drop-in", "pytorch"))
    yield Case("training/dlrm", Dlrm(), ("ours", "drop-in", "pytorch"))

    yield Case("keyed/zipf", Keyed(), ("ours", "tfra", "ready-rows"))
    yield Case("keyed/uniform", Keyed(skew=0), ("ours", "tfra", "ready-rows"))
    yield Case("keyed/new", Keyed(grows=True), ("ours", "tfra"))
    for name, model in MODELS.items():
        yield Case(f"models/{name}/adagrad", model, ("fused", "ours", "pytorch", "floor"))
    for name, model in MODELS.items():
        yield Case(f"batch256/{name}", replace(model, size=256), ("fused", "ours"))
    yield from _sweeps(cores)


def matches(name: str, term: str) -> bool:
    """Whether each `/`-separated pattern of `term` matches some part of the case's name."""
    return all(any(fnmatchcase(part, pattern) for part in name.split("/")) for pattern in term.split("/"))


def select(terms: Sequence[str], cores: int) -> list[Case]:
    """The cases that match any of `terms`, or all of them if there are no terms."""
    cases = list(_catalogue(cores))
    for term in terms:
        if not any(matches(case.name, term) for case in cases):
            raise ValueError(f"no case matches {term!r}; --list shows the names")
    return [case for case in cases if not terms or any(matches(case.name, term) for term in terms)]
