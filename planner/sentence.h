/* A few sentences of a plan, built up piece by piece. */
#ifndef EMBTIER_PLANNER_SENTENCE_H
#define EMBTIER_PLANNER_SENTENCE_H

#include "tools/common/cli.h"

enum { SENTENCE_BYTES = 1024 };

struct sentence {
    char text[SENTENCE_BYTES];
};

/* Text that does not fit is cut off. */
void sentence_append(struct sentence *sentence, const char *format, ...) CLI_PRINTF(2);

#endif
