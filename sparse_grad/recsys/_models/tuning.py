"""Choosing settings by trials on the validation rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

Ladders: TypeAlias = dict[str, Sequence[Any]]
"""For attributes of a model, the values to try in turn while they gain. The first stands without trials."""

_LEAST_GAIN = 0.003  # less is noise
_LONGEST_STEP = 4


class UsualInt(int):
    """A default that the data may overrule, unlike the same number from the user."""


class UsualFloat(float):
    """As `UsualInt`."""


def is_usual(setting: object) -> bool:
    """Whether a setting was left to the data."""
    return isinstance(setting, UsualInt | UsualFloat)


def climb(quality: Callable[[tuple[int, ...]], float], free: Sequence[bool], trials: int) -> tuple[int, ...]:
    """The best point of a grid that `trials` calls of `quality` find, from the origin along the `free` axes.

    Steps grow while they gain, so a far point takes few trials.
    """
    best = (0,) * len(free)
    tried = {best: quality(best)}

    def gains(axis: int, step: int) -> bool:
        nonlocal best
        point = (*best[:axis], best[axis] + step, *best[axis + 1 :])
        if point in tried or len(tried) >= trials:
            return False
        tried[point] = quality(point)
        if is_better := tried[point] > tried[best] + _LEAST_GAIN * abs(tried[best]):
            best = point
        return is_better

    before = None
    while best != before:
        before = best
        for axis in (axis for axis, is_free in enumerate(free) if is_free):
            for step in (1, -1):
                while gains(axis, step):
                    step = max(min(2 * step, _LONGEST_STEP), -_LONGEST_STEP)
                if abs(step) > 1:
                    break
    return best
