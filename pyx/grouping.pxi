# Grouping entries by row, so that each row has one owner and one order of summation.
#
# A key packs (row, member). A stable radix sort goes over the row's bits only. Every pass gives each
# thread an equal run of keys, so skewed ids cannot unbalance it.
cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset

cdef enum:
    MAX_DIGIT_BITS = 11  # the counters, and a line for each bucket, stay in cache
    MAX_BUCKETS = 1 << MAX_DIGIT_BITS
    LEAST_KEYS_PER_THREAD = 4096


cdef struct Runs:
    # Group g has the members `members[starts[g]:starts[g + 1]]`, which are rows of a source array.
    int64_t count, entries
    const int64_t* rows  # the row that each group stands for; NULL if that is its number
    const int64_t* starts
    const int64_t* members
    const double* weights  # one for each member, or NULL


@cython.final
cdef class Groups:
    """Lists of source rows: the bags of a batch, or the entries of a sparse value by row."""

    cdef readonly cnp.ndarray rows, starts, members, weights
    cdef Runs runs

    def __cinit__(
        self, cnp.ndarray rows, cnp.ndarray starts not None, cnp.ndarray members not None, cnp.ndarray weights
    ):
        self.rows, self.starts, self.members, self.weights = rows, starts, members, weights
        self.runs = Runs(
            starts.shape[0] - 1, members.shape[0], indices_of(rows), indices_of(starts), indices_of(members),
            doubles_of(weights),
        )

    def __reduce__(self):
        return Groups, (self.rows, self.starts, self.members, self.weights)


cdef inline int64_t row_of_group(const Runs* runs, int64_t group) noexcept nogil:
    return runs.rows[group] if runs.rows else group


cdef inline void prefetch_member(const Runs* runs, const Rows* rows, int64_t entry) noexcept nogil:
    if entry + AHEAD < runs.entries:
        prefetch_row(rows, runs.members[entry + AHEAD])


cdef Split split_groups(const Runs* runs, int64_t width) noexcept nogil:
    # A group costs one unit, and each of its members another.
    return split_rows(runs.count + runs.entries, width)


cdef int64_t group_at_cost(const Runs* runs, int64_t cost) noexcept nogil:
    cdef int64_t low = 0, high = runs.count, middle
    while low < high:
        middle = (low + high) // 2
        if runs.starts[middle] + middle < cost:
            low = middle + 1
        else:
            high = middle
    return low


cdef inline (int64_t, int64_t) task_groups(const Runs* runs, const Split* split, int64_t task) noexcept nogil:
    start, stop = task_range(split, task)
    return group_at_cost(runs, start), group_at_cost(runs, stop)


cdef struct SortJob:
    Split split
    const int64_t* indices
    const int64_t* payloads  # the member that each key carries; NULL for its own position
    int member_bits, shift, digit_bits
    uint64_t* keys           # NULL until the first pass has packed them
    uint64_t* spare
    int64_t* counts          # MAX_BUCKETS for each task
    # For listing the groups:
    const int64_t* source_rows
    const double* weights
    int64_t* rows
    int64_t* starts
    double* sorted_weights


cdef inline uint64_t packed_key(const SortJob* job, int64_t i) noexcept nogil:
    return <uint64_t>job.indices[i] << job.member_bits | <uint64_t>(job.payloads[i] if job.payloads else i)


cdef void check_order_task(void* context, int64_t task, int _slot) noexcept nogil:
    """Pack the keys for as long as they are in order, and note whether all were."""
    cdef SortJob job = (<SortJob*>context)[0]
    cdef int64_t i
    start, stop = task_range(&job.split, task)
    job.counts[task * MAX_BUCKETS] = False
    for i in range(start, stop):
        if i and job.indices[i] < job.indices[i - 1]:
            return
        job.spare[i] = packed_key(&job, i)
    job.counts[task * MAX_BUCKETS] = True


cdef void count_digits_task(void* context, int64_t task, int _slot) noexcept nogil:
    cdef SortJob job = (<SortJob*>context)[0]
    cdef int64_t i
    cdef int64_t* counts = job.counts + task * MAX_BUCKETS
    cdef uint64_t mask = (1 << job.digit_bits) - 1
    cdef const uint64_t* keys = job.keys if job.keys else <uint64_t*>job.indices
    cdef int shift = job.shift if job.keys else job.shift - job.member_bits
    start, stop = task_range(&job.split, task)
    memset(counts, 0, (mask + 1) * sizeof(int64_t))
    for i in range(start, stop):
        counts[keys[i] >> shift & mask] += 1


cdef void scatter_task(void* context, int64_t task, int _slot) noexcept nogil:
    cdef SortJob job = (<SortJob*>context)[0]
    cdef int64_t places[MAX_BUCKETS]
    cdef int64_t totals[MAX_BUCKETS]
    cdef int64_t i, other, bucket, buckets = 1 << job.digit_bits, filled = 0
    cdef uint64_t key, mask = buckets - 1
    # Each task works out its own places, which spares a serial pass.
    memset(totals, 0, buckets * sizeof(int64_t))
    for other in range(job.split.tasks):
        if other == task:
            for bucket in range(buckets):
                places[bucket] = totals[bucket]
        for bucket in range(buckets):
            totals[bucket] += job.counts[other * MAX_BUCKETS + bucket]
    for bucket in range(buckets):
        places[bucket] += filled
        filled += totals[bucket]
    start, stop = task_range(&job.split, task)
    for i in range(start, stop):
        key = job.keys[i] if job.keys else packed_key(&job, i)
        bucket = key >> job.shift & mask
        other = places[bucket]
        places[bucket] = other + 1
        job.spare[other] = key


cdef inline bint opens_group(const SortJob* job, int64_t i) noexcept nogil:
    return (job.keys[i] ^ job.keys[i - 1]) >> job.member_bits != 0


cdef void count_groups_task(void* context, int64_t task, int _slot) noexcept nogil:
    cdef SortJob job = (<SortJob*>context)[0]
    start, stop = task_range(&job.split, task)
    cdef int64_t i, count = start == 0
    for i in range(max(start, 1), stop):
        count += opens_group(&job, i)
    job.counts[task * MAX_BUCKETS] = count


cdef void list_groups_task(void* context, int64_t task, int _slot) noexcept nogil:
    cdef SortJob job = (<SortJob*>context)[0]
    cdef int64_t i, position, group = 0
    cdef uint64_t mask = (<uint64_t>1 << job.member_bits) - 1
    start, stop = task_range(&job.split, task)
    for i in range(start, stop):
        position = job.keys[i] & mask
        job.spare[i] = job.source_rows[position] if job.source_rows else position
        if job.weights:
            job.sorted_weights[i] = job.weights[position]

    for i in range(task):
        group += job.counts[i * MAX_BUCKETS]
    cdef int64_t end = group + job.counts[task * MAX_BUCKETS]
    if start == 0:
        job.rows[0], job.starts[0] = job.keys[0] >> job.member_bits, 0
        group = start = 1
    while group < end:  # each key is written as if it opened a group, which spares a branch
        job.rows[group] = job.keys[start] >> job.member_bits
        job.starts[group] = start
        group += opens_group(&job, start)
        start += 1


cdef inline int bit_length(uint64_t value) noexcept nogil:
    cdef int bits = 0
    while value >> bits:
        bits += 1
    return bits


cdef int64_t sum_of_tasks(const SortJob* job) noexcept nogil:
    cdef int64_t task, total = 0
    for task in range(job.split.tasks):
        total += job.counts[task * MAX_BUCKETS]
    return total


cdef void sort_keys(SortJob* job, int row_bits, uint64_t* second_buffer) noexcept nogil:
    """Leave the sorted keys in `job.keys`, and the other buffer in `job.spare`."""
    cdef int most_bits = min(max(bit_length(job.split.per_task), 6), MAX_DIGIT_BITS)
    cdef int digit, passes = (row_bits + most_bits - 1) // most_bits
    run_tasks(check_order_task, job, job.split.tasks, job.split.threads)
    if sum_of_tasks(job) == job.split.tasks:
        job.keys, job.spare = job.spare, second_buffer
        return
    job.digit_bits = (row_bits + passes - 1) // passes
    for digit in range(passes):
        job.shift = job.member_bits + digit * job.digit_bits
        run_tasks(count_digits_task, job, job.split.tasks, job.split.threads)
        run_tasks(scatter_task, job, job.split.tasks, job.split.threads)
        job.keys, job.spare = job.spare, job.keys if job.keys else second_buffer


def group_by_row(
    cnp.ndarray indices not None, int64_t row_count, cnp.ndarray source_rows, int64_t source_count,
    cnp.ndarray weights,
):
    """Group entries by their index, keeping their order. Entry i stands for `source_rows[i]`, or for i.

    Returns None if a row and a member do not fit one key together.
    """
    cdef SortJob job
    cdef int64_t count, entries = indices.shape[0]
    cdef int row_bits = bit_length(max(row_count - 1, 1))
    cdef bint carries_source = source_rows is not None and weights is None
    memset(&job, 0, sizeof(job))
    job.member_bits = bit_length(source_count if carries_source else entries)
    if row_bits + job.member_bits > 63:
        return None
    job.indices = indices_of(indices)
    if carries_source:
        job.payloads = indices_of(source_rows)
    else:
        job.source_rows, job.weights = indices_of(source_rows), doubles_of(weights)
    # A sort has one result, so here the tasks may follow the thread count.
    count = max(1, min(entries // LEAST_KEYS_PER_THREAD, <int64_t>thread_count))
    job.split = split_into(entries, max(1, (entries + count - 1) // count))
    first, second = new_vector(entries, INDEX), new_vector(entries, INDEX)
    counts = new_vector(job.split.tasks * MAX_BUCKETS, INDEX)
    job.spare, job.counts = <uint64_t*>first.data, indices_of(counts)
    with nogil:
        sort_keys(&job, row_bits, <uint64_t*>second.data)
        run_tasks(count_groups_task, &job, job.split.tasks, job.split.threads)

    count = sum_of_tasks(&job)
    rows, starts = new_vector(count, INDEX), new_vector(count + 1, INDEX)
    sorted_weights = None if weights is None else new_vector(entries, DOUBLE)
    job.rows, job.starts = indices_of(rows), indices_of(starts)
    job.sorted_weights = doubles_of(sorted_weights)
    job.starts[count] = entries
    run(list_groups_task, &job, &job.split)
    members = first if job.spare == <uint64_t*>first.data else second
    return Groups(frozen(rows), starts, members, sorted_weights)
