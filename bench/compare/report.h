/* The outcome of a case of tierbench compare, as JSON and as text. */
#ifndef EMBTIER_BENCH_COMPARE_REPORT_H
#define EMBTIER_BENCH_COMPARE_REPORT_H

#include "cases.h"

#include <jansson.h>

/* Returns a case's outcome. If peer is NULL, the fields "peer", "ratio" and "met" are null. */
json_t *report_case(const char *name, const char *peer, const char *unit, double target,
                    const struct schedule *schedule);

void report_print(const json_t *outcome);

#endif
