/* Reads a small JSON file that a user wrote. */
#include "cli.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_FILE_MIB = 4 };

json_t *cli_read_json(const char *path, const char *what)
{
    char *text = cli_allocate(MAX_FILE_MIB * MIB + 1, 1);
    FILE *file = fopen(path, "re");
    size_t bytes = file ? fread(text, 1, MAX_FILE_MIB * MIB + 1, file) : 0;
    size_t mark = bytes >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    json_error_t fault;
    json_t *json = NULL;
    if (!file || ferror(file))
        cli_fail("cannot read the %s '%s': %s", what, path, strerror(errno));
    else if (bytes > MAX_FILE_MIB * MIB)
        cli_fail("%s: it is over %d MiB, so it is no %s", path, MAX_FILE_MIB, what);
    else if (!(json = json_loadb(text + mark, bytes - mark, JSON_REJECT_DUPLICATES, &fault)))
        cli_fail("%s, line %d: %s; a %s is JSON in UTF-8", path, fault.line, fault.text, what);
    if (file) fclose(file);
    free(text);
    return json;
}
