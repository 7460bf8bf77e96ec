"""Code that is written for the Array API can be differentiated."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sparse_grad as sg

X = np.sin(np.arange(6.0) ** 2).reshape(3, 2)


def portable(x):
    xp = x.__array_namespace__(api_version="2022.12")
    x = xp.asarray(x, dtype=xp.float64, device=x.device)
    assert xp.isdtype(x.dtype, "real floating")
    x = xp.concat([x, xp.ones((1, 2), dtype=x.dtype, device=x.device)]).to_device(x.device)
    centred = x - xp.mean(x, axis=0, keepdims=True)
    gram = xp.permute_dims(centred, (1, 0)) @ xp.asarray(centred, copy=True)
    return xp.linalg.trace(xp.pow(gram, 2)) + xp.sum(xp.atan2(xp.linalg.eigvalsh(gram), xp.asarray(2.0)))


def test_portable_code_has_numpys_value_and_a_gradient():
    sg.check_grads(portable, (X,), order=2)
    w = sg.Parameter(X.astype(np.float32))
    value, gradient = sg.value_and_grad(lambda: portable(w), wrt=w)()
    assert_allclose([value, portable(w)], portable(X), rtol=1e-6)
    assert_allclose(gradient, sg.grad(portable)(X), rtol=1e-5)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x.__array_namespace__(api_version="1999.1"), "1999.1"),
        (lambda x: x.__array_namespace__().asarray(x, device="cuda"), "cuda"),
        (lambda x: x.__array_namespace__().asarray(x, dtype=np.float32, copy=False), "takes a copy"),
    ],
)
def test_what_the_standard_refuses(misuse, message):
    with pytest.raises(ValueError, match=message):
        sg.vjp(misuse, X)
