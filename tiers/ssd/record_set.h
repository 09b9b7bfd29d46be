/* A set of one table's records: a bitmap for each segment that has some. The set pins those
 * segments, so its records stay readable while the table changes. It is read in the order of the
 * disk. Scans, pruning, compaction and deltas all iterate through one.
 *
 * One thread uses a set at a time. The calls take LOG_LOCK themselves. */
#ifndef TIERS_SSD_RECORD_SET_H
#define TIERS_SSD_RECORD_SET_H

#include "tiers/ssd/log.h"

/* A zeroed struct, with table set, is an empty set. */
struct record_set {
    struct ssd_table *table;
    struct set_segment *segments; /* By the segment's index. */
    size_t segment_count;
    uint64_t position; /* The address at which reading goes on. Set it back to read again. */
    /* What it does with attached records. A named one is read with a head, but no row and no I/O. A
     * skipped one is neither added nor read. */
    enum { ATTACHED_READ, ATTACHED_NAMED, ATTACHED_SKIPPED } attached;
};

/* ---- Building a set ---- */

/* Adds the records that are live now in one segment or, with NULL, in all of the table's. */
embtier_status record_set_add_live(struct record_set *set, struct segment *segment);
/* Adds the records that are known to be lost, live or not. The segment may again be NULL. */
embtier_status record_set_add_lost(struct record_set *set, struct segment *segment);
/* Adds one record, which must be live or pinned. */
embtier_status record_set_add(struct record_set *set, uint64_t address);
/* Stripe shared. Adds the records that one partition of the key index leads to. */
embtier_status record_set_add_partition(struct record_set *set, uint32_t partition);
/* Adds the records that are live in one commit of the table, whose segments are pinned, but not in
 * another commit. Either may be NULL. */
embtier_status record_set_add_difference(struct record_set *set,
                                         const struct manifest_table *stored,
                                         const struct manifest_table *except);
/* Adds the attached records that are dead in a commit of the table, whose segments are pinned. */
embtier_status record_set_add_hidden(struct record_set *set, const struct manifest_table *stored);

/* Both accept any address, 0 included. */
bool record_set_has(const struct record_set *set, uint64_t address);
void record_set_remove(struct record_set *set, uint64_t address);
/* Counts the records of the log, and those of packed segments. */
struct ssd_counts record_set_count(const struct record_set *set);
uint64_t record_set_count_dense(const struct record_set *set);
/* Takes out the packed records, except in the segments that kept has. kept may be NULL. */
void record_set_remove_packed(struct record_set *set, const struct manifest_table *kept);
/* Discards the records that are still live. The key index must lead to none of them. */
void record_set_discard(const struct record_set *set);
/* Stripe shared. Returns true for each key whose packed record is in the set, even if that is dead,
 * and for a few others (B1). */
bool record_set_may_have_packed(const struct record_set *set, int64_t key);

/* Reduces the records that were born and that died between two commits to a delta. It removes from
 * dead each record whose key has a successor in born, and from born each record that compaction
 * copied from base_commit or earlier. It holds at most most_keys keys in memory, by making passes.
 */
embtier_status record_sets_reduce(struct record_set *born, struct record_set *dead,
                                  uint64_t base_commit, uint64_t end_commit, uint64_t most_keys,
                                  struct scratch_pool *pool);

void record_set_free(struct record_set *set);

/* ---- Reading it. No stripe may be held. ---- */

/* Reads the next records into scratch: about a megabyte, at most limit, and none only at the end.
 * If it fails because some are lost, the others are good and the position is past them all. */
embtier_status record_set_read(struct record_set *set, struct scratch *scratch, size_t limit,
                               struct ssd_record **records_out, size_t *count_out);
/* Reads each lost record of such a batch once more, by itself. It fails only for a cause that says
 * nothing about a record. The cause of the first lasting loss is kept in on_loss. */
embtier_status record_set_read_lost_again(const struct record_set *set, struct scratch *scratch,
                                          struct ssd_record *records, size_t count,
                                          struct failure *on_loss);
/* Visits all remaining records, in batches. If on_loss is NULL, a lost record fails the call.
 * Otherwise it is read again, and then visited with its loss_cause. */
embtier_status record_set_read_all(struct record_set *set, struct scratch_pool *pool,
                                   record_visit *visit, void *context, struct failure *on_loss);
/* Visits the heads of all records, in batches, from the footers: only packed rows are read. No
 * segment of the set may have an open block. Returns EMBTIER_CORRUPT if damage has left a record in
 * no footer, or has taken a packed record's key. A damaged packed record that still has its key is
 * visited with its loss_cause, and the timestamp and count of a lost-row marker. */
embtier_status record_set_read_heads(const struct record_set *set, struct scratch_pool *pool,
                                     record_visit *visit, void *context);

/* As record_set_read_heads, for a caller that only ranks the records. A packed record that has lost
 * its key is visited too, with a key that is made up. */
embtier_status record_set_read_ranks(const struct record_set *set, struct scratch_pool *pool,
                                     record_visit *visit, void *context);

/* Visits the packed records, as record_set_read_all does. Attached ones are only named. */
embtier_status record_set_read_packed(const struct record_set *set, struct scratch_pool *pool,
                                      record_visit *visit, void *context, struct failure *on_loss);

/* ---- Its keys in the log, by a pass over one partition of the key index ---- */

struct found_key {
    int64_t key;
    uint64_t address;
};

/* Stripe shared. Lists the keys that lead into the set. The caller frees *keys_out, which starts as
 * NULL, even after a failure. */
embtier_status record_set_find_keys(const struct record_set *set, uint32_t partition,
                                    struct found_key **keys_out, size_t *count_out);
/* Stripe exclusive. Erases those keys, discards their records, and calls erased, unless it is NULL,
 * with each. */
void record_set_erase_keys(const struct record_set *set, uint32_t partition,
                           void (*erased)(void *context, int64_t key), void *context);

#endif
