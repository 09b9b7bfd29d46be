/* A tensor map: what a store records of an attached tensor. It says where the rows lie, and has
 * enough about each file to notice that it was replaced. A map never changes once it is shared. */
#ifndef TIERS_SSD_FORMAT_TENSOR_MAP_H
#define TIERS_SSD_FORMAT_TENSOR_MAP_H

#include "base/stream.h"
#include "ops/ops.h"
#include "tiers/ssd/format/attachment.h"

struct mapped_file {
    char *path; /* It is absolute. */
    uint64_t bytes;
    uint64_t identity; /* A hash of its inode and times, which any write or copy changes. */
};

/* The bytes of one extent's weights, or of its scales. */
struct mapped_range {
    uint32_t file;
    uint64_t offset, bytes;
    uint64_t hash; /* Of the samples that tensor_files.c takes. */
};

enum { RANGE_WEIGHTS, RANGE_SCALES, RANGES };

struct mapped_extent {
    uint64_t first_row, rows;
    struct mapped_range ranges[RANGES]; /* With no scales, the second has 0 bytes. */
};

struct tensor_map {
    _Atomic size_t holders;
    embtier_encoding encoding;
    uint32_t dim;
    struct scaling scaling; /* With SCALE_NONE, the whole tensor is one block. */
    struct mapped_file *files;
    struct mapped_extent *extents;
    size_t file_count, extent_count;

    /* These follow from the fields above. */
    uint64_t rows;
    uint32_t row_bytes, scale_row_bytes; /* A row of the tensor, and of its scales, in the files. */
    struct row_format format;            /* A row as it is cached. */
};

/* Checks an attachment, and makes a map whose files' sizes, identities and hashes are still 0. */
embtier_status tensor_map_create(const struct attachment *attachment, struct tensor_map **map_out);

/* Both accept NULL. The last release frees the map. */
struct tensor_map *tensor_map_hold(struct tensor_map *map);
void tensor_map_release(struct tensor_map *map);

/* Returns a hash of the tensor's shape, encoding and samples, wherever it lies. It is never 0. */
uint64_t tensor_map_id(const struct tensor_map *map);
/* Returns whether two maps of one tensor have it in the same places of the same files. */
bool tensor_map_same_files(const struct tensor_map *a, const struct tensor_map *b);
/* Returns the extent that has a row. */
const struct mapped_extent *tensor_map_find(const struct tensor_map *map, uint64_t row);

/* These write and read the end of a table head. A NULL map stands for a table that is not attached.
 */
void tensor_map_put(struct stream *stream, const struct tensor_map *map);
struct tensor_map *tensor_map_get(struct stream *stream, uint32_t dim);
/* Returns about as many bytes as tensor_map_put writes. */
uint64_t tensor_map_bytes(const struct tensor_map *map);

#endif
