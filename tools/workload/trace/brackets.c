/* Reads lists that are printed in brackets: [1, 2], [1 2], ['a', 'b'], {1,2}, array([1, 2]) and the
 * like. Lists within a list are flattened. */
#include "number.h"
#include "pieces.h"
#include "reader.h"

#include <ctype.h>

static bool is_quote(char byte)
{
    return byte == '"' || byte == '\'';
}

static bool is_delimiter(char byte)
{
    return byte == ',' || byte == '[' || byte == ']' || byte == '(' || byte == ')' || byte == '{' ||
           byte == '}';
}

/* Returns the closing quote of the string that starts here, or NULL if none starts here. */
static const char *end_of_string(const char *at, const char *end)
{
    if (!is_quote(*at)) return NULL;
    const char *last = at + 1;
    while (last < end && *last != *at) last += *last == '\\' && last + 1 < end ? 2 : 1;
    return last < end ? last : NULL;
}

/* R and Python print these in place of brackets with nothing in them. */
static bool is_empty_list(struct text cell)
{
    return text_is(cell, "integer(0)") || text_is(cell, "numeric(0)") ||
           text_is(cell, "character(0)") || text_is(cell, "set()");
}

bool brackets_enclose(struct text cell)
{
    static const char *const makers[] = {"array", "tensor",       "c",
                                         "List",  "WrappedArray", "ArraySeq"};
    if (text_bytes(cell) < 2 || !strchr("])}", cell.end[-1])) return false;
    if (is_empty_list(cell)) return true;
    const char *open = cell.start;
    while (isalpha((unsigned char)*open)) open++;
    bool is_list = open == cell.start &&
                   (*open == '[' || (strchr("({", *open) && (!isalpha((unsigned char)open[1]) ||
                                                             memchr(open, ',', text_bytes(cell)))));
    for (size_t i = 0; !is_list && *open == '(' && i < COUNT_OF(makers); i++)
        is_list = text_is((struct text){cell.start, open}, makers[i]);
    /* The first bracket must close at the end, unlike in "(500) Days of Summer (2009)". */
    for (int depth = 0; is_list && open < cell.end; open++) {
        const char *last =
            depth > 0 && !isalnum((unsigned char)open[-1]) ? end_of_string(open, cell.end) : NULL;
        if (last) open = last;
        if (is_delimiter(*open) && *open != ',') depth += strchr("[({", *open) ? 1 : -1;
        if (depth == 0) return open + 1 == cell.end;
    }
    return false;
}

/* string includes its quotes. JSON's escapes are decoded, so that an id is the same in a list as
 * alone. */
static bool add_string(struct reader *reader, struct stream *stream, struct text string)
{
    json_t *json = memchr(string.start, '\\', text_bytes(string))
                       ? json_loadb(string.start, text_bytes(string), JSON_DECODE_ANY, NULL)
                       : NULL;
    bool was_untyped = reader->is_untyped;
    reader->is_untyped = false;
    bool ok = ids_add_text(reader, stream,
                           json ? text_of(json_string_value(json))
                                : (struct text){string.start + 1, string.end - 1});
    reader->is_untyped = was_untyped;
    json_decref(json);
    return ok;
}

/* Adds what stands between two delimiters: one item, or NumPy's items with spaces between them. */
static bool add_bare(struct reader *reader, struct stream *stream, struct text bare)
{
    struct pieces pieces = pieces_of(bare);
    char separator = ',';
    if (pieces.looks_like_list) separator = pieces.separator;
    if (memmem(bare.start, text_bytes(bare), "...", 3))
        return place_fail(
            reader->place,
            "the list in %s has '...', so it was shortened when it was printed; save the lists "
            "with tolist(), or as Parquet",
            stream_label(stream).text);
    for (struct text item; pieces_next(&bare, separator, &item);) {
        char joint = '\0';
        uint64_t value;
        if (pieces_count_runs(item, &joint) == 2 && joint == '.' && !number_parse(item, &value) &&
            !number_is_rounded(item))
            return place_fail(reader->place,
                              "%s holds %.*s, which is a fraction and no id; pick another column",
                              stream_label(stream).text, SHOWN(item));
        if (!ids_is_missing(item) && !ids_add_text(reader, stream, item)) return false;
    }
    return true;
}

bool brackets_add(struct reader *reader, struct stream *stream, struct text list)
{
    if (is_empty_list(list)) return true;
    bool ok = true, has_objects = false;
    for (const char *at = list.start, *next; ok && at < list.end; at = next) {
        next = at + 1;
        has_objects |= *at == '{';
        if (is_delimiter(*at) || isspace((unsigned char)*at)) continue;
        if (*at == ':' && has_objects)
            return place_fail(
                reader->place,
                "%s has '%.*s', which holds objects; give the ids a column of their own, or in "
                "JSON Lines pick their member, as in past.id",
                stream_label(stream).text, SHOWN(list));
        if (end_of_string(at, list.end)) {
            next = end_of_string(at, list.end) + 1;
            ok = add_string(reader, stream, (struct text){at, next});
            continue;
        }
        while (next < list.end && !is_delimiter(*next) && !(has_objects && *next == ':')) next++;
        struct text bare = {at, next};
        /* Neither the name in np.int64(7) nor the dtype=int32 after an array is an item. */
        bool is_maker = next < list.end && *next == '(' && next[-1] != ' ';
        bool is_argument = list.end[-1] == ')' && memchr(at, '=', text_bytes(bare));
        if (is_argument) break;
        ok = is_maker || add_bare(reader, stream, bare);
    }
    return ok;
}
