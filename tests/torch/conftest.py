import pytest


@pytest.fixture(params=["float64", "float32"])
def each_precision(request, monkeypatch):
    """The twins that `build` makes are of this dtype."""
    monkeypatch.setattr("tests.torch.twins.DTYPE", getattr(pytest.importorskip("torch"), request.param))
