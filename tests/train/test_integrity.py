"""A load gives what one save wrote, or raises and changes nothing."""

import json
import subprocess
import sys
from collections import UserDict

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import xxhash
from numpy.testing import assert_array_equal

import sparse_grad as sg
from sparse_grad.train._file import CheckpointFile
from sparse_grad.train._restore import OwnRows, Restore
from sparse_grad.train._snapshot import Snapshot
from tests.train.runs import frozen, new_run, train
from tests.train.stored import joined, split, with_a_flipped_bit, without_checksums


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def assert_refused(path, parts, message, **options):
    before = frozen(parts)
    with pytest.raises(sg.CheckpointError, match=f"{path.name}.*{message}"):
        sg.load(path, **parts, **options)
    assert frozen(parts) == before


def test_a_flipped_bit_in_any_array_of_a_run_is_refused(path):
    sg.save(path, **train(new_run(rows=1000), 2))
    data, run = path.read_bytes(), new_run(seed=1, rows=1000)
    names = split(data)[0].keys() - {"__metadata__"}
    assert len(names) >= 9
    for name in names:
        path.write_bytes(with_a_flipped_bit(data, name))
        assert_refused(path, run, f"'{name}' is damaged")


TARGETS = {
    "in place": lambda rows: {"last": np.zeros((rows, 3))},
    "strided": lambda rows: {"last": np.zeros((3, rows)).T},
    "grown": lambda rows: {"last": np.zeros((rows + 1, 3))},
    "read-only": lambda rows: {"last": np.broadcast_to(1.0, (rows, 3))},
    "new": lambda rows: {},
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("rows", "position"), [(1, 0), (200_001, 0), (200_001, 1 << 22), (200_001, -1)])
def test_a_flipped_bit_is_refused_however_the_array_is_read(path, target, rows, position):
    sg.save(path, m={"first": np.ones(1000), "last": np.ones((rows, 3))})
    path.write_bytes(with_a_flipped_bit(path.read_bytes(), "m.last", position))
    part = {"first": np.zeros(1000), **TARGETS[target](rows)}
    assert_refused(path, {"m": part}, "'m.last' is damaged", grow=True)


def test_damage_to_the_arrays_of_another_part_is_no_obstacle(path):
    sg.save(path, model={"w": np.ones(3)}, optimizer={"sum": np.ones(3)})
    path.write_bytes(with_a_flipped_bit(path.read_bytes(), "optimizer.sum"))
    sg.load(path, model=(model := {}))
    assert_array_equal(model["w"], [1, 1, 1])


@pytest.mark.parametrize(
    ("old", "new"),
    [(b'epoch\\":3', b'epoch\\":7'), (b'steps\\":2', b'steps\\":3'), (b"[5,7]", b"[7,5]"), (b"I16", b"U16")],
)
def test_a_plausible_change_to_the_header_is_refused(path, old, new):
    sg.save(path, **train(new_run(), 2), meta={"epoch": 3, "ids": np.ones((5, 7), np.int16)})
    path.write_bytes(path.read_bytes().replace(old, new))
    assert_refused(path, new_run(seed=1) | {"meta": {}}, "header is damaged")


@pytest.mark.parametrize(
    ("key", "message"),
    [(b'"checksums"', "checksums is damaged"), (b'"header_checksum"', "header is damaged")],
)
def test_damage_to_the_name_of_a_checksum_does_not_switch_it_off(path, key, message):
    sg.save(path, model={"w": np.ones(3)})
    path.write_bytes(path.read_bytes().replace(key, key.replace(b"k", b"j")))
    assert_refused(path, {"model": {"w": np.zeros(3)}}, message)


class Log:
    def __init__(self, *lines):
        self.lines = list(lines)

    def state_dict(self):
        return {"lines": self.lines}

    def load_state_dict(self, state):
        self.lines[:] = state["lines"]


def test_a_refusal_restores_a_part_that_refills_its_own_list(path):
    sg.save(path, log=Log("saved"))
    path.write_bytes(path.read_bytes().replace(b"saved", b"raved"))
    assert_refused(path, {"log": Log("present")}, "header is damaged")


def test_only_an_older_file_may_lack_the_parameters_inside_a_record(path):
    sg.save(path, model=(saved := sg.nn.Embedding(3, 2, seed=0)))
    model = sg.nn.Embedding(3, 2, seed=1)
    model.extras = UserDict(gain=sg.Parameter(np.full(2, 5.0)))
    assert_refused(path, {"model": model}, "no array 'model.extras.gain'")
    path.write_bytes(without_checksums(path.read_bytes()))
    with pytest.warns(UserWarning, match=r"did not save \['model.extras.gain'\]"):
        sg.load(path, model=model)
    assert_array_equal(model.weight.data, saved.weight.data)
    assert_array_equal(model.extras["gain"].data, [5, 5])
    model.bias = sg.Parameter(np.zeros(2))
    assert_refused(path, {"model": model}, "no array 'model.bias'")


def test_an_older_optimizer_state_finds_its_parameters_among_those_inside_a_record(path):
    def build(**extras):
        model = sg.nn.Module()
        model.extras = UserDict(extras)
        model.first, model.second = sg.Parameter(np.zeros(2)), sg.Parameter(np.zeros(2))
        return {"model": model, "optimizer": sg.optim.Adam(model)}

    old, new = build(), build(gain=sg.Parameter(np.ones(2)))
    old["optimizer"].step([np.full(2, 10.0), np.full(2, 20.0)])
    sg.save(path, **old)
    path.write_bytes(without_checksums(path.read_bytes()))
    with pytest.warns(UserWarning, match="optimizer.0.exp_avg"):
        sg.load(path, **new)
    state = new["optimizer"].state_dict()
    assert [state[f"{position}.exp_avg"][0] for position in range(3)] == pytest.approx([0, 1, 2])
    assert (state["steps"], state["parameter_steps"]) == (1, [0, 1, 1])


def test_the_checksums_are_those_of_the_documented_format(path):
    sg.save(path, m={"z": np.arange(700_000.0), "a": np.ones((2, 3), ">i2").T, "none": np.ones(0)})
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    tensors = safetensors.numpy.load_file(path)
    data = {name: array.tobytes() for name, array in tensors.items()}
    pieces = {"m.z": [data["m.z"][: 1 << 22], data["m.z"][1 << 22 :]], "m.a": [data["m.a"]], "m.none": []}
    expected = {name: list(map(xxhash.xxh3_64_hexdigest, pieces[name])) for name in pieces}
    assert json.loads(metadata["checksums"]) == expected
    layouts = '[["m.a","I16",[3,2]],["m.none","F64",[0]],["m.z","F64",[700000]]]'
    text = metadata["parts"] + metadata["arrays"] + layouts
    assert metadata["header_checksum"] == xxhash.xxh3_64_hexdigest(text.encode())


def test_a_file_that_the_safetensors_library_repacked_still_loads(path):
    saved = {"z": np.arange(3.0), "a": np.ones(2), "text": np.array(["né"]), "epoch": 3}
    sg.save(path, m=saved)
    metadata = split(path.read_bytes())[0]["__metadata__"]
    path.write_bytes(safetensors.numpy.save(safetensors.numpy.load(path.read_bytes()), metadata))
    sg.load(path, m=(loaded := {}))
    assert frozen(loaded) == frozen(saved)


def test_a_file_without_checksums_loads(path):
    sg.save(path, **(run := train(new_run(), 2)))
    path.write_bytes(without_checksums(path.read_bytes()))
    sg.load(path, **(resumed := new_run(seed=1)))
    assert frozen(resumed) == frozen(run)


def test_a_load_in_stages_keeps_to_one_file(path):
    sg.save(path, settings={"version": 1}, model={"w": np.ones(3)})
    settings, model = {}, {}
    with CheckpointFile(path) as file:
        sg.load(file, settings=settings)
        assert not file.was_replaced()
        sg.save(path, settings={"version": 2}, model={"w": np.full(3, 2.0)})
        assert file.was_replaced()
        sg.load(file, model=model)
    assert (settings, model["w"].tolist()) == ({"version": 1}, [1, 1, 1])


@pytest.mark.parametrize("key", ["\ud800", "caf\udce9.csv", "\udc00\ud800", "é😀"])
def test_any_string_may_be_a_key(path, key):
    sg.save(path, **{key: {key: np.ones(2), "text": key}})
    assert [array.tolist() for array in safetensors.numpy.load_file(path).values()] == [[1, 1]]
    sg.load(path, **{key: (part := {key: np.zeros(2)})})
    assert (part[key].tolist(), part["text"]) == ([1, 1], key)


def test_an_older_file_with_a_lone_surrogate_in_a_name_loads(path):
    sg.save(path, m={"\ud800": np.ones(2)})
    header, arrays = split(without_checksums(path.read_bytes()))
    header["m.\ud800"] = header.pop("m.\\ud800")
    header["__metadata__"]["arrays"] = json.dumps({"m.\ud800": {"path": ["m", "\ud800"]}})
    path.write_bytes(joined(header, arrays))
    sg.load(path, m={"\ud800": (array := np.zeros(2))})
    assert_array_equal(array, [1, 1])


def test_a_surrogate_and_its_spelling_are_not_confused(path):
    with pytest.raises(ValueError, match="both be saved"):
        sg.save(path, m={"\ud800": np.ones(1), "\\ud800": np.ones(1)})


@pytest.mark.parametrize("threads", [1, 3])
def test_every_piece_of_a_large_array_is_verified(path, monkeypatch, threads):
    monkeypatch.setattr("sparse_grad.train._file.get_num_threads", lambda: threads)
    sg.save(path, m={"w": np.arange(1_800_000.0).reshape(-1, 3)})
    data = path.read_bytes()
    sg.load(path, m={})
    for position in ((1 << 22) - 1, 1 << 22, 1 << 23, -1):
        path.write_bytes(with_a_flipped_bit(data, "m.w", position))
        assert_refused(path, {"m": {}}, "'m.w' is damaged")


@pytest.mark.parametrize(("position", "spared"), [(0, 174_763), (1 << 22, 174_761)])
def test_a_shard_verifies_the_pieces_that_hold_its_rows(path, position, spared):
    def load_row(row):
        shard = np.zeros((1, 3))
        with Restore(
            path, Snapshot({"m": {"w": shard}}), shards={"m.w": OwnRows(200_000, np.array([row]))}
        ) as restore:
            restore.apply()
        return shard

    sg.save(path, m={"w": np.ones((200_000, 3))})
    path.write_bytes(with_a_flipped_bit(path.read_bytes(), "m.w", position))
    assert_array_equal(load_row(spared), 1)
    with pytest.raises(sg.CheckpointError, match="is damaged"):
        load_row(174_762)  # it lies across the first two pieces


def test_a_large_array_loads_while_python_exits(path):
    sg.save(path, m={"w": np.arange(3_000_000.0)})
    program = f"""
import atexit, rowtensor, sparse_grad as sg
rowtensor.set_num_threads(2)
atexit.register(lambda: (sg.load({str(path)!r}, m=(m := {{}})), print(m["w"].sum())))
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert float(output) == 3_000_000 * 2_999_999 / 2
