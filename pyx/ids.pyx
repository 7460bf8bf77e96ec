"""From the ids that a user passes to checked row numbers that we own."""
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint64_t

from rowtensor._kernels.formats cimport INT64, Format
from rowtensor._kernels.memory cimport INDEX, frozen, indices_of, new_vector
from rowtensor._kernels.rows cimport format_of
from rowtensor._kernels.search cimport count_at_most
from rowtensor._kernels.tasks cimport Split, run, split_into, task_range

ctypedef fused raw_id:
    int32_t
    int64_t

cpdef enum Outside:
    # What becomes of an id that is not a row.
    REFUSE
    WRAP_NEGATIVE
    DROP_NEGATIVE
    DROP

cdef enum:
    DROPPED = -1
    REFUSED = -2
    IDS_PER_TASK = 8192


cdef struct ResolveJob:
    Split split
    const char* ids
    Format format  # INT32 or INT64
    bint padded
    Outside outside
    int64_t row_count, first_row, padding, field_count
    const int64_t* field_starts
    const int64_t* owners
    int64_t* rows
    int64_t* kept  # by task; negative if the task refused an id


cdef inline bint resolve_plain(
    const ResolveJob* job, const raw_id* ids, int64_t start, int64_t stop
) noexcept nogil:
    """The usual case, in loops that vectorise. Returns whether every id was a row of its table."""
    cdef const int64_t* starts = job.field_starts
    cdef int64_t* rows = job.rows
    cdef int64_t i, raw, count, size = job.row_count, outside = 0
    cdef int64_t field = start % job.field_count if starts else 0
    if not starts:
        for i in range(start, stop):
            raw = rows[i] = ids[i]
            outside |= raw | (size - 1 - raw)
        return outside >= 0
    while start < stop:
        count = min(job.field_count - field, stop - start)
        for i in range(count):
            raw = ids[start + i]
            rows[start + i] = starts[field + i] + raw
            outside |= raw | (starts[field + i + 1] - starts[field + i] - 1 - raw)
        start, field = start + count, 0
    return outside >= 0


cdef inline int64_t resolve_range(
    ResolveJob job, const raw_id* ids, int64_t start, int64_t stop
) noexcept nogil:
    cdef int64_t i, raw, row, owner, base = 0, size = job.row_count, field = 0, last_owner = 0
    cdef int64_t kept = 0, refused = 0
    if not (job.padded or job.owners or job.first_row) and resolve_plain(&job, <raw_id*>ids, start, stop):
        return stop - start
    for i in range(start, stop):
        if job.field_starts:
            owner = job.owners[i] if job.owners else i
            field += owner - last_owner
            last_owner = owner
            if field >= job.field_count:
                field %= job.field_count
            base = job.field_starts[field]
            size = job.field_starts[field + 1] - base
        raw = ids[i]
        row = raw - job.first_row
        if <uint64_t>row < <uint64_t>size:
            row += base
        elif job.outside == DROP or (job.outside == DROP_NEGATIVE and row < 0):
            row = DROPPED
        elif job.outside == WRAP_NEGATIVE and -size <= row < 0:
            row += base + size
        else:
            row = REFUSED
        row = DROPPED if job.padded & (raw == job.padding) else row
        job.rows[i] = row
        kept += row >= 0
        refused += row == REFUSED
    return -1 if refused else kept


cdef void resolve_task(void* context, int64_t task, int _slot) noexcept nogil:
    cdef ResolveJob* job = <ResolveJob*>context
    start, stop = task_range(&job.split, task)
    if job.format == INT64:
        job.kept[task] = resolve_range(job[0], <const int64_t*>job.ids, start, stop)
    else:
        job.kept[task] = resolve_range(job[0], <const int32_t*>job.ids, start, stop)


cdef struct CompactJob:
    Split split
    const int64_t* rows
    const int64_t* firsts  # by task, where its output starts; one more at the end
    int64_t* indices
    int64_t* positions


cdef void compact_task(void* context, int64_t task, int _slot) noexcept nogil:
    cdef CompactJob job = (<CompactJob*>context)[0]
    cdef int64_t i = task * job.split.per_task, at = job.firsts[task], end = job.firsts[task + 1]
    while at < end:  # a dropped id is written and then overwritten, which spares a branch
        job.indices[at] = job.rows[i]
        job.positions[at] = i
        at += job.rows[i] >= 0
        i += 1


def resolve_ids(
    cnp.ndarray ids not None, int64_t row_count, Outside outside, int64_t first_row, padding,
    cnp.ndarray field_starts, cnp.ndarray owners,
):
    """Return `(rows, indices, positions)`.

    `rows` has the table row of each id, -1 where it is dropped and -2 where it is refused. `indices` are
    the rows that remain and `positions` their places, or None if all remain. If any id is refused,
    `indices` is None. With `field_starts`, id i belongs to field `owners[i]` (or i) modulo their number.
    """
    cdef ResolveJob job
    cdef CompactJob compaction
    cdef int64_t task, count, total = 0
    job.split = split_into(cnp.PyArray_SIZE(ids), IDS_PER_TASK)
    rows, kept = new_vector(job.split.items, INDEX), new_vector(job.split.tasks + 1, INDEX)
    job.ids, job.format = ids.data, format_of(ids)
    job.row_count, job.outside, job.first_row = row_count, outside, first_row
    job.padded, job.padding = padding is not None, padding or 0
    job.field_starts, job.owners = indices_of(field_starts), indices_of(owners)
    job.field_count = 0 if field_starts is None else field_starts.shape[0] - 1
    job.rows, job.kept = indices_of(rows), indices_of(kept)
    run(resolve_task, &job, &job.split)

    for task in range(job.split.tasks):
        count = job.kept[task]
        if count < 0:
            return rows, None, None
        job.kept[task] = total
        total += count
    job.kept[job.split.tasks] = total
    if total == job.split.items:
        return frozen(rows), rows, None
    indices, positions = new_vector(total, INDEX), new_vector(total, INDEX)
    compaction = CompactJob(job.split, job.rows, job.kept, indices_of(indices), indices_of(positions))
    run(compact_task, &compaction, &job.split)
    return frozen(rows), frozen(indices), frozen(positions)


cdef struct OwnerJob:
    Split split
    const int64_t* offsets
    int64_t bags
    int64_t* owners


cdef void owner_task(void* context, int64_t task, int _slot) noexcept nogil:
    cdef OwnerJob job = (<OwnerJob*>context)[0]
    start, stop = task_range(&job.split, task)
    cdef int64_t i, end, bag = count_at_most(job.offsets, job.bags, start) - 1
    while start < stop:
        end = min(job.offsets[bag + 1], stop)
        for i in range(start, end):
            job.owners[i] = bag
        start = end
        bag += 1


def bag_of_each(cnp.ndarray offsets not None):
    """The number of the bag that each id is in."""
    cdef OwnerJob job
    job.offsets, job.bags = indices_of(offsets), offsets.shape[0] - 1
    job.split = split_into(job.offsets[job.bags], 2 * IDS_PER_TASK)
    owners = new_vector(job.split.items, INDEX)
    job.owners = indices_of(owners)
    run(owner_task, &job, &job.split)
    return frozen(owners)


def spans(cnp.ndarray starts not None, int64_t end):
    """Whether `starts`, which is not empty, goes from 0 to `end` without decreasing."""
    cdef const int64_t* values = indices_of(starts)
    cdef int64_t i, last = starts.shape[0] - 1, decreases = 0
    for i in range(last):
        decreases += values[i + 1] < values[i]
    return values[0] == 0 and values[last] == end and not decreases
