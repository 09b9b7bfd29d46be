/* The layout of a CSV or TSV file: its separator, the lines above its rows, and its columns. */
#ifndef EMBTIER_FORMATS_LAYOUT_H
#define EMBTIER_FORMATS_LAYOUT_H

#include "rows.h"
#include "selection.h"

struct table_layout {
    const char *separator;
    bool is_padded;      /* Spaces around the cells are no part of them. */
    bool is_regular;     /* All sampled rows have the same number of cells. */
    bool is_quoted;      /* All sampled rows begin with a quote. */
    bool is_misquoted;   /* In some sampled row, a quote does not enclose a cell. */
    size_t titles;       /* The rows above the header, or above the data if there is none. */
    uint64_t first_line; /* That of the first row below the titles. */
    /* The header's cells as rows->text holds them, or NULL. A file that was joined from parts
     * repeats them. */
    const char *header;
    size_t header_bytes;
    bool header_is_unsure;    /* The first row is probably what it was taken for. */
    bool header_could_be_row; /* It is as likely to be an id and its weights. */
    struct selection selection;
};

/* Finds the layout from the input's first rows, without consuming them. If no separator gives rows
 * of numbers, the layout's separator is NULL. If one does, but the columns cannot be chosen, this
 * returns false, and has printed nothing. table_layout_explain then prints why. */
bool table_layout_find(struct input *input, struct rows *rows, struct table_layout *layout_out);
bool table_layout_explain(struct input *input, struct rows *rows, struct table_layout *layout);

bool table_layout_is_header(const struct table_layout *layout, const struct rows *rows);

#endif
