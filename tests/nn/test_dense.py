import copy
import pickle

import numpy as np
import pytest
from ml_dtypes import bfloat16

import sparse_grad as sg
from sparse_grad import nn


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def spelled_out(mlp, x, activation, final_activation):
    for layer in mlp.layers[:-1]:
        x = activation(x @ layer.weight + layer.bias)
    return final_activation(x @ mlp.layers[-1].weight + mlp.layers[-1].bias)


@pytest.mark.parametrize("batch", [(), (0,), (5,), (2, 3), (1200,)])
@pytest.mark.parametrize("n_out", [1, 3])
@pytest.mark.parametrize(
    ("settings", "activation", "final_activation"),
    [
        ({}, lambda x: x * (x > 0), np.positive),
        ({"activation": np.tanh, "final_activation": sg.ops.relu}, np.tanh, lambda x: x * (x > 0)),
        ({"activation": None}, np.positive, np.positive),
    ],
)
def test_mlp_equals_its_formula(batch, n_out, settings, activation, final_activation):
    mlp = nn.MLP([4, 6, 5, n_out], dtype=np.float64, seed=3, **settings)
    x = sg.Parameter(normal(*batch, 4))
    wrt = [x, *mlp.parameters()]
    out, pullback = sg.vjp(lambda: mlp(x), wrt=wrt)
    expected, expected_pullback = sg.vjp(lambda: spelled_out(mlp, x, activation, final_activation), wrt=wrt)
    np.testing.assert_allclose(out, expected, atol=1e-14, strict=True)
    np.testing.assert_array_equal(mlp(x.data), out)
    for dout in (normal(*out.shape), np.broadcast_to(2.0, out.shape)):
        for found, wanted in zip(pullback(dout), expected_pullback(dout), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-11, strict=True)


@pytest.mark.parametrize("layer", [nn.MLP([4, 5, 1], dtype=np.float64, seed=0), nn.LayerNorm(4, dtype=float)])
def test_gradients_nest_through_layers(layer):
    x = normal(3, 4)

    def penalty():
        return np.sum(sg.grad(lambda x: np.sum(np.sin(layer(x))))(x) ** 2)

    for parameter, gradient in zip(layer.parameters(), sg.grad(penalty, wrt=layer)(), strict=True):
        step, values = 1e-6 * normal(*parameter.shape), []
        start = parameter.data
        for sign in (1, -1):
            parameter.data = start + sign * step
            values.append(penalty())
        parameter.data = start
        assert np.sum(gradient * step) == pytest.approx((values[0] - values[1]) / 2, rel=1e-5)


def test_layer_norm_equals_pytorchs():
    torch = pytest.importorskip("torch")
    layer, x, dout = (
        nn.LayerNorm(5, eps=1e-3, dtype=np.float64),
        sg.Parameter(normal(2, 3, 5)),
        normal(5, 3, 2).T,
    )
    layer.weight.data, layer.bias.data = normal(2, 5)
    wrt = [x, *layer.parameters()]
    tensors = [torch.tensor(p.data, requires_grad=True) for p in wrt]
    expected = torch.nn.functional.layer_norm(tensors[0], (5,), *tensors[1:], eps=1e-3)
    out, pullback = sg.vjp(lambda: layer(x), wrt=wrt)
    wanted = [expected.detach(), *torch.autograd.grad(expected, tensors, torch.tensor(dout))]
    for found, tensor in zip([out, *pullback(dout)], wanted, strict=True):
        np.testing.assert_allclose(found, tensor.numpy(), rtol=1e-10)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
@pytest.mark.parametrize(
    "build",
    [
        lambda dtype: nn.Linear(8, 3, bias=False, dtype=dtype, seed=0),
        lambda dtype: nn.MLP([8, 4, 1], dtype=dtype, seed=0),
        lambda dtype: nn.LayerNorm(8, dtype=dtype),
        lambda dtype: nn.Dropout(0.25, seed=0),
    ],
)
def test_layers_keep_their_precision(build, dtype):
    layer, x = build(dtype), sg.Parameter(normal(5, 8).astype(dtype))
    out, pullback = sg.vjp(lambda: layer(x), wrt=[x, *layer.parameters()])
    assert {out.dtype, *(g.dtype for g in pullback(np.ones_like(out)))} == {np.dtype(dtype)}
    np.testing.assert_allclose(out.astype(float), build(float)(x.data.astype(float)), atol=0.03)


def test_half_precision_bias_gradient_sums_in_float32():
    layer = nn.Linear(1, 2, dtype=np.float16, seed=0)
    _, bias = sg.grad(lambda: layer(np.zeros((4096, 1), np.float16)).astype(float).sum(), wrt=layer)()
    assert bias.tolist() == [4096, 4096]


def test_integer_input_takes_the_dtype_of_the_weights():
    layer = nn.Linear(2, 3, seed=0)
    np.testing.assert_array_equal(layer([[1, 2]]), layer(np.float32([[1, 2]])), strict=True)


def test_a_seed_fixes_the_weights_and_layers_differ():
    first, again, other = (nn.MLP([100, 100, 100], seed=seed).state_dict() for seed in (1, 1, 2))
    assert list(first) == ["layers.0.weight", "layers.0.bias", "layers.1.weight", "layers.1.bias"]
    np.testing.assert_equal(first, again)
    assert not np.array_equal(first["layers.0.weight"], other["layers.0.weight"])
    assert not np.array_equal(first["layers.0.weight"], first["layers.1.weight"])
    assert 0.099 < np.abs(first["layers.0.weight"]).max() <= 0.1


def test_an_mlp_pickles():
    mlp, x = nn.MLP([3, 4, 2], final_activation=sg.ops.sigmoid, seed=0), normal(5, 3)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(mlp))(x), mlp(x))


def test_dropout_drops_its_share_and_keeps_the_mean():
    out, pullback = sg.vjp(nn.Dropout(0.25, seed=0), np.ones(40_000))
    assert set(out) == {0, 4 / 3}
    assert np.mean(out == 0) == pytest.approx(0.25, abs=0.01)
    np.testing.assert_array_equal(pullback(np.ones(40_000))[0], out)


def test_dropout_at_its_limits():
    x = np.array([1.0, np.inf])
    assert nn.Dropout(0)(x) is x
    assert nn.Dropout(0.5).eval()(x) is x
    assert nn.Dropout(1)(x).tolist() == [0, 0]


@pytest.mark.parametrize("through_file", [False, True])
def test_dropout_resumes_with_the_same_masks(through_file, tmp_path):
    x, layer, resumed = np.ones(333), nn.Dropout(0.5, seed=0), nn.Dropout(0.5, seed=1)
    before = layer(x)  # an odd count leaves half of a 64-bit draw in the generator
    if through_file:
        sg.save(tmp_path / "state", layer=layer)
        sg.load(tmp_path / "state", layer=resumed)
    else:
        resumed.load_state_dict(copy.deepcopy(layer.state_dict()))
    after = layer(x)
    assert not np.array_equal(before, after)
    np.testing.assert_array_equal(resumed(x), after)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.Linear(0, 2), ValueError, "n_in"),
        (lambda: nn.Linear(2, 2.5), TypeError, "n_out"),
        (lambda: nn.Linear(2, 2, dtype=int), TypeError, "dtype must be floating"),
        (lambda: nn.Linear(2, 2, seed=-1), ValueError, "seed"),
        (lambda: nn.Linear(2, 2)(np.ones((2, 3))), ValueError, r"\(\.\.\., 2\), got \(2, 3\)"),
        (lambda: nn.MLP([3]), ValueError, "sizes"),
        (lambda: nn.MLP([3, 2], activation="relu"), TypeError, "activation"),
        (lambda: nn.LayerNorm(3)(np.ones((3, 1))), ValueError, r"got \(3, 1\)"),
        (lambda: nn.LayerNorm(3, eps=-1), ValueError, "eps"),
        (lambda: nn.Dropout(1.5), ValueError, "p must .* 1.5"),
        (lambda: nn.Dropout(np.nan), ValueError, "p must"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
