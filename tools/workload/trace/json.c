/* Reads a trace in JSON Lines. A column is a member of the objects, and may be absent or null. */
#include "reader.h"
#include "tools/formats/text/json_rows.h"

#include <stdlib.h>
#include <strings.h>

/* Columns that were picked by number, and the only column, are the members of the first object. */
static bool name_streams(struct reader *reader, const struct json_rows *rows)
{
    size_t count = 0;
    char **names = cli_allocate(rows->count + reader->stream_count, sizeof *names);
    for (; count < rows->count; count++) {
        struct text name = rows->members[count].name;
        names[count] = memcpy(cli_allocate(text_bytes(name) + 1, 1), name.start, text_bytes(name));
    }
    /* A member that this object lacks may come later. */
    for (size_t i = 0; i < reader->stream_count; i++) {
        const struct stream *stream = &reader->streams[i];
        const char *name = stream->picked->name ? stream->picked->name : stream->name;
        size_t at = 0;
        while (at < count && strcasecmp(names[at], name) != 0) at++;
        if (*name && at == count && reader->options->columns->count > 0)
            names[count++] = memcpy(cli_allocate(strlen(name) + 1, 1), name, strlen(name));
    }
    bool ok = names_match(reader, (struct names){(const char *const *)names, count});
    while (count > 0) free(names[--count]);
    free(names);
    return ok;
}

/* Most objects list their members in one order. Case is ignored unless there is an exact match. */
static const struct json_member *member_of(const struct json_rows *rows, size_t first,
                                           const struct stream *stream)
{
    const struct json_member *found = NULL;
    size_t length = strlen(stream->name);
    for (size_t i = 0, count = rows->count - first; i < count; i++) {
        const struct json_member *member = &rows->members[first + (stream->index + i) % count];
        if (text_bytes(member->name) != length) continue;
        if (memcmp(member->name.start, stream->name, length) == 0) return member;
        if (strncasecmp(member->name.start, stream->name, length) == 0) found = member;
    }
    return found;
}

static bool add_value(struct reader *reader, struct stream *stream, struct json_rows *rows,
                      struct text value)
{
    /* A number or null is read as a list's item is. */
    if (*value.start != '"') return brackets_add(reader, stream, value);
    return json_rows_decode(rows, &value)
               ? lists_add_cell(reader, stream, value)
               : place_fail(reader->place, "the string in %s has a bad escape; mend it",
                            stream_label(stream).text);
}

/* Returns whether the stream's name goes on into this list, as past.id does into past. */
static bool leads_into(const struct stream *stream, const struct json_member *member)
{
    size_t length = text_bytes(member->name);
    return *member->value.start == '[' && length > 0 && strlen(stream->name) > length &&
           stream->name[length] == '.' &&
           strncasecmp(member->name.start, stream->name, length) == 0;
}

/* Adds the stream's ids from the members that begin at first. Each list that is entered has a
 * longer name than the last, which bounds the depth. */
static bool add_member(struct reader *reader, struct stream *stream, struct json_rows *rows,
                       size_t first, bool *is_found)
{
    const struct json_member *member = member_of(rows, first, stream);
    *is_found |= member != NULL;
    if (member) return add_value(reader, stream, rows, member->value);
    size_t count = rows->count, used_bytes = rows->used_bytes;
    while (first < count && !leads_into(stream, &rows->members[first])) first++;
    if (first == count) return true;
    struct json_member list = rows->members[first];
    while (json_rows_enter(rows, &list)) {
        if (!add_member(reader, stream, rows, count, is_found)) return false;
        rows->count = count;
        rows->used_bytes = used_bytes;
    }
    return text_bytes(list.value) == 0 ||
           place_fail(reader->place, "%s needs a list of objects, but '%.*s' has '%.*s'",
                      stream_label(stream).text, SHOWN(list.name), SHOWN(list.value));
}

static bool read_objects(struct reader *reader, struct source *source, struct json_rows *rows,
                         bool *is_found)
{
    struct example first = {0};
    while (json_rows_next(rows, source)) {
        reader->place.number = rows->line;
        if (!first.place.number && rows->count > 0) {
            for (size_t i = 0, at = 0; i < rows->count && at < sizeof first.text; i++)
                at += (size_t)snprintf(first.text + at, sizeof first.text - at, "%s%.*s",
                                       i ? ", " : "", SHOWN(rows->members[i].name));
            first.place = reader->place;
            if (!name_streams(reader, rows)) return false;
        }
        for (size_t i = 0; i < reader->stream_count; i++)
            if (!add_member(reader, &reader->streams[i], rows, 0, &is_found[i])) return false;
    }
    for (size_t i = 0; !source->failed && first.place.number && i < reader->stream_count; i++)
        if (!is_found[i])
            return source_fail(source, 0, "no column is named '%s' (its first object has: %s); %s",
                               reader->streams[i].name, first.text,
                               names_remedy(&reader->streams[i]));
    return !source->failed;
}

/* A comment or a title above the objects gets an error that names it. */
bool json_recognise(const struct source *source)
{
    struct source preview = source_preview(source);
    size_t length;
    for (int i = 0; i < 2 && source_take_line(&preview, &length); i++)
        if (json_rows_detect(&preview)) return true;
    return json_rows_detect(source);
}

bool json_read(struct reader *reader, struct source *source)
{
    struct json_rows *rows = cli_allocate(1, sizeof *rows);
    bool *is_found = cli_allocate(reader->stream_count, sizeof *is_found);
    bool ok = read_objects(reader, source, rows, is_found);
    free(is_found);
    free(rows);
    return ok;
}
