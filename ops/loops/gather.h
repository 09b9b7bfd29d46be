/* The loops that read each row by itself: gather and squares. */
#ifndef OPS_LOOPS_GATHER_H
#define OPS_LOOPS_GATHER_H

#include "ops/loops/common.h"

LANES_INLINE void widen_columns(struct row_format format, const void *row, size_t column,
                                size_t floats, float *out)
{
#pragma GCC unroll 16
    for (size_t at = 0; at < floats; at += LANES)
        lanes_store(out + column + at, LANES, weights_load_part(format, row, column + at, LANES));
}

/* Converts a row to float32 in blocks, then cache lines, so that only the last few columns test for
 * the end of the row. */
LANES_INLINE void widen_row(struct row_format format, const void *row, float *out)
{
    size_t column = 0, dim = format.dim;
    for (; LANES > 1 && column + BLOCK_FLOATS <= dim; column += BLOCK_FLOATS)
        widen_columns(format, row, column, BLOCK_FLOATS, out);
    for (; LANES > 1 && column + LINE_FLOATS <= dim; column += LINE_FLOATS)
        widen_columns(format, row, column, LINE_FLOATS, out);
    for (; column < dim; column += LANES)
        lanes_store(out + column, dim - column, weights_load(format, row, column));
}

LANES_INLINE void gather_rows(const struct reading *reading, struct row_format format,
                              float *rows_out)
{
    struct row_stream stream = stream_weights(format, reading->rows, reading->count);
    size_t stride = reading->stride * (reading->format.value_bytes / 4);
    for (size_t i = 0; i < stream.count; i++, rows_out += stride) {
        const void *row = stream_row(stream, i);
        prefetch_output(rows_out, format.dim, stride, stream.count - i);
        if (row) widen_row(format, row, rows_out);
    }
}

KERNEL_BODY void gather_clipped(const struct reading *reading, float *rows_out)
{
    struct row_format format = reading->format;
    struct row_stream stream = stream_weights(format, reading->rows, reading->count);
    for (size_t i = 0; i < stream.count; i++) {
        const void *row = stream_row(stream, i);
        if (!row) continue;
        float factor = max_norm_factor(format, row, reading->max_norm);
        float *out = rows_out + i * reading->stride;
        for (size_t column = 0; column < format.dim; column += LANES)
            lanes_store(out + column, format.dim - column,
                        factor * weights_load(format, row, column));
    }
}

/* The encoding is a constant in each loop. */
LANES_INLINE void gather_as(const struct reading *reading, embtier_encoding encoding,
                            float *rows_out)
{
    struct row_format format = reading->format;
    if (format.encoding != encoding) return;
    format.encoding = (uint8_t)encoding;
    struct row_stream stream = stream_weights(format, reading->rows, reading->count);
    for (size_t i = 0; i < stream.count; i++, rows_out += reading->stride) {
        const void *row = stream_row(stream, i);
        for (size_t column = 0; row && column < format.dim; column += LANES)
            lanes_store(rows_out + column, format.dim - column, weights_load(format, row, column));
    }
}

KERNEL_BODY void gather_encoded(const struct reading *reading, float *rows_out)
{
    gather_as(reading, EMBTIER_ENCODING_FLOAT8_E4M3FN, rows_out);
    gather_as(reading, EMBTIER_ENCODING_FLOAT8_E5M2, rows_out);
    gather_as(reading, EMBTIER_ENCODING_Q8_0, rows_out);
    gather_as(reading, EMBTIER_ENCODING_Q4_0, rows_out);
}

KERNEL_BODY void gather_body(const struct reading *reading, void *rows_out)
{
    struct row_format format = reading->format;
    uint32_t words = format.stored_bytes / 4; /* Plain values are copied as floats are. */
    if (reading->max_norm < INFINITY)
        gather_clipped(reading, rows_out);
    else if (format.encoding)
        gather_encoded(reading, rows_out);
#define ROW_TYPE(value, name, encoding, ...)                                                       \
    else if ((encoding) == ROW_NARROW && format.type == (value))                                   \
        gather_rows(reading, format_as(format, value), rows_out);
#include "ops/row_types.def"
    else if (words == 16)
        gather_rows(reading, float32_format(16), rows_out);
    else if (words == 64)
        gather_rows(reading, float32_format(64), rows_out);
    else
        gather_rows(reading, float32_format(words), rows_out);
}

KERNEL_BODY void squares_body(struct row_format format, const void *const *rows, size_t count,
                              double *squares_out)
{
    struct row_stream stream = stream_weights(format, rows, count);
    for (size_t i = 0; i < count; i++) {
        const void *row = stream_row(stream, i);
        squares_out[i] = row ? weights_squares(format, row) : 0;
    }
}

#endif
