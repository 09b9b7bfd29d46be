/* Memory beyond malloc: whole pages, growing arrays, and a call's scratch. */
#ifndef BASE_MEMORY_H
#define BASE_MEMORY_H

#include <pthread.h>

#include "base/bits.h"

enum { PAGE_BYTES = 4096, HUGE_PAGE_BYTES = 2 << 20, LINE_BYTES = 64 };

/* GCC takes a function that only prefetches for one with no effect, and drops the calls to it. */
static inline void prefetch(const void *data)
{
    __builtin_prefetch(data); /* To L1: under load, Zen 5 drops up to a third of those to L2. */
    __asm__ volatile("");
}

/* Misses in the TLB dominate, and the fewer instructions lie between them, the more of them
 * overlap. So it pays to work out scattered addresses first. */
static inline void prefetch_each(const void *const *places, size_t count)
{
#pragma GCC unroll 8
    for (size_t i = 0; i < count; i++) prefetch(places[i]);
}

/* Start loading the lines of a row. Past the first few, the hardware follows by itself. */
static inline void prefetch_bytes(const void *data, size_t bytes)
{
    const char *start = data;
    bytes = min_u64(bytes, 1024);
#pragma GCC unroll 4
    for (size_t at = 0; at < bytes; at += LINE_BYTES) prefetch(start + at);
}

/* Zeroed pages, huge where they fit, which a forked child does not get: direct I/O into memory
 * shared with a child is unsafe. NULL on failure. */
void *pages_map(size_t bytes);
/* Resize, perhaps moving. NULL on failure, which leaves the pages as they were. */
void *pages_remap(void *pages, size_t old_bytes, size_t bytes);
void pages_unmap(void *pages, size_t bytes);
bool pages_can_be_huge(void);

/* The most that this process could ever hold: the machine's RAM, or its cgroup's limit if that is
 * lower, and the swap. */
uint64_t memory_ceiling_bytes(void);

/* Add a zeroed item to the array at *items, of *count items, and return it; NULL on failure. The
 * capacity follows from the count, so only this call may grow the array. */
void *array_add(void *items, size_t *count, size_t item_bytes);
#define ARRAY_ADD(items, count) ((__typeof__(items))array_add(&(items), &(count), sizeof *(items)))

/* Memory that lasts for one call. It is kept between calls, so a steady load takes no page fault.
 */
struct scratch;

struct scratch_pool {
    pthread_mutex_t lock;
    struct scratch *idle;
    size_t idle_bytes;
    uint32_t calls_left; /* Before the last large call is forgotten. */
    bool busy;
};

struct scratch *scratch_borrow(struct scratch_pool *pool);
void scratch_return(struct scratch_pool *pool, struct scratch *scratch);
void scratch_pool_free(struct scratch_pool *pool);

/* Not zeroed. Aligned to a cache line, or to a page if bytes is a multiple of one. A failure gives
 * NULL and sticks, so several takes need one check of scratch_failed. scratch may be NULL. */
void *scratch_alloc(struct scratch *scratch, size_t bytes);
bool scratch_failed(const struct scratch *scratch);

#endif
