/* The thread that writes the log's blocks and compacts, and tries again what has failed. */
#include "engine/core/store.h"

enum { MAX_RETRY_S = 32 };

/* Returns whether anything is left to try again. */
static bool work(embtier_store *store)
{
    embtier_status status = log_flush(store->log);
    log_sweep(store->log);
    /* Leave room for the next commit, which may have to write the whole cache. */
    struct compaction round = {.percent = BACKGROUND_PERCENT,
                               .goal = UINT64_MAX,
                               .margin_bytes =
                                   min_u64(store->options.dram_bytes + store->options.pmem_bytes,
                                           log_totals(store->log).live_bytes)};
    if (status == EMBTIER_OK)
        compact_automatically(store, round);
    else
        health_note(store, TASK_LOG, status);
    return store->log->paused || health_is_failing(store, TASK_LOG) ||
           health_is_failing(store, TASK_FILES) || log_totals(store->log).files_to_rewrite;
}

static void prepare_retry(embtier_store *store)
{
    log_forget_stuck(store->log);
    if (!health_is_failing(store, TASK_FILES) || pthread_mutex_trylock(&store->commit_lock) != 0)
        return;
    files_delete_obsolete(store);
    pthread_mutex_unlock(&store->commit_lock);
}

static void *background_main(void *argument)
{
    embtier_store *store = argument;
    for (uint32_t retry_s = 0;;) {
        bool woken = log_take_work(store->log, retry_s ? retry_s : WAIT_FOREVER);
        if (store->stopping) return NULL;
        if (!woken) prepare_retry(store);
        /* A paused log costs one failed write to try, so it ends within a second of its cause. */
        uint32_t longest_s = store->log->paused ? 1 : MAX_RETRY_S;
        retry_s = work(store) ? (uint32_t)clamp((uint64_t)retry_s << !woken, 1, longest_s) : 0;
    }
}

embtier_status background_start(embtier_store *store)
{
    if (!store->options.background) return EMBTIER_OK;
    embtier_status status = thread_start(&store->background, background_main, store);
    store->background_runs = status == EMBTIER_OK;
    return status;
}

void background_stop(embtier_store *store)
{
    if (!store->background_runs) return;
    store->stopping = true;
    log_stop(store->log);
    pthread_join(store->background, NULL);
    store->background_runs = false;
    store->stopping = false;
}

void background_catch_up(embtier_store *store)
{
    if (store->log && !store->background_runs && log_take_work(store->log, 0)) work(store);
}
