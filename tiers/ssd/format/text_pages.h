/* How a text table's texts are laid out in the rows of its hidden table, which are called pages.
 *
 * The texts form a linear hash table. A bucket covers a range of the keys' hashes, and holds its
 * texts in the order of those, in as many pages as they need. The hidden table's step counts the
 * buckets that have been split, so the buckets need no directory. */
#ifndef TIERS_SSD_TEXT_PAGES_H
#define TIERS_SSD_TEXT_PAGES_H

#include "base/bits.h"
#include "base/error.h"

enum { TEXT_PAGE_BYTES = 1024 };

/* A text, and the hash of its key under the hidden table's seed. It does not own its bytes. */
struct text {
    uint64_t hash;
    const char *bytes;
    size_t length;
};

static inline uint64_t reverse_bits(uint64_t x)
{
    x = __builtin_bswap64(x);
    x = (x & 0xF0F0F0F0F0F0F0F0) >> 4 | (x & 0x0F0F0F0F0F0F0F0F) << 4;
    x = (x & 0xCCCCCCCCCCCCCCCC) >> 2 | (x & 0x3333333333333333) << 2;
    return (x & 0xAAAAAAAAAAAAAAAA) >> 1 | (x & 0x5555555555555555) << 1;
}

/* Buckets divide the hash's top bits, as packed segments do. So a scan of packed rows meets the
 * texts of one bucket together. */
static inline uint64_t text_bucket(uint64_t hash, uint64_t bucket_count)
{
    uint64_t half = UINT64_C(1) << log2_of(bucket_count);
    uint64_t bucket = reverse_bits(hash) & (2 * half - 1);
    return bucket < bucket_count ? bucket : bucket - half;
}

static inline uint64_t text_bucket_first_hash(uint64_t bucket)
{
    return reverse_bits(bucket);
}

static inline int64_t text_page_key(uint64_t bucket, uint64_t page)
{
    return (int64_t)(page << 40 | bucket);
}

/* Returns the number of pages that a bucket has, given its first. */
size_t text_page_count(const uint8_t *first_page);

/* Reads the texts of a bucket, whose pages are consecutive in memory. */
struct text_cursor {
    const uint8_t *at, *end;
};

/* Only the first page_count pages are read, and a text that runs past them is left out. */
struct text_cursor text_cursor_of(const uint8_t *pages, size_t page_count);
/* Sets the next text's bytes and length, or returns false at the end. */
bool text_cursor_next(struct text_cursor *cursor, struct text *text_out);

/* Lays buckets out as pages and their keys. A zeroed struct is an empty writer. */
struct text_writer {
    int64_t *keys;
    uint8_t *pages;
    size_t page_count, capacity;
    size_t first_page, bytes; /* Of the last bucket. */
    uint64_t bucket;
};

/* Starts a bucket, with one page and no texts. */
embtier_status text_writer_begin(struct text_writer *writer, uint64_t bucket);
/* Adds a text to the last bucket. The caller adds them in the order of their hashes. */
embtier_status text_writer_add(struct text_writer *writer, const struct text *text);
void text_writer_free(struct text_writer *writer);

#endif
