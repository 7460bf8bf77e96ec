"""MindSpore, at the faster of eager execution and a compiled graph, on tensors made ahead of the clock."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import mindspore as ms

from bench.harness.trial import Run, Trial
from bench.workloads.ops import Segment, segment_result

VERSION = f"mindspore {ms.__version__}"


def segment(work: Segment, batches: list[Any]) -> Trial:
    """`unsorted_segment_*` and its vector-Jacobian product."""
    ms.set_device("CPU")
    ms.device_context.cpu.op_tuning.threads_num(int(os.environ["OMP_NUM_THREADS"]))
    reduce, segments = getattr(ms.ops, f"unsorted_segment_{work.kind}"), work.segments
    inputs = [[ms.Tensor(array) for array in batch] for batch in batches]

    def forward(data: Any, ids: Any) -> Any:
        return reduce(data, ids, segments)

    def both(data: Any, ids: Any, dout: Any) -> tuple[Any, Any]:
        out, pullback = ms.vjp(forward, data, ids)
        return out, pullback(dout)[0]

    def run(function: Callable[..., Any], number: int) -> list[Any]:
        # Calls are asynchronous; `asnumpy` waits, and copies nothing on the CPU.
        return [tensor.asnumpy() for tensor in function(*inputs[number])]

    methods: dict[str, Run] = {"eager": partial(run, both), "graph": partial(run, ms.jit(both))}
    return Trial(methods, segment_result(batches[0][1]), pooled=True)
