/* Checking a stored commit against its checksums, and naming what is lost. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "engine/store.h"
#include "tiers/ssd/archive.h"

struct verify {
    const embtier_verify_options *options;
    struct scratch_pool scratch;
    uint64_t rows_done, rows_total, damaged_files, lost_rows;
    struct failure first;
    /* For the segment at hand: */
    uint64_t *lost; /* A bit for each live record that cannot be read. */
    int64_t *keys;
    size_t key_count;
};

/* The cause is this thread's message. */
static void report(struct verify *verify, const char *path, embtier_damage damage)
{
    char cause[ERROR_BYTES];
    memcpy(cause, embtier_last_error(), strlen(embtier_last_error()) + 1);
    failure_keep(&verify->first, EMBTIER_CORRUPT);
    verify->damaged_files++;
    verify->lost_rows += damage.key_count + damage.unnamed_rows;
    damage.size = sizeof damage;
    damage.file = strrchr(path, '/') + 1;
    damage.cause = cause;
    if (verify->options->on_damage) verify->options->on_damage(verify->options->context, &damage);
}

static embtier_status note_lost(void *context, struct scratch *scratch, struct log_record *records,
                                size_t count)
{
    (void)scratch;
    struct verify *verify = context;
    for (size_t i = 0; i < count; i++)
        if (records[i].lost) bit_set(verify->lost, address_record(records[i].address));
    verify->rows_done += count;
    if (verify->options->on_progress)
        verify->options->on_progress(verify->options->context, verify->rows_done,
                                     verify->rows_total);
    return EMBTIER_OK;
}

/* A damaged record cannot be trusted for its own key, but the footer has a copy. */
static embtier_status name_lost(void *context, struct segment *segment, const struct footer *footer,
                                struct footer_place place)
{
    (void)segment;
    (void)place;
    struct verify *verify = context;
    for (uint32_t i = 0; i < footer->record_count; i++) {
        if (!bit_get(verify->lost, footer->first_record + i)) continue;
        int64_t *key = ARRAY_ADD(verify->keys, verify->key_count);
        if (!key) return fail_memory();
        *key = footer->keys[i];
    }
    return EMBTIER_OK;
}

static embtier_status verify_segment(struct verify *verify, const struct manifest_segment *stored)
{
    struct segment *segment = stored->held;
    /* A file that this process cannot open, as for want of rights or descriptors, is not lost. */
    embtier_status status = segment_pin(segment, true);
    if (status == EMBTIER_IO) return status;
    if (status == EMBTIER_OK) segment_unpin(segment);

    struct view view = {.table = segment->table};
    struct failure rows = {0};
    verify->lost = calloc(stored->live_words, sizeof *verify->lost);
    status = verify->lost ? view_add_stored(&view, stored, NULL) : fail_memory();
    if (status == EMBTIER_OK)
        status = view_read_all(&view, &verify->scratch, note_lost, verify, &rows);
    if (status == EMBTIER_OK)
        status = log_walk(segment, stored->last_footer, (struct footer_place){0}, &verify->scratch,
                          name_lost, verify);
    if (status == EMBTIER_OK) status = failure_raise(&rows);
    if (status == EMBTIER_CORRUPT || status == EMBTIER_IO) {
        report(verify, segment_path(segment).text,
               (embtier_damage){.table = segment->table->name,
                                .keys = verify->keys,
                                .key_count = verify->key_count,
                                .unnamed_rows = bit_count(verify->lost, stored->live_words) -
                                                verify->key_count});
        status = EMBTIER_OK;
    }
    view_free(&view);
    free(verify->lost);
    free(verify->keys);
    verify->lost = NULL;
    verify->keys = NULL;
    verify->key_count = 0;
    return status;
}

static embtier_status verify_segments(struct verify *verify, const struct manifest *manifest)
{
    verify->rows_total = manifest_live_records(manifest);
    embtier_status status = EMBTIER_OK;
    for (size_t t = 0; t < manifest->table_count; t++)
        for (size_t s = 0; s < manifest->tables[t].segment_count && status == EMBTIER_OK; s++)
            status = verify_segment(verify, &manifest->tables[t].segments[s]);
    return status;
}

/* The chain did not load. Name each link that is bad by itself, or else the newest. */
static void blame_manifests(struct verify *verify, const char *directory, uint64_t number)
{
    struct failure chain = {0};
    failure_keep(&chain, EMBTIER_CORRUPT);
    for (uint64_t link = number, base = number; link >= base && link != UINT64_MAX; link--) {
        struct manifest manifest = {0};
        embtier_status status = manifest_read(directory, link, &manifest);
        if (status == EMBTIER_OK && link == number) base = manifest.base;
        if (status == EMBTIER_CORRUPT)
            report(verify,
                   stored_path(directory, link == number ? FILE_MANIFEST : FILE_HISTORY, link).text,
                   (embtier_damage){0});
        manifest_free(&manifest);
    }
    if (verify->damaged_files) return;
    failure_raise(&chain);
    report(verify, stored_path(directory, FILE_MANIFEST, number).text, (embtier_damage){0});
}

embtier_status store_verify(const char *path, const embtier_verify_options *options)
{
    struct verify verify = {.options = options, .scratch.lock = PTHREAD_MUTEX_INITIALIZER};
    struct archive archive = {0};
    struct path directory;
    struct io *io = NULL;
    uint64_t number = 0;
    embtier_status status = path_absolute(path, &directory);
    if (status == EMBTIER_OK) status = io_create(EMBTIER_IO_AUTO, false, &io);
    if (status == EMBTIER_OK) status = directory_pin_newest(directory.text, &archive.lock, &number);
    if (status == EMBTIER_CORRUPT) report(&verify, "/*.manifest", (embtier_damage){0});
    if (status == EMBTIER_OK) {
        status = archive_open(&archive, directory.text, number, io);
        if (status == EMBTIER_CORRUPT) blame_manifests(&verify, directory.text, number);
    }
    if (status == EMBTIER_OK) status = verify_segments(&verify, &archive.manifest);
    archive_close(&archive);
    io_free(io);
    scratch_pool_free(&verify.scratch);
    if (verify.damaged_files == 0 || (status != EMBTIER_OK && status != EMBTIER_CORRUPT))
        return status;
    return fail(EMBTIER_CORRUPT,
                "damaged files: %" PRIu64 ", rows known to be lost: %" PRIu64 ". The first: %s",
                verify.damaged_files, verify.lost_rows, verify.first.message);
}
