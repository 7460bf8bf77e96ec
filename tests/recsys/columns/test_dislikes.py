"""A dislike is not learned as a like, and is not recommended."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from sparse_grad.recsys import ALS, BPR, DataWarning, Model, TwoTower, choose_model
from tests.recsys import samples

pytestmark = pytest.mark.filterwarnings("ignore:.*dislike")

LIKES = samples.plays(60, 50, 6)
# Each user dislikes two items of their own group, which would otherwise head their list.
OTHERS = pd.DataFrame(
    [(user, item) for user in range(60) for item in range(user % 5, 50, 5)], columns=["user", "item"]
)
DISLIKES = pd.concat([LIKES, OTHERS]).drop_duplicates(keep=False).groupby("user").head(2)
ROWS = pd.concat([LIKES, DISLIKES], ignore_index=True)
LIKED = np.arange(len(ROWS)) < len(LIKES)
SETTINGS = {ALS: {"alpha": 5, "l2": 5}, BPR: {}, TwoTower: {"temperature": 0.1}}


def new(kind=ALS, **settings):
    return kind(epochs=2, dim=8, **SETTINGS[kind], **settings)


def assert_left_out(model):
    lists = model.recommend(range(60), 50)
    assert lists.merge(DISLIKES).empty
    assert len(lists) == 60 * 50 - len(ROWS)


@pytest.mark.parametrize(
    ("name", "like", "dislike"),
    [
        ("liked", 1, 0),
        ("Liked", "TRUE", "FALSE"),
        ("clicked", "yes", "no"),
        ("rating", 1, -1),
        ("score", 2.5, -4),
        ("x", 1, -1),
        ("value", 3, -5),
        ("doRecommend", True, False),
        ("event_category", "like", "dislike"),
        ("vote", "up", "down"),
        ("sentiment", "Positive", "Negative"),
        ("disliked", False, True),
        ("event", "view", "Thumbs down"),
    ],
)
def test_dislikes_change_no_score_and_leave_the_lists(name, like, dislike):
    with pytest.warns(DataWarning, match=f"120 of 480 rows are dislikes, such as .* in column '{name}'"):
        model = new().fit(ROWS.assign(**{name: np.where(LIKED, like, dislike)}))
    np.testing.assert_array_equal(model.predict(ROWS), new().fit(LIKES).predict(ROWS))
    assert_left_out(model)


@pytest.mark.parametrize("kind", SETTINGS)
@pytest.mark.parametrize("weight", [None, "rating"])
def test_negative_entries_of_a_matrix(kind, weight, tmp_path):
    matrix = scipy.sparse.coo_array((np.where(LIKED, 2, -5), (ROWS["user"], ROWS["item"])))
    model = new(kind, weight=weight).fit(matrix)
    np.testing.assert_array_equal(
        model.predict(ROWS), new(kind, weight=weight).fit(matrix.maximum(0)).predict(ROWS)
    )
    model.save(tmp_path / "model")
    assert_left_out(Model.load(tmp_path / "model"))


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_later_dislike_takes_a_like_back(kind):
    model = new(kind).fit(ROWS).partial_fit(DISLIKES.assign(liked=False))
    assert_left_out(model.partial_fit({"user": [0], "item": [LIKES["item"][LIKES["user"] == 0].iloc[0]]}))
    assert model.recommend_for([], 1)["score"][0] == pytest.approx(
        np.log((LIKES["item"].value_counts().max() + 0.5) / 61)
    )


def test_a_user_with_only_dislikes_gets_the_other_popular_items():
    popular = new().fit(LIKES).recommend_for([], 3)["item"].tolist()
    rows = pd.concat([LIKES.assign(liked=1), pd.DataFrame({"user": [99], "item": popular[:1], "liked": 0})])
    assert new().fit(rows).recommend(99, 2)["item"].tolist() == popular[1:]


def test_a_dislike_is_no_hit():
    model = new().fit(LIKES)
    best = model.recommend(range(60), 50).groupby("user")
    test = pd.concat([best.head(1).assign(liked=0), best.tail(1).assign(liked=1)]).drop(columns="score")
    assert model.evaluate(test)["recall@10"] == 0


def test_a_visitor_s_dislikes():
    model = new().fit(LIKES)
    best = model.recommend_for([1, 6], 4)["item"].tolist()
    history = pd.DataFrame({"item": [1, 6, best[0], 2], "liked": [1, 1, 0, 0]})
    assert model.recommend_for(history, 3)["item"].tolist() == best[1:]


def test_the_setting_settles_doubt():
    signs = np.where(LIKED, 1, -1)
    with pytest.raises(ValueError, match="any of 'a', 'b' could show dislikes; choose with --dislikes"):
        new().fit(table := ROWS.assign(a=signs, b=-signs))
    assert_left_out(new(dislikes="a").fit(table))
    np.testing.assert_array_equal(new(dislikes=False).fit(table).predict(ROWS), new().fit(ROWS).predict(ROWS))
    with pytest.raises(ValueError, match="every row is a dislike"):
        new().fit(ROWS.assign(disliked=1))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "column",
    [
        {"rating": [-1, 1, 3, 5]},
        {"rating": [0, 1, 3, 5]},
        {"dislikes": [0, 1, 7, 90]},
        {"on_phone": [0, 1]},
        {"like": [0] * 9 + [1]},
        {"likes": [0]},
        {"track_name": np.where(ROWS["item"] % 9, "Love", "Hate")},
        {"gender": ROWS["user"] % 2 * 2 - 1},
    ],
)
def test_what_is_no_dislike(column):
    table = ROWS.assign(**{name: np.resize(cells, len(ROWS)) for name, cells in column.items()})
    assert new().prepare(table).disliked is None


def test_rows_that_may_be_dislikes_too_get_a_notice():
    with pytest.warns(DataWarning, match="a 0 in 'clicked' count as likes too"):
        assert (
            new().prepare(ROWS.assign(hated=~LIKED, clicked=ROWS["user"] % 2)).columns["dislikes"] == "hated"
        )


def test_negative_ratings_beside_a_column_of_dislikes_are_no_likes():
    with pytest.raises(ValueError, match="any of 'hated', 'rating' could show dislikes"):
        new().prepare(ROWS.assign(hated=~LIKED, rating=np.where(ROWS["user"] % 2, 3, -2)))


@pytest.mark.parametrize("rating", [0, -1])
def test_columns_that_agree_get_one_notice(rating):
    with pytest.warns(DataWarning) as notices:
        rows = new().prepare(ROWS.assign(hated=~LIKED, rating=np.where(LIKED, 1, rating)))
    assert len(notices) == 1
    np.testing.assert_array_equal(rows.disliked, ~LIKED)


def test_votes_in_words_are_no_ratings():
    assert choose_model(ROWS.assign(vote=np.where(LIKED, "upvote", "downvote"))).label == "vote"


def test_a_third_column_without_a_name():
    with pytest.warns(DataWarning, match="no names"):
        assert_left_out(new().fit(ROWS.assign(rating=np.where(LIKED, 2, -2)).to_numpy()))


def test_a_flag_that_is_given_marks_the_dislikes():
    assert_left_out(new(dislikes="hidden").fit(ROWS.assign(hidden=1 * ~LIKED)))


def test_negative_weights():
    plays = np.where(LIKED, np.resize([1, 2, 3, 5], len(ROWS)), -1)
    assert_left_out(new(weight="plays").fit(ROWS.assign(plays=plays)))
    model = new(weight="plays").fit(LIKES.assign(plays=2))
    assert_left_out(model.partial_fit(DISLIKES.assign(plays=-1)))


def test_a_click_outweighs_the_times_that_an_item_was_passed_over():
    passed = pd.concat([ROWS] * 5).assign(clicked=0)
    model = new().fit(pd.concat([LIKES.assign(clicked=1), passed]))
    np.testing.assert_array_equal(model.predict(ROWS), new().fit(LIKES).predict(ROWS))
    model.partial_fit(pd.concat([passed, DISLIKES.assign(clicked=1)]))
    assert model.recommend_for([], 1)["score"][0] == new().fit(ROWS).recommend_for([], 1)["score"][0]


def test_a_small_batch_does_not_overrule_training():
    model = new().fit(ROWS.assign(rating=np.resize([-1, 2, 6, 10], len(ROWS))))
    assert model.schema_.read(ROWS[:3].assign(rating=[-1, -1, 8])).disliked is None
    model = new().fit(LIKES.assign(liked=1))
    assert_left_out(model.partial_fit(DISLIKES.assign(liked=0)))


def test_a_flag_of_dislikes_is_not_taken_for_clicks():
    assert choose_model(ROWS.assign(disliked=~LIKED)).kind == "als"
