/* When a table prunes itself. The decision reads only the step and the number of rows, so it does
 * not depend on the tiers, the threads or a reopen.
 *
 * A pruning visits every row, so it must be rare. One for max_rows frees a tenth of the table, and
 * expiry runs about eight times in the life of a row. So the work for each row that is written does
 * not grow with the table. */
#include "engine/bulk/bounds.h"

#include "engine/access/texts.h"
#include "engine/bulk/prune.h"
#include "engine/gpu/gpu_stage.h"

enum { FREED_FRACTION = 10, EXPIRIES_PER_LIFE = 8 };

static bool is_expiry_step(const embtier_table *table)
{
    uint64_t life = table->definition.expire_after;
    return life && table->step > life && table->step % max_u64(life / EXPIRIES_PER_LIFE, 1) == 0;
}

/* limited is the table or its table of counts, which may be NULL. */
static bool is_over_limit(const embtier_table *table, const embtier_table *limited)
{
    return limited && table->definition.max_rows && limited->rows > table->definition.max_rows;
}

static embtier_status restrict_if_over_limit(const embtier_table *table, embtier_table *limited)
{
    if (!is_over_limit(table, limited)) return EMBTIER_OK;
    uint64_t limit = table->definition.max_rows;
    return table_restrict(limited, limit - limit / FREED_FRACTION, EMBTIER_BY_TIMESTAMP);
}

/* Running it again after a failure gives the result of one run that succeeded. */
static embtier_status prune_rows(embtier_table *table, bool expires)
{
    if (!expires && !is_over_limit(table, table)) return EMBTIER_OK;
    uint64_t before = table->rows;
    embtier_status status = gpu_stage_flush(table->store, table);
    if (status == EMBTIER_OK && expires)
        status = table_expire(table, table->definition.expire_after);
    if (status == EMBTIER_OK) status = restrict_if_over_limit(table, table);
    if (table->rows != before) gpu_stage_clear(table);
    table->store->counters.pruned_rows += before - table->rows;
    return status;
}

embtier_status bounds_enforce(embtier_table *table, bool stepped)
{
    uint64_t keys_before = table_known_keys(table);
    /* Upserts leave the step as it is, so expiry after each of them would only repeat the work. */
    embtier_status status = prune_rows(table, stepped && is_expiry_step(table));
    if (status == EMBTIER_OK) status = restrict_if_over_limit(table, table->counts);
    if (status == EMBTIER_OK && table_known_keys(table) < keys_before) texts_remove_unused(table);
    table->pruning_failed = status != EMBTIER_OK;
    table->failed_after_step = stepped;
    if (table->pruning_failed) table->store->counters.pruning_failures++;
    return status;
}

embtier_status bounds_retry(embtier_table *table)
{
    if (!table->pruning_failed) return EMBTIER_OK;
    embtier_status status = bounds_enforce(table, table->failed_after_step);
    if (status == EMBTIER_OK) return status;
    return fail(status, "table '%s' takes no more rows until it is pruned, which failed: %s",
                table->definition.name, embtier_last_error());
}
