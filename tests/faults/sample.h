/* A small store with a history, to be damaged, fuzzed and kept as a fixture. */
#ifndef FAULTS_SAMPLE_H
#define FAULTS_SAMPLE_H

#include "disk.h"
#include "model/mirror.h"

#define SAMPLE_STORE "/store"
#define SAMPLE_BASE "/base"   /* An earlier snapshot of the store. */
#define SAMPLE_DELTA "/delta" /* From the base to the store's last commit. */
#define SAMPLE_VERSION "kept" /* A version of the store, which holds what the base does. */

struct sample {
    struct disk *disk; /* The disk is mounted, and no store is open. */
    struct model *base, *end;
};

/* Makes the sample, with the same bytes every time. add_tables, unless it is NULL, runs just after
 * the base snapshot is taken. If is_packed is set, the store is packed just before that. */
struct sample sample_make(bool is_packed, void (*add_tables)(struct mirror *mirror));
void sample_free(struct sample *sample);

/* Opens one of the sample's stores, which must exist. */
embtier_status sample_open(const char *path, bool readonly, embtier_store **store_out);

#endif
