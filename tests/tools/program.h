/* Runs the built programs as a user would, in a directory that belongs to the test. */
#ifndef EMBTIER_TESTS_PROGRAM_H
#define EMBTIER_TESTS_PROGRAM_H

#include <criterion/criterion.h>
#include <jansson.h>
#include <stdint.h>
#include <sys/types.h>

/* A command's result, which is valid until the next command runs. */
struct outcome {
    int status;
    char out[1 << 16], err[1 << 16];
    json_t *json; /* NULL unless all of out is one JSON value. */
};

/* A suite's .init and .fini. Between them the programs are first on the PATH. */
void sandbox_enter(void);
void sandbox_leave(void);

/* Runs a shell command. */
const struct outcome *run(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Runs a shell command with a terminal as its standard error. */
const struct outcome *run_on_terminal(const char *command);

/* Starts a shell command without waiting for it. */
pid_t start(const char *command);

void write_file(const char *path, const void *bytes, size_t byte_count);

/* Returns the value of a field that must exist. */
int64_t count_of(const json_t *object, const char *name);
double real_of(const json_t *object, const char *name);
const char *text_of(const json_t *object, const char *name);

/* Expects the exit status, and the given words on standard error. */
void expect_error(const struct outcome *outcome, int status, const char *words);

/* The command must succeed, and print one JSON object. */
const json_t *json_of(const struct outcome *outcome);

#endif
