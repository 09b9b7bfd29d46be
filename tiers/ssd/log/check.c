/* Reading segments only to find their damage. */
#include <errno.h>
#include <stdlib.h>

#include "tiers/ssd/commit_reader.h"
#include "tiers/ssd/log/internal.h"

static embtier_status skip_footer(void *context, struct segment *segment,
                                  const struct footer *footer, struct footer_place place)
{
    (void)context, (void)segment, (void)footer, (void)place;
    return EMBTIER_OK;
}

embtier_status log_check_footers(struct ssd_table *table, struct scratch_pool *pool)
{
    struct record_set set = {.table = table, .attached = ATTACHED_SKIPPED};
    embtier_status status = record_set_add_live(&set, NULL);
    for (size_t index = 0; index < set.segment_count && status == EMBTIER_OK; index++) {
        struct segment *segment = set.segments[index].segment;
        if (segment && !segment->packed.kind)
            status = segment_walk_footers(segment, segment->last_footer, (struct footer_place){0},
                                          pool, skip_footer, NULL, NULL);
    }
    record_set_free(&set);
    return status;
}

struct losses {
    struct segment_check *check;
    const struct segment *segment;
    bool accepts_media_errors;
    uint64_t *lost; /* A bit for each live record that cannot be read. */
};

/* Notes the unreadable records of a batch, and lists the keys of the packed ones that can be named.
 * A media error fails the check, unless the log salvages those. */
static embtier_status note_lost(void *context, struct ssd_record *records, size_t count)
{
    const struct losses *losses = context;
    for (size_t i = 0; i < count; i++) {
        if (records[i].lost == LOST_MEDIA && !losses->accepts_media_errors)
            return failure_raise(&losses->check->damage);
        if (records[i].lost) bit_set(losses->lost, address_record(records[i].address));
        const struct packed *packed = &losses->segment->packed;
        if (records[i].lost != LOST_NAMED && !(records[i].lost && packed->kind == SEGMENT_DENSE))
            continue;
        int64_t *key = ARRAY_ADD(losses->check->keys, losses->check->key_count);
        if (!key) return fail_memory();
        *key = packed->kind == SEGMENT_DENSE
                   ? dense_key(packed->origin + address_record(records[i].address))
                   : records[i].head.key;
    }
    losses->check->on_rows(losses->check->context, records, count);
    return EMBTIER_OK;
}

/* Lists the keys of a block's lost records. A damaged record's own key cannot be trusted, but the
 * footer has a copy. */
static embtier_status name_lost(void *context, struct segment *segment, const struct footer *footer,
                                struct footer_place place)
{
    (void)segment, (void)place;
    const struct losses *losses = context;
    for (uint32_t i = 0; i < footer->record_count; i++) {
        if (!bit_get(losses->lost, footer->first_record + i)) continue;
        int64_t *key = ARRAY_ADD(losses->check->keys, losses->check->key_count);
        if (!key) return fail_memory();
        *key = footer->keys[i];
    }
    return EMBTIER_OK;
}

/* Checks what a packed file has after its records. */
static embtier_status check_packed_file(struct segment *segment, struct failure *damage)
{
    embtier_status status = segment_check_length(segment);
    if (status == EMBTIER_OK && !packed_index_is_sound(&segment->packed, &segment->layout,
                                                       segment->id, segment->index_view.data))
        status =
            mapping_was_unreadable(&segment->index_view) && !segment->table->log->salvages_media
                ? fail_io(-EIO, "read", segment_path(segment).text)
                : fail_damaged(segment_path(segment).text, "its index fails a checksum");
    if (status != EMBTIER_CORRUPT) return status;
    failure_keep(damage, status);
    return EMBTIER_OK;
}

embtier_status commit_reader_check_segment(const struct manifest_segment *stored,
                                           struct scratch_pool *pool, struct segment_check *check)
{
    struct segment *segment = stored->pinned;
    struct record_set set = {.table = segment->table};
    struct losses losses = {.check = check,
                            .segment = segment,
                            .accepts_media_errors = segment->table->log->salvages_media,
                            .lost = calloc(stored->live_words, sizeof *losses.lost)};
    embtier_status status = losses.lost ? record_set_add_stored(&set, stored, NULL) : fail_memory();
    if (status != EMBTIER_OK) goto done;
    status = record_set_read_all(&set, pool, note_lost, &losses, &check->damage);
    if (status != EMBTIER_OK) goto done;
    if (!segment->packed.kind)
        status = segment_walk_footers(segment, stored->last_footer, (struct footer_place){0}, pool,
                                      name_lost, &losses, &check->damage);
    else
        status = check_packed_file(segment, &check->damage);
    check->unnamed_rows = bit_count(losses.lost, stored->live_words) - check->key_count;
done:
    record_set_free(&set);
    free(losses.lost);
    return status;
}
