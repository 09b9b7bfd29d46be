/* The layout of PMEM, and what its two sources share. A header page comes first, then each stripe's
 * pages, tags and ghost entries. */
#include "tiers/pmem/pmem.h"

#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "base/codec.h"
#include "base/machine.h"
#include "base/memory.h"

/* Raise LAYOUT with any change to slabs, heads, checksums or hashes. An older file then starts
 * cold. */
enum { LAYOUT = 1 };

struct header {
    char magic[8];
    uint64_t stripe_bytes;
    uint32_t layout, stripe_bits, page_shift, pages, widest_slab, checksum;
};

static struct header header_make(const struct cache_geometry *geometry)
{
    struct header header = {"EMBTPMEM",
                            geometry->pmem_stripe_bytes,
                            LAYOUT,
                            geometry->stripe_bits,
                            geometry->page_shift,
                            geometry->pmem_pages,
                            geometry->widest_slab,
                            0};
    header.checksum = crc32c(0, &header, sizeof header);
    return header;
}

/* Keeps the file's rows if its header matches this geometry. Otherwise it clears the tags, so that
 * no slab is claimed. */
static void keep_or_format(struct pmem *pmem, const struct cache_geometry *geometry)
{
    struct header *header = (struct header *)pmem->memory;
    struct header expected = header_make(geometry);
    if (memcmp(header, &expected, sizeof expected) != 0) {
        for (uint32_t stripe = 0; stripe < 1U << geometry->stripe_bits; stripe++) {
            struct arena_memory memory = {0};
            pmem_share(pmem, geometry, stripe, &memory);
            if (memory.tags) memset(memory.tags, 0, geometry->pmem_pages * sizeof *memory.tags);
        }
        *header = expected;
    }
}

embtier_status pmem_open(struct pmem *pmem, const embtier_store_options *options,
                         const struct cache_geometry *geometry)
{
    if (options->pmem_bytes == 0) return EMBTIER_OK;
    struct path directory;
    embtier_status status =
        options->pmem_path ? path_absolute(options->pmem_path, &directory) : EMBTIER_OK;
    if (status != EMBTIER_OK) return status;
    pmem->bytes = options->pmem_bytes / PAGE_BYTES * PAGE_BYTES;
    status = options->pmem_kind == EMBTIER_PMEM_LIBPMEM
                 ? libpmem_source_open(pmem, directory.text)
                 : memkind_source_open(pmem, options->pmem_path ? directory.text : NULL);
    if (status == EMBTIER_OK && geometry->persistent) keep_or_format(pmem, geometry);
    return status;
}

void pmem_close(struct pmem *pmem, bool store_opened)
{
    if (pmem->lock.held)
        libpmem_source_close(pmem, store_opened);
    else
        memkind_source_close(pmem);
}

void pmem_share(const struct pmem *pmem, const struct cache_geometry *geometry, uint32_t stripe,
                struct arena_memory *memory)
{
    if (!pmem->memory) return;
    memory->pmem = pmem->memory + PAGE_BYTES + stripe * geometry->pmem_stripe_bytes;
    uint64_t *tags =
        (uint64_t *)(memory->pmem + ((size_t)geometry->pmem_pages << geometry->page_shift));
    assert(pmem_holds(pmem, tags + geometry->pmem_pages + geometry->pmem_ghosts - 1) && "P1");
    if (geometry->persistent) memory->tags = tags;
    if (geometry->pmem_ghosts) memory->ghosts = tags + geometry->pmem_pages;
}

/* The library is never unloaded, because memkind registers handlers with the process. */
embtier_status pmem_load(struct pmem *pmem, const char *name, const char *package)
{
    pmem->library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (pmem->library) return EMBTIER_OK;
    return fail(EMBTIER_UNSUPPORTED, "this kind of PMEM needs a library: %s; install %s", dlerror(),
                package);
}

embtier_status pmem_check_ceiling(const struct pmem *pmem, const char *place)
{
    uint64_t ceiling = machine_memory_bytes(true);
    if (pmem->bytes <= ceiling) return EMBTIER_OK;
    return fail(
        EMBTIER_NO_MEMORY,
        "pmem = %s on %s counts as this process's memory, of which the machine or its cgroup "
        "allows %s; lower pmem, or give a pmem_path on a DAX file system",
        size_text(pmem->bytes).text, place, size_text(ceiling).text);
}

embtier_status pmem_allocate(const struct pmem *pmem, int fd, uint64_t offset,
                             const char *directory)
{
    struct stat file;
    int64_t free_bytes = fs_posix.free_bytes(directory);
    /* Check first: a failing allocation would briefly fill the file system for its other users. */
    bool fits = fstat(fd, &file) != 0 || free_bytes < 0 ||
                (uint64_t)(free_bytes + file.st_blocks * 512) >= pmem->bytes;
    /* A tmpfs may be larger than the memory behind it, and filling it gets the process killed. */
    struct statfs system;
    if (fits && fstatfs(fd, &system) == 0 && system.f_type == TMPFS_MAGIC &&
        pmem_check_ceiling(pmem, "a tmpfs") != EMBTIER_OK)
        return EMBTIER_NO_MEMORY;
    int error = fits ? EINTR : ENOSPC;
    while (error == EINTR) error = posix_fallocate(fd, (off_t)offset, (off_t)pmem->bytes);
    if (error != ENOSPC) return error ? fail_io(-error, "reserve space in", directory) : EMBTIER_OK;
    return fail(EMBTIER_IO,
                "pmem = %s does not fit '%s', which has %s free; lower pmem, or free some space",
                size_text(pmem->bytes).text, directory,
                size_text(free_bytes > 0 ? (uint64_t)free_bytes : 0).text);
}

embtier_status pmem_fail_directory(int error, const char *directory)
{
    if (error != ENOENT && error != ENOTDIR) return fail_io(-error, "make a file in", directory);
    return fail(EMBTIER_NOT_FOUND,
                "pmem_path '%s' is not a directory; mount the DAX file system there, or make an "
                "ordinary directory to emulate it",
                directory);
}

embtier_status pmem_fail_left_out(const char *kind, const char *option)
{
    return fail(EMBTIER_UNSUPPORTED,
                "this build of embtier has no pmem_kind '%s'; build it with -D%s=ON, or leave pmem "
                "out",
                kind, option);
}
