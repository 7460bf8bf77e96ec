"""One small least-squares problem for each row of a table, by conjugate gradients."""
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t

from rowtensor._kernels.formats cimport FLOAT32
from rowtensor._kernels.memory cimport DOUBLE, Scratch, buffer_of, doubles_of, indices_of, new_vector, reserve
from rowtensor._kernels.rows cimport Rows, prefetch_row, row_at, rows_of
from rowtensor._kernels.simd cimport VECTOR_BYTES, dot, fill, floats, load, store
from rowtensor._kernels.tasks cimport Split, run, split_rows, task_range


cdef struct SolveJob:
    Split split
    Scratch scratch
    int64_t width, steps, n_entries
    double* objectives
    float* solutions
    Rows table
    const float* diagonal
    const float* ridges
    const int64_t* offsets
    const int32_t* columns
    const float* weights
    const float* targets


cdef inline void four_dots(const float** y, const float* x, int64_t width, float* out) noexcept nogil:
    """Each with a running sum for every element of a cache line, so the vector size doesn't show."""
    cdef floats a, b, c, d, xs, ys
    cdef float sums[4][16]
    cdef int i, part, lanes = VECTOR_BYTES // 4
    cdef int64_t at, whole = width - width % 16
    for part in range(16 // lanes):
        fill(&a, 0)
        b = c = d = a
        at = part * lanes
        while at < whole:
            load(&xs, x + at, lanes, FLOAT32)
            load(&ys, y[0] + at, lanes, FLOAT32)
            a += xs * ys
            load(&ys, y[1] + at, lanes, FLOAT32)
            b += xs * ys
            load(&ys, y[2] + at, lanes, FLOAT32)
            c += xs * ys
            load(&ys, y[3] + at, lanes, FLOAT32)
            d += xs * ys
            at += 16
        store(&sums[0][part * lanes], a, lanes)
        store(&sums[1][part * lanes], b, lanes)
        store(&sums[2][part * lanes], c, lanes)
        store(&sums[3][part * lanes], d, lanes)
    for i in range(4):
        for part in range(4):
            sums[i][part] = (sums[i][part] + sums[i][part + 8]) + (sums[i][part + 4] + sums[i][part + 12])
        out[i] = (sums[i][0] + sums[i][2]) + (sums[i][1] + sums[i][3])
        if whole < width:
            out[i] += dot(y[i] + whole, x + whole, width - whole)


cdef inline double add_entries(
    const SolveJob* job, int64_t row, const float* x, float* out, bint residual
) noexcept nogil:
    """Add weight * (y . x) * y for each entry's vector y.

    For the `residual`, add target * y less that, and return the entries' part of the objective.
    """
    cdef const float* y[4]
    cdef float dots[4]
    cdef float factors[4]
    cdef float a, b, c, d
    cdef double objective = 0
    cdef int64_t i, j, width = job.width, first = job.offsets[row], stop = job.offsets[row + 1]
    while first < stop:  # four at a time, so that `x` and `out` are read and written less often
        for i in range(4):
            y[i] = <const float*>row_at(&job.table, job.columns[min(first + i, stop - 1)])
            if residual and first + i + 4 < job.n_entries:  # the later passes find the vectors in the cache
                prefetch_row(&job.table, job.columns[first + i + 4])
            factors[i] = 0
        four_dots(y, x, width, dots)
        for i in range(min(stop - first, 4)):
            factors[i] = job.weights[first + i] * dots[i]
            if residual:
                factors[i] = job.targets[first + i] - factors[i]
                objective -= dots[i] * (job.targets[first + i] + factors[i])
        a, b, c, d = factors[0], factors[1], factors[2], factors[3]
        for j in range(width):
            out[j] += (a * y[0][j] + b * y[1][j]) + (c * y[2][j] + d * y[3][j])
        first += 4
    return objective


cdef double solve_row(const SolveJob* job, int64_t row, int slot) noexcept nogil:
    cdef int64_t j, step, width = job.width
    cdef float* x = job.solutions + row * width
    cdef float* diagonal = <float*>buffer_of(&job.scratch, slot, 0)
    cdef float* residual = <float*>buffer_of(&job.scratch, slot, 1)
    cdef float* direction = <float*>buffer_of(&job.scratch, slot, 2)
    cdef float* work = <float*>buffer_of(&job.scratch, slot, 3)
    cdef float size, curvature, factor, ridge = job.ridges[row], previous = 1, negligible = 0
    for j in range(width):
        diagonal[j] = job.diagonal[j] + ridge
        residual[j] = -diagonal[j] * x[j]
        direction[j] = 0
    cdef double objective = -dot(residual, x, width)
    objective += add_entries(job, row, x, residual, True)
    for step in range(job.steps):
        for j in range(width):
            work[j] = residual[j] / diagonal[j]  # the diagonal is the preconditioner
        size = dot(residual, work, width)
        if size <= negligible:
            break
        if step == 0:
            negligible = size * <float>1e-12
        factor, previous = size / previous, size
        for j in range(width):
            direction[j] = work[j] + factor * direction[j]
            work[j] = diagonal[j] * direction[j]
        add_entries(job, row, direction, work, False)
        curvature = dot(direction, work, width)
        if curvature <= 0:
            break
        factor = size / curvature
        for j in range(width):
            x[j] += factor * direction[j]
            residual[j] -= factor * work[j]
        objective -= factor * size
    return objective


cdef void solve_task(void* context, int64_t task, int slot) noexcept nogil:
    cdef SolveJob* job = <SolveJob*>context
    cdef int64_t row
    start, stop = task_range(&job.split, task)
    for row in range(start, stop):
        job.objectives[row] = solve_row(job, row, slot)


def solve_rows(
    cnp.ndarray solutions not None,
    cnp.ndarray table not None,
    cnp.ndarray diagonal not None,
    cnp.ndarray ridges not None,
    cnp.ndarray offsets not None,
    cnp.ndarray columns not None,
    cnp.ndarray weights not None,
    cnp.ndarray targets not None,
    int64_t steps,
):
    """Improve `solutions`, and return their objectives. Values are float32, and `columns` int32."""
    cdef SolveJob job
    cdef int64_t rows = solutions.shape[0]
    objectives = new_vector(rows, DOUBLE)
    job.objectives = doubles_of(objectives)
    job.width, job.steps, job.n_entries = solutions.shape[1], steps, columns.shape[0]
    job.solutions, job.table = <float*>solutions.data, rows_of(table)
    job.diagonal, job.ridges = <float*>diagonal.data, <float*>ridges.data
    job.offsets, job.columns = indices_of(offsets), <int32_t*>columns.data
    job.weights, job.targets = <float*>weights.data, <float*>targets.data
    job.split = split_rows(rows, job.width * (1 + columns.shape[0] // max(rows, 1)))
    _memory = reserve(&job.scratch, job.split.threads, 4, job.width)
    run(solve_task, &job, &job.split)
    return objectives
