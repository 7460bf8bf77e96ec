"""Choosing which of a stock optimizer's Parameters become tables."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from . import _penalties  # noqa: F401 (it tells the guard of its shortcuts)
from ._backend import FULL_DTYPES
from ._internals import can_guard
from ._layers import Embedding, EmbeddingBag
from ._namesakes import namesake_of
from ._places import Place, places_in
from ._resting import devices_without_gain
from ._table.log import TOO_SMALL_FOR_OPTIMIZER
from ._table.owner import MANY_ROWS, guard_table, misfit, table_of
from ._table.parameter import GuardedParameter
from ._table.scripting import settle_when_scripted
from ._update import Group


def adopt_tables(optimizer: Optimizer, places: Sequence[Place], warns: bool, veto: str | None = None) -> None:
    """Guard those that may gain, and log why the other embeddings stay dense. A `veto` is such a reason."""
    trained = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    sparse = _of_sparse_layers(places)
    if (namesake := namesake_of(optimizer)) is None:
        veto = unknown_step(optimizer)
    fitting = []
    for place in places:
        parameter = place.parameter
        if parameter not in trained or not (place.is_embedding or _may_be_table(place)):
            continue
        log = table_of(parameter).log
        log.note_place(place.name, place.is_embedding, warns)
        if parameter in sparse:
            log.note_sparse_layer()
            continue
        if obstacle := veto or _obstacle(parameter, trained[parameter]):
            log.note_refusal(parameter, obstacle, parameter.requires_grad and is_large(parameter))
        else:
            fitting.append(place)
    if namesake is None:
        return
    without_gain = devices_without_gain(optimizer, namesake, {place.parameter for place in fitting})
    for place in fitting:
        parameter, log = place.parameter, table_of(place.parameter).log
        if parameter.device in without_gain:
            log.note_refusal(parameter, TOO_SMALL_FOR_OPTIMIZER, could_gain=False)
        elif obstacle := _adopt(place):
            log.note_refusal(parameter, obstacle, parameter.requires_grad)


def likely_tables(model: nn.Module) -> list[Tensor]:
    """Those that a suitable optimizer would adopt."""
    places = places_in(model)
    likely = {place.parameter for place in places if place.is_embedding or _may_be_table(place)}
    return [parameter for parameter in likely - _of_sparse_layers(places) if not _obstacle(parameter, {})]


def _of_sparse_layers(places: Sequence[Place]) -> set[Tensor]:
    return {place.parameter for place in places if place.is_embedding and place.module.sparse}  # type: ignore[union-attr]


def unknown_step(optimizer: Optimizer) -> str:
    return f"the step of {type(optimizer).__name__} needs dense gradients"


def is_large(parameter: Tensor) -> bool:
    """Whether it has a back end, and enough numbers to gain there."""
    return not nn.parameter.is_lazy(parameter) and misfit(parameter) is None


def _may_be_table(place: Place) -> bool:
    parameter, kind = place.parameter, type(place.module)
    is_container = kind in (nn.Module, nn.ParameterList, nn.ParameterDict)
    is_stock_layer = kind.__module__.startswith("torch.nn.") and not is_container
    if nn.parameter.is_lazy(parameter) or not parameter.dim():
        return False
    # The output layer of a sampled softmax has many rows.
    return (not is_stock_layer or len(parameter) >= MANY_ROWS) and is_large(parameter)


def _obstacle(parameter: Tensor, group: Group) -> str | None:
    if group.get("capturable"):
        return "its optimizer has capturable=True"
    if not can_guard:
        return "this release of PyTorch lacks what accelerate needs"
    if type(parameter) not in (nn.Parameter, GuardedParameter):
        return f"it is a {type(parameter).__name__}"
    if parameter.dtype not in FULL_DTYPES:
        return f"it is of dtype {parameter.dtype}, which the optimizer rounds at every step"
    return misfit(parameter)


def _adopt(place: Place) -> str | None:
    table = table_of(place.parameter)
    if not guard_table(place.parameter):
        return table.log.whole_average or "a view or a graph was holding it when it was found"
    if not table.is_adopted:
        table.is_adopted, table.may_lag_if_borrowed = True, isinstance(place.module, Embedding | EmbeddingBag)
    if place.module is not None:
        settle_when_scripted(place.module)
    return None
