/* Applies through the GPU. All of this file needs the locks of G4.
 *
 * The device sums and checks every key's gradients. If the step might overflow a row, the device
 * first tries it without writing. It then steps the misses, new keys among them, in the scratch
 * area. The host stores those rows (G1), which includes counting for admit_after. That is the last
 * stage that can refuse the call, so only after it does the device change its cached rows. */
#include <inttypes.h>

#include "base/interrupt.h"
#include "engine/access/gradients.h"
#include "engine/gpu/call.h"

/* Turns the error flag of the summing kernels into a status. */
static embtier_status check_sums(const struct gpu_table_batch *table_batch)
{
    if (!table_batch->tally.bad_sums) return EMBTIER_OK;
    return fail(EMBTIER_INVALID,
                "table '%s': the gradient of key %" PRId64
                "%s is not finite, so no row changed; skip this step, or lower the learning rate "
                "or loss scale",
                table_batch->table->definition.name, table_batch->tally.bad_key,
                table_batch->runs.scale == 1 ? "" : ", times gradient_scale,");
}

static bool has_hits(const struct gpu_table_batch *table_batch)
{
    return table_batch->key_count > table_batch->tally.missed + table_batch->tally.padded;
}

static void queue_pass(struct gpu *gpu, const struct gpu_table_batch *table_batch,
                       enum gpu_pass pass)
{
    const embtier_table *table = table_batch->table;
    struct step_job job = {.cache = table_batch->cache,
                           .step = step_of(table_batch->features->source),
                           .pass = pass,
                           .wide = table_batch->runs.wide && table->format.stored_bytes % 16 == 0,
                           .state_parts = table->state_layout.floats / table->format.dim,
                           .places = table_batch->runs.places,
                           .sums = table_batch->runs.sums,
                           .tally = table_batch->device_tally};
    gpu_queue_step(gpu, job, table_batch->key_count);
}

/* Returns whether O2 rules out that the step overflows any of the table's rows. */
static bool step_is_safe(const struct gpu_table_batch *table_batch)
{
    struct step step = step_of(table_batch->features->source);
    if (table_batch->tally.extremes || !step_is_bounded(&step)) return false;
    for (size_t i = 0; i < table_batch->tally.distinct; i++)
        if (table_batch->fetched.heads[i].extreme) return false;
    return table_batch->tally.distinct == 0 || table_starts_moderate(table_batch->table);
}

/* Returns false, and fails the call, if the step would overflow a row. Usually that needs no launch
 * and no wait. */
static bool try_steps(struct gpu_call *call)
{
    bool tried = false;
    FOR_TABLES (table_batch, call) {
        if (step_is_safe(table_batch)) continue;
        queue_pass(call->gpu, table_batch, GPU_TRIAL);
        tried = true;
    }
    if (tried && !gpu_call_read_tallies(call)) return false;
    FOR_TABLES (table_batch, call)
        if (table_batch->tally.overflows)
            return gpu_keep(call->gpu,
                            fail_overflow(table_batch->table, table_batch->tally.bad_key));
    return true;
}

/* Steps the rows of the scratch area, and downloads them over the fetched ones. */
static bool step_misses(struct gpu_call *call)
{
    if (call->fetched_bytes == 0) return true;
    FOR_TABLES (table_batch, call)
        if (table_batch->tally.distinct) queue_pass(call->gpu, table_batch, GPU_STEP_MISSES);
    gpu_copy(call->gpu, gpu_bytes(call->fetched, call->on_device, call->fetched_bytes));
    return gpu_wait(call->gpu) == EMBTIER_OK;
}

/* Gives the host the stepped misses, and ends each table's step there. */
static embtier_status store_misses(struct gpu_call *call)
{
    struct stepped_rows *tables = scratch_alloc(call->scratch, call->table_count * sizeof *tables);
    if (!tables) return fail_memory();
    FOR_TABLES (table_batch, call)
        tables[table_batch - call->tables] =
            (struct stepped_rows){table_batch->table, table_batch->missed_keys,
                                  table_batch->tally.distinct, table_batch->fetched};
    int64_t start_ns = now_ns();
    embtier_status status = store_apply_stepped(call->store, tables, call->table_count);
    call->host_ns += now_ns() - start_ns;
    return status;
}

static void take_steps(struct gpu_call *call)
{
    struct gpu *gpu = call->gpu;
    gpu_call_sum(call);
    if (!gpu_call_read_tallies(call)) return;
    FOR_TABLES (table_batch, call)
        if (!gpu_keep(gpu, check_sums(table_batch))) return;
    if (!gpu_call_fetch(call) || !try_steps(call) || !step_misses(call)) return;

    /* These jobs are uploaded first, so that no lack of memory can stop a step that the host took.
     */
    FOR_TABLES (table_batch, call)
        if (has_hits(table_batch)) queue_pass(gpu, table_batch, GPU_STEP_HITS);
    gpu_upload_jobs(gpu);
    if (gpu->status != EMBTIER_OK || !gpu_keep(gpu, store_misses(call))) return;
    gpu_launch(gpu);
    FOR_TABLES (table_batch, call)
        table_batch->table->gpu_stage.has_dirty_rows |= has_hits(table_batch);
    if (gpu->status != EMBTIER_OK) return;

    /* The step is taken, so a lack of memory only keeps its misses out of the cache. */
    gpu_copy(gpu, gpu_bytes(call->on_device, call->fetched, call->head_bytes));
    gpu_call_admit(call);
    gpu_launch(gpu);
    if (gpu->status == EMBTIER_NO_MEMORY) gpu->status = EMBTIER_OK;
}

embtier_status gpu_stage_apply(embtier_store *store, const struct feature *features, size_t count)
{
    struct gpu_call call;
    if (gpu_call_begin(&call, store, features, count, FOR_APPLY)) take_steps(&call);
    return gpu_call_end(&call);
}
