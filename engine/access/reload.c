/* Reading a block of a saved hot set into the cache: a lookup's stages for misses, and no other. */
#include "engine/access/access.h"
#include "engine/access/batch.h"

/* After an open only PMEM has rows. Without it the cache is not searched, and a row that a lookup
 * has cached since is just read once more. It takes the stripe's lock. */
static embtier_status locate(struct stripe_batch *stripe)
{
    const embtier_store *store = stripe->table->store;
    stripe_batch_lock_shared(stripe);
    if (store->pmem.memory) {
        stripe_batch_dedup(stripe);
        stripe_batch_locate(stripe);
    } else {
        stripe->miss_count = stripe->key_count;
        for (uint32_t i = 0; i < stripe->key_count; i++) stripe->miss_uniques[i] = i;
        stripe_batch_locate_misses(stripe);
    }
    stripe_batch_unlock(stripe);
    return EMBTIER_OK;
}

static embtier_status admit(struct stripe_batch *stripe)
{
    size_t count = 0;
    for (uint32_t miss = 0; miss < stripe->miss_count; miss++)
        count += stripe->records[miss].address != 0;
    if (count) stripe_batch_admit(stripe, count, true);
    return EMBTIER_OK;
}

void table_reload(embtier_table *table, const int64_t *keys, size_t count, uint32_t uses)
{
    assert_held(CATALOG_LOCK);
    embtier_store *store = table->store;
    struct touch touch = {store->placement.clock >> store->placement.clock_shift, uses};
    struct batch batch;
    embtier_status status =
        batch_begin(&batch, store, scratch_borrow(&store->scratch), 1, count, true);
    batch.pool = batch.read_pool = NULL; /* They are left to the foreground calls. */
    if (status == EMBTIER_OK)
        status = batch_add_table(
            &batch,
            (struct table_batch){.table = table, .keys = keys, .count = count, .touch = touch});
    if (status == EMBTIER_OK) {
        batch_sort(&batch, 0);
        batch_run(&batch, 0, locate);
        status = batch_read_misses(&batch, NULL);
    }
    if (status == EMBTIER_OK) batch_run(&batch, 0, admit);
    batch_end(&batch);
}

void table_expect_cached(embtier_table *table, uint64_t rows)
{
    for (uint32_t s = 0; s < table->store->stripe_count; s++) {
        stripe_lock_exclusive(table->store, s);
        table->caches[s].expected_rows =
            (uint32_t)min_u64(min_u64(rows, table->rows) / table->store->stripe_count, UINT32_MAX);
        stripe_unlock(table->store, s);
    }
}
