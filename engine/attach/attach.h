/* Turns a path and a tensor's name into the attachment that the engine takes. It knows how models'
 * checkpoints name and lay out their tables, and reads only their headers. */
#ifndef ENGINE_ATTACH_H
#define ENGINE_ATTACH_H

#include "tensors/checkpoint.h"
#include "tiers/ssd/format/attachment.h"

enum { TENSOR_NAME_BYTES = 512 };

struct found_table {
    struct checkpoint checkpoint;
    const char *path;
    char name[TENSOR_NAME_BYTES]; /* For a split table, the name of the whole. */
    const struct tensor **parts;  /* In the order of their rows. */
    size_t part_count;
    struct tensor_extent *extents; /* One for each part. */
    struct attachment attachment;
};

/* Fills the attachment, which points into the table. Free the table even if this fails. */
embtier_status find_table(const char *path, const embtier_attach_options *options,
                          struct found_table *table_out);
void found_table_free(struct found_table *table);

#endif
