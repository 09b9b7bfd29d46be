/* Backpressure: refusing writes before the disk is too full to commit them.
 *
 * On a full disk, the commit that frees space must first write every dirty row, into the space that
 * the store holds in reserve. So writes are refused before the dirty rows outgrow that reserve,
 * even if the cache could take more. */
#include <stdatomic.h>

#include "engine/core/locks.h"
#include "engine/writeback/writeback.h"

uint64_t writeback_pending_bytes(embtier_store *store)
{
    uint64_t bytes = log_totals(store->log).unwritten_bytes;
    for (size_t t = 0; t < store->table_count; t++) {
        const embtier_table *table = store->tables[t];
        uint64_t rows = 0;
        for (uint32_t s = 0; s < store->stripe_count && !table->leaving; s++) {
            stripe_lock_shared(store, s);
            rows += table->caches[s].dirty_rows;
            stripe_unlock(store, s);
        }
        bytes += round_up(rows * (table->layout.record_bytes + sizeof(struct record_head)),
                          BLOCK_ALIGNMENT);
    }
    return bytes;
}

embtier_status writeback_admit(embtier_table *table, size_t key_count)
{
    /* A store with a smaller reserve has little to free, so its writes may fill the cache. */
    const uint64_t min_reserve_bytes = 768 * KIB;
    embtier_store *store = table->store;
    embtier_status status = log_resume(store->log);
    uint64_t reserve_bytes = store->reserve_bytes;
    if (status != EMBTIER_OK || reserve_bytes < min_reserve_bytes) return status;
    int64_t bytes =
        (int64_t)(key_count * (table->layout.record_bytes + sizeof(struct record_head)));
    /* Counting the dirty rows and the free space is slow, so each count grants an allowance, and is
     * repeated only when that is spent. */
    if (atomic_fetch_sub(&store->admitted_bytes, bytes) > 0) return EMBTIER_OK;

    uint64_t pending_bytes = writeback_pending_bytes(store),
             free_bytes = file_free_bytes(store->directory.text);
    uint64_t available_bytes = min_u64(free_bytes, INT64_MAX) + reserve_bytes / 2;
    bool fits = pending_bytes <= available_bytes;
    store->admitted_bytes =
        fits ? (int64_t)min_u64((available_bytes - pending_bytes) / 2, 64 * MIB) - bytes : 0;
    if (fits) return EMBTIER_OK;
    return fail(EMBTIER_IO,
                "the disk of '%s' has %s of space left, and %s of changed rows wait to be written, "
                "so no more may change; free some disk space, or drop or prune rows and commit",
                store->directory.text, size_text(free_bytes).text, size_text(pending_bytes).text);
}
