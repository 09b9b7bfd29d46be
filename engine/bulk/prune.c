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
typedef bool row_predicate(void *context, struct record_head head, const void *weights);

struct filter {
    embtier_table *table;
    row_predicate *rejects;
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
static void visit_dirty(struct filter *filter,
                        void (*visit)(struct filter *, struct table_cache *, uint32_t))
{
    embtier_store *store = filter->table->store;
    for (uint32_t s = 0; s < store->stripe_count; s++) {
        struct table_cache *cache = &filter->table->caches[s];
        stripe_lock_exclusive(store, s);
        for (uint32_t slot = 0;
             (cache->dirty_rows || !store->log) && (slot = cache_next_row(cache, slot)) != NO_SLOT;
             slot++)
            if (cache_head(cache, slot)->dirty || !store->log) visit(filter, cache, slot);
        stripe_unlock(store, s);
    }
}

static void unmark_stale_record(struct filter *filter, struct table_cache *cache, uint32_t slot)
{
    int64_t key = table_key(filter->table, cache_head(cache, slot)->hash);
    record_set_remove(&filter->set, ssd_address(filter->table->ssd, key));
}

static void filter_dirty_row(struct filter *filter, struct table_cache *cache, uint32_t slot)
{

    struct ssd_record record = cached_record(cache, slot);
    if (!filter->rejects(filter->context, record.head, record.weights)) return;
    ssd_unlink(filter->table->ssd, &record, 1);
    if (record.address) ssd_discard(filter->table->ssd, &record, 1);
    cache_erase(cache, slot);
    filter->removed++;
}

static embtier_status filter_records(void *context, struct ssd_record *records, size_t count)
{

    struct filter *filter = context;
    for (size_t i = 0; i < count; i++)
        if (!filter->rejects(filter->context, records[i].head, records[i].weights))
            record_set_remove(&filter->set, records[i].address);
    return EMBTIER_OK;
}

static embtier_status mark(struct filter *filter)
{
    embtier_store *store = filter->table->store;
    if (!store->log) return interrupt_poll();
    filter->set.table = filter->table->ssd;
    embtier_status status = record_set_add_live(&filter->set, NULL);
    if (status != EMBTIER_OK) return status;
    visit_dirty(filter, unmark_stale_record);
    return filter->reads_rows
               ? record_set_read_all(&filter->set, &store->scratch, filter_records, filter, NULL)
               : record_set_read_heads(&filter->set, &store->scratch, filter_records, filter);
}

static void forget_erased(void *context, int64_t key)
{
    struct filter *filter = context;
    embtier_table *table = filter->table;
    cache_forget(&table->caches[stripe_of_key(table, key)], table_hash(table, key));
    filter->removed++;
}

static void sweep(struct filter *filter)
{
    embtier_table *table = filter->table;
    embtier_store *store = table->store;
    visit_dirty(filter, filter_dirty_row);
    for (uint32_t partition = 0; store->log && partition < SSD_PARTITIONS; partition++) {
        uint32_t s = stripe_of_partition(store, partition);
        stripe_lock_exclusive(store, s);
        record_set_erase_keys(&filter->set, partition, forget_erased, filter);
        stripe_unlock(store, s);
    }
    table->rows -= filter->removed;
    if (filter->removed == 0) return;
    table_mark_changed(table);
    table_mark_removal(table);
}

/* Run sieves on frozen tables: all of them, or after a failure none. */
static embtier_status mark_and_sweep(struct filter *filters, size_t count)
{
    embtier_status status = EMBTIER_OK;
    for (size_t i = 0; i < count && status == EMBTIER_OK; i++) status = mark(&filters[i]);
    for (size_t i = 0; i < count; i++) {
        if (status == EMBTIER_OK) sweep(&filters[i]);
        record_set_free(&filters[i].set);
    }
    return status;
}

static embtier_status prune(struct filter *filters, size_t count)
{
    freeze(filters->table);
    embtier_status status = mark_and_sweep(filters, count);
    thaw(filters->table);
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
    struct filter filters[] = {
        {.table = table, .rejects = is_before, .context = &first_kept},
        {.table = table->counts, .rejects = is_before, .context = &first_kept}};
    return prune(filters, table->counts ? 2 : 1);
}

struct norm_limit {
    const embtier_table *table;
    double min_norm;
};

static bool is_small(void *context, struct record_head head, const void *weights)
{
    (void)head;
    const struct norm_limit *norm_limit = context;
    double squares = 0;
    norm_limit->table->store->kernels->squares(norm_limit->table->format, &weights, 1, &squares);
    return sqrt(squares) < norm_limit->min_norm;
}

embtier_status table_remove_small(embtier_table *table, double min_norm)
{
    struct norm_limit norm_limit = {table, min_norm};
    return prune(
        &(struct filter){
            .table = table, .rejects = is_small, .context = &norm_limit, .reads_rows = true},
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
    uint64_t score = by == EMBTIER_BY_FREQUENCY ? head.count : head.timestamp;
    return (__uint128_t)~score << 64 | ((uint64_t)head.key ^ UINT64_C(1) << 63);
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
        struct filter pass = {.table = table, .rejects = note_rank, .context = &ranking};
        status = mark(&pass);
        record_set_free(&pass.set);
        visit_dirty(&pass, filter_dirty_row);
        selection_end_pass(&ranking.selection);
    }
    if (status == EMBTIER_OK)
        status = mark_and_sweep(
            &(struct filter){.table = table, .rejects = is_ranked_out, .context = &ranking}, 1);
    thaw(table);
    selection_free(&ranking.selection);
    return status;
}
