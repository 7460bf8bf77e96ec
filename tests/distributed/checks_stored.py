"""All ranks load one sound file, or none of them changes anything."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sparse_grad as sg
from sparse_grad import distributed as dist
from sparse_grad.distributed import _checkpoint
from sparse_grad.train._file import CheckpointFile
from tests.distributed.support import LAST, RANK, SIZE, cases, several_ranks
from tests.train.runs import frozen
from tests.train.stored import with_a_flipped_bit, without_checksums


def new_parts(seed):
    own = {"epoch": seed, "seen": np.full(1000, RANK + seed)}
    return {"table": dist.ShardedEmbedding(3000, 4, seed=seed), "own": own}


def rewrite(path, change):
    if RANK == 0:
        path.write_bytes(change(path.read_bytes()))
    dist.allreduce(0)


DAMAGES = {
    "shard": lambda data: with_a_flipped_bit(data, "table.weight"),
    "array_of_one_rank": lambda data: with_a_flipped_bit(data, f"_ranks.own.{LAST}.arrays.0.rows"),
    "header": lambda data: data.replace(b'epoch\\":0', b'epoch\\":4'),
}


@several_ranks
@cases(DAMAGES)
def check_damage_is_refused_everywhere(damage, folder):
    dist.save(folder / "file", **new_parts(0))
    rewrite(folder / "file", DAMAGES[damage])
    parts = new_parts(1)
    with pytest.raises(sg.CheckpointError, match="is damaged: the checksum differs"):
        dist.load(folder / "file", **parts)
    assert frozen(parts) == frozen(new_parts(1))


@several_ranks
@cases(["with_checksums", "without"])
def check_a_file_that_is_replaced_while_the_ranks_open_it(kind, folder):
    path, newer = folder / "file", folder / "newer"
    for seed, file in enumerate([path, newer]):
        dist.save(file, table=dist.ShardedEmbedding(50, 4, seed=seed))
        if kind == "without":
            rewrite(file, without_checksums)
    early = [CheckpointFile(path)] if RANK == 0 else []
    dist.allreduce(0)
    if RANK == 0:
        newer.replace(path)
    dist.allreduce(0)

    table = dist.ShardedEmbedding(50, 4, seed=2)
    with mock.patch.object(
        _checkpoint, "CheckpointFile", lambda p: early.pop() if early else CheckpointFile(p)
    ):
        dist.load(path, table=table)
    assert_array_equal(table.weight.data, dist.ShardedEmbedding(50, 4, seed=1).weight.data)


@several_ranks
def check_ranks_that_keep_finding_different_files_raise(folder):
    sg.save(folder / str(RANK), m={"w": np.full(2, RANK)})
    with (
        mock.patch.object(
            _checkpoint, "CheckpointFile", side_effect=lambda _: CheckpointFile(folder / str(RANK))
        ),
        mock.patch.object(_checkpoint, "_OPEN_ATTEMPTS", 2),
        pytest.raises(sg.CheckpointError, match="different files"),
    ):
        dist.load(folder / "file", m={})
    assert dist.allreduce(1) == SIZE


def check_each_rank_may_name_a_file_of_its_own(folder):
    sg.save(folder / str(RANK), m={"w": np.full(2, RANK)})
    dist.load(folder / str(RANK), m=(part := {}))
    assert_array_equal(part["w"], [RANK, RANK])
