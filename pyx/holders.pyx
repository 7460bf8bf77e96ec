"""Whether anyone but its owner can reach an array's memory.

Every view and buffer keeps alive an object on the chain of the array's bases, so reference counts tell. They
are read here, since in Python they would include the interpreter's own.
"""
cimport numpy as cnp
from cpython.object cimport PyObject

from rowtensor._kernels.addresses import Addresses
from rowtensor._kernels.memory import Lease

cnp.import_array()

cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT"(PyObject*)

# What arrays have as their last base if no other library or process has the memory. NumPy unpickles to bytes.
cdef frozenset PRIVATE = frozenset({Addresses, Lease, bytes, bytearray})


cdef object base_of(link):
    if isinstance(link, cnp.ndarray):
        return cnp.get_array_base(link)
    return link.obj if type(link) is memoryview else None


cdef bint chain_is_held(PyObject* start, PyObject* shared, bint owns_file) except -1:
    """Each link has one reference by right, from its owner or from the link before it. `shared` has two."""
    cdef PyObject* link = start
    while True:
        if references(link) > 1 + (link == shared):
            return True
        base = base_of(<object>link)
        if base is None:
            if isinstance(<object>link, cnp.ndarray):
                return not cnp.PyArray_CHKFLAGS(<cnp.ndarray>link, cnp.NPY_ARRAY_OWNDATA)
            return type(<object>link) not in PRIVATE
        if owns_file and not isinstance(base, cnp.ndarray):
            return False
        link = <PyObject*>base
        del base


def is_held(owner, key, spare=None, bint owns_file=False):
    """Whether more than `owner` can reach the array that is its attribute `key`, or its item if it is a dict.

    The owner may also keep `spare` rows, of whose space the array is a part. A file counts as held, since
    anyone may open it, unless the owner says that it `owns_file`.
    """
    array = owner[key] if isinstance(owner, dict) else getattr(owner, key)
    cdef PyObject* start = <PyObject*>array
    space = None if spare is None else spare.space
    if isinstance(base_of(space), cnp.ndarray):
        space = base_of(space)  # NumPy gives a view of the space that base, and not the space
    cdef PyObject* shared = <PyObject*>space
    del array, space
    return chain_is_held(start, shared, owns_file)


def can_change(cnp.ndarray array not None):
    """False for a read-only array, unless it is a view of writable memory that someone holds."""
    if cnp.PyArray_ISWRITEABLE(array):
        return True
    link = cnp.get_array_base(array)
    while link is not None:
        if isinstance(link, cnp.ndarray):
            is_writable = cnp.PyArray_ISWRITEABLE(<cnp.ndarray>link)
        else:
            is_writable = type(link) is bytearray
        if is_writable and references(<PyObject*>link) > 2:  # ours, and that of the link before it
            return True
        # NumPy's stride tricks put an object of their own between a view and its array.
        link = link.base if type(link).__name__ == "DummyArray" else base_of(link)
    return False
