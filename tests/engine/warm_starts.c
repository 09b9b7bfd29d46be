/* A table that starts from another's rows. */
#include "rig.h"

RIG_SUITE(warm_starts);

enum { KEYS = 2500, DIM = 33 };

static embtier_table *start_trained(const char *path)
{
    embtier_store_options options = rig_options();
    options.path = path;
    rig_start(&options);
    embtier_table *source = rig_create("source", DIM, EMBTIER_ADAM);
    rig_apply("source", keys_run(0, KEYS));
    rig_apply("source", keys_random(500, KEYS));
    return source;
}

Test(warm_starts, with_no_options_the_copy_is_the_source_and_trains_apart_from_it)
{
    embtier_table *source = start_trained("store");
    struct model_spec spec = rig.live->tables[0]->spec;
    memcpy(spec.name, "copy", 5);
    embtier_table *copy;
    OK(embtier_table_create_from(rig.store, "copy", NULL, source, &copy));
    COMPARE(model_create_from(rig.live, &spec, rig.live->tables[0])->step, ==, 2);
    rig_apply("copy", keys_random(500, KEYS + 500));
    rig_remove("source", keys_run(0, 500));
    REFUSED(embtier_table_create_from(rig.store, "copy", NULL, source, &copy), EMBTIER_EXISTS,
            "copy");
    embtier_table_options options;
    embtier_table_options_init(&options, sizeof options);
    options.exist_ok = true;
    OK(embtier_table_create_from(rig.store, "copy", &options, source, &copy));
    rig_reopen();
    rig_check();
}

Test(warm_starts, one_that_fails_leaves_a_replica_ready_for_its_next_delta)
{
    start_trained("store");
    OK(mirror_upsert(&rig, "source", &(int64_t){-5}, 1, (float[DIM]){1e30F}, NULL));
    OK(mirror_snapshot(&rig, "base"));
    OK(embtier_restore("base", "replica"));
    rig_apply("source", keys_run(0, 10));
    OK(embtier_export_delta(rig.store, "delta", "base"));

    embtier_store *replica = open_writer("replica");
    embtier_table_options options;
    embtier_table_options_init(&options, sizeof options);
    options.row_type = EMBTIER_FLOAT16;
    REFUSED(embtier_table_create_from(replica, "copy", &options, rig_table("source"),
                                      &(embtier_table *){NULL}),
            EMBTIER_INVALID, "cannot hold");
    OK(embtier_apply_delta(replica, "delta"));
    SAME(rig.live, replica);
    OK(embtier_close(replica));
}

Test(warm_starts, from_a_reader_of_another_store_with_a_new_optimizer_or_row_type)
{
    start_trained("old");
    OK(mirror_close(&rig));
    struct model_table *model = model_table_clone(rig.live->tables[0]);
    embtier_store *old = open_reader("old", MIB);
    embtier_table *source;
    OK(embtier_table_open(old, "source", &source));
    struct model_spec specs[] = {model_spec("same slots", DIM, EMBTIER_ADAMW),
                                 model_spec("half", DIM, EMBTIER_ADAM),
                                 model_spec("more slots", DIM, EMBTIER_ADAM),
                                 model_spec("as many", DIM, EMBTIER_FTRL),
                                 model_spec("source", DIM, EMBTIER_ROWWISE_ADAGRAD),
                                 model_spec("served", DIM, EMBTIER_SGD)};
    specs[1].row_type = EMBTIER_FLOAT16;
    specs[2].optimizer.amsgrad = true;
    specs[4].row_type = EMBTIER_BFLOAT16;
    specs[4].admit_after = 3;
    specs[5].row_type = EMBTIER_INT8;
    rig_start(NULL);
    for (size_t i = 0; i < COUNT_OF(specs); i++) {
        OK(mirror_create_from(&rig, &specs[i], source, model));
        COMPARE(rig.live->tables[i]->step, ==, i < 2 ? 2 : 0);
        if (i < 5) rig_apply(specs[i].name, keys_random(200, KEYS + 500));
    }
    OK(embtier_close(old));
    model_table_free(model);
    rig_reopen();
    rig_check();
}

Test(warm_starts, one_that_cannot_finish_leaves_no_table)
{
    embtier_table *source = start_trained("store");
    const struct model_table *model = rig.live->tables[0];
    struct model_spec spec = model_spec("copy", DIM + 1, EMBTIER_SGD);
    REFUSED(mirror_create_from(&rig, &spec, source, model), EMBTIER_INVALID, "dim");
    spec.dim = DIM;
    spec.row_type = EMBTIER_INT32;
    spec.initializer.kind = EMBTIER_CONSTANT;
    REFUSED(mirror_create_from(&rig, &spec, source, model), EMBTIER_INVALID, "int32");
    OK(mirror_upsert(&rig, "source", &(int64_t){4242}, 1, (float[DIM]){1e6F}, NULL));
    spec.row_type = EMBTIER_FLOAT16;
    REFUSED(mirror_create_from(&rig, &spec, source, model), EMBTIER_INVALID, "4242");

    struct mirror memory;
    embtier_store_options options = rig_options();
    options.path = NULL;
    mirror_init(&memory, &options);
    OK(mirror_open(&memory));
    REFUSED(mirror_create_from(&memory, &model->spec, source, model), EMBTIER_FULL, "dram");
    SAME(memory.live, memory.store);
    COMPARE(tier_of(memory.store, EMBTIER_TIER_DRAM).rows, ==, 0);
    mirror_free(&memory);
    rig_reopen();
    rig_check();
}
