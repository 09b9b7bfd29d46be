/* Persistent PMEM: one locked file, mapped by libpmem. */
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tiers/pmem/pmem.h"

void *pmem_map_file(const char *path, size_t bytes, int flags, mode_t mode, size_t *bytes_out,
                    int *is_pmem_out);
int pmem_unmap(void *memory, size_t bytes);
void pmem_persist(const void *memory, size_t bytes);
int pmem_msync(const void *memory, size_t bytes);

/* libpmem would resize the file with no lock, under a process that has it mapped. So it is made
 * and sized here, and libpmem only maps it. */
embtier_status libpmem_source_open(struct pmem *pmem, const char *directory)
{
    if (!WITH_LIBPMEM) return pmem_fail_left_out("libpmem", "EMBTIER_LIBPMEM");
    embtier_status status = pmem_load(pmem, "libpmem.so.1", "libpmem1");
    if (status != EMBTIER_OK) return status;
    pmem->file = path_format("%s/embtier.pmem", directory);
    const char *file = pmem->file.text;
    int result = file_lock_acquire_on(&fs_posix, &pmem->lock, file, O_RDWR | O_CREAT, LOCK_EX);
    if (result == -EWOULDBLOCK)
        return fail(EMBTIER_LOCKED,
                    "'%s' belongs to a store that is open; close that, or give this one a "
                    "pmem_path of its own",
                    file);
    if (result < 0) return pmem_fail_directory(-result, directory);

    int64_t old_bytes = fs_posix.size(pmem->lock.fd);
    pmem->created = old_bytes == 0;
    status = pmem_allocate(pmem, pmem->lock.fd, 0, directory);
    /* A failed allocation keeps the blocks that it got, so cut the file back to its old size. */
    off_t bytes = status == EMBTIER_OK ? (off_t)pmem->bytes : old_bytes;
    if (ftruncate(pmem->lock.fd, bytes) != 0) return fail_io(-errno, "resize", file);
    if (status != EMBTIER_OK) return status;

    int is_pmem = 0;
    pmem->memory = PMEM_CALL(pmem, pmem_map_file)(file, 0, 0, 0, NULL, &is_pmem);
    if (!pmem->memory) return fail_io(-errno, "map", file);
    madvise(pmem->memory, pmem->bytes, MADV_DONTFORK);
    pmem->emulated = !is_pmem;
    return EMBTIER_OK;
}

embtier_status libpmem_source_flush(const struct pmem *pmem)
{
    /* A forked child has lost the lock, and the mapping with it. */
    assert(pmem->lock.held && "P2");
    if (!pmem->emulated)
        PMEM_CALL(pmem, pmem_persist)(pmem->memory, pmem->bytes);
    else if (PMEM_CALL(pmem, pmem_msync)(pmem->memory, pmem->bytes) != 0)
        return fail_io(-errno, "sync", pmem->file.text);
    return EMBTIER_OK;
}

void libpmem_source_close(struct pmem *pmem, bool store_opened)
{
    if (pmem->memory) PMEM_CALL(pmem, pmem_unmap)(pmem->memory, pmem->bytes);
    if (pmem->created && !store_opened) unlink(pmem->file.text);
    file_lock_release(&pmem->lock);
}
