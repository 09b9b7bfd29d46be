/* The cost model. It predicts a point's throughput, memory, SSD wear and cost from its simulated
 * traffic and the machine's profile. docs/reference/plans.md describes the model. */
#include "plan.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

#define DAY_S 86400.0

/* A call's fixed costs, in lookups of a short row: for each table, and for each stripe of a table
 * in which it has a miss or writes. */
#define TABLE_CALL_LOOKUPS 45.0
#define STRIPE_VISIT_LOOKUPS 22.0
#define SHORT_ROW_BYTES 64.0
/* An upper bound on the write amplification that compaction causes. */
#define WRITE_AMPLIFICATION 2.0
/* Rows that were last used together are assumed to be evicted within this many batches. */
#define GROUP_EVICTION_BATCHES 2.0
/* Memory outside the DRAM budget. In order: code and stacks; the io_uring of each thread that
 * reads; the log's open and spare blocks; compaction's io_uring and scratch; and a call's scratch
 * per id. */
#define PROCESS_BYTES (7.0 * MIB)
#define RING_BYTES (2.0 * MIB)
#define WRITING_BYTES (3.0 * MIB)
#define COMPACTING_BYTES (6.5 * MIB)
#define SCRATCH_BYTES_PER_ID 120.0
/* Each table that is trained has an open block of its own, partly filled. */
#define OPEN_BLOCK_BYTES (48 * 1024.0)

struct reads {
    double requests, bytes;
};

static struct reads reads_sum(struct reads a, struct reads b)
{
    return (struct reads){a.requests + b.requests, a.bytes + b.bytes};
}

static double reading_threads(const struct plan *plan, const struct point *point, double requests)
{
    return fmin(fmax(floor(requests / point->sizing.reads_per_thread), 1),
                plan->options.run.store.threads);
}

static double wait_seconds(const struct plan *plan, const struct point *point, struct reads reads)
{
    double issuers = profile_speedup(&plan->profile, reading_threads(plan, point, reads.requests));
    return profile_read_seconds(&plan->profile, fmin(reads.requests, 1), reads.requests,
                                reads.bytes, issuers);
}

/* Returns the expected reads for one call's rows, which lie at random among stored_rows others.
 * Requests read whole pages, and adjacent pages share a request. */
static struct reads reads_among(const embtier_sizing *sizing, double rows, double stored_rows,
                                double record_bytes)
{
    if (rows <= 0) return (struct reads){0};
    double pages = stored_rows * record_bytes / SSD_PAGE_BYTES;
    double unread = 1 - fmin(rows / stored_rows, 1);
    double none_starts = pow(unread, SSD_PAGE_BYTES / record_bytes), skipped = none_starts * unread;
    struct reads reads = {pages * (1 - none_starts) * skipped,
                          pages * (1 - skipped) * SSD_PAGE_BYTES};
    reads.requests =
        fmax(fmax(reads.requests, reads.bytes / sizing->max_read_bytes), fmin(rows, 1));
    return reads;
}

struct sums {
    double batches, ids, uses, first_uses, seconds, requests;
    struct traffic traffic;
};

/* One table in a forecast. */
struct table {
    const embtier_sizing *sizing;
    double rows;
    bool trains;
    double packing_bytes; /* What packing reads and rewrites for each row written to the log. */
    /* Its part of the current interval. */
    const struct interval *interval;
    struct traffic traffic;
    double appended_rows; /* The rows that earlier intervals have added to its log. */
    struct sums halves[2];
};

struct forecast {
    const struct plan *plan;
    const struct point *point;
    struct table *tables, *end;
    struct traffic replayed[2]; /* The sums of the tables' halves in the point. */
    /* What earlier intervals have put in the host's cache: a share of it, and the bytes that calls
     * touch. */
    double filled, used_bytes;
    double most_requests; /* In an interval's mean lookup. */
    struct sums halves[2];
};

static double host_rows(const struct table *table)
{
    return fmax((double)(table->sizing->dram_rows + table->sizing->pmem_rows), 1);
}

static bool compacts(const struct table *table, double appended_rows)
{
    return appended_rows > 0.6 * table->rows;
}

/* Returns the expected reads for one batch. A row that was trained and evicted lies among the
 * appended rows, not where it was first stored. */
static struct reads batch_reads(const struct plan *plan, const struct table *table, double rows,
                                double first_rows)
{
    const embtier_sizing *sizing = table->sizing;
    double record_bytes = sizing->record_bytes;
    double appended_rows = table->appended_rows + table->traffic.rows_written / 2;
    if (!plan->options.run.trains)
        record_bytes =
            (double)(sizing->packed_disk_bytes - sizing->packed_index_bytes) / table->rows;
    if (appended_rows == 0 || appended_rows > table->rows)
        return reads_among(sizing, rows, table->rows * (appended_rows ? 1.5 : 1), record_bytes);
    first_rows = fmin(first_rows, rows);
    return reads_sum(reads_among(sizing, first_rows, table->rows, record_bytes),
                     reads_among(sizing, rows - first_rows, appended_rows, record_bytes));
}

static double repeat_misses(const struct table *table)
{
    return fmax(table->traffic.misses - table->interval->first_uses, 0);
}

/* Returns the group reuses in an interval's mean batch that miss, because the caches have turned
 * over since the group's last use. Its uses are a share of the misses that are no first uses. */
static struct group_reuses missed_group_reuses(const struct forecast *forecast, size_t index)
{
    const struct sample *sample = &forecast->plan->sample;
    double batches = (double)sample->intervals[index].batches, turnover = 0, misses = 0;
    for (const struct table *table = forecast->tables; table < forecast->end; table++) {
        turnover += table->traffic.misses / batches / host_rows(table);
        misses += repeat_misses(table);
    }
    struct group_reuses sum = {0};
    for (int gap = 0; forecast->plan->options.run.trains && gap < GAP_CLASSES; gap++) {
        if (ldexp(1.5, gap) * turnover < 1) continue;
        sum.count += sample->group_reuses[index][gap].count / batches;
        sum.uses += sample->group_reuses[index][gap].uses;
    }
    sum.uses = misses > 0 ? fmin(sum.uses / misses, 1) : 0;
    return sum;
}

/* Returns the expected reads for a table's part of a lookup. */
static struct reads lookup_reads(const struct plan *plan, const struct table *table,
                                 struct group_reuses groups, double batches)
{
    double rows = table->traffic.misses / batches;
    double grouped = table->trains ? groups.uses * repeat_misses(table) / batches : 0;
    double span = fmax(GROUP_EVICTION_BATCHES * rows * groups.count, grouped);
    return reads_sum(
        batch_reads(plan, table, rows - grouped, table->interval->first_uses / batches),
        reads_among(table->sizing, grouped, span, table->sizing->record_bytes));
}

static double used_row_bytes(const struct table *table)
{
    return table->trains ? table->sizing->row_bytes : table->sizing->stored_bytes;
}

/* Returns the fixed costs of a table's calls in an interval, in lookups of a short row. */
static double call_costs(const struct table *table)
{
    double calls = (double)table->interval->batches;
    if (calls == 0) return 0;
    double stripes = table->sizing->stripes;
    double visits = -stripes * expm1(-table->traffic.misses / calls / stripes);
    if (table->trains) visits -= stripes * expm1(-table->traffic.past_gpu / calls / stripes);
    return calls * (TABLE_CALL_LOOKUPS + STRIPE_VISIT_LOOKUPS * visits);
}

/* Returns the host CPU time of a table's interval on one thread. */
static double host_ns(const struct forecast *forecast, const struct table *table)
{
    const struct profile *profile = &forecast->plan->profile;
    const struct traffic *traffic = &table->traffic;
    double weight_bytes = table->sizing->stored_bytes, row_bytes = table->sizing->row_bytes;
    double ids = forecast->point->gpu_bytes ? traffic->past_gpu : (double)table->interval->ids;
    double far_share =
        1 - fmin(profile->values[CPU_CACHE_MIB] * MIB / (forecast->used_bytes + 1), 1);
    double pmem_hits = traffic->past_dram - traffic->misses;
    double far_rows = far_share * (traffic->past_gpu - traffic->past_dram) +
                      profile->values[PMEM_SLOWDOWN] * (pmem_hits + 2 * traffic->promotions);
    double ns =
        call_costs(table) * profile_row_ns(profile, LOOKUP_NS, SHORT_ROW_BYTES) +
        ids * profile_row_ns(profile, LOOKUP_NS, weight_bytes) +
        far_rows * profile_row_ns(profile, DRAM_NS, used_row_bytes(table)) +
        (traffic->misses + traffic->second_reads) * profile_row_ns(profile, MISS_NS, row_bytes) +
        traffic->rows_written * profile_row_ns(profile, WRITE_NS, row_bytes);
    if (!table->trains) return ns;
    return ns + ids * profile_row_ns(profile, SUM_NS, weight_bytes) +
           traffic->past_gpu * profile_row_ns(profile, UPDATE_NS, row_bytes);
}

/* Returns the GPU time of a table's interval without the launches, assuming that keys, rows and
 * gradients are on the device. */
static double gpu_seconds(const struct plan *plan, const struct table *table)
{
    const double *values = plan->profile.values;
    double ids = (double)table->interval->ids, calls = table->trains ? 2 : 1;
    return calls *
           (ids / values[GPU_IDS_PER_S] +
            2 * ids * table->sizing->stored_bytes / (values[GPU_MB_PER_S] * 1e6) +
            table->traffic.past_gpu * table->sizing->row_bytes / (values[GPU_LINK_MB_PER_S] * 1e6));
}

static double speedup(const struct plan *plan, const struct point *point)
{
    const struct run_options *run = &plan->options.run;
    double threads =
        fmin(run->store.threads, ceil((double)run->batch_ids / point->sizing.keys_per_thread));
    return profile_speedup(&plan->profile, threads);
}

static void add_counts(struct sums *sums, const struct interval *interval,
                       const struct traffic *traffic)
{
    sums->batches += (double)interval->batches;
    sums->ids += (double)interval->ids;
    sums->uses += (double)interval->uses;
    sums->first_uses += interval->first_uses;
    traffic_add(&sums->traffic, traffic);
}

/* Gives each table its part of an interval's traffic. A point keeps only how each half of the
 * workload was split, so that its size does not grow with both the tables and the intervals. */
static void split_traffic(struct forecast *forecast, size_t index, size_t half)
{
    const struct sample *sample = &forecast->plan->sample;
    const struct traffic *whole = &forecast->point->traffic[index],
                         *all = &forecast->replayed[half];
    for (size_t t = 0; t < sample->table_count; t++) {
        struct table *table = &forecast->tables[t];
        const struct traffic *own = &forecast->point->tables[t].halves[half];
        table->interval = &sample->tables[t].intervals[index];
        double by_uses = (double)table->interval->uses / (double)sample->intervals[index].uses;
#define SPLIT(field) (whole->field * (all->field > 0 ? own->field / all->field : by_uses))
        table->traffic =
            (struct traffic){SPLIT(past_gpu),     SPLIT(past_dram),    SPLIT(misses),
                             SPLIT(second_reads), SPLIT(rows_written), SPLIT(promotions)};
#undef SPLIT
        add_counts(&table->halves[half], table->interval, &table->traffic);
    }
}

/* Adds an interval's misses to the cache, as far as it has room. Returns the bytes of those rows.
 */
static double fill_cache(struct forecast *forecast)
{
    double wanted = 0, bytes = 0;
    for (const struct table *table = forecast->tables; table < forecast->end; table++)
        wanted += table->traffic.misses / host_rows(table);
    double share = wanted > 0 ? fmin((1 - forecast->filled) / wanted, 1) : 0;
    forecast->filled += share * wanted;
    for (const struct table *table = forecast->tables; table < forecast->end; table++) {
        bytes += share * table->traffic.misses * table->sizing->row_bytes;
        forecast->used_bytes += share * table->traffic.misses * (used_row_bytes(table) + 32);
    }
    return bytes;
}

/* Estimates the share of a table's written rows whose keys are not yet in the log. A key stays
 * there until twice the log's limit of others have entered. A workload with fewer keys gives too
 * high a share. */
static double entering_share(const struct forecast *forecast, size_t t)
{
    const struct sample *sample = &forecast->plan->sample;
    const struct point *point = forecast->point;
    double keys = 0, misses = 0, limit = 2 * (double)point->tables[t].sizing.logged_rows;
    for (size_t i = 0; i < sample->interval_count && keys < limit; i++) {
        size_t half = i >= sample->interval_count / 2;
        keys += sample->tables[t].intervals[i].first_uses;
        misses += point->traffic[i].misses * point->tables[t].halves[half].misses /
                  fmax(forecast->replayed[half].misses, 1);
    }
    return misses > keys ? keys / misses : 1;
}

static void add_interval(struct forecast *forecast, size_t index)
{
    const struct plan *plan = forecast->plan;
    const struct point *point = forecast->point;
    const struct profile *profile = &plan->profile;
    const struct interval *interval = &plan->sample.intervals[index];
    size_t half = index >= plan->sample.interval_count / 2;
    split_traffic(forecast, index, half);
    struct group_reuses groups = missed_group_reuses(forecast, index);
    struct reads lookup = {0}, apply = {0};
    double batches = (double)interval->batches, written_bytes = 0, packed_bytes = 0, seconds = 0;
    double ns = fill_cache(forecast) / 1024 * profile->values[FIRST_TOUCH_NS_PER_KIB];
    for (struct table *table = forecast->tables; table < forecast->end; table++) {
        const struct traffic *traffic = &table->traffic;
        lookup = reads_sum(lookup, lookup_reads(plan, table, groups, batches));
        apply = reads_sum(apply, batch_reads(plan, table, traffic->second_reads / batches, 0));
        ns += host_ns(forecast, table);
        if (point->gpu_bytes) seconds += gpu_seconds(plan, table);
        table->appended_rows += traffic->rows_written;
        packed_bytes += traffic->rows_written * table->packing_bytes;
        written_bytes += (compacts(table, table->appended_rows) ? WRITE_AMPLIFICATION : 1) *
                         traffic->rows_written * table->sizing->record_bytes;
    }
    if (point->gpu_bytes)
        seconds +=
            (plan->options.run.trains ? 2 : 1) * batches * profile->values[GPU_CALL_US] * 1e-6;
    forecast->most_requests = fmax(forecast->most_requests, lookup.requests);
    /* All tables' reads are in flight together, so a call waits for the SSD once. */
    double ssd_seconds =
        batches * (wait_seconds(plan, point, lookup) + wait_seconds(plan, point, apply));
    seconds += ns * 1e-9 / speedup(plan, point) + ssd_seconds;
    /* Writes and packing run in the background, so they add time only once the SSD is saturated. */
    ssd_seconds += (written_bytes + packed_bytes) / (profile->values[SSD_WRITE_MB_PER_S] * 1e6) +
                   packed_bytes / (profile->values[SSD_READ_MB_PER_S] * 1e6);

    struct sums *sums = &forecast->halves[half];
    add_counts(sums, interval, &point->traffic[index]);
    sums->seconds += fmax(seconds, ssd_seconds);
    sums->requests += batches * (lookup.requests + apply.requests);
}

static struct sums whole_of(const struct sums *halves)
{
    struct sums sums = halves[0];
    sums.batches += halves[1].batches;
    sums.ids += halves[1].ids;
    sums.uses += halves[1].uses;
    sums.first_uses += halves[1].first_uses;
    sums.seconds += halves[1].seconds;
    sums.requests += halves[1].requests;
    traffic_add(&sums.traffic, &halves[1].traffic);
    return sums;
}

/* Returns the resident size of a process that holds the store and one batch of rows and
 * gradients. */
static double ram_bytes(const struct forecast *forecast)
{
    const struct plan *plan = forecast->plan;
    const struct point *point = forecast->point;
    const struct run_options *run = &plan->options.run;
    double bytes = PROCESS_BYTES +
                   RING_BYTES * reading_threads(plan, point, forecast->most_requests) +
                   (double)(point->sizing.dram_touched_bytes + point->index_bytes) +
                   SCRATCH_BYTES_PER_ID * (double)MIN(run->batch_ids, plan->sample.total.ids);
    bool any_compacts = false;
    for (size_t t = 0; t < run->table_count; t++) {
        const struct table *table = &forecast->tables[t];
        double ids = (double)MIN(run->tables[t].description.max_batch, plan->tables[t].ids);
        double share = whole_of(table->halves).uses / (double)plan->sample.total.uses;
        bytes += ids * (run->trains ? 2 : 1) * (double)run_table_call_bytes(&run->tables[t]) +
                 share * (double)plan->sample.largest_batch_uses * table->sizing->row_bytes;
        if (table->trains) bytes += OPEN_BLOCK_BYTES;
        any_compacts |= compacts(table, table->appended_rows);
    }
    if (run->trains) bytes += WRITING_BYTES + (double)point->sizing.packing_ram_bytes;
    return bytes + (any_compacts ? COMPACTING_BYTES : 0);
}

double point_wear_ids_per_s(const struct plan *plan, const struct point *point)
{
    uint64_t target = plan->options.target_ids_per_s;
    return target ? (double)target : point->warm_ids_per_s;
}

/* Estimates a table's steady-state writes. Once the caches are full, each row that training reads
 * evicts a dirty one. Capacity that the first half of the workload left free is credited with some
 * of the rows that first appear in the second half. Each commit writes the dirty rows that remain
 * cached: at most those that the workload named, and the new ones that were credited. The tables
 * are taken to have equal shares of their rows cached. */
static double written_bytes_per_day(const struct forecast *forecast, size_t t)
{
    const struct plan *plan = forecast->plan;
    const struct table *table = &forecast->tables[t];
    const struct sums *warm = &table->halves[1];
    const embtier_sizing *all = &forecast->point->sizing;
    if (!table->trains) return 0;
    double interval_s = plan->options.commit_interval_s;
    double halves_per_s = point_wear_ids_per_s(plan, forecast->point) / forecast->halves[1].ids;
    double cached_rows = (double)MAX(all->gpu_rows, all->dram_rows + all->pmem_rows) * table->rows /
                         (double)plan->table_rows;
    double evicted = warm->traffic.rows_written, held_share = 1;
    if (cached_rows < table->rows) {
        double seen_rows = table->halves[0].first_uses;
        held_share = fmax(cached_rows - seen_rows, 0) / fmax(table->rows - seen_rows, 1);
        evicted = fmax(evicted, warm->traffic.misses - held_share * warm->first_uses);
    }
    double halves = interval_s * halves_per_s;
    double used_rows =
        (double)plan->tables[t].distinct_ids + held_share * halves * warm->first_uses;
    double committed = fmin(fmin(cached_rows, table->rows), fmin(used_rows, halves * warm->uses));
    double rows_per_s = halves_per_s * evicted + committed / interval_s;
    return rows_per_s * DAY_S *
           (WRITE_AMPLIFICATION * table->sizing->record_bytes + table->packing_bytes);
}

/* A table with no ids has no misses. */
static double miss_rate(double misses, double uses)
{
    return fmin(misses / fmax(uses, 1), 1);
}

/* Fills in each table's predictions, and the point's that are sums over them. */
static void forecast_tables(const struct forecast *forecast, struct point *point)
{
    const struct plan *plan = forecast->plan;
    double worst_reads = 0;
    point->index_bytes = point->disk_bytes = 0;
    point->written_bytes_per_day = 0;
    for (size_t t = 0; t < plan->options.run.table_count; t++) {
        const struct table *table = &forecast->tables[t];
        const embtier_sizing *sizing = table->sizing;
        struct point_table *own = &point->tables[t];
        struct sums all = whole_of(table->halves);
        own->hit_rate = 1 - miss_rate(all.traffic.misses, all.uses);
        own->warm_hit_rate = 1 - miss_rate(table->halves[1].traffic.misses, table->halves[1].uses);
        own->first_miss_rate = miss_rate(fmin(all.first_uses, all.traffic.misses), all.uses);
        /* A table that is only looked up is packed. It may still hold its optimizer's state. */
        bool trains = plan->options.run.trains;
        own->index_bytes = trains ? sizing->ssd_index_bytes : sizing->packed_index_bytes;
        own->disk_bytes =
            trains ? sizing->disk_bytes
                   : sizing->packed_disk_bytes +
                         plan->tables[t].rows * (sizing->row_bytes - sizing->stored_bytes);
        point->index_bytes += own->index_bytes;
        point->disk_bytes += own->disk_bytes;
        point->written_bytes_per_day += written_bytes_per_day(forecast, t);
        double worst_rows = point->worst_batch_rows * table->halves[1].traffic.misses /
                            fmax(forecast->halves[1].traffic.misses, 1);
        worst_reads += batch_reads(plan, table, worst_rows, worst_rows).requests;
    }
    point->worst_batch_reads = fmax(point->mean_batch_reads, worst_reads);
}

void point_forecast(const struct plan *plan, struct point *point)
{
    const struct run_options *run = &plan->options.run;
    const double *values = plan->profile.values;
    struct forecast forecast = {plan, point,
                                .tables = cli_allocate(run->table_count, sizeof *forecast.tables)};
    forecast.end = forecast.tables + run->table_count;
    for (size_t t = 0; t < run->table_count; t++) {
        forecast.tables[t] =
            (struct table){&point->tables[t].sizing, fmax((double)plan->tables[t].rows, 1),
                           .interval = plan->sample.tables[t].intervals,
                           .trains = run->trains && run_table_is_trainable(&run->tables[t])};
        for (size_t half = 0; half < 2; half++)
            traffic_add(&forecast.replayed[half], &point->tables[t].halves[half]);
    }
    for (size_t t = 0; t < run->table_count; t++)
        forecast.tables[t].packing_bytes =
            entering_share(&forecast, t) * (double)point->tables[t].sizing.packing_write_bytes;
    for (size_t i = 0; i < plan->sample.interval_count; i++) add_interval(&forecast, i);

    struct sums all = whole_of(forecast.halves), warm = forecast.halves[1];
    point->hit_rate = 1 - all.traffic.misses / all.uses;
    point->warm_hit_rate = 1 - warm.traffic.misses / warm.uses;
    point->gpu_hit_rate = point->gpu_bytes ? 1 - all.traffic.past_gpu / all.uses : 0;
    point->pmem_hit_rate = (all.traffic.past_dram - all.traffic.misses) / all.uses;
    point->dram_hit_rate = fmax(point->hit_rate - point->gpu_hit_rate - point->pmem_hit_rate, 0);
    point->first_miss_rate = fmin(all.first_uses, all.traffic.misses) / all.uses;
    point->ids_per_s = all.ids / all.seconds;
    point->warm_ids_per_s = warm.ids / warm.seconds;
    point->ssd_reads = all.requests;

    point->mean_batch_rows = (warm.traffic.misses + warm.traffic.second_reads) / warm.batches;
    point->mean_batch_reads = warm.requests / warm.batches;
    point->worst_batch_rows = fmax(point->worst_batch_rows, point->mean_batch_rows);

    forecast_tables(&forecast, point);
    point->ram_bytes = (uint64_t)ram_bytes(&forecast);
    free(forecast.tables);
    point->drive_bytes =
        (uint64_t)fmin(fmax((double)point->disk_bytes,
                            point->written_bytes_per_day / values[SSD_DRIVE_WRITES_PER_DAY]),
                       0x1p62);
    point->cost = ((double)point->gpu_bytes * values[PRICE_GPU] +
                   (double)point->ram_bytes * values[PRICE_DRAM] +
                   (double)point->pmem_bytes * values[PRICE_PMEM] +
                   (double)point->drive_bytes * values[PRICE_SSD]) /
                  GIB;
}
