/* The numeric types that files hold, and the shapes of arrays. */
#ifndef TENSORS_VALUE_H
#define TENSORS_VALUE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum value_type {
    VALUE_FLOAT16,
    VALUE_BFLOAT16,
    VALUE_FLOAT32,
    VALUE_FLOAT64,
    VALUE_INT32,
    VALUE_INT64,
    VALUE_UINT32,
    VALUE_UINT64,
    VALUE_INT8,
    VALUE_UINT8,
    VALUE_INT16,
    VALUE_UINT16,
    VALUE_OTHER
};

/* The types' names in messages, in .npy and in safetensors. Each array is indexed by value_type,
 * and has NULL for VALUE_OTHER. */
extern const char *const value_names[], *const value_npy_names[], *const value_tensor_names[];

/* Returns the index of name in a NULL-terminated list, or the list's length if it is absent or
 * NULL. */
int name_index(const char *const *names, const char *name);

size_t value_bytes(enum value_type type);
/* VALUE_OTHER is neither a float nor an integer. */
bool value_is_float(enum value_type type);
bool value_is_integer(enum value_type type);

struct shape {
    size_t dimensions;
    uint64_t rows, width; /* The first dimension, and the product of the others. */
};

/* Appends a dimension to a shape that started as {0, 1, 1}. Returns false if the size becomes
 * implausibly large. */
bool shape_add(struct shape *shape, uint64_t size);

#endif
