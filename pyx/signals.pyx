"""Holding back Python's signal handlers, so that Ctrl-C cannot cut a group of writes in two.

Blocking the signals would not do: any other thread may receive them, and `_thread.interrupt_main` sends none.
"""
cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport PyThread_get_thread_ident
from libc.signal cimport SIGALRM, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2
from libc.stdint cimport uint64_t
from libc.string cimport memcmp
from posix.signal cimport sigaction, sigaction_t

import os
from _signal import getsignal, signal  # the wrappers in `signal` are Python code, which can be interrupted

cdef tuple HELD = (SIGINT, SIGTERM, SIGALRM, SIGHUP, SIGUSR1, SIGUSR2)
cdef list replaced = []  # (number, handler)
cdef dict arrived = {}   # the interrupted frame, by number
cdef sigaction_t found_actions[32]  # by number
cdef sigaction_t pythons_action     # what `signal` installs
cdef int depth = 0
cdef unsigned long main_thread = 0


def _note_arrival(number, frame):
    arrived[number] = frame


cdef bint handles_signals() except -1:
    global main_thread
    if not main_thread:
        try:
            signal(SIGINT, None)
        except ValueError:  # the thread is checked before the handler
            return False
        except TypeError:
            main_thread = <unsigned long>PyThread_get_thread_ident()
    return main_thread == <unsigned long>PyThread_get_thread_ident()


cdef bint same_action(const sigaction_t* a, const sigaction_t* b) noexcept:
    cdef size_t filled = min(sizeof(a.sa_mask), sizeof(uint64_t))  # the rest of a mask is left undefined
    return (
        a.sa_handler == b.sa_handler and a.sa_flags == b.sa_flags
        and not memcmp(&a.sa_mask, &b.sa_mask, filled)
    )


cdef object swap_handler(int number, handler):
    """Change the Python handler alone: a library may have put a C handler or flags of its own beneath it."""
    previous = signal(number, handler)  # runs pending handlers first, and changes nothing if one raises
    if not pythons_action.sa_handler:
        sigaction(number, NULL, &pythons_action)
    if not same_action(&found_actions[number], &pythons_action):  # system calls are most of a block's cost
        sigaction(number, &found_actions[number], NULL)
    return previous


cdef int restore_handlers() except -1:
    while replaced:
        number, handler = replaced[len(replaced) - 1]
        try:
            if getsignal(number) is _note_arrival:  # else the block chose a new handler
                swap_handler(number, handler)
        except BaseException:  # from a handler that is already back
            restore_handlers()
            raise
        replaced.pop()
    return 0


cdef int run_arrived() except -1:
    if arrived:
        number = next(iter(arrived))
        frame, handler = arrived.pop(number), getsignal(number)
        try:
            if callable(handler):
                handler(number, frame)
        finally:
            run_arrived()
    return 0


cdef int release() except -1:
    global depth
    try:
        restore_handlers()
    finally:
        depth = 0
        run_arrived()
    return 0


@cython.final
cdef class _Uninterrupted:
    """Within `with uninterrupted:`, signal handlers wait until the outermost such block ends.

    Off the main thread it does nothing, as no handler runs there.
    """

    def __enter__(self):
        global depth
        if not handles_signals():
            return
        PyErr_CheckSignals()
        depth += 1
        if depth > 1:
            return
        try:
            for number in HELD:
                if callable(getsignal(number)):
                    sigaction(number, NULL, &found_actions[<int>number])
                    replaced.append((number, swap_handler(number, _note_arrival)))
        except BaseException:
            release()
            raise

    def __exit__(self, _kind, _error, _traceback):
        global depth
        if main_thread != <unsigned long>PyThread_get_thread_ident():
            return
        if depth > 1:
            depth -= 1
        else:
            release()


def _release_in_child():
    """A forked child may never reach the end of its parent's block."""
    global main_thread
    main_thread = 0
    arrived.clear()
    release()


os.register_at_fork(after_in_child=_release_in_child)
uninterrupted = _Uninterrupted()
