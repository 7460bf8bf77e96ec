"""Clipping, loss scaling, whole training steps and checkpoints. All keep sparse gradients sparse."""

from rowtensor.lowlevel import publish as _publish

from ._checkpoint import load, save
from ._clip import all_finite, clip_by_global_norm, clip_by_value
from ._format import CheckpointError
from ._guard import SpikeGuard
from ._loss_scale import DynamicLossScale, FixedLossScale
from ._reducer import Reducer
from ._step import StepResult, TrainStep

__all__ = [
    "CheckpointError",
    "DynamicLossScale",
    "FixedLossScale",
    "Reducer",
    "SpikeGuard",
    "StepResult",
    "TrainStep",
    "all_finite",
    "clip_by_global_norm",
    "clip_by_value",
    "load",
    "save",
]

_publish(__name__)
