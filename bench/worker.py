"""An engine's process: ``python -m bench.worker ENGINE SOCKET``, started by `bench.process`.

It imports its engine once and then forks for each case. A case so starts at once, yet inherits no
threads, caches or freed memory from the case before.
"""

import gc
import importlib
import importlib.util
import math
import os
import statistics
import sys
import time
import traceback
from multiprocessing.connection import Client, Connection
from types import ModuleType
from typing import Any, NoReturn

from bench import machine, memory
from bench.engines import ENGINES
from bench.trial import Result, Run, Unsupported
from bench.workloads import BATCHES, Workload

_WARM_UP_CALLS = 3


def _seconds_per_call(run: Run, first: int, calls: int) -> float:
    start = time.perf_counter()
    for number in range(first, first + calls):
        run(number % BATCHES)
    return (time.perf_counter() - start) / calls


def fastest(methods: dict[str, Run], seconds: float) -> str:
    """The name of the quickest method, from three alternating rounds of about `seconds` in all."""
    calls = {}
    for name, run in methods.items():
        run(0)  # May compile.
        calls[name] = max(1, int(seconds / (3 * len(methods) * _seconds_per_call(run, 1, 1))))
    times: dict[str, list[float]] = {name: [] for name in methods}
    done = 2
    for _ in range(3):
        for name, run in methods.items():
            times[name].append(_seconds_per_call(run, done, calls[name]))
            done += calls[name]
    return min(methods, key=lambda name: statistics.median(times[name]))


class Session:
    """One case in one engine. The harness calls these methods, in this order."""

    def __init__(self, engine: ModuleType) -> None:
        self.engine = engine
        self.calls = 0

    def build(self, workload: Workload, rank: int) -> dict[str, int]:
        """Set the workload up, and return its units."""
        if not hasattr(self.engine, workload.task):
            raise Unsupported(f"no {workload.task}")
        self.batches = workload.batches(rank)
        self.trial = getattr(self.engine, workload.task)(workload, self.batches)
        self.state_bytes = memory.commit(self.trial.state())
        return workload.units(self.batches[0])

    def choose(self, seconds: float) -> str:
        """Settle on the fastest method, and name it."""
        name = next(iter(self.trial.methods))
        if len(self.trial.methods) > 1:
            name = fastest(self.trial.methods, seconds)
            self.trial.reset()
        self.run = self.trial.methods[name]
        return name

    def result(self) -> Result:
        """What the first calls compute."""
        memory.restart_peak()
        self.baseline = memory.peak()
        return self.trial.result(self.run)

    def peak_bytes(self) -> int | None:
        """The most memory that calls hold or keep, beyond inputs, tables and optimizer state."""
        new_state = memory.commit(self.trial.state()) - self.state_bytes
        memory.restart_peak()
        self._advance(_WARM_UP_CALLS)
        peak = memory.peak()
        if peak is None or self.baseline is None or self.trial.pooled:
            return None
        return max(0, peak - self.baseline - new_state)

    def warm_up(self, keep_freed_memory: bool) -> float:
        """Reach the steady state, and estimate the seconds per call."""
        if keep_freed_memory:
            memory.keep_freed_memory()
        self._advance(_WARM_UP_CALLS)
        return self._advance(_WARM_UP_CALLS)

    def round(self, calls: int) -> tuple[float, float]:
        """The mean seconds of `calls` calls, and the share of that time that threads queued for a core."""
        self._advance(math.ceil(calls / 4))  # Wakes threads and refills caches.
        queued = machine.queued_seconds()
        seconds = self._advance(calls)
        return seconds, max(0, machine.queued_seconds() - queued) / (seconds * calls)

    def close(self) -> None:
        """Get ready to be killed."""
        self.trial.close()

    def _advance(self, calls: int) -> float:
        self.calls += calls
        return _seconds_per_call(self.run, self.calls - calls, calls)


def _serve_case(connection: Connection, engine: ModuleType) -> NoReturn:
    session = Session(engine)
    try:
        connection.send(("ok", os.getpid()))
        while True:
            method, arguments = connection.recv()
            reply: tuple[str, Any]
            try:
                reply = "ok", getattr(session, method)(*arguments)
            except Unsupported as reason:
                reply = "unsupported", str(reason)
            except Exception:
                reply = "failed", traceback.format_exc()
            connection.send(reply)
            del reply
    finally:
        os._exit(1)  # The harness has gone; a case that ends well is killed.


def main(name: str, address: str) -> None:
    """Serve cases until the harness hangs up."""
    connection = Client(address)
    absent = [package for package in ENGINES[name].needs if not importlib.util.find_spec(package)]
    if absent:
        connection.send(("missing", f"{absent[0]} is not installed; run `python -m bench.setup`"))
        return
    engine = importlib.import_module(f"bench.engines.{ENGINES[name].module}")
    gc.freeze()  # Or a child's first full collection would copy the pages of every imported object.
    connection.send(("ok", engine.VERSION))
    while True:
        try:
            connection.recv()
        except EOFError:
            return
        child = os.fork()
        if not child:
            _serve_case(connection, engine)
        connection.send(("ended", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))


if __name__ == "__main__":
    main(*sys.argv[1:])
