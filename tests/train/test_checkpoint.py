import json
import os
import signal
import stat
import sys
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from numpy.testing import assert_array_equal

import sparse_grad as sg
from sparse_grad.train._restore import OwnRows, Restore
from sparse_grad.train._snapshot import Snapshot, Stream
from tests.train.runs import frozen, new_run, python, train


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def test_resuming_in_a_new_process_gives_the_same_bits(path):
    run = train(new_run(), 7)
    sg.save(path, **run)
    python(
        "import sys, sparse_grad as sg; from tests.train.runs import new_run, train\n"
        "run = new_run(seed=1); sg.load(sys.argv[1], **run); sg.save(sys.argv[1], **train(run, 7))",
        path,
    )
    sg.load(path, **(resumed := new_run(seed=2)))
    assert frozen(resumed) == frozen(train(run, 7))
    assert run["step"].loss_scale.scale == 2**19


def test_an_empty_dict_receives_all_that_was_saved(path):
    numbers = np.arange(6).reshape(2, 3)
    kinds = [
        "?",
        "i1",
        "u2",
        "i4",
        "u8",
        "f2",
        "f4",
        "f8",
        ml_dtypes.bfloat16,
        "c8",
        "c16",
        "U3",
        "S2",
        "M8[s]",
    ]
    saved = {
        "arrays": [numbers.astype(kind) for kind in kinds],
        "odd": {
            "scalar": np.array(1.5),
            "empty": np.zeros((0, 3)),
            "text": np.array("né"),
            "a.b": np.ones(1),
        },
        "values": [None, True, 2**100, 0.1, np.inf, "é\n", {"x": []}],
    }
    sg.save(path, meta=saved | {"numpy": np.float32(2)}, other={"x": np.ones(3)})
    sg.load(path, meta=(loaded := {}))
    assert frozen(loaded) == frozen(saved | {"numpy": 2.0})


@pytest.mark.parametrize("shape", [(5, 7), (1100, 1000), (2, 1_100_000)])
@pytest.mark.parametrize(
    "layout",
    [np.asfortranarray, lambda a: a[::-1].copy()[::-1], lambda a: a.astype(">f4")],
    ids=["F", "back", "big"],
)
def test_any_layout_is_written_in_c_order_and_filled_in_place(path, shape, layout):
    table = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    sg.save(path, part={"table": layout(table)})
    assert_array_equal(safetensors.numpy.load_file(path)["part.table"], table)
    target = layout(np.zeros_like(table))
    sg.load(path, part={"table": target})
    assert_array_equal(target, table)


def test_the_safetensors_library_reads_a_checkpoint(path):
    run = train(new_run(), 2)
    sg.save(path, **run, ids={"users": np.array(["ann", "bo"])})
    tensors = dict(safetensors.deserialize(path.read_bytes()))
    assert tensors["model.table.weight"]["dtype"] == "BF16"
    assert tensors["model.table.weight"]["data"] == run["model"].table.weight.data.tobytes()
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["format_version"] == "1"
        assert_array_equal(file.get_tensor("optimizer.0.exp_avg"), run["optimizer"].state[0]["exp_avg"])
        assert file.get_tensor("ids.users").view("<U3").tolist() == [["ann"], ["bo"]]


@pytest.mark.parametrize("kind", ["PCG64", "MT19937", "Philox", "SFC64"])
def test_generators(path, kind):
    first, second = (np.random.Generator(getattr(np.random, kind)(seed)) for seed in (0, 1))
    first.random(3, np.float32)
    sg.save(path, rng=first)
    sg.load(path, rng=second)
    assert_array_equal(first.random(9, np.float32), second.random(9, np.float32))


def test_a_generator_position_out_of_bounds_is_refused(path):
    rng = np.random.Generator(np.random.MT19937(0))
    state = rng.bit_generator.state
    state["state"]["pos"] = 10**9
    sg.save(path, rng=state)
    with pytest.raises(sg.CheckpointError, match="pos"):
        sg.load(path, rng=rng)


def test_parameters_in_a_dict_and_parts_that_give_copies(path):
    class Average:
        def __init__(self, value):
            self.mean = np.full(10_000, value)

        def state_dict(self):
            return {"mean": self.mean.copy()}

        def load_state_dict(self, state):
            self.mean = state["mean"].copy()

    sg.save(path, bare={"w": sg.Parameter(np.ones(2)), "log": [1, 2]}, average=Average(3.0))
    param, log, average = sg.Parameter(np.zeros(2)), [9], Average(0.0)
    sg.load(path, bare=(bare := {"w": param, "log": log}), average=average)
    assert bare["w"] is param
    assert (param.data.tolist(), log, set(average.mean)) == ([1, 1], [1, 2], {3})


@pytest.mark.parametrize("as_part", [lambda layer: layer, lambda layer: {"weight": layer.weight}])
def test_loading_makes_older_pullbacks_stale(path, as_part):
    layer = sg.nn.Embedding(3, 2, seed=0)
    sg.save(path, model=layer)
    out, pullback = sg.vjp(lambda: layer([1]) ** 2, wrt=layer)
    sg.load(path, model=as_part(layer))
    with pytest.raises(RuntimeError, match="updated"):
        pullback(out)


def test_a_frozen_table_is_accepted_while_it_equals_the_saved_one(path):
    def build(value):
        model = sg.nn.Module()
        model.frozen = sg.Parameter(np.broadcast_to(value, (3, 2)))
        model.trained = sg.Parameter(np.zeros(2))
        return model

    saved, model = build(1.0), build(1.0)
    saved.trained.data[:] = 5
    sg.save(path, model=saved)
    sg.load(path, model=model)
    assert_array_equal(model.trained.data, [5, 5])
    with pytest.raises(sg.CheckpointError, match="read-only here, and differs"):
        sg.load(path, model=build(2.0))


def test_grow_keeps_the_new_rows_and_their_fresh_state(path):
    old, new = train(new_run(), 5), new_run(seed=1, rows=15)
    sg.save(path, **old)
    table = new["model"].table.weight.data
    expected = np.concatenate([old["model"].table.weight.data, table[10:]])
    with pytest.raises(sg.CheckpointError, match=r"\(10, 4\).*\(15, 4\).*grow=True"):
        sg.load(path, **new)
    sg.load(path, grow=True, **new)
    assert_array_equal(table, expected)
    moments = [run["optimizer"].state[0]["exp_avg"] for run in (old, new)]
    assert_array_equal(moments[1], np.pad(moments[0], [(0, 5), (0, 0)]))


@pytest.mark.parametrize("kind", ["EmbeddingCollection", "EmbeddingBagCollection"])
def test_each_field_of_a_collection_grows_by_itself(path, kind):
    def build(rows, seed):
        model = getattr(sg.nn, kind)(rows, 2, seed=seed)
        return {"model": model, "optimizer": sg.optim.RowWiseAdagrad(model)}

    old, new = build([2, 3], 0), build([4, 4], 1)
    old["optimizer"].step([np.arange(1.0, 6).repeat(2).reshape(5, 2)])
    sg.save(path, **old)
    expected = new["model"].weight.data.copy()
    expected[[0, 1, 4, 5, 6]] = old["model"].weight.data
    sg.load(path, grow=True, **new)
    assert_array_equal(new["model"].weight.data, expected)
    assert_array_equal(new["optimizer"].state[0]["sum"], [1, 4, 0, 0, 9, 16, 25, 0])
    with pytest.raises(sg.CheckpointError, match=r"fields of \[2, 3\] rows"):
        sg.load(path, grow=True, **build([3, 2], 1))


def test_streams_and_shards_keep_the_global_row_order(path):
    table = np.arange(3000 * 500, dtype=np.float32).reshape(3000, 500)
    Snapshot({"m": {"w": table[::3]}}).write(path, {"m.w": Stream(3000, np.array_split(table, 7))})
    ids = np.arange(1, 3010, 2)
    local = np.full((len(ids), 500), -1, np.float32)
    with Restore(path, Snapshot({"m": {"w": local}}), True, {"m.w": OwnRows(3010, ids)}) as restore:
        restore.apply()
    assert_array_equal(local, np.pad(table[1::2], [(0, 5), (0, 0)], constant_values=-1))


def replace_bytes(old, new):
    return lambda data: data.replace(old, new)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a safetensors file"),
        (lambda data: b"user,item,rating\n1,2,3\n", "not a safetensors file"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\0", "after its last array"),
        (lambda data: safetensors.numpy.save({"model.table.weight": np.ones(2)}), "not written by sg.save"),
        (replace_bytes(b'"format_version":"1"', b'"format_version":"2"'), "format version is '2'"),
        (replace_bytes(b"PCG64", b"PCG65"), "refused its saved state"),
        (replace_bytes(b"clean_steps", b"other_steps"), "step refused"),
    ],
)
def test_a_damaged_file_is_refused_before_anything_is_overwritten(path, damage, message):
    sg.save(path, **train(new_run(rows=1000), 2))
    path.write_bytes(damage(path.read_bytes()))
    run = new_run(seed=1, rows=1000)
    before = frozen(run)
    with pytest.raises(sg.CheckpointError, match=f"{path.name}.*{message}"):
        sg.load(path, **run)
    assert frozen(run) == before


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"extra": {"x": np.zeros((3, 3))}}, "shape"),
        ({"extra": {"x": np.zeros((1, 2))}}, "shape"),
        ({"extra": {"x": np.zeros((2, 2), np.float32)}}, "float64.*float32"),
        ({"extra": {"x": np.broadcast_to(0.0, (2, 2))}}, "read-only"),
        ({"extra": {"y": np.zeros(1)}}, "no array 'extra.y'"),
        ({"extra": {"epoch": 0}}, "lacks the keys"),
        ({"extra": sg.SpikeGuard()}, "no place"),
        ({"absent": {}}, "no part 'absent'"),
    ],
)
def test_a_mismatch_in_the_last_part_leaves_the_first_alone(path, last, message):
    sg.save(path, **train(new_run(), 2), extra={"x": np.ones((2, 2))})
    parts = new_run(seed=1) | last
    before = frozen(parts)
    with pytest.raises(sg.CheckpointError, match=message):
        sg.load(path, grow=True, **parts)
    assert frozen(parts) == before


def cycle():
    part = {}
    part["self"] = part
    return part


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({}, "at least one part"),
        ({"epoch": 3}, "epoch must have a state_dict"),
        ({"grow": {}}, "'grow'"),
        ({"m": {"f": print}}, r"m\.f must be an array or a JSON value"),
        ({"m": {1: 2}}, "keys of m must be strings"),
        ({"m": {"ids": np.array(["a"], object)}}, r"astype\(str\)"),
        ({"m": {"a.b": np.ones(1), "a": {"b": np.ones(1)}}}, "both be saved"),
        ({"m": cycle()}, "contains itself"),
    ],
)
def test_what_cannot_be_saved_leaves_no_file(path, parts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sg.save(path, **parts)
    assert not list(path.parent.iterdir())


def test_paths_that_are_not_files(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for call in (sg.save, sg.load):
        with pytest.raises(ValueError, match="regular file"):
            call(pipe, m={})
        with pytest.raises(IsADirectoryError):
            call(tmp_path, m={})
        with pytest.raises(FileNotFoundError):
            call(tmp_path / "absent" / "run", m={})


def test_a_link_and_the_permissions_survive_a_save(path):
    sg.save(path, m={"epoch": 1})
    path.chmod(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    sg.save(link, m={"epoch": 2})
    sg.load(path, m=(loaded := {}))
    assert (loaded, link.is_symlink(), stat.S_IMODE(path.stat().st_mode)) == ({"epoch": 2}, True, 0o600)


def test_the_file_is_synced_before_the_rename_and_the_directory_after(path, monkeypatch):
    events = []
    monkeypatch.setattr(
        os, "fsync", lambda fd: events.append((stat.S_ISDIR(os.fstat(fd).st_mode), path.exists()))
    )
    sg.save(path, m={})
    assert events == [(False, False), (True, True)]


@pytest.mark.parametrize("fate", ["killed", "full"])
def test_a_kill_or_a_full_disk_during_a_save_leaves_the_previous_file(path, fate):
    sg.save(path, m={"epoch": 1})
    previous = path.read_bytes()
    output = python(
        """
import os, resource, signal, sys
import numpy as np, sparse_grad as sg
if os.fork():
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    sys.exit()
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
if sys.argv[2] == "killed":  # at the moment when the first MiB has been written
    signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
try:
    sg.save(sys.argv[1], m={"table": np.ones(1 << 20)})
except OSError:
    sys.exit(3)
""",
        path,
        fate,
    )
    assert (int(output), len(list(path.parent.iterdir()))) == {
        "killed": (-signal.SIGKILL, 2),
        "full": (3, 1),
    }[fate]
    assert path.read_bytes() == previous
    sg.save(path, m={"epoch": 2})
    assert list(path.parent.iterdir()) == [path]


def test_a_save_does_not_clear_away_another_that_is_under_way(path):
    def rows():
        yield np.ones(100_000)
        sg.save(path, m={"w": np.zeros(1)})
        yield np.ones(1)

    Snapshot({"m": {"w": np.ones(1)}}).write(path, {"m.w": Stream(100_001, rows())})
    sg.load(path, m=(loaded := {}))
    assert loaded["w"].sum() == 100_001


@pytest.mark.parametrize("order", ["C", "F"])
def test_no_second_copy_of_a_table(path, order):
    model = sg.nn.Embedding.from_weight(np.ones((160_000, 64), np.float32, order))
    parts = {"model": model, "optimizer": sg.optim.Adagrad(model)}
    tracemalloc.start()
    try:
        sg.save(path, **parts)
        sg.load(path, **parts)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < model.weight.data.nbytes / 4


@pytest.mark.skipif(sys.platform != "linux", reason="needs an enforced RLIMIT_AS and /proc")
def test_absurd_sizes_are_refused_under_a_memory_cap(path):
    sg.save(path, m={"w": np.ones(4, np.uint8)})
    data = path.read_bytes()
    header = json.loads(data[8:-4])
    files = [size.to_bytes(8, "little") + data[8:] for size in (2**64 - 1, 2**40, 99_000_000)]
    for shape, end in [
        ([2**40], 2**40),
        ([2**40], 4),
        ([2**62, 2**62, 0], 0),
        ([10**30], 10**30),
        ([-4, -1], 4),
    ]:
        header["m.w"] = {"dtype": "U8", "shape": shape, "data_offsets": [0, end]}
        text = json.dumps(header).encode()
        files.append(len(text).to_bytes(8, "little") + text + data[-4:][:end])
    for number, content in enumerate(files):
        path.with_name(f"{number}.bad").write_bytes(content)
    output = python(
        """
import resource, sys, pathlib, sparse_grad as sg
cap = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + (32 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in pathlib.Path(sys.argv[1]).glob("*.bad"):
    try:
        sg.load(path, m={})
    except sg.CheckpointError:
        print("refused")
""",
        path.parent,
    )
    assert output.split() == ["refused"] * len(files)


class Trainer:
    def __init__(self, rows_per_field, seed):
        self.model = sg.nn.EmbeddingCollection(rows_per_field, 2, seed=seed)
        self.optimizer = sg.optim.Adagrad(self.model)

    def state_dict(self):
        return {"model": {**self.model.state_dict()}, "optimizer": self.optimizer.state_dict().copy()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


@pytest.mark.parametrize("part", [lambda trainer: trainer, Trainer.state_dict])
def test_fields_grow_by_themselves_inside_other_state(path, part):
    small, large = Trainer([2, 3], 0), Trainer([4, 3], 1)
    small.optimizer.state[0]["sum"][:, 0] = [1, 2, 3, 4, 5]
    sg.save(path, run=part(small))
    sg.load(path, run=part(large), grow=True)
    assert_array_equal(large.model.table(0)[:2], small.model.table(0))
    assert_array_equal(large.model.table(1), small.model.table(1))
    assert_array_equal(large.optimizer.state[0]["sum"][:, 0], [1, 2, 0, 0, 3, 4, 5])


def test_several_fields_do_not_grow_into_a_bare_array(path):
    sg.save(path, model=sg.nn.EmbeddingCollection([2, 3], 2))
    with pytest.raises(sg.CheckpointError, match=r"saved with shape \(5, 2\)"):
        sg.load(path, model={"weight": np.zeros((7, 2), np.float32)}, grow=True)


def test_an_optimizer_with_its_parameters_in_another_order_is_refused(path):
    model = {"users": sg.Parameter(np.zeros((3, 2))), "items": sg.Parameter(np.ones((3, 2)))}
    sg.save(path, model=model, optimizer=sg.optim.Adam(list(model.values())))
    with pytest.raises(sg.CheckpointError, match=r"saved for model.users, but is for model.items"):
        sg.load(path, model=model, optimizer=sg.optim.Adam(list(model.values())[::-1]))


def test_a_parameter_saved_under_two_names_may_load_into_two(path):
    model, best = sg.nn.Embedding(3, 2, seed=0), sg.nn.Embedding(3, 2, seed=1)
    sg.save(path, model=model, best=model, optimizer=sg.optim.Adam(model))
    sg.load(path, model=model, best=best, optimizer=sg.optim.Adam(model))
    assert_array_equal(best.weight.data, model.weight.data)


def test_a_state_dict_keeps_no_table_alive():
    model = sg.nn.Embedding(3, 2)
    table = weakref.ref(model.state_dict()["weight"])
    del model
    assert table() is None
