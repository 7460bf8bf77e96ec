"""The body of a test that is marked `ranks(2, 3)` runs on each rank of a job of two, and then of three.

Its arguments are pickled.
"""

import inspect
from functools import partial

import pytest


def pytest_generate_tests(metafunc):
    if (marker := metafunc.definition.get_closest_marker("ranks")) and marker.args:
        metafunc.parametrize("n_ranks", marker.args, ids="{} ranks".format, indirect=True)


@pytest.fixture(autouse=True)
def n_ranks(request, pool):
    return getattr(request, "param", None)


@pytest.fixture(scope="session")
def pool(request):
    if not pytest.importorskip("torch").distributed.is_gloo_available():
        pytest.skip("this PyTorch has no gloo")
    if not pytest.importorskip("sparse_grad.torch._internals").can_guard:
        pytest.skip("this build of PyTorch can't guard tables, so they stay dense")
    from tests.torch.ranks import Pool

    pool = Pool(request.config.getoption("--tables-on"))
    yield pool
    pool.close()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    fixtures, function = pyfuncitem.funcargs, pyfuncitem.function
    if fixtures["n_ranks"] is None:
        return None
    arguments = {name: fixtures[name] for name in inspect.signature(function).parameters}
    if failures := fixtures["pool"].run(fixtures["n_ranks"], partial(function, **arguments)):
        pytest.fail("\n".join(f"Rank {rank}: {why}" for rank, why in failures.items()), pytrace=False)
    return True
