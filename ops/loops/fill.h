/* The loops that write whole rows, rounding to the nearest: narrow and initialize. */
#ifndef OPS_LOOPS_FILL_H
#define OPS_LOOPS_FILL_H

#include "ops/fill_row.h"
#include "ops/loops/common.h"

KERNEL_BODY size_t narrow_body(struct row_format format, const float *rows, size_t count,
                               char *stored_out)
{
    for (size_t i = 0; i < count; i++) {
        struct source source = {.given = true, .floats = rows + i * format.dim};
        if (!fill_narrow(format, &source, stored_out + i * format.stored_bytes)) return i;
    }
    return count;
}

KERNEL_BODY void to_bfloat16_body(const float *rows, size_t count, uint32_t dim, size_t stride,
                                  uint16_t *rows_out)
{
    for (size_t i = 0; i < count; i++, rows += dim, rows_out += stride) {
        for (size_t column = 0; column < dim; column += LANES) {
            lanes value = lanes_load(rows + column, dim - column), size = lanes_abs(value);
            lanes_u32 bits = lanes_select_bits(
                size <= INFINITY, bfloat16_nearest(size) | (lanes_bits(value) >> 16 & 0x8000U),
                (lanes_u32){0} + 0x7FC0U);
            lanes_u16 packed = LANES_TRUNCATE(bits, lanes_u16);
            /* The caller's rows have no padding. */
            if (dim - column >= LANES)
                memcpy(rows_out + column, &packed, sizeof packed);
            else
                memcpy(rows_out + column, &packed, (dim - column) % LANES * sizeof *rows_out);
        }
    }
}

LANES_INLINE void initialize_narrow(struct source source, struct row_format format, uint64_t seed,
                                    const int64_t *keys, void *const *rows, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (source.kind != EMBTIER_CONSTANT) source.state = row_state(seed, keys[i]);
        fill_narrow(format, &source, rows[i]); /* initializer_check ensured that it fits. */
    }
}

/* kind is a constant at each call site, so each initializer gets a loop of its own. */
LANES_INLINE void initialize_float32(struct source source, embtier_initializer_kind kind,
                                     size_t dim, uint64_t seed, const int64_t *keys,
                                     void *const *rows, size_t count)
{
    source.kind = kind;
    for (size_t i = 0; i < count; i++) {
        float *row = rows[i];
        if (kind != EMBTIER_CONSTANT) source.state = row_state(seed, keys[i]);
        for (size_t column = 0; column < dim; column += LANES)
            lanes_store(row + column, dim - column, source_load(&source, column, dim));
    }
}

KERNEL_BODY void initialize_body(const embtier_initializer *initializer, struct row_format format,
                                 uint64_t seed, const int64_t *keys, void *const *rows,
                                 size_t count)
{
    if (row_type_is_plain(format.type)) {
        for (size_t i = 0; i < count; i++) fill_plain(format, initializer->value, rows[i]);
        return;
    }
    struct source source = source_of(initializer);
    if (format.type != EMBTIER_FLOAT32)
        initialize_narrow(source, format, seed, keys, rows, count);
    else if (source.kind == EMBTIER_CONSTANT)
        initialize_float32(source, EMBTIER_CONSTANT, format.dim, seed, keys, rows, count);
    else if (source.kind == EMBTIER_UNIFORM)
        initialize_float32(source, EMBTIER_UNIFORM, format.dim, seed, keys, rows, count);
    else if (source.kind == EMBTIER_NORMAL)
        initialize_float32(source, EMBTIER_NORMAL, format.dim, seed, keys, rows, count);
    else
        initialize_float32(source, EMBTIER_TRUNCATED_NORMAL, format.dim, seed, keys, rows, count);
}

#endif
