/* Each thread's message for its latest failure. */
#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_error[ERROR_BYTES];

const char *embtier_last_error(void)
{
    return last_error;
}

void error_set(const char *format, ...)
{
    char message[ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    memcpy(last_error, message, strlen(message) + 1);
}

void error_set_io(int64_t negative_errno, const char *verb, const char *path)
{
    int number = (int)-negative_errno;
    const char *remedy = "";
    if (number == ENOSPC || number == EDQUOT) remedy = "; free some disk space";
    if (number == EMFILE) remedy = "; raise ulimit -n";
    char text[128];
    error_set("cannot %s '%s': %s%s", verb, path, strerror_r(number, text, sizeof text), remedy);
}

void failure_keep(struct failure *failure, embtier_status status)
{
    if (status == EMBTIER_OK || atomic_exchange(&failure->claimed, true)) return;
    memcpy(failure->message, last_error, sizeof last_error);
    failure->status = (int)status;
}

embtier_status failure_raise(const struct failure *failure)
{
    embtier_status status = (embtier_status)failure->status;
    return status == EMBTIER_OK ? status : fail(status, "%s", failure->message);
}

struct size_text size_text(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    int unit = 0;
    while (unit < 6 && bytes >> (10 * (unit + 1)) != 0) unit++;
    struct size_text size;
    snprintf(size.text, sizeof size.text, "%.4g %s", (double)bytes / (double)(1ULL << (10 * unit)),
             units[unit]);
    return size;
}
