"""The solver, the sampler and the selection, against dense NumPy."""

import itertools

import numpy as np
import pytest

import rowtensor as rt
from rowtensor.lowlevel import factors


def lists_of(mask):
    return factors.RowLists(np.append(0, np.cumsum(mask.sum(axis=1))), np.nonzero(mask)[1], mask.shape[1])


def problem(rows, width):
    rng = np.random.default_rng(width)
    mask = rng.random((rows, 23)) < np.linspace(0, 1, rows)[:, None]
    terms = {"weights": rng.random(mask.sum()), "targets": rng.normal(size=mask.sum())}
    terms |= {"diagonal": 1 + rng.random(width), "ridges": rng.random(rows)}
    return rng.normal(size=(rows, width)).astype(np.float32), rng.normal(size=(23, width)), mask, terms


def on_threads(compute):
    before, results = rt.get_num_threads(), []
    try:
        for threads in (1, 3):
            rt.set_num_threads(threads)
            results.append(compute())
    finally:
        rt.set_num_threads(before)
    return results


@pytest.mark.parametrize("width", [1, 5, 16, 37, 64])
@pytest.mark.parametrize("steps", [0, 2, 60])
def test_solutions_and_objectives(width, steps):
    solutions, table, mask, terms = problem(12, width)
    lists = lists_of(mask)
    objectives = factors.solve_rows(solutions, table, lists, **terms, steps=steps)
    for row, x in enumerate(solutions):
        entries, y = slice(*lists.offsets[row : row + 2]), table[mask[row]]
        a = np.diag(terms["diagonal"] + terms["ridges"][row]) + y.T * terms["weights"][entries] @ y
        b = terms["targets"][entries] @ y
        assert objectives[row] == pytest.approx(x @ a @ x - 2 * b @ x, rel=1e-4, abs=1e-3)
        if steps == 60:
            np.testing.assert_allclose(x, np.linalg.solve(a, b), atol=1e-3)


def test_threads_change_no_bit():
    start, table, mask, terms = problem(2000, 20)
    lists = lists_of(mask)

    def compute():
        x = start.copy()
        objectives = factors.solve_rows(x, table, lists, **terms, steps=3)
        draws = factors.best_of_draws(x, range(2000), table, lists, 5, 1, sharing=3)
        return x.tobytes(), objectives.tobytes(), draws.tobytes()

    one, three = on_threads(compute)
    assert one == three


@pytest.mark.parametrize("sharing", [1, 7, 1000])
def test_many_draws_find_the_best_unlisted_item(sharing):
    queries, items, mask, _ = problem(30, 7)
    expected = np.where(mask.all(axis=1), -1, np.where(mask, -np.inf, queries @ items.T).argmax(axis=1))
    rows = np.arange(150)[::-1] % 30
    found = factors.best_of_draws(queries, rows, items, lists_of(mask), 500, 0, sharing=sharing)
    np.testing.assert_array_equal(found, expected[rows])


def test_only_the_queries_of_a_group_share_their_draws():
    arguments = (
        np.ones((1, 1)),
        np.zeros(40, int),
        np.ones((10**5, 1)),
        factors.RowLists([0, 0], [], 10**5),
        1,
        0,
    )
    groups = factors.best_of_draws(*arguments, sharing=4).reshape(10, 4)
    assert (groups == groups[:, :1]).all()
    assert len(set(groups[:, 0])) == 10


def test_one_draw_is_uniform_and_follows_the_seed():
    arguments = np.ones((1, 2)), np.zeros(10_000, int), np.ones((10, 2)), factors.RowLists([0, 1], [9], 10), 1
    first, second = (factors.best_of_draws(*arguments, seed) for seed in (0, 2**64 - 1))
    np.testing.assert_allclose(np.bincount(first + 1), np.full(10, 1000), atol=120)
    assert np.mean(first == second) < 0.12


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("k", [1, 2, 7, 400])
def test_best_items_are_those_of_a_stable_sort(dtype, k):
    rng = np.random.default_rng(k)
    scores, mask = (
        rng.integers(-9, 9, (9, 400)).astype(dtype),
        rng.random((9, 400)) < np.arange(9)[:, None] / 8,
    )
    best = factors.BestItems(lists_of(mask), k, dtype)
    assert all(best.offer(block.copy()) for block in np.split(scores, [1, 1, 150], axis=1))
    scores[mask] = -np.inf
    order = np.argsort(-scores, kind="stable")[:, :k]
    expected = np.take_along_axis(scores, order, 1)
    np.testing.assert_equal(best.result(), (np.where(np.isinf(expected), -1, order), expected))
    assert not best.offer(np.full((9, 1), np.nan, dtype))


@pytest.mark.parametrize("width", [1, 33, 256, 3000])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_a_sketch_bounds_dot_products_closely(width, scale):
    rng = np.random.default_rng(0)
    vectors = (rng.normal(size=(1100, width)) * scale).astype(np.float32)
    vectors[0], vectors[1] = 0, scale
    sketch = factors.Sketch(vectors)
    for query in (vectors[0], vectors[1], vectors[2]):
        slack = sketch.upper_bounds(query) - vectors.astype(float) @ query
        assert (slack >= 0).all()
        assert slack.max() < 0.03 * width * scale**2 * (1 if width > 1 else 9)


@pytest.mark.parametrize("width", [0, 5, 16, 32, 64, 100])
@pytest.mark.parametrize("k", [1, 7, 4000])
def test_the_best_items_for_one_query(width, k):
    rng, n_items = np.random.default_rng(width), 3500
    # Whole numbers, so that scores are exact and many tie.
    items, query = rng.integers(-3, 4, (n_items, width)).astype(np.float32), rng.integers(-3, 4, width)
    scale, bias, excluded = rng.integers(3, size=n_items), rng.integers(9, size=n_items), np.arange(0, 999, 3)
    sketch, some = factors.Sketch(items) if width else None, np.flatnonzero(rng.random(n_items) < 0.3)
    for among, terms in itertools.product([None, some], [{}, {"bias": bias}, {"scale": scale, "bias": bias}]):
        scores = items @ query * terms.get("scale", 1) + terms.get("bias", 0)
        allowed = np.setdiff1d(np.arange(n_items) if among is None else among, excluded)
        best = allowed[np.argsort(-scores[allowed], kind="stable")[:k]]
        lacking = k - len(best)
        expected = np.append(best, [-1] * lacking), np.append(scores[best], [-np.inf] * lacking)
        for each in (None, sketch):
            found = factors.best_for_one(query, items, k, excluded, among=among, sketch=each, **terms)
            np.testing.assert_equal(found, expected)
        kept = factors.BestItems(
            factors.RowLists([0, len(excluded)], excluded, n_items), k, np.float64, among
        )
        for block in np.split(scores if among is None else scores[among], [100]):
            kept.offer(block[None])
        np.testing.assert_equal([each[0] for each in kept.result()], expected)


def test_a_sketch_changes_no_result_where_it_cannot_tell_the_items_apart():
    rng = np.random.default_rng(0)
    items = (rng.normal(size=40) + 1e-3 * rng.normal(size=(3000, 40))).astype(np.float32)
    query, sketch = rng.normal(size=40), factors.Sketch(items)
    expected = factors.best_for_one(query, items, 5, [])
    np.testing.assert_equal(factors.best_for_one(query, items, 5, [], sketch=sketch), expected)
    for each in (None, sketch):
        with pytest.raises(ValueError, match="NaN"):
            factors.best_for_one(query * np.nan, items, 5, [], sketch=each)


def test_bad_arguments_never_reach_a_kernel():
    solutions, table, mask, terms = problem(4, 3)
    lists, query, sketch = lists_of(mask), table[0], factors.Sketch(solutions)
    for error, message, call in [
        (ValueError, "offsets must rise", lambda: factors.RowLists([0, 2, 1], [0], 1)),
        (IndexError, "columns must be", lambda: factors.RowLists([0, 1], [1], 1)),
        (ValueError, "table must", lambda: factors.solve_rows(solutions, table[1:], lists, **terms, steps=1)),
        (
            ValueError,
            "solutions must",
            lambda: factors.solve_rows(solutions[::-1], table, lists, **terms, steps=1),
        ),
        (IndexError, "rows must be", lambda: factors.best_of_draws(solutions, [4], table, lists, 1, 0)),
        (ValueError, "scores must", lambda: factors.BestItems(lists, 1, np.float64).offer(solutions)),
        (ValueError, "of the 2 items", lambda: factors.BestItems(lists, 1, "f", [0, 1]).offer(solutions)),
        (IndexError, "among must", lambda: factors.best_for_one(query, table, 1, [], among=[23])),
        (ValueError, "query must", lambda: factors.best_for_one(query[1:], table, 1, [])),
        (ValueError, "bias must", lambda: factors.best_for_one(query, table, 1, [], bias=[0])),
        (ValueError, "sketch must", lambda: factors.best_for_one(query, table, 1, [], sketch=sketch)),
    ]:
        with pytest.raises(error, match=message):
            call()
