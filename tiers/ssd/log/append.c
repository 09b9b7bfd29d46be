/* Appending records to blocks in memory, and writing sealed blocks to their segments. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tiers/ssd/log/internal.h"

enum { MIN_BLOCK_RECORDS = 8, MAX_WRITES_IN_FLIGHT = 16 };

/* The memory limits for all tables' open blocks together, and for spare buffers. */
#define OPEN_LIMIT_BYTES (12 * MIB)
#define SPARE_LIMIT_BYTES (6 * MIB)

/* Small segments waste little on a small table; large ones keep a huge table's files few. */
uint64_t segment_bytes_for(uint64_t live_bytes)
{
    return max_u64(clamp(live_bytes / 16, MIB, 64 * MIB), min_u64(live_bytes / 256, GIB));
}

uint64_t table_segment_bytes(const struct ssd_table *table)
{
    if (table->log->segment_bytes) return table->log->segment_bytes;
    return segment_bytes_for((table->live_count - table->attached_count) *
                             table->layout.record_bytes);
}

/* Returns the buffer size for a table's next block. Each block costs some padding, and a footer to
 * read at open, so large tables get large blocks. The largest is one huge page, which is much
 * quicker to fill and to write than 512 small ones. Needs LOG_LOCK. */
static uint32_t block_bytes(const struct ssd_table *table)
{
    uint64_t share = OPEN_LIMIT_BYTES / 4 / (table->log->open_blocks + 1);
    uint64_t bytes = UINT64_C(1) << log2_of(clamp(min_u64(table_segment_bytes(table) / 8, share),
                                                  64 * KIB, HUGE_PAGE_BYTES));
    uint64_t min_bytes =
        (MIN_BLOCK_RECORDS + 1) * (table->layout.record_bytes + sizeof(struct record_head)) +
        FOOTER_HEAD_BYTES;
    return (uint32_t)max_u64(bytes, round_up(min_bytes, BLOCK_ALIGNMENT));
}

static void block_free(struct block *block)
{
    pages_unmap(block->data, block->buffer_bytes);
    free(block);
}

/* Reuses a spare block of that size, or allocates one. Needs LOG_LOCK. */
static struct block *block_alloc(struct log *log, uint32_t bytes)
{
    for (struct block **link = &log->spare_blocks; *link; link = &(*link)->next_in_queue) {
        struct block *block = *link;
        if (block->buffer_bytes != bytes) continue;
        *link = block->next_in_queue;
        log->spare_bytes -= bytes;
        return block;
    }
    struct block *block = malloc(sizeof *block);
    if (!block) return NULL;
    *block = (struct block){.data = pages_map(bytes), .buffer_bytes = bytes};
    if (block->data) return block;
    free(block);
    return NULL;
}

/* Keeps a block as a spare. The oldest spares are freed first, so that sizes no longer in use drain
 * away. Needs LOG_LOCK. */
static void block_recycle(struct log *log, struct block *block)
{
    block->next_in_queue = log->spare_blocks;
    log->spare_blocks = block;
    log->spare_bytes += block->buffer_bytes;
    while (log->spare_bytes > min_u64(SPARE_LIMIT_BYTES, log->queue_limit_bytes + 2 * MIB)) {
        struct block **link = &log->spare_blocks;
        while ((*link)->next_in_queue) link = &(*link)->next_in_queue;
        log->spare_bytes -= (*link)->buffer_bytes;
        block_free(*link);
        *link = NULL;
        if (link == &log->spare_blocks) break;
    }
}

void blocks_free(struct log *log)
{
    for (size_t index = 0; index < log->segment_count; index++) {
        struct block *block = log->segments[index] ? log->segments[index]->blocks : NULL;
        for (struct block *next; block; block = next) {
            next = block->next_in_segment;
            block_free(block);
        }
    }
    for (struct block *block = log->spare_blocks, *next; block; block = next) {
        next = block->next_in_queue;
        block_free(block);
    }
}

/* Opens a block for the stream, and a new segment if it has none. Needs LOG_LOCK. */
static embtier_status open_block(struct ssd_table *table, enum log_stream stream)
{
    struct log *log = table->log;
    struct block *block = block_alloc(log, block_bytes(table));
    if (!block) return fail_memory();
    struct segment *segment = table->streams[stream].segment;
    if (!segment) {
        uint64_t limit = clamp(table_segment_bytes(table) / table->layout.record_bytes,
                               MIN_BLOCK_RECORDS, MAX_SEGMENT_RECORDS);
        embtier_status status =
            segment_create(table, fs->random(), (uint32_t)limit, false, &segment);
        if (status != EMBTIER_OK) {
            block_recycle(log, block);
            return status;
        }
        segment->writable = true;
        table->streams[stream].segment = segment;
    }
    /* A record's offset is its number times its size: footers and padding use up numbers. */
    block->segment = segment;
    block->offset = (uint32_t)footer_block_end(segment->last_footer);
    block->first_record = (uint32_t)divide_up(block->offset, table->layout.record_bytes);
    uint32_t gap_bytes = block->first_record * table->layout.record_bytes - block->offset;
    uint64_t room = (block->buffer_bytes - gap_bytes - FOOTER_HEAD_BYTES) /
                    (table->layout.record_bytes + sizeof(struct record_head));
    block->record_limit = (uint32_t)min_u64(min_u64(room, MAX_BLOCK_RECORDS),
                                            segment->record_limit - block->first_record);
    block->record_count = 0;
    memset(block->data, 0, gap_bytes);
    block->next_in_segment = segment->blocks;
    segment->blocks = table->streams[stream].block = block;
    log->open_blocks++;
    log->open_bytes += block->buffer_bytes;
    return EMBTIER_OK;
}

/* Needs LOG_LOCK. */
static void enqueue(struct log *log, struct block *block)
{
    block->next_in_queue = NULL;
    *log->queue_end = block;
    log->queue_end = &block->next_in_queue;
    block->serial = ++log->blocks_queued;
    log->queued_bytes += block->buffer_bytes;
    log_signal_work(log);
}

/* Adds the footer and padding to an open block, and queues it for writing. Needs LOG_LOCK. */
static void seal_block(struct log *log, struct block *block)
{
    struct segment *segment = block->segment;
    uint32_t record_bytes = segment->table->layout.record_bytes,
             end_record = block->first_record + block->record_count;
    struct footer footer = {.first_record = block->first_record,
                            .record_count = block->record_count,
                            .previous = segment->last_footer};
    uint8_t *records = block->data + (block->first_record * record_bytes - block->offset);
    struct footer_place place =
        footer_encode(segment->id, record_bytes, records, &footer, log->columns);
    uint32_t used_bytes = place.offset + place.bytes - block->offset;
    block->bytes = (uint32_t)round_up(used_bytes, BLOCK_ALIGNMENT);
    memset(block->data + used_bytes, 0, block->bytes - used_bytes);

    /* The next manifest must hold every bitmap word that this block adds or extends. */
    for (size_t word = segment->last_footer.offset / record_bytes / 64;
         word < bitmap_words(end_record); word++)
        bit_set(segment->changed, word);
    segment->last_footer = place;
    segment->record_count += block->record_count;
    segment->payload_bytes += block->record_count * record_bytes + place.bytes;

    log->open_blocks--;
    log->open_bytes -= block->buffer_bytes;
    enqueue(log, block);
}

void stream_seal(struct ssd_table *table, enum log_stream stream, bool segment_too)
{
    struct segment *segment = table->streams[stream].segment;
    if (!segment) return;
    if (table->streams[stream].block) seal_block(table->log, table->streams[stream].block);
    table->streams[stream].block = NULL;
    if (segment_too || divide_up(footer_block_end(segment->last_footer),
                                 table->layout.record_bytes) >= segment->record_limit) {
        table->streams[stream].segment = NULL;
        segment->sealed = true;
        segment_retire_if_unused(segment);
    }
}

/* Copies as many records as fit into an open block, makes them live, and returns their number.
 * Needs LOG_LOCK. */
static size_t fill_block(struct ssd_table *table, struct block *block, struct ssd_record *records,
                         size_t count)
{
    enum { AHEAD = 8 };
    uint32_t first = block->first_record + block->record_count,
             record_bytes = table->layout.record_bytes;
    uint32_t state_bytes = table->layout.state_bytes;
    uint8_t *start = block->data + (first * record_bytes - block->offset), *data = start;
    count = min_u64(count, block->record_limit - block->record_count);
    for (size_t i = 0; i < count; i++, data += record_bytes) {
        if (i + AHEAD < count)
            prefetch_bytes(records[i + AHEAD].weights, table->layout.weight_bytes);
        memcpy(data, &records[i].head, sizeof(struct record_head));
        memcpy(data + sizeof(struct record_head), records[i].weights, table->layout.weight_bytes);
        if (state_bytes)
            memcpy(data + sizeof(struct record_head) + table->layout.weight_bytes, records[i].state,
                   state_bytes);
    }
    /* Checksum in a second pass: reading each record right after its copy would stall on the
     * stores. */
    for (uint32_t i = 0; i < count; i++, start += record_bytes) {
        uint32_t checksum = salted_crc(block->segment->id, (uint64_t)(first + i) * record_bytes,
                                       start, record_bytes - sizeof checksum);
        memcpy(start + record_bytes - sizeof checksum, &checksum, sizeof checksum);
        segment_set_live(block->segment, first + i);
        if (records[i].head.timestamp & RECORD_LOST)
            segment_note_lost(block->segment, first + i, true);
        records[i].address = log_address(block->segment, first + i);
    }
    block->record_count += (uint32_t)count;
    return count;
}

embtier_status ssd_append(struct ssd_table *table, enum log_stream stream,
                          struct ssd_record *records, size_t count)
{
    if (count == 0) return EMBTIER_OK;
    struct log *log = table->log;
    embtier_status status = EMBTIER_OK;
    size_t done = 0;
    mutex_lock(&log->lock);
    for (size_t i = 0; stream == STREAM_FRESH && i < count; i++)
        records[i].head.commit = log->commit;
    while (done < count) {
        if (!table->streams[stream].block) status = open_block(table, stream);
        if (status != EMBTIER_OK) break;
        struct block *block = table->streams[stream].block;
        done += fill_block(table, block, records + done, count - done);
        if (block->record_count == block->record_limit) stream_seal(table, stream, false);
    }
    mutex_unlock(&log->lock);
    if (status != EMBTIER_OK) ssd_discard(table, records, done);
    if (status == EMBTIER_OK && stream == STREAM_FRESH)
        log->fresh_bytes += count * table->layout.row_bytes;
    return status;
}

void segment_seal(struct segment *segment, bool segment_too)
{
    if (segment->sealed) return;
    bool fresh = segment->table->streams[STREAM_FRESH].segment == segment;
    stream_seal(segment->table, fresh ? STREAM_FRESH : STREAM_MOVED, segment_too);
}

void log_seal(struct log *log, bool segments)
{
    mutex_lock(&log->lock);
    for (size_t index = 0; index < log->segment_count; index++)
        if (log->segments[index]) segment_seal(log->segments[index], segments);
    mutex_unlock(&log->lock);
}

struct write_batch {
    struct block *blocks[MAX_WRITES_IN_FLIGHT];
    bool written[MAX_WRITES_IN_FLIGHT];
};

static embtier_status block_written(void *context, size_t index, const void *data, int64_t result)
{
    (void)data;
    struct write_batch *batch = context;
    batch->written[index] = result >= 0;
    return result < 0 ? fail_io(result, "write", segment_path(batch->blocks[index]->segment).text)
                      : EMBTIER_OK;
}

/* Removes the block at that link from the queue and from its segment. Needs LOG_WRITE_LOCK and
 * LOG_LOCK. */
static void dequeue(struct log *log, struct block **queue_link)
{
    struct block *block = *queue_link;
    struct segment *segment = block->segment;
    struct block **link = &segment->blocks;
    while (*link != block) link = &(*link)->next_in_segment;
    *link = block->next_in_segment;
    *queue_link = block->next_in_queue;
    if (!*queue_link) log->queue_end = queue_link;
    log->queued_bytes -= block->buffer_bytes;
    block_recycle(log, block);
    segment_retire_if_unused(segment);
}

/* Drops the queued blocks that nothing can read any more, and frees their segments. On a full disk,
 * this may end the pause. Needs LOG_WRITE_LOCK. */
static void drop_dead_blocks(struct log *log)
{
    mutex_lock(&log->lock);
    for (struct block **link = &log->queue; *link;) {
        const struct segment *segment = (*link)->segment;
        if (segment->sealed && segment->live_count == 0 && segment->pins == 0)
            dequeue(log, link);
        else
            link = &(*link)->next_in_queue;
    }
    if (!log->queue) log->paused = false;
    mutex_unlock(&log->lock);
    log_sweep(log);
}

uint64_t log_hold_table(struct ssd_table *table)
{
    struct log *log = table->log;
    mutex_lock(&log->write_lock);
    mutex_lock(&log->lock);
    for (enum log_stream stream = 0; stream < STREAMS; stream++) stream_seal(table, stream, true);
    struct block **held_end = &log->held_blocks;
    while (*held_end) held_end = &(*held_end)->next_in_queue;
    log->queue_end = &log->queue;
    for (struct block *block; (block = *log->queue_end);) {
        if (block->segment->table != table) {
            log->queue_end = &block->next_in_queue;
            continue;
        }
        *log->queue_end = block->next_in_queue;
        log->queued_bytes -= block->buffer_bytes;
        block->next_in_queue = NULL;
        block->segment->held = true;
        *held_end = block;
        held_end = &block->next_in_queue;
    }
    uint64_t bytes = 0;
    for (size_t index = 0; index < log->segment_count; index++) {
        const struct segment *segment = log->segments[index];
        if (segment && segment->table == table && !segment->in_version)
            bytes += segment->written_bytes;
    }
    mutex_unlock(&log->lock);
    mutex_unlock(&log->write_lock);
    return bytes;
}

void log_release_tables(struct log *log)
{
    mutex_lock(&log->write_lock);
    mutex_lock(&log->lock);
    for (struct block *block; (block = log->held_blocks);) {
        log->held_blocks = block->next_in_queue;
        block->segment->held = false;
        enqueue(log, block);
    }
    mutex_unlock(&log->lock);
    drop_dead_blocks(log);
    mutex_unlock(&log->write_lock);
}

static uint64_t queue_limit(const struct log *log)
{
    return max_u64(log->queue_limit_bytes, 2 * MIB);
}

/* Writes a batch of blocks from the front of the queue. It takes up to half of the queue's limit,
 * so that callers refill one half while the disk is busy with the other. An I/O failure pauses the
 * log (L4). Needs LOG_WRITE_LOCK, so no other thread dequeues the blocks while LOG_LOCK is
 * released. */
static embtier_status write_front(struct log *log)
{
    assert_held(LOG_WRITE_LOCK);
    struct write_batch batch = {0};
    struct block **blocks = batch.blocks;
    struct io_request requests[MAX_WRITES_IN_FLIGHT];
    size_t waiting = 0, count = 0, bytes = 0;
    mutex_lock(&log->lock);
    for (struct block *block = log->queue; block && waiting < MAX_WRITES_IN_FLIGHT;
         block = block->next_in_queue) {
        bytes += block->buffer_bytes;
        if (waiting && bytes > queue_limit(log) / 2) break;
        blocks[waiting++] = block;
    }
    log->writing = true;
    mutex_unlock(&log->lock);

    embtier_status status = EMBTIER_OK;
    for (; count < waiting; count++) {
        const struct block *block = blocks[count];
        assert(block->segment->writable && block->offset >= block->segment->written_bytes && "L2");
        status = segment_acquire_fd_to_write(block->segment, count == 0);
        if (status != EMBTIER_OK) break;
        requests[count] =
            (struct io_request){block->segment->fd, block->bytes, block->offset, block->data};
    }
    /* EMBTIER_FULL means that the descriptors ran out, so write the blocks that have one. */
    if (status == EMBTIER_OK || status == EMBTIER_FULL)
        status = io_write(log->io, requests, count, block_written, &batch);
    /* Going backwards, one sync covers all of a segment's blocks. */
    embtier_status synced = EMBTIER_OK;
    for (size_t i = count; i-- > 0;) {
        if (status == EMBTIER_OK && synced == EMBTIER_OK)
            synced = segment_pace_sync(blocks[i]->segment, blocks[i]->offset + blocks[i]->bytes);
        segment_release_fd(blocks[i]->segment);
    }

    mutex_lock(&log->lock);
    /* Stop at the first failed block, so that each segment's written bytes have no gap. */
    for (size_t i = 0; i < count && batch.written[i]; i++) {
        blocks[i]->segment->written_bytes = blocks[i]->offset + blocks[i]->bytes;
        log->bytes_written += blocks[i]->bytes;
        dequeue(log, &log->queue);
    }
    log->writing = false;
    pthread_cond_broadcast(&log->written);
    bool failed = status == EMBTIER_IO;
    if (failed) snprintf(log->pause_cause, sizeof log->pause_cause, "%s", embtier_last_error());
    /* Wake the background thread at a new pause, so that it starts to retry. */
    if (!atomic_exchange(&log->paused, failed) && failed) log_signal_work(log);
    mutex_unlock(&log->lock);
    return status == EMBTIER_OK ? synced : status;
}

/* Returns whether the block of that serial, or an earlier one, is still queued. */
static bool is_queued(struct log *log, uint64_t serial)
{
    mutex_lock(&log->lock);
    bool queued = log->queue && log->queue->serial <= serial;
    mutex_unlock(&log->lock);
    return queued;
}

/* Writes blocks up to the one of that serial, or until the queue is down to queued_bytes. It takes
 * LOG_WRITE_LOCK. */
static embtier_status write_until(struct log *log, uint64_t serial, uint64_t queued_bytes)
{
    embtier_status status = EMBTIER_OK;
    for (bool done = false; !done && status == EMBTIER_OK;) {
        mutex_lock(&log->write_lock);
        if (log->paused) drop_dead_blocks(log);
        status = log_check_writable(log);
        done = !is_queued(log, serial) || log->queued_bytes <= queued_bytes;
        if (status == EMBTIER_OK && !done) status = write_front(log);
        mutex_unlock(&log->write_lock);
    }
    return status;
}

embtier_status log_flush(struct log *log)
{
    return write_until(log, log->blocks_queued, 0);
}

embtier_status log_resume(struct log *log)
{
    return log_is_paused(log) ? log_flush(log) : EMBTIER_OK;
}

bool log_is_behind(const struct log *log)
{
    return log->queued_bytes > queue_limit(log);
}

embtier_status log_throttle(struct log *log)
{
    assert_not_held(STRIPE_LOCK);
    if (!log) return EMBTIER_OK;
    if (log->open_bytes > OPEN_LIMIT_BYTES) log_seal(log, false);
    if (!log_is_behind(log)) return EMBTIER_OK;
    /* A caller that waited for LOG_WRITE_LOCK might get it only once the queue is empty, and the
     * disk would then idle until the next block is full. */
    mutex_lock(&log->lock);
    uint64_t serial = log->blocks_queued;
    while (log->writing && log_is_behind(log) && log->queue->serial <= serial)
        pthread_cond_wait(&log->written, &log->lock.raw);
    mutex_unlock(&log->lock);
    if (!log_is_behind(log)) return EMBTIER_OK;
    embtier_status status = log_check_running(log);
    return status == EMBTIER_OK ? write_until(log, serial, queue_limit(log)) : status;
}

bool log_is_paused(const struct log *log)
{
    return log && log->paused;
}

bool log_has_failed(const struct log *log)
{
    return log && log->failure.status != EMBTIER_OK;
}

embtier_status log_check_writable(struct log *log)
{
    if (!log_has_failed(log)) return EMBTIER_OK;
    return fail(EMBTIER_IO, "the store refuses writes until it is reopened, at its last commit: %s",
                log->failure.message);
}

embtier_status log_check_running(struct log *log)
{
    if (!log_is_paused(log)) return log_check_writable(log);
    mutex_lock(&log->lock);
    error_set("writes are paused: %s", log->pause_cause);
    mutex_unlock(&log->lock);
    return EMBTIER_IO;
}

embtier_status log_refuse_writes(struct log *log, embtier_status status)
{
    failure_keep(&log->failure, status);
    return status;
}
