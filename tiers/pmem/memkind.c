/* Volatile PMEM: one block from memkind, on a KMEM node or over an unnamed temporary file. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/bits.h"
#include "tiers/pmem/pmem.h"

int memkind_check_available(void *kind);
ssize_t memkind_get_capacity(void *kind);
int memkind_create_fixed(void *memory, size_t bytes, void **kind_out);
int memkind_destroy_kind(void *kind);
int memkind_posix_memalign(void *kind, void **block_out, size_t alignment, size_t bytes);
void memkind_free(void *kind, void *block);

static embtier_status alloc_block(struct pmem *pmem)
{
    void *block = NULL;
    if (PMEM_CALL(pmem, memkind_posix_memalign)(pmem->kind, &block, (size_t)getpagesize(),
                                                pmem->bytes) != 0)
        return fail(EMBTIER_NO_MEMORY, "memkind refuses %s; lower pmem",
                    size_text(pmem->bytes).text);
    pmem->memory = block;
    madvise(block, pmem->bytes, MADV_DONTFORK);
    return EMBTIER_OK;
}

/* The bytes that all of this process's stores have claimed on the KMEM nodes. */
static _Atomic uint64_t claimed_bytes;

/* P1: memkind only reserves addresses, and the kernel kills the process at the first touch beyond
 * the nodes' size. If memkind cannot report that size, only the process's memory ceiling is
 * checked. */
static embtier_status claim_nodes(struct pmem *pmem)
{
    ssize_t capacity = PMEM_CALL(pmem, memkind_get_capacity)
                           ? PMEM_CALL(pmem, memkind_get_capacity)(pmem->kind)
                           : -1;
    pmem->node_bytes = pmem->bytes;
    uint64_t others = atomic_fetch_add(&claimed_bytes, pmem->node_bytes);
    if (capacity < 0 || others + pmem->bytes <= (uint64_t)capacity)
        return pmem_check_ceiling(pmem, "a KMEM or CXL node");
    return fail(
        EMBTIER_NO_MEMORY,
        "pmem = %s does not fit the KMEM and CXL nodes, which have %s, with %s of that given "
        "to other open stores; lower pmem",
        size_text(pmem->bytes).text, size_text((uint64_t)capacity).text, size_text(others).text);
}

static embtier_status open_node(struct pmem *pmem)
{
    void **kind = dlsym(pmem->library, "MEMKIND_DAX_KMEM_ALL");
    if (!kind || PMEM_CALL(pmem, memkind_check_available)(*kind) != 0)
        return fail(EMBTIER_UNSUPPORTED,
                    "pmem with no pmem_path needs a KMEM or CXL memory node, and this machine has "
                    "none; make one with 'daxctl reconfigure-device --mode=system-ram', or give a "
                    "directory as pmem_path");
    pmem->kind = *kind;
    embtier_status status = claim_nodes(pmem);
    return status == EMBTIER_OK ? alloc_block(pmem) : status;
}

/* Maps the file and makes a memkind kind over it. In a forked child, memkind still knows the
 * parent's kinds and refuses their addresses. So a refused mapping is held while the next try maps
 * elsewhere. */
static embtier_status make_kind(struct pmem *pmem, int fd, size_t bytes, const char *directory,
                                int tries)
{
    /* Only a DAX file allows MAP_SYNC. */
    void *mapping =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED_VALIDATE | MAP_SYNC, fd, 0);
    pmem->emulated = mapping == MAP_FAILED;
    if (pmem->emulated) mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapping == MAP_FAILED) return fail_io(-errno, "map a file in", directory);
    madvise(mapping, bytes, MADV_DONTFORK);
    void *kind = NULL;
    if (PMEM_CALL(pmem, memkind_create_fixed)(mapping, bytes, &kind) == 0) {
        pmem->kind = kind;
        pmem->mapping = mapping;
        pmem->mapping_bytes = bytes;
        return EMBTIER_OK;
    }
    embtier_status status =
        tries ? make_kind(pmem, fd, bytes, directory, tries - 1)
              : fail(EMBTIER_NO_MEMORY, "memkind refuses another kind; close some stores");
    munmap(mapping, bytes);
    return status;
}

/* memkind zeroes its own files when a forked child exits, so it is given a mapping of ours. It
 * rounds a block up, so the mapping is larger than the block, but only the block gets disk
 * space. */
static embtier_status open_file(struct pmem *pmem, int fd, const char *directory)
{
    enum { TRIES = 64 };
    size_t bytes = round_up(2 * pmem->bytes + 16 * MIB, 2 * MIB);
    if (ftruncate(fd, (off_t)bytes) != 0) return fail_io(-errno, "make a file in", directory);
    embtier_status status = make_kind(pmem, fd, bytes, directory, TRIES);
    if (status == EMBTIER_OK) status = alloc_block(pmem);
    return status == EMBTIER_OK
               ? pmem_allocate(pmem, fd, (size_t)(pmem->memory - (uint8_t *)pmem->mapping),
                               directory)
               : status;
}

embtier_status memkind_source_open(struct pmem *pmem, const char *directory)
{
    if (!WITH_MEMKIND) return pmem_fail_left_out("memkind", "EMBTIER_MEMKIND");
    embtier_status status = pmem_load(pmem, "libmemkind.so.0", "libmemkind0");
    if (status != EMBTIER_OK) return status;
    if (!directory) return open_node(pmem);
    if (!PMEM_CALL(pmem, memkind_create_fixed))
        return fail(EMBTIER_UNSUPPORTED, "this memkind is too old; install 1.12 or later");
    int fd = open(directory, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    if (fd < 0) return pmem_fail_directory(errno, directory);
    status = open_file(pmem, fd, directory);
    close(fd);
    return status;
}

void memkind_source_close(struct pmem *pmem)
{
    claimed_bytes -= pmem->node_bytes;
    if (pmem->memory) {
        /* A node's memory goes back to a heap that others use. */
        if (!pmem->mapping) madvise(pmem->memory, pmem->bytes, MADV_DOFORK);
        PMEM_CALL(pmem, memkind_free)(pmem->kind, pmem->memory);
    }
    if (!pmem->mapping) return;
    PMEM_CALL(pmem, memkind_destroy_kind)(pmem->kind);
    munmap(pmem->mapping, pmem->mapping_bytes);
}
