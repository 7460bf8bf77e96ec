"""Loss functions.

Each takes `weights`, one for each example, which line up with the leading axes of the losses, and a
`reduction`: ``"mean"`` of the weighted losses, ``"sum"`` or ``"none"``. Targets and weights are cast to the
precision of the predictions; half-precision predictions give a float32 loss.
"""

from rowtensor.lowlevel import publish as _publish

from ._classification import binary_cross_entropy, focal, softmax_cross_entropy
from ._pairwise import bpr, cosine_embedding, mse

__all__ = ["binary_cross_entropy", "bpr", "cosine_embedding", "focal", "mse", "softmax_cross_entropy"]

_publish(__name__)
