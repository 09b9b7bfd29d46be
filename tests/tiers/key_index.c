/* The key index, against a plain array of addresses. engine/orders.c measures its cost at scale. */
#include <criterion/criterion.h>
#include <stdlib.h>

#include "tests/model/rng.h"
#include "tiers/ssd/log/key_index.h"

enum { KEYS = 40000, SEED = 11, LAST_TABLE = KEY_TABLES - 1 };
#define MAX_ADDRESS ((UINT64_C(63) << 32) - 1)

static struct key_index key_index;
static struct rng rng = {SEED};

/* The oracle: the test's hashes in rising order, and the address of each, or 0 if it is absent. */
static uint64_t hashes[KEYS], addresses[KEYS];

static void clear_index(void)
{
    key_index_clear(&key_index);
}

TestSuite(key_index, .fini = clear_index, .timeout = 60);

/* Draws hashes that have those bits set. */
static void draw_hashes(uint64_t bits)
{
    for (size_t k = 0; k < KEYS; k++) hashes[k] = rng_next(&rng) | bits;
    qsort(hashes, KEYS, sizeof *hashes, compare_u64);
}

static void draw_hashes_of_last_table(void)
{
    draw_hashes((uint64_t)LAST_TABLE << (64 - KEY_TABLE_BITS));
}

/* A permutation of the keys, which maps even ones to even ones. */
static size_t shuffled(size_t key)
{
    return key * 7919 % KEYS;
}

static size_t key_of(uint64_t hash)
{
    const uint64_t *found = bsearch(&hash, hashes, KEYS, sizeof hash, compare_u64);
    cr_assert_not_null(found, "the index made up the hash %lx", hash);
    return (size_t)(found - hashes);
}

static void add_at(size_t key, uint64_t address)
{
    uint64_t exchanged = address;
    cr_assert_eq(key_index_add(&key_index, hashes[key], &exchanged), EMBTIER_OK);
    cr_assert_eq(exchanged, addresses[key], "key %zu", key);
    addresses[key] = address;
}

static void add(size_t key)
{
    add_at(key, 1 + rng_below(&rng, MAX_ADDRESS));
}

static void erase(size_t key)
{
    cr_assert_eq(key_index_erase(&key_index, hashes[key]), addresses[key], "key %zu", key);
    addresses[key] = 0;
}

/* Checks every key's address, and that a listing has each present key once. Returns their count. */
static size_t check_index(void)
{
    enum { PIECE = 7 };
    static bool listed[KEYS];
    size_t present = 0;
    for (size_t k = 0; k < KEYS; k++) listed[k] = false;
    for (uint32_t table = 0; table < KEY_TABLES; table++) {
        uint64_t position = 0, found[PIECE], found_at[PIECE];
        size_t count;
        while ((count = key_index_list(&key_index, table, &position, found, found_at, PIECE))) {
            for (size_t i = 0; i < count; i++) {
                size_t key = key_of(found[i]);
                cr_assert(!listed[key] && found_at[i] == addresses[key], "key %zu", key);
                listed[key] = true;
            }
        }
    }
    for (size_t k = 0; k < KEYS; k++) {
        cr_assert_eq(key_index_get(&key_index, hashes[k]), addresses[k], "key %zu", k);
        cr_assert_eq(listed[k], addresses[k] != 0, "key %zu", k);
        present += listed[k];
    }
    return present;
}

Test(key_index, random_puts_and_erasures_match_an_array_as_it_grows_and_shrinks)
{
    static const uint64_t percent_puts[] = {95, 50, 5, 70, 0};
    draw_hashes(0);
    cr_assert_eq(check_index(), 0);
    for (size_t phase = 0; phase < sizeof percent_puts / sizeof *percent_puts; phase++) {
        for (size_t i = 0; i < 2 * KEYS; i++) {
            size_t key = rng_below(&rng, KEYS);
            if (rng_below(&rng, 100) < percent_puts[phase])
                add(key);
            else
                erase(key);
        }
        check_index();
    }
}

Test(key_index, memory_follows_the_number_of_keys)
{
    draw_hashes(0);
    for (size_t k = 0; k < KEYS; k++) add(shuffled(k));
    cr_assert(key_index.bytes >= 15 * KEYS && key_index.bytes <= 19 * KEYS);
    cr_assert_float_eq((double)key_index.bytes / (double)key_index_usual_bytes(KEYS), 1, 0.05);
    for (size_t k = 0; k < KEYS; k++)
        if (k % 4) erase(k);
    cr_assert_leq(key_index.bytes, 20 * check_index());
    key_index_clear(&key_index);
    cr_assert_eq(key_index.bytes, 0);
    cr_assert_eq(key_index_get(&key_index, hashes[0]), 0);
}

Test(key_index, the_extreme_hashes_and_addresses_are_kept)
{
    enum { EDGE = 100 };
    static const uint64_t edges[] = {1, UINT32_MAX, UINT64_C(1) << 32, MAX_ADDRESS};
    draw_hashes(0);
    /* Consecutive hashes pile up at the first table's start and at the last table's end. */
    for (size_t k = 0; k < EDGE; k++) {
        hashes[k] = k;
        hashes[KEYS - 1 - k] = UINT64_MAX - k;
    }
    for (size_t k = 0; k < EDGE; k++) {
        add_at(k, edges[k % 4]);
        add_at(KEYS - 1 - k, edges[(k + 3) % 4]);
    }
    cr_assert_eq(check_index(), 2 * EDGE);
    for (size_t k = 0; k < EDGE; k += 2) {
        erase(k);
        erase(KEYS - 1 - k);
    }
    cr_assert_eq(check_index(), EDGE);
}

Test(key_index, reserved_puts_need_no_memory_even_after_the_table_shrinks)
{
    draw_hashes_of_last_table();
    for (size_t k = 0; k < KEYS; k++)
        if (k % 4) add(k);
    for (size_t k = 0; k < KEYS; k += 4)
        cr_assert_eq(key_index_reserve(&key_index, hashes[k]), EMBTIER_OK);
    for (size_t k = 0; k < KEYS; k++) erase(shuffled(k));
    uint64_t bytes = key_index.bytes;
    cr_assert_geq(bytes, KEYS / 4 * sizeof(struct key_entry));
    for (size_t k = 0; k < KEYS; k += 4) {
        addresses[k] = k + 1;
        cr_assert_eq(key_index_put(&key_index, hashes[k], addresses[k]), 0);
        key_index_unreserve(&key_index, hashes[k]);
    }
    cr_assert_eq(key_index.bytes, bytes);
    cr_assert_eq(check_index(), KEYS / 4);
}

Test(key_index, an_index_sized_for_its_keys_hardly_grows)
{
    draw_hashes(0);
    cr_assert_eq(key_index_expect(&key_index, KEYS), EMBTIER_OK);
    uint64_t bytes = key_index.bytes;
    for (size_t k = 0; k < KEYS; k++) add(shuffled(k));
    cr_assert_leq(key_index.bytes, bytes + bytes / 50);
    cr_assert_leq(key_index.bytes, 17 * check_index());
}

static bool drop_most(void *context, uint64_t hash, uint64_t address)
{
    size_t *visits = context;
    ++*visits;
    cr_assert_eq(address, addresses[key_of(hash)]);
    return address % 5 != 0;
}

Test(key_index, a_filter_sees_each_entry_and_erases_those_that_it_picks)
{
    draw_hashes(0);
    for (size_t k = 0; k < KEYS; k++) add(shuffled(k));
    size_t visits = 0;
    for (uint32_t table = 0; table < KEY_TABLES; table++)
        key_index_filter(&key_index, table, drop_most, &visits);
    cr_assert_eq(visits, KEYS);
    for (size_t k = 0; k < KEYS; k++)
        if (addresses[k] % 5 != 0) addresses[k] = 0;
    cr_assert_leq(key_index.bytes, 20 * check_index());
}

/* Returns the longest probe in the last table: the farthest that an entry lies from its home. */
static uint64_t longest_probe(void)
{
    const struct key_table *table = &key_index.tables[LAST_TABLE];
    uint64_t longest = 0;
    for (uint64_t position = 1; position <= table->capacity; position++) {
        uint64_t word = table->entries[position].word, home = key_home(table, word);
        if (word) longest = max_u64(longest, max_u64(home, position) - min_u64(home, position));
    }
    return longest;
}

Test(key_index, keys_in_a_tables_own_order_do_not_pile_up)
{
    enum { MAX_PROBE = 256 };
    static uint64_t listed[KEYS], listed_at[KEYS];
    draw_hashes_of_last_table();
    /* Half of the keys come in random order, so that the table seldom grows afterwards. The others
     * come in the order of their hashes, which is a new table's own. */
    for (size_t k = 0; k < KEYS; k += 2) add(shuffled(k));
    for (size_t k = 1; k < KEYS; k += 2) {
        add(k);
        if (k % 500 == 1) cr_assert_leq(longest_probe(), MAX_PROBE, "at key %zu", k);
    }
    cr_assert_eq(check_index(), KEYS);
    cr_assert_eq(key_index_list(&key_index, LAST_TABLE, &(uint64_t){0}, listed, listed_at, KEYS),
                 KEYS);
    for (size_t i = 0; i < KEYS / 2; i++) {
        erase(key_of(listed[i]));
        if (i % 1000 == 0) cr_assert_leq(longest_probe(), MAX_PROBE, "after %zu erasures", i);
    }
    cr_assert_eq(check_index(), KEYS / 2);
}
