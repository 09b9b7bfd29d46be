/* Zipf ranks by rejection-inversion, the method of Hörmann and Derflinger.
 *
 * Draw a point under the curve x^-s by inverting its integral, and round it to k. The curve is
 * convex, so its area from k - 1/2 to k + 1/2 is at least k^-s. Keeping only the last k^-s of that
 * area gives k exactly its odds, and nearly every draw is kept. */
#include "zipf.h"

#include <math.h>

#define GOLDEN_STEP UINT64_C(0x9e3779b97f4a7c15)

/* The output function of SplitMix64. Each step can be undone, so it is a bijection. */
static uint64_t mix(uint64_t x)
{
    x = (x ^ x >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ x >> 27) * UINT64_C(0x94d049bb133111eb);
    return x ^ x >> 31;
}

static double next_unit(struct zipf *zipf)
{
    zipf->random_state += GOLDEN_STEP;
    return (double)(mix(zipf->random_state) >> 11) * 0x1p-53;
}

/* Returns the area under the curve from 1 to x. expm1 and log1p keep it accurate as s nears 1. */
static double area_to(const struct zipf *zipf, double x)
{
    double power = 1 - zipf->exponent;
    return power == 0 ? log(x) : expm1(power * log(x)) / power;
}

static double point_at(const struct zipf *zipf, double area)
{
    double power = 1 - zipf->exponent;
    return exp(power == 0 ? area : log1p(fmax(power * area, -1)) / power);
}

static double min_accepted_area(const struct zipf *zipf, double k)
{
    return area_to(zipf, k + 0.5) - pow(k, -zipf->exponent);
}

void zipf_init(struct zipf *zipf, uint64_t key_count, double exponent, uint64_t seed)
{
    /* With an exponent above 64, the probability of any rank after the first is below a double's
     * resolution. */
    *zipf = (struct zipf){
        .key_count = key_count, .random_state = mix(seed), .exponent = fmin(exponent, 64)};
    zipf->area_low = min_accepted_area(zipf, 1);
    zipf->area_high = area_to(zipf, (double)key_count + 0.5);
    zipf->squeeze_distance = 2 - point_at(zipf, min_accepted_area(zipf, 2));
}

uint64_t zipf_next_rank(struct zipf *zipf)
{
    for (;;) {
        double area = zipf->area_low + next_unit(zipf) * (zipf->area_high - zipf->area_low);
        double x = point_at(zipf, area);
        double k = fmin(fmax(floor(x + 0.5), 1), (double)zipf->key_count);
        if (k - x <= zipf->squeeze_distance || area >= min_accepted_area(zipf, k))
            return (uint64_t)k - 1;
    }
}

int64_t zipf_key(uint64_t rank)
{
    return (int64_t)mix((rank + 1) * GOLDEN_STEP);
}

void zipf_fill(struct zipf *zipf, int64_t *keys_out, size_t count)
{
    for (size_t i = 0; i < count; i++) keys_out[i] = zipf_key(zipf_next_rank(zipf));
}
