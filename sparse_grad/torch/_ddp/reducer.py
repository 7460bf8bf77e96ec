"""A wrapper's reducer that leaves the tables out, and exchanges them whenever it reduces the rest.

Frameworks drive the reducer directly, so its methods are the one place that sees every way to ask for that.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel

from .._internals import after_backward, uncompiled, unguarded, without_torch_function
from .exchange import Exchange
from .opening import Opening
from .ranks import Ranks
from .share import Form
from .user_hook import Hook, Probe

# What has been dense in this many exchanges, and never sparse, is no table. The reducer is better at those.
_PATIENCE = 64
_Reducer: Any = distributed.Reducer  # Its stub lacks the private methods.


class Plan(Protocol):
    """What has built a reducer, and can replace it."""

    sparse: set[Tensor]  # the weights of layers with `sparse=True`

    def check(self, wrapper: DistributedDataParallel) -> bool:
        """Say whether the tables can stay out, now that the wrapper has been set up. If not, put all back."""

    def put_back(self, wrapper: DistributedDataParallel, tables: Collection[Tensor]) -> None: ...


class TableReducer(_Reducer):
    """Its first parameter is a *stand-in* for the tables, with one number, which it gets once they are ready.

    So it always has a parameter, it runs on a rank that has used nothing else, and it can carry a probe.
    """

    def serve(
        self,
        wrapper: DistributedDataParallel,
        plan: Plan,
        tables: dict[Tensor, str],
        parameters: Sequence[Tensor],
    ) -> None:
        """`tables` have their names, and `parameters` are those that it was built with."""
        self.plan, self.tables, (self._stand_in, *self._others) = plan, tables, parameters
        self._wrapper: Any = weakref.ref(wrapper)
        self._dense_exchanges = dict.fromkeys(tables, 0)  # of the tables that have never been sparse
        self._accumulators: dict[Tensor, Any] = {}
        self._outputs: list[Any] | None = None  # their nodes, while the next backward pass is to be reduced
        self._ready: set[int] = set()  # the ids of the parameters that it has reached
        self._opening: Opening | None = None
        self._last_task: int | None = None
        self._has_run = self._is_guessing = False

    def prepare_for_backward(self, outputs: Sequence[Tensor]) -> None:
        wrapper = self._wrapper()
        may_be_unused = wrapper.find_unused_parameters or wrapper.static_graph
        with torch.enable_grad(), unguarded():
            self._listen_to([*self.tables, *self._others] if may_be_unused else self.tables)
            super().prepare_for_backward([*outputs, self._stand_in.view(1)] if may_be_unused else [])
        self._outputs, self._ready, self._is_guessing = [output.grad_fn for output in outputs], set(), False
        self._last_task = None

    def prepare_in_case(self) -> None:
        """Take over from a reducer that may have been waiting for a backward pass, until a forward pass."""
        with torch.enable_grad(), unguarded():
            self.prepare_for_backward([p.view_as(p) for p in self._others])
        self._is_guessing = True

    def _rebuild_buckets(self) -> bool:
        """Each forward pass with gradients starts here."""
        if not self.plan.check(wrapper := self._wrapper()):
            return False
        if self._is_guessing and self._outputs is not None:
            self._reset_state()
            self._outputs, self._is_guessing = None, False
        is_under_way = self._outputs is not None and self._ready and not wrapper.static_graph
        if is_under_way and (missing := self._missing()):
            raise RuntimeError(
                f"{', '.join(missing.values())} got no gradient in the last backward pass, which "
                "DistributedDataParallel therefore did not reduce; pass it find_unused_parameters=True"
            )
        return super()._rebuild_buckets()

    def _listen_to(self, parameters: Iterable[Tensor]) -> None:
        """A table gets a new accumulator whenever it is guarded or released."""
        for parameter in parameters:
            known = self._accumulators.get(parameter)
            if parameter.requires_grad and (known is None or known.variable is not parameter):
                self._accumulators[parameter] = node = torch.autograd.graph.get_gradient_edge(parameter).node
                node.register_hook(partial(_note_ready, weakref.ref(self), id(parameter)))

    def note_ready(self, parameter: int) -> None:
        if self._outputs is not None:
            self._ready.add(parameter)
            if self._last_task != (task := torch._C._current_graph_task_id()):
                self._last_task = task
                after_backward(self._end_backward)

    @uncompiled
    def _end_backward(self) -> None:
        wrapper = self._wrapper()
        if self._outputs is None or not (self._has_run if wrapper.static_graph else self._has_all_tables()):
            return
        finish = self._start_exchange()
        torch.autograd.Variable._execution_engine.queue_callback(finish)  # after the reducer's own end

    def _has_all_tables(self) -> bool:
        """As in PyTorch, several backward passes may share the parameters between them."""
        if not (missing := self._missing()):
            return True
        return self._wrapper().find_unused_parameters and not _reach_any(self._outputs or (), missing)

    def _missing(self) -> dict[int, str]:
        return {id(table): name for table, name in self.tables.items() if id(table) not in self._ready}

    def _delay_all_reduce(self) -> None:
        """This ends the first backward pass of a static graph."""
        finish = self._start_exchange()
        super()._delay_all_reduce()
        finish()

    def _push_all_rebuilt_params(self) -> None:
        """A rank that has joined calls this when it has matched the collectives of the others' reducers."""
        super()._push_all_rebuilt_params()
        with torch.no_grad(), without_torch_function():
            self._exchange(Exchange([*self.tables], has_joined=True), 0)

    def _start_exchange(self) -> Callable[[], None]:
        self._outputs = None
        with torch.no_grad(), without_torch_function():
            exchange = Exchange([*self.tables])
        wrapper = self._wrapper()
        probe = exchange.largest_number() if wrapper._comm_hooks else 0
        # Otherwise the reducer has nothing to say, and nobody expects its message.
        if self._others or wrapper._comm_hooks or wrapper.static_graph or wrapper._join_config.enable:
            self._stand_in.grad = torch.full_like(self._stand_in, probe)
            self._autograd_hook(0)
        return partial(self._exchange, exchange, probe)

    @uncompiled
    def _exchange(self, exchange: Exchange, given: float) -> None:
        wrapper, result = self._wrapper(), self._stand_in.grad
        hooks = [Hook(function, state, 1 + len(self._others)) for function, state in wrapper._comm_hooks]
        hook = hooks[0] if hooks else None
        probe = Probe(given, float(result)) if hook and result is not None else Probe()
        if self._opening is None or self._opening.ranks.group is not wrapper.process_group:
            self._opening = Opening(Ranks(wrapper.process_group, wrapper.device))
        counts_joined = getattr(wrapper, "_divide_by_initial_world_size", True)
        with torch.no_grad(), without_torch_function():
            forms = exchange.run(self._opening, counts_joined, hook, probe)
        self._has_run, counts = True, self._dense_exchanges
        for table, form in zip(self.tables, forms, strict=True):
            # From a sparse layer, PyTorch's reducer would refuse a dense gradient.
            if form is Form.DENSE and table in counts and table not in self.plan.sparse:
                counts[table] += 1
            elif form is not Form.NONE:
                counts.pop(table, None)
        # A hook may keep state for each bucket, so its buckets have to stay.
        if hook is None and (dense := [table for table, count in counts.items() if count >= _PATIENCE]):
            self.plan.put_back(wrapper, dense)


@uncompiled
def _note_ready(reference: "weakref.ref[TableReducer]", parameter: int, *_: object) -> None:
    if (reducer := reference()) is not None:
        reducer.note_ready(parameter)


def _reach_any(nodes: Iterable[Any], parameters: Collection[int]) -> bool:
    """Whether a backward pass from these nodes could give a gradient to a parameter with one of these ids."""
    waiting = [node for node in nodes if node is not None]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if id(getattr(node, "variable", None)) in parameters:
            return True
        new = {following for following, _ in node.next_functions if following is not None} - seen
        seen |= new
        waiting += new
    return False
