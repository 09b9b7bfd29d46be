/* Repair: opens the store as its writer, removes the rows that verification finds lost, and
 * rewrites the damaged files. No other thread has the store, so its state is used with no lock. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "engine/access/access.h"
#include "engine/durability/durability.h"
#include "engine/durability/files.h"
#include "engine/durability/verify.h"
#include "engine/durability/versions.h"
#include "engine/open.h"

/* ---- Choosing the commit ---- */

/* Returns EMBTIER_OK if the newest commit's manifests load. Its segments may still be damaged. */
static embtier_status try_newest(const char *directory, uint64_t *number_out)
{
    struct file_lock lock = {0};
    struct manifest manifest = {0};
    embtier_status status = directory_pin_newest(directory, &lock, number_out);
    if (status == EMBTIER_OK) status = manifest_load(directory, *number_out, NULL, &manifest);
    if (status == EMBTIER_OK) status = directory_check_unmixed(directory, NULL, &manifest);
    manifest_free(&manifest);
    file_lock_release(&lock);
    return status;
}

/* Appends a description of a commit to the text in choices. Returns whether that commit loads. */
static bool add_choice(char *choices, size_t capacity, const char *directory,
                       const struct listing *listing, uint64_t number)
{
    struct manifest manifest = {0};
    bool loads = manifest_load(directory, number, NULL, &manifest) == EMBTIER_OK;
    uint64_t gone = 0;
    for (size_t t = 0; loads && t < manifest.table_count; t++) {
        for (size_t s = 0; s < manifest.tables[t].segment_count; s++) {
            const struct manifest_segment *segment = &manifest.tables[t].segments[s];
            if (!manifest_segment_is_attached(segment) &&
                !listing_has(listing, FILE_SEGMENT, segment->id))
                gone += manifest_segment_live(segment);
        }
    }
    size_t used = strlen(choices);
    if (loads)
        snprintf(choices + used, capacity - used,
                 "%scommit %" PRIu64 " (%" PRIu64 " rows, of which %" PRIu64
                 " are in files that are gone; store %016" PRIx64 ", first table '%.32s')",
                 used ? "; " : "", number, manifest_live_records(&manifest), gone,
                 manifest.store_id, manifest.table_count ? manifest.tables[0].definition.name : "");
    else if (listing_has(listing, FILE_MANIFEST, number))
        snprintf(choices + used, capacity - used,
                 "%snot commit %" PRIu64 ", which is beyond repair", used ? "; " : "", number);
    manifest_free(&manifest);
    return loads;
}

/* Fails with a message that lists the commits to roll back to: those named .manifest, of which a
 * mixed directory has several, or else the newest history that loads. */
static embtier_status ask_for_commit(const char *directory)
{
    enum { MAX_CHOICES = 3 };
    struct failure cause = {0};
    struct listing listing = {0};
    char choices[ERROR_BYTES / 2] = "";
    size_t count = 0;
    failure_keep(&cause, EMBTIER_CORRUPT);
    embtier_status status = directory_list(directory, &listing);
    for (enum file_kind kind = FILE_MANIFEST; kind <= FILE_HISTORY && count == 0; kind++)
        for (size_t i = listing.counts[kind];
             i-- > 0 && count < (kind == FILE_MANIFEST ? MAX_CHOICES : 1);)
            count +=
                add_choice(choices, sizeof choices, directory, &listing, listing.numbers[kind][i]);
    listing_free(&listing);
    if (status != EMBTIER_OK) return status;
    if (count == 0)
        return fail(
            EMBTIER_CORRUPT,
            "no commit can be read, so restore a snapshot or a copy. Nothing was changed. %s",
            cause.message);
    return fail(EMBTIER_CORRUPT,
                "repair needs to be told which commit to keep, since it removes the files of all "
                "others: %s. Give that number as --to-commit. Nothing was changed. %s",
                choices, cause.message);
}

/* Validates the commit that the caller asked for. Rolling back loses data, so it is allowed only if
 * the newest commit cannot be loaded, and is never chosen automatically. */
static embtier_status choose_commit(const char *directory, uint64_t *to_commit)
{
    uint64_t newest = 0;
    embtier_status status = try_newest(directory, &newest);
    if (status == EMBTIER_OK && *to_commit == newest) *to_commit = EMBTIER_NEWEST_COMMIT;
    if (*to_commit == EMBTIER_NEWEST_COMMIT)
        return status == EMBTIER_CORRUPT ? ask_for_commit(directory) : status;
    if (status == EMBTIER_OK)
        return fail(EMBTIER_INVALID,
                    "the newest commit of '%s', %" PRIu64
                    ", can be repaired, so there is no need to go to commit %" PRIu64
                    "; leave --to-commit out",
                    directory, newest, *to_commit);
    if (status != EMBTIER_CORRUPT && status != EMBTIER_IO) return status;
    struct manifest manifest = {0};
    status = manifest_load(directory, *to_commit, NULL, &manifest);
    manifest_free(&manifest);
    return status == EMBTIER_CORRUPT ? ask_for_commit(directory) : status;
}

/* ---- Repairing ---- */

/* Removes the lost rows of one damaged segment, and has compaction rewrite it. */
static embtier_status remove_lost_rows(struct verify *verify, uint64_t table_id,
                                       uint64_t segment_id, const embtier_damage *damage)
{
    embtier_store *store = verify->store;
    embtier_table *table = table_with_id(store, table_id);
    size_t removed = 0;
    embtier_status status = table_remove(table, damage->keys, damage->key_count, &removed);
    uint64_t unnamed = log_discard_unnamed(store->log, segment_id);
    if (status == EMBTIER_OK && unnamed < damage->unnamed_rows)
        status = log_discard_unreadable(table->ssd, segment_id, &store->scratch, &unnamed);
    if (status != EMBTIER_OK) return status;
    table->rows -= unnamed;
    if (unnamed) {
        table_mark_changed(table);
        table_mark_removal(table);
    }
    log_note_damaged(store->log, segment_id);
    if (removed + unnamed == damage->key_count + damage->unnamed_rows) return EMBTIER_OK;
    return fail(EMBTIER_IO,
                "two reads of '%s' found different damage, so nothing was changed; check the disk",
                stored_path(store->directory.text, FILE_SEGMENT, segment_id).text);
}

static embtier_status find_damage(embtier_store *store, struct verify *verify)
{
    const char *directory = store->directory.text;
    struct commit_reader reader = {.salvages_media = true};
    embtier_status status =
        commit_reader_open(&reader, directory, store->manifest.number, store->io);
    if (status == EMBTIER_OK) status = verify_manifests(verify, directory, store->manifest.number);
    if (status == EMBTIER_OK) status = verify_segments(verify, &reader);
    if (status == EMBTIER_OK) status = verify_version_files(verify, directory);
    commit_reader_close(&reader);
    return status;
}

/* Removes the manifests of the abandoned commits after a rollback. It ignores readers' pins,
 * because any that stayed would leave the directory mixed (D3). */
static embtier_status remove_other_commits(embtier_store *store)
{
    struct listing listing = {0};
    embtier_status status = directory_list(store->directory.text, &listing);
    for (enum file_kind kind = FILE_MANIFEST; kind <= FILE_NEWEST; kind++)
        for (size_t i = 0; i < listing.counts[kind]; i++)
            if (listing.numbers[kind][i] <= store->durability->abandoned_commit)
                fs->remove(stored_path(store->directory.text, kind, listing.numbers[kind][i]).text);
    listing_free(&listing);
    store->durability->repair_goes_back = false;
    mutex_lock(&store->commit_lock);
    files_delete_obsolete(store);
    mutex_unlock(&store->commit_lock);
    return status;
}

static embtier_status rewrite_damaged_files(embtier_store *store)
{
    store->durability->needs_full_manifest = true;
    mutex_lock(&store->commit_lock);
    embtier_status status = versions_repair(store);
    mutex_unlock(&store->commit_lock);
    if (status == EMBTIER_OK) status = engine_commit(store, NULL, 0, NULL);
    if (status == EMBTIER_OK && store->durability->repair_goes_back)
        status = remove_other_commits(store);
    if (status != EMBTIER_OK || log_totals(store->log).damaged_files == 0) return status;
    /* Some damage remains. A commit does not report why it left a file, but a compaction does. */
    status = engine_compact(store);
    return status == EMBTIER_OK ? store_check_health(store) : status;
}

embtier_status engine_repair(const char *path, const embtier_repair_options *options)
{
    const embtier_verify_options callbacks = {.context = options->context,
                                              .on_damage = options->on_damage,
                                              .on_progress = options->on_progress};
    struct verify verify = {.options = &callbacks, .on_segment = remove_lost_rows};
    uint64_t to_commit = options->to_commit;
    struct path directory;
    embtier_status status = path_absolute(path, &directory);
    if (status == EMBTIER_OK) status = choose_commit(directory.text, &to_commit);
    if (status == EMBTIER_OK)
        status = store_open_for_repair(directory.text, to_commit, &verify.store);
    if (status != EMBTIER_OK) return status;
    status = find_damage(verify.store, &verify);
    if (status == EMBTIER_OK &&
        (verify.damaged_files || verify.store->durability->repair_goes_back))
        status = rewrite_damaged_files(verify.store);
    /* Only the user can put an attached file back. */
    if (status == EMBTIER_OK) status = store_check_tensors(verify.store, &(uint64_t){0});
    engine_abandon(verify.store);
    return status;
}
