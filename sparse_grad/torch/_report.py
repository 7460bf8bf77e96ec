"""Which of a model's tables get sparse gradients, and why the others don't."""

import warnings
import weakref

from torch import Tensor, nn

from rowtensor.lowlevel import DensifyWarning, dense_cost

from ._guarded import released
from ._internals import is_distributed, is_held
from ._ledger import SPARSE, Ledger, ledger_of
from ._row_gradient import RowGradient
from .optim._base import is_swept

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_obstacles: "weakref.WeakKeyDictionary[nn.Module, str]" = weakref.WeakKeyDictionary()


class Report(dict[str, str]):
    """A dict that prints as a table."""

    def __str__(self) -> str:
        width = max(map(len, self), default=0)
        lines = (f"{name:{width}}  {'' if why == SPARSE else 'dense: '}{why}" for name, why in self.items())
        return "\n".join(lines) or "the model has no tables"


def report(model: nn.Module) -> dict[str, str]:
    """Map the name of each table to "sparse", or to the reason why steps pass over all of it. Print it.

    The tables are the weights of embedding layers, and the other Parameters that `accelerate` saw looked up.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    result, listed = Report(), set()
    for prefix, layer in model.named_modules():
        if isinstance(layer, EMBEDDINGS):
            weight = dict(layer.named_parameters(recurse=False)).get("weight")
            listed.add(weight)
            result[f"{prefix}.weight" if prefix else "weight"] = _layer_status(layer, weight)
    for name, parameter in model.named_parameters():
        if parameter not in listed and (ledger := _any_ledger(parameter)) and ledger.is_table:
            result[name] = _status(parameter, ledger)
    return result


def note_obstacle(layer: nn.Module, name: str, obstacle: str) -> None:
    """Remember why `accelerate` left the weight of an embedding layer as it was."""
    weight = layer.get_parameter("weight")
    if layer not in _obstacles and weight.is_cpu and weight.requires_grad:
        _warn_if_large(weight, name, obstacle)
    _obstacles[layer] = obstacle


def note_step(table: Tensor) -> None:
    """Remember what became of a table's gradient, which the user is about to drop."""
    ledger = ledger_of(table)
    assert ledger is not None
    ledger.status = _status(table, ledger)
    if ledger.status != SPARSE and ledger.is_table and not ledger.has_warned:
        ledger.has_warned = True
        _warn_if_large(table, ledger.name, ledger.status)
    ledger.whole_steps = ledger.whole_steps + 1 if ledger.whole_use and ledger.status != SPARSE else 0
    ledger.whole_use = None


def _any_ledger(parameter: Tensor) -> Ledger | None:
    return ledger_of(parameter) or released.get(parameter)


def _warn_if_large(table: Tensor, name: str | None, reason: str) -> None:
    if table.numel() * table.element_size() >= dense_cost.WARNED_BYTES:
        warnings.warn(f"every step passes over the whole of {name}: {reason}", DensifyWarning, stacklevel=2)


def _layer_status(layer: nn.Embedding | nn.EmbeddingBag, weight: Tensor | None) -> str:
    if weight is None:
        return "its weight is computed from other tensors"
    if not weight.requires_grad:
        return "it is frozen"
    if is_swept(weight):
        return "its optimizer moves all its rows in every step; see deferred=True and lazy=True"
    if ledger := _any_ledger(weight):
        return _status(weight, ledger)
    if not layer.sparse:
        return _obstacles.get(layer, "no accelerated optimizer trains it")
    is_dense = weight.grad is not None and not weight.grad.is_sparse
    return "it is also used whole" if is_dense else SPARSE


def _status(table: Tensor, ledger: Ledger) -> str:
    gradient = table.grad
    if gradient is None or table in released:
        return ledger.status
    if gradient.is_sparse or (isinstance(gradient, RowGradient) and gradient.lists_rows):
        return ledger.obstacle or SPARSE
    if is_distributed() and is_held(table):
        return "DistributedDataParallel averages its whole gradient"
    if ledger.whole_use:
        return f"it is used whole, in {ledger.whole_use}"
    if not isinstance(gradient, RowGradient):
        is_known = ledger.status.startswith("it is used whole")  # by the step that has just been taken
        return ledger.status if is_known else "its gradient was assigned, or came from captured code"
    cause = gradient.content.cause
    if cause is None:
        return "the rows of its gradient that were not looked up are no longer zero"
    return f"its whole gradient was needed by {cause}"
