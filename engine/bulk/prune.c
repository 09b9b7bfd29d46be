/* Pruning: restrict, expire and remove_small.
 *
 * A dirty row is judged in the cache, and any other by its record, so nothing is written and it
 * works on a full disk. One pass marks the doomed records, which may fail, and a sweep of the cache
 * and the index removes the rows, which cannot. With no log, the cache is all there is. */
#include "engine/bulk/prune.h"

#include <math.h>

#include "base/interrupt.h"
#include "base/selection.h"
#include "engine/core/locks.h"
#include "tiers/ssd/record_set.h"

/* Whether a row goes. weights is NULL unless the sieve reads rows. */
typedef bool judge(void *context, struct record_head head, const void *weights);

struct sieve {
    embtier_table *table;
    judge *dooms;
    void *context;
    bool reads_rows;
    struct record_set set; /* The live records; once marked, the doomed ones. */
    uint64_t removed;
};

/* From freeze to thaw, no row of the table or its counts moves to the log or within it. */
static void set_pruning(embtier_table *table, bool pruning)
{
    table->pruning = pruning;
    if (table->counts) table->counts->pruning = pruning;
}

static void freeze(embtier_table *table)
{
    assert_held(TABLE_WRITE_LOCK);
    embtier_store *store = table->store;
    mutex_lock(&store->move_lock);
    set_pruning(table, true);
    /* An eviction that has not seen the flag holds its stripe. */
    stripes_wait_for_holders(store);
    if (store->log) log_seal(store->log, false);
}

static void thaw(embtier_table *table)
{
    set_pruning(table, false);
    mutex_unlock(&table->store->move_lock);
}

/* Visit each row that the log lacks or has out of date, with its stripe held exclusive. */
static void visit_dirty(struct sieve *sieve,
                        void (*visit)(struct sieve *, struct table_cache *, uint32_t))
{
    embtier_store *store = sieve->table->store;
    for (uint32_t s = 0; s < store->stripe_count; s++) {
        struct table_cache *cache = &sieve->table->caches[s];
        stripe_lock_exclusive(store, s);
        for (uint32_t slot = 0;
             (cache->dirty_rows || !store->log) && (slot = cache_next_row(cache, slot)) != NO_SLOT;
             slot++)
            if (cache_head(cache, slot)->dirty || !store->log) visit(sieve, cache, slot);
        stripe_unlock(store, s);
    }
}

static void spare_old_record(struct sieve *sieve, struct table_cache *cache, uint32_t slot)
{
    int64_t key = table_key(sieve->table, cache_head(cache, slot)->hash);
    record_set_remove(&sieve->set, ssd_address(sieve->table->ssd, key));
}

static void judge_dirty(struct sieve *sieve, struct table_cache *cache, uint32_t slot)
{

    struct ssd_record record = cached_record(cache, slot);
    if (!sieve->dooms(sieve->context, record.head, record.weights)) return;
    ssd_unlink(sieve->table->ssd, &record, 1);
    if (record.address) ssd_discard(sieve->table->ssd, &record, 1);
    cache_erase(cache, slot);
    sieve->removed++;
}

static embtier_status judge_records(void *context, struct ssd_record *records, size_t count)
{

    struct sieve *sieve = context;
    for (size_t i = 0; i < count; i++)
        if (!sieve->dooms(sieve->context, records[i].head, records[i].weights))
            record_set_remove(&sieve->set, records[i].address);
    return EMBTIER_OK;
}

static embtier_status mark(struct sieve *sieve)
{
    embtier_store *store = sieve->table->store;
    if (!store->log) return interrupt_poll();
    sieve->set.table = sieve->table->ssd;
    embtier_status status = record_set_add_live(&sieve->set, NULL);
    if (status != EMBTIER_OK) return status;
    visit_dirty(sieve, spare_old_record);
    return sieve->reads_rows
               ? record_set_read_all(&sieve->set, &store->scratch, judge_records, sieve, NULL)
               : record_set_read_heads(&sieve->set, &store->scratch, judge_records, sieve);
}

static void forget_erased(void *context, int64_t key)
{
    struct sieve *sieve = context;
    embtier_table *table = sieve->table;
    cache_forget(&table->caches[stripe_of_key(table, key)], table_hash(table, key));
    sieve->removed++;
}

static void sweep(struct sieve *sieve)
{
    embtier_table *table = sieve->table;
    embtier_store *store = table->store;
    visit_dirty(sieve, judge_dirty);
    for (uint32_t partition = 0; store->log && partition < SSD_PARTITIONS; partition++) {
        uint32_t s = stripe_of_partition(store, partition);
        stripe_lock_exclusive(store, s);
        record_set_erase_keys(&sieve->set, partition, forget_erased, sieve);
        stripe_unlock(store, s);
    }
    table->rows -= sieve->removed;
    if (sieve->removed == 0) return;
    table_mark_changed(table);
    table_mark_removal(table);
}

/* Run sieves on frozen tables: all of them, or after a failure none. */
static embtier_status sift(struct sieve *sieves, size_t count)
{
    embtier_status status = EMBTIER_OK;
    for (size_t i = 0; i < count && status == EMBTIER_OK; i++) status = mark(&sieves[i]);
    for (size_t i = 0; i < count; i++) {
        if (status == EMBTIER_OK) sweep(&sieves[i]);
        record_set_free(&sieves[i].set);
    }
    return status;
}

static embtier_status freeze_and_sift(struct sieve *sieves, size_t count)
{
    freeze(sieves->table);
    embtier_status status = sift(sieves, count);
    thaw(sieves->table);
    return status;
}

/* ---- Expiry and small rows ---- */

static bool is_before(void *first_kept, struct record_head head, const void *weights)
{
    (void)weights;
    return head.timestamp < *(const uint64_t *)first_kept;
}

embtier_status table_expire(embtier_table *table, uint64_t older_than)
{
    if (table->step <= older_than) return EMBTIER_OK;
    uint64_t first_kept = table->step - older_than;
    struct sieve sieves[] = {{.table = table, .dooms = is_before, .context = &first_kept},
                             {.table = table->counts, .dooms = is_before, .context = &first_kept}};
    return freeze_and_sift(sieves, table->counts ? 2 : 1);
}

struct smallness {
    const embtier_table *table;
    double min_norm;
};

static bool is_small(void *context, struct record_head head, const void *weights)
{
    (void)head;
    const struct smallness *smallness = context;
    double squares = 0;
    smallness->table->store->kernels->squares(smallness->table->format, &weights, 1, &squares);
    return sqrt(squares) < smallness->min_norm;
}

embtier_status table_remove_small(embtier_table *table, double min_norm)
{
    struct smallness smallness = {table, min_norm};
    return freeze_and_sift(
        &(struct sieve){
            .table = table, .dooms = is_small, .context = &smallness, .reads_rows = true},
        1);
}

/* ---- Restricting ---- */

struct ranking {
    embtier_ranking by;
    struct selection selection;
};

/* Each row's is its own, and the lowest are kept. */
static __uint128_t rank_of(embtier_ranking by, struct record_head head)
{
    uint64_t worth = by == EMBTIER_BY_FREQUENCY ? head.count : head.timestamp;
    return (__uint128_t)~worth << 64 | ((uint64_t)head.key ^ UINT64_C(1) << 63);
}

static bool note_rank(void *context, struct record_head head, const void *weights)
{
    (void)weights;
    struct ranking *ranking = context;
    selection_add(&ranking->selection, rank_of(ranking->by, head));
    return false;
}

static bool is_ranked_out(void *context, struct record_head head, const void *weights)
{
    (void)weights;
    const struct ranking *ranking = context;
    return rank_of(ranking->by, head) >= ranking->selection.low;
}

embtier_status table_restrict(embtier_table *table, uint64_t rows, embtier_ranking by)
{
    if (table->rows <= rows) return EMBTIER_OK;
    struct ranking ranking = {.by = by};
    embtier_status status = selection_begin(&ranking.selection, rows, table->rows);
    freeze(table);
    while (status == EMBTIER_OK && !ranking.selection.done) {
        struct sieve pass = {.table = table, .dooms = note_rank, .context = &ranking};
        status = mark(&pass);
        record_set_free(&pass.set);
        visit_dirty(&pass, judge_dirty);
        selection_end_pass(&ranking.selection);
    }
    if (status == EMBTIER_OK)
        status =
            sift(&(struct sieve){.table = table, .dooms = is_ranked_out, .context = &ranking}, 1);
    thaw(table);
    selection_free(&ranking.selection);
    return status;
}
