/* The interrupt check stops each long call, which then changes nothing. */
#include "rig.h"

RIG_SUITE(interrupts);

static bool count_and_stop(void *asked)
{
    ++*(int *)asked;
    return true;
}

#define STOPPED(call) REFUSED(call, EMBTIER_INTERRUPTED, "interrupted")

Test(interrupts, each_long_call_stops_and_works_once_the_check_is_gone)
{
    rig_start(NULL);
    rig_create("t", 16, EMBTIER_ADAGRAD);
    rig_apply("t", keys_run(0, 8000));
    OK(mirror_snapshot(&rig, "base"));
    struct model *base = model_clone(rig.live);
    embtier_store *reader = open_reader("store", MIB);
    embtier_store *copy = open_writer("base");
    rig_apply("t", keys_every(0, 2000, 4));
    OK(mirror_export_delta(&rig, "delta", "base"));

    int asked = 0;
    embtier_set_interrupt_check(count_and_stop, &asked);
    struct model_spec spec = model_spec("copy", 16, EMBTIER_SGD);
    embtier_store_options options = rig_options();
    options.readonly = true;
    STOPPED(try_open(&options));
    STOPPED(embtier_refresh(reader));
    STOPPED(mirror_compact(&rig));
    STOPPED(mirror_snapshot(&rig, "unmade"));
    STOPPED(embtier_restore("base", "unmade"));
    STOPPED(mirror_export_delta(&rig, "unmade", "base"));
    STOPPED(embtier_apply_delta(copy, "delta"));
    STOPPED(embtier_publish(copy, "store", NULL));
    STOPPED(embtier_verify("store", NULL));
    STOPPED(mirror_restrict(&rig, "t", 1, EMBTIER_BY_FREQUENCY));
    STOPPED(mirror_expire(&rig, "t", 0));
    STOPPED(mirror_remove_small(&rig, "t", 100));
    STOPPED(mirror_create_from(&rig, &spec, rig_table("t"), rig.live->tables[0]));
    REQUIRE(asked >= 13 && !path_exists("unmade"));
    SAME(base, reader);
    SAME(base, copy);
    rig_check();

    embtier_set_interrupt_check(NULL, NULL);
    OK(embtier_refresh(reader));
    OK(embtier_apply_delta(copy, "delta"));
    SAME(rig.live, reader);
    SAME(rig.live, copy);
    OK(mirror_compact(&rig));
    embtier_abandon(reader);
    embtier_abandon(copy);
    model_free(base);
}

Test(interrupts, calls_on_rows_and_commits_go_through)
{
    int asked = 0;
    embtier_store_options options = rig_options();
    options.background = false;
    rig_start(&options);
    rig_create("t", 16, EMBTIER_ADAGRAD);
    embtier_set_interrupt_check(count_and_stop, &asked);
    for (int step = 0; step < 5; step++) {
        rig_apply("t", keys_random(8000, 8000));
        rig_commit("");
    }
    embtier_set_interrupt_check(NULL, NULL);
    COMPARE(asked, >, 0); /* The compaction that the applies triggered called the check. */
    rig_reopen();
    rig_check();
}
