/* Reading records and footers back, and checking them. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/interrupt.h"
#include "tiers/ssd/log.h"

/* An order entry is an address above a record's index in the call. */
enum { INDEX_BITS = 26, DIGIT_BITS = 10 };

#define MAX_REQUEST_BYTES (256 * KIB)
#define WAVE_BUFFER_BYTES (4 * MIB)

struct span {
    struct segment *segment;
    uint32_t first, end; /* In order. */
};

struct fetch {
    struct log *log;
    struct log_record *const *records;
    uint64_t *order;
    struct io_request *requests;
    struct span *spans;
    struct io_chores chores;
};

static uint64_t *sort_by_address(uint64_t *order, uint64_t *other, size_t count)
{
    if (count < 64) {
        qsort(order, count, sizeof *order, compare_u64);
        return order;
    }
    uint64_t used = 0;
    for (size_t i = 0; i < count; i++) used |= order[i];
    for (unsigned shift = INDEX_BITS; shift < 64 && used >> shift; shift += DIGIT_BITS) {
        uint32_t starts[(1 << DIGIT_BITS) + 1] = {0};
        for (size_t i = 0; i < count; i++) starts[(order[i] >> shift) % (1 << DIGIT_BITS) + 1]++;
        for (size_t digit = 0; digit < 1 << DIGIT_BITS; digit++) starts[digit + 1] += starts[digit];
        for (size_t i = 0; i < count; i++)
            other[starts[(order[i] >> shift) % (1 << DIGIT_BITS)]++] = order[i];
        uint64_t *sorted = other;
        other = order;
        order = sorted;
    }
    return order;
}

static struct log_record *record_at(const struct fetch *fetch, size_t position)
{
    return fetch->records[fetch->order[position] % (1 << INDEX_BITS)];
}

static uint64_t offset_at(const struct fetch *fetch, const struct log_table *table, size_t position)
{
    return (uint64_t)address_record(fetch->order[position] >> INDEX_BITS) * table->record_bytes;
}

static void deliver(const struct log_table *table, struct log_record *record, const uint8_t *data)
{
    const uint8_t *row = data + sizeof record->head;
    memcpy(&record->head, data, sizeof record->head);
    if (record->weights) memcpy(record->weights, row, table->weight_bytes);
    if (record->slots)
        memcpy(record->slots, row + table->weight_bytes, table->row_bytes - table->weight_bytes);
    record->lost = false;
}

static embtier_status landed(void *context, size_t index, const void *data, int64_t result)
{
    const struct fetch *fetch = context;
    const struct span *span = &fetch->spans[index];
    if (result < 0) return fail_io(result, "read", segment_path(span->segment).text);
    embtier_status status = EMBTIER_OK;
    const struct log_table *table = span->segment->table;
    size_t checked_bytes = table->record_bytes - sizeof(uint32_t);
    for (size_t position = span->first; position < span->end; position++) {
        uint64_t offset = offset_at(fetch, table, position),
                 start = offset - fetch->requests[index].offset;
        const uint8_t *bytes = (const uint8_t *)data + start;
        bool whole = start + table->record_bytes <= (uint64_t)result;
        uint32_t checksum =
            whole ? placed_checksum(span->segment->id, offset, bytes, checked_bytes) : 0;
        if (whole && memcmp(bytes + checked_bytes, &checksum, sizeof checksum) == 0)
            deliver(table, record_at(fetch, position), bytes);
        else
            status = fail(EMBTIER_CORRUPT, "the row at byte %" PRIu64 " of '%s' %s", offset,
                          segment_path(span->segment).text,
                          whole ? "fails its checksum" : "is cut short");
    }
    return status;
}

/* Copy the records that are still in memory, and make requests for the others. A request is of
 * whole pages even where sectors are allowed, since a disk serves those at least as fast. */
static size_t plan(struct fetch *fetch, size_t count)
{
    struct log *log = fetch->log;
    size_t requests = 0;
    uint64_t mask = BLOCK_ALIGNMENT - 1;
    pthread_mutex_lock(&log->lock);
    for (uint32_t position = 0; position < count; position++) {
        struct segment *segment = log->slots[fetch->order[position] >> (INDEX_BITS + RECORD_BITS)];
        const struct log_table *table = segment->table;
        uint64_t offset = offset_at(fetch, table, position);
        if (offset >= segment->written_bytes) {
            const struct block *block = segment->blocks;
            while (block->offset > offset) block = block->next_in_segment;
            deliver(table, record_at(fetch, position), block->data + (offset - block->offset));
            continue;
        }
        uint64_t start = offset & ~mask, end = (offset + table->record_bytes + mask) & ~mask;
        const struct io_request *last = requests ? &fetch->requests[requests - 1] : NULL;
        if (!last || fetch->spans[requests - 1].segment != segment ||
            start > last->offset + last->bytes || end - last->offset > MAX_REQUEST_BYTES) {
            fetch->requests[requests] = (struct io_request){.offset = start};
            fetch->spans[requests++] = (struct span){segment, position, position};
        }
        fetch->requests[requests - 1].bytes =
            (uint32_t)(end - fetch->requests[requests - 1].offset);
        fetch->spans[requests - 1].end = position + 1;
    }
    pthread_mutex_unlock(&log->lock);
    return requests;
}

static size_t buffer_bytes_of(const struct io_request *request)
{
    return request->bytes > IO_LENT_BYTES ? round_up(request->bytes, BLOCK_ALIGNMENT) : 0;
}

static bool starts_segment(const struct fetch *fetch, size_t index)
{
    return index == 0 || fetch->spans[index].segment != fetch->spans[index - 1].segment;
}

/* Read as many requests as descriptors and the buffer allow, and give how many were dealt with.
 * Nearly always that is all of them. */
static size_t read_wave(struct fetch *fetch, size_t count, uint8_t *buffer, struct failure *failure)
{
    struct log *log = fetch->log;
    size_t wave = 0, used_bytes = 0, bytes = 0;
    for (; wave < count; wave++) {
        struct io_request *request = &fetch->requests[wave];
        size_t buffer_bytes = buffer_bytes_of(request);
        if (used_bytes + buffer_bytes > WAVE_BUFFER_BYTES) break;
        embtier_status status = starts_segment(fetch, wave)
                                    ? segment_pin(fetch->spans[wave].segment, wave == 0)
                                    : EMBTIER_OK;
        if (status != EMBTIER_OK && wave > 0) break;
        if (status != EMBTIER_OK) {
            failure_keep(failure, status);
            while (++wave < count && !starts_segment(fetch, wave)) continue;
            return wave;
        }
        request->fd = fetch->spans[wave].segment->fd;
        request->data = buffer_bytes ? buffer + used_bytes : NULL;
        used_bytes += buffer_bytes;
        bytes += request->bytes;
    }
    failure_keep(failure, io_read(log->io, fetch->requests, wave, landed, fetch, fetch->chores));
    log->bytes_read += bytes;
    for (size_t i = 0; i < wave; i++)
        if (starts_segment(fetch, i)) segment_unpin(fetch->spans[i].segment);
    return wave;
}

static embtier_status fetch_some(struct log *log, struct scratch *scratch,
                                 struct log_record *const *records, size_t count,
                                 struct io_chores chores, uint64_t *reads_out)
{
    uint64_t *order = scratch_take(scratch, 2 * count * sizeof *order);
    struct fetch fetch = {log,
                          records,
                          order,
                          scratch_take(scratch, count * sizeof *fetch.requests),
                          scratch_take(scratch, count * sizeof *fetch.spans),
                          chores};
    if (scratch_failed(scratch)) return fail_memory();
    for (size_t i = 0; i < count; i++) {
        records[i]->lost = true;
        order[i] = records[i]->address << INDEX_BITS | i;
    }
    fetch.order = sort_by_address(order, order + count, count);
    size_t left = plan(&fetch, count), buffer_bytes = 0;
    if (reads_out) *reads_out += left;
    for (size_t i = 0; i < left; i++) buffer_bytes += buffer_bytes_of(&fetch.requests[i]);
    uint8_t *buffer = scratch_take(scratch, least(buffer_bytes, WAVE_BUFFER_BYTES));
    if (!buffer) return fail_memory();

    struct failure failure = {0};
    while (left > 0) {
        size_t wave = read_wave(&fetch, left, buffer, &failure);
        fetch.requests += wave;
        fetch.spans += wave;
        left -= wave;
    }
    return failure_raise(&failure);
}

embtier_status log_fetch(struct log *log, struct scratch *scratch,
                         struct log_record *const *records, size_t count, struct io_chores chores,
                         uint64_t *reads_out)
{
    embtier_status status = EMBTIER_OK;
    for (size_t done = 0; done < count && status == EMBTIER_OK; done += 1 << INDEX_BITS)
        status = fetch_some(log, scratch, records + done, least(count - done, 1 << INDEX_BITS),
                            chores, reads_out);
    return status;
}

bool log_lend_rows(const struct log_table *table, struct scratch *scratch,
                   struct log_record *records, size_t count)
{
    uint8_t *row = scratch_take(scratch, count * table->row_bytes);
    if (!row) return false;
    for (size_t i = 0; i < count; i++, row += table->row_bytes) {
        records[i].weights = row;
        records[i].slots = row + table->weight_bytes;
    }
    return true;
}

static embtier_status read_footer(struct segment *segment, struct footer_place place,
                                  uint8_t *buffer, uint8_t *columns, struct footer *footer_out)
{
    struct log *log = segment->table->log;
    embtier_status status = segment_pin(segment, true);
    if (status != EMBTIER_OK) return status;
    uint64_t start = place.offset - place.offset % BLOCK_ALIGNMENT,
             bytes = footer_block_end(place) - start;
    int64_t result = file_read(segment->fd, buffer, bytes, start);
    segment_unpin(segment);
    log->bytes_read += bytes;
    struct path path = segment_path(segment);
    if (result < 0) return fail_io(result, "read", path.text);
    if ((uint64_t)result < bytes) return fail_damaged(path.text, "it is cut short");
    return footer_decode(segment->id, segment->table->record_bytes, place,
                         buffer + (place.offset - start), path.text, columns, footer_out);
}

embtier_status log_walk(struct segment *segment, struct footer_place last, struct footer_place stop,
                        struct scratch_pool *pool, footer_visit *visit, void *context)
{
    struct scratch *scratch = scratch_borrow(pool);
    uint8_t *buffer = scratch_take(scratch, MAX_FOOTER_COLUMN_BYTES + (size_t)3 * BLOCK_ALIGNMENT);
    uint8_t *columns = scratch_take(scratch, MAX_FOOTER_COLUMN_BYTES);
    embtier_status status = scratch_failed(scratch) ? fail_memory() : EMBTIER_OK;
    struct footer footer = {.previous = last};
    while (status == EMBTIER_OK && footer.previous.offset > stop.offset) {
        struct footer_place place = footer.previous;
        status = interrupt_poll();
        if (status == EMBTIER_OK) status = read_footer(segment, place, buffer, columns, &footer);
        if (status == EMBTIER_OK) status = visit(context, segment, &footer, place);
    }
    scratch_return(pool, scratch);
    return status;
}
