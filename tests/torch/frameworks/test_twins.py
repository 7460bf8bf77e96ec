"""A few models of each framework. `make test-models` trains them all."""

import functools
import gc

import pytest

pytest.importorskip("torch")

from sparse_grad.torch._internals import can_guard
from tests.torch.frameworks.comparison import differences, run

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(not can_guard, reason="this build of PyTorch can't guard tables, so they stay dense"),
]


def sparse_tables(framework, name, **settings):
    """Check that `enable` changes no weight, loss or prediction. Return the tables that it kept sparse."""
    module = pytest.importorskip(f"tests.torch.frameworks.{framework}_models")
    train = functools.partial(module.train, name, **settings)
    gc.freeze()  # The frameworks collect garbage often, and their imports have made many objects.
    try:
        stock, enabled = run(train), run(train, enabled=True)
    finally:
        gc.unfreeze()
    assert differences(train, stock, enabled) == {}
    return {table.removesuffix(".weight") for table, reason in enabled.report.items() if reason == "sparse"}


@pytest.mark.parametrize(
    ("name", "sparse"),
    [
        ("BPR", {"user_embedding", "item_embedding"}),
        ("CKE", {"user_embedding", "item_embedding", "entity_embedding", "relation_embedding", "trans_w"}),
        ("SASRec", {"position_embedding"}),  # a softmax over all items
        ("LightGCN", set()),  # propagation over the whole graph
    ],
)
def test_recbole(name, sparse):
    assert sparse_tables("recbole", name) == sparse


@pytest.mark.parametrize("name", ["CFKG", "FISM"])
def test_recbole_with_slices_and_norms(name):
    assert sparse_tables("recbole", name) >= {"CFKG": {"user_embedding"}, "FISM": {"user_bias"}}[name]


@pytest.mark.parametrize("name", ["DistMA", "RotatE", "TransE"])
def test_pykeen(name):
    sparse_tables("pykeen", name)


def test_deepctr():
    sparse_tables("deepctr", "DeepFM")


def test_deepctr_without_penalty():
    assert sparse_tables("deepctr", "DIN", penalty=0) == {
        f"embedding_dict.{f}" for f in ("user", "item", "site")
    }


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama"])
def test_trainer_from_pretrained(name):
    sparse_tables("transformers", name)
