from importlib import import_module

import pytest

# A new back end joins the suite by a row here.
BACKENDS = {
    "cpu": ("sparse_grad.torch._backend.cpu", "cpu"),
    "reference": ("tests.torch.backend.reference", "cpu"),
}


@pytest.fixture(params=BACKENDS.values(), ids=BACKENDS)
def device(request, monkeypatch):
    """A device, on which the back end under test does the work."""
    module, name = request.param
    device = pytest.importorskip("torch").empty(0, device=name).device
    backend = import_module(module)
    monkeypatch.setitem(import_module("sparse_grad.torch._backend").backends, device, backend)
    monkeypatch.setattr(backend, "least_size", lambda device, lookups=0: 0)
    return device


@pytest.fixture
def backend(device):
    return import_module("sparse_grad.torch._backend").backends[device]
