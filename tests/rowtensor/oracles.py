"""The operations, written slowly and plainly in NumPy's widest types. Inputs must be valid."""

import math
from itertools import pairwise

import ml_dtypes
import numpy as np


def wide(a):
    a = np.asarray(a)
    return a.astype(
        {"c": np.complex128, "i": np.int64, "u": np.int64, "b": np.int64}.get(a.dtype.kind, float)
    )


def narrow(a, dtype):
    with np.errstate(over="ignore"):
        return a.astype(dtype)


def scatter(indices, values, shape):
    """The dense equivalent of entries. `indices` is (n,) for rows, or (n, ndim) for elements."""
    terms = wide(values)
    dense = np.zeros(shape, terms.dtype)
    for index, term in zip(np.asarray(indices).tolist(), terms, strict=True):
        dense[tuple(index) if isinstance(index, list) else index] += term
    return narrow(dense, values.dtype)


def lookup(table, ids, row_offset=None, padding_idx=None):
    out = np.zeros(ids.shape + table.shape[1:], table.dtype)
    for position in np.ndindex(ids.shape):
        row = int(ids[position]) - (row_offset or 0)
        if int(ids[position]) != padding_idx and 0 <= row < len(table):
            out[position] = table[row]
    return out


def _bags(ids, offsets, weights, padding_idx):
    """The positions, rows and weights of the ids that count, for each bag."""
    if offsets is None:
        offsets = np.arange(len(ids) + 1) * ids.shape[1]
    ids = np.ravel(ids)
    weights = np.ones(len(ids), np.int64) if weights is None else wide(weights).ravel()
    for start, stop in pairwise(np.asarray(offsets).tolist()):
        positions = [p for p in range(start, stop) if int(ids[p]) != padding_idx]
        yield positions, ids[positions].astype(np.int64), weights[positions]


def bag(table, ids, offsets=None, mode="sum", weights=None, padding_idx=None):
    bags = list(_bags(ids, offsets, weights, padding_idx))
    out = wide(np.zeros((len(bags), *table.shape[1:]), table.dtype))
    for b, (positions, rows, factors) in enumerate(bags):
        if not positions:
            continue
        members = wide(table[rows])
        total = sum(factor * member for factor, member in zip(factors, members, strict=True))
        if mode == "max":
            out[b] = members.max(axis=0)
        elif mode == "sum":
            out[b] = total
        elif factors.sum() != 0:
            out[b] = total / factors.sum()
    return narrow(out, table.dtype)


def bag_gradients(table, ids, offsets, dout, mode="sum", weights=None, padding_idx=None):
    """The gradients of the table and of the weights, for real values."""
    table_gradient, weights_gradient = np.zeros(table.shape), np.zeros(ids.size)
    for (positions, rows, factors), upstream in zip(
        _bags(ids, offsets, weights, padding_idx), wide(dout), strict=True
    ):
        members = wide(table[rows])
        divisor = factors.sum() if mode == "mean" else 1
        if not positions or divisor == 0:
            continue
        centre = np.tensordot(factors, members, 1) / divisor if mode == "mean" else 0
        for i, position in enumerate(positions):
            share = members.argmax(axis=0) == i if mode == "max" else factors[i] / divisor
            table_gradient[rows[i]] += share * upstream
            weights_gradient[position] = np.sum((members[i] - centre) * upstream) / divisor
    return narrow(table_gradient, dout.dtype), weights_gradient.reshape(ids.shape)


def _empty_segment(kind, dtype):
    if kind in ("max", "min"):
        limits = np.iinfo(dtype.name) if dtype.kind in "iu" else ml_dtypes.finfo(dtype.type)
        return limits.min if kind == "max" else limits.max
    return kind == "prod"


def segment(kind, data, ids, num_segments):
    rows = wide(data).reshape(ids.size, *data.shape[ids.ndim :])
    out = np.zeros((num_segments, *rows.shape[1:]), rows.dtype)
    for s in range(num_segments):
        members = rows[ids.ravel() == s]
        out[s] = getattr(np, kind)(members, axis=0) if len(members) else _empty_segment(kind, data.dtype)
    return narrow(out, data.dtype)


def segment_gradient(kind, data, ids, dout):
    rows = wide(data).reshape(ids.size, *data.shape[ids.ndim :])
    gradient = np.zeros_like(rows)
    for s, upstream in enumerate(wide(dout)):
        positions = np.flatnonzero(ids.ravel() == s)
        members = rows[positions]
        for i, position in enumerate(positions):
            if kind == "prod":
                share = math.prod(np.delete(members, i, axis=0))
            elif kind in ("max", "min"):
                ties = members == getattr(np, kind)(members, axis=0)
                share = ties[i] / ties.sum(axis=0)
            else:
                share = 1 / len(members) if kind == "mean" else 1
            gradient[position] = share * upstream
    return narrow(gradient.reshape(data.shape), dout.dtype)
