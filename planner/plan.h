/* The capacity planner behind tierbench plan. It owns the sample of the workload, the machine's
 * profile, and the points: the candidate configurations of tier sizes and policy.
 *
 * It runs in stages. intake.c samples the workload. replay.c simulates each point's caches on the
 * sample, and forecast.c turns the simulated traffic into throughput and cost. steady.c extends
 * those to a long run, and purchase.c prices the machines. advice.c picks a point, and explain.c
 * says why.
 *
 * A function that returns an int returns CLI_OK, or CLI_FAILED after printing the reason. */
#ifndef EMBTIER_PLANNER_PLAN_H
#define EMBTIER_PLANNER_PLAN_H

#include "profile.h"
#include "sample.h"
#include "sentence.h"
#include "tools/workload/workload.h"

enum { MAX_LIST_SIZES = 64, MAX_SIZES = 256, MAX_WARNINGS = 8 };
enum { MAX_DEFAULT_SIZES = 10 };

#define MAX_HOST_BYTES (4000 * GIB)

struct size_list {
    uint64_t bytes[MAX_LIST_SIZES];
    size_t count;
};

static inline bool has_tier(const struct size_list *sizes)
{
    return sizes->count > 1 || sizes->bytes[0] > 0;
}

struct plan_options {
    struct run_options run;
    struct size_list gpu, dram, pmem; /* If dram is empty, the planner picks the sizes. */
    embtier_policy first_policy;
    size_t policy_count;
    double target_hit_rate;    /* 0 if not given. */
    uint64_t target_ids_per_s; /* 0 if not given. */
    uint64_t table_rows;       /* The value of --table-rows, or 0. */
    double commit_interval_s;
    const char *profile_path, *prices, *currency, *html_path;
    bool serves, verifies;
};

/* A point's simulated cache traffic in one interval, scaled from the sample up to all keys. A
 * lookup's distinct ids try the GPU, then DRAM, then PMEM; past_gpu and past_dram count those that
 * missed so far. */
struct traffic {
    double past_gpu, past_dram, misses;
    /* Rows that an apply had to read again, because they were evicted after the lookup. */
    double second_reads;
    double rows_written, promotions;
};

static inline void traffic_add(struct traffic *sum, const struct traffic *part)
{
    sum->past_gpu += part->past_gpu;
    sum->past_dram += part->past_dram;
    sum->misses += part->misses;
    sum->second_reads += part->second_reads;
    sum->rows_written += part->rows_written;
    sum->promotions += part->promotions;
}

/* The predictions for one table at one point. */
struct point_table {
    embtier_sizing sizing;    /* As if the table had the store to itself. */
    struct traffic halves[2]; /* Its traffic in each half of the intervals. */
    double hit_rate, warm_hit_rate, first_miss_rate;
    uint64_t index_bytes, disk_bytes;
};

/* The steady state is known only within a range. OUTLOOK_SEEN lies between its ends: it is what the
 * workload's second half showed, unless the low end is higher. */
enum outlook { OUTLOOK_LOW, OUTLOOK_SEEN, OUTLOOK_HIGH, OUTLOOK_COUNT };

/* A point's steady state under one outlook. */
struct steady {
    double hit_rate, ids_per_s; /* Of one machine. */
    uint64_t machines;          /* The replicas that serve the target rate, or else 1. */
    double price;               /* Of all machines, with their base price. */
};

/* One candidate configuration, with its predictions. */
struct point {
    uint64_t gpu_bytes, dram_bytes, pmem_bytes;
    embtier_policy policy;
    /* replay.c fills in these fields. */
    embtier_sizing sizing;      /* Of all tables together. */
    struct point_table *tables; /* One for each table. The plan owns them. */
    uint64_t one_in;
    struct traffic traffic[MAX_INTERVALS]; /* Of all tables together. */
    double worst_batch_rows; /* The most rows that one batch reads in the second half. */
    /* forecast.c fills in the remaining fields. Hit rates are shares of each batch's distinct ids,
     * and "warm" means the second half of the workload. */
    double hit_rate, warm_hit_rate, gpu_hit_rate, dram_hit_rate, pmem_hit_rate, first_miss_rate;
    double ids_per_s, warm_ids_per_s;
    double ssd_reads, mean_batch_rows, mean_batch_reads, worst_batch_reads;
    uint64_t ram_bytes, index_bytes, disk_bytes, drive_bytes;
    double written_bytes_per_day, cost;
    /* steady.c and purchase.c add these. drive_bytes and cost then include the room for a publish.
     */
    struct steady steady[OUTLOOK_COUNT];
    uint64_t publish_ram_bytes, publish_disk_bytes;
};

/* The machines that would hold every row in Redis. */
struct redis_purchase {
    uint64_t machines, ram_bytes;
    double price;
};

/* What the workload shows of one table. options.run.tables has its description. */
struct plan_table {
    uint64_t ids, distinct_ids;
    uint64_t rows; /* The rows that were given, or else the distinct ids. */
};

struct plan {
    struct plan_options options;
    struct profile profile;
    struct sample sample;
    struct plan_table *tables;         /* There are options.run.table_count. */
    uint64_t distinct_ids, table_rows; /* Of all tables together. */
    struct point_table **point_tables; /* The arrays that points refer to. */
    size_t point_table_count;
    struct point *points; /* size_count points for each policy in turn. */
    size_t size_count;
    double goal_hit_rate, goal_seen_hit_rate; /* The second is 0 if a target was given. */
    uint64_t wanted_ids; /* The length that would halve a short workload's ranges, or else 0. */
    bool has_best;
    enum outlook outlook; /* The lowest outlook under which best reaches the goal. */
    /* If the workload is short, least is the choice under the high outlook. Otherwise it is best.
     */
    struct point best, least;
    double least_price;
    struct redis_purchase redis;
    struct sentence advice; /* Explains the recommendation, or why there is none. */
    struct warning {
        const char *kind;
        char message[SENTENCE_BYTES];
    } warnings[MAX_WARNINGS];
    size_t warning_count;
    json_t *measured; /* What tierbench run reports at the best point, or NULL. */
};

static inline size_t plan_point_count(const struct plan *plan)
{
    return plan->size_count * plan->options.policy_count;
}

static inline size_t plan_dram_count(const struct plan *plan)
{
    return plan->size_count / plan->options.gpu.count / plan->options.pmem.count;
}

int plan_main(int argc, char **argv);
void plan_warn(struct plan *plan, const char *kind, const char *format, ...) CLI_PRINTF(3);
bool plan_has_warning(const struct plan *plan, const char *kind);

/* Fills zeroed options from the command line. Exits after --help, and on a usage error. */
void plan_parse_flags(struct plan_options *options, int argc, char **argv);
/* Exits with a usage error if a default price, which is in dollars, would pass for another
 * currency. */
void plan_check_currency(const struct plan *plan);

/* Samples the workload, and warns if it is misleading. A trace's ids are also added to workload. */
int plan_sample_workload(struct plan *plan, struct workload *workload);

/* Simulates and forecasts points whose sizes and policies are set, on several threads. */
int plan_evaluate(struct plan *plan, struct point *points, size_t count);
/* Returns the DRAM needed to cache the workload's distinct ids, or with whole set, all rows of
 * the tables. Returns UINT64_MAX if no store could. */
uint64_t plan_dram_for_all(const struct plan *plan, bool whole);
/* Returns the capacity in rows of the point's smallest cache. */
uint64_t point_fewest_rows(const struct point *point);

/* Predicts throughput, memory, wear and cost from the point's traffic. */
void point_forecast(const struct plan *plan, struct point *point);
/* Returns the throughput that the SSD wear is computed for. */
double point_wear_ids_per_s(const struct plan *plan, const struct point *point);

/* Fills in the hit rate and throughput of a forecast point's steady state. */
void point_settle(const struct plan *plan, struct point *point);
/* Returns the engine's throughput at a point, if it had that hit rate. */
double point_ids_per_s_at(const struct plan *plan, const struct point *point, double hit_rate);
/* Returns the rows that a table was said to have, or 0. */
uint64_t plan_given_rows(const struct plan *plan, size_t table);
/* Returns the share of the last tenth of the lookups that are an id's first. */
double plan_last_first_rate(const struct plan *plan);
/* Returns the value for plan->wanted_ids. */
uint64_t plan_wanted_ids(const struct plan *plan);

/* Completes a settled point's steady state with its machines and their price. */
void point_price(const struct plan *plan, struct point *point);
/* Returns the throughput of a machine whose engine does ids_per_s. A server adds its network. */
double point_host_ids_per_s(const struct plan *plan, const struct point *point, double ids_per_s);
struct redis_purchase plan_price_redis(const struct plan *plan);

/* plan_list_points creates the points. plan_advise evaluates them, and picks the best. */
void plan_list_points(struct plan *plan);
int plan_advise(struct plan *plan);
bool point_reaches(const struct plan *plan, const struct point *point, enum outlook outlook);
/* Returns the highest hit rate and the highest throughput among the points. */
struct steady plan_utmost(const struct plan *plan, enum outlook outlook);
/* Writes the advice, and the warnings that depend on the points. */
void plan_explain(struct plan *plan);

/* Runs tierbench run at the best point. A trace's ids must be in the workload's spool. */
int plan_verify(struct plan *plan, struct workload *workload);

#endif
