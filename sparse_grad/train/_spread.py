"""Gradients that differ from rank to rank, from which no rank may decide anything alone."""

import gc
from collections.abc import Iterable, Sequence
from typing import Any

from rowtensor.lowlevel import RowStore
from sparse_grad import _job
from sparse_grad.autodiff import Gradients
from sparse_grad.autodiff._tree import leaves


def placement_in_job(store: RowStore) -> str:
    """The store's placement, which is "replicated" for all that a process holds by itself."""
    layout = store.layout
    if layout.placement == "replicated":
        return layout.placement
    has_others = _job.running_with_others() if layout.shard is None else layout.is_partial
    return layout.placement if has_others else "replicated"


def likely_placements(gradients: Sequence[Any]) -> list[str]:
    """For gradients that have lost their Parameters, the placement of a Parameter of the same shape."""

    def by_shape() -> list[str]:
        spread = {
            s.shape: p for s in list(RowStore.unreplicated) if (p := placement_in_job(s)) != "replicated"
        }
        return [spread.get(getattr(gradient, "shape", None), "replicated") for gradient in gradients]  # type: ignore[arg-type]

    if set(placements := by_shape()) <= {"replicated"}:
        return placements
    gc.collect()  # that Parameter may be one that is no longer used
    return by_shape()


def check_needs_no_reducer(grads: Any, call: str) -> None:
    """Refuse gradients from which the ranks would reach different results for Parameters that they share."""
    if not RowStore.unreplicated or not _job.running_with_others():
        return
    items = leaves(grads, lambda item: isinstance(item, Gradients))
    known = [param._store for item in items if isinstance(item, Gradients) for param in item.params]
    lost = [item for item in items if item is not None and not isinstance(item, Gradients)]
    placements = {*map(placement_in_job, known), *likely_placements(lost)}
    if "sharded" in placements or placements == {"local", "replicated"}:
        kind = "sharded" if "sharded" in placements else "local"
        raise ValueError(
            f"grads has the gradient of a {kind} Parameter, so each rank would get another result, and they "
            f"would come apart; give {call} the Gradients that the reducer returned, and "
            "reducer=dist.GradReducer()"
        )


def check_has_no_shards(stores: Iterable[RowStore]) -> None:
    if "sharded" in map(placement_in_job, stores):
        raise ValueError(
            "the optimizer has a sharded Parameter, so the ranks would come apart; "
            "give TrainStep reducer=dist.GradReducer()"
        )
