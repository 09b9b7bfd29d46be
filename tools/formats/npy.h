/* The header of a NumPy .npy array. */
#ifndef EMBTIER_FORMATS_NPY_H
#define EMBTIER_FORMATS_NPY_H

#include "source.h"
#include "tools/common/value.h"

/* NumPy reads no longer header either. */
enum { NPY_MAX_HEADER_BYTES = 10012, NPY_MAX_FIELDS = 32 };

struct npy_field {
    char name[64], dtype[16];
    enum value_type type;
    uint64_t offset;
    struct shape shape; /* Its rows are 1: the first dimension is the array's. */
};

struct npy_header {
    struct shape shape;
    bool is_fortran, is_structured;
    uint64_t item_bytes;
    size_t field_count; /* A plain array has one, with no name. */
    struct npy_field fields[NPY_MAX_FIELDS];
};

bool npy_recognise(struct source *source);
bool npy_take_header(struct source *source, struct npy_header *header_out);

/* descr is a Python literal, such as '<f4' with its quotes. Gives the header's length, which does
 * not depend on the number of rows. */
size_t npy_make_header(char header_out[NPY_MAX_HEADER_BYTES], const char *descr,
                       struct shape shape);

#endif
