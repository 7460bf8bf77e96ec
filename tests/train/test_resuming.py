"""A checkpoint is of one moment, and a load restores all that training depends on, or raises."""

import os
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sparse_grad as sg
from rowtensor.lowlevel import locked
from tests.costs import work_of
from tests.rowtensor.samples import run_python


@contextmanager
def repeated_in_a_thread(work):
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            work()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
            running.result()


class Run:
    """A part of the user's own, which lists no Parameters."""

    def __init__(self, parts):
        self.parts = parts

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}


@pytest.mark.parametrize("is_own_part", [False, True])
@pytest.mark.parametrize("is_keyed", [False, True])
def test_a_save_beside_a_training_thread_is_of_one_step(is_keyed, is_own_part, tmp_path):
    table = sg.nn.KeyedEmbedding(16, init=0) if is_keyed else sg.nn.Embedding(100_000, 16, init=0)
    optimizer, ids = sg.optim.SGD(table, lr=1, momentum=1e-30), np.arange(0, 100_000, 10)
    step = sg.TrainStep(lambda: table(ids).sum(), optimizer)
    parts = {"step": step, "table": table, "optimizer": optimizer}
    step()
    with repeated_in_a_thread(step):
        for _ in range(10):
            saved = {name: {} for name in parts}
            sg.save(tmp_path / "file", **({"run": Run(parts)} if is_own_part else parts))
            sg.load(tmp_path / "file", **({"run": saved} if is_own_part else saved))
            assert saved["step"]["steps"] == saved["optimizer"]["steps"]
            assert_allclose(saved["table"]["weight"][:: 1 if is_keyed else 10], -saved["step"]["steps"])


def test_a_save_beside_writes_to_a_plain_array_can_be_loaded(tmp_path):
    array = np.zeros(2_000_000)
    with repeated_in_a_thread(lambda: np.add(array, 1, out=array)):
        for _ in range(5):
            sg.save(tmp_path / "file", part={"array": array})
            sg.load(tmp_path / "file", part=(loaded := {}))
            assert loaded["array"].shape == array.shape


def test_two_threads_that_step_lose_no_step():
    table = sg.nn.Embedding.from_weight(np.ones((4096, 16)))
    optimizer = sg.optim.SGD(table, lr=0.01, weight_decay=1)
    step = sg.TrainStep(lambda: table([0]).sum(), optimizer)
    with repeated_in_a_thread(step), repeated_in_a_thread(lambda: table.weight.data.sum()):
        for _ in range(100):
            step()
    assert_allclose(table.weight.data[1:], 0.99**optimizer.steps, rtol=1e-5)


@contextmanager
def locked_by_another_thread(store):
    has_it, done = threading.Event(), threading.Event()

    def hold():
        with locked([store]):
            has_it.set(), done.wait()

    (thread := threading.Thread(target=hold)).start()
    has_it.wait()
    try:
        yield
    finally:
        done.set(), thread.join()


def test_a_wait_for_a_table_holds_up_no_other_table_no_child_and_no_ctrl_c():
    busy, free = (sg.optim.SGD(sg.Parameter(np.zeros(1)), lr=1) for _ in range(2))
    with locked_by_another_thread(busy.params[0]._store), warnings.catch_warnings():
        free.step([np.ones(1)])
        warnings.simplefilter("ignore", DeprecationWarning)
        if not (child := os.fork()):
            os._exit(busy.step([np.ones(1)]) or 0)
        assert os.waitpid(child, 0)[1] == 0
        threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            busy.step([np.ones(1)])
    busy.step([np.ones(1)])
    assert busy.steps == free.steps == 1


@pytest.mark.parametrize("weights_first", [False, True])
def test_an_optimizer_that_is_loaded_alone_notices_another_order(weights_first, tmp_path):
    def build(seed):
        return {name: sg.nn.Embedding(5, 2, seed=seed + i) for i, name in enumerate("ab")}

    saved, fresh = build(0), build(2)
    sg.save(tmp_path / "file", **saved, optimizer=sg.optim.Adam(list(saved.values())))
    swapped = sg.optim.Adam([fresh["b"], fresh["a"]])

    def resume():
        for parts in [fresh, {"optimizer": swapped}][:: 1 if weights_first else -1]:
            sg.load(tmp_path / "file", **parts)
        swapped.step([np.ones((5, 2))] * 2)

    with pytest.raises(ValueError, match=r"position 0 was saved for what is params\[1\]"):
        resume()
    assert_array_equal(fresh["a"].weight.data, saved["a"].weight.data)


def test_a_schedule_must_be_given_again():
    table = sg.Parameter(np.zeros(1))
    saved = sg.optim.SGD(table, lr=lambda steps: 0.5).state_dict()
    with pytest.raises(ValueError, match="saved with a schedule"):
        sg.optim.SGD(table).load_state_dict(saved)


def test_settings_at_their_defaults_take_the_saved_values(tmp_path):
    def build(rounds=True, step=(), scale=(), guard=()):
        optimizer = sg.optim.SGD(sg.Parameter(np.zeros(1)), stochastic_rounding=rounds)
        helpers = {"loss_scale": sg.DynamicLossScale(**dict(scale)), "guard": sg.SpikeGuard(*guard)}
        return {"step": sg.TrainStep(abs, optimizer, **dict(step), **helpers), "optimizer": optimizer}

    def settings(step, optimizer):
        return (
            optimizer.state_dict()["stochastic_rounding"],
            step.clip_norm,
            step.loss_scale.window,
            step.guard.ratio,
        )

    sg.save(tmp_path / "file", **build(False, {"clip_norm": 2}, {"window": 3}, [4]))
    plain, chosen = build(), build(step={"clip_norm": None}, guard=[10])
    with pytest.raises(sg.CheckpointError):
        sg.load(tmp_path / "file", step=plain["step"], optimizer=sg.optim.Ftrl(sg.Parameter(np.zeros(1))))
    with pytest.raises(sg.CheckpointError, match="optimizer refused"):
        sg.load(
            tmp_path / "file",
            step=plain["step"],
            optimizer=sg.optim.SGD([sg.Parameter(0.0), sg.Parameter(0.0)]),
        )
    assert settings(**plain) == settings(**build())
    sg.load(tmp_path / "file", **plain), sg.load(tmp_path / "file", **chosen)
    assert (settings(**plain), settings(**chosen)) == ((False, 2, 3, 4), (False, None, 3, 10))


@pytest.mark.parametrize("in_module", [False, True])
@pytest.mark.parametrize(("seed", "other_seed"), [(None, None), ([1, 2**70], 5), (np.arange(500),) * 2])
def test_a_generator_goes_on_with_new_children(seed, other_seed, in_module, tmp_path):
    rngs = [np.random.default_rng(s).spawn(1)[0] for s in (seed, other_seed)]
    rngs[0].spawn(3), rngs[0].random()
    parts = [sg.nn.Module() for _ in rngs] if in_module else rngs
    for part, rng in zip(parts, rngs, strict=True) if in_module else ():
        part.rng = rng
    sg.save(tmp_path / "file", part=parts[0]), sg.load(tmp_path / "file", part=parts[1])
    assert len({(rng.random(), rng.spawn(1)[0].random()) for rng in rngs}) == 1


def test_loading_a_module_takes_work_in_proportion_to_its_arrays():
    def work(count):
        model = sg.nn.Module()
        model.parts = [sg.Parameter(np.full(2, float(i))) for i in range(count)]
        state = dict(zip(model.state_dict(), reversed(model.state_dict().values()), strict=True))
        done = work_of(lambda: model.load_state_dict(state))
        assert [part.data[0] for part in model.parts] == list(range(count))[::-1]
        return done

    assert work(500) < 11 * work(50)


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to be other users")
@pytest.mark.parametrize(("user", "expected"), [(0, (1234, 4321, 0o640)), (65534, (65534, 0, 0o600))])
def test_saving_again_opens_the_file_to_nobody_new(user, expected):
    code = f"""
import os, tempfile, sparse_grad as sg
with tempfile.TemporaryDirectory() as folder:
    sg.save(path := folder + "/file", part={{}})
    os.chown(path, 1234, 4321), os.chmod(path, 0o640), os.chmod(folder, 0o333)
    os.seteuid({user})
    sg.save(path, part={{"saved": True}})
    os.seteuid(0)
    found = os.stat(path)
    assert (found.st_uid, found.st_gid, found.st_mode & 0o777) == {expected}, found
"""
    run_python(code)
