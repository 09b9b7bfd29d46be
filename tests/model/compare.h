/* Comparing a real store with a model, bit for bit, through the public calls. */
#ifndef TESTS_MODEL_COMPARE_H
#define TESTS_MODEL_COMPARE_H

#include "model.h"

/* Each comparison gives NULL if all agrees. Otherwise it describes the first difference or failed
 * call, in a buffer of this thread's that the next one overwrites. */

/* The meta, the list of tables, and each table's info, scan with state, lookup and contains. */
const char *model_compare(const struct model *model, embtier_store *store);
const char *model_compare_table(const struct model_table *model, embtier_table *table);

/* What a lookup with these options (or NULL) gave. */
const char *model_compare_lookup(const struct model_table *model, const int64_t *keys,
                                 size_t key_count, const float *rows,
                                 const embtier_call_options *options);

/* Writes that buffer. */
__attribute__((format(printf, 1, 2))) const char *model_differs(const char *format, ...);

#endif
