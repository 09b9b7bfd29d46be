/* Seeded Zipf ids in constant memory. The state is a plain value: copy it to replay a stream. */
#ifndef EMBTIER_WORKLOAD_ZIPF_H
#define EMBTIER_WORKLOAD_ZIPF_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct zipf {
    uint64_t key_count;
    uint64_t random_state;
    double exponent;
    double area_low, area_high; /* The range of areas that a draw picks from. */
    double squeeze_distance;    /* A point at most this far below its rank needs no test. */
};

/* Rank r, from 0 to key_count - 1, comes with odds in proportion to (r + 1)^-exponent. key_count
 * is 1 to 2^40, and the exponent is 0 (uniform) or more. */
void zipf_init(struct zipf *zipf, uint64_t key_count, double exponent, uint64_t seed);

uint64_t zipf_next_rank(struct zipf *zipf);

/* The key of a rank: a bijection onto random-looking values, the same for every seed. */
int64_t zipf_key(uint64_t rank);

/* Draw the keys of the next count ranks. */
void zipf_fill(struct zipf *zipf, int64_t *keys_out, size_t count);

#ifdef __cplusplus
}
#endif
#endif
