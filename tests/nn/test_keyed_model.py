"""Random programs on a keyed table, against dicts and a plain Embedding with a row for every possible key."""

import copy
import pickle
from collections import Counter
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rowtensor as rt
import sparse_grad as sg

KEYS = np.concatenate([[0, -1, -(2**63), 2**63 - 1], np.arange(1, 37) << 32])
DIM = 3
OPTIMIZERS = {
    "sgd": partial(sg.optim.SGD, lr=0.1),
    "adagrad": partial(sg.optim.Adagrad, lr=0.1, initial_accumulator_value=0.3),
    "row-wise": partial(sg.optim.RowWiseAdagrad, lr=0.1),
    "adam": partial(sg.optim.Adam, lr=0.1, lazy=True),
    "dense adam": partial(sg.optim.Adam, lr=0.1),
    "deferred adamw": partial(sg.optim.AdamW, lr=0.1, deferred=True),
    "deferred momentum": partial(sg.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01, deferred=True),
}
new_table = partial(sg.nn.KeyedEmbedding, DIM, init=0.5, dtype=np.float64)
_all = new_table(seed=1)
_all.admit(KEYS[::-1])
START = _all(KEYS)


class Oracle:
    """Keys are places in KEYS."""

    def __init__(self, optimizer, min_count, max_rows):
        self.layer = sg.nn.Embedding(len(KEYS), DIM, dtype=np.float64)
        self.optimizer = optimizer(
            self.layer, **{"lazy": False, "deferred": False} if is_deferred(optimizer) else {}
        )
        self.fresh = copy.deepcopy(self.optimizer.state[0])
        self.min_count, self.max_rows = min_count, max_rows or len(KEYS)
        self.counts, self.used, self.lookups = Counter(), {}, 0
        self.pending, self.is_claimed = set(), False  # all keys used since the first gradient of a step
        self.gradient = []

    def entering(self, ids):
        totals = self.counts + Counter(ids)
        return {i for i in ids if i not in self.used and totals[i] >= self.min_count}

    def fits(self, ids):
        needed = self.entering(ids) | self.pending | (self.used.keys() & ids)
        return len(needed) <= self.max_rows

    def use(self, ids, left):
        """Follow a lookup that left the keys `left`. Of equally old keys, any may have gone."""
        entering, gone = self.entering(ids), self.used.keys() - left
        assert len(gone) == max(0, len(self.used) + len(entering) - self.max_rows)
        eligible = self.used.keys() - self.pending - set(ids)
        assert gone <= eligible
        assert all(self.used[a] <= self.used[b] for a in gone for b in eligible - gone)
        self.counts.update(i for i in ids if i not in self.used)
        self.forget(gone)
        for i in entering:
            self.layer.weight.data[i] = START[i]
            for name, array in self.optimizer.state[0].items():
                array[i] = self.fresh[name][i]
        self.lookups += 1
        self.used |= dict.fromkeys(entering | (self.used.keys() & ids), (self.lookups, self.optimizer.steps))

    def forget(self, ids):
        had_rows = self.used.keys() & ids
        self.pending -= had_rows
        self.gradient = [(i, value) for i, value in self.gradient if i not in had_rows]
        for i in ids:
            self.used.pop(i, None), self.counts.pop(i, None)
        return len(had_rows)

    def vectors(self, ids):
        return self.layer.weight.data[ids] * np.isin(ids, list(self.used))[:, None]

    def end_step(self, applied):
        if applied:
            ids, values = zip(*self.gradient, strict=True) if self.gradient else ([], np.empty((0, DIM)))
            self.optimizer.step([rt.RowTensor(ids, np.array(values), self.layer.weight.shape)])
        self.gradient, self.pending, self.is_claimed = [], set(), False


def is_deferred(optimizer):
    return optimizer.keywords.get("deferred", False)


def ids_in(table):
    return [KEYS.tolist().index(key) for key in table.keys().tolist()]


@pytest.mark.parametrize(("min_count", "max_rows"), [(1, None), (1, 12), (3, None), (2, 8)])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_random_program(kind, min_count, max_rows, tmp_path):
    rng = np.random.default_rng([len(kind), min_count])

    def build(seed):
        table = new_table(min_count=min_count, max_rows=max_rows, seed=seed)
        return table, OPTIMIZERS[kind](table)

    (table, optimizer), oracle = build(1), Oracle(OPTIMIZERS[kind], min_count, max_rows)
    gradients = []
    actions = ["lookup"] * 3 + ["gradient", "step"] * 5 + ["eval", "skip", "remove", "evict", "reload"]
    for action in rng.choice(actions, 300):
        ids = rng.integers(len(KEYS), size=rng.integers(9)).tolist()
        keys = KEYS[ids]
        if action in ("lookup", "gradient"):
            if not oracle.fits(ids):
                with pytest.raises(ValueError, match=f"max_rows is {max_rows}"):
                    table.admit(keys)
                continue
            out, pullback = (
                sg.vjp(table, keys, wrt=table.parameters())
                if action == "gradient"
                else (table.admit(keys) or table(keys), 0)
            )
            oracle.use(ids, set(ids_in(table)))
            assert_allclose(out, oracle.vectors(ids), 1e-5, 1e-6)
            if pullback:
                dout = rng.standard_normal(out.shape)
                gradients += pullback(dout)
                oracle.gradient += [(i, d) for i, d in zip(ids, dout, strict=True) if i in oracle.used]
                oracle.is_claimed = True
            if oracle.is_claimed:
                oracle.pending |= oracle.used.keys() & ids
        elif action == "eval":
            assert_allclose(table(keys), oracle.vectors(ids), 1e-5, 1e-6)
            out, _ = sg.vjp(table.eval(), keys, wrt=table.parameters())
            assert_allclose(out, oracle.vectors(ids), 1e-5, 1e-6)
            table.train()
        elif action == "remove":
            assert table.remove(keys) == oracle.forget(set(ids))
        elif action == "evict":
            n = rng.integers(5)
            idle = {i for i, (_, step) in oracle.used.items() if step < oracle.optimizer.steps - n}
            assert table.evict(idle_steps=n) == oracle.forget(idle - oracle.pending)
        else:
            applied = action != "skip" and bool(gradients)
            optimizer.step([sum(gradients) if applied else None])
            oracle.end_step(applied)
            gradients = []
        if action == "reload":
            table, optimizer = reloaded(table, optimizer, build, rng.integers(4), tmp_path / "file")
        assert sorted(ids_in(table)) == sorted(oracle.used)
        assert len(table) == len(oracle.used) <= len(table.weight) <= oracle.max_rows
    assert_allclose(table.vectors(KEYS), oracle.vectors(np.arange(len(KEYS))), 1e-5, 1e-6)


def reloaded(table, optimizer, build, way, path):
    if way == 0:
        return pickle.loads(pickle.dumps((optimizer, table)))[::-1]
    other, its_optimizer = build(2)
    if way == 1:
        its_optimizer.load_state_dict(optimizer.state_dict())
        other.load_state_dict(table.state_dict())
    else:
        if way == 2:
            sg.TrainStep(lambda keys: other(keys).sum(), its_optimizer)(np.repeat(KEYS[5:10], 3))
        sg.save(path, table=table, optimizer=optimizer)
        sg.load(path, optimizer=its_optimizer, table=other)
    assert_array_equal(other.keys(), table.keys())
    return other, its_optimizer
