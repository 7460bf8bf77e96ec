"""Turns for the threads that write to a table, or need it to hold still.

A block takes all of its tables at once, so no order of taking them can deadlock. Compiled code keeps the GIL
and runs no signal handler, so the books below need no lock themselves, and Ctrl-C can't leave one taken.
"""
cimport cython
from cpython.pythread cimport PyThread_get_thread_ident

import os
from _thread import allocate_lock

cdef dict owners = {}  # the thread that has each table
cdef list queue = []   # the blocks that wait, the earliest first


@cython.final
cdef class locked:
    """Within `with locked(stores):`, such blocks of other threads wait if they name one of the `stores`."""

    cdef object stores, thread, gate
    cdef list taken

    def __cinit__(self, stores):
        self.stores = stores

    cdef bint take(self) except -1:
        if owners:
            for store in self.stores:
                if owners.get(store, self.thread) != self.thread:
                    return False
        self.taken = [store for store in self.stores if store not in owners]
        for store in self.taken:
            owners[store] = self.thread
        return True

    cdef int give_back(self) except -1:
        cdef locked waiting
        for store in self.taken or ():
            owners.pop(store, None)
        self.taken = None
        # Handed over here, since a loop of steps would be back before a thread that was only woken.
        for waiting in queue:
            if waiting.taken is None and waiting.take():
                waiting.gate.release()
        return 0

    def __enter__(self):
        self.thread = <unsigned long>PyThread_get_thread_ident()
        if self.take():
            return
        self.gate = allocate_lock()
        self.gate.acquire()
        queue.append(self)
        try:
            self.gate.acquire()
        except BaseException:
            queue.remove(self)
            self.give_back()
            raise
        queue.remove(self)

    def __exit__(self, _kind, _error, _traceback):
        self.give_back()


def _forget_other_threads():
    """A forked child has only the thread that forked."""
    thread = <unsigned long>PyThread_get_thread_ident()
    for store in [store for store in owners if owners[store] != thread]:
        del owners[store]
    queue.clear()


os.register_at_fork(after_in_child=_forget_other_threads)
