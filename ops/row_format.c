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
        .value_bytes = max_u64(weight_bytes, 4),
    };
}

const char *row_type_name(embtier_row_type type)
{
    return (size_t)type < sizeof TYPES / sizeof *TYPES ? TYPES[type].name : NULL;
}

double row_type_limit(embtier_row_type type)
{
    return TYPES[type].limit;
}
