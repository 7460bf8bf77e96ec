"""What an update needs besides its arrays. In Python these would take a tenth of a small step."""
cimport numpy as cnp
from libc.stdint cimport uint64_t

from rowtensor._kernels.formats cimport BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Format, computed_format
from rowtensor._kernels.rows cimport format_of

cnp.import_array()


cdef bint is_real(Format format) noexcept:
    return format in (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)


cdef tuple shape_of(cnp.ndarray array):
    return (<object>array).shape


cdef bint repeats_elements(cnp.ndarray table) noexcept:
    """Whether an axis has stride 0, so that threads would race to update the same memory."""
    for axis in range(table.ndim):
        if table.shape[axis] > 1 and table.strides[axis] == 0:
            return cnp.PyArray_SIZE(table) > 0
    return False


def check_update(rule, cnp.ndarray table not None, gradient, state, name):
    """Raise unless the arrays fit together, and fit the Rule. `gradient` has a shape and a dtype."""
    cdef tuple names = rule.state
    cdef Format format = format_of(table)
    cdef cnp.ndarray array
    cdef tuple shape = shape_of(table)
    if not is_real(format):
        raise TypeError(
            f"{name} must be float16, bfloat16, float32 or float64 to be updated, got {table.dtype}"
        )
    if not cnp.PyArray_ISWRITEABLE(table):
        raise ValueError(f"{name} is read-only, so it cannot be updated")
    if repeats_elements(table):
        strides = (<object>table).strides
        raise ValueError(f"{name} is a broadcast view, with strides {strides}; copy it to update it")
    if gradient.shape != shape:
        raise ValueError(f"the gradient of {name} must have shape {shape}, got {gradient.shape}")
    dtype = gradient.dtype
    if dtype is not table.descr and dtype.kind != "f" and dtype.type.__name__ != "bfloat16":
        raise TypeError(f"the gradient of {name} must be of a real float type, got {dtype}")
    if len(state) != len(names):
        raise ValueError(f"the update of {name} needs the state {names}, got {len(state)} arrays")
    if names and rule.formula == "row_wise_adagrad":
        shape = shape[:1]
    for i in range(len(names)):
        array = <cnp.ndarray?>state[i]
        if shape_of(array) != shape or format_of(array) != computed_format(format):
            raise ValueError(
                f"the state {names[i]!r} of {name} must be float{64 if format == FLOAT64 else 32} of shape "
                f"{shape}, got {array.dtype} of shape {shape_of(array)}"
            )
        if not cnp.PyArray_ISWRITEABLE(array):
            raise ValueError(f"the state {names[i]!r} of {name} is read-only")


def rounding_key(tuple parts, cnp.ndarray table not None):
    """Mix integers into 64 bits, with a round of SplitMix64 for each. Only half precision is rounded."""
    cdef uint64_t key = 0
    if parts is None or cnp.PyArray_ITEMSIZE(table) != 2:
        return None
    for part in parts:
        key += <uint64_t>(int(part) % 2**64) + 0x9E3779B97F4A7C15ULL
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9ULL
        key = (key ^ key >> 27) * 0x94D049BB133111EBULL
        key ^= key >> 31
    return key
