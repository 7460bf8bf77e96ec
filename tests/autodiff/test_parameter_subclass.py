"""Users' own kinds of Parameter."""

import copy

import numpy as np
from numpy.testing import assert_array_equal

import sparse_grad as sg


class Ones(sg.Parameter):
    def __init__(self, size):
        self.data, self.name, self.placement = np.ones(size), None, "local"


def test_a_constructor_may_set_the_attributes_itself():
    sg.optim.SGD(param := Ones(2), lr=0.5).step(np.ones(2))
    assert_array_equal(copy.deepcopy(param).data, [0.5, 0.5])
