/* What only the simulated GPU can show: the bytes copied to and from the device, device failures,
 * and that the simulation itself catches misuse. */
#include "device_arrays.h"
#include "shim/shim.h"
#include "tiers/gpu/driver.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

RIG_SUITE(simulated);

static void start_training(void)
{
    embtier_store_options options = gpu_options();
    options.background = false;
    rig_start(&options);
    rig_create("t", 256, EMBTIER_ADAGRAD); /* The GPU has 480 slots for it. */
    rig_upsert("t", keys_run(0, 900));
    rig_commit("start");
    rig_lookup("t", keys_run(0, 200));
    rig_apply("t", keys_run(0, 200));
}

Test(simulated, a_step_that_all_hits_copies_no_keys_or_rows)
{
    start_training();
    struct keys keys = keys_random(3000, 200);
    embtier_call_options options = call_options();
    options.memory = EMBTIER_MEMORY_DEVICE;
    options.stream = device_stream();
    const int64_t *device_keys = device_copy(keys.at, keys.count * sizeof *keys.at);
    float *rows = device_copy(rig_random_floats(keys.count * 256), keys.count * 1024);
    shim_card.bytes_to_host = shim_card.bytes_to_device = 0;
    OK(embtier_lookup(rig_table("t"), device_keys, keys.count, rows, &options));
    OK(embtier_apply(rig_table("t"), device_keys, keys.count, rows, &options));
    COMPARE(shim_card.bytes_to_device, ==, 0);
    COMPARE(shim_card.bytes_to_host, ==, 3 * sizeof(struct gpu_tally));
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
        COMPARE(shim_card.used_bytes, >=, 600 * MIB);
        COMPARE(shim_card.used_bytes, <, 601 * MIB);
    }
    options.path = NULL;
    REFUSED(try_open(&options), EMBTIER_NO_MEMORY, "gpu is 600 MiB, but GPU 0 has 423");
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
    COMPARE(refusals, >, 3);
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

static void give_a_kernel_host_memory(void)
{
    struct slots_job job = {.places = &(uint32_t){PLACE_PADDING}};
    gpu_driver.forget(&job, 1, NULL);
    gpu_driver.wait(NULL);
}

static void leave_out_half_of_a_warp(void)
{
    gpu_driver.list_dirty(&(struct slots_job){0}, 16, NULL);
    gpu_driver.wait(NULL);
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
