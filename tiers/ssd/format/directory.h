/* The files of a store's directory: their names, the newest commit, and which are obsolete.
 *
 *   D1  The newest commit has the highest number. Only it, and the commits that readers have
 *       pinned, are named .manifest; older manifests are .history. While an older .manifest stays,
 *       an empty .newest file has the highest number too. So if the newest manifest is lost, an
 *       older commit is never mistaken for it.
 *   D2  The writer renames or removes a .manifest only under an exclusive flock on it. A reader
 *       that takes a shared flock, and then still sees that name, has pinned all of the commit's
 *       files.
 *   D3  A directory holds the files of one store. If another store, or an earlier copy of this one,
 *       was copied into it, it is "mixed" and is refused: nothing says which of the two is
 *       meant. */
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
    /* The three names of a version's file, in the order of its life: see versions.h. */
    FILE_TEMPORARY,
    FILE_VERSION,
    FILE_UNTAGGED,
    FILE_KINDS
};

/* Made only where a directory's lock does not reach other hosts. */
#define LOCK_FILE_NAME "embtier.lock"

/* Returns the path of a store's file. number is a commit's number or a random id, by kind. */
struct path stored_path(const char *directory, enum file_kind kind, uint64_t number);

/* A zeroed struct is an empty listing. Each kind's numbers are in rising order. */
struct listing {
    uint64_t *numbers[FILE_KINDS];
    size_t counts[FILE_KINDS];
    char foreign[64]; /* The name of some entry that is not ours, or "". */
    bool short_of_memory;
};

/* Returns the error for a store's path that failed with -ENOENT (EMBTIER_NOT_FOUND) or -ENOTDIR
 * (EMBTIER_EXISTS). */
embtier_status directory_absent(const char *path, int negative_errno);

/* Adds the directory's files to a listing, which needs listing_free even if this fails. */
embtier_status directory_list(const char *directory, struct listing *listing_out);
void listing_free(struct listing *listing);
bool listing_has(const struct listing *listing, enum file_kind kind, uint64_t number);
/* Returns the highest commit number in any file's name. */
uint64_t listing_last_commit(const struct listing *listing);

/* Checks D3, given the directory's newest commit, loaded. Returns EMBTIER_CORRUPT if it is mixed.
 * The writer passes its listing, and then a commit above its own counts too; a reader passes
 * NULL. */
embtier_status directory_check_unmixed(const char *directory, const struct listing *listing,
                                       const struct manifest *newest);

/* Keeps out writers on other hosts, on a file system where the directory's lock does not. The
 * caller holds that lock. number is that of a manifest in the directory. */
embtier_status directory_lock_hosts(const char *directory, uint64_t number, struct file_lock *lock);
/* Returns the error for a writer's flock that failed with this -errno. */
embtier_status directory_lock_failed(const char *directory, int negative_errno);

/* Finds the newest commit. Returns EMBTIER_NOT_FOUND if the directory is absent or empty,
 * EMBTIER_EXISTS if it is not a store, and EMBTIER_CORRUPT if it breaks D1 or has two store ids. */
embtier_status directory_newest(const char *directory, uint64_t *number_out);

/* Both pin a commit: no writer, in any process, deletes its files while lock is held (D2). For
 * directory_pin, the caller must already be keeping that commit from being deleted. */
embtier_status directory_pin(const char *directory, uint64_t number, struct file_lock *lock);
embtier_status directory_pin_newest(const char *directory, struct file_lock *lock,
                                    uint64_t *number_out);

/* Pins a version's file in the same way. Returns EMBTIER_NOT_FOUND, with no message, if it has been
 * untagged. */
embtier_status directory_pin_version(const char *directory, uint64_t id, struct file_lock *lock);

/* Removes a version's file unless a reader pins it. Returns 0, -EWOULDBLOCK, or -errno. */
int directory_remove_unpinned(const char *path);

/* What directory_delete_obsolete keeps, in addition to the files of pinned commits. */
struct keep {
    const struct manifest *newest;
    const uint64_t *segments;
    size_t segment_count;
    bool all_segments;      /* A version cannot be read, so it is unknown which ones it needs. */
    uint64_t first_history; /* Histories from this number on are kept, for a repair and for D3. */
    int (*remove)(void *context, const char *path); /* It acts as fs->remove does. */
    void *context;
};

/* Renames superseded manifests to histories, and removes the listed histories, untagged versions
 * and segments that nothing needs. A file that cannot be removed is left for the next call. */
embtier_status directory_delete_obsolete(const char *directory, const struct listing *listing,
                                         struct keep keep);

/* Removes every listed file of a kind, and ignores failures. */
void directory_remove_all(const char *directory, const struct listing *listing,
                          enum file_kind kind);
/* Removes a store that nobody uses, with its directory, and ignores failures. */
void directory_remove(const char *directory);

#endif
