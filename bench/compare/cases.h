/* How each case of tierbench compare is set up and timed. */
#ifndef EMBTIER_BENCH_COMPARE_CASES_H
#define EMBTIER_BENCH_COMPARE_CASES_H

#include "harness.h"

enum { MAX_RUNS = 8, MAX_ROUNDS = 1000 };

/* One side's part in a run. */
struct side_result {
    double rates[MAX_ROUNDS]; /* A second: ids, or for cold-limit, read requests. */
    double seconds;           /* Of all its turns. */
    double background_s;      /* The part of those spent waiting for its background work. */
    uint64_t ram_bytes;
    uint64_t compactions; /* During its turns. */
};

/* A case at one thread count. */
struct run {
    uint32_t threads;
    struct side_result ours, peer;
    uint64_t ids, reads, rows_read; /* embtier's, in all its turns. */
    char peer_setting[64];
};

struct schedule {
    size_t rounds;
    size_t batches; /* In a turn. */
    bool alone;
    size_t run_count;
    struct run runs[MAX_RUNS];
};

/* Each fills in the plan's runs, unless the match fails. */
void case_hot(struct harness *harness, struct schedule *schedule);
void case_serve(struct harness *harness, struct schedule *schedule);
void case_cold(struct harness *harness, struct schedule *schedule);
void case_cold_limit(struct harness *harness, struct schedule *schedule);
void case_load(struct harness *harness, struct schedule *schedule);

#endif
