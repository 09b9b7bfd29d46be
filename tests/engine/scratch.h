/* Temporary directories, and looking at the files in them. */
#ifndef TESTS_ENGINE_SCRATCH_H
#define TESTS_ENGINE_SCRATCH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A new directory in parent, or NULL if none can be made. A NULL parent means the build directory:
 * /tmp may be a tmpfs, which hides misaligned direct I/O. */
const char *scratch_make(const char *parent);

/* Remove all that scratch_make made. */
void scratch_clear(void);

void tree_remove(const char *path);

struct tree {
    size_t files;
    uint64_t bytes;
    uint64_t digest; /* Of the files' names, sizes, inodes and times of last write. */
};

/* Sums up the files in or at path. Zeros if there is none. */
struct tree tree_of(const char *path);

bool path_exists(const char *path);

#endif
