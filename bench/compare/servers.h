/* The side_ops of embtier serve and of Redis, which get the same load. */
#ifndef EMBTIER_BENCH_COMPARE_SERVERS_H
#define EMBTIER_BENCH_COMPARE_SERVERS_H

#include "bench/peers/side.h"

/* served_ops uses MGET, or EMB.LOOKUP for SIDE_PACKED_LOOKUP. redis_ops always uses MGET.
 * For SIDE_TEXT_LOOKUP both get ids of 16 characters, and embtier keeps them in a text table. */
extern const struct side_ops served_ops, redis_ops;

#endif
