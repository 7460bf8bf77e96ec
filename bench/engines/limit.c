/* The memory traffic of one step, with the ids already grouped and next to no arithmetic.
 *
 * Compiled for this processor and for one WIDTH, so that every row loop unrolls. It shares no code with
 * the library. Nothing is checked or allocated here.
 */
#include <stdint.h>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
enum { LINE = 16 }; /* floats in a cache line */

typedef struct {
    float *table, *state, *out;
    const float *dout;
    /* Forward: output row b is the sum of the table rows ids[offsets[b]:offsets[b + 1]]. */
    const int32_t *ids, *offsets;
    /* Backward: table row rows[g] gets the sum of the dout rows sources[starts[g]:starts[g + 1]]. */
    const int32_t *rows, *starts, *sources;
    /* Each thread's first output row and first group. Index arrays are padded, for reading ahead. */
    const int32_t *output_shares, *group_shares;
    int32_t threads, state_width, ahead, stream, bags;
    float lr;
} Step;

INLINE void prefetch(const float *row, int width) {
    for (int j = 0; j < width; j += LINE) __builtin_prefetch(row + j);
    if (width % LINE && LINE % width) __builtin_prefetch(row + width - 1);
}

INLINE void sum_rows(float *restrict sum, const float *from, const int32_t *index, int32_t first, int32_t end,
                     int ahead) {
    for (int j = 0; j < WIDTH; j++) sum[j] = 0;
    for (int32_t i = first; i < end; i++) {
        prefetch(from + (int64_t)index[i + ahead] * WIDTH, WIDTH);
        const float *row = from + (int64_t)index[i] * WIDTH;
        for (int j = 0; j < WIDTH; j++) sum[j] += row[j];
    }
}

/* A streaming store doesn't first read the line that it overwrites. */
INLINE void store(float *restrict to, const float *restrict row, int stream) {
#if defined(__SSE__) && WIDTH % 4 == 0
    if (stream) {
        for (int j = 0; j < WIDTH; j += 4) _mm_stream_ps(to + j, _mm_loadu_ps(row + j));
        return;
    }
#endif
    for (int j = 0; j < WIDTH; j++) to[j] = row[j];
}

static void gather(const Step s, int32_t first, int32_t end) {
    for (int64_t b = first; b < end; b++) {
        if (s.bags) {
            float sum[WIDTH];
            sum_rows(sum, s.table, s.ids, s.offsets[b], s.offsets[b + 1], s.ahead);
            store(s.out + b * WIDTH, sum, s.stream);
        } else {
            prefetch(s.table + (int64_t)s.ids[b + s.ahead] * WIDTH, WIDTH);
            store(s.out + b * WIDTH, s.table + (int64_t)s.ids[b] * WIDTH, s.stream);
        }
    }
#ifdef __SSE__
    _mm_sfence();
#endif
}

/* The table moves as in SGD. The state is only read and written; Adam's two halves are separate arrays
 * elsewhere, and adjacent here, which can only be faster. */
INLINE void update(const Step s, int32_t first, int32_t end, int state_width) {
    for (int32_t g = first; g < end; g++) {
        const int64_t row = s.rows[g], next = s.rows[g + s.ahead];
        prefetch(s.table + next * WIDTH, WIDTH);
        if (state_width) prefetch(s.state + next * state_width, state_width);
        float sum[WIDTH];
        sum_rows(sum, s.dout, s.sources, s.starts[g], s.starts[g + 1], s.ahead);
        float *restrict weights = s.table + row * WIDTH, *restrict state = s.state + row * state_width;
        for (int j = 0; j < WIDTH; j++) weights[j] -= s.lr * sum[j];
        for (int j = 0; j < state_width; j++) state[j] += 1;
    }
}

static void update_share(const Step s, int32_t first, int32_t end) {
    if (s.state_width == 0) update(s, first, end, 0);
    else if (s.state_width == WIDTH) update(s, first, end, WIDTH);
    else if (s.state_width == 2 * WIDTH) update(s, first, end, 2 * WIDTH);
    else update(s, first, end, 1);
}

void step(const Step *s) {
    if (s->threads == 1) {
        gather(*s, 0, s->output_shares[1]);
        update_share(*s, 0, s->group_shares[1]);
        return;
    }
#pragma omp parallel num_threads(s->threads)
    {
#pragma omp for schedule(static)
        for (int t = 0; t < s->threads; t++) gather(*s, s->output_shares[t], s->output_shares[t + 1]);
#pragma omp for schedule(static) nowait
        for (int t = 0; t < s->threads; t++) update_share(*s, s->group_shares[t], s->group_shares[t + 1]);
    }
}
