"""The sequence and graph recommenders in examples/ learn, and compute what they claim to."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import sparse_grad as sg
from examples import lightgcn, sasrec
from rowtensor import RowTensor, to_dense


def test_sasrec_learns_from_the_last_item_but_one():
    assert sasrec.hit_rate(sasrec.train(0)) < 0.15
    assert sasrec.hit_rate(sasrec.train(150)) > 0.9


def test_sasrec_sees_neither_the_future_nor_the_padding():
    rng = np.random.default_rng(0)
    model = sasrec.SASRec(rng, n_blocks=2)
    sessions = rng.integers(1, 100, (3, sasrec.LENGTH))
    sessions[:, :4] = sasrec.PADDING
    before = model(sessions)
    sessions[:, 8] += 1
    model.positions[:4] = rng.normal(size=(4, sasrec.DIM))
    after = model(sessions)
    assert_array_equal(after[:, 4:8], before[:, 4:8])
    assert (after[:, 8:] != before[:, 8:]).any(axis=-1).all()


def test_sasrec_has_a_sparse_item_gradient():
    rng = np.random.default_rng(0)
    model, batch = sasrec.SASRec(rng), sasrec.sample_sessions(rng, 2)
    gradient = sg.grad(lambda: model.loss(*batch, np.array([1, 2])), wrt=model.items.weight)()
    assert isinstance(gradient, RowTensor)


def test_lightgcn_learns():
    assert lightgcn.recall(lightgcn.train(0)) < 0.5
    assert lightgcn.recall(lightgcn.train(100)) > 0.8


def test_lightgcn_has_the_dense_gradient_every_time(monkeypatch):
    rng = np.random.default_rng(0)
    users, items = lightgcn.sample_interactions(rng, 8)
    model = lightgcn.LightGCN(users, items, rng)
    gradient = sg.grad(lambda: model.loss(users[:50], items[:50], items[-50:]), wrt=model.nodes)
    found = [gradient().to_dense() for _ in range(3)]
    assert_array_equal(found[0], found[2])
    monkeypatch.setattr(sg, "sparse_matmul", lambda a, x: a.toarray() @ x)
    assert_allclose(found[2], gradient(), atol=1e-8)


def test_fusing_changes_neither_model():
    rng = np.random.default_rng(0)
    users, items = lightgcn.sample_interactions(rng, 8)
    for model, batch in [
        (sasrec.SASRec(rng), (*sasrec.sample_sessions(rng, 256), np.arange(1, 33))),
        (lightgcn.LightGCN(users, items, rng), (users, items, items[::-1])),
    ]:
        fused, plain = (sg.grad(loss, wrt=model)(*batch) for loss in (sg.fuse(model.loss), model.loss))
        for found, expected in zip(map(to_dense, fused), map(to_dense, plain), strict=True):
            assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
