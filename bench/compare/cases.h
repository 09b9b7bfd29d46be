/* The cases of tierbench compare. A case has one run per thread count. A run has several rounds, in
 * each of which embtier and the peer take a timed turn on the same ids. */
#ifndef EMBTIER_BENCH_COMPARE_CASES_H
#define EMBTIER_BENCH_COMPARE_CASES_H

#include "harness.h"

enum { MAX_RUNS = 8, MAX_ROUNDS = 1000 };

/* One side's measurements in a run. */
struct side_result {
    double rates[MAX_ROUNDS]; /* Throughput per round: ids/s, or reads/s for cold-limit. */
    double seconds;           /* The total time of the side's turns. */
    double background_s;      /* The share of seconds spent waiting for background work. */
    uint64_t ram_bytes;
    uint64_t compactions; /* Compactions that finished during the side's turns. */
};

/* A case at one thread count. */
struct run {
    uint32_t threads;
    struct side_result ours, peer;
    uint64_t ids, reads, rows_read; /* embtier's totals over its turns. */
    char peer_setting[64];
};

struct schedule {
    size_t rounds;
    size_t batches; /* Batches in one turn. */
    bool alone;
    size_t run_count;
    struct run runs[MAX_RUNS];
};

/* Each case fills in the schedule's runs, unless the harness fails. */
void case_hot(struct harness *harness, struct schedule *schedule);
void case_serve(struct harness *harness, struct schedule *schedule);
void case_cold(struct harness *harness, struct schedule *schedule);
void case_cold_limit(struct harness *harness, struct schedule *schedule);
void case_cold_mmap(struct harness *harness, struct schedule *schedule);
void case_load(struct harness *harness, struct schedule *schedule);

#endif
