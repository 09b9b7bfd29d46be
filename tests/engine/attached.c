/* Attached tables: what their rows read as, and what happens when their files change. */
#include <fcntl.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ops/ops.h"
#include "tensors.h"

RIG_SUITE(attached);

static const struct scaling UNSCALED = {SCALE_NONE, 0, 0};

static const struct {
    embtier_encoding encoding;
    uint32_t dim;
    struct scaling scaling;
} SHAPES[] = {
    {EMBTIER_ENCODING_FLOAT32, 5, {0}},
    {EMBTIER_ENCODING_FLOAT32, 5000, {0}},
    {EMBTIER_ENCODING_FLOAT16, 37, {0}},
    {EMBTIER_ENCODING_BFLOAT16, 160, {0}},
    {EMBTIER_ENCODING_FLOAT8_E4M3FN, 1, {0}},
    {EMBTIER_ENCODING_FLOAT8_E4M3FN, 37, {0}},
    {EMBTIER_ENCODING_FLOAT8_E4M3FN, 160, {SCALE_BFLOAT16, 160, MAX_ATTACHED_ROWS}},
    {EMBTIER_ENCODING_FLOAT8_E4M3FN, 160, {SCALE_FLOAT32, 128, 16}},
    {EMBTIER_ENCODING_FLOAT8_E4M3FN, 96, {SCALE_E8M0, 32, 1}},
    {EMBTIER_ENCODING_FLOAT8_E5M2, 70, {SCALE_FLOAT16, 70, 1}},
    {EMBTIER_ENCODING_FLOAT8_E5M2, 45, {SCALE_FLOAT32, 7, 3}},
    {EMBTIER_ENCODING_Q8_0, 96, {0}},
    {EMBTIER_ENCODING_Q4_0, 160, {0}},
};

static embtier_store *open_with(embtier_store_options options)
{
    embtier_store *store;
    OK(embtier_open(&options, &store));
    return store;
}

static embtier_table *table_of(embtier_store *store, const char *name)
{
    embtier_table *table;
    OK(embtier_table_open(store, name, &table));
    return table;
}

Test(attached, every_encoding_reads_exactly_on_every_path)
{
    for (size_t s = 0; s < COUNT_OF(SHAPES); s++) {
        struct test_tensor *tensor =
            tensor_write(SHAPES[s].encoding, SHAPES[s].dim, SHAPES[s].dim > 1000 ? 9 : 300,
                         SHAPES[s].scaling, false);
        for (embtier_simd_path path = EMBTIER_SIMD_SCALAR; path <= EMBTIER_SIMD_NEON; path++) {
            if (!kernels_select(path)) continue;
            rig_case("shape %zu, path %d", s, path);
            embtier_store_options options = rig_options();
            options.simd_path = path;
            options.io_path = path % 2 ? EMBTIER_IO_PREAD : EMBTIER_IO_AUTO;
            embtier_store *store = open_with(options);
            embtier_table *table;
            OK(tensor_attach(store, "t", &tensor->attachment, &table));
            /* The rows come from the files and then the cache: as stored, and after a write whole.
             */
            for (int pass = 0; pass < 4; pass++) {
                if (pass == 2) OK(embtier_apply(table, NULL, 0, NULL, NULL));
                require_tensor(table, tensor);
            }
            COMPARE(stats_of(store).ssd_rows_read, <=, 2 * tensor->rows);
            embtier_abandon(store);
        }
    }
}

Test(attached, scales_too_large_to_keep_are_read_with_their_rows)
{
    struct test_tensor *tensor = tensor_write(EMBTIER_ENCODING_FLOAT8_E4M3FN, 64, 9000,
                                              (struct scaling){SCALE_FLOAT32, 2, 1}, false);
    embtier_store *store = open_writer("store");
    embtier_table *table;
    OK(tensor_attach(store, "t", &tensor->attachment, &table));
    uint64_t bytes_before = stats_of(store).ssd_bytes_read;
    require_tensor(table, tensor);
    COMPARE(stats_of(store).ssd_bytes_read - bytes_before, >, tree_of("scales").bytes);
    OK(embtier_close(store));
}

/* Bags, max_norm and padding have loops of their own for quantized rows. */
Test(attached, options_give_the_same_bits_as_stored_and_whole)
{
    enum { ROWS = 60, BAGS = 4 };
    const int64_t offsets[BAGS + 1] = {0, 1, 1, 25, ROWS};
    for (size_t s = 0; s < COUNT_OF(SHAPES); s++) {
        rig_case("shape %zu", s);
        size_t dim = SHAPES[s].dim, floats = (2 * ROWS + 2 * BAGS) * dim + ROWS;
        struct test_tensor *tensor =
            tensor_write(SHAPES[s].encoding, SHAPES[s].dim, ROWS, SHAPES[s].scaling, true);
        embtier_store *store = open_writer("store");
        embtier_table *table;
        OK(tensor_attach(store, "t", &tensor->attachment, &table));
        float *results = rig_memory(2 * floats, sizeof *results), *out = results;
        const float *weights = rig_random_floats(ROWS), *gradients = rig_random_floats(BAGS * dim);
        const int64_t *keys = keys_up_to(ROWS);
        for (int whole = 0; whole < 2; whole++, out += ROWS) {
            embtier_call_options options = call_options();
            options.padding_key = 7;
            for (int clips = 0; clips < 2; clips++, out += (ROWS + BAGS) * dim) {
                options.max_norm = clips ? 0.5 : INFINITY;
                options.weights = NULL;
                OK(embtier_lookup(table, keys, ROWS, out, &options));
                options.weights = weights;
                OK(embtier_lookup_pooled(table, keys, ROWS, offsets, BAGS, out + ROWS * dim,
                                         &options));
            }
            OK(embtier_weight_gradients(table, keys, ROWS, offsets, BAGS, gradients, out,
                                        &options));
            OK(embtier_apply(table, NULL, 0, NULL, NULL));
        }
        REQUIRE(memcmp((void *)results, (void *)(results + floats), floats * sizeof *results) == 0);
        embtier_abandon(store);
    }
}

Test(attached, rows_are_cached_as_stored_until_the_table_is_written)
{
    struct test_tensor *tensor = tensor_write(EMBTIER_ENCODING_Q4_0, 256, 3000, UNSCALED, true);
    embtier_store *store = open_writer("store");
    embtier_table *table;
    OK(tensor_attach(store, "t", &tensor->attachment, &table));
    OK(embtier_tag(store, "untrained", NULL));
    OK(embtier_close(store));
    store = open_writer("store");
    table = table_of(store, "t");
    require_tensor(table, tensor);
    COMPARE(tier_of(store, EMBTIER_TIER_DRAM).rows, ==, tensor->rows);
    OK(embtier_apply(table, keys_up_to(1), 1, rig_memory(256, sizeof(float)), NULL));
    OK(embtier_lookup(table, keys_up_to(3000), 3000, rig_memory(3000, 1024), NULL));
    COMPARE(tier_of(store, EMBTIER_TIER_DRAM).rows, <, 512);
    OK(embtier_rollback(store, "untrained", NULL, 0));
    require_tensor(table, tensor);
    COMPARE(tier_of(store, EMBTIER_TIER_DRAM).rows, ==, tensor->rows);
    OK(embtier_close(store));
}

struct looker {
    embtier_table *table;
    const struct test_tensor *tensor;
    _Atomic bool stops, was_wrong;
};

static void *look_up_until_stopped(void *context)
{
    struct looker *looker = context;
    float row[32];
    for (int64_t key = 0; !looker->stops; key = (key + 1) % (int64_t)looker->tensor->rows)
        if (embtier_lookup(looker->table, &key, 1, row, NULL) != EMBTIER_OK ||
            memcmp((void *)row, (void *)(looker->tensor->weights + 32 * key), sizeof row) != 0)
            looker->was_wrong = true;
    return NULL;
}

Test(attached, lookups_run_beside_changes_of_the_cache_and_of_the_files)
{
    struct test_tensor *tensor = tensor_write(EMBTIER_ENCODING_Q8_0, 32, 50, UNSCALED, true);
    embtier_store *store = open_writer("store");
    struct looker looker = {.tensor = tensor};
    OK(tensor_attach(store, "t", &tensor->attachment, &looker.table));
    OK(embtier_tag(store, "untrained", NULL));
    REQUIRE(link("b", "link") == 0);
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, look_up_until_stopped, &looker) == 0);
    for (int round = 0; round < 10; round++) {
        OK(embtier_upsert(looker.table, keys_up_to(20), 20, tensor->weights, NULL));
        tensor->extents[1].weights.path = round % 2 ? "b" : "link";
        OK(tensor_attach(store, "t", &tensor->attachment, NULL));
        OK(embtier_rollback(store, "untrained", NULL, 0));
    }
    looker.stops = true;
    REQUIRE(pthread_join(thread, NULL) == 0 && !looker.was_wrong);
    OK(embtier_close(store));
}

Test(attached, a_lookup_rounds_to_bfloat16_at_a_stride)
{
    enum { DIM = 19, STRIDE = 21, ROWS = 400 };
    struct test_tensor *tensor = tensor_write(EMBTIER_ENCODING_FLOAT32, DIM, ROWS, UNSCALED, false);
    embtier_store *store = open_writer("store");
    embtier_table *table;
    OK(tensor_attach(store, "t", &tensor->attachment, &table));
    embtier_call_options options = call_options();
    options.out_type = EMBTIER_BFLOAT16;
    options.row_stride = STRIDE;
    uint16_t(*out)[STRIDE] = rig_memory(ROWS, sizeof *out);
    OK(embtier_lookup(table, keys_up_to(ROWS), ROWS, out, &options));
    for (size_t i = 0; i < (size_t)ROWS * DIM; i++) {
        uint32_t bits;
        memcpy(&bits, &tensor->weights[i], sizeof bits);
        uint32_t kept = bits >> 16, dropped = bits & 0xFFFF;
        kept += dropped > 0x8000 || (dropped == 0x8000 && kept % 2);
        COMPARE(out[i / DIM][i % DIM], ==, isnan(tensor->weights[i]) ? 0x7FC0 : kept);
        REQUIRE(out[i / DIM][DIM] == 0);
    }
    options.out_type = EMBTIER_FLOAT16;
    REFUSED(embtier_lookup(table, keys_up_to(1), 1, out, &options), EMBTIER_INVALID, "out_type");
    OK(embtier_close(store));
}

Test(attached, an_absent_key_is_refused_unless_the_caller_expects_one)
{
    struct test_tensor *tensor = tensor_write(EMBTIER_ENCODING_Q4_0, 32, 10, UNSCALED, true);
    embtier_store *store = open_writer("store");
    embtier_table *table;
    OK(tensor_attach(store, "t", &tensor->attachment, &table));
    const int64_t keys[] = {3, 10, -1};
    uint32_t rows[3][32];
    uint8_t found[3];
    REFUSED(embtier_lookup(table, keys, 2, rows, NULL), EMBTIER_INVALID, "key 10 is outside");
    REFUSED(embtier_lookup(table, keys + 2, 1, rows, NULL), EMBTIER_INVALID, "has 10 rows");
    embtier_call_options options = call_options();
    options.found = found;
    OK(embtier_lookup(table, keys, 3, rows, &options));
    REQUIRE(found[0] && !found[1] && !found[2] && rows[1][0] == 0 && rows[2][31] == 0);
    const float *gradients = rig_random_floats(64);
    REFUSED(embtier_apply(table, keys, 2, gradients, NULL), EMBTIER_INVALID, "key 10 is outside");
    require_tensor(table, tensor);
    OK(embtier_remove(table, keys, 1, NULL, NULL));
    REFUSED(embtier_lookup(table, keys, 1, rows, NULL), EMBTIER_INVALID, "key 3 was removed");
    OK(embtier_upsert(table, keys, 2, gradients, NULL));
    OK(embtier_apply(table, keys, 2, gradients, NULL));
    OK(embtier_close(store));
}

static embtier_status produce_nothing(void *context, embtier_loader *loader)
{
    (void)context, (void)loader;
    return EMBTIER_OK;
}

Test(attached, what_cannot_work_is_refused)
{
    struct test_tensor *tensor = tensor_write(EMBTIER_ENCODING_FLOAT16, 8, 10, UNSCALED, true);
    embtier_store_options in_memory = rig_options();
    in_memory.path = NULL;
    embtier_store *store = open_with(in_memory);
    REFUSED(tensor_attach(store, "t", &tensor->attachment, NULL), EMBTIER_INVALID, "attached");
    OK(embtier_close(store));

    store = open_writer("store");
    struct attachment bad = tensor->attachment;
    bad.encoding = EMBTIER_ENCODING_Q8_0;
    REFUSED(tensor_attach(store, "t", &bad, NULL), EMBTIER_INVALID, "blocks of 32");
    bad.encoding = EMBTIER_ENCODING_FLOAT32;
    REFUSED(tensor_attach(store, "t", &bad, NULL), EMBTIER_CORRUPT, "is cut short");
    embtier_table *table;
    OK(tensor_attach(store, "t", &tensor->attachment, &table));
    bad.encoding = EMBTIER_ENCODING_BFLOAT16;
    REFUSED(tensor_attach(store, "t", &bad, NULL), EMBTIER_EXISTS, "other values");
    embtier_load_options load = {sizeof load, .produce = produce_nothing};
    REFUSED(embtier_load(table, &load), EMBTIER_INVALID, "is attached");
    OK(embtier_close(store));
    REFUSED(embtier_reshard((const char *[]){"store"}, 1, (const char *[]){"x", "y"}, 2, NULL),
            EMBTIER_INVALID, "is attached");
}

/* ---- Files that change ---- */

static void flip_byte(const char *path, off_t offset)
{
    int fd = open(path, O_RDWR);
    uint8_t byte = 0;
    REQUIRE(pread(fd, &byte, 1, offset) == 1);
    byte ^= 1;
    REQUIRE(pwrite(fd, &byte, 1, offset) == 1 && close(fd) == 0);
}

/* A file's time advances only every few milliseconds, so a file that was just made is made older.
 */
static void set_time(const char *path, time_t seconds)
{
    const struct timespec times[2] = {{.tv_sec = seconds}, {.tv_sec = seconds}};
    REQUIRE(utimensat(AT_FDCWD, path, times, 0) == 0);
}

enum change { OVERWRITTEN, REPLACED, CUT, REMOVED, CHANGES };

static void change_file(enum change change, const uint8_t *data, size_t bytes)
{
    if (change == REPLACED) {
        save_file("new", data, bytes);
        REQUIRE(rename("new", "a") == 0);
    }
    if (change <= REPLACED) flip_byte("a", 2000);
    if (change == CUT) REQUIRE(truncate("a", (off_t)bytes - 1) == 0);
    if (change == REMOVED) REQUIRE(unlink("a") == 0);
}

Test(attached, a_changed_file_fails_its_table_alone_until_it_is_put_back)
{
    static const char *const WORDS[] = {"/a' was replaced", "/a' was replaced", "/a' is cut short",
                                        "/a' is missing"};
    struct test_tensor *tensor = tensor_write(EMBTIER_ENCODING_BFLOAT16, 64, 200, UNSCALED, true);
    size_t bytes;
    const uint8_t *original = load_file("a", &bytes);
    embtier_store *store = open_writer("store");
    embtier_table *other;
    OK(tensor_attach(store, "t", &tensor->attachment, NULL));
    OK(embtier_table_create(store, "other",
                            &(embtier_table_options){sizeof(embtier_table_options), .dim = 64},
                            &other));
    OK(embtier_close(store));
    float row[64];
    const int64_t *key = keys_up_to(1);
    for (enum change change = 0; change < CHANGES; change++) {
        rig_case("change %d", change);
        set_time("a", 1000);
        store = open_writer("store");
        change_file(change, original, bytes);
        for (int reopens = 0; reopens < 2; reopens++) {
            if (reopens) REFUSED(embtier_check_health(store), EMBTIER_CORRUPT, WORDS[change]);
            REFUSED(embtier_lookup(table_of(store, "t"), key, 1, row, NULL), EMBTIER_CORRUPT,
                    WORDS[change]);
            REQUIRE(!strstr(embtier_last_error(), "repair"));
            COMPARE(stats_of(store).damaged_files, ==, 1);
            OK(embtier_upsert(table_of(store, "other"), key, 1, tensor->weights, NULL));
            OK(embtier_compact(store));
            OK(embtier_close(store));
            REFUSED(embtier_verify("store", NULL), EMBTIER_CORRUPT, WORDS[change]);
            REFUSED(embtier_repair("store", NULL), EMBTIER_CORRUPT, WORDS[change]);
            store = open_writer("store");
        }
        save_file("a", original, bytes);
        require_tensor(table_of(store, "t"), tensor);
        OK(embtier_check_health(store));
        OK(embtier_close(store));
    }
}

Test(attached, a_moved_file_is_attached_again_and_readers_and_versions_follow)
{
    struct test_tensor *tensor = tensor_write(EMBTIER_ENCODING_BFLOAT16, 8, 200, UNSCALED, true);
    embtier_store *store = open_writer("store");
    embtier_table *table;
    OK(tensor_attach(store, "t", &tensor->attachment, &table));
    OK(embtier_upsert(table, keys_up_to(1), 1, memset(tensor->weights, 0, 32), NULL));
    OK(embtier_tag(store, "before", NULL));
    OK(embtier_close(store));

    REQUIRE(rename("a", "moved") == 0);
    tensor->extents[0].weights.path = tensor->extents[2].weights.path = "moved";
    embtier_store *reader = open_reader("store", MIB);
    REFUSED(embtier_check_health(reader), EMBTIER_CORRUPT, "attach it again");
    store = open_writer("store");
    OK(tensor_attach(store, "t", &tensor->attachment, &table));
    OK(embtier_close(store));
    OK(embtier_refresh(reader));
    require_tensor(table_of(reader, "t"), tensor);
    OK(embtier_close(reader));
    store = open_writer("served");
    OK(embtier_publish(store, "store", NULL));
    require_tensor(table_of(store, "t"), tensor);
    OK(embtier_close(store));

    store = open_writer("store");
    OK(embtier_rollback(store, "before", NULL, 0));
    require_tensor(table_of(store, "t"), tensor);
    embtier_table_info info = info_of(table_of(store, "t"));
    REQUIRE(strstr(info.attached_path, "/moved") && info.attached_rows == 200 &&
            info.encoding == EMBTIER_ENCODING_BFLOAT16);
    OK(embtier_close(store));
}

static uint64_t peak_resident_bytes(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return (uint64_t)usage.ru_maxrss * KIB;
}

/* The file has holes, and so takes no disk. */
Test(attached, a_huge_tensor_takes_little_memory_and_its_time_is_checked)
{
    const int64_t rows = INT64_C(5000000000), keys[] = {0, (1 << 20) - 2, rows - 1};
    int fd = open("huge", O_RDWR | O_CREAT, 0666);
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        REQUIRE(pwrite(fd, &(float){(float)i + 1}, 4, 4 * keys[i]) == 4);
    REQUIRE(close(fd) == 0);
    set_time("huge", 1000);
    struct attachment attachment = {EMBTIER_ENCODING_FLOAT32, 1, UNSCALED,
                                    &(struct tensor_extent){(uint64_t)rows, .weights.path = "huge"},
                                    .extent_count = 1};
    uint64_t before = peak_resident_bytes();
    embtier_store *store = open_writer("store");
    embtier_table *table;
    OK(tensor_attach(store, "t", &attachment, &table));
    OK(embtier_upsert(table, keys + 1, 1, &(float){7}, NULL));
    OK(embtier_close(store));
    store = open_writer("store");
    float values[3];
    OK(embtier_lookup(table_of(store, "t"), keys, 3, values, NULL));
    REQUIRE(values[0] == 1 && values[1] == 7 && values[2] == 3);
    COMPARE(stats_of(store).rows, ==, rows);
    OK(embtier_close(store));
    COMPARE(peak_resident_bytes() - before, <, rows / 8 / 2);
    COMPARE(tree_of("store").bytes, <, 4 * MIB);

    /* No sample has this byte. */
    flip_byte("huge", 10000);
    set_time("huge", 1000);
    store = open_writer("store");
    REFUSED(embtier_check_health(store), EMBTIER_CORRUPT, "inode or times differ");
    REFUSED(tensor_attach(store, "t", &attachment, NULL), EMBTIER_EXISTS, "another checkpoint");
    attachment.has_moved = true;
    OK(tensor_attach(store, "t", &attachment, NULL));
    OK(embtier_check_health(store));
    OK(embtier_close(store));
}
