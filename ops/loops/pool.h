/* The loops over bags: pooling, and its gradients. docs/reference/rows.md gives the formulas. */
#ifndef OPS_LOOPS_POOL_H
#define OPS_LOOPS_POOL_H

#include "ops/bag.h"
#include "ops/loops/gather.h"

enum { POOL_VECTORS = 8 }; /* The vectors of a bag's sum that stay in registers. */

LANES_INLINE struct row_stream stream_bags(const struct reading *reading, struct row_format format,
                                           const struct bags *bags)
{
    return stream_weights(format, reading->rows, bags->offsets[bags->count] - bags->offsets[0]);
}

/* Pool a run of columns. vectors is a constant at each call, so the sums stay in registers. They
 * start at -0, the one value whose addition changes no bit. */
LANES_INLINE void pool_columns(struct row_format format, struct row_stream stream, struct bag bag,
                               float divisor, size_t column, size_t vectors, size_t floats_each,
                               float *out)
{
    lanes sums[POOL_VECTORS];
#pragma GCC unroll 8
    for (size_t v = 0; v < vectors; v++) sums[v] = lanes_all(-0.0F);
    for (size_t i = bag.begin; i < bag.end; i++) {
        const void *row = column == 0 ? stream_row(stream, i) : stream.rows[i];
        if (!row) continue;
        float weight = weight_at(bag, i);
#pragma GCC unroll 8
        for (size_t v = 0; v < vectors; v++)
            sums[v] += weight * weights_load_part(format, row, column + v * LANES, floats_each);
    }
    if (divisor != 1) {
#pragma GCC unroll 8
        for (size_t v = 0; v < vectors; v++) sums[v] = over_divisor(sums[v], divisor);
    }
#pragma GCC unroll 8
    for (size_t v = 0; v < vectors; v++)
        lanes_store(out + column + v * LANES, floats_each, sums[v]);
}

LANES_INLINE void pool_bags(const struct reading *reading, struct row_format format,
                            struct bags bags, float *out)
{
    struct row_stream stream = stream_bags(reading, format, &bags);
    size_t dim = format.dim, stride = reading->stride, block = (size_t)POOL_VECTORS * LANES;
    for (size_t b = 0; b < bags.count; b++, out += stride) {
        struct bag bag = bag_at(&bags, b);
        prefetch_output(out, dim, stride, bags.count - b);
        /* Most bags have one id, and every combiner then returns its row. */
        if (__builtin_expect(bag.end - bag.begin == 1 && !bag.weights && stream.rows[bag.begin],
                             1)) {
            widen_row(format, stream_row(stream, bag.begin), out);
            continue;
        }
        float divisor = bag_divisor(bag, stream.rows, bags.combiner);
        size_t column = 0;
        for (; column + block <= dim; column += block)
            pool_columns(format, stream, bag, divisor, column, POOL_VECTORS, LANES, out);
        if (column + block / 2 <= dim) {
            pool_columns(format, stream, bag, divisor, column, POOL_VECTORS / 2, LANES, out);
            column += block / 2;
        }
        if (column + block / 4 <= dim) {
            pool_columns(format, stream, bag, divisor, column, POOL_VECTORS / 4, LANES, out);
            column += block / 4;
        }
        for (; column < dim; column += LANES)
            pool_columns(format, stream, bag, divisor, column, 1, dim - column, out);
    }
}

/* Pooling with max_norm, or of quantized rows. A norm needs the whole row, so this adds one row at
 * a time, and keeps the sums in the output. */
KERNEL_BODY void pool_row_by_row(const struct reading *reading, const struct bags *bags, float *out)
{
    struct row_format format = reading->format;
    struct row_stream stream = stream_bags(reading, format, bags);
    size_t dim = format.dim;
    for (size_t b = 0; b < bags->count; b++, out += reading->stride) {
        struct bag bag = bag_at(bags, b);
        for (size_t column = 0; column < dim; column += LANES)
            lanes_store(out + column, dim - column, lanes_all(-0.0F));
        for (size_t i = bag.begin; i < bag.end; i++) {
            const void *row = stream_row(stream, i);
            if (!row) continue;
            float factor =
                reading->max_norm < INFINITY ? max_norm_factor(format, row, reading->max_norm) : 1;
            float weight = weight_at(bag, i);
            for (size_t column = 0; column < dim; column += LANES) {
                lanes term = weight * (factor * weights_load(format, row, column));
                lanes_store(out + column, dim - column,
                            lanes_load(out + column, dim - column) + term);
            }
        }
        float divisor = bag_divisor(bag, stream.rows, bags->combiner);
        for (size_t column = 0; divisor != 1 && column < dim; column += LANES)
            lanes_store(out + column, dim - column,
                        over_divisor(lanes_load(out + column, dim - column), divisor));
    }
}

KERNEL_BODY void pool_body(const struct reading *reading, const struct bags *bags, float *rows_out)
{
    struct row_format format = reading->format;
    if (bags->count == 0) return;
    if (reading->max_norm < INFINITY || format.encoding) pool_row_by_row(reading, bags, rows_out);
#define ROW_TYPE(value, name, encoding, ...)                                                       \
    else if ((encoding) == ROW_NARROW && format.type == (value))                                   \
        pool_bags(reading, format_as(format, value), *bags, rows_out);
#include "ops/row_types.def"
    else if (format.dim == 16)
        pool_bags(reading, float32_format(16), *bags, rows_out);
    else if (format.dim == 64)
        pool_bags(reading, float32_format(64), *bags, rows_out);
    else
        pool_bags(reading, float32_format(format.dim), *bags, rows_out);
}

KERNEL_BODY void weight_gradients_body(const struct reading *reading, const struct bags *bags,
                                       const float *gradients, float *out)
{
    if (bags->count == 0) return;
    struct row_format format = reading->format;
    struct row_stream stream = stream_bags(reading, format, bags);
    for (size_t b = 0; b < bags->count; b++) {
        struct bag bag = bag_at(bags, b);
        for (size_t i = bag.begin; i < bag.end; i++) {
            const void *row = stream_row(stream, i);
            float factor = row && reading->max_norm < INFINITY
                               ? max_norm_factor(format, row, reading->max_norm)
                               : 1;
            out[i] = row ? row_dot(format, row, factor, gradients + b * reading->stride) : 0;
        }
        bag_weight_gradients(bag, stream.rows, bags->combiner, out);
    }
}

KERNEL_BODY void bag_factors_body(const void *const *rows, const struct bags *bags,
                                  float *factors_out)
{
    for (size_t b = 0; b < bags->count; b++)
        bag_factors(bag_at(bags, b), rows, bags->combiner, factors_out);
}

#endif
