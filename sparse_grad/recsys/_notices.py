"""How the package tells a user about their data."""

from __future__ import annotations

import inspect
import math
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


class OneNotice:
    """Notifies of the first case only, since each batch of a long file may have another."""

    _is_given = False

    def __call__(self, message: str) -> None:
        if not self._is_given:
            self._is_given = True
            notify(message)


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
    """The rows that can't be read. With `skip` they are counted for one notice.

    Otherwise the first of them is the `end` of the file. A reader's checks don't find faults in the order of
    their lines, and the rows before a fault are still wanted, so its error waits for `check`.
    """

    def __init__(self, source: str, skip: bool) -> None:
        self._source, self.skip, self.count = source, skip, 0
        self._first: list[tuple[int, str]] = []
        self.end, self._problem = math.inf, ""

    def stop(self, line: int, problem: str) -> None:
        """End the file before `line`, for a fault that can't be skipped."""
        if line < self.end:
            self.end, self._problem = line, problem

    def check(self, line: float = math.inf) -> None:
        """Raise ValueError if the file ends at `line` or before."""
        if self._problem and self.end <= line:
            raise ValueError(f"{self._source}, line {self.end}: {self._problem}") from None

    def add(self, line: int, problem: str) -> None:
        """Give up the row that starts at `line`."""
        if not self.skip:
            self.stop(line, problem)
            return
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
