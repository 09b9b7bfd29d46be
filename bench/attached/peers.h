/* The usual ways to read a table's rows from its file: mmap with readahead, and pread on threads.
 * Both cache in the kernel's page cache. */
#ifndef EMBTIER_BENCH_ATTACHED_PEERS_H
#define EMBTIER_BENCH_ATTACHED_PEERS_H

#include "tools/common/cli.h"

enum { MAX_PEER_THREADS = 64, PAGE_BYTES = 4096 };

struct table_file {
    int fd;
    const char *map;
    uint64_t bytes, first_row_offset;
    size_t row_bytes;
};

static inline uint64_t row_offset(const struct table_file *file, int64_t key)
{
    return file->first_row_offset + (uint64_t)key * file->row_bytes;
}

/* Opens a file that ends with that many rows, and starts the threads. */
bool peers_open(struct table_file *file_out, const char *path, uint64_t rows, size_t row_bytes);

/* Asks for every row's pages, so that their reads overlap, and then copies the rows. */
void mmap_lookup(const struct table_file *file, int threads, const int64_t *keys, size_t count,
                 char *rows_out);

/* Copies the cached rows on this thread, and shares the other rows among the threads. */
void pread_lookup(const struct table_file *file, int threads, const int64_t *keys, size_t count,
                  char *rows_out);

#endif
