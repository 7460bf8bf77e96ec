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
    here, level, frame = os.path.dirname(__file__) + os.sep, 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(here):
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


class BadRows:
    """Raises ValueError for a row that can't be read; or with `skip`, counts such rows for one notice."""

    def __init__(self, source: str, skip: bool) -> None:
        self._source, self.skip, self.count = source, skip, 0
        self._first: list[tuple[int, str]] = []

    def add(self, line: int, problem: str) -> None:
        """Give up the row that starts at `line`."""
        if not self.skip:
            raise ValueError(f"{self._source}, line {line}: {problem}")
        self.count += 1
        self._first = sorted([*self._first, (line, problem)])[:5]

    def report(self) -> None:
        """Say how many rows were skipped, and which were the first."""
        if self.count:
            lines = ", ".join(str(line) for line, _ in self._first) + ", ..." * (
                self.count > len(self._first)
            )
            notify(
                f"{self._source}: skipped {self.count:,} row(s) that can't be read, at line {lines}. "
                f"Line {self._first[0][0]}: {self._first[0][1]}"
            )
