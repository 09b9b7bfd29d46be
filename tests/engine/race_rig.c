/* What the race programs share, in place of Criterion. */
#include "race_rig.h"

#include "scratch.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

const char *race_directory;
static const char *race_name;

embtier_store_options race_begin(const char *name)
{
    static char path[PATH_MAX];
    race_name = name;
    race_directory = scratch_make(NULL);
    if (!race_directory) abort();
    (void)snprintf(path, sizeof path, "%s/store", race_directory);
    embtier_store_options options;
    embtier_store_options_init(&options, sizeof options);
    options.path = path;
    return options;
}

void race_die(const char *file, int line, const char *what, const char *why)
{
    (void)fprintf(stderr, "%s:%d: %s: %s failed. %s\n", file, line, race_name, what, why);
    tree_remove(race_directory);
    _exit(1);
}
