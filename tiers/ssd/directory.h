/* The files of a store's directory: their names, the newest commit, and which may go.
 *
 *   D1  The newest commit is the highest number. Only it, and those that readers have locked, are
 *       named .manifest; older links of a chain are .history. So a lost manifest is never mistaken
 *       for an older commit.
 *   D2  The writer renames or removes a .manifest only under an exclusive lock on it. A reader who
 *       has a shared lock, and then still sees that name, keeps all that the commit needs. */
#ifndef TIERS_SSD_DIRECTORY_H
#define TIERS_SSD_DIRECTORY_H

#include "tiers/ssd/manifest.h"

enum file_kind { FILE_MANIFEST, FILE_HISTORY, FILE_SEGMENT, FILE_PARTIAL, FILE_KINDS };

struct path stored_path(const char *directory, enum file_kind kind, uint64_t number);

/* Zero is empty. */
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

/* EMBTIER_NOT_FOUND if the directory is absent or empty; EMBTIER_EXISTS if it holds other things.
 */
embtier_status directory_newest(const char *directory, uint64_t *number_out);

/* Keep a commit's files, against the writer of any process, while lock is held. The first needs
 * the caller to be keeping them already. */
embtier_status directory_pin(const char *directory, uint64_t number, struct file_lock *lock);
embtier_status directory_pin_newest(const char *directory, struct file_lock *lock,
                                    uint64_t *number_out);

/* Remove what is in listing but needed neither by the newest commit, nor by a pinned one, nor by
 * kept_segments. Whatever fails is left for the next time. */
void directory_tidy(const char *directory, struct listing *listing, const struct manifest *newest,
                    const uint64_t *kept_segments, size_t kept_count);

/* Remove every listed file of a kind. */
void directory_remove_all(const char *directory, const struct listing *listing,
                          enum file_kind kind);

#endif
