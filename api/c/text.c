/* The public helpers that work on text. */
#include <inttypes.h>
#include <string.h>
#include <strings.h>
#include <xxhash.h>

#include "base/error.h"

const char *embtier_version(void)
{
    return EMBTIER_VERSION;
}

int64_t embtier_hash_text(const char *text, size_t text_bytes)
{
    return (int64_t)XXH3_64bits(text, text_bytes);
}

embtier_status embtier_hash_texts(const char *texts, const int64_t *offsets, size_t text_count,
                                  int64_t *keys_out)
{
    if (text_count && (!offsets || !keys_out))
        return fail(EMBTIER_INVALID, "%s is NULL, but text_count is %zu",
                    offsets ? "keys_out" : "offsets", text_count);
    for (size_t i = 0; i < text_count; i++) {
        if (offsets[i] < 0 || offsets[i + 1] < offsets[i])
            return fail(EMBTIER_INVALID,
                        "text %zu runs from %" PRId64 " to %" PRId64
                        "; offsets must be at least 0, and never fall",
                        i, offsets[i], offsets[i + 1]);
        if (!texts && offsets[i + 1] > 0)
            return fail(EMBTIER_INVALID, "texts is NULL, but offsets are not all 0");
    }
    for (size_t i = 0; i < text_count; i++)
        keys_out[i] = embtier_hash_text(texts ? texts + offsets[i] : "",
                                        (size_t)(offsets[i + 1] - offsets[i]));
    return EMBTIER_OK;
}

/* Returns the bytes in a unit, or 0 if it is unknown. "kb" is 1,000 bytes; "kib" and "k" are
 * 1,024. */
static uint64_t unit_bytes(const char *unit, size_t length)
{
    static const char *const UNITS[][3] = {{"b", "b", ""},
                                           {"kb", "kib", "k"},
                                           {"mb", "mib", "m"},
                                           {"gb", "gib", "g"},
                                           {"tb", "tib", "t"}};
    uint64_t decimal = 1, binary = 1;
    for (size_t power = 0; power < sizeof UNITS / sizeof *UNITS;
         power++, decimal *= 1000, binary *= 1024)
        for (size_t form = 0; form < 3; form++)
            if (strlen(UNITS[power][form]) == length &&
                strncasecmp(unit, UNITS[power][form], length) == 0)
                return form == 0 ? decimal : binary;
    return 0;
}

/* It parses the digits itself, since strtod depends on the locale and rounds large sizes. */
embtier_status embtier_parse_size(const char *text, uint64_t *bytes_out)
{
    enum { MAX_DIGITS = 24 };
    if (!text || !bytes_out)
        return fail(EMBTIER_INVALID, "%s is NULL", text ? "bytes_out" : "text");
    const char *at = text + strspn(text, " ");
    __uint128_t number = 0, divisor = 1;
    size_t digits = 0;
    for (bool point = false;
         digits <= MAX_DIGITS && ((*at >= '0' && *at <= '9') || (*at == '.' && !point)); at++) {
        if (*at == '.') {
            point = true;
            continue;
        }
        number = number * 10 + (unsigned)(*at - '0');
        divisor *= point ? 10 : 1;
        digits++;
    }
    at += strspn(at, " ");
    size_t length = strcspn(at, " ");
    uint64_t unit = unit_bytes(at, length);
    if (digits <= MAX_DIGITS &&
        (digits == 0 || unit == 0 || at[length + strspn(at + length, " ")] ||
         (unit == 1 && number % divisor)))
        return fail(
            EMBTIER_INVALID,
            "'%.60s' is not a size; write a number of bytes, or one such as 512MiB or 1.5GB", text);
    if (digits > MAX_DIGITS || number * unit / divisor > UINT64_MAX)
        return fail(EMBTIER_INVALID, "the size '%.60s' is too large: the most is 2^64 - 1 bytes",
                    text);
    *bytes_out = (uint64_t)(number * unit / divisor);
    return EMBTIER_OK;
}
