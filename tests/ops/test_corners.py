"""At kinks, ties, zeros and infinities the gradient is PyTorch's."""

import numpy as np
import pytest

import sparse_grad as sg
from sparse_grad import losses, ops

torch = pytest.importorskip("torch")
F = torch.nn.functional
INF = np.inf
TIED = [[4.0, 4.0, 1.0], [1.0, 2.0, 1.0]]
WAVE = np.sin(np.arange(12.0) ** 2).reshape(2, 6)
SPECTRUM = WAVE[:, :4] + 1j * WAVE[:, 2:]
IMAGE = np.sin(np.arange(70.0) ** 2).reshape(1, 2, 5, 7)
SPD = WAVE @ WAVE.T

CORNERS = {
    "maximum tie": (np.maximum, torch.maximum, [1.0, 2.0, 3.0], [1.0, 3.0, 2.0]),
    "minimum tie": (np.minimum, torch.minimum, [1.0, 2.0, INF], [1.0, 3.0, INF]),
    "max tie": (lambda x: np.max(x, 1), lambda x: x.amax(1), TIED),
    "min tie": (np.min, torch.min, TIED),
    "max of -inf": (np.max, torch.max, [-INF, -INF]),
    "sort tie": (np.sort, lambda x: x.sort(stable=True).values, TIED),
    "clip, array bounds": (np.clip, torch.clamp, [1.5, 1.5, 0.0, 5.0], [1.0, 3.0, 1.0, 0.0], [2.0] * 4),
    "relu at 0": (ops.relu, torch.relu, [-1.0, 0.0, 1.0]),
    "abs at 0": (np.abs, torch.abs, [-1.0, 0.0]),
    "complex abs at 0": (np.abs, torch.abs, [0j, 1 + 1j]),
    "angle at 0": (np.angle, torch.angle, [0j, 1 + 1j]),
    "prod with zeros": (lambda x: np.prod(x, 1), lambda x: x.prod(1), [[3, 0, 5.0], [0, 0, 2], [1, 2, 3]]),
    "cumprod with zeros": (np.cumprod, lambda x: x.cumprod(0), [3.0, 0.0, 5.0, 0.0, 2.0]),
    "norm at 0": (np.linalg.norm, torch.linalg.norm, [0.0, 0.0]),
    "norm of a zero row": (lambda x: np.linalg.norm(x, axis=1), lambda x: x.norm(dim=1), [[0.0, 0], [3, 4]]),
    "3-norm at 0": (lambda x: np.linalg.norm(x, 3), lambda x: x.norm(3), [0.0, 0.0]),
    "half norm with a 0": (lambda x: np.linalg.norm(x, 0.5), lambda x: x.norm(0.5), [0.0, 2.0]),
    "std of a constant": (np.std, lambda x: x.std(correction=0), [2.0, 2.0]),
    "normalize at 0": (ops.normalize, F.normalize, [[0.0, 0.0], [3.0, 4.0]]),
    "x ** 0": (lambda x: x**0, lambda x: x**0, [0.0, 2.0, -1.0]),
    "x ** 1": (lambda x: x**1, lambda x: x**1, [0.0, -2.0]),
    "x ** y at x = 0": (np.power, torch.pow, [0.0, 0.0, 0.0, 2.0], [0.0, 1.0, 2.5, 0.0]),
    "0 ** y": (lambda y: 0.0**y, lambda y: 0.0**y, [0.0, 2.0]),
    "nan_to_num": (np.nan_to_num, torch.nan_to_num, [np.nan, INF, 1.0]),
    "logaddexp with -inf": (np.logaddexp, torch.logaddexp, [-INF, 1000.0], [0.0, -1000.0]),
    "logsumexp with -inf": (lambda x: ops.logsumexp(x, 1), lambda x: x.logsumexp(1), [[-INF, 0, 1e3, 1e3]]),
    "softmax with -inf": (ops.softmax, lambda x: x.softmax(-1), [-INF, 1000.0, 1001.0]),
    "log_softmax with -inf": (ops.log_softmax, lambda x: x.log_softmax(-1), [-INF, 1000.0, 1001.0]),
    "logcumsumexp far apart": (ops.logcumsumexp, lambda x: x.logcumsumexp(0), [-1e3, -INF, 0, 1e3, 999]),
    "softplus far out": (ops.softplus, F.softplus, [-INF, -1000.0, 0.0, 1000.0]),
    "cholesky": (np.linalg.cholesky, torch.linalg.cholesky, SPD),
    "complex cholesky": (
        lambda z: np.linalg.cholesky(z @ z.conj().T),
        lambda z: torch.linalg.cholesky(z @ z.mH),
        SPECTRUM,
    ),
    "complex product": (lambda z: z * np.exp(z), lambda z: z * z.exp(), SPECTRUM),
    "polar": (ops.polar, torch.polar, [1.0, 2.0], [0.5, -3.0]),
    "cross entropy far out": (
        lambda x: losses.softmax_cross_entropy(x, [1, 0]),
        lambda x: F.cross_entropy(x, torch.tensor([1, 0])),
        [[1000.0, -1000.0, -INF], [0.0, 0.0, 0.0]],
    ),
    "binary cross entropy": (
        losses.binary_cross_entropy,
        F.binary_cross_entropy_with_logits,
        [-1000.0, 0.0, 1000.0, 2.0],
        [1.0, 1.0, 0.0, 0.3],
    ),
    "cosine embedding": (
        lambda a, b: losses.cosine_embedding(a, b, [1, -1], margin=-0.5),
        lambda a, b: F.cosine_embedding_loss(a, b, torch.tensor([1, -1]), margin=-0.5),
        WAVE[:, :3],
        WAVE[:, 3:],
    ),
}
for n in (3, 4, 6, 7, 10, 11):
    for name, x in [("rfft", WAVE), ("irfft", SPECTRUM)]:
        CORNERS[f"{name}, n={n}"] = (
            lambda x, n=n, name=name: getattr(np.fft, name)(x, n),
            lambda x, n=n, name=name: getattr(torch.fft, name)(x, n),
            x,
        )
for size in [(1, 1), (3, 4), (10, 14), (13, 5)]:
    CORNERS[f"nearest to {size}"] = (
        lambda x, size=size: ops.resize_nearest(x, size),
        lambda x, size=size: F.interpolate(x, size),
        IMAGE,
    )
    for align in (False, True):
        CORNERS[f"bilinear to {size}, align_corners={align}"] = (
            lambda x, size=size, align=align: ops.resize_bilinear(x, size, align),
            lambda x, size=size, align=align: F.interpolate(x, size, mode="bilinear", align_corners=align),
            IMAGE,
        )


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", CORNERS)
def test_gradient_is_pytorchs(name):
    ours, theirs, *values = CORNERS[name]
    arrays = [np.array(value) for value in values]
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    out, pullback = sg.vjp(ours, *arrays)
    expected = theirs(*tensors)
    np.testing.assert_allclose(out, expected.detach().numpy(), rtol=1e-9, atol=1e-12)

    dout = np.cos(np.arange(np.size(out))).reshape(np.shape(out)) * (1 + 2j if np.iscomplexobj(out) else 1)
    wanted = torch.autograd.grad(expected, tensors, torch.tensor(dout))
    for gradient, tensor in zip(pullback(dout), wanted, strict=True):
        np.testing.assert_allclose(gradient, tensor.resolve_conj().numpy(), rtol=1e-9, atol=1e-12)


def test_partition_keeps_numpys_order_and_each_entry_its_gradient():
    x = np.random.default_rng(0).normal(size=600)
    out, pullback = sg.vjp(lambda x: np.partition(x, 100), x)
    np.testing.assert_array_equal(out, np.partition(x, 100))
    np.testing.assert_array_equal(pullback(out)[0], x)
