"""Drop-in embedding layers, optimizers and clipping for PyTorch."""

from rowtensor.lowlevel import join_openmp_team as _join_openmp_team
from rowtensor.lowlevel import publish as _publish
from rowtensor.lowlevel import require as _require

_require("torch", "torch")

from torch import get_num_threads as _get_num_threads  # noqa: E402

# PyTorch's idle threads spin, and would take the cores from a pool of our own.
_join_openmp_team(_get_num_threads)

from . import optim  # noqa: E402
from ._accelerate import accelerate  # noqa: E402
from ._convert import ConversionReport, convert  # noqa: E402
from ._enable import disable, enable  # noqa: E402
from ._gradient.clipping import clip_grad_norm_, clip_grad_value_  # noqa: E402
from ._keyed.layers import KeyedEmbedding, KeyedEmbeddingBag  # noqa: E402
from ._layers import Embedding, EmbeddingBag  # noqa: E402
from ._report import report  # noqa: E402
from ._row_tensors import from_torch, to_torch  # noqa: E402

__all__ = [
    "ConversionReport",
    "Embedding",
    "EmbeddingBag",
    "KeyedEmbedding",
    "KeyedEmbeddingBag",
    "accelerate",
    "clip_grad_norm_",
    "clip_grad_value_",
    "convert",
    "disable",
    "enable",
    "from_torch",
    "optim",
    "report",
    "to_torch",
]

_publish(__name__)
