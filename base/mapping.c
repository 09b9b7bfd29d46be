/* Mapping files, and surviving the pages of a mapping that cannot be read. */
#include "base/mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/bits.h"
#include "base/file.h"
#include "base/fs.h"

/* A process can have only so many mappings, so parts up to this size are copied. */
#define COPIED_BYTES (16 * KIB)

/* The signal handler walks these with no lock, so they are reused and never freed. */
struct mapped_range {
    _Atomic bool taken, unreadable;
    uint8_t *_Atomic start;
    _Atomic size_t bytes;
    struct mapped_range *next;
};

static struct mapped_range *_Atomic ranges;
static struct sigaction previous_action;
static size_t page_bytes;

static void on_bus_error(int number, siginfo_t *info, void *context)
{
    uint8_t *address = info->si_addr;
    for (struct mapped_range *range = ranges; range && info->si_code > 0; range = range->next)
        if ((uintptr_t)address - (uintptr_t)range->start < range->bytes &&
            mmap(address - (uintptr_t)address % page_bytes, page_bytes, PROT_READ,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED) {
            range->unreadable = true;
            return;
        }
    if (previous_action.sa_flags & SA_SIGINFO) {
        previous_action.sa_sigaction(number, info, context);
    } else if (previous_action.sa_handler != SIG_DFL && previous_action.sa_handler != SIG_IGN) {
        previous_action.sa_handler(number);
    } else {
        sigaction(SIGBUS, &previous_action, NULL);
        raise(SIGBUS);
    }
}

static void install_handler(void)
{
    page_bytes = (size_t)getpagesize();
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigaction(SIGBUS, &action, &previous_action);
}

static struct mapped_range *take_range(void)
{
    struct mapped_range *range = ranges;
    while (range && (range->taken || atomic_exchange(&range->taken, true))) range = range->next;
    if (range || !(range = calloc(1, sizeof *range))) return range;
    range->taken = true;
    range->next = ranges;
    while (!atomic_compare_exchange_weak(&ranges, &range->next, range)) continue;
    return range;
}

static embtier_status map_part(struct mapping *mapping, int fd, const char *path, uint64_t offset,
                               size_t bytes)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_handler);
    struct mapped_range *range = take_range();
    if (!range) return fail_memory();
    size_t lead = offset % page_bytes;
    uint8_t *start = mmap(NULL, lead + bytes, PROT_READ, MAP_SHARED, fd, (off_t)(offset - lead));
    if (start == MAP_FAILED) {
        range->taken = false;
        return fail_io(-errno, "map", path);
    }
    /* Read-ahead would also bring in the rows around the part, which are read with direct I/O. */
    madvise(start, lead + bytes, MADV_RANDOM);
    range->unreadable = false;
    range->start = start;
    range->bytes = lead + bytes;
    *mapping = (struct mapping){.data = start + lead, .range = range};
    return EMBTIER_OK;
}

static embtier_status copy_part(struct mapping *mapping, int fd, const char *path, uint64_t offset,
                                size_t bytes)
{
    uint8_t *copy = calloc(1, bytes);
    if (!copy) return fail_memory();
    mapping->data = copy;
    int64_t result = file_read(fd, copy, bytes, offset);
    mapping->unreadable = is_media_error(result);
    return result >= 0 || mapping->unreadable ? EMBTIER_OK : fail_io(result, "read", path);
}

embtier_status mapping_open(struct mapping *mapping, const char *path, uint64_t offset,
                            size_t bytes)
{
    int fd = fs->open(path, O_RDONLY);
    if (fd == -ENOENT) return fail(EMBTIER_NOT_FOUND, "'%s' is missing", path);
    if (fd < 0) return fail_io(fd, "open", path);
    embtier_status status = (fs->native && bytes > COPIED_BYTES ? map_part : copy_part)(
        mapping, fd, path, offset, bytes);
    fs->close(fd);
    if (status != EMBTIER_OK) mapping_close(mapping);
    return status;
}

bool mapping_was_unreadable(const struct mapping *mapping)
{
    return mapping->range ? mapping->range->unreadable : mapping->unreadable;
}

void mapping_evict(const struct mapping *mapping)
{
    if (mapping->range) madvise(mapping->range->start, mapping->range->bytes, MADV_DONTNEED);
}

void mapping_close(struct mapping *mapping)
{
    struct mapped_range *range = mapping->range;
    if (range) {
        munmap(range->start, atomic_exchange(&range->bytes, 0));
        range->taken = false;
    } else {
        free((void *)mapping->data);
    }
    *mapping = (struct mapping){0};
}
