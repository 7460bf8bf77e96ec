"""The engines. Each is a module with a `VERSION`, and a function for each `Workload.task` that it can do.

Such a function takes the workload and its batches, and returns a `Trial`. Only the engine's own process
imports the module.
"""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from bench import ROOT


@dataclass(frozen=True)
class Engine:
    """How to start an engine and how to show it.

    Attributes:
        role: "ours", "peer" (speed-ups are over the fastest of these) or "limit".
        needs: The packages without which the engine is missing.
        tuned_malloc: Whether malloc keeps freed memory while the engine is timed.
        venv: The engine's own environment in the checkout, if it has one.
        mpi: Whether its ranks start under mpiexec.
    """

    module: str
    role: str
    title: str
    colour: str
    needs: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    tuned_malloc: bool = False
    venv: str | None = None
    mpi: bool = False

    @property
    def python(self) -> Path:
        """The interpreter that runs the engine."""
        return ROOT / self.venv / "bin" / "python" if self.venv else Path(sys.executable)


def _in_pytorch(module: str, role: str, title: str, colour: str, *needs: str) -> Engine:
    environment = {"THP_MEM_ALLOC_ENABLE": "1"}
    return Engine(module, role, title, colour, ("torch", *needs), environment, tuned_malloc=True)


def _in_own_venv(name: str, title: str, colour: str, package: str | None = None) -> Engine:
    return Engine(name, "peer", title, colour, (package or name,), tuned_malloc=True, venv=f".venv-{name}")


ENGINES = {
    "ours": Engine("ours", "ours", "rowtensor", "#0b5cad"),
    "fused": Engine("fused", "ours", "rowtensor with sg.fuse", "#083d75"),
    "ours-mpi": Engine("ours_mpi", "ours", "rowtensor on MPI", "#0b5cad", ("mpi4py",), mpi=True),
    "drop-in": _in_pytorch("drop_in", "ours", "rowtensor's PyTorch drop-ins", "#6cb2ee"),
    "pytorch": _in_pytorch("pytorch", "peer", "PyTorch", "#e8743b"),
    "fbgemm": _in_pytorch("fbgemm", "peer", "FBGEMM", "#f2bd5c", "fbgemm_gpu"),
    "gloo": _in_pytorch("gloo", "peer", "PyTorch on gloo", "#e8743b"),
    "tensorflow": _in_own_venv("tensorflow", "TensorFlow", "#f2bd5c"),
    "mindspore": _in_own_venv("mindspore", "MindSpore", "#b5546f"),
    "tfra": _in_own_venv("tfra", "TFRA", "#f2bd5c", "tensorflow_recommenders_addons"),
    "autograd": Engine("autograd", "peer", "HIPS autograd", "#b5546f", ("autograd",)),
    "by-hand": Engine("by_hand", "peer", "NumPy by hand", "#5aa469"),
    "plain": Engine("plain", "peer", "our plain step", "#8a7cc2"),
    "ready-rows": Engine("ready_rows", "limit", "our plain table on ready rows", "#b6bec7"),
    "limit": Engine("limit", "limit", "memory traffic alone", "#b6bec7"),
    "floor": Engine("floor", "limit", "lookups, updates and products alone", "#b6bec7"),
}
