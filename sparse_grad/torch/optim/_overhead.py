"""An Optimizer that skips profiler ranges while no profiler runs. They cost as much as a small update."""

import functools
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from .._internals import has_global_hooks, may_be_profiling


class LeanOptimizer(Optimizer):
    """Behaves as `torch.optim.Optimizer`, and defers to it whenever a hook or a profiler is watching."""

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `step` so that it runs the hooks and shows in profiles. PyTorch calls this once a class."""
        watched = Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            try:
                is_watched = (
                    self._optimizer_step_pre_hooks
                    or self._optimizer_step_post_hooks
                    or has_global_hooks()
                    or may_be_profiling()
                )
            except AttributeError:  # A release of PyTorch that keeps its hooks elsewhere.
                is_watched = True
            return (watched if is_watched else func)(self, *args, **kwargs)

        return step

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients of all parameters, or zero them if `set_to_none` is false."""
        if not set_to_none or may_be_profiling():
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
