/* The names and sizes of the row types. */
#include "base/bits.h"
#include "ops/ops.h"
#include "ops/weights.h"

static const struct {
    const char *name;
    uint32_t weight_bytes, trailer_bytes;
    double limit;
} TYPES[] = {
#define ROW_TYPE(value, name, encoding, trained, weight_bytes, trailer_bytes, limit)               \
    [value] = {#name, weight_bytes, trailer_bytes, limit},
#include "ops/row_types.def"
};

struct row_format row_format(embtier_row_type type, uint32_t dim)
{
    uint32_t weight_bytes = TYPES[type].weight_bytes;
    return (struct row_format){
        .type = type,
        .dim = dim,
        .stored_bytes = round_up((uint64_t)dim * weight_bytes, 4) + TYPES[type].trailer_bytes,
        .value_bytes = (uint8_t)max_u64(weight_bytes, 4),
    };
}

uint32_t encoded_file_bytes(embtier_encoding encoding, uint32_t dim)
{
    if (encoding_is_gguf(encoding))
        return dim / GGUF_BLOCK * (encoding == EMBTIER_ENCODING_Q8_0 ? Q8_0_BYTES : Q4_0_BYTES);
    return dim * (encoding_is_float8(encoding) ? 1 : encoding == EMBTIER_ENCODING_FLOAT32 ? 4 : 2);
}

struct row_format encoded_format(embtier_encoding encoding, uint32_t dim, uint32_t block_columns)
{
    if (encoding == EMBTIER_ENCODING_FLOAT16) return row_format(EMBTIER_FLOAT16, dim);
    if (encoding == EMBTIER_ENCODING_BFLOAT16) return row_format(EMBTIER_BFLOAT16, dim);
    struct row_format format = row_format(EMBTIER_FLOAT32, dim);
    if (encoding == EMBTIER_ENCODING_FLOAT32) return format;
    format.encoding = (uint8_t)encoding;
    format.block_columns = (uint16_t)block_columns;
    format.stored_bytes = round_up(encoded_file_bytes(encoding, dim), 4);
    if (encoding_is_float8(encoding))
        format.stored_bytes += divide_up(dim, block_columns) * sizeof(float);
    return format;
}

void row_format_zero(struct row_format format, void *row_out)
{
    memset(row_out, 0, format.stored_bytes);
    /* In Q4_0, zero bits would read as -8 times a scale of 0, which is -0. */
    for (size_t block = 0;
         format.encoding == EMBTIER_ENCODING_Q4_0 && block < format.dim / GGUF_BLOCK; block++)
        memset((char *)row_out + block * Q4_0_BYTES + 2, 0x88, GGUF_BLOCK / 2);
}

const char *row_type_name(embtier_row_type type)
{
    return (size_t)type < sizeof TYPES / sizeof *TYPES ? TYPES[type].name : NULL;
}

double row_type_limit(embtier_row_type type)
{
    return TYPES[type].limit;
}
