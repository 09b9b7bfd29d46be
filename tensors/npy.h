/* The header of a NumPy .npy array. */
#ifndef TENSORS_NPY_H
#define TENSORS_NPY_H

#include "value.h"

#define NPY_MAGIC "\x93NUMPY"

/* NumPy has the same limit on a header's size. */
enum { NPY_START_BYTES = 12, NPY_MAX_HEADER_BYTES = 10012, NPY_MAX_FIELDS = 32 };

struct npy_field {
    char name[64], dtype[16];
    enum value_type type;
    uint64_t offset;
    struct shape shape; /* Its first dimension is 1, standing for the array's own. */
};

struct npy_header {
    struct shape shape;
    bool is_fortran, is_structured;
    uint64_t item_bytes;
    size_t field_count; /* An unstructured array has one unnamed field. */
    struct npy_field fields[NPY_MAX_FIELDS];
    char problem[128]; /* Why npy_parse failed. */
};

/* Returns the length of the header that begins with these bytes, at most NPY_MAX_HEADER_BYTES. */
size_t npy_header_bytes(const char start[NPY_START_BYTES]);

/* Parses the header at the start of the bytes. */
bool npy_parse(const char *bytes, size_t byte_count, struct npy_header *header_out);

/* Writes a header and returns its length, which does not depend on the number of rows. descr is a
 * Python literal, such as '<f4' with its quotes. */
size_t npy_make_header(char header_out[NPY_MAX_HEADER_BYTES], const char *descr,
                       struct shape shape);

#endif
