/* What the race programs share, in place of Criterion. */
#ifndef TESTS_ENGINE_RACE_RIG_H
#define TESTS_ENGINE_RACE_RIG_H

#include <embtier.h>

#define DIE(what, why) race_die(__FILE__, __LINE__, what, why)
#define REQUIRE(condition) ((condition) ? (void)0 : DIE(#condition, ""))
#define OK(call) ((call) == EMBTIER_OK ? (void)0 : DIE(#call, embtier_last_error()))

extern const char *race_directory;

/* Makes a new race_directory, and returns the default options for a store in it. Failure messages
 * include name. */
embtier_store_options race_begin(const char *name);

_Noreturn void race_die(const char *file, int line, const char *what, const char *why);

#endif
