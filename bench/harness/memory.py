"""This process's resident memory and allocator. Where Linux and glibc are missing, nothing is measured."""

import ctypes
import mmap
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

_LIBC = ctypes.CDLL(None)
_MEASURABLE = hasattr(_LIBC, "malloc_trim") and Path("/proc/self/clear_refs").exists()
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
# In its environment, these do for a new program what `keep_freed_memory` does for this one.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def _proc_bytes(file: str, field: str) -> int:
    return 1024 * int(re.findall(rf"^{field}:\s*(\d+) kB", Path("/proc", file).read_text(), re.MULTILINE)[0])


def available() -> int | None:
    """The bytes that the machine, and its control group, can still give."""
    if not _MEASURABLE:
        return None
    free, cap = _proc_bytes("meminfo", "MemAvailable"), Path("/sys/fs/cgroup/memory.max")
    capped = cap.exists() and cap.read_text().strip().isdigit()
    return min(free, int(cap.read_text())) if capped else free


def commit(arrays: Iterable[np.ndarray]) -> int:
    """Make every page of the contiguous `arrays` resident, unchanged, and return their size."""
    total = 0
    for array in arrays:
        one_per_page = array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE]
        one_per_page |= 0
        total += array.nbytes
    return total


def restart_peak() -> None:
    """Hand freed memory back to the system, and start measuring the peak from here."""
    if _MEASURABLE:
        _LIBC.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def peak() -> int | None:
    """The most that was resident since `restart_peak`, less the pages of programs and libraries."""
    return (
        _proc_bytes("self/status", "VmHWM") - _proc_bytes("self/status", "RssFile") if _MEASURABLE else None
    )


def in_use() -> int:
    """The private memory that is resident, with what malloc keeps."""
    return _proc_bytes("self/status", "RssAnon") if _MEASURABLE else 0


def keep_freed_memory() -> None:
    """Make malloc reuse large blocks, as tcmalloc or jemalloc would, and so spare their page faults."""
    if _MEASURABLE:
        _LIBC.mallopt(_M_MMAP_MAX, 0)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, -1)


def resident() -> int:
    """What is resident now, as `peak` counts it. The peak starts again from here."""
    restart_peak()
    return peak() or 0
