"""The optimizers' records, and how the kernels read the Rules that they make."""

from collections import namedtuple

import numpy as np
import pytest

from rowtensor.lowlevel import rules
from tests.rowtensor.rules import RULES, updated
from tests.rowtensor.samples import assert_same

TABLE, GRADIENT = np.random.default_rng(0).normal(size=(2, 3, 5))


def with_settings(rule, **settings):
    return rule._replace(settings=namedtuple("Settings", settings)(**settings))


def test_hyperparameters_may_be_arrays_among_keys_of_any_kind():
    plain = {"lr": 0.5, "betas": (0.5, 0.75), "eps": 0.25, "weight_decay": 0.125}
    group = {name: np.array(value, np.float32) for name, value in plain.items()} | {3: None, "step": "x"}
    assert repr(rules.ADAMW.rule(group, 3)) == repr(rules.ADAMW.rule(plain, 3))


def test_only_state_that_starts_above_zero_has_an_initial_value():
    assert rules.FTRL.initial({"initial_accumulator_value": np.float32(0.5)}) == {"accumulator": 0.5}
    assert rules.ADAGRAD.initial({"initial_accumulator_value": 0}) == rules.ADAM.initial({}) == {}


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_settings_are_read_by_name(rule):
    backwards = with_settings(rule, **dict(reversed(rule.settings._asdict().items())))
    for pair in zip(updated(backwards, TABLE, GRADIENT), updated(rule, TABLE, GRADIENT), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (RULES["sgd"]._replace(formula="lion"), "no formula 'lion'"),
        (with_settings(RULES["sgd"], speed=1), "no place of its own for 'speed'"),
        (with_settings(RULES["sgd"], lr=1, eps=1, l1=1), "no place of its own for 'l1'"),
        (RULES["adagrad"]._replace(state=("total",)), "no place of its own for 'total'"),
        (RULES["adam"]._replace(state=("exp_avg_sq", "exp_avg")), "not in the order"),
    ],
)
def test_a_rule_that_the_kernels_would_misread_is_refused(rule, message):
    with pytest.raises(ValueError, match=message):
        updated(rule, TABLE, GRADIENT)
