/* Checking a stored commit against its checksums, for verify, repair and snapshots. These calls
 * need no lock. */
#ifndef ENGINE_DURABILITY_VERIFY_H
#define ENGINE_DURABILITY_VERIFY_H

#include "engine/core/store.h"
#include "tiers/ssd/commit_reader.h"

/* The callbacks and findings of one verification. The counts start at zero. */
struct verify {
    const embtier_verify_options *options;
    /* If not NULL, this is called for each damaged segment, before the options' on_damage. */
    embtier_status (*on_segment)(struct verify *verify, uint64_t table_id, uint64_t segment_id,
                                 const embtier_damage *damage);
    embtier_store *store; /* For on_segment. */
    /* If not NULL, this gets every live record of a table, in batches. Some may be lost. */
    void (*on_rows)(struct verify *verify, const struct manifest_table *table,
                    const struct ssd_record *records, size_t count);
    const struct manifest_table *table; /* The table that is being read. */

    uint64_t rows_done, rows_total, damaged_files, lost_rows;
    /* The cause of the first damage that was found. */
    struct failure first;
};

/* See embtier_verify. */
embtier_status store_verify(const char *path, const embtier_verify_options *options);

/* Reads every live record and footer of the commit. Returns EMBTIER_OK if it could examine
 * everything, even if it found damage. */
embtier_status verify_segments(struct verify *verify, const struct commit_reader *reader);
/* Does that, and checks that each attached table's files are those that it recorded. */
embtier_status verify_tables(struct verify *verify, const struct commit_reader *reader);
/* Reads each manifest of the chain that ends at that commit. Damage alone does not fail it
 * either. */
embtier_status verify_manifests(struct verify *verify, const char *directory, uint64_t number);
/* Checks the file of each version, but not its rows. */
embtier_status verify_version_files(struct verify *verify, const char *directory);

/* Returns EMBTIER_CORRUPT, with the counts and the first cause, if any damage was found. */
embtier_status verify_verdict(const struct verify *verify);

#endif
