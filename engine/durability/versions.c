/* Tagging, keeping, removing and listing versions. The writer's list of them, durability->versions,
 * always matches the tagged files in its directory. */
#include "engine/durability/versions.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "engine/core/locks.h"
#include "engine/durability/commit.h"
#include "engine/durability/files.h"

/* Renames a version's file durably. If only the directory's sync fails, the name after a crash is
 * unknown, so the store refuses writes. */
static embtier_status rename_version(embtier_store *store, const struct version *version,
                                     enum file_kind kind, bool *renamed_out)
{
    const char *directory = store->directory.text;
    *renamed_out = false;
    embtier_status status = files_check_not_moved(store);
    if (status != EMBTIER_OK) return status;
    struct path from = version_path(directory, version);
    status = file_publish(from.text, stored_path(directory, kind, version->id).text, renamed_out);
    return *renamed_out ? log_refuse_writes(store->log, status) : status;
}

/* Untags a version whose file could not be renamed, by removing it. A new name may need space that
 * a full disk lacks, or someone may have deleted the file by hand. Returns cause if the file stays.
 */
static embtier_status remove_version(embtier_store *store, const struct version *version,
                                     embtier_status cause, bool *removed_out)
{
    const char *directory = store->directory.text;
    int fd;
    embtier_status status = files_check_not_moved(store);
    if (status == EMBTIER_OK) status = directory_open(directory, &fd);
    if (status != EMBTIER_OK) return status;
    int result = directory_remove_unpinned(version_path(directory, version).text);
    *removed_out = result == 0 || result == -ENOENT;
    if (*removed_out) return log_refuse_writes(store->log, directory_sync_and_close(fd, directory));
    fs->close(fd);
    return cause;
}

static void count_damaged(embtier_store *store)
{
    const struct versions *versions = &store->durability->versions;
    uint32_t damaged = 0;
    for (size_t v = 0; v < versions->count; v++) damaged += versions->items[v].damaged;
    store->durability->damaged_versions = damaged;
}

typedef bool version_test(const struct versions *versions, const struct version *version,
                          const char *name);

/* Untags the versions that pass a test, oldest first, so that a name never falls back to an older
 * one (V1). Their files go at the next files_delete_obsolete (V2). */
static embtier_status untag_if(embtier_store *store, version_test *test, const char *name)
{
    assert_held(COMMIT_LOCK);
    struct versions *versions = &store->durability->versions;
    embtier_status status = EMBTIER_OK;
    for (size_t v = 0; v < versions->count && status == EMBTIER_OK;) {
        const struct version *version = &versions->items[v];
        bool gone = false;
        if (test(versions, version, name))
            status = rename_version(store, version, FILE_UNTAGGED, &gone);
        if (status == EMBTIER_IO && !gone && !log_has_failed(store->log))
            status = remove_version(store, version, status, &gone);
        if (gone)
            versions_remove(versions, v);
        else
            v++;
    }
    log_keep_versions(store->log, versions);
    count_damaged(store);
    return status;
}

static bool has_name(const struct versions *versions, const struct version *version,
                     const char *name)
{
    (void)versions;
    return strcmp(version->name, name) == 0;
}

static bool is_superseded(const struct versions *versions, const struct version *version,
                          const char *name)
{
    (void)name;
    return !version->unreadable && versions_find(versions, version->name) != version;
}

static bool outlived_its_use(const struct versions *versions, const struct version *version,
                             const char *name)
{
    return version->temporary || is_superseded(versions, version, name);
}

static bool is_unreadable(const struct versions *versions, const struct version *version,
                          const char *name)
{
    (void)versions, (void)name;
    return version->unreadable;
}

static bool is_newest(const struct versions *versions, const struct version *version,
                      const char *name)
{
    (void)name;
    return version->id == versions->last_id;
}

embtier_status versions_start(embtier_store *store)
{
    const struct versions *versions = &store->durability->versions;
    const struct version *last = versions->count ? &versions->items[versions->count - 1] : NULL;
    bool lacks_its_commit = last && last->awaits_commit && last->commit == store->manifest.number &&
                            !store->durability->repair_goes_back;
    embtier_status status =
        lacks_its_commit ? untag_if(store, is_newest, NULL) : EMBTIER_OK; /* V3 */
    return status == EMBTIER_OK ? untag_if(store, outlived_its_use, NULL) : status;
}

embtier_status versions_end(embtier_store *store)
{
    size_t before = store->durability->versions.count;
    embtier_status status = untag_if(store, outlived_its_use, NULL);
    if (store->durability->versions.count < before) files_delete_obsolete(store);
    return status;
}

embtier_status versions_repair(embtier_store *store)
{
    const char *directory = store->directory.text;
    const struct versions *versions = &store->durability->versions;
    embtier_status status = untag_if(store, is_unreadable, NULL);
    for (size_t v = 0; v < versions->count && status == EMBTIER_OK; v++) {
        struct version *version = &versions->items[v];
        if (!version->damaged) continue;
        struct manifest manifest = {0};
        status = manifest_load_version(directory, version->id, &manifest);
        if (status == EMBTIER_OK)
            status = manifest_write_at(&manifest, version_path(directory, version).text);
        version->damaged = status != EMBTIER_OK;
        manifest_free(&manifest);
    }
    count_damaged(store);
    return status;
}

/* ---- Tagging ---- */

static embtier_status commit_for_tag(embtier_store *store, void *context)
{
    const embtier_tag_options *options = context;
    /* A release that knows only format 1 must refuse the store, or it would delete the segments. */
    const struct commit_request request = {.meta = options->meta,
                                           .meta_bytes = options->meta_bytes,
                                           .only_if_changed = !options->meta && !options->before &&
                                                              store->manifest.version > 1};
    return commit_locked(store, &request);
}

/* Loads the last commit whole. */
static embtier_status describe_commit(embtier_store *store, struct manifest *manifest)
{
    embtier_status status =
        manifest_load(store->directory.text, store->manifest.number, NULL, manifest);
    /* A store that was copied from a snapshot still has what deltas from that snapshot need. */
    manifest->bridge = (struct bridge){0};
    for (size_t t = 0; t < manifest->table_count; t++) manifest->tables[t].whole = false;
    return status;
}

/* Describes the tables as they are, with no commit. That state may never become a commit, so it has
 * a writer epoch of its own, and is no commit's ancestor. */
static embtier_status describe_present(embtier_store *store, const embtier_tag_options *options,
                                       struct manifest *manifest)
{
    manifest->number = store->manifest.number;
    manifest->state_id = fs->random();
    manifest->store_id = store->durability->store_id;
    manifest->epochs = malloc(sizeof *manifest->epochs);
    manifest->meta = malloc(options->meta_bytes + 1);
    if (!manifest->epochs || !manifest->meta) return fail_memory();
    manifest->epochs[manifest->epoch_count++] =
        (struct writer_epoch){fs->random(), manifest->number};
    manifest->meta_bytes = options->meta_bytes;
    if (options->meta_bytes) memcpy(manifest->meta, options->meta, options->meta_bytes);
    return commit_capture_only(store, manifest);
}

static embtier_status write_version(embtier_store *store, struct manifest *manifest, bool temporary)
{
    struct versions *versions = &store->durability->versions;
    manifest->base = manifest->number;
    manifest->time_ns = file_clock_ns();
    manifest->damaged_files = 0;
    embtier_status status = files_check_not_moved(store);
    if (status == EMBTIER_OK)
        status = versions_add(versions, versions->last_id + 1, temporary, manifest);
    if (status != EMBTIER_OK) return status;

    struct version *version = &versions->items[versions->count - 1];
    status = manifest_write_at(manifest, version_path(store->directory.text, version).text);
    version->file_bytes = manifest->file_bytes;
    log_note_manifest(store->log, manifest);
    if (manifest->published) return log_refuse_writes(store->log, status);
    versions_remove(versions, versions->count - 1);
    return status;
}

/* Writes a version of the last commit or, if the options make none, of the tables as they are. */
static embtier_status add_version(embtier_store *store, const char *name,
                                  const embtier_tag_options *options)
{
    struct manifest manifest = {0};
    embtier_status status = options->commit ? describe_commit(store, &manifest)
                                            : describe_present(store, options, &manifest);
    memcpy(manifest.name, name, strlen(name) + 1);
    manifest.awaits_commit = options->before;
    if (status == EMBTIER_OK) status = write_version(store, &manifest, options->temporary);
    log_unpin_manifest(&manifest);
    manifest_free(&manifest);
    return status;
}

/* Makes the commit that follows a version of the one before. If it fails, the new version is
 * untagged, which leaves the name on its old one. */
static embtier_status commit_after_tag(embtier_store *store, next_commit *commit, void *context)
{
    struct failure failure = {0};
    log_keep_versions(store->log, &store->durability->versions);
    failure_keep(&failure, commit(store, context));
    if (failure.status != EMBTIER_OK && !log_has_failed(store->log)) {
        untag_if(store, is_newest, NULL);
        files_delete_obsolete(store);
    }
    return failure_raise(&failure);
}

/* commit is called before the version is written or, with the option before, after that. */
static embtier_status tag(embtier_store *store, const char *name,
                          const embtier_tag_options *options, next_commit *commit, void *context)
{
    const struct version *old = versions_find(&store->durability->versions, name);
    if (old && options->temporary && !old->temporary)
        return fail(EMBTIER_EXISTS,
                    "version '%s' is permanent, so a temporary one cannot take its name; untag it, "
                    "or choose another name",
                    name);
    embtier_status status =
        options->commit && !options->before ? commit(store, context) : EMBTIER_OK;
    if (status == EMBTIER_OK) status = add_version(store, name, options);
    if (status == EMBTIER_OK && options->before) status = commit_after_tag(store, commit, context);
    if (status != EMBTIER_OK) return status;

    /* The name has moved (V1). If the old version cannot be untagged now, a later call does it. */
    untag_if(store, is_superseded, NULL);
    if (old) files_delete_obsolete(store);
    return log_check_writable(store->log);
}

embtier_status versions_tag_before(embtier_store *store, const char *name, next_commit *commit,
                                   void *context)
{
    return tag(store, name, &(embtier_tag_options){.commit = true, .before = true}, commit,
               context);
}

embtier_status store_tag(embtier_store *store, const char *name, const embtier_tag_options *options)
{
    mutex_lock(&store->commit_lock);
    embtier_status status = tag(store, name, options, commit_for_tag, (void *)options);
    mutex_unlock(&store->commit_lock);
    return status;
}

embtier_status store_keep_version(embtier_store *store, const char *name)
{
    const struct versions *versions = &store->durability->versions;
    mutex_lock(&store->commit_lock);
    struct version *version = versions_find(versions, name);
    embtier_status status =
        version ? EMBTIER_OK : versions_fail_unknown(versions, store->directory.text, name);
    bool renamed = false;
    if (version && version->temporary)
        status = rename_version(store, version, FILE_VERSION, &renamed);
    if (renamed) version->temporary = false;
    mutex_unlock(&store->commit_lock);
    return status;
}

embtier_status store_untag(embtier_store *store, const char *name)
{
    const struct versions *versions = &store->durability->versions;
    mutex_lock(&store->commit_lock);
    embtier_status status = versions_find(versions, name)
                                ? untag_if(store, has_name, name)
                                : versions_fail_unknown(versions, store->directory.text, name);
    if (status == EMBTIER_OK) files_delete_obsolete(store);
    mutex_unlock(&store->commit_lock);
    return status;
}

/* ---- Listing ---- */

struct listed_version {
    embtier_version_info info;
    char name[EMBTIER_MAX_NAME_BYTES + 1];
};

static uint64_t held_bytes(const struct version *version, const struct manifest *newest)
{
    uint64_t bytes = version->file_bytes;
    for (size_t s = 0; s < version->segment_count; s++) {
        bool shared = false;
        for (size_t t = 0; t < newest->table_count && !shared; t++)
            shared = manifest_find_segment(&newest->tables[t], version->segments[s].id);
        if (!shared) bytes += version->segments[s].bytes;
    }
    return bytes;
}

/* Copies what the caller is told, so that its callback runs with no lock held. */
static embtier_status copy_list(const struct versions *versions, const struct manifest *newest,
                                struct listed_version **list_out, size_t *count_out)
{
    struct listed_version *list = *list_out = calloc(versions->count + 1, sizeof *list);
    if (!list) return fail_memory();
    for (size_t v = 0; v < versions->count; v++) {
        const struct version *version = &versions->items[v];
        if (version->unreadable || is_superseded(versions, version, NULL)) continue;
        struct listed_version *listed = &list[(*count_out)++];
        memcpy(listed->name, version->name, sizeof listed->name);
        listed->info = (embtier_version_info){.size = sizeof listed->info,
                                              .name = listed->name,
                                              .temporary = version->temporary,
                                              .commit = version->commit,
                                              .time_ns = version->time_ns,
                                              .bytes_held = held_bytes(version, newest)};
    }
    return EMBTIER_OK;
}

/* A reader lists the directory as it is now, whichever commit it has open. */
static embtier_status copy_stored_list(const char *directory, struct listed_version **list_out,
                                       size_t *count_out)
{
    struct versions versions = {0};
    struct manifest newest = {0};
    struct file_lock lock = {0};
    uint64_t number = 0;
    embtier_status status = directory_pin_newest(directory, &lock, &number);
    if (status == EMBTIER_OK) status = manifest_read(directory, number, &newest);
    if (status == EMBTIER_OK) status = versions_read(directory, &versions);
    if (status == EMBTIER_OK) status = copy_list(&versions, &newest, list_out, count_out);
    file_lock_release(&lock);
    manifest_free(&newest);
    versions_free(&versions);
    return status;
}

embtier_status store_list_versions(embtier_store *store,
                                   void (*on_version)(void *context,
                                                      const embtier_version_info *version),
                                   void *context)
{
    struct listed_version *list = NULL;
    size_t count = 0;
    embtier_status status;
    if (store->options.readonly) {
        status = copy_stored_list(store->directory.text, &list, &count);
    } else {
        mutex_lock(&store->commit_lock);
        status = copy_list(&store->durability->versions, &store->manifest, &list, &count);
        mutex_unlock(&store->commit_lock);
    }
    for (size_t v = 0; v < count; v++) on_version(context, &list[v].info);
    free(list);
    return status;
}
