/* Spatial sampling by key hash. A full sample drops its largest hashes, so it always equals the
 * sample that a lower rate would have taken from the start. */
#include "sample.h"

#include "tools/workload/zipf.h"

#include <stdlib.h>
#include <sys/param.h>

bool sample_init(struct sample *sample, uint64_t batch_ids)
{
    *sample = (struct sample){.batch_ids = batch_ids,
                              .one_in = 1,
                              .interval_batches = 1,
                              .uses = malloc(MAX_SAMPLE_USES * sizeof *sample->uses)};
    return key_set_init(&sample->batch, batch_ids) && sample->uses;
}

void sample_free(struct sample *sample)
{
    key_set_free(&sample->batch);
    free(sample->uses);
    sample->batch = (struct key_set){0};
    sample->uses = NULL;
}

static void thin(struct sample *sample)
{
    sample->one_in += sample->one_in / 4 + 1;
    uint64_t limit = sample_limit(sample->one_in);
    size_t kept = 0;
    for (size_t i = 0; i < sample->use_count; i++) {
        sample->uses[kept] = sample->uses[i];
        kept += sample->uses[i].hash <= limit;
    }
    sample->use_count = kept;
}

static void add_to(struct interval *sum, struct interval part)
{
    sum->batches += part.batches;
    sum->ids += part.ids;
    sum->uses += part.uses;
}

static void end_batch(struct sample *sample)
{
    if (sample->total.batches == MAX_INTERVALS * sample->interval_batches) {
        for (size_t i = 0; i < MAX_INTERVALS; i++) {
            struct interval half = sample->intervals[i];
            sample->intervals[i] = (struct interval){0};
            add_to(&sample->intervals[i / 2], half);
        }
        sample->interval_batches *= 2;
    }
    struct interval batch = {
        .batches = 1, .ids = sample->batch_filled, .uses = sample->batch.count};
    sample->interval_count = sample->total.batches / sample->interval_batches + 1;
    add_to(&sample->intervals[sample->interval_count - 1], batch);
    add_to(&sample->total, batch);
    sample->largest_batch_uses = MAX(sample->largest_batch_uses, batch.uses);
    sample->batch_filled = 0;
    key_set_clear(&sample->batch);
}

void sample_add(struct sample *sample, int64_t key)
{
    if (key_set_add(&sample->batch, key)) {
        uint64_t hash = (uint64_t)zipf_key((uint64_t)key);
        while (sample->use_count == MAX_SAMPLE_USES) thin(sample);
        sample->uses[sample->use_count] = (struct use){hash, sample->total.batches};
        /* This is the test hash <= sample_limit(one_in), without a division. */
        sample->use_count += !__builtin_mul_overflow(hash, sample->one_in, &hash);
    }
    if (++sample->batch_filled == sample->batch_ids) end_batch(sample);
}

struct group {
    uint64_t batch, last_batch, uses;
};

static void count_reuse(struct sample *sample, struct group *group, uint64_t batch,
                        uint64_t last_batch, uint64_t min_group_uses)
{
    if (group->batch != batch || group->last_batch != last_batch)
        *group = (struct group){batch, last_batch, 0};
    if (++group->uses < min_group_uses) return;
    struct group_reuses *group_reuses =
        &sample->group_reuses[batch / sample->interval_batches]
                             [63 - __builtin_clzll(batch - last_batch)];
    group_reuses->count += group->uses == min_group_uses;
    group_reuses->uses +=
        (double)(sample->one_in * (group->uses == min_group_uses ? min_group_uses : 1));
}

/* Counts first uses and group reuses with a hash table, which holds the index of each key's latest
 * use plus one. */
static bool count_first_uses_and_reuses(struct sample *sample)
{
    enum { AHEAD = 16, GROUPS = 1024, MAX_GROUPS_IN_BATCH = 32, MIN_GROUP_USES = 4 };
    struct group groups[GROUPS] = {0};
    uint64_t min_group_uses =
        MAX(sample->largest_batch_uses / sample->one_in / MAX_GROUPS_IN_BATCH, MIN_GROUP_USES);
    size_t mask = 1;
    while (mask < sample->use_count + sample->use_count / 2) mask = 2 * mask + 1;
    uint32_t *places = calloc(mask + 1, sizeof *places);
    if (!places) return false;
    for (size_t i = 0; i < sample->use_count; i++) {
        struct use *use = &sample->uses[i];
        if (i + AHEAD < sample->use_count) __builtin_prefetch(&places[use[AHEAD].hash & mask]);
        size_t slot = use->hash & mask;
        while (places[slot] && sample->uses[places[slot] - 1].hash != use->hash)
            slot = (slot + 1) & mask;
        if (places[slot]) {
            uint64_t last_batch = sample->uses[places[slot] - 1].batch;
            count_reuse(sample, &groups[last_batch % GROUPS], use->batch, last_batch,
                        min_group_uses);
        } else {
            sample->intervals[use->batch / sample->interval_batches].first_uses +=
                (double)sample->one_in;
        }
        places[slot] = (uint32_t)i + 1;
    }
    free(places);
    return true;
}

bool sample_finish(struct sample *sample)
{
    if (sample->batch_filled) end_batch(sample);
    if (!count_first_uses_and_reuses(sample)) return false;
    for (struct interval *interval = sample->intervals;
         interval < sample->intervals + sample->interval_count; interval++)
        sample->total.first_uses += interval->first_uses;
    sample->total.first_uses = MIN(MAX(sample->total.first_uses, 1), (double)sample->total.uses);
    return true;
}
