/* Choosing what to pack, and taking a packer through its steps beside other calls. */
#include "engine/durability/pack.h"

#include "engine/catalog/sizing.h"
#include "engine/core/locks.h"
#include "engine/durability/commit.h"
#include "engine/durability/compact.h"
#include "engine/writeback/pmem_restore.h"
#include "tiers/ssd/attached.h"
#include "tiers/ssd/packer.h"

uint64_t overlay_limit(const embtier_store *store, uint64_t rows)
{
    return sizing_log_key_limit(&store->options, rows) / 2 + 1;
}

/* ---- One segment ---- */

static void checksum_moved_row(void *table, int64_t key)
{
    pmem_checksum_moved_row(table, key);
}

/* Needs the locks of packer_begin_publish. It takes the stripe locks, for a few records at a time.
 */
static void move_records(embtier_table *table, struct packer *packer, uint32_t records)
{
    enum { RUN = 4096 };
    embtier_store *store = table->store;
    for (uint32_t begin = 0, end; begin < records; begin = end) {
        end = (uint32_t)min_u64(begin + RUN, records);
        for (uint64_t left = packer_partitions(packer, begin, end); left; left &= left - 1) {
            uint32_t partition = (uint32_t)__builtin_ctzll(left);
            stripe_lock_exclusive(store, stripe_of_partition(store, partition));
            packer_move(packer, begin, end, partition,
                        store->geometry.persistent ? checksum_moved_row : NULL, table);
            stripe_unlock(store, stripe_of_partition(store, partition));
        }
    }
}

static embtier_status publish(embtier_table *table, struct packer *packer, uint32_t records)
{
    embtier_store *store = table->store;
    embtier_status status = table_lock_moving(table);
    if (status != EMBTIER_OK) return status;
    mutex_lock(&store->move_lock);
    status = packer_begin_publish(packer);
    if (status == EMBTIER_OK) {
        move_records(table, packer, records);
        packer_end_publish(packer);
        stripes_wait_for_holders(store);
        if (records) store->durability->compacted = true;
    }
    mutex_unlock(&store->move_lock);
    table_unlock_moving(table);
    return status;
}

/* Needs COMPACT_LOCK. Writes and publishes the packer's next segment. Returns EMBTIER_NOT_FOUND if
 * the table no longer has those records, or the store is closing. */
static embtier_status pack_segment(embtier_table *table, const struct ssd_table *ssd,
                                   struct packer *packer, uint64_t margin_bytes,
                                   uint32_t *records_out)
{
    assert_held(COMPACT_LOCK);
    embtier_status status =
        table->store->durability->stopping ? EMBTIER_NOT_FOUND : table_lock_reading(table);
    if (status != EMBTIER_OK) return status;
    status = table->ssd == ssd ? packer_plan(packer) : EMBTIER_NOT_FOUND;
    table_unlock_reading(table);
    if (status == EMBTIER_OK) status = packer_write(packer, margin_bytes, records_out);
    if (status == EMBTIER_OK) status = publish(table, packer, *records_out);
    packer_release(packer);
    return status;
}

embtier_status pack_rewrite(embtier_table *table, uint64_t first_hash, uint64_t last_hash)
{
    struct packer *packer =
        packer_create(&(struct packer_options){table->ssd, &table->store->scratch, SEGMENT_HASHED,
                                               first_hash, last_hash, .has_sources = true});
    embtier_status status = packer ? EMBTIER_OK : fail_memory();
    for (uint32_t records = 1; records > 0 && status == EMBTIER_OK;) {
        status = pack_segment(table, table->ssd, packer, 0, &records);
        if (status == EMBTIER_OK) table->store->counters.compacted_rows += records;
    }
    packer_free(packer);
    return status;
}

/* ---- One range of a table. All of this needs PACK_LOCK, and the table held. ---- */

struct job {
    embtier_table *table;
    struct packer_options options;
    struct packer *packer;
    struct record_set set; /* The records to pack. */
    uint64_t added;
    uint64_t rows, lowest, highest; /* For a dense job: the set's size, and the sort keys so far. */
};

static struct job job_of(embtier_table *table, enum segment_kind kind)
{
    return (struct job){.table = table,
                        .options = {.pool = &table->store->scratch,
                                    .kind = kind,
                                    .has_sources = true,
                                    .has_heads = true,
                                    .has_state = true},
                        .lowest = UINT64_MAX};
}

static embtier_status add_records(void *context, struct ssd_record *records, size_t count)
{
    struct job *job = context;
    if (job->table->store->durability->stopping) return EMBTIER_NOT_FOUND;
    if (!job->packer && !(job->packer = packer_create(&job->options))) return fail_memory();
    for (size_t i = 0; i < count; i++) job->added += !records[i].lost;
    return packer_add(job->packer, records, count);
}

/* Writes the job's segments if status is EMBTIER_OK, and frees the job. Compaction, and so commits,
 * go on between the segments. */
static embtier_status finish_job(struct job *job, uint64_t margin_bytes, embtier_status status)
{
    embtier_store *store = job->table->store;
    for (uint32_t records = job->packer != NULL; records > 0 && status == EMBTIER_OK;) {
        mutex_lock(&store->compact_lock);
        status = pack_segment(job->table, job->options.table, job->packer, margin_bytes, &records);
        mutex_unlock(&store->compact_lock);
        log_sweep(store->log);
        if (status == EMBTIER_OK) status = log_flush(store->log);
    }
    packer_free(job->packer);
    record_set_free(&job->set);
    log_sweep(store->log);
    return status == EMBTIER_NOT_FOUND ? EMBTIER_OK : status;
}

/* Packs the log's keys in some adjacent partitions. A row that is lost stays in the log. */
static embtier_status pack_partitions(embtier_table *table, uint32_t first, uint32_t count,
                                      uint64_t margin_bytes, uint64_t *packed_out)
{
    enum { SHIFT = 64 - SSD_PARTITION_BITS };
    embtier_store *store = table->store;
    struct job job = job_of(table, SEGMENT_HASHED);
    job.options.first = (uint64_t)first << SHIFT;
    job.options.last = ((uint64_t)(first + count) << SHIFT) - 1;
    if (table_lock_reading(table) != EMBTIER_OK) return EMBTIER_OK;
    job.set.table = job.options.table = table->ssd;
    embtier_status status = EMBTIER_OK;
    for (uint32_t partition = first; partition < first + count && status == EMBTIER_OK;
         partition++) {
        stripe_lock_shared(store, stripe_of_partition(store, partition));
        status = record_set_add_partition(&job.set, partition);
        stripe_unlock(store, stripe_of_partition(store, partition));
    }
    table_unlock_reading(table);
    if (status == EMBTIER_OK)
        status =
            record_set_read_all(&job.set, &store->scratch, add_records, &job, &(struct failure){0});
    *packed_out = job.added;
    return finish_job(&job, margin_bytes, status);
}

/* Returns the table's rows without those that an attached file has, or 0 if it was dropped. */
static uint64_t own_rows(embtier_table *table)
{
    if (!table->definition.tensor_id) return table->rows;
    if (table_lock_reading(table) != EMBTIER_OK) return 0;
    uint64_t rows = table->rows;
    rows -= min_u64(rows, ssd_attached_records(table->ssd));
    table_unlock_reading(table);
    return rows;
}

/* Returns how many partitions to pack at once: enough to fill about two segments. */
static uint32_t partitions_at_once(embtier_table *table)
{
    uint64_t bytes = own_rows(table) * (table->layout.row_bytes + sizeof(int64_t)) + 1;
    uint64_t segment_bytes = table->store->options.segment_bytes;
    if (!segment_bytes) segment_bytes = segment_bytes_for(bytes);
    return 1U << log2_of(clamp(2 * segment_bytes * SSD_PARTITIONS / bytes, 1, SSD_PARTITIONS));
}

/* ---- Large tables ---- */

/* Returns the number of the table's keys in the log if that is too many, and otherwise 0. slack is
 * how many eighths above its limit that is. */
static uint64_t excess_keys(embtier_table *table, uint64_t slack)
{
    uint64_t limit = sizing_log_key_limit(&table->store->options, own_rows(table));
    if (limit == UINT64_MAX || definition_is_counts(&table->definition) ||
        table_lock_reading(table) != EMBTIER_OK)
        return 0;
    uint64_t keys = ssd_counts(table->ssd).logged;
    table_unlock_reading(table);
    return keys > limit + limit / 8 * slack ? keys : 0;
}

static uint32_t fullest_range(embtier_table *table, uint32_t width)
{
    embtier_store *store = table->store;
    uint64_t keys[SSD_PARTITIONS] = {0};
    uint32_t fullest = 0;
    if (table_lock_reading(table) != EMBTIER_OK) return 0;
    for (uint32_t partition = 0; partition < SSD_PARTITIONS; partition++) {
        uint32_t first = partition - partition % width;
        stripe_lock_shared(store, stripe_of_partition(store, partition));
        keys[first] += ssd_logged_keys(table->ssd, partition);
        stripe_unlock(store, stripe_of_partition(store, partition));
        if (keys[first] > keys[fullest]) fullest = first;
    }
    table_unlock_reading(table);
    return fullest;
}

/* Packs the table's fullest range if it has too many keys in the log. Returns whether it did. */
static bool pack_if_due(embtier_table *table, uint64_t slack, bool retries, struct failure *failure)
{
    embtier_store *store = table->store;
    if (excess_keys(table, slack) <= (retries ? 0 : table->pack_retry_keys)) return false;
    mutex_lock(&store->pack_lock);
    uint64_t keys = excess_keys(table, slack), packed = 0;
    embtier_status status = EMBTIER_OK;
    if (keys > (retries ? 0 : table->pack_retry_keys)) {
        /* Leave room for the next commit, which may have to write the whole cache. */
        uint64_t margin_bytes = 1 + min_u64(store->options.dram_bytes + store->options.pmem_bytes,
                                            log_totals(store->log).live_bytes);
        uint32_t width = partitions_at_once(table);
        status = pack_partitions(table, fullest_range(table, width), width, margin_bytes, &packed);
        table->pack_retry_keys = status == EMBTIER_OK && packed ? 0 : keys + keys / 8;
    }
    mutex_unlock(&store->pack_lock);
    /* The log reports damage itself, and a lack of room ends with a commit. */
    if (status != EMBTIER_FULL && status != EMBTIER_CORRUPT && status != EMBTIER_INTERRUPTED)
        failure_keep(failure, status);
    return status == EMBTIER_OK && packed;
}

/* Returns the listed table of that index, held, or NULL past the last. */
static embtier_table *hold_table(embtier_store *store, size_t index)
{
    rwlock_lock_shared(&store->catalog_lock);
    embtier_table *table = index < store->table_count ? store->tables[index] : NULL;
    if (table) table_hold(table);
    rwlock_unlock(&store->catalog_lock);
    return table;
}

void pack_large_tables(embtier_store *store, bool retries)
{
    struct failure failure = {0};
    bool any = false;
    embtier_table *table;
    for (size_t t = 0; (table = hold_table(store, t)); t++) {
        any |= pack_if_due(table, 0, retries, &failure);
        table_release(table);
    }
    if (any || retries || failure.status != EMBTIER_OK)
        health_note(store, TASK_PACK, failure_raise(&failure));
    if (any) log_wake(store->log);
}

void pack_if_behind(embtier_table *table)
{
    embtier_store *store = table->store;
    if (table->rows <= store->options.pack_above_rows || !store->log) return;
    struct failure failure = {0};
    bool any = false;
    while (pack_if_due(table, store->durability->background_running, false, &failure)) any = true;
    if (any || failure.status != EMBTIER_OK) health_note(store, TASK_PACK, failure_raise(&failure));
}

/* ---- All rows ---- */

/* Returns EMBTIER_NOT_FOUND as soon as the keys are too far apart to be consecutive. */
static embtier_status add_dense_records(void *context, struct ssd_record *records, size_t count)
{
    struct job *job = context;
    for (size_t i = 0; i < count; i++) {
        job->lowest = min_u64(job->lowest, dense_sort_key(records[i].head.key));
        job->highest = max_u64(job->highest, dense_sort_key(records[i].head.key));
    }
    if (job->highest - job->lowest >= job->rows) return EMBTIER_NOT_FOUND;
    job->options.first = job->lowest - min_u64(job->lowest, job->rows);
    job->options.last = job->highest + min_u64(UINT64_MAX - job->highest, job->rows);
    return add_records(job, records, count);
}

/* Rewrites the whole table as dense segments, if its keys are consecutive. It does not if nearly
 * all are in dense ones already, or if the disk lacks room for a sorted copy and the result. */
static embtier_status pack_if_dense(embtier_table *table)
{
    embtier_store *store = table->store;
    struct job job = job_of(table, SEGMENT_DENSE);
    /* During a write, a delta or a move, a key may have two live records, and either may survive.
     */
    mutex_lock(&store->compact_lock);
    embtier_status status = table_lock_moving(table);
    if (status == EMBTIER_OK) {
        job.set.table = job.options.table = table->ssd;
        mutex_lock(&store->move_lock);
        status = record_set_add_live(&job.set, NULL);
        mutex_unlock(&store->move_lock);
        table_unlock_moving(table);
    }
    mutex_unlock(&store->compact_lock);
    struct ssd_counts counts = record_set_count(&job.set);
    job.rows = counts.logged + counts.packed;
    if (status == EMBTIER_OK && job.rows - record_set_count_dense(&job.set) > job.rows / 16 &&
        2 * job.rows * table->layout.record_bytes < file_free_bytes(store->directory.text))
        status = record_set_read_all(&job.set, &store->scratch, add_dense_records, &job, NULL);
    /* Hashed segments can do without the rows that are lost. */
    return finish_job(&job, MIB, status == EMBTIER_CORRUPT ? EMBTIER_NOT_FOUND : status);
}

static embtier_status commit_packing(embtier_store *store)
{
    return store_commit(store, &(struct commit_request){.only_if_changed = true}, NULL);
}

static embtier_status pack_table(embtier_table *table)
{
    embtier_store *store = table->store;
    mutex_lock(&store->pack_lock);
    embtier_status status =
        table->definition.tensor_id ? EMBTIER_OK : pack_if_dense(table); /* B3 */
    mutex_unlock(&store->pack_lock);
    uint32_t width = partitions_at_once(table);
    bool has_retried = false;
    for (uint32_t first = 0; first < SSD_PARTITIONS && status == EMBTIER_OK;) {
        mutex_lock(&store->pack_lock);
        status = pack_partitions(table, first, width, MIB, &(uint64_t){0});
        mutex_unlock(&store->pack_lock);
        /* A commit frees the files that were replaced, and mends those that are damaged. */
        has_retried = !has_retried && (status == EMBTIER_FULL || status == EMBTIER_CORRUPT);
        if (has_retried) store->durability->compacted = true;
        if (has_retried || (status == EMBTIER_OK && log_released_bytes(store->log) > GIB))
            status = commit_packing(store);
        if (!has_retried) first += width;
    }
    return status == EMBTIER_FULL ? EMBTIER_IO : status;
}

static embtier_status pack_all(embtier_store *store)
{
    embtier_status status = commit_packing(store);
    embtier_table *table;
    for (size_t t = 0; status == EMBTIER_OK && (table = hold_table(store, t)); t++) {
        if (!definition_is_counts(&table->definition)) status = pack_table(table);
        table_release(table);
    }
    if (status != EMBTIER_OK) return status;
    /* The log's open segments are now mostly dead, and go only once they are sealed. */
    log_seal(store->log, true);
    store->durability->compacted |= log_released_bytes(store->log) > 0;
    return commit_packing(store);
}

/* The background does not compact meanwhile. The commits on the way do. */
embtier_status store_pack(embtier_store *store)
{
    if (!store->log) return commit_packing(store);
    compact_pause_background(store);
    embtier_status status = pack_all(store);
    compact_resume_background(store);
    return status;
}
