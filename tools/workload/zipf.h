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
    /* A point at most this far below its rank is accepted without a test. */
    double squeeze_distance;
};

/* Rank r, from 0 to key_count - 1, has a probability proportional to (r + 1)^-exponent. key_count
 * is 1 to 2^40, and the exponent is 0 (uniform) or more. */
void zipf_init(struct zipf *zipf, uint64_t key_count, double exponent, uint64_t seed);

uint64_t zipf_next_rank(struct zipf *zipf);

/* Returns the key of a rank. The map is a bijection onto random-looking values, and is the same for
 * every seed. */
int64_t zipf_key(uint64_t rank);

/* Draws the keys of the next count ranks. */
void zipf_fill(struct zipf *zipf, int64_t *keys_out, size_t count);

#ifdef __cplusplus
}
#endif
#endif
