/* The command-line support that embtier and tierbench share. This module owns flag parsing,
 * messages and JSON output, the progress line, and the process's scratch directory. Any thread may
 * print a message; the other state belongs to the main thread. */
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

/* Runs the command that argv[1] names, and returns its exit status. */
int cli_dispatch(const struct cli_program *program, int argc, char **argv);

/* The values of a flag that may be given many times. The caller frees items. */
struct cli_texts {
    const char **items;
    size_t count;
};

/* A flag. Set exactly one of the value pointers: on, text, texts, count, bytes, real or choice. Its
 * target holds the default, and is written only if the flag is given. */
struct cli_flag {
    const char *name;     /* Without the dashes. */
    const char *argument; /* The value's name in --help, or NULL for a switch. */
    const char *help;
    bool *on;
    const char **text;
    struct cli_texts *texts; /* The only kind of flag with a value that may be repeated. */
    bool takes_several;      /* Further values may follow the first, up to the next flag. */
    uint64_t *count;         /* A whole number, which may be written 10M, 1e7 or 10,000,000. */
    uint64_t *bytes;         /* A size, as embtier_parse_size reads it. */
    double *real;
    double min, max;            /* The range of count, bytes or real. A max of 0 means none. */
    const char *const *choices; /* The names that choice accepts, followed by NULL. */
    int *choice;                /* Receives the index of the given name. */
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
    const struct cli_flag *flags; /* May be NULL. --help and --json are always added. */
    int operand_count;
    int optional_operands; /* How many of the last may be left out. A NULL follows those given. */
    bool repeats_last;     /* Whether the last may be given many times. */
    int list_columns;      /* The width at which a flag's "{list}" wraps. 0 means never. */
};

/* Parses the flags and returns the operands. Exits after --help, and on a usage error. */
char **cli_parse(const struct cli_usage *usage, int argc, char **argv);

/* Parses a whole number as a count flag does, or returns false. */
bool cli_parse_count(const char *text, double *count_out);

/* Reads a small JSON file, which messages call what. Returns NULL after printing the reason. */
json_t *cli_read_json(const char *path, const char *what);

/* Prints what is wrong with the command line, and exits with CLI_USAGE. */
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

static inline const char *cli_key_type_name(embtier_key_type type)
{
    return embtier_names(EMBTIER_LIST_KEY_TYPES)[type];
}

/* Prints why the command fails, and returns CLI_FAILED. */
int cli_fail(const char *format, ...) CLI_PRINTF(1);

/* Calls cli_fail, and evaluates to false. */
#define REFUSE(...) (cli_fail(__VA_ARGS__), false)
/* Calls cli_fail with embtier_last_error(). */
int cli_fail_engine(void);
/* Returns whether status is EMBTIER_OK, and calls cli_fail_engine if it is not. */
bool cli_engine_ok(embtier_status status);

void cli_note(const char *format, ...) CLI_PRINTF(1);

/* Returns zeroed memory, or exits with a failure if there is none. */
__attribute__((returns_nonnull)) void *cli_allocate(size_t count, size_t item_bytes);
/* Resizes an array as reallocarray does, or exits with a failure. count must not be 0. */
__attribute__((returns_nonnull)) void *cli_reallocate(void *items, size_t count, size_t item_bytes);

/* Flushes standard output and returns the exit status. With --json, it prints {"error": message} if
 * the command failed before printing its object. */
int cli_finish(int status);

/* Prints untrusted text, with control characters and invalid UTF-8 escaped as \xNN. */
void cli_print_text(FILE *stream, const char *text);

/* Returns a JSON string with invalid UTF-8 escaped as \xNN, or JSON null if text is NULL. */
json_t *cli_json_text(const char *text);

json_t *cli_json_count(uint64_t count);

/* cli_json_object builds an object from a list of fields that ends with a zeroed entry. It takes
 * ownership of the values, and returns NULL if any of them is NULL. */
struct cli_field {
    const char *name;
    json_t *value;
};
json_t *cli_json_object(const struct cli_field *fields);

/* Prints the command's single JSON object, and releases it. Returns CLI_OK or CLI_FAILED. */
int cli_print_json(json_t *object);

/* A number formatted for people. Use it within one expression: printf("%s", cli_bytes(n).text). */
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

/* Returns seconds on a monotonic clock. */
double cli_seconds(void);

/* Redraws at most ten times a second. A total of 0 means that it is unknown. */
void cli_progress(const char *label, uint64_t done, uint64_t total);

/* Shows the elapsed seconds until cli_progress_end, for a long call that reports no progress. */
void cli_progress_wait(const char *label);

/* Erases the progress line. Printing a message also erases it. */
void cli_progress_end(void);

/* ---- Processes ---- */

/* Returns a size from /proc/PID/status, such as "VmRSS:", or 0 if it is unavailable. A pid of 0
 * means this process. */
uint64_t cli_process_bytes(pid_t pid, const char *field);

/* Returns freed memory to the kernel, and starts "VmHWM:" anew. If the kernel refuses that, the
 * peak can only read too high. */
void cli_reset_peak(void);

/* ---- Scratch space ---- */

/* Creates a directory under parent, or under the current directory if parent is NULL. It is removed
 * at exit, and on SIGINT, SIGTERM, SIGHUP or SIGPIPE. A process has only one, so later calls return
 * the same path. Returns NULL after printing the reason. */
const char *cli_scratch(const char *parent);

/* Works as cli_scratch does, with a name that starts with prefix. On failure it prints nothing, and
 * returns NULL with errno set. */
const char *cli_scratch_named(const char *parent, const char *prefix);

/* While held is true, a signal's removal of the scratch directory and exit are postponed. */
void cli_scratch_hold(bool held);

/* Removes a file or directory tree that this program made, without following links. */
bool cli_remove_tree(const char *path);

/* Returns whether a signal has started the removal of the scratch directory. Failures after that
 * are side effects, and are not reported. */
bool cli_interrupted(void);

/* ---- Atomic output ---- */

/* Returns a path in the scratch directory at which to build the file or directory that will become
 * target. Returns NULL after printing the reason. */
const char *cli_stage(const char *target);

/* Durably moves the staged result to its target. If the target is an existing directory, the files
 * move into it. Unless replaces is set, the target must be absent or empty. Returns false after
 * printing the reason.
 *
 * required may name a file without which the others cannot be loaded. It is removed first and moved
 * in last, so that a crash never leaves a loadable mix of old and new files. */
bool cli_publish(bool replaces, const char *required);

/* Returns whether path does not exist, or is an empty directory. */
bool cli_is_absent_or_empty(const char *path);

#ifdef __cplusplus
}
#endif
#endif
