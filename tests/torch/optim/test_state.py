"""The state of the optimizers under Ctrl-C and under loading."""

import pytest

pytest.importorskip("torch")

import torch

import sparse_grad.torch as sgt
from tests.interrupts import before_and_after, outcomes

pytestmark = pytest.mark.cpu_backend


def with_gradients():
    table, bias = torch.nn.Parameter(torch.ones(4, 2)), torch.nn.Parameter(torch.ones(3))
    table.grad, bias.grad = torch.eye(4, 2).to_sparse(1), torch.ones(3)
    return [table, bias]


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "SparseAdam"])
def test_an_interrupt_leaves_a_whole_number_of_steps(name):
    def build():
        params = with_gradients()
        optimizer = getattr(sgt.optim, name)(params, lr=0.5)
        return optimizer.step, lambda: repr([params, optimizer.state_dict()["state"]])

    found = outcomes(build, stride=2)
    assert found
    assert found <= before_and_after(build)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RowWiseAdagrad", "Adam", "AdamW", "RMSprop"])
def test_a_lazy_optimizer_stays_lazy_whatever_it_loads(name):
    kind = getattr(sgt.optim, name)
    saved = kind(with_gradients(), weight_decay=0.5).state_dict()
    if stock := getattr(torch.optim, name, None):
        stock = stock(with_gradients())
        stock.load_state_dict(saved)
        saved = stock.state_dict()
    params = with_gradients()
    optimizer = kind(params, lazy=True)
    optimizer.load_state_dict(saved)
    optimizer.step()
    assert (params[0] != 1).all(dim=1).tolist() == [True, True, False, False]


def test_a_lazy_run_resumes_lazily():
    optimizer = sgt.optim.AdamW(with_gradients())
    optimizer.load_state_dict(sgt.optim.AdamW(with_gradients(), lazy=True).state_dict())
    assert optimizer.param_groups[0]["lazy"]
