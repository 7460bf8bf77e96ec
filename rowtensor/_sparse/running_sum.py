"""The sum of sparse gradients that arrive one by one."""

from __future__ import annotations

import math
from operator import attrgetter
from typing import Any

import numpy as np

from .._base.dtypes import accumulator


class RunningSum:
    """Terms wait, and are joined once, so the cost is linear. Unlike `+`, it borrows their values.

    They have one shape, or are gradients of one keyed table. Once they take `coalesce_from` bytes, duplicates
    are summed, so that memory follows the distinct rows however many terms repeat them.
    """

    __slots__ = ("_limit", "_nbytes", "_terms")

    def __init__(self, coalesce_from: float = math.inf) -> None:
        self._terms: list[Any] = []
        self._nbytes, self._limit = 0, coalesce_from

    def add(self, term: Any) -> None:
        if self._limit < math.inf:
            if self._nbytes > self._limit:
                merged = self.total().coalesce()
                self._terms, self._nbytes = [merged], merged.nbytes
                self._limit = max(self._limit, 2 * self._nbytes)
            self._nbytes += term.nbytes
        self._terms.append(term)

    def total(self) -> Any:
        """The sum of at least one term. It may be that term. Mixed dtypes add up in float32 or wider."""
        terms = self._terms
        if len(terms) == 1:
            return terms[0]
        if len(dtypes := {term.dtype for term in terms}) > 1:
            common = np.result_type(*map(accumulator, dtypes))
            terms = [term if term.dtype == common else term.astype(common) for term in terms]
        # Traced values take precedence over rows, and rows over elements.
        return max(terms, key=attrgetter("_sum_priority"))._sum_of(terms)
