"""Which of a model's tables get sparse gradients, and why the others don't."""

from collections import Counter

from torch import Tensor, nn

from ._places import EMBEDDINGS
from ._table.guard import Guarded, owner_of
from ._table.log import TOO_SMALL, StepLog

SPARSE = "sparse"
#: The logs of the Parameters that `enable` has looked at, in order. They outlive their models.
seen_tables: dict[StepLog, None] = {}


class Report(dict[str, str]):
    """A dict that prints as a table."""

    def __str__(self) -> str:
        rows = [
            (_shown(name), _shown(why if why == SPARSE else f"dense: {why}")) for name, why in self.items()
        ]
        width = max((len(name) for name, _ in rows), default=0)
        return "\n".join(f"{name:{width}}  {status}" for name, status in rows) or "no tables were found"


def _shown(text: str) -> str:
    """A name or a path may hold characters that a terminal would obey."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def report(model: nn.Module | None = None) -> dict[str, str]:
    """Map the name of each table to "sparse", or to the reason why steps pass over all of it. Print it.

    The tables are the weights of embedding layers, and the other Parameters that `accelerate` saw looked up.
    Without a model, they are all that `enable` has seen since it was last switched on.
    """
    if model is None:
        return _report_on_seen()
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    result, listed = Report(), set()
    for prefix, layer in model.named_modules():
        if isinstance(layer, EMBEDDINGS):
            weight = dict(layer.named_parameters(recurse=False)).get("weight")
            listed.add(weight)
            result[f"{prefix}.weight" if prefix else "weight"] = _layer_reason(layer, weight) or SPARSE
    for name, parameter in model.named_parameters():
        log = _log_of(parameter)
        if parameter not in listed and log.is_table and _is_watched(parameter, log):
            result[name] = log.reason(parameter) or SPARSE
    return result


def summary() -> str:
    """The report on all that `enable` has seen, with the tables that are too small counted and not listed."""
    full = _report_on_seen()
    listed = Report({name: why for name, why in full.items() if why != TOO_SMALL})
    if (small := len(full) - len(listed)) < 2:
        return str(full)
    return (
        f"{listed}\n{small} other tables are too small to gain"
        if listed
        else f"all {small} tables are too small to gain"
    )


def _report_on_seen() -> Report:
    result, counts = Report(), Counter[str | None]()
    for log in seen_tables:
        if log.is_table:
            counts[log.name] += 1
            number = f" ({counts[log.name]})" if counts[log.name] > 1 else ""
            result[f"{log.name}{number}"] = log.last_reason or SPARSE
    return result


def _layer_reason(layer: nn.Embedding | nn.EmbeddingBag, weight: Tensor | None) -> str | None:
    if weight is None:
        return "its weight is computed from other tensors"
    if not weight.requires_grad:
        return "it is frozen"
    log = _log_of(weight)
    if log.is_swept:
        return "its optimizer moves all its rows in every step; see deferred=True and lazy=True"
    if log.released_at == weight._version:
        return log.last_reason
    if _is_watched(weight, log):
        return log.reason(weight)
    if not layer.sparse:
        return log.refusal or "no accelerated optimizer trains it"
    is_dense = weight.grad is not None and not weight.grad.is_sparse
    return log.whole_average or ("it is also used whole" if is_dense else None)


def _log_of(parameter: Tensor) -> StepLog:
    return table.log if (table := owner_of(parameter)) else StepLog()


def _is_watched(parameter: Tensor, log: StepLog) -> bool:
    return isinstance(parameter, Guarded) or log.is_resting
