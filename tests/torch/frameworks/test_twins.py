"""A few models of each framework. `make test-models` trains them all."""

import functools
import gc

import pytest

pytest.importorskip("torch")

import torch

from sparse_grad.torch._internals import can_guard
from tests.torch.frameworks.comparison import differences, run

pytestmark = [
    pytest.mark.cpu_backend,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(not can_guard, reason="this build of PyTorch can't guard tables, so they stay dense"),
]


def report_on_twins(framework, name, **settings):
    """Check that `enable` changes no weight, loss or prediction, and return its report."""
    module = pytest.importorskip(f"tests.torch.frameworks.{framework}_models")
    train = functools.partial(module.train, name, **settings)
    gc.freeze()  # The frameworks collect garbage often, and their imports have made many objects.
    try:
        stock, enabled = run(train), run(train, enabled=True)
    finally:
        gc.unfreeze()
    assert differences(train, stock, enabled) == {}
    assert not torch.is_anomaly_enabled()  # RecBole would leave it on for the other tests.
    return {table.removesuffix(".weight"): reason for table, reason in enabled.report.items()}


def tables_with(words, report):
    return {table for table, reason in report.items() if words in reason}


def sparse_tables(report):
    return {table for table, reason in report.items() if reason == "sparse"}


@pytest.mark.parametrize(
    ("name", "sparse"),
    [
        ("BPR", {"user_embedding", "item_embedding"}),
        ("CFKG", {"user_embedding", "entity_embedding", "relation_embedding"}),  # reads `weight[-1]`
        ("SASRec", {"position_embedding"}),  # a softmax over all items
        ("LightGCN", set()),  # propagation over the whole graph
    ],
)
def test_recbole(name, sparse):
    assert sparse_tables(report_on_twins("recbole", name)) == sparse


@pytest.mark.parametrize(
    ("name", "settings", "sparse", "penalized"),
    [
        ("FISM", {}, {"user_bias", "item_bias"}, {"item_src_embedding", "item_dst_embedding"}),
        ("Caser", {"loss_type": "BPR"}, set(), {"user_embedding", "item_embedding"}),  # in anomaly mode
    ],
)
def test_recbole_with_norms(name, settings, sparse, penalized):
    report = report_on_twins("recbole", name, **settings)
    assert sparse_tables(report) == sparse
    assert tables_with("its norm is in the loss", report) == penalized


@pytest.mark.parametrize(
    ("name", "sparse"),
    [
        ("DistMA", {"entity", "relation"}),
        ("RotatE", {"entity"}),  # Each of these renormalises its other table after every step.
        ("TransE", {"relation"}),
    ],
)
def test_pykeen(name, sparse):
    report = report_on_twins("pykeen", name)
    assert sparse_tables(report) == {f"{kind}_representations.0._embeddings" for kind in sparse}
    assert tables_with("pykeen/nn/representation.py", report) == report.keys() - sparse_tables(report)


def test_deepctr():
    report = report_on_twins("deepctr", "DeepFM")
    assert len(tables_with("its norm is in the loss", report)) == len(report) == 6


def test_deepctr_without_penalty():
    report = report_on_twins("deepctr", "DIN", penalty=0)
    assert sparse_tables(report) == {"embedding_dict.user", "embedding_dict.item", "embedding_dict.site"}


@pytest.mark.parametrize(
    ("name", "sparse"),
    [
        ("bert", {"bert.embeddings.word_embeddings", "bert.embeddings.position_embeddings"}),
        ("gpt2", {"transformer.wpe"}),
        ("llama", {"model.embed_tokens"}),
    ],
)
def test_trainer_from_pretrained(name, sparse):
    assert sparse_tables(report_on_twins("transformers", name)) == sparse
