/* The log, and the lives of its segments and records. */
#include "tiers/ssd/log.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "ops/ops.h"

/* The manifest always exists, so it shows whether this file system takes direct I/O. */
static embtier_status probe_direct_io(struct log *log, uint64_t commit)
{
    struct path path = stored_path(log->directory.text, FILE_MANIFEST, commit);
    int fd = fs->open(path.text, O_RDONLY | O_DIRECT);
    if (fd < 0) return fd == -EINVAL ? EMBTIER_OK : fail_io(fd, "open", path.text);
    log->direct = fs->alignment(fd) <= BLOCK_ALIGNMENT;
    fs->close(fd);
    return EMBTIER_OK;
}

embtier_status log_create(const struct log_options *options, struct log **log_out)
{
    struct log *log = calloc(1, sizeof *log);
    if (!log) return fail_memory();
    *log_out = log;
    log->directory = path_format("%s", options->directory);
    log->io = options->io;
    log->segment_bytes = options->segment_bytes;
    log->queue_limit_bytes = options->buffer_bytes;
    log->commit = (uint32_t)options->commit + 1;
    log->queue_end = &log->queue;
    log->first_free_slot = 1;
    pthread_mutex_init(&log->lock, NULL);
    pthread_mutex_init(&log->write_lock, NULL);
    pthread_cond_init(&log->wanted, NULL);
    log->columns = malloc(MAX_FOOTER_COLUMN_BYTES); /* NOLINT(clang-analyzer-unix.MallocSizeof) */
    /* Slot 0 stays empty, so that no address is 0. */
    if (!log->columns || !ARRAY_ADD(log->slots, log->slot_count)) return fail_memory();
    embtier_status status = descriptors_init(&log->descriptors);
    return status == EMBTIER_OK ? probe_direct_io(log, options->commit) : status;
}

static void segment_free(struct segment *segment)
{
    segment_close(segment);
    if (segment->ours && segment->on_disk && !segment->in_manifest)
        fs->remove(segment_path(segment).text);
    free(segment->live);
    free(segment->changed);
    segment->table->segment_count--;
    free(segment);
}

void log_free(struct log *log)
{
    if (!log) return;
    log_sweep(log);
    blocks_free(log);
    for (size_t slot = 0; slot < log->slot_count; slot++)
        if (log->slots[slot]) segment_free(log->slots[slot]);
    free(log->descriptors.holders);
    free(log->slots);
    free(log->columns);
    free(log);
}

void log_table_init(struct log_table *table, struct log *log,
                    const struct table_definition *definition, void *owner)
{
    table->log = log;
    table->owner = owner;
    table->name = definition->name;
    table->weight_bytes = row_format(definition->row_type, definition->dim).stored_bytes;
    table->row_bytes = definition_row_bytes(definition);
    table->record_bytes = table->row_bytes + RECORD_EXTRA_BYTES;
}

embtier_status segment_create(struct log_table *table, uint64_t id, uint32_t record_limit,
                              struct segment **segment_out)
{
    struct log *log = table->log;
    while (log->first_free_slot < log->slot_count && log->slots[log->first_free_slot])
        log->first_free_slot++;
    if (log->first_free_slot > MAX_SEGMENTS)
        return fail(
            EMBTIER_FULL,
            "the store has %d segments, the most it can; compact it, with a larger segment_bytes",
            MAX_SEGMENTS);
    if (log->first_free_slot == log->slot_count && !ARRAY_ADD(log->slots, log->slot_count))
        return fail_memory();

    struct segment *segment = malloc(sizeof *segment);
    uint64_t *live = calloc(bitmap_words(record_limit), sizeof *live);
    uint64_t *changed = calloc(bitmap_words(bitmap_words(record_limit)), sizeof *changed);
    if (!segment || !live || !changed) {
        free(segment);
        free(live);
        free(changed);
        return fail_memory();
    }
    *segment = (struct segment){.id = id,
                                .table = table,
                                .slot = (uint32_t)log->first_free_slot,
                                .record_limit = record_limit,
                                .live = live,
                                .changed = changed,
                                .fd = -1};
    *segment_out = log->slots[segment->slot] = segment;
    table->segment_count++;
    return EMBTIER_OK;
}

void log_want_work(struct log *log)
{
    if (!log->has_work) pthread_cond_signal(&log->wanted);
    log->has_work = true;
}

/* Call after any change that may leave a segment unneeded. */
void segment_settle(struct segment *segment)
{
    if (!segment->sealed || segment->live_count || segment->references || segment->blocks) return;
    struct log *log = segment->table->log;
    log->slots[segment->slot] = NULL;
    log->first_free_slot = least(log->first_free_slot, segment->slot);
    segment->next_dead = log->dead;
    log->dead = segment;
    log_want_work(log);
}

void segment_set_live(struct segment *segment, uint32_t record)
{
    bit_set(segment->live, record);
    segment->live_count++;
    segment->table->live_count++;
}

void log_table_drop(struct log_table *table)
{
    struct log *log = table->log;
    key_index_clear(&table->index);
    if (!log) return;
    pthread_mutex_lock(&log->lock);
    for (enum log_stream stream = 0; stream < STREAMS; stream++) stream_seal(table, stream, true);
    for (size_t slot = 0; slot < log->slot_count; slot++) {
        struct segment *segment = log->slots[slot];
        if (!segment || segment->table != table) continue;
        memset(segment->live, 0, bitmap_words(segment->record_limit) * sizeof *segment->live);
        segment->live_count = 0;
        segment_settle(segment);
    }
    table->live_count = 0;
    pthread_mutex_unlock(&log->lock);
}

void log_claim(struct log *log, const struct log_record *records, size_t count)
{
    if (!log || count == 0) return;
    pthread_mutex_lock(&log->lock);
    for (size_t i = 0; i < count; i++)
        if (records[i].address) log->slots[records[i].address >> RECORD_BITS]->references++;
    pthread_mutex_unlock(&log->lock);
}

void log_identify(struct log *log, uint64_t *addresses, size_t count)
{
    pthread_mutex_lock(&log->lock);
    for (size_t i = 0; i < count; i++)
        if (addresses[i])
            addresses[i] =
                log->slots[addresses[i] >> RECORD_BITS]->id + address_record(addresses[i]);
    pthread_mutex_unlock(&log->lock);
}

void log_release(struct log *log, const struct log_record *records, size_t count)
{
    if (!log || count == 0) return;
    pthread_mutex_lock(&log->lock);
    for (size_t i = 0; i < count; i++) {
        if (!records[i].address) continue;
        struct segment *segment = log->slots[records[i].address >> RECORD_BITS];
        if (--segment->references == 0) segment_settle(segment);
    }
    pthread_mutex_unlock(&log->lock);
}

void log_release_segment(struct segment *segment)
{
    struct log *log = segment->table->log;
    pthread_mutex_lock(&log->lock);
    segment->references--;
    segment_settle(segment);
    pthread_mutex_unlock(&log->lock);
}

void log_discard(struct log *log, struct log_record *records, size_t count)
{
    if (!log || count == 0) return;
    pthread_mutex_lock(&log->lock);
    for (size_t i = 0; i < count; i++) {
        if (!records[i].address) continue;
        struct segment *segment = log->slots[records[i].address >> RECORD_BITS];
        uint32_t record = address_record(records[i].address);
        records[i].address = 0;
        bit_clear(segment->live, record);
        bit_set(segment->changed, record / 64);
        segment->table->live_count--;
        log->killed_bytes += segment->table->record_bytes;
        if (--segment->live_count == 0) segment_settle(segment);
    }
    if (log->killed_bytes >= MIB) {
        log->killed_bytes = 0;
        log_want_work(log);
    }
    pthread_mutex_unlock(&log->lock);
}

void log_sweep(struct log *log)
{
    pthread_mutex_lock(&log->lock);
    struct segment *segment = log->dead;
    log->dead = NULL;
    pthread_mutex_unlock(&log->lock);
    while (segment) {
        struct segment *next = segment->next_dead;
        segment_free(segment);
        segment = next;
    }
}

void log_tidy(struct log *log, const struct manifest *newest, bool partial_files)
{
    log_sweep(log);
    /* Listed first: a segment that starts meanwhile is then either unlisted or among the kept. */
    struct listing listing = {0};
    uint64_t *kept = NULL;
    size_t kept_count = 0;
    if (directory_list(log->directory.text, &listing) == EMBTIER_OK) {
        pthread_mutex_lock(&log->lock);
        kept = malloc(log->slot_count * sizeof *kept);
        for (size_t slot = 0; kept && slot < log->slot_count; slot++)
            if (log->slots[slot]) kept[kept_count++] = log->slots[slot]->id;
        pthread_mutex_unlock(&log->lock);
    }
    if (kept) {
        directory_tidy(log->directory.text, &listing, newest, kept, kept_count);
        if (partial_files) directory_remove_all(log->directory.text, &listing, FILE_PARTIAL);
    }
    free(kept);
    listing_free(&listing);
}

bool log_take_work(struct log *log, bool wait)
{
    pthread_mutex_lock(&log->lock);
    while (wait && !log->has_work && !log->stopping) pthread_cond_wait(&log->wanted, &log->lock);
    bool taken = log->has_work && !log->stopping;
    log->has_work = false;
    pthread_mutex_unlock(&log->lock);
    return taken;
}

void log_stop(struct log *log)
{
    pthread_mutex_lock(&log->lock);
    log->stopping = true;
    pthread_cond_signal(&log->wanted);
    pthread_mutex_unlock(&log->lock);
}

struct log_totals log_totals(struct log *log)
{
    struct log_totals totals = {0};
    if (!log) return totals;
    pthread_mutex_lock(&log->lock);
    for (size_t slot = 0; slot < log->slot_count; slot++) {
        const struct segment *segment = log->slots[slot];
        if (!segment) continue;
        totals.segments++;
        totals.disk_bytes += footer_block_end(segment->last_footer);
        totals.live_records += segment->live_count;
        totals.live_bytes += (uint64_t)segment->live_count * segment->table->row_bytes;
    }
    totals.buffer_bytes = log->open_bytes + log->queued_bytes + log->spare_bytes;
    pthread_mutex_unlock(&log->lock);
    return totals;
}
