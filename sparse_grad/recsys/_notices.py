"""How the package tells a user about their data."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Iterable


class DataWarning(UserWarning):
    """Something was assumed about the data, or a part of it could not be used as it is."""


def notify(message: str) -> None:
    """Issue a DataWarning that points at the first caller outside this package."""
    here, level, frame = os.path.dirname(__file__), 1, inspect.currentframe()
    while frame is not None and os.path.dirname(frame.f_code.co_filename) == here:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DataWarning, stacklevel=level)


def option(name: str) -> str:
    """A setting as both the command line and Python spell it."""
    return f"--{name} ({name}= in Python)"


def shown(value: object, limit: int = 60) -> str:
    """A cell or a name, quoted and short enough for a message."""
    text = str(value)
    return repr(text if len(text) <= limit else text[:limit] + "...")


def listed(names: Iterable[object], limit: int = 12) -> str:
    """Some names, for a message."""
    quoted = [shown(name) for name in names]
    return ", ".join(quoted[:limit]) + (f" and {len(quoted) - limit} more" if len(quoted) > limit else "")
