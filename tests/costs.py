"""Measures of cost that need no clock, and know nothing of how the work is done."""

import gc
import sys
import tracemalloc
from contextlib import contextmanager


def work_of(function):
    """The calls and returns, of whatever functions, that calling `function` takes. Compare it with itself."""
    events = 0

    def count(*_):
        nonlocal events
        events += 1

    gc.collect()  # or the finalizers of older garbage might be counted
    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(None)
    return events


def bytes_allocated_by(function):
    """The bytes that calling `function` allocates, freed or not. A needless copy shows here.

    Our kernels' recycled blocks don't count, and earlier tests decide how many there are. So leave a margin.
    """
    total = before = 0

    def add_growth(*_):
        nonlocal total, before
        now, peak = tracemalloc.get_traced_memory()
        total, before = total + peak - before, now
        tracemalloc.reset_peak()

    tracemalloc.start()
    sys.setprofile(add_growth)
    try:
        function()
    finally:
        sys.setprofile(None)
        tracemalloc.stop()
    return total


@contextmanager
def tracing_memory():
    """Give a function that tells how many bytes the block has allocated and still holds."""

    def held():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        yield held
    finally:
        tracemalloc.stop()
