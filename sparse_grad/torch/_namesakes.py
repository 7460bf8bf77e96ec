"""The optimizers of `torch.optim` that the engine can step, and how each keeps the state of a parameter."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from rowtensor.lowlevel import rules

from ._backend import TABLE_DTYPES, backend_for

State = dict[str, Any]
_COMPLEX_DTYPES = (torch.complex64, torch.complex128)
# A fused optimizer keeps its counts on the device. These are the version and the value that we gave each.
_written_counts = WeakIdKeyDictionary()


class Namesake(NamedTuple):
    """One of rowtensor's algorithms, with its state laid out as `stock` would, so that either can go on."""

    stock: type[Optimizer]
    algorithm: rules.Algorithm
    step_type: type | None = Tensor  # of `state["step"]`, if there is one
    is_lazy: bool = False  # only the elements that a sparse gradient lists ever move

    def can_update(self, parameter: Tensor) -> bool:
        dtype = parameter.dtype
        is_known = dtype in TABLE_DTYPES or (dtype in _COMPLEX_DTYPES and not self.algorithm.row_wise)
        return is_known and parameter.layout is torch.strided

    def gains_from_fusing(self, group: Mapping[str, Any]) -> bool:
        """Whether the stock step makes several passes, and its fused kernel takes these options."""
        if self.algorithm is rules.SGD and not (group["momentum"] or group["weight_decay"]):
            return False
        return not any(isinstance(option, Tensor) for option in (group["lr"], *group.get("betas", ())))

    def dense_passes(self, group: Mapping[str, Any]) -> int:
        """Roughly how often a stock step reads or writes as many numbers as a table has."""
        n_states = 2 if self.algorithm is rules.ADAM else bool(group.get("momentum")) + ("eps" in group)
        passes = 4 + 2 * n_states  # The gradient, the weights and each state are written and read.
        if group.get("fused") or not n_states:
            return passes
        return 9 if self.algorithm is rules.SGD else 2 * passes  # Each operation has its own.

    def steps_taken(self, state: State) -> int:
        if self.step_type is None:  # Only SGD's first step differs, and PyTorch too knows it by the buffer.
            return 0 if state.get("momentum_buffer") is None else 1
        count = state.get("step", 0)
        if isinstance(count, Tensor) and not count.is_cpu and count in _written_counts:
            version, value = _written_counts[count]
            return value if version == count._version else int(count)
        return int(count)

    def count_step(self, state: State, step: int, parameter: Tensor, group: Mapping[str, Any]) -> None:
        if self.step_type is int:
            state["step"] = step
        elif self.step_type is not None:
            if "step" not in state:
                state["step"] = _new_count(parameter, group)
            if not (count := state["step"].fill_(step)).is_cpu and not count.is_inference():
                _written_counts[count] = count._version, step

    def state_shape(self, parameter: Tensor) -> tuple[int, ...]:
        return tuple(parameter.shape[:1] if self.algorithm.row_wise else parameter.shape)

    @torch.inference_mode(False)  # Such a tensor could not be guarded.
    def new_state(
        self, key: str, parameter: Tensor, defaults: Mapping[str, Any], shape: tuple[int, ...] | None = None
    ) -> Tensor:
        """A tensor at its initial value, for which PyTorch reads the `defaults` and not the group."""
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        shape = self.state_shape(parameter) if shape is None else shape
        tensor = backend_for(parameter).zeros(shape, dtype, parameter.device)
        if value := self.algorithm.initial(defaults).get(key):
            tensor.fill_(complex(value, value) if dtype.is_complex else value)
        if self.algorithm.row_wise or parameter.is_contiguous():
            return tensor
        # PyTorch's fused optimizers take for granted that a loaded state is laid out like its parameter.
        return tensor.as_strided(shape, torch.empty_like(parameter, device="meta").stride())


@torch.inference_mode(False)
def _new_count(parameter: Tensor, group: Mapping[str, Any]) -> Tensor:
    """Where PyTorch would keep it."""
    if group.get("fused") and not parameter.is_cpu:
        return torch.empty((), dtype=torch.float32, device=parameter.device)
    return torch.empty((), dtype=torch.promote_types(torch.get_default_dtype(), torch.float32), device="cpu")


SGD = Namesake(torch.optim.SGD, rules.SGD, step_type=None)
ADAGRAD = Namesake(torch.optim.Adagrad, rules.ADAGRAD)
ROW_WISE_ADAGRAD = Namesake(torch.optim.Adagrad, rules.ROW_WISE_ADAGRAD)
ADAM = Namesake(torch.optim.Adam, rules.ADAM)  # AdamW inherits its step, and differs by an option
SPARSE_ADAM = Namesake(torch.optim.SparseAdam, rules.SPARSE_ADAM, step_type=int, is_lazy=True)
RMSPROP = Namesake(torch.optim.RMSprop, rules.RMSPROP)


def namesake_of(optimizer: Optimizer) -> Namesake | None:
    """The stock optimizer for dense gradients whose step this one has, unless anyone has patched that."""
    for known in SGD, ADAGRAD, ADAM, RMSPROP:
        if isinstance(optimizer, known.stock):
            module, kind = known.stock.__module__, type(optimizer)
            functional = getattr(sys.modules[module], module.rpartition(".")[2], None)  # as `adam.adam`
            parts = kind.step, getattr(kind, "_init_group", None), functional
            return known if all(_is_defined_in(module, part) for part in parts) else None
    return None


def _is_defined_in(module: str, function: Any) -> bool:
    """Only PyTorch may have wrapped it. A function's globals tell, as `functools.wraps` doesn't copy them."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    if hasattr(function, "__wrapped__"):
        return home.startswith("torch.") and _is_defined_in(module, function.__wrapped__)
    return home == module
