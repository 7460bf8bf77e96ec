"""The sum of one Parameter's gradients over the micro-batches of a step."""

from typing import Any

from rowtensor import RowTensor
from rowtensor.lowlevel import dtypes
from sparse_grad.autodiff import Parameter
from sparse_grad.autodiff._accumulate import Sum

_MIN_BYTES_TO_COALESCE = 32 << 20


class Total:
    """Adds arrays and RowTensors of float32 or wider. The sum is sparse if all the terms are."""

    def __init__(self, param: Parameter) -> None:
        self._sum = Sum((0, param.shape, dtypes.accumulator(param.dtype)), _MIN_BYTES_TO_COALESCE)
        self._empty: RowTensor | None = None
        self._has_terms = False

    def add(self, grad: Any) -> None:
        if isinstance(grad, RowTensor) and not len(grad.indices):
            self._empty = grad  # added to a dense sum, it would count as being made dense
        else:
            self._sum.add(grad, (0, grad.shape, grad.dtype), "TrainStep")
            self._has_terms = True

    def result(self) -> Any:
        """The sum, or None if nothing was added."""
        return self._sum.total() if self._has_terms else self._empty
