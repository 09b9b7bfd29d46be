/* Parses the demo's command line. */
#include "flags.h"

#include <embtier.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>

static const char USAGE[] =
    "Train a factorization machine on a table far larger than its DRAM budget.\n"
    "\n"
    "Usage: demo [FILE] [--dram SIZE] [--dir DIR] [--memory-only] [--impressions N]\n"
    "  FILE             a Criteo click log: a label, 13 integers and 26 ids a line,\n"
    "                   between tabs, commas or the like; without one the data is made up\n"
    "  --dram SIZE      the budget, such as 64MiB; by default far less than the table\n"
    "  --dir DIR        where the temporary store goes (default: here)\n"
    "  --memory-only    use no SSD; the digest of the rows must come out the same\n"
    "  --impressions N  how many to make up (default 400000)\n"
    "\n"
    "Example: zcat day_0.gz | demo /dev/stdin --dram 1GiB --dir /mnt/ssd\n";

static _Noreturn void usage_error(const char *message)
{
    if (message) fprintf(stderr, "demo: %s\n", message);
    fputs("Try 'demo --help'.\n", stderr);
    exit(2);
}

struct flags flags_parse(int argc, char **argv)
{
    static const struct option options[] = {
        {"dram", required_argument, NULL, 'm'},  {"dir", required_argument, NULL, 'd'},
        {"memory-only", no_argument, NULL, 'o'}, {"impressions", required_argument, NULL, 'n'},
        {"help", no_argument, NULL, 'h'},        {0},
    };
    struct flags flags = {.dir = ".", .impressions = 400000};
    char *end;
    bool is_given[sizeof options / sizeof *options] = {false};
    for (int option, at = -1; (option = getopt_long(argc, argv, "h", options, &at)) != -1;
         at = -1) {
        if (at >= 0 && options[at].has_arg && is_given[at]) {
            fprintf(stderr, "demo: --%s is given twice; give it once\n", options[at].name);
            usage_error(NULL);
        }
        if (at >= 0) is_given[at] = true;
        switch (option) {
        case 'm':
            if (embtier_parse_size(optarg, &flags.dram_bytes) != EMBTIER_OK)
                usage_error(embtier_last_error());
            if (flags.dram_bytes < EMBTIER_MIN_DRAM_BYTES)
                usage_error("--dram must be at least 1MiB");
            break;
        case 'd':
            flags.dir = optarg;
            break;
        case 'o':
            flags.memory_only = true;
            break;
        case 'n':
            flags.impressions = strtoull(optarg, &end, 10);
            if (*end != '\0' || (int64_t)flags.impressions <= 0)
                usage_error("--impressions takes a positive whole number");
            break;
        case 'h':
            fputs(USAGE, stdout);
            exit(0);
        default:
            usage_error(NULL);
        }
    }
    if (argc - optind > 1) usage_error("give one file at most");
    if (optind < argc) flags.data = argv[optind];
    return flags;
}
