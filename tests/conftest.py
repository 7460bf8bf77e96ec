import importlib

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--require-torch", action="store_true", help="fail if a test is skipped for want of PyTorch"
    )


def pytest_configure(config):
    if config.getoption("--require-torch"):
        try:
            importlib.import_module("torch")
        except ImportError as error:
            raise pytest.UsageError(f"--require-torch: {error}") from None


def pytest_sessionfinish(session):
    if not session.config.getoption("--require-torch"):
        return
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    for report in reporter.stats.get("skipped", []):
        if report.nodeid.startswith("tests/torch/"):
            reporter.write_line(f"\n--require-torch: {report.nodeid} was skipped", red=True)
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
