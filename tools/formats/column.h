/* Matrices at known places in a file, and in memory. */
#ifndef EMBTIER_FORMATS_COLUMN_H
#define EMBTIER_FORMATS_COLUMN_H

#include "tools/common/value.h"

struct column {
    const char *path; /* NULL if there is no such column. */
    const char *name;
    enum value_type type;
    bool is_big_endian;
    struct shape shape;
    uint64_t offset, row_bytes, value_step_bytes;
};

/* A column whose values lie side by side, row after row. */
struct column column_packed(const char *path, enum value_type type, uint64_t offset,
                            struct shape shape);

/* Some of each row's values. */
struct column column_slice(struct column column, uint64_t first, uint64_t width);

/* Rows in memory. */
struct matrix {
    void *values;
    enum value_type type;
    size_t row_bytes;
};

/* For a matrix of float32 or float64. */
static inline void matrix_put(struct matrix rows, size_t row, size_t column, double number)
{
    void *values = (char *)rows.values + row * rows.row_bytes;
    if (rows.type == VALUE_FLOAT64)
        ((double *)values)[column] = number;
    else
        ((float *)values)[column] = (float)number;
}

/* Read rows as their own type, as float32 or float64, or from integers as int32 or int64. */
bool column_read(const struct column *column, uint64_t first_row, size_t row_count,
                 struct matrix to);

/* A file that cannot be reached may still be there, and is not absent. */
bool file_is_absent(const char *path);

/* These give false after saying why. The file must be a regular one. */
bool file_size(const char *path, uint64_t *bytes_out);
bool file_read(const char *path, uint64_t offset, void *bytes_out, size_t byte_count);

#endif
