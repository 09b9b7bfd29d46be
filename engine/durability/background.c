/* The thread that writes the log's blocks and compacts, and tries again what has failed. */
#include "engine/durability/background.h"

#include "engine/durability/compact.h"
#include "engine/durability/files.h"
#include "engine/durability/pack.h"

enum { MAX_RETRY_S = 32 };

/* Writes the queued blocks, frees dead segments, packs, and compacts the log to its bound. Returns
 * whether any work has failed and should be retried. */
static bool flush_and_compact(embtier_store *store, bool retries)
{
    embtier_status status = log_flush(store->log);
    log_sweep(store->log);
    /* Leave room for the next commit, which may have to write the whole cache. */
    struct compaction round = {.percent = BACKGROUND_PERCENT,
                               .goal = UINT64_MAX,
                               .margin_bytes =
                                   min_u64(store->options.dram_bytes + store->options.pmem_bytes,
                                           log_totals(store->log).live_bytes)};
    if (status == EMBTIER_OK) {
        pack_large_tables(store, retries);
        compact_automatically(store, round);
    } else {
        health_note(store, TASK_LOG, status);
    }
    return log_is_paused(store->log) || health_is_failing(store, TASK_LOG) ||
           health_is_failing(store, TASK_PACK) || health_is_failing(store, TASK_FILES) ||
           log_totals(store->log).files_to_rewrite;
}

/* Runs when the retry timer expires. It skips the deletion of files if COMMIT_LOCK is busy, so that
 * this thread never waits behind a commit. */
static void prepare_retry(embtier_store *store)
{
    log_forget_stuck(store->log);
    if (!health_is_failing(store, TASK_FILES) || !mutex_try_lock(&store->commit_lock)) return;
    files_delete_obsolete(store);
    mutex_unlock(&store->commit_lock);
}

/* Sleeps until the log has work. While anything is failing it also wakes on a timer, with
 * exponential backoff. */
static void *background_main(void *argument)
{
    embtier_store *store = argument;
    for (uint32_t retry_s = 0;;) {
        bool woken = log_take_work(store->log, retry_s ? retry_s : WAIT_FOREVER);
        if (store->durability->stopping) return NULL;
        if (!woken) prepare_retry(store);
        /* Retrying a paused log costs only one failed write, so it is retried every second. */
        uint32_t longest_s = log_is_paused(store->log) ? 1 : MAX_RETRY_S;
        retry_s = flush_and_compact(store, !woken)
                      ? (uint32_t)clamp((uint64_t)retry_s << !woken, 1, longest_s)
                      : 0;
    }
}

embtier_status background_start(embtier_store *store)
{
    if (!store->options.background) return EMBTIER_OK;
    embtier_status status =
        thread_start(&store->durability->background_thread, background_main, store);
    store->durability->background_running = status == EMBTIER_OK;
    return status;
}

void background_stop(embtier_store *store)
{
    if (!store->durability || !store->durability->background_running) return;
    store->durability->stopping = true;
    log_stop(store->log);
    pthread_join(store->durability->background_thread, NULL);
    store->durability->background_running = false;
    store->durability->stopping = false;
}

embtier_status background_catch_up(embtier_table *table, embtier_status status)
{
    embtier_store *store = table->store;
    if (status == EMBTIER_OK) pack_if_behind(table);
    /* Skip the work after a failure, because it could overwrite the caller's error message. */
    if (status == EMBTIER_OK && store->log && !store->durability->background_running &&
        log_take_work(store->log, 0))
        flush_and_compact(store, health_is_failing(store, TASK_PACK));
    return status;
}
