/* Between the log and its manifests: capturing a commit, and adopting a stored one. */
#include <stdlib.h>
#include <string.h>

#include "tiers/ssd/log/internal.h"

embtier_status log_capture_segments(struct ssd_table *table, struct manifest_table *out)
{
    struct log *log = table->log;
    embtier_status status = EMBTIER_OK;
    pthread_mutex_lock(&log->lock);
    for (size_t segment_index = 0; segment_index < log->segment_count; segment_index++) {
        struct segment *segment = log->segments[segment_index];
        if (!segment || segment->table != table || (segment->sealed && segment->live_count == 0))
            continue;
        struct manifest_segment *stored = ARRAY_ADD(out->segments, out->segment_count);
        if (!stored) {
            status = fail_memory();
            break;
        }
        stored->id = segment->id;
        stored->last_footer = segment->last_footer;
        stored->live_words = bitmap_words(segment->last_footer.offset / table->record_bytes);
        stored->held = segment;
        segment->references++;
    }
    pthread_mutex_unlock(&log->lock);
    manifest_sort_segments(out);
    return status;
}

static embtier_status capture_words(struct manifest_segment *stored, bool all)
{
    struct segment *segment = stored->held;
    size_t summary_words = bitmap_words(stored->live_words);
    for (size_t word = 0; all && word < stored->live_words; word++) bit_set(segment->changed, word);
    size_t count = bit_count(segment->changed, summary_words);
    if (count == 0) return EMBTIER_OK;
    stored->changes = malloc(count * sizeof *stored->changes);
    if (!stored->changes) return fail_memory();
    for (size_t word = 0; stored->change_count < count; word++) {
        word = bit_next(segment->changed, summary_words, word);
        struct live_word *change = &stored->changes[stored->change_count++];
        change->number = (uint32_t)word;
        memcpy(change->halves, &segment->live[word], sizeof change->halves);
    }
    memset(segment->changed, 0, summary_words * sizeof *segment->changed);
    return EMBTIER_OK;
}

/* Nothing changes the bitmaps now, so lookups need not wait behind the log's lock for this. */
embtier_status log_capture_liveness(struct log *log, struct manifest *manifest, bool all)
{
    embtier_status status = EMBTIER_OK;
    for (size_t t = 0; t < manifest->table_count; t++)
        for (size_t s = 0; s < manifest->tables[t].segment_count && status == EMBTIER_OK; s++)
            status = capture_words(&manifest->tables[t].segments[s], all);
    pthread_mutex_lock(&log->lock);
    log->commit = (uint32_t)manifest->number + 1;
    pthread_mutex_unlock(&log->lock);
    return status;
}

/* After a failed sync the data may be gone, though a second one would succeed. So those alone end
 * the writing: a failure to open a file changes nothing. */
static embtier_status sync_segment(const struct manifest_segment *stored)
{
    struct segment *segment = stored->held;
    struct log *log = segment->table->log;
    uint32_t bytes = (uint32_t)footer_block_end(stored->last_footer);
    if (segment->synced_bytes >= bytes) return EMBTIER_OK;
    embtier_status status = segment_acquire_fd_to_write(segment, true);
    if (status != EMBTIER_OK) return status;
    status = file_sync(segment->fd, segment_path(segment).text);
    segment_release_fd(segment);
    segment->synced_bytes = bytes;
    return log_refuse_writes(log, status);
}

embtier_status log_sync(struct log *log, const struct manifest *manifest)
{
    embtier_status status = log_flush(log);
    for (size_t t = 0; t < manifest->table_count; t++)
        for (size_t s = 0; s < manifest->tables[t].segment_count && status == EMBTIER_OK; s++)
            status = sync_segment(&manifest->tables[t].segments[s]);
    if (status != EMBTIER_OK || !log->directory_unsynced) return status;
    int fd;
    status = directory_open(log->directory.text, &fd);
    if (status != EMBTIER_OK) return status;
    log->directory_unsynced = false;
    return log_refuse_writes(log, directory_sync_and_close(fd, log->directory.text));
}

void log_published(struct log *log, const struct manifest *manifest)
{
    pthread_mutex_lock(&log->lock);
    for (size_t t = 0; t < manifest->table_count; t++)
        for (size_t s = 0; s < manifest->tables[t].segment_count; s++)
            manifest->tables[t].segments[s].held->in_manifest = true;
    log->released_bytes = 0;
    pthread_mutex_unlock(&log->lock);
}

static bool lengthen(uint64_t **bitmap, size_t words_before, size_t words)
{
    uint64_t *longer = realloc(*bitmap, words * sizeof *longer);
    if (!longer) return false;
    memset(longer + words_before, 0, (words - words_before) * sizeof *longer);
    *bitmap = longer;
    return true;
}

static embtier_status extend(struct segment *segment, uint32_t records)
{
    if (records <= segment->record_limit) return EMBTIER_OK;
    size_t before = bitmap_words(segment->record_limit), words = bitmap_words(records);
    if (!lengthen(&segment->live, before, words) ||
        (segment->lost && !lengthen(&segment->lost, before, words)) ||
        !lengthen(&segment->changed, bitmap_words(before), bitmap_words(words)))
        return fail_memory();
    segment->record_limit = records;
    return EMBTIER_OK;
}

embtier_status log_adopt(struct ssd_table *table, struct manifest_segment *stored,
                         const struct manifest_segment *before)
{
    uint32_t records = stored->last_footer.offset / table->record_bytes;
    struct segment *segment = before ? before->held : NULL;
    pthread_mutex_lock(&table->log->lock);
    embtier_status status =
        segment ? extend(segment, records) : segment_create(table, stored->id, records, &segment);
    if (status == EMBTIER_OK) {
        if (stored->last_footer.offset > segment->last_footer.offset)
            segment->last_footer = stored->last_footer;
        segment->written_bytes = segment->synced_bytes =
            (uint32_t)footer_block_end(segment->last_footer);
        segment->sealed = segment->in_manifest = true;
        segment->references++;
        stored->held = segment;
    }
    pthread_mutex_unlock(&table->log->lock);
    return status;
}

embtier_status segment_check_length(struct segment *segment)
{
    embtier_status status = segment_acquire_fd(segment, true);
    if (status != EMBTIER_OK) return status;
    int64_t bytes = fs->size(segment->fd);
    segment_release_fd(segment);
    if (bytes < 0) return fail_io(bytes, "measure", segment_path(segment).text);
    if ((uint64_t)bytes >= footer_block_end(segment->last_footer)) return EMBTIER_OK;
    return fail_damaged(segment_path(segment).text, "it is cut short");
}

void log_adopt_block(struct segment *segment, const struct footer *footer,
                     struct footer_place place, const uint64_t *live)
{
    pthread_mutex_lock(&segment->table->log->lock);
    segment->record_count += footer->record_count;
    segment->payload_bytes += footer->record_count * segment->table->record_bytes + place.bytes;
    for (uint32_t i = 0, record = footer->first_record; i < footer->record_count; i++, record++) {
        if (!bit_get(live, record)) continue;
        segment_set_live(segment, record);
        if (footer->timestamps[i] & RECORD_LOST) segment_note_lost(segment, record, true);
    }
    pthread_mutex_unlock(&segment->table->log->lock);
}

void log_unpin_manifest(struct manifest *manifest)
{
    for (size_t t = 0; t < manifest->table_count; t++) {
        for (size_t s = 0; s < manifest->tables[t].segment_count; s++) {
            struct manifest_segment *stored = &manifest->tables[t].segments[s];
            if (stored->held) log_unpin_segment(stored->held);
            stored->held = NULL;
        }
    }
}
