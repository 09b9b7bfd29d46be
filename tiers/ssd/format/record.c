/* The bytes of a segment's records and footers. */
#include "tiers/ssd/format/record.h"

#include <string.h>

static const char MAGIC[8] = {'e', 'm', 'b', 't', 'f', 'o', 'o', 't'};

struct footer_head {
    uint32_t checksum; /* Of the rest of the footer. */
    struct file_header header;
    uint32_t first_record, record_count;
    struct footer_place previous;
};
_Static_assert(sizeof(struct footer_head) == FOOTER_HEAD_BYTES, "the format fixes this");
_Static_assert(sizeof(struct record_head) == 24, "the format fixes this");

bool record_is_sound(uint64_t segment_id, uint64_t offset, const uint8_t *data,
                     uint32_t record_bytes)
{
    size_t checked_bytes = record_bytes - sizeof(uint32_t);
    uint32_t checksum = salted_crc(segment_id, offset, data, checked_bytes);
    return memcmp(data + checked_bytes, &checksum, sizeof checksum) == 0;
}

static uint32_t footer_checksum(uint64_t segment_id, struct footer_place place, const uint8_t *data)
{
    return salted_crc(segment_id, place.offset, data + sizeof(uint32_t),
                      place.bytes - sizeof(uint32_t));
}

/* The columns are all keys, then all timestamps, all counts and all commit fields. */
static void point_at_columns(struct footer *footer, const uint8_t *columns)
{
    size_t count = footer->record_count;
    footer->keys = (const int64_t *)columns;
    footer->timestamps = (const uint64_t *)columns + count;
    footer->counts = (const uint32_t *)columns + 4 * count;
    footer->commits = (const uint32_t *)columns + 5 * count;
}

void footer_fill(struct footer *footer, const uint8_t *records, uint32_t record_bytes,
                 uint8_t *columns)
{
    size_t count = footer->record_count;
    for (size_t i = 0; i < count; i++) {
        struct record_head head;
        memcpy(&head, records + i * record_bytes, sizeof head);
        ((int64_t *)columns)[i] = head.key;
        ((uint64_t *)columns)[count + i] = head.timestamp;
        ((uint32_t *)columns)[4 * count + i] = head.count;
        ((uint32_t *)columns)[5 * count + i] = head.commit;
    }
    point_at_columns(footer, columns);
}

struct footer_place footer_encode(uint64_t segment_id, uint32_t record_bytes, uint8_t *records,
                                  struct footer *footer, uint8_t *columns)
{
    size_t count = footer->record_count;
    footer_fill(footer, records, record_bytes, columns);
    uint8_t *data = records + count * record_bytes;
    struct footer_head head = {0, file_header_make(MAGIC), footer->first_record,
                               footer->record_count, footer->previous};
    uint32_t packed_bytes =
        pack(columns, (uint32_t)(count * sizeof(struct record_head)), data + sizeof head);
    struct footer_place place = {(footer->first_record + footer->record_count) * record_bytes,
                                 FOOTER_HEAD_BYTES + packed_bytes};
    memcpy(data, &head, sizeof head);
    head.checksum = footer_checksum(segment_id, place, data);
    memcpy(data, &head.checksum, sizeof head.checksum);
    return place;
}

bool footer_has_magic(const uint8_t *data)
{
    return memcmp(data + offsetof(struct footer_head, header), MAGIC, sizeof MAGIC) == 0;
}

uint32_t footer_find_bytes(uint64_t segment_id, uint32_t offset, const uint8_t *data,
                           uint32_t limit)
{
    uint32_t wanted, crc = 0;
    memcpy(&wanted, data, sizeof wanted);
    /* The CRC of no bytes is 0, so this removes the salt. */
    wanted ^= salted_crc(segment_id, offset, data, 0);
    for (uint32_t bytes = sizeof wanted + 1; bytes <= limit; bytes++) {
        crc = crc32c(crc, data + bytes - 1, 1);
        if (crc == wanted && bytes > FOOTER_HEAD_BYTES) return bytes;
    }
    return 0;
}

bool footer_place_is_sane(struct footer_place place, uint32_t record_bytes)
{
    return place.bytes > FOOTER_HEAD_BYTES &&
           place.bytes <= FOOTER_HEAD_BYTES + MAX_FOOTER_COLUMN_BYTES && place.offset > 0 &&
           place.offset % record_bytes == 0 && place.offset / record_bytes <= MAX_SEGMENT_RECORDS;
}

embtier_status footer_decode(uint64_t segment_id, uint32_t record_bytes, struct footer_place place,
                             const uint8_t *data, const char *path, uint8_t *columns,
                             struct footer *footer_out)
{
    struct footer_head head;
    memcpy(&head, data, sizeof head);
    if (head.checksum != footer_checksum(segment_id, place, data) || !footer_has_magic(data))
        return fail_damaged(path, "a footer fails its checksum");
    embtier_status status = file_header_check(&head.header, path);
    if (status != EMBTIER_OK) return status;

    size_t count = head.record_count;
    bool first_block = head.previous.bytes == 0 && head.previous.offset == 0;
    if (count == 0 || count > MAX_BLOCK_RECORDS ||
        head.first_record + count != place.offset / record_bytes ||
        !(first_block || footer_place_is_sane(head.previous, record_bytes)) ||
        head.first_record != divide_up(footer_block_end(head.previous), record_bytes) ||
        !unpack(data + sizeof head, place.bytes - FOOTER_HEAD_BYTES, columns,
                (uint32_t)(count * sizeof(struct record_head))))
        return fail_damaged(path, "a footer does not fit its block");
    *footer_out = (struct footer){.first_record = head.first_record,
                                  .record_count = head.record_count,
                                  .previous = head.previous};
    point_at_columns(footer_out, columns);
    return EMBTIER_OK;
}
