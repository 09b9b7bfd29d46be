/* Writing one packed segment's file. */
#include "tiers/ssd/log/packed_writer.h"

#include <string.h>

#include "base/fs.h"
#include "base/interrupt.h"

#define WRITE_BYTES (2 * MIB)

embtier_status packed_writer_begin(struct packed_writer *writer, struct ssd_table *table,
                                   const struct packed *contents, uint64_t records)
{
    writer->table = table;
    writer->packed = *contents;
    writer->layout = packed_layout(contents, table->layout);
    /* Equal files leave no small one at the end. */
    uint64_t file_bytes = table->log->segment_bytes;
    struct ssd_counts counts = ssd_counts(table);
    if (!file_bytes)
        file_bytes = segment_bytes_for(max_u64(records, counts.logged + counts.packed) *
                                       writer->layout.record_bytes);
    uint64_t most = clamp(file_bytes / writer->layout.record_bytes, 1, MAX_PACKED_RECORDS);
    writer->record_limit = (uint32_t)divide_up(records, divide_up(records, most));

    size_t buffer_bytes =
        round_up(min_u64(WRITE_BYTES, 2 * file_bytes) + writer->layout.group_bytes,
                 BLOCK_ALIGNMENT) +
        2 * (size_t)BLOCK_ALIGNMENT;
    writer->mapped_bytes = buffer_bytes + 2 * (size_t)writer->record_limit * sizeof(uint64_t);
    writer->buffer = pages_map(writer->mapped_bytes);
    if (!writer->buffer) return fail_memory();
    writer->hashes = (uint64_t *)(writer->buffer + buffer_bytes);
    writer->sources = writer->hashes + writer->record_limit;
    return EMBTIER_OK;
}

static embtier_status create_segment(struct packed_writer *writer)
{
    struct log *log = writer->table->log;
    mutex_lock(&log->lock);
    embtier_status status =
        segment_create(writer->table, fs->random(), writer->record_limit, false, &writer->segment);
    if (status == EMBTIER_OK) {
        writer->segment->writable = writer->segment->sealed = true;
        writer->segment->pins++;
    }
    mutex_unlock(&log->lock);
    return status;
}

/* Writes the buffer's whole pages, and keeps the rest. */
static embtier_status write_pages(struct packed_writer *writer)
{
    struct segment *segment = writer->segment;
    size_t bytes = writer->buffered_bytes - writer->buffered_bytes % BLOCK_ALIGNMENT;
    embtier_status status = segment_acquire_fd(segment, true);
    if (status != EMBTIER_OK) return status;
    int64_t result = file_write(segment->fd, writer->buffer, bytes, writer->written_bytes);
    status = result < 0 ? fail_io(result, "write", segment_path(segment).text)
                        : segment_pace_sync(segment, (uint32_t)(writer->written_bytes + bytes));
    segment_release_fd(segment);
    if (status != EMBTIER_OK) return status;
    writer->table->log->bytes_written += bytes;
    writer->written_bytes += bytes;
    writer->buffered_bytes -= bytes;
    memmove(writer->buffer, writer->buffer + bytes, writer->buffered_bytes);
    return interrupt_poll();
}

/* Appends the checksum of the buffer's last bytes. Writes the buffer if the next group or chunk,
 * and the file's padding, might not fit. */
static embtier_status add_checksum(struct packed_writer *writer, size_t bytes)
{
    size_t start = writer->buffered_bytes - bytes;
    uint32_t checksum = salted_crc(writer->segment->id, writer->written_bytes + start,
                                   writer->buffer + start, bytes);
    memcpy(writer->buffer + writer->buffered_bytes, &checksum, sizeof checksum);
    writer->buffered_bytes += sizeof checksum;
    size_t room = (size_t)((uint8_t *)writer->hashes - writer->buffer) - writer->buffered_bytes;
    return room < writer->layout.group_bytes + 2 * (size_t)BLOCK_ALIGNMENT ? write_pages(writer)
                                                                           : EMBTIER_OK;
}

static embtier_status end_group(struct packed_writer *writer)
{
    size_t bytes = (size_t)writer->group_records * writer->layout.record_bytes;
    writer->group_records = 0;
    return bytes ? add_checksum(writer, bytes) : EMBTIER_OK;
}

embtier_status packed_writer_add(struct packed_writer *writer, uint64_t sort_key,
                                 const struct ssd_record *record)
{
    const struct packed_layout *layout = &writer->layout;
    struct packed *packed = &writer->packed;
    if (!writer->segment) {
        embtier_status status = create_segment(writer);
        if (status != EMBTIER_OK) return status;
        packed->origin = packed->first = sort_key;
    } else if (sort_key <= packed->last) {
        return fail_damaged(writer->table->log->directory.text, "a packed segment is out of order");
    }
    packed->last = sort_key;
    writer->hashes[packed->records] =
        packed->kind == SEGMENT_HASHED ? sort_key : hash_of(writer->table, record->head.key);
    writer->sources[packed->records++] = record->address;

    uint8_t *data = writer->buffer + writer->buffered_bytes;
    uint8_t *state = data + layout->record_bytes - layout->state_bytes;
    packed_encode_head(packed, layout, &record->head, data);
    memcpy(state - layout->weight_bytes, record->weights, layout->weight_bytes);
    if (layout->state_bytes)
        memcpy(state, record->state ? record->state : writer->table->fresh_state,
               layout->state_bytes);
    writer->buffered_bytes += layout->record_bytes;
    return ++writer->group_records == layout->group_records ? end_group(writer) : EMBTIER_OK;
}

static void pad_to(struct packed_writer *writer, size_t alignment)
{
    size_t bytes = round_up(writer->buffered_bytes, alignment);
    memset(writer->buffer + writer->buffered_bytes, 0, bytes - writer->buffered_bytes);
    writer->buffered_bytes = bytes;
}

embtier_status packed_writer_finish(struct packed_writer *writer)
{
    struct segment *segment = writer->segment;
    struct packed *packed = &writer->packed;
    embtier_status status = end_group(writer);
    if (status != EMBTIER_OK) return status;
    pad_to(writer, CHUNK_BYTES);
    for (uint32_t done = 0; packed->kind == SEGMENT_HASHED && done < packed->records;
         packed->chunks++) {
        done += chunk_encode(writer->hashes, packed->records, done,
                             writer->buffer + writer->buffered_bytes);
        writer->buffered_bytes += CHUNK_BYTES - sizeof(uint32_t);
        status = add_checksum(writer, CHUNK_BYTES - sizeof(uint32_t));
        if (status != EMBTIER_OK) return status;
    }
    pad_to(writer, BLOCK_ALIGNMENT);
    status = write_pages(writer);
    if (status == EMBTIER_OK) status = segment_open_packed(segment, packed);
    if (status != EMBTIER_OK) return status;
    assert(writer->written_bytes == segment->layout.file_bytes);
    mutex_lock(&writer->table->log->lock);
    segment->last_footer.offset = segment->written_bytes = (uint32_t)writer->written_bytes;
    mutex_unlock(&writer->table->log->lock);
    return EMBTIER_OK;
}

void packed_writer_end(struct packed_writer *writer)
{
    if (writer->segment) log_unpin_segment(writer->segment);
    if (writer->buffer) pages_unmap(writer->buffer, writer->mapped_bytes);
    *writer = (struct packed_writer){0};
}
