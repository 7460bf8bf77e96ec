"""Training twice on each rank: in one of our ways, and with stock DistributedDataParallel and optimizers.

A *way* lists a program's calls in order, such as "wrap, accelerate". Its oracle leaves out ours.
"""

import contextlib
from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import sparse_grad.torch as sgt
from tests.torch.devices import DEVICE
from tests.torch.twins import ROWS, Factors

# One way through each face. Tests of the order of the calls use all.
WAYS = ["wrap, accelerate", "enable, wrap", "convert, wrap"]
ALL_WAYS = [*WAYS, "accelerate, wrap", "wrap, enable", "wrap, convert"]
OPTIMIZERS = {
    "AdamW": {"lr": 0.05, "weight_decay": 0.1},
    "Adam": {"lr": 0.05, "weight_decay": 0.01},
    "Adagrad": {"lr": 0.1},
    "RMSprop": {"lr": 0.01, "momentum": 0.9},
    "SGD": {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.01},
}
# A step lists a few per cent of the rows, so most lag for several steps, and some for all.
STEPS, BATCH = 12, 4

rank = distributed.get_rank


def on(*pairs, core=None):
    """Run a test for these pairs of a way and a number of ranks, as all combinations would take too long.

    CI runs the way `core` under Triton's interpreter too.
    """
    cases = [
        pytest.param(way, n_ranks, id=f"{n_ranks} ranks-{way}", marks=pytest.mark.core if way == core else ())
        for way, n_ranks in pairs
    ]
    parametrize = pytest.mark.parametrize(("way", "n_ranks"), cases, indirect=["n_ranks"])
    return lambda test: pytest.mark.ranks(parametrize(test))


PAIRS = [("wrap, accelerate", 3), ("enable, wrap", 2), ("convert, wrap", 2)]
each_way, each_way_with_core = on(*PAIRS), on(*PAIRS, core="enable, wrap")


def is_last_rank():
    return rank() == distributed.get_world_size() - 1


def ids_of(step, size=BATCH):
    generator = torch.Generator().manual_seed(1000 * rank() + step)
    return torch.randint(ROWS, (size, 2), generator=generator).to(DEVICE)


def usual_loss(model, step, size=BATCH):
    ids = ids_of(step, size)
    users, items = model.users(ids), model.items(ids.flip(0)) - model.items(ids // 2)
    return model.head(((users + items) * users).to(model.head.weight.dtype)).sub(1).square().sum() / 8


def lookup_loss(table, step):
    return table(ids_of(step)).sin().sum()


def whole_loss(table):
    return (table.weight @ table.weight[0].detach()).sin().mean()


class Model(Factors):
    """Two tables and a head, of which `loss(model, step)` makes the loss of this rank's batch."""

    def __init__(self, loss=usual_loss, layer=nn.Embedding, **options):
        super().__init__(layer, **options)
        self.loss = loss

    def forward(self, step):
        return self.loss(self, step)


def optimizer_of(name):
    def make(family, model):
        options = {"deferred": True} if family is sgt.optim else {}
        return getattr(family, name)(model.parameters(), **OPTIMIZERS[name], **options)

    return make


ADAMW, MOMENTUM = optimizer_of("AdamW"), optimizer_of("SGD")


class Replica:
    """One rank's model, wrapper and optimizer. The ranks start from different seeds."""

    def __init__(
        self, way, make_model=Model, make_optimizer=ADAMW, dtype=torch.float64, hook=None, **wrapper_options
    ):
        torch.manual_seed(rank())
        self.way = way
        self.model = self.wrapper = make_model().to(DEVICE, dtype)
        self.optimizer, self.clipping = make_optimizer(torch.optim, self.model), nn.utils
        for call in way.split(", "):
            match call:
                case "wrap":
                    self.wrapper = DistributedDataParallel(self.model, **wrapper_options)
                case "hook":
                    self.wrapper.register_comm_hook(*hook())
                case "accelerate":
                    sgt.accelerate(self.wrapper, self.optimizer)
                case "enable":
                    sgt.enable()
                case "convert":
                    sgt.convert(self.wrapper)
                    self.optimizer, self.clipping = make_optimizer(sgt.optim, self.model), sgt
                case _:
                    raise ValueError(f"unknown call {call!r} in {way!r}")

    def state(self):
        return {"weights": self.model.state_dict(), "state": self.optimizer.state_dict()["state"]}


def backward(replica, step):
    loss = replica.wrapper(step)
    loss.backward()
    return loss.item()


def train(replica, steps=range(STEPS), backward=backward, before_step=None, after_step=None):
    """Return what the callbacks returned. Each gets the replica and the number of the step."""
    seen = []
    for step in steps:
        replica.optimizer.zero_grad()
        seen += [backward(replica, step), before_step and before_step(replica, step)]
        replica.optimizer.step()
        seen.append(after_step and after_step(replica, step))
    return seen


def training(**arguments):
    return partial(train, **arguments)


def model_with(loss):
    return partial(Model, loss)


def stock(way):
    return ", ".join(call for call in way.split(", ") if call in ("wrap", "hook"))


@contextlib.contextmanager
def replica_for(way, **options):
    try:
        yield Replica(way, **options)
    finally:
        sgt.disable()


def outcome(way, run=train, **options):
    """The report, and what `run` returned with the weights and the optimizer's state."""
    with replica_for(way, **options) as replica:
        seen = run(replica)
        return sgt.report(replica.model), {"seen": seen} | replica.state()


def assert_as_stock(way, run=train, tolerance=1e-6, alike=("weights", "state"), **options):
    """Check the outcome against stock's, and that its parts `alike` agree on all ranks. Return the report."""
    _, expected = outcome(stock(way), run, **options)
    report, actual = outcome(way, run, **options)
    assert_close(actual, expected, rtol=10 * tolerance, atol=tolerance)
    assert_same_bits({part: actual[part] for part in alike}, options.get("process_group"))
    return report


def assert_same_bits(tensors, group=None):
    of_ranks = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(of_ranks, bits(tensors), group)
    for other in of_ranks[1:]:
        assert_close(other, of_ranks[0], msg="The ranks' bits differ. {}".format)


def bits(tensors):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.cpu().flatten().view(torch.uint8), tensors)


def assert_dense(report, name, reason=""):
    """That table is dense, and any other is sparse."""
    assert report[name] != "sparse", report
    assert reason in report[name], report
    assert all(why == "sparse" for other, why in report.items() if other != name), report
