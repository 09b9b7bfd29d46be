/* Checking an open commit reader, for verify, repair and snapshots. */
#ifndef ENGINE_DURABILITY_VERIFY_H
#define ENGINE_DURABILITY_VERIFY_H

#include "engine/core/store.h"
#include "tiers/ssd/commit_reader.h"

struct verify {
    const embtier_verify_options *options;
    /* If not NULL, it gets each damaged segment before the options' on_damage does. */
    embtier_status (*on_segment)(struct verify *verify, uint64_t table_id, uint64_t segment_id,
                                 const embtier_damage *damage);
    embtier_store *store; /* For on_segment. */

    uint64_t rows_done, rows_total, damaged_files, lost_rows;
    struct failure first;
};

/* See embtier_verify. */
embtier_status store_verify(const char *path, const embtier_verify_options *options);

/* These return EMBTIER_OK if they could look at everything, whatever they found. */
embtier_status verify_segments(struct verify *verify, const struct commit_reader *reader);
/* Each link of the chain that ends at that commit. */
embtier_status verify_manifests(struct verify *verify, const char *directory, uint64_t number);

/* EMBTIER_CORRUPT, with the counts and the first cause, if any damage was found. */
embtier_status verify_verdict(const struct verify *verify);

#endif
