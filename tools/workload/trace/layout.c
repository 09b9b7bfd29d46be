/* Finds a text trace's separator, header and first row of ids. */
#include "layout.h"

#include "number.h"

#include <inttypes.h>
#include <string.h>
#include <strings.h>

enum { SAMPLE_ROWS = 100 };

/* The most common number of fields among the sampled rows, and how many rows have it. */
struct vote {
    const char *separator;
    size_t fields, rows;
    bool is_unanimous;
};

static struct vote count_fields(const struct source *source, struct rows *rows,
                                const char *separator)
{
    struct source preview = source_preview(source);
    struct vote vote = {.separator = separator, .fields = 1};
    uint16_t rows_with[MAX_COLUMNS + 1] = {0};
    size_t sampled = 0;
    rows->separator = separator;
    for (; sampled < SAMPLE_ROWS && rows_next(rows, &preview); sampled++) {
        if (rows->count == 1 || ++rows_with[rows->count] <= vote.rows) continue;
        vote.fields = rows->count;
        vote.rows = rows_with[rows->count];
    }
    vote.is_unanimous = vote.rows == sampled;
    return vote;
}

/* Picks the separator that most rows agree on. A tab or "::" wins a tie, because it is rare within
 * a value. Other ties are errors, because only a header could tell "1,5;2" from "1,a;b". */
static bool find_separator(struct source *source, struct rows *rows, struct vote *best)
{
    static const char *const separators[] = {"\t", "::", ",", ";", "|"};
    const char *tied = NULL;
    *best = (struct vote){.separator = NO_SEPARATOR, .fields = 1};
    for (size_t i = 0; i < COUNT_OF(separators); i++) {
        struct vote vote = count_fields(source, rows, separators[i]);
        if (vote.rows > best->rows) {
            *best = vote;
            tied = NULL;
        } else if (vote.rows == best->rows && strchr(",;", best->separator[0])) {
            tied = vote.separator;
        }
    }
    if (tied)
        return source_fail(source, 0,
                           "its fields could be separated by '%s' or by '%s'; say which with "
                           "--separator",
                           best->separator, tied);
    if (best->rows == 0) {
        struct vote vote = count_fields(source, rows, " ");
        if (vote.is_unanimous) *best = vote;
    }
    return true;
}

/* Returns how many fields equal the name, and one's index in index_out. Case is ignored unless
 * there is an exact match. */
static size_t find_name(const struct rows *rows, const char *name, size_t *index_out)
{
    size_t matches = 0;
    for (int exact = 1; exact >= 0 && matches == 0; exact--) {
        for (size_t i = 0; i < rows->count; i++) {
            /* NumPy and others begin a header with "# ". */
            const char *field = rows->fields[i];
            if (i == 0 && name[0] != '#') field += strspn(field, "# ");
            if ((exact ? strcmp(field, name) : strcasecmp(field, name)) != 0) continue;
            *index_out = i;
            matches++;
        }
    }
    return matches;
}

static const char *first_missing_name(const struct rows *rows, struct columns *columns)
{
    for (struct picked_column *at = columns->picked; at < columns->picked + columns->count; at++)
        if (at->name && find_name(rows, at->name, &at->index) == 0) return at->name;
    return NULL;
}

static bool check_names_are_unique(struct source *source, const struct rows *rows,
                                   struct columns *columns)
{
    bool is_picked[MAX_COLUMNS] = {false};
    for (struct picked_column *at = columns->picked; at < columns->picked + columns->count; at++) {
        if (at->name && find_name(rows, at->name, &at->index) > 1)
            return source_fail(source, rows->line,
                               "several columns are named '%s'; pick one by its number", at->name);
        if (at > columns->picked && at->table != at[-1].table)
            memset(is_picked, 0, sizeof is_picked);
        if (is_picked[at->index])
            return source_fail(source, rows->line, "--columns picks column %zu twice",
                               at->index + 1);
        is_picked[at->index] = true;
    }
    return true;
}

static bool find_header(struct source *source, struct rows *rows, struct columns *columns,
                        struct layout *layout)
{
    char likeliest[400] = "";
    const char *missing = NULL;
    uint64_t line = 0;
    size_t widest = 0;
    for (size_t row = 0; row < SAMPLE_ROWS && rows_next(rows, source); row++) {
        const char *name = first_missing_name(rows, columns);
        if (!name) {
            *layout = (struct layout){rows->filled, rows->count};
            return check_names_are_unique(source, rows, columns);
        }
        if (rows->filled <= widest) continue;
        missing = name;
        line = rows->line;
        widest = rows->filled;
        for (size_t i = 0, length = 0; i < widest && length < sizeof likeliest; i++)
            length += (size_t)snprintf(likeliest + length, sizeof likeliest - length, "%s%.40s",
                                       i ? ", " : "", rows->fields[i]);
    }
    if (!missing) return source_fail(source, 0, "it holds no ids");
    return source_fail(source, line,
                       "no column is named '%s' (the line has: %s); give --columns other names, "
                       "or numbers from 1",
                       missing, likeliest);
}

static bool is_numeric(const char *field)
{
    uint64_t value;
    return number_parse(field, &value) || number_is_hash(field);
}

/* Marks the columns that hold numbers, with words only above the first number. Returns whether
 * there is any. */
static bool find_numeric_columns(const struct source *source, struct rows *rows, size_t fields,
                                 bool *is_numeric_out)
{
    struct source preview = source_preview(source);
    struct {
        uint8_t numbers, words;
        bool is_mixed;
    } seen[MAX_COLUMNS] = {{0}};
    for (size_t row = 0; row < SAMPLE_ROWS && rows_next(rows, &preview); row++) {
        for (size_t i = 0; rows->count == fields && i < fields; i++) {
            if (is_numeric(rows->fields[i])) {
                seen[i].numbers++;
            } else if (rows->fields[i][0]) {
                seen[i].words++;
                seen[i].is_mixed |= seen[i].numbers > 0;
            }
        }
    }
    bool any = false;
    for (size_t i = 0; i < fields; i++) {
        is_numeric_out[i] = !seen[i].is_mixed && seen[i].numbers > seen[i].words;
        any |= is_numeric_out[i];
    }
    return any;
}

/* A title or header row has no number in the columns where later rows have numbers. */
static bool is_heading(const struct rows *rows, size_t fields, const bool *is_numeric_column)
{
    bool has_word = false;
    for (size_t i = 0; i < rows->count && i < fields; i++) {
        if (!is_numeric_column[i] || !rows->fields[i][0]) continue;
        if (is_numeric(rows->fields[i])) return false;
        has_word = true;
    }
    return has_word || (rows->count == 1 && fields > 1);
}

static bool skip_to_line(struct source *source, uint64_t last_skipped)
{
    size_t length;
    while (source->line < last_skipped && source_take_line(source, &length)) continue;
    return !source->failed;
}

static bool skip_headings(struct source *source, struct rows *rows, size_t fields)
{
    bool is_numeric_column[MAX_COLUMNS];
    bool can_tell = find_numeric_columns(source, rows, fields, is_numeric_column);
    struct source preview = source_preview(source);
    uint64_t last = 0;
    size_t names = 0;
    while (rows_next(rows, &preview) && is_heading(rows, fields, is_numeric_column)) {
        last = preview.line;
        names = rows->count;
    }
    for (size_t i = names; names > 1 && preview.line > last && i < rows->count; i++)
        if (rows->fields[i][0])
            return source_fail(source, preview.line,
                               "it has %zu fields where the header has %zu; fix the header, or add "
                               "--skip %" PRIu64 " to count columns as the rows have them",
                               rows->count, names, last);

    if (!can_tell && fields > 1)
        cli_note("%s, line %" PRIu64 ": read as ids; if it is a header, add --skip %" PRIu64,
                 source->name, rows->line, rows->line);
    else if (last > 0)
        cli_note("%s: the header ends at line %" PRIu64 "; if there is none, add --skip 0",
                 source->name, last);
    return skip_to_line(source, last);
}

bool layout_find(struct source *source, struct rows *rows, const struct trace_options *options,
                 struct layout *layout_out)
{
    struct columns *columns = options->columns;
    struct vote vote = {.separator = NO_SEPARATOR, .fields = 1};
    if (!skip_to_line(source, options->skip_lines)) return false;
    if (options->separator)
        vote = count_fields(source, rows, options->separator);
    else if (columns->count > 0 && !find_separator(source, rows, &vote))
        return false;
    rows->separator = vote.separator;

    if (columns->has_names) return find_header(source, rows, columns, layout_out);
    *layout_out = (struct layout){vote.fields, vote.fields};
    /* With --ids text and no columns, a word on the first line is an id, not a header. */
    if (options->has_skip || (options->ids == TRACE_IDS_TEXT && columns->count == 0)) return true;
    return skip_headings(source, rows, vote.fields);
}
