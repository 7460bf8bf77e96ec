"""Functions of `scipy.special`, which is slow to import and so is loaded only when one of them is called."""

from __future__ import annotations

import math
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import scipy

from sparse_grad.autodiff._authoring import cast, conj, implements, plain, primitive

from ._activations import sigmoid
from ._elementwise import rule_from_input, rule_from_result
from ._support import as_floating, narrow, widen

_ERF_SLOPE = 2 / math.sqrt(math.pi)
_LOG_ROOT_2PI = math.log(2 * math.pi) / 2


def _rule_for(name: str) -> Any:
    def forward(*args: Any) -> Any:
        return getattr(scipy.special, name)(*args)

    return lambda rule: implements(f"scipy.special.{name}")(primitive(forward, name)(rule))


def _log_normal_density(x: Any) -> Any:
    return -0.5 * x * x - _LOG_ROOT_2PI


_rule_for("expit")(rule_from_result(lambda y: y * (1 - y)))
_rule_for("log_expit")(rule_from_input(lambda x: scipy.special.expit(-x)))
_rule_for("logit")(rule_from_input(lambda x: 1 / (x * (1 - x))))
_rule_for("erf")(rule_from_input(lambda x: _ERF_SLOPE * np.exp(-x * x)))
_rule_for("erfc")(rule_from_input(lambda x: -_ERF_SLOPE * np.exp(-x * x)))
_rule_for("erfinv")(rule_from_result(lambda y: np.exp(y * y) / _ERF_SLOPE))
_rule_for("erfcinv")(rule_from_result(lambda y: -np.exp(y * y) / _ERF_SLOPE))
_rule_for("ndtr")(rule_from_input(lambda x: np.exp(_log_normal_density(x))))
_rule_for("ndtri")(rule_from_result(lambda y: np.exp(-_log_normal_density(y))))
_rule_for("entr")(rule_from_input(lambda x: -1 - np.log(x)))
_rule_for("gammaln")(rule_from_input(lambda x: scipy.special.digamma(x)))
_rule_for("digamma")(rule_from_input(lambda x: polygamma(1, x)))


@_rule_for("gamma")
def _gamma(out: Any, x: Any) -> Any:
    return lambda g: g * conj(out * scipy.special.digamma(x))


@_rule_for("log_ndtr")
def _log_ndtr(out: Any, x: Any) -> Any:
    return lambda g: g * conj(np.exp(_log_normal_density(x) - out))


@_rule_for("betaln")
def _betaln(out: Any, a: Any, b: Any) -> Any:
    digamma = scipy.special.digamma
    return lambda g: g * (digamma(a) - digamma(a + b)), lambda g: g * (digamma(b) - digamma(a + b))


@_rule_for("beta")
def _beta(out: Any, a: Any, b: Any) -> Any:
    digamma = scipy.special.digamma
    return (
        lambda g: g * out * (digamma(a) - digamma(a + b)),
        lambda g: g * out * (digamma(b) - digamma(a + b)),
    )


@primitive(lambda kind, n, x: cast(getattr(scipy.special, f"{kind}v")(n, widen(x)), x.dtype), "bessel")
def _bessel(out: Any, kind: str, n: int, x: Any) -> Any:
    return None, None, lambda g: g * _bessel_slope(kind, n, x)


def _bessel_slope(kind: str, n: int, x: Any) -> Any:
    below, above = _bessel(kind, n - 1, x), _bessel(kind, n + 1, x)
    return (below + above if kind == "i" else below - above) / 2


for _kind, _order in product("ijy", (0, 1)):
    _rule_for(f"{_kind}{_order}")(rule_from_input(partial(_bessel_slope, _kind, _order)))


def _away_from(pole: int, y: Any, x: Any) -> Any:
    """Move `y` from the pole of the logarithm to its zero wherever the factor `x` is 0."""
    return np.where(np.equal(x, 0) & np.equal(y, pole), pole + 1, y)


@_rule_for("xlogy")
def _xlogy(out: Any, x: Any, y: Any) -> Any:
    return lambda g: g * conj(np.log(_away_from(0, y, x))), lambda g: g * conj(x / _away_from(0, y, x))


@_rule_for("xlog1py")
def _xlog1py(out: Any, x: Any, y: Any) -> Any:
    return (
        lambda g: g * conj(np.log1p(_away_from(-1, y, x))),
        lambda g: g * conj(x / (1 + _away_from(-1, y, x))),
    )


@_rule_for("rel_entr")
def _rel_entr(out: Any, x: Any, y: Any) -> Any:
    return lambda g: g * (np.log(x / _away_from(0, y, x)) + 1), lambda g: g * -(x / _away_from(0, y, x))


@_rule_for("kl_div")
def _kl_div(out: Any, x: Any, y: Any) -> Any:
    return lambda g: g * np.log(x / _away_from(0, y, x)), lambda g: g * (1 - x / _away_from(0, y, x))


def gelu(x: Any, approximate: str = "none") -> Any:
    """Return `x` times the normal distribution function of `x`, or its ``"tanh"`` approximation."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    x = as_floating(x, "x")
    wide = widen(x)
    if approximate == "none":
        return narrow(wide * scipy.special.ndtr(wide), x.dtype)
    # (1 + tanh(z)) / 2 is sigmoid(2 z), which does not cancel in the negative tail.
    return narrow(wide * sigmoid(math.sqrt(8 / math.pi) * wide * (1 + 0.044715 * wide * wide)), x.dtype)


@primitive(lambda n, x: cast(scipy.special.polygamma(n, widen(x)), x.dtype), "polygamma")
def _polygamma(out: Any, n: np.ndarray, x: Any) -> Any:
    return None, lambda g: g * _polygamma(n + 1, x)


def polygamma(n: Any, x: Any) -> Any:
    """Return the `n`-th derivative of the digamma function at the real `x`. `n` holds integers from 0 up."""
    order = np.asarray(plain(n))
    if order.dtype.kind not in "iu":
        raise TypeError(f"n must be an integer or an array of integers, got dtype {order.dtype}")
    if (order < 0).any():
        raise ValueError(f"n must not be negative, got {order.min()}")
    return _polygamma(order.astype(np.int64), as_floating(x, "x"))


@primitive(lambda x, q: scipy.special.zeta(x, q), "zeta")
def _zeta(out: Any, x: Any, q: Any) -> Any:
    return None, lambda g: g * -x * _zeta(x + 1, q)


def zeta(x: Any, q: Any) -> Any:
    """Return the Hurwitz zeta function, the sum of ``(q + k) ** -x`` over k ≥ 0. Only `q` may be traced."""
    q = as_floating(q, "q")
    x = q.dtype.type(x) if type(x) in (int, float) else as_floating(x, "x")
    return narrow(_zeta(widen(x), widen(q)), np.result_type(x.dtype, q.dtype))
