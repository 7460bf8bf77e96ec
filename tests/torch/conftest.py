from importlib import import_module

import pytest

# The back ends that `device` puts to the test, for each choice of `--tables-on`. A new one joins here.
TRITON = {"triton": "sparse_grad.torch._backend.triton"}
BACKENDS = {
    "cpu": {"cpu": "sparse_grad.torch._backend.cpu", "reference": "tests.torch.backend.reference"},
    "interpreter": TRITON,
    "fake": TRITON,
    "cuda": TRITON,
}


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        backends = BACKENDS[metafunc.config.getoption("--tables-on")]
        metafunc.parametrize("device", backends.values(), ids=list(backends), indirect=True)


@pytest.fixture
def device(request, monkeypatch):
    """A device, on which the back end under test takes tables of any size."""
    device, backend = import_module("tests.torch.devices").DEVICE, import_module(request.param)
    monkeypatch.setitem(import_module("sparse_grad.torch._backend").backends, device, backend)
    monkeypatch.setattr(backend, "least_size", lambda device, gradient=None: 0)
    return device


@pytest.fixture
def backend(device):
    return import_module("sparse_grad.torch._backend").backends[device]


@pytest.fixture(params=["float64", pytest.param("float32", marks=pytest.mark.thorough)])
def each_precision(request, monkeypatch):
    """The twins that `build` makes are of this dtype."""
    monkeypatch.setattr("tests.torch.twins.DTYPE", getattr(pytest.importorskip("torch"), request.param))
