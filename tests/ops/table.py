"""The op table: calls of NumPy's and SciPy's functions. Those of our own are in `table_ops.py`."""

import operator

import numpy as np
from scipy import special

from tests.ops.rows import Input, array, between, invertible, positive, real, real_row, row, with_zeros

BROADCASTS = [((2, 3), (2, 3)), ((2, 1, 3), (4, 1)), ((), (3,)), ((), ()), ((0, 3), (3,))]
MASK = np.array([[True, False, True], [False, True, True]])


def unary(functions, low=-2.0, high=2.0, make=row):
    return [make(f, between(low, high, *shape)) for f in functions for shape in [(2, 3), (), (0, 2)]]


def binary(functions, draw=array, make=row):
    return [
        *(make(f, draw(*a), draw(*b)) for f in functions for a, b in BROADCASTS),
        *(make(f, *args) for f in functions for args in [(draw(3), 1.25), (3, draw(3))]),
    ]


def reductions(functions, make=row):
    settings = [{}, {"axis": -2}, {"axis": 0, "keepdims": True}, {"axis": (0, -1)}, {"keepdims": True}]
    return [
        *(make(f, array(2, 3, 4), **kwargs) for f in functions for kwargs in settings),
        *(make(f, array(0, 3), 1) for f in functions),
    ]


def wrapping(function):
    """Make the decorated call a row's stand-in for `function`."""

    def rename(call):
        call.__name__, call.checks = function.__name__, function
        return call

    return rename


def method(name):
    def call(x, *args, **kwargs):
        return getattr(x, name)(*args, **kwargs)

    call.__name__ = f"ndarray.{name}"
    return call


@wrapping(np.partition)
def kth_entry(x, kth, axis, **options):
    """The order of the other entries depends on the dtype and the processor."""
    return np.take(np.partition(x, kth, axis, **options), kth, axis)


ARITHMETIC = [
    *binary([np.add, np.subtract, np.multiply, operator.add, operator.sub, operator.mul]),
    *binary([np.divide, operator.truediv, np.power, operator.pow], positive),
    *binary([np.logaddexp, np.logaddexp2, np.arctan2, np.hypot, np.copysign], make=real_row),
    *binary([np.remainder, np.fmod, operator.mod], make=real_row),
    *(row(operator.pow, array(2, 3), exponent) for exponent in (0, 1, 2, 3, -1, np.arange(3, dtype="i1"))),
    row(operator.pow, positive(3), 0.5),
    row(np.multiply, real(3), array(3)),
    row(np.power, positive(3), real(3)),
    *unary([np.negative, np.positive, operator.neg, np.square, np.abs, abs, np.exp, np.exp2, np.expm1]),
    *unary([np.sin, np.cos, np.sinh, np.cosh, np.tanh, np.arctan, np.arcsinh]),
    *unary([np.sqrt, np.reciprocal, np.log, np.log1p, np.log2, np.log10], 0.5),
    *unary([np.tan, np.arcsin, np.arccos, np.arctanh], -0.8, 0.8),
    *unary([np.arccosh], 1.2),
    *unary([np.fabs, np.cbrt, np.deg2rad, np.radians, np.rad2deg, np.degrees], make=real_row),
]

COMPLEX = [
    *unary([np.real, np.imag, np.conj, np.angle, lambda x: x.real * x.imag, method("conj")]),
    row(np.angle, array(3), deg=True),
    row(np.sign, array(3)),
]

SPECIAL = [
    *unary([special.expit, special.log_expit, special.erf, special.erfc], make=real_row),
    *unary([special.ndtr, special.log_ndtr], make=real_row),
    *unary([special.logit, special.erfinv, special.erfcinv, special.ndtri], 0.1, 0.9, real_row),
    *unary([special.gamma, special.gammaln, special.digamma], 0.5, 3, real_row),
    *unary([special.gammaln, special.digamma], -1.8, -1.2, real_row),
    *binary([special.xlogy, special.xlog1py, special.beta, special.betaln], positive, real_row),
    *unary([special.i0, special.i1, special.j0, special.j1], make=real_row),
    *unary([special.y0, special.y1], 0.5, 3, real_row),
    *(real_row(f, with_zeros(1, 3)) for f in (special.i1, special.j1, np.sinc)),
    *unary([np.sinc, np.real_if_close]),
    real_row(np.sinc, between(-0.2, 0.2, 8)),
]

SELECTION = [
    *binary([np.maximum, np.minimum, np.fmax, np.fmin], make=real_row),
    *(real_row(np.clip, array(4, 3), *bounds) for bounds in [(-1, 1), (None, 0.5), (0, None), (1, -1)]),
    real_row(np.clip, array(4, 3), between(-1, 0, 3), between(0, 1, 4, 1)),
    real_row(np.clip, array(), a_min=-3, a_max=3),
    real_row(method("clip"), array(4, 3), min=0),
    row(np.where, MASK, array(3), array(4, 1, 1)),
    row(np.where, MASK, array(2, 3), 0.0),
    row(np.where, True, array(), array(0)),
    *unary([np.nan_to_num]),
    *(row(f, array(*s), k) for f in (np.triu, np.tril) for s, k in [((3, 4), 0), ((2, 3, 3), -1), ((3,), 1)]),
    *(row(np.sort, array(3, 4), axis) for axis in (0, -1, None)),
    *(real_row(kth_entry, array(3, 4), *args) for args in [(1, -1), ([0, 2], 0), (5, None)]),
    real_row(kth_entry, array(5), 2, 0, kind="introselect"),
    row(np.sort, array(0, 2), kind="stable"),
]

REDUCTIONS = [
    *reductions([np.sum, np.mean, np.prod, np.var, np.std, np.linalg.norm]),
    *reductions([np.max, np.min, np.amax, np.amin, np.ptp], real_row),
    *reductions([np.nansum, np.nanmean]),
    *(
        row(method(name), array(2, 3), 1)
        for name in ("sum", "mean", "prod", "var", "std", "cumsum", "cumprod")
    ),
    *(real_row(method(name), array(2, 3), axis=0) for name in ("max", "min")),
    *(real_row(f, array()) for f in (np.sum, np.mean, np.prod, np.max, np.var, np.cumsum, np.linalg.norm)),
    *(row(f, array(3, 0), axis=1) for f in (np.sum, np.prod, np.cumsum, np.cumprod, np.linalg.norm)),
    *(row(f, with_zeros(count, 2, 5), axis=1) for f in (np.prod, np.cumprod) for count in (1, 2, 3)),
    *(row(f, array(4, 3), axis=0, ddof=1) for f in (np.var, np.std)),
    row(np.var, array(4, 3), correction=1),
    *(row(f, array(2, 7), axis) for f in (np.cumsum, np.cumprod) for axis in (None, 0, -1)),
    *(row(np.linalg.norm, array(3, 4), order, -1) for order in (1, 2, 3, 0.5, -1, np.inf, -np.inf)),
    *(row(np.linalg.norm, array(2, 3, 4), order, (2, 0)) for order in ("fro", 1, -1, np.inf, -np.inf)),
    row(np.linalg.norm, array(3, 4), 1, keepdims=True),
    row(np.linalg.vector_norm, array(2, 3, 4), axis=(0, 2), ord=3),
    row(np.linalg.vector_norm, array(2, 3, 4), keepdims=True),
    row(np.average, array(2, 3), 0),
    row(np.average, array(2, 3), 0, positive(2)),
    row(np.average, array(2, 3), weights=positive(2, 3), keepdims=True),
    *(row(np.diff, array(3, 4), *args) for args in [(), (2, 0), (0,), (5,)]),
    *(row(np.gradient, array(2, 4), *args) for args in [(), (0.5,)]),
    row(np.gradient, array(4)),
    real_row(np.gradient, array(2, 3, 4), positive(), 2, axis=(-1, 0)),
    *(row(np.linspace, array(), array(), num) for num in (0, 1, 5)),
    row(np.linspace, array(2, 1), array(3), 4, endpoint=False, axis=-1),
    row(np.linspace, 0, array(), 3),
    row(np.diff, array(2, 3), prepend=array(), append=array(2, 2)),
]

SHAPE = [
    row(np.reshape, array(2, 6), (3, -1)),
    row(np.reshape, array(), (1, 1)),
    row(method("reshape"), array(2, 6), 4, 3),
    *unary([np.ravel, method("flatten"), np.copy, method("copy"), np.transpose, lambda x: x.T]),
    row(np.expand_dims, array(2, 3), (0, -1)),
    row(np.squeeze, array(1, 3, 1)),
    row(np.squeeze, array(1, 3, 1), -1),
    row(np.transpose, array(2, 3, 4), (1, -1, 0)),
    row(np.swapaxes, array(2, 3, 4), 0, -1),
    row(np.moveaxis, array(2, 3, 4), 0, -1),
    row(np.broadcast_to, array(3, 1), (2, 3, 4)),
    *(row(np.concatenate, [array(2, 3), array(2, 0), array(2, 1)], axis) for axis in (-1, None)),
    row(np.stack, [array(2, 3), array(2, 3)], axis=-1),
    row(np.split, array(2, 6), 3, axis=-1),
    row(np.split, array(5), [1, 1, 4]),
    row(lambda x: np.astype(x, x.dtype), array(3)),
    *(
        row(f, [array(*s), array(*s)])
        for f in (np.hstack, np.vstack, np.column_stack)
        for s in [(3,), (2, 3)]
    ),
    row(np.append, array(2, 3), array(2)),
    row(np.append, array(2, 3), array(1, 3), axis=0),
    *unary([np.atleast_1d, np.atleast_2d, np.atleast_3d, np.flip]),
    row(np.array_split, array(5), 3),
    row(lambda x: np.full_like(x, x[0, 1]), array(2, 3)),
    *(row(f, array(2, 3, 4)) for f in (np.matrix_transpose, np.linalg.matrix_transpose)),
    *(row(np.tile, array(*s), reps) for s in [(2, 3), (), (0, 2)] for reps in (2, (2, 1, 3), (0, 2))),
    *(row(np.repeat, array(2, 3), *args) for args in [(2,), (3, 0), ([2, 0, 1], -1), (0, 1), ([2], 1)]),
    row(method("repeat"), array(), 3),
    *(
        row(np.pad, array(2, 3), width, mode)
        for width in (1, (0, 2), ((5, 0), (1, 7)))
        for mode in ("constant", "edge", "reflect", "symmetric", "wrap")
    ),
    row(np.pad, array(0, 2), 1, constant_values=3.0),
    row(np.pad, array(1, 2), 2, mode="reflect"),
    *(row(np.flip, array(2, 3, 4), axis) for axis in (-1, (0, 2))),
    *(row(np.rot90, array(2, 3, 4), *args) for args in [(), (2,), (-1, (2, 0))]),
    *(row(np.rollaxis, array(2, 3, 4), *args) for args in [(2,), (0, 3), (-1, 1), (0, -1)]),
    row(np.fliplr, array(2, 3)),
    row(np.flipud, array(2, 3)),
    *(row(np.roll, array(3, 4), *args) for args in [(2,), (-5, -1), ((1, 2), (0, 1))]),
]

INDEXING = [
    *(
        row(operator.getitem, array(2, 3), key)
        for key in [
            *(0, (-1, 1), np.s_[::-1, None, ::2], np.s_[..., 1:1], MASK, np.array([1, -1, 0])),
            *((np.array([0, 0, 1]), np.array([2, 2, 0])), np.s_[:, [2, 0, 2]]),
        ]
    ),
    *(row(np.take, array(3, 4), np.array([[2, -1], [0, 2]]), axis) for axis in (0, -1, None)),
    row(np.take_along_axis, array(2, 3), np.array([[2, 2], [0, 1]]), -1),
    *(
        row(f, array(3, 2, 4), *args)
        for f in (np.diagonal, np.trace, method("diagonal"), method("trace"))
        for args in [(), (1, 0, -1), (-1, 2, 0), (7,)]
    ),
    *(row(np.diag, array(*shape), k) for shape in [(3,), (3, 4), (0,)] for k in (0, 1, -2)),
]

PRODUCTS = [
    *(
        row(f, array(*a), array(*b))
        for f in (np.matmul, operator.matmul, np.dot)
        for a, b in [
            *(((3,), (3,)), ((2, 3), (3,)), ((3,), (2, 3, 4)), ((2, 3), (3, 4)), ((2, 0), (0, 3))),
            *(((2, 2, 3), (3, 4)), ((2, 1, 2, 3), (3, 3, 2))),
        ]
    ),
    row(np.dot, array(), array(3)),
    row(np.outer, array(2, 2), array(3)),
    *(row(np.inner, array(*a), array(*b)) for a, b in [((3,), (3,)), ((2, 3), (4, 2, 3)), ((), (2,))]),
    row(np.vdot, array(2, 3), array(6)),
    *(row(f, array(2, 3), array(3)) for f in (np.vecdot, np.linalg.vecdot, np.linalg.matmul)),
    row(np.vecdot, array(3, 2), array(3), axis=0),
    *(row(np.kron, array(*a), array(*b)) for a, b in [((2, 3), (3, 2)), ((2,), (2, 3))]),
    row(np.cross, array(2, 3), array(3)),
    row(np.cross, array(3, 2), array(2, 3), axisa=0, axisc=0),
    *(row(np.tensordot, array(2, 3, 2), array(2, 3, 2), axes) for axes in (0, 1, ([1, -1], [1, 0]), (0, 2))),
    row(np.tensordot, array(4, 2, 3), array(2, 3)),
    row(np.einsum, "ij,jk->ik", array(2, 3), array(3, 4)),
    row(np.einsum, "kj, jB", array(2, 3), array(3, 4)),
    row(np.einsum, "bij,bjk,k->ib", array(2, 2, 3), array(2, 3, 4), array(4), optimize=True),
    row(np.einsum, "...ij,...j->...i", array(4, 1, 2, 3), array(2, 3)),
    row(np.einsum, "i...,i...", array(2, 3), array(2, 4, 1)),
    row(np.einsum, "ij,ij->i", array(2, 1), array(2, 3)),
    row(np.einsum, "ij,k->", array(2, 3), array(4)),
    row(np.einsum, "ii", array(3, 3)),
    row(np.einsum, "iji,j->ij", array(3, 2, 3), array(2)),
    row(np.einsum, ",i->i", array(), array(0)),
    row(np.einsum, array(2, 3), [0, 1], array(3, 4), [1, 30], [30, 0]),
    row(np.einsum, array(2, 3), [..., 1], array(3), [1]),
]


def hermitian(function):
    return wrapping(function)(lambda x, **kwargs: function(x @ np.conj(np.swapaxes(x, -1, -2)), **kwargs))


LINEAR_ALGEBRA = [
    *(
        row(f, invertible(*shape))
        for f in (np.linalg.inv, np.linalg.det, np.linalg.slogdet, hermitian(np.linalg.cholesky))
        for shape in [(3, 3), (2, 1, 2, 2), (1, 1), (0, 2, 2), (0, 0)]
    ),
    row(hermitian(np.linalg.cholesky), invertible(2, 3, 3), upper=True),
    *(
        row(np.linalg.solve, invertible(*a), array(*b))
        for a, b in [((3, 3), (3,)), ((2, 3, 3), (3,)), ((2, 1, 3, 3), (2, 3, 2)), ((3, 3), (3, 0))]
    ),
]


def projectors(vectors):
    """Return ``v vᴴ`` for each column, which does not depend on its phase."""
    return vectors[..., :, None, :] * np.conj(vectors[..., None, :, :])


@wrapping(np.linalg.eigh)
def eigh(a, uplo):
    values, vectors = np.linalg.eigh(a, uplo)
    return values, projectors(vectors) if np.iscomplexobj(a) else vectors


@wrapping(np.linalg.svd)
def svd(a, full_matrices):
    u, s, vh = np.linalg.svd(a, full_matrices)
    k = s.shape[-1]
    terms = u[..., :, None, :k] * vh.mT[..., None, :, :k]
    return s, terms, projectors(u[..., k:]).sum(-1), projectors(vh.mT[..., k:]).sum(-1)


@wrapping(np.linalg.qr)
def complete_qr(a):
    q, r = np.linalg.qr(a, "complete")
    return q[..., : a.shape[-1]], projectors(q[..., a.shape[-1] :]).sum(-1), r


@wrapping(np.linalg.lstsq)
def lstsq(a, b, **kwargs):
    x, residuals, _, s = np.linalg.lstsq(a, b, **kwargs)
    return x, residuals, s


@wrapping(np.linalg.pinv)
def pinv_of_product(a, b):
    return np.linalg.pinv(a @ b, rtol=1e-5)


def graded(*shape):
    """Singular values near 1, 4, 7 and so on."""
    return Input(shape, -0.3, 0.3, lambda x: x + np.eye(*shape[-2:]) * (1 + 3 * np.arange(shape[-1])))


RECTANGLES = [(3, 3), (4, 2), (2, 2, 4), (1, 1), (0, 2, 2), (2, 0)]
DECOMPOSITIONS = [
    *(
        row(f, graded(*shape), uplo)
        for f in (eigh, np.linalg.eigvalsh)
        for shape, uplo in [((3, 3), "L"), ((2, 3, 3), "U"), ((1, 1), "L"), ((0, 0), "L")]
    ),
    *(row(svd, graded(*shape), full) for shape in RECTANGLES for full in (False, True)),
    *(real_row(np.linalg.svd, graded(*shape)) for shape in [(3, 3), (2, 3)]),
    row(np.linalg.svd, graded(3, 2), compute_uv=False),
    *(
        row(f, graded(*shape))
        for f in (np.linalg.svdvals, np.linalg.qr, np.linalg.pinv)
        for shape in RECTANGLES
    ),
    row(np.linalg.qr, graded(3, 2), "r"),
    row(complete_qr, graded(4, 2)),
    row(np.linalg.pinv, graded(4, 3), 0.3),
    row(pinv_of_product, graded(4, 2), graded(2, 3)),
    *(row(lstsq, graded(*a), array(*b)) for a, b in [((4, 2), (4,)), ((4, 2), (4, 3)), ((2, 3), (2,))]),
    row(lstsq, graded(4, 3), array(4), rcond=0.3),
    *(row(np.linalg.matrix_power, between(-0.7, 0.7, 2, 2, 2), n) for n in (0, 1, 2, 5)),
    row(np.linalg.matrix_power, invertible(3, 3), -3),
    *(row(np.linalg.norm, graded(2, 3), ord) for ord in ("nuc", 2, -2)),
    row(np.linalg.norm, array(3, 2, 2), "nuc", (2, 0), True),
    *(row(np.linalg.matrix_norm, graded(2, 2, 3), ord=ord) for ord in ("fro", 2, 1)),
    *(row(f, array(2, 3, 3), offset=1) for f in (np.linalg.diagonal, np.linalg.trace)),
    *(row(f, array(3), array(3)) for f in (np.linalg.outer, np.linalg.cross)),
    row(np.linalg.tensordot, array(2, 3), array(3, 2), axes=1),
    *(
        row(np.linalg.multi_dot, [array(*shape) for shape in shapes])
        for shapes in [[(2, 3), (3,)], [(3,), (3, 2), (2,)], [(4, 1), (1, 3), (3, 2), (2, 1)]]
    ),
]

WEIGHTS = np.array([1, 3, 0, 2, 1])
KNOTS = Input((4,), -0.1, 0.1, lambda x: x + np.array([-1.5, -0.5, 0.5, 1.25]), real_only=True)
STATISTICS = [
    *reductions([np.median], real_row),
    *(real_row(np.median, array(*shape)) for shape in [(5,), ()]),
    real_row(np.quantile, array(5), 0.3),
    real_row(np.quantile, array(3, 4, 2), [[0, 0.4], [0.5, 1]], (0, 2), keepdims=True),
    real_row(np.quantile, array(1, 2), 0.5, 0),
    real_row(np.quantile, array(2, 4), between(0.4, 0.6, 2), -1),
    *(
        real_row(np.quantile, array(6), [0.1, 0.5], method=m)
        for m in ("lower", "nearest", "midpoint", "hazen")
    ),
    real_row(np.percentile, array(4), between(40, 60)),
    real_row(np.percentile, array(2, 4), [25, 90], 1),
    *(
        row(f, *args)
        for f in (np.cov, np.corrcoef)
        for args in [(array(5),), (array(3, 5),), (array(5), array(2, 5)), (array(5, 2), array(5), False)]
    ),
    row(np.cov, array(2, 5), bias=True, fweights=WEIGHTS),
    real_row(np.cov, array(2, 5), ddof=2, fweights=WEIGHTS, aweights=positive(5)),
    real_row(np.bincount, WEIGHTS, array(5), minlength=6),
    *(
        row(f, array(n), array(m), mode)
        for f in (np.convolve, np.correlate)
        for n, m in [(5, 2), (4, 3), (2, 5), (4, 4)]
        for mode in ("full", "same", "valid")
    ),
    row(np.convolve, array(), array(3)),
    row(np.interp, real(3, 4), KNOTS, array(4)),
    real_row(np.interp, between(-4, 4, 9), KNOTS, array(4), 5, -7),
    real_row(np.interp, between(-6, 6, 9), KNOTS, array(4), period=3.5),
    real_row(np.interp, array(), [0.5], array(1)),
]


def ufunc_method(name):
    return wrapping(getattr(np.ufunc, name))(lambda f, *args, **kwargs: getattr(f, name)(*args, **kwargs))


OUTER, REDUCE, ACCUMULATE, REDUCEAT = map(ufunc_method, ["outer", "reduce", "accumulate", "reduceat"])
UFUNC_METHODS = [
    *(row(OUTER, f, array(2, 2), array(3)) for f in (np.multiply, np.subtract)),
    real_row(OUTER, np.maximum, np.float16([0, 1]), array(3)),
    *(
        real_row(REDUCE, f, array(2, 3), **kwargs)
        for f in (np.add, np.multiply, np.maximum, np.minimum, np.logaddexp)
        for kwargs in [{}, {"axis": -1, "keepdims": True}, {"axis": 1, "where": MASK, "initial": 0.5}]
    ),
    row(REDUCE, np.add, array(2, 3), None),
    *(real_row(ACCUMULATE, f, array(2, 3), -1) for f in (np.add, np.multiply, np.logaddexp)),
    *(real_row(REDUCEAT, f, array(2, 5), [0, 3, 1, 1, 4], 1) for f in (np.multiply, np.maximum, np.minimum)),
    *(row(REDUCEAT, np.add, array(5, 2), starts) for starts in ([1, 3], [4, 0], WEIGHTS[:0])),
]

WHERE = [
    *(
        row(f, array(2, 2, 3), where=MASK, **kwargs)
        for f in (np.sum, np.mean, np.prod, np.var, np.std, np.nansum, np.nanmean)
        for kwargs in [{}, {"axis": -1, "keepdims": True}, {"axis": (0, 1)}]
    ),
    *(row(f, array(2, 3), 1, ddof=1, where=MASK) for f in (np.var, np.std)),
    *(real_row(f, array(2, 3), 0, where=MASK, initial=0.25) for f in (np.max, np.min)),
    real_row(np.max, array(2, 0), 1, initial=3),
]

STACKING = [
    row(np.dstack, [array(2, 3), array(2, 3, 2)]),
    *(row(f, array(2, 4, 2), at) for f in (np.hsplit, np.vsplit, np.dsplit) for at in (2, [1])),
    row(np.hsplit, array(4), 2),
    row(np.broadcast_arrays, array(2, 1), array(3), array(2, 3)),
    row(np.meshgrid, array(2), array(3)),
    row(np.meshgrid, array(2), array(3), array(), indexing="ij", sparse=True),
]

NUMPY = np.lib.NumpyVersion(np.__version__)
RECENT = []
if NUMPY >= "2.1.0":
    RECENT += [
        *(row(np.reshape, array(2, 6), (3, 4), copy=copy) for copy in (True, False)),
        row(np.reshape, array(2, 6), (3, 4), order="F", copy=True),
        row(lambda x: np.astype(x, x.dtype, device="cpu"), array(3)),
        row(np.unstack, array(2, 3), axis=-1),
        *(row(f, array(3)) for f in (np.cumulative_sum, np.cumulative_prod)),
        *(
            row(f, array(2, 3), axis=-1, include_initial=True)
            for f in (np.cumulative_sum, np.cumulative_prod)
        ),
    ]
if NUMPY >= "2.2.0":
    for batch, other in [((), ()), ((2, 1), (5,)), ((), (2,)), ((0,), ())]:
        RECENT += [
            row(np.matvec, array(*batch, 3, 4), array(*other, 4)),
            row(np.vecmat, array(*batch, 3), array(*other, 3, 4)),
        ]
if NUMPY >= "2.5.0":
    RECENT += [
        *(row(np.sort, array(3, 4), axis, descending=True) for axis in (0, -1, None)),
        row(np.sort, array(3, 4), descending=False),
    ]
if NUMPY >= "2.6.0":
    top_values = wrapping(np.top_k)(lambda *args, **kwargs: np.top_k(*args, **kwargs)[0])
    RECENT += [
        *(
            real_row(kth_entry, array(3, 4), *args, descending=True)
            for args in [(1, -1), ([0, 2], 0), (5, None)]
        ),
        *(row(top_values, array(3, 4), k, axis=axis) for k, axis in [(2, -1), (3, 0), (5, None), (0, 1)]),
        row(top_values, array(3, 4), 2, mode="smallest"),
        row(top_values, array(3, 4), 1, sorted=False),
        *reductions([np.minmax], real_row),
        *(real_row(np.minmax, array(2, 3), 0, where=MASK, initial=x) for x in (0.25, (1, -1))),
    ]

ENTROPIES = [
    *unary([special.entr], 0.2, 2, real_row),
    *binary([special.rel_entr, special.kl_div], positive, real_row),
]

FFT = [
    *(
        make(f, array(2, length), n, norm=norm)
        for f, make in [(np.fft.fft, row), (np.fft.ifft, row), (np.fft.rfft, real_row), (np.fft.irfft, row)]
        for length, n, norm in [
            *((4, None, None), (5, None, "ortho"), (5, 3, "forward"), (5, 4, "backward")),
            *((3, 7, "ortho"), (3, 8, "forward"), (3, 1, None), (3, 2, None)),
        ]
    ),
    *(
        make(f, array(3, 4, 5), **kwargs)
        for make, functions in [
            (row, [np.fft.fft2, np.fft.ifft2, np.fft.irfft2, np.fft.fftn, np.fft.ifftn, np.fft.irfftn]),
            (real_row, [np.fft.rfft2, np.fft.rfftn]),
        ]
        for f in functions
        for kwargs in [
            {},
            {"s": (3, 5), "axes": (-1, 0), "norm": "ortho"},
            {"axes": (2, 1), "norm": "forward"},
        ]
    ),
    row(np.fft.fft, array(3, 0), axis=0),
    *(row(f, array(3, 4), axes) for f in (np.fft.fftshift, np.fft.ifftshift) for axes in (None, 0)),
]

ROWS = [
    *(*ARITHMETIC, *COMPLEX, *SPECIAL, *SELECTION, *REDUCTIONS),
    *(*SHAPE, *INDEXING, *PRODUCTS, *LINEAR_ALGEBRA, *FFT),
    *(*DECOMPOSITIONS, *STATISTICS, *UFUNC_METHODS, *WHERE, *STACKING, *RECENT, *ENTROPIES),
]
