/* The side_ops of embtier itself, built on the public header alone. */
#ifndef EMBTIER_BENCH_COMPARE_OURS_H
#define EMBTIER_BENCH_COMPARE_OURS_H

#include "bench/peers/side.h"
#include "embtier.h"

extern const struct side_ops ours_ops;

/* In these functions, self is the pointer that ours_ops.open returned. */
embtier_store *ours_store(void *self);
embtier_table *ours_table(void *self);
embtier_stats ours_stats(void *self);

/* Commits and closes the store. ours_ops.reopen opens it again. */
const char *ours_close_store(void *self);

#endif
