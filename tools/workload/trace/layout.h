/* Infers a text trace's layout from its first rows. */
#ifndef EMBTIER_WORKLOAD_TRACE_LAYOUT_H
#define EMBTIER_WORKLOAD_TRACE_LAYOUT_H

#include "columns.h"
#include "tools/formats/rows.h"
#include "trace.h"

/* The allowed numbers of fields in a row. Empty fields beyond max_fields are accepted. */
struct layout {
    size_t min_fields, max_fields;
};

/* Sets the rows' separator and the named columns' indexes, and advances the source past any title
 * and header. Returns false after printing the reason. */
bool layout_find(struct source *source, struct rows *rows, const struct trace_options *options,
                 struct layout *layout_out);

#endif
