"""A table's gradient shares memory with nothing that someone else may change, and accumulates cheaply."""

import pickle

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import sparse_grad.torch as sgt
from tests.torch import torchscript
from tests.torch.devices import DEVICE, tensor

KINDS = ["Embedding", "EmbeddingBag"]
IDS = tensor([[0], [1], [2]])


class Ids(torch.Tensor):
    """A subclass sends a lookup to PyTorch's own operator."""


PATHS = {
    "plain": lambda layer: layer,
    "subclass": lambda layer: lambda ids: layer(ids.as_subclass(Ids)),
    "script": torchscript.script,
    "fx": torch.fx.symbolic_trace,
    "trace": lambda layer: torchscript.trace(layer, IDS),
    "export": lambda layer: torch.export.export(layer, (IDS,)).module(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("path", PATHS)
def test_ids_dout_and_another_gradient_can_change(kind, path):
    first, second = (getattr(sgt, kind)(5, 2, sparse=True, device=DEVICE) for _ in range(2))
    calls = [PATHS[path](layer) for layer in (first, second)]
    expected = tensor([[1.0, 1], [1, 1], [1, 1], [0, 0], [0, 0]])
    for _ in range(4):  # TorchScript optimizes a graph after a few runs.
        first.zero_grad(), second.zero_grad()
        ids = IDS.clone()
        out = calls[0](ids) + calls[1](ids)
        dout = torch.ones(out.shape, device=DEVICE)
        out.backward(dout)
        first.weight.grad /= 4
        assert dout.eq(1).all()
        dout.zero_(), ids.fill_(4)
        assert_close(first.weight.grad.to_dense(), expected / 4, check_stride=False)
        assert_close(second.weight.grad.to_dense(), expected, check_stride=False)


@pytest.mark.parametrize("options", [{}, {"max_norm": 100.0}], ids=str)
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_returned_gradient_keeps_its_values(options, create_graph):
    layer, dout = (
        sgt.Embedding(3, 2, sparse=True, device=DEVICE, **options),
        torch.ones(3, 1, 2, requires_grad=True, device=DEVICE),
    )
    (gradient,) = torch.autograd.grad(layer(IDS), layer.weight, dout, create_graph=create_graph)
    dout.detach().zero_()
    assert gradient.to_dense().eq(1).all()


def test_sample_weights_can_change():
    layer, weights = (
        sgt.EmbeddingBag(3, 2, mode="sum", sparse=True, device=DEVICE),
        torch.ones(3, 1, requires_grad=True, device=DEVICE),
    )
    out = layer(IDS, None, weights)
    weights.detach().zero_()
    dout = torch.ones_like(out)
    out.backward(dout)
    dout.zero_()
    assert layer.weight.grad.to_dense().eq(1).all()
    assert_close(weights.grad, layer.weight.sum(1, keepdim=True))


def test_grad_scaler_unscales_summed_lookups_once():
    users, items = (sgt.Embedding(3, 2, sparse=True, device=DEVICE) for _ in range(2))
    optimizer, scaler = sgt.optim.SGD([users.weight, items.weight]), torch.amp.GradScaler(DEVICE.type)
    scaler.scale(((users(IDS) + items(IDS)) * 3).sum()).backward()
    scaler.unscale_(optimizer)
    assert users.weight.grad.to_dense().eq(3).all()
    assert items.weight.grad.to_dense().eq(3).all()


class CopiedEntries(TorchDispatchMode):
    """Counts the entries that PyTorch's operators copy: in sparse additions, and from tensor to tensor."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        sparse = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.is_sparse]
        if func.__name__.startswith(("add", "clone")) and all(arg._nnz() for arg in sparse):
            self.count += sum(arg._nnz() for arg in sparse)
        result = func(*args, **kwargs or {})
        if func.__name__.startswith(("copy_", "cat")) and type(result) is torch.Tensor and result.dim() == 2:
            self.count += len(result)
        return result


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("forward_first", [False, True])
@pytest.mark.thorough
def test_accumulation_is_linear(kind, dtype, forward_first):
    layer, batches = (
        getattr(sgt, kind)(800, 2, sparse=True, dtype=dtype, device=DEVICE),
        torch.randperm(800, device=DEVICE).view(100, 8, 1),
    )
    losses = (layer(ids).sum() for ids in batches)
    with CopiedEntries() as copied:
        for loss in list(losses) if forward_first else losses:
            loss.backward()
    assert 800 <= copied.count <= 5 * 800
    assert layer.weight.grad.to_dense().eq(1).all()


@pytest.mark.parametrize("kind", [*KINDS, pytest.param("KeyedEmbedding", marks=pytest.mark.cpu_backend)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.thorough
def test_many_lookups_in_one_graph_add_up_in_linear_time(kind, dtype):
    layer = (
        getattr(sgt, kind)(2, dtype=dtype)
        if "Keyed" in kind
        else getattr(sgt, kind)(800, 2, sparse=True, dtype=dtype, device=DEVICE)
    )
    loss = sum(layer(ids).sum() for ids in torch.randperm(800, device=DEVICE).view(400, 2, 1))
    with CopiedEntries() as copied:
        loss.backward()
    assert copied.count <= 10 * 800  # PyTorch would copy 200 times the entries.
    assert layer.weight.grad.is_sparse
    assert layer.weight.grad.to_dense().eq(1).all()


@pytest.mark.parametrize("create_graph", [False, True])
def test_many_lookups_give_the_dense_gradient_in_every_pass(create_graph):
    weight, results = torch.randn(9, 2, device=DEVICE).double(), []
    for family in nn, sgt:
        layer = family.Embedding.from_pretrained(weight.clone(), freeze=False, sparse=family is sgt)
        for _ in range(2):
            loss = sum(layer(IDS + step % 7).pow(3).sum() for step in range(80))
            (gradient,) = torch.autograd.grad(
                loss, layer.weight, create_graph=create_graph, retain_graph=True
            )
            (loss + gradient.to_dense().square().sum()).backward()
        results.append(layer.weight.grad.to_dense())
    assert_close(*results)


def test_few_lookups_for_each_pass_need_no_collector():
    layer = sgt.Embedding(9, 2, sparse=True, device=DEVICE)
    for _ in range(80):
        (out := layer(IDS)).sum().backward()
    assert type(out.grad_fn) is type(sgt.Embedding(9, 2, sparse=True, device=DEVICE)(IDS).grad_fn)


@pytest.mark.parametrize("kind", KINDS)
def test_accumulation_is_in_place_and_follows_changes_to_the_gradient(kind):
    ours, stock = getattr(sgt, kind)(9, 2, sparse=True, device=DEVICE), getattr(nn, kind)(9, 2, device=DEVICE)
    changes = {5: lambda g: g.div_(2), 9: lambda g: g.zero_(), 14: lambda g: g.add_(g.clone())}
    for layer in ours, stock:
        calls = []
        layer.weight.register_post_accumulate_grad_hook(calls.append)
        layer(IDS).sum().backward()
        gradient = layer.weight.grad
        for step in range(60):
            layer(IDS + step % 7).sum().backward()
            changes.get(step, id)(gradient)
        assert layer.weight.grad is gradient
        assert len(calls) == 61
    assert_close(ours.weight.grad.to_dense(), stock.weight.grad)
    assert ours.weight.grad._nnz() <= 3 * 9


@pytest.mark.cpu_tensors
def test_converted_rows_are_spared_by_later_gradients():
    layer, kept = sgt.Embedding(9, 2, sparse=True, device=DEVICE), []
    for step in range(6):
        layer(IDS + step).sum().backward()
        kept.append(sgt.from_torch(layer.weight.grad))
    assert [rows.to_dense().sum() for rows in kept] == [6, 12, 18, 24, 30, 36]


@pytest.mark.parametrize(
    ("kind", "inputs", "error"),
    [
        ("Embedding", [[1.0]], TypeError),
        ("EmbeddingBag", [[[1, 5]]], IndexError),
        ("EmbeddingBag", [[[1, -1]]], IndexError),
        ("EmbeddingBag", [[1, 2], [1]], ValueError),
        ("EmbeddingBag", [[1, 2], [0, 3]], ValueError),
        ("EmbeddingBag", [[[1.0]]], TypeError),
        ("EmbeddingBag", [[1], [0.0]], TypeError),
        ("EmbeddingBag", [[1], [0], [1]], TypeError),
    ],
)
@pytest.mark.cpu_tensors
def test_bad_input_is_a_runtime_error_as_in_pytorch(kind, inputs, error):
    options = {"mode": "sum"} if kind == "EmbeddingBag" else {}
    for family in nn, sgt:
        with pytest.raises(RuntimeError) as caught:
            getattr(family, kind)(5, 2, sparse=True, **options)(*map(tensor, inputs))
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), error)
