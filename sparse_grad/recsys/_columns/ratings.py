"""What the numbers of a column show about it being one of ratings."""

from __future__ import annotations

import numpy as np

from .._notices import notify, shown
from .cells import ENOUGH_ROWS, Column


def is_constant(cells: Column) -> bool:
    """Whether enough rows all have the same rating, which then says only that a user met an item."""
    return len(cells.codes) >= ENOUGH_ROWS and bool(np.ptp(cells.parsed) == 0) if len(cells.values) else False


def has_scale(cells: Column) -> bool:
    """Whether most numbers lie within 100 of zero, and not in a heap with a long tail, as counts do."""
    numbers = cells.per_row(cells.parsed, np.nan)
    low, middle, high = np.percentile(numbers[np.isfinite(numbers)], [5, 50, 95])
    is_tailed = len(cells.values) > 12 and middle - low < (high - low) / 5
    return bool(max(-low, high) <= 100 and not is_tailed)


def has_code_of_minus_one(values: np.ndarray) -> bool:
    """Whether -1 stands for "no rating" among these distinct ratings, in ascending order."""
    return len(values) >= 4 and values[0] == -1 and values[1] >= 0 and values[-1] >= 5


def notify_of_odd_ratings(cells: Column, training: bool) -> None:
    """Say if the ratings are constant, or if a few values lie off the scale, as codes for "none" do."""
    if training and is_constant(cells):
        notify(
            f"every rating in column {shown(cells.name)} is {cells.parsed[0]:g}, so there is nothing "
            "to predict; a ranking model such as bpr learns from who met what"
        )
    values = np.unique(cells.parsed[np.isfinite(cells.parsed)])
    if len(values) < 4 or len(cells.codes) < ENOUGH_ROWS:
        return
    gaps = np.diff(values)
    widest = int(gaps.argmax())
    odd, scale = sorted(np.split(values, [widest + 1]), key=len)
    is_far = gaps[widest] > max(3 * np.diff(scale).max(), np.ptp(scale) / 4)
    if is_minus_one := not is_far and has_code_of_minus_one(values):
        odd, scale = values[:1], values[1:]
    if len(odd) <= 3 and len(scale) >= 3 and (is_far or is_minus_one):
        count = cells.counts[np.isin(cells.parsed, odd)].sum()
        notify(
            f"column {shown(cells.name)} holds {' and '.join(f'{value:g}' for value in odd)} in "
            f"{count:,} row(s), off its scale of {scale[0]:g} to {scale[-1]:g}. That is taken as a rating; "
            "if it is a code, remove those rows"
        )
