/* An attachment: where the rows of someone else's tensor lie, and how they are encoded. Row i of
 * the tensor is key i of the attached table. */
#ifndef TIERS_SSD_ATTACHMENT_H
#define TIERS_SSD_ATTACHMENT_H

#include <embtier.h>

enum { MAX_EXTENTS = 65536 };
#define MAX_ATTACHED_ROWS (UINT64_C(1) << 36)

/* SCALE_E8M0 is one byte e, which stands for 2^(e - 127). */
enum scale_type { SCALE_NONE, SCALE_FLOAT32, SCALE_FLOAT16, SCALE_BFLOAT16, SCALE_E8M0 };

static inline uint32_t scale_bytes(enum scale_type type)
{
    return type == SCALE_NONE ? 0 : type == SCALE_FLOAT32 ? 4 : type == SCALE_E8M0 ? 1 : 2;
}

/* The scales of a float8 tensor are a row-major matrix with ceil(dim / block_columns) columns. The
 * weight at row r and column c of an extent is multiplied, in float32, by the scale at row
 * r / block_rows and column c / block_columns. So one scale for each row has block_rows 1 and
 * block_columns dim, and one for the whole tensor has block_rows MAX_ATTACHED_ROWS. */
struct scaling {
    enum scale_type type;
    uint32_t block_columns;
    uint64_t block_rows;
};

/* A place in a file. The path may be relative, and the offset needs no alignment. */
struct file_place {
    const char *path;
    uint64_t offset;
};

/* Consecutive rows that lie one after another, with no gaps. There is at least one. */
struct tensor_extent {
    uint64_t rows;
    struct file_place weights;
    struct file_place scales; /* Unused with SCALE_NONE. */
};

struct attachment {
    embtier_encoding encoding;
    uint32_t dim;
    struct scaling scaling;              /* Only the float8 encodings may have scales. */
    const struct tensor_extent *extents; /* In the order of their rows. */
    size_t extent_count;
    bool has_moved; /* The user vouches that these are copies of an existing table's files. */
};

#endif
