"""Every function that looks inside containers knows the same ones."""

import math
from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass, make_dataclass
from types import MappingProxyType

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sparse_grad as sg

Named = namedtuple("Named", "a b")
Plain = make_dataclass("Plain", ["a", "b"])
Frozen = make_dataclass("Frozen", ["a", "b"], frozen=True, slots=True)
X = np.array([3.0, 4.0])


def read_only(**items):
    return MappingProxyType(items)


def get(container, key):
    return container[key] if hasattr(container, "keys") else getattr(container, key)


by_name = pytest.mark.parametrize("make", [dict, OrderedDict, UserDict, read_only, Plain, Frozen])


class Holder(sg.nn.Module):
    def __init__(self, **attributes):
        vars(self).update(attributes)


@by_name
def test_a_gradient_has_the_structure_of_its_argument(make):
    argument = make(a=X, b=Named(2 * X, "text"))
    gradient = sg.grad(lambda p: (get(p, "a") * get(p, "b").a).sum())(argument)
    assert type(gradient) is (dict if make is read_only else make)
    assert_array_equal(get(gradient, "a"), 2 * X)
    assert_array_equal(get(gradient, "b").a, X)
    assert get(gradient, "b").b is None
    assert get(argument, "a") is X


@by_name
def test_results_tangents_and_constants_may_be_containers(make):
    out, pullback = sg.vjp(lambda x: make(a=x * x, b=-x), X)
    assert type(get(out, "a")) is np.ndarray
    assert_array_equal(pullback(make(a=np.ones(2), b=np.ones(2)))[0], 2 * X - 1)
    _, tangent = sg.jvp(lambda p: get(p, "a") * get(p, "b"), [make(a=X, b=X)], [make(a=np.ones(2), b=None)])
    assert_array_equal(tangent, X)
    assert_array_equal(sg.grad(lambda x: x @ get(sg.stop_gradient(make(a=x, b=1)), "a"))(X), X)


@by_name
def test_clipping_looks_inside(make):
    clipped, norm = sg.clip_by_global_norm(make(a=X, b=None), 1.0)
    assert norm == 5
    assert get(clipped, "b") is None
    assert_allclose(get(clipped, "a"), X / 5)
    assert not sg.all_finite(make(a=X, b=X * np.inf))


@by_name
def test_a_module_finds_and_names_what_is_inside(make):
    model = Holder(parts=make(a=sg.Parameter(X), b=[sg.nn.Embedding(3, 2)]), last=sg.Parameter(X))
    assert list(model.state_dict()) == ["parts.a", "parts.b.0.weight", "last"]
    assert not get(model.eval().parts, "b")[0].training


def test_a_parameter_that_is_also_an_attribute_keeps_that_name():
    tied = sg.Parameter(X)
    model = Holder(parts=Plain(tied, sg.Parameter(X)), own=tied)
    model.parts.owner = model
    assert [name for name, _ in model.named_parameters()] == ["parts.b", "own"]


def test_a_module_does_not_read_a_file_that_it_holds(tmp_path):
    np.savez(tmp_path / "data.npz", x=X)
    with np.load(tmp_path / "data.npz") as file:
        model = Holder(data=file, w=sg.Parameter(X))
    assert list(model.state_dict()) == ["w"]


@by_name
def test_shard_keeps_the_container_and_its_scalars(make):
    dist = pytest.importorskip("sparse_grad.distributed")
    part = dist.shard(make(a=[1, 2, 3], b=7))
    assert type(part) is (dict if make is read_only else make)
    assert type(get(part, "a")) is np.ndarray
    assert get(part, "b") == 7


def test_settings_stay_constants():
    settings = Plain(0.5, "text")

    def f(pair):
        assert pair[1] is settings
        return pair[0].sum() * math.exp(pair[1].a), settings

    (gradient, none), aux = sg.grad(f, has_aux=True)((X, settings))
    assert_allclose(gradient, math.exp(0.5))
    assert none is None
    assert aux is settings


def test_vjp_follows_a_dataclass_only_if_wrt_names_it():
    batch = Plain(X, X)
    assert sg.vjp(lambda x, batch: x * np.asarray(batch.a), X, batch)[1](X)[1] is None
    assert_array_equal(sg.vjp(lambda x, batch: x * batch.a, X, batch, wrt=1)[1](X)[0].a, X * X)


def test_aux_may_refer_to_itself_or_be_a_module():
    @dataclass
    class Model(sg.nn.Module):
        w: sg.Parameter

    model, loop = Model(sg.Parameter(X)), Plain(1, None)
    loop.b = [loop]
    _, aux = sg.grad(lambda: (model.w.sum(), (model, loop)), wrt=model, has_aux=True)()
    assert aux[0] is model
    assert aux[1].a == 1
