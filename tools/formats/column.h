/* Matrices in files and in memory. A struct column locates one field of every row in a file, such
 * as the keys or the weights. */
#ifndef EMBTIER_FORMATS_COLUMN_H
#define EMBTIER_FORMATS_COLUMN_H

#include "tensors/value.h"
#include "tools/common/cli.h"

struct column {
    const char *path; /* NULL if there is no such column. */
    int descriptor;   /* Unless it is 0, this open file has the bytes, and path is for messages. */
    const char *name;
    enum value_type type;
    bool is_big_endian;
    struct shape shape;
    uint64_t offset, row_bytes, value_step_bytes;
    /* In a NumPy array of strings, each has this many characters, and is padded with zeros. */
    uint64_t characters;
    bool is_unicode; /* A character is then a code point of 4 bytes, and otherwise a byte. */
};

/* Returns a column whose rows are contiguous, in row-major order. */
struct column column_packed(const char *path, enum value_type type, uint64_t offset,
                            struct shape shape);

/* Returns a view of width values of each row, starting at index first. */
struct column column_slice(struct column column, uint64_t first, uint64_t width);

/* Rows in memory. */
struct matrix {
    void *values;
    enum value_type type;
    size_t row_bytes;
};

/* Sets one element of a float32 or float64 matrix. */
static inline void matrix_put(struct matrix rows, size_t row, size_t column, double number)
{
    void *values = (char *)rows.values + row * rows.row_bytes;
    if (rows.type == VALUE_FLOAT64)
        ((double *)values)[column] = number;
    else
        ((float *)values)[column] = (float)number;
}

/* Reads rows into a matrix. Its type may be the column's own, float32 or float64, or for integer
 * columns int32 or int64. */
bool column_read(const struct column *column, uint64_t first_row, size_t row_count,
                 struct matrix to);

/* Returns whether the file is known not to exist. A permission error does not count as absent. */
bool file_is_absent(const char *path);

/* file_size and file_read need a regular file. They return false after printing the reason. */
bool file_size(const char *path, uint64_t *bytes_out);
bool file_read(const char *path, uint64_t offset, void *bytes_out, size_t byte_count);

#endif
