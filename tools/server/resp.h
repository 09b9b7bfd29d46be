/* The Redis protocol (RESP), versions 2 and 3: an incremental request parser, and reply writers. It
 * has no shared state. */
#ifndef EMBTIER_SERVER_RESP_H
#define EMBTIER_SERVER_RESP_H

#include "buffer.h"

#include <stdint.h>

enum { RESP_MAX_ARGUMENTS = (1 << 21) + 1, RESP_MAX_INLINE_BYTES = 65536 };

/* One word of a request: its command name or an argument. The text is not NUL-terminated. */
struct word {
    const char *text;
    size_t bytes;
};

/* Expands to the arguments of "%.*s", truncating the word to 128 bytes. */
#define WORD_SHOWN(word) (int)((word).bytes < 128 ? (word).bytes : 128), (word).text

/* Compares a word with a name, ignoring case. */
bool word_is(struct word word, const char *name);
/* Parses a decimal int64. Returns false if the word is not one. */
bool word_integer(struct word word, int64_t *value_out);
bool word_real(struct word word, double *value_out);

/* The position of a word, relative to the start of its request. */
struct span {
    uint32_t offset, bytes;
};

struct request {
    const char *text;
    const struct span *spans;
    size_t count; /* The number of words, including the command's name. */
    const struct command *command;
    struct job *job;
};

static inline struct word request_word(const struct request *request, size_t index)
{
    return (struct word){request->text + request->spans[index].offset, request->spans[index].bytes};
}

/* A zeroed struct is a parser at the start of a request. */
struct parser {
    size_t position, count, wanted;
    bool done;
    struct buffer spans;
    char error[192];
};

enum parse_result { PARSE_MORE, PARSE_DONE, PARSE_BAD };

/* Continues parsing the request at the start of text, which may have at most max_bytes. A later
 * call must pass the same bytes, and perhaps more. On PARSE_DONE, parser->position is the request's
 * length, and parser->count may be 0. */
enum parse_result resp_parse(struct parser *parser, const char *text, size_t bytes,
                             size_t max_bytes);
void resp_parser_reset(struct parser *parser);

/* Writes a type and a number: ':' for an integer, '*' for an array's length, '$' for a string's
 * length. */
void resp_number(struct buffer *reply, char type, int64_t number);
void resp_status(struct buffer *reply, const char *text);
/* Writes an error. The message starts with a code such as "ERR". Control characters become
 * spaces. */
void resp_error(struct buffer *reply, const char *message);
void resp_bytes(struct buffer *reply, const void *data, size_t bytes);
void resp_text(struct buffer *reply, const char *text);
void resp_nil(struct buffer *reply, int protocol);
void resp_map(struct buffer *reply, int protocol, int64_t pairs);
/* Returns the length of the reply at the start of text, which must be complete and written by these
 * functions. */
size_t resp_reply_bytes(const char *text);
/* Writes text for people: a verbatim string in RESP3, and a bulk string in RESP2. */
void resp_verbatim(struct buffer *reply, int protocol, const void *data, size_t bytes);

#endif
