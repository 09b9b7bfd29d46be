/* Upserts and inserts. They replace whole rows, and so never read the old ones. They need the table
 * locked by store_lock_writing. */
#include <inttypes.h>
#include <string.h>

#include "engine/access/access.h"
#include "engine/access/write.h"
#include "engine/writeback/writeback.h"

struct upsert {
    struct write write;
    embtier_table *table;
    const int64_t *keys;
    size_t count;
    const embtier_call_options *options;
    const void *rows;                 /* In the table's row type, once they are encoded. */
    const struct ssd_record *records; /* If not NULL, they replace rows and options. */
    bool only_absent;                 /* This is an insert. */
};

/* Points a record at the caller's row for a unique. If the key repeats, an upsert takes its last
 * row, and an insert its first. */
static void point_at_input(const struct stripe_batch *stripe, uint32_t unique,
                           struct ssd_record *record)
{
    const struct upsert *upsert = stripe->table_batch->context;
    const embtier_table *table = stripe->table;
    const embtier_call_options *options = upsert->options;
    size_t position = stripe->positions[upsert->only_absent ? stripe->starts[unique]
                                                            : stripe->starts[unique + 1] - 1];
    if (upsert->records) {
        record->head = upsert->records[position].head;
        record->weights = upsert->records[position].weights;
        record->state = upsert->records[position].state;
        return;
    }
    record->weights = ((uint8_t *)upsert->rows + position * table->layout.weight_bytes);
    record->state = options->slots
                        ? (uint8_t *)options->slots + position * table->layout.state_bytes
                        : table->fresh_state;
    record->head.count = options->counts ? options->counts[position] : 0;
    record->head.timestamp = options->timestamps ? options->timestamps[position] : table->step;
}

static embtier_status fill_misses(const struct stripe_batch *stripe)
{
    for (uint32_t miss = 0; miss < stripe->miss_count; miss++)
        point_at_input(stripe, stripe->miss_uniques[miss], &stripe->records[miss]);
    return EMBTIER_OK;
}

/* Needs the stripe exclusively. */
static void change_hits(const struct stripe_batch *stripe)
{
    for (uint32_t hit = 0; hit < stripe->hit_count; hit++) {
        struct ssd_record record;
        point_at_input(stripe, stripe->hit_uniques[hit], &record);
        write_hit(stripe, stripe->cache, hit);
        cache_write(stripe->cache, stripe->hit_slots[hit], &record);
    }
}

/* Reduces an insert's misses to its absent keys, and clears their flags in found, if that is given.
 */
static embtier_status keep_absent(struct stripe_batch *stripe)
{
    uint8_t *found = ((const struct upsert *)stripe->table_batch->context)->options->found;
    uint32_t kept = 0;
    for (uint32_t miss = 0; miss < stripe->miss_count; miss++) {
        if (stripe->records[miss].address) continue;
        uint32_t unique = stripe->miss_uniques[kept] = stripe->miss_uniques[miss];
        stripe->records[kept++] = stripe->records[miss];
        for (uint32_t i = stripe->starts[unique]; found && i < stripe->starts[unique + 1]; i++)
            found[stripe->positions[i]] = 0;
    }
    stripe->miss_count = kept;
    return EMBTIER_OK;
}

/* Locates a stripe's keys, and pins the hits. It takes the stripe's lock. */
static embtier_status locate_and_pin(struct stripe_batch *stripe)
{
    const struct upsert *upsert = stripe->table_batch->context;
    stripe_batch_dedup(stripe);
    stripe_batch_lock_shared(stripe);
    stripe_batch_locate(stripe);
    if (upsert->only_absent) stripe->hit_count = 0;
    write_pin(stripe);
    stripe_batch_unlock(stripe);
    return EMBTIER_OK;
}

/* Returns whether to skip locating the keys. In a bulk load, finding that each key is new would
 * take a third of the time, so after a long run of new keys the next are assumed new too. Each such
 * call also writes back some dirty rows, because a clean cache need not be searched when the write
 * is published.
 *
 * The call must be large enough to pay for locking every stripe. It must also be small beside the
 * table, since the key index grows to make room for all of its keys. */
static bool is_bulk_load(const struct upsert *upsert, const embtier_table *table, size_t count)
{
    const embtier_store *store = table->store;
    return store->log && !ssd_has_base(table->ssd) && !upsert->only_absent && !upsert->records &&
           !store->policy->admits_upserts && count / 16 >= store->stripe_count &&
           count <= table->rows / 32 &&
           table->loaded_keys * table->layout.record_bytes >
               (store->options.dram_bytes + store->options.pmem_bytes) / 4;
}

/* Replaces locate_and_pin in a bulk load. It needs no lock. */
static embtier_status assume_all_miss(struct stripe_batch *stripe)
{
    stripe_batch_dedup(stripe);
    for (uint32_t unique = 0; unique < stripe->unique_count; unique++) {
        stripe->miss_uniques[unique] = unique;
        stripe->records[unique] =
            (struct ssd_record){.head.key = table_key(stripe->table, stripe->hashes[unique])};
    }
    stripe->miss_count = stripe->unique_count;
    return EMBTIER_OK;
}

embtier_status table_encode_rows(const embtier_table *table, const int64_t *keys, size_t count,
                                 const void **rows, const embtier_call_options *options,
                                 struct scratch *scratch)
{
    for (size_t i = 0; options->timestamps && i < count; i++)
        if (options->timestamps[i] > MAX_TIMESTAMP)
            return fail(EMBTIER_INVALID,
                        "table '%s': timestamps[%zu] is %" PRIu64
                        ", but a timestamp is a step, below 2^56",
                        table->definition.name, i, options->timestamps[i]);
    if (!row_type_is_narrow(table->format.type) || options->stored_rows) return EMBTIER_OK;
    uint8_t *stored = scratch_alloc(scratch, count * table->layout.weight_bytes);
    if (!stored) return fail_memory();
    size_t bad = table->store->kernels->narrow(table->format, *rows, count, stored);
    *rows = stored;
    if (bad == count) return EMBTIER_OK;
    return fail(EMBTIER_INVALID,
                "table '%s': the row of key %" PRId64
                ", at position %zu, has a value that %s cannot hold, "
                "so no row changed; clip it, or use a wider row type",
                table->definition.name, keys[bad], bad, row_type_name(table->format.type));
}

/* Encodes the rows, and checks that the disk can take them. */
static embtier_status prepare_rows(struct batch *batch, struct upsert *upsert)
{
    embtier_table *table = upsert->table;
    embtier_status status = table_encode_rows(table, upsert->keys, upsert->count, &upsert->rows,
                                              upsert->options, batch->scratch);
    /* Rows written back from the GPU were accepted by an earlier call, so backpressure does not
     * refuse them. */
    if (status == EMBTIER_OK && !upsert->records) status = writeback_admit(table, upsert->count);
    if (status == EMBTIER_OK && upsert->write.bulk_load)
        status = store_flush(table->store, table, 4 * upsert->count);
    return status;
}

static embtier_status run_stages(struct batch *batch, struct upsert *upserts, size_t count)
{
    embtier_status status = EMBTIER_OK;
    for (struct upsert *u = upserts; u < upserts + count && status == EMBTIER_OK; u++)
        status = prepare_rows(batch, u);
    for (struct upsert *u = upserts; u < upserts + count && status == EMBTIER_OK; u++)
        status = write_add(batch, &u->write, u->table, u->keys, u->count);
    if (status != EMBTIER_OK) return status;

    batch_sort(batch, 0);
    status = batch_run(batch, 0, upserts->write.bulk_load ? assume_all_miss : locate_and_pin);
    if (status == EMBTIER_OK) status = batch_confirm_misses(batch, FOR_UPSERT);
    batch_unpin(batch);
    if (status == EMBTIER_OK && upserts->only_absent) batch_run(batch, 0, keep_absent);
    return write_finish(batch, status);
}

/* Writes to distinct tables. If there are several upserts, each has keys and none is an insert. */
static embtier_status write_rows(struct upsert *upserts, size_t count)
{
    size_t key_count = 0;
    bool reads = false;
    for (struct upsert *upsert = upserts; upsert < upserts + count; upsert++) {
        upsert->write.fill_misses = fill_misses;
        upsert->write.change_hits = change_hits;
        upsert->write.bulk_load = count == 1 && is_bulk_load(upsert, upsert->table, upsert->count);
        key_count += upsert->count;
        reads |= ssd_has_base(upsert->table->ssd);
    }
    if (key_count == 0) return EMBTIER_OK;

    embtier_store *store = upserts->table->store;
    struct batch batch;
    embtier_status status =
        batch_begin(&batch, store, scratch_borrow(&store->scratch), count, key_count, reads);
    if (status == EMBTIER_OK) status = run_stages(&batch, upserts, count);
    batch_end(&batch);
    for (struct upsert *u = upserts; u < upserts + count && status == EMBTIER_OK; u++) {
        /* A key that has a row no longer waits for admit_after. */
        if (u->table->counts) table_remove_logged(u->table->counts, u->keys, u->count);
        if (!u->only_absent || u->write.new_keys) table_mark_changed(u->table);
    }
    return status;
}

embtier_status table_upsert(embtier_table *table, const int64_t *keys, size_t count,
                            const void *rows, const embtier_call_options *options)
{
    return write_rows(&(struct upsert){.table = table, keys, count, options, rows}, 1);
}

embtier_status store_upsert(embtier_store *store, const struct feature *features, size_t count)
{
    const struct feature *f = features;
    if (count == 1) return table_upsert(f->table, f->keys, f->count, f->rows, &f->options);
    struct scratch *scratch = scratch_borrow(&store->scratch);
    struct upsert *upserts = scratch_alloc(scratch, count * sizeof *upserts);
    size_t with_keys = 0;
    for (; upserts && f < features + count; f++)
        if (f->count)
            upserts[with_keys++] =
                (struct upsert){.table = f->table, f->keys, f->count, &f->options, f->rows};
    embtier_status status = upserts ? write_rows(upserts, with_keys) : fail_memory();
    scratch_return(&store->scratch, scratch);
    return status;
}

embtier_status table_put_records(embtier_table *table, const int64_t *keys,
                                 const struct ssd_record *records, size_t count, bool used)
{
    const embtier_call_options options = {.stored_rows = true};
    return write_rows(
        &(struct upsert){{.used = used}, table, keys, count, &options, .records = records}, 1);
}

embtier_status table_insert(embtier_table *table, const int64_t *keys, size_t count,
                            const void *rows, const embtier_call_options *options,
                            size_t *inserted_out)
{
    struct upsert upsert = {.table = table, keys, count, options, rows, .only_absent = true};
    if (options->found) memset(options->found, 1, count);
    embtier_status status = write_rows(&upsert, 1);
    if (status == EMBTIER_OK && inserted_out) *inserted_out = upsert.write.new_keys;
    return status;
}
