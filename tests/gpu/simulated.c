/* What only the simulated GPU can show: a step's launches, waits and copies, device failures,
 * and that the simulation itself catches misuse. */
#include "device_arrays.h"
#include "engine/core/store.h"
#include "shim/shim.h"
#include "tiers/gpu/driver.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

RIG_SUITE(simulated);

static void start_training(void)
{
    embtier_store_options options = gpu_options();
    options.background = false;
    rig_start(&options);
    rig_create("t", 256, EMBTIER_ADAGRAD); /* The GPU has 416 slots for it. */
    rig_upsert("t", keys_run(0, 900));
    rig_commit("start");
    rig_lookup("t", keys_run(0, 200));
    rig_apply("t", keys_run(0, 200));
}

static void await_gpu_rows(uint64_t rows)
{
    for (int waits = 0; tier_of(rig.store, EMBTIER_TIER_GPU).rows < rows && waits < 30000; waits++)
        nanosleep(&(struct timespec){0, 1000000}, NULL);
    COMPARE(tier_of(rig.store, EMBTIER_TIER_GPU).rows, ==, rows);
}

/* ---- What a step asks of the card ---- */

enum { TABLES = 26, BAGS = 24, BAG_KEYS = 4, KEYS = BAGS * BAG_KEYS, DIM = 16 };

/* Pooled features on the device. Each has one table, and the same keys. */
static struct {
    embtier_feature features[TABLES];
    embtier_call_options options;
    size_t count;
} step;

static void start_tables(size_t count, uint64_t gpu_bytes)
{
    embtier_store_options options = gpu_options();
    options.gpu_bytes = gpu_bytes;
    options.dram_bytes = 16 * MIB;
    rig_start(&options);
    int64_t offsets[BAGS + 1];
    for (int64_t bag = 0; bag <= BAGS; bag++) offsets[bag] = bag * BAG_KEYS;
    step.options = call_options();
    step.options.memory = EMBTIER_MEMORY_DEVICE;
    step.options.stream = device_stream();
    step.options.combiner = EMBTIER_MEAN;
    step.count = count;
    for (size_t t = 0; t < count; t++) {
        char name[] = {(char)('a' + t), 0};
        rig_create(name, DIM, EMBTIER_ADAM);
        float *rows = device_copy(rig_random_floats((size_t)BAGS * DIM), sizeof(float[BAGS][DIM]));
        step.features[t] = (embtier_feature){sizeof *step.features,
                                             rig_table(name),
                                             NULL,
                                             KEYS,
                                             device_copy(offsets, sizeof offsets),
                                             BAGS,
                                             rows,
                                             rows,
                                             &step.options};
    }
}

static void use_keys(struct keys keys)
{
    const int64_t *on_device = device_copy(keys.at, KEYS * sizeof *keys.at);
    for (size_t t = 0; t < step.count; t++) step.features[t].keys = on_device;
}

/* Returns what a lookup and an apply ask of the card, with the tables' norms between them if clips.
 */
static struct shim_tally count_step(bool clips)
{
    double norms[TABLES];
    *shim_counts() = (struct shim_tally){0};
    OK(embtier_lookup_many(rig.store, step.features, step.count));
    if (clips) OK(embtier_table_gradient_norms(rig.store, step.features, step.count, norms));
    OK(embtier_apply_many(rig.store, step.features, step.count));
    return *shim_counts();
}

Test(simulated, a_step_over_26_tables_asks_no_more_of_the_card_than_one_table_does)
{
    struct shim_tally all_hit[2], new_keys[2];
    for (size_t many = 0; many < 2; many++) {
        start_tables(many ? TABLES : 1, 32 * MIB);
        use_keys(keys_random(KEYS, 60));
        for (int warming = 0; warming < 4; warming++) count_step(true);
        shim_card.bytes_to_host = 0;
        struct shim_tally counts = all_hit[many] = count_step(false);
        COMPARE(counts.launches, ==, 15);
        COMPARE(counts.sorts, ==, 1);
        COMPARE(counts.waits, ==, 2);
        COMPARE(counts.device_allocations + counts.pinned_allocations, ==, 0);
        COMPARE(shim_card.bytes_to_host, ==, 2 * step.count * sizeof(struct gpu_tally));
        COMPARE(count_step(true).waits, ==, 3);

        use_keys(keys_run(1000, KEYS));
        *shim_counts() = (struct shim_tally){0};
        OK(embtier_apply_many(rig.store, step.features, step.count));
        new_keys[many] = *shim_counts();
        device_release();
    }
    cr_expect_arr_eq(&all_hit[0], &all_hit[1], sizeof *all_hit);
    COMPARE(new_keys[1].launches, ==, new_keys[0].launches);
    COMPARE(new_keys[1].copies, ==, new_keys[0].copies);
    COMPARE(new_keys[1].waits, <=, new_keys[0].waits + 1); /* Its pinned memory may grow. */
}

Test(simulated, a_prefetch_waits_for_nothing_and_still_brings_its_rows)
{
    start_tables(3, 4 * MIB);
    rig_upsert("a", keys_run(0, KEYS));
    use_keys(keys_run(0, KEYS));
    *shim_counts() = (struct shim_tally){0};
    OK(embtier_prefetch_many(rig.store, step.features, step.count));
    COMPARE(shim_counts()->waits + shim_counts()->launches, ==, 0);
    await_gpu_rows(KEYS);
    device_release();
}

static void no_update(void)
{
    abort();
}

Test(simulated, the_cpu_neither_initializes_nor_steps_a_key)
{
    embtier_store_options options = gpu_options();
    options.gpu_bytes = 4 * MIB;
    rig_start(&options);
    struct model_spec spec = model_spec("counted", 8, EMBTIER_ADAGRAD);
    spec.admit_after = 2;
    rig_create_as(&spec);
    rig_create("t", 8, EMBTIER_ADAM);
    const struct kernels **kernels = &rig.store->kernels, *real = *kernels;
    struct kernels without = *real;
    without.update = (__typeof__(without.update))no_update;
    without.sum = (__typeof__(without.sum))no_update;
    without.initialize = (__typeof__(without.initialize))no_update;
    *kernels = &without;
    for (int number = 0; number < 200; number++) {
        struct keys keys = keys_random(8, 1000);
        rig_lookup("t", keys);
        rig_apply("t", keys);
    }
    without.initialize = real->initialize; /* The counts of admit_after are the host's own rows. */
    for (int number = 0; number < 10; number++) rig_apply("counted", keys_random(8, 30));
    *kernels = real;
    rig_check();
}

Test(simulated, work_that_is_still_queued_comes_before_a_call_on_another_stream)
{
    start_training();
    struct keys keys = keys_run(0, 200);
    float *gradients = rig_random_floats(keys.count * 256);
    embtier_call_options options = call_options();
    REQUIRE(!model_apply(model_find(rig.live, "t"), keys.at, keys.count, gradients, &options));
    options.memory = EMBTIER_MEMORY_DEVICE;
    options.stream = device_stream();
    OK(embtier_apply(rig_table("t"), device_copy(keys.at, keys.count * 8), keys.count,
                     device_copy(gradients, keys.count * 1024), &options));
    rig_lookup("t", keys);
    device_release();
}

Test(simulated, an_upsert_or_prefetch_on_another_stream_sees_a_queued_lookups_output)
{
    start_tables(2, 4 * MIB);
    struct keys keys = keys_run(0, 1), wanted = keys_run(1000, DIM / 2);
    float row[DIM], copied[DIM]; /* The row's bytes are keys too. */
    memcpy(row, wanted.at, sizeof row);
    OK(embtier_upsert(rig_table("a"), keys.at, 1, row, NULL));
    rig_upsert("b", wanted);
    const int64_t *key = device_copy(keys.at, sizeof *keys.at);
    for (int warming = 0; warming < 2; warming++)
        OK(embtier_lookup(rig_table("a"), key, 1, device_copy(row, sizeof row), &step.options));
    embtier_call_options other = step.options;
    REQUIRE(gpu_driver.stream_make(&other.stream) == 0);

    void *out = device_copy(rig_random_floats(DIM), sizeof row);
    OK(embtier_lookup(rig_table("a"), key, 1, out, &step.options));
    OK(embtier_upsert(rig_table("b"), key, 1, out, &other));
    OK(embtier_lookup(rig_table("b"), keys.at, 1, copied, NULL));
    cr_expect_arr_eq(copied, row, sizeof row);

    uint64_t rows = tier_of(rig.store, EMBTIER_TIER_GPU).rows + wanted.count;
    out = device_copy(rig_random_floats(DIM), sizeof row);
    OK(embtier_lookup(rig_table("a"), key, 1, out, &step.options));
    OK(embtier_prefetch(rig_table("b"), out, wanted.count, &other));
    await_gpu_rows(rows);

    use_keys(keys_run(0, KEYS));
    step.features[1].options = &other;
    REFUSED(embtier_lookup_many(rig.store, step.features, 2), EMBTIER_INVALID,
            "name different streams");
    device_release();
}

Test(simulated, results_do_not_depend_on_the_order_of_blocks)
{
    for (shim_card.seed = 1; shim_card.seed <= 3; shim_card.seed++) {
        rig_case("seed %" PRIu64, shim_card.seed);
        start_training();
        struct keys keys = keys_random(700, 1000);
        for (size_t i = 0; i < keys.count; i += 4) keys.at[i] = 5;
        rig_lookup("t", keys);
        rig_apply("t", keys);
        rig_check();
    }
}

/* ---- Memory, devices and graphs ---- */

Test(simulated, no_call_takes_device_memory_beyond_the_budget)
{
    start_training();
    shim_card.total_bytes = shim_card.used_bytes; /* As if PyTorch had cached all the rest. */
    struct keys keys = keys_random(1000, 1500);
    rig_lookup("t", keys);
    rig_apply("t", keys);
    rig_commit("");
    rig_check();
    COMPARE(shim_card.used_bytes, ==, MIB);
}

Test(simulated, a_graph_that_another_thread_captures_has_no_effect)
{
    start_tables(1, MIB);
    rig_upsert("a", keys_run(0, 200));
    shim_card.capturing_elsewhere = true;
    rig_prefetch("a", keys_run(0, 100));
    await_gpu_rows(100);
    rig_apply("a", keys_run(0, 300));
    rig_reopen();
    rig_check();
    /* This thread has its own mode back. */
    COMPARE(gpu_driver.wait(NULL), !=, 0);
    shim_card.capturing_elsewhere = false;
    device_release();
}

Test(simulated, the_budget_is_held_from_the_open_and_all_is_freed_at_the_close)
{
    embtier_store_options options = gpu_options();
    options.gpu_bytes = 600 * MIB;
    rig_start(&options);
    rig_create("t", 8, EMBTIER_SGD);
    rig_apply("t", keys_run(0, 100));
    rig_lookup("t", keys_run(0, 100));
    for (int call = 0; call < 3; call++) {
        if (call == 1) OK(mirror_restrict(&rig, "t", 50, EMBTIER_BY_FREQUENCY));
        if (call == 2) OK(mirror_drop(&rig, "t"));
        COMPARE(shim_card.used_bytes, ==, 600 * MIB);
    }
    options.path = NULL;
    REFUSED(try_open(&options), EMBTIER_NO_MEMORY, "gpu is 600 MiB, but GPU 0 has 424");
    OK(mirror_close(&rig));
    COMPARE(shim_card.used_bytes + shim_card.pinned_bytes, ==, 0);
}

Test(simulated, a_store_on_the_second_device_never_starts_the_first)
{
    embtier_store_options options = rig_options();
    options.gpu_bytes = MIB;
    options.gpu_device = 1;
    rig_start(&options);
    rig_create("t", 8, EMBTIER_SGD);
    rig_apply("t", keys_run(0, 100));
    rig_prefetch("t", keys_run(0, 100));
    rig_lookup("t", keys_run(0, 100));
    rig_apply("t", keys_run(0, 100));
    rig_reopen();
    rig_check();
    REQUIRE(shim_card.started[1] && !shim_card.started[0]);

    /* This thread still has no context, so what it allocates now is on the first device. */
    embtier_call_options call = call_options();
    call.memory = EMBTIER_MEMORY_DEVICE;
    void *array = device_copy(rig_memory(8, 4), 32);
    REFUSED(embtier_lookup(rig_table("t"), array, 1, array, &call), EMBTIER_INVALID,
            "keys is on GPU 0, but the store's tier is on GPU 1");
    call.stream = device_stream();
    REFUSED(embtier_apply(rig_table("t"), NULL, 0, NULL, &call), EMBTIER_INVALID,
            "the stream is on GPU 0");
    device_release();
    rig_commit("it goes on");
}

Test(simulated, a_store_takes_the_current_device_by_default)
{
    struct gpu_context context;
    REQUIRE(gpu_driver.enter(1, &context) == 0);
    COMPARE(embtier_current_gpu(), ==, 1);
    embtier_store_options options = rig_options();
    options.gpu_bytes = MIB;
    rig_start(&options);
    gpu_driver.leave(context);
    rig_create("t", 8, EMBTIER_SGD);
    rig_apply("t", keys_run(0, 100));
    REQUIRE(shim_card.started[1] && !shim_card.started[0]);
}

Test(simulated, a_stream_under_capture_is_refused_and_nothing_is_lost)
{
    start_training();
    shim_card.capturing = device_arrays = true;
    REFUSED(embtier_apply(rig_table("t"), NULL, 0, NULL, NULL), EMBTIER_INVALID, "being captured");
    shim_card.capturing = device_arrays = false;
    rig_reopen();
    rig_check();
}

/* Evicts dirty rows, trains hits, misses and new keys, and commits. */
static embtier_status take_a_step(void)
{
    struct keys keys = keys_run(150, 800);
    embtier_status status = mirror_lookup(&rig, "t", keys.at, keys.count, EMBTIER_MISSING_INITIAL);
    if (status == EMBTIER_OK)
        status =
            mirror_apply(&rig, "t", keys.at, keys.count, rig_random_floats(keys.count * 256), NULL);
    if (status == EMBTIER_OK) status = mirror_remove(&rig, "t", keys.at, 100, NULL);
    return status == EMBTIER_OK ? mirror_commit(&rig, "", 0) : status;
}

Test(simulated, a_refused_allocation_fails_one_call_and_changes_nothing)
{
    uint64_t refusals = 0;
    for (uint64_t number = 1; shim_card.allocations_left == 0; number++) {
        rig_case("allocation %" PRIu64, number);
        start_training();
        shim_card.allocations_left = number;
        embtier_status status = take_a_step();
        if (status == EMBTIER_OK) continue;
        REFUSED(status, EMBTIER_NO_MEMORY, "out of memory");
        refusals++;
        OK(take_a_step());
        require_store_holds("store", rig.live);
    }
    COMPARE(refusals, >, 1);
}

Test(simulated, after_the_card_fails_nothing_is_served_or_committed)
{
    uint64_t number = 1;
    for (; shim_card.operations_left == 0; number += 3) {
        rig_case("operation %" PRIu64, number);
        start_training();
        shim_card.operations_left = number;
        embtier_status status = take_a_step();
        if (shim_card.operations_left) break;
        REFUSED(status, EMBTIER_IO, "GPU 0 failed");
        REFUSED(take_a_step(), EMBTIER_IO, "GPU 0 failed");
        REQUIRE(stats_of(rig.store).refusing_writes);
        struct model *committed = model_clone(rig.committed);
        REFUSED(mirror_close(&rig), EMBTIER_IO, "abandon the store");
        shim_card.broken = false;
        require_store_holds("store", committed);
        model_free(committed);
    }
    COMPARE(number, >, 40);
}

static void read_device_memory_on_the_host(void)
{
    _exit(*(volatile char *)device_copy("", 1));
}

static void launch(enum gpu_kernel kernel, struct slots_job job, uint64_t items)
{
    struct gpu_grid grid = {device_copy(&job, sizeof job),
                            device_copy(&(struct gpu_span){items, 0}, sizeof(struct gpu_span)), 1};
    gpu_driver.launch(kernel, &grid, 1, device_stream());
    gpu_driver.wait(device_stream());
}

static void give_a_kernel_host_memory(void)
{
    launch(GPU_KERNEL_forget, (struct slots_job){.places = &(uint32_t){PLACE_PADDING}}, 1);
}

static void leave_out_half_of_a_warp(void)
{
    launch(GPU_KERNEL_list_dirty, (struct slots_job){0}, 16);
}

static void (*misuse)(void);

static void misuse_quietly(void)
{
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    close(STDERR_FILENO);
    misuse();
}

Test(simulated, a_mixed_up_pointer_or_a_broken_ballot_is_fatal)
{
    void (*const misuses[])(void) = {read_device_memory_on_the_host, give_a_kernel_host_memory,
                                     leave_out_half_of_a_warp};
    for (size_t i = 0; i < COUNT_OF(misuses); i++) {
        int status = 0;
        misuse = misuses[i];
        REQUIRE(waitpid(rig_fork(misuse_quietly), &status, 0) > 0);
        cr_expect(WIFSIGNALED(status), "misuse %zu went unnoticed", i);
    }
}
