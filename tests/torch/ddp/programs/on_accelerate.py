"""A rank of `accelerate launch`, which compares our ways to train with stock PyTorch."""

import contextlib

import torch
from accelerate import Accelerator
from torch.testing import assert_close

import sparse_grad.torch as sgt
from tests.torch.ddp.replicas import ADAMW, STEPS, Model, assert_same_bits
from tests.torch.ranks import leave_job, let_small_tables_count
from tests.torch.twins import assert_sparse

accelerator = Accelerator(gradient_accumulation_steps=2)


def trained(way):
    torch.manual_seed(accelerator.process_index)
    model = Model().double()
    optimizer = ADAMW(torch.optim, model)
    if way == "before prepare":
        sgt.accelerate(model, optimizer)
    model, optimizer = accelerator.prepare(model, optimizer)
    if way == "after prepare":
        sgt.accelerate(model, optimizer)
    for step in range(2 * STEPS):
        with accelerator.accumulate(model):
            accelerator.backward(model(step))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        if step == 9 and accelerator.is_main_process:
            accelerator.save(accelerator.get_state_dict(model), "weights.pt")
    return sgt.report(model), accelerator.get_state_dict(model)


let_small_tables_count()
_, expected = trained("stock")
for way in "before prepare", "after prepare", "enable":
    with sgt.enable() if way == "enable" else contextlib.nullcontext():
        report, weights = trained(way)
    assert_close(weights, expected, rtol=1e-5, atol=1e-6)
    assert_same_bits(weights)
    assert_sparse(report)
    print(f"{way}: as stock on {accelerator.num_processes} ranks", flush=True)
leave_job()
