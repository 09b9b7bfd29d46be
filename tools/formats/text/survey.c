/* Classifies cells, columns and the names of columns. */
#include "survey.h"

#include <math.h>
#include <string.h>
#include <strings.h>

static bool is_among(struct text text, const char *const *words)
{
    for (; *words; words++)
        if (strlen(*words) == text_bytes(text) &&
            strncasecmp(text.start, *words, text_bytes(text)) == 0)
            return true;
    return false;
}

#define IS_AMONG(text, ...) is_among(text, (const char *const[]){__VA_ARGS__, NULL})

bool cell_to_number(struct text cell, bool has_decimal_comma, enum value_type type,
                    double *number_out)
{
    char copy[64];
    cell = text_trim(cell);
    const char *comma = has_decimal_comma ? memchr(cell.start, ',', text_bytes(cell)) : NULL;
    if (comma && text_bytes(cell) <= sizeof copy) {
        memcpy(copy, cell.start, text_bytes(cell));
        copy[comma - cell.start] = '.';
        cell = (struct text){copy, copy + text_bytes(cell)};
    }
    return text_to_number(cell, type, number_out);
}

/* A spreadsheet may show -0.5 as (0.5), as 0.5- or with a typographic minus. Such a cell cannot be
 * read, but it must not pass for an id or a column's name. */
static bool is_styled_negative(struct text cell, bool has_decimal_comma)
{
    double number;
    if (text_bytes(cell) < 4 ||
        !memchr(cell.start, has_decimal_comma ? ',' : '.', text_bytes(cell)))
        return false;
    if (memcmp(cell.start, "\u2212", 3) == 0)
        cell.start += 3;
    else if (*cell.start == '(' && cell.end[-1] == ')')
        cell = (struct text){cell.start + 1, cell.end - 1};
    else
        cell.end -= cell.end[-1] == '-';
    return cell_to_number(cell, has_decimal_comma, VALUE_FLOAT64, &number);
}

enum cell_kind cell_kind(struct text cell, bool has_decimal_comma)
{
    double number;
    cell = text_trim(cell);
    if (IS_AMONG(cell, "", "NA", "N/A", "#N/A", "null", "None", "\\N")) return CELL_MISSING;
    if (!cell_to_number(cell, has_decimal_comma, VALUE_FLOAT64, &number)) {
        if (is_styled_negative(cell, has_decimal_comma)) return CELL_FRACTION;
        return text_to_list(cell, (struct matrix){0}, 0, 0) ? CELL_LIST : CELL_TEXT;
    }
    /* strtod reads hex too, but only ids are written so. */
    if (memchr(cell.start, 'x', text_bytes(cell))) return CELL_TEXT;
    const char *at = cell.start + (*cell.start == '-' || *cell.start == '+');
    while (at < cell.end && *at >= '0' && *at <= '9') at++;
    if (at == cell.end) return CELL_INTEGER;
    return number == floor(number) && isfinite(number) ? CELL_WHOLE : CELL_FRACTION;
}

static void mark_value(struct sampled_column *column, struct text cell)
{
    int64_t offsets[] = {0, (int64_t)text_bytes(cell)}, hash = 0;
    embtier_keys_of_ids(EMBTIER_KEY_TEXT, cell.start, offsets, 1, &hash);
    uint64_t *word = &column->hashes[(uint64_t)hash / 64 % COUNT_OF(column->hashes)],
             bit = UINT64_C(1) << (uint64_t)hash % 64;
    column->distinct += !(*word & bit);
    *word |= bit;
}

static bool has_only(struct text cell, const char *bytes)
{
    while (cell.start < cell.end && strchr(bytes, *cell.start)) cell.start++;
    return cell.start == cell.end;
}

void survey_add(struct survey *survey, size_t index, struct text cell)
{
    struct sampled_column *column = &survey->columns[index];
    enum cell_kind kind = cell_kind(cell, survey->has_decimal_comma);
    /* Integers without brackets that begin a row, as in 17|42, are an id of several parts. */
    if (kind == CELL_LIST && index == 0 && survey->count > 1 && has_only(cell, "0123456789 ,;|"))
        kind = CELL_TEXT;
    column->cells[kind]++;
    mark_value(column, cell);
    if (kind == CELL_LIST) {
        /* This is Boyer and Moore's majority vote. */
        size_t length = text_to_list(cell, (struct matrix){0}, 0, 0);
        if (column->list_votes == 0) column->list_length = length;
        if (length == column->list_length)
            column->list_votes++;
        else
            column->list_votes--;
    }
    struct text tail = {cell.end, cell.end};
    while (kind == CELL_TEXT && tail.start > cell.start && !strchr(" ,;|:", tail.start[-1]))
        tail.start--;
    column->ending_in_weight += tail.start > cell.start && cell_kind(tail, false) > CELL_INTEGER;
    double number = NAN;
    cell_to_number(cell, survey->has_decimal_comma, VALUE_FLOAT64, &number);
    if (survey->rows == 0) column->first = number;
    column->varies |= number != column->first;
    column->skips |= kind != CELL_INTEGER || number != column->first + (double)survey->rows;
}

enum cell_kind column_kind(const struct sampled_column *column)
{
    const size_t *cells = column->cells;
    size_t numbers = cells[CELL_INTEGER] + cells[CELL_WHOLE] + cells[CELL_FRACTION];
    size_t filled = numbers + cells[CELL_TEXT] + cells[CELL_LIST];
    if (filled == 0) return CELL_MISSING;
    if (2 * cells[CELL_LIST] >= filled && cells[CELL_LIST] > numbers) return CELL_LIST;
    if (2 * numbers < filled && 5 * cells[CELL_FRACTION] < filled) return CELL_TEXT;
    return cells[CELL_FRACTION] ? CELL_FRACTION : cells[CELL_WHOLE] ? CELL_WHOLE : CELL_INTEGER;
}

enum id_name id_name(const char *name)
{
    if (!name) return NAME_OTHER;
    struct text text = {name, name + strlen(name)};
    if (IS_AMONG(text, "id", "ids", "_id", "key", "keys")) return NAME_OF_ID;
    if (IS_AMONG(text, "", "index", "level_0", "__index_level_0__") ||
        strncmp(name, "Unnamed: ", 9) == 0)
        return NAME_OF_INDEX;
    size_t length = text_bytes(text);
    if (IS_AMONG(text, "word", "words", "token", "tokens", "term", "sku", "uuid", "uid", "item",
                 "user", "node", "entity", "userid", "itemid") ||
        (length > 3 &&
         IS_AMONG(((struct text){text.end - 3, text.end}), "_id", " id", "-id", ".id")) ||
        (length > 4 && strcasecmp(text.end - 4, "_key") == 0) ||
        (length > 2 && (strcmp(text.end - 2, "Id") == 0 || strcmp(text.end - 2, "ID") == 0)))
        return NAME_LIKE_ID;
    return IS_AMONG(text, "name", "label", "title", "text", "description", "class", "count",
                    "frequency", "freq")
               ? NAME_OF_LABEL
               : NAME_OTHER;
}
