/* Small integer helpers: bounds, rounding, bitmaps and the invertible hash. */
#ifndef BASE_BITS_H
#define BASE_BITS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(size_t) == 8,
               "embtier needs a 64-bit little-endian machine");

#define KIB UINT64_C(1024)
#define MIB (1024 * KIB)
#define GIB (1024 * MIB)

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t clamp(uint64_t value, uint64_t low, uint64_t high)
{
    return min_u64(max_u64(value, low), high);
}

static inline uint64_t divide_up(uint64_t value, uint64_t unit)
{
    return (value + unit - 1) / unit;
}

static inline uint64_t round_up(uint64_t value, uint64_t unit)
{
    return divide_up(value, unit) * unit;
}

/* Returns the logarithm rounded down, or 0 for 0. */
static inline uint32_t log2_of(uint64_t value)
{
    return 63 - (uint32_t)__builtin_clzll(value | 1);
}

/* A comparison for qsort and bsearch, of items that begin with a uint64_t. */
static inline int compare_u64(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static inline size_t bitmap_words(size_t bits)
{
    return divide_up(bits, 64);
}

static inline bool bit_get(const uint64_t *bitmap, size_t bit)
{
    return bitmap[bit / 64] >> (bit % 64) & 1;
}

static inline void bit_set(uint64_t *bitmap, size_t bit)
{
    bitmap[bit / 64] |= UINT64_C(1) << (bit % 64);
}

static inline void bit_clear(uint64_t *bitmap, size_t bit)
{
    bitmap[bit / 64] &= ~(UINT64_C(1) << (bit % 64));
}

/* Returns the first set bit at or after from, or 64 * words if there is none. */
static inline size_t bit_next(const uint64_t *bitmap, size_t words, size_t from)
{
    for (size_t word = from / 64; word < words; word++) {
        uint64_t bits = bitmap[word];
        if (word == from / 64) bits &= UINT64_MAX << (from % 64);
        if (bits) return word * 64 + (size_t)__builtin_ctzll(bits);
    }
    return words * 64;
}

static inline uint64_t bit_count(const uint64_t *bitmap, size_t words)
{
    uint64_t count = 0;
    for (size_t word = 0; word < words; word++)
        count += (uint64_t)__builtin_popcountll(bitmap[word]);
    return count;
}

/* A 64-bit hash that unmix inverts, so an index that holds hashes need not hold keys. Checksums use
 * it too, which makes it part of the stored format. */
static inline uint64_t mix(uint64_t x)
{
    x *= UINT64_C(0x9E3779B97F4A7C15);
    x ^= x >> 32;
    x *= UINT64_C(0xD6E8FEB86659FD93);
    return x ^ x >> 32;
}

static inline uint64_t unmix(uint64_t x)
{
    x ^= x >> 32;
    x *= UINT64_C(0xCFEE444D8B59A89B);
    x ^= x >> 32;
    return x * UINT64_C(0xF1DE83E19937733D);
}

#endif
