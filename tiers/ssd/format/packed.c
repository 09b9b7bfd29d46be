/* The layout of a packed segment, and the heads of its records. */
#include "tiers/ssd/format/packed.h"

#include <string.h>

/* Narrow records share a checksum, so that checksums take about 3% of a file at most. */
enum { MIN_GROUP_BYTES = 128 };

struct packed_layout packed_layout(const struct packed *packed, struct row_layout row)
{
    struct packed_layout layout = {.key_bytes =
                                       packed->kind == SEGMENT_HASHED ? sizeof(int64_t) : 0,
                                   .weight_bytes = row.weight_bytes,
                                   .state_bytes = packed->has_state ? row.state_bytes : 0};
    layout.record_bytes = layout.key_bytes + layout.weight_bytes + layout.state_bytes;
    for (int column = 0; column < COLUMNS; column++) {
        uint64_t span = packed->high[column] - packed->low[column];
        layout.record_bytes += layout.column_bytes[column] = span ? log2_of(span) / 8 + 1 : 0;
    }
    layout.group_records = (uint32_t)divide_up(MIN_GROUP_BYTES, layout.record_bytes);
    layout.group_bytes = layout.group_records * layout.record_bytes + sizeof(uint32_t);
    layout.index_offset =
        round_up((uint64_t)packed->records * layout.record_bytes +
                     divide_up(packed->records, layout.group_records) * sizeof(uint32_t),
                 CHUNK_BYTES);
    layout.file_bytes =
        round_up(layout.index_offset + (uint64_t)packed->chunks * CHUNK_BYTES, BLOCK_ALIGNMENT);
    return layout;
}

bool packed_is_sane(const struct packed *packed, struct row_layout row, struct footer_place end)
{
    const uint64_t most[COLUMNS] = {(UINT64_C(1) << 56) - 1, UINT32_MAX, UINT32_MAX};
    bool sane = packed->records > 0 && packed->records <= MAX_PACKED_RECORDS &&
                packed->origin <= packed->first && packed->first <= packed->last;
    for (int column = 0; column < COLUMNS; column++)
        sane &= packed->low[column] <= packed->high[column] && packed->high[column] <= most[column];
    if (packed->kind == SEGMENT_DENSE)
        sane &= packed->chunks == 0 && packed->last - packed->origin == packed->records - 1;
    else
        sane &= packed->kind == SEGMENT_HASHED && packed->chunks - 1 < packed->records;
    return sane && end.bytes == 0 && end.offset == packed_layout(packed, row).file_bytes;
}

struct packed packed_attached(uint64_t row, uint64_t tensor_rows)
{
    uint32_t records = (uint32_t)min_u64(tensor_rows - row, MAX_PACKED_RECORDS);
    uint64_t origin = dense_sort_key((int64_t)row);
    return (struct packed){SEGMENT_DENSE, records, .origin = origin, .first = origin,
                           .last = origin + records - 1};
}

struct extent packed_extent(const struct packed *packed, const struct packed_layout *layout,
                            uint32_t record)
{
    uint32_t group = record / layout->group_records, first = group * layout->group_records;
    uint32_t records = (uint32_t)min_u64(layout->group_records, packed->records - first);
    return (struct extent){(uint64_t)group * layout->group_bytes,
                           records * layout->record_bytes + (uint32_t)sizeof(uint32_t),
                           (record - first) * layout->record_bytes};
}

void packed_note_head(struct packed *packed, const struct record_head *head)
{
    const uint64_t values[COLUMNS] = {head->timestamp, head->count, head->commit};
    for (int column = 0; column < COLUMNS; column++) {
        packed->low[column] = min_u64(packed->low[column], values[column]);
        packed->high[column] = max_u64(packed->high[column], values[column]);
    }
}

void packed_encode_head(const struct packed *packed, const struct packed_layout *layout,
                        const struct record_head *head, uint8_t *record_out)
{
    const uint64_t values[COLUMNS] = {head->timestamp, head->count, head->commit};
    if (layout->key_bytes) memcpy(record_out, &head->key, sizeof head->key);
    record_out += layout->key_bytes;
    for (int column = 0; column < COLUMNS; column++)
        for (uint32_t byte = 0; byte < layout->column_bytes[column]; byte++)
            *record_out++ = (uint8_t)((values[column] - packed->low[column]) >> 8 * byte);
}

struct record_head packed_decode_head(const struct packed *packed,
                                      const struct packed_layout *layout, uint32_t number,
                                      const uint8_t *record)
{
    int64_t key = dense_key(packed->origin + number);
    uint64_t values[COLUMNS];
    if (layout->key_bytes) memcpy(&key, record, sizeof key);
    record += layout->key_bytes;
    for (int column = 0; column < COLUMNS; column++) {
        values[column] = packed->low[column];
        for (uint32_t byte = 0; byte < layout->column_bytes[column]; byte++)
            values[column] += (uint64_t)*record++ << 8 * byte;
    }
    return (struct record_head){key, values[COLUMN_TIMESTAMP], (uint32_t)values[COLUMN_COUNT],
                                (uint32_t)values[COLUMN_COMMIT]};
}
