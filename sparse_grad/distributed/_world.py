"""Starting and ending a job, and finding the group behind a `comm` argument."""

import atexit
import contextlib
import functools
import os
import signal
import sys
import time
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeAlias

from rowtensor._extras import require

from ._agreement import wait_for_all_to_exit
from ._cores import divide_cores
from ._group import Group
from ._mail import Mailbox

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

Comm: TypeAlias = "Intracomm | None"

# What launchers set. Without one, MPI isn't started: that takes time and may need a daemon.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_LAUNCH_VARIABLES = (*_SIZE_VARIABLES, "PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE")

# A launcher drops the output that it hasn't forwarded when the job is aborted.
_FORWARDING_SECONDS = 0.3


class Ranks(Group):
    """A group with its point-to-point state."""

    def __init__(self, comm: Any = None) -> None:
        super().__init__(comm)
        self.mailbox = Mailbox(self)


def rank(comm: Comm = None) -> int:
    """Return the number of this process, from 0."""
    return group_of(comm).rank


def size(comm: Comm = None) -> int:
    """Return the number of processes: 1 in a plain `python` run."""
    return group_of(comm).size


def group_of(comm: Comm) -> Ranks:
    """Return the group of a `comm` argument. The first use of the world is collective."""
    mpi = sys.modules.get("mpi4py.MPI")
    if comm is None:
        return _world() if mpi or _launched() else _alone()
    if mpi is None or not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise TypeError(f"comm must be None or a valid mpi4py intracommunicator, not {comm!r}")
    if comm == mpi.COMM_WORLD:
        return _world()
    group = comm.Get_attr(_group_key())
    if group is None:
        group = Ranks(comm)
        comm.Set_attr(_group_key(), group)
    return group


def _launched() -> bool:
    return any(name in os.environ for name in _LAUNCH_VARIABLES)


def _launched_size() -> int | None:
    return next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), None)


def _mpi() -> Any:
    return require("mpi4py.MPI", "mpi")


@functools.cache
def _group_key() -> int:
    return _mpi().Comm.Create_keyval()


@functools.cache
def _alone() -> Ranks:
    return Ranks()


@functools.cache
def _world() -> Ranks:
    world = _join()
    atexit.register(_leave, world, os.getpid())
    return world


def _join() -> Ranks:
    if _launched_size() == 1:
        return _alone()
    mpi = _mpi()
    if mpi.COMM_WORLD.Get_size() == 1:
        if _launched_size() is not None:
            raise RuntimeError(
                f"the launcher started {_launched_size()} processes, but MPI sees a world of one: "
                f"use the mpiexec that belongs to mpi4py's MPI library, {mpi.get_vendor()[0]}"
            )
        return _alone()
    # On a private copy, our messages can't meet those of the user's own MPI calls.
    world = Ranks(mpi.COMM_WORLD.Dup())
    divide_cores(mpi, world.comm)
    return world


def _leave(world: Ranks, pid: int) -> None:
    """Keep `sys.exit` on one rank, which no exception hook sees, from hanging the others."""
    if world.size > 1 and os.getpid() == pid and not _mpi().Is_finalized():
        world.mailbox.say_farewell()
        wait_for_all_to_exit(world)
        world.mailbox.drain()


def _join_to_leave() -> None:
    """MPICH's launcher lets the others wait in MPI_Init for ever for a rank that exits before starting MPI.

    Only its own child is a rank: a process that a rank starts inherits the launcher's variables.
    """
    if "mpi4py.MPI" in sys.modules or not _launched():
        return
    with contextlib.suppress(OSError, ImportError):
        if Path(f"/proc/{os.getppid()}/comm").read_bytes().startswith(b"hydra_pmi_proxy"):
            _leave(_join(), os.getpid())


def install_exit_hooks() -> None:
    """Keep the others from waiting for a rank that has ended. An uncaught exception ends the whole job."""
    atexit.register(_join_to_leave)
    report, pid = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            report(kind, error, traceback)
        finally:
            if os.getpid() == pid:
                _end_the_job()

    sys.excepthook = hook


def _end_the_job() -> None:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized():
        if not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() > 1:
            _last_words(f"rank {mpi.COMM_WORLD.Get_rank()}")
            mpi.COMM_WORLD.Abort(1)
    elif _launched() and _launched_size() != 1:
        # The others may be waiting in MPI_Init. MPICH's launcher ends them for a signal, not an exit status.
        _last_words("a rank")
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def _last_words(who: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"{who} raised the exception above; ending the job", file=sys.stderr, flush=True)
        sys.stdout.flush()
    time.sleep(_FORWARDING_SECONDS)
