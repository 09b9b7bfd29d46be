/* The versions in a store's directory: listing them, and finding one by its name. */
#include "tiers/ssd/format/versions.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

embtier_status versions_add(struct versions *versions, uint64_t id, bool temporary,
                            const struct manifest *manifest)
{
    struct version version = {.id = id,
                              .temporary = temporary,
                              .awaits_commit = manifest->awaits_commit,
                              .damaged = manifest->damaged_files > 0,
                              .commit = manifest->number,
                              .time_ns = manifest->time_ns,
                              .file_bytes = manifest->file_bytes};
    memcpy(version.name, manifest->name, sizeof version.name);
    size_t segments = 1;
    for (size_t t = 0; t < manifest->table_count; t++)
        segments += manifest->tables[t].segment_count;
    version.segments = malloc(segments * sizeof *version.segments);
    struct version *items = realloc(versions->items, (versions->count + 1) * sizeof *items);
    if (items) versions->items = items;
    if (!items || !version.segments) {
        free(version.segments);
        return fail_memory();
    }
    for (size_t t = 0; t < manifest->table_count; t++) {
        for (size_t s = 0; s < manifest->tables[t].segment_count; s++) {
            const struct manifest_segment *segment = &manifest->tables[t].segments[s];
            version.segments[version.segment_count++] =
                (struct version_segment){segment->id, footer_block_end(segment->last_footer)};
        }
    }
    qsort(version.segments, version.segment_count, sizeof *version.segments, compare_u64);
    items[versions->count++] = version;
    versions->last_id = max_u64(versions->last_id, id);
    return EMBTIER_OK;
}

void versions_remove(struct versions *versions, size_t index)
{
    free(versions->items[index].segments);
    memmove(&versions->items[index], &versions->items[index + 1],
            (--versions->count - index) * sizeof *versions->items);
}

void versions_free(struct versions *versions)
{
    for (size_t v = 0; v < versions->count; v++) free(versions->items[v].segments);
    free(versions->items);
    *versions = (struct versions){0};
}

static embtier_status read_version(const char *directory, uint64_t id, bool temporary,
                                   struct versions *versions)
{
    struct manifest manifest = {0};
    embtier_status status = manifest_load_version(directory, id, &manifest);
    bool unreadable = status == EMBTIER_CORRUPT;
    if (unreadable) {
        manifest_free(&manifest);
        manifest.damaged_files = 1;
    }
    if (status == EMBTIER_OK || unreadable)
        status = versions_add(versions, id, temporary, &manifest);
    if (status == EMBTIER_OK) versions->items[versions->count - 1].unreadable = unreadable;
    manifest_free(&manifest);
    return status == EMBTIER_NOT_FOUND ? EMBTIER_OK : status; /* The writer has just removed it. */
}

static bool is_among_first(const struct versions *versions, size_t count, uint64_t id)
{
    return count && bsearch(&id, versions->items, count, sizeof *versions->items, compare_u64);
}

/* Adds the tagged versions that the list lacks. It sets missed_out if the writer untagged one
 * meanwhile, whose name may have moved to a file that is newer than the listing. */
static embtier_status read_new_versions(const char *directory, struct versions *versions,
                                        bool *missed_out)
{
    /* One listing can miss a file that is renamed meanwhile, so two are merged. */
    struct listing listing = {0};
    size_t known = versions->count;
    embtier_status status = directory_list(directory, &listing);
    if (status == EMBTIER_OK) status = directory_list(directory, &listing);
    *missed_out = false;
    for (enum file_kind kind = FILE_TEMPORARY; kind <= FILE_UNTAGGED; kind++) {
        for (size_t i = 0; i < listing.counts[kind] && status == EMBTIER_OK; i++) {
            uint64_t id = listing.numbers[kind][i];
            versions->last_id = max_u64(versions->last_id, id);
            if (kind == FILE_UNTAGGED || (i > 0 && id == listing.numbers[kind][i - 1]) ||
                (kind == FILE_TEMPORARY && listing_has(&listing, FILE_VERSION, id)) ||
                is_among_first(versions, known, id))
                continue;
            size_t before = versions->count;
            if (!listing_has(&listing, FILE_UNTAGGED, id))
                status = read_version(directory, id, kind == FILE_TEMPORARY, versions);
            *missed_out |= versions->count == before;
        }
    }
    listing_free(&listing);
    if (versions->count)
        qsort(versions->items, versions->count, sizeof *versions->items, compare_u64);
    return status;
}

embtier_status versions_read(const char *directory, struct versions *versions_out)
{
    enum { ATTEMPTS = 100 };
    embtier_status status = EMBTIER_OK;
    bool missed = true;
    for (int attempt = 0; missed && attempt < ATTEMPTS && status == EMBTIER_OK; attempt++)
        status = read_new_versions(directory, versions_out, &missed);
    return status;
}

struct version *versions_find(const struct versions *versions, const char *name)
{
    for (size_t v = versions->count; v-- > 0;)
        if (strcmp(versions->items[v].name, name) == 0) return &versions->items[v];
    return NULL;
}

embtier_status versions_fail_unknown(const struct versions *versions, const char *directory,
                                     const char *name)
{
    for (size_t v = 0; v < versions->count; v++)
        if (versions->items[v].unreadable)
            return fail(EMBTIER_CORRUPT,
                        "no version that can be read is named '%s', and '%s' is damaged; put back "
                        "a copy of that file, or give it up with 'embtier repair'",
                        name, version_path(directory, &versions->items[v]).text);
    if (versions->count == 0)
        return fail(EMBTIER_NOT_FOUND, "there is no version '%s': '%s' has none", name, directory);
    return fail(
        EMBTIER_NOT_FOUND,
        "there is no version '%s' in '%s', whose newest is '%s'; 'embtier versions' lists them",
        name, directory, versions->items[versions->count - 1].name);
}

embtier_status versions_pin(const char *directory, const char *name, struct file_lock *lock,
                            uint64_t *id_out)
{
    /* The writer may move the name to a new version between the listing and the pin. */
    enum { ATTEMPTS = 100, ATTEMPTS_IF_UNLISTED = 2 };
    for (int attempt = 1;; attempt++) {
        struct versions versions = {0};
        embtier_status status = versions_read(directory, &versions);
        const struct version *version = versions_find(&versions, name);
        if (status != EMBTIER_OK) {
            versions_free(&versions);
            return status;
        }
        *id_out = version ? version->id : 0;
        status = version ? directory_pin_version(directory, version->id, lock) : EMBTIER_NOT_FOUND;
        bool again =
            status == EMBTIER_NOT_FOUND && attempt < (version ? ATTEMPTS : ATTEMPTS_IF_UNLISTED);
        if (status == EMBTIER_NOT_FOUND && !again)
            status = versions_fail_unknown(&versions, directory, name);
        versions_free(&versions);
        if (!again) return status;
    }
}
