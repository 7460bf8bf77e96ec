"""How large a file's parts may be. Below these limits, time and memory are linear in its size."""

from __future__ import annotations

LINE_LENGTH = 1 << 24
"""The most characters in a line, and bytes in a row of several lines."""

COLUMNS = 20_000
"""The most columns of a table."""

CELL_BYTES = 5
"""What the shortest cell takes in memory."""

_EXPANSION = 300  # tables of ids and numbers pack far less well than this
_ALWAYS_ALLOWED = 1 << 28


def check_columns(count: int, place: str) -> None:
    """Raise if a table has too many columns."""
    if count > COLUMNS:
        raise ValueError(f"{place}: more columns than the limit of {COLUMNS:,}")


def check_expansion(stored: int, expanded: int, source: str) -> None:
    """Raise if `stored` bytes of a file stand for too many, by compression or by leaving cells out."""
    if expanded > max(_ALWAYS_ALLOWED, _EXPANSION * stored):
        raise ValueError(
            f"{source} expands from {stored:,} bytes to {expanded:,} or more; above "
            f"{_ALWAYS_ALLOWED >> 20} MiB the limit of expansion is {_EXPANSION} times"
        )
