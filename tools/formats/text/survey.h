/* What the columns of a text file hold, judging by its first rows and by their names. */
#ifndef EMBTIER_FORMATS_SURVEY_H
#define EMBTIER_FORMATS_SURVEY_H

#include "text.h"

enum { SAMPLE_ROWS = 100 };

enum cell_kind {
    CELL_MISSING, /* Nothing, or a word for nothing, such as NA. */
    CELL_TEXT,
    CELL_LIST,
    CELL_INTEGER,
    CELL_WHOLE, /* A whole number that is written as a float, such as 7.0. */
    CELL_FRACTION,
    CELL_KINDS
};

enum cell_kind cell_kind(struct text cell, bool has_decimal_comma);
bool cell_to_number(struct text cell, bool has_decimal_comma, enum value_type type,
                    double *number_out);

struct sampled_column {
    const char *name; /* NULL if the file has no header. */
    size_t cells[CELL_KINDS];
    size_t list_length; /* That of most of its lists. */
    size_t list_votes;
    size_t ending_in_weight; /* Cells such as "the 0.418", which a separator has failed to split. */
    uint64_t hashes[4];      /* Each value sets one of these bits. */
    size_t distinct;         /* The number of different values, or somewhat fewer. */
    double first;
    bool has_strings;   /* The file marks its cells as strings, as JSON does. */
    bool varies, skips; /* Its numbers are not all equal, and do not count up by one. */
};

struct survey {
    struct sampled_column *columns;
    size_t count, rows;
    bool has_decimal_comma;
};

/* Counts a cell of the row that survey->rows numbers. */
void survey_add(struct survey *survey, size_t column, struct text cell);
/* Returns the kind of the column as a whole, which a few odd cells do not change. */
enum cell_kind column_kind(const struct sampled_column *column);

/* How strongly a column's name says that it holds the ids. */
enum id_name {
    NAME_OTHER,
    NAME_OF_INDEX, /* The index of a data frame, which has no name of its own. */
    NAME_OF_LABEL, /* Such as "title". It is no weight, and it may be the id. */
    NAME_LIKE_ID,  /* Such as "word" or "user_id". */
    NAME_OF_ID
};
enum id_name id_name(const char *name);

#endif
