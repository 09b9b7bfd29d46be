/* Pruning: restrict, expire and remove_small. All of this file needs the table locked for writing.
 *
 * A dirty row is tested in the cache, and any other row by its record, so no row is written and
 * pruning works on a full disk. The mark phase finds the records to remove, and may fail. The sweep
 * then removes the rows from the cache and the key index, and cannot fail. A store with no log has
 * only the cache to sweep. */
#include "engine/bulk/prune.h"

#include <math.h>

#include "base/interrupt.h"
#include "base/selection.h"
#include "engine/core/locks.h"
#include "tiers/ssd/record_set.h"

/* Returns whether to remove a row. weights may be NULL unless the filter has reads_rows. */
typedef bool row_predicate(void *context, struct record_head head, const void *weights);

/* One pruning of one table. */
struct filter {
    embtier_table *table;
    row_predicate *rejects;
    void *context;
    bool reads_rows;
    struct record_set set; /* Starts as the live records. mark leaves only those to remove. */
    uint64_t removed;
};

static void set_pruning(embtier_table *table, bool pruning)
{
    table->pruning = pruning;
    if (table->counts) table->counts->pruning = pruning;
}

/* Until thaw, no row of the table or of its counts moves to the log or within it. It takes
 * MOVE_LOCK, which stops compaction, and sets the flag that stops write-back. */
static void freeze(embtier_table *table)
{
    assert_held(TABLE_WRITE_LOCK);
    embtier_store *store = table->store;
    mutex_lock(&store->move_lock);
    set_pruning(table, true);
    /* An eviction that began before the flag was set still holds its stripe. */
    stripes_wait_for_holders(store);
    /* record_set_read_ranks needs the log to have no open block. */
    if (store->log) log_seal(store->log, false);
}

static void thaw(embtier_table *table)
{
    set_pruning(table, false);
    mutex_unlock(&table->store->move_lock);
}

/* Visits each cached row that the log lacks or has out of date. It takes each stripe's lock
 * exclusively, and holds it during the visits. */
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

/* A dirty row's record is out of date, and must not decide whether the row goes. */
static void unmark_stale_record(struct filter *filter, struct table_cache *cache, uint32_t slot)
{
    int64_t key = table_key(filter->table, cache_head(cache, slot)->hash);
    record_set_remove(&filter->set, present_address(cache, key));
}

/* Needs the stripe exclusively. Removes a dirty row and its old record, if the filter rejects
 * it. */
static void filter_dirty_row(struct filter *filter, struct table_cache *cache, uint32_t slot)
{
    struct ssd_record record = cached_record(cache, slot);
    if (!filter->rejects(filter->context, record.head, record.weights)) return;
    ssd_unlink(filter->table->ssd, &record, 1);
    if (record.address) ssd_discard(filter->table->ssd, &record, 1);
    cache_erase(cache, slot);
    filter->removed++;
}

/* Takes the records that are to stay out of the set. */
static embtier_status filter_records(void *context, struct ssd_record *records, size_t count)
{
    struct filter *filter = context;
    for (size_t i = 0; i < count; i++)
        if (!filter->rejects(filter->context, records[i].head, records[i].weights))
            record_set_remove(&filter->set, records[i].address);
    return EMBTIER_OK;
}

/* Needs the table frozen. Fills the filter's set with the records to remove, and changes no row. */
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
               : record_set_read_ranks(&filter->set, &store->scratch, filter_records, filter);
}

/* Needs the stripe exclusively. Drops the clean cached copy of a key that was erased from the
 * index. */
static void forget_erased(void *context, int64_t key)
{
    struct filter *filter = context;
    embtier_table *table = filter->table;
    cache_forget(&table->caches[stripe_of_key(table, key)], table_hash(table, key));
    filter->removed++;
}

/* Discards the marked records of the base. Their keys are unknown, so each clean cached row is
 * checked against them afterwards, when no lookup can cache them again. It takes the stripe locks.
 */
static void sweep_base(struct filter *filter)
{
    embtier_table *table = filter->table;
    uint64_t records = record_set_count(&filter->set).packed;
    if (records == 0) return;
    record_set_discard(&filter->set);
    filter->removed += records;
    for (uint32_t s = 0; s < table->store->stripe_count; s++) {
        struct table_cache *cache = &table->caches[s];
        stripe_lock_exclusive(table->store, s);
        for (uint32_t slot = 0; (slot = cache_next_row(cache, slot)) != NO_SLOT; slot++) {
            const struct row_head *head = cache_head(cache, slot);
            if (!head->dirty &&
                record_set_may_have_packed(&filter->set, table_key(table, head->hash)))
                cache_erase(cache, slot);
        }
        stripe_unlock(table->store, s);
    }
}

/* Needs the table frozen. Removes the rejected dirty rows and the marked records. It takes the
 * stripe locks. */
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
    sweep_base(filter);
    table->rows -= filter->removed;
    if (filter->removed == 0) return;
    table_mark_changed(table);
    table_mark_removal(table);
}

/* Needs the tables frozen. Marks for every filter before it sweeps for any, so a failure removes
 * nothing. */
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

/* Runs the filter of a table and, if count is 2, that of its counts. */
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

/* Returns a row's rank, which is unique: by falling count or timestamp, and then by rising key. The
 * lowest ranks are kept. */
static __uint128_t rank_of(embtier_ranking by, struct record_head head)
{
    uint64_t score = by == EMBTIER_BY_FREQUENCY ? head.count : head.timestamp;
    return (__uint128_t)~score << 64 | ((uint64_t)head.key ^ UINT64_C(1) << 63);
}

/* A row_predicate that rejects nothing, and feeds every row's rank to the selection. */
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
    /* These passes remove nothing. They find the lowest rank that must go. */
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
