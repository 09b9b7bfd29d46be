/* Parses the notations that a number may have in a trace. */
#include "number.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define HEX_DIGITS "0123456789abcdefABCDEF"

static bool has_hex_prefix(const char *text)
{
    return text[0] == '0' && (text[1] == 'x' || text[1] == 'X');
}

bool number_parse_decimal(const char *text, uint64_t *value_out)
{
    if (!isdigit((unsigned char)text[*text == '-' || *text == '+'])) return false;
    char *end;
    errno = 0;
    *value_out = *text == '-' ? (uint64_t)strtoll(text, &end, 10) : strtoull(text, &end, 10);
    return errno == 0 && (*end == '\0' || strcmp(end, ".0") == 0);
}

bool number_parse_hex(const char *text, uint64_t *value_out)
{
    if (has_hex_prefix(text)) text += 2;
    if (*text == '\0' || text[strspn(text, HEX_DIGITS)] != '\0') return false;
    errno = 0;
    *value_out = strtoull(text, NULL, 16);
    return errno == 0;
}

bool number_parse(const char *text, uint64_t *value_out)
{
    return (has_hex_prefix(text) ? number_parse_hex : number_parse_decimal)(text, value_out);
}

bool number_is_hash(const char *text)
{
    size_t digits = strspn(text, HEX_DIGITS);
    return digits >= 8 && text[digits] == '\0';
}

bool number_is_rounded(const char *text)
{
    char *end;
    if (!strstr(text, "e+") && !strstr(text, "E+")) return false;
    return strtod(text, &end) >= 0x1p24 && *end == '\0';
}
