/* Pieces of a line of text, and the numbers that they spell. */
#ifndef EMBTIER_FORMATS_TEXT_H
#define EMBTIER_FORMATS_TEXT_H

#include "tools/formats/column.h"

#include <string.h>

struct text {
    const char *start, *end;
};

/* The arguments for "%.*s" that show the beginning of a text. */
#define SHOWN(text)                                                                                \
    (int)((text).end - (text).start > 40 ? 40 : (text).end - (text).start), (text).start

static inline size_t text_bytes(struct text text)
{
    return (size_t)(text.end - text.start);
}

static inline bool text_is(struct text text, const char *string)
{
    return strlen(string) == text_bytes(text) && memcmp(text.start, string, text_bytes(text)) == 0;
}

static inline bool is_blank(char byte)
{
    return byte == ' ' || byte == '\t';
}

static inline struct text text_trim(struct text text)
{
    while (text.start < text.end && is_blank(*text.start)) text.start++;
    while (text.start < text.end && is_blank(text.end[-1])) text.end--;
    return text;
}

/* Removes and returns the last of a line's fields, which spaces or tabs separate. */
static inline struct text text_take_last(struct text *line)
{
    struct text field = {line->end, line->end};
    while (field.start > line->start && !is_blank(field.start[-1])) field.start--;
    for (line->end = field.start; line->end > line->start && is_blank(line->end[-1]);) line->end--;
    return field;
}

bool text_is_utf8(struct text text);

/* Parses an integer from -2^63 to 2^64 - 1. */
bool text_to_integer(struct text text, int64_t *integer_out);

/* Parses a number as strtod does. For VALUE_FLOAT32 the result is only as precise as it must be to
 * round to the same float. */
bool text_to_number(struct text text, enum value_type type, double *number_out);

/* Parses a list of numbers, as Python, NumPy, JSON, Spark and PostgreSQL print one, or with no
 * brackets at all. The first capacity numbers go into that row of rows. Returns the list's length,
 * or 0 if the text is no such list. */
size_t text_to_list(struct text text, struct matrix rows, size_t row, size_t capacity);

#endif
