"""What users may have stored with release 0.1.0, and what they would do with it next.

`make.py` ran these cases on the release, and the tests run `use` again on today's code. The stored pickles
name `Network` and its attributes, and the stored results follow from this code, so add cases but change none.
"""

import functools
import importlib
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import rowtensor as rt
import sparse_grad as sg

HERE = Path(__file__).parent


class Case(NamedTuple):
    write: Callable[[Path], Any]
    use: Callable[[Path], Any]  # opens the file, goes on, and gives results in nested lists and dicts
    needs: tuple[str, ...] = ()


def pickled(make, use, needs=()):
    return Case(
        lambda path: path.write_bytes(pickle.dumps(make(), 4)),
        lambda path: use(pickle.loads(path.read_bytes())),
        needs,
    )


def numbers(*shape, start=0):
    """Values without a pattern that no library's choice of random stream can change."""
    return np.sin(np.arange(start, start + np.prod(shape)) ** 2.0).reshape(shape).astype(np.float32)


def ids(step, *shape, below=3):
    return (np.abs(numbers(*shape, start=17 * step)) * 1000).astype(np.int64) % below


# Sparse values


def sparse_values():
    table = sg.Parameter(numbers(5, 2))
    return [
        rt.RowTensor([2, 0, 2], numbers(3, 2), (4, 2)),
        rt.RowTensor([1, 1], numbers(2, 2).astype(ml_dtypes.bfloat16), (2, 2)) * 0.5,
        rt.COOTensor([[0, 1], [1, 0], [0, 1]], [1, 5, 3], (2, 2)),
        rt.COOTensor([[2**40, 1], [3, 2**40]], [1.0, 2.0], (2**41, 2**41)),
        sg.grad(lambda: sg.embedding_bag(table, [[0, 4], [4, 1]], mode="mean").sum(), [table])()[0],
    ]


def use_sparse_values(values):
    return [[type(x).__name__, str(x.dtype), x.shape, x.indices, (x + x).coalesce().values] for x in values]


# NumPy models


class Network(sg.nn.Module):
    """A layer of every kind."""

    def __init__(self, seed=0):
        self.words = sg.nn.Embedding(5, 2, padding_idx=0, init=0.5, seed=seed)
        self.tied = sg.nn.EmbeddingBag.from_weight(self.words.weight, mode="max")
        self.tags = sg.nn.EmbeddingBag(5, 2, mode="mean", init=0.5, seed=seed + 1)
        self.fields = sg.nn.EmbeddingCollection([3, 4], 2, init=0.5, seed=seed + 2)
        self.lists = sg.nn.EmbeddingBagCollection([4, 3], 2, padding_idx=1, init=0.5, seed=seed + 3)
        self.stack = [
            sg.nn.Linear(2, 4, seed=seed),
            sg.nn.LayerNorm(4),
            sg.nn.Dropout(0.25, seed=seed),
            sg.nn.MLP([4, 3, 1], final_activation=sg.ops.softplus, seed=seed),
        ]
        self.extras = {"shift": sg.Parameter(numbers(2), name="shift", placement="local")}

    def forward(self, x):
        h = self.words(x[:, 0, 0]) + self.tied(x[:, 0]) + self.tags(x[:, 1]) + self.extras["shift"]
        h = h + self.fields(x[:, 0]).sum(axis=1) + self.lists(x).sum(axis=1)
        for layer in self.stack:
            h = layer(h)
        return h

    def loss(self, x):
        return sg.losses.mse(self(x)[:, 0], x[:, 0, 0].astype(np.float32))


def new_step(seed=0):
    model = Network(seed)
    optimizer = sg.optim.Adam(model, 0.01, eps=1e-4)
    scale = sg.DynamicLossScale(8, window=3)
    return sg.TrainStep(
        model.loss, optimizer, micro_batches=2, clip_norm=5, loss_scale=scale, guard=sg.SpikeGuard(100)
    )


def trained_step():
    step = new_step()
    for i in range(2):
        step(ids(i, 6, 2, 2))
    return step


def parts_of(step):
    return {"model": step.loss_fn.__self__, "optimizer": step.optimizer, "step": step}


def use_step(step):
    results = [step(ids(i, 6, 2, 2)) for i in (2, 3)]
    model = step.loss_fn.__self__
    return {
        "results": [[r.loss, r.grad_norm, r.skipped] for r in results],
        "parameters": {name: [p.data, p.name, p.placement] for name, p in model.named_parameters()},
        "fields": [model.fields.rows_per_field, model.lists.table(1)],
        "counts": [step.steps, step.optimizer.steps, step.loss_scale.scale],
    }


def use_checkpoint(path):
    step = new_step(seed=10)
    sg.load(path, **parts_of(step))
    return use_step(step)


def use_checkpoint_to_grow(path):
    model = Network(seed=10)
    model.fields = sg.nn.EmbeddingCollection.from_weight(numbers(11, 2), [5, 6])
    sg.load(path, grow=True, model=model)
    return model.fields.weight.data


def use_collection_to_grow(layer):
    """The fields of an unpickled collection must reach a checkpoint."""
    wider = sg.nn.EmbeddingCollection.from_weight(numbers(11, 2), [5, 6])
    with tempfile.TemporaryDirectory() as folder:
        sg.save(f"{folder}/layer", model=layer)
        sg.load(f"{folder}/layer", grow=True, model=wider)
    return wider.weight.data


def gradients():
    model = Network()
    return sg.grad(model.loss, model.parameters())(ids(0, 6, 2, 2))


def use_gradients(grads):
    sg.optim.SGD(grads.params, 0.1).step(grads)
    return [[type(g).__name__, rt.to_dense(g), p.data] for g, p in zip(grads, grads.params, strict=True)]


def helpers():
    step = trained_step()
    return step(ids(2, 6, 2, 2)), step.loss_scale, step.guard, sg.FixedLossScale(4), sg.CheckpointError("cut")


def use_helpers(parts):
    result, dynamic, guard, fixed, error = parts
    scales = []
    for finite in (True, True, True, False):
        dynamic.update(finite)
        scales.append(dynamic.scale)
    rejected = [guard.rejects(norm) for norm in (1.0, 1e6)]
    return [result.loss, result.aux, result.grad_norm, scales, rejected, fixed.scale, repr(error)]


# NumPy optimizers

OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "nesterov": True},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.1},
    "RowWiseAdagrad": {"maximize": True},
    "Adam": {"amsgrad": True, "betas": (0.8, 0.9)},
    "AdamW": {"weight_decay": 0.2},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adadelta": {"rho": 0.8, "eps": 0.01},
    "Ftrl": {"l1": 0.01, "l2": 0.1},
    "ProximalAdagrad": {"l1": 0.01, "l2": 0.1},
}


def schedule(step):
    return 0.2 / (1 + step)


def advance(optimizer, steps):
    for i in steps:
        rows = rt.RowTensor(ids(i, 3, below=5), numbers(3, 2, start=i), (5, 2))
        optimizer.step([rows, None if i == 1 else numbers(3, start=i), rows, rows])
    return optimizer


def trained_optimizer(name):
    table, dense, swept = (sg.Parameter(numbers(*shape)) for shape in [(5, 2), (3,), (5, 2)])
    half = sg.Parameter(numbers(5, 2).astype(np.float16))
    groups = [{"params": [table, dense]}, {"params": [swept, half], "lr": schedule, "lazy": False}]
    return advance(getattr(sg.optim, name)(groups, 0.1, seed=3, **OPTIMIZERS[name]), range(3))


def use_optimizer(optimizer):
    advance(optimizer, [3])
    optimizer.param_groups[0]["lr"] = 0.05
    advance(optimizer, [4])
    optimizer.load_state_dict(optimizer.state_dict())
    state = [dict(arrays) for arrays in optimizer.state]
    return [type(optimizer).__name__, optimizer.steps, [p.data for p in optimizer.params], state]


def use_optimizer_checkpoint(name, path):
    optimizer = advance(trained_optimizer(name), [7])
    sg.load(path, optimizer=optimizer, model=holder(optimizer))
    return use_optimizer(optimizer)


def write_optimizer_checkpoint(name, path):
    optimizer = trained_optimizer(name)
    sg.save(path, optimizer=optimizer, model=holder(optimizer))


def holder(optimizer):
    module = sg.nn.Module()
    module.weights = list(optimizer.params)
    return module


# One rank of a distributed job


def sharded_loss(model, x):
    return ((model.rows(x[:, 0]) + model.bags(x)) ** 2).mean()


def sharded_step(steps=2):
    from sparse_grad import distributed as dist

    model = sg.nn.Module()
    model.rows = dist.ShardedEmbedding(5, 2, padding_idx=0, init=0.5, seed=0)
    model.bags = dist.ShardedEmbeddingBag(4, 2, mode="mean", init=0.5, seed=1)
    loss = functools.partial(sharded_loss, model)
    step = sg.TrainStep(loss, sg.optim.Adagrad(model, 0.1), reducer=dist.GradReducer())
    for i in range(steps):
        step(ids(i, 4, 2))
    return model, step


def use_sharded(parts):
    model, step = parts
    return [
        step(ids(2, 4, 2)).loss,
        model.rows.global_ids(),
        [[p.data, p.placement] for p in model.parameters()],
    ]


def write_sharded_checkpoint(path):
    from sparse_grad import distributed as dist

    model, step = sharded_step()
    dist.save(path, model=model, optimizer=step.optimizer, step=step)


def use_sharded_checkpoint(path):
    from sparse_grad import distributed as dist

    model, step = sharded_step(steps=0)
    dist.load(path, model=model, optimizer=step.optimizer, step=step)
    return use_sharded((model, step))


# PyTorch

TORCH_OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "lazy": True},
    "Adagrad": {"lr_decay": 0.1},
    "RowWiseAdagrad": {},
    "Adam": {"amsgrad": True},
    "AdamW": {"weight_decay": 0.2, "lazy": True},
    "SparseAdam": {"betas": (0.8, 0.9)},
}


def torch_model():
    import torch

    import sparse_grad.torch as sgt

    layers = {
        "words": torch.nn.Embedding.from_pretrained(torch.tensor(numbers(5, 2)), freeze=False, padding_idx=0),
        "tags": torch.nn.EmbeddingBag.from_pretrained(torch.tensor(numbers(4, 2, start=9)), freeze=False),
    }
    model = torch.nn.ModuleDict(layers)
    return model, sgt.convert(model)


def torch_backward(model, step):
    import torch

    x = torch.tensor(ids(step, 3, 2, below=4))
    model.zero_grad()
    (model["words"](x).sum(1) * model["tags"](x)).sin().sum().backward()


def use_torch_model(parts):
    model, report = parts
    torch_backward(model, 0)
    grads = [[p.grad.is_sparse, p.grad.to_dense().numpy()] for p in model.parameters()]
    return [report.converted, [type(layer).__module__.partition(".")[0] for layer in model.values()], grads]


def torch_training(name, steps=2):
    import sparse_grad.torch as sgt

    model, _ = torch_model()
    groups = [{"params": model["words"].parameters()}, {"params": model["tags"].parameters(), "lr": 0.03}]
    optimizer = getattr(sgt.optim, name)(groups, 0.1, **TORCH_OPTIMIZERS[name])
    advance_torch(model, optimizer, range(steps))
    return model, optimizer


def advance_torch(model, optimizer, steps=(2, 3)):
    for i in steps:
        torch_backward(model, i)
        optimizer.step()
    return [p.detach().numpy() for p in model.parameters()]


def write_torch_state(name, path):
    import torch

    torch.save([part.state_dict() for part in torch_training(name)], path)


def use_torch_state(name, path):
    import torch

    parts = torch_training(name, steps=0)
    for part, state in zip(parts, torch.load(path, weights_only=True), strict=True):
        part.load_state_dict(state)
    return advance_torch(*parts)


# Recommenders

RECOMMENDERS = {
    "MatrixFactorization": "rating",
    "BPR": None,
    "FactorizationMachine": "click",
    "DLRM": "click",
}


def interactions(name):
    import pandas as pd

    user, item = np.divmod(np.arange(60) * 7 % 120, 12)
    frame = pd.DataFrame({"user": [f"u{k}" for k in user], "item": item})
    if RECOMMENDERS[name] == "rating":
        return frame.assign(rating=1 + (user * item) % 5)
    if RECOMMENDERS[name] == "click":
        return frame.assign(price=np.exp(numbers(60)).astype(float).round(2), click=(user + item // 3) % 2)
    return frame


def recommender(name):
    from sparse_grad import recsys

    settings = {"hidden": (3,)} if name == "DLRM" else {}
    return getattr(recsys, name)(dim=2, epochs=3, batch_size=16, **settings).fit(interactions(name))


def use_recommender(model):
    name = type(model).__name__
    results = {"name": name, "settings": model.get_params(), "scores": model.predict(interactions(name)[:9])}
    if RECOMMENDERS[name] != "click":
        results["ids"] = [list(model.users_), list(model.items_)]
        results["best"] = [
            model.recommend("u3", 3).to_dict("list"),
            model.similar_items(4, 2).to_dict("list"),
        ]
    return results


def use_saved_recommender(path):
    from sparse_grad import recsys

    return use_recommender(recsys.Model.load(path))


# Classes and functions, which a pickle holds by name


MODULES = [
    "rowtensor",
    "sparse_grad",
    "sparse_grad.autodiff",
    "sparse_grad.distributed",
    "sparse_grad.losses",
    "sparse_grad.nn",
    "sparse_grad.ops",
    "sparse_grad.optim",
    "sparse_grad.recsys",
    "sparse_grad.torch",
    "sparse_grad.torch.optim",
    "sparse_grad.train",
]


def public_names(module):
    package = importlib.import_module(module)
    return {name: thing for name in package.__all__ if callable(thing := getattr(package, name))}


def by_name(module):
    def use(stored):
        return {name: thing is public_names(module)[name] for name, thing in stored.items()}

    needs = ("torch",) if "torch" in module else ("pandas",) if "recsys" in module else ()
    return pickled(lambda: public_names(module), use, needs)


def _cases():
    partial = functools.partial
    yield "sparse_values.pickle", pickled(sparse_values, use_sparse_values)
    yield "gradients.pickle", pickled(gradients, use_gradients)
    yield "step.pickle", pickled(trained_step, use_step)
    yield "step_helpers.pickle", pickled(helpers, use_helpers)
    yield "step.safetensors", Case(lambda path: sg.save(path, **parts_of(trained_step())), use_checkpoint)
    yield "to_grow.safetensors", Case(lambda path: sg.save(path, model=Network()), use_checkpoint_to_grow)
    yield "collection.pickle", pickled(lambda: Network().fields, use_collection_to_grow)
    yield "sharded.pickle", pickled(sharded_step, use_sharded)
    yield "sharded.checkpoint", Case(write_sharded_checkpoint, use_sharded_checkpoint)
    yield "torch_model.pickle", pickled(torch_model, use_torch_model, ("torch",))
    for name in OPTIMIZERS:
        yield f"optim_{name}.pickle", pickled(partial(trained_optimizer, name), use_optimizer)
        write, use = partial(write_optimizer_checkpoint, name), partial(use_optimizer_checkpoint, name)
        yield f"optim_{name}.safetensors", Case(write, use)
    for name in TORCH_OPTIMIZERS:
        make = partial(torch_training, name)
        yield f"torch_{name}.pickle", pickled(make, lambda parts: advance_torch(*parts), ("torch",))
        yield (
            f"torch_{name}.pt",
            Case(partial(write_torch_state, name), partial(use_torch_state, name), ("torch",)),
        )
    for name in RECOMMENDERS:
        yield f"recsys_{name}.pickle", pickled(partial(recommender, name), use_recommender, ("pandas",))
        write = partial(lambda name, path: recommender(name).save(path), name)
        yield f"recsys_{name}.model", Case(write, use_saved_recommender, ("pandas",))
    for module in MODULES:
        yield f"names_{module}.pickle", by_name(module)


CASES = dict(_cases())


def flattened(results, label="results"):
    """Each number, text or array in `results`, as plain data, under a label that says where it is."""
    if isinstance(results, dict | list | tuple):
        items = results.items() if isinstance(results, dict) else enumerate(results)
        return {k: v for key, item in items for k, v in flattened(item, f"{label}.{key}").items()}
    array = np.asarray(results)
    return {label: (array.astype(float) if array.dtype == ml_dtypes.bfloat16 else array).tolist()}
