"""One exchange: the ranks' gradients of all the tables become their means.

It opens with a note from each rank, from which all draw the same conclusions: which tables are dense, how
many rows will arrive, and which have to catch up.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from .._backend import Rows, backends
from .._gradient.coo import as_coo, lists_rows, rows_of
from .._gradient.dense_face import RowGradient, listed_rows, sparse_content
from .._gradient.rows import all_summed
from .._table.owner import table_of
from .._table.parameter import GuardedParameter
from .in_step import InStep, Reading
from .ranks import Ranks
from .sums import over_ranks
from .user_hook import Hook, gives_mean

_ELSEWHERE = "its gradient is dense on another rank, or that rank has it as a plain Parameter"
_PENALIZED = "its norm is in the loss, so DistributedDataParallel averages its whole gradient"
_HOOKED = "the communication hook of its DistributedDataParallel does not give the mean"


class Form(IntEnum):
    NONE = 0
    ROWS = 1  # a RowGradient
    COO = 2
    DENSE = 3


class _TableNote(NamedTuple):
    form: int
    n_rows: int
    takes_rows: int  # it can be given a RowGradient
    reading: Reading


class _Note(NamedTuple):
    has_joined: bool
    probe: float
    probe_result: float
    tables: list[_TableNote]

    def as_numbers(self) -> list[float]:
        return [*self[:-1], *(number for note in self.tables for number in (*note[:-1], *note.reading))]

    @staticmethod
    def of(numbers: Sequence[float]) -> "_Note":
        (has_joined, probe, result, *rest), size, tables = numbers, 3 + len(Reading._fields), []
        for start in range(0, len(rest), size):
            form, n_rows, takes_rows, *reading = map(int, rest[start : start + size])
            tables.append(_TableNote(form, n_rows, takes_rows, Reading(*reading)))
        return _Note(bool(has_joined), probe, result, tables)


class Exchange:
    """Use it without gradients and `without_torch_function`. A rank that `has_joined` only helps."""

    def __init__(self, tables: Sequence[Tensor], has_joined: bool = False) -> None:
        self._tables, self._has_joined = tables, has_joined
        self._gradients = [None if has_joined else table.grad for table in tables]
        self._forms = [*map(_form_of, self._gradients)]
        listed = {i: rows for i, gradient in enumerate(self._gradients) if (rows := _rows_in(gradient))}
        # A rank's sums aren't final, so half precision travels widened.
        sums = all_summed([*listed.values()], [_wide(tables[i]) for i in listed])
        self._parts = dict(zip(listed, sums, strict=True))

    def largest_number(self) -> float:
        """The largest magnitude in this rank's sparse gradients."""
        return max((float(p.values.abs().max()) for p in self._parts.values() if p.values.numel()), default=0)

    def run(
        self,
        ranks: Ranks,
        counts_joined: bool,
        hook: Hook | None,
        probes: tuple[float, float],
        first_index: int,
    ) -> list[Form]:
        """Give each table its gradient, and say what form that has.

        The mean is over all ranks if it `counts_joined`. `probes` are what the `hook` was given, and gave.
        """
        tables = self._tables
        replicas = [InStep(table, self._parts.get(i)) for i, table in enumerate(tables)]
        own = _Note(self._has_joined, *probes, [*map(self._note, range(len(tables)), replicas)])
        notes = [*map(_Note.of, ranks.gather_numbers(own.as_numbers()))]
        active = [note for note in notes if not note.has_joined]
        divisor = ranks.size if counts_joined else len(active)
        mean = sum(note.probe for note in active) / divisor
        is_mean = hook is None or gives_mean(mean, [note.probe_result for note in active])

        forms = [_common_form([note.tables[i] for note in notes]) for i in range(len(tables))]
        if not is_mean:
            forms = [Form.DENSE if form is Form.ROWS else form for form in forms]
        sparse = [i for i, form in enumerate(forms) if is_mean and form in (Form.ROWS, Form.COO)]
        counts = [[note.tables[i].n_rows for note in notes] for i in sparse]
        means: dict[int, Rows | Tensor] = dict(
            zip(sparse, self._means(ranks, sparse, counts, divisor), strict=True)
        )
        for i, (table, form) in enumerate(zip(tables, forms, strict=True)):
            if form is not Form.NONE and i not in means:
                table_of(table).log.note_whole_average(self._cause(i) if is_mean else _HOOKED)
                whole = as_coo(self._part(i)).to(_dtype(table)) if form is Form.COO else self._dense(i)
                if hook is None:
                    ranks.sum_in_place(whole.div_(divisor))
                means[i] = whole if hook is None else hook.reduced(whole, table, first_index + i)
            readings = [note.tables[i].reading for note in notes]
            if len(active) == ranks.size:  # A rank that has joined has fallen behind, and will get a copy.
                replicas[i].repair(ranks, readings)
            replicas[i].catch_up(ranks, readings, means.get(i))
            if i in means and not self._has_joined:
                _assign(table, means[i], form)
        return forms

    def _note(self, i: int, replica: InStep) -> _TableNote:
        table, part = self._tables[i], self._parts.get(i)
        if self._has_joined:
            return _TableNote(Form.NONE, 0, backends[table.device] is not None, Reading())
        n_rows = 0 if part is None else len(part.indices)
        return _TableNote(self._forms[i], n_rows, type(table) is GuardedParameter, replica.reading)

    def _part(self, i: int) -> Rows:
        if (part := self._parts.get(i)) is not None:
            return part
        table = self._tables[i]
        values = torch.empty((0, *table.shape[1:]), dtype=_wide(table), device=table.device)
        return Rows(len(table), values.new_empty(0, dtype=torch.int64), values, is_summed=True)

    def _means(self, ranks: Ranks, sparse: list[int], counts: list[list[int]], divisor: int) -> list[Rows]:
        if not sparse:
            return []
        # Like PyTorch, divide first: the sum could overflow.
        parts = [part.with_values(part.values / divisor) for part in map(self._part, sparse)]
        return over_ranks(ranks, parts, counts, [_dtype(self._tables[i]) for i in sparse])

    def _cause(self, i: int) -> str | None:
        """Why it is dense, unless the table's log knows that."""
        if self._forms[i] is not Form.DENSE:
            return _ELSEWHERE
        if isinstance(gradient := self._gradients[i], RowGradient):
            return _PENALIZED if sparse_content(gradient) else gradient.content.cause
        return None

    def _dense(self, i: int) -> Tensor:
        """This rank's gradient as a plain, contiguous tensor."""
        table, gradient = self._tables[i], self._gradients[i]
        if gradient is None:
            return torch.zeros(table.shape, dtype=_dtype(table), device=table.device)
        if isinstance(gradient, RowGradient):
            gradient = gradient.content.dense("DistributedDataParallel")
        return gradient.detach().to_dense().contiguous()


def _rows_in(gradient: Tensor | None) -> Rows | None:
    if gradient is not None and lists_rows(gradient):
        return rows_of(gradient.detach(), "the gradient of a table")
    return listed_rows(gradient)


def _form_of(gradient: Tensor | None) -> Form:
    if gradient is None:
        return Form.NONE
    return Form.COO if lists_rows(gradient) else Form.ROWS if listed_rows(gradient) else Form.DENSE


def _common_form(notes: Sequence[_TableNote]) -> Form:
    forms = {Form(note.form) for note in notes} - {Form.NONE}
    if len(forms) > 1 or (forms == {Form.ROWS} and not all(note.takes_rows for note in notes)):
        return Form.DENSE
    return forms.pop() if forms else Form.NONE


def _assign(table: Tensor, mean: Rows | Tensor, form: Form) -> None:
    if isinstance(mean, Rows):
        table_of(table).log.note_whole_average(None)
        table.grad = as_coo(mean) if form is Form.COO else RowGradient.of(mean)
    elif type(table.grad) is Tensor and not (table.grad.is_sparse or mean.is_sparse):
        table.grad.copy_(mean)  # As a rule it is the same memory, which PyTorch then leaves alone.
    else:
        table.grad = mean


def _dtype(table: Tensor) -> torch.dtype:
    """That of its gradient."""
    return getattr(table, "grad_dtype", None) or table.dtype


def _wide(table: Tensor) -> torch.dtype:
    return torch.promote_types(_dtype(table), torch.float32)
