/* The names and sizes of value types. */
#include "value.h"

#include <string.h>

const char *const value_names[] = {"float16", "bfloat16", "float32", "float64", "int32",
                                   "int64",   "uint32",   "uint64",  "int8",    "uint8",
                                   "int16",   "uint16",   NULL};
const char *const value_npy_names[] = {"f2", "none", "f4", "f8", "i4", "i8", "u4",
                                       "u8", "i1",   "u1", "i2", "u2", NULL};
const char *const value_tensor_names[] = {"F16", "BF16", "F32", "F64", "I32", "I64", "U32",
                                          "U64", "I8",   "U8",  "I16", "U16", NULL};

int name_index(const char *const *names, const char *name)
{
    int i = 0;
    while (names[i] && !(name && strcmp(names[i], name) == 0)) i++;
    return i;
}

size_t value_bytes(enum value_type type)
{
    static const uint8_t bytes[] = {2, 2, 4, 8, 4, 8, 4, 8, 1, 1, 2, 2, 1};
    return bytes[type];
}

bool value_is_float(enum value_type type)
{
    return type == VALUE_FLOAT16 || type == VALUE_BFLOAT16 || type == VALUE_FLOAT32 ||
           type == VALUE_FLOAT64;
}

bool value_is_integer(enum value_type type)
{
    return type != VALUE_OTHER && !value_is_float(type);
}

bool shape_add(struct shape *shape, uint64_t size)
{
    const uint64_t limit = 1ULL << 56;
    uint64_t *product = shape->dimensions++ == 0 ? &shape->rows : &shape->width, values;
    return !__builtin_mul_overflow(*product, size, product) && *product < limit &&
           !__builtin_mul_overflow(shape->rows, shape->width, &values) && values < limit;
}
