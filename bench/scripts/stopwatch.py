"""Times the steps of a training loop that belongs to someone else, and ends it when there are enough."""

import argparse
import contextlib
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from bench.harness import machine
from bench.workloads.frameworks import PARTS, UNTIMED_STEPS, Part

_SAMPLE = 2**16
_SPIN_SECONDS = 0.03  # For how long idle threads may still spin, in the way of the next script's turn.


def parser(description: str | None) -> argparse.ArgumentParser:
    """The arguments that every script takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", help="the name of the framework's class")
    parser.add_argument("data", type=Path, help="the training file")
    parser.add_argument("--steps", type=int, default=100, help=f"to time, in {PARTS} parts (default: 100)")
    parser.add_argument("--fused", action="store_true", help="give Adam fused=True")
    parser.add_argument("--turns", type=int, metavar="FD", help="the socket on which the harness gives turns")
    return parser


class _Enough(BaseException):
    """Leaves the framework's loop, past its handlers of errors."""


class _Stopwatch:
    def __init__(self, model: torch.nn.Module, steps: int, harness: Connection | None) -> None:
        self.model, self.harness = model, harness
        self.steps_in_part = max(1, steps // PARTS)
        self.parts: list[Part] = []
        self.steps = -UNTIMED_STEPS
        self.losses: list[torch.Tensor] = []
        self.started = self.queued = 0.0

    def count_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not isinstance(optimizer, torch.optim.Adam):  # A framework's wrapper around it.
            return
        self.steps += 1
        if self.steps < 0 or self.steps % self.steps_in_part:
            return
        if self.steps:
            self._end_part()
        if len(self.parts) == PARTS:
            raise _Enough
        self._begin_part()

    def _begin_part(self) -> None:
        if self.harness:
            time.sleep(_SPIN_SECONDS)
            self.harness.send(self.parts[-1] if self.parts else None)
            self.harness.recv()
        self.queued, self.started = machine.queued_seconds(), time.perf_counter()

    def _end_part(self) -> None:
        is_last = len(self.parts) == PARTS - 1
        # An array has to be up to date, whatever a tensor may have put off. It costs no copy.
        arrays = [tensor.numpy() for tensor in self.model.state_dict().values()] if is_last else []
        seconds = time.perf_counter() - self.started
        queued = max(0, machine.queued_seconds() - self.queued) / seconds
        result = {"losses": self._mean_losses(), "weights": _sample(arrays)} if is_last else {}
        self.parts.append(Part(seconds / self.steps_in_part, queued, result))

    def _mean_losses(self) -> np.ndarray:
        """Of each part."""
        return torch.stack(self.losses[-self.steps :]).view(PARTS, -1).mean(1).numpy()


def _sample(arrays: list[np.ndarray]) -> np.ndarray:
    """Values from all over each array. A loss may move too little in so few steps to show a wrong update."""
    return np.concatenate([array.flat[:: array.size // _SAMPLE + 1] for array in arrays])


def _fuse(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Some frameworks build Adam themselves, and have no way to pass it `fused=True`."""
    for group in optimizer.param_groups:
        group["fused"] = True


@contextlib.contextmanager
def timing(model: torch.nn.Module, options: argparse.Namespace) -> Iterator[None]:
    """Time the steps of Adam that the block takes, and a final `state_dict()`. Then leave the block."""
    harness = None if options.turns is None else Connection(options.turns)
    watch, backward = _Stopwatch(model, options.steps, harness), torch.Tensor.backward

    def keep_loss(loss: torch.Tensor, *arguments: Any, **keywords: Any) -> None:
        watch.losses.append(loss.detach())
        backward(loss, *arguments, **keywords)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.Tensor, "backward", keep_loss))
        stack.enter_context(register_optimizer_step_post_hook(watch.count_step))
        if options.fused:
            stack.enter_context(register_optimizer_step_pre_hook(_fuse))
        stack.enter_context(contextlib.suppress(_Enough))
        yield
        raise RuntimeError(f"training ended after {watch.steps} of the {options.steps} steps to time")
    if harness:
        harness.send(watch.parts[-1])
    milliseconds = [1000 * part.seconds for part in watch.parts]
    print(f"\n{sum(milliseconds) / PARTS:.2f} ms a step; last loss {watch.losses[-1].item():.7g}")
    print("by part:", *(f"{each:.1f}" for each in milliseconds))
