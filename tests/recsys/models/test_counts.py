"""Counts as weights."""

import numpy as np
import pytest

from sparse_grad.recsys import ALS, BPR, DataWarning, TwoTower
from sparse_grad.recsys._models.counts import are_counts
from tests.recsys import samples

TRAINING, TEST = samples.split(samples.plays(150, 150, 8))
PLAYS = np.minimum(np.random.default_rng(0).zipf(1.5, len(TRAINING)), 5000)
SETTINGS = {ALS: {}, TwoTower: {"epochs": 1, "temperature": 0.2}, BPR: {"epochs": 8}}


@pytest.mark.parametrize("kind", SETTINGS)
def test_play_counts_do_no_worse_than_no_weights(kind):
    def score(**more):
        return kind(dim=8, **SETTINGS[kind], **more).fit(TRAINING.assign(plays=PLAYS)).score(TEST)

    with pytest.warns(DataWarning, match="column 'plays' have a long tail"):
        damped = score(weight="plays")
    assert damped > 0.97 * score() > 1.1 * score(weight="plays", weight_power=1)


def test_repeated_rows_are_counts_to_bpr():
    log = TRAINING.loc[TRAINING.index.repeat(np.minimum(PLAYS, 200))]
    repeated, once = (BPR(dim=8, epochs=8).fit(rows).score(TEST) for rows in (log, TRAINING))
    assert repeated > 0.95 * once


@pytest.mark.filterwarnings("ignore::sparse_grad.recsys.DataWarning")
def test_counts_that_tell_taste_from_chance_are_used():
    rng = np.random.default_rng(0)
    liked, test = samples.split(samples.plays(300, 150, 5))
    data = liked.assign(plays=rng.integers(20, 200, len(liked)))
    data = data.loc[data.index.repeat(3)].reset_index(drop=True)
    is_chance = data.index % 3 > 0
    data.loc[is_chance, "item"], data.loc[is_chance, "plays"] = rng.integers(150, size=is_chance.sum()), 1
    assert ALS(dim=8, weight="plays").fit(data).score(test) > 1.3 * ALS(dim=8).fit(data).score(test)


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_given_power_is_that_power_of_the_weights(kind):
    settings = SETTINGS[kind] | {"dim": 4, "epochs": 1, "weight": "plays"}
    plays = np.append(PLAYS[:-20], np.zeros(20))
    given = kind(**settings, weight_power=0.5).fit(TRAINING.assign(plays=plays**2))
    by_hand = kind(**settings, weight_power=1).fit(TRAINING.assign(plays=plays))
    np.testing.assert_allclose(given.predict(TEST), by_hand.predict(TEST), atol=1e-4)
    with pytest.raises(ValueError, match="weight_power must be from 0 to 1, got 2"):
        kind(weight_power=2).fit(TRAINING)


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (PLAYS, True),
        (PLAYS / 17.3, True),
        (np.append(PLAYS, np.zeros(5000)), True),
        (np.repeat([1, 5, 50], [90, 8, 2]), False),  # views, carts and purchases
        (np.arange(1, 11) / 2, False),  # stars
        (0.5 ** np.arange(20), False),  # a decay with age
        (np.zeros(3), False),
    ],
)
def test_which_weights_are_counts(weights, expected):
    assert are_counts(weights) == expected
