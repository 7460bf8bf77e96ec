"""What the op table leaves out: weights, masks, extreme logits and bad input."""

import numpy as np
import pytest

import sparse_grad as sg
from sparse_grad import losses

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
LOGITS = np.array([[1.0, 2.0, 3.0], [0.0, 0.0, 0.0]])


def test_weights_belong_to_the_examples_and_the_mean_counts_all():
    ones, zeros = np.ones((2, 2)), np.zeros((2, 2))
    assert losses.mse(ones, zeros, weights=[3, 0], reduction="none").tolist() == [[3, 3], [0, 0]]
    assert losses.mse(ones, zeros, weights=[3, 0]) == 1.5


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    "loss", [losses.mse, losses.binary_cross_entropy, losses.focal, losses.softmax_cross_entropy]
)
def test_float64_labels_and_weights_leave_the_loss_in_float32(loss, dtype):
    value = loss(LOGITS.astype(dtype), np.eye(2, 3), weights=np.ones(2))
    assert value.dtype == np.float32
    assert value == pytest.approx(loss(LOGITS, np.eye(2, 3)), rel=1e-6)


def test_mse_of_complex_values():
    value, gradient = sg.value_and_grad(losses.mse)(np.array([3.0]), np.array([4j]))
    assert (value, gradient.tolist()) == (25, [6])


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_focal_far_out(gamma):
    value, gradient = sg.value_and_grad(losses.focal)(np.float32([500, -500, -500]), [1, 0, 1], gamma)
    assert value == pytest.approx(500 / 3)
    np.testing.assert_allclose(gradient, [0, 0, -1 / 3], atol=1e-12)


def test_bpr_far_out():
    value, gradient = sg.value_and_grad(losses.bpr)(np.array([1000.0, -1000.0]), 0, reduction="sum")
    assert (value, gradient.tolist()) == (1000, [0, -1])


@pytest.mark.parametrize("target", [np.array([0, 2]), np.array([[1.0, 0, 0], [0, 0, 1]])])
@pytest.mark.parametrize("hidden", [5.0, np.nan, np.inf, -np.inf])
def test_a_masked_logit_does_not_matter(target, hidden):
    logits = np.array([[0, hidden, 0], [0, hidden, 0]])
    value, gradient = sg.value_and_grad(losses.softmax_cross_entropy)(logits, target, [True, False, True])
    assert value == pytest.approx(np.log(2))
    assert gradient.tolist() == [[-0.25, 0, 0.25], [0.25, 0, -0.25]]


def test_a_logit_of_minus_infinity_with_probability_zero_costs_nothing():
    value, gradient = sg.value_and_grad(losses.softmax_cross_entropy)(np.array([0, -np.inf]), [1.0, 0.0])
    assert (value, gradient.tolist()) == (0, [0, 0])


def test_a_fully_masked_example_is_infinite_unless_its_weight_is_zero():
    loss, mask = sg.value_and_grad(losses.softmax_cross_entropy), np.array([[False], [True]])
    assert loss(LOGITS, [0, 0], mask)[0] == np.inf
    value, gradient = loss(LOGITS, [0, 0], mask, weights=[0, 2])
    assert value == pytest.approx(np.log(3))
    np.testing.assert_allclose(gradient, [[0, 0, 0], [-2 / 3, 1 / 3, 1 / 3]])


@pytest.mark.parametrize("batch", [(), (0,), (2, 4)])
def test_classes_equal_one_hot_probabilities(batch):
    rng = np.random.default_rng(0)
    logits, classes = rng.standard_normal((*batch, 3)), rng.integers(3, size=batch)
    loss = sg.value_and_grad(losses.softmax_cross_entropy)
    found, expected = (loss(logits, target, reduction="sum") for target in (classes, np.eye(3)[classes]))
    assert found[0] == pytest.approx(expected[0])
    np.testing.assert_allclose(found[1], expected[1], strict=True)


def test_cosine_embedding_of_a_zero_vector_is_finite():
    value, gradient = sg.value_and_grad(losses.cosine_embedding)(np.zeros(2), np.ones(2), 1)
    assert value == 1
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: losses.mse(np.ones((3, 1)), np.ones(3)), ValueError, r"\(3, 1\) and \(3,\)"),
        (lambda: losses.binary_cross_entropy(np.ones(3), np.ones((3, 1))), ValueError, "logits and target"),
        (lambda: losses.bpr(np.ones(3), np.ones(2)), ValueError, "positive and negative"),
        (lambda: losses.mse(LOGITS, 0, reduction="max"), ValueError, "reduction .* 'max'"),
        (lambda: losses.mse(LOGITS, 0, weights=np.ones(3)), ValueError, r"weights of shape \(3,\)"),
        (lambda: losses.mse(np.ones(2), 0, weights=np.ones((2, 1))), ValueError, "weights"),
        (lambda: losses.mse(LOGITS, "a"), TypeError, "target must hold numbers"),
        (lambda: losses.focal(LOGITS, 1, gamma=-1), ValueError, "gamma"),
        (lambda: losses.focal(1j * LOGITS, 1), TypeError, "logits must be real"),
        (lambda: losses.cosine_embedding(LOGITS, LOGITS, [1, 0]), ValueError, "1 or -1, got 0"),
        (lambda: losses.cosine_embedding(LOGITS, LOGITS[:, :1], 1), ValueError, "one length"),
        (lambda: losses.softmax_cross_entropy(LOGITS, [0, 3]), IndexError, "3"),
        (lambda: losses.softmax_cross_entropy(LOGITS, [-1, 0]), IndexError, "-1"),
        (lambda: losses.softmax_cross_entropy(LOGITS, [0.0, 1.0]), ValueError, "integer classes"),
        (lambda: losses.softmax_cross_entropy(LOGITS, [0, 1], np.ones(3)), TypeError, "mask must be boolean"),
        (lambda: losses.softmax_cross_entropy(LOGITS, [0, 1], [True] * 2), ValueError, "mask of shape"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_infinite_binary_logits_give_the_limits():
    logits, target = np.array([np.inf, -np.inf, np.inf, -np.inf]), [1, 0, 0, 1]
    assert losses.binary_cross_entropy(logits, target, reduction="none").tolist() == [0, 0, np.inf, np.inf]
    gradient = sg.grad(lambda x: losses.binary_cross_entropy(x, target, reduction="sum"))(logits)
    assert gradient.tolist() == [0, 0, 1, -1]


@pytest.mark.parametrize("loss", [losses.binary_cross_entropy, losses.focal])
def test_labels_of_minus_one_are_refused(loss):
    with pytest.raises(ValueError, match="target must be from 0 to 1, got -1"):
        loss(np.zeros(2), [1, -1])
    assert loss(np.zeros(2), [1, -1], weights=[2, 0]) == loss(np.zeros(1), [1])


def test_a_mask_is_not_dropped():
    with pytest.raises(TypeError, match="masked array"):
        losses.mse(np.zeros(2), np.ma.array([1.0, 9.0], mask=[False, True]))
