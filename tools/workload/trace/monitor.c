/* Reads the keys that were looked up from the output of Redis's MONITOR, whose lines are like
 *
 *     1700000000.107412 [0 127.0.0.1:60866] "MGET" "items:1" "items:2"
 *
 * A column is a prefix of keys, such as items. */
#include "reader.h"

#include <ctype.h>
#include <stdlib.h>
#include <strings.h>

/* Which arguments of a command name rows. */
enum keys { KEYS_NONE, KEYS_FIRST, KEYS_ALL, KEYS_ALL_BUT_LAST, KEYS_FIELDS };

static enum keys keys_of(struct text command)
{
    static const struct {
        const char *name;
        enum keys keys;
    } reads[] = {{"GET", KEYS_FIRST},
                 {"MGET", KEYS_ALL},
                 {"GETEX", KEYS_FIRST},
                 {"GETRANGE", KEYS_FIRST},
                 {"HGET", KEYS_FIELDS},
                 {"HMGET", KEYS_FIELDS},
                 {"HGETALL", KEYS_FIRST},
                 {"HVALS", KEYS_FIRST},
                 {"LRANGE", KEYS_FIRST},
                 {"JSON.GET", KEYS_FIRST},
                 {"JSON.MGET", KEYS_ALL_BUT_LAST}};
    for (size_t i = 0; i < COUNT_OF(reads); i++)
        if (strlen(reads[i].name) == text_bytes(command) &&
            strncasecmp(reads[i].name, command.start, text_bytes(command)) == 0)
            return reads[i].keys;
    return KEYS_NONE;
}

/* Removes the time and the client from a line. Returns false if it does not begin with them. */
static bool skip_to_command(struct text *line)
{
    const char *at = line->start + (line->start < line->end && *line->start == '+');
    const char *time = at;
    while (at < line->end && (isdigit((unsigned char)*at) || *at == '.')) at++;
    if (at - time < 3 || line->end - at < 2 || memcmp(at, " [", 2) != 0) return false;
    at = memmem(at, (size_t)(line->end - at), "] \"", 3);
    if (at) line->start = at + 2;
    return at != NULL;
}

/* Removes the next argument from the line, and appends its bytes to *end. */
static bool take_argument(struct text *line, char **end)
{
    const char *at = line->start;
    if (at == line->end || *at++ != '"') return false;
    for (; at < line->end && *at != '"'; at++) {
        char byte = *at;
        if (byte == '\\' && line->end - at > 3 && at[1] == 'x') {
            byte = (char)strtol((char[]){at[2], at[3], '\0'}, NULL, 16);
            at += 3;
        } else if (byte == '\\' && line->end - at > 1) {
            const char *escapes = "n\nr\rt\ta\ab\b", *escape = strchr(escapes, byte = *++at);
            if (escape && isalpha((unsigned char)byte)) byte = escape[1];
        }
        *(*end)++ = byte;
    }
    if (at == line->end) return false;
    *line = text_trim((struct text){at + 1, line->end});
    return true;
}

/* Redis compares keys byte by byte, so without columns items:007 and items:7 differ. */
static bool add_key(struct reader *reader, struct text key)
{
    if (!reader->first_key.place.number) reader->first_key = example_of(reader, key);
    if (reader->options->columns->count == 0) return ids_add_text(reader, reader->streams, key);
    for (struct stream *at = reader->streams; at < reader->streams + reader->stream_count; at++) {
        size_t length = strlen(at->name);
        length -= length > 0 && at->name[length - 1] == ':';
        if (text_bytes(key) > length && key.start[length] == ':' &&
            memcmp(key.start, at->name, length) == 0 &&
            !ids_add_text(reader, at, (struct text){key.start + length + 1, key.end}))
            return false;
    }
    return true;
}

/* A field of a hash is the id KEY:FIELD. */
static bool add_keys(struct reader *reader, struct text line, enum keys keys, char *buffer)
{
    char *start = buffer;
    if (keys == KEYS_FIELDS && take_argument(&line, &start)) *start++ = ':';
    for (char *end = start; take_argument(&line, &end); end = start) {
        if (keys == KEYS_ALL_BUT_LAST && text_bytes(line) == 0) break;
        if (!add_key(reader, (struct text){buffer, end})) return false;
        if (keys == KEYS_FIRST) return true;
    }
    return text_bytes(line) == 0 ||
           place_fail(reader->place, "its command is cut short; remove the line");
}

bool monitor_recognise(const struct source *source)
{
    struct source preview = source_preview(source);
    size_t length;
    const char *start;
    for (int i = 0; i < 8 && (start = source_take_line(&preview, &length)); i++)
        if (skip_to_command(&(struct text){start, start + length})) return true;
    return false;
}

/* Takes the next line. A command that stores rows may be past the limit for a line, and is then
 * taken as an empty one. */
static const char *take_line(struct source *source, char *buffer, size_t *length_out)
{
    char *end = buffer;
    if (!source_peek(source, MAX_LINE_BYTES + 1) || memchr(source->next, '\n', MAX_LINE_BYTES + 1))
        return source_take_line(source, length_out);
    struct text line = {source->next, source->next + MAX_LINE_BYTES};
    if (memchr(line.start, '\r', MAX_LINE_BYTES) || !skip_to_command(&line) ||
        !take_argument(&line, &end) || keys_of((struct text){buffer, end}) != KEYS_NONE)
        return source_take_line(source, length_out);
    while (source_peek(source, 1) && *source->next != '\n') source->next++;
    return source_take_line(source, length_out);
}

static bool read_lines(struct reader *reader, struct source *source, char *buffer)
{
    uint64_t others = 0, commands = 0;
    struct example first_other = {0};
    size_t length;
    for (const char *start; (start = take_line(source, buffer, &length));) {
        struct text line = text_trim((struct text){start, start + length});
        char *end = buffer;
        reader->place.number = source->line;
        if (!skip_to_command(&line) || !take_argument(&line, &end)) {
            /* redis-cli prints OK when it starts, and an error when the server goes away. */
            if (commands == 0 || text_bytes(line) == 0 || text_is(line, "OK") ||
                text_is(line, "+OK") ||
                (text_bytes(line) > 6 && memcmp(line.start, "Error:", 6) == 0))
                continue;
            return place_fail(reader->place, "'%.*s' is no line of Redis's MONITOR; remove it",
                              SHOWN(line));
        }
        commands++;
        enum keys keys = keys_of((struct text){buffer, end});
        if (keys == KEYS_NONE && others++ == 0)
            first_other = example_of(reader, (struct text){buffer, end});
        if (keys != KEYS_NONE && !add_keys(reader, line, keys, buffer)) return false;
    }
    if (others > 0 && !source->failed)
        place_note(first_other.place,
                   "%s of the %s commands in this log of MONITOR look up no row, such as %s, and "
                   "are left out",
                   cli_count(others).text, cli_count(commands).text, first_other.text);
    return !source->failed;
}

bool monitor_read(struct reader *reader, struct source *source)
{
    for (size_t i = 0; i < reader->options->columns->count; i++) {
        struct stream *stream = &reader->streams[i];
        if (!stream->picked->name)
            return source_fail(
                source, 0,
                "it is a log of Redis's MONITOR, which has no numbered columns; leave out "
                "--columns, or name the prefixes of keys, such as items for items:7");
        snprintf(stream->name, sizeof stream->name, "%s", stream->picked->name);
    }
    char *buffer = cli_allocate(MAX_LINE_BYTES + 1, 1);
    bool ok = read_lines(reader, source, buffer);
    free(buffer);
    return ok;
}

bool monitor_finish(const struct reader *reader)
{
    const struct example *key = &reader->first_key;
    for (size_t i = 0; key->place.number && i < reader->options->columns->count; i++)
        if (reader->streams[i].ids == 0)
            return place_fail(key->place,
                              "no key that is looked up has the prefix '%s'; name what comes "
                              "before the last colon in keys such as '%s'",
                              reader->streams[i].name, key->text);
    return true;
}
