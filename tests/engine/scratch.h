/* Temporary directories, and looking at the files in them. */
#ifndef TESTS_ENGINE_SCRATCH_H
#define TESTS_ENGINE_SCRATCH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Makes a new directory in parent, and returns its path, or NULL on failure. A NULL parent means
 * the build directory: /tmp may be a tmpfs, which hides misaligned direct I/O. */
const char *scratch_make(const char *parent);

/* Removes every directory that scratch_make made. */
void scratch_clear(void);

void tree_remove(const char *path);

struct tree {
    size_t files;
    uint64_t bytes;
    uint64_t digest; /* A hash of the files' names, sizes, inodes and modification times. */
};

/* Sums up the files in or at path. Returns zeros if there are none. */
struct tree tree_of(const char *path);

bool path_exists(const char *path);

#endif
