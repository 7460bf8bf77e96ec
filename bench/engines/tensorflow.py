"""TensorFlow, at the fastest of eager execution, a graph and XLA, on tensors made ahead of the clock."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from bench.harness.trial import Run, Trial
from bench.workloads.ops import Coalesce, Segment, segment_result, sparse_result

VERSION = f"tensorflow {tf.__version__}"


def _methods(batches: list[Any], functions: dict[str, Callable[..., Any]]) -> dict[str, Run]:
    tf.config.threading.set_intra_op_parallelism_threads(int(os.environ["OMP_NUM_THREADS"]))
    inputs = [[tf.constant(array) for array in batch] for batch in batches]

    def run(function: Callable[..., Any], number: int) -> Any:
        return function(*inputs[number])

    return {name: partial(run, function) for name, function in functions.items()}


def coalesce(work: Coalesce, batches: list[Any]) -> Trial:
    """What TensorFlow's optimizers do with duplicates. Unlike the others, it needn't sort the rows."""

    def summed(ids: Any, values: Any) -> tuple[Any, Any]:
        rows, inverse = tf.unique(ids)
        return rows, tf.math.unsorted_segment_sum(values, inverse, tf.size(rows))

    return Trial(_methods(batches, {"eager": summed, "graph": tf.function(summed)}), sparse_result)


def segment(work: Segment, batches: list[Any]) -> Trial:
    """`unsorted_segment_*` under a gradient tape."""
    reduce = getattr(tf.math, f"unsorted_segment_{work.kind}")

    def both(data: Any, ids: Any, dout: Any) -> tuple[Any, Any]:
        with tf.GradientTape() as tape:
            tape.watch(data)
            out = reduce(data, ids, work.segments)
        return out, tape.gradient(out, data, dout)

    functions = {"eager": both, "graph": tf.function(both), "XLA": tf.function(both, jit_compile=True)}
    return Trial(_methods(batches, functions), segment_result(batches[0][1]))
