/* The switch that mutate.awk puts into its copies of the library's files. */
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

bool is_removed(const char *site)
{
    const char *mutant = getenv("MUTANT");
    return mutant && strcmp(mutant, site) == 0;
}
