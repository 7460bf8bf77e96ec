"""`.data`, `.detach()` and slices cost by the rows that they touch, and still act as PyTorch's aliases."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.dlpack import from_dlpack, to_dlpack

import sparse_grad.torch as sgt
from tests.torch.devices import DEVICE, cases, tensor
from tests.torch.twins import (
    ROWS,
    WIDTH,
    Bare,
    assert_sparse,
    assert_unchanged,
    batch,
    build,
    line_of,
    train,
)

pytestmark = pytest.mark.usefixtures("each_precision")

IDS = tensor([3, ROWS - 1, 3])
CHEAP = {
    "device": lambda w: w.data.device == w.detach().device,
    "shape": lambda w: [*w.detach().shape, w.data.size(1), len(w.data), w.data.numel(), w.data.ndim],
    "flags": lambda w: [w.data.is_cuda, w.data.requires_grad, w.detach().is_contiguous(), w.data.is_leaf],
    "twice": lambda w: w.data.detach().dtype == w.dtype,
    "like": lambda w: [w.data.new_ones(2), torch.zeros_like(w.data)],
    "row": lambda w: [w[7].tolist(), w.data[-1].clone(), w.detach()[np.int64(5), 1].item()],
    "slice": lambda w: w.data[3:30:4, 1:].clone(),
    "gather": lambda w: [
        w.data[IDS],
        w.data[[1, -2]],
        w.detach()[IDS.numpy(force=True)],
        w.data.index_select(0, IDS),
    ],
    "embedding": lambda w: F.embedding(IDS, w.detach(), max_norm=1.0),
    "zero": lambda w: w.data[0].zero_().sum(),
    "assign": lambda w: w.data.__setitem__(IDS[:2], w.new_ones(WIDTH)),
    "assign a slice": lambda w: w.data.__setitem__(slice(-4, None), 0.5),
    "no_grad": torch.no_grad()(lambda w: (w[0].fill_(2).sum(), w.__setitem__(batch(1), 0))),
    "fill": lambda w: w.data.index_fill_(0, IDS, 1.0).shape,
    "add": lambda w: w.data.index_add_(0, IDS, w.new_ones(3, WIDTH), alpha=2).shape,
}


@pytest.mark.parametrize("use", CHEAP)
def test_what_needs_no_pass(use):
    assert_sparse(assert_unchanged(after_step=lambda model: CHEAP[use](model.items.weight)))


def assigned(alias):
    other = torch.empty(0, device=DEVICE)
    other.data = alias
    return other.clone()


def differentiated(alias):
    alias.requires_grad_().sin().sum().backward()
    return alias.grad


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, dout):
        return dout * ctx.saved_tensors[0]


def differentiated_by_a_function(alias):
    Doubled.apply(alias.requires_grad_()).sum().backward()
    return alias.grad


class Tagged(nn.Parameter):
    pass


class Quantized(nn.Parameter):
    def __new__(cls, data):
        return torch.Tensor._make_subclass(cls, data, False)


WHOLE = {
    "subclass": lambda a: [type(p := Tagged(a)) is Tagged, p.tolist()],
    "subclass with its own __new__": lambda a: [type(p := Quantized(a)) is Quantized, p.tolist()],
    "from C++": lambda a: from_dlpack(to_dlpack(a)).clone(),
    "array": lambda a: np.array(a.numpy()),
    "tensor": torch.tensor,
    "transpose": lambda a: a.T.clone(),
    "returned as it is": lambda a: a.contiguous().cpu().clone(),
    "twice in one call": lambda a: a * a,
    "in a list": lambda a: torch.cat([a, a]),
    "reshaped in place": lambda a: a.t_().unsqueeze_(0).clone(),
    "copies": lambda a: [copy.deepcopy(a), copy.copy(a).clone()],
    "pickle": lambda a: b"sparse_grad" in pickle.dumps(a),
    "assigned": assigned,
    "differentiated": differentiated,
    "differentiated by a function": differentiated_by_a_function,
    "parameter": lambda a: [type(p := nn.Parameter(a)) is nn.Parameter, p.requires_grad, p.detach().clone()],
    "buffer": lambda a: nn.Buffer(a).clone(),
    "out": lambda a: torch.mul(a, 0.5, out=a) is a,
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("use", cases(WHOLE, cpu_only=["array"]))
def test_an_alias_settles_what_is_read_from_it(use):
    report = assert_unchanged(after_step=lambda model: WHOLE[use](model.items.weight.detach()))
    assert report["users.weight"] == "sparse" != report["items.weight"]


def test_an_unused_alias_is_kept_current_and_the_report_says_where_it_was_taken():
    take = lambda weight: weight.data  # noqa: E731

    def run(model, optimizer):
        train(model, optimizer)
        model.kept = take(model.items.weight)
        train(model, optimizer)
        return from_dlpack(to_dlpack(model.kept)).clone()

    assert assert_unchanged(run)["items.weight"].endswith(f"taken at {line_of(take)}")


def test_an_alias_of_earlier_memory_stays_with_that():
    def run(model, optimizer):
        train(model, optimizer)
        weight = model.items.weight
        old, weight.data = weight.data, weight.new_ones(ROWS // 2, WIDTH)
        weight.grad = None
        del optimizer.state[weight]
        for _ in range(3):
            optimizer.zero_grad()
            weight[IDS % 9].sum().backward()
            optimizer.step()
        return old[IDS]

    assert_unchanged(run)


def test_a_slice_of_earlier_memory_hides_no_holder_of_the_present():
    def run(model, optimizer):
        weight = model.items.weight
        train(model, optimizer)
        first, weight.data = weight[0], (kept := weight.detach().clone())
        train(model, optimizer)
        return first.detach(), kept.clone()

    assert_unchanged(run)


def test_a_state_dict_has_plain_tensors():
    model, optimizer = build()
    train(model, optimizer)
    assert {type(tensor) for tensor in model.state_dict().values()} == {torch.Tensor}


def test_data_has_a_version_of_its_own_and_detach_has_the_tables():
    model, _ = build()
    weight = model.items.weight
    before = weight._version
    weight.data[0] = 0
    assert weight._version == before
    weight.detach()[0] = 0
    assert weight._version == before + 1


SLICES = {
    "row": lambda w, ids: w[ids] + w[1],
    "last": lambda w, ids: w[ids] * w[-1],
    "by a tensor": lambda w, ids: w[ids[0, 0]] + w[ids[1, 1]],
    "by an array's number": lambda w, ids: w[ids.numpy(force=True)[0, 0]],
    "head": lambda w, ids: w[:8].sum(0) + w[ids],
    "stride": lambda w, ids: w[5:50:3, 1:].T.sum(1) * w[7, None, ...].sum(),
    "element": lambda w, ids: w[3, 1] * w[ids],
    "expanded": lambda w, ids: w[:2].expand(6, 2, WIDTH) * w[ids],
}


@pytest.mark.parametrize("use", SLICES)
def test_slices_in_the_loss_are_lookups(use):
    assert assert_unchanged(make_model=partial(Bare, SLICES[use])) == {"table": "sparse"}


@pytest.mark.parametrize(("view", "is_sparse"), [(lambda w: w[:8], True), (lambda w: w[:8].T.T, False)])
def test_a_kept_slice_follows_the_steps_and_writes_through(view, is_sparse):
    def run(model, optimizer):
        train(model, optimizer)
        head, seen = view(model.items.weight), []
        for step in range(8):
            optimizer.zero_grad()
            (model(batch(step)) + (head.sum() if step % 3 == 0 else 0)).backward()
            optimizer.step()
            seen.append(head.detach().clone())
            with torch.no_grad():
                head[1] *= 0.5
        return seen

    assert (assert_unchanged(run)["items.weight"] == "sparse") == is_sparse


def test_second_and_batched_derivatives_of_a_slice():
    def run(model, optimizer):
        weight = model.items.weight
        (first,) = torch.autograd.grad(weight[2:5].pow(3).sum(), weight, create_graph=True)
        douts = torch.randn(3, WIDTH, dtype=weight.dtype, device=DEVICE)
        batched = torch.autograd.grad(weight[1], weight, douts, is_grads_batched=True)
        return torch.autograd.grad(first.square().sum(), weight), batched

    assert_unchanged(run)


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w[ROWS],
        lambda w: w.data[-ROWS - 1],
        lambda w: w[5:0:-1],
        lambda w: w[0.5],
        lambda w: w[1, WIDTH],
        lambda w: w.__setitem__(0, 1.0),
        lambda w: w.data.__setitem__(0, torch.ones(WIDTH + 1)),
        lambda w: w.data.index_fill_(0, torch.tensor([ROWS]), 0),
    ],
)
@pytest.mark.cpu_tensors
def test_errors_are_pytorchs(use):
    errors = []
    for accelerated in False, True:
        model, optimizer = build(accelerated=accelerated)
        train(model, optimizer)
        with pytest.raises((IndexError, RuntimeError, ValueError)) as caught:
            use(model.items.weight)
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


def test_compiled_code_gets_current_aliases():
    def run(model, optimizer):
        torch.compiler.reset()
        total = torch.compile(
            lambda w: w.data.sum() + w.detach()[3].sum() + w.grad.sum(), backend="aot_eager"
        )
        given = torch.compile(lambda a: a.sin().sum(), backend="aot_eager")
        model.zero_grad = torch.compile(model.zero_grad, backend="aot_eager")
        optimizer.zero_grad = model.zero_grad
        return train(
            model,
            optimizer,
            range(3),
            after_step=lambda m: (total(m.items.weight), given(m.users.weight.data)),
        )

    assert_unchanged(run)


def mapped(tmp_path, way):
    """A table in a file, and whatever else could see its memory."""
    from safetensors import safe_open
    from safetensors.torch import save_file

    path, weight = tmp_path / "table", torch.linspace(-1, 1, ROWS * WIDTH).view(ROWS, WIDTH)
    if way == "array":
        weight.numpy().tofile(path)
        array = np.memmap(path, np.float32, "c", shape=weight.shape)
        return torch.from_numpy(array), lambda: torch.tensor(array)
    if way == "torch.load":
        torch.save({"other": weight + 1, "table": weight}, path)
        return torch.load(path, mmap=True)["table"], None
    save_file({"table": weight}, path)
    file = safe_open(path, "pt")
    if way == "twice":
        other = file.get_tensor("table")
        return file.get_tensor("table"), other.clone
    return file.get_tensor("table"), (lambda: file.get_tensor("table").clone()) if way == "open" else None


@pytest.mark.parametrize("way", ["safetensors", "torch.load", "open", "twice", "array"])
@pytest.mark.cpu_tensors
def test_a_table_leaves_its_file_if_nobody_can_tell(way, tmp_path_factory):
    results = []
    for accelerated in False, True:
        weight, look = mapped(folder := tmp_path_factory.mktemp("mapped"), way)
        layer = nn.Embedding.from_pretrained(weight, freeze=False)
        del weight
        optimizer = torch.optim.Adam(layer.parameters(), lr=0.1)
        if accelerated:
            sgt.accelerate(layer, optimizer)
        for step in range(5):
            optimizer.zero_grad()
            layer(batch(step)).sin().sum().backward()
            optimizer.step()
        with open(folder / "table", "r+b") as file:  # as a later `save_pretrained` may
            file.write(bytes((folder / "table").stat().st_size))
        results.append((look and look(), layer.weight.detach().clone()))
    assert_close(*results)
    assert (sgt.report(layer)["weight"] == "sparse") == (look is None)
