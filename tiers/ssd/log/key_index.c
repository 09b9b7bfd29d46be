/* The key index's ordered hash tables.
 *
 * Entries are sorted, and may lie on either side of their home (I1). So a probe only compares, a
 * miss ends as soon as a hit does, and a table is resized in place in two sweeps.
 *
 * Hashes that are added or erased in a table's own order crowd into one range of it, and each call
 * would then walk that whole range. So a crowded table is rehashed with another multiplier, under
 * which that order is as good as random. */
#include "tiers/ssd/log/key_index.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Loads in percent: a table grows above the first, and shrinks below the second to the third. */
enum { MAX_LOAD = 82, MIN_LOAD = 63, RESIZED_LOAD = 74, HIGH_MASK = KEY_TABLES - 1 };
#define GROWTH 1.5

/* A table is crowded if an entry lies this far from its home, or an insertion shifts this many.
 * Random hashes do either less than once in 10^15 insertions. */
enum { CROWDED_DISTANCE = 128, CROWDED_SHIFT = 2048 };

/* Tables of this size or more are mapped: malloc would keep their old, smaller copies resident. */
#define MAPPED_BYTES (24 * KIB)

static struct key_table *table_of(struct key_index *index, uint64_t hash)
{
    return &index->tables[hash >> (64 - KEY_TABLE_BITS)];
}

static uint64_t address_of(struct key_entry entry)
{
    return ((entry.word & HIGH_MASK) - 1) << 32 | entry.low;
}

/* The inverse of an odd number, modulo 2^64. Each of Newton's steps doubles the correct bits. */
static uint64_t inverse_of(uint64_t odd)
{
    uint64_t inverse = odd;
    for (int bits = 3; bits < 64; bits *= 2) inverse *= 2 - odd * inverse;
    return inverse;
}

/* Recovers an entry's hash. inverse is inverse_of the table's multiplier. */
static uint64_t hash_of(struct key_entry entry, uint32_t table_number, uint64_t inverse)
{
    return (uint64_t)table_number << (64 - KEY_TABLE_BITS) |
           (entry.word & ~(uint64_t)HIGH_MASK) * inverse >> KEY_TABLE_BITS;
}

static uint64_t distance(uint64_t a, uint64_t b)
{
    return max_u64(a, b) - min_u64(a, b);
}

/* Returns whether the word is present, and finds the position that holds it or before which it
 * belongs. */
static inline bool seek(const struct key_table *table, uint64_t word, uint64_t *position_out)
{
    const struct key_entry *entries = table->entries;
    uint64_t position = key_home(table, word);
    while (entries[position].word - 1 < word) position++;
    while (entries[position - 1].word > word) position--;
    *position_out = position;
    return entries[position].word - word - 1 < HIGH_MASK;
}

/* Shifts entries up to the next empty position, or down if there is none above. Returns how many it
 * shifted. */
static inline uint64_t insert_before(struct key_table *table, uint64_t position,
                                     struct key_entry entry)
{
    struct key_entry *entries = table->entries;
    uint64_t gap = position;
    while (entries[gap].word) gap++;
    if (gap <= table->capacity) {
        memmove(&entries[position + 1], &entries[position], (gap - position) * sizeof entry);
    } else {
        for (gap = --position; entries[gap].word;) gap--;
        memmove(&entries[gap], &entries[gap + 1], (position - gap) * sizeof entry);
    }
    entries[position] = entry;
    assert(entries[position - 1].word < entry.word && "I1");
    assert((!entries[position + 1].word || entries[position + 1].word > entry.word) && "I1");
    assert(!entries[0].word && !entries[table->capacity + 1].word && "I2");
    return distance(position, gap);
}

/* I1: moves in the neighbours that the new gap would cut off from their homes. */
static void erase_at(struct key_table *table, uint64_t position)
{
    struct key_entry *entries = table->entries;
    for (; entries[position + 1].word && key_home(table, entries[position + 1].word) <= position;
         position++)
        entries[position] = entries[position + 1];
    for (; entries[position - 1].word && key_home(table, entries[position - 1].word) >= position;
         position--)
        entries[position] = entries[position - 1];
    entries[position] = (struct key_entry){0};
}

/* The first sweep of a resize packs the entries from position 1 on. Neither sweep has a branch that
 * depends on the entries. */
static void gather_at_front(struct key_table table)
{
    for (uint64_t from = 1, to = 1; from <= table.capacity; from++) {
        struct key_entry entry = table.entries[from];
        table.entries[from] = (struct key_entry){0};
        table.entries[to] = entry;
        to += entry.word != 0;
    }
}

/* The second sweep moves each entry towards its home. Returns the farthest that any stays from
 * it. */
static uint64_t spread_from_front(struct key_table table)
{
    uint64_t farthest = 0;
    for (uint64_t from = table.count, to = table.capacity + 1; from > 0; from--) {
        struct key_entry entry = table.entries[from];
        table.entries[from] = (struct key_entry){0};
        assert(table.entries[from - 1].word < entry.word && "I1");
        uint64_t home = key_home(&table, entry.word);
        to = max_u64(min_u64(home, to - 1), from);
        table.entries[to] = entry;
        farthest = max_u64(farthest, distance(home, to));
    }
    return farthest;
}

static size_t bytes_of(uint64_t capacity)
{
    return capacity ? (capacity + 2) * sizeof(struct key_entry) : 0;
}

static void free_entries(void *entries, size_t bytes)
{
    if (bytes >= MAPPED_BYTES)
        pages_unmap(entries, bytes);
    else
        free(entries);
}

/* Resizes a table's memory, and zeroes what it adds. Returns NULL, with no change, on failure. */
static void *reallocate(void *entries, size_t old_bytes, size_t bytes)
{
    if (min_u64(old_bytes, bytes) >= MAPPED_BYTES) return pages_remap(entries, old_bytes, bytes);
    void *moved = bytes >= MAPPED_BYTES ? pages_map(bytes) : calloc(1, bytes);
    if (!moved) return NULL;
    if (entries) memcpy(moved, entries, min_u64(old_bytes, bytes));
    free_entries(entries, old_bytes);
    return moved;
}

/* Sorts the entries by a new multiplier, which is derived from them so that runs are repeatable.
 * Without memory for a second copy, the table stays as it is: correct, but slow. */
__attribute__((cold)) static void rehash(struct key_table *table)
{
    struct key_table old = *table;
    struct key_entry *entries = reallocate(NULL, 0, bytes_of(old.capacity));
    if (!entries) return;
    uint64_t seed = old.multiplier, inverse = inverse_of(old.multiplier);
    for (uint64_t from = 1; from <= old.capacity; from++) seed += old.entries[from].word;
    table->entries = entries;
    table->multiplier = (uint32_t)mix(seed) | 1;
    for (uint64_t from = 1, position; from <= old.capacity; from++) {
        struct key_entry entry = old.entries[from];
        if (!entry.word) continue;
        uint64_t word = key_word(table, hash_of(entry, 0, inverse));
        seek(table, word, &position);
        insert_before(table, position,
                      (struct key_entry){word | (entry.word & HIGH_MASK), entry.low});
    }
    free_entries(old.entries, bytes_of(old.capacity));
}

static uint64_t capacity_at(uint64_t keys, uint64_t load)
{
    return keys * 100 / load + 1;
}

/* Growing by a large factor moves each entry fewer times, but leaves a table rather empty. So each
 * table has its own series of sizes, and at any time they range evenly from just grown to full. */
static uint64_t grown_capacity(size_t number, uint64_t keys)
{
    double phase = (double)number / KEY_TABLES;
    double steps = log((double)capacity_at(keys, MAX_LOAD)) / log(GROWTH);
    return (uint64_t)ceil(pow(GROWTH, ceil(steps - phase) + phase));
}

static embtier_status resize(struct key_index *index, struct key_table *table, uint64_t capacity)
{
    assert((table->count + table->reserved) * 100 <= capacity * MAX_LOAD && "I3");
    gather_at_front(*table);
    struct key_entry *entries =
        reallocate(table->entries, bytes_of(table->capacity), bytes_of(capacity));
    if (entries) {
        index->bytes += bytes_of(capacity) - bytes_of(table->capacity);
        table->entries = entries;
        table->capacity = capacity;
        table->multiplier |= 1;
    }
    if (spread_from_front(*table) > CROWDED_DISTANCE) rehash(table);
    return entries ? EMBTIER_OK : fail_memory();
}

uint64_t key_index_get(const struct key_index *index, uint64_t hash)
{
    const struct key_table *table = &index->tables[hash >> (64 - KEY_TABLE_BITS)];
    uint64_t position;
    return table->count && seek(table, key_word(table, hash), &position)
               ? address_of(table->entries[position])
               : 0;
}

embtier_status key_index_reserve(struct key_index *index, uint64_t hash)
{
    struct key_table *table = table_of(index, hash);
    uint64_t keys = table->count + table->reserved + 1;
    embtier_status status = EMBTIER_OK;
    if (keys * 100 > table->capacity * MAX_LOAD)
        status = resize(index, table, grown_capacity((size_t)(table - index->tables), keys));
    if (status == EMBTIER_OK) table->reserved++;
    return status;
}

void key_index_unreserve(struct key_index *index, uint64_t hash)
{
    assert(table_of(index, hash)->reserved > 0 && "I3");
    table_of(index, hash)->reserved--;
}

uint64_t key_index_put(struct key_index *index, uint64_t hash, uint64_t address)
{
    struct key_table *table = table_of(index, hash);
    uint64_t word = key_word(table, hash), position;
    struct key_entry entry = {word | ((address >> 32) + 1), (uint32_t)address};
    table->changes++;
    if (seek(table, word, &position)) {
        uint64_t before = address_of(table->entries[position]);
        table->entries[position] = entry;
        return before;
    }
    bool far = distance(key_home(table, word), position) > CROWDED_DISTANCE;
    table->count++;
    assert(table->count * 100 <= table->capacity * MAX_LOAD && "I3");
    if (insert_before(table, position, entry) > CROWDED_SHIFT || far) rehash(table);
    return 0;
}

embtier_status key_index_add(struct key_index *index, uint64_t hash, uint64_t *address)
{
    embtier_status status = key_index_reserve(index, hash);
    if (status != EMBTIER_OK) return status;
    *address = key_index_put(index, hash, *address);
    key_index_unreserve(index, hash);
    return EMBTIER_OK;
}

/* If there is no memory to shrink with, the table just stays as it is. */
static void shrink_if_sparse(struct key_index *index, struct key_table *table)
{
    uint64_t keys = table->count + table->reserved;
    if ((keys + 4) * 100 < table->capacity * MIN_LOAD)
        resize(index, table, capacity_at(keys, RESIZED_LOAD));
}

uint64_t key_index_erase(struct key_index *index, uint64_t hash)
{
    struct key_table *table = table_of(index, hash);
    uint64_t position;
    if (table->count == 0 || !seek(table, key_word(table, hash), &position)) return 0;
    uint64_t before = address_of(table->entries[position]);
    erase_at(table, position);
    table->changes++;
    table->count--;
    shrink_if_sparse(index, table);
    return before;
}

size_t key_index_list(const struct key_index *index, uint32_t number, uint64_t *position,
                      uint64_t *hashes_out, uint64_t *addresses_out, size_t capacity)
{
    const struct key_table *table = &index->tables[number];
    uint64_t inverse = inverse_of(table->multiplier);
    size_t count = 0;
    while (count < capacity && *position < table->capacity) {
        struct key_entry entry = table->entries[++*position];
        hashes_out[count] = hash_of(entry, number, inverse);
        addresses_out[count] = address_of(entry);
        count += entry.word != 0;
    }
    return count;
}

void key_index_filter(struct key_index *index, uint32_t number, key_filter *drop, void *context)
{
    struct key_table *table = &index->tables[number];
    uint64_t inverse = inverse_of(table->multiplier);
    for (uint64_t position = 1; position <= table->capacity; position++) {
        struct key_entry entry = table->entries[position];
        if (!entry.word || !drop(context, hash_of(entry, number, inverse), address_of(entry)))
            continue;
        table->entries[position] = (struct key_entry){0};
        table->count--;
        table->changes++;
    }
    gather_at_front(*table);
    spread_from_front(*table);
    shrink_if_sparse(index, table);
}

embtier_status key_index_expect(struct key_index *index, uint64_t keys)
{
    embtier_status status = EMBTIER_OK;
    for (size_t i = 0; i < KEY_TABLES && keys >= KEY_TABLES && status == EMBTIER_OK; i++)
        status = resize(index, &index->tables[i], capacity_at(keys / KEY_TABLES, RESIZED_LOAD));
    return status;
}

uint64_t key_index_usual_bytes(uint64_t keys)
{
    return bytes_of((uint64_t)((double)keys * 100 / MAX_LOAD * (GROWTH - 1) / log(GROWTH)));
}

void key_index_clear(struct key_index *index)
{
    for (size_t i = 0; i < KEY_TABLES; i++) {
        free_entries(index->tables[i].entries, bytes_of(index->tables[i].capacity));
        index->tables[i] = (struct key_table){0};
    }
    index->bytes = 0;
}
