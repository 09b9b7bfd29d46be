/* The set-up that the tests of the suite gpu share. model.c declares that suite. */
#ifndef TESTS_GPU_TRAINING_H
#define TESTS_GPU_TRAINING_H

#include "device_arrays.h"

static inline embtier_tier_stats gpu_stats(void)
{
    return tier_of(rig.store, EMBTIER_TIER_GPU);
}

static inline void start(void)
{
    embtier_store_options options = gpu_options();
    rig_start(&options);
}

static inline void train(const char *name, struct keys keys)
{
    rig_lookup(name, keys);
    rig_apply(name, keys);
}

/* Starts a table whose rows are all on the GPU, and newer there than on the host. */
static inline void start_dirty(uint32_t dim, embtier_optimizer_kind kind, size_t rows)
{
    start();
    rig_create("t", dim, kind);
    rig_upsert("t", keys_run(0, rows));
    rig_commit("before");
    train("t", keys_run(0, rows));
    COMPARE(gpu_stats().rows, ==, rows);
    COMPARE(stats_of(rig.store).dirty_bytes, ==,
            rows * 4 * (dim + model_find(rig.live, "t")->slot_floats));
}

#endif
