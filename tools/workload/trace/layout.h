/* Works out from a text trace's first rows how it is laid out. */
#ifndef EMBTIER_WORKLOAD_TRACE_LAYOUT_H
#define EMBTIER_WORKLOAD_TRACE_LAYOUT_H

#include "rows.h"
#include "trace.h"

/* How many fields a row has. Empty ones beyond the most are allowed. */
struct layout {
    size_t min_fields, max_fields;
};

/* Set the rows' separator and the named columns' indexes, and take the source past any title and
 * header. Gives false after saying why. */
bool layout_find(struct source *source, struct rows *rows, const struct trace_options *options,
                 struct layout *layout_out);

#endif
