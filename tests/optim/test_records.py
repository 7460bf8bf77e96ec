"""States of release 0.1, whose Modules did not list the Parameters inside a dataclass."""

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


def first_moments(optimizer):
    return [round(10 * state["exp_avg"][0], 9) for state in optimizer.state]


def test_a_parameter_that_is_listed_by_hand_too_is_refused():
    model = Model()
    with pytest.raises(ValueError, match=r"\(gain\) is repeated"):
        sg.optim.SGD([model, model.config.gain])


def old_state(*sizes):
    """That of Adam over groups of these sizes, after a step with the gradients 1, 2, ..."""
    optimizer = sg.optim.Adam([{"params": [sg.Parameter(np.zeros(2)) for _ in range(n)]} for n in sizes])
    optimizer.step([np.full(2, i + 1.0) for i in range(sum(sizes))])
    return {
        key: value
        for key, value in optimizer.state_dict().items()
        if key not in ("tables", "stochastic_rounding")
    }


@pytest.mark.parametrize(
    ("listed", "sizes", "moments"),
    [
        (lambda m: m, [2], [1, 0, 0, 2]),
        (lambda m: [sg.Parameter(np.zeros(2)), *m.parameters()], [3], [1, 2, 0, 0, 3]),
        (lambda m: [{"params": sg.Parameter(np.zeros(2))}, {"params": m}], [1, 2], [1, 2, 0, 0, 3]),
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
