/* Scaling a store down to a sample of its keys, and passing a call through its simulated tiers. */
#include "engine/simulation/simulation.h"

#include <inttypes.h>
#include <stdlib.h>

#include "engine/catalog/sizing.h"
#include "engine/engine.h"

/* Divides, rounding to the nearest. */
static uint64_t scaled(uint64_t count, uint64_t one_in)
{
    return (count + one_in / 2) / one_in;
}

embtier_status engine_simulation_open(const embtier_store_options *options,
                                      const struct table_definition *definition, uint64_t rows,
                                      uint64_t one_in, embtier_simulation **simulation_out)
{
    embtier_sizing sizing;
    embtier_status status = sizing_describe(options, definition, rows, &sizing);
    if (status != EMBTIER_OK) return status;
    /* A tier that holds the sample three times over behaves as any larger one, so its size is
     * capped there. */
    uint64_t max_rows = 3 * scaled(rows, one_in) + 1024;
    uint64_t gpu_rows = min_u64(scaled(sizing.gpu_rows, one_in), max_rows),
             dram_rows = min_u64(scaled(sizing.dram_rows, one_in), max_rows),
             pmem_rows = min_u64(scaled(sizing.pmem_rows, one_in), max_rows - dram_rows);
    if (max_u64(gpu_rows, dram_rows + pmem_rows) > MAX_SIMULATED_ROWS)
        return fail(EMBTIER_INVALID,
                    "a sample of one in %" PRIu64 " keys would cache %" PRIu64
                    " of them, and the limit is %d; raise one_in",
                    one_in, max_u64(gpu_rows, dram_rows + pmem_rows), MAX_SIMULATED_ROWS);
    struct cache_geometry geometry = geometry_make(options);
    uint64_t ghosts = (uint64_t)(geometry.dram_ghosts + geometry.pmem_ghosts)
                      << geometry.stripe_bits;
    embtier_store_options sample_options = {
        .policy = options->policy,
        .dram_bytes = options->dram_bytes / one_in,
        .pmem_bytes = options->pmem_bytes / one_in,
        .max_batch = sizing.batch_fits ? divide_up(definition->max_batch, one_in) : 0};

    embtier_simulation *simulation = calloc(1, sizeof *simulation);
    if (!simulation) return fail_memory();
    simulation->policy = options->policy;
    simulation->one_in = one_in;
    status = host_simulation_open(&simulation->host, &sample_options, dram_rows, pmem_rows,
                                  clamp(ghosts / one_in, 1, max_rows), sizing.record_bytes);
    if (status == EMBTIER_OK && sizing.gpu_rows) {
        struct gpu_simulation *gpu = &simulation->gpu;
        gpu->real_slots = sizing.gpu_rows;
        gpu->sets = (uint32_t)max_u64(scaled(gpu_rows, GPU_WAYS), 1);
        gpu->heads = calloc((size_t)gpu->sets * GPU_WAYS, sizeof *gpu->heads);
        if (!gpu->heads) status = fail_memory();
    }
    if (status == EMBTIER_OK)
        *simulation_out = simulation;
    else
        engine_simulation_close(simulation);
    return status;
}

void engine_simulation_close(embtier_simulation *simulation)
{
    host_simulation_close(&simulation->host);
    free(simulation->gpu.heads);
    free(simulation->hashes);
    free(simulation);
}

/* The host sees only the GPU's distinct misses, and then its dirty victims. */
static embtier_status call_through_gpu(embtier_simulation *simulation, size_t count,
                                       size_t call_keys, bool applies, embtier_simulated *counts)
{
    struct host_simulation *host = &simulation->host;
    uint64_t *hashes = simulation->hashes, *evicted = hashes + count;
    size_t evicted_count = 0;
    size_t misses = applies ? gpu_simulate_apply(&simulation->gpu, hashes, count)
                            : gpu_simulate_lookup(&simulation->gpu, simulation->policy, hashes,
                                                  count, call_keys, evicted, &evicted_count);
    counts->gpu_hits = count - misses;
    embtier_status status =
        host_simulate(host, hashes, misses, misses, applies ? CALL_WRITE : CALL_LOOKUP, counts);
    if (status != EMBTIER_OK || evicted_count == 0) return status;
    embtier_simulated put = {0};
    status = host_simulate(host, evicted, evicted_count, evicted_count, CALL_WRITE, &put);
    counts->rows_written += put.rows_written;
    counts->promotions += put.promotions;
    return status;
}

embtier_status engine_simulate(embtier_simulation *simulation, const int64_t *keys, size_t count,
                               size_t call_keys, bool applies, embtier_simulated *counts_out)
{
    if (count >= simulation->hash_capacity) {
        uint64_t *grown = realloc(simulation->hashes, 4 * (count + 1) * sizeof *grown);
        if (!grown) return fail_memory();
        simulation->hashes = grown;
        simulation->hash_capacity = 2 * (count + 1);
    }
    /* The hash has a seed of its own, since the caller may have sampled the keys by a range of the
     * unseeded hash. */
    for (size_t i = 0; i < count; i++)
        simulation->hashes[i] = mix((uint64_t)keys[i] ^ UINT64_C(0x5bd1e995c6a4a793));

    *counts_out = (embtier_simulated){0};
    embtier_status status;
    if (simulation->gpu.sets) {
        status = call_through_gpu(simulation, count, call_keys, applies, counts_out);
    } else {
        uint64_t keys_due = simulation->remainder_keys + call_keys;
        simulation->remainder_keys = keys_due % simulation->one_in;
        status = host_simulate(&simulation->host, simulation->hashes, count,
                               keys_due / simulation->one_in, applies ? CALL_WRITE : CALL_LOOKUP,
                               counts_out);
    }
    if (applies) {
        simulation->host.step++;
        simulation->host.table.protected_keys = 0;
    }
    return status;
}
