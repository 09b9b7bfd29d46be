/* tierbench plan: from a workload to the sizes to buy. Calls that give an int give CLI_OK, or
 * CLI_FAILED after saying why. */
#ifndef EMBTIER_PLANNER_PLAN_H
#define EMBTIER_PLANNER_PLAN_H

#include "profile.h"
#include "sample.h"
#include "tools/workload/run_options.h"

enum { MAX_LIST_SIZES = 64, MAX_SIZES = 256, MAX_WARNINGS = 8 };
enum { MAX_DEFAULT_SIZES = 10, SENTENCE_BYTES = 1024 };

struct size_list {
    uint64_t bytes[MAX_LIST_SIZES];
    size_t count;
};

struct plan_options {
    struct run_options run;
    struct size_list gpu, dram, pmem; /* No DRAM sizes means that plan picks them. */
    embtier_policy first_policy;
    size_t policy_count;
    double target_hit_rate;    /* Or 0. */
    uint64_t target_ids_per_s; /* Or 0. */
    uint64_t table_rows;       /* Or 0 for those of the workload. */
    double commit_interval_s;
    const char *profile_path, *prices, *html_path;
    bool verifies;
};

/* What a candidate's caches do with a stretch of batches, scaled up to all keys. A lookup's
 * distinct ids pass the GPU, then DRAM, then PMEM. */
struct traffic {
    double past_gpu, past_dram, misses;
    double second_reads; /* By applies, of rows that the cache could not keep since the lookup. */
    double rows_written, promotions;
};

/* One candidate. */
struct point {
    uint64_t gpu_bytes, dram_bytes, pmem_bytes;
    embtier_policy policy;
    /* From the replay: */
    embtier_sizing sizing;
    uint64_t one_in;
    struct traffic traffic[MAX_INTERVALS];
    double worst_batch_rows; /* That one batch of the second half reads. */
    /* From the forecast. Rates are shares of each batch's distinct ids, and warm is the second
     * half. */
    double hit_rate, warm_hit_rate, gpu_hit_rate, dram_hit_rate, pmem_hit_rate, first_miss_rate;
    double ids_per_s, warm_ids_per_s, ssd_time_share;
    double ssd_reads, mean_batch_rows, mean_batch_reads, worst_batch_reads;
    uint64_t ram_bytes, drive_bytes;
    double written_bytes_per_day, cost;
};

struct plan {
    struct plan_options options;
    struct profile profile;
    struct sample sample;
    uint64_t distinct_ids, table_rows;
    struct point *points; /* For each policy, each size. */
    size_t size_count;
    bool has_best;
    struct point best;
    char advice[SENTENCE_BYTES]; /* Why that is the best, or why none is. */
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

/* flags.c: fill zeroed options. Exits after --help, and on a usage error. */
void plan_parse_flags(struct plan_options *options, int argc, char **argv);

/* intake.c: sample the workload, and warn if it misleads. A trace's keys also go to spool, as
 * int64, unless that is NULL. */
int plan_sample_workload(struct plan *plan, FILE *spool);

/* replay.c: given their sizes and policies, fill in the rest of the points. */
int plan_evaluate(const struct plan *plan, struct point *points, size_t count);
embtier_store_options point_store_options(const struct plan *plan, const struct point *point);
/* Those of its smallest cache. */
uint64_t point_fewest_rows(const struct point *point);

/* forecast.c: from traffic to speed, memory, wear and cost. */
void point_forecast(const struct plan *plan, struct point *point);
/* The rate that its wear is for. */
double point_wear_ids_per_s(const struct plan *plan, const struct point *point);

/* advice.c */
void plan_list_points(struct plan *plan);
int plan_advise(struct plan *plan);

/* verify.c: a file for the keys of a trace, and tierbench run at the best point. */
FILE *verify_open_spool(const struct plan *plan);
int plan_verify(struct plan *plan, FILE *spool);

#endif
