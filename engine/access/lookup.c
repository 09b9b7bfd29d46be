/* Lookups in the host's tiers. All of this file needs CATALOG_LOCK, and takes the stripe locks
 * itself.
 *
 * A call is cut into passes, and a pass into chunks, which threads share. The fast path copies or
 * pools a chunk's cache hits in the caller's order, with no sort or dedup. It defers the other keys
 * to the slow path, which takes them through the stages of batch.h. A bag with one missing row is
 * deferred whole, so that its rows are always summed in the same order.
 *
 * The file reads from the bottom up: store_lookup, run_passes, lookup_pass, and the two paths. */
#include <string.h>

#include "base/interrupt.h"
#include "engine/access/access.h"
#include "engine/access/batch.h"
#include "engine/access/prefetch.h"
#include "engine/writeback/writeback.h"

enum {
    MAX_CHUNK_KEYS = 2048, /* Bounds how long a writer waits for a stripe. */
    PASS_KEYS = 1 << 20    /* Bounds the scratch of a huge call. */
};

/* A run of one feature's keys. If the feature is pooled, the run is of whole bags. */
struct chunk {
    const struct feature *feature;
    size_t begin, count, first_bag, bag_count;
    struct touch touch; /* How a hit updates its row's score, by which eviction ranks rows. */
    struct notes notes; /* If the apply wants them, from the feature's first key on. */
    uint32_t position;  /* The index of its first key among the keys of the pass. */
    uint32_t deferred_count, padding_count, pmem_count;
};

/* One pass of a call. */
struct lookup {
    embtier_store *store;
    enum call_kind kind;
    bool may_wait; /* If false, a row on the SSD is not read, and sets would_wait instead. */
    _Atomic bool would_wait;
    struct counters *tally; /* The call's own counts. The store gets them if the call succeeds. */
    struct chunk *chunks;
    size_t chunk_count, key_count;
    /* The positions that the fast path did not serve. Each chunk's list starts at the index of its
     * own position, until add_tables joins the lists. */
    uint32_t *deferred;
    /* The slow path's arrays, indexed by position. rows is NULL where a key is not deferred. */
    int64_t *keys;
    const void **rows;
    bool *absent;
};

/* ---- Writing the output ---- */

/* Writes the pooled rows, or the weight gradients, of a run of bags. rows has an entry for each key
 * of those bags. */
static void emit_bags(const struct feature *feature, size_t first_bag, size_t bag_count,
                      const void *const *rows)
{
    const embtier_call_options *options = &feature->options;
    const struct kernels *kernels = feature->table->store->kernels;
    const int64_t *offsets = feature->offsets + first_bag;
    struct reading reading = {feature->table->cached_format, rows,
                              (size_t)(offsets[bag_count] - *offsets), (float)options->max_norm,
                              options->row_stride};
    struct bags bags = {offsets, bag_count, options->weights ? options->weights + *offsets : NULL,
                        options->combiner};
    if (feature->gradients)
        kernels->weight_gradients(&reading, &bags, feature->gradients + first_bag * reading.stride,
                                  (float *)feature->out + *offsets);
    else
        kernels->pool(&reading, &bags, (float *)feature->out + first_bag * reading.stride);
}

/* Gathers rows as bfloat16, a few at a time, so that their float32 form stays in the CPU's cache.
 */
__attribute__((noinline)) static void gather_bfloat16(const struct kernels *kernels,
                                                      const struct reading *all, uint16_t *out)
{
    float wide[EMBTIER_MAX_DIM];
    uint32_t dim = all->format.dim;
    size_t most = divide_up(EMBTIER_MAX_DIM / 4, dim);
    struct reading some = *all;
    some.stride = dim;
    for (size_t first = 0; first < all->count; first += some.count) {
        some.rows = all->rows + first;
        some.count = min_u64(most, all->count - first);
        for (size_t i = first + most; i < first + 2 * most && i < all->count; i++)
            if (all->rows[i]) prefetch_bytes(all->rows[i], all->format.stored_bytes);
        kernels->gather(&some, wide);
        for (size_t i = 0; i < some.count; i++)
            if (some.rows[i])
                kernels->to_bfloat16(wide + i * dim, 1, dim, 0, out + (first + i) * all->stride);
    }
}

/* Writes a chunk's rows into the caller's array, through the kernels of ops/kernel_loops.h. A NULL
 * row is skipped. In the fast path those are the deferred keys, and in the slow path the others. */
static void emit(const struct chunk *chunk, const void *const *rows)
{
    const struct feature *feature = chunk->feature;
    struct reading reading = {feature->table->cached_format, rows, chunk->count,
                              (float)feature->options.max_norm, feature->options.row_stride};
    if (!feature->out) return;
    if (feature->offsets)
        emit_bags(feature, chunk->first_bag, chunk->bag_count, rows);
    else if (feature->options.out_type == EMBTIER_BFLOAT16)
        gather_bfloat16(feature->table->store->kernels, &reading,
                        (uint16_t *)feature->out + chunk->begin * reading.stride);
    else
        feature->table->store->kernels->gather(
            &reading,
            (uint8_t *)feature->out + chunk->begin * reading.stride * reading.format.value_bytes);
}

/* Returns the index in the chunk of a bag's first key. With no pooling, each key counts as a
 * bag. */
static size_t bag_start(const struct chunk *chunk, size_t bag)
{
    const int64_t *offsets = chunk->feature->offsets;
    return offsets ? (size_t)offsets[chunk->first_bag + bag] - chunk->begin : bag;
}

/* ---- The fast path: cache hits ---- */

/* Needs the stripe shared. Updates a hit's score, and returns its row. sink is a dummy that is
 * written instead when the score need not change: see score_touch. */
static inline const void *touch_hit(const struct table_cache *cache, struct entry entry,
                                    struct touch touch, _Atomic uint32_t *sink)
{
    if (touch.tick != NO_TICK) score_touch(&entry.bucket->scores[entry.lane], touch, sink);
    return cache_row(cache, entry.slot);
}

/* Needs the stripes of caches shared. Points rows at the hits, lists the positions of the misses in
 * deferred, and returns their number.
 *
 * Each stage is a tight loop over the whole chunk: prefetching rows from the probe's loop costs a
 * third more. */
__attribute__((always_inline)) static inline uint32_t
probe_chunk(const struct chunk *chunk, bool takes_notes, const struct table_cache *const *caches,
            const void **rows, uint32_t *deferred)
{
    enum { AHEAD = 48 };
    const int64_t *keys = chunk->feature->keys + chunk->begin;
    uint64_t own_hashes[MAX_CHUNK_KEYS], seed = chunk->feature->table->hash_seed;
    uint32_t *restrict slots = takes_notes ? chunk->notes.slots + chunk->begin : NULL;
    uint64_t *restrict hashes = takes_notes ? chunk->notes.hashes + chunk->begin : own_hashes;
    struct touch touch = chunk->touch;
    const void *homes[MAX_CHUNK_KEYS];
    uint32_t retry_count = 0, deferred_count = 0, count = (uint32_t)chunk->count;
    _Atomic uint32_t sink;
    for (size_t i = 0; i < count; i++) {
        uint64_t hash = hashes[i] = mix((uint64_t)keys[i] ^ seed); /* This is table_hash. */
        homes[i] = cache_home_bucket(caches[hash >> (64 - MAX_STRIPE_BITS)], hash);
    }
    prefetch_each(homes, count);
    for (uint32_t i = 0; i < count; i++) {
        if (i + AHEAD < count) prefetch(homes[i + AHEAD]); /* A chunk's buckets outgrow L1. */
        struct bucket *home = (struct bucket *)homes[i];
        unsigned lane = bucket_match(home, hashes[i]);
        if (__builtin_expect(lane < LANES && home->slots[lane] != NO_SLOT, 1)) {
            struct entry entry = {.bucket = home, .lane = lane, .slot = home->slots[lane]};
            rows[i] = touch_hit(caches[hashes[i] >> (64 - MAX_STRIPE_BITS)], entry, touch, &sink);
            if (takes_notes) slots[i] = entry.slot;
        } else {
            /* The key may have overflowed to the next bucket. It is retried below, so that the
             * other keys do not wait for that bucket to load. */
            prefetch(home + 1);
            deferred[retry_count++] = i;
        }
    }
    for (uint32_t u = 0; u < retry_count; u++) {
        uint32_t i = deferred[u];
        const struct table_cache *cache = caches[hashes[i] >> (64 - MAX_STRIPE_BITS)];
        struct entry entry = cache_find(cache, hashes[i]);
        rows[i] = entry.slot == NO_SLOT ? NULL : touch_hit(cache, entry, touch, &sink);
        if (takes_notes) slots[i] = entry.slot;
        if (!rows[i]) deferred[deferred_count++] = chunk->position + i;
    }
    return deferred_count;
}

/* Rebuilds the chunk's deferred list for pooling and padding: it gets every key of each bag that
 * lacks a row, except the padding keys. If rows is NULL, every bag is deferred. */
static void defer_bags(struct chunk *chunk, const void **rows, uint32_t *deferred)
{
    const struct feature *feature = chunk->feature;
    const int64_t *keys = feature->keys + chunk->begin;
    uint32_t deferred_count = 0;
    for (size_t bag = 0; bag < (feature->offsets ? chunk->bag_count : chunk->count); bag++) {
        size_t begin = bag_start(chunk, bag), end = bag_start(chunk, bag + 1);
        bool complete = rows != NULL;
        for (size_t i = begin; complete && i < end; i++)
            /* NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Branch): bags lie in the chunk. */
            complete = rows[i] || feature_pads(feature, keys[i]);
        for (size_t i = begin; i < end; i++) {
            bool padding = feature_pads(feature, keys[i]);
            if (!padding && complete) continue;
            if (rows)
                rows[i] = padding && !feature->offsets ? feature->table->cached_zero_row : NULL;
            if (padding && feature->options.found) feature->options.found[chunk->begin + i] = 0;
            if (!padding) deferred[deferred_count++] = chunk->position + (uint32_t)i;
            chunk->padding_count += padding;
        }
    }
    chunk->deferred_count = deferred_count;
}

/* Serves one chunk's hits, straight from the cache. It never waits for a lock: a stripe that a
 * writer holds is treated as empty, so only that stripe's keys are deferred. */
static embtier_status lookup_fast_path(void *context, size_t index)
{
    const struct lookup *lookup = context;
    struct chunk *chunk = &lookup->chunks[index];
    const struct feature *feature = chunk->feature;
    embtier_table *table = feature->table;
    embtier_store *store = table->store;
    uint32_t *deferred = lookup->deferred + chunk->position;
    if (feature->options.found) memset(feature->options.found + chunk->begin, 1, chunk->count);
    /* A single bag can be too large for the arrays below. */
    if (chunk->count > MAX_CHUNK_KEYS) {
        for (size_t i = chunk->begin; chunk->notes.slots && i < chunk->begin + chunk->count; i++) {
            chunk->notes.hashes[i] = table_hash(table, feature->keys[i]);
            chunk->notes.slots[i] = NO_SLOT;
        }
        defer_bags(chunk, NULL, deferred);
        return EMBTIER_OK;
    }

    /* A small chunk locks only the stripes that it uses. A larger one tries them all. */
    bool is_small = chunk->count < 2 * (size_t)store->stripe_count;
    uint64_t needed = is_small ? 0 : UINT64_MAX >> (64 - store->stripe_count), locked = 0;
    for (size_t i = 0; is_small && i < chunk->count; i++)
        bit_set(&needed,
                stripe_of(table_hash(table, feature->keys[chunk->begin + i]), store->stripe_count));
    /* caches is indexed by the top MAX_STRIPE_BITS of a hash, so that the probe's shift is a
     * constant. With fewer stripes, each fills several entries. Those of unneeded stripes are
     * never read. */
    const struct table_cache *caches[MAX_STRIPES];
    uint32_t spread = MAX_STRIPES / store->stripe_count;
    for (; needed; needed &= needed - 1) {
        uint32_t s = (uint32_t)__builtin_ctzll(needed);
        if (stripe_try_lock_shared(store, s)) bit_set(&locked, s);
        for (uint32_t i = 0; i < spread; i++)
            caches[s * spread + i] = bit_get(&locked, s) ? &table->caches[s] : &empty_cache;
    }
    const void *rows[MAX_CHUNK_KEYS];
    /* The probe is compiled twice, so that a table that is only read tests nothing for each key. */
    chunk->deferred_count = chunk->notes.slots ? probe_chunk(chunk, true, caches, rows, deferred)
                                               : probe_chunk(chunk, false, caches, rows, deferred);
    if (feature->options.has_padding_key || (feature->offsets && chunk->deferred_count))
        defer_bags(chunk, rows, deferred);
    emit(chunk, rows);
    uint32_t pmem_count = 0;
    for (size_t i = 0; store->pmem.memory && i < chunk->count; i++)
        /* NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): the probe set them all. */
        pmem_count += pmem_holds(&store->pmem, rows[i]);
    chunk->pmem_count = pmem_count;
    for (; locked; locked &= locked - 1) stripe_unlock(store, (uint32_t)__builtin_ctzll(locked));
    return EMBTIER_OK;
}

/* ---- The slow path: deferred keys ---- */

/* Points all positions of a unique at its row, and returns how many they are. */
static uint32_t assign_row(const struct stripe_batch *stripe, uint32_t unique, const void *row,
                           bool absent)
{
    const struct lookup *lookup = stripe->table_batch->context;
    for (uint32_t i = stripe->starts[unique]; i < stripe->starts[unique + 1]; i++) {
        lookup->rows[stripe->positions[i]] = row;
        lookup->absent[stripe->positions[i]] = absent;
    }
    return stripe->starts[unique + 1] - stripe->starts[unique];
}

/* Locates a stripe's deferred keys. Hits are copied to scratch, because the stripe is unlocked
 * before their bags are pooled. */
static embtier_status locate_deferred(struct stripe_batch *stripe)
{
    struct lookup *lookup = stripe->table_batch->context;
    size_t bytes = stripe->table->cached_format.stored_bytes;
    stripe_batch_dedup(stripe);
    stripe_batch_lock_shared(stripe);
    stripe_batch_locate(stripe);
    /* served[false] counts the positions served from DRAM, and served[true] those from PMEM. */
    uint32_t hits = lookup->kind == CALL_LOOKUP ? stripe->hit_count : 0, served[2] = {0};
    uint8_t *copies = hits ? batch_alloc(stripe->table_batch->batch, hits * bytes) : NULL;
    for (uint32_t hit = 0; copies && hit < hits; hit++) {
        enum { AHEAD = 16 };
        if (hit + AHEAD < hits)
            prefetch_bytes(cache_row(stripe->cache, stripe->hit_slots[hit + AHEAD]), bytes);
        memcpy(copies + hit * bytes, cache_row(stripe->cache, stripe->hit_slots[hit]), bytes);
        served[slot_in_pmem(stripe->cache, stripe->hit_slots[hit])] +=
            assign_row(stripe, stripe->hit_uniques[hit], copies + hit * bytes, false);
    }
    stripe_batch_unlock(stripe);
    for (uint32_t miss = 0; !lookup->may_wait && miss < stripe->miss_count; miss++)
        if (stripe->records[miss].address) lookup->would_wait = true;
    if (hits) lookup->tally->cache_hits += served[false] + served[true];
    if (served[true]) lookup->tally->pmem_hits += served[true];
    return hits && !copies ? fail_memory() : EMBTIER_OK;
}

/* After the read, assigns each miss its row or its initial value, and caches the rows that were
 * read. */
static embtier_status serve_misses(struct stripe_batch *stripe)
{
    const struct lookup *lookup = stripe->table_batch->context;
    struct counters *tally = lookup->tally;
    /* served[false] counts the positions read from the SSD, and served[true] the absent ones. */
    uint64_t served[2] = {0}, rows_read = 0;
    for (uint32_t miss = 0; miss < stripe->miss_count; miss++) {
        const struct ssd_record *record = &stripe->records[miss];
        rows_read += record->address != 0;
        if (lookup->kind == CALL_LOOKUP)
            served[!record->address] +=
                assign_row(stripe, stripe->miss_uniques[miss], record->weights, !record->address);
    }
    if (served[true]) {
        stripe_batch_initialize(stripe);
        tally->absent += served[true];
    }
    if (served[false]) tally->ssd_hits += served[false];
    if (stripe->miss_count) {
        uint64_t misses = lookup->kind == CALL_LOOKUP ? stripe->miss_count : rows_read;
        tally->misses += misses;
        stripe->table->misses += misses;
    }
    if (rows_read) stripe_batch_admit(stripe, rows_read, false);
    return EMBTIER_OK;
}

static bool bag_is_deferred(const struct chunk *chunk, const void *const *rows, size_t bag)
{
    for (size_t i = bag_start(chunk, bag); i < bag_start(chunk, bag + 1); i++)
        if (rows[i]) return true;
    return false;
}

/* Writes the output of a chunk's deferred keys, now that all have rows. */
static embtier_status emit_deferred(void *context, size_t index)
{
    const struct lookup *lookup = context;
    const struct chunk *chunk = &lookup->chunks[index];
    const struct feature *feature = chunk->feature;
    const void **rows = lookup->rows + chunk->position;
    bool zeros =
        feature->options.missing == EMBTIER_MISSING_ZEROS || feature->table->definition.tensor_id;
    for (size_t i = 0;
         (zeros || feature->options.found) && chunk->deferred_count && i < chunk->count; i++) {
        if (!rows[i] || !lookup->absent[chunk->position + i]) continue;
        if (!feature_accepts_absent(feature))
            return table_fail_absent(feature->table, feature->keys[chunk->begin + i]);
        if (zeros) rows[i] = feature->table->cached_zero_row;
        if (feature->options.found) feature->options.found[chunk->begin + i] = 0;
    }
    /* An oversized bag, or a chunk with no pooling, takes a single call of the kernel. */
    if (chunk->count > MAX_CHUNK_KEYS || (chunk->deferred_count && !feature->offsets)) {
        emit(chunk, rows);
        return EMBTIER_OK;
    }
    /* Each run of deferred bags takes one call of the kernel. */
    for (size_t bag = 0, end = 0; chunk->deferred_count && bag < chunk->bag_count; bag = ++end) {
        while (end < chunk->bag_count && bag_is_deferred(chunk, rows, end)) end++;
        if (end > bag)
            emit_bags(feature, chunk->first_bag + bag, end - bag, rows + bag_start(chunk, bag));
    }
    return EMBTIER_OK;
}

/* Joins the chunks' deferred lists, and adds a table_batch for each table that has such keys. */
static embtier_status add_tables(struct lookup *lookup, struct batch *batch)
{
    embtier_status status = EMBTIER_OK;
    uint32_t *first = lookup->deferred, *end = first;
    for (size_t c = 0; c < lookup->chunk_count && status == EMBTIER_OK; c++) {
        const struct chunk *chunk = &lookup->chunks[c];
        embtier_table *table = chunk->feature->table;
        for (uint32_t i = 0; i < chunk->deferred_count; i++) {
            uint32_t position = *end++ = lookup->deferred[chunk->position + i];
            lookup->keys[position] =
                chunk->feature->keys[chunk->begin + position - chunk->position];
        }
        if (end == first || (c + 1 < lookup->chunk_count && chunk[1].feature->table == table))
            continue;
        /* The base's index is mapped, so even finding that a key is absent may read the SSD. */
        if (!lookup->may_wait && ssd_has_base(table->ssd)) return WOULD_WAIT;
        if (lookup->kind == CALL_LOOKUP && lookup->may_wait)
            prefetch_await(table, lookup->keys, first, (size_t)(end - first));
        status = batch_add_table(batch, (struct table_batch){.table = table,
                                                             .context = lookup,
                                                             .keys = lookup->keys,
                                                             .positions = first,
                                                             .count = (size_t)(end - first),
                                                             .touch = chunk->touch});
        first = end;
    }
    return status;
}

/* Serves the deferred keys of a pass. It returns scratch to the store's pool, even if it fails. */
static embtier_status lookup_slow_path(struct lookup *lookup, struct scratch *scratch,
                                       size_t deferred_count)
{
    struct batch batch;
    lookup->keys = scratch_alloc(scratch, lookup->key_count * sizeof *lookup->keys);
    lookup->rows = scratch_alloc(scratch, lookup->key_count * sizeof *lookup->rows);
    lookup->absent = scratch_alloc(scratch, lookup->key_count * sizeof *lookup->absent);
    /* If one of those allocations failed, so does the one in batch_begin, which reports it. */
    embtier_status status =
        batch_begin(&batch, lookup->store, scratch,
                    min_u64(lookup->chunk_count, lookup->store->table_count), deferred_count, true);
    /* A prefetch runs in the background, and leaves the pool to the foreground calls. */
    if (lookup->kind != CALL_LOOKUP) batch.pool = batch.read_pool = NULL;
    if (status != EMBTIER_OK) goto done;
    status = add_tables(lookup, &batch);
    if (status != EMBTIER_OK) goto done;

    memset(lookup->rows, 0, lookup->key_count * sizeof *lookup->rows);
    batch_sort(&batch, 0);
    status = batch_run(&batch, 0, locate_deferred);
    if (status == EMBTIER_OK && lookup->would_wait) status = WOULD_WAIT;
    if (status != EMBTIER_OK) goto done;

    uint64_t rows_read = 0;
    status = batch_read_misses(&batch, &rows_read);
    if (lookup->kind != CALL_LOOKUP) lookup->tally->prefetched_rows += rows_read;
    if (status != EMBTIER_OK) goto done;

    status = batch_run(&batch, 0, serve_misses);
    if (status == EMBTIER_OK && lookup->kind == CALL_LOOKUP)
        status = pool_run(batch.pool, lookup->chunk_count, emit_deferred, lookup);
done:
    batch_end(&batch);
    return status;
}

/* ---- Cutting a call into chunks and passes ---- */

/* Runs the fast path on every chunk, and the slow path if any key is left. It returns scratch to
 * the store's pool, even if it fails. */
static embtier_status lookup_pass(struct lookup *lookup, struct scratch *scratch)
{
    embtier_store *store = lookup->store;
    lookup->deferred = scratch_alloc(scratch, lookup->key_count * sizeof *lookup->deferred);
    if (!lookup->deferred) {
        scratch_return(&store->scratch, scratch);
        return fail_memory();
    }
    bool parallel = lookup->kind == CALL_LOOKUP && lookup->key_count > MIN_CHUNK_KEYS;
    int64_t start_ns = now_ns();
    pool_run(parallel ? store->pool : NULL, lookup->chunk_count, lookup_fast_path, lookup);
    size_t deferred_count = 0, pmem_count = 0, unpadded_count = lookup->key_count;
    bool unfinished = false;
    for (const struct chunk *chunk = lookup->chunks; chunk < lookup->chunks + lookup->chunk_count;
         chunk++) {
        deferred_count += chunk->deferred_count;
        unpadded_count -= chunk->padding_count;
        pmem_count += chunk->pmem_count;
        if (chunk->pmem_count && lookup->kind == CALL_LOOKUP)
            chunk->feature->table->placement.pmem_hits += chunk->pmem_count;
        unfinished |= chunk->deferred_count || chunk->count > MAX_CHUNK_KEYS;
    }
    if (lookup->kind == CALL_LOOKUP) {
        lookup->tally->lookups += unpadded_count;
        lookup->tally->cache_hits += unpadded_count - deferred_count;
        if (pmem_count) lookup->tally->pmem_hits += pmem_count;
        lookup->tally->cache_ns += (uint64_t)(now_ns() - start_ns);
    }
    if (unfinished) return lookup_slow_path(lookup, scratch, deferred_count);
    scratch_return(&store->scratch, scratch);
    return EMBTIER_OK;
}

/* Moves chunk on to the feature's next run of at most that many keys, or to one larger bag. Returns
 * false at the feature's end. */
static bool next_chunk(struct chunk *chunk, size_t keys)
{
    const struct feature *feature = chunk->feature;
    chunk->begin += chunk->count;
    chunk->first_bag += chunk->bag_count;
    chunk->count = min_u64(keys, feature->count - chunk->begin);
    if (!feature->offsets) return chunk->count > 0;
    if (chunk->first_bag == feature->bag_count) return false;
    /* A binary search finds the most bags that fit. */
    size_t low = 1, high = min_u64(keys, feature->bag_count - chunk->first_bag);
    while (low < high) {
        size_t middle = (low + high + 1) / 2;
        if (bag_start(chunk, middle) <= keys)
            low = middle;
        else
            high = middle - 1;
    }
    chunk->bag_count = low;
    chunk->count = bag_start(chunk, low);
    return true;
}

/* An iterator over the chunks of a call. */
struct cursor {
    const struct feature *next, *end;
    struct chunk chunk;
    size_t chunk_keys;
    enum call_kind kind;
    struct counters *tally;
};

/* Moves to the call's next chunk, or returns false at the end. On reaching a new table, it advances
 * the placement clock for all of that table's keys. */
static bool cursor_advance(struct cursor *cursor)
{
    while (!cursor->chunk.feature || !next_chunk(&cursor->chunk, cursor->chunk_keys)) {
        if (cursor->next == cursor->end) return false;
        embtier_table *table = cursor->next->table;
        struct notes notes = cursor->chunk.notes;
        if (!cursor->chunk.feature || cursor->chunk.feature->table != table) {
            size_t keys = 0;
            features_of_table(cursor->next, cursor->end, &keys);
            cursor->chunk.touch = placement_begin_call(&table->placement, keys, cursor->kind);
            if (cursor->kind == CALL_LOOKUP && table->max_batch && keys > table->max_batch)
                cursor->tally->oversized_calls++;
            if (cursor->kind == CALL_LOOKUP)
                notes = last_lookup_begin(&table->last_lookup, &table->store->placement, keys,
                                          cursor->tally);
        } else if (notes.slots) {
            notes.hashes += cursor->chunk.feature->count;
            notes.slots += cursor->chunk.feature->count;
        }
        cursor->chunk =
            (struct chunk){.feature = cursor->next++, .touch = cursor->chunk.touch, .notes = notes};
    }
    return true;
}

void counters_add(struct counters *counters, const struct counters *tally)
{
    /* Skipping the zeros spares atomic writes to cache lines that all threads share. */
#define COUNTER(name, help)                                                                        \
    if (tally->name) counters->name += tally->name;
#define INTERNAL_COUNTER COUNTER
#include "engine/core/counters.def"
}

/* Cuts a call into passes of about PASS_KEYS keys, and runs one after another. */
static embtier_status run_passes(embtier_store *store, const struct feature *features, size_t count,
                                 enum call_kind kind, bool may_wait)
{
    assert_held(CATALOG_LOCK);
    struct counters tally = {0};
    size_t keys = 0, bags = 0;
    for (size_t f = 0; f < count; f++) {
        keys += features[f].count;
        bags += features[f].bag_count;
    }
    struct cursor cursor = {.next = features,
                            .end = features + count,
                            .kind = kind,
                            .tally = &tally,
                            .chunk_keys = clamp(divide_up(keys, pool_threads(store->pool)),
                                                MIN_CHUNK_KEYS, MAX_CHUNK_KEYS)};
    /* capacity bounds the chunks of a pass. Any two consecutive chunks of a feature have more than
     * chunk_keys keys, or one of them has that many bags. */
    size_t capacity = 2 * min_u64(keys + bags, PASS_KEYS) / cursor.chunk_keys + 2 * count;
    embtier_status status = EMBTIER_OK;
    for (bool more = cursor_advance(&cursor); more && status == EMBTIER_OK;) {
        struct scratch *scratch = scratch_borrow(&store->scratch);
        struct lookup lookup = {.store = store,
                                .kind = kind,
                                .may_wait = may_wait,
                                .tally = &tally,
                                .chunks = scratch_alloc(scratch, capacity * sizeof(struct chunk))};
        for (;
             more && lookup.chunks && lookup.chunk_count < capacity && lookup.key_count < PASS_KEYS;
             more = cursor_advance(&cursor)) {
            cursor.chunk.position = (uint32_t)lookup.key_count;
            lookup.chunks[lookup.chunk_count++] = cursor.chunk;
            lookup.key_count += cursor.chunk.count;
        }
        status = lookup_pass(&lookup, scratch);
    }
    for (size_t f = 0; f < count; f++)
        last_lookup_end(&features[f].table->last_lookup, &tally, status == EMBTIER_OK);
    /* Reading a hidden table is no lookup of the user's. */
    if (status == EMBTIER_OK && count && !features->table->owner)
        counters_add(&store->counters, &tally);
    for (size_t f = 0; f < count && kind == CALL_LOOKUP && status == EMBTIER_OK; f++)
        table_promote(features[f].table);
    return status;
}

embtier_status store_lookup(embtier_store *store, const struct feature *features, size_t count,
                            enum call_kind kind)
{
    return run_passes(store, features, count, kind, true);
}

embtier_status store_try_lookup(embtier_store *store, const struct feature *features, size_t count)
{
    return run_passes(store, features, count, CALL_LOOKUP, false);
}
