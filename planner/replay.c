/* Replays the sample through each point's simulated caches, on several threads. */
#include "plan.h"

#include <assert.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum {
    /* A point thins the sample towards WANTED_USES, as long as its smallest tier keeps ENOUGH_ROWS.
     * It always thins until its largest tier has at most MAX_SIMULATED_ROWS, to bound memory. */
    WANTED_USES = 1 << 21,
    ENOUGH_ROWS = 4096,
    MAX_SIMULATED_ROWS = 1 << 19,
    /* Each table asks for those uses and rows, but the uses of this many tables will do. */
    MAX_USE_SHARES = 4,
    /* A thinned batch is noisy, so the worst batch is estimated over windows of this many uses. */
    WINDOW_USES = 1024,
    MAX_WORKERS = 8
};

static embtier_store_options point_store_options(const struct plan *plan, const struct point *point)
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
    enum { PAGE_BYTES = 4096 };
    const struct run_options *run = &plan->options.run;
    struct planned_tables planned = run_plan_tables(run);
    for (size_t t = 0; t < run->table_count; t++)
        planned.rows[t] = whole ? plan->tables[t].rows : plan->tables[t].distinct_ids;
    /* Add headroom, because keys hash unevenly over the cache's stripes. */
    double rows = (double)(whole ? plan->table_rows : plan->distinct_ids);
    rows += 16 * sqrt(rows);
    uint64_t low = MIB / PAGE_BYTES, limit = MAX_HOST_BYTES / PAGE_BYTES + 1, high = limit;
    while (low < high) {
        uint64_t middle = (low + high) / 2;
        embtier_store_options store =
            point_store_options(plan, &(struct point){.dram_bytes = middle * PAGE_BYTES});
        embtier_sizing sizing;
        if (embtier_get_sizing_many(&store, planned.options, planned.rows, run->table_count,
                                    &sizing, sizeof sizing) == EMBTIER_OK &&
            sizing.batch_fits && (double)sizing.dram_rows >= rows)
            high = middle;
        else
            low = middle + 1;
    }
    run_free_planned(&planned);
    return low < limit ? low * PAGE_BYTES : UINT64_MAX;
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
    uint64_t most_rows = 0, cached_rows = 0;
    assert(sample->table_count > 0);
    for (size_t t = 0; t < sample->table_count; t++) {
        const embtier_sizing *sizing = &point->tables[t].sizing;
        uint64_t rows = MAX(sizing->dram_rows + sizing->pmem_rows, sizing->gpu_rows);
        most_rows = MAX(most_rows, rows);
        cached_rows += MIN(rows, 3 * plan->tables[t].distinct_ids);
    }
    uint64_t for_time =
        MIN(sample->total.uses / WANTED_USES / MIN(sample->table_count, MAX_USE_SHARES),
            point_fewest_rows(point) / ENOUGH_ROWS / sample->table_count);
    uint64_t for_memory = MIN(most_rows, cached_rows) / MAX_SIMULATED_ROWS;
    return MAX(sample->one_in, MAX(for_time, for_memory + 1));
}

/* What the sampled keys of one table did in one interval, scaled up to all keys. */
struct tally {
    struct traffic traffic;
    double uses, first_uses;
};

struct replay {
    const struct plan *plan;
    struct point *point;
    embtier_simulation *simulation;
    int64_t *keys; /* The sampled keys of the current batch, each table's in turn. */
    size_t key_count;
    /* These have an entry for each table. */
    size_t *key_counts, *call_keys, *places;
    embtier_simulated *lookups, *applies;
    struct tally *tallies; /* Of the current interval. */
    double *due_keys;      /* The ids of earlier batches that no call has accounted for. */

    uint64_t next_batch;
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

/* Puts the sampled keys of a batch's uses in the order of their tables. */
static void gather_keys(struct replay *replay, const struct use *first, const struct use *end)
{
    size_t table_count = replay->plan->sample.table_count;
    uint64_t limit = sample_limit(replay->point->one_in);
    memset(replay->key_counts, 0, table_count * sizeof *replay->key_counts);
    for (const struct use *use = first; use < end; use++)
        replay->key_counts[use->table] += use->hash <= limit;
    replay->key_count = 0;
    for (size_t t = 0; t < table_count; replay->key_count += replay->key_counts[t++])
        replay->places[t] = replay->key_count;
    for (const struct use *use = first; use < end; use++) {
        if (use->hash > limit) continue;
        replay->keys[replay->places[use->table]++] = (int64_t)use->hash;
        replay->tallies[use->table].first_uses += (double)(use->is_first * replay->point->one_in);
    }
}

/* Drops the keys of the tables that cannot be trained. */
static void keep_trained_keys(struct replay *replay)
{
    const struct run_options *run = &replay->plan->options.run;
    for (size_t t = 0, from = 0, to = 0; t < run->table_count; to += replay->key_counts[t++]) {
        size_t count = replay->key_counts[t];
        if (!run_table_is_trainable(&run->tables[t]))
            replay->key_counts[t] = replay->call_keys[t] = 0;
        if (to < from)
            memmove(replay->keys + to, replay->keys + from,
                    replay->key_counts[t] * sizeof *replay->keys);
        from += count;
    }
}

/* Simulates one batch. The call also accounts for earlier batches that had no key in the sample. */
static embtier_status play_batch(struct replay *replay, uint64_t batch)
{
    const struct sample *sample = &replay->plan->sample;
    size_t table_count = sample->table_count, index = batch / sample->interval_batches;
    double scale = (double)replay->point->one_in;
    double ids = (double)(MIN((batch + 1) * sample->batch_ids, sample->total.ids) -
                          replay->next_batch * sample->batch_ids);
    for (size_t t = 0; t < table_count; t++) {
        /* The sample does not record how a batch's ids are split, so the interval's split is used.
         */
        double *due = &replay->due_keys[t];
        *due += ids * (double)sample->tables[t].intervals[index].ids /
                (double)sample->intervals[index].ids;
        replay->call_keys[t] =
            (size_t)fmin(fmax(round(*due), (double)replay->key_counts[t]), EMBTIER_MAX_CALL_KEYS);
        *due -= (double)replay->call_keys[t];
        replay->tallies[t].uses += scale * (double)replay->key_counts[t];
    }
    embtier_status status = embtier_simulate_many(
        replay->simulation, false, replay->keys, replay->key_counts, replay->call_keys, table_count,
        replay->lookups, sizeof *replay->lookups);
    if (status == EMBTIER_OK && replay->plan->options.run.trains) {
        keep_trained_keys(replay);
        status = embtier_simulate_many(replay->simulation, true, replay->keys, replay->key_counts,
                                       replay->call_keys, table_count, replay->applies,
                                       sizeof *replay->applies);
    }
    uint64_t rows_read = 0;
    for (size_t t = 0; t < table_count; t++) {
        const embtier_simulated *lookup = &replay->lookups[t], *apply = &replay->applies[t];
        struct traffic *traffic = &replay->tallies[t].traffic;
        traffic->past_gpu +=
            scale * (double)(lookup->dram_hits + lookup->pmem_hits + lookup->misses);
        traffic->past_dram += scale * (double)(lookup->pmem_hits + lookup->misses);
        traffic->misses += scale * (double)lookup->misses;
        traffic->second_reads += scale * (double)apply->misses;
        traffic->rows_written += scale * (double)(lookup->rows_written + apply->rows_written);
        traffic->promotions += scale * (double)(lookup->promotions + apply->promotions);
        rows_read += lookup->misses + apply->misses;
    }
    note_batch(replay, batch, rows_read);
    replay->next_batch = batch + 1;
    return status;
}

/* Returns how many of a table's uses passed a tier. First uses pass every tier, and the whole
 * sample has counted them better than a replay does. So the replay counts only for the other uses.
 */
static double corrected(double passed, const struct tally *tally, const struct interval *interval)
{
    return interval->first_uses + sample_correct(passed - tally->first_uses,
                                                 tally->uses - tally->first_uses,
                                                 (double)interval->uses - interval->first_uses);
}

/* Adds each table's tally to the point, and resets it. */
static void end_interval(struct replay *replay, size_t index)
{
    const struct sample *sample = &replay->plan->sample;
    for (size_t t = 0; t < sample->table_count; t++) {
        const struct interval *interval = &sample->tables[t].intervals[index];
        struct tally *tally = &replay->tallies[t];
        struct traffic traffic = tally->traffic;
        traffic.past_gpu = replay->point->gpu_bytes ? corrected(traffic.past_gpu, tally, interval)
                                                    : (double)interval->uses;
        traffic.past_dram = fmin(corrected(traffic.past_dram, tally, interval), traffic.past_gpu);
        traffic.misses = fmin(corrected(traffic.misses, tally, interval), traffic.past_dram);
        traffic_add(&replay->point->traffic[index], &traffic);
        traffic_add(&replay->point->tables[t].halves[index >= sample->interval_count / 2],
                    &traffic);
        *tally = (struct tally){0};
    }
}

static embtier_status play_sample(struct replay *replay)
{
    const struct sample *sample = &replay->plan->sample;
    const struct use *use = sample->uses, *end = use + sample->use_count;
    embtier_status status = EMBTIER_OK;
    for (size_t i = 0; i < sample->interval_count; i++) {
        while (use < end && use->batch < (i + 1) * sample->interval_batches &&
               status == EMBTIER_OK) {
            const struct use *first = use;
            while (use < end && use->batch == first->batch) use++;
            gather_keys(replay, first, use);
            if (replay->key_count) status = play_batch(replay, first->batch);
        }
        end_interval(replay, i);
    }
    return status;
}

/* Sizes the point, and opens its simulation. */
static embtier_status open_simulation(const struct plan *plan, struct point *point,
                                      embtier_simulation **simulation_out)
{
    size_t table_count = plan->options.run.table_count;
    embtier_store_options store = point_store_options(plan, point);
    struct planned_tables planned = run_plan_tables(&plan->options.run);
    embtier_status status = EMBTIER_OK;
    for (size_t t = 0; t < table_count && status == EMBTIER_OK; t++) {
        planned.rows[t] = plan->tables[t].rows;
        status = embtier_get_sizing(&store, planned.options[t], planned.rows[t],
                                    &point->tables[t].sizing, sizeof point->sizing);
    }
    if (status == EMBTIER_OK)
        status = embtier_get_sizing_many(&store, planned.options, planned.rows, table_count,
                                         &point->sizing, sizeof point->sizing);
    for (size_t t = 0; t < table_count; t++) planned.rows[t] = plan->tables[t].distinct_ids;
    point->one_in = choose_one_in(plan, point);
    if (status == EMBTIER_OK)
        status = embtier_simulation_open_many(&store, planned.options, planned.rows, table_count,
                                              point->one_in, simulation_out);
    run_free_planned(&planned);
    return status;
}

static embtier_status replay_point(const struct plan *plan, struct point *point, int64_t *keys)
{
    size_t count = plan->options.run.table_count;
    struct replay replay = {.plan = plan,
                            .point = point,
                            .key_counts = cli_allocate(count, sizeof *replay.key_counts),
                            .call_keys = cli_allocate(count, sizeof *replay.call_keys),
                            .places = cli_allocate(count, sizeof *replay.places),
                            .lookups = cli_allocate(count, sizeof *replay.lookups),
                            .applies = cli_allocate(count, sizeof *replay.applies),
                            .tallies = cli_allocate(count, sizeof *replay.tallies),
                            .due_keys = cli_allocate(count, sizeof *replay.due_keys)};
    replay.keys = keys;
    embtier_status status = open_simulation(plan, point, &replay.simulation);
    if (status == EMBTIER_OK) status = play_sample(&replay);
    embtier_simulation_close(replay.simulation);
    free(replay.key_counts);
    free(replay.call_keys);
    free(replay.places);
    free(replay.lookups);
    free(replay.applies);
    free(replay.tallies);
    free(replay.due_keys);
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
    struct point_table **owned = plan->point_tables =
        cli_reallocate(plan->point_tables, plan->point_table_count + count + 1, sizeof(void *));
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
