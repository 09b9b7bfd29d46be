/* Moving one table to another commit in a single step, beside running lookups. A reader's refresh,
 * a delta and a rollback all do this. The changes wait in an index overlay (A1, A2). A table that
 * is new, or whose records are all replaced, has a key index that no lookup sees yet, and that is
 * filled directly.
 *
 * The steps are begin, any number of changes, announce, publish and end. After a failure, go
 * straight to the end, which undoes the changes. The caller holds COMMIT_LOCK throughout, and keeps
 * writes and compaction off. */
#ifndef ENGINE_DURABILITY_TABLE_UPDATE_H
#define ENGINE_DURABILITY_TABLE_UPDATE_H

#include "engine/core/table.h"
#include "tiers/ssd/index_overlay.h"

/* A zeroed struct has not begun, and may be ended. */
struct table_update {
    embtier_table *table;
    bool is_new, replaces, published;
    struct ssd_table *ssd;         /* The records that the table has once this is published. */
    struct index_overlay *overlay; /* NULL if lookups cannot see those yet. */
    struct old_ssd *replaced; /* With replaces, it holds whichever records the table does not. */
    /* A bit for each partition in which keys change that the overlay does not list. */
    uint64_t changed_partitions;
    uint64_t rolled_back; /* What the table's field of that name becomes. */
};

/* Finds the table of that head's id, or makes it, unlisted. With replaces, the update starts
 * from no records, in place of the table's own. */
embtier_status table_update_begin(struct table_update *update, embtier_store *store,
                                  const struct manifest_table *head, bool replaces);

/* For an update with an overlay: points a key at a record that is live in the log. old_out gets the
 * address that the key index has for the key. same_row says that the record is only compaction's
 * copy of that one. After a failure, the caller must still discard the record. */
embtier_status table_update_put(struct table_update *update, const struct ssd_record *record,
                                bool same_row, uint64_t *old_out);
/* For an update with an overlay: removes a key, unless the update has put a new record for it. Both
 * calls leave it to the caller to add the key's present record to overlay_dead. */
embtier_status table_update_remove(struct table_update *update, int64_t key);

/* Drops the changed keys from the host's cache, and keeps them out of it. */
void table_update_announce(struct table_update *update);
/* Needs CATALOG_LOCK exclusively. Makes all the changes visible, and sets the table's step. */
void table_update_publish(struct table_update *update, uint64_t step);
/* Merges the overlay into the key index, or undoes an update that was not published. */
void table_update_end(struct table_update *update);

#endif
