"""Recommender models that train on users' own files. Needs the `recsys` extra."""

from . import _extra  # noqa: F401  (first, to name the extra before an import fails)
from ._bpr import BPR
from ._dlrm import DLRM
from ._fm import FactorizationMachine
from ._metrics import auc, log_loss, ndcg_at_k, recall_at_k, rmse
from ._mf import MatrixFactorization
from ._model import Model
from ._notices import DataWarning
from ._reader import read_table
from ._top_k import top_k

__all__ = [
    "BPR",
    "DLRM",
    "DataWarning",
    "FactorizationMachine",
    "MatrixFactorization",
    "Model",
    "auc",
    "log_loss",
    "ndcg_at_k",
    "read_table",
    "recall_at_k",
    "rmse",
    "top_k",
]
