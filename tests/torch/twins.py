"""Training twice from one seed, with `accelerate` and without."""

import torch
from torch import nn
from torch.testing import assert_close

import sparse_grad.torch as sgt
from tests.torch.devices import DEVICE

ROWS, WIDTH = 200, 4
DTYPE = torch.float64  # The fixture `each_precision` sets it.


class Factors(nn.Module):
    def __init__(self, layer=nn.Embedding, **options):
        super().__init__()
        self.users, self.items = layer(ROWS, WIDTH, **options), layer(ROWS, WIDTH, **options)
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, ids):
        users, items = self.users(ids), self.items(ids.flip(0)) - self.items(ids // 2)
        return self.head((users + items) * users).sub(1).square().mean()


class Bare(nn.Module):
    def __init__(self, use, shape=(ROWS, WIDTH)):
        super().__init__()
        self.table, self.use = nn.Parameter(torch.randn(shape)), use

    def forward(self, ids):
        return self.use(self.table, ids).sin().sum()


def line_of(function):
    """As the report names it."""
    return f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"


def batch(step):
    return torch.randint(ROWS, (6, 2), generator=torch.Generator().manual_seed(step)).to(DEVICE)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.05, weight_decay=0.1)


def train(model, optimizer, steps=range(8), before_step=None, after_step=None):
    """Return the losses, and what the callbacks returned."""
    seen = []
    for step in steps:
        optimizer.zero_grad()
        loss = model(batch(step))
        loss.backward()
        seen += [loss.item(), before_step and before_step(model)]
        optimizer.step()
        seen.append(after_step and after_step(model))
    return seen


def build(make_model=Factors, make_optimizer=adamw, accelerated=True):
    torch.manual_seed(0)
    model = make_model().to(DEVICE, DTYPE)
    optimizer = make_optimizer(model.parameters())
    return model, sgt.accelerate(model, optimizer) if accelerated else optimizer


def assert_unchanged(run=train, make_model=Factors, make_optimizer=adamw, tolerance=1e-6, **arguments):
    """Check what `run` returns, the weights and the optimizer's state. Return the report."""
    results = []
    for accelerated in False, True:
        model, optimizer = build(make_model, make_optimizer, accelerated)
        seen = run(model, optimizer, **arguments)
        report = sgt.report(model)
        results.append((seen, model.state_dict(), optimizer.state_dict()["state"]))
    slack = 1 if DTYPE is torch.float64 else 20
    assert_close(results[1], results[0], rtol=1e-5 * slack, atol=tolerance * slack)
    return report


def assert_sparse(report):
    assert set(report.values()) == {"sparse"}, report
