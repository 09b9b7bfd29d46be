/* Estimates a point's steady state: what it does long after the workload's end, if the ids go on
 * coming as they did. A replay shows that only for a cache that it filled and turned over many
 * times, so the estimate is a range. docs/guide/planning.md describes both ends. */
#include "plan.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum {
    /* The workload is cut into this many stretches, whose spread shows how much its ids drift. */
    STRETCHES = 8,
    /* A policy has learnt which rows to keep after this many ids and misses for each cached row. */
    SETTLED_IDS = 128,
    SETTLED_MISSES = 4,
    /* The hit rate may yet gain this many times what it gained when the workload last doubled. */
    MAX_DOUBLINGS = 4
};

/* The simulation's own error, as a multiple of the hit rate times the miss rate. */
#define SIMULATION_ERROR 0.02
/* A workload is short if at least this share of its last lookups are an id's first. */
#define SHORT_FIRST_RATE 0.01
#define MAX_LENGTHENING 1000.0

struct stretch {
    double uses, first_uses, misses;
};

/* Sums the intervals between two shares of the workload's length, and at least one. A NULL point
 * leaves misses at 0. */
static struct stretch stretch_of(const struct plan *plan, const struct point *point, double from,
                                 double to)
{
    const struct sample *sample = &plan->sample;
    size_t first = (size_t)(from * (double)sample->interval_count);
    size_t end = MAX((size_t)(to * (double)sample->interval_count), first + 1);
    struct stretch sum = {0};
    for (size_t i = first; i < end; i++) {
        sum.uses += (double)sample->intervals[i].uses;
        sum.first_uses += sample->intervals[i].first_uses;
        if (point) sum.misses += point->traffic[i].misses;
    }
    return sum;
}

static double hit_rate_of(struct stretch stretch)
{
    return 1 - stretch.misses / stretch.uses;
}

static double first_rate_of(struct stretch stretch)
{
    return fmin(stretch.first_uses / stretch.uses, 1);
}

uint64_t plan_given_rows(const struct plan *plan, size_t table)
{
    return plan->options.run.tables[table].rows;
}

/* Returns the share of the caches that one row of a table takes. */
static double row_load(const struct point *point, size_t table)
{
    const embtier_sizing *sizing = &point->tables[table].sizing;
    double rows = (double)MAX(sizing->gpu_rows, sizing->dram_rows + sizing->pmem_rows);
    /* Keys hash unevenly, so some stripes of the cache fill before the others. */
    return 1 / fmax(rows - 4 * sqrt(rows), 1);
}

/* Returns the rows that the workload named, as a multiple of what the caches hold. */
static double seen_load(const struct plan *plan, const struct point *point)
{
    double load = 0;
    for (size_t t = 0; t < plan->options.run.table_count; t++)
        load += (double)plan->tables[t].distinct_ids * row_load(point, t);
    return load;
}

/* The rows of a table that the workload has not named. */
struct unseen {
    double load, misses, row_misses;
};

static int busiest_first(const void *a, const void *b)
{
    double first = ((const struct unseen *)a)->row_misses,
           second = ((const struct unseen *)b)->row_misses;
    return (first < second) - (first > second);
}

/* Returns the share of the misses that the caches' unused room is sure to save. The worst case is
 * that a table's misses fall evenly on its unseen rows. A policy may then cache an equal share of
 * each table, or the busiest rows first, which saves less if those are the widest. */
static double saved_share(const struct plan *plan, const struct point *point, double room)
{
    if (room <= 0) return 0;
    struct unseen *tables = cli_allocate(plan->options.run.table_count, sizeof *tables);
    size_t count = 0;
    double all_misses = 0, misses = 0, load = 0, saved = 0;
    for (size_t t = 0; t < plan->options.run.table_count; t++) {
        const struct plan_table *table = &plan->tables[t];
        /* The small addition keeps the share defined when nothing missed. */
        double own = point->tables[t].halves[1].misses + 1e-9;
        double rows = (double)(table->rows - table->distinct_ids) + 1;
        all_misses += own;
        /* There is no end to the new ids of a table whose size is not known. */
        if ((double)plan_given_rows(plan, t) < 0.99 * (double)table->distinct_ids) continue;
        tables[count] = (struct unseen){rows * row_load(point, t), own, own / rows};
        misses += own;
        load += tables[count++].load;
    }
    bool fits = load <= room;
    double evenly = fits ? misses : misses * room / load;
    qsort(tables, count, sizeof *tables, busiest_first);
    for (size_t t = 0; t < count && room > 0; room -= tables[t++].load)
        saved += tables[t].misses * fmin(room / tables[t].load, 1);
    free(tables);
    return (fits ? misses : fmin(saved, evenly)) / all_misses;
}

/* Returns how often the workload would have to double for the policy to settle. */
static double doublings_left(const struct plan *plan, const struct point *point, double load)
{
    double cached_rows = (double)plan->distinct_ids / load;
    double lengthening =
        fmax(SETTLED_IDS * cached_rows / (double)plan->sample.total.ids,
             SETTLED_MISSES * cached_rows / fmax(stretch_of(plan, point, 0, 1).misses, 1));
    return fmin(fmax(log2(lengthening), 0), MAX_DOUBLINGS);
}

static void bound_hit_rate(const struct plan *plan, struct point *point)
{
    double warm = point->warm_hit_rate, low = warm, high = warm;
    for (int i = 0; i < STRETCHES; i++) {
        double hit_rate =
            hit_rate_of(stretch_of(plan, point, 1.0 * i / STRETCHES, (i + 1.0) / STRETCHES));
        if (i >= STRETCHES / 2) low = fmin(low, hit_rate); /* The first half warms the caches. */
        high = fmax(high, hit_rate);
    }
    /* So few stretches are unlikely to include the worst that there will be. */
    low -= (warm - low) / 2;
    double load = seen_load(plan, point);
    double doublings = doublings_left(plan, point, load);
    /* Without writes, this policy cannot tell hot rows from cold. Once it evicts, it may have to
     * read each row again as often as it did from cold caches. */
    if (point->policy == EMBTIER_POLICY_TIMESTAMP && !plan->options.run.trains && doublings > 0)
        low = fmin(low, point->hit_rate);

    double draws = stretch_of(plan, point, 0.5, 1).uses / (double)point->one_in;
    double chance = 2 * sqrt(warm * (1 - warm) / draws);
    double error = chance + SIMULATION_ERROR * warm * (1 - warm);
    low = 1 - fmin(1 - low + error, 1) * (1 - saved_share(plan, point, 1 - load));
    /* A cache with room left may gain in proportion to it, because the ids that come later are no
     * more popular than those that came last. A gain of a few hits may have gone unseen. */
    double gain = fabs(warm - hit_rate_of(stretch_of(plan, point, 0.25, 0.5))) + chance + 3 / draws;
    high += error + gain * doublings * fmax(1 / load, 1);

    point->steady[OUTLOOK_LOW].hit_rate = low;
    point->steady[OUTLOOK_SEEN].hit_rate = fmax(warm, low);
    point->steady[OUTLOOK_HIGH].hit_rate = fmin(fmax(high, low), 1);
}

double point_ids_per_s_at(const struct plan *plan, const struct point *point, double hit_rate)
{
    /* The forecast writes to its point, so it gets a copy whose second half has that hit rate. */
    struct point copy = *point;
    size_t table_count = plan->options.run.table_count;
    copy.tables = cli_allocate(table_count, sizeof *copy.tables);
    memcpy(copy.tables, point->tables, table_count * sizeof *copy.tables);
    for (size_t i = plan->sample.interval_count / 2; i < plan->sample.interval_count; i++) {
        struct traffic *traffic = &copy.traffic[i];
        double uses = (double)plan->sample.intervals[i].uses, misses = (1 - hit_rate) * uses;
        traffic->past_dram = fmin(traffic->past_dram - traffic->misses + misses, uses);
        traffic->past_gpu = fmax(traffic->past_gpu, traffic->past_dram);
        /* Once the caches are full, each row that training reads evicts a changed one. */
        if (plan->options.run.trains) traffic->rows_written = misses + traffic->second_reads;
        traffic->misses = misses;
    }
    point_forecast(plan, &copy);
    free(copy.tables);
    return copy.warm_ids_per_s;
}

void point_settle(const struct plan *plan, struct point *point)
{
    bound_hit_rate(plan, point);
    struct steady *steady = point->steady;
    for (enum outlook outlook = 0; outlook < OUTLOOK_COUNT; outlook++)
        steady[outlook].ids_per_s = point_ids_per_s_at(plan, point, steady[outlook].hit_rate);
    /* Adjacent rows share a read, so more misses are not always slower. */
    steady[OUTLOOK_SEEN].ids_per_s = fmax(steady[OUTLOOK_SEEN].ids_per_s, point->warm_ids_per_s);
    steady[OUTLOOK_LOW].ids_per_s =
        fmin(steady[OUTLOOK_LOW].ids_per_s, steady[OUTLOOK_SEEN].ids_per_s);
    steady[OUTLOOK_HIGH].ids_per_s =
        fmax(steady[OUTLOOK_HIGH].ids_per_s, steady[OUTLOOK_SEEN].ids_per_s);
}

double plan_last_first_rate(const struct plan *plan)
{
    return first_rate_of(stretch_of(plan, NULL, 0.9, 1));
}

uint64_t plan_wanted_ids(const struct plan *plan)
{
    if (plan_last_first_rate(plan) < SHORT_FIRST_RATE) return 0;
    /* A large cache's range is about as wide as the share of lookups that are an id's first. That
     * share is taken to fall with each doubling as it did with the last one or two. Chance adds to
     * the range too, and halving that takes four times the ids. */
    double late = first_rate_of(stretch_of(plan, NULL, 0.5, 1));
    double halvings = fmax(log2(first_rate_of(stretch_of(plan, NULL, 0.25, 0.5)) / late),
                           log2(first_rate_of(stretch_of(plan, NULL, 0.125, 0.25)) / late) / 2);
    double lengthening = halvings > 0 ? fmin(exp2(1 / halvings), MAX_LENGTHENING) : MAX_LENGTHENING;
    /* It falls sooner if the tables run out of new rows. */
    if (plan->table_rows > plan->distinct_ids)
        lengthening = fmin(lengthening,
                           2 * (double)plan->table_rows / (late * (double)plan->sample.total.uses));
    return plan->sample.total.ids * (uint64_t)ceil(fmax(lengthening, 4));
}
