/* embtier serve and Redis as sides, under the same load. */
#ifndef EMBTIER_BENCH_COMPARE_SERVERS_H
#define EMBTIER_BENCH_COMPARE_SERVERS_H

#include "bench/peers/side.h"

/* Ours answers MGET, or with SIDE_PACKED_LOOKUP the packed command. Redis always answers MGET. */
extern const struct side_ops served_ops, redis_ops;

#endif
