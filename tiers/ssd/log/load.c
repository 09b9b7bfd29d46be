/* Loading a stored commit: adding its segments to the log, and reading their keys from footers. */
#include <stdlib.h>
#include <string.h>

#include "tiers/ssd/log/internal.h"

static bool bitmap_grow(uint64_t **bitmap, size_t words_before, size_t words)
{
    uint64_t *longer = realloc(*bitmap, words * sizeof *longer);
    if (!longer) return false;
    memset(longer + words_before, 0, (words - words_before) * sizeof *longer);
    *bitmap = longer;
    return true;
}

/* Extends the bitmaps of a segment that the writer has appended to since it was loaded. Needs
 * LOG_LOCK. */
static embtier_status segment_grow(struct segment *segment, uint32_t records)
{
    if (records <= segment->record_limit) return EMBTIER_OK;
    size_t before = bitmap_words(segment->record_limit), words = bitmap_words(records);
    if (!bitmap_grow(&segment->live, before, words) ||
        (segment->lost && !bitmap_grow(&segment->lost, before, words)) ||
        !bitmap_grow(&segment->changed, bitmap_words(before), bitmap_words(words)))
        return fail_memory();
    segment->record_limit = records;
    return EMBTIER_OK;
}

embtier_status log_adopt(struct ssd_table *table, struct manifest_segment *stored,
                         const struct manifest_segment *before)
{
    uint32_t records = stored->packed.kind
                           ? stored->packed.records
                           : stored->last_footer.offset / table->layout.record_bytes;
    struct segment *segment = before ? before->pinned : NULL;
    if (before && (before->packed.kind != stored->packed.kind ||
                   before->packed.records != stored->packed.records))
        return fail_damaged(segment_path(segment).text, "its manifests disagree about it");
    mutex_lock(&table->log->lock);
    embtier_status status = segment
                                ? segment_grow(segment, records)
                                : segment_create(table, stored->id, records,
                                                 manifest_segment_is_attached(stored), &segment);
    if (status == EMBTIER_OK) {
        if (stored->last_footer.offset > segment->last_footer.offset)
            segment->last_footer = stored->last_footer;
        segment->written_bytes = segment->synced_bytes =
            (uint32_t)footer_block_end(segment->last_footer);
        segment->sealed = segment->in_manifest = true;
        segment->pins++;
        stored->pinned = segment;
    }
    mutex_unlock(&table->log->lock);
    return status == EMBTIER_OK && stored->packed.kind && !before
               ? segment_open_packed(segment, &stored->packed)
               : status;
}

embtier_status segment_check_length(struct segment *segment)
{
    if (segment->attached) return EMBTIER_OK;
    embtier_status status = segment_acquire_fd(segment, true);
    if (status != EMBTIER_OK) return status;
    int64_t bytes = fs->size(segment->fd);
    segment_release_fd(segment);
    if (bytes < 0) return fail_io(bytes, "measure", segment_path(segment).text);
    if ((uint64_t)bytes >= footer_block_end(segment->last_footer)) return EMBTIER_OK;
    return fail_damaged(segment_path(segment).text, "it is cut short");
}

/* Counts a stored block, and makes live those of its records that are set in live. */
static void adopt_block(struct segment *segment, const struct footer *footer,
                        struct footer_place place, const uint64_t *live)
{
    mutex_lock(&segment->table->log->lock);
    segment->record_count += footer->record_count;
    segment->payload_bytes +=
        footer->record_count * segment->table->layout.record_bytes + place.bytes;
    for (uint32_t i = 0, record = footer->first_record; i < footer->record_count; i++, record++) {
        if (!bit_get(live, record)) continue;
        segment_set_live(segment, record);
        if (footer->timestamps[i] & RECORD_LOST) segment_note_lost(segment, record, true);
    }
    mutex_unlock(&segment->table->log->lock);
}

static int compare_sort_keys(const void *left, const void *right)
{
    const struct manifest_segment *a = *(void *const *)left, *b = *(void *const *)right;
    if (a->packed.first != b->packed.first) return a->packed.first < b->packed.first ? -1 : 1;
    return (a->id > b->id) - (a->id < b->id);
}

/* Adds the table's stored segments to the log, in the order of their sort keys. A scan after an
 * open then returns consecutive keys in order, so that a load of them is dense again. At its first
 * load, this also sizes the key index. */
static embtier_status adopt_segments(struct ssd_table *table, const struct table_load *load)
{
    embtier_status status = EMBTIER_OK;
    uint64_t rows = 0;
    size_t count = load->stored->segment_count;
    void **order = malloc((count + 1) * sizeof *order);
    if (!order) return fail_memory();
    for (size_t s = 0; s < count; s++) order[s] = &load->stored->segments[s];
    qsort(order, count, sizeof *order, compare_sort_keys);
    for (size_t s = 0; s < count && status == EMBTIER_OK; s++) {
        struct manifest_segment *segment = order[s];
        const struct manifest_segment *before = manifest_find_segment(load->before, segment->id);
        status = log_adopt(table, segment, before);
        if (status != EMBTIER_OK || (segment->packed.kind ? before != NULL : load->before != NULL))
            continue;
        /* Count only files that are long enough, so that a bad manifest cannot inflate the
         * index. */
        status = segment_check_length(segment->pinned);
        if (status == EMBTIER_OK && !segment->packed.kind) rows += manifest_segment_live(segment);
        if (status != EMBTIER_CORRUPT) continue;
        /* An open salvages the rest. A refresh stays at its present commit. */
        if (!load->allows_unnamed && segment->packed.kind) break;
        if (segment->packed.kind) log_note_damaged(table->log, segment->id);
        status = EMBTIER_OK;
    }
    free(order);
    return status == EMBTIER_OK ? key_index_expect(&table->index, rows) : status;
}

struct segment_load {
    const struct table_load *table;
    const struct manifest_segment *stored;
};

/* Makes a block's records live, and passes their heads to the visitor. After a failure it still
 * discards the remaining ones, because no key will lead to them. */
static embtier_status load_block(void *context, struct segment *segment,
                                 const struct footer *footer, struct footer_place place)
{
    const struct segment_load *load = context;
    const struct manifest_segment *stored = load->stored;
    struct ssd_record records[FOOTER_HEADS];
    embtier_status status = EMBTIER_OK;
    adopt_block(segment, footer, place, stored->live);
    uint32_t next = 0;
    for (size_t count; (count = footer_list_heads(segment, footer, stored->live, stored->live_words,
                                                  &next, records));) {
        if (status == EMBTIER_OK) status = load->table->visit(load->table->context, records, count);
        ssd_discard(segment->table, records, count);
    }
    return status;
}

/* Loads the blocks that the segment has gained since the commit that is loaded now. */
static embtier_status load_segment(const struct table_load *load,
                                   const struct manifest_segment *stored, struct scratch_pool *pool)
{
    const struct manifest_segment *before = manifest_find_segment(load->before, stored->id);
    struct footer_place stop = before ? before->last_footer : (struct footer_place){0};
    struct failure damage = {0};
    embtier_status status =
        segment_walk_footers(stored->pinned, stored->last_footer, stop, pool, load_block,
                             &(struct segment_load){load, stored}, &damage);
    if (status != EMBTIER_OK || damage.status == EMBTIER_OK) return status;
    status = log_adopt_unnamed(stored, stop.offset / stored->pinned->table->layout.record_bytes,
                               load->allows_unnamed);
    return status == EMBTIER_CORRUPT ? failure_raise(&damage) : status;
}

embtier_status log_load_table(struct ssd_table *table, const struct table_load *load,
                              struct scratch_pool *pool)
{
    ssd_offer_tensor(table, load->stored->tensor, pool);
    embtier_status status = adopt_segments(table, load);
    for (size_t s = 0; s < load->stored->segment_count && status == EMBTIER_OK; s++)
        if (!load->stored->segments[s].packed.kind)
            status = load_segment(load, &load->stored->segments[s], pool);
    if (status == EMBTIER_OK) status = base_of_stored(table, load->stored, &table->loaded_base);
    if (status != EMBTIER_OK)
        log_drop_loaded_base(table);
    else if (!load->before)
        log_install_base(table, load->stored);
    return status;
}

void log_install_base(struct ssd_table *table, const struct manifest_table *stored)
{
    for (size_t s = 0; s < stored->segment_count; s++) {
        struct segment *segment = stored->segments[s].pinned;
        mutex_lock(&table->log->lock);
        if (segment->packed.kind && !segment->in_base)
            segment_set_all_live(segment, &stored->segments[s]);
        mutex_unlock(&table->log->lock);
    }
    base_free(base_swap(table, table->loaded_base));
    table->loaded_base = NULL;
}

void log_drop_loaded_base(struct ssd_table *table)
{
    base_free(table->loaded_base);
    table->loaded_base = NULL;
}
