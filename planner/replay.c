/* Replays the sample through each point's simulated caches, on several threads. */
#include "plan.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/param.h>

enum {
    /* A point thins the sample towards WANTED_USES, as long as its smallest tier keeps ENOUGH_ROWS.
     * It always thins until its largest tier has at most MAX_SIMULATED_ROWS, to bound memory. */
    WANTED_USES = 1 << 21,
    ENOUGH_ROWS = 4096,
    MAX_SIMULATED_ROWS = 1 << 19,
    /* A thinned batch is noisy, so the worst batch is estimated over windows of this many uses. */
    WINDOW_USES = 1024,
    MAX_WORKERS = 8
};

embtier_store_options point_store_options(const struct plan *plan, const struct point *point)
{
    embtier_store_options store = plan->options.run.store;
    store.path = ".";
    store.policy = point->policy;
    store.gpu_bytes = point->gpu_bytes;
    store.dram_bytes = point->dram_bytes;
    store.pmem_bytes = point->pmem_bytes;
    store.pmem_path = point->pmem_bytes ? "." : NULL;
    if (!point->pmem_bytes) store.pmem_kind = EMBTIER_PMEM_MEMKIND;
    return store;
}

uint64_t plan_dram_for_all(const struct plan *plan, bool whole)
{
    embtier_optimizer optimizer;
    embtier_table_options table = run_table_options(&plan->options.run, &optimizer);
    embtier_store_options store = point_store_options(plan, &(struct point){.dram_bytes = MIB});
    double rows = (double)(whole ? plan->table_rows : plan->distinct_ids);
    uint64_t bytes;
    /* Add headroom, because keys hash unevenly over the cache's stripes. */
    rows += 16 * sqrt(rows);
    return embtier_dram_for_rows(&store, &table, (uint64_t)rows, &bytes) == EMBTIER_OK ? bytes
                                                                                       : UINT64_MAX;
}

uint64_t point_fewest_rows(const struct point *point)
{
    const embtier_sizing *sizing = &point->sizing;
    uint64_t host_rows = sizing->dram_rows ? sizing->dram_rows : sizing->pmem_rows;
    return sizing->gpu_rows ? MIN(host_rows, sizing->gpu_rows) : host_rows;
}

static uint64_t choose_one_in(const struct plan *plan, const struct point *point)
{
    const struct sample *sample = &plan->sample;
    const embtier_sizing *sizing = &point->sizing;
    uint64_t host_rows = sizing->dram_rows + sizing->pmem_rows;
    uint64_t for_time =
        MIN(sample->total.uses / WANTED_USES, point_fewest_rows(point) / ENOUGH_ROWS);
    uint64_t for_memory =
        MIN(MAX(host_rows, sizing->gpu_rows), 3 * plan->distinct_ids) / MAX_SIMULATED_ROWS;
    return MAX(sample->one_in, MAX(for_time, for_memory + 1));
}

struct replay {
    const struct plan *plan;
    struct point *point;
    embtier_simulation *simulation;
    int64_t *keys; /* The sampled keys of the current batch. */
    size_t key_count;
    uint64_t next_batch;
    double sampled_uses[MAX_INTERVALS];
    uint64_t window_start, window_uses, window_rows;
};

static void note_batch(struct replay *replay, uint64_t batch, uint64_t rows_read)
{
    struct point *point = replay->point;
    replay->window_uses += replay->key_count;
    replay->window_rows += rows_read;
    if (point->one_in > 1 && replay->window_uses < WINDOW_USES) return;
    if (batch >= replay->plan->sample.total.batches / 2)
        point->worst_batch_rows =
            fmax(point->worst_batch_rows, (double)(replay->window_rows * point->one_in) /
                                              (double)(batch + 1 - replay->window_start));
    replay->window_start = batch + 1;
    replay->window_uses = replay->window_rows = 0;
}

/* Simulates one batch. The call also accounts for earlier batches that had no key in the sample. */
static embtier_status play_batch(struct replay *replay, uint64_t batch)
{
    const struct sample *sample = &replay->plan->sample;
    uint64_t call_keys = MIN((batch + 1) * sample->batch_ids, sample->total.ids) -
                         replay->next_batch * sample->batch_ids;
    call_keys = MIN(call_keys, EMBTIER_MAX_CALL_KEYS);
    embtier_simulated lookup = {0}, apply = {0};
    embtier_status status = embtier_simulate_lookup(
        replay->simulation, replay->keys, replay->key_count, call_keys, &lookup, sizeof lookup);
    if (status == EMBTIER_OK && replay->plan->options.run.trains)
        status = embtier_simulate_apply(replay->simulation, replay->keys, replay->key_count,
                                        call_keys, &apply, sizeof apply);
    size_t interval = batch / sample->interval_batches;
    struct traffic *traffic = &replay->point->traffic[interval];
    double scale = (double)replay->point->one_in;
    replay->sampled_uses[interval] += scale * (double)replay->key_count;
    traffic->past_gpu += scale * (double)(lookup.dram_hits + lookup.pmem_hits + lookup.misses);
    traffic->past_dram += scale * (double)(lookup.pmem_hits + lookup.misses);
    traffic->misses += scale * (double)lookup.misses;
    traffic->second_reads += scale * (double)apply.misses;
    traffic->rows_written += scale * (double)(lookup.rows_written + apply.rows_written);
    traffic->promotions += scale * (double)(lookup.promotions + apply.promotions);
    note_batch(replay, batch, lookup.misses + apply.misses);
    replay->next_batch = batch + 1;
    replay->key_count = 0;
    return status;
}

/* Corrects a sampled miss count for the difference between sampled and true uses. That difference
 * comes mostly from whether the few hottest keys were sampled. They hit unless nearly everything
 * misses, so little of it is attributed to misses. */
static double corrected(double passed, double sampled_uses, double uses)
{
    if (sampled_uses == 0) return 0;
    double share = passed / sampled_uses;
    return fmin(fmax(passed + share * share * (uses - sampled_uses), 0), uses);
}

static void correct(struct replay *replay)
{
    const struct sample *sample = &replay->plan->sample;
    for (size_t i = 0; i < sample->interval_count; i++) {
        struct traffic *traffic = &replay->point->traffic[i];
        double sampled = replay->sampled_uses[i], uses = (double)sample->intervals[i].uses;
        traffic->past_gpu = corrected(traffic->past_gpu, sampled, uses);
        traffic->past_dram = fmin(corrected(traffic->past_dram, sampled, uses), traffic->past_gpu);
        traffic->misses = fmin(corrected(traffic->misses, sampled, uses), traffic->past_dram);
    }
}

static embtier_status replay_point(const struct plan *plan, struct point *point, int64_t *keys)
{
    const struct sample *sample = &plan->sample;
    struct replay replay = {.plan = plan, .point = point};
    embtier_optimizer optimizer;
    embtier_table_options table = run_table_options(&plan->options.run, &optimizer);
    embtier_store_options store = point_store_options(plan, point);
    embtier_status status =
        embtier_get_sizing(&store, &table, plan->table_rows, &point->sizing, sizeof point->sizing);
    if (status != EMBTIER_OK) return status;
    point->one_in = choose_one_in(plan, point);
    status = embtier_simulation_open(&store, &table, plan->distinct_ids, point->one_in,
                                     &replay.simulation);
    uint64_t limit = sample_limit(point->one_in);
    replay.keys = keys;
    for (const struct use *use = sample->uses, *end = use + sample->use_count;
         use < end && status == EMBTIER_OK; use++) {
        keys[replay.key_count] = (int64_t)use->hash;
        replay.key_count += use->hash <= limit;
        if (replay.key_count && (use + 1 == end || use[1].batch != use->batch))
            status = play_batch(&replay, use->batch);
    }
    embtier_simulation_close(replay.simulation);
    correct(&replay);
    return status;
}

struct evaluation {
    const struct plan *plan;
    struct point *points;
    size_t count;
    pthread_t caller;
    _Atomic size_t next;
    _Atomic bool failed;
};

static void *evaluate_some(void *context)
{
    struct evaluation *evaluation = context;
    const struct plan *plan = evaluation->plan;
    int64_t *keys = malloc((plan->sample.largest_batch_uses + 1) * sizeof *keys);
    if (!keys && !atomic_exchange(&evaluation->failed, true)) cli_fail("out of memory for a batch");
    for (size_t i; keys && !evaluation->failed && (i = evaluation->next++) < evaluation->count;) {
        if (pthread_equal(pthread_self(), evaluation->caller))
            cli_progress("Simulating", i, evaluation->count);
        if (replay_point(plan, &evaluation->points[i], keys) == EMBTIER_OK)
            point_forecast(plan, &evaluation->points[i]);
        else if (!atomic_exchange(&evaluation->failed, true))
            cli_fail_engine();
    }
    free(keys);
    return NULL;
}

int plan_evaluate(struct plan *plan, struct point *points, size_t count)
{
    size_t table_count = plan->options.run.table_count;
    struct point_table **owned =
        reallocarray(plan->point_tables, plan->point_table_count + count + 1, sizeof(void *));
    if (!owned) return cli_fail("out of memory for the points");
    plan->point_tables = owned;
    for (size_t i = 0; i < count; i++)
        points[i].tables = owned[plan->point_table_count++] =
            cli_allocate(table_count, sizeof *points[i].tables);

    struct evaluation evaluation = {
        .plan = plan, .points = points, .count = count, .caller = pthread_self()};
    embtier_store_options defaults; /* The default thread count follows the CPUs. */
    embtier_store_options_init(&defaults, sizeof defaults);
    pthread_t workers[MAX_WORKERS];
    size_t started = 0;
    while (started + 1 < MIN(defaults.threads, MAX_WORKERS) &&
           pthread_create(&workers[started], NULL, evaluate_some, &evaluation) == 0)
        started++;
    evaluate_some(&evaluation);
    while (started > 0) pthread_join(workers[--started], NULL);
    return evaluation.failed ? CLI_FAILED : CLI_OK;
}
