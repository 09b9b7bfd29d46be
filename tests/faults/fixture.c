/* Every build must open the stored files of formats 1 and 2, and find these very rows in them.
 *
 *   test_fixture from=DIRECTORY    check the fixture there
 *   test_fixture to=DIRECTORY      write this build's sample there, as a new fixture */
#include <dirent.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/codec.h"
#include "base/file.h"
#include "decoder.h"
#include "harness.h"
#include "kinds_fixture.h"
#include "model/compare.h"
#include "sample.h"
#include "text_fixture.h"

enum { MAX_FILE_BYTES = 65536 };

/* Together with the sample's own tables, these cover every row type, optimizer, option and
 * initializer. */
static const struct model_spec KINDS[] = {
    {"sgd",
     3,
     EMBTIER_BFLOAT16,
     {.kind = EMBTIER_SGD, .lr = 0.1, .weight_decay = 0.2, .momentum = 0.3, .nesterov = true},
     {.kind = EMBTIER_TRUNCATED_NORMAL, .mean = 1, .std = 2},
     .seed = UINT64_MAX,
     .max_batch = 7},
    {"adagrad",
     2,
     EMBTIER_FLOAT16,
     {.kind = EMBTIER_ADAGRAD, .lr = 0.1, .eps = 0.2, .initial_accumulator = 0.3, .lr_decay = 0.4},
     .seed = 1},
    {"rowwise", 3, EMBTIER_FLOAT32, {.kind = EMBTIER_ROWWISE_ADAGRAD, .lr = 0.1}, .seed = 2},
    {"adamw",
     2,
     EMBTIER_FLOAT32,
     {.kind = EMBTIER_ADAMW, .lr = 0.1, .beta1 = 0.2, .beta2 = 0.3, .amsgrad = true},
     .seed = 3},
    {"rmsprop",
     1,
     EMBTIER_BFLOAT16,
     {.kind = EMBTIER_RMSPROP, .lr = 0.1, .momentum = 0.2, .alpha = 0.3, .centered = true},
     .seed = 4},
    {"ftrl",
     2,
     EMBTIER_FLOAT32,
     {.kind = EMBTIER_FTRL,
      .lr = 0.1,
      .lr_power = -0.5,
      .l1 = 0.2,
      .l2 = 0.3,
      .l2_shrinkage = 0.4,
      .beta = 0.5},
     .seed = 5},
    {"int8", 5, EMBTIER_INT8, .initializer = {.kind = EMBTIER_UNIFORM, .low = -1, .high = 3}},
    {"int32", 3, EMBTIER_INT32, .initializer.value = -1},
    {"int64", 1, EMBTIER_INT64, .initializer.value = -2},
    {"float64", 2, EMBTIER_FLOAT64, .initializer.value = 0.1}};

/* Each of those tables gets these two rows. A plain row type takes the floats' bytes as they
 * are. */
static const int64_t KIND_KEYS[] = {-7, 11};
static const float KIND_WEIGHTS[] = {0.5F, -1.25F, 3, 4.5F, -60, 0.125F, 7, -8, 9.5F, 10};
static float kind_slots[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12};
static uint32_t kind_counts[] = {3, UINT32_MAX};
static uint64_t kind_timestamps[] = {5, (UINT64_C(1) << 56) - 1};

static struct model_spec kind_spec(size_t kind)
{
    struct model_spec spec = KINDS[kind];
    spec.optimizer.size = sizeof spec.optimizer;
    spec.initializer.size = sizeof spec.initializer;
    spec.admit_after = 1;
    return spec;
}

static embtier_call_options kind_state(const struct model_table *table)
{
    embtier_call_options state;
    embtier_call_options_init(&state, sizeof state);
    state.slots = table->slot_floats ? kind_slots : NULL;
    state.counts = kind_counts;
    state.timestamps = kind_timestamps;
    return state;
}

static void write_kinds(struct mirror *mirror)
{
    for (size_t kind = 0; kind < COUNT_OF(KINDS); kind++) {
        struct model_spec spec = kind_spec(kind);
        check_ok(mirror_create(mirror, &spec));
        embtier_call_options state = kind_state(model_find(mirror->live, spec.name));
        check_ok(mirror_upsert(mirror, spec.name, KIND_KEYS, 2, KIND_WEIGHTS, &state));
    }
    check_ok(mirror_commit(mirror, "kinds", 5));
}

static struct model_table *add_table(struct model *model, const char *name, uint32_t dim,
                                     embtier_optimizer_kind kind, embtier_initializer initializer,
                                     uint64_t step)
{
    struct model_spec spec = {
        .dim = dim, .seed = 1000 + dim, .initializer = initializer, .admit_after = 1};
    snprintf(spec.name, sizeof spec.name, "%s", name);
    spec.optimizer =
        (embtier_optimizer){.kind = kind, .lr = 0.5, .eps = kind == EMBTIER_SGD ? 0 : 1e-10};
    struct model_table *table = model_create(model, &spec);
    table->step = step;
    return table;
}

/* values holds the weights, then the slots. */
static void add_row(struct model_table *table, int64_t key, uint32_t count, uint64_t timestamp,
                    float *values)
{
    embtier_call_options state = {
        .slots = values + table->spec.dim, .counts = &count, .timestamps = &timestamp};
    model_upsert(table, &key, 1, values, &state);
}

static struct model *expected_end(void)
{
    const embtier_initializer one = {.kind = EMBTIER_CONSTANT, .value = 1};
    const embtier_initializer normal = {.kind = EMBTIER_NORMAL, .mean = 0, .std = 0.01};
    const embtier_initializer uniform = {.kind = EMBTIER_UNIFORM, .low = -0.05, .high = 0.05};
    struct model *model = model_new();
    model_set_meta(model, "end", 3);

    struct model_table *users = add_table(model, "users", 2, EMBTIER_SGD, one, 3);
    add_row(users, 0, 2, 2, (float[]){-0.5F, -1});
    add_row(users, 5, 1, 3, (float[]){2, 3});
    add_row(users, INT64_MIN, 1, 1, (float[]){-1.5F, -2});
    add_row(users, INT64_MAX, 1, 1, (float[]){-2.5F, -3});

    struct model_table *items = add_table(model, "items", 3, EMBTIER_ADAGRAD, one, 2);
    add_row(items, 7, 1, 1, (float[]){0.5F, 1.5F, 0.5F, 4, 9, 16});
    add_row(items, 9, 1, 2, (float[]){0.5F, 0.5F, 1.5F, 9, 16, 25});

    struct model_table *bulk = add_table(model, "bulk", 1, EMBTIER_SGD, normal, 0);
    for (int key = 0; key < 200; key++)
        if (key != 100) add_row(bulk, key, 0, 0, (float[]){(float)key / 4});

    const struct model_spec spec = {
        "counted",
        3,
        EMBTIER_FLOAT16,
        {.kind = EMBTIER_ADAM, .lr = 0.1, .eps = 1e-8, .beta1 = 0.9, .beta2 = 0.999},
        uniform,
        .seed = 1003,
        .admit_after = 3};
    struct model_table *counted = model_create(model, &spec);
    counted->step = 2;
    add_row(counted, 1, 0, 0, (float[]){0.5F, -2, 65504, 1, 2, 3, 4, 5, 6});
    add_row(counted, 3, 0, 1, (float[9]){1, 0x1p-24F, -3});
    add_row(counted->waiting, 2, 2, 2, &(float){0});
    add_row(counted->waiting, 4, 1, 2, &(float){0});

    for (size_t kind = 0; kind < COUNT_OF(KINDS); kind++) {
        struct model_spec of_kind = kind_spec(kind);
        struct model_table *table = model_create(model, &of_kind);
        embtier_call_options state = kind_state(table);
        model_upsert(table, KIND_KEYS, 2, KIND_WEIGHTS, &state);
    }
    add_table(model, "empty", 5, EMBTIER_ADAGRAD, uniform, 0);
    return model;
}

static void load_file(const char *root, const char *path)
{
    static uint8_t data[MAX_FILE_BYTES];
    FILE *file = fopen(path_format("%s%s", root, path).text, "rb");
    check(file, "cannot open %s%s", root, path);
    disk_put(path, data, fread(data, 1, sizeof data, file));
    fclose(file);
}

static void load_directory(const char *root, const char *path)
{
    DIR *directory = opendir(path_format("%s%s", root, path).text);
    check(directory, "cannot list %s%s", root, path);
    disk_put_directory(path);
    for (const struct dirent *entry; (entry = readdir(directory));)
        if (entry->d_name[0] != '.')
            load_file(root, path_format("%s/%s", path, entry->d_name).text);
    closedir(directory);
}

static void save_file(const char *root, const char *path)
{
    size_t bytes;
    const uint8_t *data = disk_bytes(path, &bytes);
    FILE *file = fopen(path_format("%s%s", root, path).text, "wbx");
    if (strstr(path, ".store")) bytes = 0; /* The content of the space reserve has no meaning. */
    check(file && fwrite(data, 1, bytes, file) == bytes && fclose(file) == 0, "cannot write %s%s",
          root, path);
}

static void save_directory(const char *root, const char *path)
{
    check(mkdir(path_format("%s%s", root, path).text, 0777) == 0, "cannot make %s%s", root, path);
    for (size_t i = 0; disk_entry(path, i); i++)
        save_file(root, path_format("%s/%s", path, disk_entry(path, i)).text);
}

static void save(const char *root)
{
    struct sample sample = sample_make(true, write_kinds);
    check(mkdir(root, 0777) == 0, "cannot make %s; a fixture is never overwritten", root);
    save_directory(root, SAMPLE_STORE);
    save_directory(root, SAMPLE_BASE);
    save_file(root, SAMPLE_DELTA);
    text_fixture_make();
    save_directory(root, TEXT_STORE);
    kinds_fixture_make();
    save_directory(root, KINDS_STORE);
    save_file(root, KINDS_TENSOR);
    sample_free(&sample);
}

static void check_holds(embtier_store *store, const struct model *model, const char *what)
{
    const char *wrong = model_compare(model, store);
    check(!wrong, "%s: %s", what, wrong);
}

/* Compares the store with the model, and frees the model. No call returns a waiting key's count, so
 * two applies check that the keys are admitted at the right step. */
static void check_store(const char *path, struct model *model, const char *what)
{
    const int64_t keys[] = {2, 4};
    const float gradients[] = {1, 2, 3, 4, 5, 6};
    embtier_store *store;
    embtier_table *table;
    check_ok(sample_open(path, false, &store));
    check_ok(embtier_table_open(store, "counted", &table));
    check_holds(store, model, what);
    for (int step = 0; step < 2; step++) {
        check_ok(embtier_apply(table, keys, 2, gradients, NULL));
        model_apply(model_find(model, "counted"), keys, 2, gradients, NULL);
        check_holds(store, model, what);
    }
    embtier_abandon(store);
    model_free(model);
}

/* The sample's version holds what its base does. A fixture of format 1 has none. */
static void check_version(bool exists)
{
    struct model *decoded = decode_version(SAMPLE_STORE, SAMPLE_VERSION);
    check((decoded != NULL) == exists, "the fixture's version is not as its format says");
    if (!decoded) return;
    embtier_store_options options = small_store_options(SAMPLE_STORE);
    options.version = SAMPLE_VERSION;
    embtier_store *version, *base;
    check_ok(embtier_open(&options, &version));
    check_ok(sample_open(SAMPLE_BASE, true, &base));
    check_holds(version, decoded, "the version, decoded by the format page");
    check_holds(base, decoded, "the base, beside the decoded version");
    embtier_abandon(version);
    embtier_abandon(base);
    model_free(decoded);
}

static embtier_stats stats_of(embtier_store *store)
{
    embtier_stats stats;
    check_ok(embtier_get_stats(store, &stats, sizeof stats));
    return stats;
}

static void check_fixture(const char *root)
{
    struct disk *disk = disk_create(2);
    load_directory(root, SAMPLE_STORE);
    load_directory(root, SAMPLE_BASE);
    load_file(root, SAMPLE_DELTA);
    check_ok(embtier_verify(SAMPLE_STORE, NULL));
    check_version(!strstr(root, "format-1"));
    if (!strstr(root, "format-1")) {
        load_directory(root, TEXT_STORE);
        text_fixture_check();
        load_directory(root, KINDS_STORE);
        load_file(root, KINDS_TENSOR);
    } else { /* Format 1 has none of these, so this checks how this build writes them. */
        kinds_fixture_make();
    }
    kinds_fixture_check();

    check_store(SAMPLE_STORE, decode(SAMPLE_STORE, NULL), "the store, decoded by the format page");
    check_store(SAMPLE_STORE, decode(SAMPLE_BASE, SAMPLE_DELTA),
                "the base and the delta, decoded by the format page");
    check_store(SAMPLE_STORE, expected_end(), "the store");

    embtier_store *store;
    check_ok(sample_open(SAMPLE_BASE, false, &store));
    check_ok(embtier_apply_delta(store, SAMPLE_DELTA));
    embtier_abandon(store);
    check_store(SAMPLE_BASE, expected_end(), "the base with the delta");

    check_ok(sample_open(SAMPLE_STORE, false, &store));
    size_t meta_bytes;
    char meta[16];
    check((stats_of(store).packed_rows == 0) == (strstr(root, "format-1") != NULL),
          "the fixture's packed rows are not as its format says");
    check_ok(embtier_get_meta(store, meta, sizeof meta, &meta_bytes));
    check_ok(embtier_commit(store, meta, meta_bytes, NULL));
    embtier_stats stats = stats_of(store);
    check(stats.format_version == FORMAT_VERSION && stats.store_id, "a commit kept the old format");
    embtier_abandon(store);
    check_store(SAMPLE_STORE, expected_end(), "the store, with a commit of this build on top");

    check_ok(sample_open(SAMPLE_STORE, false, &store));
    check_ok(embtier_compact(store));
    check_ok(embtier_close(store));
    check_store(SAMPLE_STORE, expected_end(), "the store, rewritten by this build");
    check_store(SAMPLE_STORE, decode(SAMPLE_STORE, NULL), "that, decoded by the format page");

    check_ok(sample_open(SAMPLE_STORE, false, &store));
    check_ok(embtier_pack(store));
    check(stats_of(store).packed_rows == 227, "some rows are not packed");
    check_ok(embtier_close(store));
    check_store(SAMPLE_STORE, expected_end(), "the store, packed by this build");
    check_store(SAMPLE_STORE, decode(SAMPLE_STORE, NULL), "that, decoded by the format page");
    disk_free(disk);
}

int main(int argc, char **argv)
{
    (void)argc;
    require_known_arguments(argv, "to from ");
    if (text_argument(argv, "to", NULL))
        save(text_argument(argv, "to", NULL));
    else
        check_fixture(text_argument(argv, "from", "."));
    return 0;
}
