/* Applies: an optimizer step on each table of a call, and the counting that admit_after asks for.
 *
 * The counts are the rows of a hidden table, so they spill, commit and travel as rows do. They are
 * written in the same round as the table's own. */
#include <inttypes.h>

#include "engine/access/gradients.h"
#include "engine/access/write.h"

struct apply {
    struct write write;
    const struct table_gradients *gradients; /* NULL for a table of counts, which takes no step. */
    struct step step;
    bool bounded;
    bool gentle[MAX_SHARDS]; /* In that shard, the step cannot overflow a moderate row (O2). */
    struct apply *counting;
    size_t admitted;
    /* For a table of counts, with an entry for each of its keys: */
    int64_t *keys;
    uint32_t *counts;
};

static uint32_t counted(uint32_t count)
{
    return count + (count < UINT32_MAX);
}

/* Rows wait here, so that the kernel takes many at once and can prefetch. */
struct updates {
    const struct group *group;
    size_t count;
    bool extreme; /* A step has left a row that is. */
    int64_t keys[PREFETCH_ITEMS];
    void *rows[PREFETCH_ITEMS];
    const float *gradients[PREFETCH_ITEMS];
};

static void updates_run(struct updates *updates)
{
    const struct batch *batch = updates->group->batch;
    const struct apply *apply = batch->context;
    if (updates->count)
        updates->extreme |= !batch->table->store->kernels->update(
            &apply->step, updates->keys, updates->rows, updates->gradients, updates->count);
    updates->count = 0;
}

static inline void updates_add(struct updates *updates, const struct apply *apply, uint32_t item,
                               void *row)
{
    const struct group *group = updates->group;
    if (!apply->gradients) return;
    if (apply->step.format.type != EMBTIER_FLOAT32)
        updates->keys[updates->count] = table_key(group->batch->table, group->hashes[item]);
    updates->rows[updates->count] = row;
    updates->gradients[updates->count] = apply->gradients->sums[group->offset + item];
    if (++updates->count == PREFETCH_ITEMS) updates_run(updates);
}

/* Refuse the step if it would overflow an item's row, whose slots follow its weights. */
static embtier_status check_step(const struct group *group, uint32_t item,
                                 const struct log_record *record)
{
    const struct apply *apply = group->batch->context;
    const embtier_table *table = group->batch->table;
    if (apply->gentle[group->shard] && !table_row_is_extreme(table, record)) return EMBTIER_OK;
    const float *gradient = apply->gradients->sums[group->offset + item];
    return table->store->kernels->overflows(&apply->step, record->weights, gradient)
               ? fail_overflow(table, record->head.key)
               : EMBTIER_OK;
}

/* With the shard held. Ordinarily it reads no row (O3). */
static embtier_status check_hits(const struct group *group)
{
    const struct apply *apply = group->batch->context;
    const struct part *part = group_part(group);
    embtier_status status = EMBTIER_OK;
    if (apply->gentle[group->shard] && !part->had_extreme_row) return status;
    for (uint32_t hit = 0; hit < group->hit_count && status == EMBTIER_OK; hit++) {
        struct log_record record = part_record(part, group->hit_slots[hit]);
        status = check_step(group, group->hit_items[hit], &record);
    }
    return status;
}

static embtier_status fill_misses(const struct group *group)
{
    const struct apply *apply = group->batch->context;
    struct updates updates;
    updates.group = group;
    updates.count = 0;
    updates.extreme = false;
    group_initialize(group);
    const struct table_definition *definition = &group->batch->table->definition;
    bool new_rows_are_safe = apply->gentle[group->shard] &&
                             initializer_reach(&definition->initializer) <= MODERATE_SIZE / 2 &&
                             definition->optimizer.initial_accumulator <= MODERATE_SIZE;
    for (uint32_t miss = 0; miss < group->miss_count; miss++) {
        struct log_record *record = &group->records[miss];
        if (apply->gradients && (record->address || !new_rows_are_safe) &&
            check_step(group, group->miss_items[miss], record) != EMBTIER_OK)
            return EMBTIER_INVALID;
        record->head.count = counted(record->head.count);
        record->head.timestamp = apply->step.number;
        updates_add(&updates, apply, group->miss_items[miss], record->weights);
    }
    updates_run(&updates);
    return EMBTIER_OK;
}

static void change_hits(const struct group *group)
{
    const struct apply *apply = group->batch->context;
    struct part *part = group_part(group);
    struct updates updates;
    updates.group = group;
    updates.count = 0;
    updates.extreme = false;
    for (uint32_t hit = 0; hit < group->hit_count; hit++) {
        struct row_head *head = write_hit(group, part, hit);
        head->count = counted(head->count);
        head->timestamp = apply->step.number & MAX_TIMESTAMP;
        updates_add(&updates, apply, group->hit_items[hit], part_row(part, group->hit_slots[hit]));
    }
    updates_run(&updates);
    if (updates.extreme) part->had_extreme_row = true;
}

static embtier_status survey(struct group *group)
{
    struct apply *apply = group->batch->context;
    bool moderate = false;
    embtier_status status = gradients_sum(apply->gradients, group, apply->step.scale, &moderate);
    if (status != EMBTIER_OK) return status;
    apply->gentle[group->shard] = apply->bounded && moderate;
    pthread_rwlock_rdlock(group_lock(group));
    group_locate(group);
    write_pin(group);
    /* A small call has too few rows in a shard to hide their latency, but all of them fit L2. */
    const struct part *part = group_part(group);
    for (uint32_t hit = 0; group->batch->count <= PREFETCH_ITEMS && hit < group->hit_count; hit++)
        prefetch_bytes(part_slot(part, group->hit_slots[hit]), part->shape.slot_bytes);
    status = check_hits(group);
    pthread_rwlock_unlock(group_lock(group));
    return status;
}

/* ---- Admission ---- */

static embtier_status add_counting(struct round *round, const struct batch *batch)
{
    struct apply *apply = batch->context;
    size_t misses = 0, absent = 0;
    for (uint32_t s = 0; s < round->store->shard_count; s++) misses += batch->groups[s].miss_count;
    int64_t *keys = scratch_take(round->scratch, misses * sizeof *keys);
    uint32_t *counts = scratch_take(round->scratch, misses * sizeof *counts);
    apply->counting = scratch_take(round->scratch, sizeof *apply->counting);
    if (!apply->counting) return fail_memory();
    for (const struct group *group = batch->groups;
         group < batch->groups + round->store->shard_count; group++)
        for (uint32_t miss = 0; miss < group->miss_count; miss++)
            if (!group->records[miss].address) keys[absent++] = group->records[miss].head.key;
    *apply->counting = (struct apply){.write = {fill_misses, change_hits, .used = true},
                                      .step.number = apply->step.number,
                                      .keys = keys,
                                      .counts = counts};
    return write_add(round, &apply->counting->write, batch->table->counts, keys, absent);
}

/* The keys are distinct, so each item has one position. */
static embtier_status survey_counts(struct group *group)
{
    const struct apply *counting = group->batch->context;
    group_find_items(group);
    pthread_rwlock_rdlock(group_lock(group));
    group_locate(group);
    write_pin(group);
    for (uint32_t hit = 0; hit < group->hit_count; hit++)
        counting->counts[group->positions[group->hit_items[hit]]] =
            part_head(group_part(group), group->hit_slots[hit])->count;
    pthread_rwlock_unlock(group_lock(group));
    return EMBTIER_OK;
}

static embtier_status note_read_counts(struct group *group)
{
    const struct apply *counting = group->batch->context;
    for (uint32_t miss = 0; miss < group->miss_count; miss++)
        counting->counts[group->positions[group->miss_items[miss]]] =
            group->records[miss].head.count;
    return EMBTIER_OK;
}

/* Drop the absent keys that this apply does not admit. The others stay in the counting's keys, and
 * this gives how many they are. */
static size_t drop_waiting(struct batch *batch)
{
    const struct apply *counting = ((struct apply *)batch->context)->counting;
    size_t absent = 0, admitted = 0;
    for (struct group *group = batch->groups;
         group < batch->groups + batch->round->store->shard_count; group++) {
        uint32_t kept = 0;
        for (uint32_t miss = 0; miss < group->miss_count; miss++) {
            struct log_record record = group->records[miss];
            if (!record.address) {
                record.head.count = counting->counts[absent++];
                if (counted(record.head.count) < batch->table->definition.admit_after) continue;
                counting->keys[admitted++] = record.head.key;
            }
            group->miss_items[kept] = group->miss_items[miss];
            group->records[kept++] = record;
        }
        group->miss_count = kept;
    }
    return admitted;
}

/* ---- The call ---- */

static embtier_status add_apply(struct round *round, struct apply *apply,
                                const struct table_gradients *gradients)
{
    embtier_table *table = gradients->features->table;
    if (table->step >= MAX_TIMESTAMP)
        return fail(EMBTIER_FULL, "table '%s' is at step %" PRIu64 ", the last; set a lower one",
                    table->definition.name, MAX_TIMESTAMP);
    *apply = (struct apply){.write = {fill_misses, change_hits, .used = true},
                            .gradients = gradients,
                            .step = step_of(gradients->features)};
    apply->bounded = step_is_bounded(&apply->step);
    return write_add(round, &apply->write, table, gradients->keys, gradients->key_count);
}

/* The round has a batch for each table. */
static embtier_status take_steps(struct round *round, struct apply *applies, size_t tables)
{
    round_sort(round, 0);
    embtier_status status = round_run(round, 0, survey);
    for (size_t t = 0; t < tables && status == EMBTIER_OK; t++)
        if (round->batches[t].table->counts) status = add_counting(round, &round->batches[t]);
    round_sort(round, tables);
    if (status == EMBTIER_OK) status = round_run(round, tables, survey_counts);
    if (status == EMBTIER_OK) status = round_fetch(round, &(uint64_t){0});
    round_release(round);
    if (status == EMBTIER_OK) status = round_run(round, tables, note_read_counts);
    for (size_t t = 0; t < tables && status == EMBTIER_OK; t++)
        if (applies[t].counting) applies[t].admitted = drop_waiting(&round->batches[t]);
    for (size_t b = 0; b < round->batch_count && status == EMBTIER_OK; b++)
        status = full_disk_admit(round->batches[b].table, round->batches[b].count);
    status = write_finish(round, status);

    for (size_t t = 0; t < tables && status == EMBTIER_OK; t++) {
        embtier_table *table = round->batches[t].table;
        if (applies[t].counting)
            table_remove(table->counts, applies[t].counting->keys, applies[t].admitted);
        if (!round->store->front && table->max_batch && round->batches[t].count > table->max_batch)
            round->store->counters.oversized_calls++;
        table_set_step(table, applies[t].step.number);
        table->spared_keys = 0;
        table_promote(table);
        if (table->counts) table_promote(table->counts);
    }
    return status;
}

embtier_status store_apply(embtier_store *store, const struct feature *features, size_t count)
{
    size_t key_count = 0, tables = features_tables(features, count, &key_count);
    struct scratch *scratch = scratch_borrow(&store->scratch);
    struct table_gradients *gradients = scratch_take(scratch, tables * sizeof *gradients);
    struct apply *applies = scratch_take(scratch, tables * sizeof *applies);
    struct round round;
    embtier_status status = round_begin(&round, store, scratch, 2 * tables, key_count, true);
    if (status == EMBTIER_OK) status = gradients_list(&round, features, count, gradients);
    for (size_t t = 0; t < tables && status == EMBTIER_OK; t++)
        status = add_apply(&round, &applies[t], &gradients[t]);
    if (status == EMBTIER_OK) status = take_steps(&round, applies, tables);
    round_end(&round);
    return status;
}
