"""The one route of an update, for `accelerate` and for our optimizers: from `.grad` to a back end."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rowtensor.lowlevel import rules, uninterrupted

from ._backend import Backend, Rows, Update, backend_for
from ._gradient.coo import parts_of, rows_of
from ._gradient.dense_face import dense, sparse_content
from ._gradient.penalty import Penalty
from ._namesakes import Namesake
from ._table.guard import Guarded, owner_of
from ._table.owner import guard_table, table_of
from ._table.parameter import GuardedParameter

Group = dict[str, Any]


def update_parameters(optimizer: Optimizer, namesake: Namesake, groups: Sequence[Group]) -> None:
    """Take a step for each parameter of `groups` that has a gradient, on the state of `optimizer`.

    Everything is checked before the first write, so a step that raises has changed nothing.
    """
    updates: dict[Backend, list[Update]] = {}
    outcomes, sequels = [], []
    for group_number, group in enumerate(groups):
        check_options(group)
        rule_of_count: dict[int, rules.Rule] = {}
        for number, parameter in enumerate(group["params"]):
            if (gradient := parameter.grad) is None:
                continue
            name = parameter_name(group, group_number, number)
            backend = backend_for(parameter, name)
            if not namesake.can_update(parameter):
                raise TypeError(
                    f"{type(optimizer).__name__} can't update {name}, "
                    f"of dtype {parameter.dtype} and layout {parameter.layout}"
                )
            kept = optimizer.state.get(parameter, {})
            count = namesake.steps_taken(kept) + 1
            if (rule := rule_of_count.get(count)) is None:
                rule = rule_of_count[count] = namesake.algorithm.rule(group, count)
            state = {}
            for key in rule.state:
                if (tensor := kept.get(key)) is None:
                    tensor = namesake.new_state(key, parameter, optimizer.defaults)
                state[key] = tensor
            update = Update(parameter, None, state, gradient, rule, "sweep", name)
            if table := owner_of(parameter):
                table.log.note_sweep(None)
            if gradient.is_sparse:
                _plan_sparse(update, gradient, optimizer, namesake, group)
            else:
                _plan_dense(update, gradient, optimizer)
            if update.store is not None:
                table = table_of(parameter)
                backend = table.backend
                sequels.append((table, update))
            updates.setdefault(backend, []).append(update)
            outcomes.append((parameter, state, count))

    prepared = [backend.prepare_updates(listed) for backend, listed in updates.items()]
    with uninterrupted:
        for apply in prepared:
            apply()
        for table, update in sequels:
            table.end_update(update)
        written: list[Tensor] = []
        for parameter, state, count in outcomes:
            written += parameter, *state.values()
            if state:
                kept = optimizer.state[parameter]
                namesake.count_step(kept, count)
                kept.update(state)
        torch.autograd.graph.increment_version(written)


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


def _plan_dense(update: Update, gradient: Tensor, optimizer: Optimizer) -> None:
    """A RowGradient stands for a dense one, so its update may be deferred, but is never lazy."""
    if gradient.layout is not torch.strided:
        raise TypeError(f"the gradient of {update.name} must be dense or sparse COO, got {gradient.layout}")
    content = sparse_content(gradient)
    if content and content.penalty:
        if _plan_penalty(update, content.value, content.penalty):
            return
        content.dense("a step on a table that had changed since `backward`")
        content = None
    _find_store(update, optimizer, defers=content is not None)
    if update.store is not None and content:
        update.gradient = content.value
        return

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


def _plan_penalty(update: Update, rows: Rows | Tensor, penalty: Penalty) -> bool:
    """A multiple of the table's present values is weight decay, for this step. Say whether it is that."""
    weight, rule = update.weight, update.rule
    if type(weight) is not GuardedParameter:
        return False
    table = table_of(weight)
    store = table.store_with(weight, update.state)
    if store is None or penalty.table is not table.loans.live_snapshot():
        return False
    decay = rule.decay - penalty.factor if rule.maximize else rule.decay + penalty.factor
    update.rule = rule._replace(decay=decay, moves_unlisted_rows=True, catch_up="replay")
    update.store, update.gradient, update.record = store, rows, table.loans.start_record(table.backend)
    table.log.note_penalized_update(weight)
    return True


def _find_store(update: Update, optimizer: Optimizer, defers: bool) -> None:
    """Send the update through the table's store. Without one, nothing may be owed to what it writes to."""
    if isinstance(weight := update.weight, Guarded):
        table = table_of(weight)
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


def check_options(group: Group) -> None:
    for option in ("differentiable", "capturable"):
        if group.get(option):
            raise ValueError(f"{option}=True is not supported by sparse_grad.torch.optim")


def parameter_name(group: Group, group_number: int, number: int) -> str:
    if "param_names" in group:
        return f"parameter {group['param_names'][number]!r}"
    return f"parameter {number} of group {group_number}"
