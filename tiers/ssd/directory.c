/* The files of a store's directory: their names, the newest commit, and which may go. */
#include "tiers/ssd/directory.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>

#include "base/memory.h"

enum { NAME_DIGITS = 16, PIN_ATTEMPTS = 1000 };

static const char *const SUFFIXES[FILE_KINDS] = {".manifest", ".history", ".segment", ".partial"};

/* Commits are numbered in decimal; the other names are random, in hex. */
static bool is_commit(enum file_kind kind)
{
    return kind == FILE_MANIFEST || kind == FILE_HISTORY;
}

struct path stored_path(const char *directory, enum file_kind kind, uint64_t number)
{
    return path_format(is_commit(kind) ? "%s/%016" PRIu64 "%s" : "%s/%016" PRIx64 "%s", directory,
                       number, SUFFIXES[kind]);
}

static void note_entry(void *context, const char *name)
{
    struct listing *listing = context;
    for (enum file_kind kind = 0; kind < FILE_KINDS; kind++) {
        if (strspn(name, is_commit(kind) ? "0123456789" : "0123456789abcdef") != NAME_DIGITS ||
            strcmp(name + NAME_DIGITS, SUFFIXES[kind]) != 0)
            continue;
        uint64_t *number = ARRAY_ADD(listing->numbers[kind], listing->counts[kind]);
        if (number) *number = strtoull(name, NULL, is_commit(kind) ? 10 : 16);
        listing->short_of_memory |= !number;
        return;
    }
    /* The root of a new file system has the first, and a store may be its own pmem_path. */
    if (strcmp(name, "lost+found") != 0 && strcmp(name, "embtier.pmem") != 0)
        snprintf(listing->foreign, sizeof listing->foreign, "%s", name);
}

embtier_status directory_absent(const char *path, int negative_errno)
{
    if (negative_errno == -ENOENT)
        return fail(EMBTIER_NOT_FOUND, "there is no store at '%s'; check the path", path);
    return fail(EMBTIER_EXISTS, "'%s' is a file, but a store is a directory; choose another path",
                path);
}

embtier_status directory_list(const char *directory, struct listing *listing_out)
{
    int result = fs->list(directory, note_entry, listing_out);
    if (result == -ENOENT || result == -ENOTDIR) return directory_absent(directory, result);
    if (result < 0) return fail_io(result, "list", directory);
    return listing_out->short_of_memory ? fail_memory() : EMBTIER_OK;
}

void listing_free(struct listing *listing)
{
    for (enum file_kind kind = 0; kind < FILE_KINDS; kind++) free(listing->numbers[kind]);
}

static uint64_t highest(const struct listing *listing, enum file_kind kind)
{
    uint64_t number = 0;
    for (size_t i = 0; i < listing->counts[kind]; i++)
        number = most(number, listing->numbers[kind][i]);
    return number;
}

static embtier_status newest_in(const char *directory, const struct listing *listing,
                                uint64_t *number_out)
{
    const size_t *counts = listing->counts;
    *number_out = highest(listing, FILE_MANIFEST);
    if (counts[FILE_MANIFEST] && *number_out >= highest(listing, FILE_HISTORY)) return EMBTIER_OK;
    if (counts[FILE_HISTORY] || counts[FILE_SEGMENT])
        return fail_damaged(directory, "its newest manifest is missing");
    if (listing->foreign[0])
        return fail(EMBTIER_EXISTS,
                    "'%s' is not an embtier store, and is not empty: it holds '%s'; choose another "
                    "directory",
                    directory, listing->foreign);
    return fail(EMBTIER_NOT_FOUND, "there is no store in the empty directory '%s'; check the path",
                directory);
}

/* A listing that a commit overtakes can miss both the old name and the new. The next one has the
 * new, so it takes two to be sure. */
embtier_status directory_newest(const char *directory, uint64_t *number_out)
{
    struct listing listing = {0};
    embtier_status status = directory_list(directory, &listing);
    if (status == EMBTIER_OK) status = directory_list(directory, &listing);
    if (status == EMBTIER_OK) status = newest_in(directory, &listing, number_out);
    listing_free(&listing);
    return status;
}

/* D2. Gives 0 or -errno. */
static int try_pin(const char *path, struct file_lock *lock)
{
    int result = file_lock_take(lock, path, O_RDONLY, LOCK_SH);
    if (result < 0) return result;
    result = fs->open(path, O_RDONLY);
    if (result < 0) {
        file_lock_release(lock);
        return result;
    }
    fs->close(result);
    return 0;
}

embtier_status directory_pin(const char *directory, uint64_t number, struct file_lock *lock)
{
    struct path path = stored_path(directory, FILE_MANIFEST, number);
    int result = try_pin(path.text, lock);
    return result < 0 ? fail_io(result, "lock", path.text) : EMBTIER_OK;
}

embtier_status directory_pin_newest(const char *directory, struct file_lock *lock,
                                    uint64_t *number_out)
{
    for (int attempt = 1;; attempt++) {
        embtier_status status = directory_newest(directory, number_out);
        /* A fast writer can overtake both listings; a manifest that is really lost stays lost. */
        if (status == EMBTIER_CORRUPT && attempt < 4) continue;
        if (status != EMBTIER_OK) return status;
        struct path path = stored_path(directory, FILE_MANIFEST, *number_out);
        int result = try_pin(path.text, lock);
        if (result == 0) return EMBTIER_OK;
        if ((result != -ENOENT && result != -EWOULDBLOCK) || attempt == PIN_ATTEMPTS)
            return fail_io(result, "lock", path.text);
    }
}

/* Retire a superseded manifest, or load it into pinned_out. Gives false if neither worked. */
static bool retire(const char *directory, uint64_t number, struct manifest *pinned_out)
{
    struct path path = stored_path(directory, FILE_MANIFEST, number);
    struct file_lock lock = {0};
    int result = file_lock_take(&lock, path.text, O_RDONLY, LOCK_EX);
    if (result == 0)
        result = fs->rename(path.text, stored_path(directory, FILE_HISTORY, number).text);
    file_lock_release(&lock);
    return result == 0 || manifest_read(directory, number, pinned_out) == EMBTIER_OK;
}

/* What the listed files are needed for. A flag for each segment, and for each history or manifest.
 */
struct needs {
    const struct listing *listing;
    bool *segments, *commits;
};

static uint64_t commit_at(const struct listing *listing, size_t i)
{
    size_t histories = listing->counts[FILE_HISTORY];
    return i < histories ? listing->numbers[FILE_HISTORY][i]
                         : listing->numbers[FILE_MANIFEST][i - histories];
}

static void need_chain(const struct needs *needs, uint64_t base, uint64_t last)
{
    const struct listing *listing = needs->listing;
    for (size_t i = 0; i < listing->counts[FILE_HISTORY] + listing->counts[FILE_MANIFEST]; i++)
        needs->commits[i] |= commit_at(listing, i) >= base && commit_at(listing, i) <= last;
}

static void need_segment(const struct needs *needs, uint64_t id)
{
    const uint64_t *ids = needs->listing->numbers[FILE_SEGMENT];
    const uint64_t *found =
        ids ? bsearch(&id, ids, needs->listing->counts[FILE_SEGMENT], sizeof id, compare_u64)
            : NULL;
    if (found) needs->segments[found - ids] = true;
}

static void need_commit(const struct needs *needs, const struct manifest *manifest)
{
    need_chain(needs, manifest->base, manifest->number);
    for (size_t t = 0; t < manifest->table_count; t++)
        for (size_t s = 0; s < manifest->tables[t].segment_count; s++)
            need_segment(needs, manifest->tables[t].segments[s].id);
}

void directory_tidy(const char *directory, struct listing *listing, const struct manifest *newest,
                    const uint64_t *kept_segments, size_t kept_count)
{
    size_t segments = listing->counts[FILE_SEGMENT];
    size_t commits = listing->counts[FILE_HISTORY] + listing->counts[FILE_MANIFEST];
    struct needs needs = {listing, calloc(segments + commits + 1, sizeof(bool)), NULL};
    if (!needs.segments) return;
    needs.commits = needs.segments + segments;
    if (segments) qsort(listing->numbers[FILE_SEGMENT], segments, sizeof(uint64_t), compare_u64);
    need_commit(&needs, newest);
    for (size_t i = 0; i < kept_count; i++) need_segment(&needs, kept_segments[i]);

    bool known = true;
    for (size_t i = 0; i < listing->counts[FILE_MANIFEST] && known; i++) {
        struct manifest pinned = {0};
        uint64_t number = listing->numbers[FILE_MANIFEST][i];
        known = number == newest->number || retire(directory, number, &pinned);
        if (known && pinned.runs) need_commit(&needs, &pinned);
        manifest_free(&pinned);
    }
    for (size_t i = 0; i < commits && known; i++)
        if (!needs.commits[i])
            fs->remove(stored_path(directory, FILE_HISTORY, commit_at(listing, i)).text);
    for (size_t i = 0; i < segments && known; i++)
        if (!needs.segments[i])
            fs->remove(
                stored_path(directory, FILE_SEGMENT, listing->numbers[FILE_SEGMENT][i]).text);
    free(needs.segments);
}

void directory_remove_all(const char *directory, const struct listing *listing, enum file_kind kind)
{
    for (size_t i = 0; i < listing->counts[kind]; i++)
        fs->remove(stored_path(directory, kind, listing->numbers[kind][i]).text);
}
