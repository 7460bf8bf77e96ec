"""Cutting work into tasks for the thread pool."""
from libc.stdint cimport int64_t


cdef extern from "pool.h" nogil:
    enum:
        MAX_THREADS

    void init_pool()
    bint find_openmp()
    void run_on_pool(task_fn run, void* context, int64_t tasks, int threads)


cdef enum:
    ROW_OVERHEAD = 16  # what finding a row costs, in elements

cdef int thread_count = 1
cdef object host_limit = None  # a function that gives the thread limit of the library that we run within
init_pool()


cdef Split split_into(int64_t items, int64_t per_task) noexcept nogil:
    cdef int64_t tasks = (items + per_task - 1) // per_task
    return Split(items, per_task, tasks, <int>max(1, min(tasks, <int64_t>thread_count)))


cdef Split split_rows(int64_t rows, int64_t width) noexcept nogil:
    return split_into(rows, max(1, TASK_ELEMENTS // (width + ROW_OVERHEAD)))


cdef int usable_threads() noexcept:
    return thread_count if host_limit is None else max(1, min(thread_count, <int>host_limit()))


cdef void run_tasks(task_fn task, void* job, int64_t tasks, int threads) noexcept nogil:
    """For callers without the GIL, who have asked `usable_threads` before."""
    run_on_pool(task, job, tasks, threads)


cdef void run(task_fn task, void* job, const Split* split) noexcept:
    cdef int threads = min(split.threads, usable_threads()) if split.threads > 1 else 1
    with nogil:
        run_on_pool(task, job, split.tasks, threads)


def set_threads(count):
    global thread_count
    thread_count = min(count, MAX_THREADS)


def get_threads():
    return thread_count


def follow_thread_limit(limit):
    global host_limit
    host_limit = limit


def join_openmp_team():
    return find_openmp()
