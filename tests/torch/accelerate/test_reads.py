"""Every way to read or write a table or its state meets the values of dense training."""

import copy
import gc
import io
import pickle
import weakref
from functools import partial

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import sparse_grad.torch as sgt
from tests.torch import torchscript
from tests.torch.devices import DEVICE, cases, on_the_cpu
from tests.torch.twins import (
    ROWS,
    WIDTH,
    Factors,
    adamw,
    assert_sparse,
    assert_unchanged,
    batch,
    build,
    train,
)

pytestmark = pytest.mark.usefixtures("each_precision")


def assigned(weight):
    other = nn.Parameter(torch.empty(0, device=DEVICE))
    other.data = weight
    return other.detach().clone()


def collected(value):
    gc.collect(1)  # PyTorch 2.7 leaves a storage that it has saved in a reference cycle.
    return value


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return collected(torch.load(io.BytesIO(file.getvalue()), **options))


class Tagged(torch.Tensor):
    pass


READS = {
    "data": lambda w: w.data.clone(),
    "scores": lambda w: (w.new_ones(WIDTH) @ w.T).detach(),
    "most rows": lambda w: w[7:].tolist(),
    "column": lambda w: w.data[:, 1].tolist(),
    "tolist": lambda w: w.tolist(),
    "numpy": lambda w: w.numpy(force=True).copy(),
    "dlpack": lambda w: np.from_dlpack(w.detach()).copy(),
    "tensor": torch.tensor,
    "as_tensor": lambda w: torch.as_tensor(
        w, dtype=torch.float32 if w.itemsize == 8 else torch.float64
    ).detach(),
    "as_subclass": lambda w: w.as_subclass(torch.Tensor).tolist(),
    "other subclass": lambda w: (w.new_ones(1).as_subclass(Tagged) * w).tolist(),
    "script": lambda w: torch.jit.CompilationUnit("def f(w):\n  return w + 1\n").f(w).detach(),
    "assigned": assigned,
    "deepcopy": copy.deepcopy,
    "pickle": lambda w: collected(pickle.loads(pickle.dumps(w))),
    "save": saved,
    "repr": lambda w: [*map(ord, repr(w))] if w.itemsize == 8 else len(repr(w)),  # float32 may round apart
    "vmap": lambda w: torch.vmap(lambda ids: w[ids])(batch(0)).detach(),
    "func.grad": lambda w: torch.func.grad(lambda x: x.square().sum())(w).detach(),
    "storage": lambda w: w.new_empty(0).set_(w.untyped_storage()).clone(),
}
WRITES = {
    "renormalize": lambda w: setattr(w, "data", F.normalize(w.data)),
    "through data": lambda w: w.data.div_(w.data.norm(dim=1, keepdim=True)),
    "init": lambda w: nn.init.constant_(w, 0.5),
    "mask": lambda w: w.__setitem__(torch.arange(ROWS, device=DEVICE) < 3, 0),
    "out": lambda w: torch.mul(w, 0.5, out=w),
    "foreach": lambda w: torch._foreach_mul_([w], 0.5),
    "set": lambda w: w.set_(w * 0.5),
}


def assert_reports_passes(report):
    assert report["users.weight"] == "sparse"
    assert f"read or replaced between steps, at {__file__}:" in report["items.weight"]


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("read", cases(READS, cpu_only=["dlpack"]))
def test_reads(read):
    assert_reports_passes(assert_unchanged(after_step=lambda model: READS[read](model.items.weight)))


@pytest.mark.parametrize("write", WRITES)
def test_writes(write):
    @torch.no_grad()
    def after_step(model):
        WRITES[write](model.items.weight)

    assert_reports_passes(assert_unchanged(after_step=after_step))


@pytest.mark.cpu_tensors
def test_training_and_metadata_leave_the_other_rows_waiting():
    model, optimizer = build()
    weight = model.items.weight
    address = weight.data_ptr()
    number = np.ctypeslib.ctypes.c_double if weight.element_size() == 8 else np.ctypeslib.ctypes.c_float
    memory = np.ctypeslib.as_array((number * weight.numel()).from_address(address))
    before = memory.copy()

    def look(model):
        model.to(DEVICE), repr(model), nn.utils.clip_grad_norm_(model.parameters(), 0.1), sgt.report(model)
        return weight.shape, len(weight), weight.size(0), weight.dtype, torch.zeros_like(weight)

    train(model, optimizer, range(3), before_step=look)
    assert 0 < (memory != before).mean() < 0.5
    model.state_dict()
    assert (memory != before).all()


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize(
    "alias",
    [
        lambda w: w.data,
        on_the_cpu(lambda w: w.detach().numpy()),
        lambda w: w.detach()[5:],
        lambda w: w.untyped_storage(),
    ],
)
def test_a_kept_alias_stays_current(alias, early):
    results = []
    for accelerated in False, True:
        model, optimizer = build(accelerated=False)
        kept = alias(model.items.weight) if early else None
        if accelerated:
            sgt.accelerate(model, optimizer)
        train(model, optimizer)
        kept = kept if early else alias(model.items.weight)
        train(model, optimizer)
        is_storage = isinstance(kept, torch.UntypedStorage)
        results.append(model.head.bias.new_empty(0).set_(kept.clone()) if is_storage else copy.deepcopy(kept))
    assert_close(*results, rtol=1e-5, atol=1e-6)
    assert "holds its memory" in sgt.report(model)["items.weight"]
    del kept
    train(model, optimizer)
    assert_sparse(sgt.report(model))


@pytest.mark.cpu_tensors
def test_an_array_under_a_table_stays_current():
    def run(model, optimizer):
        array = np.ones((ROWS, WIDTH), f"f{model.head.bias.itemsize}")
        model.items.weight.data = torch.from_numpy(array)
        model.users.weight.detach().numpy()
        train(model, optimizer)
        return array.copy()

    report = assert_unchanged(run)
    assert report["users.weight"] == "sparse"
    assert "NumPy" in report["items.weight"]


def test_optimizer_state_can_be_read_kept_changed_and_replaced():
    def run(model, optimizer):
        weight = model.items.weight
        train(model, optimizer)
        kept = optimizer.state[weight]["exp_avg"]
        seen = train(model, optimizer, after_step=lambda _: kept.clone())
        view = kept[3:]
        seen += train(model, optimizer, after_step=lambda _: view.clone())
        view = None
        train(model, optimizer)
        kept.mul_(3)
        train(model, optimizer)
        optimizer.state[weight]["exp_avg"] = torch.ones_like(weight)
        train(model, optimizer)
        optimizer.state.clear()
        return seen + train(model, optimizer)

    assert_sparse(assert_unchanged(run))


@pytest.mark.parametrize("resumed_accelerated", [False, True])
def test_saving_and_resuming(resumed_accelerated):
    def run(model, optimizer):
        train(model, optimizer)
        checkpoint = saved((model.state_dict(), optimizer.state_dict()), weights_only=True)
        other, other_optimizer = build(accelerated=resumed_accelerated)
        train(other, other_optimizer, range(3))
        other.load_state_dict(checkpoint[0]), other_optimizer.load_state_dict(checkpoint[1])
        seen = train(other, other_optimizer)
        model.load_state_dict(other.state_dict()), optimizer.load_state_dict(other_optimizer.state_dict())
        return seen + train(model, optimizer)

    assert_sparse(assert_unchanged(run))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, partial(saved, weights_only=False)])
def test_a_copy_is_a_stock_model(duplicate):
    def run(model, optimizer):
        train(model, optimizer)
        twin, twin_optimizer = duplicate((model, optimizer))
        assert type(twin.items.weight) is nn.Parameter
        return train(twin, twin_optimizer), train(model, optimizer)

    assert_sparse(assert_unchanged(run))


@pytest.mark.parametrize("move", [nn.Module.float, nn.Module.share_memory])
def test_the_model_can_be_cast_or_moved(move):
    def run(model, optimizer):
        train(model, optimizer)
        move(model)
        optimizer.load_state_dict(optimizer.state_dict())  # Casts the state.
        return train(model, optimizer, range(3))

    assert_unchanged(run, make_optimizer=partial(torch.optim.SGD, lr=0.001, momentum=0.9))


def test_the_gradients_type_follows_a_cast_unless_it_was_set():
    model, _ = build(accelerated=False)
    if can_be_set := hasattr(model.users.weight, "grad_dtype"):
        model.users.weight.grad_dtype = torch.float16
    sgt.accelerate(model, adamw(model.parameters()))
    model.double()(batch(0)).backward()
    assert model.items.weight.grad.dtype is torch.float64
    assert model.users.weight.grad.dtype is (torch.float16 if can_be_set else torch.float64)


def test_a_late_call_keeps_state_gradients_hooks_attributes_and_graphs():
    def run(model, optimizer):
        weight, calls = model.items.weight, []
        weight.label = "items"
        weight.register_hook(lambda gradient: gradient * 2)
        weight.register_post_accumulate_grad_hook(lambda _: calls.append(1))
        train(model, optimizer)
        loss = model(batch(20))
        if optimizer.defaults["late"]:
            assert sgt.accelerate(model, sgt.accelerate(model, optimizer)) is optimizer
        loss.backward()
        optimizer.step()
        assert (model.items.weight, weight.label) == (weight, "items")
        return train(model, optimizer), calls, model.state_dict()

    results = []
    for late in False, True:
        model, optimizer = build(accelerated=False)
        optimizer.defaults["late"] = late
        results.append(run(model, optimizer))
    assert_close(*results, rtol=1e-5, atol=1e-6)
    assert_sparse(sgt.report(model))


def test_a_new_parameter_over_a_table_stays_current():
    def run(model, optimizer):
        train(model, optimizer)
        others = nn.Parameter(model.items.weight), nn.Embedding.from_pretrained(model.items.weight).weight
        train(model, optimizer)
        return [other.detach().clone() for other in others]

    assert "holds its memory" in assert_unchanged(run)["items.weight"]


def test_inference_mode():
    @torch.inference_mode()
    def evaluate(model):
        weight = model.items.weight
        gradient = (
            weight.grad.data.abs().max(),
            weight.grad.detach().clone(),
            model.users.weight.grad[3].clone(),
        )
        return model(batch(9)), model.users(batch(9)) @ weight.T, copy.deepcopy(model.state_dict()), gradient

    assert "between steps" in assert_unchanged(after_step=evaluate)["items.weight"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layer", [nn.Embedding, sgt.Embedding])
def test_a_scripted_model_saves_current_rows(layer):
    def reloaded(scripted):
        return torchscript.reloaded(scripted).state_dict()

    def run(model, optimizer):
        train(model, optimizer)
        scripted = torchscript.script(model)
        first = reloaded(scripted)
        train(model, optimizer)
        return first, reloaded(scripted), reloaded(torchscript.script(saved(model, weights_only=False)))

    assert "TorchScript" in assert_unchanged(run, partial(Factors, layer))["items.weight"]


def test_a_stored_model_needs_only_pytorch():
    model, optimizer = build()
    train(model, optimizer)
    assert b"sparse_grad" not in pickle.dumps((model, optimizer, model.items.weight.grad))


def test_a_model_is_freed_at_once():
    model, optimizer = build()
    train(model, optimizer)
    memory = weakref.ref(model.items.weight.untyped_storage())
    del model, optimizer
    assert memory() is None
