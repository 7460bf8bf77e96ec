import importlib

import ml_dtypes  # noqa: F401  (so that NumPy knows the name "bfloat16", whichever tests run)
import pytest

PLACES = ["cpu", "interpreter", "fake", "cuda"]
# A test with one of these markers is deselected unless the tables are in one of its places.
NEEDS = {
    "cpu_backend": ["cpu"],
    "cpu_tensors": ["cpu", "interpreter"],
    "triton_backend": ["interpreter", "fake", "cuda"],
    "second_device": ["fake", "cuda"],
    "fake_device": ["fake"],
    "gpu": ["cuda"],
    "ranks": ["cpu", "interpreter", "cuda"],
}


def pytest_addoption(parser):
    parser.addoption(
        "--require-torch", action="store_true", help="fail if a test is skipped for want of PyTorch"
    )
    parser.addoption(
        "--tables-on",
        choices=PLACES,
        default="cpu",
        help="all but cpu run tests/torch on the Triton back end",
    )


def pytest_configure(config):
    for marker, places in NEEDS.items():
        config.addinivalue_line("markers", f"{marker}: runs only with --tables-on {' or '.join(places)}")
    config.addinivalue_line("markers", "thorough: left out of CI's runs under Triton's interpreter, for time")
    config.addinivalue_line(
        "markers", "core: one of the few tests on ranks that CI runs under the interpreter"
    )
    if config.getoption("--require-torch"):
        try:
            importlib.import_module("torch")
        except ImportError as error:
            raise pytest.UsageError(f"--require-torch: {error}") from None
    if (place := config.getoption("--tables-on")) != "cpu":
        importlib.import_module("tests.torch.devices").put_tables_on(place)


def pytest_collection_modifyitems(config, items):
    place = config.getoption("--tables-on")
    ruled_out = {marker for marker, places in NEEDS.items() if place not in places}
    deselected = {item for item in items if any(mark.name in ruled_out for mark in item.iter_markers())}
    config.hook.pytest_deselected(items=list(deselected))
    items[:] = [item for item in items if item not in deselected]


def pytest_sessionfinish(session):
    if not session.config.getoption("--require-torch"):
        return
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    for report in reporter.stats.get("skipped", []):
        if report.nodeid.startswith("tests/torch/"):
            reporter.write_line(f"\n--require-torch: {report.nodeid} was skipped", red=True)
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
