/* Parses numbers, and lists of them. */
#include "text.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

bool text_is_utf8(struct text text)
{
    const char *at = text.start;
    while (at < text.end && (unsigned char)*at < 0x80) at++;
    if (at == text.end) return true;
    json_t *checked = json_stringn(at, (size_t)(text.end - at));
    json_decref(checked);
    return checked != NULL;
}

bool text_to_integer(struct text text, int64_t *integer_out)
{
    char copy[32] = "", *end;
    if (text.end == text.start || text_bytes(text) >= sizeof copy) return false;
    memcpy(copy, text.start, text_bytes(text));
    errno = 0;
    *integer_out = *copy == '-' ? strtoll(copy, &end, 10) : (int64_t)strtoull(copy, &end, 10);
    return errno == 0 && end == copy + text_bytes(text);
}

static bool parse_slowly(struct text text, double *number_out)
{
    char copy[384], *end;
    size_t length = text_bytes(text);
    if (length == 0 || length >= sizeof copy) return false;
    memcpy(copy, text.start, length);
    copy[length] = '\0';
    *number_out = strtod(copy, &end);
    return end == copy + length;
}

static const char *add_digits(const char *at, const char *end, uint64_t *digits)
{
    for (; at < end && (unsigned)(*at - '0') <= 9; at++)
        *digits = *digits * 10 + (unsigned)(*at - '0');
    return at;
}

/* Returns whether an error of a few units in a double's last place could change the float that it
 * rounds to. A float drops the double's low 29 bits. */
static bool is_near_tie(double number)
{
    enum { DROPPED = 1 << 29, MARGIN = 4 };
    uint64_t bits;
    memcpy(&bits, &number, sizeof bits);
    return (bits + DROPPED / 2 + MARGIN) % DROPPED <= (uint64_t)2 * MARGIN;
}

/* Powers of ten up to 1e22, and integers up to 2^53, are exact doubles. One division then rounds as
 * strtod does, in a fraction of its time. With more digits it is off by at most 2 units. */
bool text_to_number(struct text text, enum value_type type, double *number_out)
{
    enum { MAX_DIGITS = 19 };
    static const double powers[] = {1,    1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,
                                    1e8,  1e9,  1e10, 1e11, 1e12, 1e13, 1e14, 1e15,
                                    1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
    bool is_negative = text.start < text.end && *text.start == '-';
    uint64_t digits = 0, exponent = 0;
    const char *first = text.start + is_negative, *at = add_digits(first, text.end, &digits);
    ptrdiff_t whole = at - first, decimals = 0, zeros = 0;
    if (at < text.end && *at == '.') {
        const char *point = ++at;
        if (whole == 1 && digits == 0)
            for (zeros = 1; at < text.end && *at == '0'; at++) zeros++;
        at = add_digits(at, text.end, &digits);
        decimals = at - point;
    }
    ptrdiff_t scale = decimals;
    if (text.end - at == 4 && (*at | ' ') == 'e' && (at[1] == '-' || at[1] == '+')) {
        int sign = at[1] == '-' ? 1 : -1;
        at = add_digits(at + 2, text.end, &exponent);
        scale += sign * (ptrdiff_t)exponent;
    }
    if (at < text.end || whole == 0 || whole + decimals - zeros > MAX_DIGITS || scale < 0 ||
        scale >= (ptrdiff_t)COUNT_OF(powers))
        return parse_slowly(text, number_out);
    *number_out = (double)digits / powers[scale] * (1 - 2 * is_negative);
    return digits >> 53 == 0 || (type == VALUE_FLOAT32 && !is_near_tie(*number_out)) ||
           parse_slowly(text, number_out);
}

enum { SEPARATES = 1, OPENS, CLOSES };
static const char ROLES[256] = {
    [' '] = SEPARATES,  ['\t'] = SEPARATES, ['\r'] = SEPARATES, ['\n'] = SEPARATES,
    [','] = SEPARATES,  [';'] = SEPARATES,  ['|'] = SEPARATES,  ['"'] = SEPARATES,
    ['\''] = SEPARATES, ['['] = OPENS,      ['('] = OPENS,      ['{'] = OPENS,
    [']'] = CLOSES,     [')'] = CLOSES,     ['}'] = CLOSES};

static int role_of(const char *at)
{
    return ROLES[(unsigned char)*at];
}

/* Brackets may nest and have a name, as in array([1, 2], dtype=float32) and [np.float32(1)]. But
 * the numbers must all be equally deep and in one pair of square brackets. That rules out a matrix,
 * and a sparse vector such as Spark's (3,[0,1],[1.0,2.0]). */
size_t text_to_list(struct text text, struct matrix rows, size_t row, size_t capacity)
{
    size_t count = 0;
    int depth = 0, number_depth = 0;
    for (const char *at = text.start; at < text.end;) {
        int role = role_of(at);
        if (role) {
            depth += (role == OPENS) - (role == CLOSES);
            if (depth < 0 || (*at == '[' && count > 0)) return 0;
            at++;
            continue;
        }
        struct text token = {at, at};
        while (at < text.end && !role_of(at)) at++;
        token.end = at;
        bool is_name = isalpha((unsigned char)*token.start) && at < text.end && *at == '(';
        if (is_name) continue;
        double number;
        if (!text_to_number(token, rows.type, &number)) {
            if (depth == 0 || !memchr(token.start, '=', text_bytes(token))) return 0;
            return role_of(text.end - 1) == CLOSES ? count : 0;
        }
        if (count > 0 && depth != number_depth) return 0;
        number_depth = depth;
        if (count < capacity) matrix_put(rows, row, count, number);
        count++;
    }
    return depth == 0 && (count > 1 || (number_depth > 0 && *text_trim(text).start != '(')) ? count
                                                                                            : 0;
}
