"""Drop-in embedding layers, optimizers and clipping for PyTorch on the CPU."""

from rowtensor._extras import require as _require
from rowtensor._threads import join_openmp_team as _join_openmp_team

_require("torch", "torch")
# PyTorch's idle threads spin, and would take the cores from a pool of our own.
_join_openmp_team()

from . import optim  # noqa: E402
from ._clip import clip_grad_norm_, clip_grad_value_  # noqa: E402
from ._convert import ConversionReport, convert  # noqa: E402
from ._layers import Embedding, EmbeddingBag  # noqa: E402
from ._sparse import from_torch, to_torch  # noqa: E402

__all__ = [
    "ConversionReport",
    "Embedding",
    "EmbeddingBag",
    "clip_grad_norm_",
    "clip_grad_value_",
    "convert",
    "from_torch",
    "optim",
    "to_torch",
]
