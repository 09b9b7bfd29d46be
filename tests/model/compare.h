/* Comparing a real store with a model, bit for bit, through the public calls. */
#ifndef TESTS_MODEL_COMPARE_H
#define TESTS_MODEL_COMPARE_H

#include "model.h"

/* Each comparison returns NULL if the store agrees with the model. Otherwise it returns a
 * description of the first difference or failed call, in a per-thread buffer that the next
 * comparison overwrites. */

/* Compares the meta, the list of tables, and each table's info, scan with state, lookup and
 * contains. */
const char *model_compare(const struct model *model, embtier_store *store);
const char *model_compare_table(const struct model_table *model, embtier_table *table);

/* Compares the rows that a lookup returned. options are those of the lookup, or NULL. */
const char *model_compare_lookup(const struct model_table *model, const int64_t *keys,
                                 size_t key_count, const float *rows,
                                 const embtier_call_options *options);

/* Returns whether two specs make the same table, whatever their names. */
bool model_same_options(const struct model_spec *a, const struct model_spec *b);

/* Formats a message into the per-thread buffer, and returns it. */
__attribute__((format(printf, 1, 2))) const char *model_differs(const char *format, ...);

#endif
