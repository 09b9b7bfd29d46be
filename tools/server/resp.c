/* The Redis protocol, versions 2 and 3: reading requests and writing replies. */
#include "resp.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* ---- Words ---- */

bool word_is(struct word word, const char *name)
{
    return word.bytes == strlen(name) && strncasecmp(word.text, name, word.bytes) == 0;
}

bool word_integer(struct word word, int64_t *value_out)
{
    const char *at = word.text, *end = at + word.bytes;
    bool negative = at < end && *at == '-';
    at += negative;
    while (end - at > 1 && *at == '0') at++;
    /* Nineteen digits cannot overflow a uint64. */
    if (at == end || end - at > 19) return false;
    uint64_t value = 0;
    for (; at < end; at++) {
        unsigned digit = (unsigned char)*at - (unsigned)'0';
        if (digit > 9) return false;
        value = value * 10 + digit;
    }
    *value_out = (int64_t)(negative ? -value : value);
    return value <= (uint64_t)INT64_MAX + negative;
}

bool word_real(struct word word, double *value_out)
{
    char text[64] = "", *end;
    if (word.bytes == 0 || word.bytes >= sizeof text) return false;
    *value_out = strtod(memcpy(text, word.text, word.bytes), &end);
    return end == text + word.bytes;
}

/* ---- Requests ---- */

__attribute__((format(printf, 2, 3))) static enum parse_result refuse(struct parser *parser,
                                                                      const char *format, ...)
{
    static const char prefix[] = "ERR Protocol error: ";
    va_list arguments;
    va_start(arguments, format);
    memcpy(parser->error, prefix, sizeof prefix);
    vsnprintf(parser->error + strlen(prefix), sizeof parser->error - strlen(prefix), format,
              arguments);
    va_end(arguments);
    return PARSE_BAD;
}

static bool add_word(struct parser *parser, size_t offset, size_t bytes)
{
    struct span *span = (struct span *)buffer_reserve(&parser->spans, sizeof *span);
    if (!span) return false;
    *span = (struct span){(uint32_t)offset, (uint32_t)bytes};
    parser->spans.end += sizeof *span;
    parser->count++;
    return true;
}

/* Parses an inline command: one line of words separated by spaces. */
static enum parse_result parse_inline(struct parser *parser, const char *text, size_t bytes)
{
    size_t limit = bytes < RESP_MAX_INLINE_BYTES ? bytes : RESP_MAX_INLINE_BYTES;
    const char *end = memchr(text + parser->position, '\n', limit - parser->position);
    parser->position = end ? (size_t)(end + 1 - text) : limit;
    if (!end)
        return limit < RESP_MAX_INLINE_BYTES ? PARSE_MORE
                                             : refuse(parser, "too big inline request");
    for (const char *at = text; at < end; at++) {
        const char *word = at;
        while (!isspace((unsigned char)*at)) at++;
        if (memchr(word, '"', (size_t)(at - word)) || memchr(word, '\'', (size_t)(at - word)))
            return refuse(parser, "an inline request takes no quotes here; use a Redis client");
        if (at > word && !add_word(parser, (size_t)(word - text), (size_t)(at - word)))
            return refuse(parser, "out of memory");
    }
    return PARSE_DONE;
}

/* Parses a length line such as "$12", and advances *at past it. */
static inline enum parse_result parse_length(const char **at, const char *end, int64_t *length_out)
{
    enum { MAX_DIGITS = 18 };
    const char *next = *at + 1;
    bool negative = next < end && *next == '-';
    const char *digits = next += negative;
    int64_t length = 0;
    for (; next < end && *next >= '0' && *next <= '9'; next++) {
        if (next - digits == MAX_DIGITS) return PARSE_BAD;
        length = length * 10 + (*next - '0');
    }
    if (end - next < 2) return PARSE_MORE;
    if (next == digits || memcmp(next, "\r\n", 2) != 0) return PARSE_BAD;
    *length_out = negative ? -length : length;
    *at = next + 2;
    return PARSE_DONE;
}

static enum parse_result parse_array(struct parser *parser, const char *text, size_t bytes,
                                     size_t max_bytes)
{
    const char *at = text + parser->position, *end = text + bytes;
    int64_t length = 0;
    enum parse_result result;
    if (parser->position == 0) {
        result = parse_length(&at, end, &length);
        if (result == PARSE_MORE) return result;
        if (result == PARSE_BAD) return refuse(parser, "invalid multibulk length");
        if (length > RESP_MAX_ARGUMENTS)
            return refuse(parser, "invalid multibulk length: the limit is %d arguments; split it",
                          RESP_MAX_ARGUMENTS);
        parser->wanted = length < 0 ? 0 : (size_t)length;
    }
    for (;; at += length + 2) {
        parser->position = (size_t)(at - text);
        if (parser->count == parser->wanted) return PARSE_DONE;
        if (at == end) return PARSE_MORE;
        if (*at != '$') return refuse(parser, "expected '$', got '%c'", *at ? *at : ' ');
        result = parse_length(&at, end, &length);
        if (result == PARSE_MORE) return result;
        if (result == PARSE_BAD || length < 0) return refuse(parser, "invalid bulk length");
        size_t offset = (size_t)(at - text), total = offset + (size_t)length + 2;
        if (total > max_bytes)
            return refuse(
                parser,
                "invalid bulk length: the request has %zu bytes or more, but the limit is "
                "%zu; split it, or raise --max-request",
                total, max_bytes);
        if (total > bytes) return PARSE_MORE;
        if (memcmp(at + length, "\r\n", 2) != 0)
            return refuse(parser, "an argument is longer than its bulk length");
        if (!add_word(parser, offset, (size_t)length)) return refuse(parser, "out of memory");
    }
}

enum parse_result resp_parse(struct parser *parser, const char *text, size_t bytes,
                             size_t max_bytes)
{
    if (parser->error[0]) return PARSE_BAD;
    if (parser->done) return PARSE_DONE;
    if (bytes == 0) return PARSE_MORE;
    enum parse_result result = *text == '*' ? parse_array(parser, text, bytes, max_bytes)
                                            : parse_inline(parser, text, bytes);
    parser->done = result == PARSE_DONE;
    return result;
}

void resp_parser_reset(struct parser *parser)
{
    enum { KEPT_BYTES = 16384 };
    if (parser->spans.capacity > KEPT_BYTES) buffer_free(&parser->spans);
    parser->position = parser->count = parser->wanted = parser->spans.end = 0;
    parser->done = false;
}

/* ---- Replies ---- */

void resp_number(struct buffer *reply, char type, int64_t number)
{
    char line[24], *end = line + sizeof line, *at = end;
    *--at = '\n';
    *--at = '\r';
    uint64_t left = number < 0 ? -(uint64_t)number : (uint64_t)number;
    do *--at = (char)('0' + left % 10);
    while (left /= 10);
    if (number < 0) *--at = '-';
    *--at = type;
    buffer_add(reply, at, (size_t)(end - at));
}

static void add_line(struct buffer *reply, char type, const char *text)
{
    size_t bytes = strlen(text);
    char *line = buffer_reserve(reply, bytes + 3);
    if (!line) return;
    *line++ = type;
    for (; *text; text++) *line++ = iscntrl((unsigned char)*text) ? ' ' : *text;
    *line++ = '\r';
    *line = '\n';
    reply->end += bytes + 3;
}

void resp_status(struct buffer *reply, const char *text)
{
    add_line(reply, '+', text);
}

void resp_error(struct buffer *reply, const char *message)
{
    add_line(reply, '-', message);
}

void resp_bytes(struct buffer *reply, const void *data, size_t bytes)
{
    resp_number(reply, '$', (int64_t)bytes);
    buffer_add(reply, data, bytes);
    buffer_add(reply, "\r\n", 2);
}

void resp_text(struct buffer *reply, const char *text)
{
    resp_bytes(reply, text, strlen(text));
}

void resp_nil(struct buffer *reply, int protocol)
{
    add_line(reply, protocol == 3 ? '_' : '$', protocol == 3 ? "" : "-1");
}

void resp_map(struct buffer *reply, int protocol, int64_t pairs)
{
    resp_number(reply, protocol == 3 ? '%' : '*', protocol == 3 ? pairs : 2 * pairs);
}

size_t resp_reply_bytes(const char *text)
{
    const char *at = text;
    for (int64_t owed = 1; owed > 0; owed--) {
        char type = *at;
        int64_t number = strchr("*~%$=", type) ? strtoll(at + 1, NULL, 10) : -1;
        while (*at++ != '\n') continue;
        if (number < 0) continue;
        if (type == '$' || type == '=')
            at += number + 2;
        else
            owed += type == '%' ? 2 * number : number;
    }
    return (size_t)(at - text);
}

void resp_verbatim(struct buffer *reply, int protocol, const void *data, size_t bytes)
{
    size_t format_bytes = protocol == 3 ? 4 : 0;
    resp_number(reply, protocol == 3 ? '=' : '$', (int64_t)(format_bytes + bytes));
    buffer_add(reply, "txt:", format_bytes);
    buffer_add(reply, data, bytes);
    buffer_add(reply, "\r\n", 2);
}
