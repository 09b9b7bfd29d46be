/* Formats a plan's numbers for people. As with cli_bytes, use a result within one expression. */
#ifndef EMBTIER_PLANNER_NUMBER_TEXT_H
#define EMBTIER_PLANNER_NUMBER_TEXT_H

#include "tools/common/cli.h"

struct cli_number percent_text(double share); /* 12.5% */
struct cli_number rate_text(double value);    /* 1.25M */
struct cli_number amount_text(double value);  /* 1,250 or 12.5 or 0.013 */
struct cli_number size_text(uint64_t bytes);  /* 1536MiB: exact, as a flag takes it. */

#endif
