/* A real libpmem file for a store on the simulated disk, and what a crash leaves of it. */
#ifndef FAULTS_PMEM_FILE_H
#define FAULTS_PMEM_FILE_H

#include "model/rng.h"

struct pmem_file {
    char directory[32]; /* An empty string if the store has no PMEM. */
};

/* Makes a directory for the file, inside the current directory. */
void pmem_file_make(struct pmem_file *file);
/* Copies the current bytes of from, except a few sectors, as if those never reached the medium. */
void pmem_file_copy_torn(struct pmem_file *file, const struct pmem_file *from, struct rng *rng);
void pmem_file_remove(struct pmem_file *file);

#endif
