"""The best-scoring items for each query, apart from those in its list."""
cimport numpy as cnp
from libc.math cimport INFINITY, fabsf, rintf, sqrt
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

cdef cnp.dtype SINGLE = cnp.PyArray_DescrFromType(cnp.NPY_FLOAT32)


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


cdef void sort_heap(real* scores, int64_t* items, int64_t k) noexcept nogil:
    cdef int64_t last
    for last in range(k - 1, 0, -1):
        score, item = scores[last], items[last]
        scores[last], items[last] = scores[0], items[0]
        replace_worst(scores, items, last, score, item)


cdef struct ScoreJob:
    # One query's scores: its dot product with an item, times the item's `scale`, plus its `bias`.
    Split split
    int64_t width
    const float* query
    const float* items
    const int64_t* among
    const float* scale
    const float* bias
    float* out


cdef inline float adjusted(const ScoreJob* job, int64_t item, float product) noexcept nogil:
    product = product * job.scale[item] if job.scale else product
    return product + job.bias[item] if job.bias else product


cdef inline float score_of(const ScoreJob* job, int64_t item, int64_t width) noexcept nogil:
    return adjusted(job, item, dot(job.query, job.items + item * width, width))


cdef inline void score_items(const ScoreJob* job, int64_t task, int64_t width) noexcept nogil:
    cdef int64_t i
    start, stop = task_range(&job.split, task)
    for i in range(start, stop):
        job.out[i] = score_of(job, job.among[i] if job.among else i, width)


cdef void score_task(void* context, int64_t task, int _slot) noexcept nogil:
    cdef ScoreJob job = (<ScoreJob*>context)[0]
    if job.width == 16:  # at the models' narrow widths, a loop costs as much as the products in it
        score_items(&job, task, 16)
    elif job.width == 32:
        score_items(&job, task, 32)
    elif job.width == 64:
        score_items(&job, task, 64)
    else:
        score_items(&job, task, job.width)


cdef struct Block:
    int64_t height, width, first, k  # its columns are the items from `first` on, or those places in `among`
    const int64_t* among
    const int64_t* offsets
    const int32_t* listed
    int64_t* best
    const ScoreJob* exact  # if the block holds only upper bounds


cdef bint offer(const Block* block, const real* scores, real* best_scores) noexcept nogil:
    cdef int64_t row, start, stop, i, item, n, n_passing
    cdef int64_t passing[SCORES_AT_ONCE]
    cdef int passes
    cdef real bar, score
    for row in range(block.height):
        stop = 0
        while stop < block.width:
            start, stop, bar, passes = stop, min(stop + SCORES_AT_ONCE, block.width), best_scores[0], 0
            for i in range(start, stop):  # few scores pass the bar, and this loop takes whole vectors
                passes += not scores[i] <= bar
            n_passing = 0
            for i in range(start, stop if passes else start):  # with no branch to mispredict
                passing[n_passing] = i
                n_passing += not scores[i] <= bar
            for n in range(n_passing):
                i = passing[n]
                item = block.among[block.first + i] if block.among else block.first + i
                score = score_of(block.exact, item, block.exact.width) if block.exact else scores[i]
                if score != score:
                    return False
                if score > best_scores[0] and not is_listed(block.offsets, block.listed, row, item):
                    replace_worst(best_scores, block.best + row * block.k, block.k, score, item)
        scores += block.width
        best_scores += block.k
    return True


def keep_best(
    cnp.ndarray best not None,
    cnp.ndarray best_scores not None,
    cnp.ndarray scores not None,
    int64_t first,
    cnp.ndarray among,
    cnp.ndarray offsets not None,
    cnp.ndarray listed not None,
):
    """Offer each row's `scores` to its heap of the best so far. False if one is NaN. Takes one thread."""
    cdef Block block = Block(
        scores.shape[0], scores.shape[1], first, best.shape[1],
        indices_of(among), indices_of(offsets), <int32_t*>listed.data, indices_of(best), NULL,
    )
    cdef bint is_single = cnp.PyArray_ITEMSIZE(scores) == 4, are_numbers
    with nogil:
        if is_single:
            are_numbers = offer(&block, <float*>scores.data, <float*>best_scores.data)
        else:
            are_numbers = offer(&block, <double*>scores.data, <double*>best_scores.data)
    return are_numbers


def sort_best(cnp.ndarray best not None, cnp.ndarray best_scores not None):
    """Put each heap of `keep_best` in order, the best first."""
    cdef int64_t row, height = best.shape[0], k = best.shape[1]
    cdef int64_t* items = indices_of(best)
    cdef bint is_single = cnp.PyArray_ITEMSIZE(best_scores) == 4
    with nogil:
        for row in range(height):
            if is_single:
                sort_heap(<float*>best_scores.data + row * k, items + row * k, k)
            else:
                sort_heap(<double*>best_scores.data + row * k, items + row * k, k)


cdef inline float* floats_of(cnp.ndarray array) noexcept:
    return NULL if array is None else <float*>array.data


def best_for_one(
    cnp.ndarray query not None,
    cnp.ndarray items not None,
    int64_t k,
    cnp.ndarray listed not None,
    cnp.ndarray among,
    cnp.ndarray scale,
    cnp.ndarray bias,
    cnp.ndarray bounds,
):
    """The `k` best unlisted items and their float32 scores, in order; or None if a score is NaN.

    With `bounds` on the dot products of all items, which it overwrites, it reads only those that may win.
    """
    cdef int64_t i, count = items.shape[0] if among is None else among.shape[0]
    cdef int64_t offsets[2]
    cdef bint are_numbers
    offsets[0], offsets[1] = 0, listed.shape[0]
    scores = new_vector(count, SINGLE) if bounds is None else bounds
    best, best_scores = new_vector(k, INDEX), new_vector(k, SINGLE)
    cdef ScoreJob job = ScoreJob(
        split_rows(count, items.shape[1] // 4), items.shape[1], floats_of(query), floats_of(items),
        indices_of(among), floats_of(scale), floats_of(bias), floats_of(scores),
    )
    cdef Block block = Block(
        1, count, 0, k, job.among, &offsets[0], <int32_t*>listed.data, indices_of(best), NULL
    )
    cdef float* top = floats_of(best_scores)
    if bounds is None:
        run(score_task, &job, &job.split)
    else:
        block.exact = &job
    with nogil:
        if block.exact and (job.scale or job.bias):
            for i in range(count):
                job.out[i] = adjusted(&job, i, job.out[i])
        for i in range(k):
            block.best[i], top[i] = -1, -INFINITY
        are_numbers = offer(&block, job.out, top)
        sort_heap(top, block.best, k)
    return (best, best_scores) if are_numbers else None


cdef struct BoundJob:
    Split split
    int64_t width
    const int8_t* codes
    const float* steps
    const float* errors
    const float* norms
    const int16_t* query
    float step, length, lost  # the query's unit, and in that unit its norm, and the norm of its rounding
    float* out


cdef void bound_task(void* context, int64_t task, int _slot) noexcept nogil:
    cdef BoundJob job = (<BoundJob*>context)[0]
    cdef int64_t row, j
    cdef int32_t total
    cdef float slack
    start, stop = task_range(&job.split, task)
    for row in range(start, stop):
        total = 0
        for j in range(job.width):
            total += <int16_t>job.codes[row * job.width + j] * job.query[j]
        job.out[row] = total
    for row in range(start, stop):
        # By Cauchy and Schwarz, for what rounding took from the vector and from the query.
        slack = job.errors[row] * job.length + job.norms[row] * job.lost
        job.out[row] = (job.out[row] * job.steps[row] + slack) * job.step


def upper_bounds(cnp.ndarray codes not None, cnp.ndarray terms not None, cnp.ndarray query not None):
    """Those of a `Sketch`, whose steps, errors and norms are the rows of `terms`. Its codes are padded."""
    cdef int64_t j, count = codes.shape[0], width = codes.shape[1], given = query.shape[0]
    cdef int64_t largest_code = min(2**15 - 1, 2**24 // max(width, 1))  # so that no sum passes int32
    cdef const float* values = floats_of(query)
    cdef float step = 1e-37, scaled, code
    cdef double length = 0, lost = 0
    coded, out = new_vector(width, cnp.PyArray_DescrFromType(cnp.NPY_INT16)), new_vector(count, SINGLE)
    for j in range(given):
        step = max(step, fabsf(values[j]) / largest_code)
    for j in range(width):
        scaled = values[j] / step if j < given else 0
        code = rintf(scaled) if scaled == scaled else 0  # `length` passes a NaN on to every bound
        (<int16_t*>coded.data)[j] = <int16_t>code
        length += scaled * scaled
        lost += (scaled - code) * (scaled - code)
    cdef BoundJob job = BoundJob(
        split_rows(count, width // 8), width, <int8_t*>codes.data,
        floats_of(terms), floats_of(terms) + count, floats_of(terms) + 2 * count,
        <int16_t*>coded.data, step, sqrt(length), sqrt(lost), floats_of(out),
    )
    run(bound_task, &job, &job.split)
    return out
