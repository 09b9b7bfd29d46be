/* The bytes of a packed segment, as docs/internals/format.md specifies them: sorted records in
 * checksummed groups, and then an index that finds a record from its key's hash. The file has no
 * header, because the manifest describes it. */
#ifndef TIERS_SSD_FORMAT_PACKED_H
#define TIERS_SSD_FORMAT_PACKED_H

#include "tiers/ssd/format/definition.h"
#include "tiers/ssd/format/record.h"

/* A packed segment's records are in the order of their "sort keys". In a hashed one that is the
 * key's hash. A dense one has consecutive keys, and so needs neither keys nor an index. */
enum segment_kind { SEGMENT_LOG, SEGMENT_HASHED, SEGMENT_DENSE, SEGMENT_KINDS };

enum { COLUMN_TIMESTAMP, COLUMN_COUNT, COLUMN_COMMIT, COLUMNS };

enum {
    /* This number stands for a record that a damaged file cannot locate. */
    UNKNOWN_RECORD = MAX_SEGMENT_RECORDS - 1,
    MAX_PACKED_RECORDS = UNKNOWN_RECORD - 1,
    NO_RECORD = MAX_SEGMENT_RECORDS,
    CHUNK_BYTES = 512
};

/* A manifest's description of a segment. It is all zeros for a segment of the log. */
struct packed {
    uint32_t kind, records, chunks;
    uint32_t has_state; /* If it is 0, every row has a new row's optimizer state. */
    uint64_t origin;    /* The sort key of record 0. */
    /* The sort keys that it answers for. No two segments of one kind in a table overlap. */
    uint64_t first, last;
    /* Bounds on each field of the heads. A record stores only its distance from the low one. */
    uint64_t low[COLUMNS], high[COLUMNS];
};

struct packed_layout {
    uint32_t key_bytes, column_bytes[COLUMNS], weight_bytes, state_bytes, record_bytes;
    uint32_t group_records, group_bytes; /* Those of a full group, with its checksum. */
    uint64_t index_offset, file_bytes;
};

struct packed_layout packed_layout(const struct packed *packed, struct row_layout row);
/* Returns whether a description that was read from the disk is within the format's bounds. */
bool packed_is_sane(const struct packed *packed, struct row_layout row, struct footer_place end);

/* Maps between a key and its sort key in a dense segment, which has the order of the keys. */
static inline uint64_t dense_sort_key(int64_t key)
{
    return (uint64_t)key ^ UINT64_C(1) << 63;
}

static inline int64_t dense_key(uint64_t sort_key)
{
    return (int64_t)(sort_key ^ UINT64_C(1) << 63);
}

/* Returns the description of the attached segment that starts at a row of a tensor. */
struct packed packed_attached(uint64_t row, uint64_t tensor_rows);

/* The bytes that one checksum covers, with that checksum, and a record's offset in them. */
struct extent {
    uint64_t offset;
    uint32_t bytes, record_offset;
};

struct extent packed_extent(const struct packed *packed, const struct packed_layout *layout,
                            uint32_t record);

/* Widens the bounds of the columns to take in a head. */
void packed_note_head(struct packed *packed, const struct record_head *head);
void packed_encode_head(const struct packed *packed, const struct packed_layout *layout,
                        const struct record_head *head, uint8_t *record_out);
struct record_head packed_decode_head(const struct packed *packed,
                                      const struct packed_layout *layout, uint32_t number,
                                      const uint8_t *record);

/* ---- The index (packed_index.c) ---- */

/* How many fingerprints there are for each key. It sets the share of absent keys that cost a read.
 * Tests lower it, to make those common. */
extern uint32_t packed_fingerprints_per_key;

/* Encodes the chunk that starts at record first, and returns the number of records that it took.
 * hashes has all count of the segment's. The caller adds the checksum, in the last four bytes. */
uint32_t chunk_encode(const uint64_t *hashes, uint32_t count, uint32_t first, uint8_t *chunk_out);

/* Returns the only record that can have this hash, or NO_RECORD. If the segment has the hash, that
 * is its record. Returns UNKNOWN_RECORD if the index is damaged there. */
uint32_t packed_index_find(const struct packed *packed, const struct packed_layout *layout,
                           uint64_t segment_id, const uint8_t *index, uint64_t hash);
/* These start to load what that call will read into the CPU's cache, for a hash within the range of
 * an index that is not NULL. The second waits for the first, and returns a record near the hash's.
 */
void packed_index_prefetch_search(const struct packed *packed, const uint8_t *index, uint64_t hash);
uint32_t packed_index_prefetch_chunk(const struct packed *packed, const uint8_t *index,
                                     uint64_t hash);
bool packed_index_is_sound(const struct packed *packed, const struct packed_layout *layout,
                           uint64_t segment_id, const uint8_t *index);

/* These estimate the files' size for that many records like a description's, and the RAM of their
 * indexes and liveness bitmaps. */
uint64_t packed_usual_bytes(const struct packed *like, struct row_layout row, uint64_t records);
uint64_t packed_usual_ram_bytes(const struct packed *like, uint64_t records);

#endif
