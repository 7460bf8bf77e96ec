"""Programs and states of release 0.1, whose Modules did not list the Parameters inside a dataclass."""

from dataclasses import dataclass

import numpy as np
import pytest

import sparse_grad as sg


@dataclass
class Config:
    gain: sg.Parameter
    shift: sg.Parameter


class Model(sg.nn.Module):
    def __init__(self):
        self.a = sg.Parameter(np.zeros(2), "a")
        self.config = Config(sg.Parameter(np.zeros(2), "gain"), sg.Parameter(np.zeros(2), "shift"))
        self.b = sg.Parameter(np.zeros(2), "b")


def names(params):
    return " ".join(param.name for param in params)


def first_moments(optimizer):
    return [round(10 * state["exp_avg"][0], 9) for state in optimizer.state]


@pytest.mark.parametrize(
    ("listed", "order"),
    [
        (lambda m, c: [*m.parameters(), c.gain, c.shift], "a b gain shift"),
        (lambda m, c: [c.shift, c.gain, *m.parameters()], "shift gain a b"),
        (lambda m, c: [c.shift, m, c.gain], "shift a b gain"),
        (lambda m, c: [p for _, p in m.named_parameters() if p is not m.a] + [c.gain], "shift b gain"),
    ],
)
def test_a_parameter_that_is_added_by_hand_keeps_that_place(listed, order):
    model = Model()
    assert names(sg.optim.SGD(listed(model, model.config)).params) == order


@pytest.mark.parametrize("direction", [1, -1])
def test_it_keeps_its_group(direction):
    model = Model()
    groups = [{"params": [model.config.gain], "lr": 5}, {"params": model}][::direction]
    sg.TrainStep(lambda: np.sum(model.a + model.config.gain), sg.optim.SGD(groups, lr=1))()
    assert (model.a[0], model.config.gain[0]) == (-1, -5)


@pytest.mark.parametrize("grads", [[1, 2, 3, 4], [1, 9, 9, 2, 3, 4]])
def test_gradients_may_follow_the_old_list_or_the_new(grads):
    model = Model()
    optimizer = sg.optim.Adam([*model.parameters(), model.config.gain, model.config.shift])
    optimizer.step([np.full(2, float(g)) for g in grads])
    assert first_moments(optimizer) == [1, 2, 3, 4]


def test_other_repeats_are_still_refused():
    model = Model()
    for extra in [model.a], [model.config.gain] * 2:
        with pytest.raises(ValueError, match="is repeated"):
            sg.optim.SGD([model, *extra])


def old_state(*sizes):
    """That of Adam over groups of these sizes, after a step with the gradients 1, 2, ..."""
    optimizer = sg.optim.Adam([{"params": [sg.Parameter(np.zeros(2)) for _ in range(n)]} for n in sizes])
    optimizer.step([np.full(2, i + 1.0) for i in range(sum(sizes))])
    return optimizer.state_dict()


@pytest.mark.parametrize(
    ("listed", "sizes", "moments"),
    [
        (lambda m: m, [2], [1, 0, 0, 2]),
        (lambda m: [m, m.config.gain], [3], [1, 0, 2, 3]),
        (lambda m: [{"params": m.config.shift}, {"params": m}], [1, 2], [1, 2, 0, 3]),
    ],
)
def test_an_old_state_goes_to_the_parameters_that_it_was_for(listed, sizes, moments):
    optimizer = sg.optim.Adam(listed(Model()))
    with pytest.warns(RuntimeWarning, match="release 0.1, and has none for params"):
        optimizer.load_state_dict(old_state(*sizes))
    assert first_moments(optimizer) == moments
    assert optimizer.state_dict()["parameter_steps"] == [min(moment, 1) for moment in moments]


@pytest.mark.parametrize("sizes", [[3], [1, 1]])
def test_a_state_that_is_short_in_another_way_is_refused(sizes):
    optimizer = sg.optim.Adam(Model())
    with pytest.raises(ValueError, match=r"lacks the keys|is for groups"):
        optimizer.load_state_dict(old_state(*sizes))
    assert first_moments(optimizer) == [0] * 4
