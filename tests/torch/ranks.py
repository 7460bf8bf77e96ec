"""Running a script as the two ranks of a gloo job."""

import os
import subprocess
import sys
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import distributed


def run_two_ranks(command):
    """Each gets its rank as the last argument, and both must succeed."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(timeout=200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


@contextmanager
def as_rank(rank, path):
    """Join the job through the file at `path`. If the block succeeds, the process ends with it."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store = distributed.FileStore(str(path), 2)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120)
    )
    yield
    distributed.barrier()
    distributed.destroy_process_group()
    # Gloo's threads outlive that call, and abort the process if they free a tensor while Python shuts down.
    os._exit(0)
