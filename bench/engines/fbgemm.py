"""FBGEMM's table-batched embeddings on the host, which update the table inside the backward pass.

Bounds checks and stochastic rounding are off, and ids are put in its layout ahead of the clock. A lookup
is a bag of one id, which is several times faster than `PoolingMode.NONE`. Many fields are tried both as
one table and as a table each.
"""

from importlib.metadata import version

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)

from bench.engines.pytorch import new_table, tensors
from bench.harness.trial import Run, Trial, Unsupported
from bench.workloads import EPS, LR
from bench.workloads.data import fill_table
from bench.workloads.steps import StepBatch, TableStep, step_result

VERSION = f"fbgemm-gpu-cpu {version('fbgemm-gpu-cpu')}"
_OPTIMIZERS = {
    "sgd": EmbOptimType.EXACT_SGD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
}


def step(work: TableStep, batches: list[StepBatch]) -> Trial:
    """A forward pass, and the backward pass with its fused update."""
    if work.optimizer not in _OPTIMIZERS:
        raise Unsupported("no Adam on the CPU")
    if work.width % 4:
        raise Unsupported("the width must be a multiple of 4")
    table = new_table(work.shape, work.dtype)
    state = torch.zeros(len(table) * work.state_width)
    buffers = {"weights": table.view(-1)} | ({"momentum1": state} if work.state_width else {})

    def method(rows: tuple[int, ...], ids: list[np.ndarray]) -> Run:
        layer = SplitTableBatchedEmbeddingBagsCodegen(
            [(field, work.width, EmbeddingLocation.HOST, ComputeDevice.CPU) for field in rows],
            optimizer=_OPTIMIZERS[work.optimizer],
            learning_rate=LR,
            eps=EPS,
            stochastic_rounding=False,
            bounds_check_mode=BoundsCheckMode.NONE,
            preallocated_host_buffers=buffers,
        )
        offsets = [work.bag_offsets(batch) for batch in batches]
        douts = [batch.dout.reshape(-1, len(rows) * work.width) for batch in batches]
        inputs = tensors(list(zip(ids, offsets, douts, strict=True)))

        def run(number: int) -> torch.Tensor:
            ids, offsets, dout = inputs[number]
            out = layer(ids, offsets)
            out.backward(dout)
            return out.detach()

        return run

    def reset() -> None:
        fill_table(table.numpy())
        state.zero_()

    methods = {"one table": method((len(table),), [work.fused_ids(batch) for batch in batches])}
    if len(work.rows) > 1:
        methods["a table per field"] = method(work.rows, [batch.ids.T.ravel() for batch in batches])
    return Trial(methods, step_result(work, batches[0], table.numpy()), reset)
