"""The limit: the time of a step's memory traffic alone, by the C code in `limit.c`.

It gathers the rows, writes the output, reads `dout`, and reads and writes the touched rows of the table
and of the state. All else is free: the ids come grouped by row and divided among the threads, the output
is allocated once, and the arrays lie on huge pages. The prefetch distance, the kind of store and, for a
small batch, the use of threads are chosen by trial. It is a measured floor, not a proven one.
"""

import ctypes
import hashlib
import itertools
import os
import shlex
import subprocess
from pathlib import Path

import numpy as np

from bench import ROOT
from bench.harness import machine
from bench.harness.trial import Result, Run, Trial, Unsupported
from bench.workloads import LR
from bench.workloads.data import HUGE_PAGE, aligned, fill_table
from bench.workloads.steps import StepBatch, TableStep, step_result

_SOURCE = Path(__file__).with_name("limit.c")
_COMPILER = [
    *shlex.split(os.environ.get("CC", "cc")),
    "-O3",
    "-march=native",
    "-fno-builtin",
    "-fopenmp",
    "-shared",
    "-fPIC",
]
_AHEAD = (8, 16, 32, 64)
_FEW_IDS = 16_384
_ARRAYS = "table state out dout ids offsets rows starts sources output_shares group_shares"

VERSION = shlex.join(_COMPILER)


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _ARRAYS.split()),
        *((name, ctypes.c_int32) for name in ("threads", "state_width", "ahead", "stream", "bags")),
        ("lr", ctypes.c_float),
    )


def _library(width: int) -> ctypes.CDLL:
    key = hashlib.sha256(f"{_SOURCE.read_text()}{_COMPILER}{machine.describe()['cpu']}".encode()).hexdigest()
    path = ROOT / "build" / "bench" / f"limit-{width}-{key[:12]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        subprocess.run([*_COMPILER, f"-DWIDTH={width}", _SOURCE, "-o", unfinished], check=True)
        unfinished.replace(path)
    return ctypes.CDLL(str(path))


def _shares(cumulative_cost: np.ndarray, threads: int) -> np.ndarray:
    """Where to cut a sequence into parts of equal cost."""
    return np.searchsorted(cumulative_cost, np.arange(threads + 1) * cumulative_cost[-1] // threads)


def _grouped(work: TableStep, batch: StepBatch, threads: int) -> dict[str, np.ndarray]:
    """The index arrays of the C structure."""
    ids, offsets = work.fused_ids(batch), work.bag_offsets(batch)
    order = np.argsort(ids, kind="stable")
    rows, starts = np.unique(ids[order], return_index=True)
    starts = np.append(starts, len(ids))
    rows_moved = 2 * (1 + work.state_width // work.width)  # By a group, beside those that it reads of dout.
    arrays = {
        "ids": ids,
        "offsets": offsets,
        "rows": rows,
        "starts": starts,
        "sources": np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))[order],
        "output_shares": _shares(offsets + np.arange(len(offsets)), threads),
        "group_shares": _shares(starts + rows_moved * np.arange(len(starts)), threads),
    }
    return {name: np.pad(array, (0, max(_AHEAD)), "edge").astype(np.int32) for name, array in arrays.items()}


def step(work: TableStep, batches: list[StepBatch]) -> Trial:
    """The traffic of a step. Its output is checked in every case, and its update where that is SGD's."""
    if work.dtype != "float32":
        raise Unsupported("only float32")
    kernel = _library(work.width).step
    table = fill_table(aligned(work.shape, boundary=HUGE_PAGE))
    state = aligned((len(table), work.state_width), boundary=HUGE_PAGE)
    out = aligned(batches[0].dout.shape, boundary=2 * HUGE_PAGE)
    state.fill(0)

    def method(groups: list[dict[str, np.ndarray]], **settings: int) -> Run:
        def pointer(batch: StepBatch, indices: dict[str, np.ndarray]) -> object:
            arrays = {"table": table, "state": state, "out": out, "dout": batch.dout, **indices}
            addresses = {name: array.ctypes.data for name, array in arrays.items()}
            arguments = _Arguments(
                **addresses, **settings, state_width=work.state_width, bags=work.bag, lr=LR
            )
            arguments.arrays = arrays  # Keeps them alive.
            return ctypes.pointer(arguments)

        pointers = list(map(pointer, batches, groups))

        def run(number: int) -> np.ndarray:
            kernel(pointers[number])
            return out

        return run

    def result(run: Run) -> Result:
        computed = step_result(work, batches[0], table)(run)
        return computed if work.optimizer == "sgd" else {"output": computed["output"]}

    methods = {}
    all_threads = int(os.environ["OMP_NUM_THREADS"])
    for threads in {all_threads, 1 if batches[0].ids.size < _FEW_IDS else all_threads}:
        groups = [_grouped(work, batch, threads) for batch in batches]
        for ahead, stream in itertools.product(_AHEAD, (False, True)):
            name = f"{ahead} ahead" + ", streaming" * stream + ", 1 thread" * (threads < all_threads)
            methods[name] = method(groups, threads=threads, ahead=ahead, stream=stream)
    return Trial(methods, result, reset=lambda: fill_table(table))
