/* Keys that arrive in an index's own order must cost no more than keys in random order. The tests
 * look inside the indexes, and count the entries that each call probes. A quadratic cost would be
 * thousands for each call. */
#include <criterion/criterion.h>
#include <stdlib.h>

#include "engine/access/batch.h"
#include "model/rng.h"
#include "tiers/ssd/log/key_index.h"

TestSuite(orders, .timeout = 300);

enum { KEYS = 200000, BATCH = 1000 };

static uint64_t hashes[2 * KEYS];

/* Draws random hashes that all fall in the first stripe, and in the first table of a key index. */
static void draw(size_t count)
{
    struct rng rng = {7};
    for (size_t i = 0; i < count; i++) hashes[i] = rng_next(&rng) >> KEY_TABLE_BITS;
}

static void reverse(uint64_t *first, size_t count)
{
    for (size_t i = 0; i < count / 2; i++) {
        uint64_t held = first[i];
        first[i] = first[count - 1 - i];
        first[count - 1 - i] = held;
    }
}

/* ---- The log's key index ---- */

static struct key_index key_index;
static uint64_t work, calls;

static uint64_t address_for(uint64_t hash)
{
    return 1 + hash % (UINT64_C(62) << 32);
}

/* Counts the work of one call, which can probe or move only the run of entries around the hash's
 * home. In random order that run is about 20 entries long. */
static void charge(uint64_t hash)
{
    enum { PLACES_A_CALL = 60, PLACES_TO_NOTICE = 4000000 };
    const struct key_table *table = key_index.tables;
    uint64_t home = table->entries ? key_home(table, key_word(table, hash)) : 0;
    for (uint64_t place = home; home && table->entries[place].word; place++) work++;
    for (uint64_t place = home; home && table->entries[place].word; place--) work++;
    if (work > ++calls * PLACES_A_CALL + PLACES_TO_NOTICE)
        cr_assert_fail("%lu calls passed %lu places", calls, work);
}

static void add_all(const uint64_t *first, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint64_t address = address_for(first[i]);
        charge(first[i]);
        if (key_index_add(&key_index, first[i], &address) != EMBTIER_OK || address != 0)
            cr_assert_fail("hash %zu was not added", i);
    }
}

static void erase_all(const uint64_t *first, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        charge(first[i]);
        if (key_index_erase(&key_index, first[i]) != address_for(first[i]))
            cr_assert_fail("hash %zu had another address", i);
    }
}

static void list_into(uint64_t *hashes_out, size_t count)
{
    static uint64_t addresses[2 * KEYS];
    cr_assert_eq(key_index_list(&key_index, 0, &(uint64_t){0}, hashes_out, addresses, count),
                 count);
    for (size_t i = 0; i < count; i++)
        if (addresses[i] != address_for(hashes_out[i])) cr_assert_fail("entry %zu is wrong", i);
}

/* Checks that the index holds exactly those hashes, and clears it. It sorts the hashes. */
static void require_key_index_holds(uint64_t *first, size_t count)
{
    static uint64_t listed[2 * KEYS];
    cr_assert_eq(key_index.tables[0].count, count);
    list_into(listed, count);
    qsort(listed, count, sizeof *listed, compare_u64);
    qsort(first, count, sizeof *first, compare_u64);
    cr_assert(memcmp(listed, first, count * sizeof *first) == 0);
    for (size_t i = 0; i < count; i++)
        if (key_index_get(&key_index, first[i]) != address_for(first[i]))
            cr_assert_fail("hash %zu is not found", i);
    cr_assert_leq(key_index.bytes, 23 * count); /* The one table in use may just have grown. */
    key_index_clear(&key_index);
    work = calls = 0;
}

Test(orders, a_key_index_is_filled_in_hash_order)
{
    /* Sorted hashes go into an empty index, and into one that is not about to grow. */
    for (size_t unordered = 0; unordered <= KEYS; unordered += KEYS) {
        for (int descending = 0; descending < 2; descending++) {
            draw(unordered + KEYS);
            qsort(hashes + unordered, KEYS, sizeof *hashes, compare_u64);
            if (descending) reverse(hashes + unordered, KEYS);
            add_all(hashes, unordered + KEYS);
            require_key_index_holds(hashes, unordered + KEYS);
        }
    }
}

Test(orders, a_key_index_is_emptied_in_its_own_order)
{
    for (int descending = 0; descending < 2; descending++) {
        draw(KEYS);
        add_all(hashes, KEYS);
        /* Each round erases in the order that the previous round left. */
        size_t count = KEYS;
        for (; count > KEYS / 10; count /= 2) {
            list_into(hashes, count);
            if (descending) reverse(hashes, count);
            erase_all(hashes + count / 2, count - count / 2);
        }
        require_key_index_holds(hashes, count);
    }
}

Test(orders, a_key_index_is_filled_in_the_order_of_one_that_was_crowded)
{
    draw(KEYS);
    qsort(hashes, KEYS, sizeof *hashes, compare_u64);
    for (int batch = 0; batch < 3; batch++) {
        key_index_clear(&key_index);
        add_all(hashes, KEYS);
        list_into(hashes, KEYS);
    }
    require_key_index_holds(hashes, KEYS);
}

/* ---- The cache's index ---- */

static embtier_store *store;
static embtier_table *handle, *table;

static void open_table(void)
{
    embtier_store_options options;
    embtier_table_options definition;
    embtier_store_options_init(&options, sizeof options);
    embtier_table_options_init(&definition, sizeof definition);
    options.dram_bytes = 512 * MIB;
    options.threads = 1;
    definition.dim = 1;
    cr_assert_eq(embtier_open(&options, &store), EMBTIER_OK);
    cr_assert_eq(embtier_table_create(store, "t", &definition, &handle), EMBTIER_OK);
    table = store->tables[0];
}

static void close_table(void)
{
    embtier_abandon(store);
}

/* Returns the number of buckets that a probe for the hash passes. */
static uint64_t probe_length(uint64_t hash)
{
    const struct table_cache *cache = table->caches;
    struct entry entry = cache_find(cache, hash);
    if (entry.slot == NO_SLOT || *(float *)cache_row(cache, entry.slot) != (float)(hash % 1000))
        cr_assert_fail("a row is lost");
    return (entry.number + cache->bucket_count - cache_home(cache, hash)) % cache->bucket_count;
}

static void upsert_all(size_t count)
{
    enum { BUCKETS_A_KEY = 2, BUCKETS_TO_NOTICE = 400000 };
    uint64_t passed = 0;
    for (size_t done = 0; done < count; done += BATCH) {
        int64_t keys[BATCH];
        float rows[BATCH];
        for (size_t i = 0; i < BATCH; i++) {
            keys[i] = table_key(table, hashes[done + i]);
            rows[i] = (float)(hashes[done + i] % 1000);
        }
        cr_assert_eq(embtier_upsert(handle, keys, BATCH, rows, NULL), EMBTIER_OK);
        for (size_t i = 0; i < BATCH; i++) passed += probe_length(hashes[done + i]);
        cr_assert_leq(passed, done * BUCKETS_A_KEY + BUCKETS_TO_NOTICE,
                      "%zu keys passed %lu buckets", done, passed);
    }
}

static void remove_all(const uint64_t *first, size_t count)
{
    for (size_t i = 0; i < count; i++)
        embtier_remove(handle, &(int64_t){table_key(table, first[i])}, 1, NULL, NULL);
}

/* Lists the cached hashes in bucket order, which is the order of a hot set. */
static void list_cached(void)
{
    size_t count = 0;
    for (uint32_t number = 0; number < table->caches->bucket_count; number++) {
        const struct bucket *bucket = cache_bucket(table->caches, number);
        for (unsigned lane = 0; lane < LANES && bucket->slots[lane] != NO_SLOT; lane++)
            hashes[count++] = bucket->hashes[lane];
    }
    cr_assert_eq(count, KEYS);
}

Test(orders, a_cache_is_filled_in_its_own_order, .init = open_table, .fini = close_table)
{
    draw(KEYS);
    upsert_all(KEYS);
    for (int batch = 0; batch < 3; batch++) {
        list_cached();
        if (batch == 1) reverse(hashes, KEYS);
        remove_all(hashes, KEYS);
        upsert_all(KEYS);
        for (size_t i = 0; i < KEYS; i++) probe_length(hashes[i]);
    }
}

Test(orders, a_cache_is_trimmed_after_removals_in_its_own_order, .init = open_table,
     .fini = close_table)
{
    enum { KEPT = KEYS / 10 };
    struct table_cache *cache = table->caches;
    draw(KEYS);
    upsert_all(KEYS);
    list_cached();
    remove_all(hashes + KEPT, KEYS - KEPT);
    while (cache_vacate(cache, cache->open_slab)) continue;
    cr_assert(index_trim(cache));
    uint64_t passed = 0;
    for (size_t i = 0; i < KEPT; i++) passed += probe_length(hashes[i]);
    cr_assert_leq(passed, 2 * KEPT, "%d keys passed %lu buckets", KEPT, passed);
}

/* ---- The table in which a call finds its distinct keys ---- */

Test(orders, a_call_takes_keys_in_the_order_of_either_index, .init = open_table,
     .fini = close_table)
{
    draw(KEYS);
    upsert_all(KEYS);
    for (int of_cache = 0; of_cache < 2; of_cache++) {
        if (of_cache)
            list_cached();
        else
            qsort(hashes, KEYS, sizeof *hashes, compare_u64);
        int64_t keys[BATCH];
        for (size_t i = 0; i < BATCH; i++) keys[i] = table_key(table, hashes[i]);
        struct batch batch;
        cr_assert_eq(batch_begin(&batch, store, scratch_borrow(&store->scratch), 1, BATCH, false),
                     EMBTIER_OK);
        cr_assert_eq(
            batch_add_table(&batch,
                            (struct table_batch){.table = table, .keys = keys, .count = BATCH}),
            EMBTIER_OK);
        batch_sort(&batch, 0);
        struct stripe_batch *stripe_batch = batch.tables->stripes;
        stripe_batch_dedup(stripe_batch);
        cr_assert_eq(stripe_batch->unique_count, BATCH);
        /* No probe was longer than the run that it ended in. */
        uint64_t passed = 0;
        for (size_t place = 0, run = 0; place < (size_t)4 * BATCH; place++)
            passed += run = stripe_batch->dedup_table[place] == UINT32_MAX ? 0 : run + 1;
        cr_assert_leq(passed, 3 * BATCH, "%d keys passed %lu places", BATCH, passed);
        batch_end(&batch);
    }
}
