/* Runs the built programs as a user would, in a directory that belongs to the test. */
#ifndef EMBTIER_TESTS_PROGRAM_H
#define EMBTIER_TESTS_PROGRAM_H

#include <criterion/criterion.h>
#include <jansson.h>
#include <stdint.h>
#include <sys/types.h>

/* Valid until the next run. */
struct outcome {
    int status;
    char out[1 << 16], err[1 << 16];
    json_t *json; /* NULL unless all of out is one JSON value. */
};

/* A suite's .init and .fini. Between them the programs are first on the PATH. */
void sandbox_enter(void);
void sandbox_leave(void);

/* Run a shell command. */
const struct outcome *run(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Run a shell command with a terminal for its standard error. */
const struct outcome *run_on_terminal(const char *command);

/* Start a shell command and do not wait for it. */
pid_t start(const char *command);

void write_file(const char *path, const void *bytes, size_t byte_count);

/* The value of a field that must be there. */
int64_t count_of(const json_t *object, const char *name);
double real_of(const json_t *object, const char *name);
const char *text_of(const json_t *object, const char *name);

/* Expect that exit status, and those words on standard error. */
void expect_error(const struct outcome *outcome, int status, const char *words);

/* The command must succeed, and print one JSON object. */
const json_t *json_of(const struct outcome *outcome);

#endif
