"""A stable radix sort of keys that pack (row, member), over the row's bits only.

Scattered writes are slow unless they hit the writer's own cache, and far slower if another core has the
line. So each thread first divides its own run of keys by their top bits. Each part is then collected
from all runs and sorted in cache by one thread. Only a part too large for that is sorted by all together.
"""
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from rowtensor._kernels.memory cimport INDEX, Scratch, buffer_of, indices_of, new_vector, reserve
from rowtensor._kernels.tasks cimport Split, run_tasks, split_into, task_range, usable_threads

cdef enum:
    MOST_DIGIT_BITS = 11  # for a sort in cache
    MOST_SHARED_BITS = 8  # for a pass over all keys
    SHARED_BUCKETS = 1 << MOST_SHARED_BITS
    PART_BITS = 11        # parts aim at 2**PART_BITS keys
    LEAST_KEYS_PER_THREAD = 4096
    # A load waits for every earlier store that might alias it. Taking a few keys through each stage
    # together halves the time of a pass.
    BATCH = 4


cdef struct Digit:
    int shift
    uint64_t mask


cdef inline void count_digits(
    const uint64_t* keys, int64_t count, Digit digit, int64_t* counts
) noexcept nogil:
    cdef uint64_t digits[BATCH]
    cdef int64_t i, j
    memset(counts, 0, (digit.mask + 1) * sizeof(int64_t))
    for i in range(count // BATCH):
        for j in range(BATCH):
            digits[j] = keys[i * BATCH + j] >> digit.shift & digit.mask
        for j in range(BATCH):
            counts[digits[j]] += 1
    for i in range(count - count % BATCH, count):
        counts[keys[i] >> digit.shift & digit.mask] += 1


cdef inline void scatter_batch(
    const uint64_t* keys, int size, Digit digit, int64_t* places, uint64_t* out
) noexcept nogil:
    cdef uint64_t batch[BATCH]
    cdef int64_t taken[BATCH]
    cdef int j
    for j in range(size):
        batch[j] = keys[j]
    for j in range(size):
        taken[j] = places[batch[j] >> digit.shift & digit.mask]
        places[batch[j] >> digit.shift & digit.mask] = taken[j] + 1
    for j in range(size):
        out[taken[j]] = batch[j]


cdef inline void scatter(
    const uint64_t* keys, int64_t count, Digit digit, int64_t* places, uint64_t* out
) noexcept nogil:
    cdef int64_t i
    for i in range(count // BATCH):
        scatter_batch(keys + i * BATCH, BATCH, digit, places, out)
    for i in range(count - count % BATCH, count):
        scatter_batch(keys + i, 1, digit, places, out)


cdef void sort_by_digit(
    const uint64_t* keys, int64_t count, Digit digit, int64_t* ends, uint64_t* out
) noexcept nogil:
    """One pass. It leaves in `ends` where the keys of each digit end."""
    cdef int64_t i, filled = 0
    count_digits(keys, count, digit, ends)
    for i in range(<int64_t>digit.mask + 1):
        ends[i], filled = filled, filled + ends[i]
    scatter(keys, count, digit, ends, out)


cdef inline Digit lowest_digit(int shift, int bits, int passes) noexcept nogil:
    return Digit(shift, (1 << (bits + passes - 1) // passes) - 1 if passes else 0)


cdef inline int passes_in_cache(int64_t count, int bits) noexcept nogil:
    cdef int most_bits = min(max(bit_length(count), 4), MOST_DIGIT_BITS)  # about one counter for each key
    return (bits + most_bits - 1) // most_bits


cdef void sort_in_cache(uint64_t* keys, uint64_t* spare, int64_t count, int shift, int bits) noexcept nogil:
    """Sort by `bits` bits from `shift` up. The result is in `spare` if `passes_in_cache` is odd."""
    cdef int64_t ends[1 << MOST_DIGIT_BITS]
    cdef int passes = passes_in_cache(count, bits)
    cdef Digit digit = lowest_digit(shift, bits, passes)
    for _ in range(passes):
        sort_by_digit(keys, count, digit, ends, spare)
        keys, spare = spare, keys
        digit.shift += bit_length(digit.mask)


cdef bint pack_keys(Keys keys, int64_t start, int64_t stop, uint64_t* out) noexcept nogil:
    """Write some keys to their positions, and return whether they are in order."""
    cdef int64_t i
    for i in range(start, stop):
        out[i] = keys.indices[i] << keys.member_bits | (keys.payloads[i] if keys.payloads else i)
    for i in range(max(start, 1), stop):
        if keys.indices[i] < keys.indices[i - 1]:
            return False
    return True


cdef Split split_by_thread(int64_t keys, int threads) noexcept nogil:
    # A sort has one result, so here the tasks may follow the thread count.
    cdef int64_t runs = max(1, min(keys // LEAST_KEYS_PER_THREAD, <int64_t>threads))
    return split_into(keys, max(1, (keys + runs - 1) // runs))


cdef struct SortJob:
    Split split  # into runs
    Keys keys
    Digit digit  # of this pass
    uint64_t* sorted
    uint64_t* spare
    int64_t* counts  # SHARED_BUCKETS for each run
    # Of the parts:
    int low_bits
    int64_t* starts
    int64_t most_in_cache
    Scratch scratch


cdef void pack_task(void* context, int64_t task, int _slot) noexcept nogil:
    cdef SortJob* job = <SortJob*>context
    start, stop = task_range(&job.split, task)
    job.counts[task] = pack_keys(job.keys, start, stop, job.sorted)


cdef void divide_task(void* context, int64_t task, int _slot) noexcept nogil:
    cdef SortJob* job = <SortJob*>context
    start, stop = task_range(&job.split, task)
    memset(job.spare + start, 0, (stop - start) * sizeof(uint64_t))  # the quickest way to get it into cache
    ends = job.counts + task * SHARED_BUCKETS
    sort_by_digit(job.sorted + start, stop - start, job.digit, ends, job.spare + start)


cdef inline (int64_t, int64_t) piece_of(const SortJob* job, int64_t run, int64_t part) noexcept nogil:
    """Where a part's keys lie in a divided run, and how many they are."""
    cdef const int64_t* ends = job.counts + run * SHARED_BUCKETS
    cdef int64_t start = ends[part - 1] if part else 0
    return run * job.split.per_task + start, ends[part] - start


cdef void part_task(void* context, int64_t part, int slot) noexcept nogil:
    cdef SortJob* job = <SortJob*>context
    cdef int64_t run, filled = 0, count = job.starts[part + 1] - job.starts[part]
    cdef int bits = job.low_bits if 1 < count <= job.most_in_cache else 0
    cdef uint64_t* keys = job.sorted + job.starts[part]
    cdef uint64_t* spare = <uint64_t*>buffer_of(&job.scratch, slot, 0)
    if passes_in_cache(count, bits) % 2:
        keys, spare = spare, keys
    for run in range(job.split.tasks):
        start, length = piece_of(job, run, part)
        memcpy(keys + filled, job.spare + start, length * sizeof(uint64_t))
        filled += length
    sort_in_cache(keys, spare, count, job.keys.member_bits, bits)


cdef void count_digits_task(void* context, int64_t task, int _slot) noexcept nogil:
    cdef SortJob* job = <SortJob*>context
    start, stop = task_range(&job.split, task)
    count_digits(job.sorted + start, stop - start, job.digit, job.counts + task * SHARED_BUCKETS)


cdef void scatter_task(void* context, int64_t task, int _slot) noexcept nogil:
    cdef SortJob* job = <SortJob*>context
    cdef int64_t places[SHARED_BUCKETS]
    cdef int64_t run, value, place = 0
    for value in range(<int64_t>job.digit.mask + 1):  # each task works out its own places: no serial pass
        for run in range(job.split.tasks):
            if run == task:
                places[value] = place
            place += job.counts[run * SHARED_BUCKETS + value]
    start, stop = task_range(&job.split, task)
    scatter(job.sorted + start, stop - start, job.digit, places, job.spare)


cdef void sort_together(SortJob job, int64_t start, int64_t stop) noexcept nogil:
    """Sort one large part with all threads, in an even number of passes so that it ends where it began."""
    cdef int passes = 2 * ((job.low_bits + 2 * MOST_SHARED_BITS - 1) // (2 * MOST_SHARED_BITS))
    job.split = split_by_thread(stop - start, job.split.tasks)
    job.digit = lowest_digit(job.keys.member_bits, job.low_bits, passes)
    job.sorted, job.spare = job.sorted + start, job.spare + start
    for _ in range(passes):
        run_tasks(count_digits_task, &job, job.split.tasks, job.split.threads)
        run_tasks(scatter_task, &job, job.split.tasks, job.split.threads)
        job.sorted, job.spare = job.spare, job.sorted
        job.digit.shift += bit_length(job.digit.mask)


cdef void sort_in_parts(SortJob* job) noexcept nogil:
    cdef int64_t starts[SHARED_BUCKETS + 1]
    cdef int64_t part, run, in_order = 0
    run_tasks(pack_task, job, job.split.tasks, job.split.threads)
    for run in range(job.split.tasks):
        in_order += job.counts[run]
    if in_order == job.split.tasks:
        return
    cdef int top_bits = min(bit_length(job.keys.count - 1) - PART_BITS, MOST_SHARED_BITS, job.keys.row_bits)
    cdef int64_t parts = 1 << top_bits
    job.low_bits, job.starts = job.keys.row_bits - top_bits, starts
    job.digit = Digit(job.keys.member_bits + job.low_bits, parts - 1)
    run_tasks(divide_task, job, job.split.tasks, job.split.threads)
    memset(starts, 0, sizeof(starts))
    for run in range(job.split.tasks):
        for part in range(parts):
            starts[part + 1] += job.counts[run * SHARED_BUCKETS + part]
    run_tasks(part_task, job, parts, job.split.threads)
    for part in range(parts):
        if starts[part + 1] - starts[part] > job.most_in_cache:
            sort_together(job[0], starts[part], starts[part + 1])


cdef int sort_keys(Keys keys, uint64_t* sorted, uint64_t* spare) except -1:
    """Write the keys to `sorted`, in order of row and then of position."""
    cdef SortJob job
    if keys.count <= LEAST_KEYS_PER_THREAD:
        if passes_in_cache(keys.count, keys.row_bits) % 2:
            sorted, spare = spare, sorted
        pack_keys(keys, 0, keys.count, sorted)
        sort_in_cache(sorted, spare, keys.count, keys.member_bits, keys.row_bits)
        return 0
    job.split = split_by_thread(keys.count, usable_threads())
    job.keys, job.sorted, job.spare = keys, sorted, spare
    job.most_in_cache = max(4 * LEAST_KEYS_PER_THREAD, job.split.per_task // 2)
    _memory = reserve(&job.scratch, job.split.threads, 1, job.most_in_cache)
    counts = new_vector(job.split.tasks * SHARED_BUCKETS, INDEX)
    job.counts = indices_of(counts)
    with nogil:
        sort_in_parts(&job)
    return 0
