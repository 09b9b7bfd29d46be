/* Parses the notations that a number may have in a trace. */
#include "number.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static bool has_hex_prefix(struct text text)
{
    return text_bytes(text) > 2 && text.start[0] == '0' &&
           tolower((unsigned char)text.start[1]) == 'x';
}

/* Parses digits with a decimal point or comma, or with an exponent that has a plus sign. */
static bool parse_float(struct text text, double *number_out)
{
    char copy[40], *end;
    if (text_bytes(text) >= sizeof copy || text_bytes(text) < 2 ||
        !(isdigit((unsigned char)*text.start) || *text.start == '-'))
        return false;
    memcpy(copy, text.start, text_bytes(text));
    copy[text_bytes(text)] = '\0';
    char *comma = strchr(copy, ',');
    if (!strpbrk(copy, ".+") || copy[strspn(copy, "-+.,0123456789eE")]) return false;
    if (comma) *comma = '.';
    *number_out = strtod(copy, &end);
    return *end == '\0';
}

bool number_parse_decimal(struct text text, uint64_t *value_out)
{
    if (text_to_integer(text, (int64_t *)value_out)) return true;
    double number;
    if (!parse_float(text, &number) || number != floor(number) || fabs(number) >= 0x1p53)
        return false;
    *value_out = (uint64_t)(int64_t)number;
    const char *plus = memchr(text.start, '+', text_bytes(text));
    if (!plus) return text.end[-1] == '.' || text.end[-2] == '.';
    /* All digits are there, or R has left out the zeros of a round number. */
    double digits = (double)(plus - text.start) - 2;
    return fabs(number) < pow(10, digits) || (plus[-1] == 'e' && digits <= 5);
}

bool number_parse_hex(struct text text, uint64_t *value_out)
{
    if (has_hex_prefix(text)) text.start += 2;
    *value_out = 0;
    for (const char *at = text.start; at < text.end; at++) {
        if (!isxdigit((unsigned char)*at) || *value_out >> 60) return false;
        *value_out = *value_out << 4 | (uint64_t)(*at <= '9' ? *at - '0' : (*at | 0x20) - 'a' + 10);
    }
    return text_bytes(text) > 0;
}

bool number_parse(struct text text, uint64_t *value_out)
{
    return (has_hex_prefix(text) ? number_parse_hex : number_parse_decimal)(text, value_out);
}

bool number_is_hash(struct text text)
{
    for (const char *at = text.start; at < text.end; at++)
        if (!isxdigit((unsigned char)*at)) return false;
    return text_bytes(text) >= 8;
}

bool number_is_rounded(struct text text)
{
    double number;
    return parse_float(text, &number) &&
           fabs(number) >= (memchr(text.start, '+', text_bytes(text)) ? 1e6 : 0x1p53);
}

bool number_is_fraction(struct text text)
{
    double number;
    return parse_float(text, &number) && number != floor(number);
}

bool text_has_digit(struct text text)
{
    while (text.start < text.end && !isdigit((unsigned char)*text.start)) text.start++;
    return text.start < text.end;
}
