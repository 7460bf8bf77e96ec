"""The one route of an update, for `accelerate` and for our optimizers: from `.grad` to a back end."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rowtensor.lowlevel import rules, uninterrupted

from ._backend import Backend, Update, backends
from ._gradient.coo import parts_of, rows_of
from ._gradient.dense_face import RowGradient, dense, sparse_content
from ._gradient.penalty import Penalty
from ._internals import without_torch_function
from ._namesakes import Namesake, State
from ._table.guard import Guarded, owner_of
from ._table.owner import Table, guard_table, table_of
from ._table.parameter import GuardedParameter
from ._table.replica import Extent

Group = dict[str, Any]


class Updates:
    """One step of an optimizer, on its own state. Nothing is written until all has been checked."""

    def __init__(self, optimizer: Optimizer, namesake: Namesake) -> None:
        self._optimizer, self._namesake = optimizer, namesake
        self._rules: dict[tuple[int, int], rules.Rule] = {}  # by group and count
        self._updates: dict[Backend, list[Update]] = {}
        self._through_stores: list[tuple[Table, Update]] = []
        self._outcomes: list[tuple[Tensor, State, State, int, Group]] = []

    def add(self, parameter: Tensor, gradient: Tensor, kept: State, group: Group, name: str) -> None:
        """Plan the update of a parameter that a back end can take. `kept` is its state so far."""
        optimizer, namesake = self._optimizer, self._namesake
        count = namesake.steps_taken(kept) + 1
        if (rule := self._rules.get(key := (id(group), count))) is None:
            rule = self._rules[key] = namesake.algorithm.rule(group, count)
        state = {}
        for part in rule.state:
            if (tensor := kept.get(part)) is None:
                tensor = namesake.new_state(part, parameter, optimizer.defaults)
            state[part] = tensor
        update = Update(parameter, None, state, gradient, rule, "sweep", name)
        if gradient.is_sparse:
            _plan_sparse(update, gradient, optimizer, namesake, group)
        elif type(gradient) is not RowGradient or not _plan_rows(update, gradient, optimizer):
            _plan_dense(update, gradient, optimizer)
        if isinstance(parameter, Guarded) and (replica := owner_of(parameter).replica):
            replica.note_step(_extent(update))
        if update.store is None:
            backend = backends[parameter.device]
        else:
            backend = (table := owner_of(parameter)).backend
            self._through_stores.append((table, update))
        self._updates.setdefault(backend, []).append(update)
        self._outcomes.append((parameter, kept, state, count, group))

    def apply(self) -> None:
        prepared = [backend.prepare_updates(listed) for backend, listed in self._updates.items()]
        written: list[Tensor] = []
        with uninterrupted:
            for apply in prepared:
                apply()
            for table, update in self._through_stores:
                table.end_update(update)
            for parameter, kept, state, count, group in self._outcomes:
                written.append(parameter)
                if state:
                    written += state.values()
                    kept = kept or self._optimizer.state[parameter]
                    self._namesake.count_step(kept, count, parameter, group)
                    kept.update(state)
            torch.autograd.graph.increment_version(written)


def _extent(update: Update) -> Extent:
    if isinstance(update.gradient, Tensor):
        return Extent.DENSE_STEP
    return Extent.SWEEP if update.unlisted == "sweep" and update.rule.moves_unlisted_rows else Extent.ROWS


def _plan_sparse(
    update: Update, gradient: Tensor, optimizer: Optimizer, namesake: Namesake, group: Group
) -> None:
    """Give `update` the rows of a COO gradient, and decide what becomes of the others."""
    parameter, name, defers = update.weight, update.name, bool(group.get("deferred"))
    if parameter.is_complex():
        raise TypeError(f"{name} is complex, so its gradient must be dense, got a sparse one")
    if namesake.is_lazy and (depth := gradient.sparse_dim()) > 1:
        # PyTorch moves just the listed elements, not their whole rows: make each of them a row.
        if not all(tensor.is_contiguous() for tensor in (parameter, *update.state.values())):
            raise ValueError(f"{name} must be contiguous, as its gradient has {depth} sparse dimensions")
        _view(update, lambda tensor: tensor.detach().flatten(0, depth - 1))
        update.gradient = parts_of(gradient, f"the gradient of {name}")
    else:
        update.gradient = rows_of(gradient, f"the gradient of {name}")

    if not defers and (namesake.is_lazy or group.get("lazy")):
        update.unlisted = "stay"
    moves_all = update.rule.moves_unlisted_rows and update.unlisted != "stay"
    if defers and moves_all:
        guard_table(parameter)
    _find_store(update, optimizer, defers)
    if moves_all and update.store is None:
        table_of(parameter).log.note_sweep(optimizer)
    elif table := owner_of(parameter):
        table.log.note_sweep(None)


def _plan_rows(update: Update, gradient: Tensor, optimizer: Optimizer) -> bool:
    """Give `update` the rows of a RowGradient, if it can. It stands for a dense one, and so is never lazy."""
    if (content := sparse_content(gradient)) is None:
        return False
    if content.penalty is None:
        _find_store(update, optimizer, defers=True)
    else:
        _plan_penalty(update, content.penalty)
    if update.store is not None:
        update.gradient = content.value
    elif type(update.weight) is GuardedParameter:
        content.dense("a step on a table that had changed, or whose state something else was holding")
        owner_of(update.weight).log.note_dense_step(update.weight)
    return update.store is not None


def _plan_dense(update: Update, gradient: Tensor, optimizer: Optimizer) -> None:
    if gradient.layout is not torch.strided:
        raise TypeError(f"the gradient of {update.name} must be dense or sparse COO, got {gradient.layout}")
    _find_store(update, optimizer, defers=False)

    # A back end gets real tensors, with their dimensions in the order of the parameter's memory.
    gradient, weight = dense(gradient, "a direct read of its memory"), update.weight
    if weight.is_complex():
        _view(update, lambda tensor: torch.view_as_real(tensor.detach()))
        gradient = torch.view_as_real(gradient.resolve_conj())
    if not (weight.is_contiguous() or update.rule.row_wise):
        order = update.weight.dim_order()  # as for a channels-last convolution
        _view(update, lambda tensor: tensor.detach().permute(order))
        gradient = gradient.detach().permute(order)
    update.gradient = gradient


def _plan_penalty(update: Update, penalty: Penalty) -> None:
    """A multiple of the table's present values is weight decay, for this step."""
    weight, rule = update.weight, update.rule
    if type(weight) is not GuardedParameter:
        return
    table = table_of(weight)
    with without_torch_function():
        store = table.store_with(weight, update.state)
    if store is None or penalty.table is not table.loans.live_snapshot():
        return
    decay = rule.decay - penalty.factor if rule.maximize else rule.decay + penalty.factor
    update.rule = rule._replace(decay=decay, moves_unlisted_rows=True, catch_up="replay")
    update.store, update.record = store, table.loans.start_record(penalty.table, table.backend)
    table.log.note_penalized_update(weight)


def _find_store(update: Update, optimizer: Optimizer, defers: bool) -> None:
    """Send the update through the table's store. Without one, nothing may be owed to what it writes to."""
    if isinstance(weight := update.weight, Guarded):
        table = owner_of(weight)
        update.store, may_wait = table.store_for_update(weight, update.state, update.rule, optimizer, defers)
        if may_wait:
            update.unlisted = "defer"
        elif update.store is None:
            table.catch_up()
    if update.store is None:
        for tensor in update.state.values():
            if isinstance(tensor, Guarded):
                owner_of(tensor).catch_up()


def _view(update: Update, view: Callable[[Tensor], Tensor]) -> None:
    update.weight = view(update.weight)
    update.state = {key: view(tensor) for key, tensor in update.state.items()}


def parameter_name(group: Group, group_number: int, number: int) -> str:
    if number < len(group.get("param_names", ())):
        return f"parameter {group['param_names'][number]!r}"
    return f"parameter {number} of group {group_number}"
