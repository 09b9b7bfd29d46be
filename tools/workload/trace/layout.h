/* Infers a text trace's layout from its first rows. */
#ifndef EMBTIER_WORKLOAD_TRACE_LAYOUT_H
#define EMBTIER_WORKLOAD_TRACE_LAYOUT_H

#include "reader.h"
#include "tools/formats/text/rows.h"

enum { MAX_HEADINGS = 8 };

struct layout {
    /* The allowed numbers of fields in a row. Empty fields beyond max_fields are accepted. */
    size_t min_fields, max_fields;
    size_t unnamed;        /* 1 if each row begins with an index that the header has no name for. */
    bool has_ragged_lines; /* No column is picked, and the lines are too unlike to be a table. */
    /* The title and header rows, which a file that was joined from parts repeats. */
    uint64_t headings[MAX_HEADINGS];
    size_t heading_count;
    bool begins_heading[256]; /* Whether a heading's field begins with this byte. */
    uint64_t header_line;
    bool has_units;
    uint64_t units; /* The words of the row of units. */
    /* A header that surely numbers the columns: how many it numbers, or 0, and its first field. */
    size_t numbered;
    char first_name[32];
};

/* Sets the rows' separator and the streams' indexes, and advances the source past any title and
 * header. Returns false after printing the reason. */
bool layout_find(struct reader *reader, struct source *source, struct rows *rows,
                 struct layout *layout_out);

/* Returns whether the row repeats the title or the header, whose names may be in another order. */
bool layout_is_heading(const struct layout *layout, const struct rows *rows);
/* Returns whether the row repeats the row of units, or a header that numbers the columns. */
bool layout_is_filler(const struct layout *layout, const struct rows *rows);
/* Makes the row the header of the rows below it. */
bool layout_take_header(struct reader *reader, struct rows *rows, struct layout *layout);

#endif
