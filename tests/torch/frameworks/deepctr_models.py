"""DeepCTR's models in its `fit`, with a validation after each of two epochs."""

import inspect
import sys
from unittest import mock

import numpy as np

from tests.torch.frameworks import float64

# All that this module does is to ask the network for the latest version, on import.
sys.modules["deepctr_torch.utils"] = mock.Mock(["check_version"])

from deepctr_torch import models  # noqa: E402
from deepctr_torch.inputs import DenseFeat, SparseFeat, VarLenSparseFeat  # noqa: E402

ROWS, WIDTH, EXAMPLES, HISTORY = 200, 4, 200, 3

MODELS = sorted(name for name, _ in inspect.getmembers(models, inspect.isclass))
VARIANTS = {"without penalty": (MODELS, {"penalty": 0})}
WITHOUT_DENSE_FEATURES = {"AFM", "CCPM"}
WITHOUT_HISTORY = {"AFN", "AutoInt", "FiBiNET", "xDeepFM"}


@float64.for_float()
def train(name, penalty=None):
    """`penalty` replaces the default weight of the squared norms of the tables."""
    kind = getattr(models, name)
    columns, features = make_features(name)
    arguments = {f"{part}_feature_columns": columns for part in ("linear", "dnn", "region")}
    arguments["history_feature_list"] = ["item"]
    if penalty is not None:
        arguments |= {"l2_reg_linear": penalty, "l2_reg_embedding": penalty}
    model = kind(
        **{key: value for key, value in arguments.items() if key in inspect.signature(kind).parameters}
    )
    tasks = getattr(model, "num_tasks", 1)
    labels = np.random.default_rng(1).integers(2, size=(EXAMPLES, tasks))
    model.compile("adam", "binary_crossentropy" if tasks == 1 else ["binary_crossentropy"] * tasks, ["mse"])
    history = model.fit(features, labels, batch_size=16, epochs=2, verbose=0, validation_split=0.2).history
    return model, {"losses": history["loss"], "scores": history["val_mse"]}


def make_features(name):
    rng = np.random.default_rng(0)
    columns = [SparseFeat(field, ROWS, WIDTH) for field in ("user", "item", "site")]
    features = {column.name: rng.integers(1, ROWS, size=EXAMPLES) for column in columns}
    if name not in WITHOUT_DENSE_FEATURES:
        columns.append(DenseFeat("price"))
        features["price"] = rng.random(EXAMPLES)
    if name not in WITHOUT_HISTORY:
        items = SparseFeat("hist_item", ROWS, WIDTH, embedding_name="item")
        columns.append(VarLenSparseFeat(items, HISTORY, length_name="length"))
        features["hist_item"] = rng.integers(1, ROWS, size=(EXAMPLES, HISTORY))
        features["length"] = rng.integers(1, HISTORY + 1, size=EXAMPLES)
    return columns, features
