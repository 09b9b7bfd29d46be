/* Checks a scan against its contract: each key that is present throughout is returned once, and
 * every row returned, with its state, is one that its key had at some time since the scan began. */
#ifndef TESTS_MODEL_SCAN_CHECK_H
#define TESTS_MODEL_SCAN_CHECK_H

#include "model.h"

struct scan_check;

embtier_status scan_check_open(const struct model_table *model, embtier_table *table,
                               struct scan_check **check_out);

/* Call this after each write to the table. */
void scan_check_note(struct scan_check *check, const struct model_table *model);

/* Read up to capacity rows. A breach of the contract sets wrong_out, as in compare.h. */
embtier_status scan_check_next(struct scan_check *check, size_t capacity, bool *ended_out,
                               const char **wrong_out);

/* Call this before the store is freed. NULL is allowed. */
void scan_check_close(struct scan_check *check);

#endif
