import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import sparse_grad.torch as sgt
from tests.torch.devices import DEVICE, tensor


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


def patched():
    layer = nn.Embedding(4, 2)
    layer.forward = lambda ids: layer.weight[ids]
    return layer


def test_layers_change_in_place_and_keep_parameters_ties_and_hooks():
    words, bag = nn.Embedding(4, 2, padding_idx=1), nn.EmbeddingBag(4, 2, mode="max")
    bag.weight = weight = words.weight
    model = nn.ModuleDict({"words": words, "inner": nn.Sequential(bag), "again": words}).to(DEVICE)
    words.register_forward_hook(lambda layer, inputs, out: out + 1)
    ids = tensor([[0, 1], [3, 3]])
    expected, keys = (words(ids), bag(ids)), list(model.state_dict())

    report = sgt.convert(model)

    assert report == sgt.ConversionReport(["words", "inner.0"], {})
    assert (type(model["again"]), type(model["inner"][0])) == (sgt.Embedding, sgt.EmbeddingBag)
    assert words.weight is bag.weight is weight
    assert list(model.state_dict()) == keys
    torch.testing.assert_close((words(ids), bag(ids)), expected)
    (words(ids).sum() + bag(ids).sum()).backward()
    assert weight.grad.is_sparse
    assert str(sgt.convert(model)).splitlines()[0] == "skipped words: it is already converted"


def test_a_frozen_layer_can_be_the_whole_model():
    layer = nn.Embedding.from_pretrained(torch.ones(4, 2))
    assert str(sgt.convert(layer)) == "converted the model itself"
    assert type(layer) is sgt.Embedding
    assert not layer.weight.requires_grad


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Scaled(4, 2), "subclass, Scaled"),
        (lambda: parametrizations.weight_norm(nn.Embedding(4, 2)), "computed"),
        (lambda: prune.identity(nn.Embedding(4, 2), "weight"), "computed"),
        (patched, "forward"),
        (lambda: nn.Embedding(4, 2, device="meta"), "'meta'"),
        (lambda: nn.Embedding(4, 2, dtype=torch.complex64), "complex64"),
        (lambda: nn.EmbeddingBag(4, 2, scale_grad_by_freq=True), "scale_grad_by_freq"),
    ],
)
def test_what_might_change_is_skipped(build, reason):
    layer = build()
    kind = type(layer)
    report = sgt.convert(nn.Sequential(layer, nn.Embedding(4, 2)))
    assert report.converted == ["1"]
    assert reason in report.skipped["0"]
    assert type(layer) is kind
    assert not layer.sparse


@pytest.mark.parametrize("build", [lambda: nn.Linear(2, 4), lambda: Scaled(4, 2)])
def test_a_weight_that_also_gets_a_dense_gradient_is_skipped(build):
    model = nn.ModuleDict({"words": nn.Embedding(4, 2), "head": build()})
    model["head"].weight = model["words"].weight
    assert "tied to head" in sgt.convert(model).skipped["words"]
    assert not model["words"].sparse


def test_only_modules_are_converted():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got list"):
        sgt.convert([nn.Embedding(4, 2)])


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_a_converted_model_keeps_its_jacobians(kind):
    layer, ids = kind(4, 2, device=DEVICE), tensor([[1, 3, 1]])
    jacobian = torch.func.jacrev(lambda weight: torch.func.functional_call(layer, {"weight": weight}, ids))
    before = jacobian(layer.weight.detach())
    sgt.convert(layer)
    torch.testing.assert_close(jacobian(layer.weight.detach()), before)


@pytest.mark.parametrize("after_accumulation", [False, True])
def test_a_table_with_a_gradient_hook_stays_dense(after_accumulation):
    def freeze_first_rows(gradient):
        gradient = gradient.clone()
        gradient[:3] = 0
        return gradient

    layer = nn.Embedding(4, 1, device=DEVICE)
    if after_accumulation:
        layer.weight.register_post_accumulate_grad_hook(
            lambda p: setattr(p, "grad", freeze_first_rows(p.grad))
        )
    else:
        layer.weight.register_hook(freeze_first_rows)
    assert "hook" in sgt.convert(layer).skipped[""]
    layer(tensor([1, 3])).sum().backward()
    assert layer.weight.grad.tolist() == [[0], [0], [0], [1]]


def test_a_table_that_turns_out_dense_warns_once():
    model = nn.ModuleDict({"words": nn.Embedding(4, 2, device=DEVICE)})
    sgt.convert(model)
    with pytest.warns(UserWarning, match="gradient of words is dense") as caught:  # noqa: PT031
        for _ in range(3):
            nn.functional.linear(model.words(tensor([1])), model.words.weight).sum().backward()
    assert len(caught) == 1
    assert sgt.report(model) == {"words.weight": "it is also used whole"}
