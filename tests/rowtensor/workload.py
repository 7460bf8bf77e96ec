"""Every kernel, on inexact values and on inputs large enough to be split between threads."""

import hashlib
from functools import cache

import numpy as np

import rowtensor as rt
from rowtensor._sparse.measure import measure
from rowtensor.lowlevel import BagPlan, LookupPlan, SegmentPlan
from tests.rowtensor.rules import RULES, updated
from tests.rowtensor.samples import BFLOAT16, offsets_for

N_IDS, N_ROWS = 20_000, 3000
CASES = [("float32", 64), ("float32", 1), ("float32", 27), ("float64", 19), ("float16", 24), (BFLOAT16, 35)]


@cache
def _inputs(dtype, width):
    rng = np.random.default_rng(0)
    ids = rng.integers(0, N_ROWS, N_IDS)
    ids[::3] = 7
    table, data, weights = (
        rng.uniform(-1, 1, shape).astype(dtype) for shape in [(N_ROWS, width), (N_IDS, width), N_IDS]
    )
    return ids, offsets_for(rng, N_IDS, N_ROWS), table, data, weights


def _results(dtype, width):
    ids, offsets, table, data, weights = _inputs(dtype, width)
    out, plan = LookupPlan.run(table, ids, padding_idx=3)
    gradient = plan.gradient(data) * 0.3
    yield "lookup", [out, gradient.coalesce().values, gradient.to_dense(), table + gradient]
    yield "norm", [measure(gradient).norm, measure(data).norm]
    for mode, factors in [
        ("sum", None),
        ("sum", weights),
        ("mean", None),
        ("mean", abs(weights)),
        ("max", None),
    ]:
        out, plan = BagPlan.run(table, ids, offsets, mode=mode, weights=factors)
        name = f"bag {mode}" if factors is None else f"weighted bag {mode}"
        yield name, [out, plan.gradient(table).to_dense()]
        if factors is not None:
            yield f"weights of bag {mode}", [plan.weights_gradient(table, table)]
    for kind in ("sum", "mean", "prod", "max", "min"):
        out, plan = SegmentPlan.run(kind, data, ids - 1, N_ROWS)
        yield f"segment {kind}", [out, plan.gradient(table)]
    for name, rule in RULES.items():
        yield name, updated(rule, table, gradient, rounding=(1, 2, 3))
    yield "sweep", updated(RULES["adam"], table, gradient, lazy=False)
    yield "dense", updated(RULES["adam"], data, data[::-1].copy(), rounding=(1, 2, 3))


def digests(cases=CASES):
    """A hash of the bits of each result, by name."""
    return {
        f"{name}, {dtype} x {width}": [hashlib.sha1(np.asarray(a).tobytes()).hexdigest() for a in arrays]
        for dtype, width in cases
        for name, arrays in _results(dtype, width)
    }


def train_briefly():
    """The table after a lookup and an update, each large enough to use threads."""
    ids, _, table, _, _ = _inputs(*CASES[0])
    gradient = rt.RowTensor(ids, rt.embedding_lookup(table, ids), table.shape)
    return updated(RULES["adagrad"], table, gradient)[0]
