"""Skip the steps whose gradient is far larger than usual."""

import math
from collections.abc import Mapping
from typing import Any

from rowtensor.lowlevel import as_int
from sparse_grad import _migrations
from sparse_grad.optim._settings import as_number, check_keys, noting_choices, resume_setting

_SETTINGS = ("ratio", "decay", "patience")


class SpikeGuard:
    """As a TrainStep's `guard`, skips a step whose gradient norm is over `ratio` times its running level.

    `.level` starts at the first norm above 0, and then follows the accepted norms as an exponential average
    with weight `decay` on the past. After `patience` spikes in a row, the next one is accepted as the new
    level, so that a lasting change can't stop the training.
    """

    @noting_choices
    def __init__(self, ratio: float = 10.0, *, decay: float = 0.9, patience: int = 10) -> None:
        self.ratio = as_number(ratio, "ratio", "finite and above 1")
        self.decay = as_number(decay, "decay", "in [0, 1)")
        self.patience = as_int(patience, "patience", minimum=1)
        self.level = 0.0
        self._spikes_in_a_row = 0

    def rejects(self, norm: float) -> bool:
        """Whether a step with this gradient norm is to be skipped. Asking changes nothing."""
        return not math.isfinite(norm) or (self._jumps(norm) and self._spikes_in_a_row < self.patience)

    def update(self, norm: float) -> None:
        """Take note of the gradient norm of a step, skipped or not."""
        if not 0 < norm < math.inf:  # says nothing about the usual size
            return
        if self.rejects(norm):
            self._spikes_in_a_row += 1
            return
        restart = not self.level or self._jumps(norm)
        self.level = float(norm if restart else self.decay * self.level + (1 - self.decay) * norm)
        self._spikes_in_a_row = 0

    def state_dict(self) -> dict[str, Any]:
        """The level, the length of the present run of spikes, and the settings."""
        settings = {name: getattr(self, name) for name in _SETTINGS}
        return {"level": self.level, "spikes_in_a_row": self._spikes_in_a_row, **settings}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave. A setting that you chose stays."""
        state = _migrations.with_settings(state, self.state_dict(), *_SETTINGS)
        check_keys(state, self.state_dict(), "SpikeGuard")
        saved, default = SpikeGuard(**{name: state[name] for name in _SETTINGS}), SpikeGuard()
        self.level, self._spikes_in_a_row = (
            as_number(state["level"], "level"),
            as_int(state["spikes_in_a_row"], "spikes_in_a_row", minimum=0),
        )
        for name in _SETTINGS:
            resume_setting(self, name, getattr(default, name), getattr(saved, name))

    def __repr__(self) -> str:
        return f"SpikeGuard({self.ratio}, decay={self.decay}, patience={self.patience})"

    def _jumps(self, norm: float) -> bool:
        return 0 < self.ratio * self.level < norm
