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
        self._node = (0, param.shape, dtypes.accumulator(param.dtype))
        self._sum: Sum | None = None
        self._empty: RowTensor | None = None

    def add(self, grad: Any) -> None:
        if type(grad) is RowTensor and not len(grad.indices):
            self._empty = grad  # added to a dense sum, it would count as being made dense
            return
        if self._sum is None:
            self._sum = Sum(self._node, _MIN_BYTES_TO_COALESCE)
        if type(grad) is RowTensor:
            self._sum.add_sparse(grad)
        else:
            self._sum.add(grad, self._node, "TrainStep")

    def result(self) -> Any:
        """The sum, or None if nothing was added."""
        return self._empty if self._sum is None else self._sum.total()
