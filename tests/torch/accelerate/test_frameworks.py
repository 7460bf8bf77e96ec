"""The training loops of other libraries, with their own clipping and accumulation."""

import contextlib
import shutil
import socket

import pytest

pytest.importorskip("torch")

import torch
from torch.testing import assert_close

import sparse_grad.torch as sgt
from tests.torch.ranks import PROGRAMS, launch
from tests.torch.twins import Factors, adamw, assert_sparse, assert_unchanged, batch, build

pytestmark = [pytest.mark.cpu_backend, pytest.mark.filterwarnings("ignore")]
BATCHES = [batch(step) for step in range(12)]


def enabled_if(is_wanted):
    return sgt.enable() if is_wanted else contextlib.nullcontext()


@pytest.mark.parametrize("tested_way", ["accelerate", "enable"])
def test_lightning(tmp_path, tested_way):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, accelerated):
            super().__init__()
            torch.manual_seed(0)
            self.model, self.accelerated = Factors().double(), accelerated

        def training_step(self, ids):
            return self.model(ids)

        def configure_optimizers(self):
            optimizer = adamw(self.parameters())
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
            return [sgt.accelerate(self, optimizer) if self.accelerated else optimizer], [scheduler]

    results = []
    for way in "stock", tested_way:
        path = None
        for epochs in 1, 2:
            module = Module(way == "accelerate")
            trainer = lightning.Trainer(
                accelerator="cpu",
                max_epochs=epochs,
                gradient_clip_val=0.1,
                accumulate_grad_batches=2,
                logger=False,
                enable_progress_bar=False,
                default_root_dir=tmp_path / f"{way}{epochs}",
            )
            with enabled_if(way == "enable"):
                trainer.fit(module, torch.utils.data.DataLoader(BATCHES, batch_size=None), ckpt_path=path)
                report = sgt.report(module)
            path = trainer.checkpoint_callback.best_model_path
        results.append(module.state_dict())
    assert_close(*results, rtol=1e-5, atol=1e-6)
    assert_sparse(report)


@pytest.mark.parametrize("tested_way", ["before prepare", "after prepare", "enable"])
def test_accelerate(tested_way):
    accelerate = pytest.importorskip("accelerate")
    results = []
    for way in "stock", tested_way:
        with enabled_if(way == "enable"):
            accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
            model, optimizer = accelerator.prepare(*build(accelerated=way == "before prepare"))
            if way == "after prepare":
                optimizer = sgt.accelerate(model, optimizer)
            for ids in BATCHES:
                with accelerator.accumulate(model):
                    accelerator.backward(model(ids))
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 0.1)
                    optimizer.step()
                    optimizer.zero_grad()
            report = sgt.report(model)
            results.append(accelerator.get_state_dict(model))
    assert_close(*results, rtol=1e-5, atol=1e-6)
    assert_sparse(report)


def test_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(Factors):
        def forward(self, ids):
            return {"loss": super().forward(ids)}

    def run(model, optimizer):
        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=True,
            num_train_epochs=1,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            max_grad_norm=0.1,
            save_steps=4,
            report_to="none",
            disable_tqdm=True,
        )
        examples = [{"ids": ids} for ids in BATCHES]
        trainer = transformers.Trainer(model, arguments, train_dataset=examples, optimizers=(optimizer, None))
        return trainer.train().training_loss

    assert_sparse(assert_unchanged(run, Model))


def test_lightnings_own_ranks(tmp_path):
    pytest.importorskip("lightning")
    output = launch(PROGRAMS / "on_lightning.py", folder=tmp_path)
    assert output.count("as stock on 2 ranks") == 8, output


def test_accelerates_own_launcher(tmp_path):
    """On the CPU, it starts its ranks with `mpirun`."""
    pytest.importorskip("accelerate")
    if not shutil.which("mpirun"):
        pytest.skip("mpirun is not installed")
    (tmp_path / "hosts").write_text("127.0.0.1:2\n")
    with socket.create_server(("127.0.0.1", 0)) as server:
        _, free_port = server.getsockname()
    options = ["--cpu", "--num_processes=2", "--mpirun_hostfile=hosts", f"--main_process_port={free_port}"]
    output = launch(
        "-m", "accelerate.commands.launch", *options, PROGRAMS / "on_accelerate.py", folder=tmp_path
    )
    assert output.count("as stock on 2 ranks") == 6, output
