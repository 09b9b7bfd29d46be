/* Writing one packed segment's file, from records that come in the order of their sort keys. */
#ifndef TIERS_SSD_LOG_PACKED_WRITER_H
#define TIERS_SSD_LOG_PACKED_WRITER_H

#include "tiers/ssd/log/internal.h"

struct packed_writer {
    struct segment *segment; /* Pinned, and with no live record. NULL until the first record. */
    struct ssd_table *table;
    struct packed packed;
    struct packed_layout layout;
    uint32_t record_limit, group_records;
    uint64_t *hashes, *sources; /* One of each for every record. */
    uint8_t *buffer;
    size_t mapped_bytes, buffered_bytes;
    uint64_t written_bytes;
};

/* Starts a file in a zeroed writer, which needs packed_writer_end even if this fails. contents has
 * the kind, has_state and the columns' bounds. The file takes up to that many records. */
embtier_status packed_writer_begin(struct packed_writer *writer, struct ssd_table *table,
                                   const struct packed *contents, uint64_t records);
/* record->address is its source, or 0. A state of NULL stands for a new row's. */
embtier_status packed_writer_add(struct packed_writer *writer, uint64_t sort_key,
                                 const struct ssd_record *record);
/* Writes the index. The segment is then readable. It is synced by the first commit that names it.
 */
embtier_status packed_writer_finish(struct packed_writer *writer);
/* Unpins the segment, and leaves the writer zeroed. */
void packed_writer_end(struct packed_writer *writer);

#endif
