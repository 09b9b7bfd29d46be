/* This file only finds where each value begins and ends. Jansson decodes the strings, but cannot
 * read the rest: it refuses the NaN that Python writes, and ids from 2^63 up. */
#include "json_rows.h"

enum { MAX_DEPTH = 4 };

static bool is_json_space(char byte)
{
    return byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t';
}

static const char *skip_spaces(const char *at, const char *end)
{
    while (at < end && is_json_space(*at)) at++;
    return at;
}

/* Returns the end of the value that starts here, or NULL if it does not end before end. */
static const char *skip_value(const char *at, const char *end)
{
    static const bool matters[256] = {['"'] = 1, ['['] = 1, [']'] = 1, ['{'] = 1, ['}'] = 1};
    if (at < end && !matters[(unsigned char)*at]) {
        while (at < end && !is_json_space(*at) && *at != ',' && !matters[(unsigned char)*at]) at++;
        return at;
    }
    for (ptrdiff_t depth = 0; at < end; at++) {
        if (!matters[(unsigned char)*at]) continue;
        if (*at != '"')
            depth += *at == '[' || *at == '{' ? 1 : -1;
        else
            for (at++; at < end && *at != '"';) at += *at == '\\' && at + 1 < end ? 2 : 1;
        if (at == end) break;
        if (depth <= 0) return depth == 0 ? at + 1 : NULL;
    }
    return NULL;
}

static bool keep(struct json_rows *rows, const char *bytes, size_t count)
{
    if (count > sizeof rows->decoded - rows->used_bytes) return false;
    memcpy(rows->decoded + rows->used_bytes, bytes, count);
    rows->used_bytes += count;
    return true;
}

bool json_rows_decode(struct json_rows *rows, struct text *value)
{
    if (value->start == value->end || *value->start != '"') return true;
    if (!memchr(value->start, '\\', text_bytes(*value))) {
        *value = (struct text){value->start + 1, value->end - 1};
        return true;
    }
    json_t *json =
        json_loadb(value->start, text_bytes(*value), JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    const char *start = rows->decoded + rows->used_bytes;
    bool ok = json && keep(rows, json_string_value(json), json_string_length(json));
    json_decref(json);
    if (ok) *value = (struct text){start, rows->decoded + rows->used_bytes};
    return ok;
}

static bool add_members(struct json_rows *rows, struct text object, struct text path, int depth)
{
    const char *end = object.end - 1, *at = skip_spaces(object.start + 1, end);
    if (*end != '}') return false;
    while (at < end) {
        struct text name = {at, skip_value(at, end)};
        if (*at != '"' || !name.end || *(at = skip_spaces(name.end, end)) != ':') return false;
        at = skip_spaces(at + 1, end);
        struct text value = {at, skip_value(at, end)};
        if (!value.end || value.end == at || !json_rows_decode(rows, &name)) return false;
        at = skip_spaces(value.end, end);
        if (at < end && *at != ',') return false;
        if (at < end) at = skip_spaces(at + 1, end);

        if (depth > 0) {
            const char *start = rows->decoded + rows->used_bytes;
            if (!keep(rows, path.start, text_bytes(path)) || !keep(rows, ".", 1) ||
                !keep(rows, name.start, text_bytes(name)))
                return false;
            name = (struct text){start, rows->decoded + rows->used_bytes};
        }
        if (*value.start == '{' && depth < MAX_DEPTH) {
            if (!add_members(rows, value, name, depth + 1)) return false;
        } else {
            if (rows->count == JSON_MAX_MEMBERS) return false;
            rows->members[rows->count++] = (struct json_member){name, value};
        }
    }
    return true;
}

bool json_rows_enter(struct json_rows *rows, struct json_member *list)
{
    struct text *rest = &list->value;
    while (rest->start < rest->end) {
        if (rest->end - rest->start >= 4 && memcmp(rest->start, "null", 4) == 0)
            rest->start += 4;
        else if (is_json_space(*rest->start) || strchr("[],", *rest->start))
            rest->start++;
        else
            break;
    }
    if (rest->start == rest->end || *rest->start != '{') return false;
    struct text object = {rest->start, skip_value(rest->start, rest->end)};
    if (!object.end || !add_members(rows, object, list->name, 1)) return false;
    rest->start = object.end;
    return true;
}

/* Consumes what stands between two objects. Returns whether another follows. */
static bool skip_to_object(struct json_rows *rows, struct source *source)
{
    for (; source_peek(source, 1); source->next++) {
        char byte = *source->next;
        if (byte == '{') return true;
        source->line += byte == '\n';
        if (byte == (rows->in_array ? ']' : '['))
            rows->in_array = !rows->in_array;
        else if (!is_json_space(byte) && byte != ',')
            return source_fail(
                source, source->line + 1,
                "it is not a JSON object such as {\"id\": \"a\", ...}; mend or remove it");
    }
    return rows->in_array &&
           source_fail(source, 0, "its array is not closed, so it is cut short; copy it again");
}

bool json_rows_next(struct json_rows *rows, struct source *source)
{
    if (!skip_to_object(rows, source)) return false;
    rows->line = source->line + 1;
    rows->count = rows->used_bytes = 0;
    source_peek(source, MAX_LINE_BYTES);
    size_t available = (size_t)(source->end - source->next);
    const char *end = source->next + (available < MAX_LINE_BYTES ? available : MAX_LINE_BYTES);
    struct text object = {source->next, skip_value(source->next, end)};
    if (!object.end)
        return source_fail(source, rows->line,
                           "the object is not closed within 1 MiB; mend it, or if the file is cut "
                           "short copy it again");
    if (!add_members(rows, object, (struct text){0}, 0))
        return source_fail(source, rows->line, "the object is not valid JSON; mend or remove it");
    for (const char *at = object.start; (at = memchr(at, '\n', (size_t)(object.end - at))); at++)
        source->line++;
    source->next += text_bytes(object);
    return !source->failed;
}

bool json_rows_detect(const struct source *source)
{
    const char *end = source->end, *at = skip_spaces(source->next, end);
    if (at < end && *at == '[') at = skip_spaces(at + 1, end);
    if (at == end || *at != '{') return false;
    at = skip_spaces(at + 1, end);
    if (at == end || *at != '"' || !(at = skip_value(at, end))) return false;
    at = skip_spaces(at, end);
    return at < end && *at == ':';
}
