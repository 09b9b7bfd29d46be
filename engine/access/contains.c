/* Whether keys are present, from the indexes alone. */
#include <string.h>

#include "engine/access/batch.h"

enum { PASS_KEYS = 1 << 18 };

static embtier_status find_absent(struct group *group)
{
    uint8_t *found_out = group->batch->context;
    group_find_items(group);
    pthread_rwlock_rdlock(group_lock(group));
    group_locate(group);
    pthread_rwlock_unlock(group_lock(group));
    for (uint32_t miss = 0; miss < group->miss_count; miss++) {
        uint32_t item = group->miss_items[miss];
        for (uint32_t i = group->starts[item];
             !group->records[miss].address && i < group->starts[item + 1]; i++)
            found_out[group->positions[i]] = 0;
    }
    return EMBTIER_OK;
}

embtier_status table_contains(embtier_table *table, const int64_t *keys, size_t count,
                              uint8_t *found_out)
{
    embtier_status status = EMBTIER_OK;
    for (size_t done = 0; done < count && status == EMBTIER_OK; done += PASS_KEYS) {
        struct batch batch = {.table = table,
                              .keys = keys + done,
                              .count = least(count - done, PASS_KEYS),
                              .touch.tick = NO_TICK};
        batch.context = memset(found_out + done, 1, batch.count);
        struct round round;
        status = round_begin(&round, table->store, scratch_borrow(&table->store->scratch), 1,
                             batch.count, false);
        if (status == EMBTIER_OK) status = round_add(&round, batch);
        if (status == EMBTIER_OK) {
            round_sort(&round, 0);
            round_run(&round, 0, find_absent);
        }
        round_end(&round);
    }
    if (status != EMBTIER_OK || !table->log.unnamed_count || count == 0) return status;
    return memchr(found_out, 0, count) ? table_check_named(table) : EMBTIER_OK;
}
