/* The Redis protocol, versions 2 and 3: reading requests and writing replies. */
#ifndef EMBTIER_SERVER_RESP_H
#define EMBTIER_SERVER_RESP_H

#include "buffer.h"

#include <stdint.h>

enum { RESP_MAX_ARGUMENTS = (1 << 21) + 1, RESP_MAX_INLINE_BYTES = 65536 };

/* Bytes of a request. They do not end with a NUL. */
struct word {
    const char *text;
    size_t bytes;
};

/* For "%.*s". */
#define WORD_SHOWN(word) (int)((word).bytes < 128 ? (word).bytes : 128), (word).text

/* Letter case is ignored. */
bool word_is(struct word word, const char *name);
/* Decimal digits, perhaps after a minus. */
bool word_integer(struct word word, int64_t *value_out);
bool word_real(struct word word, double *value_out);

/* Where a word lies, from the start of its request. */
struct span {
    uint32_t offset, bytes;
};

struct request {
    const char *text;
    const struct span *spans;
    size_t count; /* Of words, the command's name first. */
    const struct command *command;
    struct job *job;
};

static inline struct word request_word(const struct request *request, size_t index)
{
    return (struct word){request->text + request->spans[index].offset, request->spans[index].bytes};
}

/* Zero stands before a request. */
struct parser {
    size_t position, count, wanted;
    bool done;
    struct buffer spans;
    char error[192];
};

enum parse_result { PARSE_MORE, PARSE_DONE, PARSE_BAD };

/* Go on reading the request that text begins with, of at most max_bytes. A later call must have the
 * same bytes, and perhaps more. When it is done, position is its length; count may be 0. */
enum parse_result resp_parse(struct parser *parser, const char *text, size_t bytes,
                             size_t max_bytes);
void resp_parser_reset(struct parser *parser);

/* A line of a type and a number: ':' for an integer, '*' for an array, '$' before a string. */
void resp_number(struct buffer *reply, char type, int64_t number);
void resp_status(struct buffer *reply, const char *text);
/* It begins with a code, such as "ERR". Whatever it holds, it stays one line. */
void resp_error(struct buffer *reply, const char *message);
void resp_bytes(struct buffer *reply, const void *data, size_t bytes);
void resp_text(struct buffer *reply, const char *text);
void resp_nil(struct buffer *reply, int protocol);
void resp_map(struct buffer *reply, int protocol, int64_t pairs);
/* The length of the reply that text begins with, which the calls here have written whole. */
size_t resp_reply_bytes(const char *text);
/* Text for people to read. */
void resp_verbatim(struct buffer *reply, int protocol, const void *data, size_t bytes);

#endif
