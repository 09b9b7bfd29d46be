/* A set of one table's records, held against compaction and read in the order they lie in. */
#ifndef TIERS_SSD_RECORD_SET_H
#define TIERS_SSD_RECORD_SET_H

#include "tiers/ssd/log/internal.h"

struct set_segment {
    struct segment *segment;
    uint64_t *bits;
    size_t words;
};

/* Zero, with table set, is empty. */
struct record_set {
    struct ssd_table *table;
    struct set_segment *segments;
    size_t segment_count;
    uint64_t position; /* The address where reading goes on. Set it back to read again. */
};

/* Add the records that are live now: in one segment, or with NULL in all of the table's. */
embtier_status record_set_add_live(struct record_set *set, struct segment *segment);
/* Add the table's records that are known to be lost, live or not. */
embtier_status record_set_add_lost(struct record_set *set);
/* Add those that are live in a held segment of a manifest, but not in except, which may be NULL. */
embtier_status record_set_add_stored(struct record_set *set, const struct manifest_segment *stored,
                                     const struct manifest_segment *except);

/* Any address will do for these. */
bool record_set_has(const struct record_set *set, uint64_t address);
void record_set_remove(struct record_set *set, uint64_t address);

/* Fetch the next records into scratch: about a megabyte, limit at most, and none only at the end.
 * If some are lost, the others are good and the position is past them all. */
embtier_status record_set_read(struct record_set *set, struct scratch *scratch, size_t limit,
                               struct ssd_record **records_out, size_t *count_out);

/* After a read that lost records: read each of those once more, by itself. It fails only for a
 * cause that says nothing about a record. The first cause of a lasting loss is kept in on_loss. */
embtier_status record_set_read_lost_again(const struct record_set *set, struct scratch *scratch,
                                          struct ssd_record *records, size_t count,
                                          struct failure *on_loss);

/* Call visit on each batch of the remaining records. With on_loss, visit also gets batches that
 * have lost records after record_set_read_lost_again. */
typedef embtier_status record_set_visit(void *context, struct scratch *scratch,
                                        struct ssd_record *records, size_t count);
embtier_status record_set_read_all(struct record_set *set, struct scratch_pool *pool,
                                   record_set_visit *visit, void *context, struct failure *on_loss);

/* Visit the footers of each segment that the record set holds. None may have an open block. It
 * returns EMBTIER_CORRUPT if damage has left one of the record set's records in no footer. */
embtier_status record_set_walk(const struct record_set *set, struct scratch_pool *pool,
                               footer_visit *visit, void *context);

/* Make the record set's records live again, after they were discarded. */
void record_set_revive(const struct record_set *set);

void record_set_free(struct record_set *set);

#endif
