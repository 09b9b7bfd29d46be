/* A bounded-memory sample of a workload. It holds exact totals, and each batch's distinct ids for
 * one in every one_in keys, chosen by hash. All tables are sampled at that rate, because they
 * share one cache. */
#ifndef EMBTIER_PLANNER_SAMPLE_H
#define EMBTIER_PLANNER_SAMPLE_H

#include "tools/workload/key_set.h"

enum { MAX_SAMPLE_USES = 1 << 24, MAX_INTERVALS = 256, GAP_CLASSES = 64 };

/* A use is one key in one batch, however often the key repeats there. */
struct use {
    uint64_t hash; /* Within a table, a bijection of the key. */
    uint64_t batch : 47, table : 16, is_first : 1;
};

/* A range of consecutive batches. All intervals except the last have the same length. */
struct interval {
    uint64_t batches, ids;
    uint64_t uses;     /* Each batch's distinct ids, summed. */
    double first_uses; /* Uses of keys never seen before, estimated from the sample. */
};

/* A group reuse is a large group of a batch's ids that were last used together, as when a scan or
 * an epoch repeats. Training wrote their rows adjacently, so they need fewer reads. */
struct group_reuses {
    double count, uses;
};

/* One table's part of the intervals. */
struct table_sample {
    struct interval intervals[MAX_INTERVALS], total; /* These count the batches that name it. */
    uint64_t last_batch_end;                         /* The last such batch, plus one. */
    /* A sample says little about a few keys. So a table keeps all its keys here while they fit,
     * and counts its first uses exactly. */
    struct key_set seen;
    bool is_exact;
};

struct sample {
    struct table_sample *tables;
    size_t table_count, exact_keys;
    uint64_t batch_ids, one_in;
    struct use *uses; /* In the order of the workload. */
    size_t use_count;
    struct interval intervals[MAX_INTERVALS], total;
    struct group_reuses group_reuses[MAX_INTERVALS]
                                    /* The second index is the log2 of the number of batches since
                                     * the group's last use. */
                                    [GAP_CLASSES];
    size_t interval_count;
    uint64_t interval_batches;
    uint64_t largest_batch_uses;
    struct key_set batch; /* The distinct keys of the current batch. */
    uint64_t batch_filled;
};

/* sample_init and sample_finish return false if memory runs out. Free the sample either way. */
bool sample_init(struct sample *sample, uint64_t batch_ids, size_t table_count);
void sample_add(struct sample *sample, size_t table, int64_t key);
bool sample_finish(struct sample *sample);
/* Frees the uses. The totals and intervals remain valid, and the caller frees tables. */
void sample_free(struct sample *sample);

/* Corrects a count of misses, scaled up from a sample, for the difference between the sampled and
 * the true uses. */
double sample_correct(double misses, double sampled_uses, double uses);

/* Returns the largest hash that a sample of one in one_in keys includes. */
static inline uint64_t sample_limit(uint64_t one_in)
{
    return UINT64_MAX / one_in;
}

#endif
