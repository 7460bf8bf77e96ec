"""The sum of each group's members: a bag's forward pass, and every gradient's backward pass."""
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memset

from rowtensor._kernels.conversion cimport place_for, read_rows, write_rows
from rowtensor._kernels.formats cimport BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Format, bytes_of, real
from rowtensor._kernels.groups cimport Groups, split_groups, task_groups
from rowtensor._kernels.memory cimport BYTE, DOUBLE, LINE, Scratch, buffer_of, doubles_of, new_vector, reserve
from rowtensor._kernels.rows cimport (
    AHEAD, RUN_ELEMENTS, Rows, computed_bytes, row_at, rows_of, rows_per_block,
)
from rowtensor._kernels.search cimport count_at_most
from rowtensor._kernels.simd cimport (
    VECTOR_BYTES, copy_bytes, dot_rows, doubles, fill, floats, lane_count, load, prefetch, store, vector,
)
from rowtensor._kernels.tasks cimport TASK_ELEMENTS, Split, run, split_into, task_range

cdef enum:
    TILE = 8      # vectors that are summed in registers at once
    CHUNK = 1024  # a longer group is summed in chunks of this length, which any thread may take
    MOST_BATCH_ENTRIES = 256  # a batch's rows must stay in cache from one tile to the next


cdef struct Batch:
    # Run i has the entries from `starts[i]` to `starts[i + 1]`. Its sum goes to `out + i * stride`.
    const int64_t* starts
    int64_t count
    char* out
    int64_t stride


cdef inline void sum_tile(
    const Sums* sums, Batch batch, int64_t column, vector scale, Format format, bint weighted, int vectors,
    int taken,
) noexcept nogil:
    """Sum some columns of the members. The constants `format`, `weighted` and `vectors` unroll it.

    The last vector of a row ends where the row ends, even if it then overlaps the one before. Only of a row
    shorter than a vector are fewer lanes `taken`.
    """
    cdef vector totals[TILE]
    cdef vector x, weight
    cdef int v, lanes = lane_count(scale)
    cdef int itemsize = bytes_of(format)
    cdef int64_t last = min(<int64_t>(vectors - 1) * lanes, sums.source.width - column - taken)
    cdef int64_t i, entry, stride = sums.source.stride, last_entry = sums.runs.entries - 1
    cdef int64_t ahead = sums.ahead
    cdef const int64_t* members = sums.runs.members
    cdef const double* weights = sums.runs.weights
    cdef const char* base = sums.source.data + column * itemsize
    cdef char* out = batch.out + column // lanes * VECTOR_BYTES
    cdef const char* row
    for i in range(batch.count):
        for v in range(vectors):
            fill(&totals[v], 0)
        for entry in range(batch.starts[i], batch.starts[i + 1]):
            row = base + members[min(entry + ahead, last_entry)] * stride
            for v in range((vectors * lanes * itemsize + LINE - 1) // LINE):
                prefetch(row + v * LINE)
            prefetch(row + (last + lanes) * itemsize - 1)
            row = base + members[entry] * stride
            if weighted:
                fill(&weight, weights[entry])
            for v in range(vectors):
                load(&x, row + (last if v == vectors - 1 else v * lanes) * itemsize, taken, format)
                if weighted:
                    x = x * weight
                totals[v] = totals[v] + x
        for v in range(vectors):
            x = totals[v] * scale
            store(out + (last if v == vectors - 1 else v * lanes) * (VECTOR_BYTES // lanes), x, taken)
        out += batch.stride


cdef inline void sum_columns(
    const Sums* sums, Batch batch, vector scale, Format format, bint weighted
) noexcept nogil:
    cdef int lanes = lane_count(scale)
    cdef int64_t column = 0, width = sums.source.width
    while width - column >= TILE * lanes:
        sum_tile(sums, batch, column, scale, format, weighted, TILE, lanes)
        column += TILE * lanes
    cdef int vectors = (width - column + lanes - 1) // lanes
    if 0 < width < lanes:
        sum_tile(sums, batch, column, scale, format, weighted, 1, width)
    elif vectors == 1:
        sum_tile(sums, batch, column, scale, format, weighted, 1, lanes)
    elif vectors == 2:
        sum_tile(sums, batch, column, scale, format, weighted, 2, lanes)
    elif vectors == 3:
        sum_tile(sums, batch, column, scale, format, weighted, 3, lanes)
    elif vectors == 4:
        sum_tile(sums, batch, column, scale, format, weighted, 4, lanes)
    elif vectors == 5:
        sum_tile(sums, batch, column, scale, format, weighted, 5, lanes)
    elif vectors == 6:
        sum_tile(sums, batch, column, scale, format, weighted, 6, lanes)
    elif vectors == 7:
        sum_tile(sums, batch, column, scale, format, weighted, 7, lanes)
    elif vectors == 8:
        sum_tile(sums, batch, column, scale, format, weighted, 8, lanes)


cdef inline void sum_format(const Sums* sums, Batch batch, vector scale, Format format) noexcept nogil:
    if sums.runs.weights:
        sum_columns(sums, batch, scale, format, True)
    else:
        sum_columns(sums, batch, scale, format, False)


cdef void sum_batch(const Sums* sums, Batch batch, double scale) noexcept nogil:
    cdef floats narrow_scale
    cdef doubles wide_scale
    fill(&narrow_scale, scale)
    fill(&wide_scale, scale)
    if sums.source.format == FLOAT32:
        sum_format(sums, batch, narrow_scale, FLOAT32)
    elif sums.source.format == FLOAT64:
        sum_format(sums, batch, wide_scale, FLOAT64)
    elif sums.source.format == FLOAT16:
        sum_format(sums, batch, narrow_scale, FLOAT16)
    else:
        sum_format(sums, batch, narrow_scale, BFLOAT16)


cdef inline void sum_entries(
    const Sums* sums, int64_t start, int64_t stop, double scale, char* out
) noexcept nogil:
    cdef int64_t bounds[2]
    bounds[:] = [start, stop]
    sum_batch(sums, Batch(&bounds[0], 1, out, 0), scale)


cdef void chunk_task(void* context, int64_t task, int _slot) noexcept nogil:
    """Sum the whole chunk that starts in block `task` of the entries, if there is one."""
    cdef Sums* sums = <Sums*>context
    cdef int64_t block_end = (task + 1) * CHUNK - 1
    cdef int64_t group = count_at_most(sums.runs.starts, sums.runs.count, block_end) - 1
    cdef int64_t start = block_end - (block_end - sums.runs.starts[group]) % CHUNK
    if start + CHUNK <= sums.runs.starts[group + 1]:
        sum_entries(sums, start, start + CHUNK, 1, sums.chunks + task * computed_bytes(&sums.source))


cdef void sum_long_group(const Sums* sums, int64_t start, int64_t stop, real* out) noexcept nogil:
    cdef int64_t chunk, j, whole = (stop - start) // CHUNK, width = sums.source.width
    sum_entries(sums, start + whole * CHUNK, stop, 1, <char*>out)
    for chunk in range(start // CHUNK, start // CHUNK + whole):
        for j in range(width):
            out[j] += (<real*>sums.chunks)[chunk * width + j]
    for j in range(width):
        out[j] *= <real>sums.scale


cdef void sum_some_groups(const Sums* sums, int64_t first, int64_t count, char* out) noexcept nogil:
    """Write the groups' sums one after another, in the computed type. `sum_chunks` must have run."""
    cdef const int64_t* starts = sums.runs.starts + first
    cdef int64_t i, stride = computed_bytes(&sums.source)
    if starts[count] - starts[0] <= MOST_BATCH_ENTRIES:
        sum_batch(sums, Batch(starts, count, out, stride), sums.scale)
        return
    for i in range(count):
        if starts[i + 1] - starts[i] < CHUNK:
            sum_entries(sums, starts[i], starts[i + 1], sums.scale, out + i * stride)
        elif sums.source.format == FLOAT64:
            sum_long_group(sums, starts[i], starts[i + 1], <double*>(out + i * stride))
        else:
            sum_long_group(sums, starts[i], starts[i + 1], <float*>(out + i * stride))


cdef cnp.ndarray prepare_sums(Sums* sums, Groups groups, cnp.ndarray source, double scale):
    """Fill in `sums`, which is valid as long as the array that is returned."""
    sums.runs, sums.source, sums.scale = groups.runs, rows_of(source), scale
    cdef cnp.ndarray chunks = new_vector(sums.runs.entries // CHUNK * computed_bytes(&sums.source), BYTE)
    sums.chunks = chunks.data
    sums.ahead = AHEAD if sums.source.row_bytes > 2 * LINE else 2 * AHEAD
    return chunks


cdef void sum_chunks(Sums* sums) noexcept:
    cdef Split split = split_into(sums.runs.entries // CHUNK, 1)
    if split.tasks:
        run(chunk_task, sums, &split)


cdef struct SumJob:
    Split split
    Scratch scratch
    Sums sums
    Rows out
    int64_t block
    bint scatters
    const double* divisors
    double* squares  # one sum for each task


cdef void divide_row(real* row, int64_t width, double divisor) noexcept nogil:
    cdef int64_t j
    if divisor == 0:
        memset(row, 0, width * sizeof(real))
        return
    for j in range(width):
        row[j] /= <real>divisor


cdef void sum_task(void* context, int64_t task, int slot) noexcept nogil:
    cdef SumJob* job = <SumJob*>context
    cdef bint in_place = job.out.direct and job.out.contiguous and not job.scatters
    cdef int64_t group, row, count, size = computed_bytes(&job.out)
    cdef char* total
    first, end = task_groups(&job.sums.runs, &job.split, task)
    while first < end:
        count = min(job.block, end - first)
        total = row_at(&job.out, first) if in_place else buffer_of(&job.scratch, slot, 0)
        sum_some_groups(&job.sums, first, count, total)
        for group in range(first, first + count):
            if job.divisors and job.out.format == FLOAT64:
                divide_row(<double*>total, job.out.width, job.divisors[group])
            elif job.divisors:
                divide_row(<float*>total, job.out.width, job.divisors[group])
            if not in_place:
                row = job.sums.runs.rows[group] if job.scatters else group
                place = place_for(&job.out, row, buffer_of(&job.scratch, slot, 1))
                copy_bytes(place, total, size)
                write_rows(&job.out, row, 1, place, NULL)
            total += size
        first += count


def sum_groups(
    Groups groups not None, cnp.ndarray source not None, double scale, cnp.ndarray divisors,
    cnp.ndarray out not None, bint scatters,
):
    """Write each group's scaled sum to `out`: to the group's row if `scatters`, else in sequence.

    A sum is divided by its group's divisor, if there are any; a divisor of 0 gives 0.
    """
    cdef SumJob job
    _chunks = prepare_sums(&job.sums, groups, source, scale)
    job.out, job.scatters, job.divisors = rows_of(out), scatters, doubles_of(divisors)
    job.split = split_groups(&groups.runs, job.out.width)
    job.block = rows_per_block(&job.out)
    _memory = reserve(&job.scratch, job.split.threads, 2, job.block * job.out.width)
    sum_chunks(&job.sums)
    run(sum_task, &job, &job.split)


cdef void group_squares_task(void* context, int64_t task, int slot) noexcept nogil:
    cdef SumJob* job = <SumJob*>context
    cdef char* total = buffer_of(&job.scratch, slot, 0)
    cdef double squares = 0
    cdef Rows* source = &job.sums.source
    cdef int64_t count
    first, end = task_groups(&job.sums.runs, &job.split, task)
    while first < end:
        count = min(job.block, end - first)
        sum_some_groups(&job.sums, first, count, total)
        squares += dot_rows(total, total, count * source.width, source.format)
        first += count
    job.squares[task] = squares


cdef void dense_squares_task(void* context, int64_t task, int slot) noexcept nogil:
    cdef SumJob* job = <SumJob*>context
    cdef Rows* source = &job.sums.source
    cdef const char* values
    cdef double squares = 0
    cdef int64_t count
    start, stop = task_range(&job.split, task)
    while start < stop:
        count = min(stop - start, <int64_t>RUN_ELEMENTS)
        values = read_rows(source, start, count, buffer_of(&job.scratch, slot, 0))
        squares += dot_rows(values, values, count, source.format)
        start += count
    job.squares[task] = squares


def sum_of_squares(Groups groups, cnp.ndarray source not None, double scale):
    """The sum of the squares of the groups' scaled sums or, without groups, of a contiguous vector.

    Squares are taken in the computed type, so they may overflow.
    """
    cdef SumJob job
    cdef double total = 0
    cdef int64_t task
    if groups is None:
        job.sums.source = rows_of(source)
        job.split = split_into(source.shape[0], TASK_ELEMENTS)
        _memory = reserve(&job.scratch, job.split.threads, 1, RUN_ELEMENTS)
    else:
        _chunks = prepare_sums(&job.sums, groups, source, scale)
        job.split = split_groups(&groups.runs, job.sums.source.width)
        job.block = rows_per_block(&job.sums.source)
        _memory = reserve(&job.scratch, job.split.threads, 1, job.block * job.sums.source.width)
        sum_chunks(&job.sums)
    squares = new_vector(job.split.tasks, DOUBLE)
    job.squares = doubles_of(squares)
    run(dense_squares_task if groups is None else group_squares_task, &job, &job.split)
    for task in range(job.split.tasks):
        total += job.squares[task]
    return total
