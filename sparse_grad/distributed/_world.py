"""Joining and leaving a job, and finding the group behind a `comm` argument."""

import atexit
import contextlib
import functools
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from rowtensor.lowlevel import require
from sparse_grad import _job

from ._agreement import wait_for_all_to_exit
from ._cores import divide_cores
from ._departures import announce_departure, ranks_in_world
from ._group import Group, check_callable
from ._mail import Mailbox, finish_sending
from ._timeout import start_leaving, start_watchdog, timeout_seconds, watchdog

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

Comm: TypeAlias = "Intracomm | None"


class Ranks(Group):
    """A group with its point-to-point state."""

    def __init__(self, comm: Any = None, world_ranks: list[int] | None = None) -> None:
        super().__init__(comm, world_ranks)
        self.mailbox = Mailbox(self)


_world: Ranks | None = None
_has_left = False


def rank(comm: Comm = None) -> int:
    """Return the number of this process, from 0."""
    return group_of(comm).rank


def size(comm: Comm = None) -> int:
    """Return the number of processes: 1 in a plain `python` run."""
    return group_of(comm).size


def group_of(comm: Comm) -> Ranks:
    """Return the group of a `comm` argument. The first use of the world is collective."""
    if comm is None:
        return _world or _join()
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise TypeError(f"comm must be None or a valid mpi4py intracommunicator, not {_described(mpi, comm)}")
    if comm == mpi.COMM_WORLD:
        return _world or _join()
    check_callable(mpi)
    group = comm.Get_attr(_group_key(mpi))
    if group is None:
        watch_for_the_end()
        group = Ranks(comm, ranks_in_world(comm))
        comm.Set_attr(_group_key(mpi), group)
    return group


def _described(mpi: Any, comm: Any) -> str:
    if mpi is None or not isinstance(comm, mpi.Comm):
        return repr(comm)
    if comm == mpi.COMM_NULL:
        return "MPI.COMM_NULL, which is also what a freed communicator becomes"
    return "an intercommunicator; Merge() it first" if isinstance(comm, mpi.Intercomm) else repr(comm)


@functools.cache
def _group_key(mpi: Any) -> int:
    """Without a copy function, a duplicate of a communicator doesn't inherit its group."""
    return mpi.Comm.Create_keyval()


@functools.cache
def _alone() -> Ranks:
    return Ranks()


def _join() -> Ranks:
    global _world
    if not (_job.launched_with_others() or _job.running_with_others()):
        return _alone()
    with watchdog("the other ranks to start MPI"):
        mpi = require("mpi4py.MPI", "mpi")
    check_callable(mpi)
    if mpi.COMM_WORLD.Get_size() == 1:
        if _job.launched_size() is not None:
            raise RuntimeError(
                f"the launcher started {_job.launched_size()} processes, but MPI sees a world of one: "
                f"use the mpiexec that belongs to mpi4py's MPI library, {mpi.get_vendor()[0]}"
            )
        _world = _alone()
        return _world
    watch_for_the_end()
    # On a private copy, our messages can't meet those of the user's own MPI calls.
    copy, copied = mpi.COMM_WORLD.Idup()
    Group(mpi.COMM_WORLD, ranks_in_world(mpi.COMM_WORLD)).wait([copied], idle=True)
    _world = Ranks(copy)
    divide_cores(mpi, copy)
    return _world


def watch_for_the_end() -> None:
    """Keep the others from waiting for this rank, however its program ends. A plain process is left alone."""
    _job.end_job_on_uncaught_exception()
    if _job.launched_with_others() or _job.running_with_others():
        _leave_at_exit()
    if _job.running_with_others():
        _leave_at_finalize(_job.running_mpi())


@functools.cache
def _leave_at_exit() -> None:
    """No exception hook sees `sys.exit`."""
    atexit.register(_exit, os.getpid())


@functools.cache
def _leave_at_finalize(mpi: Any) -> None:
    """The user may call MPI.Finalize, which deletes the attributes of COMM_SELF while MPI still works."""
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: _leave()), True)


def _exit(pid: int) -> None:
    if os.getpid() != pid:
        return
    start_leaving()
    try:
        timeout_seconds()
    except ValueError as error:
        _job.end_job(f"found that {error}")
        return
    if "mpi4py.MPI" not in sys.modules and _is_child_of_mpich_launcher():
        with contextlib.suppress(ImportError, RuntimeError):  # then this program doesn't use MPI
            _join()  # that launcher lets the others wait in MPI_Init for a rank that has exited
    if _job.running_with_others():
        _leave()
        start_watchdog("the other ranks to finalize MPI")


def _is_child_of_mpich_launcher() -> bool:
    """Only its own child is a rank: a process that a rank starts inherits the launcher's variables."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{os.getppid()}/comm").read_bytes().startswith(b"hydra_pmi_proxy")
    return False


def _leave() -> None:
    """Tell the others that no more calls will come, and complete what is under way, as MPI_Finalize needs."""
    global _has_left
    if _has_left:
        return
    _has_left = True
    start_leaving()
    announced = announce_departure()
    if _world is not None:
        _world.mailbox.say_farewell()
        wait_for_all_to_exit(_world)
        _world.mailbox.drain()
    if announced:  # otherwise a letter that is never read couldn't be told from one that is read late
        finish_sending()
