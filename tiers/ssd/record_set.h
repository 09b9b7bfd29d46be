/* A set of one table's records, held against compaction and read in the order they lie in. */
#ifndef TIERS_SSD_RECORD_SET_H
#define TIERS_SSD_RECORD_SET_H

#include "tiers/ssd/log/internal.h"

struct view_segment {
    struct segment *segment;
    uint64_t *bits;
    size_t words;
};

/* Zero, with table set, is empty. */
struct view {
    struct log_table *table;
    struct view_segment *slots;
    size_t slot_count;
    uint64_t position; /* The address where reading goes on. Set it back to read again. */
};

/* Add the records that are live now: in one segment, or with NULL in all of the table's. */
embtier_status view_add_live(struct view *view, struct segment *segment);
/* Add the table's records that are known to be lost, live or not. */
embtier_status view_add_lost(struct view *view);
/* Add those that are live in a held segment of a manifest, but not in except, which may be NULL. */
embtier_status view_add_stored(struct view *view, const struct manifest_segment *stored,
                               const struct manifest_segment *except);

/* Any address will do for these. */
bool view_has(const struct view *view, uint64_t address);
void view_remove(struct view *view, uint64_t address);

/* Fetch the next records into scratch: about a megabyte, limit at most, and none only at the end.
 * If some are lost, the others are good and the position is past them all. */
embtier_status view_read(struct view *view, struct scratch *scratch, size_t limit,
                         struct log_record **records_out, size_t *count_out);

/* After a read that lost records: read each of those once more, by itself. It fails only for a
 * cause that says nothing about a record. The first cause of a lasting loss is kept in on_loss. */
embtier_status view_read_lost_again(const struct view *view, struct scratch *scratch,
                                    struct log_record *records, size_t count,
                                    struct failure *on_loss);

/* Call visit on each batch of the remaining records. With on_loss, visit also gets batches that
 * have lost records after view_read_lost_again. */
typedef embtier_status view_visit(void *context, struct scratch *scratch,
                                  struct log_record *records, size_t count);
embtier_status view_read_all(struct view *view, struct scratch_pool *pool, view_visit *visit,
                             void *context, struct failure *on_loss);

/* Visit the footers of each segment that the view holds. None may have an open block. It returns
 * EMBTIER_CORRUPT if damage has left one of the view's records in no footer. */
embtier_status view_walk(const struct view *view, struct scratch_pool *pool, footer_visit *visit,
                         void *context);

/* Make the view's records live again, after they were discarded. */
void view_revive(const struct view *view);

void view_free(struct view *view);

#endif
