/* Checking a stored commit against its checksums, and naming what is lost. */
#include "engine/durability/verify.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "tiers/ssd/attached.h"

/* Counts a damaged file, and passes it to on_damage. The cause is this thread's error message. */
static void report_damage(struct verify *verify, const char *path, embtier_damage damage)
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

static void note_rows(void *context, const struct ssd_record *records, size_t count)
{
    struct verify *verify = context;
    if (verify->on_rows) verify->on_rows(verify, verify->table, records, count);
    verify->rows_done += count;
    if (verify->options->on_progress)
        verify->options->on_progress(verify->options->context, verify->rows_done,
                                     verify->rows_total);
}

static embtier_status verify_segment(struct verify *verify, struct scratch_pool *pool,
                                     const char *directory, const struct manifest_segment *stored)
{
    if (manifest_segment_is_attached(stored)) return EMBTIER_OK;
    const struct table_definition *table = &verify->table->definition;
    struct segment_check check = {.on_rows = note_rows, .context = verify};
    embtier_status status = commit_reader_check_segment(stored, pool, &check);
    if (status != EMBTIER_OK || check.damage.status == EMBTIER_OK) goto done;

    embtier_damage damage = {.table = table->name,
                             .keys = check.keys,
                             .key_count = check.key_count,
                             .unnamed_rows = check.unnamed_rows};
    if (verify->on_segment) status = verify->on_segment(verify, table->id, stored->id, &damage);
    if (status != EMBTIER_OK) goto done;
    failure_raise(&check.damage);
    /* A hidden table has no rows to lose: a count starts again, and a row stays without its text.
     */
    if (definition_is_hidden(table)) {
        error_set("%s; %s: %" PRIu64, check.damage.message,
                  definition_is_counts(table)
                      ? "keys that lose their count for admission"
                      : "KiB of ids that lose their text, but not their row",
                  damage.key_count + damage.unnamed_rows);
        damage = (embtier_damage){.table = damage.table};
    }
    report_damage(verify, stored_path(directory, FILE_SEGMENT, stored->id).text, damage);
done:
    free(check.keys);
    return status;
}

embtier_status verify_segments(struct verify *verify, const struct commit_reader *reader)
{
    struct scratch_pool pool = {.lock = PTHREAD_MUTEX_INITIALIZER};
    const struct manifest *manifest = &reader->manifest;
    /* Attached rows have no checksums, and so do not count as checked. */
    verify->rows_total = 0;
    for (size_t t = 0; t < manifest->table_count; t++)
        for (size_t s = 0; s < manifest->tables[t].segment_count; s++)
            if (!manifest_segment_is_attached(&manifest->tables[t].segments[s]))
                verify->rows_total += manifest_segment_live(&manifest->tables[t].segments[s]);
    embtier_status status = EMBTIER_OK;
    for (size_t t = 0; t < manifest->table_count; t++) {
        const struct manifest_table *table = verify->table = &manifest->tables[t];
        for (size_t s = 0; s < table->segment_count && status == EMBTIER_OK; s++)
            status = verify_segment(verify, &pool, reader->directory, &table->segments[s]);
    }
    scratch_pool_free(&pool);
    return status;
}

embtier_status verify_tables(struct verify *verify, const struct commit_reader *reader)
{
    struct scratch_pool pool = {.lock = PTHREAD_MUTEX_INITIALIZER};
    embtier_status status = verify_segments(verify, reader);
    for (size_t t = 0; t < reader->manifest.table_count && status == EMBTIER_OK; t++) {
        const struct manifest_table *table = &reader->manifest.tables[t];
        status = ssd_open_tensor(reader->tables[t], &pool);
        if (status != EMBTIER_CORRUPT) continue;
        report_damage(verify, table->tensor->files[0].path,
                      (embtier_damage){.table = table->definition.name});
        status = EMBTIER_OK;
    }
    scratch_pool_free(&pool);
    return status;
}

embtier_status verify_manifests(struct verify *verify, const char *directory, uint64_t number)
{
    for (uint64_t link = number, base = number; link >= base && link != UINT64_MAX; link--) {
        struct manifest manifest = {0};
        struct path path =
            stored_path(directory, link == number ? FILE_MANIFEST : FILE_HISTORY, link);
        embtier_status status = manifest_read(directory, link, &manifest);
        if (status == EMBTIER_OK && link == number) base = manifest.base;
        if (status == EMBTIER_OK && manifest.damaged_files)
            status = fail_damaged(path.text, "only one of its two copies is sound");
        manifest_free(&manifest);
        if (status == EMBTIER_CORRUPT)
            report_damage(verify, path.text, (embtier_damage){0});
        else if (status != EMBTIER_OK)
            return status;
    }
    return EMBTIER_OK;
}

embtier_status verify_verdict(const struct verify *verify)
{
    if (verify->damaged_files == 0) return EMBTIER_OK;
    return fail(EMBTIER_CORRUPT,
                "damaged files: %" PRIu64 ", rows known to be lost: %" PRIu64
                "; 'embtier repair' mends what it can. The first: %s",
                verify->damaged_files, verify->lost_rows, verify->first.message);
}

/* Call when the commit failed to load. It reports each manifest that is damaged in itself. If none
 * is, it reports the load's own error against the manifests together. */
static embtier_status report_bad_manifests(struct verify *verify, const char *directory,
                                           const struct commit_reader *reader)
{
    struct failure cause = {0};
    failure_keep(&cause, EMBTIER_CORRUPT);
    uint64_t number = 0;
    embtier_status status = EMBTIER_OK;
    if (reader->lock.held && directory_newest(directory, &number) == EMBTIER_OK)
        status = verify_manifests(verify, directory, number);
    if (status != EMBTIER_OK || verify->damaged_files) return status;
    failure_raise(&cause);
    report_damage(verify, "/*.manifest", (embtier_damage){0});
    return EMBTIER_OK;
}

static void report_version_file(struct verify *verify, const char *path, bool unreadable)
{
    (void)fail_damaged(path, unreadable
                                 ? "neither of its two copies is sound, so its version is lost"
                                 : "only one of its two copies is sound");
    report_damage(verify, path, (embtier_damage){0});
}

embtier_status verify_version_files(struct verify *verify, const char *directory)
{
    struct versions versions = {0};
    embtier_status status = versions_read(directory, &versions);
    for (size_t v = 0; v < versions.count && status == EMBTIER_OK; v++) {
        const struct version *version = &versions.items[v];
        if (version->damaged)
            report_version_file(verify, version_path(directory, version).text, version->unreadable);
    }
    versions_free(&versions);
    return status;
}

static embtier_status verify_version(struct verify *verify, struct commit_reader *reader,
                                     const char *directory, struct io *io)
{
    embtier_status status =
        versions_pin(directory, verify->options->version, &reader->lock, &reader->version_id);
    if (status == EMBTIER_OK) status = commit_reader_open(reader, directory, 0, io);
    if (status != EMBTIER_OK) return status;
    if (reader->manifest.damaged_files)
        report_version_file(verify, stored_path(directory, FILE_VERSION, reader->version_id).text,
                            false);
    return verify_tables(verify, reader);
}

embtier_status store_verify(const char *path, const embtier_verify_options *options)
{
    struct verify verify = {.options = options};
    struct commit_reader reader = {.salvages_media = true};
    struct path directory;
    struct io *io = NULL;
    embtier_status status = path_absolute(path, &directory);
    if (status == EMBTIER_OK) status = io_create(EMBTIER_IO_AUTO, false, &io);
    if (status == EMBTIER_OK && options->version) {
        status = verify_version(&verify, &reader, directory.text, io);
        goto done;
    }
    if (status == EMBTIER_OK) status = commit_reader_open_newest(&reader, directory.text, io);
    if (status == EMBTIER_CORRUPT) {
        status = report_bad_manifests(&verify, directory.text, &reader);
    } else if (status == EMBTIER_OK) {
        if (reader.manifest.damaged_files)
            status = verify_manifests(&verify, directory.text, reader.manifest.number);
        if (status == EMBTIER_OK) status = verify_tables(&verify, &reader);
    }
    if (status == EMBTIER_OK) status = verify_version_files(&verify, directory.text);
done:
    commit_reader_close(&reader);
    io_free(io);
    return status == EMBTIER_OK ? verify_verdict(&verify) : status;
}
