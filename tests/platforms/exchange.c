/* A store passes between two architectures. Each runs the same seeded training beside the model, so
 * the reader's model holds the bits that its own architecture computes. EMBTIER_EXCHANGE names the
 * directory that one writes and the other reads. */
#include "rig.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

RIG_SUITE(exchange);

enum { KEYS = 1500, CALL_KEYS = 600 };

static void create_tables(void)
{
    const embtier_row_type types[] = {EMBTIER_FLOAT32, EMBTIER_FLOAT16, EMBTIER_BFLOAT16};
    const embtier_optimizer_kind optimizers[] = {
        EMBTIER_SGD,     EMBTIER_ADAGRAD, EMBTIER_ROWWISE_ADAGRAD, EMBTIER_ADAM, EMBTIER_ADAMW,
        EMBTIER_RMSPROP, EMBTIER_FTRL};
    for (uint32_t t = 0; t < COUNT_OF(optimizers); t++) {
        struct model_spec spec = model_spec("", 5 + 9 * t, optimizers[t]);
        (void)snprintf(spec.name, sizeof spec.name, "table %u", t);
        spec.row_type = types[t % COUNT_OF(types)];
        if (t % 2) spec.key_type = EMBTIER_KEY_TEXT;
        rig_create_as(&spec);
    }
}

static void train(void)
{
    for (size_t t = 0; t < rig.live->table_count; t++) {
        const char *name = rig.live->tables[t]->spec.name;
        rig_apply(name, keys_random(CALL_KEYS, KEYS));
        rig_remove(name, keys_random(CALL_KEYS / 20, KEYS));
    }
}

/* Leaves the rig open at "store", with packed rows and rows in the log, and the snapshot "base" and
 * the "delta" from it. */
static void make_files(void)
{
    rig_start(NULL);
    create_tables();
    train();
    train();
    OK(mirror_pack(&rig));
    OK(mirror_snapshot(&rig, "base"));
    train();
    OK(mirror_export_delta(&rig, "delta", "base"));
    embtier_stats stats = stats_of(rig.store);
    REQUIRE(stats.packed_rows > 0 && stats.packed_rows < stats.rows);
    rig_check();
    OK(mirror_close(&rig));
}

static void enter_exchange(void)
{
    const char *directory = getenv("EMBTIER_EXCHANGE");
    REQUIRE(directory && chdir(directory) == 0);
}

Test(exchange, write)
{
    enter_exchange();
    make_files();
}

Test(exchange, read)
{
    make_files();
    enter_exchange();
    require_store_holds("store", rig.live);

    OK(embtier_restore("base", "copy"));
    embtier_store *copy = open_writer("copy");
    OK(embtier_apply_delta(copy, "delta"));
    OK(embtier_close(copy));
    require_store_holds("copy", rig.live);

    /* The rig's path is relative, so training now goes on in the other architecture's store. */
    OK(mirror_open(&rig));
    train();
    OK(mirror_compact(&rig));
    rig_check();
}
