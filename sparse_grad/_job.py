"""Whether this process is a rank of an MPI job, and how it ends the whole job.

It stands outside `distributed`, and never imports mpi4py, because a rank may fail before it gets that far.
"""

import contextlib
import functools
import os
import signal
import stat
import sys
import time
from types import TracebackType
from typing import Any

# What launchers set. Without one, MPI isn't started: that takes time and may need a daemon.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_LAUNCH_VARIABLES = (*_SIZE_VARIABLES, "PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE")

# A launcher drops the output that it hasn't forwarded when the job is aborted.
_FORWARDING_SECONDS = 0.3


def launched_size() -> int | None:
    """Return the number of processes that a launcher started, if it says so."""
    return next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), None)


def running_mpi() -> Any:
    """Return `mpi4py.MPI` if MPI has been initialized and not yet finalized, and otherwise None."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None


def launched_with_others() -> bool:
    """Tell whether a launcher started this process, and perhaps others."""
    given = {name for name in _LAUNCH_VARIABLES if name in os.environ}
    # Slurm may set this for every program. Under another launcher its own count is that of the daemons.
    if given == {"PMIX_RANK"} and os.environ.get("PMIX_NAMESPACE", "slurm").startswith("slurm"):
        return os.environ.get("SLURM_STEP_NUM_TASKS") != "1"
    return bool(given) and launched_size() != 1


def running_with_others() -> bool:
    """Tell whether MPI is running, with more than one rank."""
    mpi = running_mpi()
    return mpi is not None and mpi.COMM_WORLD.Get_size() > 1


def end_job_on_uncaught_exception() -> None:
    """Keep the other ranks from waiting for one that has failed. A plain process is left as it is."""
    if launched_with_others() or running_with_others():
        _install_exception_hook()


@functools.cache
def _install_exception_hook() -> None:
    report, pid = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            report(kind, error, traceback)
        finally:
            if os.getpid() == pid:
                end_job("raised the exception above")

    sys.excepthook = hook


def end_job(reason: str) -> None:
    """Print what this rank did, and end every rank. It returns only if no other can be left waiting."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized():
        if running_with_others():
            _last_words(f"rank {mpi.COMM_WORLD.Get_rank()} {reason}")
            mpi.COMM_WORLD.Abort(1)
            os._exit(1)  # MPICH's abort may return before the launcher has acted on it
    elif _speaks_pmi():
        # The others may be waiting in MPI_Init. MPICH's launcher ends them for a signal, not an exit status.
        _last_words(f"a rank {reason}")
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def _speaks_pmi() -> bool:
    """A process that a rank starts inherits the launcher's variables, but as a rule not its socket."""
    try:
        return stat.S_ISSOCK(os.fstat(int(os.environ["PMI_FD"])).st_mode)
    except KeyError:
        return "PMI_PORT" in os.environ
    except (OSError, ValueError):
        return False


def _last_words(what_happened: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"{what_happened}; ending the job", file=sys.stderr, flush=True)
        sys.stdout.flush()
    time.sleep(_FORWARDING_SECONDS)
