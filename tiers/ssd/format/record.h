/* The bytes of a segment: records and footers, as docs/internals/format.md specifies them. */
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
    /* The low bits of a commit's number: see record_commit. Compaction preserves them. */
    uint32_t commit;
};

/* This bit of a timestamp makes the record a marker for a row that was lost to damage. */
#define RECORD_LOST (UINT64_C(1) << 63)

/* Expands a record's 32-bit commit field to a full number, given a commit in which it is live. The
 * result is the first commit that could hold its content, or a later one. It can be one above
 * live_in_commit, because a failed attempt at a commit has already advanced the field. A record
 * that is 2^32 commits old looks newer than it is, which only costs extra work. */
static inline uint64_t record_commit(uint32_t stamp, uint64_t live_in_commit)
{
    return live_in_commit + 1 - (uint32_t)(live_in_commit + 1 - stamp);
}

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

/* Returns a checksum that also covers the segment's id and the offset, so that misplaced bytes fail
 * it. */
static inline uint32_t salted_crc(uint64_t segment_id, uint64_t offset, const void *data,
                                  size_t bytes)
{
    return crc32c(0, data, bytes) ^ (uint32_t)mix(segment_id + offset);
}

/* Returns whether the record at that offset of the segment passes its checksum. */
bool record_is_sound(uint64_t segment_id, uint64_t offset, const uint8_t *data,
                     uint32_t record_bytes);

/* Fills the columns of a footer whose record_count is set, from the heads of its records. */
void footer_fill(struct footer *footer, const uint8_t *records, uint32_t record_bytes,
                 uint8_t *columns);

/* Writes a block's footer right after its records, and returns its place. columns is scratch of
 * MAX_FOOTER_COLUMN_BYTES. */
struct footer_place footer_encode(uint64_t segment_id, uint32_t record_bytes, uint8_t *records,
                                  struct footer *footer, uint8_t *columns);

/* Verifies the footer in data, and unpacks it into columns. path is only for error messages. */
embtier_status footer_decode(uint64_t segment_id, uint32_t record_bytes, struct footer_place place,
                             const uint8_t *data, const char *path, uint8_t *columns,
                             struct footer *footer_out);

/* Returns whether a footer may start at data, which has at least a record's bytes. */
bool footer_has_magic(const uint8_t *data);
/* Returns the length, up to limit, at which the footer in data passes its checksum, or else 0. */
uint32_t footer_find_bytes(uint64_t segment_id, uint32_t offset, const uint8_t *data,
                           uint32_t limit);

/* Returns whether a place that was read from the disk is within the format's bounds. */
bool footer_place_is_sane(struct footer_place place, uint32_t record_bytes);

#endif
