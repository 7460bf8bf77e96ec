import math

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.testing import assert_close

import sparse_grad.torch as sgt
from tests.torch.devices import DEVICE, tensor


def with_gradient(gradient):
    parameter = nn.Parameter(torch.zeros(gradient.shape, dtype=gradient.dtype, device=DEVICE))
    parameter.grad = gradient
    return parameter


def sparse(indices, values, shape):
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True, device=DEVICE)


def mixed_and_dense():
    torch.manual_seed(0)
    gradients = [
        sparse(torch.randint(6, (1, 20)), torch.randn(20, 3), (9, 3)),
        sparse(torch.randint(3, (2, 20)), torch.randn(20), (4, 3)),
        sparse(torch.zeros(1, 0), torch.zeros(0, 3), (9, 3)),
        torch.randn(4, 2, dtype=torch.float64, device=DEVICE),
    ]
    dense = [with_gradient(gradient.to_dense().clone()) for gradient in gradients]
    return [*map(with_gradient, gradients), nn.Parameter(torch.ones(1))], dense


@pytest.mark.parametrize("norm_type", [2, 1, 3.5, 0, -1, "inf", -math.inf])
@pytest.mark.parametrize("max_norm", [0.5, 1e3])
def test_norm_clipping_matches_stock_on_dense_equivalents(norm_type, max_norm):
    mixed, dense = mixed_and_dense()
    held = [parameter.grad for parameter in mixed[:-1]]
    norm = sgt.clip_grad_norm_(iter(mixed), max_norm, norm_type)
    assert_close(norm, nn.utils.clip_grad_norm_(dense, max_norm, norm_type), rtol=1e-6, atol=0)
    assert [parameter.grad.is_sparse for parameter in mixed[:-1]] == [True, True, True, False]
    assert_close([g.to_dense() for g in held], [p.grad for p in dense], rtol=1e-5, atol=1e-6)


def test_value_clipping_matches_stock_on_dense_equivalents():
    mixed, dense = mixed_and_dense()
    sgt.clip_grad_value_(mixed, 0.7)
    nn.utils.clip_grad_value_(dense, 0.7)
    assert_close([p.grad.to_dense() for p in mixed[:-1]], [p.grad for p in dense])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_duplicates_are_summed_first(dtype):
    parameter = with_gradient(sparse([[1, 1]], tensor([[3], [4]], dtype=dtype), (2, 1)))
    assert sgt.clip_grad_norm_(parameter, 100) == 7
    sgt.clip_grad_value_(parameter, 5)
    assert parameter.grad.to_dense().tolist() == [[0], [5]]


@pytest.mark.parametrize(("clip", "expected"), [(sgt.clip_grad_norm_, 0.25), (sgt.clip_grad_value_, 0.5)])
def test_values_that_stock_layers_share_are_clipped_once(clip, expected):
    layers = nn.ModuleList(nn.Embedding(2, 1, sparse=True, device=DEVICE) for _ in range(2))
    dout = torch.ones(2, 1, device=DEVICE)
    (layers[0](tensor([0, 1])) + layers[1](tensor([0, 1]))).backward(dout)
    clip(layers.parameters(), 0.5)
    assert dout.eq(1).all()
    for layer in layers:
        assert_close(layer.weight.grad.to_dense(), torch.full((2, 1), expected, device=DEVICE))


def test_a_norm_that_is_not_finite():
    parameter = with_gradient(sparse([[1, 2]], [math.nan, 1.0], (3,)))
    with pytest.raises(RuntimeError, match="non-finite"):
        sgt.clip_grad_norm_(parameter, 1, error_if_nonfinite=True)
    assert parameter.grad.to_dense()[2] == 1
    assert sgt.clip_grad_norm_(parameter, 1).isnan()
    assert parameter.grad.to_dense().isnan().tolist() == [False, True, True]


def test_nothing_to_clip():
    assert sgt.clip_grad_norm_([nn.Parameter(torch.ones(1))], 1) == 0
    with pytest.warns(UserWarning, match="empty generator") as caught:
        sgt.clip_grad_norm_(nn.ReLU().parameters(), 1)
    assert caught[0].filename == __file__


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"clip_value .* -1"):
        sgt.clip_grad_value_(mixed_and_dense()[0], -1)
    with pytest.raises(ValueError, match="parameter 0 is on device 'meta'"):
        sgt.clip_grad_norm_(torch.ones(1, device="meta"), 1)
