import pytest


@pytest.fixture(autouse=True)
def small_tables_count(monkeypatch, request):
    """Most tests use tables that are too small to gain, since those train quickly."""
    if not pytest.importorskip("sparse_grad.torch._internals").can_guard:
        pytest.skip("this build of PyTorch can't guard tables, so they stay dense")
    monkeypatch.setattr("sparse_grad.torch._backend.cpu._LEAST_SIZE", 50)
    if request.config.getoption("--tables-on") != "cpu":
        monkeypatch.setattr("sparse_grad.torch._backend.triton.least_size", lambda device, gradient=None: 50)
