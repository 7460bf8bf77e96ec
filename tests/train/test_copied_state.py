"""A table's fields keep their rows through state dicts that users build."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sparse_grad as sg


class Wrapper:
    """It hides its layer in closures."""

    def __init__(self, layer, copied):
        self.state_dict = lambda: {key: copied(array) for key, array in layer.state_dict().items()}
        self.load_state_dict = layer.load_state_dict


def collections():
    return sg.nn.EmbeddingCollection([3, 3], 2, seed=0), sg.nn.EmbeddingCollection([5, 5], 2, seed=1)


@pytest.mark.parametrize("copied", [lambda a: a.copy(), copy.deepcopy, lambda a: a.astype(np.float64)])
def test_a_copy_keeps_its_fields(tmp_path, copied):
    small, large = collections()
    new_rows = large.table(1)[3:].copy()
    sg.save(tmp_path / "run", model=Wrapper(small, copied))
    sg.load(tmp_path / "run", model=Wrapper(large, copied), grow=True)
    for field in range(2):
        assert_array_equal(large.table(field)[:3], small.table(field))
    assert_array_equal(large.table(1)[3:], new_rows)


@pytest.mark.parametrize("copied", [np.array, np.copy, lambda a: a + 0])
def test_an_array_that_has_lost_its_fields_does_not_grow(tmp_path, copied):
    small, large = collections()
    before = large.weight.data.copy()
    sg.save(tmp_path / "run", model=Wrapper(small, copied))
    with pytest.raises(sg.CheckpointError, match=r"fields of \(5, 5\)"):
        sg.load(tmp_path / "run", model=Wrapper(large, copied), grow=True)
    assert_array_equal(large.weight.data, before)


def test_a_copy_of_a_plain_table_grows(tmp_path):
    small, large = sg.nn.Embedding(3, 2, seed=0), sg.nn.Embedding(5, 2, seed=1)
    sg.save(tmp_path / "run", model=Wrapper(small, np.array))
    sg.load(tmp_path / "run", model=Wrapper(large, np.array), grow=True)
    assert_array_equal(large.weight.data[:3], small.weight.data)


def test_the_arrays_of_a_state_dict_compute_and_pickle_as_plain_ones():
    layer = collections()[0]
    for array in layer.state_dict()["weight"], sg.optim.Adagrad(layer).state_dict()["0.sum"]:
        assert type(array * 2) is type(pickle.loads(pickle.dumps(array))) is np.ndarray
        assert type(array.sum()) is np.float32
        assert repr(array).startswith("array(")
