"""What users may have stored with release 0.2.0: all of `cases`, and what that release added.

The stored pickles name `Clicks` and its attributes, and the stored results follow from this code, so add
cases but change none.
"""

import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np

import rowtensor as rt
import sparse_grad as sg
from tests.released import cases
from tests.released.cases import Case, ids, numbers, pickled

LIMITS = {"min_count": 2, "max_rows": 6, "max_candidates": 5, "init": 0.5}


def keys(step):
    """A window that moves on, so that keys wait, get rows and lose them."""
    return (ids(step, 3, 2, below=4) + step) * (2**40 + 1) - 2**41


def contents(table):
    order = np.sort(np.asarray(table.keys()))
    return [order, np.asarray(table.vectors(order))]


# Keyed tables in NumPy


class Clicks(sg.nn.Module):
    def __init__(self, seed=0):
        self.rows = sg.nn.KeyedEmbedding(2, seed=seed, **LIMITS)
        self.bags = sg.nn.KeyedEmbeddingBag(2, mode="mean", init=0.5, seed=seed + 1)

    def loss(self, x):
        return np.sum(np.sin(self.rows(x).sum(axis=1) + self.bags(x)))


def keyed_step(deferred, steps=8, seed=0):
    model = Clicks(seed)
    optimizer = sg.optim.AdamW(model, 0.05, weight_decay=0.2, deferred=deferred)
    step = sg.TrainStep(sg.fuse(model.loss), optimizer)
    for i in range(steps):
        step(keys(i))
    model.bags.remove(model.bags.keys()[:1])  # leaves a free row
    return model, step


def use_keyed(parts):
    model, step = parts
    return [[step(keys(i)).loss for i in range(8, 12)], contents(model.rows), contents(model.bags)]


def write_keyed_checkpoint(deferred, path):
    model, step = keyed_step(deferred)
    sg.save(path, model=model, optimizer=step.optimizer, step=step)


def use_keyed_checkpoint(path):
    model, step = keyed_step(deferred=False, steps=0, seed=10)
    sg.load(path, model=model, optimizer=step.optimizer, step=step)
    return use_keyed((model, step))


def keyed_states():
    model, step = keyed_step(deferred=True)
    return model.state_dict(), step.optimizer.state_dict()


def use_keyed_states(states):
    model, step = keyed_step(deferred=False, steps=0, seed=10)
    model.load_state_dict(states[0])
    step.optimizer.load_state_dict(states[1])
    return use_keyed((model, step))


def key_index():
    index = rt.KeyIndex()
    index.add(["a", "b", "c"])
    index.remove(["b"])
    return index


def use_key_index(index):
    return [index.find(["a", "b", "c"]), index.add([7, 8]), index.keys()]


# A keyed table that is sharded


def sharded_loss(table, x):
    return np.mean(np.sin(table(x)))


def sharded_keyed_step(steps=8, seed=0):
    from sparse_grad import distributed as dist

    table = dist.ShardedKeyedEmbedding(2, min_count=2, init=0.5, seed=seed)
    optimizer = sg.optim.Adam(table, 0.05, deferred=True)
    step = sg.TrainStep(partial(sharded_loss, table), optimizer, reducer=dist.GradReducer())
    for i in range(steps):
        step(dist.shard(keys(i)))
    return table, step


def use_sharded_keyed(parts):
    table, step = parts
    return [[step(keys(i)).loss for i in range(8, 12)], contents(table)]


def save_sharded_keyed(path):
    from sparse_grad import distributed as dist

    table, step = sharded_keyed_step()
    dist.save(path, table=table, optimizer=step.optimizer, rng=np.random.default_rng(dist.rank()))


def write_on_two_ranks(path):
    code = f"from {__name__} import save_sharded_keyed; save_sharded_keyed({str(path)!r})"
    launcher = Path(sys.executable).with_name("mpiexec")
    subprocess.run([launcher, "-n", "2", sys.executable, "-c", code], check=True)


def use_sharded_keyed_checkpoint(path):
    from sparse_grad import distributed as dist

    (table, step), rng = sharded_keyed_step(steps=0, seed=10), np.random.default_rng(10)
    dist.load(path, table=table, optimizer=step.optimizer, rng=rng)
    return [use_sharded_keyed((table, step)), rng.bit_generator.random_raw(2) % 1000]


# Deferred optimizers in NumPy


def deferred_optimizer(name):
    table, dense, other = (sg.Parameter(numbers(*shape)) for shape in [(5, 2), (3,), (5, 2)])
    params = [table, dense, other, sg.Parameter(numbers(5, 2).astype(np.float64))]
    optimizer = getattr(sg.optim, name)(params, 0.1, deferred=True, **cases.OPTIMIZERS[name])
    return cases.advance(optimizer, range(3))


def write_deferred_checkpoint(name, path):
    optimizer = deferred_optimizer(name)
    sg.save(path, optimizer=optimizer, model=cases.holder(optimizer))


def use_deferred_checkpoint(name, path):
    optimizer = cases.advance(deferred_optimizer(name), [7])
    sg.load(path, optimizer=optimizer, model=cases.holder(optimizer))
    return cases.use_optimizer(optimizer)


# PyTorch


def torch_keyed(deferred, steps=8, seed=0):
    import torch

    import sparse_grad.torch as sgt

    model = torch.nn.Module()
    model.rows = sgt.KeyedEmbedding(2, seed=seed, **LIMITS)
    model.bags = sgt.KeyedEmbeddingBag(2, mode="mean", init=0.5, seed=seed + 1)
    optimizer = sgt.optim.AdamW(model.parameters(), 0.05, weight_decay=0.2, deferred=deferred)
    advance_torch_keyed((model, optimizer), range(steps))
    return model, optimizer


def advance_torch_keyed(parts, steps=range(8, 12)):
    import torch

    model, optimizer = parts
    for i in steps:
        x = torch.tensor(keys(i))
        optimizer.zero_grad()
        (model.rows(x).sum(1) + model.bags(x)).sin().sum().backward()
        optimizer.step()
    return [contents(model.rows), contents(model.bags)]


def torch_deferred(steps=3):
    import sparse_grad.torch as sgt

    model, _ = cases.torch_model()
    optimizer = sgt.optim.RMSprop(model.parameters(), 0.1, momentum=0.5, deferred=True)
    cases.advance_torch(model, optimizer, range(steps))
    return model, optimizer


def saved_by_torch(make, use):
    def write(path):
        import torch

        torch.save([part.state_dict() for part in make()], path)

    def load(path):
        import torch

        parts = make(steps=0)
        for part, state in zip(parts, torch.load(path, weights_only=True), strict=True):
            part.load_state_dict(state)
        return use(parts)

    return Case(write, load, ("torch",))


# Recommenders


def ranker(name):
    import pandas as pd

    from sparse_grad import recsys

    plays = cases.interactions("BPR")
    if name == "ALS":
        return recsys.ALS(dim=2, epochs=3).fit(plays)
    genres = ["Drama|War", "Comedy"] * 7
    items = pd.DataFrame({"item": range(14), "genres": genres, "price": np.exp(numbers(14)).round(2)})
    users = pd.DataFrame({"user": [f"u{k}" for k in range(11)], "city": list("ababcabcabc")})
    model = recsys.TwoTower(dim=2, epochs=3, batch_size=16)
    return model.fit(plays, item_features=items, user_features=users)


def use_ranker(model):
    plays = cases.interactions("BPR")
    return {
        "settings": model.get_params(),
        "ids": [list(model.users_), list(model.items_)],
        "scores": model.predict(plays[:9]),
        "best": [
            model.recommend("u3", 20).to_dict("list"),
            model.similar_items(4, 2).to_dict("list"),
            model.recommend_for([1, 5], 2).to_dict("list"),
        ],
        "goes on": list(pickle.loads(pickle.dumps(model)).partial_fit({"user": ["u10"], "item": [1]}).users_),
    }


def use_saved_ranker(path):
    from sparse_grad import recsys

    return use_ranker(recsys.Model.load(path))


def _cases():
    yield from cases.CASES.items()
    yield "names_sparse_grad.fusion.pickle", cases.by_name("sparse_grad.fusion")
    yield "key_index.pickle", pickled(key_index, use_key_index)
    yield "keyed_states.pickle", pickled(keyed_states, use_keyed_states)
    yield "sharded_keyed.pickle", pickled(sharded_keyed_step, use_sharded_keyed)
    yield "sharded_keyed.checkpoint", Case(write_on_two_ranks, use_sharded_keyed_checkpoint)
    for deferred, kind in [(False, "keyed"), (True, "keyed_deferred")]:
        yield f"{kind}.pickle", pickled(partial(keyed_step, deferred), use_keyed)
        yield f"{kind}.safetensors", Case(partial(write_keyed_checkpoint, deferred), use_keyed_checkpoint)
        make = partial(torch_keyed, deferred)
        yield f"torch_{kind}.pickle", pickled(make, advance_torch_keyed, ("torch",))
        yield f"torch_{kind}.pt", saved_by_torch(make, advance_torch_keyed)
    for name in ("SGD", "Adam", "AdamW", "RMSprop", "Ftrl"):
        yield f"deferred_{name}.pickle", pickled(partial(deferred_optimizer, name), cases.use_optimizer)
        write, use = partial(write_deferred_checkpoint, name), partial(use_deferred_checkpoint, name)
        yield f"deferred_{name}.safetensors", Case(write, use)

    def use_torch(parts):
        return cases.advance_torch(*parts)

    yield "torch_deferred.pickle", pickled(torch_deferred, use_torch, ("torch",))
    yield "torch_deferred.pt", saved_by_torch(torch_deferred, use_torch)
    for name in ("ALS", "TwoTower"):
        yield f"recsys_{name}.pickle", pickled(partial(ranker, name), use_ranker, ("pandas",))
        write = partial(lambda name, path: ranker(name).save(path), name)
        yield f"recsys_{name}.model", Case(write, use_saved_ranker, ("pandas",))


CASES = dict(_cases())
