"""A second back end, in PyTorch's operators. It shows that one file is all that a device needs.

It works as one for a GPU would: a lookup replays the skipped steps on copies of its rows, and writes nothing.
"""

import torch
from torch.nn import functional as F

from sparse_grad.torch._backend import Rows

runs_ahead = False


def least_traffic(device, n_tables):
    return 0


def least_size(device, gradient=None):
    return 0


def zeros(shape, dtype, device):
    return torch.zeros(shape, dtype=dtype, device=device)


empty = zeros


def is_shared(storage):
    return storage.is_shared()


class Store:
    def __init__(self, weight, state, is_borrowed=False):
        self.weight, self.state, self.history = weight, state, []
        self.stamps = torch.zeros(weight.shape[:1], dtype=torch.int64, device=weight.device)

    @property
    def is_behind(self):
        return bool(self.history)

    def current(self, rows):
        """Copies of these rows and their state, after the steps that they are owed."""
        w, state = widened(self.weight[rows]), {name: tensor[rows] for name, tensor in self.state.items()}
        stamps = self.stamps[rows]
        for number in range(int(stamps.min()) if len(rows) else 0, len(self.history)):
            owing = stamps <= number
            part = {name: tensor[owing] for name, tensor in state.items()}
            w[owing] = stepped(self.history[number], w[owing], torch.zeros_like(w[owing]), part)
            for name in state:
                state[name][owing] = part[name]
        return w, state

    def write(self, rows, w, state):
        self.weight[rows], self.stamps[rows] = w.to(self.weight.dtype), len(self.history)
        for name, tensor in state.items():
            self.state[name][rows] = tensor


open_store = Store


def widened(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def all_rows(tensor):
    return torch.arange(len(tensor), device=tensor.device)


def stepped(rule, w, g, s):
    """The new weights, by the equations in the algorithms' records. The state `s` changes in place."""
    c, formula = rule.settings, rule.formula
    g = (-g if rule.maximize else g) + rule.decay * w
    if formula == "sgd":
        return w - c.lr * g
    if formula.startswith("sgd"):
        buffer = s["momentum_buffer"].mul_(c.momentum).add_(c.undamped * g)
        return w - c.lr * (g + c.momentum * buffer if formula == "sgd_nesterov" else buffer)
    if formula.endswith("adagrad"):
        total = s["sum"].add_(g.square().flatten(1).mean(1) if rule.row_wise and g.dim() > 1 else g * g)
        return w - c.lr * g / (total.reshape(*total.shape, *[1] * (g.dim() - total.dim())).sqrt() + c.eps)
    if formula in ("adam", "amsgrad"):
        mean, squares = s["exp_avg"].lerp_(g, c.rate1), s["exp_avg_sq"].mul_(c.beta2).add_(c.rate2 * g * g)
        if formula == "amsgrad":
            squares = s["max_exp_avg_sq"].clamp_min_(squares)
        return c.kept * w - c.lr * mean / (squares.sqrt() + c.eps)
    variance = s["square_avg"].mul_(c.alpha).add_(c.rate * g * g)
    if "grad_avg" in s:
        variance = variance - s["grad_avg"].lerp_(g, c.rate) ** 2
    change = g / (variance.sqrt() + c.eps)
    return w - c.lr * (s["momentum_buffer"].mul_(c.momentum).add_(change) if c.momentum else change)


def checked(ids, length, name):
    if len(outside := ids[(ids < 0) | (ids >= length)]):
        raise IndexError(f"{name} has {outside[0]}, which is out of range for {length} rows")
    return ids.flatten().long().clone()


class Pullback:
    """Runs PyTorch's own lookup, forwards and backwards, on a small table of the rows that are read."""

    def __init__(self, request, ids, read):
        self._length = len(request.weight)
        self._ids = checked(ids, self._length, "ids")
        self._rows, places = self._ids.unique(return_inverse=True)
        store = request.store or Store(request.weight.detach(), {})
        is_padding = self._rows == (-1 if request.padding_idx is None else request.padding_idx)
        padding = int(is_padding.nonzero()) if is_padding.any() else None
        with torch.enable_grad():
            self._table = store.current(self._rows)[0].requires_grad_()
            self._out = read(places.view(ids.shape), self._table, padding)
        self._is_listed, self.out = ~is_padding, self._out.detach().to(store.weight.dtype, copy=True)

    def _gradient(self, of, dout):
        return torch.autograd.grad(self._out, of, widened(dout.detach()), retain_graph=True)[0]

    def ids(self):
        return self._ids.clone()

    def table_gradient(self, dout, summed_as):
        values = self._gradient(self._table, dout)[self._is_listed].to(summed_as or dout.dtype)
        return Rows(self._length, self._rows[self._is_listed], values, is_summed=True)

    def sample_weights_gradient(self, weight, dout):
        return self._gradient(self.sample_weights, dout).to(weight.dtype)


def with_result(pullback):
    return vars(pullback).pop("out"), pullback


def look_up(lookups):
    def one(lookup):
        def read(places, table, padding):
            flat = table.reshape(len(table), table.shape[1:].numel())
            rows = F.embedding(places, flat, padding, scale_grad_by_freq=lookup.by_frequency)
            return rows.view(*places.shape, *table.shape[1:])

        ids = lookup.ids + len(lookup.weight) * (lookup.ids < 0) if lookup.wraps else lookup.ids
        return with_result(Pullback(lookup, ids, read))

    return [one(lookup) for lookup in lookups]


def pool(bags):
    def one(bags):
        def read(places, table, padding):
            offsets = None if bags.offsets is None else bags.offsets.long().clone()
            options = bags.mode, False, weights, bags.include_last_offset, padding
            return F.embedding_bag(places, table, offsets, None, 2, False, *options)

        weights = bags.sample_weights
        weights = None if weights is None else widened(weights.detach()).clone().requires_grad_()
        pullback = Pullback(bags, bags.ids, read)
        pullback.sample_weights = weights
        return with_result(pullback)

    return [one(request) for request in bags]


def sum_duplicates(gradients, dtypes):
    def one(rows, dtype):
        indices, places = checked(rows.indices, rows.length, rows.unchecked).unique(return_inverse=True)
        terms = widened(rows.values.detach() if rows.sources is None else rows.values[rows.sources])
        if rows.weights is not None:
            terms = terms * rows.weights.to(terms.dtype).view(-1, *[1] * (terms.dim() - 1))
        sums = terms.new_zeros((len(indices), *terms.shape[1:])).index_add_(0, places, terms)
        return Rows(rows.length, indices, sums.to(dtype), is_summed=True)

    return [one(*pair) for pair in zip(gradients, dtypes, strict=True)]


def catch_up(stores, rows):
    for store, listed in zip(stores, rows, strict=True):
        chosen = all_rows(store.weight) if listed is None else listed
        store.write(chosen, *store.current(chosen))
        if listed is None:
            store.history.clear()
            store.stamps.zero_()


def prepare_updates(updates):
    def prepare(update):
        rule, gradient = update.rule, update.gradient
        store = update.store or Store(update.weight.detach(), update.state)
        if gradient.shape != store.weight.shape:
            raise ValueError(f"the gradient of {update.name} has shape {tuple(gradient.shape)}")
        rows, defers = all_rows(store.weight), isinstance(gradient, Rows) and update.unlisted == "defer"
        if not defers and store.is_behind:
            catch_up([store], [None])
        if isinstance(gradient, Rows):
            (sums,) = sum_duplicates([gradient], [widened(store.weight[:0]).dtype])
            rows, gradient = sums.indices, sums.values
            if update.unlisted == "sweep" and rule.moves_unlisted_rows:
                whole = gradient.new_zeros(store.weight.shape).index_copy_(0, rows, gradient)
                rows, gradient = all_rows(whole), whole
        w, state = store.current(rows)
        w = stepped(rule, w, gradient.detach().to(w.dtype), state)

        def apply():
            if update.record:
                update.record.before.copy_(store.weight)
                update.record.squared_norm = float(w.double().square().sum())
            if defers and rule.moves_unlisted_rows:
                store.history.append(rule)
            store.write(rows, w, state)

        return apply

    prepared = [prepare(update) for update in updates]
    return lambda: [apply() for apply in prepared]
