/* The PMEM that lies under the host cache. This module owns the mapping, from memkind (volatile) or
 * libpmem (persistent), and its header; tiers/dram manages the rows in it. Its calls run while a
 * store opens or closes, and need no lock.
 *
 * Each library is loaded only when a store asks for it, so embtier builds and runs without them.
 * WITH_MEMKIND and WITH_LIBPMEM are 0 in a build that has switched one off.
 *
 *   P1  Every byte has its backing before it is touched, so a lack of space is an error at open and
 *       not a SIGBUS later. A file's blocks are allocated; a memory node or a tmpfs is checked for
 *       size.
 *   P2  A forked child inherits neither the mapping nor the file lock.
 *   P3  What an earlier process left is only a hint, and each row is checked before it is used: see
 *       engine/writeback/pmem_restore.c. */
#ifndef TIERS_PMEM_PMEM_H
#define TIERS_PMEM_PMEM_H

#include "base/file.h"
#include "tiers/dram/geometry.h"

/* A zeroed struct is closed. */
struct pmem {
    uint8_t *memory;
    size_t bytes;
    bool emulated; /* The memory is an ordinary file's page cache, not a DAX mapping. */
    void *library; /* From dlopen. */
    /* Used with memkind. The mapping, if there is one, is the file that the kind allocates from. */
    void *kind, *mapping;
    size_t mapping_bytes;
    size_t node_bytes; /* This store's claim on the KMEM nodes. */
    /* Used with libpmem. */
    struct file_lock lock;
    struct path file;
    bool created; /* The file was empty or missing before this open. */
};

/* Maps options->pmem_bytes, if that is not 0. Call pmem_close even if this fails. */
embtier_status pmem_open(struct pmem *pmem, const embtier_store_options *options,
                         const struct cache_geometry *geometry);
/* If the store failed to open, this also removes a file that pmem_open created. */
void pmem_close(struct pmem *pmem, bool store_opened);
/* Points memory at one stripe's PMEM pages, and at its tags and ghost entries if it has them. */
void pmem_share(const struct pmem *pmem, const struct cache_geometry *geometry, uint32_t stripe,
                struct arena_memory *memory);

static inline bool pmem_holds(const struct pmem *pmem, const void *row)
{
    return (uintptr_t)row - (uintptr_t)pmem->memory < pmem->bytes;
}

/* ---- The two sources of PMEM (memkind.c, libpmem.c) ---- */

/* Each open maps pmem->bytes. With a NULL directory, memkind takes them from a KMEM node. */
embtier_status memkind_source_open(struct pmem *pmem, const char *directory);
void memkind_source_close(struct pmem *pmem);
embtier_status libpmem_source_open(struct pmem *pmem, const char *directory);
void libpmem_source_close(struct pmem *pmem, bool store_opened);
/* Makes the whole mapping durable against a loss of power. */
embtier_status libpmem_source_flush(const struct pmem *pmem);

/* Loads a source's library. PMEM_CALL finds one of its functions, which the source declares. */
embtier_status pmem_load(struct pmem *pmem, const char *name, const char *package);
#define PMEM_CALL(pmem, function) ((__typeof__(&(function)))dlsym((pmem)->library, #function))
/* P1, for PMEM that counts as the process's memory: fails if it exceeds what the machine or the
 * cgroup allows. place describes the memory in the message. */
embtier_status pmem_check_ceiling(const struct pmem *pmem, const char *place);
/* P1, for a file: allocates the blocks of pmem->bytes from offset on. */
embtier_status pmem_allocate(const struct pmem *pmem, int fd, uint64_t offset,
                             const char *directory);
embtier_status pmem_fail_directory(int error, const char *directory);
embtier_status pmem_fail_left_out(const char *kind, const char *option);

#endif
