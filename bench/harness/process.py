"""The harness's handle on an engine's processes: start, call, suspend and end them."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from bench import ROOT
from bench.engines import engine_named
from bench.harness.results import Settings
from bench.workloads import Workload
from bench.workloads.data import DATA_VARIABLE

_TIMEOUT_SECONDS = 600
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# These force an older BLAS kernel than the processor can run.
_UNSET_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


class EngineError(Exception):
    """An engine gives no figure: its `status` is "missing", "unsupported", "out of memory" or "failed"."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def _commands(name: str, ranks: int, address: Path, checkout: Path) -> list[list[str]]:
    engine = engine_named(name)
    # A failed install leaves an environment in which the worker could not even start.
    if engine.venv and not any(engine.python.parents[1].glob(f"lib/*/site-packages/{engine.needs[0]}")):
        raise EngineError("missing", f"it is not installed; run `python -m bench.setup {engine.venv}`")
    command = [str(engine.python), "-m", "bench.harness.worker", name, str(address), str(checkout)]
    if engine.launcher != "mpi":
        return [command] * ranks
    mpiexec = shutil.which("mpiexec", path=str(Path(sys.executable).parent)) or shutil.which("mpiexec")
    if mpiexec is None:
        raise EngineError("missing", "there is no mpiexec; run `python -m bench.setup`")
    return [[mpiexec, "-n", str(ranks), *command]]


class Worker:
    """The processes of one engine, one for each rank, on `checkout`'s library and with `variables` set."""

    def __init__(
        self,
        name: str,
        threads: int,
        ranks: int,
        checkout: Path = ROOT,
        data: Path | None = None,
        **variables: str,
    ) -> None:
        self._name, self._threads, self._ranks = name, threads, ranks
        self._directory = Path(tempfile.mkdtemp(prefix="bench-"))
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._case_pids: list[int] = []
        self.version: str | None = None
        try:
            self._start(checkout, data, variables)
        except BaseException:
            self.close()
            raise

    def _start(self, checkout: Path, data: Path | None, variables: dict[str, str]) -> None:
        environment = {key: value for key, value in os.environ.items() if key not in _UNSET_VARIABLES}
        environment |= dict.fromkeys(_THREAD_VARIABLES, str(self._threads))
        environment |= engine_named(self._name).environment | variables | {"TMPDIR": str(self._directory)}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment[DATA_VARIABLE] = str(data or "")
        address = self._directory / "socket"
        with socket.socket(socket.AF_UNIX) as listener, open(self._directory / "log", "wb") as log:
            listener.bind(str(address))
            listener.listen()
            for command in _commands(self._name, self._ranks, address, checkout):
                process = subprocess.Popen(  # Not in the checkout: some peers leave files where they run.
                    command,
                    cwd=self._directory,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
                self._processes.append(process)
            while len(self._connections) < self._ranks:
                if wait([listener], 0.1):
                    self._connections.append(Connection(listener.accept()[0].detach()))
                elif any(process.poll() for process in self._processes):
                    raise self._failure("it did not start")

    def _failure(self, what: str) -> EngineError:
        output = (self._directory / "log").read_text(errors="replace")[-3000:]
        return EngineError("failed", f"{output}\n{what}".strip())

    def send(self, method: str, *arguments: object) -> None:
        """Start a method of the case's session on every rank."""
        for connection in self._connections:
            connection.send((method, arguments))

    def receive(self) -> list[Any]:
        """Every rank's reply. One rank's error is raised at once, since the others may be waiting for it."""
        replies: dict[Connection, Any] = {}
        while waiting := [connection for connection in self._connections if connection not in replies]:
            ready = wait(waiting, _TIMEOUT_SECONDS)
            if not ready:
                raise self._failure(f"no reply in {_TIMEOUT_SECONDS} s")
            connection = next(connection for connection in waiting if connection in ready)
            try:
                status, replies[connection] = connection.recv()
            except (EOFError, OSError):
                raise self._failure("its process ended") from None
            if status == "ended":
                raise self._failure(f"its process ended with status {replies[connection]}")
            if status != "ok":
                raise EngineError(status, replies[connection])
        return [replies[connection] for connection in self._connections]

    def call(self, method: str, *arguments: object) -> list[Any]:
        """`send`, then `receive`."""
        self.send(method, *arguments)
        return self.receive()

    def begin_case(self, workload: Workload, settings: Settings) -> None:
        """Fork the case's processes and let them start building; `receive` waits for that."""
        if self.version is None:  # Only now, so that several engines can be importing at once.
            self.version = self.receive()[0]
        self._case_pids = self.call("fork")
        for rank, connection in enumerate(self._connections):
            connection.send(("build", (workload, settings, rank)))

    def _signal(self, number: int) -> None:
        for pid in self._case_pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def suspend(self) -> None:
        """Stop the case's processes, so that their spinning threads take no time from another engine."""
        self._signal(signal.SIGSTOP)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Let the case's processes run for the length of the block."""
        self._signal(signal.SIGCONT)
        try:
            yield
        finally:
            self.suspend()

    def end_case(self) -> None:
        """End the case's idle processes, and wait until their memory is free."""
        self._signal(signal.SIGKILL)
        self._case_pids = []
        for connection in self._connections:
            connection.recv()

    def close(self) -> None:
        """End all of the processes, whatever they are doing."""
        self._signal(signal.SIGKILL)
        self._case_pids = []
        for connection in self._connections:
            connection.close()
        for process in self._processes:
            process.terminate()
            process.wait()
        shutil.rmtree(self._directory, ignore_errors=True)
