/* Versions and rollbacks agree with the model, for the writer, its readers and its replicas. The
 * other random sequences draw these calls too, on each set of tiers, but less often. */
#include "rig.h"

RIG_SUITE(versions);

static struct driver start_driver(uint64_t seed)
{
    struct driver_plan plan = driver_default_plan();
    plan.odds[DRIVER_TAG] = plan.odds[DRIVER_ROLLBACK] = 30;
    plan.odds[DRIVER_KEEP] = plan.odds[DRIVER_UNTAG] = 8;
    plan.odds[DRIVER_DROP] = plan.odds[DRIVER_COMPACT] = plan.odds[DRIVER_ABANDON] = 8;
    plan.key_range = 1500;
    plan.max_keys = 400;
    embtier_store_options options = rig_options();
    options.segment_bytes = 64 * KIB;
    return rig_start_driver(&options, &plan, seed);
}

static void step(struct driver *driver)
{
    embtier_status status = driver_step(driver);
    rig_case("call %" PRIu64 " (%s)", driver->calls, driver->last);
    OK(status);
}

Test(versions, readers_and_a_replica_follow_rollbacks)
{
    struct driver driver = start_driver(1);
    embtier_store *readers[] = {open_reader("store", 32 * MIB), open_reader("store", MIB)};
    OK(mirror_snapshot(&rig, "base"));
    OK(embtier_restore("base", "replica"));
    embtier_store *replica = open_writer("replica");
    for (int call = 1; call <= rig_length(200); call++) {
        step(&driver);
        for (size_t i = 0; i < COUNT_OF(readers); i++) {
            if (call % (i ? 37 : 5)) continue;
            OK(embtier_refresh(readers[i]));
            SAME(rig.committed, readers[i]);
        }
        if (call % 20) continue;
        OK(mirror_export_delta(&rig, "delta", "base"));
        OK(embtier_apply_delta(replica, "delta"));
        SAME(rig.live, replica);
        /* The next delta must bridge a rollback that comes before its base, too. */
        if (call % 40) OK(driver_call(&driver, DRIVER_ROLLBACK));
        tree_remove("base");
        OK(mirror_snapshot(&rig, "base"));
    }
    driver_stop(&driver);
    OK(mirror_check_versions(&rig));
    for (size_t i = 0; i < COUNT_OF(readers); i++) embtier_abandon(readers[i]);
    embtier_abandon(replica);
}

Test(versions, an_open_version_outlasts_its_name_and_then_its_disk_returns)
{
    struct driver driver = start_driver(2);
    for (int round = 0; round < rig_length(4); round++) {
        OK(driver_call(&driver, DRIVER_TAG));
        const struct model_version *version = rig.versions.known;
        struct model *state = model_clone(version->state);
        embtier_store *reader;
        OK(mirror_open_version(&rig, version->name, &reader));
        OK(mirror_untag(&rig, version->name));
        for (int call = 0; call < 30; call++) step(&driver);
        OK(mirror_compact(&rig));
        OK(embtier_refresh(reader));
        SAME(state, reader);
        tree_remove("copy");
        OK(embtier_snapshot(reader, "copy"));
        require_store_holds("copy", state);
        embtier_abandon(reader);
        model_free(state);
    }
    driver_stop(&driver);
    while (rig.versions.known) OK(mirror_untag(&rig, rig.versions.known->name));
    while (rig.live->table_count) OK(driver_call(&driver, DRIVER_DROP));
    rig_commit("empty");
    rig_commit("empty");
    COMPARE(tree_of("store").bytes, <, 128 * KIB);
}

Test(versions, a_delta_starts_at_a_version_only_if_that_is_a_commit)
{
    embtier_tag_options present;
    embtier_tag_options_init(&present, sizeof present);
    present.commit = false;
    rig_start(NULL);
    rig_create("t", 4, EMBTIER_ADAGRAD);
    rig_apply("t", keys_run(0, 300));
    OK(mirror_tag(&rig, "commit", NULL));
    rig_apply("t", keys_run(200, 300));
    OK(mirror_tag(&rig, "present", &present));
    present.before = true;
    REFUSED(embtier_tag(rig.store, "neither", &present), EMBTIER_INVALID, "needs commit");
    rig_remove("t", keys_run(100, 300));
    const char *const names[] = {"commit", "present"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        embtier_store *version;
        OK(mirror_open_version(&rig, names[i], &version));
        OK(embtier_snapshot(version, names[i]));
        embtier_abandon(version);
    }
    REFUSED(embtier_export_delta(rig.store, "delta", "present"), EMBTIER_MISMATCH, "");
    OK(mirror_rollback(&rig, "present", NULL, 0));
    OK(mirror_export_delta(&rig, "delta", "commit"));
    embtier_store *replica = open_writer("commit");
    OK(embtier_apply_delta(replica, "delta"));
    SAME(rig.live, replica);
    embtier_abandon(replica);
}
