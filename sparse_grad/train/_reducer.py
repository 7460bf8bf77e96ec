"""What a TrainStep asks of the object that combines its gradients with those of other processes."""

import math
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from sparse_grad.autodiff import Gradients, Parameter


@runtime_checkable
class Reducer(Protocol):
    """The `reducer` of a TrainStep, such as `distributed.GradReducer`.

    In each step, skipped or not, every process calls the first three methods once, in this order.
    """

    def example_weight(self, examples: float) -> float:
        """The weight of one of this process's `examples` in its loss, asked before the first forward pass.

        For a mean over processes it is their number over their total of examples. A process whose batch is
        bad passes NaN. Unless the total is above 0, this raises ValueError on all of them.
        """

    def __call__(self, grads: Gradients) -> Gradients:
        """Combine the gradients, which may be None, over the processes. inf and NaN are passed on."""

    def summarize(self, params: Sequence[Parameter], norms: list[float], loss: float) -> tuple[float, float]:
        """The global gradient norm and loss, the same on every process.

        `norms` are those of the reduced gradients. If one isn't finite on any process, nor is the result.
        """

    def abandon(self, error: Exception) -> None:
        """Called in place of the rest of a step if the loss or its gradient raised `error` on this process.

        The others should raise too. It must not wait for them, since they may be waiting for this one.
        """


class Alone:
    """The Reducer of a process that trains by itself."""

    def example_weight(self, examples: float) -> float:
        if not examples > 0:
            raise ValueError("there is nothing to train on: no batch has a weight above 0")
        return 1 / examples

    def __call__(self, grads: Gradients) -> Gradients:
        return grads

    def summarize(self, params: Sequence[Parameter], norms: list[float], loss: float) -> tuple[float, float]:
        return math.hypot(*norms), loss

    def abandon(self, error: Exception) -> None:
        pass
