/* The PMEM tier's memory, from memkind or libpmem. Each library is loaded only when a store asks
 * for it, so embtier builds and runs without them. WITH_MEMKIND and WITH_LIBPMEM are 0 in a build
 * that has switched one off.
 *
 *   P1  Every byte has its space on the file system before it is touched, so a full one is an error
 *       at open and not a SIGBUS later. Likewise a node, or a file system in RAM, must be able to
 * hold every byte. P2  A forked child gets neither the mapping nor the lock. P3  What an earlier
 * process left is only a hint: see engine/placement/pmem_restore.c. */
#ifndef TIERS_PMEM_PMEM_H
#define TIERS_PMEM_PMEM_H

#include "base/file.h"
#include "tiers/dram/geometry.h"

/* Zero is closed. */
struct pmem {
    uint8_t *memory;
    size_t bytes;
    bool emulated; /* It is an ordinary file's pages. */
    uint64_t salt; /* For the tables' hashes, which rows keep from one open to the next. */
    void *library;
    /* memkind's: */
    void *kind, *mapping;
    size_t mapping_bytes;
    size_t node_bytes; /* What this store counts for on the KMEM nodes. */
    /* libpmem's: */
    struct file_lock lock;
    struct path file;
    bool created;
};

/* It needs pmem_close even if it fails. */
embtier_status pmem_open(struct pmem *pmem, const embtier_store_options *options,
                         const struct cache_geometry *geometry);
/* Unless the store opened, a file that this made is removed. */
void pmem_close(struct pmem *pmem, bool store_opened);
/* Fill in what PMEM gives to a stripe's cache. */
void pmem_share(const struct pmem *pmem, const struct cache_geometry *geometry, uint32_t stripe,
                struct arena_memory *memory);

static inline bool pmem_holds(const struct pmem *pmem, const void *row)
{
    return (uintptr_t)row - (uintptr_t)pmem->memory < pmem->bytes;
}

/* ---- The sources ---- */

/* These map pmem->bytes. With a NULL directory, memkind takes them from a KMEM node. */
embtier_status memkind_source_open(struct pmem *pmem, const char *directory);
void memkind_source_close(struct pmem *pmem);
embtier_status libpmem_source_open(struct pmem *pmem, const char *directory);
void libpmem_source_close(struct pmem *pmem, bool store_opened);
/* Make all of it last through a loss of power. */
embtier_status libpmem_source_flush(const struct pmem *pmem);

/* For the sources: load a library, and call one of its functions, which the source declares. */
embtier_status pmem_load(struct pmem *pmem, const char *name, const char *package);
#define PMEM_CALL(pmem, function) ((__typeof__(&(function)))dlsym((pmem)->library, #function))
/* These two are for P1. The first is for bytes that are the process's memory, in that place. */
embtier_status pmem_check_ceiling(const struct pmem *pmem, const char *place);
embtier_status pmem_allocate(const struct pmem *pmem, int fd, uint64_t offset,
                             const char *directory);
embtier_status pmem_fail_directory(int error, const char *directory);
embtier_status pmem_fail_left_out(const char *kind, const char *option);

#endif
