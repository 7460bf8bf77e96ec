"""Whole models, written as ordinary NumPy, give PyTorch's gradients."""

import numpy as np
import pytest
from scipy.special import expit

import sparse_grad as sg
from rowtensor import RowTensor, to_dense

torch = pytest.importorskip("torch")
F = torch.nn.functional


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [0.5 * rng.standard_normal(shape) for shape in shapes]


def assert_same_gradients(ours, theirs, arrays):
    value, gradients = sg.value_and_grad(ours, wrt=range(len(arrays)))(*arrays)
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = theirs(*tensors)
    np.testing.assert_allclose(value, expected.item(), rtol=1e-10)
    for gradient, wanted in zip(gradients, torch.autograd.grad(expected, tensors), strict=True):
        assert wanted.abs().max() > 0
        np.testing.assert_allclose(to_dense(gradient), wanted.numpy(), rtol=1e-8, atol=1e-11)
    return gradients


def test_masked_multi_head_attention():
    batch, length, heads, width = 2, 5, 3, 4
    dim = heads * width
    visible = np.tril(np.ones((length, length), bool))

    def ours(x, w_in, w_out):
        q, k, v = (
            part.reshape(batch, length, heads, width).transpose(0, 2, 1, 3)
            for part in np.split(x @ w_in, 3, axis=-1)
        )
        scores = np.where(visible, q @ k.swapaxes(-1, -2) / np.sqrt(width), -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        weights = weights / weights.sum(axis=-1, keepdims=True)
        mixed = np.einsum("bhqk,bhkd->bqhd", weights, v).reshape(batch, length, dim)
        return np.sum(np.tanh(mixed @ w_out))

    def theirs(x, w_in, w_out):
        q, k, v = (part.view(batch, length, heads, width).transpose(1, 2) for part in (x @ w_in).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return torch.tanh(mixed.transpose(1, 2).reshape(batch, length, dim) @ w_out).sum()

    assert_same_gradients(ours, theirs, draw((batch, length, dim), (dim, 3 * dim), (dim, dim)))


def test_lstm_over_50_steps():
    steps, batch, n_in, hidden = 50, 3, 4, 5

    def ours(xs, w_input, w_hidden, bias):
        h = c = np.zeros((batch, hidden))
        outputs = []
        for x in xs:
            i, f, g, o = np.split(x @ w_input.T + h @ w_hidden.T + bias, 4, axis=1)
            c = expit(f) * c + expit(i) * np.tanh(g)
            h = expit(o) * np.tanh(c)
            outputs.append(h)
        return np.mean(np.stack(outputs) ** 2)

    def theirs(xs, w_input, w_hidden, bias):
        weights = {
            "weight_ih_l0": w_input,
            "weight_hh_l0": w_hidden,
            "bias_ih_l0": bias,
            "bias_hh_l0": torch.zeros_like(bias),
        }
        outputs, _ = torch.func.functional_call(torch.nn.LSTM(n_in, hidden).double(), weights, (xs,))
        return (outputs**2).mean()

    shapes = (steps, batch, n_in), (4 * hidden, n_in), (4 * hidden, hidden), (4 * hidden,)
    assert_same_gradients(ours, theirs, draw(*shapes))


def test_loss_on_forces():
    atoms = 5
    centres = np.linspace(0, 2, 6)
    others = 1 - np.eye(atoms)
    target = np.random.default_rng(1).standard_normal((atoms, 3))

    def ours(positions, w1, w2):
        def energy(r):
            distance = np.linalg.norm(r[:, None] - r[None], axis=-1)
            features = (np.exp(-((distance[..., None] - centres) ** 2)) * others[..., None]).sum(axis=1)
            return np.sum(sg.ops.softplus(features @ w1) @ w2)

        return np.mean((-sg.grad(energy)(positions) - target) ** 2)

    def theirs(positions, w1, w2):
        # PyTorch's second derivative of a norm is NaN at 0, so the diagonal is moved off it.
        offsets = positions[:, None] - positions[None] + torch.eye(atoms)[..., None]
        basis = torch.exp(-((offsets.norm(dim=-1)[..., None] - torch.tensor(centres)) ** 2))
        energy = (F.softplus((basis * torch.tensor(others)[..., None]).sum(1) @ w1) @ w2).sum()
        (slope,) = torch.autograd.grad(energy, positions, create_graph=True)
        return ((-slope - torch.tensor(target)) ** 2).mean()

    assert_same_gradients(ours, theirs, draw((atoms, 3), (6, 8), (8,)))


def test_gradient_penalty_through_a_lookup():
    ids = np.array([[1, 4, 1], [7, 4, 2]])

    def ours(table, w):
        def score(table):
            return np.sum(np.tanh(sg.embedding_lookup(table, ids).mean(axis=1) @ w))

        value, slope = sg.value_and_grad(score)(table)
        return value + (np.sqrt(np.sum(slope.coalesce().values ** 2)) - 1) ** 2

    def theirs(table, w):
        value = torch.tanh(F.embedding(torch.tensor(ids), table).mean(1) @ w).sum()
        (slope,) = torch.autograd.grad(value, table, create_graph=True)
        return value + (slope.norm() - 1) ** 2

    table_gradient, _ = assert_same_gradients(ours, theirs, draw((9, 4), (4, 3)))
    assert isinstance(table_gradient, RowTensor)
    assert table_gradient.coalesce().indices.tolist() == [1, 2, 4, 7]


def test_change_of_variables_log_density():
    dim = 3

    def ours(x, w, bias, factor):
        def flow(x):
            return x + np.tanh(x @ w + bias)

        rows = [sg.grad(lambda x, i=i: flow(x)[:, i].sum())(x) for i in range(dim)]
        lower = np.linalg.cholesky(factor @ factor.T + np.eye(dim))
        white = np.linalg.solve(lower, flow(x).T)
        base = -0.5 * np.sum(white**2, axis=0) - np.log(np.diag(lower)).sum() - dim / 2 * np.log(2 * np.pi)
        return np.mean(base + np.linalg.slogdet(np.stack(rows, axis=1)).logabsdet)

    def theirs(x, w, bias, factor):
        def flow(x):
            return x + torch.tanh(x @ w + bias)

        base = torch.distributions.MultivariateNormal(x.new_zeros(dim), factor @ factor.T + torch.eye(dim))
        jacobians = torch.stack([torch.autograd.functional.jacobian(flow, p, create_graph=True) for p in x])
        return (base.log_prob(flow(x)) + torch.linalg.slogdet(jacobians).logabsdet).mean()

    assert_same_gradients(ours, theirs, draw((4, dim), (dim, dim), (dim,), (dim, dim)))
