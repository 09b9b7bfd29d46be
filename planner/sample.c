/* Spatial sampling by key hash. A full sample drops its largest hashes, so it always equals the
 * sample that a lower rate would have taken from the start. */
#include "sample.h"

#include "tools/workload/workload.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

/* The most keys that are counted exactly, in one table and in all. */
enum { MAX_EXACT_KEYS = 1 << 15, ALL_EXACT_KEYS = 1 << 20 };

bool sample_init(struct sample *sample, uint64_t batch_ids, size_t table_count)
{
    *sample = (struct sample){.tables = cli_allocate(table_count, sizeof *sample->tables),
                              .table_count = table_count,
                              .exact_keys = MIN(MAX_EXACT_KEYS, ALL_EXACT_KEYS / table_count),
                              .batch_ids = batch_ids,
                              .one_in = 1,
                              .interval_batches = 1,
                              .uses = malloc(MAX_SAMPLE_USES * sizeof *sample->uses)};
    for (struct table_sample *table = sample->tables; table < sample->tables + table_count; table++)
        table->is_exact = key_set_init(&table->seen, sample->exact_keys);
    return key_set_init(&sample->batch, batch_ids) && sample->uses;
}

void sample_free(struct sample *sample)
{
    for (size_t t = 0; t < sample->table_count; t++) {
        key_set_free(&sample->tables[t].seen);
        sample->tables[t].seen = (struct key_set){0};
    }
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
    sum->first_uses += part.first_uses;
}

static void join_pairs(struct interval *intervals)
{
    for (size_t i = 0; i < MAX_INTERVALS; i++) {
        struct interval half = intervals[i];
        intervals[i] = (struct interval){0};
        add_to(&intervals[i / 2], half);
    }
}

static void begin_batch(struct sample *sample)
{
    if (sample->total.batches == MAX_INTERVALS * sample->interval_batches) {
        join_pairs(sample->intervals);
        for (size_t t = 0; t < sample->table_count; t++) join_pairs(sample->tables[t].intervals);
        sample->interval_batches *= 2;
    }
    sample->interval_count = sample->total.batches / sample->interval_batches + 1;
}

static void end_batch(struct sample *sample)
{
    struct interval batch = {
        .batches = 1, .ids = sample->batch_filled, .uses = sample->batch.count};
    add_to(&sample->intervals[sample->interval_count - 1], batch);
    add_to(&sample->total, batch);
    sample->largest_batch_uses = MAX(sample->largest_batch_uses, batch.uses);
    sample->batch_filled = 0;
    key_set_clear(&sample->batch);
}

void sample_add(struct sample *sample, size_t table, int64_t key)
{
    if (sample->batch_filled == 0) begin_batch(sample);
    struct table_sample *own = &sample->tables[table];
    struct interval *interval = &own->intervals[sample->interval_count - 1];
    key = workload_mix(key, table);
    interval->ids++;
    if (own->last_batch_end <= sample->total.batches) {
        own->last_batch_end = sample->total.batches + 1;
        interval->batches++;
    }
    if (key_set_add(&sample->batch, key)) {
        interval->uses++;
        own->is_exact &= own->seen.count < sample->exact_keys;
        if (own->is_exact) interval->first_uses += key_set_add(&own->seen, key);
        uint64_t hash = (uint64_t)zipf_key((uint64_t)key);
        while (sample->use_count == MAX_SAMPLE_USES) thin(sample);
        sample->uses[sample->use_count] = (struct use){hash, sample->total.batches, table, false};
        /* This is the test hash <= sample_limit(one_in), without a division. */
        sample->use_count += !__builtin_mul_overflow(hash, sample->one_in, &hash);
    }
    if (++sample->batch_filled == sample->batch_ids) end_batch(sample);
}

/* The difference comes mostly from whether the few hottest keys were sampled. They hit unless
 * nearly everything misses, so little of it is attributed to misses. */
double sample_correct(double misses, double sampled_uses, double uses)
{
    if (sampled_uses <= 0) return 0;
    return fmax(fmin(misses + pow(misses / sampled_uses, 4) * (uses - sampled_uses), uses), 0);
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

/* Marks first uses and counts group reuses with a hash table, which holds the index of each key's
 * latest use plus one. */
static bool mark_first_uses_and_reuses(struct sample *sample)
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
        }
        use->is_first = !places[slot];
        places[slot] = (uint32_t)i + 1;
    }
    free(places);
    return true;
}

/* Estimates the first uses of the tables that outgrew their exact count. */
static void count_first_uses(struct sample *sample)
{
    struct sampled {
        double uses, first_uses;
    } *sampled = cli_allocate(sample->table_count, sizeof *sampled);
    const struct use *use = sample->uses, *end = use + sample->use_count;
    for (size_t i = 0; i < sample->interval_count; i++) {
        for (; use < end && use->batch < (i + 1) * sample->interval_batches; use++) {
            sampled[use->table].uses += (double)sample->one_in;
            sampled[use->table].first_uses += (double)(use->is_first * sample->one_in);
        }
        for (size_t t = 0; t < sample->table_count; t++) {
            struct table_sample *table = &sample->tables[t];
            struct interval *interval = &table->intervals[i];
            if (!table->is_exact)
                interval->first_uses =
                    sample_correct(sampled[t].first_uses, sampled[t].uses, (double)interval->uses);
            sampled[t] = (struct sampled){0};
            add_to(&table->total, *interval);
            sample->intervals[i].first_uses += interval->first_uses;
        }
        sample->total.first_uses += sample->intervals[i].first_uses;
    }
    free(sampled);
}

bool sample_finish(struct sample *sample)
{
    if (sample->batch_filled) end_batch(sample);
    if (!mark_first_uses_and_reuses(sample)) return false;
    count_first_uses(sample);
    sample->total.first_uses = MAX(sample->total.first_uses, 1);
    return true;
}
