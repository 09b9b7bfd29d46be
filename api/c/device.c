/* Arrays in device memory: checking where they are, and copying those that the host must read. */
#include "api/c/device.h"

#include "tiers/gpu/gpu.h"

uint32_t embtier_current_gpu(void)
{
    return (uint32_t)gpu_current_device();
}

embtier_status device_check_tier(const embtier_store *store, const embtier_call_options *options)
{
    if (options->memory == EMBTIER_MEMORY_HOST) return EMBTIER_OK;
    if (engine_gpu(store)) return gpu_check_stream(engine_gpu(store), options->stream);
    return fail(EMBTIER_UNSUPPORTED, "device memory needs a GPU tier, and this store has none; "
                                     "open it with one, or pass host arrays");
}

embtier_status device_check_feature(const embtier_store *store, const struct feature *feature)
{
    const embtier_call_options *options = &feature->options;
    bool keys = feature->count > 0, rows = feature->offsets ? feature->bag_count > 0 : keys;
    /* An array that the call will not touch is listed as NULL, and so passes. */
    const struct {
        const char *name;
        const void *array;
        size_t alignment;
    } arrays[] = {{"keys", keys ? feature->keys : NULL, 8},
                  {"int32_keys", keys ? options->int32_keys : NULL, 4},
                  {"offsets", feature->offsets, 8},
                  {"weights", keys && feature->offsets ? options->weights : NULL, 4},
                  {"found", keys && feature->out ? options->found : NULL, 1},
                  {"gradients", rows ? feature->gradients : NULL, 4},
                  {"the output", (feature->gradients ? keys : rows) ? feature->out : NULL, 4}};
    embtier_status status = EMBTIER_OK;
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays && status == EMBTIER_OK; i++)
        status = (uintptr_t)arrays[i].array % arrays[i].alignment
                     ? fail(EMBTIER_INVALID, "%s is not aligned to %zu bytes", arrays[i].name,
                            arrays[i].alignment)
                     : gpu_check_array(engine_gpu(store), arrays[i].name, arrays[i].array);
    return status;
}

void *device_host_copy(struct device_copies *copies, const char *name, const void *array,
                       size_t bytes, bool input)
{
    if (!array || copies->status != EMBTIER_OK) return NULL;
    const struct gpu *gpu = engine_gpu(copies->store);
    if (!*copies->scratch) *copies->scratch = scratch_borrow(engine_scratch(copies->store));
    void *copy = scratch_alloc(*copies->scratch, bytes);
    copies->status = !copy ? fail_memory() : bytes ? gpu_check_array(gpu, name, array) : EMBTIER_OK;
    if (copies->status == EMBTIER_OK && input)
        copies->status = gpu_copy_now(gpu, gpu_bytes(copy, array, bytes), copies->stream);
    return copy;
}

embtier_status device_write_out(const struct device_copies *copies, void *array,
                                const void *host_copy, size_t bytes)
{
    if (!array) return EMBTIER_OK;
    return gpu_copy_now(engine_gpu(copies->store), gpu_bytes(array, host_copy, bytes),
                        copies->stream);
}
