"""Which ranks have reached the end of their programs, as posted in MPI's name service.

On our copy of the world, a rank that leaves says so in a message. It can't on a communicator of the user's,
which it may never have passed to us, and where the user's own receives could take the message. The name
service needs no communicator and no other rank. Where an MPI has none, only the timeout ends such a wait.
"""

import os
from contextlib import suppress
from typing import Any

from sparse_grad._job import running_mpi

_DEPARTED = "departed"


def announce_departure() -> bool:
    """Post that this rank will make no more calls, and return whether that was possible."""
    mpi = running_mpi()
    if _failures_raise(mpi):
        with suppress(mpi.Exception, NotImplementedError):
            mpi.Publish_name(_name(mpi.COMM_WORLD.Get_rank()), _DEPARTED)
            return True
    return False


def has_departed(world_rank: int) -> bool:
    """Tell whether this rank of the world has posted its departure."""
    mpi = running_mpi()
    if _failures_raise(mpi):
        with suppress(mpi.Exception, NotImplementedError):
            return mpi.Lookup_name(_name(world_rank)) == _DEPARTED
    return False


def ranks_in_world(comm: Any) -> list[int]:
    """Return the number in the world of each rank of `comm`; MPI.UNDEFINED for one that was spawned."""
    members, world = comm.Get_group(), running_mpi().COMM_WORLD.Get_group()
    ranks = members.Translate_ranks(None, world)
    members.Free()
    world.Free()
    return ranks


def _name(rank: int) -> str:
    # Open MPI's jobs may share a name service. MPICH's launcher has one for each job.
    return f"rowtensor-{os.environ.get('PMIX_NAMESPACE', 'job')}-{rank}"


def _failures_raise(mpi: Any) -> bool:
    """Looking up a name that isn't there is an MPI error, which the user may have made fatal."""
    handlers = [comm.Get_errhandler() for comm in (mpi.COMM_SELF, mpi.COMM_WORLD)]
    raises = all(handler == mpi.ERRORS_RETURN for handler in handlers)
    for handler in handlers:
        handler.Free()
    return raises
