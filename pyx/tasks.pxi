# Cutting work into tasks for the thread pool.
from libc.stdint cimport int64_t


cdef extern from "pool.h" nogil:
    enum:
        MAX_THREADS

    ctypedef void (*task_fn)(void* context, int64_t task, int slot) noexcept nogil

    void init_pool()
    bint find_openmp()
    void run_tasks(task_fn run, void* context, int64_t tasks, int threads)


cdef enum:
    TASK_ELEMENTS = 65536  # some tens of microseconds: worth handing to another thread
    ROW_OVERHEAD = 16      # what finding a row costs, in elements

cdef int thread_count = 1
init_pool()


cdef struct Split:
    # The tasks depend on the work alone, never on the thread count: that keeps results reproducible.
    int64_t items, per_task, tasks
    int threads


cdef Split split_into(int64_t items, int64_t per_task) noexcept nogil:
    cdef int64_t tasks = (items + per_task - 1) // per_task
    return Split(items, per_task, tasks, <int>max(1, min(tasks, <int64_t>thread_count)))


cdef Split split_rows(int64_t rows, int64_t width) noexcept nogil:
    return split_into(rows, max(1, TASK_ELEMENTS // (width + ROW_OVERHEAD)))


cdef inline (int64_t, int64_t) task_range(const Split* split, int64_t task) noexcept nogil:
    return task * split.per_task, min((task + 1) * split.per_task, split.items)


cdef void run(task_fn task, void* job, const Split* split) noexcept:
    with nogil:
        run_tasks(task, job, split.tasks, split.threads)


def set_threads(count):
    global thread_count
    thread_count = min(count, MAX_THREADS)


def get_threads():
    return thread_count


def join_openmp_team():
    return find_openmp()
