/* The inputs that the tests of ops/ share. Nothing here needs Criterion. */
#ifndef TESTS_OPS_SAMPLES_H
#define TESTS_OPS_SAMPLES_H

#include "ops/ops.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define COUNT_OF(array) (sizeof(array) / sizeof(array)[0])

/* Every width of every set, with and without a tail. */
static const size_t DIMS[] = {1,  2,  3,  4,  7,  8,  9,   15,  16,  17,
                              31, 48, 63, 64, 65, 95, 128, 255, 1025};

/* Every branch of every optimizer. */
static const embtier_optimizer OPTIMIZERS[] = {
    {.kind = EMBTIER_SGD},
    {.kind = EMBTIER_SGD, .weight_decay = 0.1},
    {.kind = EMBTIER_SGD, .momentum = 0.9},
    {.kind = EMBTIER_SGD, .momentum = 0.7, .nesterov = true, .weight_decay = 0.1},
    {.kind = EMBTIER_ADAGRAD, .eps = 1e-10},
    {.kind = EMBTIER_ADAGRAD,
     .eps = 0.1,
     .initial_accumulator = 0.3,
     .lr_decay = 0.1,
     .weight_decay = 0.1},
    {.kind = EMBTIER_ROWWISE_ADAGRAD, .eps = 1e-8},
    {.kind = EMBTIER_ROWWISE_ADAGRAD, .eps = 0.1, .initial_accumulator = 0.3, .weight_decay = 0.1},
    {.kind = EMBTIER_ADAM, .eps = 1e-8, .beta1 = 0.9, .beta2 = 0.999},
    {.kind = EMBTIER_ADAM,
     .eps = 0.1,
     .beta1 = 0.3,
     .beta2 = 0.7,
     .weight_decay = 0.1,
     .amsgrad = true},
    {.kind = EMBTIER_ADAMW, .eps = 1e-8, .beta1 = 0.9, .beta2 = 0.999, .weight_decay = 0.1},
    {.kind = EMBTIER_ADAMW, .eps = 0.1, .beta2 = 0.7, .weight_decay = 0.3, .amsgrad = true},
    {.kind = EMBTIER_RMSPROP, .eps = 1e-8, .alpha = 0.99},
    {.kind = EMBTIER_RMSPROP, .eps = 0.1, .alpha = 0.9, .centered = true},
    {.kind = EMBTIER_RMSPROP, .eps = 0.1, .alpha = 0.9, .momentum = 0.7, .weight_decay = 0.1},
    {.kind = EMBTIER_RMSPROP, .eps = 0.01, .alpha = 0.9, .momentum = 0.7, .centered = true},
    {.kind = EMBTIER_FTRL, .lr_power = -0.5, .initial_accumulator = 0.1},
    {.kind = EMBTIER_FTRL,
     .lr_power = -0.5,
     .l1 = 0.7,
     .l2 = 0.3,
     .l2_shrinkage = 0.1,
     .beta = 0.2},
    {.kind = EMBTIER_FTRL, .initial_accumulator = 0.1, .l1 = 0.1, .l2 = 0.3},
};

static inline uint32_t next_random(uint64_t *state)
{
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*state >> 32);
}

/* From -1 to 1. */
static inline float random_float(uint64_t *state)
{
    return (float)(next_random(state) / 2147483648.0 - 1);
}

static inline uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Zeros that end at an unreadable page, since sanitizers do not see masked loads and stores.
 * They last until the test's process ends. */
static inline void *guarded(size_t bytes)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE), usable = (bytes + page - 1) / page * page;
    char *start =
        mmap(NULL, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + usable, page, PROT_NONE) != 0) abort();
    return start + usable - bytes;
}

/* The sets that run here, scalar first, ended by NULL. */
static inline const struct kernels *const *all_sets(void)
{
    static const struct kernels *sets[EMBTIER_SIMD_NEON + 1];
    if (sets[0]) return sets;
    size_t count = 0;
    for (int path = EMBTIER_SIMD_SCALAR; path <= EMBTIER_SIMD_NEON; path++) {
        sets[count] = kernels_select((embtier_simd_path)path);
        if (sets[count]) count++;
    }
    if (count == 0) abort();
    return sets;
}

/* A step with no scaling or clipping. */
static inline struct step step_of(const embtier_optimizer *optimizer, struct row_format format,
                                  uint64_t number, double lr)
{
    return (struct step){optimizer, format, number, 0, lr, 1, INFINITY, INFINITY, INFINITY};
}

#endif
