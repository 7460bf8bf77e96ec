"""The machine: a description to go with the figures, and whether it is busy."""

import contextlib
import os
import platform
import re
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness.trial import Missing


def cores() -> int:
    """The number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def queued_seconds() -> float:
    """How long this process's threads have been ready to run but without a core; 0 except on Linux."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # The thread has ended.
            nanoseconds += int(path.read_text().split()[1])
    return nanoseconds / 1e9


def _find(path: str, pattern: str) -> str:
    found = Path(path).exists() and re.search(pattern, Path(path).read_text(), re.MULTILINE)
    return found[1] if found else ""


def written_bytes() -> int:
    """What this process's threads have written to files and sockets, by the kernel's count."""
    if count := _find("/proc/self/io", r"^wchar: (\d+)"):
        return int(count)
    raise Missing("only Linux's /proc/self/io counts a process's bytes")


def describe() -> dict[str, Any]:
    """The processor, the memory settings and the software that all engines share."""
    model, family, number = (
        _find("/proc/cpuinfo", rf"^{field}\s*: (.*)") for field in ("model name", "cpu family", "model")
    )
    return {
        "cpu": f"{model} (family {family}, model {number})" if model else platform.machine(),
        "cores": cores(),
        "L3": _find("/sys/devices/system/cpu/cpu0/cache/index3/size", r"(\S+)"),
        "huge pages": _find("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]"),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "numpy": np.__version__,
    }


def gpu() -> dict[str, Any]:
    """The name and the memory of the CUDA device. If there is none, `Missing` says why."""
    try:
        import torch
    except ImportError:
        raise Missing("PyTorch is not installed") from None
    if not torch.cuda.is_available():
        raise Missing(f"PyTorch {torch.__version__} finds no CUDA device")
    properties = torch.cuda.get_device_properties(0)
    return {"gpu": properties.name, "gpu bytes": properties.total_memory}


def blas() -> str:
    """The BLAS that NumPy runs in this process, and its kernel."""
    from threadpoolctl import threadpool_info  # The peers' own environments lack it.

    libraries = (info for info in threadpool_info() if info["user_api"] == "blas")
    return next((f"{i['internal_api']} {i['version']} {i.get('architecture', '')}" for i in libraries), "")
