"""Running functions and launchers as the ranks of a job, which talks over the loopback interface alone."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path

import torch
from torch import distributed

from tests.torch.devices import put_tables_on

PROGRAMS = Path(__file__).parent / "ddp/programs"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "NCCL_SOCKET_IFNAME": LOOPBACK,
    "MASTER_ADDR": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
}
TORCHRUN = [
    *("-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]
# A collective gives up first, so that a rank which hangs can say where.
COLLECTIVE_SECONDS, JOB_SECONDS = 60, 240


class Pool:
    """Processes that serve one job after another, since they take far longer to start than a job to run."""

    def __init__(self, place):
        """`place` is the choice of `--tables-on`."""
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["pytest", "torch", "torch._dynamo"])
        self._place, self._processes, self._pipes = place, [], []

    def run(self, n_ranks, function):
        """Call it on each rank of a new process group. Map those that fail to the reason, in order."""
        while len(self._processes) < n_ranks:
            self._start_process()
        with tempfile.TemporaryDirectory() as folder:
            try:
                for pipe in self._pipes[:n_ranks]:
                    pipe.send((n_ranks, f"{folder}/store", function))
                failures = self._collect(n_ranks)
            except BaseException:
                self.close()
                raise
        if failures:
            self.close()
        return failures

    def _start_process(self):
        ours, theirs = self._context.Pipe()
        process = self._context.Process(target=_serve, args=(len(self._processes), theirs, self._place))
        process.start()
        theirs.close()
        self._processes.append(process)
        self._pipes.append(ours)

    def _collect(self, n_ranks):
        failures, running = {}, {pipe: rank for rank, pipe in enumerate(self._pipes[:n_ranks])}
        while running and (ready := wait(running, JOB_SECONDS)):
            rank = running.pop(ready[0])
            try:
                failure = ready[0].recv()
            except EOFError:
                self._processes[rank].join()
                failure = f"died with exit code {self._processes[rank].exitcode}"
            if failure:
                failures[rank] = failure
        return failures | dict.fromkeys(running.values(), "hung")

    def close(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self._processes, self._pipes = [], []


def _prepare(rank, place):
    faulthandler.enable()
    os.environ.update(ENVIRONMENT)
    torch.set_num_threads(1)
    if place == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    if place != "cpu":
        put_tables_on(place)
        import_module("sparse_grad.torch._backend.triton").least_size = lambda device, gradient=None: 50
    let_small_tables_count()
    gc.freeze()  # Collections, and our searches of the heap, need not visit PyTorch's modules.


def let_small_tables_count():
    """For the rest of the process. The tests' tables are too small to gain, since those train quickly."""
    import_module("sparse_grad.torch._backend.cpu")._LEAST_SIZE = 50
    import_module("sparse_grad.torch.optim._base").MANY_ROWS = 100


def backend_for(place, n_ranks):
    """NCCL needs a card for each rank. Gloo takes CUDA tensors too."""
    return "nccl" if place == "cuda" and n_ranks <= torch.cuda.device_count() else "gloo"


def _serve(rank, pipe, place):
    try:
        _prepare(rank, place)
        while True:
            n_ranks, path, function = pipe.recv()
            distributed.init_process_group(
                backend_for(place, n_ranks),
                store=distributed.FileStore(path, n_ranks),
                rank=rank,
                world_size=n_ranks,
                timeout=timedelta(seconds=COLLECTIVE_SECONDS),
            )
            function()
            distributed.barrier()
            distributed.destroy_process_group()
            pipe.send(None)
    except BaseException:
        pipe.send(traceback.format_exc())
    finally:
        os._exit(1)  # That closes its sockets, which ends the ranks that wait for it.


def launch(*arguments, folder):
    """Run Python on a program that starts ranks. It must succeed, and none of them outlives it."""
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)}
    options = {"cwd": folder, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, *arguments], text=True, start_new_session=True, **options) as job:
        try:
            output, _ = job.communicate(timeout=JOB_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGTERM)  # torchrun passes this on to its ranks.
    assert job.returncode == 0, output
    return output


def leave_job():
    """End a launched rank. Gloo's threads abort the process if they free a tensor while Python shuts down."""
    distributed.barrier()
    sys.stdout.flush()
    os._exit(0)
