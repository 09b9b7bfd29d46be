/* Scans. Opening one captures the keys whose rows are dirty in the cache, and the live records of
 * all other keys. The scan then reads the dirty keys from wherever their rows are by then, and the
 * records in the order of the log. */
#include "engine/bulk/scan.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/access/access.h"
#include "engine/access/batch.h"
#include "engine/gpu/gpu_stage.h"
#include "tiers/ssd/record_set.h"

struct embtier_scan {
    embtier_table *table;
    embtier_scan *next; /* The store's list of open scans, under STATE_LOCK. */
    int64_t *dirty_keys;
    size_t dirty_count, dirty_done;
    struct record_set set;
    struct file_lock file_lock; /* Keeps a reader's commit on disk, even after a refresh. */
    void *texts;                /* The memory of the last call's scanned_texts. */
};

/* The caller's arrays in one scan_next, and the number of rows written to them so far. */
struct output {
    const embtier_table *table;
    int64_t *keys;
    uint8_t *rows;
    const embtier_call_options *options;
    size_t count;
    uint64_t damaged_rows; /* The lost rows that this call has skipped. */
    size_t records_read;
};

/* Needs the stripe shared. Appends its dirty keys to the scan's list and, if there is a log, the
 * addresses of their outdated records to addresses. */
static embtier_status note_dirty_keys(embtier_scan *scan, uint32_t stripe, uint64_t **addresses,
                                      size_t *address_count)
{
    embtier_table *table = scan->table;
    const struct table_cache *cache = &table->caches[stripe];
    for (uint32_t page = 0; page < cache->arena->page_count && cache->rows > 0; page++) {
        const struct page *slab = &cache->arena->pages[page];
        for (uint32_t row = 0; slab->owner == cache && slab->dirty_spans && row < slab->fresh;
             row++) {
            const struct row_head *head = cache_head(cache, page << 16 | row);
            if (!head->dirty) continue;
            int64_t *key = ARRAY_ADD(scan->dirty_keys, scan->dirty_count);
            uint64_t *address =
                table->store->log ? ARRAY_ADD(*addresses, *address_count) : &(uint64_t){0};
            if (!key || !address) return fail_memory();
            *key = table_key(table, head->hash);
            *address = present_address(cache, *key);
        }
    }
    return EMBTIER_OK;
}

/* Needs the table locked by store_lock_tables, and MOVE_LOCK. Those hold off writes and compaction,
 * but a lookup may still evict a dirty row, once. So both the record that a dirty key had and the
 * one that it has by the end are taken out of the set. */
static embtier_status capture(embtier_scan *scan)
{
    embtier_table *table = scan->table;
    embtier_store *store = table->store;
    uint64_t *addresses = NULL;
    size_t address_count = 0;
    embtier_status status = EMBTIER_OK;
    for (uint32_t s = 0; s < store->stripe_count && status == EMBTIER_OK; s++) {
        stripe_lock_shared(store, s);
        status = note_dirty_keys(scan, s, &addresses, &address_count);
        stripe_unlock(store, s);
    }
    if (status == EMBTIER_OK && store->log) status = record_set_add_live(&scan->set, NULL);
    for (size_t i = 0; i < address_count && status == EMBTIER_OK; i++) {
        uint32_t s = stripe_of_key(table, scan->dirty_keys[i]);
        record_set_remove(&scan->set, addresses[i]);
        stripe_lock_shared(store, s);
        record_set_remove(&scan->set, present_address(&table->caches[s], scan->dirty_keys[i]));
        stripe_unlock(store, s);
    }
    free(addresses);
    if (status != EMBTIER_OK || !store->options.readonly || store->version_id) return status;
    status = directory_pin(store->directory.text, store->manifest.number, &scan->file_lock);
    if (status == EMBTIER_OK) return status;
    /* The reader pins that manifest too, so if it is gone, the path leads elsewhere, as after a
     * link was swapped. The scan then reads through the files that are open, as lookups do. */
    int found = file_try_open(
        stored_path(store->directory.text, FILE_MANIFEST, store->manifest.number).text);
    return found == -ENOENT || found == -ENOTDIR ? EMBTIER_OK : status;
}

embtier_status scan_open(embtier_table *table, embtier_scan **scan_out)
{
    embtier_store *store = table->store;
    embtier_status status = store_check_process(store);
    if (status != EMBTIER_OK) return status;
    embtier_scan *scan = calloc(1, sizeof *scan);
    if (!scan) return fail_memory();
    scan->table = table;
    table_hold(table);

    mutex_lock(&store->state_lock);
    scan->next = store->scans;
    store->scans = scan;
    mutex_unlock(&store->state_lock);

    const struct feature feature = {.table = table};
    status = store_lock_tables(store, &feature, 1);
    if (status == EMBTIER_OK) {
        scan->set.table = table->ssd;
        status = gpu_stage_flush(store, table);
        mutex_lock(&store->move_lock);
        if (status == EMBTIER_OK) status = capture(scan);
        mutex_unlock(&store->move_lock);
        store_unlock_tables(store, &feature, 1);
    }
    if (status == EMBTIER_OK)
        *scan_out = scan;
    else
        scan_close(scan);
    return status;
}

/* A narrow row is decoded to float32, unless the caller asked for stored_rows. */
static bool decodes_rows(const struct output *output)
{
    return row_type_is_narrow(output->table->format.type) && !output->options->stored_rows;
}

/* Appends a row to the caller's arrays. */
static void emit(struct output *output, const struct ssd_record *record)
{
    const embtier_table *table = output->table;
    const embtier_call_options *options = output->options;
    size_t i = output->count++;
    output->keys[i] = record->head.key;
    if (output->rows && decodes_rows(output))
        table->store->kernels->gather(&(struct reading){table->format,
                                                        &(const void *){record->weights}, 1,
                                                        INFINITY, table->format.dim},
                                      (float *)output->rows + i * table->format.dim);
    else if (output->rows)
        memcpy(output->rows + i * table->layout.weight_bytes, record->weights,
               table->layout.weight_bytes);
    if (options->slots)
        memcpy((uint8_t *)options->slots + i * table->layout.state_bytes, record->state,
               table->layout.state_bytes);
    if (options->counts) options->counts[i] = record->head.count;
    if (options->timestamps) options->timestamps[i] = record->head.timestamp;
}

/* Emits a row in the cache's format. That is an attached tensor's own if a rollback has undone all
 * training since the scan began. */
static void emit_as_cached(struct output *output, struct ssd_record record)
{
    const embtier_table *table = output->table;
    float weights[EMBTIER_MAX_DIM];
    if (table->caches_as_stored) {
        table->store->kernels->gather(&(struct reading){table->cached_format,
                                                        &(const void *){record.weights}, 1,
                                                        INFINITY, table->format.dim},
                                      weights);
        record.weights = weights;
        record.state = table->fresh_state;
    }
    emit(output, &record);
}

/* Locates a stripe's keys, and emits the cached rows. It takes the stripe's lock. */
static embtier_status emit_cached(struct stripe_batch *stripe)
{
    stripe_batch_dedup(stripe);
    stripe_batch_lock_shared(stripe);
    stripe_batch_locate(stripe);
    for (uint32_t hit = 0; hit < stripe->hit_count; hit++)
        emit_as_cached(stripe->table_batch->context,
                       cached_record(stripe->cache, stripe->hit_slots[hit]));
    stripe_batch_unlock(stripe);
    return EMBTIER_OK;
}

static embtier_status emit_read(struct stripe_batch *stripe)
{
    for (uint32_t miss = 0; miss < stripe->miss_count; miss++)
        if (stripe->records[miss].address)
            emit_as_cached(stripe->table_batch->context, stripe->records[miss]);
    return EMBTIER_OK;
}

/* Needs CATALOG_LOCK. Emits the current rows of these keys, and skips those that have been removed.
 * It neither caches a row nor changes a score. */
static embtier_status read_keys(embtier_table *table, const int64_t *keys, size_t count,
                                struct output *output)
{
    struct batch batch;
    embtier_status status =
        batch_begin(&batch, table->store, scratch_borrow(&table->store->scratch), 1, count, true);
    /* emit is not thread-safe. */
    batch.pool = NULL;
    if (status != EMBTIER_OK) goto done;
    status = batch_add_table(&batch, (struct table_batch){.table = table,
                                                          .context = output,
                                                          .keys = keys,
                                                          .count = count,
                                                          .touch.tick = NO_TICK});
    if (status != EMBTIER_OK) goto done;

    batch_sort(&batch, 0);
    batch_run(&batch, 0, emit_cached);
    status = batch_read_misses(&batch, NULL);
    if (status == EMBTIER_OK) batch_run(&batch, 0, emit_read);
done:
    batch_end(&batch);
    return status;
}

/* Emits up to limit of the set's next records. If the caller counts damaged_rows, a lost record is
 * skipped, and does not fail the call. */
static embtier_status read_records(embtier_scan *scan, size_t limit, struct output *output)
{
    struct scratch_pool *pool = &scan->table->store->scratch;
    struct scratch *scratch = scratch_borrow(pool);
    struct ssd_record *records = NULL;
    size_t count = 0;
    embtier_status status = record_set_read(&scan->set, scratch, limit, &records, &count);
    if (output->options->damaged_rows && (status == EMBTIER_CORRUPT || status == EMBTIER_IO))
        status =
            record_set_read_lost_again(&scan->set, scratch, records, count, &(struct failure){0});
    output->records_read += count;
    for (size_t i = 0; i < count && status == EMBTIER_OK; i++) {
        if (records[i].lost)
            output->damaged_rows++;
        else
            emit(output, &records[i]);
    }
    scratch_return(pool, scratch);
    return status;
}

static embtier_status read_rows(embtier_scan *scan, size_t capacity, struct output *output)
{
    enum { KEYS_AT_ONCE = 1024 };
    embtier_status status = table_lock_reading(scan->table);
    if (status != EMBTIER_OK) return status;
    while (status == EMBTIER_OK && output->count < capacity &&
           scan->dirty_done < scan->dirty_count) {
        size_t count = min_u64(
            min_u64(capacity - output->count, scan->dirty_count - scan->dirty_done), KEYS_AT_ONCE);
        status = read_keys(scan->table, scan->dirty_keys + scan->dirty_done, count, output);
        scan->dirty_done += count;
    }
    for (size_t before = SIZE_MAX;
         status == EMBTIER_OK && output->count < capacity && output->records_read != before;) {
        before = output->records_read;
        status = read_records(scan, capacity - output->count, output);
    }
    table_unlock_reading(scan->table);
    return status;
}

/* Removes the entries that are not kept from an array, if there is one. Returns how many remain. */
static size_t keep(void *array, size_t entry_bytes, const uint8_t *kept, size_t count)
{
    uint8_t *entries = array;
    size_t done = 0;
    for (size_t i = 0; entries && i < count; done += kept[i++])
        if (kept[i] && done < i)
            memcpy(entries + done * entry_bytes, entries + i * entry_bytes, entry_bytes);
    return done;
}

/* Copies the emitted rows' texts into memory of the scan's own. */
static embtier_status hold_texts(embtier_scan *scan, const struct output *output,
                                 const struct text *read, struct scanned_texts *texts)
{
    size_t count = output->count, bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += read[i].bytes ? read[i].length : sizeof *output->keys;
    free(scan->texts);
    scan->texts = malloc(count * sizeof *read + (count + 1) * sizeof(int64_t) + bytes);
    if (!(texts->each = scan->texts)) return fail_memory();
    texts->offsets = (int64_t *)(texts->each + count);
    texts->bytes = (char *)(texts->offsets + count + 1);
    texts_lay_out(read, output->keys, count, texts->bytes, bytes, texts->offsets);
    for (size_t i = 0; i < count; i++) {
        texts->each[i] = read[i];
        if (read[i].bytes) texts->each[i].bytes = texts->bytes + texts->offsets[i];
        if (output->options->found) output->options->found[i] = read[i].bytes != NULL;
    }
    return EMBTIER_OK;
}

/* Reads the texts of the emitted rows, and takes back the rows whose texts are gone. */
static embtier_status read_texts(embtier_scan *scan, struct output *output,
                                 struct scanned_texts *texts)
{
    embtier_table *table = scan->table;
    const embtier_call_options *options = output->options;
    struct scratch *scratch = scratch_borrow(&table->store->scratch);
    size_t count = output->count;
    struct text *read = NULL;
    uint8_t *kept = scratch_alloc(scratch, count);
    embtier_status status =
        kept ? texts_read_scanned(table, output->keys, count, scratch, &read, kept,
                                  options->damaged_rows ? &output->damaged_rows : NULL)
             : fail_memory();
    if (status != EMBTIER_OK) goto done;

    output->count = keep(output->keys, sizeof *output->keys, kept, count);
    keep(read, sizeof *read, kept, count);
    keep(output->rows,
         decodes_rows(output) ? table->format.dim * sizeof(float) : table->layout.weight_bytes,
         kept, count);
    keep(options->slots, table->layout.state_bytes, kept, count);
    keep(options->counts, sizeof *options->counts, kept, count);
    keep(options->timestamps, sizeof *options->timestamps, kept, count);
    status = hold_texts(scan, output, read, texts);
done:
    scratch_return(&table->store->scratch, scratch);
    return status;
}

embtier_status scan_next_texts(embtier_scan *scan, size_t capacity, int64_t *keys_out,
                               void *rows_out, struct scanned_texts *texts_out, size_t *count_out,
                               const embtier_call_options *options)
{
    if (texts_out && scan->table->definition.key_type != EMBTIER_KEY_TEXT)
        return fail(EMBTIER_INVALID, "table '%s' has integer keys, and so no texts",
                    scan->table->definition.name);
    struct output output = {.table = scan->table, .rows = rows_out, .options = options};
    output.keys = keys_out;
    scan->set.attached = options->only_changed ? ATTACHED_SKIPPED : ATTACHED_READ;
    size_t dirty_done = scan->dirty_done;
    uint64_t position = scan->set.position;
    embtier_status status;
    do {
        status = read_rows(scan, capacity, &output);
        if (status != EMBTIER_OK || !texts_out || output.count == 0) break;
        status = read_texts(scan, &output, texts_out);
    } while (status == EMBTIER_OK && output.count == 0);
    if (status == EMBTIER_OK) {
        *count_out = output.count;
        if (options->damaged_rows) *options->damaged_rows += output.damaged_rows;
    } else {
        scan->dirty_done = dirty_done;
        scan->set.position = position;
    }
    return status;
}

embtier_status scan_next(embtier_scan *scan, size_t capacity, int64_t *keys_out, void *rows_out,
                         size_t *count_out, const embtier_call_options *options)
{
    return scan_next_texts(scan, capacity, keys_out, rows_out, NULL, count_out, options);
}

void scan_close(embtier_scan *scan)
{
    embtier_store *store = scan->table->store;
    if (store->fork_generation != fork_generation()) return;
    mutex_lock(&store->state_lock);
    embtier_scan **link = &store->scans;
    while (*link != scan) link = &(*link)->next;
    *link = scan->next;
    mutex_unlock(&store->state_lock);
    record_set_free(&scan->set);
    file_lock_release(&scan->file_lock);
    free(scan->texts);
    free(scan->dirty_keys);
    table_release(scan->table);
    free(scan);
}
