/* The versions in a store's directory. A version is a full manifest with a name, in a file of its
 * own. It copies no row: the segments that it lists stay for as long as it does.
 *
 * The file is <id>.version, or <id>.temporary if it is to go with its writer. Removing a version
 * renames it to <id>.untagged, which is deleted once no reader pins it.
 *
 *   V1  Ids rise. Of several versions with one name, only the highest counts. So a name is moved by
 *       writing a new file, and a crash leaves it on the old version or on the new.
 *   V2  A version's segments are deleted only after its file is durably renamed or removed.
 *   V3  A version that keeps what a commit replaces is written before that commit. If a crash comes
 *       between the two, the next writer untags it, which leaves the name on its old version. */
#ifndef TIERS_SSD_FORMAT_VERSIONS_H
#define TIERS_SSD_FORMAT_VERSIONS_H

#include "tiers/ssd/format/directory.h"

/* What is remembered of a version without its bitmaps. */
struct version {
    uint64_t id;
    bool temporary, awaits_commit;
    bool unreadable; /* Both of its copies are damaged. It has no name and no segments. */
    bool damaged;    /* One copy is, or both are. */
    char name[EMBTIER_MAX_NAME_BYTES + 1];
    uint64_t commit, time_ns, file_bytes;
    struct version_segment {
        uint64_t id, bytes;
    } * segments; /* In order of id. */
    size_t segment_count;
};

/* A zeroed struct is an empty list. It is in order of id. */
struct versions {
    struct version *items;
    size_t count;
    uint64_t last_id; /* The highest id in use, by an untagged version too. */
};

/* Reads every tagged version in the directory. The list needs versions_free even if this fails. */
embtier_status versions_read(const char *directory, struct versions *versions_out);
void versions_free(struct versions *versions);

/* Appends the version that a manifest describes. A failure leaves the list as it was. */
embtier_status versions_add(struct versions *versions, uint64_t id, bool temporary,
                            const struct manifest *manifest);
void versions_remove(struct versions *versions, size_t index);

/* Returns the version that has this name now (V1), or NULL. */
struct version *versions_find(const struct versions *versions, const char *name);
/* Fails with EMBTIER_NOT_FOUND or, if it may be an unreadable version, with EMBTIER_CORRUPT. */
embtier_status versions_fail_unknown(const struct versions *versions, const char *directory,
                                     const char *name);

static inline struct path version_path(const char *directory, const struct version *version)
{
    return stored_path(directory, version->temporary ? FILE_TEMPORARY : FILE_VERSION, version->id);
}

/* Finds a version by its name, and keeps its files for as long as lock is held. */
embtier_status versions_pin(const char *directory, const char *name, struct file_lock *lock,
                            uint64_t *id_out);

#endif
