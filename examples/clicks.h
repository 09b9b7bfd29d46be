/* A stream of impressions: from a file in Criteo's format, or made up. */
#ifndef EXAMPLES_CLICKS_H
#define EXAMPLES_CLICKS_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

enum { INTEGER_FIELDS = 13, ID_FIELDS = 26, FIELDS = INTEGER_FIELDS + ID_FIELDS };

struct clicks {
    const char *path; /* NULL for made-up data. */
    FILE *file;
    char line[4096];
    size_t line_number;
    /* Progress in bytes of a file, or in made-up impressions. A pipe's total is 0. */
    uint64_t done, total;
    uint64_t random;
    bool past_header;
    bool failed; /* The cause is on standard error. */
};

/* Opens path or, if it is NULL, prepares to generate that many impressions. */
bool clicks_open(struct clicks *clicks, const char *path, uint64_t impressions);

/* Reads the next impression, with one key per field. Returns false at the end, or on an error,
 * which sets failed. */
bool clicks_next(struct clicks *clicks, int64_t keys_out[FIELDS], bool *clicked_out);

void clicks_close(struct clicks *clicks);

#endif
