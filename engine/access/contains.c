/* Testing whether keys are present. It reads only the rows that a hashed segment may have (B1). */
#include <string.h>

#include "engine/access/access.h"
#include "engine/access/batch.h"

enum { PASS_KEYS = 1 << 18 };

/* Clears the flag at each position whose key has neither a cached row nor a record. */
static embtier_status find_absent(struct stripe_batch *stripe)
{
    uint8_t *found_out = stripe->table_batch->context;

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
        size_t pass_count = min_u64(count - done, PASS_KEYS);
        struct batch batch;
        status = batch_find(&batch, table, keys + done, pass_count, FOR_READING);
        if (status == EMBTIER_OK) {
            batch.tables->context = memset(found_out + done, 1, pass_count);
            batch_run(&batch, 0, find_absent);
        }
        batch_end(&batch);
    }
    /* A table that has lost keys cannot say that one is absent. */
    if (status != EMBTIER_OK || !ssd_unnamed_records(table->ssd) || count == 0) return status;
    return memchr(found_out, 0, count) ? table_check_named(table) : EMBTIER_OK;
}
