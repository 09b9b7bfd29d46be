/* Prefetches through the GPU. The caller only queues a copy of its keys into pinned memory, and
 * waits for neither the device nor its lock. The prefetcher's thread then probes for them, reads
 * the misses into DRAM beside other calls, and moves those to the device. */
#include "engine/access/prefetch.h"

#include <stdlib.h>
#include <string.h>

#include "engine/gpu/call.h"

/* A prefetch is dropped if this many are waiting, or this many keys. */
enum { MAX_WAITING = 256, MAX_WAITING_KEYS = 1 << 21 };
/* Pinning memory is slow, so buffers are kept. Only the first few may stay larger than this. */
enum { KEPT_KEYS = 1 << 14, LARGE_BUFFERS = 4 };

/* A waiting prefetch, or the buffer of a finished one. Whoever sets in_use owns the rest. */
struct gpu_prefetch {
    struct prefetch_task task;
    struct gpu_prefetch *_Atomic next;
    _Atomic bool in_use;
    size_t number; /* Its place in the list. */
    void *copied;  /* The event after the copies from the device. */
    int64_t *keys; /* Pinned. */
    size_t capacity, key_count;
    struct feature *features;
    size_t feature_count;
};

/* Returns the first buffer that is free, or a new one. Returns NULL if there can be no more. */
static struct gpu_prefetch *take_buffer(struct gpu_stage *gpu_stage)
{
    struct gpu_prefetch *_Atomic *link = &gpu_stage->prefetches;
    for (size_t number = 0; number < MAX_WAITING; number++) {
        struct gpu_prefetch *found = *link;
        if (!found) {
            struct gpu_prefetch *made = calloc(1, sizeof *made);
            if (!made) return NULL;
            made->number = number;
            if (atomic_compare_exchange_strong(link, &found, made))
                found = made;
            else
                free(made);
        }
        if (!atomic_exchange(&found->in_use, true)) return found;
        link = &found->next;
    }
    return NULL;
}

/* Needs the device entered, and no copy under way. */
static void free_keys(struct gpu_prefetch *prefetch)
{
    if (prefetch->keys) gpu_driver.release(true, prefetch->keys);
    prefetch->keys = NULL;
    prefetch->capacity = 0;
}

/* Needs the device entered. Returns the driver's error. */
static int make_room(struct gpu_prefetch *prefetch, size_t key_count)
{
    int error = prefetch->copied ? 0 : gpu_driver.event_make(&prefetch->copied);
    if (error || key_count <= prefetch->capacity) return error;
    free_keys(prefetch);
    void *memory = NULL;
    size_t capacity = max_u64(key_count + key_count / 4, KEPT_KEYS);
    error = gpu_driver.allocate(true, capacity * sizeof *prefetch->keys, &memory);
    if (error) return error;
    prefetch->keys = memory;
    prefetch->capacity = capacity;
    return 0;
}

/* Needs the device entered. Starts the copy of each feature's keys, and lists them as features on
 * the host. Those that are int32 take the first half of their room. Returns the driver's error. */
static int copy_keys(const struct gpu *gpu, struct gpu_prefetch *prefetch,
                     const struct feature *features, size_t count)
{
    int error = 0;
    const struct feature *on_device = NULL;
    int64_t *keys = prefetch->keys;
    for (const struct feature *f = features; f < features + count && !error; keys += f++->count) {
        table_hold(f->table);
        prefetch->features[prefetch->feature_count++] =
            (struct feature){.table = f->table,
                             .keys = keys,
                             .count = f->count,
                             .options = {.has_padding_key = f->options.has_padding_key,
                                         .padding_key = f->options.padding_key,
                                         .int32_keys = f->keys ? NULL : (const int32_t *)keys}};
        if (f->count == 0) continue;
        struct gpu_copy copy =
            f->keys ? gpu_bytes(keys, f->keys, f->count * sizeof(int64_t))
                    : gpu_bytes(keys, f->options.int32_keys, f->count * sizeof(int32_t));
        if (!feature_is_on_gpu(f)) {
            memcpy(copy.to, copy.from, copy.width);
            continue;
        }
        /* Q1: the keys may be the output of a lookup that is still queued on another stream. */
        if (!on_device) error = gpu_driver.event_follow(gpu->last_call, f->options.stream);
        if (!error) error = gpu_driver.copy(&copy, f->options.stream);
        on_device = f;
    }
    if (!on_device) return error;
    /* Even after a failure, earlier copies must end before the buffer is used again. */
    int recorded = gpu_driver.event_record(prefetch->copied, on_device->options.stream);
    return error ? error : recorded;
}

/* Widens int32 keys in place, from the last one, so that none is overwritten before it is read. */
static void widen_keys(struct feature *feature)
{
    char *bytes = (char *)feature->options.int32_keys;
    for (size_t i = bytes ? feature->count : 0; i-- > 0;) {
        int32_t narrow;
        memcpy(&narrow, bytes + i * sizeof narrow, sizeof narrow);
        memcpy(bytes + i * sizeof(int64_t), &(int64_t){narrow}, sizeof(int64_t));
    }
    feature->options.int32_keys = NULL;
}

/* Probes for the keys, and queues an ordinary prefetch of the misses. It takes its own locks. */
static void prefetch_misses(embtier_store *store, struct feature *features, size_t count)
{
    for (size_t f = 0; f < count; f++) widen_keys(&features[f]);
    if (store_lock_tables(store, features, count) != EMBTIER_OK) return;
    struct gpu_call call;
    if (gpu_call_begin(&call, store, features, count, FOR_PREFETCH) &&
        gpu_call_find_misses(&call)) {
        struct feature *misses = scratch_alloc(call.scratch, call.table_count * sizeof *misses);
        size_t tables = 0;
        FOR_TABLES (table_batch, &call)
            if (misses && table_batch->tally.distinct)
                misses[tables++] = (struct feature){.table = table_batch->table,
                                                    .keys = table_batch->missed_keys,
                                                    .count = table_batch->tally.distinct};
        store_prefetch(store, misses, tables);
    }
    gpu_call_end(&call);
    store_unlock_tables(store, features, count);
}

/* Ends a prefetch, and frees its buffer for the next. A failure is ignored: it is only a hint. */
static void finish(embtier_store *store, struct prefetch_task *task, bool cancelled)
{
    struct gpu_prefetch *prefetch = (struct gpu_prefetch *)task;
    struct gpu_context context;
    int error = gpu_driver.enter(store->gpu_stage->gpu.device, &context);
    if (!error && prefetch->copied) error = gpu_driver.event_wait(prefetch->copied);
    if (!error && !cancelled) prefetch_misses(store, prefetch->features, prefetch->feature_count);
    if (prefetch->number >= LARGE_BUFFERS && prefetch->capacity > KEPT_KEYS) free_keys(prefetch);
    gpu_driver.leave(context);
    for (size_t f = 0; f < prefetch->feature_count; f++) table_release(prefetch->features[f].table);
    free(prefetch->features);
    store->gpu_stage->prefetch_keys -= prefetch->key_count;
    prefetch->in_use = false;
}

embtier_status gpu_stage_prefetch(embtier_store *store, const struct feature *features,
                                  size_t count)
{
    struct gpu_stage *gpu_stage = store->gpu_stage;
    if (!store->options.background) return gpu_stage_lookup(store, features, count, true);
    size_t key_count = 0;
    for (size_t f = 0; f < count; f++) key_count += features[f].count;
    embtier_status status = failure_raise(&gpu_stage->gpu.failure);
    if (status != EMBTIER_OK || key_count == 0 || gpu_stage->prefetch_keys >= MAX_WAITING_KEYS)
        return status;
    struct gpu_prefetch *prefetch = take_buffer(gpu_stage);
    if (!prefetch) return EMBTIER_OK;
    prefetch->task.run = finish;
    prefetch->features = malloc(count * sizeof *features);
    prefetch->feature_count = 0;
    gpu_stage->prefetch_keys += prefetch->key_count = key_count;

    struct gpu_context context;
    int error = gpu_driver.enter(gpu_stage->gpu.device, &context);
    if (!error) error = make_room(prefetch, key_count);
    if (!error && prefetch->features) error = copy_keys(&gpu_stage->gpu, prefetch, features, count);
    gpu_driver.leave(context);
    if (error)
        status = fail(error == GPU_OUT_OF_MEMORY ? EMBTIER_NO_MEMORY : EMBTIER_IO,
                      "a prefetch could not copy its keys to pinned memory for GPU %d (%s)",
                      gpu_stage->gpu.device, gpu_driver.describe(error));
    else
        status = prefetch->features ? prefetch_defer(store, &prefetch->task) : fail_memory();
    if (status != EMBTIER_OK) finish(store, &prefetch->task, true);
    return status;
}

/* The rows are in DRAM by now, so the calls that wait for these locks wait for no SSD. */
void gpu_stage_finish_prefetch(embtier_store *store, const struct feature *features, size_t count)
{
    if (store_lock_tables(store, features, count) != EMBTIER_OK) return;
    gpu_stage_lookup(store, features, count, true);
    store_unlock_tables(store, features, count);
}

void gpu_stage_free_prefetches(embtier_store *store)
{
    if (!store->gpu_stage || !store->gpu_stage->prefetches) return;
    struct gpu_context context;
    gpu_driver.enter(store->gpu_stage->gpu.device, &context);
    for (struct gpu_prefetch *prefetch = store->gpu_stage->prefetches, *next; prefetch;
         prefetch = next) {
        next = prefetch->next;
        free_keys(prefetch);
        if (prefetch->copied) gpu_driver.event_free(prefetch->copied);
        free(prefetch);
    }
    gpu_driver.leave(context);
}
