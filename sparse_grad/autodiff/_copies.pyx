"""The copies that a tape keeps of arrays to which its caller could write before the backward pass."""
cimport cython
cimport numpy as cnp
from cpython.ref cimport Py_INCREF
from libc.string cimport memcmp

import numpy as np

from rowtensor.lowlevel import empty

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        type kind, cnp.dtype dtype, int ndim, cnp.npy_intp* shape, cnp.npy_intp* strides, void* data,
        int flags, void* parent,
    )

cdef enum:
    TINY_BYTES = 256  # copied more quickly than an earlier copy is found
    RECYCLED_BYTES = 65536


@cython.final
cdef class Copies:
    """An array that many ops use, such as a recurrent weight, is copied once unless it changes."""

    cdef dict by_place

    def __cinit__(self):
        self.by_place = {}

    def of(self, cnp.ndarray array not None):
        """Return a read-only array with the present values of `array`."""
        if cnp.PyArray_NBYTES(array) <= TINY_BYTES or array.ndim == 0:
            return frozen(cnp.PyArray_NewCopy(array, cnp.NPY_KEEPORDER))
        for axis in range(array.ndim):
            if array.strides[axis] == 0 and array.shape[axis] > 1:
                once = array[(slice(None),) * axis + (slice(1),)]
                return np.broadcast_to(self.of(once), (<object>array).shape, subok=True)
        place = <size_t>array.data, array.strides[0], cnp.PyArray_NBYTES(array)
        copy = self.by_place.get(place)
        if copy is None or not are_equal(array, copy):
            copy = self.by_place[place] = frozen(copy_of(array))
        return copy


cdef cnp.ndarray frozen(cnp.ndarray array):
    cnp.PyArray_CLEARFLAGS(array, cnp.NPY_ARRAY_WRITEABLE)
    return array


cdef cnp.ndarray copy_of(cnp.ndarray array):
    if cnp.PyArray_NBYTES(array) < RECYCLED_BYTES or type(array) is not np.ndarray or array.dtype.hasobject:
        return cnp.PyArray_NewCopy(array, cnp.NPY_KEEPORDER)
    if cnp.PyArray_IS_F_CONTIGUOUS(array) and not cnp.PyArray_IS_C_CONTIGUOUS(array):
        return frozen(copy_of(array.T)).T
    copy = empty((<object>array).shape, array.dtype)
    copy[...] = array
    return copy


cdef bint are_equal(cnp.ndarray a, cnp.ndarray b) except -1:
    if type(a) is not type(b) or a.dtype != b.dtype or not cnp.PyArray_SAMESHAPE(a, b):
        return False
    cdef int orders = cnp.NPY_ARRAY_C_CONTIGUOUS | cnp.NPY_ARRAY_F_CONTIGUOUS
    if cnp.PyArray_FLAGS(a) & cnp.PyArray_FLAGS(b) & orders:
        return not memcmp(a.data, b.data, cnp.PyArray_NBYTES(a))
    return a.tobytes() == b.tobytes()


def probe_of(cnp.ndarray array not None):
    """Return a view that stays alive as long as any view of it does, since its base is no array."""
    Py_INCREF(array.dtype)  # NumPy takes over a reference
    probe = PyArray_NewFromDescr(
        np.ndarray, array.dtype, array.ndim, array.shape, array.strides, array.data, 0, NULL
    )
    cnp.set_array_base(probe, (array,))
    return probe
