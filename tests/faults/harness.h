/* What every fault test shares: its arguments, and a failure that says how to replay it. */
#ifndef FAULTS_HARNESS_H
#define FAULTS_HARNESS_H

#include <embtier.h>

/* The exit status of a failed check, which tells it from a crash or a usage error. */
enum { EXIT_CHECK_FAILED = 3 };

#define COUNT_OF(array) (sizeof(array) / sizeof(array)[0])

/* Name the case under way, as the arguments that run it alone. */
__attribute__((format(printf, 1, 2))) void set_replay(const char *format, ...);

__attribute__((format(printf, 3, 4))) _Noreturn void check_failed(const char *file, int line,
                                                                  const char *format, ...);
#define check(condition, ...)                                                                      \
    ((condition) ? (void)0 : check_failed(__FILE__, __LINE__, __VA_ARGS__))
#define check_ok(call) check((call) == EMBTIER_OK, "%s: %s", #call, embtier_last_error())
/* Checks that a mirror's store agrees with its model. */
#define check_agrees(mirror) check(mirror_check(mirror) == EMBTIER_OK, "%s", (mirror)->wrong)

/* Exits if an argument's name is not in names, where each name is followed by a space. */
void require_known_arguments(char **argv, const char *names);

/* Returns the value of the argument name=value, or the fallback. */
const char *text_argument(char **argv, const char *name, const char *fallback);
uint64_t number_argument(char **argv, const char *name, uint64_t fallback);

/* Returns the options of every store on a simulated disk: small, and with no threads. */
embtier_store_options small_store_options(const char *path);

/* Makes the table treat its next upsert as part of a bulk load. A real load would slow every
 * run. */
void pretend_long_load(embtier_store *store, const char *name);
uint64_t dirty_rows_of(embtier_store *store, const char *name);

#endif
