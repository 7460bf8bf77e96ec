"""Communication hooks, registered before our line or after it."""

import pytest

pytest.importorskip("torch")

from torch import distributed
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook, powerSGD_hook

from tests.torch.ddp.replicas import (
    MOMENTUM,
    STEPS,
    assert_as_stock,
    assert_same_bits,
    on,
    outcome,
)
from tests.torch.twins import ROWS, WIDTH, assert_sparse

each_order = on(
    ("wrap, hook, accelerate", 3),
    ("accelerate, wrap, hook", 2),
    ("enable, wrap, hook", 2),
    ("wrap, hook, convert", 2),
)


@each_order
def test_a_hook_that_averages_gets_the_dense_parameters_and_no_table(way):
    sizes = []

    def hook(group, bucket):
        sizes.append(bucket.buffer().numel())
        return default_hooks.allreduce_hook(group, bucket)

    assert_sparse(assert_as_stock(way, hook=lambda: (None, hook)))
    assert all(WIDTH + 1 <= size < ROWS for size in sizes[2 - STEPS :]), sizes


@each_order
def test_a_hook_that_compresses(way):
    """Stock rounds the tables' gradients to float16 too. Adam would magnify that where they are near zero."""

    def hook():
        return None, default_hooks.fp16_compress_hook

    assert_sparse(assert_as_stock(way, hook=hook, make_optimizer=MOMENTUM, tolerance=1e-3))


def summing(group, bucket):
    return (
        distributed.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda sums: sums.value()[0])
    )


def clamping(group, bucket):
    bucket.buffer().clamp_(-0.05, 0.05)
    return default_hooks.allreduce_hook(group, bucket)


@pytest.mark.parametrize("hook", [summing, clamping])
@each_order
def test_a_hook_that_gives_no_mean_gets_the_whole_tables(hook, way):
    report = assert_as_stock(way, hook=lambda: (None, hook), make_optimizer=MOMENTUM)
    assert "sparse" not in report.values(), report


@each_order
def test_local_sgd(way):
    """From the fifth step on, each rank trains alone."""
    alone, _ = distributed.new_subgroups(1)

    def hook():
        return post_localSGD_hook.PostLocalSGDState(None, alone, 4), post_localSGD_hook.post_localSGD_hook

    assert_as_stock(way, hook=hook, alike=[])


@each_order
def test_power_sgd_runs(way):
    """Stock's result is a random approximation, so there is no oracle."""

    def hook():
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=3, min_compression_rate=0.5)
        return state, powerSGD_hook.powerSGD_hook

    _, before = outcome(way, lambda replica: None, hook=hook)
    report, after = outcome(way, hook=hook)
    for name, weight in after["weights"].items():
        assert weight.isfinite().all(), name
        assert not weight.equal(before["weights"][name]), name
    assert_same_bits([after["weights"], after["state"]])
    assert_sparse(report)
