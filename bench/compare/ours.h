/* embtier as a side, through its public header alone. */
#ifndef EMBTIER_BENCH_COMPARE_OURS_H
#define EMBTIER_BENCH_COMPARE_OURS_H

#include "bench/peers/side.h"
#include "embtier.h"

extern const struct side_ops ours_ops;

/* These take what ours_ops.open gave. */
embtier_store *ours_store(void *self);
embtier_table *ours_table(void *self);
embtier_stats ours_stats(void *self);

/* Commit and close the store, until ours_ops.reopen. */
const char *ours_close_store(void *self);

#endif
