/* The stages that lookups and writes share. batch.h describes each, and the lock that it needs. */
#include "engine/access/batch.h"

#include <inttypes.h>
#include <string.h>

#include "base/interrupt.h"
#include "engine/writeback/pmem_restore.h"

enum {
    MIN_PARALLEL_KEYS = 1024, /* A smaller batch is done before another thread could help. */
    MAX_SLICES = 16,
    SLICE_KEYS = 2048
};

embtier_status batch_begin(struct batch *batch, embtier_store *store, struct scratch *scratch,
                           size_t tables, size_t key_count, bool reads)
{
    *batch = (struct batch){.store = store,
                            .scratch = scratch,
                            .scratch_lock = PTHREAD_MUTEX_INITIALIZER,
                            .pool = key_count >= MIN_PARALLEL_KEYS ? store->pool : NULL,
                            .read_pool = store->pool,
                            .tables = scratch_alloc(scratch, tables * sizeof *batch->tables),
                            .reads = reads};
    return batch->tables ? EMBTIER_OK : fail_memory();
}

void batch_unpin(struct batch *batch)
{
    for (size_t b = 0; batch->reads && b < batch->table_count; b++)
        for (uint32_t s = 0; s < batch->store->stripe_count; s++)
            ssd_unpin(batch->tables[b].table->ssd, batch->tables[b].stripes[s].records,
                      batch->tables[b].stripes[s].miss_count);
    batch->reads = false;
}

void batch_end(struct batch *batch)
{
    batch_unpin(batch);
    scratch_return(&batch->store->scratch, batch->scratch);
}

void *batch_alloc(struct batch *batch, size_t bytes)
{
    pthread_mutex_lock(&batch->scratch_lock);
    void *memory = scratch_alloc(batch->scratch, bytes);
    pthread_mutex_unlock(&batch->scratch_lock);
    return memory;
}

/* Until the sort divides them among the stripes, stripes[0] points at the arrays of all keys. */
embtier_status batch_add_table(struct batch *batch, struct table_batch table_batch)
{
    struct scratch *scratch = batch->scratch;
    size_t count = table_batch.count, stripe_count = batch->store->stripe_count;
    table_batch.batch = batch;
    table_batch.stripes = scratch_alloc(scratch, stripe_count * sizeof *table_batch.stripes);
    uint64_t *hashes = scratch_alloc(scratch, count * sizeof *hashes);
    /* The work area has four words for each key. It holds the unsorted hashes during the sort, and
     * then each stripe's dedup table. */
    uint32_t *work = scratch_alloc(scratch, 4 * count * sizeof *work);
    uint32_t *words = scratch_alloc(scratch, (5 * count + stripe_count) * sizeof *words);
    struct ssd_record *records = scratch_alloc(scratch, count * sizeof *records);
    if (scratch_failed(scratch)) return fail_memory();
    memset(table_batch.stripes, 0, stripe_count * sizeof *table_batch.stripes);
    table_batch.stripes[0] = (struct stripe_batch){.hashes = hashes,
                                                   .positions = words,
                                                   .sorted_positions = words + count,
                                                   .hit_slots = words + 2 * count,
                                                   .miss_uniques = words + 3 * count,
                                                   .starts = words + 4 * count,
                                                   .records = records,
                                                   .dedup_table = work};
    batch->tables[batch->table_count++] = table_batch;
    return EMBTIER_OK;
}

/* A stable counting sort by stripe. The keys are cut into slices, which threads sort side by
 * side. */
struct sort {
    const struct table_batch *table_batch;
    size_t slice_keys;
    /* For each slice and stripe: first the number of keys, and then where the next one goes. */
    uint32_t cursors[MAX_SLICES][MAX_STRIPES];
};

/* The sort's first pass hashes a slice's keys, and counts those of each stripe. */
static embtier_status count_slice(void *context, size_t slice)
{
    struct sort *sort = context;
    const struct table_batch table_batch = *sort->table_batch;
    uint64_t *restrict unsorted = table_batch.stripes->unsorted_hashes,
                       seed = table_batch.table->hash_seed;
    uint32_t counts[MAX_STRIPES] = {0}, stripe_count = table_batch.table->store->stripe_count;
    size_t end = min_u64((slice + 1) * sort->slice_keys, table_batch.count);
    for (size_t i = slice * sort->slice_keys; i < end; i++) {
        unsorted[i] =
            mix((uint64_t)table_batch.keys[table_batch.positions ? table_batch.positions[i] : i] ^
                seed);
        counts[stripe_of(unsorted[i], stripe_count)]++;
    }
    memcpy(sort->cursors[slice], counts, sizeof counts);
    return EMBTIER_OK;
}

/* The sort's second pass moves each hash and position of a slice to its stripe's range. */
static embtier_status scatter_slice(void *context, size_t slice)
{
    const struct sort *sort = context;
    const struct table_batch table_batch = *sort->table_batch;
    const uint64_t *unsorted = table_batch.stripes->unsorted_hashes;
    uint64_t *restrict hashes = table_batch.stripes->hashes;
    uint32_t *restrict positions = table_batch.stripes->sorted_positions;
    uint32_t cursors[MAX_STRIPES], stripe_count = table_batch.table->store->stripe_count;
    memcpy(cursors, sort->cursors[slice], sizeof cursors);
    size_t end = min_u64((slice + 1) * sort->slice_keys, table_batch.count);
    for (size_t i = slice * sort->slice_keys; i < end; i++) {
        uint32_t place = cursors[stripe_of(unsorted[i], stripe_count)]++;
        hashes[place] = unsorted[i];
        positions[place] = table_batch.positions ? table_batch.positions[i] : (uint32_t)i;
    }
    return EMBTIER_OK;
}

/* Sorts one table's keys, and sets up a stripe_batch over each stripe's range of the arrays. */
static void sort_table(struct table_batch *table_batch, struct pool *pool)
{
    struct sort sort;
    size_t slices =
        clamp(table_batch->count / SLICE_KEYS, 1, min_u64(pool_threads(pool), MAX_SLICES));
    sort.table_batch = table_batch;
    sort.slice_keys = divide_up(table_batch->count, slices);
    pool_run(pool, slices, count_slice, &sort);
    const struct stripe_batch arrays = table_batch->stripes[0];
    for (uint32_t s = 0, offset = 0; s < table_batch->table->store->stripe_count; s++) {
        struct stripe_batch *stripe = &table_batch->stripes[s];
        *stripe = (struct stripe_batch){.table_batch = table_batch,
                                        .table = table_batch->table,
                                        .cache = &table_batch->table->caches[s],
                                        .index = s,
                                        .offset = offset,
                                        .hashes = arrays.hashes + offset,
                                        .positions = arrays.positions + offset,
                                        .hit_uniques = arrays.hit_uniques + offset,
                                        .hit_slots = arrays.hit_slots + offset,
                                        .miss_uniques = arrays.miss_uniques + offset,
                                        .starts = arrays.starts + offset + s,
                                        .records = arrays.records + offset,
                                        .dedup_table = arrays.dedup_table + (size_t)4 * offset};
        for (size_t slice = 0; slice < slices; slice++) {
            uint32_t keys_here = sort.cursors[slice][s];
            sort.cursors[slice][s] = offset;
            offset += keys_here;
        }
        stripe->key_count = offset - stripe->offset;
    }
    pool_run(pool, slices, scatter_slice, &sort);
}

static embtier_status sort_table_task(void *tables, size_t index)
{
    sort_table((struct table_batch *)tables + index, NULL);
    return EMBTIER_OK;
}

void batch_sort(struct batch *batch, size_t first)
{
    /* Threads share the slices of a single table. With several tables, each takes whole tables. */
    if (batch->table_count == first + 1)
        sort_table(&batch->tables[first], batch->pool);
    else
        pool_run(batch->pool, batch->table_count - first, sort_table_task, batch->tables + first);
}

struct run {
    const struct table_batch *tables;
    uint32_t stripe_bits;
    stripe_task *task;
};

static embtier_status run_stripe(void *context, size_t index)
{
    const struct run *run = context;
    struct stripe_batch *stripe =
        &run->tables[index >> run->stripe_bits].stripes[index % (1U << run->stripe_bits)];
    return stripe->key_count ? run->task(stripe) : EMBTIER_OK;
}

embtier_status batch_run(struct batch *batch, size_t first, stripe_task *task)
{
    struct run run = {batch->tables + first, batch->store->geometry.stripe_bits, task};
    return pool_run(batch->pool, (batch->table_count - first) << run.stripe_bits, run_stripe, &run);
}

/* Returns 32 bits by which no index is ordered, so that keys which arrive in an index's order do
 * not cluster in the dedup table. */
static uint64_t rehash(uint64_t hash)
{
    return hash * UINT64_C(0x9E3779B97F4A7C15) >> 32;
}

/* An open-addressed table maps each hash to its unique. A counting sort then groups the positions
 * by unique, and keeps each unique's positions in the caller's order. */
void stripe_batch_dedup(struct stripe_batch *stripe)
{
    uint32_t count = stripe->key_count, uniques = 0;
    uint64_t *hashes = stripe->hashes, table_size = (uint64_t)4 * count;
    uint32_t *restrict table = stripe->dedup_table, *restrict unique_of = stripe->unique_of_key,
                       *restrict repeat_of = stripe->repeat_of_key;
    uint32_t *restrict starts = stripe->starts;
    memset(table, 0xFF, table_size * sizeof *table);
    memset(starts, 0, (count + 1) * sizeof *starts);
    for (uint32_t i = 0; i < count; i++) {
        /* Whether a key is new cannot be predicted, so both cases take one path. An empty entry
         * stands for the next unique, which has just been given this hash. */
        uint64_t hash = hashes[uniques] = hashes[i], place = rehash(hash) * table_size >> 32;
        uint32_t unique;
        while (hashes[unique = (uint32_t)min_u64(table[place], uniques)] != hash)
            place = place + 1 == table_size ? 0 : place + 1;
        table[place] = unique_of[i] = unique;
        uniques += unique == uniques;
        repeat_of[i] = starts[unique + 1]++;
    }
    for (uint32_t unique = 0; unique < uniques; unique++) starts[unique + 1] += starts[unique];
    for (uint32_t i = 0; i < count; i++)
        stripe->positions[starts[unique_of[i]] + repeat_of[i]] = stripe->sorted_positions[i];
    stripe->unique_count = uniques;
}

/* Needs the stripe shared. Prefetches each unique's home bucket and, if that is full, the next
 * three, to which a probe may go on. */
static void prefetch_buckets(const struct table_cache *cache, const uint64_t *hashes,
                             const uint32_t *uniques, size_t count)
{
    const void *homes[PREFETCH_KEYS];
    for (size_t i = 0; i < count; i++) homes[i] = cache_home_bucket(cache, hashes[uniques[i]]);
    prefetch_each(homes, count);
    for (size_t i = 0; i < count; i++) {
        const struct bucket *home = homes[i];
        size_t full = home->slots[LANES - 1] != NO_SLOT;
        for (size_t step = 1; step <= 3; step++) prefetch(home + step * full);
    }
}

/* Needs the stripe shared. Lists as hits the uniques that are still where the last lookup found
 * them, and all others as misses. That lookup has updated the scores of those hits. */
static void take_noted_hits(struct stripe_batch *stripe)
{
    const struct last_lookup *last = stripe->table_batch->last_lookup;
    uint32_t uniques = stripe->unique_count, hits = 0, misses = 0;
    bool valid = last && last->departures[stripe->index] == stripe->cache->arena->departures;
    for (; !valid && misses < uniques; misses++) stripe->miss_uniques[misses] = misses;
    for (uint32_t unique = 0; valid && unique < uniques; unique++) {
        uint32_t position = stripe->positions[stripe->starts[unique]];
        uint32_t slot = last->notes.slots[position];
        if (slot == NO_SLOT || last->notes.hashes[position] != stripe->hashes[unique]) {
            stripe->miss_uniques[misses++] = unique;
            continue;
        }
        assert(cache_find(stripe->cache, stripe->hashes[unique]).slot == slot);
        stripe->hit_uniques[hits] = unique;
        stripe->hit_slots[hits++] = slot;
    }
    stripe->hit_count = hits;
    stripe->miss_count = misses;
}

void stripe_batch_locate(struct stripe_batch *stripe)
{
    assert_held(STRIPE_LOCK);
    embtier_table *table = stripe->table;
    const struct table_cache *cache = stripe->cache;
    struct touch touch = stripe->table_batch->touch;
    const uint64_t *hashes = stripe->hashes;
    take_noted_hits(stripe);
    uint32_t sought = stripe->miss_count, hits = stripe->hit_count, pmem_hits = 0, misses = 0;
    _Atomic uint32_t sink;
    for (uint32_t i = 0; i < sought; i++) {
        if (i % PREFETCH_KEYS == 0)
            prefetch_buckets(cache, hashes, stripe->miss_uniques + i,
                             min_u64(sought - i, PREFETCH_KEYS));
        uint32_t unique = stripe->miss_uniques[i];
        struct entry entry = cache_find(cache, hashes[unique]);
        if (entry.slot == NO_SLOT) {
            stripe->miss_uniques[misses++] = unique;
            continue;
        }
        if (touch.tick != NO_TICK) score_touch(&entry.bucket->scores[entry.lane], touch, &sink);
        stripe->hit_uniques[hits] = unique;
        stripe->hit_slots[hits++] = entry.slot;
    }
    for (uint32_t hit = 0; table->store->pmem.memory && hit < hits; hit++)
        pmem_hits += slot_in_pmem(cache, stripe->hit_slots[hit]);
    if (pmem_hits && touch.tick != NO_TICK) table->placement.pmem_hits += pmem_hits;
    stripe->insertions = cache->insertions;
    stripe->hit_count = hits;
    stripe->miss_count = misses;
    if (misses) stripe_batch_locate_misses(stripe);
}

static uint64_t index_changes(const struct stripe_batch *stripe)
{
    uint32_t partitions = SSD_PARTITIONS >> stripe->table->store->geometry.stripe_bits;
    return ssd_index_changes(stripe->table->ssd, stripe->index * partitions, partitions);
}

void stripe_batch_locate_misses(struct stripe_batch *stripe)
{
    const embtier_table *table = stripe->table;
    uint32_t misses = stripe->miss_count;
    for (uint32_t miss = 0; miss < misses; miss++)
        stripe->records[miss] = (struct ssd_record){
            .head.key = table_key(table, stripe->hashes[stripe->miss_uniques[miss]]),
            .as_stored = table->caches_as_stored};
    ssd_locate(table->ssd, stripe->records, misses);
    if (!stripe->table_batch->batch->reads) return;
    ssd_pin(table->ssd, stripe->records, misses);
    stripe->index_changes = index_changes(stripe);
}

size_t batch_misses(const struct batch *batch)
{
    size_t misses = 0;
    for (size_t b = 0; b < batch->table_count; b++)
        for (uint32_t s = 0; s < batch->store->stripe_count; s++)
            misses += batch->tables[b].stripes[s].miss_count;
    return misses;
}

static embtier_status fail_lost_record(const embtier_table *table, const struct ssd_record *record)
{
    if (record->lost == LOST_UNREAD)
        return fail(EMBTIER_CORRUPT, "table '%s': %s", table->definition.name,
                    embtier_last_error());
    /* Without a packed file's keys, this key may never have existed, and cannot be written. */
    if (record->lost == LOST_MISSING)
        return fail(EMBTIER_CORRUPT,
                    "table '%s' cannot read key %" PRId64 ": %s; put back a copy of the file and "
                    "reopen the store, or give its lost rows up with 'embtier repair'",
                    table->definition.name, record->head.key, embtier_last_error());
    return fail(EMBTIER_CORRUPT,
                "table '%s' has lost key %" PRId64 ": %s; 'embtier verify' names all such keys; "
                "upsert or remove them, or run 'embtier repair'",
                table->definition.name, record->head.key, embtier_last_error());
}

/* Adds the table and key of the first lost record to the message of a failed read. */
static embtier_status fail_lost_key(const struct batch *batch)
{
    for (const struct table_batch *table_batch = batch->tables;
         table_batch < batch->tables + batch->table_count; table_batch++)
        for (const struct stripe_batch *stripe = table_batch->stripes;
             stripe < table_batch->stripes + batch->store->stripe_count; stripe++)
            for (uint32_t miss = 0; miss < stripe->miss_count; miss++)
                if (stripe->records[miss].lost)
                    return fail_lost_record(table_batch->table, &stripe->records[miss]);
    return EMBTIER_CORRUPT;
}

/* A key that seems absent cannot be trusted to be, if its table has lost keys. */
static embtier_status check_absent_keys(const struct batch *batch)
{
    for (size_t b = 0; b < batch->table_count; b++) {
        const struct table_batch *table_batch = &batch->tables[b];
        for (uint32_t s = 0;
             ssd_unnamed_records(table_batch->table->ssd) && s < batch->store->stripe_count; s++)
            for (uint32_t miss = 0; miss < table_batch->stripes[s].miss_count; miss++)
                if (!table_batch->stripes[s].records[miss].address)
                    return table_check_named(table_batch->table);
    }
    return EMBTIER_OK;
}

/* How far evict_while_waiting has got through the batch's stripes. */
struct eviction {
    const struct batch *batch;
    size_t next_stripe;
};

/* The idle step of a batch's reads: it frees slots for the rows in flight, so that eviction
 * overlaps the SSD's latency. Each call works for about 100 microseconds, takes the stripe locks
 * itself, and returns whether to call it again. */
static bool evict_while_waiting(void *context)
{
    enum { STEP_ROWS = 128 };
    struct eviction *eviction = context;
    const struct batch *batch = eviction->batch;
    uint32_t stripe_count = batch->store->stripe_count;
    for (size_t rows = 0; rows < STEP_ROWS; eviction->next_stripe++) {
        if (eviction->next_stripe == batch->table_count * stripe_count ||
            log_is_behind(batch->store->log))
            return false;
        const struct stripe_batch *stripe = &batch->tables[eviction->next_stripe / stripe_count]
                                                 .stripes[eviction->next_stripe % stripe_count];
        size_t wanted = 0;
        for (uint32_t miss = 0; miss < stripe->miss_count; miss++)
            wanted += stripe->records[miss].address != 0;
        if (wanted == 0) continue;
        stripe_batch_lock_exclusive(stripe);
        cache_reserve_ahead(stripe->cache, wanted);
        stripe_batch_unlock(stripe);
        rows += wanted;
    }
    return true;
}

embtier_status batch_read_misses(struct batch *batch, uint64_t *rows_read_out)
{
    embtier_store *store = batch->store;
    size_t misses = batch_misses(batch), rows = 0;
    struct ssd_record **wanted = scratch_alloc(batch->scratch, misses * sizeof(void *));
    size_t first = batch->tables_read;
    batch->tables_read = batch->table_count;
    for (size_t b = first; b < batch->table_count && misses > 0; b++) {
        for (uint32_t s = 0; s < store->stripe_count; s++) {
            const struct stripe_batch *stripe = &batch->tables[b].stripes[s];
            if (!ssd_alloc_rows(batch->tables[b].table->ssd, batch->scratch, stripe->records,
                                stripe->miss_count))
                return fail_memory();

            for (uint32_t miss = 0; miss < stripe->miss_count; miss++)
                if (stripe->records[miss].address) wanted[rows++] = &stripe->records[miss];
        }
    }
    uint64_t reads = 0;
    int64_t start_ns = rows ? now_ns() : 0;
    struct io_caller caller = {rows_read_out ? evict_while_waiting : NULL,
                               &(struct eviction){batch, first * store->stripe_count},
                               batch->read_pool};
    embtier_status status = ssd_read(store->log, batch->scratch, wanted, rows, caller, &reads);
    if (rows_read_out) *rows_read_out = rows;
    if (rows_read_out && rows) {
        if (reads) log_note_waited_read(store->log);
        store->counters.ssd_rows_read += rows;
        store->counters.ssd_reads += reads;
        store->counters.ssd_waits += reads > 0;
        store->counters.ssd_ns += (uint64_t)(now_ns() - start_ns);
    }
    if (status == EMBTIER_OK) return check_absent_keys(batch);
    return status == EMBTIER_CORRUPT ? fail_lost_key(batch) : status;
}

embtier_status batch_confirm_misses(struct batch *batch, enum read_purpose purpose)
{
    if (!batch->reads) return EMBTIER_OK;
    struct ssd_record **wanted =
        scratch_alloc(batch->scratch, batch_misses(batch) * sizeof(void *));
    if (!wanted) return fail_memory();
    size_t count = 0;
    for (size_t b = 0; b < batch->table_count; b++)
        for (const struct stripe_batch *stripe = batch->tables[b].stripes;
             stripe < batch->tables[b].stripes + batch->store->stripe_count; stripe++)
            for (uint32_t miss = 0; miss < stripe->miss_count; miss++)
                if (stripe->records[miss].unconfirmed) wanted[count++] = &stripe->records[miss];
    embtier_status status = ssd_confirm(batch->store->log, batch->scratch, wanted, count, purpose);
    batch_unpin(batch);
    return status == EMBTIER_CORRUPT ? fail_lost_key(batch) : status;
}

static embtier_status dedup_and_locate(struct stripe_batch *stripe)
{
    stripe_batch_dedup(stripe);
    stripe_batch_lock_shared(stripe);
    stripe_batch_locate(stripe);
    stripe_batch_unlock(stripe);
    return EMBTIER_OK;
}

embtier_status batch_find(struct batch *batch, embtier_table *table, const int64_t *keys,
                          size_t count, enum read_purpose purpose)
{
    embtier_store *store = table->store;
    embtier_status status =
        batch_begin(batch, store, scratch_borrow(&store->scratch), 1, count, true);
    if (status == EMBTIER_OK)
        status = batch_add_table(
            batch, (struct table_batch){
                       .table = table, .keys = keys, .count = count, .touch.tick = NO_TICK});
    if (status != EMBTIER_OK) return status;
    batch_sort(batch, 0);
    batch_run(batch, 0, dedup_and_locate);
    return batch_confirm_misses(batch, purpose);
}

/* Needs the stripe exclusively. The row was read with no stripe held. It is a valid result for this
 * call, but may enter the cache only if nobody has written, removed or cached its key since. See S1
 * in engine/core/store.h, L1 in tiers/ssd/log.h, and A1 in tiers/ssd/index_overlay.h. */
static bool still_current(const embtier_table *table, const struct table_cache *cache,
                          uint64_t hash, const struct ssd_record *record, bool same_index)
{
    if (cache_find(cache, hash).slot != NO_SLOT) return false;
    if (ssd_is_about_to_change(table->ssd, record->head.key)) return false;
    assert(!same_index || ssd_address(table->ssd, record->head.key) == record->address);
    return same_index || ssd_is_current(table->ssd, record);
}

void stripe_batch_admit(const struct stripe_batch *stripe, size_t count, bool reloads)
{
    embtier_table *table = stripe->table;
    struct table_cache *cache = stripe->cache;
    uint32_t slots[CHECKSUM_ROWS];
    size_t free_slots = 0, admitted = 0;
    stripe_batch_lock_exclusive(stripe);
    cache_reserve(cache, count, !reloads, &free_slots);
    bool same_index = stripe->index_changes && stripe->index_changes == index_changes(stripe);
    for (uint32_t miss = 0; miss < stripe->miss_count && admitted < free_slots; miss++) {
        const struct ssd_record *record = &stripe->records[miss];
        uint64_t hash = stripe->hashes[stripe->miss_uniques[miss]];
        stripe_batch_prefetch_misses(stripe, miss);
        if (miss % PREFETCH_KEYS == 0 && !same_index)
            ssd_prefetch(table->ssd, record, min_u64(stripe->miss_count - miss, PREFETCH_KEYS));
        if (!record->address || !still_current(table, cache, hash, record, same_index)) continue;
        uint32_t slot = slots[admitted++ % CHECKSUM_ROWS] = cache_alloc_slot(cache);
        cache_insert(cache, slot, hash, stripe->table_batch->touch);
        cache_write(cache, slot, record);
        if (admitted % CHECKSUM_ROWS == 0) pmem_checksum_rows(cache, slots, CHECKSUM_ROWS);
    }
    pmem_checksum_rows(cache, slots, admitted % CHECKSUM_ROWS);
    cache->arena->admissions += admitted;
    stripe_batch_unlock(stripe);
    if (reloads) {
        table->store->counters.reloaded_rows += admitted;
        table->store->counters.reload_refused_rows += count - free_slots;
    }
    log_throttle(table->store->log);
}

void stripe_batch_initialize(const struct stripe_batch *stripe)
{
    enum { AT_ONCE = 64 };
    const embtier_table *table = stripe->table;
    const struct table_definition *definition = &table->definition;
    int64_t keys[AT_ONCE];
    void *rows[AT_ONCE];
    for (uint32_t miss = 0; miss < stripe->miss_count;) {
        size_t count = 0;
        for (; miss < stripe->miss_count && count < AT_ONCE; miss++) {
            const struct ssd_record *record = &stripe->records[miss];
            if (record->address) continue;
            memcpy(record->state, table->fresh_state, table->layout.state_bytes);
            keys[count] = record->head.key;
            rows[count++] = record->weights;
        }
        table->store->kernels->initialize(&definition->initializer, table->format, definition->seed,
                                          keys, rows, count);
    }
}
