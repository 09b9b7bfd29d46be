/* The stages that calls share. */
#include "engine/access/batch.h"

#include <inttypes.h>
#include <string.h>

#include "base/interrupt.h"

enum {
    SHARED_KEYS = 1024, /* Fewer are done before another thread could help. */
    MAX_SLICES = 16,
    SLICE_KEYS = 2048
};

embtier_status round_begin(struct round *round, embtier_store *store, struct scratch *scratch,
                           size_t batches, size_t key_count, bool reads)
{
    *round = (struct round){.store = store,
                            .scratch = scratch,
                            .scratch_lock = PTHREAD_MUTEX_INITIALIZER,
                            .pool = key_count >= SHARED_KEYS ? store->pool : NULL,
                            .batches = scratch_take(scratch, batches * sizeof *round->batches),
                            .reads = reads};
    return round->batches ? EMBTIER_OK : fail_memory();
}

void round_release(struct round *round)
{
    for (size_t b = 0; round->reads && b < round->batch_count; b++)
        for (uint32_t s = 0; s < round->store->shard_count; s++)
            log_release(round->store->log, round->batches[b].groups[s].records,
                        round->batches[b].groups[s].miss_count);
    round->reads = false;
}

void round_end(struct round *round)
{
    round_release(round);
    scratch_return(&round->store->scratch, round->scratch);
}

void *round_take(struct round *round, size_t bytes)
{
    pthread_mutex_lock(&round->scratch_lock);
    void *taken = scratch_take(round->scratch, bytes);
    pthread_mutex_unlock(&round->scratch_lock);
    return taken;
}

/* Until the sort, the first group has the whole of each array. */
embtier_status round_add(struct round *round, struct batch batch)
{
    struct scratch *scratch = round->scratch;
    size_t count = batch.count, shard_count = round->store->shard_count;
    batch.round = round;
    batch.groups = scratch_take(scratch, shard_count * sizeof *batch.groups);
    uint64_t *hashes = scratch_take(scratch, count * sizeof *hashes);
    /* Four words for each key: first the unsorted hashes, then each group's table of items. */
    uint32_t *work = scratch_take(scratch, 4 * count * sizeof *work);
    uint32_t *words = scratch_take(scratch, (5 * count + shard_count) * sizeof *words);
    struct log_record *records = scratch_take(scratch, count * sizeof *records);
    if (scratch_failed(scratch)) return fail_memory();
    memset(batch.groups, 0, shard_count * sizeof *batch.groups);
    batch.groups[0] = (struct group){.hashes = hashes,
                                     .positions = words,
                                     .hit_items = words + count,
                                     .hit_slots = words + 2 * count,
                                     .miss_items = words + 3 * count,
                                     .starts = words + 4 * count,
                                     .records = records,
                                     .work = work};
    round->batches[round->batch_count++] = batch;
    return EMBTIER_OK;
}

/* A counting sort by shard, in slices that threads share. It keeps the order within a shard. */
struct sort {
    const struct batch *batch;
    size_t slice_keys;
    uint32_t places[MAX_SLICES][MAX_SHARDS];
};

static embtier_status count_slice(void *context, size_t slice)
{
    struct sort *sort = context;
    const struct batch batch = *sort->batch;
    uint64_t *restrict unsorted = (uint64_t *)batch.groups->work, seed = batch.table->hash_seed;
    uint32_t counts[MAX_SHARDS] = {0}, shard_count = batch.table->store->shard_count;
    size_t end = least((slice + 1) * sort->slice_keys, batch.count);
    for (size_t i = slice * sort->slice_keys; i < end; i++) {
        unsorted[i] = mix((uint64_t)batch.keys[batch.positions ? batch.positions[i] : i] ^ seed);
        counts[shard_of(unsorted[i], shard_count)]++;
    }
    memcpy(sort->places[slice], counts, sizeof counts);
    return EMBTIER_OK;
}

static embtier_status scatter_slice(void *context, size_t slice)
{
    const struct sort *sort = context;
    const struct batch batch = *sort->batch;
    const uint64_t *unsorted = (uint64_t *)batch.groups->work;
    uint64_t *restrict hashes = batch.groups->hashes;
    uint32_t *restrict positions = batch.groups->hit_items;
    uint32_t places[MAX_SHARDS], shard_count = batch.table->store->shard_count;
    memcpy(places, sort->places[slice], sizeof places);
    size_t end = least((slice + 1) * sort->slice_keys, batch.count);
    for (size_t i = slice * sort->slice_keys; i < end; i++) {
        uint32_t place = places[shard_of(unsorted[i], shard_count)]++;
        hashes[place] = unsorted[i];
        positions[place] = batch.positions ? batch.positions[i] : (uint32_t)i;
    }
    return EMBTIER_OK;
}

static void sort_batch(struct batch *batch, struct pool *pool)
{
    struct sort sort;
    size_t slices = clamp(batch->count / SLICE_KEYS, 1, least(pool_threads(pool), MAX_SLICES));
    sort.batch = batch;
    sort.slice_keys = divide_up(batch->count, slices);
    pool_run(pool, slices, count_slice, &sort);
    const struct group whole = batch->groups[0];
    for (uint32_t s = 0, offset = 0; s < batch->table->store->shard_count; s++) {
        struct group *group = &batch->groups[s];
        *group = (struct group){.batch = batch,
                                .shard = s,
                                .offset = offset,
                                .hashes = whole.hashes + offset,
                                .positions = whole.positions + offset,
                                .hit_items = whole.hit_items + offset,
                                .hit_slots = whole.hit_slots + offset,
                                .miss_items = whole.miss_items + offset,
                                .starts = whole.starts + offset + s,
                                .records = whole.records + offset,
                                .work = whole.work + (size_t)4 * offset};
        for (size_t slice = 0; slice < slices; slice++) {
            uint32_t keys_here = sort.places[slice][s];
            sort.places[slice][s] = offset;
            offset += keys_here;
        }
        group->key_count = offset - group->offset;
    }
    pool_run(pool, slices, scatter_slice, &sort);
}

static embtier_status sort_one(void *batches, size_t index)
{
    sort_batch((struct batch *)batches + index, NULL);
    return EMBTIER_OK;
}

void round_sort(struct round *round, size_t first)
{
    if (round->batch_count == first + 1)
        sort_batch(&round->batches[first], round->pool);
    else
        pool_run(round->pool, round->batch_count - first, sort_one, round->batches + first);
}

struct stage {
    const struct batch *batches;
    uint32_t shard_bits;
    group_task *task;
};

static embtier_status run_group(void *context, size_t index)
{
    const struct stage *stage = context;
    struct group *group =
        &stage->batches[index >> stage->shard_bits].groups[index % (1U << stage->shard_bits)];
    return group->key_count ? stage->task(group) : EMBTIER_OK;
}

embtier_status round_run(struct round *round, size_t first, group_task *task)
{
    struct stage stage = {round->batches + first, round->store->plan.shard_bits, task};
    return pool_run(round->pool, (round->batch_count - first) << stage.shard_bits, run_group,
                    &stage);
}

/* 32 bits of a hash that no index is ordered by, so that keys in an index's order do not crowd. */
static uint64_t scatter(uint64_t hash)
{
    return hash * UINT64_C(0x9E3779B97F4A7C15) >> 32;
}

/* On entry hashes has an entry for each key, and hit_items their positions. The arrays that
 * locating fills are free until then, and serve as temporaries. */
void group_find_items(struct group *group)
{
    uint32_t count = group->key_count, items = 0;
    uint64_t *hashes = group->hashes, table_size = (uint64_t)4 * count;
    uint32_t *restrict table = group->work, *restrict item_of = group->hit_slots,
                       *restrict rank_of = group->miss_items;
    uint32_t *restrict starts = group->starts;
    memset(table, 0xFF, table_size * sizeof *table);
    memset(starts, 0, (count + 1) * sizeof *starts);
    for (uint32_t i = 0; i < count; i++) {
        /* Whether a key is new cannot be predicted, so both cases take one path: an empty place
         * stands for the next item, which already holds this hash. */
        uint64_t hash = hashes[items] = hashes[i], place = scatter(hash) * table_size >> 32;
        uint32_t item;
        while (hashes[item = (uint32_t)least(table[place], items)] != hash)
            place = place + 1 == table_size ? 0 : place + 1;
        table[place] = item_of[i] = item;
        items += item == items;
        rank_of[i] = starts[item + 1]++;
    }
    for (uint32_t item = 0; item < items; item++) starts[item + 1] += starts[item];
    for (uint32_t i = 0; i < count; i++)
        group->positions[starts[item_of[i]] + rank_of[i]] = group->hit_items[i];
    group->item_count = items;
}

/* Each home bucket, and the next few where a probe may go on to them. */
static void prefetch_buckets(const struct part *part, const uint64_t *hashes, size_t count)
{
    const void *homes[PREFETCH_ITEMS];
    for (size_t i = 0; i < count; i++) homes[i] = part_home_bucket(part, hashes[i]);
    prefetch_each(homes, count);
    for (size_t i = 0; i < count; i++) {
        const struct bucket *home = homes[i];
        size_t full = home->slots[LANES - 1] != NO_SLOT;
        for (size_t step = 1; step <= 3; step++) prefetch(home + step * full);
    }
}

void group_locate(struct group *group)
{
    embtier_table *table = group->batch->table;
    const struct part *part = group_part(group);
    struct touch touch = group->batch->touch;
    const uint64_t *hashes = group->hashes;
    uint32_t items = group->item_count, hits = 0, pmem_hits = 0, misses = 0;
    _Atomic uint32_t sink;
    for (uint32_t item = 0; item < items; item++) {
        if (item % PREFETCH_ITEMS == 0)
            prefetch_buckets(part, hashes + item, least(items - item, PREFETCH_ITEMS));
        struct entry entry = part_find(part, hashes[item]);
        if (entry.slot == NO_SLOT) {
            group->miss_items[misses++] = item;
            continue;
        }
        if (touch.tick != NO_TICK) score_touch(&entry.bucket->scores[entry.lane], touch, &sink);
        pmem_hits += slot_in_pmem(part, entry.slot);
        group->hit_items[hits] = item;
        group->hit_slots[hits++] = entry.slot;
    }
    if (pmem_hits && touch.tick != NO_TICK) table->pmem_hits += pmem_hits;
    group->insertions = part->insertions;
    group->hit_count = hits;
    group->miss_count = misses;
    for (uint32_t miss = 0; miss < misses; miss++) {
        group_prefetch_misses(group, NULL, &table->log.index, miss);
        uint64_t hash = hashes[group->miss_items[miss]];
        group->records[miss] = (struct log_record){.head.key = table_key(table, hash),
                                                   .address = table_address(table, hash)};
    }
    if (group->batch->round->reads) log_claim(table->log.log, group->records, misses);
}

size_t round_misses(const struct round *round)
{
    size_t misses = 0;
    for (size_t b = 0; b < round->batch_count; b++)
        for (uint32_t s = 0; s < round->store->shard_count; s++)
            misses += round->batches[b].groups[s].miss_count;
    return misses;
}

static embtier_status name_lost(const struct round *round)
{
    for (const struct batch *batch = round->batches; batch < round->batches + round->batch_count;
         batch++)
        for (const struct group *group = batch->groups;
             group < batch->groups + round->store->shard_count; group++)
            for (uint32_t miss = 0; miss < group->miss_count; miss++)
                if (group->records[miss].lost)
                    return fail(EMBTIER_CORRUPT,
                                "table '%s' has lost key %" PRId64 ": %s; 'embtier verify' names "
                                "all such keys; upsert or remove them, or run 'embtier repair'",
                                batch->table->definition.name, group->records[miss].head.key,
                                embtier_last_error());
    return EMBTIER_CORRUPT;
}

struct clearing {
    const struct round *round;
    size_t next_group;
};

/* Evict for the rows that are on their way, about a hundred microseconds' worth at a time. */
static bool make_some_room(void *context)
{
    enum { STEP_ROWS = 128 };
    struct clearing *clearing = context;
    const struct round *round = clearing->round;
    uint32_t shard_count = round->store->shard_count;
    for (size_t rows = 0; rows < STEP_ROWS; clearing->next_group++) {
        if (clearing->next_group == round->batch_count * shard_count ||
            log_is_behind(round->store->log))
            return false;
        const struct group *group = &round->batches[clearing->next_group / shard_count]
                                         .groups[clearing->next_group % shard_count];
        size_t wanted = 0, room = 0;
        for (uint32_t miss = 0; miss < group->miss_count; miss++)
            wanted += group->records[miss].address != 0;
        if (wanted == 0) continue;
        pthread_rwlock_wrlock(group_lock(group));
        room_make(group->batch->table, group->shard, wanted, true, &room);
        pthread_rwlock_unlock(group_lock(group));
        rows += wanted;
    }
    return true;
}

embtier_status round_fetch(struct round *round, uint64_t *rows_read_out)
{
    embtier_store *store = round->store;
    size_t misses = round_misses(round), rows = 0;
    struct log_record **wanted = scratch_take(round->scratch, misses * sizeof(void *));
    for (size_t b = 0; b < round->batch_count && misses > 0; b++) {
        for (uint32_t s = 0; s < store->shard_count; s++) {
            const struct group *group = &round->batches[b].groups[s];
            if (!log_lend_rows(&round->batches[b].table->log, round->scratch, group->records,
                               group->miss_count))
                return fail_memory();
            size_t rows_before = rows;
            for (uint32_t miss = 0; miss < group->miss_count; miss++)
                if (group->records[miss].address) wanted[rows++] = &group->records[miss];
            if (rows - rows_before < group->miss_count &&
                table_check_named(round->batches[b].table) != EMBTIER_OK)
                return EMBTIER_CORRUPT;
        }
    }
    uint64_t reads = 0;
    int64_t start_ns = rows ? now_ns() : 0;
    struct io_chores chores = {rows_read_out ? make_some_room : NULL, &(struct clearing){round, 0}};
    embtier_status status = log_fetch(store->log, round->scratch, wanted, rows, chores, &reads);
    if (rows_read_out) *rows_read_out = rows;
    if (rows_read_out && rows) {
        store->counters.ssd_rows_read += rows;
        store->counters.ssd_reads += reads;
        store->counters.ssd_waits += reads > 0;
        store->counters.ssd_ns += (uint64_t)(now_ns() - start_ns);
    }
    return status == EMBTIER_CORRUPT ? name_lost(round) : status;
}

/* A row was read with no lock held. It is right for this call, but may enter the cache only if
 * nobody has written, removed or cached the key since (S1, L1, A1). */
static bool still_current(const embtier_table *table, const struct part *part, uint64_t hash,
                          const struct log_record *record)
{
    if (part_find(part, hash).slot != NO_SLOT) return false;
    if (table_is_about_to_change(table, hash)) return false;
    return table_address(table, hash) == record->address;
}

void group_admit(const struct group *group, size_t count, bool reloads)
{
    embtier_table *table = group->batch->table;
    struct part *part = group_part(group);
    uint32_t slots[SEAL_ROWS];
    size_t room = 0, admitted = 0;
    pthread_rwlock_wrlock(group_lock(group));
    room_make(table, group->shard, count, !reloads, &room);
    for (uint32_t miss = 0; miss < group->miss_count && admitted < room; miss++) {
        const struct log_record *record = &group->records[miss];
        uint64_t hash = group->hashes[group->miss_items[miss]];
        group_prefetch_misses(group, part, &table->log.index, miss);
        if (!record->address || !still_current(table, part, hash, record)) continue;
        uint32_t slot = slots[admitted++ % SEAL_ROWS] = part_take(part);
        part_insert(part, slot, hash, group->batch->touch);
        part_write(part, slot, record);
        if (admitted % SEAL_ROWS == 0) persist_seal(part, slots, SEAL_ROWS);
    }
    persist_seal(part, slots, admitted % SEAL_ROWS);
    part->cache->admissions += admitted;
    pthread_rwlock_unlock(group_lock(group));
    if (reloads) {
        table->store->reloader.rows += admitted;
        table->store->reloader.refused_rows += count - room;
    }
    log_pace(table->log.log);
}

void group_initialize(const struct group *group)
{
    enum { AT_ONCE = 64 };
    const embtier_table *table = group->batch->table;
    const struct table_definition *definition = &table->definition;
    int64_t keys[AT_ONCE];
    void *rows[AT_ONCE];
    for (uint32_t miss = 0; miss < group->miss_count;) {
        size_t count = 0;
        for (; miss < group->miss_count && count < AT_ONCE; miss++) {
            const struct log_record *record = &group->records[miss];
            if (record->address) continue;
            memcpy(record->slots, table->fresh_slots, table->slot_bytes);
            keys[count] = record->head.key;
            rows[count++] = record->weights;
        }
        table->store->kernels->initialize(&definition->initializer, table->format, definition->seed,
                                          keys, rows, count);
    }
}
