# Cutting work into tasks for the thread pool.
from libc.stdint cimport int64_t

# `slot` is below the thread count of the split, and no two running tasks share one.
ctypedef void (*task_fn)(void* context, int64_t task, int slot) noexcept nogil

cdef enum:
    TASK_ELEMENTS = 65536  # some tens of microseconds: worth handing to another thread


cdef struct Split:
    # The tasks depend on the work alone, never on the thread count: that keeps results reproducible.
    int64_t items, per_task, tasks
    int threads


cdef Split split_into(int64_t items, int64_t per_task) noexcept nogil
cdef Split split_rows(int64_t rows, int64_t width) noexcept nogil
cdef int usable_threads() noexcept
cdef void run(task_fn task, void* job, const Split* split) noexcept
cdef void run_tasks(task_fn task, void* job, int64_t tasks, int threads) noexcept nogil


cdef inline (int64_t, int64_t) task_range(const Split* split, int64_t task) noexcept nogil:
    return task * split.per_task, min((task + 1) * split.per_task, split.items)
