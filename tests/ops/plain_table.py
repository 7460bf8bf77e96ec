"""The op table: functions that give plain values."""

import numpy as np

from tests.ops.rows import array, real_row


def empty_like(x):
    return np.empty_like(x).shape


empty_like.checks = np.empty_like

UNARY = """all any isfinite isinf isnan isposinf isneginf signbit logical_not sign floor ceil trunc rint round
around argmax argmin argsort nonzero flatnonzero argwhere count_nonzero shape ndim size result_type
iscomplexobj isrealobj tril_indices_from triu_indices_from diag_indices_from zeros_like ones_like where
iscomplex isreal"""
BINARY = """equal not_equal less less_equal greater greater_equal isclose allclose array_equal isin
intersect1d logical_and logical_or logical_xor floor_divide"""

PLAIN_ROWS = [
    *(real_row(getattr(np, name), array(3, 3)) for name in UNARY.split()),
    *(real_row(getattr(np, name), array(2, 3), array(3)) for name in BINARY.split()),
    real_row(np.argpartition, array(5), 2),
    real_row(np.searchsorted, [-1, 0, 1], array(4)),
    real_row(np.digitize, array(4), [-1, 0, 1]),
    real_row(np.full_like, array(2), 7),
    real_row(np.astype, array(3), np.int32),
    real_row(empty_like, array(2)),
]
