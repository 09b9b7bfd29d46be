/* XXH3-64, and its inverse on inputs of 8 bytes, where each of its steps is a bijection. */
#include "base/text_key.h"

#include <string.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

int64_t key_of_text(const char *text, size_t bytes)
{
    return (int64_t)XXH3_64bits(text, bytes);
}

static uint64_t rotate_left(uint64_t x, unsigned bits)
{
    return x << bits % 64 | x >> (64 - bits % 64) % 64;
}

void text_of_key(int64_t key, char text_out[8])
{
    const uint64_t INVERSE_MULTIPLIER = 0x2AB9C720D1024AD, SECRET = 0xC73AB174C5ECD5A2;
    uint64_t x = (uint64_t)key;
    x ^= x >> 28 ^ x >> 56;
    x *= INVERSE_MULTIPLIER;
    x ^= (x >> 35) + 8;
    x *= INVERSE_MULTIPLIER;
    /* The step x ^= rotl(x, 49) ^ rotl(x, 24) has order 64, so its 63rd power undoes it. Its power
     * 2^k is the same step with 2^k times the rotations. */
    for (unsigned k = 0; k < 6; k++) x ^= rotate_left(x, 49U << k) ^ rotate_left(x, 24U << k);
    memcpy(text_out, &(uint64_t){rotate_left(x ^ SECRET, 32)}, 8);
}
