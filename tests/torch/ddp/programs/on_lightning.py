"""Lightning starts a second rank of this script, and both compare our ways to train with stock PyTorch."""

import contextlib

import lightning
import torch
from torch.testing import assert_close

import sparse_grad.torch as sgt
from tests.torch.ddp.replicas import ADAMW, STEPS, Model, assert_same_bits
from tests.torch.ranks import leave_job, let_small_tables_count
from tests.torch.twins import assert_sparse


class Automatic(lightning.LightningModule):
    def __init__(self, way):
        super().__init__()
        torch.manual_seed(0)
        self.model, self.way = Model().double(), way

    def training_step(self, step):
        return self.model(step)

    def validation_step(self, step):
        self.model(100 + step)

    def configure_optimizers(self):
        optimizer = ADAMW(torch.optim, self)
        return sgt.accelerate(self, optimizer) if self.way == "accelerate" else optimizer

    def on_train_end(self):
        self.report = sgt.report(self)


class Manual(Automatic):
    """Here Lightning drives the wrapper's reducer itself."""

    automatic_optimization = False

    def training_step(self, step):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.model(step))
        self.clip_gradients(optimizer, 0.1)
        optimizer.step()


def trained(kind, way):
    """Rank 0 alone saves a checkpoint after each epoch."""
    module = kind(way)
    options = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2} if kind is Automatic else {}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=f"{kind.__name__} {way}",
        **options,
    )
    with sgt.enable() if way == "enable" else contextlib.nullcontext():
        trainer.fit(module, range(STEPS), range(2))
    return module


let_small_tables_count()
for kind in Automatic, Manual:
    expected = trained(kind, "stock").state_dict()
    for way in "accelerate", "enable":
        module = trained(kind, way)
        assert_close(module.state_dict(), expected, rtol=1e-5, atol=1e-6)
        assert_same_bits(module.state_dict())
        assert_sparse(module.report)
        print(f"{kind.__name__}, {way}: as stock on {module.trainer.world_size} ranks", flush=True)
leave_job()
