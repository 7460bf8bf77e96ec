"""Stock PyTorch on a GPU: by default, with `fused=True`, with `SparseAdam`, or under `sgt.accelerate`."""

import gc
import zlib
from importlib.metadata import distributions
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.engines import drop_in
from bench.harness.trial import Report, Result, Run, Trial, Unsupported
from bench.workloads import ZIPF
from bench.workloads.data import SPREAD, TILE_ROWS
from bench.workloads.gpu import GpuBpr, GpuClicks, GpuLoop

VERSION = ", ".join(
    [f"torch {torch.__version__}", *(f"triton {found.version}" for found in distributions(name="triton"))]
)
_CHECKSUM_ROWS = 2**18  # So few at a time that their sums don't show in the peak of memory.


def power_law_ids(rows: int, shape: tuple[int, ...], skew: float, device: str) -> Tensor:
    """The whole parts of numbers in [1, rows + 1) of density x ** -skew, spread over the table."""
    uniform, power = torch.rand(shape, dtype=torch.float64, device=device), 1 - skew
    ranks = (1 + uniform * ((rows + 1) ** power - 1)) ** (1 / power)
    return (ranks.long().clamp(max=rows) - 1) * SPREAD % rows


def checksums(model: nn.Module) -> list[int]:
    """Of the parameters' bits. A table is slow to copy, so each row is first summed where it is."""
    parts = (part for weight in model.state_dict().values() for part in weight.split(_CHECKSUM_ROWS))
    sums = (part.view(torch.int32).sum(-1, dtype=torch.int32) for part in parts)
    return [zlib.crc32(each.cpu().numpy().tobytes()) for each in sums]


def _tables(work: GpuLoop, layer: Any, device: str, **options: Any) -> nn.ModuleList:
    """Each repeats a random tile, so that it is the same on any device."""
    tables = nn.ModuleList()
    for rows in work.rows:
        tile = 0.1 * torch.randn(TILE_ROWS, work.width).to(device)
        weight = tile[torch.arange(rows, device=device) % TILE_ROWS]
        tables.append(layer.from_pretrained(weight, freeze=False, **options))
    return tables


class _Bpr(nn.Module):
    def __init__(self, work: GpuBpr, home: str, sparse: bool) -> None:
        super().__init__()
        self.tables = _tables(work, nn.Embedding, home, sparse=sparse)

    @staticmethod
    def batch(work: GpuBpr, home: str) -> list[Tensor]:
        users, items = work.rows
        fields = zip((users, items, items), work.skews, strict=True)
        return [power_law_ids(rows, (work.size,), skew, home) for rows, skew in fields]

    def forward(self, user: Tensor, liked: Tensor, other: Tensor) -> Tensor:
        users, items = self.tables
        return -F.logsigmoid((users(user) * (items(liked) - items(other))).sum(1)).mean()


class _Clicks(nn.Module):
    def __init__(self, work: GpuClicks, home: str, sparse: bool) -> None:
        super().__init__()
        if sparse:
            raise Unsupported("PyTorch can't clip a sparse gradient")
        if work.has_bags:
            self.tables, vectors = _tables(work, nn.EmbeddingBag, home, mode="sum"), len(work.rows)
        else:
            self.tables, vectors = _tables(work, nn.Embedding, home), work.ids_in_example
        hidden = nn.Linear(vectors * work.width, 512), nn.Tanh(), nn.Linear(512, 256), nn.Tanh()
        self.mlp = nn.Sequential(*hidden, nn.Linear(256, 1)).to(work.device)

    @staticmethod
    def batch(work: GpuClicks, home: str) -> list[Tensor]:
        ids = [power_law_ids(rows, (work.size, work.length), ZIPF, work.device) for rows in work.rows]
        return [torch.stack(ids).to(home), (torch.rand(work.size, 1, device=work.device) < 0.25).float()]

    def forward(self, ids: Tensor, clicks: Tensor) -> Tensor:
        vectors = torch.cat([table(own).flatten(1) for table, own in zip(self.tables, ids, strict=True)], 1)
        return F.binary_cross_entropy_with_logits(self.mlp(vectors.to(clicks.device)), clicks)


_MODELS: dict[type, Any] = {GpuBpr: _Bpr, GpuClicks: _Clicks}


class _Training:
    """A new model and its optimizer, the same in every process."""

    def __init__(self, work: GpuLoop, inputs: list[list[Tensor]], fused: bool, lazy: bool) -> None:
        torch.manual_seed(1)
        self.work, self.inputs, self.is_lazy = work, inputs, lazy
        self.model = _MODELS[type(work)](work, inputs[0][0].device.type, sparse=lazy)
        parameters = list(self.model.parameters())
        self.optimizer: torch.optim.Optimizer
        if lazy:  # It has no weight decay.
            self.optimizer = torch.optim.SparseAdam(parameters)
        else:  # `fused=False` would also turn off the default, which is `foreach`.
            self.optimizer = torch.optim.Adam(parameters, fused=fused or None, **work.settings)

    def step(self, number: int) -> Tensor:
        """The loss stays on the device, so that nothing waits for it."""
        self.optimizer.zero_grad()
        loss = self.model(*self.inputs[number])
        loss.backward()
        if isinstance(self.work, GpuClicks):
            nn.utils.clip_grad_norm_(self.model.parameters(), self.work.max_norm)
        self.optimizer.step()
        return loss.detach()

    def first_steps(self, run: Run) -> Result:
        """Rows are read from the `state_dict`, which checks the catch-up too. A lazy run has no equal."""

        def read(rows: np.ndarray) -> np.ndarray:
            return self.model.state_dict()["tables.0.weight"][rows].cpu().numpy()

        result = self.work.result([self.inputs[0][0].cpu().numpy()], read)(lambda number: run(number).item())
        return {} if self.is_lazy else result

    def rehearse(self) -> list[int]:
        """Make the whole run, as the harness would, and return its checksums."""
        self.first_steps(self.step)
        for number in range(self.work.untimed_steps, len(self.inputs)):
            self.step(number)
        return checksums(self.model)


def gpu_loop(
    work: GpuLoop, batches: list[None], fused: bool = False, lazy: bool = False, accelerate: bool = False
) -> Trial:
    """Ours runs twice. The first run compiles every kernel, and gives the bits for the second to repeat."""
    sgt: Any = drop_in.library() if accelerate else None
    home = "cpu" if accelerate and isinstance(work, GpuClicks) and work.in_host_memory else work.device
    torch.manual_seed(0)
    inputs = [_MODELS[type(work)].batch(work, home) for _ in batches]
    input_bytes = torch.cuda.memory_allocated()

    def start() -> _Training:
        gc.collect()  # An earlier run's tables must be gone by now.
        training = _Training(work, inputs, fused, lazy)
        if accelerate:
            sgt.accelerate(training.model, training.optimizer)
        return training

    rehearsed = start().rehearse() if accelerate else None
    training = start()

    def conclude() -> Report:
        figures = {"device bytes": torch.cuda.max_memory_allocated() - input_bytes}
        if accelerate:
            tables = list(sgt.report(training.model).values())
            figures |= {"tables": len(tables), "sparse tables": tables.count("sparse")}
            figures["same bits"] = int(checksums(training.model) == rehearsed)
        return Report(figures)

    return Trial(
        {"": training.step},
        training.first_steps,
        flush=training.model.state_dict if accelerate else None,
        pooled=True,
        untimed_steps=work.untimed_steps,
        wait=torch.get_device_module(work.device).synchronize,
        conclude=conclude,
    )
