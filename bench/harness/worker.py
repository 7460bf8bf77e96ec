"""An engine's process: ``python -m bench.harness.worker ENGINE SOCKET CHECKOUT``, started by `process`.

It imports its engine once and then forks for each case. A case so starts at once, yet inherits no
threads, caches or freed memory from the case before.
"""

import gc
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from multiprocessing.connection import Client, Connection
from types import ModuleType
from typing import Any, NoReturn

from bench.engines import Engine, engine_named
from bench.harness import memory
from bench.harness.results import Settings
from bench.harness.schedules import JobRuns, LongRun, Steady
from bench.harness.trial import Job, Missing, Unsupported
from bench.workloads import Workload


class _Session:
    """One case in one engine. After `build`, the harness's calls go to the schedule."""

    def __init__(self, engine: Engine, module: ModuleType) -> None:
        self.engine, self.module = engine, module

    def build(self, workload: Workload, settings: Settings, rank: int) -> dict[str, int]:
        """Set the workload up, and return its units."""
        task = getattr(self.module, workload.task, None)
        if task is None or not self.engine.options.keys() <= inspect.signature(task).parameters.keys():
            raise Unsupported(f"no {workload.task}")
        if self.engine.tuned_malloc and not settings.default_malloc:
            os.environ.update(memory.KEEP_FREED_MEMORY)  # For the programs that the engine starts.
        batches = workload.batches(rank)
        built = task(workload, batches, **self.engine.options)
        self.schedule: JobRuns | LongRun | Steady
        if isinstance(built, Job):
            self.schedule = JobRuns(built)
        elif built.flush:
            self.schedule = LongRun(built, len(batches), built.flush, settings)
        else:
            self.schedule = Steady(built, len(batches), workload, settings)
        return workload.units(batches[0])

    keep_freed_memory = staticmethod(memory.keep_freed_memory)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.schedule, name)


def _serve_case(connection: Connection, session: _Session) -> NoReturn:
    try:
        connection.send(("ok", os.getpid()))
        while True:
            method, arguments = connection.recv()
            reply: tuple[str, Any]
            try:
                reply = "ok", getattr(session, method)(*arguments)
            except Unsupported as reason:
                reply = "unsupported", str(reason)
            except Missing as reason:
                reply = "missing", str(reason)
            except Exception as error:
                if type(error).__name__ == "OutOfMemoryError":  # PyTorch's, which few engines import.
                    reply = "out of memory", str(error).partition(". GPU")[0]
                else:
                    reply = "failed", traceback.format_exc()
            connection.send(reply)
            del reply
    finally:
        os._exit(1)  # The harness has gone; a case that ends well is killed.


def main(name: str, address: str, checkout: str) -> None:
    """Serve cases until the harness hangs up."""
    sys.path.insert(0, checkout)  # `bench` is imported by now, so only the library comes from there.
    os.environ["PYTHONPATH"] = os.pathsep.join([checkout, os.environ["PYTHONPATH"]])
    connection, engine = Client(address), engine_named(name)
    if absent := [package for package in engine.needs if not importlib.util.find_spec(package)]:
        connection.send(("missing", f"{absent[0]} is not installed; run `python -m bench.setup`"))
        return
    module = importlib.import_module(f"bench.engines.{engine.module}")
    gc.freeze()  # Or a child's first full collection would copy the pages of every imported object.
    connection.send(("ok", module.VERSION))
    while True:
        try:
            connection.recv()
        except EOFError:
            return
        child = os.fork()
        if not child:
            _serve_case(connection, _Session(engine, module))
        connection.send(("ended", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))


if __name__ == "__main__":
    main(*sys.argv[1:])
