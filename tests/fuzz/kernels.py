"""Call the kernels with hostile shapes, strides, ids and offsets.

    python -m tests.fuzz.kernels --calls 1000000 --seed 0

A valid call must match the oracle, an invalid one must raise a clear error, and neither may change its
inputs. Each case has its own generator, so `--first CASE --calls 1` repeats a failure.
"""

import argparse
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

import rowtensor as rt
from rowtensor import _rules
from rowtensor._kernels import apply_updates
from rowtensor._sparse.measure import measure
from rowtensor._table.updates import prepare_update
from rowtensor.lowlevel import BagPlan, LookupPlan, SegmentPlan, factors, short_addition
from tests.rowtensor import formulas, oracles
from tests.rowtensor.rules import new_state
from tests.rowtensor.samples import (
    DTYPES,
    FLOATS,
    ID_DTYPES,
    LAYOUTS,
    WRITABLE_LAYOUTS,
    assert_close,
    assert_same,
    offsets_for,
    threads,
    values,
)

WIDTHS = [0, 1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 100, 128, 129, 257]
WILD_IDS = [-1, -2, -(2**31), -(2**63), 2**31 - 1, 2**31, 2**32, 2**32 + 1, 2**62, 2**63 - 1]


@dataclass
class Case:
    """`call` is given the arguments. If they are `valid`, `expect` gives what it must return."""

    call: Callable
    arguments: tuple
    valid: bool
    expect: Callable
    exact: bool = True
    updated: Sequence[np.ndarray] = ()  # what only a valid call may change


class Draw:
    """Random pieces of a call."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def one_of(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def count(self):
        """Mostly a few, and now and then enough for the radix sort and for threads."""
        return int(self.rng.integers(6000 if self.chance(0.002) else 100 if self.chance(0.05) else 9))

    def row_shape(self):
        return self.one_of([(), (self.one_of(WIDTHS),), (self.one_of(WIDTHS),), (2, self.one_of(WIDTHS[:5]))])

    def arranged(self, a):
        return LAYOUTS[self.one_of(list(LAYOUTS))](a) if a.ndim and self.chance(0.5) else a

    def values(self, shape, dtype, limit=3):
        if self.chance(0.05):
            return np.broadcast_to(
                values(self.rng, [self.one_of([1, n]) for n in shape], dtype, limit), shape
            )
        return self.arranged(values(self.rng, shape, dtype, limit))

    def shape_near(self, shape):
        """Mostly `shape` itself."""
        if self.chance(0.96):
            return shape
        return self.one_of([(*shape, 2), tuple(n + 1 for n in shape), (1 + sum(shape), *shape[1:])])

    def ids(self, shape, stop):
        return self.spoiled(self.rng.integers(0, max(stop, 1), shape), stop)

    def spoiled(self, ids, stop):
        """The integers in any dtype and layout, sometimes with a wild one among them or in a wrong dtype."""
        ids = np.array(ids, np.int64)
        if ids.size and self.chance(0.15):
            ids.flat[self.rng.integers(ids.size)] = self.one_of([*WILD_IDS, stop, stop + 1, -stop, 0])
        if ids.size and self.chance(0.02):
            return ids.astype(self.one_of(["float32", "float64", "bool", "complex64"]))
        return self.arranged(ids.astype(self.one_of(ID_DTYPES) if self.chance(0.5) else np.int64))


def are_ids(ids, allowed=lambda _: True):
    return ids.dtype.kind in "iu" and all(i < 2**63 and allowed(i) for i in ids.ravel().tolist())


def lookup_case(draw):
    table = draw.values((draw.count(), *draw.row_shape()), draw.one_of(DTYPES))
    ids = draw.ids(draw.one_of([(), (draw.count(),), (draw.count(), 2)]), len(table))
    row_offset = draw.one_of([None, None, None, 0, 2, 2**32, 2**62])
    padding_idx = draw.one_of([None, None, 0, -1, len(table), 2**32, -(2**63)])
    options = {"row_offset": row_offset, "padding_idx": padding_idx}
    dout = draw.values(ids.shape + table.shape[1:], table.dtype)

    def call(table, ids, dout):
        gradient = LookupPlan.run(table, ids, **options)[1].gradient(dout)
        return rt.embedding_lookup(table, ids, **options), gradient.to_dense()

    def expect():
        rows = oracles.lookup(np.arange(1, len(table) + 1), ids, **options).ravel()
        gradient = oracles.scatter(
            rows, dout.reshape(ids.size, *table.shape[1:]), (len(table) + 1, *table.shape[1:])
        )
        return oracles.lookup(table, ids, **options), gradient[1:]

    valid = are_ids(ids, lambda i: i == padding_idx or row_offset is not None or 0 <= i < len(table))
    return Case(call, (table, ids, dout), valid, expect)


def bag_case(draw):
    table = draw.values((draw.count(), *draw.row_shape()), draw.one_of(FLOATS))
    n_bags = 1 + draw.count()
    if draw.chance(0.3):
        ids, offsets, valid = draw.ids((n_bags, draw.one_of([0, 1, 3])), len(table)), None, True
    else:
        ids = draw.ids((draw.count(),), len(table))
        offsets = draw.spoiled(offsets_for(draw.rng, len(ids), n_bags), len(ids))
        ends = offsets.tolist()
        valid = are_ids(offsets) and ends == sorted(ends) and (ends[0], ends[-1]) == (0, len(ids))
    mode, padding_idx = draw.one_of(["sum", "mean", "max"]), draw.one_of([None, None, 0, -1, 2**32])
    weights = draw.values(draw.shape_near(ids.shape), draw.one_of(FLOATS)) if draw.chance(0.4) else None
    options = {"mode": mode, "weights": weights, "padding_idx": padding_idx}
    dout = draw.values((n_bags, *table.shape[1:]), table.dtype)
    valid &= are_ids(ids, lambda i: i == padding_idx or 0 <= i < len(table))
    valid &= weights is None or (weights.shape == ids.shape and mode != "max")

    def call(table, ids, offsets, weights, dout):
        plan = BagPlan.run(table, ids, offsets, **options)[1]
        results = [rt.embedding_bag(table, ids, offsets, **options), plan.gradient(dout).to_dense()]
        return (
            results if weights is None else [*results, plan.weights_gradient(table, dout).astype(table.dtype)]
        )

    def expect():
        of_table, of_weights = oracles.bag_gradients(table, ids, offsets, dout, **options)
        results = [oracles.bag(table, ids, offsets, **options), of_table]
        return results if weights is None else [*results, of_weights.astype(table.dtype)]

    return Case(call, (table, ids, offsets, weights, dout), valid, expect, exact=mode != "mean")


def segment_case(draw):
    kind, count = draw.one_of(["sum", "mean", "prod", "max", "min"]), draw.count()
    # The oracle's product gradient is quadratic in the length of a segment.
    length = min(draw.count(), 100) if kind == "prod" else draw.count()
    ids = draw.ids(draw.one_of([(), (length,), (length, 2)]), count)
    data = draw.values(draw.shape_near(ids.shape) + draw.row_shape(), draw.one_of(FLOATS), limit=1)
    dout = draw.values((count, *data.shape[ids.ndim :]), data.dtype)

    def call(data, ids, dout):
        out = getattr(rt, f"segment_{kind}")(data, ids, count)
        return out, SegmentPlan.run(kind, data, ids, count)[1].gradient(dout)

    def expect():
        return oracles.segment(kind, data, ids, count), oracles.segment_gradient(kind, data, ids, dout)

    valid = are_ids(ids, lambda i: i < count) and data.shape[: ids.ndim] == ids.shape
    return Case(call, (data, ids, dout), valid, expect, exact=kind in ("sum", "prod"))


def _entries(draw, shape, dtype):
    """Arguments for a RowTensor of `shape`, and whether they are valid."""
    count = draw.count()
    indices = draw.ids((count,), shape[0])
    entries = draw.values(draw.shape_near((count, *shape[1:])), dtype)
    return (
        indices,
        entries,
        are_ids(indices, lambda i: 0 <= i < shape[0]) and entries.shape == (count, *shape[1:]),
    )


def coalesce_case(draw):
    shape = (draw.one_of([draw.count(), draw.count(), 2**20, 2**33, 2**63 - 2]), *draw.row_shape())
    indices, entries, valid = _entries(draw, shape, draw.one_of(DTYPES))

    def call(indices, entries):
        x = rt.RowTensor(indices, entries, shape)
        summed = (x * 2 - x).coalesce()
        return summed.indices, summed.values

    def expect():
        rows, inverse = np.unique(indices.astype(np.int64), return_inverse=True)
        return rows, oracles.scatter(inverse, entries, (len(rows), *shape[1:]))

    return Case(call, (indices, entries), valid, expect)


def coo_case(draw):
    shape = tuple(draw.one_of([0, 1, 2, 3, 5, 5, 2**31, 2**62]) for _ in range(draw.one_of([1, 2, 3, 4])))
    count = draw.count()
    indices = draw.spoiled(draw.rng.integers(0, np.maximum(shape, 1), (count, len(shape))), max(shape))
    entries = draw.values(draw.shape_near((count,)), draw.one_of(DTYPES))

    def call(indices, entries):
        summed = rt.COOTensor(indices, entries, shape).T.coalesce()
        return summed.indices, summed.values

    def expect():
        places = [tuple(place[::-1]) for place in indices.tolist()]
        rank = {place: i for i, place in enumerate(sorted(set(places)))}
        sums = oracles.scatter([rank[place] for place in places], entries, len(rank))
        return np.array(list(rank), np.int64).reshape(-1, len(shape)), sums

    valid = entries.shape == (count,) and all(
        are_ids(column, range(length).__contains__) for column, length in zip(indices.T, shape, strict=True)
    )
    return Case(call, (indices, entries), valid, expect)


def update_case(draw):
    is_wide = draw.chance(0.01)  # a row that is longer than the kernels' runs
    shape = (3, draw.one_of([1024, 1025, 2049])) if is_wide else (draw.count(), *draw.row_shape())
    name = draw.one_of(list(formulas.CHOICES))
    settings = {key: draw.one_of(options) for key, options in formulas.CHOICES[name].items()}
    rule = getattr(_rules, name.upper()).rule(settings, settings.get("step", 1))
    weights = values(draw.rng, shape, draw.one_of(FLOATS))
    start = [weights, *new_state(rule, weights)]
    indices, entries, valid = _entries(draw, shape, draw.one_of(FLOATS))
    arrays = [LAYOUTS[draw.one_of(WRITABLE_LAYOUTS)](a) if draw.chance(0.5) else a.copy() for a in start]
    if draw.chance(0.05):
        spoiled, valid = draw.rng.integers(len(arrays)), False
        start[spoiled] = draw.one_of([np.ones((shape[0] + 1, 2)), start[spoiled].astype(np.int32)])
        arrays[spoiled] = start[spoiled].copy()
    lazy, dense, scale = draw.chance(0.5), draw.chance(0.2), draw.one_of([1.0, 1.0, -0.5])
    rounding = draw.one_of([None, (1, 2, 3)])

    def call(indices, entries):
        gradient = rt.RowTensor(indices, entries, shape) * scale
        if dense:
            gradient = draw.arranged(gradient.astype(np.float64).to_dense())
        update = prepare_update(rule, arrays[0], gradient, arrays[1:], lazy=lazy, rounding=rounding)
        apply_updates([update])
        return *arrays, np.float32(measure(gradient).norm)

    def expect():
        sums = scale * oracles.scatter(indices, oracles.wide(entries), shape)
        stepped = formulas.step(name, settings, sums, *map(oracles.wide, start))
        rows = indices.astype(np.int64) if lazy and not dense else slice(None)
        results = [a.copy() for a in start]
        for result, new in zip(results, stepped, strict=True):
            result[rows] = new[rows]
        return *results, np.float32(np.sqrt(np.sum(sums**2)))

    return Case(call, (indices, entries), valid, expect, exact=False, updated=arrays)


def addition_case(draw):
    shape, dtype = (draw.count(), *draw.row_shape()), draw.one_of([np.float32, np.float64])
    indices, entries, valid = _entries(draw, shape, dtype)
    start = values(draw.rng, shape, dtype)
    table = LAYOUTS[draw.one_of(WRITABLE_LAYOUTS)](start) if draw.chance(0.3) else start.copy()
    valid_shape = entries.shape == (len(indices), *shape[1:])  # the kernel sees only the size of a row

    def call(indices, entries):
        if valid_shape and (addition := short_addition(table, indices, entries, -2)):
            addition.apply()
        else:
            table[...] -= 2 * rt.RowTensor(indices, entries, shape).to_dense()
        return [table]

    def expect():
        return [start - 2 * oracles.scatter(indices, entries, shape)]

    return Case(call, (indices, entries), valid, expect, updated=[table])


def _lists(draw, mask):
    """The offsets and columns that list `mask`, now and then with a wild number, and whether they do."""
    lists = [np.append(0, np.cumsum(mask.sum(axis=1))), np.nonzero(mask)[1]]
    spoiled = draw.one_of(lists)
    valid = not (spoiled.size and draw.chance(0.2))
    if not valid:
        spoiled[draw.rng.integers(spoiled.size)] = draw.one_of(WILD_IDS)
    return *lists, valid


def solve_case(draw):
    mask, width = draw.rng.random((draw.count() % 100, draw.count() % 100)) < 0.3, draw.one_of(WIDTHS[1:15])
    offsets, columns, valid = _lists(draw, mask)
    table = draw.values(draw.shape_near((mask.shape[1], width)), np.float32, limit=1)
    solutions, targets = np.zeros((len(mask), width), np.float32), draw.rng.normal(size=mask.shape)
    terms = {"weights": np.ones(len(columns)), "targets": targets[mask], "diagonal": np.full(width, width)}

    def call(table, offsets, columns):
        lists = factors.RowLists(offsets, columns, mask.shape[1])
        factors.solve_rows(solutions, table, lists, **terms, ridges=np.ones(len(mask)), steps=60)
        return [solutions]

    def expect():
        matrices = (width + 1) * np.eye(width) + np.einsum("rc,ci,cj->rij", mask, table, table, optimize=True)
        return [np.linalg.solve(matrices, (targets * mask @ table)[..., None])[..., 0].astype(np.float32)]

    valid &= table.shape == (mask.shape[1], width)
    return Case(call, (table, offsets, columns), valid, expect, exact=False, updated=[solutions])


def selection_case(draw):
    mask, width = draw.rng.random((draw.count() % 100, 1 + draw.count() % 9)) < 0.5, draw.one_of(WIDTHS[1:])
    offsets, columns, valid = _lists(draw, mask)
    queries, items = (draw.values((count, width), np.float32) for count in mask.shape)
    scores, rows = np.ascontiguousarray(queries @ items.T), np.arange(len(mask))
    sharing, k, cut = draw.one_of([1, 2, 63, 64, 65]), draw.one_of([1, 2, 12]), draw.one_of([0, 1, 5])

    def call(queries, items, offsets, columns):
        lists = factors.RowLists(offsets, columns, len(items))
        drawn = factors.best_of_draws(
            queries, rows, items, lists, 401, 0, sharing=sharing
        )  # which miss no item
        best = factors.BestItems(lists, k, np.float32)
        for block in np.hsplit(scores, [cut]):
            best.offer(block.copy())
        alone = [
            factors.best_for_one(query, items, k, columns[start:stop], sketch=sketch)[1]
            for sketch in (None, factors.Sketch(np.asarray(items)))
            for query, start, stop in zip(queries, offsets[:-1], offsets[1:], strict=True)
        ]
        return np.where(drawn < 0, -np.inf, scores[rows, drawn]), np.vstack([best.result()[1], *alone])

    def expect():
        allowed = np.pad(np.where(mask, -np.inf, scores), [(0, 0), (0, k)], constant_values=-np.inf)
        return allowed.max(axis=1), np.tile(-np.sort(-allowed)[:, :k], (3, 1))

    return Case(call, (queries, items, offsets, columns), valid, expect)


CASES = [
    lookup_case,
    bag_case,
    segment_case,
    coalesce_case,
    coo_case,
    update_case,
    addition_case,
    solve_case,
    selection_case,
]


def check(case):
    """Run one case, and say whether it was "right" or "refused"."""
    arrays = [a for a in case.arguments if a is not None]
    kept = arrays if case.valid else [*arrays, *case.updated]
    before = [a.tobytes() for a in kept]
    try:
        results = case.call(*case.arguments)
    except (TypeError, ValueError, IndexError) as error:
        if case.valid or len(str(error)) < 15:
            raise
    else:
        assert case.valid, "an invalid call returned a result"
        # Rounding errors grow with the number of terms in a sum.
        scale = 3 * math.sqrt(max(a.size for a in [*arrays, *case.updated]))
        for result, expected in zip(results, case.expect(), strict=True):
            if case.exact:
                assert_same(result, expected)
            else:
                assert_close(result, expected, scale)
    assert before == [a.tobytes() for a in kept], "an input was changed"
    return "right" if case.valid else "refused"


def run(calls, seed, first=0):
    """Check `calls` cases, and count their outcomes by kind of case."""
    outcomes = Counter()
    for number in range(first, first + calls):
        draw, make = Draw([seed, number]), CASES[number % len(CASES)]
        try:
            with threads(draw.one_of([1, 2, 3])):
                outcomes[make.__name__, check(make(draw))] += 1
        except Exception as error:
            raise AssertionError(
                f"{make.__name__} failed: --seed {seed} --first {number} --calls 1"
            ) from error
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--calls", type=int, default=10_000, help="how many cases to check")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    for (name, outcome), count in sorted(run(**vars(parser.parse_args())).items()):
        print(f"{name:14} {outcome:8} {count:9,}")


if __name__ == "__main__":
    main()
