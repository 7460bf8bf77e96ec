"""Tables and state in files: forks, and how much is read."""

import copy
import mmap
import os
from pathlib import Path

import numpy as np
import pytest

import rowtensor as rt
import sparse_grad as sg


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_cannot_change_its_parents_state(tmp_path):
    optimizer = sg.optim.Adagrad(sg.Parameter(np.ones((4, 2))), state_dir=tmp_path)
    gradient = np.ones((4, 2))
    if not (child := os.fork()):
        status = 1
        try:
            twin = copy.deepcopy(optimizer)
            twin.step(gradient)
            for change in (
                lambda: optimizer.step(gradient),
                lambda: optimizer.load_state_dict(twin.state_dict()),
            ):
                with pytest.raises(RuntimeError, match="state_dir"):
                    change()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert not optimizer.state[0]["sum"].any()


def bytes_read():
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["read_bytes"])


ACCESSES = {
    "layer": lambda table, ids: sg.nn.Embedding.from_weight(table)(ids),
    "lookup": lambda table, ids: rt.embedding_lookup(np.asarray(table), ids),
    "bag": lambda table, ids: rt.embedding_bag(table, ids.reshape(-1, 2)),
    "update": lambda table, ids: sg.optim.SGD(sg.Parameter(table)).step(
        rt.RowTensor(ids, np.ones((len(ids), 64)), table.shape)
    ),
}


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's I/O accounting")
@pytest.mark.parametrize("access", ACCESSES)
def test_a_cold_table_is_read_a_page_for_each_row(tmp_path, access):
    path, shape = tmp_path / "table", (2**17, 64)
    with path.open("wb") as file:
        np.ones(shape, np.float32).tofile(file)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    table, ids = np.memmap(path, np.float32, "r+", shape=shape), np.arange(50) * 2500
    ACCESSES[access](np.ones(shape, np.float32), ids)  # so that the code itself has been read
    before = bytes_read()
    ACCESSES[access](table, ids)
    if (read := bytes_read() - before) == 0:
        pytest.skip("this file system has no disk behind it")
    assert read <= 2 * len(ids) * mmap.PAGESIZE
