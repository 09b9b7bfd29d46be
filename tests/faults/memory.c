/* Wrappers for each call that allocates for the library, named as the linker's --wrap expects. */
#include "memory.h"

#include <errno.h>
#include <sanitizer/asan_interface.h>
#include <string.h>
#include <sys/mman.h>

#include "harness.h"

struct memory memory = {.refuse_at = UINT64_MAX, .limit_bytes = SIZE_MAX};

enum { RECYCLED_BYTES = 3 << 19 };

static struct mapping {
    void *at;
    size_t bytes;
    bool idle;
} mappings[128];

void *__real_malloc(size_t bytes);
void *__real_calloc(size_t count, size_t item_bytes);
void *__real_realloc(void *block, size_t bytes);
void *__real_aligned_alloc(size_t alignment, size_t bytes);
void __real_free(void *block);
void *__real_mmap(void *at, size_t bytes, int protection, int flags, int fd, off_t offset);
void *__real_mremap(void *at, size_t old_bytes, size_t bytes, int flags, ...);
int __real_munmap(void *at, size_t bytes);

static bool refuses(size_t count, size_t item_bytes)
{
    check(!item_bytes || count <= memory.limit_bytes / item_bytes, "a request for %zu times %zu B",
          count, item_bytes);
    if (memory.requests++ != memory.refuse_at) return false;
    memory.refused = true;
    errno = ENOMEM;
    return true;
}

static void *counted(void *block)
{
    memory.blocks += block != NULL;
    return block;
}

static int64_t whole_pages(size_t bytes)
{
    return (int64_t)((bytes + 4095) / 4096 * 4096);
}

void *fault_free_calloc(size_t count, size_t item_bytes)
{
    void *block = counted(__real_calloc(count ? count : 1, item_bytes));
    check(block, "the test is out of memory");
    return block;
}

void *fault_free_realloc(void *block, size_t bytes)
{
    memory.blocks += !block;
    block = __real_realloc(block, bytes ? bytes : 1);
    check(block, "the test is out of memory");
    return block;
}

void *__wrap_malloc(size_t bytes)
{
    return refuses(1, bytes) ? NULL : counted(__real_malloc(bytes));
}

void *__wrap_calloc(size_t count, size_t item_bytes)
{
    return refuses(count, item_bytes) ? NULL : counted(__real_calloc(count, item_bytes));
}

void *__wrap_realloc(void *block, size_t bytes)
{
    return refuses(1, bytes) ? NULL : fault_free_realloc(block, bytes);
}

void *__wrap_aligned_alloc(size_t alignment, size_t bytes)
{
    return refuses(1, bytes) ? NULL : counted(__real_aligned_alloc(alignment, bytes));
}

char *__wrap_strdup(const char *text)
{
    char *copy = __wrap_malloc(strlen(text) + 1);
    return copy ? memcpy(copy, text, strlen(text) + 1) : NULL;
}

void __wrap_free(void *block)
{
    memory.blocks -= block != NULL;
    __real_free(block);
}

/* An unused entry has a NULL address, so find_mapping(NULL) returns one. */
static struct mapping *find_mapping(const void *at)
{
    for (size_t i = 0; memory.recycles && i < COUNT_OF(mappings); i++)
        if (mappings[i].at == at) return &mappings[i];
    return NULL;
}

static void *recycled(size_t bytes)
{
    for (size_t i = 0; memory.recycles && i < COUNT_OF(mappings); i++) {
        if (!mappings[i].idle || mappings[i].bytes != bytes) continue;
        mappings[i].idle = false;
        ASAN_UNPOISON_MEMORY_REGION(mappings[i].at, bytes);
        return memset(mappings[i].at, 0, bytes);
    }
    return NULL;
}

void *__wrap_mmap(void *at, size_t bytes, int protection, int flags, int fd, off_t offset)
{
    if (refuses(1, bytes)) return MAP_FAILED;
    void *pages = recycled(bytes);
    if (!pages) {
        pages = __real_mmap(at, bytes, protection, flags, fd, offset);
        if (pages == MAP_FAILED) return pages;
        struct mapping *place = bytes <= RECYCLED_BYTES ? find_mapping(NULL) : NULL;
        if (place) *place = (struct mapping){pages, bytes, false};
    }
    memory.mapped_bytes += whole_pages(bytes);
    return pages;
}

/* The library never passes the fifth argument. */
void *__wrap_mremap(void *at, size_t old_bytes, size_t bytes, int flags, ...)
{
    if (memory.refuses_remaps) memory.refuse_at = memory.requests;
    if (refuses(1, bytes)) return MAP_FAILED;
    void *pages = __real_mremap(at, old_bytes, bytes, flags);
    if (pages == MAP_FAILED) return pages;
    struct mapping *old = find_mapping(at);
    if (old) *old = (struct mapping){0};
    memory.mapped_bytes += whole_pages(bytes) - whole_pages(old_bytes);
    return pages;
}

int __wrap_munmap(void *at, size_t bytes)
{
    memory.mapped_bytes -= whole_pages(bytes);
    struct mapping *mapping = find_mapping(at);
    if (!mapping) return __real_munmap(at, bytes);
    check(!mapping->idle && whole_pages(bytes) == whole_pages(mapping->bytes), "a bad munmap");
    mapping->idle = true;
    ASAN_POISON_MEMORY_REGION(at, bytes);
    return 0;
}
