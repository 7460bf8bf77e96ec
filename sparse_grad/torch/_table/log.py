"""What a table's recent steps have cost, and why. `report` reads it."""

import warnings
import weakref

from torch import Tensor, nn

from rowtensor.lowlevel import DensifyWarning, dense_cost

from .. import _ddp
from .._gradient.dense_face import RowGradient, listed_rows

_FIRST_STEP = "it has taken only the step at which it was found"


class StepLog:
    """A *reason* says why steps pass over the whole table, and is None if they don't. It is only for show."""

    def __init__(self, name: str | None = None, is_table: bool = False) -> None:
        self.name = name  # in the model that `accelerate` was given
        self.is_table = is_table  # it is in an embedding layer, or has been looked up
        self.refusal: str | None = None  # why `accelerate` left it unguarded
        self.is_resting = False  # it is unguarded for a while, as its steps were dense anyway
        self.whole_steps = 0  # how many in a row were dense, with a use of the whole table
        self._reason: str | None = "it has had no gradient yet"  # at the last step
        self._sweep_reason: str | None = None  # at the last step whose gradient listed rows
        self._whole_use: str | None = None  # the last function that was differentiated over all of it
        self._is_used_whole = False  # since the last step
        self._passes = 0  # a bit for each of the last steps, and the next: whether a pass came before it
        self._sweeper: weakref.ref[object] | None = None
        self._has_warned = self._is_late = False
        self.released_at: int | None = None  # the table's version when `enable` let go of it

    def note_place(self, name: str, is_embedding: bool) -> None:
        self.name, self.is_table = self.name or name, self.is_table or is_embedding

    def note_sparse_layer(self) -> None:
        self._reason = None

    def note_refusal(self, weight: Tensor, reason: str, warns: bool) -> None:
        if warns and self.refusal is None:
            _warn_if_large(weight, self.name, reason)
        self.refusal = reason

    def note_guard(self) -> None:
        self.is_resting, self.refusal, self.released_at = False, None, None

    def note_late_start(self) -> None:
        """It may have had its gradient before it was guarded."""
        self._is_late = True

    def note_release(self, tensor: Tensor, reason: str | None) -> None:
        if isinstance(tensor, nn.Parameter):
            self.refusal, self.released_at = reason, tensor._version

    @property
    def last_reason(self) -> str | None:
        """What can be said without the table."""
        return self.refusal or self._reason

    def note_sweep(self, optimizer: object | None) -> None:
        """Note the optimizer whose last step swept it for want of `deferred` or `lazy`, or that none did."""
        self._sweeper = None if optimizer is None else weakref.ref(optimizer)

    @property
    def is_swept(self) -> bool:
        return self._sweeper is not None and self._sweeper() is not None

    def note_whole_use(self, use: str) -> None:
        self._whole_use, self._is_used_whole = use, True

    def note_pass(self) -> None:
        """All rows had to catch up, or were given new values."""
        self._passes |= 1

    def note_update(self, exposure: str | None) -> None:
        """Note an update whose gradient listed rows, and what made it a sweep all the same."""
        recent, self._passes = self._passes, self._passes << 1 & 0xFF
        if exposure is None and (recent & 3 == 3 or recent.bit_count() >= 4):
            exposure = "all of it is read or replaced between steps, as by `.data` or `state_dict()`"
        self._reason = self._sweep_reason = exposure

    def note_step(self, weight: Tensor) -> None:
        """Note what became of the gradient, which the user is about to drop."""
        is_late, self._is_late = self._is_late, False
        if is_late and type(weight.grad) is Tensor and not self._is_used_whole:
            self._reason = _FIRST_STEP
            return
        self._reason = reason = self.reason(weight)
        if reason is not None and self.is_table and not self._has_warned:
            self._has_warned = True
            _warn_if_large(weight, self.name, reason)
        self.whole_steps = self.whole_steps + 1 if self._is_used_whole and reason is not None else 0
        if not self._blames_whole_use(weight.grad):
            self._whole_use = None
        self._is_used_whole = False

    def reason(self, weight: Tensor) -> str | None:
        """That of the present gradient, or else of the last step."""
        gradient = weight.grad
        if gradient is None or self.is_resting:
            return self._reason
        if listed_rows(gradient) or gradient.is_sparse:
            return self._sweep_reason
        if _ddp.may_hold(weight):
            return "DistributedDataParallel averages its whole gradient"
        if self._blames_whole_use(gradient):
            return f"it is used whole, in {self._whole_use}"
        if not isinstance(gradient, RowGradient):
            return "its gradient was assigned, or came from captured code"
        if gradient.content.cause is None:
            return "the rows of its gradient that were not looked up are no longer zero"
        return f"its whole gradient was needed by {gradient.content.cause}"

    def _blames_whole_use(self, gradient: Tensor | None) -> bool:
        """A plain gradient with no use since the last step is taken to be that step's."""
        if gradient is None or gradient.is_sparse or listed_rows(gradient):
            return False
        return self._is_used_whole or (self._whole_use is not None and not isinstance(gradient, RowGradient))


def _warn_if_large(weight: Tensor, name: str | None, reason: str) -> None:
    if weight.numel() * weight.element_size() >= dense_cost.WARNED_BYTES:
        warnings.warn(f"every step passes over the whole of {name}: {reason}", DensifyWarning, stacklevel=2)
