/* Memory beyond malloc: prefetching, mapped pages, growing arrays, and a call's scratch memory. */
#ifndef BASE_MEMORY_H
#define BASE_MEMORY_H

#include <pthread.h>

#include "base/bits.h"

enum { PAGE_BYTES = 4096, HUGE_PAGE_BYTES = 2 << 20, LINE_BYTES = 64 };

/* The empty asm is needed: GCC treats a function that only prefetches as having no effect, and
 * drops the calls to it. */
static inline void prefetch(const void *data)
{
    /* Prefetch to L1: under load, Zen 5 drops up to a third of the prefetches to L2. */
    __builtin_prefetch(data);
    __asm__ volatile("");
}

/* Prefetches scattered addresses that were computed beforehand. TLB misses dominate the cost, and
 * the fewer instructions lie between them, the more of them overlap. */
static inline void prefetch_each(const void *const *places, size_t count)
{
#pragma GCC unroll 8
    for (size_t i = 0; i < count; i++) prefetch(places[i]);
}

/* Prefetches a row's first cache lines. The hardware prefetcher follows with the rest. */
static inline void prefetch_bytes(const void *data, size_t bytes)
{
    const char *start = data;
    bytes = min_u64(bytes, 1024);
#pragma GCC unroll 4
    for (size_t at = 0; at < bytes; at += LINE_BYTES) prefetch(start + at);
}

/* Maps zeroed pages, huge where they fit, or returns NULL. A forked child does not inherit them,
 * because direct I/O into memory that is shared with a child is unsafe. */
void *pages_map(size_t bytes);
/* Resizes a mapping, which may move. On failure it returns NULL and leaves the pages as they
 * were. */
void *pages_remap(void *pages, size_t old_bytes, size_t bytes);
void pages_unmap(void *pages, size_t bytes);
bool pages_can_be_huge(void);

/* Appends a zeroed item to the array at *items, which has *count items, and returns it, or NULL on
 * failure. The capacity is implied by the count, so nothing else may grow the array. */
void *array_add(void *items, size_t *count, size_t item_bytes);
#define ARRAY_ADD(items, count) ((__typeof__(items))array_add(&(items), &(count), sizeof *(items)))

/* A bump allocator for the memory that one call needs, used by one thread at a time. A pool keeps
 * the memory between calls, so a steady load takes no page faults. */
struct scratch;

/* Idle scratch memory. Its functions take the pool's own lock. */
struct scratch_pool {
    pthread_mutex_t lock;
    struct scratch *idle;
    size_t idle_bytes;
    uint32_t calls_left; /* Calls until the last large call is forgotten. */
    bool busy;           /* Large calls keep coming, so more idle memory is kept. */
};

/* Returns NULL on failure, which the other scratch functions accept. */
struct scratch *scratch_borrow(struct scratch_pool *pool);
void scratch_return(struct scratch_pool *pool, struct scratch *scratch);
void scratch_pool_free(struct scratch_pool *pool);

/* Returns uninitialized memory, aligned to a cache line, or to a page if bytes is a multiple of
 * one. After one failure every call returns NULL, so several allocations need only one check of
 * scratch_failed. */
void *scratch_alloc(struct scratch *scratch, size_t bytes);
bool scratch_failed(const struct scratch *scratch);

#endif
