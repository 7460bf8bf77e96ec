"""The sum of one Parameter's gradients over the micro-batches of a step."""

from typing import Any

from rowtensor import RowTensor
from rowtensor.lowlevel import accumulator
from sparse_grad.autodiff import Parameter
from sparse_grad.autodiff._accumulate import Sum

_MIN_BYTES_TO_COALESCE = 32 << 20


class Total:
    """Adds arrays and RowTensors of float32 or wider. The sum is sparse if all the terms are."""

    def __init__(self, param: Parameter) -> None:
        self._node = (0, param.shape, accumulator(param.dtype))
        self._sum: Sum | None = None
        self._empty: RowTensor | None = None
        self._waiting_bytes, self._limit = 0, _MIN_BYTES_TO_COALESCE

    def add(self, grad: Any) -> None:
        if isinstance(grad, RowTensor) and not len(grad.indices):
            self._empty = grad  # added to a dense sum, it would count as being made dense
            return
        if self._sum is None:
            self._sum = Sum(self._node)
        if isinstance(grad, RowTensor):
            if self._waiting_bytes > self._limit:
                self._coalesce(self._sum)
            self._waiting_bytes += grad.nbytes
            self._sum.sparse.append(grad)  # that of a keyed table may be longer than the others
        else:
            self._sum.add(grad, "TrainStep")

    def result(self) -> Any:
        """The sum, or None if nothing was added."""
        return self._empty if self._sum is None else self._sum.total()

    def _coalesce(self, pending: Sum) -> None:
        """Keep memory in step with the distinct rows, however many micro-batches repeat them."""
        sparse = Sum(self._node)
        sparse.sparse = pending.sparse
        merged = sparse.total().coalesce()
        pending.sparse = [merged]
        self._waiting_bytes, self._limit = merged.nbytes, max(self._limit, 2 * merged.nbytes)
