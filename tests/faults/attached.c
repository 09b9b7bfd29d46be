/* An attached table's life, with each allocation, open and read failing in turn. A call that fails
 * must succeed when it is repeated, and leak nothing. The independent decoder reads the result.
 * Then the power fails at each change to the disk, and the store must open at a whole commit.
 *
 *   test_attached [every=N] */
#include <string.h>

#include "api/c/options.h"
#include "decoder.h"
#include "disk.h"
#include "harness.h"
#include "memory.h"

enum { ROWS = 300, DIM = 4, REMOVED = 7, WRITTEN = 200 };

static float tensor[ROWS][DIM];
static const float WRITTEN_ROW[DIM] = {-1, -2, -3, -4};

/* Makes a call, and again if the one fault has struck it. */
#define RETRIED(call)                                                                              \
    do {                                                                                           \
        if ((call) != EMBTIER_OK) check_ok(call);                                                  \
    } while (0)

/* The parsers of tensor files do not read the simulated disk, so this goes to the engine. */
static embtier_status attach(embtier_store *store, embtier_table **table_out)
{
    const struct tensor_extent extent = {ROWS, .weights.path = "/tensor"};
    const struct attachment attachment = {EMBTIER_ENCODING_FLOAT32, DIM, .extents = &extent,
                                          .extent_count = 1};
    const embtier_table_options options = {sizeof options, .dim = DIM};
    struct table_definition definition;
    check_ok(read_table_options("t", &options, NULL, &definition, &(bool){false}));
    return engine_attach(store, &definition, &attachment, false, table_out);
}

static void check_row(int64_t key, const void *row)
{
    const void *expected = key == WRITTEN ? WRITTEN_ROW : tensor[key];
    check(key == REMOVED ? !row : row && memcmp(row, expected, sizeof WRITTEN_ROW) == 0,
          "key %d has a wrong row", (int)key);
}

static void check_store(embtier_store *store)
{
    int64_t keys[ROWS];
    float rows[ROWS][DIM];
    uint8_t found[ROWS];
    for (int64_t key = 0; key < ROWS; key++) keys[key] = key;
    embtier_call_options options;
    embtier_call_options_init(&options, sizeof options);
    options.found = found;
    embtier_table *table;
    check_ok(embtier_table_open(store, "t", &table));
    RETRIED(embtier_lookup(table, keys, ROWS, rows, &options));
    for (int64_t key = 0; key < ROWS; key++) check_row(key, found[key] ? rows[key] : NULL);
}

static void check_decoded(const char *directory, const char *delta)
{
    struct model *model = decode(directory, delta);
    for (int64_t key = 0; key < ROWS; key++) {
        const struct model_row *row = model_get(model_find(model, "t"), key);
        check_row(key, row ? row->values : NULL);
    }
    model_free(model);
}

static void live(void)
{
    embtier_store_options options = small_store_options("/store");
    embtier_store *store, *replica;
    embtier_table *table;
    RETRIED(embtier_open(&options, &store));
    RETRIED(embtier_snapshot(store, "/base"));
    RETRIED(attach(store, &table));
    RETRIED(embtier_upsert(table, &(int64_t){WRITTEN}, 1, WRITTEN_ROW, NULL));
    RETRIED(embtier_remove(table, &(int64_t){REMOVED}, 1, NULL, NULL));
    RETRIED(embtier_tag(store, "version", NULL));
    RETRIED(embtier_upsert(table, &(int64_t){0}, 1, WRITTEN_ROW, NULL));
    RETRIED(embtier_rollback(store, "version", NULL, 0));
    RETRIED(embtier_export_delta(store, "/delta", "/base"));
    embtier_abandon(store);

    RETRIED(embtier_open(&options, &store));
    check_store(store);
    embtier_abandon(store);
    RETRIED(embtier_restore("/base", "/replica"));
    options.path = "/replica";
    RETRIED(embtier_open(&options, &replica));
    RETRIED(embtier_apply_delta(replica, "/delta"));
    check_store(replica);
    embtier_abandon(replica);
}

/* FAULT_NONE stands for a refused allocation. Returns whether the fault struck. */
static bool run(enum fault fault, uint64_t at)
{
    set_replay("(fault %d at %llu)", fault, (unsigned long long)at);
    struct disk *disk = disk_create(1);
    disk->alignment = at % 2 ? 512 : 0;
    disk_put("/tensor", tensor, sizeof tensor);
    disk_arm(disk, fault, at);
    memory.refused = false;
    memory.refuse_at = fault ? UINT64_MAX : memory.requests + at;
    live();
    bool struck = disk->struck || memory.refused;
    memory.refuse_at = UINT64_MAX;
    check_decoded("/store", NULL);
    check_decoded("/base", "/delta");
    check(disk_open_descriptors(disk) == 0, "a descriptor leaked");
    disk_free(disk);
    return struck;
}

/* Each stage ends with a commit. Returns the number that did so before one failed. */
enum { ATTACHED = 1, TRAINED, PACKED, ROLLED_BACK };
static int run_stages(void)
{
    embtier_store_options options = small_store_options("/store");
    embtier_store *store = NULL;
    embtier_table *table;
    int stage = 0;
    if (!embtier_open(&options, &store) && !attach(store, &table) &&
        !embtier_tag(store, "untrained", NULL))
        stage = ATTACHED;
    if (stage == ATTACHED && !embtier_upsert(table, &(int64_t){WRITTEN}, 1, WRITTEN_ROW, NULL) &&
        !embtier_remove(table, &(int64_t){REMOVED}, 1, NULL, NULL) &&
        !embtier_commit(store, NULL, 0, NULL))
        stage = TRAINED;
    if (stage == TRAINED && !embtier_pack(store)) stage = PACKED;
    if (stage == PACKED && !embtier_rollback(store, "untrained", NULL, 0)) stage = ROLLED_BACK;
    embtier_abandon(store);
    return stage;
}

/* The store must be as that stage left it, or as the next one would have. */
static void check_recovered(int stage)
{
    embtier_store_options options = small_store_options("/store");
    embtier_store *store;
    embtier_table *table;
    check_ok(embtier_open(&options, &store));
    if (embtier_table_open(store, "t", &table) != EMBTIER_OK) {
        check(stage < ATTACHED, "the table is lost");
    } else {
        float row[DIM];
        check_ok(embtier_lookup(table, &(int64_t){WRITTEN}, 1, row, NULL));
        if (row[0] == WRITTEN_ROW[0]) {
            check(stage >= ATTACHED && stage < ROLLED_BACK, "stage %d has a written row", stage);
            check_store(store);
        } else {
            check(stage != TRAINED, "the written row is lost");
            for (int64_t key = 0; key < ROWS; key++) {
                check_ok(embtier_lookup(table, &key, 1, row, NULL));
                check(memcmp((void *)row, (void *)tensor[key], sizeof row) == 0,
                      "key %d has a wrong row", (int)key);
            }
        }
    }
    check_ok(embtier_close(store));
}

/* Returns whether the power failed before the end. */
static bool lose_power(uint64_t at)
{
    struct disk *disk = disk_create(1);
    disk_put("/tensor", tensor, sizeof tensor);
    disk_arm(disk, FAULT_HALT, at);
    int stage = run_stages();
    bool struck = disk->struck;
    check(struck || stage == ROLLED_BACK, "stage %d failed", stage + 1);
    for (enum loss loss = 0; loss < LOSS_COUNT; loss++) {
        set_replay("(power loss %d at %llu)", loss, (unsigned long long)at);
        struct disk *after = disk_after_power_loss(disk, loss, at);
        check_recovered(stage);
        disk_free(after);
    }
    disk_free(disk);
    return struck;
}

int main(int argc, char **argv)
{
    (void)argc;
    require_known_arguments(argv, "every ");
    uint64_t every = number_argument(argv, "every", 1);
    rng_fill(&(struct rng){1}, tensor[0], (size_t)ROWS * DIM);
    const enum fault faults[] = {FAULT_NONE, FAULT_EMFILE, FAULT_ENOMEM, FAULT_SHORT};
    for (size_t f = 0; f < COUNT_OF(faults); f++) {
        uint64_t at = 0;
        while (run(faults[f], at)) at += every;
        check(at > 0, "the fault never struck");
        check(memory.blocks == 0 && memory.mapped_bytes == 0, "memory leaked");
    }
    for (uint64_t at = 0; lose_power(at);) at += (every + 3) / 4;
    return 0;
}
