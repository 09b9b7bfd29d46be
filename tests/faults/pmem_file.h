/* A real libpmem file for a store on the simulated disk, and what a crash leaves of it. */
#ifndef FAULTS_PMEM_FILE_H
#define FAULTS_PMEM_FILE_H

#include "model/rng.h"

struct pmem_file {
    char directory[32]; /* Empty if there is none. */
};

/* Make a directory for it, in the current one. */
void pmem_file_make(struct pmem_file *file);
/* Copy another's bytes as they are now, but for a few sectors that never reached the medium. */
void pmem_file_copy_torn(struct pmem_file *file, const struct pmem_file *from, struct rng *rng);
void pmem_file_remove(struct pmem_file *file);

#endif
