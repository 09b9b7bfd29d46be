/* Chooses the id column and the vector's columns. */
#include "selection.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* With fewer rows than this, a column of weights may well hold only whole numbers. */
enum { ROWS_TO_JUDGE_BY = 8 };

struct choice {
    const struct input_request *request;
    const struct survey *survey;
    struct selection *selection;
    struct source *report;
    bool *is_taken; /* The column is in the vector, or is known not to be. */
};

struct column_label column_label(const struct survey *survey, size_t index)
{
    struct column_label label;
    const char *name = survey->columns[index].name;
    if (name && *name)
        snprintf(label.text, sizeof label.text, "column '%.48s'", name);
    else
        snprintf(label.text, sizeof label.text, "column %zu", index + 1);
    return label;
}

static void list_column(struct name_list *list, const struct survey *survey, size_t index)
{
    const char *name = survey->columns[index].name;
    name_list_add(list, name && *name ? name : cli_count(index + 1).text);
}

static enum cell_kind kind_at(const struct choice *choice, size_t index)
{
    return column_kind(&choice->survey->columns[index]);
}

static void take(struct choice *choice, size_t index)
{
    if (choice->is_taken[index]) return;
    choice->is_taken[index] = true;
    choice->selection->vector[choice->selection->vector_count++] = index;
}

/* Finds a column by its name, in any case if none matches exactly, or else by its number. */
static size_t find(const struct survey *survey, const char *name)
{
    for (int is_exact = 1; is_exact >= 0; is_exact--)
        for (size_t i = 0; i < survey->count && survey->columns[i].name; i++)
            if ((is_exact ? strcmp : strcasecmp)(survey->columns[i].name, name) == 0) return i;
    char *end;
    unsigned long number = strtoul(name, &end, 10);
    return isdigit((unsigned char)*name) && !*end && number >= 1 && number <= survey->count
               ? number - 1
               : NO_COLUMN;
}

static bool fail_to_find(const struct choice *choice, const char *flag, const char *name)
{
    struct name_list names = {0};
    for (size_t i = 0; i < choice->survey->count; i++) list_column(&names, choice->survey, i);
    return source_fail(choice->report, 0, "it has no column '%s' for --%s; its columns are %s",
                       name, flag, names.text);
}

/* ---- A series is a set of columns with one name and a number each, such as x0, x1 and x2. ---- */

/* Returns the length of the name before its number, or SIZE_MAX if it has none. */
static size_t stem_bytes(const char *name)
{
    size_t end = name ? strlen(name) : 0;
    if (end > 0 && name[end - 1] == ']') end--;
    size_t stem = end;
    while (stem > 0 && isdigit((unsigned char)name[stem - 1])) stem--;
    return stem == end || id_name(name) == NAME_OF_INDEX ? SIZE_MAX : stem;
}

static unsigned long number_of(const struct survey *survey, size_t index)
{
    const char *name = survey->columns[index].name;
    return strtoul(name + stem_bytes(name), NULL, 10);
}

static int compare_numbers(const void *a, const void *b, void *survey)
{
    unsigned long left = number_of(survey, *(const size_t *)a),
                  right = number_of(survey, *(const size_t *)b);
    return (left > right) - (left < right);
}

static bool is_in_series(const struct choice *choice, size_t index, const char *stem, size_t bytes)
{
    const char *name = choice->survey->columns[index].name;
    return !choice->is_taken[index] && stem_bytes(name) == bytes &&
           strncasecmp(name, stem, bytes) == 0;
}

/* Takes a series in the order of its numbers, since a sorted header puts x10 before x2. */
static bool take_series(struct choice *choice, const char *stem, size_t bytes)
{
    struct selection *selection = choice->selection;
    for (size_t i = 0; i < choice->survey->count; i++)
        if (is_in_series(choice, i, stem, bytes)) take(choice, i);
    qsort_r(selection->vector, selection->vector_count, sizeof *selection->vector, compare_numbers,
            &selection->survey);
    for (size_t i = 1; i < selection->vector_count; i++)
        if (compare_numbers(selection->vector + i - 1, selection->vector + i, &selection->survey) ==
            0)
            return source_fail(choice->report, 0,
                               "its header has %s twice; give the vector's columns as --name "
                               "FIRST:LAST",
                               column_label(choice->survey, selection->vector[i]).text);
    return true;
}

/* ---- The vector ---- */

/* --name is a column, the stem of a series, or a list of columns and FIRST:LAST ranges. */
static bool take_named_vector(struct choice *choice, const char *names, char *copy)
{
    const struct survey *survey = choice->survey;
    size_t whole = find(survey, names), stem = strcspn(names, "*");
    if (whole != NO_COLUMN) {
        take(choice, whole);
        return true;
    }
    if (!take_series(choice, names, stem)) return false;
    if (choice->selection->vector_count > 0) return true;
    for (char *name; (name = strsep(&copy, ","));) {
        const char *first_name = strsep(&name, ":"), *last_name = name ? name : first_name;
        size_t first = find(survey, first_name), last = find(survey, last_name);
        if (first == NO_COLUMN) return fail_to_find(choice, "name", first_name);
        if (last == NO_COLUMN) return fail_to_find(choice, "name", last_name);
        while (first <= last) take(choice, first++);
    }
    return true;
}

static bool is_vector_name(const char *name)
{
    return name && (strcasestr(name, "emb") || strcasestr(name, "vec"));
}

/* Returns whether a series of at least two columns of numbers starts at this column. */
static bool starts_series(const struct choice *choice, size_t index, bool *is_seen)
{
    const char *name = choice->survey->columns[index].name;
    size_t bytes = stem_bytes(name), numeric = 0;
    if (bytes == SIZE_MAX || is_seen[index]) return false;
    for (size_t i = index; i < choice->survey->count; i++) {
        if (!is_in_series(choice, i, name, bytes)) continue;
        is_seen[i] = true;
        numeric += kind_at(choice, i) >= CELL_INTEGER;
    }
    return numeric >= 2;
}

static bool may_be_weight(const struct choice *choice, size_t index)
{
    enum id_name name = id_name(choice->survey->columns[index].name);
    enum cell_kind kind = kind_at(choice, index);
    return !choice->is_taken[index] && ((kind >= CELL_INTEGER && name == NAME_OTHER) ||
                                        (kind == CELL_FRACTION && name == NAME_OF_INDEX));
}

/* A number that is missing from the series may be the name that a column beside it has lost. */
static bool check_series(const struct choice *choice, size_t stem)
{
    const struct selection *selection = choice->selection;
    size_t count = selection->vector_count;
    if (count == 0) return true;
    unsigned long first = number_of(choice->survey, selection->vector[0]),
                  last = number_of(choice->survey, selection->vector[count - 1]);
    bool is_whole = last - first + 1 == count && first <= (stem > 0);
    /* A column before number 0 is a data frame's index. */
    for (size_t i = first == 0; i < choice->survey->count; i++)
        if (kind_at(choice, i) == CELL_FRACTION && may_be_weight(choice, i) &&
            (!is_whole || !*choice->survey->columns[i].name))
            return source_fail(choice->report, 0,
                               "%s may or may not belong to the numbered columns; mend the header, "
                               "or give the vector's columns as --name FIRST:LAST",
                               column_label(choice->survey, i).text);
    return true;
}

/* Takes the one column of lists or the one series, if there is any. Of several, only a single one
 * that is named like a vector will do. */
static bool take_evident_vector(struct choice *choice, bool *is_seen)
{
    const struct survey *survey = choice->survey;
    struct name_list all = {0};
    size_t found = 0, named = 0, named_count = 0;
    for (size_t i = 0; i < survey->count; i++) {
        if (choice->is_taken[i] ||
            !(kind_at(choice, i) == CELL_LIST || starts_series(choice, i, is_seen)))
            continue;
        list_column(&all, survey, found = i);
        if (is_vector_name(survey->columns[i].name)) named = i, named_count++;
    }
    if (all.count == 0) return true;
    if (all.count > 1 && named_count != 1)
        return source_fail(choice->report, 0,
                           "a vector may begin in each of the columns %s; pick one with --name",
                           all.text);
    if (all.count > 1) found = named;
    if (kind_at(choice, found) == CELL_LIST) {
        take(choice, found);
        return true;
    }
    /* A data frame whose columns are all numbered has its ids in one of them. */
    const char *name = survey->columns[found].name;
    size_t bytes = stem_bytes(name), id = NO_COLUMN;
    if (choice->selection->id == NO_COLUMN &&
        (kind_at(choice, found) == CELL_TEXT ||
         (found == 0 && kind_at(choice, 0) == CELL_INTEGER && survey->columns->varies &&
          kind_at(choice, 1) == CELL_FRACTION && !choice->request->is_dense &&
          !choice->request->words)))
        choice->is_taken[id = found] = true;
    bool ok = take_series(choice, name, bytes) && check_series(choice, bytes);
    if (id != NO_COLUMN) choice->is_taken[id] = false;
    return ok;
}

/* Returns whether this column at the vector's edge looks like a count or a class, and no weight. */
static bool stands_out(const struct choice *choice, size_t index)
{
    const struct selection *selection = choice->selection;
    size_t fractions = 0;
    for (size_t i = 0; i < selection->vector_count; i++)
        fractions += kind_at(choice, selection->vector[i]) == CELL_FRACTION &&
                     choice->survey->columns[selection->vector[i]].varies;
    return kind_at(choice, index) == CELL_INTEGER && choice->survey->columns[index].varies &&
           choice->survey->rows >= ROWS_TO_JUDGE_BY && fractions + 1 == selection->vector_count &&
           (fractions >= 3 || selection->id == NO_COLUMN);
}

/* Takes every column of numbers that is left. */
static bool take_numbers(struct choice *choice)
{
    const struct selection *selection = choice->selection;
    for (size_t i = 0; i < choice->survey->count; i++)
        if (may_be_weight(choice, i)) take(choice, i);
    if (selection->vector_count == 0 || selection->vector_count == choice->request->dim)
        return true;
    size_t first = selection->vector[0], last = selection->vector[selection->vector_count - 1];
    size_t odd = stands_out(choice, first) ? first : last;
    return !stands_out(choice, odd) ||
           source_fail(choice->report, 0,
                       "%s has only integers, unlike the weights beside it; if it is a weight give "
                       "--dim %zu, if it holds the ids name it with --keys, and otherwise give the "
                       "vector's columns as --name FIRST:LAST",
                       column_label(choice->survey, odd).text, selection->vector_count);
}

/* ---- The ids ---- */

/* Without a telling name, ids are text, or else the integers of the first column. */
static bool may_be_id(const struct choice *choice, size_t index)
{
    const struct survey *survey = choice->survey;
    const struct sampled_column *column = &survey->columns[index];
    enum cell_kind kind = kind_at(choice, index);
    if (choice->is_taken[index]) return false;
    if (kind == CELL_MISSING) return id_name(column->name) == NAME_LIKE_ID;
    if (kind == CELL_FRACTION && id_name(column->name) == NAME_OF_INDEX &&
        !column->cells[CELL_TEXT])
        return index == 0 && choice->selection->vector_count > 0;
    if (kind == CELL_TEXT || id_name(column->name) != NAME_OTHER) return true;
    if (index > 0 && choice->selection->vector_count == 0) return false;
    if (column->cells[CELL_TEXT]) return 2 * column->cells[CELL_FRACTION] <= survey->rows;
    /* Integers beside a few numbers such as 1e3 are ids too, if no weight is written as one. */
    if (column->cells[CELL_INTEGER] > 1 && 2 * column->cells[CELL_INTEGER] >= survey->rows &&
        survey->columns[survey->count - 1].cells[CELL_INTEGER] == 0)
        return true;
    if (kind == CELL_WHOLE)
        return choice->selection->vector_count > 0 ||
               (survey->count > 1 && column->varies &&
                kind_at(choice, survey->count - 1) == CELL_FRACTION);
    return kind == CELL_INTEGER && survey->count > 1;
}

/* Most of its sampled values occur twice or more, as a category's or a date's do. */
static bool repeats(const struct survey *survey, size_t index)
{
    return 2 * survey->columns[index].distinct < survey->rows;
}

/* The columns that may hold the ids. */
struct candidates {
    struct name_list names;
    size_t first, named_count; /* Those that are named like an id are counted. */
};

static void add_candidate(struct candidates *candidates, const struct survey *survey, size_t index)
{
    if (candidates->names.count == 0) candidates->first = index;
    candidates->named_count += id_name(survey->columns[index].name) == NAME_LIKE_ID;
    list_column(&candidates->names, survey, index);
}

/* Filtering, sorting or joining a data frame leaves any integers in its index. So it gives way to a
 * column that is named like an id or has a different text in each row. If it only counts the rows,
 * it gives way to any column. */
static bool gives_way(const struct choice *choice, size_t index)
{
    const struct survey *survey = choice->survey;
    const struct sampled_column *column = &survey->columns[index];
    if (!column->name) return index == 0 && !column->skips && column->first == 0;
    if (id_name(column->name) != NAME_OF_INDEX || kind_at(choice, index) != CELL_INTEGER)
        return false;
    bool gives = !column->skips;
    for (size_t i = 0; !gives && i < survey->count; i++) {
        enum id_name name = id_name(survey->columns[i].name);
        gives = may_be_id(choice, i) &&
                (name == NAME_LIKE_ID ||
                 (name == NAME_OTHER && kind_at(choice, i) == CELL_TEXT && !repeats(survey, i)));
    }
    return gives;
}

static bool guess_id(struct choice *choice)
{
    const struct survey *survey = choice->survey;
    struct candidates all = {.first = NO_COLUMN}, distinct = all;
    size_t index = NO_COLUMN;
    for (size_t i = 0; i < survey->count; i++) {
        if (!may_be_id(choice, i)) continue;
        if (gives_way(choice, i)) {
            choice->is_taken[index = i] = true;
            continue;
        }
        add_candidate(&all, survey, i);
        if (!repeats(survey, i)) add_candidate(&distinct, survey, i);
    }
    /* A column that repeats holds the ids only if they all do. */
    const struct candidates *best = distinct.names.count ? &distinct : &all;
    size_t id = choice->selection->id = best->names.count ? best->first : index;
    if (id == NO_COLUMN) return true;
    choice->is_taken[id] = true;
    return all.names.count == 0 || (best->names.count == 1 && id == all.first) ||
           (best->named_count == 1 && id_name(survey->columns[id].name) == NAME_LIKE_ID) ||
           source_fail(choice->report, 0,
                       "the ids may be in any of the columns %s; pick one with --keys",
                       all.names.text);
}

static bool take_named_id(struct choice *choice)
{
    const struct survey *survey = choice->survey;
    const char *name = choice->request->keys;
    size_t *id = &choice->selection->id;
    struct name_list named = {0};
    if (name && (*id = find(survey, name)) == NO_COLUMN) return fail_to_find(choice, "keys", name);
    for (size_t i = 0; !name && i < survey->count; i++)
        if (id_name(survey->columns[i].name) == NAME_OF_ID) list_column(&named, survey, *id = i);
    if (*id == NO_COLUMN) return true;
    choice->is_taken[*id] = true;
    if (named.count > 1)
        return source_fail(choice->report, 0,
                           "the ids may be in any of the columns %s; pick one with --keys",
                           named.text);
    /* The header's names do not line up with the cells, as when a list lacks its quotes. */
    bool is_shifted =
        !name && *id == 1 && !*survey->columns->name && kind_at(choice, 1) == CELL_FRACTION;
    return !is_shifted ||
           source_fail(choice->report, 0,
                       "%s holds fractions; if the header is a name short add one, or else name "
                       "the ids with --keys",
                       column_label(survey, *id).text);
}

static bool check_list(struct choice *choice)
{
    struct selection *selection = choice->selection;
    const struct survey *survey = choice->survey;
    selection->is_list =
        selection->vector_count == 1 && kind_at(choice, *selection->vector) == CELL_LIST;
    selection->dim = selection->is_list ? survey->columns[*selection->vector].list_length
                                        : selection->vector_count;
    if (!selection->is_list || survey->columns->name || choice->request->name) return true;
    for (size_t i = 0; i < survey->count; i++)
        if (!choice->is_taken[i] && kind_at(choice, i) >= CELL_INTEGER)
            return source_fail(
                choice->report, 0, "%s holds lists and %s numbers; pick the vector with --name",
                column_label(survey, *selection->vector).text, column_label(survey, i).text);
    return true;
}

bool selection_make(struct input *input, struct selection *selection, struct source *report)
{
    const struct input_request *request = input->request;
    size_t count = selection->survey.count;
    struct choice choice = {request, &selection->survey, selection, report,
                            input_allocate(input, 2 * count, sizeof(bool))};
    selection->vector = input_allocate(input, count, sizeof *selection->vector);
    selection->vector_count = 0;
    selection->id = NO_COLUMN;
    bool has_ids = !request->is_dense && !request->words;
    if (!take_named_id(&choice) ||
        !(request->name
              ? take_named_vector(&choice, request->name, input_text(input, "%s", request->name))
              : take_evident_vector(&choice, choice.is_taken + count)) ||
        (has_ids && selection->id == NO_COLUMN && !guess_id(&choice)) ||
        (selection->vector_count == 0 && !request->name && !take_numbers(&choice)))
        return false;
    if (!has_ids) selection->id = NO_COLUMN;
    if (selection->vector_count == 0)
        return source_fail(report, 0, "no column holds numbers or lists of them; %s",
                           input->source
                               ? "if it holds the ids of another file's rows, give it as --words"
                               : "write each vector as a flat list of numbers");
    return check_list(&choice);
}
