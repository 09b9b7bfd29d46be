/* Mapped pages, growing arrays, and a call's scratch memory. */
#include "base/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define SCRATCH_GAP_BYTES 64
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) ((void)0)
#define SCRATCH_GAP_BYTES 0
#endif

/* The most idle scratch memory that a pool normally keeps. */
#define IDLE_SCRATCH_BYTES (24 * MIB)

/* Page faults in fresh scratch would take most of a large call's time. So while each large call
 * comes within BUSY_CALLS calls of the last, a pool keeps up to BUSY_SCRATCH_BYTES. */
#define BUSY_SCRATCH_BYTES (256 * MIB)
enum { BUSY_CALLS = 64 };

void *pages_map(size_t bytes)
{
    bytes = round_up(bytes, (uint64_t)getpagesize());
    size_t slack = bytes >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : 0;
    uint8_t *start = mmap(NULL, bytes + slack, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return NULL;
    if (slack) {
        size_t lead = -(uintptr_t)start % HUGE_PAGE_BYTES;
        if (lead) munmap(start, lead);
        start += lead;
        munmap(start + bytes, slack - lead);
        madvise(start, bytes, MADV_HUGEPAGE);
    }
    madvise(start, bytes, MADV_DONTFORK);
    return start;
}

void *pages_remap(void *pages, size_t old_bytes, size_t bytes)
{
    void *start = mremap(pages, old_bytes, bytes, MREMAP_MAYMOVE);
    if (start == MAP_FAILED) return NULL;
    if (bytes >= HUGE_PAGE_BYTES) madvise(start, bytes, MADV_HUGEPAGE);
    return start;
}

void pages_unmap(void *pages, size_t bytes)
{
    if (pages) munmap(pages, bytes);
}

bool pages_can_be_huge(void)
{
    char setting[64];
    FILE *file = fopen("/sys/kernel/mm/transparent_hugepage/enabled", "re");
    if (!file) return false;
    bool offered = fgets(setting, sizeof setting, file) && !strstr(setting, "[never]");
    fclose(file);
    return offered;
}

void *array_add(void *items, size_t *count, size_t item_bytes)
{
    uint8_t *array;
    memcpy(&array, items, sizeof array);
    if ((*count & (*count - 1)) == 0) {
        array = realloc(array, max_u64(2 * *count, 1) * item_bytes);
        if (!array) return NULL;
        memcpy(items, &array, sizeof array);
    }
    return memset(array + (*count)++ * item_bytes, 0, item_bytes);
}

/* The header of a chunk of mapped pages. The first chunk of a chain stands for the whole
 * scratch. */
struct scratch {
    /* While borrowed, the further chunks, newest first. While idle, the pool's next scratch. */
    struct scratch *next;
    size_t bytes, used_bytes;
    size_t wanted_bytes; /* The size of one chunk that could hold every allocation so far. */
    bool failed;
};

static struct scratch *chunk_map(size_t bytes)
{
    struct scratch *chunk = pages_map(bytes);
    if (!chunk) return NULL;
    *chunk = (struct scratch){.bytes = bytes, .used_bytes = sizeof *chunk};
#ifdef __SANITIZE_ADDRESS__
    /* A forked child inherits ASan's poison, so it must not map anything else at this address. */
    madvise(chunk, bytes, MADV_DOFORK);
#endif
    ASAN_POISON_MEMORY_REGION(chunk + 1, bytes - sizeof *chunk);
    return chunk;
}

static void chunks_unmap(struct scratch *chunk)
{
    while (chunk) {
        struct scratch *next = chunk->next;
        ASAN_UNPOISON_MEMORY_REGION(chunk, chunk->bytes);
        pages_unmap(chunk, chunk->bytes);
        chunk = next;
    }
}

struct scratch *scratch_borrow(struct scratch_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    struct scratch *scratch = pool->idle;
    if (scratch) {
        pool->idle = scratch->next;
        pool->idle_bytes -= scratch->bytes;
        *scratch = (struct scratch){.bytes = scratch->bytes, .used_bytes = sizeof *scratch};
    }
    pthread_mutex_unlock(&pool->lock);
    return scratch ? scratch : chunk_map(256 * KIB);
}

static size_t idle_limit(struct scratch_pool *pool, const struct scratch *returned)
{
    bool large = returned->wanted_bytes > IDLE_SCRATCH_BYTES / 2;
    pthread_mutex_lock(&pool->lock);
    pool->busy = pool->calls_left > 0 && (pool->busy || large);
    pool->calls_left = large ? BUSY_CALLS : pool->calls_left - (pool->calls_left > 0);
    size_t limit = pool->busy ? BUSY_SCRATCH_BYTES : IDLE_SCRATCH_BYTES;
    pthread_mutex_unlock(&pool->lock);
    return limit;
}

void scratch_return(struct scratch_pool *pool, struct scratch *scratch)
{
    size_t limit = scratch ? idle_limit(pool, scratch) : 0;
    /* Replace a chain by a single chunk that is large enough for the next such call. */
    if (scratch && scratch->next) {
        size_t bytes = round_up(scratch->wanted_bytes + scratch->wanted_bytes / 8, HUGE_PAGE_BYTES);
        chunks_unmap(scratch);
        scratch = chunk_map(min_u64(bytes, limit));
    }
    if (!scratch) return;
    ASAN_POISON_MEMORY_REGION(scratch + 1, scratch->bytes - sizeof *scratch);
    pthread_mutex_lock(&pool->lock);
    bool keep = pool->idle_bytes + scratch->bytes <= limit;
    if (keep) {
        scratch->next = pool->idle;
        pool->idle = scratch;
        pool->idle_bytes += scratch->bytes;
    }
    pthread_mutex_unlock(&pool->lock);
    if (!keep) chunks_unmap(scratch);
}

void scratch_pool_free(struct scratch_pool *pool)
{
    chunks_unmap(pool->idle);
}

void *scratch_alloc(struct scratch *scratch, size_t bytes)
{
    if (scratch_failed(scratch)) return NULL;
    size_t alignment = bytes && bytes % PAGE_BYTES == 0 ? PAGE_BYTES : LINE_BYTES;
    scratch->wanted_bytes += bytes + alignment + SCRATCH_GAP_BYTES;
    struct scratch *chunk = scratch->next ? scratch->next : scratch;
    size_t start = round_up(chunk->used_bytes + SCRATCH_GAP_BYTES, alignment);
    if (start + bytes > chunk->bytes) {
        chunk = chunk_map(round_up(max_u64(bytes + PAGE_BYTES, MIB), PAGE_BYTES));
        scratch->failed = !chunk;
        if (!chunk) return NULL;
        chunk->next = scratch->next;
        scratch->next = chunk;
        start = PAGE_BYTES;
    }
    chunk->used_bytes = start + bytes;
    ASAN_UNPOISON_MEMORY_REGION((uint8_t *)chunk + start, bytes);
    return (uint8_t *)chunk + start;
}

bool scratch_failed(const struct scratch *scratch)
{
    return !scratch || scratch->failed;
}
