/* The store's health: damage, and the failures that no call has returned. These calls take
 * STATE_LOCK. */
#include <inttypes.h>

#include "engine/core/locks.h"
#include "engine/durability/durability.h"
#include "tiers/ssd/attached.h"

void health_note(embtier_store *store, enum background_task task, embtier_status status)
{
    store->counters.background_failures += status != EMBTIER_OK;
    /* A pause is reported by the log, which knows the moment that it ends. */
    if (task == TASK_LOG && log_is_paused(store->log)) status = EMBTIER_OK;
    bool is_new = status != EMBTIER_OK && !health_is_failing(store, task);
    mutex_lock(&store->state_lock);
    /* Forget the previous outcome, since failure_keep keeps only the first. */
    store->durability->failures[task].claimed = false;
    store->durability->failures[task].status = EMBTIER_OK;
    failure_keep(&store->durability->failures[task], status);
    mutex_unlock(&store->state_lock);
    if (is_new) log_wake(store->log); /* Start the background thread's retry timer. */
}

bool health_is_failing(embtier_store *store, enum background_task task)
{
    return store->durability->failures[task].status != EMBTIER_OK;
}

static embtier_status check_damage(embtier_store *store)
{
    struct log_totals totals = log_totals(store->log);
    mutex_lock(&store->state_lock);
    uint64_t files =
        totals.damaged_files + store->manifest.damaged_files + store->durability->damaged_versions;
    mutex_unlock(&store->state_lock);
    if (files == 0) return EMBTIER_OK;
    return fail(EMBTIER_CORRUPT,
                "'%s' is damaged (files: %" PRIu64 ", rows known to be lost: %" PRIu64
                "); 'embtier verify' lists the damage, and 'embtier repair' mends it",
                store->directory.text, files, totals.damaged_rows);
}

embtier_status store_check_tensors(embtier_store *store, uint64_t *failing_out)
{
    embtier_status status = EMBTIER_OK;
    rwlock_lock_shared(&store->catalog_lock);
    for (size_t t = 0; t < store->table_count; t++) {
        const embtier_table *table = store->tables[t];
        embtier_status found = ssd_check_tensor(table->ssd);
        if (found == EMBTIER_OK) continue;
        status = fail(found, "table '%s': %s", table->definition.name, embtier_last_error());
        ++*failing_out;
    }
    rwlock_unlock(&store->catalog_lock);
    return status;
}

embtier_status store_check_health(embtier_store *store)
{
    embtier_status status =
        store->options.readonly ? store_check_process(store) : store_check_writable(store);
    if (status == EMBTIER_OK && store->gpu_stage)
        status = failure_raise(&store->gpu_stage->gpu.failure);
    if (status == EMBTIER_OK) status = log_check_running(store->log);
    if (status == EMBTIER_OK) status = check_damage(store);
    if (status == EMBTIER_OK) status = store_check_tensors(store, &(uint64_t){0});
    if (status != EMBTIER_OK) return status;
    mutex_lock(&store->state_lock);
    for (enum background_task task = 0; task < BACKGROUND_TASKS && status == EMBTIER_OK; task++)
        status = failure_raise(&store->durability->failures[task]);
    mutex_unlock(&store->state_lock);
    return status == EMBTIER_OK
               ? status
               : fail(status, "background work is failing: %s", embtier_last_error());
}
