"""The gradient exchange of data-parallel training."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rowtensor import COOTensor, RowTensor
from rowtensor.lowlevel import as_values, dtypes, exchange_cost
from sparse_grad.autodiff import Gradients, Parameter
from sparse_grad.train._spread import likely_placements

from ._agreement import agreement, common, fail_next_call
from ._call import as_choice
from ._in_step import Replicas
from ._mixed import allreduce_values, joint_form, note_on
from ._replicas import refuse_keyed
from ._world import Comm, group_of


class GradReducer:
    """Averages gradients over the ranks, or sums them if not `mean`. Call it, or give it to `TrainStep`.

    Dense and sparse gradients travel together in a few messages, however many there are. With a `wire_dtype`
    of float16 or bfloat16 they travel in that type, and are summed in their own. For `algorithm`, see
    `allreduce`.

        step = sg.TrainStep(loss, optimizer, reducer=dist.GradReducer())
    """

    def __init__(
        self,
        mean: bool = True,
        wire_dtype: DTypeLike | None = None,
        *,
        algorithm: str | None = None,
        comm: Comm = None,
    ) -> None:
        self.mean = bool(mean)
        self.wire_dtype = None if wire_dtype is None else np.dtype(dtypes.as_dtype(wire_dtype).name)
        if self.wire_dtype is not None and not dtypes.is_half(self.wire_dtype):
            raise ValueError(f"wire_dtype must be float16, bfloat16 or None, got {self.wire_dtype}")
        self.algorithm = (
            None if algorithm is None else as_choice(algorithm, "algorithm", exchange_cost.ALGORITHMS)
        )
        self.comm = comm

    def __call__(self, grads: Sequence[Any]) -> Any:
        """Return the gradients with those of replicated Parameters reduced, the same bits on every rank.

        The gradient of a sharded Parameter is already summed over the ranks, and is only divided for `mean`.
        That of a local one comes back as it is. In a sequence that isn't a `Gradients`, all are replicated.

        The first reduction of a Parameter, and the first after a load, raises unless its replicas are equal.
        """
        group = group_of(self.comm)
        with agreement(group, "GradReducer") as terms:
            if not isinstance(grads, Sequence):
                raise TypeError(f"grads must be a sequence of gradients, got {type(grads).__name__}")
            results = [_checked(g, f"grads[{position}]") for position, g in enumerate(grads)]
            params = grads.params if isinstance(grads, Gradients) else None
            refuse_keyed(params or (), group)
            if params is None and group.size > 1:
                _check_are_replicated(results)
            placements = ["replicated"] * len(grads) if params is None else [p.placement for p in params]
            shared = [position for position, placement in enumerate(placements) if placement == "replicated"]
            terms.same["(mean, wire_dtype, algorithm)"] = [self.mean, str(self.wire_dtype), self.algorithm]
            terms.same["Gradients"] = params is not None
            replicas = Replicas(
                group, [params[i] for i in shared] if params else [], [results[i] for i in shared]
            )
            terms.own = [[note_on(results[position]) for position in shared], replicas.note]
        each, on_replicas = zip(*terms.each, strict=True)
        common("GradReducer", "the number of replicated gradients", list(map(len, each)))
        forms = [
            joint_form("GradReducer", f"grads[{position}]", notes)
            for position, notes in zip(shared, zip(*each, strict=True), strict=True)
        ]
        replicas.check(on_replicas)
        op = "mean" if self.mean else "sum"
        reduced = allreduce_values(
            group, [results[i] for i in shared], forms, op, self.algorithm, self.wire_dtype
        )
        replicas.catch_up_alike(on_replicas, reduced)
        for position, gradient in zip(shared, reduced, strict=True):
            results[position] = gradient
        for position, placement in enumerate(placements):
            if placement == "sharded" and self.mean and group.size > 1 and results[position] is not None:
                results[position] = results[position] / group.size
        return tuple(results) if params is None else Gradients(results, params)

    def example_weight(self, examples: float) -> float:
        """Return the factor of one of this rank's `examples` in the loss. Collective.

        With `mean`, every example of every rank then counts alike. NaN reports a bad batch.
        """
        group = group_of(self.comm)
        with agreement(group, "the start of a training step") as terms:
            terms.own = float(examples)
        for rank, count in enumerate(terms.each):
            if not 0 <= count < math.inf:
                raise ValueError(f"the batch of rank {rank} was refused; see its error")
        total = math.fsum(terms.each)
        if total == 0:
            raise ValueError("the batch is empty on every rank")
        if self.mean:
            return group.size / total
        return 1 / examples if examples else 0.0

    def abandon(self, error: Exception) -> None:
        """Make the other ranks raise the `error` that ended this one's step, as of its next collective."""
        fail_next_call(group_of(self.comm), "a training step", error)

    def summarize(
        self, params: Sequence[Parameter], norms: Sequence[float], loss: float
    ) -> tuple[float, float]:
        """Return the global gradient norm and the reduced loss, the same bits on every rank. Collective.

        `norms` are those of this rank's reduced gradients. Replicas count once; every shard counts, and so
        does every local Parameter. The result is not finite if any norm on any rank isn't.
        """
        group = group_of(self.comm)
        with agreement(group, "GradReducer.summarize") as terms:
            counted = [
                norm
                for param, norm in zip(params, norms, strict=True)
                if group.rank == 0 or param.placement != "replicated" or not math.isfinite(norm)
            ]
            terms.own = [math.hypot(*counted), float(loss)]
        rank_norms, losses = zip(*terms.each, strict=True)
        return math.hypot(*rank_norms), sum(losses) / (group.size if self.mean else 1)


def _check_are_replicated(gradients: list[Any]) -> None:
    for position, (gradient, placement) in enumerate(
        zip(gradients, likely_placements(gradients), strict=True)
    ):
        is_keyed = gradient is not None and getattr(gradient.shape, "moment", None)
        if is_keyed or placement != "replicated":
            raise ValueError(
                f"grads[{position}] has the shape of a {'keyed' if is_keyed else placement} Parameter, whose "
                "gradient must not be averaged, and a plain sequence doesn't say whose it is; "
                "pass what sg.grad returned, or sg.Gradients(grads, params)"
            )


def _checked(gradient: Any, name: str) -> Any:
    if gradient is None or isinstance(gradient, RowTensor | COOTensor):
        return gradient
    return as_values(gradient, name)
