/* The files of a store's directory. directory.h has the invariants, D1 to D3. */
#include "tiers/ssd/format/directory.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>

#include "base/memory.h"

enum { NAME_DIGITS = 16, PIN_ATTEMPTS = 1000, FORMAT_1_MAX_EPOCHS = 1024 };

static const char *const SUFFIXES[FILE_KINDS] = {".manifest",  ".history", ".newest",
                                                 ".segment",   ".partial", ".store",
                                                 ".temporary", ".version", ".untagged"};

/* Commits are numbered in decimal; the other names are random, in hex. */
static bool is_commit(enum file_kind kind)
{
    return kind == FILE_MANIFEST || kind == FILE_HISTORY || kind == FILE_NEWEST;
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
    /* These are not foreign: a file system's root has lost+found, and a store's directory may also
     * be its pmem_path. */
    if (strcmp(name, "lost+found") != 0 && strcmp(name, "embtier.pmem") != 0 &&
        strcmp(name, LOCK_FILE_NAME) != 0)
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
    for (enum file_kind kind = 0; kind < FILE_KINDS; kind++)
        if (listing_out->counts[kind])
            qsort(listing_out->numbers[kind], listing_out->counts[kind], sizeof(uint64_t),
                  compare_u64);
    return listing_out->short_of_memory ? fail_memory() : EMBTIER_OK;
}

void listing_free(struct listing *listing)
{
    for (enum file_kind kind = 0; kind < FILE_KINDS; kind++) free(listing->numbers[kind]);
}

static const uint64_t *find(const struct listing *listing, enum file_kind kind, uint64_t number)
{
    if (!listing->counts[kind]) return NULL;
    return bsearch(&number, listing->numbers[kind], listing->counts[kind], sizeof number,
                   compare_u64);
}

bool listing_has(const struct listing *listing, enum file_kind kind, uint64_t number)
{
    return find(listing, kind, number) != NULL;
}

static uint64_t highest(const struct listing *listing, enum file_kind kind)
{
    return listing->counts[kind] ? listing->numbers[kind][listing->counts[kind] - 1] : 0;
}

uint64_t listing_last_commit(const struct listing *listing)
{
    return max_u64(max_u64(highest(listing, FILE_MANIFEST), highest(listing, FILE_HISTORY)),
                   highest(listing, FILE_NEWEST));
}

static embtier_status fail_mixed(const char *directory, enum file_kind kind, uint64_t number)
{
    return fail(
        EMBTIER_CORRUPT,
        "'%s' holds the files of two stores, or of two copies of one, such as '%s', so it is "
        "not known which is meant; copy a store only into an empty directory",
        directory, stored_path("", kind, number).text + 1);
}

/* Checks that all .store files have one id. A listing of two passes can have that id twice. */
static embtier_status check_one_id(const char *directory, const struct listing *listing)
{
    uint64_t id = highest(listing, FILE_STORE);
    if (!listing->counts[FILE_STORE] || listing->numbers[FILE_STORE][0] == id) return EMBTIER_OK;
    return fail_mixed(directory, FILE_STORE, id);
}

static embtier_status newest_in(const char *directory, const struct listing *listing,
                                uint64_t *number_out)
{
    const size_t *counts = listing->counts;
    *number_out = highest(listing, FILE_MANIFEST);
    if (counts[FILE_MANIFEST] && *number_out == listing_last_commit(listing))
        return check_one_id(directory, listing);
    if (counts[FILE_HISTORY] || counts[FILE_NEWEST] || counts[FILE_SEGMENT])
        return fail_damaged(directory, "its newest manifest is missing");
    if (listing->foreign[0])
        return fail(EMBTIER_EXISTS,
                    "'%s' is not an embtier store, and is not empty: it holds '%s'; choose another "
                    "directory",
                    directory, listing->foreign);
    return fail(EMBTIER_NOT_FOUND, "there is no store in the empty directory '%s'; check the path",
                directory);
}

/* A listing that races with a commit can miss both the old manifest's name and the new one's. The
 * next listing has the new name, so two are merged. */
embtier_status directory_newest(const char *directory, uint64_t *number_out)
{
    struct listing listing = {0};
    embtier_status status = directory_list(directory, &listing);
    if (status == EMBTIER_OK) status = directory_list(directory, &listing);
    if (status == EMBTIER_OK) status = newest_in(directory, &listing, number_out);
    listing_free(&listing);
    return status;
}

/* Returns whether an older .manifest was copied in, rather than pinned by a reader or left by a
 * crash. Format 1 has no floor and no store id, so there the ancestry decides. */
static bool is_stray(const char *directory, const struct listing *listing,
                     const struct manifest *newest, uint64_t number)
{
    if (newest->version == 1) {
        struct manifest older = {0};
        bool foreign = manifest_read(directory, number, &older) == EMBTIER_OK &&
                       (older.version > 1 || (newest->epoch_count < FORMAT_1_MAX_EPOCHS &&
                                              !manifest_descends_from(newest, &older)));
        manifest_free(&older);
        return foreign;
    }
    /* A listing that races with a rename can have both names, so confirm that the .manifest
     * exists. */
    return (number < newest->floor || listing_has(listing, FILE_HISTORY, number)) &&
           file_try_open(stored_path(directory, FILE_MANIFEST, number).text) == 0;
}

embtier_status directory_check_unmixed(const char *directory, const struct listing *listing,
                                       const struct manifest *newest)
{
    struct listing own = {0};
    embtier_status status =
        listing ? check_one_id(directory, listing) : directory_list(directory, &own);
    if (status == EMBTIER_OK && listing && listing_last_commit(listing) > newest->number)
        status = fail_mixed(directory, FILE_MANIFEST, listing_last_commit(listing));
    if (!listing) listing = &own;
    for (size_t i = 0; i < listing->counts[FILE_MANIFEST] && status == EMBTIER_OK; i++) {
        uint64_t number = listing->numbers[FILE_MANIFEST][i];
        if (number < newest->number && is_stray(directory, listing, newest, number))
            status = fail_mixed(directory, FILE_MANIFEST, number);
    }
    listing_free(&own);
    return status;
}

embtier_status directory_lock_failed(const char *directory, int negative_errno)
{
    if (negative_errno == -EWOULDBLOCK)
        return fail(EMBTIER_LOCKED,
                    "'%s' is open in another writer; close that one, or open this one readonly. A "
                    "server is a writer if it has --writable or --deltas",
                    directory);
    if (negative_errno == -EBADF || negative_errno == -ENOLCK || negative_errno == -ENOSYS ||
        negative_errno == -EOPNOTSUPP)
        return fail(EMBTIER_UNSUPPORTED,
                    "the file system of '%s' has no working flock, so nothing would keep a second "
                    "writer out; put the store on a local disk",
                    directory);
    return fail_io(negative_errno, "lock", directory);
}

/* On NFS, a directory's flock is local to the host, while a file's goes to the server. NFS is
 * detected by its EBADF for an exclusive lock on a read-only descriptor. That trial is made while
 * holding a shared lock, so that it fails on every file system and never locks a reader out. */
embtier_status directory_lock_hosts(const char *directory, uint64_t number, struct file_lock *lock)
{
    struct path path = stored_path(directory, FILE_MANIFEST, number);
    struct file_lock shared = {0};
    int result = file_lock_acquire(&shared, path.text, O_RDONLY, LOCK_SH);
    if (result == 0) {
        result = file_lock_acquire(lock, path.text, O_RDONLY, LOCK_EX);
        file_lock_release(lock);
        file_lock_release(&shared);
        if (result == 0 || result == -EWOULDBLOCK) return EMBTIER_OK;
    }
    if (result != -EBADF && result != -ENOENT) return directory_lock_failed(directory, result);
    path = path_format("%s/" LOCK_FILE_NAME, directory);
    result = file_lock_acquire(lock, path.text, O_RDWR, LOCK_EX);
    if (result == -ENOENT)
        result = file_lock_acquire(lock, path.text, O_RDWR | O_CREAT | O_EXCL, LOCK_EX);
    if (result == -EEXIST) result = -EWOULDBLOCK;
    return result < 0 ? directory_lock_failed(directory, result) : EMBTIER_OK;
}

/* Takes a shared lock on a manifest, and checks that it still has its name (D2). Returns 0 or
 * -errno. */
static int try_pin(const char *path, struct file_lock *lock)
{
    int result = file_lock_acquire(lock, path, O_RDONLY, LOCK_SH);
    if (result == 0 && (result = file_try_open(path)) < 0) file_lock_release(lock);
    return result;
}

embtier_status directory_pin(const char *directory, uint64_t number, struct file_lock *lock)
{
    struct path path = stored_path(directory, FILE_MANIFEST, number);
    int result = try_pin(path.text, lock);
    return result < 0 ? fail_io(result, "lock", path.text) : EMBTIER_OK;
}

embtier_status directory_pin_version(const char *directory, uint64_t id, struct file_lock *lock)
{
    for (enum file_kind kind = FILE_TEMPORARY; kind <= FILE_VERSION; kind++) {
        struct path path = stored_path(directory, kind, id);
        int result = try_pin(path.text, lock);
        if (result == 0) return EMBTIER_OK;
        if (result != -ENOENT && result != -EWOULDBLOCK) return fail_io(result, "lock", path.text);
    }
    return EMBTIER_NOT_FOUND;
}

embtier_status directory_pin_newest(const char *directory, struct file_lock *lock,
                                    uint64_t *number_out)
{
    for (int attempt = 1, misses = 0;; attempt++) {
        embtier_status status = directory_newest(directory, number_out);
        /* A fast writer can race with both listings, so retry. A manifest that is lost stays
         * lost. */
        if (status == EMBTIER_CORRUPT && ++misses < 4) continue;
        if (status != EMBTIER_OK) return status;
        misses = 0;
        struct path path = stored_path(directory, FILE_MANIFEST, *number_out);
        int result = try_pin(path.text, lock);
        if (result == 0) return EMBTIER_OK;
        if ((result != -ENOENT && result != -EWOULDBLOCK) || attempt >= PIN_ATTEMPTS)
            return fail_io(result, "lock", path.text);
    }
}

/* Takes the lock under which a file that readers pin may be renamed or removed (D2). Returns 0,
 * -EWOULDBLOCK if it is pinned, or -errno. */
static int lock_unpinned(const char *path, struct file_lock *lock)
{
    int result = file_lock_acquire(lock, path, O_RDONLY, LOCK_EX);
    /* NFS grants an exclusive lock only on a file that is open for writing. */
    return result == -EBADF ? file_lock_acquire(lock, path, O_RDWR, LOCK_EX) : result;
}

int directory_remove_unpinned(const char *path)
{
    struct file_lock lock = {0};
    int result = lock_unpinned(path, &lock);
    if (result == 0) result = fs->remove(path);
    file_lock_release(&lock);
    return result;
}

/* Renames a superseded manifest to a history. Returns 0, -EWOULDBLOCK if it is pinned, or
 * -errno. */
static int retire(const char *directory, uint64_t number)
{
    struct path path = stored_path(directory, FILE_MANIFEST, number);
    struct file_lock lock = {0};
    int result = lock_unpinned(path.text, &lock);
    if (result == 0)
        result = fs->rename(path.text, stored_path(directory, FILE_HISTORY, number).text);
    file_lock_release(&lock);
    return result == -ENOENT ? 0 : result;
}

/* Which listed files are still needed: a flag for each segment, and for each history or
 * manifest. */
struct needs {
    const struct listing *listing;
    bool *segments, *commits;
};

/* Returns the commit number for entry i of needs.commits, where histories precede manifests. */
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
    const uint64_t *found = find(needs->listing, FILE_SEGMENT, id);
    if (found) needs->segments[found - needs->listing->numbers[FILE_SEGMENT]] = true;
}

static void need_segments(const struct needs *needs, const struct manifest *manifest)
{
    for (size_t t = 0; t < manifest->table_count; t++)
        for (size_t s = 0; s < manifest->tables[t].segment_count; s++)
            need_segment(needs, manifest->tables[t].segments[s].id);
}

static void need_commit(const struct needs *needs, const struct manifest *manifest)
{
    need_chain(needs, manifest->base, manifest->number);
    need_segments(needs, manifest);
}

/* Removes an untagged version's file or, if a reader pins it, keeps its segments. Returns whether
 * its needs are known. */
static bool release_untagged(const char *directory, uint64_t id, const struct needs *needs,
                             struct failure *failure)
{
    struct path path = stored_path(directory, FILE_UNTAGGED, id);
    int result = directory_remove_unpinned(path.text);
    if (result == 0 || result == -ENOENT) return true;
    if (result != -EWOULDBLOCK) failure_keep(failure, fail_io(result, "remove", path.text));
    struct manifest pinned = {0};
    embtier_status status = manifest_load_version(directory, id, &pinned);
    failure_keep(failure, status);
    if (status == EMBTIER_OK) need_segments(needs, &pinned);
    manifest_free(&pinned);
    return status == EMBTIER_OK;
}

static void remove_file(const char *directory, enum file_kind kind, uint64_t number,
                        const struct keep *keep, struct failure *failure)
{
    struct path path = stored_path(directory, kind, number);
    int result = keep->remove(keep->context, path.text);
    if (result < 0 && result != -ENOENT)
        failure_keep(failure, fail_io(result, "remove", path.text));
}

/* Keeps the .newest file of D1 up to date. The new one is created before the old ones are
 * removed. */
static void mark_newest(const char *directory, const struct listing *listing,
                        const struct keep *keep, bool is_needed, struct failure *failure)
{
    uint64_t number = keep->newest->number;
    struct path path = stored_path(directory, FILE_NEWEST, number);
    int fd = is_needed ? fs->open(path.text, O_RDWR | O_CREAT | O_EXCL) : -EEXIST;
    if (fd >= 0) fs->close(fd);
    if (fd < 0 && fd != -EEXIST) {
        failure_keep(failure, fail_io(fd, "create", path.text));
        return;
    }
    for (size_t i = 0; i < listing->counts[FILE_NEWEST]; i++)
        if (listing->numbers[FILE_NEWEST][i] != number)
            remove_file(directory, FILE_NEWEST, listing->numbers[FILE_NEWEST][i], keep, failure);
}

embtier_status directory_delete_obsolete(const char *directory, const struct listing *listing,
                                         struct keep keep)
{
    size_t segments = listing->counts[FILE_SEGMENT];
    size_t commits = listing->counts[FILE_HISTORY] + listing->counts[FILE_MANIFEST];
    struct needs needs = {listing, calloc(segments + commits + 1, sizeof(bool)), NULL};
    if (!needs.segments) return fail_memory();
    needs.commits = needs.segments + segments;
    need_commit(&needs, keep.newest);
    need_chain(&needs, keep.first_history, keep.newest->number);
    for (size_t i = 0; i < keep.segment_count; i++) need_segment(&needs, keep.segments[i]);

    struct failure failure = {0};
    /* Whether the needs of every remaining manifest are known. If not, no history or segment is
     * removed. */
    bool known = true;
    bool any_stays = false;
    for (size_t i = 0; i < listing->counts[FILE_MANIFEST] && known; i++) {
        uint64_t number = listing->numbers[FILE_MANIFEST][i];
        int result = number == keep.newest->number ? 0 : retire(directory, number);
        if (result == 0) continue;
        any_stays = true;
        if (result != -EWOULDBLOCK)
            failure_keep(&failure, fail_io(result, "retire",
                                           stored_path(directory, FILE_MANIFEST, number).text));
        struct manifest pinned = {0};
        embtier_status status = manifest_read(directory, number, &pinned);
        failure_keep(&failure, status);
        known = status == EMBTIER_OK;
        if (known) need_commit(&needs, &pinned);
        manifest_free(&pinned);
    }
    mark_newest(directory, listing, &keep, any_stays, &failure);
    for (size_t i = 0; i < commits && known; i++)
        if (!needs.commits[i])
            remove_file(directory, FILE_HISTORY, commit_at(listing, i), &keep, &failure);
    for (size_t i = 0; i < listing->counts[FILE_UNTAGGED]; i++)
        known &= release_untagged(directory, listing->numbers[FILE_UNTAGGED][i], &needs, &failure);
    for (size_t i = 0; i < segments && known && !keep.all_segments; i++)
        if (!needs.segments[i])
            remove_file(directory, FILE_SEGMENT, listing->numbers[FILE_SEGMENT][i], &keep,
                        &failure);
    free(needs.segments);
    return failure_raise(&failure);
}

void directory_remove_all(const char *directory, const struct listing *listing, enum file_kind kind)
{
    for (size_t i = 0; i < listing->counts[kind]; i++) {
        struct path path = stored_path(directory, kind, listing->numbers[kind][i]);
        /* A publish packs its copy of a build in a partial directory. */
        if (fs->remove(path.text) == -ENOTEMPTY && kind == FILE_PARTIAL)
            directory_remove(path.text);
    }
}

void directory_remove(const char *directory)
{
    struct listing listing = {0};
    directory_list(directory, &listing);
    for (enum file_kind kind = 0; kind < FILE_KINDS; kind++)
        for (size_t i = 0; i < listing.counts[kind]; i++)
            fs->remove(stored_path(directory, kind, listing.numbers[kind][i]).text);
    listing_free(&listing);
    fs->remove(path_format("%s/" LOCK_FILE_NAME, directory).text);
    fs->remove(directory);
}
