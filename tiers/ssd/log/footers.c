/* Walking a segment's footers, and rebuilding a damaged one from its block's records. */
#include <string.h>

#include "base/interrupt.h"
#include "tiers/ssd/log/internal.h"

#define MAX_FOOTER_BYTES (FOOTER_HEAD_BYTES + MAX_FOOTER_COLUMN_BYTES)
#define BUFFER_BYTES (MAX_FOOTER_COLUMN_BYTES + (size_t)3 * BLOCK_ALIGNMENT)

struct walk {
    struct segment *segment;
    struct scratch *scratch;
    uint8_t *buffer, *columns;
    uint8_t *second_buffer; /* For find_footer. It is allocated at the first damage. */
    footer_visit *visit;
    void *context;
};

/* Copies pages from a block that is still in memory. Returns false if they are on the disk. It
 * takes LOG_LOCK. */
static bool copy_unwritten(struct segment *segment, uint8_t *buffer, uint64_t start, size_t bytes)
{
    struct log *log = segment->table->log;
    mutex_lock(&log->lock);
    const struct block *block = start >= segment->written_bytes ? segment->blocks : NULL;
    while (block && block->offset > start) block = block->next_in_segment;
    if (block) memcpy(buffer, block->data + (start - block->offset), bytes);
    mutex_unlock(&log->lock);
    return block != NULL;
}

/* Reads the pages that cover a range into buffer, where the range then starts at offset %
 * BLOCK_ALIGNMENT. After EMBTIER_CORRUPT the buffer holds what could be read, and zeros for the
 * rest. */
static embtier_status read_range(struct segment *segment, uint8_t *buffer, uint64_t offset,
                                 uint64_t end)
{
    struct log *log = segment->table->log;
    uint64_t start = offset - offset % BLOCK_ALIGNMENT,
             bytes = round_up(end, BLOCK_ALIGNMENT) - start;
    if (copy_unwritten(segment, buffer, start, bytes)) return EMBTIER_OK;
    embtier_status status = segment_acquire_fd(segment, true);
    if (status == EMBTIER_CORRUPT) memset(buffer, 0, bytes);
    if (status != EMBTIER_OK) return status;
    int64_t result = file_read(segment->fd, buffer, bytes, start);
    log->bytes_read += bytes;
    struct path path = segment_path(segment);
    /* After a media error, read page by page to salvage all but the bad ones. */
    if (log->salvages_media && is_media_error(result)) {
        for (uint64_t page = 0; page < bytes && status != EMBTIER_IO; page += BLOCK_ALIGNMENT) {
            result = file_read(segment->fd, buffer + page, BLOCK_ALIGNMENT, start + page);
            if (result == BLOCK_ALIGNMENT) continue;
            memset(buffer + page, 0, BLOCK_ALIGNMENT);
            status = result < 0 && !is_media_error(result)
                         ? fail_io(result, "read", path.text)
                         : fail_damaged(path.text, "the disk fails to read a page of it");
        }
    } else if (result < 0) {
        status = fail_io(result, "read", path.text);
    } else if ((uint64_t)result < bytes) {
        memset(buffer + result, 0, bytes - (uint64_t)result);
        status = fail_damaged(path.text, "it is cut short");
    }
    segment_release_fd(segment);
    return status;
}

static embtier_status read_footer(const struct walk *walk, struct footer_place place,
                                  struct footer *footer_out)
{
    struct segment *segment = walk->segment;
    embtier_status status =
        read_range(segment, walk->buffer, place.offset, (uint64_t)place.offset + place.bytes);
    if (status != EMBTIER_OK) return status;
    return footer_decode(segment->id, segment->table->layout.record_bytes, place,
                         walk->buffer + place.offset % BLOCK_ALIGNMENT, segment_path(segment).text,
                         walk->columns, footer_out);
}

/* Looks for an intact footer that starts at offset and ends by limit; place_out gets a length of 0
 * if there is none. A footer's length is stored only in the next footer, which is damaged, so the
 * length is found by trying the checksum at each. */
static embtier_status find_footer(const struct walk *walk, uint32_t offset, uint32_t limit,
                                  struct footer_place *place_out)
{
    uint32_t bytes = (uint32_t)min_u64(limit - offset, MAX_FOOTER_BYTES);
    embtier_status status = read_range(walk->segment, walk->second_buffer, offset, offset + bytes);
    if (status != EMBTIER_OK && status != EMBTIER_CORRUPT) return status;
    bytes = footer_find_bytes(walk->segment->id, offset,
                              walk->second_buffer + offset % BLOCK_ALIGNMENT, bytes);
    *place_out = (struct footer_place){offset, bytes};
    return EMBTIER_OK;
}

/* Visits a footer that is rebuilt from these consecutive, intact records. */
static embtier_status visit_records(const struct walk *walk, const uint8_t *records, uint32_t first,
                                    uint32_t count)
{
    if (count == 0) return EMBTIER_OK;
    uint32_t record_bytes = walk->segment->table->layout.record_bytes;
    struct footer footer = {.first_record = first, .record_count = count};
    footer_fill(&footer, records, record_bytes, walk->columns);
    return walk->visit(walk->context, walk->segment, &footer,
                       (struct footer_place){(first + count) * record_bytes, 0});
}

/* Scans backwards from a damaged footer, a buffer at a time, and visits the records that pass their
 * checksums. It ends at the first intact footer, or else at stop; previous_out gets that place. */
static embtier_status rebuild(struct walk *walk, struct footer_place damaged,
                              struct footer_place stop, struct footer_place *previous_out)
{
    struct segment *segment = walk->segment;
    uint32_t record_bytes = segment->table->layout.record_bytes;
    uint32_t lowest = (uint32_t)divide_up(footer_block_end(stop), record_bytes);
    if (!walk->second_buffer) walk->second_buffer = scratch_alloc(walk->scratch, BUFFER_BYTES);
    embtier_status status = walk->second_buffer ? EMBTIER_OK : fail_memory();
    *previous_out = stop;
    for (uint32_t end = damaged.offset / record_bytes; end > lowest && status == EMBTIER_OK;) {
        uint32_t first =
            end - (uint32_t)min_u64(end - lowest, MAX_FOOTER_COLUMN_BYTES / record_bytes);
        status = read_range(segment, walk->buffer, (uint64_t)first * record_bytes,
                            (uint64_t)end * record_bytes);
        if (status == EMBTIER_OK || status == EMBTIER_CORRUPT) status = interrupt_poll();
        const uint8_t *start = walk->buffer + first * record_bytes % BLOCK_ALIGNMENT;
        for (uint32_t record = end; record-- > first && status == EMBTIER_OK;) {
            uint32_t offset = record * record_bytes;
            const uint8_t *data = start + (size_t)(record - first) * record_bytes;
            if (record_is_sound(segment->id, offset, data, record_bytes)) continue;
            /* This is damage, padding or a footer. Visit the intact records that follow it. */
            status = visit_records(walk, data + record_bytes, record + 1, end - record - 1);
            end = record;
            struct footer_place found = {0};
            if (status == EMBTIER_OK && footer_has_magic(data))
                status = find_footer(walk, offset, damaged.offset, &found);
            if (found.bytes == 0) continue;
            *previous_out = found;
            return status;
        }
        if (status == EMBTIER_OK) status = visit_records(walk, start, first, end - first);
        end = first;
    }
    return status;
}

size_t footer_list_heads(const struct segment *segment, const struct footer *footer,
                         const uint64_t *bits, size_t words, uint32_t *next,
                         struct ssd_record *records_out)
{
    size_t count = 0;
    uint32_t i = *next;
    for (; i < footer->record_count && count < FOOTER_HEADS; i++) {
        uint32_t record = footer->first_record + i;
        if (record / 64 >= words || !bit_get(bits, record)) continue;
        records_out[count++] =
            (struct ssd_record){.head = {footer->keys[i], footer->timestamps[i] & ~RECORD_LOST,
                                         footer->counts[i], footer->commits[i]},
                                .address = log_address(segment, record)};
    }
    *next = i;
    return count;
}

embtier_status segment_walk_footers(struct segment *segment, struct footer_place last,
                                    struct footer_place stop, struct scratch_pool *pool,
                                    footer_visit *visit, void *context, struct failure *damage)
{
    struct scratch *scratch = scratch_borrow(pool);
    struct walk walk = {.segment = segment,
                        .scratch = scratch,
                        .buffer = scratch_alloc(scratch, BUFFER_BYTES),
                        .columns = scratch_alloc(scratch, MAX_FOOTER_COLUMN_BYTES),
                        .visit = visit,
                        .context = context};
    embtier_status status = scratch_failed(scratch) ? fail_memory() : EMBTIER_OK;
    for (struct footer_place place = last; status == EMBTIER_OK && place.offset > stop.offset;) {
        struct footer footer;
        status = interrupt_poll();
        if (status == EMBTIER_OK) status = read_footer(&walk, place, &footer);
        if (status == EMBTIER_OK) {
            status = visit(context, segment, &footer, place);
            place = footer.previous;
        } else if (status == EMBTIER_CORRUPT) {
            if (damage) failure_keep(damage, status);
            log_note_damaged(segment->table->log, segment->id);
            status = rebuild(&walk, place, stop, &place);
        }
    }
    scratch_return(pool, scratch);
    return status;
}
