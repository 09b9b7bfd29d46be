/* The header of a NumPy .npy array. */
#ifndef EMBTIER_FORMATS_NPY_H
#define EMBTIER_FORMATS_NPY_H

#include "source.h"
#include "tools/common/value.h"

/* NumPy has the same limit on a header's size. */
enum { NPY_MAX_HEADER_BYTES = 10012, NPY_MAX_FIELDS = 32 };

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
};

bool npy_recognise(struct source *source);
bool npy_take_header(struct source *source, struct npy_header *header_out);

/* Writes a header and returns its length, which does not depend on the number of rows. descr is a
 * Python literal, such as '<f4' with its quotes. */
size_t npy_make_header(char header_out[NPY_MAX_HEADER_BYTES], const char *descr,
                       struct shape shape);

#endif
