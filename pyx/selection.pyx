"""The best-scoring items for each query, apart from those in its list."""
cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint64_t

from rowtensor._kernels.formats cimport real
from rowtensor._kernels.memory cimport INDEX, indices_of, new_vector
from rowtensor._kernels.rows cimport Rows, prefetch_bytes, prefetch_row, row_at, rows_of
from rowtensor._kernels.simd cimport dot
from rowtensor._kernels.tasks cimport Split, run, split_rows, task_range


cdef enum:
    DRAWS_AT_ONCE = 16
    MOST_SHARING = 64
    SCORES_AT_ONCE = 64


cdef inline bint is_listed(
    const int64_t* offsets, const int32_t* items, int64_t row, int64_t item
) noexcept nogil:
    """Each row's items ascend."""
    cdef int64_t half, at = offsets[row], length = offsets[row + 1] - at
    while length > 1:
        half = length // 2
        at += half * (items[at + half] <= item)
        length -= half
    return length == 1 and items[at] == item


cdef struct DrawJob:
    Split split
    int64_t width, n_queries, n_items, draws, sharing
    uint64_t seed
    const float* queries
    Rows items
    const int64_t* rows
    const int64_t* offsets
    const int32_t* listed
    int64_t* out


cdef inline int64_t drawn(const DrawJob* job, uint64_t counter) noexcept nogil:
    """SplitMix64's output at `counter`, scaled to the items. So no draw depends on another."""
    cdef uint64_t x = job.seed + (counter + 1) * 0x9E3779B97F4A7C15ULL
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL
    return <int64_t>(<double>((x ^ (x >> 31)) >> 11) * (1.0 / 9007199254740992.0) * job.n_items)


cdef inline void offer_draws(
    const DrawJob* job, int64_t query, const int64_t* items, int64_t count, float* bar
) noexcept nogil:
    """Make the best unlisted one of `items` the query's result, if its score is above `bar`."""
    cdef float scores[DRAWS_AT_ONCE]
    cdef int64_t i, winner, width = job.width, row = job.rows[query]
    cdef float top
    for i in range(count):
        scores[i] = dot(job.queries + row * width, <const float*>row_at(&job.items, items[i]), width)
    while True:  # looking up only the winner, and again if it is listed, is cheaper than looking up all
        winner, top = -1, bar[0]
        for i in range(count):
            winner = i if scores[i] > top else winner
            top = scores[i] if scores[i] > top else top
        if winner < 0:
            return
        if not is_listed(job.offsets, job.listed, row, items[winner]):
            job.out[query], bar[0] = items[winner], top
            return
        scores[winner] = -INFINITY


cdef void draw_for_group(const DrawJob* job, int64_t group) noexcept nogil:
    cdef int64_t items[DRAWS_AT_ONCE]
    cdef float bars[MOST_SHARING]
    cdef int64_t i, count, query, row, n_listed, first = 0
    cdef int64_t start = group * job.sharing, stop = min(start + job.sharing, job.n_queries)
    for query in range(start, stop):
        job.out[query], bars[query - start], row = -1, -INFINITY, job.rows[query]
        prefetch_bytes(<const char*>(job.queries + row * job.width), 4 * job.width)
        n_listed = job.offsets[row + 1] - job.offsets[row]
        prefetch_bytes(<const char*>(job.listed + job.offsets[row]), 4 * n_listed)
    while first < job.draws:
        count = min(job.draws - first, <int64_t>DRAWS_AT_ONCE)
        for i in range(count):
            items[i] = drawn(job, group * job.draws + first + i)
            prefetch_row(&job.items, items[i])
        for query in range(start, stop):
            offer_draws(job, query, items, count, &bars[query - start])
        first += count


cdef void draw_task(void* context, int64_t task, int _slot) noexcept nogil:
    cdef DrawJob* job = <DrawJob*>context
    cdef int64_t group
    start, stop = task_range(&job.split, task)
    for group in range(start, stop):
        draw_for_group(job, group)


def best_of_draws(
    cnp.ndarray queries not None,
    cnp.ndarray rows not None,
    cnp.ndarray items not None,
    cnp.ndarray offsets not None,
    cnp.ndarray listed not None,
    int64_t draws,
    int64_t sharing,
    uint64_t seed,
):
    """For each of `rows`, the best unlisted one of `draws` random items, or -1. Vectors are float32."""
    cdef DrawJob job
    out = new_vector(rows.shape[0], INDEX)
    job.width, job.n_items, job.draws, job.seed = items.shape[1], items.shape[0], draws, seed
    job.queries, job.items, job.rows = <float*>queries.data, rows_of(items), indices_of(rows)
    job.offsets, job.listed, job.out = indices_of(offsets), <int32_t*>listed.data, indices_of(out)
    job.n_queries, job.sharing = rows.shape[0], min(sharing, <int64_t>MOST_SHARING)
    job.split = split_rows((job.n_queries + job.sharing - 1) // job.sharing, job.width * draws * job.sharing)
    run(draw_task, &job, &job.split)
    return out


cdef inline bint is_worse(real score, int64_t item, real other_score, int64_t other_item) noexcept nogil:
    return score < other_score or (score == other_score and item > other_item)


cdef inline void replace_worst(
    real* scores, int64_t* items, int64_t k, real score, int64_t item
) noexcept nogil:
    """In a heap with the worst on top."""
    cdef int64_t at = 0, child = 1
    while child < k:
        child += child + 1 < k and is_worse(scores[child + 1], items[child + 1], scores[child], items[child])
        if not is_worse(scores[child], items[child], score, item):
            break
        scores[at], items[at] = scores[child], items[child]
        at, child = child, 2 * child + 1
    scores[at], items[at] = score, item


cdef struct Block:
    int64_t height, width, first_item, k
    const int64_t* offsets
    const int32_t* listed
    int64_t* best


cdef bint offer(const Block* block, const real* scores, real* best_scores) noexcept nogil:
    cdef int64_t row, start, stop, i, item
    cdef int passing
    cdef real bar
    for row in range(block.height):
        stop = 0
        while stop < block.width:
            start, stop, bar, passing = stop, min(stop + SCORES_AT_ONCE, block.width), best_scores[0], 0
            for i in range(start, stop):  # few scores pass the bar, and this loop takes whole vectors
                passing += not scores[i] <= bar
            for i in range(start, stop if passing else start):
                if scores[i] <= best_scores[0]:
                    continue
                if scores[i] != scores[i]:
                    return False
                item = block.first_item + i
                if not is_listed(block.offsets, block.listed, row, item):
                    replace_worst(best_scores, block.best + row * block.k, block.k, scores[i], item)
        scores += block.width
        best_scores += block.k
    return True


def keep_best(
    cnp.ndarray best not None,
    cnp.ndarray best_scores not None,
    cnp.ndarray scores not None,
    int64_t first_item,
    cnp.ndarray offsets not None,
    cnp.ndarray listed not None,
):
    """Offer each row's `scores` to its heap of the best so far. False if one is NaN. Takes one thread."""
    cdef Block block = Block(
        scores.shape[0], scores.shape[1], first_item, best.shape[1],
        indices_of(offsets), <int32_t*>listed.data, indices_of(best),
    )
    cdef bint is_single = cnp.PyArray_ITEMSIZE(scores) == 4, are_numbers
    with nogil:
        if is_single:
            are_numbers = offer(&block, <float*>scores.data, <float*>best_scores.data)
        else:
            are_numbers = offer(&block, <double*>scores.data, <double*>best_scores.data)
    return are_numbers


cdef struct ScanJob:
    Split split
    int64_t width
    const int8_t* codes
    const int16_t* query
    float* out


cdef void scan_task(void* context, int64_t task, int _slot) noexcept nogil:
    cdef ScanJob job = (<ScanJob*>context)[0]
    cdef int64_t row, j
    cdef int32_t total
    start, stop = task_range(&job.split, task)
    for row in range(start, stop):
        total = 0
        for j in range(job.width):
            total += <int16_t>job.codes[row * job.width + j] * job.query[j]
        job.out[row] = total


def code_dots(cnp.ndarray codes not None, cnp.ndarray query not None, cnp.ndarray out not None):
    """Set the float32 `out` to the int8 `codes` times the int16 `query`. No sum may pass int32."""
    cdef ScanJob job
    job.width, job.split = codes.shape[1], split_rows(codes.shape[0], codes.shape[1] // 8)
    job.codes, job.query, job.out = <int8_t*>codes.data, <int16_t*>query.data, <float*>out.data
    run(scan_task, &job, &job.split)
