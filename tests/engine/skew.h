/* Skewed traffic, for the tests of hit rates. A key's number is its rank. */
#ifndef TESTS_ENGINE_SKEW_H
#define TESTS_ENGINE_SKEW_H

#include "rig.h"

enum { SKEW_BATCH = 500 };

/* Make a table in the rig, and store its rows, coldest first. */
void skew_fill(const char *name, uint32_t dim, size_t keys);

/* Looks keys up without comparing them with the model, which is quicker. */
void skew_look_up(embtier_store *store, const char *name, struct keys keys);

/* Looks up batches of fresh Zipf ids. Returns the share of them that did not need the SSD. */
double skew_run(embtier_store *store, const char *name, size_t keys, int batches);

/* Returns the number of rows in DRAM and PMEM. */
uint64_t cached_rows(embtier_store *store);

#endif
