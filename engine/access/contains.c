/* Testing whether keys are present. It consults the cache and the key index, and reads no row. */
#include <string.h>

#include "engine/access/access.h"
#include "engine/access/batch.h"

enum { PASS_KEYS = 1 << 18 };

/* Clears the flag at each position whose key has neither a cached row nor a record. It takes the
 * stripe's lock. */
static embtier_status find_absent(struct stripe_batch *stripe)
{
    uint8_t *found_out = stripe->table_batch->context;
    stripe_batch_dedup(stripe);
    stripe_batch_lock_shared(stripe);
    stripe_batch_locate(stripe);
    stripe_batch_unlock(stripe);
    for (uint32_t miss = 0; miss < stripe->miss_count; miss++) {
        uint32_t unique = stripe->miss_uniques[miss];
        for (uint32_t i = stripe->starts[unique];
             !stripe->records[miss].address && i < stripe->starts[unique + 1]; i++)
            found_out[stripe->positions[i]] = 0;
    }
    return EMBTIER_OK;
}

embtier_status table_contains(embtier_table *table, const int64_t *keys, size_t count,
                              uint8_t *found_out)
{
    embtier_status status = EMBTIER_OK;
    for (size_t done = 0; done < count && status == EMBTIER_OK; done += PASS_KEYS) {
        struct table_batch table_batch = {.table = table,
                                          .keys = keys + done,
                                          .count = min_u64(count - done, PASS_KEYS),
                                          .touch.tick = NO_TICK};
        table_batch.context = memset(found_out + done, 1, table_batch.count);
        struct batch batch;
        status = batch_begin(&batch, table->store, scratch_borrow(&table->store->scratch), 1,
                             table_batch.count, false);
        if (status == EMBTIER_OK) status = batch_add_table(&batch, table_batch);
        if (status == EMBTIER_OK) {
            batch_sort(&batch, 0);
            batch_run(&batch, 0, find_absent);
        }
        batch_end(&batch);
    }
    /* A table that has lost keys cannot say that one is absent. */
    if (status != EMBTIER_OK || !ssd_unnamed_records(table->ssd) || count == 0) return status;
    return memchr(found_out, 0, count) ? table_check_named(table) : EMBTIER_OK;
}
