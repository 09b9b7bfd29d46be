/* Arguments and failure reports for the fault tests. */
#include "harness.h"

#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "engine/core/table.h"

static char replay[512];

static void print_replay(void)
{
    if (write(STDERR_FILENO, replay, strlen(replay)) < 0) return;
}

static void on_crash(int signal_number)
{
    print_replay();
    signal(signal_number, SIG_DFL);
    raise(signal_number);
}

void set_replay(const char *format, ...)
{
    if (!replay[0]) {
        signal(SIGABRT, on_crash);
        signal(SIGALRM, on_crash);
        signal(SIGSEGV, on_crash);
    }
    char arguments[256];
    va_list values;
    va_start(values, format);
    vsnprintf(arguments, sizeof arguments, format, values);
    va_end(values);
    snprintf(replay, sizeof replay, "replay: %s %s\n", program_invocation_name, arguments);
}

void check_failed(const char *file, int line, const char *format, ...)
{
    fflush(stdout);
    fprintf(stderr, "%s:%d: ", file, line);
    va_list values;
    va_start(values, format);
    vfprintf(stderr, format, values);
    va_end(values);
    fputc('\n', stderr);
    print_replay();
    exit(EXIT_CHECK_FAILED);
}

void require_known_arguments(char **argv, const char *names)
{
    for (argv++; *argv; argv++) {
        size_t length = strcspn(*argv, "=");
        const char *name = names;
        while (*name &&
               !((*argv)[length] && strncmp(name, *argv, length) == 0 && name[length] == ' '))
            name = strchr(name, ' ') + 1;
        if (*name) continue;
        fprintf(stderr, "'%s' is unknown; give name=value for any of: %s\n", *argv, names);
        exit(2);
    }
}

const char *text_argument(char **argv, const char *name, const char *fallback)
{
    size_t length = strlen(name);
    for (argv++; *argv; argv++)
        if (strncmp(*argv, name, length) == 0 && (*argv)[length] == '=') return *argv + length + 1;
    return fallback;
}

uint64_t number_argument(char **argv, const char *name, uint64_t fallback)
{
    const char *text = text_argument(argv, name, NULL);
    return text ? strtoull(text, NULL, 10) : fallback;
}

embtier_store_options small_store_options(const char *path)
{
    embtier_store_options options;
    embtier_store_options_init(&options, sizeof options);
    options.path = path;
    options.dram_bytes = EMBTIER_MIN_DRAM_BYTES;
    options.segment_bytes = 65536;
    options.threads = 1;
    options.background = false;
    return options;
}

void pretend_long_load(embtier_store *store, const char *name)
{
    table_named(store, name)->loaded_keys = UINT32_MAX;
}

uint64_t dirty_rows_of(embtier_store *store, const char *name)
{
    return table_named(store, name)->caches[0].dirty_rows;
}
