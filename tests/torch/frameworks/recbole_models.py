"""RecBole's models in its `Trainer`, with a validation and a checkpoint after each of two epochs."""

import contextlib
import importlib
from pathlib import Path
from unittest import mock

import numpy as np
import recbole
import torch
import yaml
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.data.dataset import Dataset
from recbole.utils import ModelType, get_model, get_trainer, init_seed

from tests.torch.frameworks import float64

# This import switches on anomaly detection for the whole process. `train` gives it to the models that get it
# in a user's program, which are those that RecBole finds in this package or a later one.
with torch.autograd.set_detect_anomaly(False):
    importlib.import_module("recbole.model.sequential_recommender")
WITH_ANOMALY_DETECTION = ModelType.SEQUENTIAL, ModelType.KNOWLEDGE

USERS, ITEMS, ENTITIES = 64, 150, 200
HISTORY = 5  # items for each user

_FOLDER = Path(recbole.__file__).parent
_MODULES = {path.stem for path in _FOLDER.glob("model/*_recommender/*.py") if "exlib" not in path.parent.name}
MODELS = sorted(path.stem for path in _FOLDER.glob("properties/model/*") if path.stem.lower() in _MODULES)

SETTINGS = {
    "data_path": ".",
    "use_gpu": False,
    "epochs": 2,
    "pretrain_epochs": 2,
    "train_batch_size": 16,
    "mlp_hidden_size": [16, 16],
    "MAX_ITEM_LIST_LENGTH": 6,
    "load_col": {
        "inter": ["user_id", "item_id", "rating", "timestamp"],
        "user": ["user_id", "age"],
        "item": ["item_id", "class"],
        "kg": ["head_id", "relation_id", "tail_id"],
        "link": ["item_id", "entity_id"],
        "ent": ["ent_id", "ent_emb"],
        "rel": ["rel_id", "rel_emb"],
    },
}
_IN_ORDER = {"order": "TO", "split": {"LS": "valid_and_test"}}
_WITH_PRETRAINED_ENTITIES = {
    "additional_feat_suffix": ["ent", "rel"],
    "alias_of_entity_id": ["ent_id"],
    "alias_of_relation_id": ["rel_id"],
    "eval_args": _IN_ORDER,
    "preload_weight": {"ent_id": "ent_emb", "rel_id": "rel_emb"},
}
_FEW_CANDIDATES = {"eval_args": {"mode": "uni10"}}  # for models that are slow to score all items
OWN_SETTINGS = {
    "BERT4Rec": {"mask_ratio": 0.9},  # a batch with nothing masked has no loss
    "ConvNCF": _FEW_CANDIDATES,
    "DIEN": {"eval_args": _IN_ORDER | {"mode": "uni10"}},
    "DIN": {"eval_args": _IN_ORDER | {"mode": "uni10"}},
    "NNCF": _FEW_CANDIDATES,
    "RippleNet": _FEW_CANDIDATES | {"n_memory": 4, "embedding_size": 8},
    "S3Rec": {"hidden_size": 16, "inner_size": 16},
    "GRU4RecKG": _WITH_PRETRAINED_ENTITIES,
    "KSR": _WITH_PRETRAINED_ENTITIES,
    "NCL": {"num_clusters": 4, "warm_up_step": 1},
}


def defaults(name):
    return yaml.safe_load((_FOLDER / f"properties/model/{name}.yaml").read_text()) or {}


# Most sequential models take a softmax over all items by default, so that no row lags.
_WITH_SOFTMAX = {name for name in MODELS if defaults(name).get("loss_type") == "CE"}
_WITH_SOFTMAX_ONLY = {"CORE", "GRU4RecCPR", "SASRecCPR"}
VARIANTS = {"with BPR loss": (sorted(_WITH_SOFTMAX - _WITH_SOFTMAX_ONLY), {"loss_type": "BPR"})}


@contextlib.contextmanager
def older_libraries():
    """RecBole uses what NumPy 2, SciPy 1.13 and pandas 3 have dropped."""
    fill_sequences = Dataset._fill_nan

    def fill_nan(dataset):
        fill_sequences(dataset)
        for name in dataset.feat_name_list:
            getattr(dataset, name).fillna(0, inplace=True)

    def aggregate(series, function):
        return series.map(len) if function is len else function(series.tolist())

    def update(matrix, entries):
        for index, value in entries.items():
            matrix[index] = value

    with (
        mock.patch.object(Config, "compatibility_settings"),
        mock.patch.object(Dataset, "_fill_nan", fill_nan),
        mock.patch("numpy.float", float, create=True),
        mock.patch("pandas.Series.agg", aggregate),
        mock.patch("scipy.sparse.dok_matrix._update", update, create=True),
    ):
        yield


@older_libraries()
@float64.for_float()
@float64.in_module("recbole.model.sequential_recommender.fearec")
@mock.patch("sys.argv", ["recbole"])  # it reads settings from there
@mock.patch.dict("os.environ")  # and hides the GPUs
def train(name, **settings):
    write_data(Path("small"))
    config = configure(name, SETTINGS | OWN_SETTINGS.get(name, {}) | settings)
    init_seed(0, reproducibility=True)
    training, validation, _ = data_preparation(config, create_dataset(config))
    model = get_model(name)(config, training._dataset).double()
    trainer = get_trainer(config["MODEL_TYPE"], name)(config, model)
    collector = trainer.eval_collector
    with (
        torch.autograd.set_detect_anomaly(model.type in WITH_ANOMALY_DETECTION),
        mock.patch.object(collector, "eval_batch_collect", wraps=collector.eval_batch_collect) as collect,
    ):
        trainer.fit(training, validation, verbose=False)
    trainer.tensorboard.close()
    scores = [call.args[0].flatten() for call in collect.call_args_list]
    return model, {"losses": list(trainer.train_loss_dict.values()), "scores": scores}


def configure(name, settings):
    if (defaults(name) | settings).get("loss_type") == "CE":
        settings["train_neg_sample_args"] = None
    if get_model(name).type is ModelType.CONTEXT:
        settings["threshold"] = {"rating": 4}
    return Config(name, "small", config_dict=settings)


def write_data(folder):
    rng = np.random.default_rng(0)

    def write(suffix, header, rows):
        lines = ["\t".join(map(str, row)) for row in (header.split(), *rows)]
        (folder / f"{folder.name}.{suffix}").write_text("\n".join(lines))

    def words(values):
        return " ".join(map(str, values))

    folder.mkdir()
    met = [(user, item) for user in range(USERS) for item in rng.choice(ITEMS, HISTORY, replace=False)]
    ratings = [(*pair, rng.integers(1, 6), time) for time, pair in enumerate(met)]
    write("inter", "user_id:token item_id:token rating:float timestamp:float", ratings)
    write("user", "user_id:token age:token", enumerate(rng.integers(60, size=USERS)))
    write("item", "item_id:token class:token_seq", enumerate(map(words, rng.integers(90, size=(ITEMS, 2)))))
    write("link", "item_id:token entity_id:token", [(item, f"e{item}") for item in range(ITEMS)])
    facts = [(f"e{head}", f"r{head % 8}", f"e{tail}") for head, tail in enumerate(rng.permutation(ENTITIES))]
    write("kg", "head_id:token relation_id:token tail_id:token", facts)
    for kind, count in ("ent", ENTITIES), ("rel", 8):
        vectors = [(f"{kind[0]}{row}", words(rng.normal(0, 0.1, 64).round(3))) for row in range(count)]
        write(kind, f"{kind}_id:token {kind}_emb:float_seq", vectors)
