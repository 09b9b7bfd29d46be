/* A small index of the keys that a refresh or a delta changes, in front of a table's key index.
 *
 * The overlay is built beside running lookups, and then activated in one step, however many keys it
 * has. Afterwards it is merged into the key index a few keys at a time. Its life is: create, add
 * and remove, announce, activate, settle every entry, withdraw, free. After a failure, it skips the
 * activation, and settling then undoes it.
 *
 *   A1  From the announcement until the activation, no changed key is cached.
 *   A2  While the overlay is active, ssd_address and ssd_locate look in it first, and take the
 *       records of its dead set for discarded.
 *
 * No other thread changes the table's key index meanwhile, so building reads that with no lock. */
#ifndef TIERS_SSD_INDEX_OVERLAY_H
#define TIERS_SSD_INDEX_OVERLAY_H

#include "tiers/ssd/record_set.h"

struct index_overlay;

/* Returns NULL if memory is short. */
struct index_overlay *overlay_create(struct ssd_table *table);
void overlay_free(struct index_overlay *overlay);

/* Returns the set of all the records that the change replaces or removes, for the caller to fill.
 * They stay live until the caller discards them, but a commit leaves them out. */
struct record_set *overlay_dead(struct index_overlay *overlay);

/* Gives a key a new record. old_address is its present one in the key index; if that is 0, the
 * caller has reserved the key, and a success takes over the reservation. same_row says that the
 * record is only compaction's copy, so that a cached row stays right. */
embtier_status overlay_add(struct index_overlay *overlay, const struct ssd_record *record,
                           uint64_t old_address, bool same_row);
/* Removes a key from the cache and the key index, unless the overlay already gives it a new record.
 */
embtier_status overlay_remove(struct index_overlay *overlay, int64_t key);

/* Makes the overlay visible to ssd_is_about_to_change. */
void overlay_announce(struct index_overlay *overlay);
/* Needs CATALOG_LOCK exclusively. */
void overlay_activate(struct index_overlay *overlay);
/* Hides the overlay again. Returns whether it was announced: if so, a thread that holds a stripe
 * may still be reading it. */
bool overlay_withdraw(struct index_overlay *overlay);

enum overlay_entries { OVERLAY_CHANGED, OVERLAY_MOVED };

/* Lists up to capacity entries of one partition, going on from a cursor that starts at 0. */
size_t overlay_list(const struct index_overlay *overlay, enum overlay_entries entries,
                    uint32_t partition, uint64_t *cursor, struct ssd_record *records_out,
                    size_t capacity);
/* Stripe exclusive. If the overlay is active, merges listed entries into the key index, discards
 * the records that they replace, and returns true. Otherwise it discards their own records. */
bool overlay_settle(struct index_overlay *overlay, struct ssd_record *records, size_t count);

#endif
