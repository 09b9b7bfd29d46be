/* The rows vote for a separator. Lists within the cells must not outvote it. */
#include "separator.h"

#include <stdlib.h>

/* Hive's \001, a tab and "::" come first and win a tie, because they are rare within a value. */
static const char *const separators[] = {"\001", "\t", "::", ",", ";", "|", " "};
enum { SPACE = COUNT_OF(separators) - 1 };

static struct vote count_fields(const struct source *source, struct rows *rows,
                                const char *separator)
{
    struct source preview = source_preview(source);
    struct vote vote = {.separator = separator, .fields = 1};
    uint16_t rows_with[MAX_COLUMNS + 1] = {0};
    rows->separator = separator;
    for (; vote.sampled < SAMPLE_ROWS && rows_next(rows, &preview); vote.sampled++) {
        vote.lengths += rows_with[rows->count]++ == 0;
        if (rows->count == 1 || rows_with[rows->count] <= vote.rows) continue;
        vote.fields = rows->count;
        vote.rows = rows_with[rows->count];
    }
    return vote;
}

static bool is_agreed(struct vote vote)
{
    return vote.rows > 0 && 4 * vote.rows >= 3 * vote.sampled;
}

bool separator_is_ragged(const struct source *source, struct rows *rows)
{
    bool varies = false;
    for (size_t i = 0; i < COUNT_OF(separators); i++) {
        struct vote vote = count_fields(source, rows, separators[i]);
        if (is_agreed(vote)) return false;
        varies |= vote.lengths >= 3;
    }
    return varies;
}

size_t separator_find_header(const struct source *source, struct rows *rows,
                             const struct columns *columns)
{
    struct source preview = source_preview(source);
    for (size_t row = 0; row < SAMPLE_ROWS && rows_next(rows, &preview); row++)
        if (!names_lack(columns, (struct names){rows->fields, rows->count})) return row;
    return SAMPLE_ROWS;
}

/* Returns whether the rows below a lone name are an index and a value, as R writes one column. */
static bool has_rising_index(const struct source *source, struct rows *rows, struct vote vote)
{
    struct source preview = source_preview(source);
    double last = -1;
    rows->separator = vote.separator;
    for (size_t row = 0; vote.fields == 2 && row < SAMPLE_ROWS && rows_next(rows, &preview);
         row++) {
        if (rows->count == 1) {
            last = -1;
            continue;
        }
        double index = strtod(rows->fields[0], NULL);
        if (index <= last || rows->count > 2) return false;
        last = index;
    }
    return vote.fields == 2 && vote.separator[0] != '|';
}

/* The header has no lists, so it tells the separator if it has the picked names. */
static bool find_by_header(const struct columns *columns, const struct source *source,
                           struct rows *rows, struct vote *best)
{
    bool is_found = false;
    for (size_t i = 0; i < COUNT_OF(separators); i++) {
        struct vote vote = count_fields(source, rows, separators[i]);
        if (separator_find_header(source, rows, columns) == SAMPLE_ROWS) continue;
        is_found = true;
        bool fits = rows->count > 1
                        ? vote.rows > 1 || i != SPACE || vote.sampled == 1
                        : 2 * vote.rows >= vote.sampled && has_rising_index(source, rows, vote);
        if (fits && vote.rows > best->rows) *best = vote;
    }
    return is_found;
}

static bool is_for_lists(const struct trace_options *options, const char *separator)
{
    for (size_t i = 0; i < options->list_separators.count; i++)
        if (lists_separator_of(options->list_separators.items[i]) == *separator) return true;
    return false;
}

bool separator_find(const struct trace_options *options, struct source *source, struct rows *rows,
                    struct vote *best)
{
    const struct columns *columns = options->columns;
    *best = (struct vote){.separator = NO_SEPARATOR, .fields = 1};
    if (options->separator) *best = count_fields(source, rows, options->separator);
    if (options->separator || columns->count == 0) return true;
    if (columns->has_names && find_by_header(columns, source, rows, best)) return true;
    bool wants_first = columns->count == 1 && !columns->has_names && columns->picked->index == 0;
    if (wants_first && separator_is_ragged(source, rows)) return true;

    const char *tied = NULL;
    for (size_t i = 0; i < SPACE; i++) {
        if (is_for_lists(options, separators[i])) continue;
        struct vote vote = count_fields(source, rows, separators[i]);
        if (vote.rows > best->rows) {
            *best = vote;
            tied = NULL;
        } else if (vote.rows == best->rows && strchr(",;", best->separator[0])) {
            tied = vote.separator;
        }
    }
    /* Only a header could tell "1,5;2" from "1,a;b". */
    if (tied)
        return source_fail(
            source, 0,
            "its fields could be separated by '%s' or by '%s'; say which with --separator",
            best->separator, tied);
    struct vote spaces = count_fields(source, rows, separators[SPACE]);
    /* Spaces are common in text, so they must do clearly better, or also fit a header. */
    bool is_unanimous = spaces.rows == spaces.sampled;
    bool is_better = wants_first ? is_unanimous && best->rows == 0
                                 : is_agreed(spaces) && (!is_agreed(*best) ||
                                                         (is_unanimous && *best->separator == '|'));
    if (is_better && spaces.rows > best->rows && !is_for_lists(options, " ")) *best = spaces;
    return true;
}
