"""What all four models promise."""

import copy
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparse_grad as sg
from sparse_grad.recsys import BPR, DLRM, DataWarning, FactorizationMachine, MatrixFactorization, Model
from tests.recsys import samples

DATA = {
    MatrixFactorization: samples.ratings(600, 30, 25),
    BPR: samples.plays(50, 40, 6),
    FactorizationMachine: samples.clicks(400)[0],
    DLRM: samples.clicks(400)[0],
}


@pytest.fixture(params=DATA, ids=lambda kind: kind.__name__)
def kind(request):
    return request.param


def test_a_seed_fixes_the_result(kind):
    data = DATA[kind]
    first, again, other = (kind(seed=seed, max_epochs=2).fit(data).predict(data) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


def test_order_case_and_container_of_columns_change_nothing(kind):
    data = DATA[kind]
    before = data.copy()
    expected = kind(epochs=1).fit(data).predict(data)
    for other in (data.iloc[:, ::-1].rename(columns=str.upper), data.astype(str), pa.table(data), dict(data)):
        model = kind(epochs=1).fit(other)
        np.testing.assert_array_equal(model.predict(other), expected)
        np.testing.assert_array_equal(model.predict(data), expected)
    pd.testing.assert_frame_equal(data, before)
    assert model.predict(data[:0]).shape == (0,)


def test_early_stopping_trains_again_on_all_rows_for_the_best_epochs(kind):
    data = DATA[kind]
    model = kind(patience=1).fit(data)
    name, sign = {MatrixFactorization: ("rmse", 1), BPR: ("ndcg@10", -1)}.get(kind, ("logloss", 1))
    assert model.epochs_ == 1 + np.argmin([sign * entry[name] for entry in model.history_])
    assert len(model.history_) < model.max_epochs
    np.testing.assert_array_equal(model.predict(data), kind(epochs=model.epochs_).fit(data).predict(data))


def test_a_few_rows_train_with_a_notice(kind):
    with pytest.warns(DataWarning, match="too few rows"):
        model = kind(max_epochs=2).fit(DATA[kind][:9])
    assert np.isfinite(model.predict(DATA[kind][:9])).all()


def test_save_and_load(kind, tmp_path):
    data, path = DATA[kind], tmp_path / "model"
    model = kind(max_epochs=2, dim=np.int64(3)).fit(data)
    model.set_params(dim=5).save(path)
    for loaded in (
        kind.load(path),
        Model.load(path),
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
    ):
        np.testing.assert_array_equal(loaded.predict(data), model.predict(data))
        assert (type(loaded), loaded.history_) == (kind, model.history_)
    Model.load(path).save(path)
    assert Model.load(path).dim == 3
    with pytest.raises(sg.CheckpointError, match=f"holds a {kind.__name__}"):
        (BPR if kind is DLRM else DLRM).load(path)


def test_other_checkpoints_are_refused(tmp_path):
    path, state = tmp_path / "model", {}
    MatrixFactorization(epochs=1).fit(DATA[MatrixFactorization]).save(path)
    sg.load(path, recommender=state)
    state["seen"]["items"][0] = 10**6
    for parts in ({"recommender": state}, {"recommender": {"version": 2}}, {"other": {"a": 1}}):
        sg.save(path, **parts)
        with pytest.raises(sg.CheckpointError):
            Model.load(path)


def test_a_failed_fit_leaves_the_model_as_it_was(kind):
    data = DATA[kind]
    model = kind(epochs=1).fit(data)
    expected = model.predict(data)
    bad = data.rename(columns=str.upper).astype(object)
    bad.iloc[7, -1] = None
    with pytest.raises(ValueError, match="row 7: an empty cell"):
        model.fit(bad)
    np.testing.assert_array_equal(model.predict(data), expected)


@pytest.mark.parametrize(
    "setting",
    [{"dim": -1}, {"epochs": 0}, {"epochs": 1.5}, {"lr": np.nan}, {"seed": -1}, {"validation_fraction": 1}],
)
def test_bad_settings_are_named(kind, setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must"):
        kind(**setting).fit(DATA[kind])


def test_misuse(kind):
    assert kind(**kind(dim=3).get_params()).dim == 3
    with pytest.raises(ValueError, match="no setting 'size'"):
        kind().set_params(size=3)
    with pytest.raises(ValueError, match="not trained"):
        kind().predict(DATA[kind])
    with pytest.raises(TypeError, match="read_table"):
        kind().fit("ratings.csv")
    with pytest.raises(ValueError, match="no rows"):
        kind().fit(DATA[kind][:0])


@pytest.mark.parametrize("kind", [MatrixFactorization, FactorizationMachine])
def test_targets_may_come_as_y(kind):
    data = DATA[kind]
    features, y = data.iloc[:, :-1], data.iloc[:, -1].to_numpy()
    expected = kind(epochs=1).fit(data).evaluate(data)
    assert kind(epochs=1).fit(features, y).evaluate(features, y) == expected
    assert kind(epochs=1).fit(data, y).evaluate(data) == expected
    with pytest.raises(ValueError, match="y must have one value"):
        kind().fit(features, y[1:])


def test_table_gradients_stay_sparse(kind, monkeypatch):
    sparse = []
    step = sg.optim.Optimizer.step

    def spy(optimizer, grads):
        sparse.append(sum(not isinstance(gradient, np.ndarray | np.generic) for gradient in grads))
        step(optimizer, grads)

    monkeypatch.setattr(sg.optim.Optimizer, "step", spy)
    kind(epochs=1).fit(DATA[kind])
    assert set(sparse) == {4 if kind is MatrixFactorization else 2}


def test_a_save_during_a_load_does_not_mix_two_models(tmp_path, monkeypatch):
    data, path, load = samples.ratings(300), tmp_path / "model", sg.load
    first, second = (MatrixFactorization(epochs=1, seed=seed).fit(data) for seed in (0, 1))
    first.save(path)

    def load_and_then_replace(*arguments, **parts):
        load(*arguments, **parts)
        second.save(path)

    monkeypatch.setattr(sg, "load", load_and_then_replace)
    loaded = Model.load(path)
    assert loaded.seed == first.seed
    np.testing.assert_array_equal(loaded.predict(data), first.predict(data))
