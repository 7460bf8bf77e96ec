"""Slow, plain definitions of the functions that NumPy and SciPy don't have."""

import math

import numpy as np
from scipy import special


def normalize(x, axis=-1, eps=1e-12):
    return x / np.maximum(np.sqrt(np.sum(np.abs(x) ** 2, axis, keepdims=True)), eps)


def logcumsumexp(x, axis=0, exclusive=False, reverse=False):
    x = np.moveaxis(x, axis, 0)
    out = np.empty_like(x)
    for i in range(len(x)):
        out[i] = np.log(np.exp(x[i + exclusive :] if reverse else x[: i + 1 - exclusive]).sum(axis=0))
    return np.moveaxis(out, 0, axis)


def clip_by_norm(x, max_norm, axis=None):
    return x * max_norm / np.maximum(np.sqrt(np.sum(np.abs(x) ** 2, axis, keepdims=True)), max_norm)


def solve_triangular(a, b, lower=True, adjoint=False):
    a = np.tril(a) if lower else np.triu(a)
    return np.linalg.solve(a.mT.conj() if adjoint else a, b)


def cholesky_solve(lower, b):
    return np.linalg.solve(np.tril(lower) @ np.tril(lower).mT.conj(), b)


def solve_tridiagonal(below, diagonal, above, b):
    n = diagonal.shape[-1]
    batch = np.broadcast_shapes(below.shape[:-1], diagonal.shape[:-1], above.shape[:-1])
    a, i = np.zeros((*batch, n, n), diagonal.dtype), np.arange(n)
    a[..., i[1:], i[:-1]], a[..., i, i], a[..., i[:-1], i[1:]] = below, diagonal, above
    return np.linalg.solve(a, b)


def lstsq(a, b, l2=0.0):
    rows, columns = a.shape[-2:]
    ridge = np.broadcast_to(np.sqrt(l2) * np.eye(columns), (*a.shape[:-2], columns, columns))
    return np.linalg.pinv(np.concatenate([a, ridge], axis=-2))[..., :rows] @ b


def resize_nearest(x, size, align_corners=False):
    for axis, new in zip((2, 3), size, strict=True):
        old = x.shape[axis]
        at = np.linspace(0, old - 1, new) + 0.5 if align_corners else np.arange(new) * old / new
        x = np.take(x, at.astype(int), axis)
    return x


def resize_bilinear(x, size, align_corners=False):
    for axis, new in zip((2, 3), size, strict=True):
        old = x.shape[axis]
        at = np.linspace(0, old - 1, new) if align_corners else (np.arange(new) + 0.5) * old / new - 0.5
        weights = np.array([np.interp(at, np.arange(old), unit) for unit in np.eye(old)])
        x = np.moveaxis(np.tensordot(x, weights, (axis, 0)), -1, axis)
    return x


def ps_roi_pool(features, rois, output_size, spatial_scale=1.0):
    rows, columns = np.broadcast_to(output_size, 2)
    out = np.zeros((len(rois), features.shape[1] // (rows * columns), rows, columns), features.dtype)

    def span(start, end, i, bins):
        start, end = round(start) * spatial_scale, (round(end) + 1) * spatial_scale
        size = max(end - start, 0.1) / bins
        return slice(max(math.floor(start + i * size), 0), max(math.ceil(start + (i + 1) * size), 0))

    for r, c, i, j in np.ndindex(out.shape):
        image, x1, y1, x2, y2 = rois[r]
        channel = (c * rows + i) * columns + j
        window = features[int(image), channel, span(y1, y2, i, rows), span(x1, x2, j, columns)]
        out[r, c, i, j] = window.mean() if window.size else 0
    return out


def _reduced(losses):
    def loss(*args, weights=None, reduction="mean", **kwargs):
        each = losses(*args, **kwargs) * (1 if weights is None else weights)
        return {"mean": np.mean, "sum": np.sum, "none": np.asarray}[reduction](each)

    return loss


@_reduced
def mse(prediction, target):
    return np.abs(prediction - target) ** 2


@_reduced
def focal(logits, target, gamma=2):
    p = special.expit(logits)
    missed = 1 - (p * target + (1 - p) * (1 - target))
    return -(missed**gamma) * (target * np.log(p) + (1 - target) * np.log(1 - p))


def binary_cross_entropy(logits, target, **kwargs):
    return focal(logits, target, gamma=0, **kwargs)


@_reduced
def bpr(positive, negative):
    return -np.log(special.expit(positive - negative))


@_reduced
def cosine_embedding(a, b, target, margin=0):
    cosine = np.sum(normalize(a) * normalize(b), axis=-1)
    return np.where(target == 1, 1 - cosine, np.maximum(cosine - margin, 0))


@_reduced
def softmax_cross_entropy(logits, target, mask=True):
    if target.dtype.kind == "i":
        target = np.eye(logits.shape[-1])[target]
    log_p = logits - np.log(np.sum(np.exp(logits) * mask, axis=-1, keepdims=True))
    return -np.sum(target * log_p * mask, axis=-1)


def gelu(x, approximate):
    if approximate == "tanh":
        return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
    return x * (1 + special.erf(x / np.sqrt(2))) / 2


def attention(query, key, value, mask=True, causal=False, scale=None):
    scores = np.einsum("...id,...jd->...ij", query, key) * (scale or query.shape[-1] ** -0.5)
    weights = np.exp(scores) * mask
    weights = np.tril(weights) if causal else weights
    return weights @ value / np.maximum(weights.sum(-1, keepdims=True), 1e-300)
