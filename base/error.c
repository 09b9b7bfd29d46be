/* Each thread's message for its latest failure. */
#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "base/local.h"

/* Set once some thread could not get the memory to store its message. */
static _Atomic bool message_lost;

const char *embtier_last_error(void)
{
    const struct local *local = local_find();
    if (local) return local->last_error;
    return message_lost ? "out of memory, even for this thread's error message" : "";
}

void error_set(const char *format, ...)
{
    char message[ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    struct local *local = local_make();
    if (local)
        memcpy(local->last_error, message, strlen(message) + 1);
    else
        message_lost = true;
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
    const char *message = embtier_last_error();
    memcpy(failure->message, message, strlen(message) + 1);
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
