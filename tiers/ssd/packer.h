/* Packing: sorting records, and writing them as packed segments of a table's base.
 *
 * The caller adds records in any order. The packer then writes one segment at a time, in the order
 * of the sort keys. A hashed one also takes in the live records of the hashed segments in its
 * range, and so replaces those. Each segment is published before the next is written: every record
 * whose source is still live becomes live in that source's place. So no lock is held against writes
 * while a segment is written, and a packer may be freed between any two.
 *
 * One thread uses a packer at a time. Its memory is bounded, at about 50 MiB. */
#ifndef TIERS_SSD_PACKER_H
#define TIERS_SSD_PACKER_H

#include "tiers/ssd/record_set.h"

struct packer;

struct packer_options {
    struct ssd_table *table;
    struct scratch_pool *pool;
    enum segment_kind kind;
    uint64_t first, last; /* The sort keys to pack. */
    /* The records are the table's own. They keep their addresses pinned until the packer is freed.
     * Otherwise they are new, and no other thread can see the table. */
    bool has_sources;
    /* Without these, all records have the first one's timestamp, count and commit field, and a new
     * row's optimizer state. That keeps the temporary files small. */
    bool has_heads, has_state;
    bool keeps_first; /* A later record of a key is ignored, rather than replacing the earlier. */
};

/* Estimates the memory of a packer that moves rows from a log of that many keys. */
uint64_t packer_usual_bytes(struct row_layout row, uint64_t logged, uint64_t segment_bytes);

/* Returns NULL if memory is short. */
struct packer *packer_create(const struct packer_options *options);
/* It discards a segment that was not published. No stripe may be held. */
void packer_free(struct packer *packer);

/* Adds records. It skips the lost ones, and a later record of a key replaces an earlier one. */
embtier_status packer_add(struct packer *packer, const struct ssd_record *records, size_t count);
/* Takes back the records of a key that were added so far. It needs has_heads. */
embtier_status packer_remove(struct packer *packer, int64_t key);
/* Returns how many more records can be added before it needs temporary files. */
size_t packer_room(const struct packer *packer);

/* For new records: writes and publishes all the segments. on_written, unless it is NULL, gets the
 * number of records in each. */
embtier_status packer_finish(struct packer *packer,
                             void (*on_written)(void *context, uint64_t rows), void *context);

/* ---- The steps for each segment of a table that is in use. COMPACT_LOCK covers them all. ---- */

/* 1. Needs CATALOG_LOCK. Pins the hashed segments that are still to be replaced. */
embtier_status packer_plan(struct packer *packer);
/* 2. Writes the segment, and gives its number of records, which is 0 at the end. Returns
 * EMBTIER_FULL if it would leave less than margin_bytes of the disk free, and EMBTIER_CORRUPT if a
 * segment that it replaces has lost a record. */
embtier_status packer_write(struct packer *packer, uint64_t margin_bytes, uint32_t *records_out);

/* The remaining steps need TABLE_WRITE_LOCK, CATALOG_LOCK and MOVE_LOCK. Only step 3 can fail. They
 * follow a step 2 that wrote nothing as well, and then drop the base's empty segments. */

/* 3. */
embtier_status packer_begin_publish(struct packer *packer);
/* 4. For each run of the records in turn, and each of its partitions in rising order, with that
 * stripe exclusive: makes the records live in place of their sources, and calls moved with each
 * key.
 */
uint64_t packer_partitions(const struct packer *packer, uint32_t begin, uint32_t end);
void packer_move(struct packer *packer, uint32_t begin, uint32_t end, uint32_t partition,
                 void (*moved)(void *context, int64_t key), void *context);
/* 5. Puts the segment in the base. The caller then waits for all holders of a stripe to let go. */
void packer_end_publish(struct packer *packer);
/* 6. Releases the segments that were replaced. It needs no lock. */
void packer_release(struct packer *packer);

#endif
