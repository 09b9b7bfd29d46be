/* The writer's care of its directory: checking the files that the next commit builds on, and
 * removing those that nothing needs. Every call needs COMMIT_LOCK. */
#ifndef ENGINE_DURABILITY_FILES_H
#define ENGINE_DURABILITY_FILES_H

#include "engine/durability/durability.h"

/* Prepares the directory for a writer that has just loaded it: syncs it, and removes what a crash
 * left behind. */
embtier_status files_start(embtier_store *store);

/* Checks C4. If the directory has moved, the log refuses writes from now on, because new segments
 * may have gone to another directory. */
embtier_status files_check_not_moved(embtier_store *store);
/* Lists the directory, and reads back that many manifests of the chain. The next commit rewrites
 * whatever is missing or damaged. */
embtier_status files_check(embtier_store *store, uint64_t manifests, struct listing *listing_out);
/* Checks every manifest of the chain as files_check does and, with footers, every footer. It also
 * rewrites the cached rows whose records are lost. */
embtier_status files_check_all(embtier_store *store, bool footers);

/* Removes the files that nothing needs, and fills the reserve. A failure shows in the health. */
void files_delete_obsolete(embtier_store *store);
/* Deletes obsolete files after a commit, given the commit before it and the listing from
 * files_check. */
void files_after_commit(embtier_store *store, const struct manifest *previous,
                        const struct listing *listing);

#endif
