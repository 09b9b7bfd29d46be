/* What the kernels' loops share: how they are compiled, and how they prefetch. */
#ifndef OPS_LOOPS_COMMON_H
#define OPS_LOOPS_COMMON_H

#include "ops/weights.h"

/* Not inlined, which keeps the arithmetic inside the float mode that the caller set. */
#define KERNEL_BODY static __attribute__((noinline)) LANES_TARGET

enum {
    LINE_FLOATS = 16,
    BLOCK_FLOATS = LANES == 1 ? 16 : 64, /* The floats in one unrolled iteration. */
    BURST_ROWS = 16,
    OUTPUTS_AHEAD = 8,
    LINES_AHEAD = 96,      /* About the cache misses that a core can have in flight. */
    PREFETCH_FLOATS = 512, /* In a longer row the hardware prefetcher takes over. */
};

LANES_INLINE void prefetch_line(const void *at)
{
    __builtin_prefetch(at);
}

LANES_INLINE void prefetch_later_lines(const float *floats, size_t count)
{
    for (size_t at = LINE_FLOATS; at < count; at += LINE_FLOATS) prefetch_line(floats + at);
    /* An aligned row of whole lines touches no further line, and a needless prefetch costs time. */
    if (count % LINE_FLOATS || (uintptr_t)floats % (LINE_FLOATS * sizeof *floats))
        prefetch_line(floats + count - 1);
}

LANES_INLINE void prefetch_floats(const float *floats, size_t count)
{
    prefetch_line(floats);
    prefetch_later_lines(floats, count);
}

/* Rows that are read in order. The first `floats` of each are prefetched `ahead` rows before its
 * turn.
 *
 * Scattered rows miss the TLB, and a prefetch that misses it stalls the instructions behind it. So
 * each row's first line is prefetched earlier still, in bursts, whose page walks overlap. */
struct row_stream {
    const void *const *rows;
    size_t count, ahead, floats;
};

LANES_INLINE void stream_burst(struct row_stream stream, size_t begin)
{
    if (begin + BURST_ROWS <= stream.count) {
#pragma GCC unroll 16
        for (size_t i = 0; i < BURST_ROWS; i++) prefetch_line(stream.rows[begin + i]);
    } else {
        for (size_t i = begin; i < stream.count; i++) prefetch_line(stream.rows[i]);
    }
}

LANES_INLINE struct row_stream stream_start(const void *const *rows, size_t count,
                                            size_t row_floats)
{
    size_t floats = row_floats < PREFETCH_FLOATS ? row_floats : PREFETCH_FLOATS;
    struct row_stream stream = {rows, count, LINES_AHEAD / (floats / LINE_FLOATS + 2), floats};
    for (size_t i = 0; i < count && i < stream.ahead + BURST_ROWS; i++) prefetch_line(rows[i]);
    for (size_t i = 0; i < count && i < stream.ahead; i++)
        if (rows[i]) prefetch_later_lines(rows[i], floats);
    return stream;
}

LANES_INLINE struct row_stream stream_weights(struct row_format format, const void *const *rows,
                                              size_t count)
{
    return stream_start(rows, count, format.stored_bytes / 4);
}

LANES_INLINE const void *stream_row(struct row_stream stream, size_t i)
{
    size_t later = i + stream.ahead;
    if (__builtin_expect(i % BURST_ROWS == 0, 0)) stream_burst(stream, later + BURST_ROWS);
    if (later < stream.count && stream.rows[later])
        prefetch_later_lines(stream.rows[later], stream.floats);
    return stream.rows[i];
}

/* Prefetches a later row of an output whose rows have gaps between them, as when it is shared by
 * many tables. The hardware follows only a packed output. left counts the rows from out on. */
LANES_INLINE void prefetch_output(const float *out, size_t dim, size_t stride, size_t left)
{
    if (stride != dim && left > OUTPUTS_AHEAD)
        prefetch_floats(out + OUTPUTS_AHEAD * stride,
                        dim < PREFETCH_FLOATS ? dim : PREFETCH_FLOATS);
}

/* Called with a constant for the common dims, which then get loops with no inner branch. */
LANES_INLINE struct row_format float32_format(uint32_t dim)
{
    return (struct row_format){EMBTIER_FLOAT32, dim, 4 * dim, .value_bytes = 4};
}

#endif
