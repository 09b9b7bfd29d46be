/* Formats a plan's numbers with only their significant digits. */
#include "number_text.h"

#include <inttypes.h>
#include <math.h>

struct cli_number percent_text(double share)
{
    struct cli_number number;
    bool seems_whole = share > 0.999 && share < 1;
    snprintf(number.text, sizeof number.text, "%.*f%%", seems_whole ? 2 : 1, 100 * share);
    return number;
}

struct cli_number rate_text(double value)
{
    static const char *const units[] = {"", "k", "M", "G", "T"};
    struct cli_number number;
    size_t unit = 0;
    for (; value >= 999.5 && unit + 1 < COUNT_OF(units); unit++) value /= 1000;
    snprintf(number.text, sizeof number.text, "%.3g%s", value, units[unit]);
    return number;
}

struct cli_number amount_text(double value)
{
    if (value >= 99.95) return cli_count((uint64_t)fmin(round(value), 0x1p63));
    struct cli_number number;
    int decimals = value >= 9.995 ? 1 : value >= 0.0995 ? 2 : 3;
    snprintf(number.text, sizeof number.text, "%.*f", value == 0 ? 0 : decimals, value);
    return number;
}

struct cli_number size_text(uint64_t bytes)
{
    static const char *const units[] = {"", "KiB", "MiB", "GiB", "TiB"};
    struct cli_number number;
    size_t unit = 0;
    for (; bytes && bytes % 1024 == 0 && unit + 1 < COUNT_OF(units); unit++) bytes /= 1024;
    snprintf(number.text, sizeof number.text, "%" PRIu64 "%s", bytes, units[unit]);
    return number;
}
