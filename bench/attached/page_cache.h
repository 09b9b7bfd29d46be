/* Holds the page cache of the peers' file to a budget, with no need of root or a cgroup. It keeps
 * the most recently used pages. Its work is not timed, so the peers evict for free. */
#ifndef EMBTIER_BENCH_ATTACHED_PAGE_CACHE_H
#define EMBTIER_BENCH_ATTACHED_PAGE_CACHE_H

#include "peers.h"

struct page_cache {
    const struct table_file *file;
    uint64_t budget_pages, pages;
    uint32_t *uses; /* Each page's number of entries in the queue. It is cached if that is not 0. */
    uint32_t *queue;
    size_t oldest, end;
};

/* Starts empty. It can take max_keys keys before the next clear. */
void page_cache_init(struct page_cache *cache, const struct table_file *file, uint64_t bytes,
                     size_t max_keys);
void page_cache_clear(struct page_cache *cache);

/* Undoes a peer's lookup of these keys, so that the next peer finds the cache as it did. */
void page_cache_undo(const struct page_cache *cache, const int64_t *keys, size_t count);

/* Makes the cache what it would be after a lookup of these keys. */
void page_cache_use(struct page_cache *cache, const int64_t *keys, size_t count);

/* Asks the kernel how much of the file it has cached. */
uint64_t page_cache_resident_bytes(const struct page_cache *cache);

#endif
