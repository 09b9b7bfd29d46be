/* The calls that make the sample. Their values are round, so that fixture.c can spell out the
 * rows. */
#include "sample.h"

#include <string.h>

#include "harness.h"

enum { BULK_KEYS = 200 };

static void create(struct mirror *mirror, const char *name, uint32_t dim,
                   embtier_optimizer_kind kind, embtier_initializer_kind initializer)
{
    struct model_spec spec = model_spec(name, dim, kind);
    spec.optimizer.lr = 0.5;
    embtier_initializer_init(&spec.initializer, sizeof spec.initializer, initializer);
    if (initializer == EMBTIER_CONSTANT) spec.initializer.value = 1;
    check_ok(mirror_create(mirror, &spec));
}

/* Key 1 has a row, and keys 2 and 3 are waiting. */
static void write_counted(struct mirror *mirror)
{
    struct model_spec spec = model_spec("counted", 3, EMBTIER_ADAM);
    spec.row_type = EMBTIER_FLOAT16;
    spec.admit_after = 3;
    check_ok(mirror_create(mirror, &spec));
    embtier_call_options options;
    embtier_call_options_init(&options, sizeof options);
    options.slots = (float[]){1, 2, 3, 4, 5, 6};
    check_ok(
        mirror_upsert(mirror, "counted", (int64_t[]){1}, 1, (float[]){0.5F, -2, 65504}, &options));
    check_ok(mirror_apply(mirror, "counted", (int64_t[]){2, 3}, 2, (float[6]){0}, NULL));
}

static void write_base(struct mirror *mirror)
{
    int64_t keys[BULK_KEYS];
    float rows[BULK_KEYS];
    for (int i = 0; i < BULK_KEYS; i++) {
        keys[i] = i;
        rows[i] = (float)i / 4;
    }
    create(mirror, "users", 2, EMBTIER_SGD, EMBTIER_CONSTANT);
    create(mirror, "old", 1, EMBTIER_SGD, EMBTIER_CONSTANT);
    create(mirror, "items", 3, EMBTIER_ADAGRAD, EMBTIER_CONSTANT);
    create(mirror, "bulk", 1, EMBTIER_SGD, EMBTIER_NORMAL);
    check_ok(mirror_upsert(mirror, "bulk", keys, BULK_KEYS, rows, NULL));
    write_counted(mirror);
    check_ok(mirror_commit(mirror, "start", 5));
    check_ok(mirror_upsert(mirror, "old", keys, 1, rows, NULL));
    check_ok(mirror_apply(mirror, "users", (int64_t[]){0, -1, INT64_MIN, INT64_MAX}, 4,
                          (float[]){1, 2, 3, 4, 5, 6, 7, 8}, NULL));
    check_ok(mirror_apply(mirror, "items", (int64_t[]){7}, 1, (float[]){2, -3, 4}, NULL));
    check_ok(mirror_commit(mirror, "base", 4));
}

/* The rows end as they were, but the manifests and the delta show a table that was rolled back. */
static void undo_a_step(struct mirror *mirror)
{
    check_ok(
        mirror_apply(mirror, "items", (int64_t[]){7, 8}, 2, (float[]){1, 1, 1, 1, 1, 1}, NULL));
    check_ok(mirror_commit(mirror, "base", 4));
    check_ok(mirror_rollback(mirror, SAMPLE_VERSION, (const char *[]){"items"}, 1));
}

static void write_end(struct mirror *mirror)
{
    check_ok(mirror_apply(mirror, "users", (int64_t[]){0}, 1, (float[]){2, 2}, NULL));
    check_ok(mirror_remove(mirror, "users", (int64_t[]){-1}, 1, NULL));
    check_ok(mirror_drop(mirror, "old"));
    check_ok(mirror_commit(mirror, "middle", 6));
    create(mirror, "empty", 5, EMBTIER_ADAGRAD, EMBTIER_UNIFORM);
    check_ok(mirror_apply(mirror, "users", (int64_t[]){5}, 1, (float[]){-2, -4}, NULL));
    check_ok(
        mirror_apply(mirror, "items", (int64_t[]){9, 9}, 2, (float[]){1, 1, -1, 2, 3, -4}, NULL));
    check_ok(mirror_remove(mirror, "bulk", (int64_t[]){100}, 1, NULL));
    check_ok(mirror_upsert(mirror, "counted", (int64_t[]){3}, 1, (float[]){1, 0x1p-24F, -3}, NULL));
    check_ok(mirror_apply(mirror, "counted", (int64_t[]){2, 4}, 2, (float[6]){0}, NULL));
    check_ok(mirror_commit(mirror, "end", 3));
}

struct sample sample_make(bool is_packed, void (*add_tables)(struct mirror *mirror))
{
    struct sample sample = {.disk = disk_create(1)};
    embtier_store_options options = small_store_options(SAMPLE_STORE);
    struct mirror mirror;
    mirror_init(&mirror, &options);
    check_ok(mirror_open(&mirror));
    write_base(&mirror);
    if (is_packed) check_ok(mirror_pack(&mirror));
    check_ok(mirror_snapshot(&mirror, SAMPLE_BASE));
    sample.base = model_clone(mirror.committed);
    check_ok(mirror_tag(&mirror, SAMPLE_VERSION, NULL));
    undo_a_step(&mirror);
    if (add_tables) add_tables(&mirror);
    write_end(&mirror);
    check_ok(mirror_export_delta(&mirror, SAMPLE_DELTA, SAMPLE_BASE));
    sample.end = model_clone(mirror.committed);
    mirror_free(&mirror);

    bool has_chain = false;
    for (size_t i = 0; disk_entry(SAMPLE_STORE, i); i++)
        has_chain |= strstr(disk_entry(SAMPLE_STORE, i), ".history") != NULL;
    check(has_chain, "the sample needs a chain of manifests: give it another commit");
    return sample;
}

void sample_free(struct sample *sample)
{
    disk_free(sample->disk);
    model_free(sample->base);
    model_free(sample->end);
}

embtier_status sample_open(const char *path, bool readonly, embtier_store **store_out)
{
    embtier_store_options options = small_store_options(path);
    options.readonly = readonly;
    return embtier_open(&options, store_out);
}
