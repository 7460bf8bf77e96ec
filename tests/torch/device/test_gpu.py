"""What only a GPU can show: races, assertions, streams, graphs, and memory that is sent to a process."""

import copy
import gc
import subprocess
import sys
from functools import partial
from multiprocessing.reduction import ForkingPickler

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.testing import assert_close

import sparse_grad.torch as sgt
from tests.torch.devices import DEVICE
from tests.torch.twins import adamw, assert_sparse, assert_unchanged, batch, build, train

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def no_graph_outlives_its_test():
    """Any graph in the process would make later tests' tables sweep."""
    yield
    gc.collect()


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("width", [1, 20, 64, 1030])
@pytest.mark.parametrize("decay", [0, 0.01])
def test_thousands_of_programs_agree_with_pytorch_and_with_themselves(layer, width, decay):
    """Hot rows take a tenth of the ids, and cold ones lag for longer than their momentum lasts."""
    rows = 30_000

    def run(is_accelerated):
        torch.manual_seed(0)
        table = layer(rows, width, device=DEVICE, dtype=torch.float64)
        optimizer = torch.optim.Adam(table.parameters(), 0.01, (0.5, 0.99), 1e-3, decay)
        if is_accelerated:
            sgt.accelerate(table, optimizer)
        for step in range(80):
            ids = (rows ** torch.rand(512, 8, device=DEVICE)).long() - 1
            optimizer.zero_grad()
            table(ids).sub(1).square().sum().backward()
            if step % 2:
                nn.utils.clip_grad_norm_(table.parameters(), 100)
            optimizer.step()
        if is_accelerated:
            assert_sparse(sgt.report(table))
        return table.state_dict(), optimizer.state_dict()["state"]

    assert_close(first := run(True), run(False), rtol=1e-7, atol=1e-7)
    assert_close(run(True), first, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("sgt.Embedding(5, 4, sparse=True).cuda()(ids)", "an id is out of range"),
        ("sgt.EmbeddingBag(9, 4, sparse=True).cuda()(ids, ids)", "the offsets of bags must rise"),
    ],
)
def test_a_bad_id_or_offset_trips_an_assertion(call, message, pytestconfig):
    program = f"import torch, sparse_grad.torch as sgt; ids = torch.tensor([0, 5]).cuda(); {call}.cpu()"
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, cwd=pytestconfig.rootpath
    )
    assert "device-side assert triggered" in result.stderr
    assert message in result.stdout + result.stderr


def keep_the_stream_busy():
    torch.cuda._sleep(20_000_000)


def test_training_on_a_stream_of_its_own():
    def on_a_side_stream(model, optimizer):
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            seen = train(model, optimizer, before_step=lambda _: keep_the_stream_busy())
        torch.cuda.current_stream().wait_stream(side)
        return seen

    assert_sparse(assert_unchanged(on_a_side_stream))


def test_a_read_on_a_slow_stream_does_not_catch_up_behind_the_next_steps():
    """Only the table that the next steps leave alone is read, so stock PyTorch needs no further wait."""

    def run(model, optimizer):
        train(model, optimizer)
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            keep_the_stream_busy()
            saved = model.users.weight.detach().clone()
        looked_up = model.users(batch(20)).detach()
        torch.cuda.synchronize()
        return saved, looked_up, train(model, optimizer)

    assert_sparse(assert_unchanged(run))


def test_a_graph_reads_the_table_as_it_goes_on_training():
    def run(model, optimizer):
        ids, graph = batch(0), torch.cuda.CUDAGraph()
        train(model, optimizer)
        model.state_dict()
        with torch.no_grad(), torch.cuda.graph(graph):
            rows = model.users(ids)
        return train(model, optimizer, after_step=lambda _: (graph.replay(), rows.clone()))

    assert assert_unchanged(run)["users.weight"] == "a CUDA graph may have captured it"


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_of_a_table_that_is_owed_steps_raises_and_changes_nothing():
    (model, optimizer), (expected, stock) = build(), build(accelerated=False)
    train(model, optimizer), train(expected, stock)
    ids = batch(0)
    with (
        pytest.raises(RuntimeError, match=r"CUDA graph.*state_dict"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        model.users(ids)
    assert_close(train(model, optimizer), train(expected, stock))
    assert_close(model.state_dict(), expected.state_dict())


def test_a_capturable_step_is_captured_whole():
    def run(model, optimizer):
        ids, graph = batch(0), torch.cuda.CUDAGraph()
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            train(model, optimizer, range(3))
        torch.cuda.current_stream().wait_stream(side)
        optimizer.zero_grad()
        with torch.cuda.graph(graph):
            model(ids).backward()
            optimizer.step()
        for step in range(3, 8):
            ids.copy_(batch(step))
            graph.replay()

    report = assert_unchanged(run, make_optimizer=partial(torch.optim.AdamW, capturable=True))
    assert set(report.values()) == {"its optimizer has capturable=True"}


def test_a_table_that_was_sent_to_another_process_never_lags():
    model, optimizer = build()
    train(model, optimizer)
    ForkingPickler.dumps(copy.deepcopy(model.items.state_dict()))
    ForkingPickler.dumps(model.users.state_dict())
    train(model, optimizer)
    report = sgt.report(model)
    assert "holds its memory" in report["users.weight"]
    assert report["items.weight"] == "sparse"


def test_a_compiled_model_trains_as_in_pytorch():
    def run(model, optimizer):
        torch.compiler.reset()
        return train(torch.compile(model), optimizer)

    assert_unchanged(run, make_optimizer=adamw)
