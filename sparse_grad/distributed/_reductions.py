"""The collectives that reduce, each beside its gradient rule."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rowtensor import lowlevel
from rowtensor.lowlevel import as_values, dtypes, exchange_cost
from sparse_grad.autodiff._authoring import (
    TracedSparse,
    cast,
    conj,
    is_sparse,
    keeps_sparse,
    key_of,
    make_sparse,
    plain,
    resolve,
    select,
)
from sparse_grad.autodiff._trace import active_traces

from ._agreement import agreement
from ._call import Call, as_choice, as_rank, collective
from ._dense import FOLDS, Reduction, contiguous, reduce_pieces
from ._group import Group
from ._mixed import DENSE, allreduce_values, joint_form, note_on
from ._rounds import complete, even_counts, run, split
from ._world import Comm, group_of

_LINEAR = ("sum", "mean")


def allreduce(x: Any, op: str = "sum", *, algorithm: str | None = None, comm: Comm = None) -> Any:
    """Return the elementwise `sum`, `mean`, `prod`, `max` or `min` of `x` over the ranks.

    Every rank gets the same bits, and NaN propagates. For `sum` and `mean`, `x` may be sparse, or None for
    zero. Sparse values come back coalesced and list exactly the union of the ranks' rows; if any rank has a
    dense value, the result is dense. `algorithm` forces `"allgather"`, `"owner"` or `"dense"` for them.
    """
    return _allreduce(group_of(comm), "allreduce", x, op, algorithm)


def reduce(x: Any, root: int = 0, op: str = "sum", *, comm: Comm = None) -> Any:
    """Return the result of `allreduce` on `root`, and None on the other ranks."""
    group = group_of(comm)
    out = _allreduce(group, "reduce", x, op, root=root)
    return out if group.rank == root else None


def _allreduce(group: Group, name: str, x: Any, op: str, algorithm: str | None = None, root: int = 0) -> Any:
    with collective(group, name) as call:
        call.same["op"] = as_choice(op, "op", tuple(FOLDS))
        call.same["root"] = as_rank(root, "root", group)
        call.same["algorithm"] = (
            "" if algorithm is None else as_choice(algorithm, "algorithm", exchange_cost.ALGORITHMS)
        )
        value = _reducible(call, x, op)
        if group.size > 1 and is_sparse(value) and lowlevel.Moment.of(value.shape):
            raise ValueError(
                "x is the gradient of a keyed table, whose rows belong to different keys on each rank; "
                "use dist.ShardedKeyedEmbedding and a GradReducer"
            )
        call.own = note_on(value)
    form = joint_form(name, "x", call.each)
    (out,) = allreduce_values(group, [value], [form], op, algorithm)
    if form is None or not call.is_recorded:
        return out

    key = None
    if isinstance(x, TracedSparse):
        key = key_of(x) if form.kind == DENSE else _places_in(out.indices, x.indices)

    def rule(_: Any, *operands: Any) -> Callable[[Any], list[Any]]:
        def pullback(g: Any) -> list[Any]:
            g = _allreduce(group, f"the gradient of {name}", g, op if op in _LINEAR else "sum")
            if g is None or not operands:
                return [None]
            return [_own_share(group, g, operands[0], op) if key is None else select(g, key)]

        return pullback

    if form.kind == DENSE:
        return call.record(out, rule)
    return make_sparse(out.indices, call.record(out.values, rule), out.shape)


def _reducible(call: Call, x: Any, op: str) -> Any:
    if x is not None and not is_sparse(x):
        array = call.operand(x)
        Reduction.of(op, array.dtype)
        return array
    if op not in _LINEAR:
        raise TypeError(
            f"op {op!r} needs a dense x, got {type(x).__name__}; only 'sum' and 'mean' are sparse"
        )
    if isinstance(x, TracedSparse):
        return make_sparse(x.indices, call.operand(x.values), x.shape)
    return x


def _places_in(union: np.ndarray, indices: np.ndarray) -> Any:
    """Return the index that picks, from the values of a reduced tensor, those of one rank's entries."""
    if union.ndim == 2:
        inverse = np.unique(np.concatenate([union, indices]), axis=0, return_inverse=True)[1]
        return inverse.reshape(-1)[len(union) :]
    if indices.ndim == 2:
        return (np.searchsorted(union, indices[:, 0]), *indices.T[1:])
    return np.searchsorted(union, indices)


def _own_share(group: Group, g: Any, x: Any, op: str) -> Any:
    """Return the gradient of this rank's `x`, given that of the reduced value. Collective."""
    if op in _LINEAR:
        return g
    x = x if hasattr(x, "dtype") else np.asarray(x)
    wide = dtypes.accumulator(x.dtype)
    if op == "prod":
        # The product of the others: dividing the whole product by x would fail at zeros and on underflow.
        factors = _allgather(group, "the gradient of a product over ranks", np.expand_dims(x, 0))
        others = select(factors, np.array(group.others, np.int64), False)
        return cast(g, wide) * conj(np.prod(cast(others, wide), axis=0))
    own = np.asarray(plain(x))
    wins = (own == _allreduce(group, f"the gradient of a {op} over ranks", own, op)) | np.isnan(own)
    winners = _allreduce(group, f"the gradient of a {op} over ranks", wins.astype(np.int32), "sum")
    return np.where(wins, cast(g, wide) / winners.astype(wide), 0)


def _any_arrived(group: Group, name: str, g: Any) -> bool:
    """Tell whether any rank used the result. If none did, zeros would list rows, or make a gradient dense."""
    with agreement(group, f"the gradient of {name}") as terms:
        terms.own = g is not None
    return any(terms.each)


def allgather(x: Any, *, comm: Comm = None) -> Any:
    """Return the ranks' arrays joined on axis 0, on which their lengths may differ. A scalar is one row."""
    return _allgather(group_of(comm), "allgather", x)


def _allgather(group: Group, name: str, x: Any) -> Any:
    with collective(group, name) as call:
        array, shape = call.rows_to_join(x)
    out = lowlevel.empty((sum(call.each), *array.shape[1:]), array.dtype)
    pieces = split(out, call.each)
    pieces[group.rank][...] = array
    group.exchange(*complete(group, pieces))
    counts, joined_shape, dtype = call.each, out.shape, out.dtype

    def pullback(g: Any) -> list[Any]:
        if not _any_arrived(group, name, g):
            return [None]
        g = np.zeros(joined_shape, dtype) if g is None else g
        return [_reduce_scatter(group, f"the gradient of {name}", g, "sum", counts).reshape(shape)]

    return call.record(out, lambda *_: pullback)


def reduce_scatter(x: Any, op: str = "sum", *, comm: Comm = None) -> Any:
    """Reduce `x` over the ranks, and return this rank's part of axis 0, split as by `np.array_split`."""
    return _reduce_scatter(group_of(comm), "reduce_scatter", x, op)


def _reduce_scatter(group: Group, name: str, x: Any, op: str, counts: list[int] | None = None) -> Any:
    with collective(group, name) as call:
        array = call.operand(x)
        if array.ndim == 0:
            raise ValueError(f"x of {name} must have an axis to split, got shape ()")
        reduction = Reduction.of(as_choice(op, "op", tuple(FOLDS)), array.dtype)
        call.same.update({"op": op, "the shape of x": array.shape, "the dtype of x": array.dtype.name})
    pieces = split(contiguous(array, reduction.sent), counts or even_counts(len(array), group.size))
    shape = pieces[group.rank].shape
    out = run(group, reduce_pieces(group, pieces, reduction, lowlevel.empty(shape, reduction.dtype)))

    def rule(_: Any, x: Any) -> Callable[[Any], list[Any]]:
        def pullback(g: Any) -> list[Any]:
            if not _any_arrived(group, name, g):
                return [None]
            g = _allgather(
                group, f"the gradient of {name}", np.zeros(shape, reduction.dtype) if g is None else g
            )
            return [g / group.size if op == "mean" else _own_share(group, g, x, op)]

        return pullback

    return call.record(out, rule)


def mirror(x: Any, mean: bool = True, *, comm: Comm = None) -> Any:
    """Return `x`, which is the same on all ranks; its gradient is averaged over them.

    It is summed if not `mean`, and stays sparse if it is. Outside differentiation nothing is communicated.
    """
    group = group_of(comm)
    if not active_traces():
        return resolve(x)
    with collective(group, "mirror") as call:
        # Not `call.operand`, which might copy a table.
        value = as_values(plain(x), "x of mirror")
        call.operands.append(x)
        call.same.update(
            {"mean": bool(mean), "the shape of x": value.shape, "the dtype of x": value.dtype.name}
        )

    @keeps_sparse
    def pullback(g: Any) -> list[Any]:
        return [_allreduce(group, "the gradient of mirror", g, "mean" if mean else "sum")]

    return call.record(value, lambda *_: pullback)
