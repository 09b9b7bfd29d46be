/* The log's side of a commit: capturing its state in a manifest, and making that state durable. */
#include <stdlib.h>
#include <string.h>

#include "tiers/ssd/log/internal.h"

embtier_status log_capture_segments(struct ssd_table *table, struct manifest_table *out)
{
    struct log *log = table->log;
    embtier_status status = EMBTIER_OK;
    mutex_lock(&log->lock);
    assert(!table->streams[STREAM_FRESH].block && !table->streams[STREAM_MOVED].block && "C2");
    for (size_t index = 0; index < log->segment_count; index++) {
        struct segment *segment = log->segments[index];
        if (!segment || segment->table != table) continue;
        if (segment->attached ? !segment->in_base : segment->sealed && segment->live_count == 0)
            continue;
        struct manifest_segment *stored = ARRAY_ADD(out->segments, out->segment_count);
        if (!stored) {
            status = fail_memory();
            break;
        }
        stored->id = segment->id;
        stored->last_footer = segment->last_footer;
        stored->packed = segment->packed;
        stored->live_words = bitmap_words(segment->packed.kind ? segment->packed.records
                                                               : segment->last_footer.offset /
                                                                     table->layout.record_bytes);
        stored->has_dead = segment->live_count < segment->packed.records;
        stored->pinned = segment;
        segment->pins++;
    }
    mutex_unlock(&log->lock);
    manifest_sort_segments(out);
    out->hash_seed = table->hash_seed;
    out->tensor = ssd_hold_tensor(table);
    return status;
}

/* Returns the live records of one bitmap word that the commit leaves out. */
static uint64_t doomed_word(const struct segment *segment, size_t word)
{
    const struct record_set *set = segment->table->doomed;
    if (!set || segment->index >= set->segment_count) return 0;
    const struct set_segment *member = &set->segments[segment->index];
    return word < member->words ? member->bits[word] : 0;
}

/* Copies a segment's changed bitmap words, or all of them, into its manifest entry, and clears the
 * record of which have changed. */
static embtier_status capture_words(struct manifest_segment *stored, bool all)
{
    struct segment *segment = stored->pinned;
    size_t summary_words = bitmap_words(stored->live_words);
    if (all && segment->packed.kind) segment_mark_dead_words(segment);
    for (size_t word = 0; all && !segment->packed.kind && word < stored->live_words; word++)
        bit_set(segment->changed, word);
    for (size_t word = 0; segment->table->doomed && word < stored->live_words; word++)
        if (doomed_word(segment, word)) bit_set(segment->changed, word);
    size_t count = bit_count(segment->changed, summary_words);
    if (count == 0) return EMBTIER_OK;
    stored->changes = malloc(count * sizeof *stored->changes);
    if (!stored->changes) return fail_memory();
    for (size_t word = 0; stored->change_count < count; word++) {
        word = bit_next(segment->changed, summary_words, word);
        struct live_word *change = &stored->changes[stored->change_count++];
        change->number = (uint32_t)word;
        uint64_t bits = segment_live_word(segment, word) & ~doomed_word(segment, word);
        memcpy(change->halves, &bits, sizeof change->halves);
    }
    memset(segment->changed, 0, summary_words * sizeof *segment->changed);
    return EMBTIER_OK;
}

/* Nothing changes the bitmaps during a capture (C2), so they are read without LOG_LOCK, and lookups
 * need not wait. */
embtier_status log_capture_liveness(struct log *log, struct manifest *manifest, bool all)
{
    embtier_status status = EMBTIER_OK;
    for (size_t t = 0; t < manifest->table_count; t++)
        for (size_t s = 0; s < manifest->tables[t].segment_count && status == EMBTIER_OK; s++)
            status = capture_words(&manifest->tables[t].segments[s], all);
    mutex_lock(&log->lock);
    log->commit = (uint32_t)manifest->number + 1;
    mutex_unlock(&log->lock);
    return status;
}

embtier_status log_copy_liveness(struct manifest *manifest)
{
    for (size_t t = 0; t < manifest->table_count; t++) {
        for (size_t s = 0; s < manifest->tables[t].segment_count; s++) {
            struct manifest_segment *stored = &manifest->tables[t].segments[s];
            if (stored->packed.kind && stored->pinned->live_count == stored->packed.records)
                continue;
            stored->live = malloc(stored->live_words * sizeof *stored->live);
            if (!stored->live) return fail_memory();
            for (size_t word = 0; word < stored->live_words; word++)
                stored->live[word] = segment_live_word(stored->pinned, word);
        }
    }
    return EMBTIER_OK;
}

/* After a failed sync the data may be gone, even though a second sync would succeed. So the log
 * then refuses writes (L4). A failure to open the file loses nothing, and may be retried. */
static embtier_status sync_segment(const struct manifest_segment *stored)
{
    struct segment *segment = stored->pinned;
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

void log_note_new_files(struct log *log)
{
    log->directory_unsynced = true;
}

embtier_status log_sync(struct log *log, const struct manifest *manifest)
{
    embtier_status status = log_flush(log);
    for (size_t t = 0; t < manifest->table_count; t++)
        for (size_t s = 0; s < manifest->tables[t].segment_count && status == EMBTIER_OK; s++)
            status = sync_segment(&manifest->tables[t].segments[s]);
    /* The kernel reports a failure to one sync only, and a paced one may have been running. */
    mutex_lock(&log->write_lock);
    if (status == EMBTIER_OK) status = log_check_writable(log);
    mutex_unlock(&log->write_lock);
    /* A new segment's name is durable only once the directory is synced. */
    if (status != EMBTIER_OK || !log->directory_unsynced) return status;
    int fd;
    status = directory_open(log->directory.text, &fd);
    if (status != EMBTIER_OK) return status;
    log->directory_unsynced = false;
    return log_refuse_writes(log, directory_sync_and_close(fd, log->directory.text));
}

void log_note_manifest(struct log *log, const struct manifest *manifest)
{
    log->bytes_written += manifest->file_bytes;
    if (!manifest->published) return;
    mutex_lock(&log->lock);
    for (size_t t = 0; t < manifest->table_count; t++) {
        for (size_t s = 0; s < manifest->tables[t].segment_count; s++) {
            const struct manifest_segment *stored = &manifest->tables[t].segments[s];
            if (!stored->pinned) continue; /* A version of a commit: that commit has noted it. */
            assert(stored->pinned->synced_bytes >= footer_block_end(stored->last_footer) && "C1");
            stored->pinned->in_manifest = true;
        }
    }
    if (!manifest->name[0]) log->released_bytes = 0;
    mutex_unlock(&log->lock);
}

void log_unpin_manifest(struct manifest *manifest)
{
    for (size_t t = 0; t < manifest->table_count; t++) {
        for (size_t s = 0; s < manifest->tables[t].segment_count; s++) {
            struct manifest_segment *stored = &manifest->tables[t].segments[s];
            if (stored->pinned) log_unpin_segment(stored->pinned);
            stored->pinned = NULL;
        }
    }
}
