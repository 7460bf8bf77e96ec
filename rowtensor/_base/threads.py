"""How many threads the kernels use, and whose."""

import math
import os
import platform
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from .. import _kernels
from .._version import __version__
from .checks import as_int64

_PF_FORKNOEXEC = 0x40
_chosen_by_user = False


def set_num_threads(n: int) -> None:
    """Let the kernels use up to `n` threads (256 at most). Results do not depend on the number."""
    global _chosen_by_user
    _kernels.set_threads(as_int64(n, "n", minimum=1))
    _chosen_by_user = True


def get_num_threads() -> int:
    """The most threads that a kernel uses.

    By default that is OMP_NUM_THREADS or, without it, the lesser of the CPU affinity and the cgroup quota.
    """
    return _kernels.get_threads()


def show_config() -> None:
    """Print the versions, the instruction set in use and the thread count."""
    print(f"rowtensor {__version__}, NumPy {np.__version__}, Python {platform.python_version()}")
    print(f"instruction set: {_kernels.INSTRUCTION_SET}")
    print(f"threads: {get_num_threads()}")


def share_cores(n_processes: int) -> None:
    """Take one of `n_processes` equal shares of the cores, unless the user has chosen a count."""
    if not _chosen_by_user and _requested_count() is None:
        _kernels.set_threads(max(1, _available_cores() // n_processes))


def join_openmp_team(thread_limit: Callable[[], int] | None = None) -> bool:
    """Run the kernels on the OpenMP threads of another library, which would otherwise spin against ours.

    Each parallel kernel asks `thread_limit`, in its caller's thread, how many threads that library allows.
    Returns whether there is a team to join. A forked child keeps to our own threads: it may have inherited
    the record of a team without its threads, and would wait for them for ever.
    """
    _kernels.follow_thread_limit(thread_limit)
    return not _is_forked() and _kernels.join_openmp_team()


def _is_forked() -> bool:
    """Whether Linux marks this process as a copy of another. The fork may have come before our import."""
    after_name = _read(Path("/proc/self/stat")).rpartition(")")[2].split()
    return bool(after_name and int(after_name[6]) & _PF_FORKNOEXEC)


def _requested_count() -> int | None:
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return (int(outermost) or None) if outermost.isdecimal() else None


def _available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_cgroup_quotas(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))])


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _cgroup_quotas(root: Path, membership: Path) -> Iterator[int]:
    """The CPU quotas, in cores, of this process's control groups and their ancestors, in either version."""
    # A line is "number:controllers:path", and the path may hold colons and spaces.
    for group in {"", *(line.split(":", 2)[-1].strip("/") for line in _read(membership).split("\n"))}:
        for folder in (Path(group), *Path(group).parents):
            first_version = root / "cpu" / folder
            quota = _read(root / folder / "cpu.max").split() or [
                *_read(first_version / "cpu.cfs_quota_us").split(),
                *_read(first_version / "cpu.cfs_period_us").split(),
            ]
            if len(quota) == 2 and all(word.isdecimal() and int(word) for word in quota):
                yield math.ceil(int(quota[0]) / int(quota[1]))


_kernels.set_threads(_requested_count() or _available_cores())
