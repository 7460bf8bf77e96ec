"""Ctrl-C at every line of a call in turn."""

import signal
import sys


def interrupted_at(line, call):
    """Run `call`, with a SIGINT before its `line`-th line of Python. Return whether it got that far."""
    remaining = line

    def trace(frame, event, argument):
        nonlocal remaining
        if event == "line":
            remaining -= 1
            if remaining == -1:
                signal.raise_signal(signal.SIGINT)
        return trace

    handler, tracer = signal.signal(signal.SIGINT, signal.default_int_handler), sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(tracer)
        signal.signal(signal.SIGINT, handler)
    assert remaining >= 0, "the interrupt was lost"
    return False


def outcomes(build, stride=1):
    """The states that an interrupt can leave. `build` gives a call and a function for the state."""
    found, line = set(), 0
    while True:
        call, describe = build()
        if not interrupted_at(line, call):
            return found
        found.add(describe())
        line += stride


def before_and_after(build):
    call, describe = build()
    before = describe()
    call()
    return {before, describe()}
