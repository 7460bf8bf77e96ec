"""The op table: calls of the functions in `sg.ops`, `sg.losses` and `sg`, each with its oracle."""

import operator

import numpy as np
from scipy import special

import rowtensor as rt
import sparse_grad as sg
from sparse_grad import losses, ops
from tests.ops import references as ref
from tests.ops.rows import Input, array, between, invertible, positive, real, real_row, row
from tests.ops.table import MASK

SPARSE = rt.COOTensor([[0, 1], [1, 3], [0, 3]], np.float32([1, 2, 3]), (2, 4))

IDS = np.array([2, 0, 2, 1])
ROIS = np.array(
    [[0, 0, 0, 9, 7], [1, 2.2, 1, 20, 6.8], [1, 4, 4, 4, 4], [0, -6, -6, 3, 3], [0, 30, 0, 40, 2]]
)


def written(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def added(x, indices, updates):
    x = x.copy()
    np.add.at(x, indices, updates)
    return x


INDEXING = [
    *(row(ops.gather, array(3, 4), IDS, axis).equals(np.take) for axis in (0, -1)),
    row(ops.gather, array(2, 3), IDS.reshape(2, 2), axis=1, batch_dims=1).equals(
        lambda x, indices, axis, batch_dims: np.take_along_axis(x, indices, axis)
    ),
    row(ops.gather_nd, array(3, 3, 2), IDS.reshape(2, 2)).equals(lambda x, at: x[tuple(at.T)]),
    row(ops.index_add, array(3, 2), IDS, array(4, 2)).equals(added),
    row(ops.set_slice, array(3, 4), np.s_[1:, ::2], array(2)).equals(written),
]

SPARSE = [
    row(sg.embedding_lookup, array(4, 2), IDS).equals(rt.embedding_lookup),
    *(
        real_row(sg.embedding_bag, array(4, 2), IDS, np.array([0, 3, 3, 4]), **kwargs).equals(
            rt.embedding_bag
        )
        for kwargs in [{"mode": "max"}, {"weights": positive(4)}, {"mode": "mean", "weights": positive(4)}]
    ),
    *(
        real_row(getattr(sg, name), array(5, 2), np.array([1, 0, -1, 1, 1])).equals(getattr(rt, name))
        for name in ("segment_sum", "segment_mean", "segment_prod", "segment_max", "segment_min")
    ),
    real_row(sg.sparse_matmul, SPARSE, array(4, 2)).equals(lambda a, table: a.to_dense() @ table),
    *(
        row(operator.matmul, *operands).equals(lambda a, b: rt.to_dense(a) @ rt.to_dense(b))
        for operands in [
            (SPARSE, array(4, 2)),
            (SPARSE, array(4)),
            (array(3, 2), SPARSE),
            (array(2), SPARSE.to_scipy().tocsr()),
        ]
    ),
]

ACTIVATIONS = [
    *(
        real_row(f, array(*shape)).equals(reference)
        for f, reference in [
            (ops.relu, lambda x: x * (x > 0)),
            (ops.sigmoid, special.expit),
            (ops.softplus, lambda x: np.log1p(np.exp(x))),
        ]
        for shape in [(2, 3), (), (0, 2)]
    ),
    *(
        real_row(f, array(*shape), axis=axis).equals(reference)
        for f, reference in [
            (ops.softmax, special.softmax),
            (ops.log_softmax, special.log_softmax),
            (ops.logsumexp, special.logsumexp),
        ]
        for shape, axis in [((2, 3), -1), ((2, 3, 2), (0, 2)), ((2, 3), None), ((0, 3), 1)]
    ),
    real_row(ops.logsumexp, array(2, 3), axis=0, keepdims=True).equals(special.logsumexp),
    real_row(ops.logsumexp, array()).equals(lambda x: x),
    *(
        real_row(ops.logcumsumexp, array(*shape), axis, reverse=reverse).equals(ref.logcumsumexp)
        for shape, axis in [((4, 2), 0), ((2, 3), -1), ((0, 2), 0)]
        for reverse in (False, True)
    ),
    *(
        real_row(lambda x, r: np.exp(ops.logcumsumexp(x, -1, True, r)), array(2, 4), reverse).equals(
            lambda x, r: (
                (np.cumsum(np.exp(x)[:, ::-1], -1)[:, ::-1] if r else np.cumsum(np.exp(x), -1)) - np.exp(x)
            )
        )
        for reverse in (False, True)
    ),
]

NORMS = [
    *(
        row(ops.normalize, array(3, 4), *args).equals(ref.normalize)
        for args in [(), (0,), ((0, 1),), (1, 9.0)]
    ),
    *(
        row(ops.clip_by_norm, array(4, 3), *args).equals(ref.clip_by_norm)
        for args in [(1.0,), (99.0,), (2.0, -1)]
    ),
    real_row(ops.clip_by_norm, array(4, 3), positive()).equals(ref.clip_by_norm),
]

SPECIAL = [
    *(real_row(ops.polygamma, n, positive(2, 3)).equals(special.polygamma) for n in (0, 2, np.arange(3))),
    real_row(ops.zeta, 2.5, positive(3)).equals(special.zeta),
    real_row(ops.zeta, np.float32([[2], [3]]), positive(3)).equals(special.zeta),
    real_row(ops.polar, positive(2, 1), array(3)).equals(lambda r, angle: r * np.exp(1j * angle)),
]

SYSTEMS = [
    ((3, 3), (3,)),
    ((3, 3), (2, 3, 2)),
    ((2, 1, 3, 3), (2, 3, 1)),
    ((2, 3, 3), (3,)),
    ((0, 3, 3), (3, 2)),
]
SOLVES = [
    *(
        row(ops.solve_triangular, invertible(*a), array(*b), lower, adjoint).equals(ref.solve_triangular)
        for a, b in SYSTEMS
        for lower in (True, False)
        for adjoint in (True, False)
    ),
    *(row(ops.cholesky_solve, invertible(*a), array(*b)).equals(ref.cholesky_solve) for a, b in SYSTEMS),
    *(
        row(
            ops.solve_tridiagonal, array(n - 1), between(5, 7, *batch, n), array(*batch, n - 1), array(*b)
        ).equals(ref.solve_tridiagonal)
        for n, batch, b in [
            (4, (), (4,)),
            (4, (2, 1), (3, 4, 2)),
            (2, (2,), (2,)),
            (1, (), (1, 2)),
            (3, (0,), (3,)),
        ]
    ),
    *(
        row(ops.lstsq, invertible(*a), array(*b), *l2).equals(ref.lstsq)
        for a, b in [
            ((4, 2), (4,)),
            ((2, 4), (2, 3)),
            ((3, 3), (2, 3, 1)),
            ((2, 4, 2), (4, 2)),
            ((2, 2, 3), (2,)),
        ]
        for l2 in [(), (0.5,), (Input((), 0.5, 2, real_only=True),)]
    ),
]

IMAGES = [
    *(
        real_row(f, array(*shape), size, align_corners).equals(reference)
        for f, reference in [
            (ops.resize_nearest, ref.resize_nearest),
            (ops.resize_bilinear, ref.resize_bilinear),
        ]
        for shape, size in [((2, 2, 3, 4), (7, 2)), ((1, 1, 1, 4), (3, 1)), ((0, 1, 2, 2), (2, 3))]
        for align_corners in (False, True)
    ),
    real_row(ops.ps_roi_pool, array(2, 8, 4, 5), ROIS, 2, 0.5).equals(ref.ps_roi_pool),
    real_row(ops.ps_roi_pool, array(2, 6, 8, 9), ROIS, (2, 3)).equals(ref.ps_roi_pool),
    real_row(ops.ps_roi_pool, array(1, 4, 2, 2), ROIS[:0], 2).equals(ref.ps_roi_pool),
]

ATTENTION = [
    *(
        real_row(ops.gelu, array(*shape), kind).equals(ref.gelu)
        for shape in [(2, 3), ()]
        for kind in ("none", "tanh")
    ),
    *(
        real_row(ops.attention, array(2, 2, 4), array(3, 4), array(2, 3, 2), **kwargs).equals(ref.attention)
        for kwargs in [{}, {"mask": MASK, "scale": 0.7}, {"causal": True}, {"mask": ~MASK, "causal": True}]
    ),
]

LOSSES = [
    real_row(getattr(losses, name), *args, **kwargs, **common).equals(getattr(ref, name))
    for name, args, kwargs in [
        ("mse", (array(2), array(2)), {}),
        ("binary_cross_entropy", (array(2), between(0, 1, 2)), {}),
        ("binary_cross_entropy", (array(2), np.array([1, 0])), {}),
        ("focal", (array(2), between(0.1, 0.9, 2)), {}),
        ("focal", (array(2), np.array([True, False])), {"gamma": 0.5}),
        ("bpr", (array(2), array(2)), {}),
        ("cosine_embedding", (array(2, 3), array(2, 3), np.array([1, -1])), {"margin": -0.9}),
        ("softmax_cross_entropy", (array(2, 3), np.array([2, 1])), {}),
        ("softmax_cross_entropy", (array(2, 3), np.array([2, 1])), {"mask": MASK}),
        ("softmax_cross_entropy", (array(2, 3), between(0, 1, 2, 3)), {}),
        ("softmax_cross_entropy", (array(2, 3), between(0, 1, 2, 3)), {"mask": MASK}),
    ]
    for common in [
        {},
        {"reduction": "none"},
        {"weights": positive(2)},
        {"reduction": "sum", "weights": real(2)},
    ]
]

ROWS = [*INDEXING, *SPARSE, *ACTIVATIONS, *NORMS, *SPECIAL, *SOLVES, *IMAGES, *ATTENTION, *LOSSES]
