import inspect
import weakref

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sparse_grad.torch as sgt
from sparse_grad.torch._backend import runs_ahead
from tests.torch import torchscript
from tests.torch.devices import DEVICE, on_the_cpu, tensor

ROWS, WIDTH = 20, 5
HALVES = [torch.float16, torch.bfloat16]
KINDS = ["Embedding", "EmbeddingBag"]
IDS = tensor([[1, 3, 1], [4, 3, 19]])


@pytest.fixture(autouse=True, params=["any size", "kernels only"])
def lookup_path(request, monkeypatch):
    """Small lookups take a short cut, so each test runs with it and without."""
    if request.param == "kernels only":
        monkeypatch.setattr("sparse_grad.torch._layers._SMALL_OUTPUT", -1)


def pair(kind, **options):
    """Our sparse layer and the stock dense one, from the same seed."""
    torch.manual_seed(0)
    ours = getattr(sgt, kind)(ROWS, WIDTH, sparse=True, device=DEVICE, **options)
    torch.manual_seed(0)
    return ours, getattr(nn, kind)(ROWS, WIDTH, device=DEVICE, **options)


def assert_agree(ours, stock, *inputs):
    """Given no ids, some of PyTorch's CUDA kernels fail, so the stock layer then runs on the CPU."""
    home = DEVICE if inputs[0].numel() else "cpu"
    out, expected = ours(*inputs), stock.to(home)(*(each.to(home) for each in inputs))
    assert_close(out, expected.to(DEVICE))
    dout = torch.randn_like(out)
    out.backward(dout)
    expected.backward(dout.to(home))
    assert ours.weight.grad.is_sparse
    assert_close(ours.weight.grad.to_dense(), stock.weight.grad.to(DEVICE))
    assert_close(ours.weight, stock.weight.to(DEVICE))


@pytest.mark.parametrize("kind", KINDS)
def test_arguments_initial_values_and_state_are_pytorchs(kind):
    def arguments(layer):
        return [(p.name, p.default) for p in inspect.signature(layer).parameters.values()]

    ours, stock = pair(kind, padding_idx=-2)
    assert arguments(type(ours)) == arguments(type(stock))
    assert isinstance(ours, type(stock))
    assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "shape", [(), (0,), (1,), (60,), (4, 3, 5), (3, 0), pytest.param((9000,), marks=pytest.mark.thorough)]
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding_idx": 3},
        {"padding_idx": -1, "scale_grad_by_freq": True},
        {"max_norm": 2.0},
        {"max_norm": 3.5, "norm_type": 1, "padding_idx": 0},
    ],
    ids=str,
)
def test_embedding_matches_stock(shape, options):
    assert_agree(
        *pair("Embedding", dtype=torch.float64, **options), torch.randint(ROWS, shape, device=DEVICE)
    )


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"max_norm": 2.0}], ids=str)
@pytest.mark.parametrize("id_dtype", [torch.int64, torch.int32])
def test_bag_matches_stock(mode, options, id_dtype):
    ids, offsets = tensor([3, 3, 1, 7, 1, 3, 0, 19], dtype=id_dtype), tensor([0, 0, 2, 7, 8], dtype=id_dtype)
    assert_agree(*pair("EmbeddingBag", mode=mode, **options), ids, offsets)
    assert_agree(*pair("EmbeddingBag", mode=mode, **options), ids, offsets[:3])
    assert_agree(*pair("EmbeddingBag", mode=mode, **options), ids[:0], offsets[:2])
    assert_agree(*pair("EmbeddingBag", mode=mode, **options), ids[:0], offsets[:0])
    assert_agree(*pair("EmbeddingBag", mode=mode, include_last_offset=True, **options), ids, offsets)
    ours, stock = pair("EmbeddingBag", mode=mode, **options)
    ours.include_last_offset = True  # It means nothing for 2-D ids, though PyTorch 2.7 then loses a bag.
    assert_agree(ours, stock, ids.view(2, 4).T)


@pytest.mark.parametrize("frozen", [False, True])
def test_per_sample_weights_have_a_gradient(frozen):
    weights, dout = torch.randn(3, 2, device=DEVICE).T.requires_grad_(), torch.randn(2, WIDTH, device=DEVICE)
    results = []
    for layer in pair("EmbeddingBag", mode="sum", padding_idx=4):
        layer.requires_grad_(not frozen)
        out = layer(IDS, per_sample_weights=weights)
        gradients = torch.autograd.grad(out, [weights] if frozen else [weights, layer.weight], dout)
        results.append([out, *(gradient.to_dense() for gradient in gradients)])
    assert_close(*results)


def test_padding_row_of_a_pretrained_table_is_read_but_not_listed():
    layer = sgt.Embedding.from_pretrained(tensor([[2.0], [4.0]]), freeze=False, padding_idx=0, sparse=True)
    out = layer(tensor([0, 0]))
    out.sum().backward()
    assert out.tolist() == [[2], [2]]
    assert not layer.weight.grad.to_dense().any()
    assert layer.weight.grad._nnz() == (2 if runs_ahead(DEVICE) else 0)  # Dropping entries would be a wait.


@pytest.mark.parametrize("kind", KINDS)
def test_pretrained_tables_are_shared_and_frozen(kind):
    table = torch.randn(WIDTH, ROWS, device=DEVICE).T
    layer = getattr(sgt, kind).from_pretrained(table, sparse=True)
    assert type(layer) is getattr(sgt, kind)
    assert layer.weight.data_ptr() == table.data_ptr()
    assert not layer(IDS).requires_grad
    assert_close(layer(IDS), getattr(nn, kind).from_pretrained(table)(IDS))


@pytest.mark.parametrize("kind", KINDS)
def test_dense_layers_give_dense_gradients(kind):
    layer = getattr(sgt, kind)(ROWS, WIDTH, device=DEVICE)
    layer(IDS).sum().backward()
    assert layer.weight.grad.layout is torch.strided


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("ids", [IDS, tensor([[2]])])
def test_gradients_accumulate_over_lookups_and_backward_calls(kind, dtype, ids):
    ours, stock = pair(kind, dtype=dtype, **({"mode": "sum"} if kind == "EmbeddingBag" else {}))
    for layer in ours, stock:
        for uses in 3, 1, 3, 2:
            sum(layer(ids + shift * (ids < 10)).sum() for shift in range(uses)).backward()
    assert ours.weight.grad.is_sparse
    assert_close(ours.weight.grad.to_dense(), stock.weight.grad)


def test_half_tables_under_autograd_grad_and_graphs_that_live_on():
    layer = sgt.Embedding(2, 1, sparse=True, dtype=torch.bfloat16, device=DEVICE)
    losses = [layer(tensor([1])).sum() * factor for factor in (1, 2, 4)]
    losses[0].backward()
    assert torch.autograd.grad(losses[1], layer.weight)[0].to_dense().tolist() == [[0], [2]]
    losses[2].backward()
    assert layer.weight.grad.to_dense().tolist() == [[0], [5]]
    layer.zero_grad(set_to_none=False)
    layer(tensor([0])).sum().backward()
    assert layer.weight.grad.to_dense().tolist() == [[1], [0]]

    table = weakref.ref(layer.weight)
    del layer, losses
    assert table() is None


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "grad_dtype", [None, torch.float32] if hasattr(torch.Tensor, "grad_dtype") else [None]
)
def test_half_gradients_are_summed_in_float32(dtype, grad_dtype):
    layer = sgt.Embedding(3, 2, sparse=True, dtype=dtype, device=DEVICE)
    if grad_dtype:
        layer.weight.grad_dtype = grad_dtype
    count = 4097 if grad_dtype else 4096
    layer(torch.ones(count, dtype=torch.int64, device=DEVICE)).sum().backward()
    assert layer.weight.grad.to_dense().tolist() == [[0, 0], [count, count], [0, 0]]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ids", [[[0], [1], [2]], [[2], [0], [2]]])
def test_a_kernel_gradient_shares_no_memory_with_ids_dout_or_other_gradients(kind, ids, monkeypatch):
    monkeypatch.setattr("sparse_grad.torch._layers._SMALL_OUTPUT", -1)
    (first, stock), (second, _) = pair(kind), pair(kind)
    ids = tensor(ids)
    stock(ids).sum().backward()
    out = first(ids) + second(ids)
    ids.fill_(9)
    dout = torch.ones_like(out)
    out.backward(dout)
    first.weight.grad.div_(2)
    assert dout.eq(1).all()
    dout.zero_()
    assert_close(first.weight.grad.to_dense(), stock.weight.grad / 2)
    assert_close(second.weight.grad.to_dense(), stock.weight.grad)


@pytest.mark.parametrize("kind", KINDS)
def test_refilled_ids_and_clipping_spare_gradients_that_came_from_one_tensor(kind):
    (first, stock), (second, _) = pair(kind), pair(kind)
    ids = tensor([[0], [1], [2]])
    stock(ids).sum().backward()
    out = first(ids) + second(ids)
    ids.fill_(9)
    out.backward(torch.ones_like(out))
    sgt.clip_grad_value_(first.weight, 0.5)
    assert_close(first.weight.grad.to_dense(), stock.weight.grad / 2)
    assert_close(second.weight.grad.to_dense(), stock.weight.grad)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_output_can_be_changed_in_place(kind, dtype):
    ours, stock = pair(kind, dtype=dtype)
    for layer in ours, stock:
        layer(IDS).mul_(3).sum().backward()
    assert_close(ours.weight.grad.to_dense(), stock.weight.grad)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_weight_tied_to_a_linear_layer(dtype):
    ours, stock = pair("Embedding", dtype=dtype)
    for layer in ours, stock:
        nn.functional.linear(layer(IDS), layer.weight).sum().backward()
    assert_close(ours.weight.grad, stock.weight.grad)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}], ids=str)
def test_embedding_has_a_second_derivative(options):
    def second_derivative(embed, weight):
        (first,) = torch.autograd.grad(embed(IDS).pow(3).sum(), weight, create_graph=True)
        return torch.autograd.grad(first.to_dense().square().sum(), weight)[0].to_dense()

    ours, stock = pair("Embedding", dtype=torch.float64, **options)
    assert_close(second_derivative(ours, ours.weight), second_derivative(stock, stock.weight))


def test_scaling_by_frequency_refuses_a_second_derivative():
    layer, _ = pair("Embedding", scale_grad_by_freq=True)
    (gradient,) = torch.autograd.grad(layer(IDS).square().sum(), layer.weight, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        gradient.to_dense().sum().backward()


def test_bag_refuses_a_second_derivative():
    ours, stock = pair("EmbeddingBag", mode="sum")
    weights = torch.rand(IDS.shape, requires_grad=True, device=DEVICE)
    gradients = torch.autograd.grad(ours(IDS, None, weights).sum(), [ours.weight, weights], create_graph=True)
    expected = torch.autograd.grad(stock(IDS, None, weights).sum(), [stock.weight, weights])
    for gradient, value in zip(gradients, expected, strict=True):
        assert_close(gradient.to_dense(), value)
        with pytest.raises(NotImplementedError, match="second derivative"):
            gradient.to_dense().sum().backward()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast(DEVICE.type)]
)
def test_gradient_modes_and_autocast(kind, context):
    ours, stock = pair(kind, max_norm=2.0)
    with context():
        out, expected = ours(IDS.clone()), stock(IDS.clone())
    assert_close(out, expected)
    assert out.requires_grad == expected.requires_grad


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "capture",
    [
        torchscript.script,
        torch.fx.symbolic_trace,
        lambda layer: torchscript.trace(layer, IDS.flip(0)),
        lambda layer: torch.export.export(layer, (IDS.flip(0),)).module(),
        lambda layer: torch.compile(layer, backend="aot_eager"),
        lambda layer: lambda ids: checkpoint(layer, ids, use_reentrant=False),
    ],
    ids=["script", "fx", "trace", "export", "compile", "checkpoint"],
)
def test_graph_capture(kind, capture):
    ours, stock = pair(kind)
    out, expected = capture(ours)(IDS), stock(IDS)
    assert_close(out, expected)
    (out.sum() + expected.sum()).backward()
    assert_close(ours.weight.grad.to_dense(), stock.weight.grad)


@pytest.mark.filterwarnings("ignore")
def test_traced_layer_can_be_saved():
    ours, stock = pair("Embedding")
    traced = torchscript.trace(ours, IDS.flip(0))
    assert_close(torchscript.reloaded(traced)(IDS), stock(IDS))


def test_functional_transforms():
    ours, stock = pair("Embedding")
    assert_close(torch.vmap(ours)(IDS), stock(IDS))
    gradients = torch.func.grad(lambda p: torch.func.functional_call(ours, p, IDS).sum())(ours.state_dict())
    assert_close(gradients["weight"].to_dense(), torch.autograd.grad(stock(IDS).sum(), stock.weight)[0])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_bags_take_narrow_ids_or_offsets(dtype):
    ids, offsets = IDS.flatten(), tensor([0, 2])
    assert_agree(*pair("EmbeddingBag"), ids.to(dtype), offsets)
    assert_agree(*pair("EmbeddingBag"), ids, offsets.to(dtype))


@pytest.mark.cpu_tensors
def test_jagged_bags():
    ids = torch.nested.nested_tensor([tensor([1, 2]), tensor([2])], layout=torch.jagged)
    assert_agree(*pair("EmbeddingBag"), ids)


def test_a_stale_table_is_noticed_by_the_gradient_of_sample_weights():
    layer, _ = pair("EmbeddingBag", mode="sum")
    out = layer(IDS, None, torch.ones(IDS.shape, requires_grad=True, device=DEVICE))
    with torch.no_grad():
        layer.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("kind", KINDS)
def test_only_a_dense_layer_runs_on_a_device_without_kernels(kind):
    with torch.device("meta"):
        dense, layer = (getattr(sgt, kind)(ROWS, WIDTH, sparse=sparse) for sparse in (False, True))
    assert dense(IDS.to("meta")).is_meta
    with pytest.raises(ValueError, match="weight is on device 'meta'"):
        layer(IDS)
    with pytest.raises(ValueError, match="input is on device 'meta'"):
        layer.to_empty(device=DEVICE)(IDS.to("meta"))


@pytest.mark.parametrize(
    ("kind", "options", "inputs", "error", "message"),
    [
        on_the_cpu("Embedding", {}, [[1, 20]], IndexError, "20"),
        on_the_cpu("Embedding", {}, [[1, -1]], IndexError, "-1"),
        ("Embedding", {}, [[1.0]], TypeError, "input .*float32"),
        on_the_cpu("EmbeddingBag", {}, [[[1, 20]]], IndexError, "20"),
        ("EmbeddingBag", {}, [[1, 2]], ValueError, "offsets"),
        ("EmbeddingBag", {}, [[[1, 2]], [0]], ValueError, "offsets must be None"),
        ("EmbeddingBag", {}, [[[[1]]]], ValueError, "1-D or 2-D"),
        ("EmbeddingBag", {}, [[1, 2], [[0]]], ValueError, "offsets must be 1-D"),
        on_the_cpu("EmbeddingBag", {}, [[1, 2], [1]], ValueError, "offsets"),
        on_the_cpu("EmbeddingBag", {}, [[1, 2], [0, 3]], ValueError, "offsets"),
        on_the_cpu("EmbeddingBag", {}, [[1, 2], [0, 2, 1]], ValueError, "offsets"),
        on_the_cpu("EmbeddingBag", {"include_last_offset": True}, [[0, 1, 2], [0, 2]], ValueError, "offsets"),
        ("EmbeddingBag", {"mode": "min"}, [[[1]]], ValueError, "mode"),
        ("EmbeddingBag", {"scale_grad_by_freq": True}, [[[1]]], NotImplementedError, "sparse=False"),
        ("EmbeddingBag", {}, [[1], [0], [1.0]], NotImplementedError, "mode='mean'"),
        ("EmbeddingBag", {"mode": "sum"}, [[1], [0], [1.0, 2.0]], ValueError, "per_sample_weights"),
        ("EmbeddingBag", {"mode": "sum"}, [[1], [0], [1]], TypeError, "per_sample_weights"),
    ],
)
@pytest.mark.parametrize("max_norm", [None, 0.1])
def test_bad_input_raises_and_changes_nothing(kind, options, inputs, error, message, max_norm):
    ours, stock = pair(kind, max_norm=max_norm, **options)
    with pytest.raises(error, match=message):
        ours(*map(tensor, inputs))
    assert torch.equal(ours.weight, stock.weight)


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_a_table_that_outlived_a_functional_transform_has_a_gradient(kind):
    gradients = []
    for layer in pair(kind):
        kept = []
        torch.func.grad(lambda weight, kept=kept: kept.append(weight * 2) or weight.sum())(layer.weight)
        torch.func.functional_call(layer, {"weight": kept[0]}, IDS).sum().backward()
        gradients.append(layer.weight.grad.to_dense())
    assert_close(*gradients)
