/* The names and sizes of the row types. */
#include "base/bits.h"
#include "ops/ops.h"

static const struct {
    const char *name;
    uint32_t weight_bytes, trailer_bytes;
} TYPES[] = {
    [EMBTIER_FLOAT32] = {"float32", 4, 0},   [EMBTIER_FLOAT16] = {"float16", 2, 0},
    [EMBTIER_BFLOAT16] = {"bfloat16", 2, 0}, [EMBTIER_INT8] = {"int8", 1, 8},
    [EMBTIER_INT32] = {"int32", 4, 0},       [EMBTIER_INT64] = {"int64", 8, 0},
    [EMBTIER_FLOAT64] = {"float64", 8, 0},
};

struct row_format row_format(embtier_row_type type, uint32_t dim)
{
    uint32_t weight_bytes = TYPES[type].weight_bytes;
    return (struct row_format){
        .type = type,
        .dim = dim,
        .stored_bytes = round_up((uint64_t)dim * weight_bytes, 4) + TYPES[type].trailer_bytes,
        .value_bytes = most(weight_bytes, 4),
    };
}

const char *row_type_name(embtier_row_type type)
{
    return (size_t)type < sizeof TYPES / sizeof *TYPES ? TYPES[type].name : NULL;
}
