/* What the embtier and tierbench programs share: commands, flags, output and scratch space. */
#ifndef EMBTIER_COMMON_CLI_H
#define EMBTIER_COMMON_CLI_H

#include "embtier.h"

#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CLI_PRINTF(format_index) __attribute__((format(printf, (format_index), (format_index) + 1)))
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define MIB (UINT64_C(1) << 20)
#define GIB (UINT64_C(1) << 30)

enum { CLI_OK = 0, CLI_FAILED = 1, CLI_USAGE = 2 };

/* ---- Commands and flags ----  Each list ends with a zeroed entry. */

struct cli_command {
    const char *name;
    int (*main)(int argc, char **argv); /* argv[0] is the command's name. */
    const char *summary;
};

struct cli_program {
    const char *name;
    const char *summary;
    const char *examples;
    const struct cli_command *commands;
};

/* Run the command that argv[1] names, and give the exit status. */
int cli_dispatch(const struct cli_program *program, int argc, char **argv);

/* Set one of the value pointers. What it points to holds the default, and is left alone unless the
 * flag is given. */
struct cli_flag {
    const char *name;     /* Without the dashes. */
    const char *argument; /* Its name in --help, such as "N". NULL for a switch. */
    const char *help;
    bool *on;
    const char **text;
    uint64_t *count; /* A whole number, which may be written 10M, 1e7 or 10,000,000. */
    uint64_t *bytes; /* A size, as embtier_parse_size reads it. */
    double *real;
    double min, max;            /* For the three above. A max of 0 means none. */
    const char *const *choices; /* Or, with choice: names that end with NULL. */
    int *choice;                /* Gets the index of the one given. */
    bool *given;                /* Optional: set if the flag appears. */

    /* In help, "{list}" stands for these names, or for choices if this is NULL. */
    const char *const *listed;
    const char *listed_default; /* Optional: the name that the list marks as "(default)". */
};

enum { CLI_MAX_FLAGS = 48 };

struct cli_usage {
    const char *synopsis; /* What follows the command's name. */
    const char *about;
    const char *examples;
    const struct cli_flag *flags; /* May be NULL. --help and --json are always there. */
    int operand_count;
    int list_columns; /* The width at which a flag's "{list}" wraps. 0 means never. */
};

/* Read the flags and give the operands. Exits after --help, and on a usage error. */
char **cli_parse(const struct cli_usage *usage, int argc, char **argv);

/* Say what is wrong with the command line, and exit with CLI_USAGE. */
__attribute__((noreturn)) void cli_usage_error(const char *format, ...) CLI_PRINTF(1);

/* ---- Output ----  Messages go to standard error, with control characters escaped. */

extern char cli_name[64]; /* Such as "tierbench run". */
extern bool cli_json;     /* Whether --json was given. */

static inline const char *cli_optimizer_name(embtier_optimizer_kind kind)
{
    return embtier_names(EMBTIER_LIST_OPTIMIZERS)[kind];
}

static inline const char *cli_policy_name(embtier_policy policy)
{
    return embtier_names(EMBTIER_LIST_POLICIES)[policy];
}

static inline const char *cli_row_type_name(embtier_row_type type)
{
    return embtier_names(EMBTIER_LIST_ROW_TYPES)[type];
}

/* Say why the command fails. Returns CLI_FAILED. */
int cli_fail(const char *format, ...) CLI_PRINTF(1);

/* The same, and give false. */
#define REFUSE(...) (cli_fail(__VA_ARGS__), false)
/* cli_fail with embtier_last_error(). */
int cli_fail_engine(void);
/* Gives whether status is EMBTIER_OK, and otherwise does that. */
bool cli_engine_ok(embtier_status status);

void cli_note(const char *format, ...) CLI_PRINTF(1);

/* Zeroed memory. If there is none, the command fails here. */
__attribute__((returns_nonnull)) void *cli_allocate(size_t count, size_t item_bytes);

/* Flush standard output and give the exit status. With --json, a command that failed before it
 * printed its object gets {"error": message}. */
int cli_finish(int status);

/* Print text from a user or a file, with control characters and bad UTF-8 as \xNN. */
void cli_print_text(FILE *stream, const char *text);

/* A JSON string of any bytes, with bad UTF-8 as \xNN. NULL gives null. */
json_t *cli_json_text(const char *text);

json_t *cli_json_count(uint64_t count);

/* An object of these fields, which end with a zeroed one. It takes over the values, and gives NULL
 * if one is NULL. */
struct cli_field {
    const char *name;
    json_t *value;
};
json_t *cli_json_object(const struct cli_field *fields);

/* Print the command's one object, and release it. Returns CLI_OK or CLI_FAILED. */
int cli_print_json(json_t *object);

/* Numbers for people, to use within one expression: printf("%s", cli_bytes(n).text). */
struct cli_number {
    char text[32];
};
struct cli_number cli_count(uint64_t count); /* 1,234,567 */
struct cli_number cli_bytes(uint64_t bytes); /* 1.5 GiB */

/* Joins a NULL-terminated list of names into "a, b or c", where "or" is the conjunction. */
struct cli_list {
    char text[512];
};
struct cli_list cli_join(const char *const *names, const char *conjunction);

/* ---- Progress ----  One line on standard error, if that is a terminal. */

/* Seconds on a monotonic clock. */
double cli_seconds(void);

/* Redraws at most ten times a second. A total of 0 means that it is unknown. */
void cli_progress(const char *label, uint64_t done, uint64_t total);

/* For a long call that reports no progress: show the seconds passing, until cli_progress_end. */
void cli_progress_wait(const char *label);

/* Erase the line. Messages do this themselves. */
void cli_progress_end(void);

/* ---- Processes ---- */

/* A size in the kernel's account of a process, such as "VmRSS:", or 0. A pid of 0 is this one. */
uint64_t cli_process_bytes(pid_t pid, const char *field);

/* ---- Scratch space ---- */

/* Make a new directory under parent (NULL: the current one). It is removed at exit, and on SIGINT,
 * SIGTERM, SIGHUP or SIGPIPE. A process has one: later calls give the same path. Gives NULL after
 * saying why. */
const char *cli_scratch(const char *parent);

/* The same, with a name that begins with prefix. Gives NULL with errno set, and says nothing. */
const char *cli_scratch_named(const char *parent, const char *prefix);

/* While it is held, a signal waits to remove the scratch directory and to end the program. */
void cli_scratch_hold(bool held);

/* Remove a file or directory tree that this program made, following no links. */
bool cli_remove_tree(const char *path);

/* Whether one of those signals has come, so that failures are only its echo. */
bool cli_interrupted(void);

/* ---- Results that appear whole or not at all ---- */

/* Give a path in the scratch directory at which to build the file or directory that will become
 * target. Gives NULL after saying why. */
const char *cli_stage(const char *target);

/* Move it into place, durably. If target is a directory, the files move into it. Without replaces,
 * target must be vacant. Gives false after saying why.
 *
 * required, unless it is NULL, names a file without which the others cannot be read. The target
 * lacks it until all are in place, so that a crash leaves no mix of old and new that loads. */
bool cli_publish(bool replaces, const char *required);

/* Whether path is absent, or a directory with nothing in it. */
bool cli_is_absent_or_empty(const char *path);

#ifdef __cplusplus
}
#endif
#endif
