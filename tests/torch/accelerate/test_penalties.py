"""The norm of a whole table in the loss leaves one pass a step, and changes no result."""

import copy
import pickle
from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch import linalg, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import sparse_grad.torch as sgt
from tests.torch.accelerate.test_optimizers import each_optimizer, scheduled
from tests.torch.twins import ROWS, WIDTH, Factors, assert_unchanged, batch, build, line_of, train

pytestmark = [pytest.mark.cpu_backend, pytest.mark.usefixtures("each_precision")]

SPELLINGS = {
    "norm": lambda w: w.norm(),
    "norm(2)": lambda w: w.norm(2) + torch.norm(w, p=2.0) + torch.norm(input=w, p="fro"),
    "norm squared": lambda w: torch.norm(w, 2) ** 2 / 100,
    "linalg": lambda w: linalg.norm(w) + linalg.vector_norm(w, ord=2),
    "of a matrix": lambda w: linalg.matrix_norm(w) + linalg.norm(w, "fro"),
    "power": lambda w: (w**2).sum() / 100,
    "pow": lambda w: (w.pow(2).sum() + torch.sum(torch.pow(w, 2.0))) / 100,
    "square": lambda w: w.square().mean() + torch.mean(torch.square(w)),
    "product": lambda w: ((w * w).sum() + torch.mul(w, w).sum()) / 100,
    "scaled first": lambda w: torch.sum(0.01 * torch.square(w)) + (w.pow(2) * 3 / 200).sum(),
    "root": lambda w: w.square().sum().sqrt(),
    "negative": lambda w: -w.norm() / 10,
}
OTHER_SPELLINGS = {
    "order 1": lambda w: w.norm(1) / 100,
    "spectral": lambda w: linalg.norm(w, 2),
    "of rows": lambda w: w.norm(2, 1).mean(),
    "kept dimensions": lambda w: linalg.vector_norm(w, keepdim=True).sum(),
    "cube": lambda w: (w**3).mean(),
    "squares of rows": lambda w: w.square().sum(1).max(),
    "weighted": lambda w: (w.square() * torch.arange(WIDTH)).mean(),
    "shifted": lambda w: (w**2 + 1).sqrt().mean(),
    "changed in place": lambda w: (w * w).mul_(2).add_(1).mean(),
    "summed and used": lambda w: (s := w**2).mean() + s[3].sum() + s.sum() / 100,
    "joined": lambda w: torch.cat([w**2, w * w]).sin().mean(),
    "elastic net": lambda w: w.norm() + w.abs().mean(),
}


class Penalized(Factors):
    def __init__(self, penalty=SPELLINGS["norm"], **options):
        super().__init__(**options)
        self.penalty = penalty

    def forward(self, ids):
        return super().forward(ids) + self.penalty(self.items.weight)


def assert_one_pass(report):
    assert report["users.weight"] == "sparse"
    assert report["items.weight"].startswith("its norm is in the loss")


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(spelling):
    report = assert_unchanged(make_model=partial(Penalized, SPELLINGS[spelling]))
    assert_one_pass(report)
    assert line_of(SPELLINGS[spelling]) in report["items.weight"]


@pytest.mark.parametrize("spelling", OTHER_SPELLINGS)
def test_other_penalties_are_dense(spelling):
    report = assert_unchanged(make_model=partial(Penalized, OTHER_SPELLINGS[spelling]))
    assert report["items.weight"].startswith("it is used whole")
    assert report["items.weight"].endswith(line_of(OTHER_SPELLINGS[spelling]))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_no_operator_passes_over_the_table(spelling):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if not func.is_view:
                sizes.extend(x.numel() for x in (*args, result) if type(x) is torch.Tensor)
            return result

    model, optimizer = build(partial(Penalized, SPELLINGS[spelling]))
    train(model, optimizer, range(2))
    sizes = []
    with Watch():
        train(model, optimizer, before_step=lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    assert 0 < max(sizes) < ROWS


@each_optimizer
def test_optimizers(name, options):
    make = partial(getattr(torch.optim, name), lr=0.003, **options)
    assert_one_pass(assert_unchanged(scheduled, Penalized, make))


@pytest.mark.parametrize("spelling", ["norm", "scaled first"])
@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, sgt.clip_grad_norm_])
@pytest.mark.parametrize("foreach", [None, True])
def test_clipping_by_norm(spelling, clip, foreach):
    def before_step(model):
        return clip(model.parameters(), 0.3, foreach=foreach)

    model = partial(Penalized, SPELLINGS[spelling])
    assert_one_pass(assert_unchanged(make_model=model, before_step=before_step))


@pytest.mark.parametrize(
    "use",
    [
        lambda w: nn.utils.clip_grad_value_([w], 0.01),
        lambda w: nn.utils.clip_grad_norm_([w], 0.01, torch.inf),
        lambda w: w.grad.__setitem__(slice(5), 0),
        lambda w: [w.grad.sum(), w.grad.abs().max(), w.grad.isfinite().all(), w.grad.numpy().copy()],
        lambda w: w.grad.add_(w.grad * 2).mul_(0).sum(),
        lambda w: w.grad.clone().mul_(torch.inf).isnan().sum(),
        lambda w: w.data.mul_(0.9).sum(),
        lambda w: w.data[3].zero_().sum(),
        lambda w: setattr(w, "data", w.data + 1),
        lambda w: w.grad.zero_().sum(),
    ],
)
@pytest.mark.parametrize("when", ["before_step", "after_step"])
def test_the_gradient_is_of_the_table_as_it_was(use, when):
    def used(model):
        return use(model.items.weight), model.items.weight.grad.clone().tolist()

    assert_unchanged(make_model=Penalized, **{when: used})


def test_kept_gradients_and_squares_keep_their_values():
    def run(model, optimizer):
        weight, kept = model.items.weight, []
        train(model, optimizer, before_step=lambda _: kept.extend((weight.grad, weight**2)))
        return kept

    assert_one_pass(assert_unchanged(run, Penalized))


@pytest.mark.parametrize("zeroing", ["none", "zeros", "after the forward pass", "never"])
def test_accumulation(zeroing):
    def run(model, optimizer):
        for step in range(4):
            losses = [model(batch(3 * step + part)) for part in range(3)]
            if zeroing == "after the forward pass":
                optimizer.zero_grad()
            for loss in losses:
                loss.backward()
            optimizer.step()
            if zeroing in ("none", "zeros"):
                optimizer.zero_grad(zeroing == "none")

    report = assert_unchanged(run, Penalized)
    assert report["items.weight"].startswith("its norm") == (zeroing != "never")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clips", [False, True])
def test_grad_scaler(fused, clips):
    def run(model, optimizer):
        model.float()
        scaler, scales = torch.amp.GradScaler("cpu", growth_interval=2), []
        for step in range(8):
            optimizer.zero_grad()
            overflow = {2: torch.inf, 4: 1e36}.get(step, 0) * model.items.weight.norm()
            scaler.scale(model(batch(step)) + overflow).backward()
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales

    adam = partial(torch.optim.Adam, lr=0.01, eps=0.01, fused=fused)
    assert_one_pass(assert_unchanged(run, Penalized, adam, tolerance=1e-5))


@pytest.mark.parametrize("spelling", ["norm", "scaled first"])
def test_anomaly_detection(spelling):
    with torch.autograd.set_detect_anomaly(True):
        assert_one_pass(assert_unchanged(make_model=partial(Penalized, SPELLINGS[spelling])))


def test_a_penalty_in_some_steps_only():
    def run(model, optimizer):
        seen = []
        for step in range(12):
            model.penalty = SPELLINGS["power"] if step % 4 == 3 else lambda w: 0
            seen += train(model, optimizer, [step])
        return seen

    assert_unchanged(run, Penalized)


def test_a_penalty_is_a_tables_only_use():
    def run(model, optimizer):
        for _ in range(4):
            optimizer.zero_grad()
            model.items.weight.norm().backward()
            optimizer.step()
            optimizer.step()

    assert_unchanged(run)


@pytest.mark.parametrize("value", [0, 1e-30, 1e25, torch.nan])
def test_extreme_tables(value):
    gradients = []
    for accelerated in False, True:
        model, _ = build(accelerated=accelerated)
        weight = model.float().items.weight
        nn.init.constant_(weight, value)
        loss = weight.norm() + weight.square().sum()
        gradients.append((loss, torch.autograd.grad(loss, weight)[0].clone()))
    torch.testing.assert_close(*gradients, equal_nan=True)


def test_a_write_through_a_kept_alias_is_in_the_next_norm():
    def run(model, optimizer):
        train(model, optimizer)
        array = model.items.weight.detach().numpy()
        return train(model, optimizer, after_step=lambda _: array.__imul__(0.9).sum())

    assert_unchanged(run, Penalized)


def test_squares_act_as_a_plain_tensor():
    def run(model, optimizer):
        weight, seen = model.items.weight, []
        train(model, optimizer)
        hooked = weight**2
        hooked.register_hook(lambda gradient: gradient * 3)
        hooked.sum().backward()
        other = torch.empty(0)
        other.data = weight.square()
        seen += (
            weight.grad,
            other,
            (weight * weight).tolist(),
            pickle.loads(pickle.dumps((weight**2).detach())),
        )
        return seen, copy.deepcopy((weight**2).data), (weight**2).shape

    assert_unchanged(run)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1.0

    @staticmethod
    def backward(ctx, dout):
        return -dout


def hooked_late(w):
    total = (squares := w**2).sum()
    squares.register_hook(lambda gradient: gradient * 3)
    return total


def subtracted(w):
    squares = w**2
    with torch.no_grad():
        w -= 0.1 * squares
    return w.norm()


def given_other_data(w):
    squares = w**2
    squares.data = torch.ones_like(w)
    return squares.sum() ** 2


@pytest.mark.parametrize(
    "penalty",
    [
        lambda w: Reversed.apply(w**2).sum(),
        lambda w: torch.no_grad()((w**2).mul)(2).requires_grad_().sum(),
        lambda w: torch.autograd.grad((squares := w**2).mean(), squares)[0].sum(),
        lambda w: (squares := w * w).sum() + squares.mean(),
        lambda w: checkpoint(lambda: (w**2).sum() + (w * w).mean() + w.norm(), use_reentrant=False),
        hooked_late,
        subtracted,
        given_other_data,
    ],
)
def test_the_gradient_passes_through_the_squares(penalty):
    assert_unchanged(make_model=partial(Penalized, lambda w: penalty(w) / 1000))


def test_a_norm_that_is_only_logged_is_reported_as_a_read():
    log = lambda model: model.items.weight.norm().item()  # noqa: E731
    assert assert_unchanged(after_step=log)["items.weight"].endswith(f"between steps, at {line_of(log)}")


@pytest.mark.parametrize("giver", ["users", "items"])
def test_two_tables_share_a_gradient(giver):
    def run(model, optimizer):
        table = getattr(model, giver)
        for step in range(3):
            optimizer.zero_grad()
            (table(batch(step)).sum() + table.weight.norm()).backward()
            model.users.weight.grad = model.items.weight.grad = table.weight.grad
            optimizer.step()

    assert_unchanged(run)


def test_second_derivatives():
    def run(model, optimizer):
        weight = model.items.weight
        (first,) = torch.autograd.grad(weight.norm() + weight.square().mean(), weight, create_graph=True)
        return torch.autograd.grad(first.sin().sum(), weight)

    assert_unchanged(run)


@pytest.mark.filterwarnings("ignore:the gradient of items is dense")
def test_a_deferred_table_of_the_drop_ins():
    results = []
    for converted in False, True:
        model, optimizer = build(partial(Penalized, lambda w: 0), accelerated=False)
        if converted:
            sgt.convert(model)
            optimizer = sgt.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.1, deferred=True)
        train(model, optimizer)
        model.penalty = SPELLINGS["norm"]
        results.append((train(model, optimizer), model.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
