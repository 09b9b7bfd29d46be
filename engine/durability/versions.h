/* The writer's calls on versions: see embtier_tag. tiers/ssd/format/versions.h describes their
 * files. The first five calls take their own locks. */
#ifndef ENGINE_DURABILITY_VERSIONS_H
#define ENGINE_DURABILITY_VERSIONS_H

#include "engine/durability/durability.h"

embtier_status store_tag(embtier_store *store, const char *name,
                         const embtier_tag_options *options);
embtier_status store_keep_version(embtier_store *store, const char *name);
embtier_status store_untag(embtier_store *store, const char *name);
/* It suits a reader too. */
embtier_status store_list_versions(embtier_store *store,
                                   void (*on_version)(void *context,
                                                      const embtier_version_info *version),
                                   void *context);
/* tables is NULL for all of them. */
embtier_status store_rollback(embtier_store *store, const char *name, const char *const *tables,
                              size_t table_count);

/* ---- These need COMMIT_LOCK. ---- */

/* Commits, with some tables as a loaded manifest has them, or with NULL names all of them and the
 * meta. Its segments must be in the store's directory. The commit gets that state id, and that
 * origin unless it is all zeros. */
embtier_status rollback_to(embtier_store *store, struct manifest *manifest,
                           const char *const *names, size_t name_count, uint64_t state_id,
                           struct origin origin);

/* Keeps the last commit as a version, and calls commit to make the next. The name moves only if
 * that succeeds. */
typedef embtier_status next_commit(embtier_store *store, void *context);
embtier_status versions_tag_before(embtier_store *store, const char *name, next_commit *commit,
                                   void *context);

/* For a writer that is opening and has read the versions: untags the temporary ones, which ended
 * with their writer, those whose name has moved on (V1), and one whose commit was never made (V3).
 */
embtier_status versions_start(embtier_store *store);
/* Untags the temporary versions, for a writer that is closing. */
embtier_status versions_end(embtier_store *store);
/* Rewrites each version that has one damaged copy, and untags each that has no sound copy. */
embtier_status versions_repair(embtier_store *store);

#endif
