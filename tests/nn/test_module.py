import copy
import gc
import pickle
import weakref
from collections import UserDict

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sparse_grad as sg


class Model(sg.nn.Module):
    def __init__(self, seed=0, bit_generator=np.random.PCG64):
        self.scale = sg.Parameter(float(seed + 1))
        self.tables = [sg.nn.Embedding(4, 2, seed=seed), {"b": (sg.nn.Embedding(4, 2, seed=seed + 1),)}]
        self.tied = sg.nn.Embedding.from_weight(self.tables[0].weight)
        self.vocabulary = {"a": 0}
        self.rng = np.random.Generator(bit_generator(seed))
        self.tied.owner = self

    def forward(self, ids):
        return self.scale * (self.tables[0](ids) + self.tied(ids)).sum()


def test_parameters_are_found_once_in_order_of_assignment():
    model = Model()
    assert [name for name, _ in model.named_parameters()] == [
        "scale",
        "tables.0.weight",
        "tables.1.b.0.weight",
    ]
    assert model.parameters()[1] is model.tied.weight


def test_a_module_as_wrt():
    model = Model()
    grads = sg.grad(model, wrt=model)([1])
    assert [id(p) for p in grads.params] == [id(p) for p in model.parameters()]
    assert_array_equal(grads[1].to_dense()[:, 0], [0, 2, 0, 0])
    sharing = [sg.nn.Embedding.from_weight(model.tied.weight), model.tables[0]]
    assert len(sg.grad(model, wrt=sharing)([1])) == 1


def test_a_table_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        layer = sg.nn.Embedding(4, 2)
        table = weakref.ref(layer.weight.data)
        sg.vjp(layer, [0], wrt=layer)[1](np.ones((1, 2)))
        sg.grad(lambda w: (w[[0]] * w).sum())(layer.weight)
        del layer
        assert table() is None
    finally:
        gc.enable()


def test_train_and_eval_reach_every_module():
    model = Model()
    inner = model.tables[1]["b"][0]
    assert model.eval() is model
    assert not inner.training
    model.train()
    assert inner.training


@pytest.mark.parametrize("name", ["PCG64", "MT19937", "Philox", "SFC64"])
def test_state_is_live_and_loads_in_place(name):
    source, target = Model(0, getattr(np.random, name)), Model(5, getattr(np.random, name))
    source.rng.random(3, np.float32)
    array = target.tied.weight.data
    assert source.state_dict()["tables.0.weight"] is source.tied.weight.data
    target.load_state_dict(source.state_dict())
    assert_array_equal(array, source.tied.weight.data)
    assert target.scale == 1
    assert_array_equal(target.rng.random(3, np.float32), source.rng.random(3, np.float32))


def test_loading_swapped_views_and_stale_pullbacks():
    model = Model()
    _, pullback = sg.vjp(model, [0], wrt=model)
    state = model.state_dict()
    first, second = "tables.0.weight", "tables.1.b.0.weight"
    before = copy.deepcopy(state)
    model.load_state_dict({**state, first: state[second], second: state[first]})
    assert_array_equal([state[first], state[second]], [before[second], before[first]])
    with pytest.raises(RuntimeError, match="updated"):
        pullback(1.0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda s: s.pop("rng"), ValueError, r"missing \['rng'\]"),
        (lambda s: s.update(extra=1), ValueError, r"unexpected \['extra'\]"),
        (lambda s: s.update({"tables.0.weight": np.ones(2)}), ValueError, r"shape \(4, 2\)"),
        (lambda s: s.update({"tables.0.weight": np.ones((4, 2), complex)}), TypeError, "complex128"),
        (lambda s: s["rng"].fill(255), ValueError, "not the state of a MT19937"),
    ],
)
def test_a_bad_state_changes_nothing(change, error, message):
    model, state = Model(0, np.random.MT19937), Model(5, np.random.MT19937).state_dict()
    change(state)
    with pytest.raises(error, match=message):
        model.load_state_dict(state)
    assert model.scale == 1


def test_a_state_must_be_a_dict():
    with pytest.raises(TypeError, match="state must be a dict of arrays, got list"):
        Model().load_state_dict([np.ones(2)])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_clones_keep_ties(clone):
    model = Model()
    other = clone(model)
    assert other.tied.weight is other.tables[0].weight is not model.tied.weight
    assert other([1]) == model([1])


def test_slots_are_searched():
    class Slotted(sg.nn.Module):
        __slots__ = ("unset", "weight")

        def __init__(self):
            self.weight, self.bias = sg.Parameter(np.ones(2)), sg.Parameter(np.ones(1))

    assert list(Slotted().state_dict()) == ["weight", "bias"]


def test_a_frozen_table_takes_its_own_values_and_no_others():
    layer = sg.nn.Embedding.from_weight(np.broadcast_to(1.0, (3, 2)))
    layer.load_state_dict({"weight": np.ones((3, 2))})
    with pytest.raises(ValueError, match="read-only"):
        layer.load_state_dict({"weight": np.zeros((3, 2))})


def test_a_state_dict_from_before_records_were_searched_still_loads():
    model = sg.nn.Module()
    model.plain = sg.Parameter(np.zeros(2))
    model.record = UserDict(a=sg.Parameter(np.zeros(1)), b=sg.Parameter(np.zeros(1)))
    with pytest.warns(RuntimeWarning, match="record.a"):
        model.load_state_dict({"plain": np.ones(2)})
    assert [param.data.sum() for param in model.parameters()] == [2, 0, 0]
    with pytest.raises(ValueError, match=r"missing \['record.b'\]"):
        model.load_state_dict({"plain": np.ones(2), "record.a": np.ones(1)})
