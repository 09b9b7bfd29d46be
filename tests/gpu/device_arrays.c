/* The public calls, with their arrays moved to the device and their outputs moved back. */
#include "device_arrays.h"

#include "tiers/gpu/driver.h"

#include <stdlib.h>

enum { MAX_COPIES = 256, MAX_FEATURES = 32 };

bool device_arrays;
static void *stream;
static _Thread_local struct copy {
    void *device, *output;
    size_t bytes;
} copies[MAX_COPIES];
static _Thread_local size_t copy_count;

embtier_store_options gpu_options(void)
{
    embtier_store_options options = rig_options();
    options.gpu_bytes = EMBTIER_MIN_GPU_BYTES;
    int devices = 0;
    REQUIRE(gpu_driver.count(&devices) == 0 && devices > 0);
    device_stream();
    return options;
}

void *device_stream(void)
{
    if (!stream) REQUIRE(gpu_driver.stream_make(&stream) == 0);
    return stream;
}

void *device_copy(const void *array, size_t bytes)
{
    if (!array) return NULL;
    REQUIRE(copy_count < MAX_COPIES);
    struct copy *copy = &copies[copy_count++];
    *copy = (struct copy){.bytes = bytes};
    REQUIRE(gpu_driver.allocate(false, bytes ? bytes : 1, &copy->device) == 0);
    struct gpu_copy up = gpu_bytes(copy->device, array, bytes);
    REQUIRE(bytes == 0 || gpu_driver.copy(&up, device_stream()) == 0);
    return copy->device;
}

void device_read(void *to, const void *from, size_t bytes)
{
    struct gpu_copy down = gpu_bytes(to, from, bytes);
    REQUIRE(bytes == 0 || (gpu_driver.copy(&down, device_stream()) == 0 &&
                           gpu_driver.wait(device_stream()) == 0));
}

static void *output(void *array, size_t bytes)
{
    void *device = device_copy(array, bytes);
    if (device) copies[copy_count - 1].output = array;
    return device;
}

void device_release(void)
{
    while (copy_count) gpu_driver.release(false, copies[--copy_count].device);
}

static embtier_status finish(embtier_status status)
{
    for (const struct copy *copy = copies; status == EMBTIER_OK && copy < copies + copy_count;
         copy++)
        if (copy->output) device_read(copy->output, copy->device, copy->bytes);
    device_release();
    return status;
}

static bool moves(const embtier_call_options *options)
{
    return device_arrays && !(options && options->memory == EMBTIER_MEMORY_DEVICE);
}

/* Returns the size in bytes of count rows that are stride values apart. */
static size_t rows_bytes(embtier_table *table, size_t count, size_t stride)
{
    embtier_table_info info = info_of(table);
    size_t value_bytes = info.row_type >= EMBTIER_INT64 ? 8 : 4;
    return count ? ((count - 1) * (stride ? stride : info.dim) + info.dim) * value_bytes : 0;
}

static embtier_call_options moved_options(embtier_table *table, size_t count,
                                          const embtier_call_options *given)
{
    embtier_call_options options = given ? *given : call_options();
    options.memory = EMBTIER_MEMORY_DEVICE;
    options.stream = device_stream();
    options.int32_keys = device_copy(options.int32_keys, count * sizeof(int32_t));
    options.weights = device_copy(options.weights, count * sizeof(float));
    options.found = output(options.found, count);
    options.slots = device_copy(options.slots, count * info_of(table).slot_floats * sizeof(float));
    options.counts = device_copy(options.counts, count * sizeof(uint32_t));
    options.timestamps = device_copy(options.timestamps, count * sizeof(uint64_t));
    return options;
}

static embtier_feature moved(embtier_feature feature, embtier_call_options *options_out)
{
    *options_out = moved_options(feature.table, feature.key_count, feature.options);
    size_t bytes =
        rows_bytes(feature.table, feature.offsets ? feature.bag_count : feature.key_count,
                   options_out->row_stride);
    feature.options = options_out;
    feature.keys = device_copy(feature.keys, feature.key_count * sizeof(int64_t));
    feature.offsets = device_copy(feature.offsets, (feature.bag_count + 1) * sizeof(int64_t));
    feature.rows_out = output(feature.rows_out, bytes);
    feature.gradients = device_copy(feature.gradients, bytes);
    return feature;
}

/* ---- The wrappers. The linker sends each call to __wrap_NAME, and __real_NAME to the library.
 * ---- */

#define WRAP(name, ...)                                                                            \
    embtier_status __real_embtier_##name(__VA_ARGS__);                                             \
    embtier_status __wrap_embtier_##name(__VA_ARGS__)
#define KEYS embtier_table *table, const int64_t *keys, size_t count
#define BAGS KEYS, const int64_t *offsets, size_t bags
#define OPTIONS const embtier_call_options *options
#define FEATURES embtier_store *store, const embtier_feature *features, size_t count

/* Declares f, which holds the arguments as a feature, on the device if the call moves its
 * arrays. */
#define AS_FEATURE(offsets, bags, out, gradients)                                                  \
    embtier_call_options own;                                                                      \
    embtier_feature f = {sizeof f, table, keys, count, offsets, bags, out, gradients, options};    \
    bool moving = moves(options);                                                                  \
    if (moving) f = moved(f, &own)
#define GIVE(call) return moving ? finish(call) : (call)

WRAP(lookup, KEYS, void *out, OPTIONS)
{
    AS_FEATURE(NULL, 0, out, NULL);
    GIVE(__real_embtier_lookup(table, f.keys, count, f.rows_out, f.options));
}

WRAP(apply, KEYS, const float *gradients, OPTIONS)
{
    AS_FEATURE(NULL, 0, NULL, gradients);
    GIVE(__real_embtier_apply(table, f.keys, count, f.gradients, f.options));
}

WRAP(prefetch, KEYS, OPTIONS)
{
    AS_FEATURE(NULL, 0, NULL, NULL);
    GIVE(__real_embtier_prefetch(table, f.keys, count, f.options));
}

WRAP(lookup_pooled, BAGS, float *out, OPTIONS)
{
    AS_FEATURE(offsets, bags, out, NULL);
    GIVE(
        __real_embtier_lookup_pooled(table, f.keys, count, f.offsets, bags, f.rows_out, f.options));
}

WRAP(apply_pooled, BAGS, const float *gradients, OPTIONS)
{
    AS_FEATURE(offsets, bags, NULL, gradients);
    GIVE(
        __real_embtier_apply_pooled(table, f.keys, count, f.offsets, bags, f.gradients, f.options));
}

WRAP(weight_gradients, BAGS, const float *gradients, float *out, OPTIONS)
{
    AS_FEATURE(offsets, bags, NULL, gradients);
    if (moving) out = output(out, count * sizeof *out);
    GIVE(__real_embtier_weight_gradients(table, f.keys, count, f.offsets, bags, f.gradients, out,
                                         f.options));
}

WRAP(upsert, KEYS, const void *rows, OPTIONS)
{
    AS_FEATURE(NULL, 0, NULL, rows);
    GIVE(__real_embtier_upsert(table, f.keys, count, f.gradients, f.options));
}

WRAP(insert, KEYS, const void *rows, size_t *inserted_out, OPTIONS)
{
    AS_FEATURE(NULL, 0, NULL, rows);
    GIVE(__real_embtier_insert(table, f.keys, count, f.gradients, inserted_out, f.options));
}

WRAP(remove, KEYS, size_t *removed_out, OPTIONS)
{
    AS_FEATURE(NULL, 0, NULL, NULL);
    GIVE(__real_embtier_remove(table, f.keys, count, removed_out, f.options));
}

WRAP(contains, KEYS, uint8_t *found_out, OPTIONS)
{
    AS_FEATURE(NULL, 0, NULL, NULL);
    if (moving) found_out = output(found_out, count);
    GIVE(__real_embtier_contains(table, f.keys, count, found_out, f.options));
}

/* The third of every three features stays on the host, since a call may mix them. */
#define MOVE_ALL                                                                                   \
    embtier_feature all[MAX_FEATURES];                                                             \
    embtier_call_options own[MAX_FEATURES];                                                        \
    bool moving = count > 0 && moves(features->options);                                           \
    REQUIRE(count <= MAX_FEATURES);                                                                \
    for (size_t f = 0; f < count; f++)                                                             \
    all[f] = moving && f % 3 < 2 ? moved(features[f], &own[f]) : features[f]

WRAP(lookup_many, FEATURES)
{
    MOVE_ALL;
    GIVE(__real_embtier_lookup_many(store, all, count));
}

WRAP(apply_many, FEATURES)
{
    MOVE_ALL;
    GIVE(__real_embtier_apply_many(store, all, count));
}

WRAP(prefetch_many, FEATURES)
{
    MOVE_ALL;
    GIVE(__real_embtier_prefetch_many(store, all, count));
}

WRAP(gradient_norm, FEATURES, double *norm_out)
{
    MOVE_ALL;
    GIVE(__real_embtier_gradient_norm(store, all, count, norm_out));
}
