/* A plan's numbers for people, to use within one expression as cli_bytes is. */
#ifndef EMBTIER_BENCH_PLAN_WORDS_H
#define EMBTIER_BENCH_PLAN_WORDS_H

#include "tools/common/cli.h"

struct cli_number words_percent(double share); /* 12.5% */
struct cli_number words_rate(double value);    /* 1.25M */
struct cli_number words_amount(double value);  /* 1,250 or 12.5 or 0.013 */
struct cli_number words_size(uint64_t bytes);  /* 1536MiB: exact, as a flag takes it. */

#endif
