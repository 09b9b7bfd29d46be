/* Matches Redis's patterns. */
#include "glob.h"

#include <string.h>

/* *at is just past a '['. This moves it past the ']', or to the end if there is none. */
static bool set_has(const uint8_t **at, const uint8_t *end, uint8_t byte)
{
    const uint8_t *next = *at;
    bool negated = next < end && *next == '^', has = false;
    for (next += negated; next < end && *next != ']'; next++) {
        if (*next == '\\' && end - next > 1) {
            has |= *++next == byte;
        } else if (end - next > 2 && next[1] == '-') {
            has |= (next[0] <= byte && byte <= next[2]) || (next[2] <= byte && byte <= next[0]);
            next += 2;
        } else {
            has |= *next == byte;
        }
    }
    *at = next + (next < end);
    return has != negated;
}

/* Matches one byte against the item at *at, which is not a '*', and moves past the item. */
static bool item_matches(const uint8_t **at, const uint8_t *end, uint8_t byte)
{
    uint8_t item = *(*at)++;
    if (item == '?') return true;
    if (item == '[') return set_has(at, end, byte);
    if (item == '\\' && *at < end) item = *(*at)++;
    return item == byte;
}

/* After a mismatch, only the latest '*' needs to take another byte. */
bool glob_matches(struct word pattern, struct word text)
{
    const uint8_t *at = (const uint8_t *)pattern.text, *end = at + pattern.bytes;
    const uint8_t *after_star = NULL;
    for (size_t i = 0, star_end = 0; i < text.bytes;) {
        if (at < end && *at == '*') {
            after_star = ++at;
            star_end = i;
            if (at == end) return true;
        } else if (at < end && item_matches(&at, end, (uint8_t)text.text[i])) {
            i++;
        } else if (after_star) {
            at = after_star;
            i = ++star_end;
        } else {
            return false;
        }
    }
    while (at < end && *at == '*') at++;
    return at == end;
}

struct word glob_prefix(struct word pattern)
{
    size_t bytes = 0;
    /* A NUL also ends the prefix, which does no harm. */
    while (bytes < pattern.bytes && !strchr("*?[\\", pattern.text[bytes])) bytes++;
    return (struct word){pattern.text, bytes};
}
