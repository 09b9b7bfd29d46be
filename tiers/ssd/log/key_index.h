/* Where each key's record is in the log: sorted hash tables of 12-byte entries.
 *
 * The top bits of a hash pick one of 64 tables, so they need not be stored, one table grows at a
 * time, and each lies within one stripe, whose lock guards it. Together they are 63% to 82% full:
 * 15 to 19 bytes a key.
 *
 * Each call takes constant time on average, in whatever order the hashes come. */
#ifndef TIERS_SSD_LOG_KEY_INDEX_H
#define TIERS_SSD_LOG_KEY_INDEX_H

#include "base/error.h"
#include "base/memory.h"

enum { KEY_TABLE_BITS = 6, KEY_TABLES = 1 << KEY_TABLE_BITS };

/* An address is below 63 * 2^32 and is never 0. */
struct __attribute__((packed, aligned(4))) key_entry {
    uint64_t word; /* key_word, and in its low 6 bits the address's top 6 plus one. 0 if empty. */
    uint32_t low;
};

struct key_table {
    struct key_entry *entries;
    uint64_t capacity, count;
    uint32_t reserved;
    uint32_t multiplier; /* It is odd, and sets the order of the entries. */
};

/* A zeroed struct is an empty index. */
struct key_index {
    struct key_table tables[KEY_TABLES];
    _Atomic uint64_t bytes;
};

/* The hash's low 58 bits, permuted, at the top of a word. */
static inline uint64_t key_word(const struct key_table *table, uint64_t hash)
{
    return (hash << KEY_TABLE_BITS) * table->multiplier;
}

static inline uint64_t key_home(const struct key_table *table, uint64_t word)
{
    return 1 + (uint64_t)((__uint128_t)(word & -(uint64_t)KEY_TABLES) * table->capacity >> 64);
}

/* The home, and as far as an insertion usually shifts entries. */
static inline void key_index_prefetch(const struct key_index *index, uint64_t hash)
{
    const struct key_table *table = &index->tables[hash >> (64 - KEY_TABLE_BITS)];
    if (!table->entries) return;
    const struct key_entry *home = &table->entries[key_home(table, key_word(table, hash))];
    for (size_t line = 0; line < 4; line++) prefetch((const char *)(home - 1) + line * LINE_BYTES);
}

/* 0 if the hash is absent. */
uint64_t key_index_get(const struct key_index *index, uint64_t hash);

/* Set room aside for this hash, so that a put cannot fail; and give it up again, put or not. */
embtier_status key_index_reserve(struct key_index *index, uint64_t hash);
void key_index_unreserve(struct key_index *index, uint64_t hash);

/* These give the address that the hash had, or 0. A put of a new hash needs a reservation. */
uint64_t key_index_put(struct key_index *index, uint64_t hash, uint64_t address);
uint64_t key_index_erase(struct key_index *index, uint64_t hash);

/* Give up to capacity entries of one table, going on from a place that starts at 0. The table must
 * not gain or lose an entry meanwhile. */
size_t key_index_list(const struct key_index *index, uint32_t number, uint64_t *position,
                      uint64_t *hashes_out, uint64_t *addresses_out, size_t capacity);

/* Erase the entries of one table for which drop gives true. */
typedef bool key_filter(void *context, uint64_t hash, uint64_t address);
void key_index_filter(struct key_index *index, uint32_t number, key_filter *drop, void *context);

/* Reserve and put in one. The address becomes the one that the hash had. */
embtier_status key_index_add(struct key_index *index, uint64_t hash, uint64_t *address);

/* Size an empty index for that many keys. */
embtier_status key_index_expect(struct key_index *index, uint64_t keys);
/* The bytes of one that has grown to that many, which is a tenth more. */
uint64_t key_index_usual_bytes(uint64_t keys);
void key_index_clear(struct key_index *index);

#endif
