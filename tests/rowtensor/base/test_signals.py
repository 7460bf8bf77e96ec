"""Signal handlers wait for the end of an uninterrupted block."""

import _thread
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from rowtensor._kernels import uninterrupted
from tests.rowtensor.samples import run_python

HELD = [signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2]


@pytest.fixture(autouse=True)
def handlers_are_put_back():
    before = {number: signal.getsignal(number) for number in HELD}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("send", [signal.raise_signal, _thread.interrupt_main])
@pytest.mark.parametrize("number", HELD)
def test_a_handler_runs_once_after_the_outermost_block(number, send):
    events = []
    signal.signal(number, lambda number, frame: events.append(number))
    with uninterrupted:
        with uninterrupted:
            send(number)
        events.append("written")
    send(number)
    assert events == ["written", number, number]


def test_every_handler_runs_though_the_block_and_a_handler_raise():
    events = []
    signal.signal(signal.SIGTERM, lambda number, frame: events.append(number))

    def fail():
        with uninterrupted:
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGTERM)
            raise OSError

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert events == [signal.SIGTERM]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_handler_chosen_within_the_block_stays():
    with uninterrupted:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN


def test_another_thread_neither_holds_nor_releases():
    def handler_within():
        with uninterrupted:
            return signal.getsignal(signal.SIGINT)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(handler_within).result() is signal.default_int_handler
        with uninterrupted:
            pool.submit(handler_within).result()
            assert signal.getsignal(signal.SIGINT) is not signal.default_int_handler


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_its_handlers_back():
    with uninterrupted:
        if not (child := os.fork()):
            os._exit(signal.getsignal(signal.SIGINT) is not signal.default_int_handler)
    assert os.waitpid(child, 0)[1] == 0


def test_a_handler_installed_from_c_stays():
    code = """
import faulthandler, signal, sys
from rowtensor._kernels import uninterrupted
signal.signal(signal.SIGUSR1, lambda *_: print("Python's handler"))
faulthandler.register(signal.SIGUSR1, sys.stdout, all_threads=False)
with uninterrupted:
    signal.raise_signal(signal.SIGUSR1)
signal.raise_signal(signal.SIGUSR1)
"""
    output = run_python(code)
    assert output.count("most recent call first") == 2
    assert "Python's handler" not in output


def test_a_storm_of_signals_never_splits_a_block():
    code = """
import signal
from rowtensor._kernels import uninterrupted

def interrupt(number, frame):
    raise KeyboardInterrupt

for number in (signal.SIGINT, signal.SIGALRM, signal.SIGUSR2):
    signal.signal(number, interrupt)
first = second = 0
for attempt in range(2000):
    try:
        signal.setitimer(signal.ITIMER_REAL, 1e-6 * (1 + attempt % 50))
        while True:
            with uninterrupted:
                first += 1
                sum(range(9))
                second += 1
    except KeyboardInterrupt:
        assert first == second
        assert all(signal.getsignal(n) is interrupt for n in (signal.SIGINT, signal.SIGALRM, signal.SIGUSR2))
print(first)
"""
    assert int(run_python(code)) > 0
