import copy
import dataclasses
import gc
import multiprocessing
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import rowtensor as rt
import sparse_grad as sg
from tests.train.runs import frozen, new_run, train

IDS = np.array([0, 3, 3, 1, 0, 3, 4])
TARGETS = np.linspace(-2, 3, 7)
TABLE = np.arange(12.0).reshape(6, 2) / 10
HEAD = np.array([0.5, -1.0])


def regression(optimizer=sg.optim.SGD, **options):
    table, head = sg.Parameter(TABLE.copy()), sg.Parameter(HEAD.copy())

    def loss(ids, targets):
        return np.mean(((table[ids] * head).sum(axis=1) - targets) ** 2)

    return sg.TrainStep(loss, optimizer([table, head], lr=0.1), **options)


def assert_is_one_sgd_step(step, result, clip_norm=np.inf):
    errors = TABLE[IDS] @ HEAD - TARGETS
    d_table = np.zeros_like(TABLE)
    np.add.at(d_table, IDS, np.outer(2 * errors / 7, HEAD))
    d_head = 2 * errors / 7 @ TABLE[IDS]
    norm = np.sqrt(np.sum(d_table**2) + np.sum(d_head**2))
    rate = 0.1 * min(1, clip_norm / norm)
    assert_allclose([result.loss, result.grad_norm], [np.mean(errors**2), norm])
    assert_allclose(step.optimizer.params[0].data, TABLE - rate * d_table)
    assert_allclose(step.optimizer.params[1].data, HEAD - rate * d_head)
    assert (result.skipped, step.steps, step.optimizer.steps) == (False, 1, 1)


@pytest.mark.parametrize("micro_batches", [1, 2, 3, 7])
@pytest.mark.parametrize("loss_scale", [None, 1024, 0.25])
@pytest.mark.parametrize("clip_norm", [None, 0.5, 100])
def test_a_step_equals_the_whole_batch_by_hand(micro_batches, loss_scale, clip_norm):
    step = regression(micro_batches=micro_batches, loss_scale=loss_scale, clip_norm=clip_norm)
    assert_is_one_sgd_step(step, step(IDS, TARGETS), clip_norm or np.inf)


def test_accumulate_weights_its_batches():
    step = regression()
    batches = [(IDS[:2], TARGETS[:2]), (IDS[:0], TARGETS[:0]), (IDS[2:], TARGETS[2:])]
    assert_is_one_sgd_step(step, step.accumulate(batches, weights=[2, 0, 5]))
    step = regression()
    assert_is_one_sgd_step(step, step.accumulate((IDS[[i]], TARGETS[[i]]) for i in range(7)))


def test_nested_arguments_are_cut_and_scalars_are_not():
    param, seen = sg.Parameter(np.ones(1)), []

    def loss(features, pair, matrix, factor, nothing):
        seen.append((features["x"].tolist(), pair[1], matrix.shape, factor, nothing))
        return param.sum(), len(seen)

    step = sg.TrainStep(loss, sg.optim.SGD([param]), micro_batches=2, has_aux=True)
    result = step({"x": np.arange(3)}, (np.ones(3), [7, 8, 9]), scipy.sparse.coo_array(np.eye(3)), 0.5, None)
    assert seen == [([0, 1], [7, 8], (2, 3), 0.5, None), ([2], [9], (1, 3), 0.5, None)]
    assert result.aux == [1, 2]


def test_one_ragged_batch_is_passed_as_it_is_and_aux_is_plain():
    bag = sg.nn.EmbeddingBag.from_weight(TABLE.copy())

    def loss(ids, offsets):
        pooled = bag(ids, offsets)
        return pooled.sum(), pooled

    result = sg.TrainStep(loss, sg.optim.SGD(bag), has_aux=True, loss_scale=8)([0, 1, 2], [0, 3])
    assert type(result.aux) is np.ndarray
    assert_allclose(result.aux, [TABLE[:3].sum(axis=0)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda step: step(IDS[:2], TARGETS[:2]), "2 rows, fewer than micro_batches=3.*accumulate"),
        (lambda step: step(IDS, TARGETS[:6]), r"unequal lengths \[7, 6\].*accumulate"),
        (lambda step: step.accumulate([]), "nothing to train on"),
        (lambda step: step.accumulate([(IDS, TARGETS)], [1, 2]), "2 entries for 1 batches"),
        (lambda step: step.accumulate([(IDS, TARGETS)], [-1]), r"weights\[0\]"),
        (lambda step: step.accumulate([IDS]), "tuple of arguments"),
        (lambda step: step(np.array([0, 1, 99]), TARGETS[:3]), "99"),
    ],
)
def test_a_bad_batch_changes_nothing(call, message):
    step = regression(sg.optim.Adam, micro_batches=3, loss_scale=sg.DynamicLossScale(), guard=sg.SpikeGuard())
    before = frozen([step, step.optimizer, step.optimizer.params])
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call(step)
    assert frozen([step, step.optimizer, step.optimizer.params]) == before


@pytest.mark.parametrize(
    "options",
    [{"micro_batches": 0}, {"clip_norm": 0}, {"loss_scale": "dynamic"}, {"guard": 3}, {"reducer": 1}],
)
def test_bad_options(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        regression(**options)


def test_the_loss_must_be_a_scalar_and_aux_a_pair():
    param = sg.Parameter(np.ones(2))
    with pytest.raises((TypeError, ValueError), match="scalar"):
        sg.TrainStep(lambda: param * 2, sg.optim.SGD([param]))()
    with pytest.raises(TypeError, match="has_aux"):
        sg.TrainStep(lambda: param * 2, sg.optim.SGD([param]), has_aux=True)()


def test_without_a_loss_scale_a_non_finite_gradient_is_skipped_with_a_warning():
    step = regression(sg.optim.Adam, clip_norm=1)
    before = frozen([step.optimizer, step.optimizer.params])
    with pytest.warns(RuntimeWarning, match="not finite") as caught:
        result = step(IDS, np.where(IDS == 1, np.nan, TARGETS))
    assert caught[0].filename == __file__
    assert (result.skipped, step.steps, step.skipped_steps) == (True, 0, 1)
    assert frozen([step.optimizer, step.optimizer.params]) == before


@pytest.mark.filterwarnings("error")
def test_an_overflow_lowers_the_scale_until_a_step_fits():
    table = sg.Parameter(np.zeros((2, 1), np.float16))
    optimizer = sg.optim.SGD([table], lr=1, momentum=0.5)
    step = sg.TrainStep(lambda: 4 * table[[1]].sum(), optimizer, loss_scale=sg.DynamicLossScale(2**16))
    assert [step().skipped for _ in range(4)] == [True, True, True, False]
    assert (step.loss_scale.scale, optimizer.steps) == (2**13, 1)
    assert_array_equal(table.data, [[0], [-4]])


@pytest.mark.parametrize(("loss_scale", "expected"), [(None, 0), (2**15, -1)])
def test_a_loss_scale_rescues_a_half_gradient_from_underflow(loss_scale, expected):
    table = sg.Parameter(np.zeros((2, 1), np.float16))
    optimizer = sg.optim.SGD([table], lr=2.0**30)
    sg.TrainStep(lambda: table[[1]].astype(np.float32).sum() * 2.0**-30, optimizer, loss_scale=loss_scale)()
    assert table.data[1] == expected


def test_half_gradients_accumulate_in_float32():
    table, dense = sg.Parameter(np.zeros((2, 1), np.float16)), sg.Parameter(np.zeros(1, np.float16))
    step = sg.TrainStep(lambda x: (table[[0]].sum() + dense.sum()) * x, sg.optim.SGD([table, dense]))
    assert_allclose(
        step.accumulate([(8192.0,), (4.0,), (4.0,), (4.0,)]).grad_norm, 2051 * np.sqrt(2), rtol=1e-6
    )


def test_sparse_and_dense_micro_batches_add_up():
    table = sg.Parameter(np.zeros((3, 1)))
    losses = {"rows": lambda: table[[1, 1]].sum(), "all": table.sum, "cell": lambda: table[[2], [0]].sum()}
    step = sg.TrainStep(lambda kind: losses[kind](), sg.optim.SGD([table], lr=4))
    step.accumulate([("rows",), ("all",), ("cell",), ("all",)])
    assert_array_equal(table.data, [[-2], [-4], [-3]])


def test_a_spike_is_skipped_but_is_no_overflow():
    step = regression(sg.optim.Adam, guard=sg.SpikeGuard(ratio=5), loss_scale=sg.DynamicLossScale(64))
    assert not step(IDS, TARGETS).skipped
    before = frozen([step.optimizer, step.optimizer.params])
    assert step(IDS, TARGETS * 100).skipped
    assert frozen([step.optimizer, step.optimizer.params]) == before
    assert (step(IDS, TARGETS).skipped, step.loss_scale.scale) == (False, 64)


class Partner:
    """The Reducer of one of two processes, the other of which has seven examples and a gradient of zero."""

    def __init__(self, norm=0.0):
        self.calls, self.norm = [], norm

    def example_weight(self, examples):
        self.calls.append(examples)
        return 2 / (examples + 7)

    def __call__(self, grads):
        self.calls.append([type(grad) for grad in grads])
        return sg.Gradients([None if grad is None else grad / 2 for grad in grads], grads.params)

    def summarize(self, params, norms, loss):
        return np.linalg.norm([*norms, self.norm]), loss / 2

    def abandon(self, error):
        self.calls.append(type(error))


def test_a_reducer_is_called_once_and_weights_by_examples():
    step, alone = regression(micro_batches=4, reducer=Partner()), regression()
    result, expected = step(IDS[:3], TARGETS[:3]), alone(IDS[:3], TARGETS[:3])
    assert step.reducer.calls == [3, [rt.RowTensor, np.ndarray]]
    assert_allclose([result.loss, result.grad_norm], [0.3 * expected.loss, 0.3 * expected.grad_norm])


@pytest.mark.filterwarnings("error")
def test_a_process_with_an_empty_batch_takes_part():
    step = regression(micro_batches=2, reducer=Partner())
    result = step(IDS[:0], TARGETS[:0])
    assert (result.loss, result.grad_norm, step.reducer.calls) == (0, 0, [0, [rt.RowTensor] * 2])


def test_a_batch_of_no_weight_lists_no_rows_and_its_nan_is_ignored():
    step = regression(lambda params, lr: sg.optim.SGD(params, lr, weight_decay=0.5, lazy=True))
    assert not step.accumulate([([0], [1.0]), ([5], [np.nan])], weights=[1, 0]).skipped
    assert (step.optimizer.params[0].data != TABLE).any(axis=1).tolist() == [True] + [False] * 5


def test_the_reducer_hears_of_an_error_in_the_loss():
    step = regression(reducer=Partner())
    with pytest.raises(IndexError):
        step(IDS + 9, TARGETS)
    assert step.reducer.calls == [7, IndexError]


def test_other_processes_learn_of_a_bad_batch_and_of_an_overflow():
    step = regression(reducer=Partner(np.inf), loss_scale=sg.DynamicLossScale(8))
    with pytest.raises(ValueError, match="unequal"):
        step(IDS, TARGETS[:3])
    assert np.isnan(step.reducer.calls).tolist() == [True]
    assert (step(IDS, TARGETS).skipped, step.loss_scale.scale) == (True, 4)


def test_load_state_dict_checks_before_it_writes():
    saved, step = train(new_run(), 4)["step"].state_dict(), new_run()["step"]
    before = step.state_dict()
    for change in ({"guard": None}, {"guard": {"level": -1.0, "spikes_in_a_row": 0}}, {"steps": -1}):
        with pytest.raises(ValueError, match=r"guard|level|steps"):
            step.load_state_dict(saved | change)
        assert step.state_dict() == before
    step.load_state_dict(saved)
    assert step.state_dict() == saved != before


def bag_step(rows):
    bag = sg.nn.EmbeddingBag.from_weight(np.zeros((rows, 64), np.float32))
    optimizer = sg.optim.Adam(bag, weight_decay=0.1)
    return sg.TrainStep(
        lambda ids: np.mean((bag(ids) - 1) ** 2), optimizer, micro_batches=2, clip_norm=1e-3, loss_scale=128
    )


def traced_memory(function):
    """The bytes that `function` leaves allocated, and the most that it held."""
    gc.collect()
    tracemalloc.start()
    try:
        function()
        gc.collect()
        sys._clear_type_cache()  # it keeps up to 4,096 of the attribute names that NumPy makes afresh
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def test_memory_follows_the_batch_and_bags_are_not_expanded():
    step = bag_step(1_000_000)
    ids = np.random.default_rng(0).integers(20_000, size=(256, 64))
    step(ids)  # which allocates two bytes a row, for deferring
    assert traced_memory(lambda: step(ids))[1] < ids.size * 64 * 4 / 2
    assert step.steps == 2


def test_memory_is_flat_over_many_steps():
    step, ids = bag_step(100), np.arange(32).reshape(4, 8)

    def run(steps):
        for _ in range(steps):
            step(ids)

    run(2500)  # fills the interpreter's free lists
    assert traced_memory(lambda: run(1000))[0] < 16 * 1000  # one object kept in each step would be more


def test_many_micro_batches_of_the_same_rows_do_not_pile_up():
    table = sg.Parameter(np.zeros((100, 256), np.float32))
    ids, dout = np.arange(1024) % 100, np.ones((1024, 256), np.float32)
    step = sg.TrainStep(lambda: np.sum(table[ids] * dout), sg.optim.SGD([table], lr=1))
    assert traced_memory(lambda: step.accumulate([()] * 256))[1] < 128 * dout.nbytes
    assert_allclose(table.data[:, 0], -np.bincount(ids), rtol=1e-5)


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_trains_after_its_parent_has():
    step, ids = bag_step(50_000), np.random.default_rng(0).integers(50_000, size=(2048, 32))
    context, threads = multiprocessing.get_context("fork"), rt.get_num_threads()
    receiver, sender = context.Pipe(duplex=False)
    rt.set_num_threads(2)
    child = context.Process(target=lambda: sender.send([step(ids).loss for _ in range(2)]), daemon=True)
    try:
        step(ids)
        child.start()
        assert receiver.poll(100)
        assert receiver.recv() == [step(ids).loss for _ in range(2)]
    finally:
        rt.set_num_threads(threads)
        if child.pid:
            child.kill()
            child.join()


def test_micro_batches_cut_dataclasses():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Batch:
        ids: np.ndarray
        name: str

    step, sizes = regression(micro_batches=2), []
    loss = step.loss_fn
    step.loss_fn = lambda batch, targets: sizes.append(len(batch.ids)) or loss(batch.ids, targets)
    assert_is_one_sgd_step(step, step(Batch(IDS, "first"), TARGETS))
    assert sizes == [4, 3]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("make_scale", "quiet_steps"), [(lambda: 4, 9), (lambda: sg.DynamicLossScale(4), 11)]
)
def test_skips_that_the_loss_scale_cannot_cure_are_reported(make_scale, quiet_steps):
    step = regression(loss_scale=make_scale())
    for _ in range(quiet_steps):
        assert step(IDS, TARGETS * np.nan).skipped
    with pytest.warns(RuntimeWarning, match="10 steps in a row") as caught:
        step(IDS, TARGETS * np.nan)
    assert caught[0].filename == __file__


def test_a_dataclass_of_settings_goes_to_every_micro_batch():
    settings = dataclasses.make_dataclass("Settings", ["layers"])([64, 32])
    step, seen = regression(micro_batches=2), []
    loss = step.loss_fn
    step.loss_fn = lambda given, ids, targets: seen.append(given.layers) or loss(ids, targets)
    assert_is_one_sgd_step(step, step(settings, IDS, TARGETS))
    assert seen == [[64, 32], [64, 32]]


def test_a_dataclass_with_derived_attributes_is_not_cut():
    @dataclasses.dataclass
    class Batch:
        ids: np.ndarray

        def __post_init__(self):
            self.size = len(self.ids)

    with pytest.raises(TypeError, match=r"Batch has derived attributes.*accumulate"):
        regression(micro_batches=2)(Batch(IDS), TARGETS)


def test_a_model_that_was_copied_apart_from_its_optimizer_is_refused():
    model = sg.nn.Embedding(4, 2, seed=0)
    optimizer = sg.optim.SGD(model)
    twin = copy.deepcopy(model)
    with pytest.raises(ValueError, match="none of the optimizer's Parameters"):
        sg.TrainStep(lambda ids: twin(ids).sum(), copy.deepcopy(optimizer))([0])

    step = sg.TrainStep(lambda ids, layer: layer(ids).sum(), optimizer)
    step([0], model)
    assert not step([0], twin).skipped  # later, a batch may well pass the trained part by
    with pytest.raises(ValueError, match="none of the optimizer's Parameters"):
        copy.deepcopy(step)([0], model)
