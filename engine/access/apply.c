/* Applies: one optimizer step on each table of a call. They need the tables locked by
 * store_lock_writing.
 *
 * A table with admit_after gives an absent key a row only once that many applies have named it. The
 * counts so far are the rows of a hidden table, so they spill, commit and are exported as other
 * rows are. They are written in the same batch as the table's own rows. */
#include <inttypes.h>
#include <string.h>

#include "engine/access/access.h"
#include "engine/access/gradients.h"
#include "engine/access/write.h"
#include "engine/writeback/writeback.h"

/* One table's share of an apply. */
struct apply {
    struct write write;
    /* One of these is set, except in a table of counts, which takes no step. */
    const struct table_gradients *gradients;
    const struct stepped_rows *stepped;
    struct step step;
    bool bounded; /* The step meets the condition of O2. */
    /* Whether the step and that stripe's gradients cannot overflow a moderate row (O2). */
    bool step_is_safe[MAX_STRIPES];
    struct apply *count_apply; /* With admit_after, the write to the table of counts. */
    size_t admitted;           /* The absent keys that this call gives a row. */
    /* Only a table of counts has these: the absent keys, and the count of each before this call. */
    int64_t *keys;
    uint32_t *counts;
};

static uint32_t saturating_increment(uint32_t count)
{
    return count + (count < UINT32_MAX);
}

static inline void count_step(struct row_head *head, uint64_t step_number)
{
    head->count = saturating_increment(head->count);
    head->timestamp = step_number & MAX_TIMESTAMP;
}

/* A queue of rows to step, so that the kernel takes many at once and can prefetch them. */
struct updates {
    const struct stripe_batch *stripe;
    size_t count;
    bool extreme; /* A step has made a row extreme (O1). */
    int64_t keys[PREFETCH_KEYS];
    void *rows[PREFETCH_KEYS];
    const float *gradients[PREFETCH_KEYS];
};

/* heads, unless NULL, are prefetched along with the rows. */
static void updates_run(struct updates *updates, struct row_head *const *heads)
{
    const struct table_batch *table_batch = updates->stripe->table_batch;
    const struct apply *apply = table_batch->context;
    if (updates->count)
        updates->extreme |= !table_batch->table->store->kernels->update(
            &apply->step, updates->keys, updates->rows, updates->gradients,
            (const void *const *)heads, updates->count);
    updates->count = 0;
}

static inline void updates_add(struct updates *updates, const struct apply *apply, uint32_t unique,
                               void *row)
{
    const struct stripe_batch *stripe = updates->stripe;
    if (!apply->gradients) return;
    /* Only 16-bit rows need their keys, which seed the stochastic rounding. */
    if (apply->step.format.type != EMBTIER_FLOAT32)
        updates->keys[updates->count] = table_key(stripe->table, stripe->hashes[unique]);
    updates->rows[updates->count] = row;
    updates->gradients[updates->count++] = apply->gradients->sums[stripe->offset + unique];
}

/* Fails if the step would overflow a unique's row. The row's optimizer state must follow its
 * weights in memory. */
static embtier_status check_step(const struct stripe_batch *stripe, uint32_t unique,
                                 const struct ssd_record *record)
{
    const struct apply *apply = stripe->table_batch->context;
    const embtier_table *table = stripe->table;
    if (apply->step_is_safe[stripe->index] && !table_row_is_extreme(table, record))
        return EMBTIER_OK;
    const float *gradient = apply->gradients->sums[stripe->offset + unique];
    return table->store->kernels->overflows(&apply->step, record->weights, gradient)
               ? fail_overflow(table, record->head.key)
               : EMBTIER_OK;
}

/* Needs the stripe shared. Fails if the step would overflow a cached row. Usually O2 and O3 rule
 * that out, and no row is read. */
static embtier_status check_hits(const struct stripe_batch *stripe)
{
    const struct apply *apply = stripe->table_batch->context;
    const struct table_cache *cache = stripe->cache;
    embtier_status status = EMBTIER_OK;
    if (apply->step_is_safe[stripe->index] && !stripe->table->had_extreme_row[stripe->index])
        return status;
    for (uint32_t hit = 0; hit < stripe->hit_count && status == EMBTIER_OK; hit++) {
        struct ssd_record record = cached_record(cache, stripe->hit_slots[hit]);
        status = check_step(stripe, stripe->hit_uniques[hit], &record);
    }
    return status;
}

/* Steps the misses' rows, which are in scratch, so a failure changes nothing. An absent key starts
 * from its initial value. */
static embtier_status fill_misses(const struct stripe_batch *stripe)
{
    const struct apply *apply = stripe->table_batch->context;
    struct updates updates;
    updates.stripe = stripe;
    updates.count = 0;
    updates.extreme = false;
    stripe_batch_initialize(stripe);
    const struct table_definition *definition = &stripe->table->definition;
    bool new_rows_are_safe =
        apply->step_is_safe[stripe->index] && table_starts_moderate(stripe->table);
    for (uint32_t miss = 0; miss < stripe->miss_count; miss++) {
        struct ssd_record *record = &stripe->records[miss];
        if (!record->address && definition->tensor_id)
            return table_fail_absent(stripe->table, record->head.key);
        if (apply->gradients && (record->address || !new_rows_are_safe) &&
            check_step(stripe, stripe->miss_uniques[miss], record) != EMBTIER_OK)
            return EMBTIER_INVALID;
        record->head.count = saturating_increment(record->head.count);
        record->head.timestamp = apply->step.number;
        updates_add(&updates, apply, stripe->miss_uniques[miss], record->weights);
        if (updates.count == PREFETCH_KEYS) updates_run(&updates, NULL);
    }
    updates_run(&updates, NULL);
    return EMBTIER_OK;
}

/* Needs the stripe exclusively. Steps the cached rows in place. check_hits has passed them. */
static void change_hits(const struct stripe_batch *stripe)
{
    const struct apply *apply = stripe->table_batch->context;
    struct table_cache *cache = stripe->cache;
    struct updates updates;
    updates.stripe = stripe;
    updates.count = 0;
    updates.extreme = false;
    uint64_t step_number = apply->step.number;
    for (uint32_t first = 0; first < stripe->hit_count; first += PREFETCH_KEYS) {
        const uint32_t *slots = stripe->hit_slots + first, *uniques = stripe->hit_uniques + first;
        size_t count = min_u64(stripe->hit_count - first, PREFETCH_KEYS);
        struct row_head *heads[PREFETCH_KEYS];
        for (size_t i = 0; i < count; i++) {
            heads[i] = cache_head(cache, slots[i]);
            updates_add(&updates, apply, uniques[i], cache_row(cache, slots[i]));
        }
        /* Each head is next to its row, so loading them together takes one TLB miss for both. */
        updates_run(&updates, heads);
        for (size_t i = 0; i < count; i++) {
            count_step(heads[i], step_number);
            write_mark(cache, slots[i], heads[i]);
        }
    }
    if (updates.extreme) stripe->table->had_extreme_row[stripe->index] = true;
}

/* ---- Rows that the GPU has stepped. The keys are distinct, so unique i is at positions[i]. ----
 */

/* Copies a unique's stepped row, and tells the GPU its new count. */
static void take_stepped(const struct stripe_batch *stripe, uint32_t unique, uint32_t count,
                         void *row)
{
    const struct apply *apply = stripe->table_batch->context;
    size_t i = stripe->positions[unique];
    struct gpu_head *head = &apply->stepped->rows.heads[i];
    memcpy(row, apply->stepped->rows.rows + i * stripe->table->gpu_stage.cache.row_bytes,
           stripe->table->layout.row_bytes);
    head->count = count;
    head->timestamp = apply->step.number & MAX_TIMESTAMP;
    head->state = GPU_CLEAN;
}

static embtier_status fill_stepped_misses(const struct stripe_batch *stripe)
{
    const struct apply *apply = stripe->table_batch->context;
    for (uint32_t miss = 0; miss < stripe->miss_count; miss++) {
        struct ssd_record *record = &stripe->records[miss];
        uint32_t unique = stripe->miss_uniques[miss];
        if (!record->address && stripe->table->definition.tensor_id)
            return table_fail_absent(stripe->table, record->head.key);
        if (apply->stepped->rows.heads[stripe->positions[unique]].state == GPU_OVERFLOWS)
            return fail_overflow(stripe->table, record->head.key);
        record->head.count = saturating_increment(record->head.count);
        record->head.timestamp = apply->step.number;
        take_stepped(stripe, unique, record->head.count, record->weights);
    }
    return EMBTIER_OK;
}

/* Needs the stripe exclusively. */
static void change_stepped_hits(const struct stripe_batch *stripe)
{
    const struct apply *apply = stripe->table_batch->context;
    for (uint32_t hit = 0; hit < stripe->hit_count; hit++) {
        struct row_head *head = write_hit(stripe, stripe->cache, hit);
        count_step(head, apply->step.number);
        take_stepped(stripe, stripe->hit_uniques[hit], head->count,
                     cache_row(stripe->cache, stripe->hit_slots[hit]));
    }
}

static embtier_status locate_and_pin_stepped(struct stripe_batch *stripe)
{
    stripe_batch_dedup(stripe);
    stripe_batch_lock_shared(stripe);
    stripe_batch_locate(stripe);
    write_pin(stripe);
    stripe_batch_unlock(stripe);
    return EMBTIER_OK;
}

/* Sums a stripe's gradients, locates its keys, and pins and checks the hits. It takes the stripe's
 * lock. */
static embtier_status locate_and_pin(struct stripe_batch *stripe)
{
    struct apply *apply = stripe->table_batch->context;
    if (apply->stepped) return locate_and_pin_stepped(stripe);
    bool moderate = false;
    embtier_status status = gradients_sum(apply->gradients, stripe, apply->step.scale, &moderate);
    if (status != EMBTIER_OK) return status;
    apply->step_is_safe[stripe->index] = apply->bounded && moderate;
    stripe_batch_lock_shared(stripe);
    stripe_batch_locate(stripe);
    write_pin(stripe);
    /* A small call has too few rows in a stripe to hide their latency, but all of them fit L2. */
    const struct table_cache *cache = stripe->cache;
    for (uint32_t hit = 0; stripe->table_batch->count <= PREFETCH_KEYS && hit < stripe->hit_count;
         hit++)
        prefetch_bytes(cache_slot(cache, stripe->hit_slots[hit]), cache->shape.slot_bytes);
    status = check_hits(stripe);
    stripe_batch_unlock(stripe);
    return status;
}

/* ---- admit_after ---- */

/* Needs the stripe exclusively. */
static void change_cached_counts(const struct stripe_batch *stripe)
{
    const struct apply *count_apply = stripe->table_batch->context;
    for (uint32_t hit = 0; hit < stripe->hit_count; hit++)
        count_step(write_hit(stripe, stripe->cache, hit), count_apply->step.number);
}

/* Adds to the batch a write to the table of counts, for each of the table's absent keys. */
static embtier_status add_counts_table(struct batch *batch, const struct table_batch *table_batch)
{
    struct apply *apply = table_batch->context;
    size_t misses = 0, absent = 0;
    for (uint32_t s = 0; s < batch->store->stripe_count; s++)
        misses += table_batch->stripes[s].miss_count;
    int64_t *keys = scratch_alloc(batch->scratch, misses * sizeof *keys);
    uint32_t *counts = scratch_alloc(batch->scratch, misses * sizeof *counts);
    apply->count_apply = scratch_alloc(batch->scratch, sizeof *apply->count_apply);
    if (!apply->count_apply) return fail_memory();
    for (const struct stripe_batch *stripe = table_batch->stripes;
         stripe < table_batch->stripes + batch->store->stripe_count; stripe++)
        for (uint32_t miss = 0; miss < stripe->miss_count; miss++)
            if (!stripe->records[miss].address) keys[absent++] = stripe->records[miss].head.key;
    *apply->count_apply = (struct apply){.write = {fill_misses, change_cached_counts, .used = true},
                                         .step.number = apply->step.number,
                                         .keys = keys,
                                         .counts = counts};
    return write_add(batch, &apply->count_apply->write, table_batch->table->counts, keys, absent);
}

/* Locates and pins the counts, and notes those that are cached. It takes the stripe's lock. The
 * keys are distinct, so unique i is at positions[i]. */
static embtier_status locate_and_pin_counts(struct stripe_batch *stripe)
{
    const struct apply *count_apply = stripe->table_batch->context;
    stripe_batch_dedup(stripe);
    stripe_batch_lock_shared(stripe);
    stripe_batch_locate(stripe);
    write_pin(stripe);
    for (uint32_t hit = 0; hit < stripe->hit_count; hit++)
        count_apply->counts[stripe->positions[stripe->hit_uniques[hit]]] =
            cache_head(stripe->cache, stripe->hit_slots[hit])->count;
    stripe_batch_unlock(stripe);
    return EMBTIER_OK;
}

/* Notes the counts that were read from the SSD. A key with no record has a count of 0. */
static embtier_status note_read_counts(struct stripe_batch *stripe)
{
    const struct apply *count_apply = stripe->table_batch->context;
    for (uint32_t miss = 0; miss < stripe->miss_count; miss++)
        count_apply->counts[stripe->positions[stripe->miss_uniques[miss]]] =
            stripe->records[miss].head.count;
    return EMBTIER_OK;
}

/* Removes from the misses each absent key whose count stays below admit_after. Moves the admitted
 * keys to the front of count_apply->keys, and returns their number. It visits the keys in the order
 * of add_counts_table. */
static size_t drop_unadmitted(struct table_batch *table_batch)
{
    const struct apply *count_apply = ((struct apply *)table_batch->context)->count_apply;
    size_t absent = 0, admitted = 0;
    for (struct stripe_batch *stripe = table_batch->stripes;
         stripe < table_batch->stripes + table_batch->batch->store->stripe_count; stripe++) {
        uint32_t kept = 0;
        for (uint32_t miss = 0; miss < stripe->miss_count; miss++) {
            struct ssd_record record = stripe->records[miss];
            if (!record.address) {
                record.head.count = count_apply->counts[absent++];
                if (saturating_increment(record.head.count) <
                    table_batch->table->definition.admit_after)
                    continue;
                count_apply->keys[admitted++] = record.head.key;
            }
            stripe->miss_uniques[kept] = stripe->miss_uniques[miss];
            stripe->records[kept++] = record;
        }
        stripe->miss_count = kept;
    }
    return admitted;
}

/* ---- The call ---- */

static embtier_status check_step_number(const embtier_table *table)
{
    if (table->step < MAX_TIMESTAMP) return EMBTIER_OK;
    return fail(EMBTIER_FULL, "table '%s' is at step %" PRIu64 ", the last; set a lower one",
                table->definition.name, MAX_TIMESTAMP);
}

static embtier_status add_apply(struct batch *batch, struct apply *apply,
                                const struct table_gradients *gradients)
{
    embtier_table *table = gradients->features->table;
    if (check_step_number(table) != EMBTIER_OK) return EMBTIER_FULL;
    *apply = (struct apply){.write = {fill_misses, change_hits, .used = true},
                            .gradients = gradients,
                            .step = step_of(gradients->features)};
    apply->bounded = step_is_bounded(&apply->step);
    size_t count = gradients->key_count;
    embtier_status status = write_add(batch, &apply->write, table, gradients->keys, count);
    if (status != EMBTIER_OK || count == 0) return status;
    /* An apply that counts as a use of its rows must reach their scores, which are in the index. */
    struct table_batch *table_batch = &batch->tables[batch->table_count - 1];
    if (table_batch->touch.uses == 0)
        table_batch->last_lookup = last_lookup_for(&table->last_lookup, count,
                                                   table_hash(table, gradients->keys[count - 1]));
    return EMBTIER_OK;
}

/* Pins every cached row of the call, and reads all others with one wait for the SSD. The batch
 * starts with that many tables, and this adds their tables of counts after them. */
static embtier_status locate_and_read(struct batch *batch, size_t tables)
{
    batch_sort(batch, 0);
    embtier_status status = batch_run(batch, 0, locate_and_pin);
    if (status != EMBTIER_OK) return status;

    for (size_t t = 0; t < tables; t++) {
        if (!batch->tables[t].table->counts) continue;
        /* Only a read shows which keys a base lacks (B1), so the counts take a second wait. */
        if (ssd_has_base(batch->tables[t].table->ssd))
            status = batch_read_misses(batch, &(uint64_t){0});
        if (status != EMBTIER_OK) return status;
    }
    for (size_t t = 0; t < tables; t++) {
        if (!batch->tables[t].table->counts) continue;
        status = add_counts_table(batch, &batch->tables[t]);
        if (status != EMBTIER_OK) return status;
    }
    batch_sort(batch, tables);
    status = batch_run(batch, tables, locate_and_pin_counts);
    if (status != EMBTIER_OK) return status;

    return batch_read_misses(batch, &(uint64_t){0});
}

/* Decides which absent keys get rows, and checks that the disk can take the write. */
static embtier_status check_admission(struct batch *batch, struct apply *applies, size_t tables)
{
    embtier_status status = batch_run(batch, tables, note_read_counts);
    if (status != EMBTIER_OK) return status;
    for (size_t t = 0; t < tables; t++)
        if (applies[t].count_apply) applies[t].admitted = drop_unadmitted(&batch->tables[t]);
    for (size_t b = 0; b < batch->table_count && status == EMBTIER_OK; b++)
        status = writeback_admit(batch->tables[b].table, batch->tables[b].count);
    return status;
}

/* Runs the stages of an apply on a batch of that many tables. */
static embtier_status take_steps(struct batch *batch, struct apply *applies, size_t tables)
{
    embtier_status status = locate_and_read(batch, tables);
    batch_unpin(batch);
    if (status == EMBTIER_OK) status = check_admission(batch, applies, tables);
    status = write_finish(batch, status);
    if (status != EMBTIER_OK) return status;

    for (size_t t = 0; t < tables; t++) {
        embtier_table *table = batch->tables[t].table;
        /* An admitted key now keeps its count in its own row. */
        if (applies[t].count_apply)
            table_remove_logged(table->counts, applies[t].count_apply->keys, applies[t].admitted);
        /* With a GPU, these keys are only its misses, and gpu_call_end counts the call. */
        if (!batch->store->gpu_stage && table->max_batch &&
            batch->tables[t].count > table->max_batch)
            batch->store->counters.oversized_calls++;
        table_set_step(table, applies[t].step.number);
        table->placement.protected_keys = 0;
        table_promote(table);
        if (table->counts) table_promote(table->counts);
    }
    return EMBTIER_OK;
}

embtier_status store_apply(embtier_store *store, const struct feature *features, size_t count)
{
    assert(count == 0 || lock_is_held(TABLE_WRITE_LOCK, LOCK_MODE_EXCLUSIVE));
    size_t key_count = 0, tables = features_count_tables(features, count, &key_count);
    struct scratch *scratch = scratch_borrow(&store->scratch);
    struct table_gradients *gradients = scratch_alloc(scratch, tables * sizeof *gradients);
    struct apply *applies = scratch_alloc(scratch, tables * sizeof *applies);
    struct batch batch;
    embtier_status status = batch_begin(&batch, store, scratch, 2 * tables, key_count, true);
    if (status == EMBTIER_OK) status = gradients_list(&batch, features, count, gradients);
    for (size_t t = 0; t < tables && status == EMBTIER_OK; t++)
        status = add_apply(&batch, &applies[t], &gradients[t]);
    if (status == EMBTIER_OK) status = take_steps(&batch, applies, tables);
    for (size_t t = 0; t < tables && t < batch.table_count; t++)
        last_lookup_invite(&batch.tables[t].table->last_lookup, batch.tables[t].count);
    batch_end(&batch);
    return status;
}

embtier_status store_apply_stepped(embtier_store *store, const struct stepped_rows *stepped,
                                   size_t tables)
{
    size_t key_count = 0;
    for (size_t t = 0; t < tables; t++) key_count += stepped[t].count;
    struct scratch *scratch = scratch_borrow(&store->scratch);
    struct apply *applies = scratch_alloc(scratch, tables * sizeof *applies);
    struct batch batch;
    embtier_status status = batch_begin(&batch, store, scratch, 2 * tables, key_count, true);
    for (size_t t = 0; t < tables && status == EMBTIER_OK; t++) {
        embtier_table *table = stepped[t].table;
        applies[t] =
            (struct apply){.write = {fill_stepped_misses, change_stepped_hits, .used = true},
                           .stepped = &stepped[t],
                           .step.number = table->step + 1};
        status = check_step_number(table);
        if (status == EMBTIER_OK)
            status = write_add(&batch, &applies[t].write, table, stepped[t].keys, stepped[t].count);
    }
    if (status == EMBTIER_OK) status = take_steps(&batch, applies, tables);
    batch_end(&batch);
    return status;
}
