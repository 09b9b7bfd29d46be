/* The key index: the in-memory map from each key's hash to its record's address in the log.
 *
 * The top 6 bits of a hash pick one of 64 ordered hash tables. So those bits need not be stored,
 * only one table is resized at a time, and each table lies within one stripe. Entries have 12
 * bytes, and the tables together are 63% to 82% full: 15 to 19 bytes a key. Each call takes
 * constant time on average, in whatever order the hashes come.
 *
 * The index takes no lock. In a table's index, the lock of a hash's stripe guards that hash's
 * key_table; "shared" and "exclusive" below say how the caller must hold it.
 *
 *   I1  A table's entries are sorted by word, with no empty position between an entry and its home.
 *   I2  Positions 0 and capacity + 1 stay empty, and so end every scan.
 *   I3  A table's entries and reservations together stay within its highest load, so a put that was
 *       reserved needs no memory and cannot fail. */
#ifndef TIERS_SSD_LOG_KEY_INDEX_H
#define TIERS_SSD_LOG_KEY_INDEX_H

#include "base/error.h"
#include "base/memory.h"

enum { KEY_TABLE_BITS = 6, KEY_TABLES = 1 << KEY_TABLE_BITS };

/* An entry packs a hash's low 58 bits with an address, which is below 63 * 2^32 and never 0. */
struct __attribute__((packed, aligned(4))) key_entry {
    /* key_word(), plus the address's top 6 bits, plus 1. It is 0 in an empty entry. */
    uint64_t word;
    uint32_t low; /* The address's low 32 bits. */
};

struct key_table {
    struct key_entry *entries; /* Positions 0 to capacity + 1. */
    uint64_t capacity, count;
    uint64_t changes;  /* It rises whenever a hash may have gained, changed or lost its address. */
    uint32_t reserved; /* Room set aside for puts to come. */
    uint32_t multiplier; /* An odd number that sets the order of the entries. */
};

/* A zeroed struct is an empty index. */
struct key_index {
    struct key_table tables[KEY_TABLES];
    _Atomic uint64_t bytes; /* The memory of all tables, which may be read without a lock. */
};

/* Returns an entry's sort key: the hash's low 58 bits, permuted, at the top of a word. */
static inline uint64_t key_word(const struct key_table *table, uint64_t hash)
{
    return (hash << KEY_TABLE_BITS) * table->multiplier;
}

/* Returns the position at which a probe starts. It never falls as the word rises. */
static inline uint64_t key_home(const struct key_table *table, uint64_t word)
{
    return 1 + (uint64_t)((__uint128_t)(word & -(uint64_t)KEY_TABLES) * table->capacity >> 64);
}

/* Prefetches the hash's home and, with to_change, the entries that an insertion usually shifts.
 * Needs the lock shared. */
static inline void key_index_prefetch(const struct key_index *index, uint64_t hash, bool to_change)
{
    const struct key_table *table = &index->tables[hash >> (64 - KEY_TABLE_BITS)];
    if (!table->entries) return;
    const struct key_entry *home = &table->entries[key_home(table, key_word(table, hash))];
    for (size_t line = 0; line < (to_change ? 4 : 2); line++)
        prefetch((const char *)(home - (to_change ? 1 : 2)) + line * LINE_BYTES);
}

/* Returns the hash's address, or 0 if it is absent. Needs the lock shared. */
uint64_t key_index_get(const struct key_index *index, uint64_t hash);

/* key_index_reserve sets room aside for one more hash (I3). Each success needs one
 * key_index_unreserve, whether or not the hash is put. Both need the lock exclusive. */
embtier_status key_index_reserve(struct key_index *index, uint64_t hash);
void key_index_unreserve(struct key_index *index, uint64_t hash);

/* Both return the address that the hash had, or 0, and need the lock exclusive. A new hash needs a
 * reservation, which may end just before the put if the lock is held between the two. */
uint64_t key_index_put(struct key_index *index, uint64_t hash, uint64_t address);
uint64_t key_index_erase(struct key_index *index, uint64_t hash);

/* Lists up to capacity entries of the table with that number, and returns how many; 0 means the
 * end. *position is a cursor that starts at 0. The table must not be resized, or gain or lose an
 * entry, between calls. Needs the lock shared. */
size_t key_index_list(const struct key_index *index, uint32_t number, uint64_t *position,
                      uint64_t *hashes_out, uint64_t *addresses_out, size_t capacity);

/* Erases the entries of one table for which drop returns true. Needs the lock exclusive. */
typedef bool key_filter(void *context, uint64_t hash, uint64_t address);
void key_index_filter(struct key_index *index, uint32_t number, key_filter *drop, void *context);

/* Reserves, puts and unreserves. On success *address becomes the address that the hash had, or 0.
 * Needs the lock exclusive. */
embtier_status key_index_add(struct key_index *index, uint64_t hash, uint64_t *address);

/* Sizes an empty index for that many keys. No other thread may be using the index. */
embtier_status key_index_expect(struct key_index *index, uint64_t keys);
/* Estimates the bytes of an index that grew to that many keys, which is about a tenth more than
 * key_index_expect allocates. Needs no lock. */
uint64_t key_index_usual_bytes(uint64_t keys);
/* Frees the tables, which leaves an empty index. No other thread may be using it. */
void key_index_clear(struct key_index *index);

#endif
