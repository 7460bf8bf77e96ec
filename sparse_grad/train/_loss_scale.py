"""Loss scales, which lift small half-precision gradients out of underflow."""

from collections.abc import Mapping
from typing import Any

from rowtensor.lowlevel import as_int
from sparse_grad import _migrations
from sparse_grad.optim._settings import as_number, check_keys, noting_choices, resume_setting

_LARGEST_SCALE = 2.0**127  # the largest power of two in float32
_FACTOR, _WINDOW = 2, 2000


class FixedLossScale:
    """A constant `.scale`, by which the loss is multiplied and the gradients are divided again."""

    def __init__(self, scale: float) -> None:
        self.scale = as_number(scale, "scale", "finite and above 0")

    def update(self, finite: bool) -> None:
        """Take note of whether a step's gradients were finite. A fixed scale does not react."""

    def state_dict(self) -> dict[str, Any]:
        """The scale."""
        return {"scale": self.scale}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave."""
        check_keys(state, self.state_dict(), "FixedLossScale")
        self.scale = as_number(state["scale"], "scale", "finite and above 0")

    def __repr__(self) -> str:
        return f"FixedLossScale({self.scale})"


class DynamicLossScale:
    """A `.scale` that keeps as high as the gradients allow.

    It is divided by `factor` on overflow, never below 1, and multiplied by it after `window` clean steps.
    """

    @noting_choices
    def __init__(self, initial: float = 2**15, factor: float = _FACTOR, window: int = _WINDOW) -> None:
        self.scale = as_number(initial, "initial", "finite and at least 1")
        self.factor = as_number(factor, "factor", "finite and above 1")
        self.window = as_int(window, "window", minimum=1)
        self._clean_steps = 0

    def update(self, finite: bool) -> None:
        """Take note of whether a step's gradients were finite, and adjust the scale."""
        if not finite:
            self.scale, self._clean_steps = max(self.scale / self.factor, 1.0), 0
            return
        self._clean_steps += 1
        if self._clean_steps >= self.window:
            self._clean_steps = 0
            if self.scale * self.factor <= _LARGEST_SCALE:
                self.scale *= self.factor

    def state_dict(self) -> dict[str, Any]:
        """The scale, the number of clean steps towards its next rise, and the settings."""
        settings = {"factor": self.factor, "window": self.window}
        return {"scale": self.scale, "clean_steps": self._clean_steps, **settings}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave. A setting that you chose stays."""
        state = _migrations.with_settings(state, self.state_dict(), "factor", "window")
        check_keys(state, self.state_dict(), "DynamicLossScale")
        saved = DynamicLossScale(factor=state["factor"], window=state["window"])
        self.scale, self._clean_steps = (
            as_number(state["scale"], "scale", "finite and at least 1"),
            as_int(state["clean_steps"], "clean_steps", minimum=0),
        )
        resume_setting(self, "factor", _FACTOR, saved.factor)
        resume_setting(self, "window", _WINDOW, saved.window)

    def __repr__(self) -> str:
        return f"DynamicLossScale({self.scale}, factor={self.factor}, window={self.window})"
