"""Recommender models that train on users' own files. Needs the `recsys` extra."""

from rowtensor.lowlevel import publish as _publish

from . import _extra  # noqa: F401  (first, to name the extra before an import fails)
from ._columns.dataset import Dataset
from ._columns.schema import Schema
from ._columns.table import Table
from ._columns.titles import Titles
from ._io.reader import TableReader, read_batches, read_table
from ._metrics import auc, log_loss, ndcg_at_k, recall_at_k, rmse
from ._models.als import ALS
from ._models.base import Model
from ._models.bpr import BPR
from ._models.choice import choose_model
from ._models.dlrm import DLRM
from ._models.fm import FactorizationMachine
from ._models.mf import MatrixFactorization
from ._models.running_scores import RunningScores
from ._models.scores import Assessment
from ._models.training import DivergedError
from ._models.two_tower import TwoTower
from ._notices import DataWarning
from ._top_k import top_k

__all__ = [
    "ALS",
    "BPR",
    "DLRM",
    "Assessment",
    "DataWarning",
    "Dataset",
    "DivergedError",
    "FactorizationMachine",
    "MatrixFactorization",
    "Model",
    "RunningScores",
    "Schema",
    "Table",
    "TableReader",
    "Titles",
    "TwoTower",
    "auc",
    "choose_model",
    "log_loss",
    "ndcg_at_k",
    "read_batches",
    "read_table",
    "recall_at_k",
    "rmse",
    "top_k",
]

_publish(__name__)
_publish(f"{__name__}._columns")  # pickles name its files
