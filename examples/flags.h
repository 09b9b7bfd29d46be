/* The demo's command line. */
#ifndef EXAMPLES_FLAGS_H
#define EXAMPLES_FLAGS_H

#include <stdbool.h>
#include <stdint.h>

struct flags {
    const char *data; /* NULL for made-up data. */
    const char *dir;
    uint64_t dram_bytes; /* 0 if not given. */
    uint64_t impressions;
    bool memory_only;
};

/* Exits after --help or a usage error. */
struct flags flags_parse(int argc, char **argv);

#endif
