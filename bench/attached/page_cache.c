/* An exact LRU list of a file's pages, which the kernel's cache is made to follow. */
#include "page_cache.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static uint64_t file_pages(const struct table_file *file)
{
    return (file->bytes + PAGE_BYTES - 1) / PAGE_BYTES;
}

static uint64_t first_page(const struct table_file *file, int64_t key)
{
    return row_offset(file, key) / PAGE_BYTES;
}

static uint64_t last_page(const struct table_file *file, int64_t key)
{
    return (row_offset(file, key + 1) - 1) / PAGE_BYTES;
}

static void drop(const struct table_file *file, uint64_t page, uint64_t count)
{
    madvise((void *)(file->map + page * PAGE_BYTES), count * PAGE_BYTES, MADV_DONTNEED);
    posix_fadvise(file->fd, (off_t)(page * PAGE_BYTES), (off_t)(count * PAGE_BYTES),
                  POSIX_FADV_DONTNEED);
}

void page_cache_init(struct page_cache *cache, const struct table_file *file, uint64_t bytes,
                     size_t max_keys)
{
    *cache = (struct page_cache){
        .file = file,
        .budget_pages = bytes / PAGE_BYTES,
        .uses = cli_allocate(file_pages(file), sizeof *cache->uses),
        .queue = cli_allocate(max_keys * (file->row_bytes / PAGE_BYTES + 2), sizeof *cache->queue)};
}

void page_cache_clear(struct page_cache *cache)
{
    drop(cache->file, 0, file_pages(cache->file));
    memset(cache->uses, 0, file_pages(cache->file) * sizeof *cache->uses);
    cache->pages = cache->oldest = cache->end = 0;
}

void page_cache_undo(const struct page_cache *cache, const int64_t *keys, size_t count)
{
    const struct table_file *file = cache->file;
    if (cache->pages == 0) return drop(file, 0, file_pages(file));
    for (size_t i = 0; i < count; i++)
        for (uint64_t page = first_page(file, keys[i]); page <= last_page(file, keys[i]); page++)
            if (cache->uses[page] == 0) drop(file, page, 1);
}

void page_cache_use(struct page_cache *cache, const int64_t *keys, size_t count)
{
    const struct table_file *file = cache->file;
    size_t first_new = cache->end;
    for (size_t i = 0; i < count; i++) {
        for (uint64_t page = first_page(file, keys[i]); page <= last_page(file, keys[i]); page++) {
            cache->pages += cache->uses[page]++ == 0;
            cache->queue[cache->end++] = (uint32_t)page;
        }
    }
    while (cache->pages > cache->budget_pages) {
        uint32_t page = cache->queue[cache->oldest++];
        if (--cache->uses[page] == 0) drop(file, page, 1), cache->pages--;
    }
    /* The new pages are read and mapped, whichever peer ran last. */
    if (first_new < cache->oldest) first_new = cache->oldest;
    for (size_t i = first_new; i < cache->end; i++)
        posix_fadvise(file->fd, (off_t)cache->queue[i] * PAGE_BYTES, 1, POSIX_FADV_WILLNEED);
    for (size_t i = first_new; i < cache->end; i++)
        (void)*(const volatile char *)(file->map + (uint64_t)cache->queue[i] * PAGE_BYTES);
}

uint64_t page_cache_resident_bytes(const struct page_cache *cache)
{
    uint64_t count = file_pages(cache->file), resident = 0;
    unsigned char *states = cli_allocate(count, 1);
    mincore((void *)cache->file->map, cache->file->bytes, states);
    for (uint64_t i = 0; i < count; i++) resident += states[i] & 1;
    free(states);
    return resident * PAGE_BYTES;
}
