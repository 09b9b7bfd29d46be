/* The columns of a text or Parquet file that hold the ids and the vectors. */
#ifndef EMBTIER_FORMATS_SELECTION_H
#define EMBTIER_FORMATS_SELECTION_H

#include "survey.h"
#include "tools/formats/input.h"
#include "tools/formats/source.h"

#define NO_COLUMN SIZE_MAX

struct selection {
    struct survey survey;
    size_t id;                    /* NO_COLUMN if the rows have no ids. */
    size_t *vector, vector_count; /* A column for each weight, or one that holds lists. */
    bool is_list;
    size_t dim;
    bool has_float_ids;   /* The ids are integers that are written as floats. */
    double first_weights; /* The sum of the first weight over the rows so far. */
    bool took_empty_id;
};

/* Picks from selection->survey the columns that the flags name. Without flags, it succeeds only if
 * one reading fits. A failure is reported through the source. */
bool selection_make(struct input *input, struct selection *selection, struct source *report);

/* Returns "column 'NAME'" or "column NUMBER", for a message. */
struct column_label {
    char text[64];
};
struct column_label column_label(const struct survey *survey, size_t index);

/* Says which of the file's columns are left out, if any are. */
void selection_note_unused(struct input *input, const struct selection *selection,
                           const char *file);

/* Sets up the input for the selection, and says which columns are left out. */
bool selection_adopt(struct input *input, struct selection *selection);

/* Reads a row, given a cell for each column: its vector into rows, and its id into input->ids. */
bool selection_read(struct input *input, struct selection *selection, const struct text *cells,
                    uint64_t line, struct matrix rows, size_t row);

#endif
