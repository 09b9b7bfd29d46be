/* The bytes of a segment: records and footers, as docs/format.md gives them. */
#ifndef TIERS_SSD_RECORD_H
#define TIERS_SSD_RECORD_H

#include "base/bits.h"
#include "base/codec.h"

enum {
    BLOCK_ALIGNMENT = 4096,
    RECORD_BITS = 20,
    MAX_SEGMENT_RECORDS = 1 << RECORD_BITS,
    MAX_BLOCK_RECORDS = 16384,
    FOOTER_HEAD_BYTES = 36
};

struct record_head {
    int64_t key;
    uint64_t timestamp;
    uint32_t count;
    uint32_t commit; /* The first commit that could hold this content. Compaction keeps it. */
};

#define RECORD_EXTRA_BYTES (sizeof(struct record_head) + sizeof(uint32_t))
#define MAX_FOOTER_COLUMN_BYTES (MAX_BLOCK_RECORDS * sizeof(struct record_head))

/* Where a footer is. It follows its block's last record, so it also says where the records end. */
struct footer_place {
    uint32_t offset, bytes;
};

static inline uint64_t footer_block_end(struct footer_place place)
{
    return round_up((uint64_t)place.offset + place.bytes, BLOCK_ALIGNMENT);
}

/* A footer's columns point into the buffer that it was decoded to. */
struct footer {
    uint32_t first_record, record_count;
    struct footer_place previous;
    const int64_t *keys;
    const uint64_t *timestamps;
    const uint32_t *counts, *commits;
};

/* Covers the segment's id and the offset, so that bytes in the wrong place do not pass. */
static inline uint32_t placed_checksum(uint64_t segment_id, uint64_t offset, const void *data,
                                       size_t bytes)
{
    return crc32c(0, data, bytes) ^ (uint32_t)mix(segment_id + offset);
}

/* Write the footer of record_count records at their end, and give its place. columns is scratch of
 * MAX_FOOTER_COLUMN_BYTES. */
struct footer_place footer_encode(uint64_t segment_id, uint32_t record_bytes, uint8_t *records,
                                  const struct footer *footer, uint8_t *columns);

embtier_status footer_decode(uint64_t segment_id, uint32_t record_bytes, struct footer_place place,
                             const uint8_t *data, const char *path, uint8_t *columns,
                             struct footer *footer_out);

bool footer_place_is_sane(struct footer_place place, uint32_t record_bytes);

#endif
