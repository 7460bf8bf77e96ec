"""The warning that the NumPy tape and the PyTorch drop-ins share."""

import os
import sys
import warnings

WARNED_BYTES = 64 << 20
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_PACKAGES = tuple(os.path.join(_ROOT, name, "") for name in ("rowtensor", "sparse_grad"))


class DensifyWarning(UserWarning):
    """A sparse gradient of 64 MiB or more costs as a dense one. Filter it as an error for a strict mode."""


def warn(message: str) -> None:
    """Blame the user's line: Python shows a warning once for each line that it is attributed to."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DensifyWarning, stacklevel=level)
