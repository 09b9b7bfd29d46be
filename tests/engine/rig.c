/* What the engine's tests share. */
#include "rig.h"

#include "base/fs.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

struct block {
    struct block *next;
    max_align_t data[];
};

struct mirror rig;
static struct rng rng = {1};
static struct block *blocks;
static char current_case[200];
static bool in_child;

void rig_setup(void)
{
    const char *directory = scratch_make(NULL);
    REQUIRE(directory && chdir(directory) == 0);
}

void rig_teardown(void)
{
    mirror_free(&rig);
    scratch_clear();
    while (blocks) {
        struct block *block = blocks;
        blocks = block->next;
        free(block);
    }
}

void rig_fail(const char *file, int line, const char *format, ...)
{
    char message[2000];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (in_child)
        (void)fprintf(stderr, "%s:%d: in a child: %s\n", file, line, message);
    else
        cr_assert_fail("%s:%d: %s%s", file, line, message, current_case);
    _exit(1);
}

void rig_status(embtier_status actual, embtier_status expected, const char *words, const char *call,
                const char *file, int line)
{
    const char *message = actual == EMBTIER_OK ? "" : mirror_error(&rig, actual);
    if (actual != expected)
        rig_fail(file, line, "%s gave status %d, not %d: %s", call, actual, expected, message);
    if (!strstr(message, words))
        rig_fail(file, line, "%s does not say \"%s\": %s", call, words, message);
}

void rig_case(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    current_case[0] = '\n';
    (void)vsnprintf(current_case + 1, sizeof current_case - 1, format, arguments);
    va_end(arguments);
}

static uint64_t number_in(const char *variable, uint64_t fallback)
{
    const char *text = getenv(variable);
    return text ? strtoull(text, NULL, 10) : fallback;
}

uint64_t rig_seed(uint64_t seed)
{
    return seed + 1000 * number_in("EMBTIER_SEED", 0);
}

int rig_length(int calls)
{
    int factor = (int)number_in("EMBTIER_LONGER", 1);
    if (factor < 1) rig_fail(__FILE__, __LINE__, "EMBTIER_LONGER must be a number from 1 up");
    return calls * factor;
}

void *rig_memory(size_t count, size_t item_bytes)
{
    struct block *block = model_allocate(1, sizeof *block + count * item_bytes);
    block->next = blocks;
    blocks = block;
    return block->data;
}

float *rig_random_floats(size_t count)
{
    float *values = rig_memory(count, sizeof *values);
    rng_fill(&rng, values, count);
    return values;
}

struct keys keys_every(size_t first, size_t count, size_t stride)
{
    struct keys keys = {rig_memory(count, sizeof *keys.at), count};
    for (size_t i = 0; i < count; i++) keys.at[i] = driver_key(first + i * stride);
    return keys;
}

struct keys keys_run(size_t first, size_t count)
{
    return keys_every(first, count, 1);
}

struct keys keys_random(size_t count, size_t range)
{
    struct keys keys = {rig_memory(count, sizeof *keys.at), count};
    for (size_t i = 0; i < count; i++) keys.at[i] = driver_key(rng_below(&rng, range));
    return keys;
}

embtier_store_options rig_options(void)
{
    embtier_store_options options;
    embtier_store_options_init(&options, sizeof options);
    options.path = "store";
    options.dram_bytes = EMBTIER_MIN_DRAM_BYTES;
    options.segment_bytes = 256 * KIB;
    options.threads = 2;
    return options;
}

embtier_store_options rig_pmem_options(embtier_pmem_kind kind, uint64_t dram_bytes,
                                       uint64_t pmem_bytes)
{
    embtier_store_options options = rig_options();
    options.dram_bytes = dram_bytes;
    options.pmem_bytes = pmem_bytes;
    options.pmem_path = kind == EMBTIER_PMEM_MEMKIND && getenv("EMBTIER_KMEM") ? NULL : "pmem";
    options.pmem_kind = kind;
    REQUIRE(path_exists("pmem") || mkdir("pmem", 0777) == 0);
    return options;
}

embtier_call_options call_options(void)
{
    embtier_call_options options;
    embtier_call_options_init(&options, sizeof options);
    return options;
}

void rig_start(const embtier_store_options *options)
{
    embtier_store_options chosen = options ? *options : rig_options();
    mirror_free(&rig);
    tree_remove("store");
    mirror_init(&rig, &chosen);
    OK(mirror_open(&rig));
}

struct driver rig_start_driver(const embtier_store_options *options, const struct driver_plan *plan,
                               uint64_t seed)
{
    struct driver driver;
    rig_start(options);
    driver_init(&driver, &rig, plan, rig_seed(seed));
    OK(driver_call(&driver, DRIVER_CREATE));
    rig_upsert("table 0", keys_run(0, plan->key_range * 3 / 4));
    for (size_t i = 1; i < COUNT_OF(plan->dims); i++) OK(driver_call(&driver, DRIVER_CREATE));
    rig_commit("start");
    return driver;
}

void rig_reopen(void)
{
    OK(mirror_close(&rig));
    OK(mirror_open(&rig));
}

void rig_abandon_and_open(void)
{
    mirror_abandon(&rig);
    OK(mirror_open(&rig));
}

void rig_commit(const char *meta)
{
    OK(mirror_commit(&rig, meta, strlen(meta)));
}

void rig_check(void)
{
    OK(mirror_check(&rig));
}

embtier_table *rig_create(const char *name, uint32_t dim, embtier_optimizer_kind kind)
{
    struct model_spec spec = model_spec(name, dim, kind);
    return rig_create_as(&spec);
}

embtier_table *rig_create_as(const struct model_spec *spec)
{
    OK(mirror_create(&rig, spec));
    return rig_table(spec->name);
}

embtier_table *rig_table(const char *name)
{
    embtier_table *table;
    OK(embtier_table_open(rig.store, name, &table));
    return table;
}

static float *random_rows(const char *name, size_t count)
{
    size_t floats = count * model_find(rig.live, name)->width;
    float *rows = model_allocate(floats, sizeof *rows);
    rng_fill(&rng, rows, floats);
    return rows;
}

void rig_prefetch(const char *name, struct keys keys)
{
    OK(embtier_prefetch(rig_table(name), keys.at, keys.count, NULL));
}

void rig_lookup(const char *name, struct keys keys)
{
    OK(mirror_lookup(&rig, name, keys.at, keys.count, EMBTIER_MISSING_INITIAL));
}

void rig_apply(const char *name, struct keys keys)
{
    float *gradients = random_rows(name, keys.count);
    OK(mirror_apply(&rig, name, keys.at, keys.count, gradients, NULL));
    free(gradients);
}

void rig_upsert(const char *name, struct keys keys)
{
    float *rows = random_rows(name, keys.count);
    OK(mirror_upsert(&rig, name, keys.at, keys.count, rows, NULL));
    free(rows);
}

void rig_remove(const char *name, struct keys keys)
{
    OK(mirror_remove(&rig, name, keys.at, keys.count, NULL));
}

struct model_feature rig_feature(const char *name, struct keys keys, size_t bag_keys)
{
    struct model_feature feature = model_feature(name, keys.at, keys.count);
    if (bag_keys) {
        feature.bag_count = (keys.count + bag_keys - 1) / bag_keys;
        int64_t *offsets = rig_memory(feature.bag_count + 1, sizeof *offsets);
        for (size_t i = 0; i < keys.count; i++) offsets[i / bag_keys + 1] = (int64_t)i + 1;
        feature.offsets = offsets;
    }
    feature.gradients =
        rig_random_floats(model_row_count(&feature) * model_find(rig.live, name)->width);
    return feature;
}

uint64_t rows_read_by_lookup(embtier_store *store, const char *name, struct keys keys)
{
    struct mirror view = {.store = store, .live = rig.live};
    uint64_t before = stats_of(store).ssd_rows_read;
    embtier_status status =
        mirror_lookup(&view, name, keys.at, keys.count, EMBTIER_MISSING_INITIAL);
    rig.wrong = view.wrong;
    OK(status);
    return stats_of(store).ssd_rows_read - before;
}

embtier_store *open_writer(const char *path)
{
    embtier_store_options options = rig_options();
    options.path = path;
    embtier_store *store;
    OK(embtier_open(&options, &store));
    return store;
}

embtier_store *open_reader(const char *path, uint64_t dram_bytes)
{
    embtier_store_options options = rig_options();
    options.path = path;
    options.dram_bytes = dram_bytes;
    options.readonly = true;
    embtier_store *store;
    OK(embtier_open(&options, &store));
    return store;
}

embtier_status try_open(const embtier_store_options *options)
{
    embtier_store *store;
    embtier_status status = embtier_open(options, &store);
    if (status == EMBTIER_OK) embtier_abandon(store);
    return status;
}

void require_store_holds(const char *path, const struct model *model)
{
    OK(embtier_verify(path, NULL));
    embtier_store *store = open_reader(path, MIB);
    SAME(model, store);
    OK(embtier_close(store));
}

embtier_table_info info_of(embtier_table *table)
{
    embtier_table_info info;
    OK(embtier_get_table_info(table, &info, sizeof info));
    return info;
}

embtier_stats stats_of(embtier_store *store)
{
    embtier_stats stats;
    OK(embtier_get_stats(store, &stats, sizeof stats));
    return stats;
}

embtier_tier_stats tier_of(embtier_store *store, embtier_tier tier)
{
    embtier_tier_stats stats;
    OK(embtier_get_tier_stats(store, tier, &stats, sizeof stats));
    return stats;
}

void save_file(const char *path, const void *data, size_t bytes)
{
    FILE *file = fopen(path, "wb");
    REQUIRE(file);
    size_t written = fwrite(data, 1, bytes, file);
    REQUIRE(fclose(file) == 0 && written == bytes);
}

uint8_t *load_file(const char *path, size_t *bytes_out)
{
    size_t bytes = tree_of(path).bytes;
    uint8_t *data = rig_memory(bytes + 1, 1);
    FILE *file = fopen(path, "rb");
    if (!file) rig_fail(__FILE__, __LINE__, "cannot open %s", path);
    *bytes_out = fread(data, 1, bytes, file);
    REQUIRE(fclose(file) == 0 && *bytes_out == bytes);
    return data;
}

pid_t rig_fork(void (*body)(void))
{
    pid_t child = fork();
    REQUIRE(child >= 0);
    if (child) return child;
    in_child = true;
    prctl(PR_SET_PDEATHSIG, SIGKILL); /* A failed test must leave no child waiting. */
    body();
    _exit(0);
}

void rig_join(pid_t child)
{
    int child_status;
    REQUIRE(waitpid(child, &child_status, 0) == child);
    COMPARE(child_status, ==, 0);
}

/* It is atomic because the background thread draws random numbers too. */
static _Atomic uint64_t draws;

static uint64_t next_draw(void)
{
    return rng_next(&(struct rng){++draws});
}

void rig_seed_hashes(uint64_t seed)
{
    static struct fs_ops seeded;
    seeded = fs_posix;
    seeded.random = next_draw;
    fs = &seeded;
    draws = rig_seed(seed) << 32;
}
