/* Looks at one cell at a time. lists.c weighs what a whole column shows. */
#include "pieces.h"

#include "number.h"
#include "reader.h"

#include <ctype.h>

static bool is_space(char byte)
{
    return is_blank(byte) || byte == '\n' || byte == '\r';
}

bool pieces_next(struct text *rest, char separator, struct text *piece_out)
{
    const char *at = rest->start;
    while (at < rest->end && (*at == separator || is_space(*at))) at++;
    piece_out->start = at;
    while (at < rest->end && *at != separator && !(separator == ' ' && is_space(*at))) at++;
    rest->start = at;
    while (at > piece_out->start && is_space(at[-1])) at--;
    piece_out->end = at;
    return at > piece_out->start;
}

/* Of several separators, the one that is least likely to be part of an id counts. Hive writes
 * \002 between the items of an array. */
static char find_separator(struct text cell)
{
    static const unsigned char ranks[256] = {['\n'] = 1, ['\t'] = 1, [' '] = 1, [','] = 2,
                                             [';'] = 3,  ['^'] = 4,  ['|'] = 5, ['\002'] = 6};
    unsigned char best = 0;
    for (const char *at = cell.start; at < cell.end; at++)
        if (ranks[(unsigned char)*at] > best) best = ranks[(unsigned char)*at];
    return "\0 ,;^|\002"[best];
}

static bool is_made_of(struct text text, int (*is_in_class)(int), const char *others)
{
    for (const char *at = text.start; at < text.end; at++)
        if (!is_in_class((unsigned char)*at) && !strchr(others, *at)) return false;
    return true;
}

enum piece_kind pieces_kind(struct text piece)
{
    uint64_t value;
    if (number_parse(piece, &value) || number_is_hash(piece) || ids_is_missing(piece))
        return PIECE_NUMBER;
    /* With a colon, item:7 is a code, but 10:30 is part of a timestamp. */
    const char *others = isdigit((unsigned char)*piece.start) ? "_-.+" : "_-.+:/=";
    return text_has_digit(piece) && is_made_of(piece, isalnum, others) ? PIECE_CODE : PIECE_WORDS;
}

static bool is_nested(struct text piece)
{
    const char *colon = memrchr(piece.start, ':', text_bytes(piece));
    struct text weight = {colon ? colon + 1 : piece.end, piece.end};
    return (is_made_of(piece, isdigit, ".:,; ") && !is_made_of(piece, isdigit, ".")) ||
           (is_made_of(weight, isdigit, ".") && !is_made_of(weight, isdigit, ""));
}

/* Prose has a space after each comma and semicolon, and an address on the web is one id. */
static bool separates_words(struct text cell, char separator)
{
    bool is_loose = strchr(",;", separator) &&
                    memmem(cell.start, text_bytes(cell), (char[]){separator, ' '}, 2);
    return separator != ' ' && !is_loose && !memmem(cell.start, text_bytes(cell), "://", 3);
}

struct pieces pieces_of(struct text cell)
{
    char separator = find_separator(cell);
    if (!separator) return (struct pieces){.count = 1};
    struct pieces pieces = {separator, .is_grouped = true, .is_nested = true};
    for (struct text rest = cell, piece; pieces_next(&rest, separator, &piece); pieces.count++) {
        enum piece_kind kind = pieces.kind == PIECE_WORDS ? PIECE_WORDS : pieces_kind(piece);
        if (kind > pieces.kind) pieces.kind = kind;
        pieces.is_grouped &= pieces.count ? text_bytes(piece) == 3 : text_bytes(piece) <= 3;
        pieces.is_nested = pieces.is_nested && is_nested(piece);
    }
    pieces.is_nested &= pieces.count > 1;
    pieces.looks_like_list =
        pieces.count > 0 &&
        (pieces.kind < PIECE_WORDS || (pieces.count > 1 && separates_words(cell, separator)));
    return pieces;
}

size_t pieces_with_digits(struct text cell, char separator)
{
    size_t count = 0;
    for (struct text piece; pieces_next(&cell, separator, &piece);) count += text_has_digit(piece);
    return count;
}

struct pieces pieces_of_codes(struct text cell)
{
    /* The later ones are likelier to be part of a code. */
    const char *separator = "#~&+/:_-";
    while (*separator && !memchr(cell.start, *separator, text_bytes(cell))) separator++;
    struct pieces codes = {.separator = *separator};
    for (struct text piece; *separator && pieces_next(&cell, *separator, &piece); codes.count++)
        if (!text_has_digit(piece)) return (struct pieces){0};
    return codes;
}

size_t pieces_count_runs(struct text cell, char *separator_out)
{
    size_t runs = 1;
    for (const char *at = cell.start; at < cell.end; at++) {
        if (isdigit((unsigned char)*at)) continue;
        if (at == cell.start || isalpha((unsigned char)*at) || (runs > 1 && *at != *separator_out))
            return 0;
        *separator_out = *at;
        runs += at[-1] != *at;
    }
    return runs;
}
