/* The public helpers that work on text. */
#include <string.h>
#include <strings.h>

#include "api/c/options.h"
#include "base/text_key.h"

const char *embtier_version(void)
{
    return EMBTIER_VERSION;
}

int64_t embtier_hash_text(const char *text, size_t text_bytes)
{
    return key_of_text(text, text_bytes);
}

static bool parse_integer(const char *at, const char *end, int64_t *value_out)
{
    bool negative = *at == '-';
    uint64_t value = 0;
    if ((at += negative) == end) return false;
    /* The server reads every key so. Nineteen digits cannot overflow, and need no check. */
    for (const char *safe = end - at > 19 ? at + 19 : end; at < safe; at++) {
        unsigned digit = (unsigned char)*at - (unsigned)'0';
        if (digit > 9) return false;
        value = value * 10 + digit;
    }
    for (; at < end; at++) {
        unsigned digit = (unsigned char)*at - (unsigned)'0';
        if (digit > 9 || __builtin_mul_overflow(value, 10, &value) ||
            __builtin_add_overflow(value, digit, &value))
            return false;
    }
    *value_out = (int64_t)(negative ? -value : value);
    return !negative || value <= (uint64_t)INT64_MAX + 1;
}

int64_t embtier_key_of_id(embtier_key_type key_type, const char *id, size_t id_bytes)
{
    int64_t key;
    if (key_type != EMBTIER_KEY_TEXT && id_bytes && parse_integer(id, id + id_bytes, &key))
        return key;
    return key_of_text(id, id_bytes);
}

embtier_status embtier_keys_of_ids(embtier_key_type key_type, const char *ids,
                                   const int64_t *offsets, size_t id_count, int64_t *keys_out)
{
    if (id_count && !keys_out)
        return fail(EMBTIER_INVALID, "keys_out is NULL, but text_count is %zu", id_count);
    embtier_status status = check_texts(ids, offsets, id_count);
    for (size_t i = 0; i < id_count && status == EMBTIER_OK; i++)
        keys_out[i] = embtier_key_of_id(key_type, ids ? ids + offsets[i] : "",
                                        (size_t)(offsets[i + 1] - offsets[i]));
    return status;
}

embtier_status embtier_hash_texts(const char *texts, const int64_t *offsets, size_t text_count,
                                  int64_t *keys_out)
{
    return embtier_keys_of_ids(EMBTIER_KEY_TEXT, texts, offsets, text_count, keys_out);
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
