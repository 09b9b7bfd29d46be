/* What one pass over a workload keeps, in bounded memory: each batch's distinct ids, for the keys
 * of one in so many hashes; and exact totals. */
#ifndef EMBTIER_PLANNER_SAMPLE_H
#define EMBTIER_PLANNER_SAMPLE_H

#include "tools/workload/key_set.h"

enum { MAX_SAMPLE_USES = 1 << 24, MAX_INTERVALS = 256, GAP_CLASSES = 64 };

/* One key in one batch. */
struct use {
    uint64_t hash; /* A bijection of the key. */
    uint64_t batch;
};

/* A run of batches. All but the last have the same number. */
struct interval {
    uint64_t batches, ids;
    uint64_t uses;     /* Each batch's distinct ids, summed. */
    double first_uses; /* Estimated from the sample. */
};

/* An echo is a large group of a batch's ids that were last used together, as when a scan or an
 * epoch comes round again. Training has then written their rows side by side. */
struct group_reuses {
    double count, uses;
};

struct sample {
    uint64_t batch_ids, one_in;
    struct use *uses; /* In the order of the workload. */
    size_t use_count;
    struct interval intervals[MAX_INTERVALS], total;
    struct group_reuses group_reuses[MAX_INTERVALS]
                                    [GAP_CLASSES]; /* By log2 of the batches in between. */
    size_t interval_count;
    uint64_t interval_batches;
    uint64_t largest_batch_uses;
    struct key_set batch; /* The one that is being added to. */
    uint64_t batch_filled;
};

/* Free the sample even if this fails. It and sample_finish give false if memory is short. */
bool sample_init(struct sample *sample, uint64_t batch_ids);
void sample_add(struct sample *sample, int64_t key);
bool sample_finish(struct sample *sample);
/* The totals stay. */
void sample_free(struct sample *sample);

/* The largest hash in a sample of one in so many. */
static inline uint64_t sample_limit(uint64_t one_in)
{
    return UINT64_MAX / one_in;
}

#endif
