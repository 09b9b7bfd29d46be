/* The files of a store's directory: their names, the newest commit, and which may go.
 *
 *   D1  The newest commit is the highest number. Only it, and those that readers have locked, are
 *       named .manifest; older links of a chain are .history. While an older .manifest stays, an
 *       empty .newest has the highest number too. So a lost manifest is never mistaken for an older
 *       commit.
 *   D2  The writer renames or removes a .manifest only under an exclusive lock on it. A reader who
 *       has a shared lock, and then still sees that name, keeps all that the commit needs.
 *   D3  A directory holds the files of one store at one time. Where another store, or an earlier
 *       copy of this one, was copied in, it is refused: nothing says which of the two is meant. */
#ifndef TIERS_SSD_FORMAT_DIRECTORY_H
#define TIERS_SSD_FORMAT_DIRECTORY_H

#include "tiers/ssd/format/manifest.h"

/* A FILE_STORE is named by the store's id, and its bytes are the reserve: see reserve.h. */
enum file_kind {
    FILE_MANIFEST,
    FILE_HISTORY,
    FILE_NEWEST,
    FILE_SEGMENT,
    FILE_PARTIAL,
    FILE_STORE,
    FILE_KINDS
};

/* Made only where a directory's lock does not reach other hosts. */
#define LOCK_FILE_NAME "embtier.lock"

struct path stored_path(const char *directory, enum file_kind kind, uint64_t number);

/* A zeroed struct is an empty listing. Each kind's numbers are in rising order. */
struct listing {
    uint64_t *numbers[FILE_KINDS];
    size_t counts[FILE_KINDS];
    char foreign[64]; /* The name of some entry that is not ours, or "". */
    bool short_of_memory;
};

/* The failure for a store's path that gave -ENOENT (EMBTIER_NOT_FOUND) or -ENOTDIR
 * (EMBTIER_EXISTS). */
embtier_status directory_absent(const char *path, int negative_errno);

embtier_status directory_list(const char *directory, struct listing *listing_out);
void listing_free(struct listing *listing);
bool listing_has(const struct listing *listing, enum file_kind kind, uint64_t number);
/* The highest number of a commit that any file has. */
uint64_t listing_last_commit(const struct listing *listing);

/* D3, given the directory's newest commit, loaded. EMBTIER_CORRUPT if there are other files. The
 * writer passes its listing, and is also refused a commit above its own; a reader passes NULL. */
embtier_status directory_check_unmixed(const char *directory, const struct listing *listing,
                                       const struct manifest *newest);

/* For a writer that has locked the directory: also keep out the writers of other hosts, where that
 * lock does not. number is that of a manifest in it. */
embtier_status directory_lock_hosts(const char *directory, uint64_t number, struct file_lock *lock);
/* The failure for a writer's lock that gave -errno. */
embtier_status directory_lock_failed(const char *directory, int negative_errno);

/* EMBTIER_NOT_FOUND if the directory is absent or empty; EMBTIER_EXISTS if it holds other things.
 */
embtier_status directory_newest(const char *directory, uint64_t *number_out);

/* Keep a commit's files, against the writer of any process, while lock is held. The first needs
 * the caller to be keeping them already. */
embtier_status directory_pin(const char *directory, uint64_t number, struct file_lock *lock);
embtier_status directory_pin_newest(const char *directory, struct file_lock *lock,
                                    uint64_t *number_out);

/* What directory_delete_obsolete keeps, beside the files of pinned commits. */
struct keep {
    const struct manifest *newest;
    const uint64_t *segments;
    size_t segment_count;
    uint64_t first_history; /* From this number on, they stay for a repair and for D3. */
};

/* Remove all else that is in listing. Whatever fails is left for the next time. */
embtier_status directory_delete_obsolete(const char *directory, const struct listing *listing,
                                         struct keep keep);

/* Remove every listed file of a kind. */
void directory_remove_all(const char *directory, const struct listing *listing,
                          enum file_kind kind);

#endif
