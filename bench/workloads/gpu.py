"""Training loops with Adam on a CUDA device. The engine draws their inputs there, so a batch is None."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from bench.workloads import ZIPF
from bench.workloads.loops import Loop

# Whatever asks for CUDA before a worker forks must not start it, or the forked process could not.
_FORKABLE = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
_INTERPRETED = {"ROWTENSOR_TORCH_BACKEND": "triton", "TRITON_INTERPRET": "1"}


@dataclass(frozen=True)
class GpuLoop(Loop):
    """Batches of `size` examples. On the device "cpu", our GPU kernels run under Triton's interpreter."""

    task: ClassVar[str] = "gpu_loop"

    steps: int = 1000
    untimed_steps: int = 200  # Enough for a row's momentum to run out before the weights are compared.
    size: int = 2048
    device: str = "cuda"

    @property
    def ids_in_example(self) -> int:
        raise NotImplementedError

    def on_cpu(self) -> GpuLoop:
        return replace(self, device="cpu")

    def environment(self) -> dict[str, str]:
        return _FORKABLE if self.device == "cuda" else _INTERPRETED

    def held_bytes(self) -> int:
        """Roughly, with stock Adam's dense gradient and temporaries, the ids and a step's activations."""
        bytes_for_id = 8 * (self.untimed_steps + self.steps) + 4 * 4 * self.width
        return 2 * super().held_bytes() + self.size * self.ids_in_example * bytes_for_id

    def shrunk(self) -> GpuLoop:
        rows = tuple(min(rows, 40) for rows in self.rows[:2])
        return replace(self, rows=rows, width=8, size=4, steps=2, untimed_steps=2)


@dataclass(frozen=True)
class GpuBpr(GpuLoop):
    """Ranking of (user, liked item, other item), whose ids have these `skews`."""

    ids_in_example: ClassVar[int] = 3

    skews: tuple[float, float, float] = 0.7, ZIPF, 0


@dataclass(frozen=True)
class GpuClicks(GpuLoop):
    """An MLP over `length` ids from each table, summed as a bag or side by side. Gradients are clipped.

    With `in_host_memory`, our tables stay there. Stock PyTorch has everything on the device.
    """

    max_norm: ClassVar[float] = 0.01

    untimed_steps: int = 20  # A network magnifies rounding.
    size: int = 1024
    length: int = 16
    has_bags: bool = False
    in_host_memory: bool = False

    @property
    def ids_in_example(self) -> int:
        return len(self.rows) * self.length

    def shrunk(self) -> GpuLoop:
        return GpuLoop.shrunk(replace(self, length=2))
