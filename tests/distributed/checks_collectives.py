"""Each collective against the same thing done in one process with NumPy, and finite differences of that."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import sparse_grad as sg
from rowtensor import COOTensor, RowTensor
from sparse_grad import distributed as dist
from tests.distributed.support import LAST, RANK, SIZE, cases, normal, several_ranks

RANKS = range(SIZE)
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE


def same(rank):
    return (5, 3)


def ragged(rank):
    return ((rank + 2) % 3, 2)


def at_last(value):
    return [None] * LAST + [value]


def counts(rank):
    return [(rank + other) % 3 for other in RANKS]


def ring(x):
    dist.send(x, NEXT)
    return dist.recv(PREVIOUS)


def both_neighbors(x):
    got = dist.neighbor_exchange({PREVIOUS: 2 * x[1:], NEXT: x})
    return np.concatenate(list(got.values()))


def both_neighbors_reference(xs):
    sent = [{(r - 1) % SIZE: 2 * xs[r][1:], (r + 1) % SIZE: xs[r]} for r in RANKS]
    return [np.concatenate([messages[r] for messages in sent if r in messages]) for r in RANKS]


def alltoall_case(shape, split, concat):
    return (
        shape,
        lambda x: dist.alltoall(x, split, concat),
        lambda xs: [np.concatenate([np.array_split(x, SIZE, split)[r] for x in xs], concat) for r in RANKS],
    )


def reduction_cases(op):
    def reduced(xs):
        return getattr(np, op)(xs, axis=0)

    return {
        f"allreduce_{op}": (same, lambda x: dist.allreduce(x, op), lambda xs: [reduced(xs)] * SIZE),
        f"reduce_{op}": (same, lambda x: dist.reduce(x, LAST, op), lambda xs: at_last(reduced(xs))),
        f"reduce_scatter_{op}": (
            same,
            lambda x: dist.reduce_scatter(x, op),
            lambda xs: np.array_split(reduced(xs), SIZE),
        ),
    }


# name: (the shape on a rank, the collective, every rank's result from every rank's input)
TABLE = {
    **{
        name: case
        for op in ("sum", "mean", "prod", "max", "min")
        for name, case in reduction_cases(op).items()
    },
    "scalar_prod": (lambda r: (), lambda x: dist.allreduce(x, "prod"), lambda xs: [np.prod(xs)] * SIZE),
    "allgather": (ragged, dist.allgather, lambda xs: [np.concatenate(xs)] * SIZE),
    "allgather_scalars": (lambda r: (), dist.allgather, lambda xs: [np.array(xs)] * SIZE),
    "gather": (ragged, lambda x: dist.gather(x, LAST), lambda xs: at_last(np.concatenate(xs))),
    "broadcast": (same, lambda x: dist.broadcast(x, LAST), lambda xs: [xs[LAST]] * SIZE),
    "broadcast_none": (same, lambda x: dist.broadcast(None if RANK else x), lambda xs: [xs[0]] * SIZE),
    "scatter": (same, lambda x: dist.scatter(x, LAST), lambda xs: np.array_split(xs[LAST], SIZE)),
    "scatter_none": (
        same,
        lambda x: dist.scatter(None if RANK else x),
        lambda xs: np.array_split(xs[0], SIZE),
    ),
    "shard": (
        same,
        lambda x: dist.shard(x, -1),
        lambda xs: [np.array_split(xs[r], SIZE, 1)[r] for r in RANKS],
    ),
    "alltoall": alltoall_case(lambda r: (4 + r, 2), 0, 0),
    "alltoall_last_axis": alltoall_case(same, -1, 1),
    "alltoall_two_axes": alltoall_case(lambda r: (1 + r, 2, 5), 2, 0),
    "alltoallv": (
        lambda r: (sum(counts(r)), 2),
        lambda x: dist.alltoallv(x, counts(RANK)),
        lambda xs: [np.concatenate([np.split(xs[s], np.cumsum(counts(s)))[r] for s in RANKS]) for r in RANKS],
    ),
    "neighbor_exchange": (same, both_neighbors, both_neighbors_reference),
    "send_recv": (ragged, ring, lambda xs: [xs[r - 1] for r in RANKS]),
    "constant_on_some_ranks": (
        same,
        lambda x: dist.allreduce(x if RANK == LAST else np.ones((5, 3), x.dtype)),
        lambda xs: [xs[LAST] + LAST] * SIZE,
    ),
    "unused_on_some_ranks": (
        same,
        lambda x: [dist.allgather(x), dist.alltoall(x * x), dist.allreduce(x, "prod"), None][
            -1 if RANK else 1
        ],
        lambda xs: [np.concatenate([np.array_split(x * x, SIZE)[0] for x in xs])] + [None] * LAST,
    ),
    "used_in_different_orders": (
        same,
        lambda x: np.subtract(*[dist.allreduce(x), dist.allreduce(x * x)][:: (-1) ** RANK]),
        lambda xs: [(-1) ** r * sum(x - x * x for x in xs) for r in RANKS],
    ),
}


def loss_of(out, rank):
    return 0.0 if out is None else np.sum(np.sin(out) * normal(rank, *np.shape(out), salt=9))


@cases(TABLE)
def check_value_and_derivatives(name):
    shape, collective, reference = TABLE[name]
    xs, us, vs = ([normal(r, *shape(r), salt=salt) for r in RANKS] for salt in range(3))

    def outs(u=0.0, v=0.0):
        """With this rank's input moved along its u, and all inputs along their v."""
        return reference([xs[r] + (r == RANK) * u * us[r] + v * vs[r] for r in RANKS])

    def total(u=0.0, v=0.0):
        return sum(map(loss_of, outs(u, v), RANKS))

    out, expected = collective(xs[RANK]), outs()[RANK]
    if expected is None:
        assert out is None
    else:
        assert_allclose(out, expected, 1e-12, strict=True)

    h = 1e-5
    gradient = sg.grad(lambda x: loss_of(collective(x), RANK))
    assert_allclose(np.sum(gradient(xs[RANK]) * us[RANK]), (total(h) - total(-h)) / (2 * h), 1e-5, 1e-7)
    second = sg.grad(lambda x: np.sum(gradient(x) * vs[RANK]))(xs[RANK])
    mixed = (total(h, h) - total(h, -h) - total(-h, h) + total(-h, -h)) / (4 * h * h)
    assert_allclose(np.sum(second * us[RANK]), mixed, 1e-3, 1e-3)
    _, tangent = sg.jvp(collective, [xs[RANK]], [vs[RANK]])
    if expected is not None:
        assert_allclose(tangent, (outs(v=h)[RANK] - outs(v=-h)[RANK]) / (2 * h), 1e-5, 1e-7)
    for dtype in (np.float32, np.float16):
        out, pullback = sg.vjp(collective, xs[RANK].astype(dtype))
        assert pullback(out)[0].dtype == dtype


def check_product_with_zeros():
    x = np.array([0.0 if RANK == 0 else 2.0, 0.0 if RANK < 2 else 3.0, 1e-300 if RANK < 2 else 1.0])
    gradient = sg.grad(lambda x: dist.allreduce(x, "prod").sum() / SIZE)(x)
    xs = dist.allgather(x[None])
    assert_allclose(gradient, np.prod(np.delete(xs, RANK, 0), axis=0))


def check_ties_share_evenly():
    winners = min(SIZE, 2)
    gradient = sg.grad(lambda x: dist.allreduce(x, "max"))(4.0 if RANK < 2 else 1.0)
    assert gradient == (SIZE / winners if RANK < 2 else 0)


def check_constants_stay_plain_inside_differentiation():
    def loss(x):
        count = dist.allreduce(1.0)
        assert type(count) is np.ndarray
        return x / float(count)

    assert sg.grad(loss)(1.0) == 1 / SIZE


def check_alltoallv_returns_counts():
    x = np.arange(sum(counts(RANK))) + 10 * RANK
    out, received = dist.alltoallv(x, counts(RANK), return_counts=True)
    assert received.tolist() == [counts(r)[RANK] for r in RANKS]
    assert_array_equal(dist.alltoallv(out, received), x)


def check_messages_are_matched_by_tag_and_copied():
    buffer = np.zeros(100_000, np.float16)
    for value, tag in ((1, 7), (2, 0), (3, 7)):
        buffer[:] = value
        dist.send(buffer, NEXT, tag)
    assert [dist.recv(PREVIOUS, tag)[-1] for tag in (0, 7, 7)] == [2, 1, 3]


def check_micro_batches_pull_back_in_any_order():
    sending = [sg.vjp(lambda x: dist.send(x, NEXT), np.ones(2))[1] for _ in range(3)]
    receiving = [sg.vjp(lambda: dist.recv(PREVIOUS))[1] for _ in range(3)]
    for k in (2, 0, 1):
        receiving[k](np.full(2, float(k)))
    assert [pullback(None)[0][0] for pullback in sending] == [0, 1, 2]


def check_mirror():
    table = sg.Parameter(np.arange(12.0).reshape(6, 2))
    assert dist.mirror(table) is table.data
    for mean, divisor in ((True, SIZE), (False, 1)):

        def gradient(use, mean=mean):
            return sg.grad(lambda: use(dist.mirror(table, mean)), wrt=table)()

        rows = gradient(lambda t: t[np.array([RANK, 5])].sum())
        assert (type(rows), rows.indices.tolist()) == (RowTensor, [*RANKS, 5])
        assert_allclose(rows.values[:, 0], np.array([1] * SIZE + [SIZE]) / divisor)
        assert_allclose(gradient(lambda t: RANK * t.sum()), sum(RANKS) / divisor)
        elements = gradient(lambda t: t[np.array([RANK]), np.array([1])].sum())
        assert (type(elements), elements.indices.tolist()) == (COOTensor, [[r, 1] for r in RANKS])
        assert gradient(lambda t: t[np.array([3])].sum() if RANK == 0 else 0.0).indices.tolist() == [3]


@several_ranks
@cases(["rows", "elements", "rows_and_elements", "rows_and_dense"])
def check_second_derivative_through_mirror(kind):
    table = normal(0, 6, 2)

    def use(t, rank):
        ids = np.array([rank, 5, 5])
        if kind == "elements" or (kind == "rows_and_elements" and rank):
            return np.sum(t[ids, np.array([0, 1, 1])] ** 3)
        return np.sum(t[rank:] ** 3 if kind == "rows_and_dense" and rank else t[ids] ** 3)

    def penalty(f):
        def of(t):
            g = sg.grad(f)(t)
            return np.sum((g.to_dense() if hasattr(g, "to_dense") else g) ** 2)

        gradient = sg.grad(of)(table)
        return gradient.to_dense() if hasattr(gradient, "to_dense") else gradient

    ours = penalty(lambda t: use(dist.mirror(t, mean=False), RANK))
    # Every rank's penalty is that of the one process, and this is the gradient of their sum.
    assert_allclose(ours / SIZE, penalty(lambda t: sum(use(t, r) for r in RANKS)))
