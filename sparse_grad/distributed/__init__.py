"""Training across processes and machines, on MPI: run ``mpiexec -n 2 python train.py``.

Every call takes `comm`, an mpi4py communicator, by default the world. A plain `python` run is a world of one,
even without mpi4py. All ranks must make the same calls in the same order, `send`, `recv` and `shard` apart. A
bad argument on one rank raises on all, and an uncaught exception ends the job. So does a wait for other
ranks that outlasts ROWTENSOR_MPI_TIMEOUT: 1800 seconds by default, and 0 for no limit.

The collectives are differentiable: the gradient on a rank is that of the sum of all ranks' losses.
"""

from rowtensor.lowlevel import publish as _publish

from ._checkpoint import load, save
from ._keyed import ShardedKeyedEmbedding
from ._moves import alltoall, alltoallv, broadcast, gather, neighbor_exchange, scatter, shard
from ._point_to_point import recv, send
from ._reducer import GradReducer
from ._reductions import allgather, allreduce, mirror, reduce, reduce_scatter
from ._replicas import broadcast_parameters
from ._sharded import ShardedEmbedding, ShardedEmbeddingBag
from ._world import rank, size
from ._world import watch_for_the_end as _watch_for_the_end

__all__ = [
    "GradReducer",
    "ShardedEmbedding",
    "ShardedEmbeddingBag",
    "ShardedKeyedEmbedding",
    "allgather",
    "allreduce",
    "alltoall",
    "alltoallv",
    "broadcast",
    "broadcast_parameters",
    "gather",
    "load",
    "mirror",
    "neighbor_exchange",
    "rank",
    "recv",
    "reduce",
    "reduce_scatter",
    "save",
    "scatter",
    "send",
    "shard",
    "size",
]

_watch_for_the_end()

_publish(__name__)
