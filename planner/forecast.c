/* The cost model. It predicts a point's throughput, memory, SSD wear and cost from its simulated
 * traffic and the machine's profile. docs/guide/planning.md describes the model. */
#include "plan.h"

#include <math.h>
#include <sys/param.h>

#define DAY_S 86400.0

/* These two constants mirror the engine's largest read request and its share of keys per thread. */
#define MAX_REQUEST_BYTES 0x1p18
#define KEYS_PER_THREAD 512.0
/* An upper bound on the write amplification that compaction causes. */
#define WRITE_AMPLIFICATION 2.0
/* Rows that were last used together are assumed to be evicted within this many batches. */
#define GROUP_EVICTION_BATCHES 2.0
/* Memory outside the DRAM budget. In order: code, stacks and an io_uring; the log's open and spare
 * blocks; compaction's io_uring and scratch; and a call's scratch per id. */
#define PROCESS_BYTES (9.5 * MIB)
#define WRITING_BYTES (3.0 * MIB)
#define COMPACTING_BYTES (6.5 * MIB)
#define SCRATCH_BYTES_PER_ID 120.0

struct reads {
    double requests, bytes;
};

static struct reads reads_sum(struct reads a, struct reads b)
{
    return (struct reads){a.requests + b.requests, a.bytes + b.bytes};
}

static double wait_seconds(const struct profile *profile, struct reads reads)
{
    return profile_read_seconds(profile, fmin(reads.requests, 1), reads.requests, reads.bytes);
}

/* Returns the expected reads for one call's rows, which lie at random among stored_rows others.
 * Requests read whole pages, and adjacent pages share a request. */
static struct reads reads_among(double rows, double stored_rows, double record_bytes)
{
    if (rows <= 0) return (struct reads){0};
    double pages = stored_rows * record_bytes / SSD_PAGE_BYTES;
    double unread = 1 - fmin(rows / stored_rows, 1);
    double none_starts = pow(unread, SSD_PAGE_BYTES / record_bytes), skipped = none_starts * unread;
    struct reads reads = {pages * (1 - none_starts) * skipped,
                          pages * (1 - skipped) * SSD_PAGE_BYTES};
    reads.requests = fmax(fmax(reads.requests, reads.bytes / MAX_REQUEST_BYTES), fmin(rows, 1));
    return reads;
}

/* The state that earlier intervals have left in the caches and the log. */
struct history {
    double cached_rows, appended_rows;
};

static bool compacts(const struct plan *plan, double appended_rows)
{
    return appended_rows > 0.6 * (double)plan->table_rows;
}

/* Returns the expected reads for one batch. A row that was trained and evicted lies among the
 * appended rows, not where it was first stored. */
static struct reads batch_reads(const struct plan *plan, const struct point *point, double rows,
                                double first_rows, double appended_rows)
{
    double record_bytes = point->sizing.record_bytes, table_rows = (double)plan->table_rows;
    if (!plan->options.run.trains)
        record_bytes =
            (double)(point->sizing.packed_disk_bytes - point->sizing.packed_index_bytes) /
            table_rows;
    if (appended_rows == 0 || appended_rows > table_rows)
        return reads_among(rows, table_rows * (appended_rows ? 1.5 : 1), record_bytes);
    first_rows = fmin(first_rows, rows);
    return reads_sum(reads_among(first_rows, table_rows, record_bytes),
                     reads_among(rows - first_rows, appended_rows, record_bytes));
}

/* Returns the group reuses in an interval's mean batch that miss, because the caches have turned
 * over since the group's last use. */
static struct group_reuses missed_group_reuses(const struct plan *plan, const struct point *point,
                                               size_t index)
{
    const struct interval *interval = &plan->sample.intervals[index];
    double batches = (double)interval->batches, misses = point->traffic[index].misses;
    double cached_rows = (double)(point->sizing.dram_rows + point->sizing.pmem_rows);
    struct group_reuses sum = {0};
    for (int gap = 0; plan->options.run.trains && gap < GAP_CLASSES; gap++) {
        if (ldexp(1.5, gap) * misses / batches < cached_rows) continue;
        sum.count += plan->sample.group_reuses[index][gap].count / batches;
        sum.uses += plan->sample.group_reuses[index][gap].uses / batches;
    }
    sum.uses = fmin(sum.uses, fmax(misses - interval->first_uses, 0) / batches);
    return sum;
}

/* Returns the host CPU time of an interval on one thread. */
static double host_ns(const struct plan *plan, const struct point *point,
                      const struct interval *interval, const struct traffic *traffic,
                      double cached_rows)
{
    const struct profile *profile = &plan->profile;
    double weight_bytes = point->sizing.stored_bytes, row_bytes = point->sizing.row_bytes;
    bool trains = plan->options.run.trains;
    double ids = point->gpu_bytes ? traffic->past_gpu : (double)interval->ids;
    double used_bytes = trains ? row_bytes : weight_bytes;
    double far_share =
        1 - fmin(profile->values[CPU_CACHE_MIB] * MIB / ((cached_rows + 1) * (used_bytes + 32)), 1);
    double pmem_hits = traffic->past_dram - traffic->misses;
    double far_rows = far_share * (traffic->past_gpu - traffic->past_dram) +
                      profile->values[PMEM_SLOWDOWN] * (pmem_hits + 2 * traffic->promotions);
    double ns =
        ids * profile_row_ns(profile, LOOKUP_NS, weight_bytes) +
        far_rows * profile_row_ns(profile, DRAM_NS, used_bytes) +
        (traffic->misses + traffic->second_reads) * profile_row_ns(profile, MISS_NS, row_bytes) +
        traffic->rows_written * profile_row_ns(profile, WRITE_NS, row_bytes);
    if (!trains) return ns;
    return ns + ids * profile_row_ns(profile, SUM_NS, weight_bytes) +
           traffic->past_gpu * profile_row_ns(profile, UPDATE_NS, row_bytes);
}

/* Returns the GPU time of an interval, assuming that keys, rows and gradients are on the device. */
static double gpu_seconds(const struct plan *plan, const struct point *point,
                          const struct interval *interval, const struct traffic *traffic)
{
    const double *values = plan->profile.values;
    double ids = (double)interval->ids, calls = plan->options.run.trains ? 2 : 1;
    return calls *
           ((double)interval->batches * values[GPU_CALL_US] * 1e-6 + ids / values[GPU_IDS_PER_S] +
            2 * ids * point->sizing.stored_bytes / (values[GPU_MB_PER_S] * 1e6) +
            traffic->past_gpu * point->sizing.row_bytes / (values[GPU_LINK_MB_PER_S] * 1e6));
}

static double speedup(const struct plan *plan)
{
    const struct run_options *run = &plan->options.run;
    double threads = fmin(run->store.threads, ceil((double)run->batch_ids / KEYS_PER_THREAD));
    return 1 + plan->profile.values[THREAD_GAIN] * (threads - 1);
}

struct sums {
    double batches, ids, uses, first_uses, seconds, ssd_seconds, requests;
    struct traffic traffic;
};

static void add_interval(const struct plan *plan, const struct point *point, size_t index,
                         struct history *history, struct sums *sums)
{
    const struct profile *profile = &plan->profile;
    const struct interval *interval = &plan->sample.intervals[index];
    const struct traffic *traffic = &point->traffic[index];
    const embtier_sizing *sizing = &point->sizing;
    double batches = (double)interval->batches;
    double appended_rows = history->appended_rows + traffic->rows_written / 2;
    struct group_reuses group_reuses = missed_group_reuses(plan, point, index);
    double group_span = GROUP_EVICTION_BATCHES * traffic->misses / batches * group_reuses.count;
    struct reads lookup = reads_sum(
        batch_reads(plan, point, traffic->misses / batches - group_reuses.uses,
                    interval->first_uses / batches, appended_rows),
        reads_among(group_reuses.uses, fmax(group_span, group_reuses.uses), sizing->record_bytes));
    struct reads apply =
        batch_reads(plan, point, traffic->second_reads / batches, 0, appended_rows);
    double ssd_seconds = batches * (wait_seconds(profile, lookup) + wait_seconds(profile, apply));
    double new_rows = fmin(traffic->misses,
                           (double)(sizing->dram_rows + sizing->pmem_rows) - history->cached_rows);
    double ns = host_ns(plan, point, interval, traffic, history->cached_rows + new_rows / 2) +
                new_rows * sizing->row_bytes / 1024 * profile->values[FIRST_TOUCH_NS_PER_KIB];
    double seconds = ns * 1e-9 / speedup(plan) + ssd_seconds;
    if (point->gpu_bytes) seconds += gpu_seconds(plan, point, interval, traffic);
    /* Writes run in the background, so they add time only once the SSD is saturated. */
    double amplification = compacts(plan, appended_rows) ? WRITE_AMPLIFICATION : 1;
    ssd_seconds += amplification * traffic->rows_written * sizing->record_bytes /
                   (profile->values[SSD_WRITE_MB_PER_S] * 1e6);

    history->cached_rows += new_rows;
    history->appended_rows += traffic->rows_written;
    sums->batches += batches;
    sums->ids += (double)interval->ids;
    sums->uses += (double)interval->uses;
    sums->first_uses += interval->first_uses;
    sums->seconds += fmax(seconds, ssd_seconds);
    sums->ssd_seconds += ssd_seconds;
    sums->requests += batches * (lookup.requests + apply.requests);
    sums->traffic.past_gpu += traffic->past_gpu;
    sums->traffic.past_dram += traffic->past_dram;
    sums->traffic.misses += traffic->misses;
    sums->traffic.second_reads += traffic->second_reads;
    sums->traffic.rows_written += traffic->rows_written;
}

static struct sums sum_from(const struct plan *plan, const struct point *point, size_t first,
                            struct history *history)
{
    struct sums before = {0}, sums = {0};
    *history = (struct history){0};
    for (size_t i = 0; i < plan->sample.interval_count; i++)
        add_interval(plan, point, i, history, i < first ? &before : &sums);
    return sums;
}

/* Returns the resident size of a process that holds the store and one batch of rows and
 * gradients. */
static double ram_bytes(const struct plan *plan, const struct point *point, double appended_rows)
{
    const embtier_sizing *sizing = &point->sizing;
    double ids = (double)MIN(plan->options.run.batch_ids, plan->sample.total.ids);
    double arrays = plan->options.run.trains ? 2 : 1;
    double batch_bytes = ids * (SCRATCH_BYTES_PER_ID + arrays * sizing->stored_bytes) +
                         (double)plan->sample.largest_batch_uses * sizing->row_bytes;
    double fixed_bytes = PROCESS_BYTES + (plan->options.run.trains ? WRITING_BYTES : 0) +
                         (compacts(plan, appended_rows) ? COMPACTING_BYTES : 0);
    if (plan->options.run.trains) fixed_bytes += (double)sizing->packing_ram_bytes;
    return fixed_bytes + (double)(sizing->dram_touched_bytes + point->index_bytes) + batch_bytes;
}

double point_wear_ids_per_s(const struct plan *plan, const struct point *point)
{
    uint64_t target = plan->options.target_ids_per_s;
    return target ? (double)target : point->warm_ids_per_s;
}

/* Estimates the share of the rows written whose keys are not yet in the log. A key stays there
 * until twice the log's limit of others have entered. A workload with fewer keys gives too high a
 * share. */
static double entering_share(const struct plan *plan, const struct point *point)
{
    double keys = 0, misses = 0;
    for (size_t i = 0;
         i < plan->sample.interval_count && keys < 2 * (double)point->sizing.logged_rows; i++) {
        keys += plan->sample.intervals[i].first_uses;
        misses += point->traffic[i].misses;
    }
    return misses > keys ? keys / misses : 1;
}

/* Estimates the steady-state writes. Once the caches are full, each row that training reads evicts
 * a dirty one. Capacity that the first half of the workload left free is credited with some of the
 * rows that first appear in the second half. Each commit writes the dirty rows that remain
 * cached. */
static double written_bytes_per_day(const struct plan *plan, const struct point *point,
                                    const struct sums *warm)
{
    const struct plan_options *options = &plan->options;
    if (!options->run.trains) return 0;
    double ids_per_s = point_wear_ids_per_s(plan, point);
    uint64_t cached_rows =
        MAX(point->sizing.gpu_rows, point->sizing.dram_rows + point->sizing.pmem_rows);
    double evicted = warm->traffic.rows_written;
    if (cached_rows < plan->table_rows) {
        double seen_rows = plan->sample.total.first_uses - warm->first_uses;
        double held_share = fmax((double)cached_rows - seen_rows, 0) /
                            fmax((double)plan->table_rows - seen_rows, 1);
        evicted = fmax(evicted, warm->traffic.misses - held_share * warm->first_uses);
    }
    double committed = fmin((double)MIN(cached_rows, plan->table_rows),
                            options->commit_interval_s * ids_per_s * warm->uses / warm->ids);
    double rows_per_s = ids_per_s * evicted / warm->ids + committed / options->commit_interval_s;
    return rows_per_s * DAY_S *
           (WRITE_AMPLIFICATION * point->sizing.record_bytes +
            entering_share(plan, point) * (double)point->sizing.packing_write_bytes);
}

void point_forecast(const struct plan *plan, struct point *point)
{
    const double *values = plan->profile.values;
    struct history history;
    struct sums all = sum_from(plan, point, 0, &history);
    struct sums warm = sum_from(plan, point, plan->sample.interval_count / 2, &history);
    point->hit_rate = 1 - all.traffic.misses / all.uses;
    point->warm_hit_rate = 1 - warm.traffic.misses / warm.uses;
    point->gpu_hit_rate = point->gpu_bytes ? 1 - all.traffic.past_gpu / all.uses : 0;
    point->pmem_hit_rate = (all.traffic.past_dram - all.traffic.misses) / all.uses;
    point->dram_hit_rate = fmax(point->hit_rate - point->gpu_hit_rate - point->pmem_hit_rate, 0);
    point->first_miss_rate = fmin(all.first_uses, all.traffic.misses) / all.uses;
    point->ids_per_s = all.ids / all.seconds;
    point->warm_ids_per_s = warm.ids / warm.seconds;
    point->ssd_time_share = all.ssd_seconds / all.seconds;
    point->ssd_reads = all.requests;

    point->mean_batch_rows = (warm.traffic.misses + warm.traffic.second_reads) / warm.batches;
    point->mean_batch_reads = warm.requests / warm.batches;
    point->worst_batch_rows = fmax(point->worst_batch_rows, point->mean_batch_rows);
    point->worst_batch_reads =
        fmax(point->mean_batch_reads, batch_reads(plan, point, point->worst_batch_rows,
                                                  point->worst_batch_rows, history.appended_rows)
                                          .requests);

    /* A table that is only looked up is packed. It may still hold its optimizer's state. */
    const embtier_sizing *sizing = &point->sizing;
    bool trains = plan->options.run.trains;
    point->index_bytes = trains ? sizing->ssd_index_bytes : sizing->packed_index_bytes;
    point->disk_bytes = trains ? sizing->disk_bytes
                               : sizing->packed_disk_bytes +
                                     plan->table_rows * (sizing->row_bytes - sizing->stored_bytes);
    *point->tables = (struct point_table){*sizing,
                                          point->hit_rate,
                                          point->warm_hit_rate,
                                          point->first_miss_rate,
                                          point->index_bytes,
                                          point->disk_bytes};
    point->ram_bytes = (uint64_t)ram_bytes(plan, point, history.appended_rows);
    point->written_bytes_per_day = written_bytes_per_day(plan, point, &warm);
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
