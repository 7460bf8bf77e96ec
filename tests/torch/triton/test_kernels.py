"""What is particular to the Triton back end. tests/torch/backend has what it shares with any."""

from collections import Counter
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")
pytest.importorskip("triton")

import torch
from torch import nn
from torch.testing import assert_close

import sparse_grad.torch as sgt
from rowtensor.lowlevel import rules
from sparse_grad.torch._backend import Bags, Lookup, Rows, Update
from sparse_grad.torch._backend.triton import history, jobs, launching, store
from sparse_grad.torch._gradient.rows import add, merged
from tests.torch import twins

pytestmark = pytest.mark.triton_backend


class Twins:
    """A table with deferred steps, and the same in float64 under a stock optimizer."""

    def __init__(self, backend, weight, name, **options):
        self.backend, self.weight, self.twin = backend, weight, weight.double().clone()
        self.stock = getattr(torch.optim, name)([self.twin], **{"lr": 0.01} | options)
        self.group, self.algorithm, self.steps = self.stock.param_groups[0], getattr(rules, name.upper()), 0
        self.state = {key: torch.zeros_like(weight) for key in self.algorithm.rule(self.group, 1).state}
        self.store = backend.open_store(weight, self.state, False)

    def update(self, ids):
        """The stock optimizer takes its step at once."""
        self.steps += 1
        indices = torch.tensor(ids, dtype=torch.int64, device=self.weight.device)
        values = torch.randn(len(ids), *self.weight.shape[1:], dtype=self.weight.dtype, device=indices.device)
        self.twin.grad = torch.zeros_like(self.twin).index_add_(0, indices, values.double())
        rule = self.algorithm.rule(self.group, self.steps)
        self.stock.step()
        return Update(
            self.weight, self.store, self.state, Rows(len(self.twin), indices, values), rule, "defer", ""
        )

    def step(self, ids):
        self.backend.prepare_updates([self.update(ids)])()

    def assert_level(self, tolerance=None):
        tolerance = tolerance or (1e-12 if self.weight.dtype is torch.float64 else 3e-6)
        ids = torch.arange(len(self.twin), device=self.twin.device)
        ((read, _),) = self.backend.look_up([Lookup(self.weight, self.store, ids)])
        self.backend.catch_up([self.store], [None])
        found = [tensor.double() for tensor in (read, self.weight, *self.state.values())]
        expected = [self.twin, self.twin, *(self.stock.state[self.twin][key] for key in self.state)]
        assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def launches(monkeypatch):
    counts, prepared = Counter(), launching.prepared

    def counted(function, *arguments, **constants):
        counts[function.__name__] += 1
        return prepared(function, *arguments, **constants)

    for module in launching, jobs:
        monkeypatch.setattr(module, "prepared", counted)
    return counts


FADING = [
    ("SGD", {"weight_decay": 0.5}),
    ("SGD", {"momentum": 0.3, "nesterov": True}),
    ("AdamW", {"betas": (0.3, 0.9), "weight_decay": 0.5}),
    ("Adam", {"betas": (0.3, 0.9), "amsgrad": True}),
    ("Adam", {"betas": (0.0, 0.9)}),
    ("RMSprop", {"alpha": 0.0}),
    ("RMSprop", {"momentum": 0.3, "centered": True}),
]


@pytest.mark.parametrize(("name", "options"), FADING, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_steps_beyond_the_horizon_are_a_product(backend, device, name, options, dtype):
    """The rate grows 400 times, so what is left of a momentum counts for more."""
    table = Twins(backend, torch.randn(6, 3, dtype=dtype, device=device), name, **options)
    for step in range(40):
        table.group["lr"] = 1e-4 * 400 ** (step / 40)
        table.step({0: [0, 1, 2], 3: [3], 30: [4], 38: [0]}.get(step, []))
    assert table.store.history.horizon < table.store.history.now - 5
    table.assert_level()


def test_the_horizon_is_that_of_the_slowest_step(backend, device):
    table = Twins(backend, torch.randn(2, 3, dtype=torch.float64, device=device), "SGD", momentum=0.01)
    for step in range(24):
        table.group["momentum"] = 0.9 if 0 < step < 20 else 0.01
        table.step([0] if step == 0 else [])
    table.assert_level()


CHANGES = [
    ("SGD", {"momentum": 0.9}, {"nesterov": True}),
    ("SGD", {"weight_decay": 0.1}, {"weight_decay": 0}),
    ("SGD", {"weight_decay": 1}, {"lr": 1.5}),  # The weights change their sign.
    ("Adam", {}, {"weight_decay": 0.1}),
    ("Adam", {}, {"betas": (0.9, 0.8), "eps": 0.1, "maximize": True}),
]


@pytest.mark.parametrize(("name", "options", "change"), CHANGES, ids=str)
def test_the_formula_changes_and_changes_back(backend, device, name, options, change):
    table = Twins(backend, torch.randn(9, 3, dtype=torch.float64, device=device), name, **options)
    original = {key: table.group[key] for key in change}
    for step in range(7):
        table.group.update(change if step in (2, 3) else original)
        table.step([step, 8] if step % 2 else [step])
    table.assert_level()


@pytest.mark.parametrize("decay", [0, 0.1])
def test_a_full_history_starts_again(backend, device, monkeypatch, decay):
    monkeypatch.setattr(history, "CAPACITY", 5)
    monkeypatch.setattr(history, "REPLAYED_CAPACITY", 3)
    table = Twins(backend, torch.randn(12, 3, dtype=torch.float64, device=device), "Adam", weight_decay=decay)
    for step in range(11):
        table.step([step])
    assert table.store.history.now == (2 if decay else 1)
    table.assert_level()


@pytest.mark.parametrize("shape", [(5,), (5, 0), (5, 2, 3), (5, 64), (5, 1100)], ids=str)
@pytest.mark.parametrize("offset", [0, 1])
def test_tables_of_any_shape_and_alignment(backend, device, shape, offset):
    memory = torch.randn(offset + torch.Size(shape).numel() + 8, device=device)
    before = memory.clone()
    table = Twins(backend, memory[offset:-8].view(shape), "AdamW")
    for ids in [0, 4, 0], [1], [4, 4]:
        table.step(ids)
    table.assert_level()
    assert_close((memory[:offset], memory[-8:]), (before[:offset], before[-8:]), rtol=0, atol=0)


@pytest.mark.parametrize("eps", [0, 1e-20, 1e-15])
def test_a_square_may_be_subnormal(device, eps):
    results = []
    for optimizers, dtype in (torch.optim, torch.float64), (sgt.optim, torch.float32):
        weight = nn.Parameter(torch.zeros(3, dtype=dtype, device=device))
        weight.grad = torch.tensor([1e-18, 1, 1e15], dtype=dtype, device=device)
        optimizers.Adam([weight], eps=eps).step()
        results.append(weight.detach().float())
    assert_close(*results, rtol=1e-5, atol=0)


def test_row_wise_adagrad_replays_its_decay_on_wide_rows(backend, device):
    weight, sums = torch.randn(4, 700, device=device), torch.zeros(4, device=device)
    rule = rules.ROW_WISE_ADAGRAD.rule({"lr": 0.1, "eps": 0.01, "weight_decay": 0.1}, 1)
    w, v, opened = weight.double(), sums.double(), backend.open_store(weight, {"sum": sums}, False)
    for row in 0, 2, 0:
        rows = Rows(4, torch.tensor([row], device=device), torch.randn(1, 700, device=device))
        backend.prepare_updates([Update(weight, opened, {"sum": sums}, rows, rule, "defer", "")])()
        g = (0.1 * w).index_add_(0, rows.indices, rows.values.double())
        v += g.square().mean(1)
        w -= 0.1 * g / (v.sqrt()[:, None] + 0.01)
    backend.catch_up([opened], [None])
    assert_close((weight, sums), (w.float(), v.float()))


@pytest.mark.parametrize("runs", [[64], [63, 65], [1, 64, 63], [0, 128, 1], [5, 200, 0, 70]], ids=str)
def test_long_runs_are_summed_whole_wherever_their_chunks_start(backend, device, runs):
    """Integers add up exactly, in any order."""
    ids = torch.arange(len(runs)).repeat_interleave(torch.tensor(runs))[torch.randperm(sum(runs))]
    values = torch.randint(1, 100, (len(ids), 3)).float()
    gradients = [Rows(len(runs), ids[start:].to(device), values[start:].to(device)) for start in (0, 1)]
    for start, rows in enumerate(backend.sum_duplicates(gradients, [torch.float32] * 2)):
        found = torch.zeros(rows.shape).index_add_(0, rows.indices.cpu(), rows.values.cpu())
        assert torch.equal(found, torch.zeros(rows.shape).index_add_(0, ids[start:], values[start:]))


def test_the_rows_of_several_tables_may_outnumber_int32(backend, device):
    ids, ones = torch.tensor([2**31 - 5, 3, 2**31 - 5], device=device), torch.ones(3, 1, device=device)
    for rows in backend.sum_duplicates([Rows(2**31 - 2, ids, ones)] * 3, [torch.float32] * 3):
        assert (rows.indices.tolist(), rows.values.tolist()) == ([3, 2**31 - 5, 3], [[1], [2], [0]])


def test_bfloat16_is_rounded_as_pytorch_does(backend, device):
    ties = [1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 2 - 2**-9]
    values = torch.cat([torch.randn(100), torch.tensor([*ties, 3.4e38, -torch.inf, torch.nan])])[None]
    rows = Rows(1, torch.zeros(1, dtype=torch.int64, device=device), values.to(device))
    (summed,) = backend.sum_duplicates([rows], [torch.bfloat16])
    assert_close(summed.values.cpu(), values.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_one_launch_serves_all_the_tables_of_a_width(backend, device, launches):
    tables = [Twins(backend, torch.randn(3 + n, 4 if n else 8, device=device), "Adam") for n in range(6)]
    for step in range(2):
        backend.prepare_updates([table.update([step, n, n][: n % 4]) for n, table in enumerate(tables)])()
    backend.catch_up([table.store for table in tables], [None] * 6)
    assert launches == {"_write_keys": 4, "_update_listed": 4, "_settle": 2}
    for table in tables:
        table.assert_level()


def test_clipping_and_dense_parameters_take_one_launch_each(device, launches):
    model = nn.ModuleList([*(nn.Embedding(9, 4) for _ in range(3)), nn.Linear(4, 700)]).to(device)
    sgt.accelerate(model, torch.optim.Adam(model[:3].parameters()))
    model[3](sum(table(torch.tensor([1, 1], device=device)) for table in model[:3])).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    sgt.optim.Adam(model[3].parameters()).step()
    assert launches == {"_read": 3, "_write_keys": 1, "_write_sums": 1, "_update_all": 1}


def test_parameters_that_overlap_or_are_strided_are_updated_in_turn(device, launches):
    results = []
    for optimizers in torch.optim, sgt.optim:
        memory, other = torch.arange(24.0, device=device), torch.arange(24.0, device=device)
        parameters = [nn.Parameter(part) for part in (memory[:16], memory[8:], other[::2], other[1::2])]
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        optimizers.SGD(parameters, lr=0.1, weight_decay=0.5, foreach=False).step()
        results.append((memory, other))
    assert_close(*results)
    assert launches == {"_update_all": 2}


def test_state_that_does_not_suit_its_table_is_refused(device):
    model = nn.Linear(3, 2).to(device)
    optimizer = sgt.optim.Adagrad(model.parameters())
    model.double()(torch.ones(3, dtype=torch.float64, device=device)).sum().backward()
    before = model.weight.detach().clone()
    with pytest.raises(ValueError, match=r"'sum' of parameter 0.*float64.*float32"):
        optimizer.step()
    assert torch.equal(model.weight, before)


@pytest.mark.fake_device  # It refuses an access outside its memory, and passes over assertions.
@pytest.mark.parametrize("bad", [-1, 5, 2**40])
def test_a_bad_id_or_offset_touches_no_memory(backend, device, bad):
    table = Twins(backend, torch.randn(5, 4, device=device), "Adam")
    table.step([0])
    ids = torch.tensor([bad, 1], device=device)
    for opened in None, table.store:
        backend.look_up([Lookup(table.weight, opened, ids)])
        backend.pool([Bags(table.weight, opened, ids[None]), Bags(table.weight, opened, ids, ids.flip(0))])
    update = table.update([1])
    update.gradient = Rows(5, ids, update.gradient.values.expand(2, 4))
    backend.prepare_updates([update])()
    table.assert_level()


def test_streams_wait_for_each_other_around_a_catch_up_on_another(backend, device, monkeypatch, launches):
    class Stream(str):
        def wait_stream(self, other):
            waits.append((self, other, table.weight[0].tolist() != before))

    waits, current = [], SimpleNamespace(stream=Stream("main"))
    monkeypatch.setattr(store.Store, "_current_stream", lambda self: current.stream)
    table = Twins(backend, torch.randn(2, 4, device=device), "AdamW")
    table.step([1])
    backend.catch_up([table.store], [None])
    table.step([1])
    before, current.stream = table.weight[0].tolist(), Stream("side")
    assert not waits
    backend.catch_up([table.store], [None])
    assert {("side", "main", False), ("main", "side", True)} <= set(waits)


@pytest.fixture
def capture(monkeypatch):
    """Whether a CUDA graph seems to be capturing."""
    state = SimpleNamespace(is_on=False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: state.is_on)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.is_on)
    return state


@pytest.mark.fake_device
def test_a_cuda_graph_gets_pytorchs_operators_and_a_table_that_never_lags(device, capture, launches):
    model, optimizer = twins.build()
    twins.train(model, optimizer, range(2))
    capture.is_on = True
    with pytest.raises(RuntimeError, match=r"CUDA graph.*state_dict"):
        model(twins.batch(0))
    capture.is_on = False
    model.state_dict()
    optimizer.zero_grad()
    launches.clear()
    capture.is_on = True
    model(twins.batch(0)).backward()
    capture.is_on = False
    assert not launches
    twins.train(model, optimizer, range(2))
    assert set(sgt.report(model).values()) == {"a CUDA graph may have captured it"}


@pytest.mark.second_device
def test_a_graph_from_before_the_line_may_have_captured_a_table(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("CUDAGraph", (), {}))
    twins.assert_sparse(twins.assert_unchanged(steps=range(2)))
    graph = torch.cuda.CUDAGraph()
    assert set(twins.assert_unchanged(steps=range(2)).values()) == {"a CUDA graph may have captured it"}, (
        graph
    )


def test_a_bags_gradient_stays_compact_as_it_accumulates(device):
    bag, ids = nn.EmbeddingBag(1000, 2).to(device), torch.arange(20, device=device).view(1, 20)
    sgt.accelerate(bag, torch.optim.SGD(bag.parameters()))
    for _ in range(12):
        bag(ids).sum().backward()
    assert len(bag.weight.grad.content.value.values) == 12
    assert_close(bag.weight.grad.sum(), torch.tensor(24.0, device=device))


def test_a_gradient_is_kept_for_the_stream_that_reads_it(device, backend, monkeypatch):
    recorded = []
    monkeypatch.setattr(Rows, "record_stream", lambda rows: recorded.append(rows))
    first, second = (
        Rows(3, torch.tensor([1], device=device), torch.ones(1, 2, device=device)) for _ in range(2)
    )
    merged(total := add(first, second))
    assert recorded == [first, second, total]
