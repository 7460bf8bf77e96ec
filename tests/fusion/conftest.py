import pytest

from sparse_grad.fusion._fuser import Fuser


@pytest.fixture(autouse=True)
def fuse_any_size(monkeypatch):
    monkeypatch.setattr(Fuser, "least", 0)


@pytest.fixture
def passes(monkeypatch):
    """The shapes that each pass has written."""
    written = []
    monkeypatch.setattr(Fuser, "passed", lambda _, outputs: written.append([x.shape for x in outputs]))
    return written
