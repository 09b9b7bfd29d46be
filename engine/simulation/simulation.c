/* Opening a simulation, and passing a call through its tiers. */
#include "engine/simulation/simulation.h"

#include <inttypes.h>
#include <stdlib.h>

/* Fails if a tier could come to cache too many keys. */
static embtier_status check_size(const embtier_simulation *simulation,
                                 const struct planned_store *store)
{
    uint64_t most_held = 0, sampled = 0;
    for (size_t t = 0; t < store->table_count; t++) {
        struct planned_store alone = {store->options, &store->definitions[t], &store->rows[t], 1};
        embtier_sizing sizing;
        embtier_status status = engine_sizing(&alone, &sizing);
        if (status != EMBTIER_OK) return status;
        uint64_t held = max_u64(sizing.gpu_rows, sizing.dram_rows + sizing.pmem_rows);
        held = divide_nearest(held, simulation->one_in);
        most_held = max_u64(most_held, held);
        sampled += min_u64(held, simulation->tables[t].max_rows);
    }
    if (min_u64(most_held, sampled) <= MAX_SIMULATED_ROWS) return EMBTIER_OK;
    return fail(EMBTIER_INVALID,
                "a sample of one in %" PRIu64 " keys would cache %" PRIu64
                " of them, and the limit is %d; raise one_in",
                simulation->one_in, min_u64(most_held, sampled), MAX_SIMULATED_ROWS);
}

embtier_status engine_simulation_open(const struct planned_store *store, uint64_t one_in,
                                      embtier_simulation **simulation_out)
{
    embtier_sizing sizing;
    embtier_status status = engine_sizing(store, &sizing);
    if (status != EMBTIER_OK) return status;
    embtier_simulation *simulation = calloc(1, sizeof *simulation);
    if (!simulation) return fail_memory();
    simulation->policy = store->options.policy;
    simulation->one_in = one_in;
    simulation->tables = calloc(store->table_count, sizeof *simulation->tables);
    simulation->counts = calloc(store->table_count, sizeof *simulation->counts);
    if (simulation->tables && simulation->counts)
        simulation->table_count = store->table_count;
    else
        status = fail_memory();
    for (size_t t = 0; t < simulation->table_count; t++) {
        simulation->tables[t].max_rows = 3 * divide_nearest(store->rows[t], one_in) + 256;
        simulation->tables[t].counts = &simulation->counts[t];
    }

    if (status == EMBTIER_OK) status = check_size(simulation, store);
    if (status == EMBTIER_OK) status = host_simulation_open(simulation, store, sizing.batch_fits);
    if (status == EMBTIER_OK && store->options.gpu_bytes)
        status = gpu_simulation_open(simulation, store, sizing.batch_fits);
    if (status == EMBTIER_OK)
        *simulation_out = simulation;
    else
        engine_simulation_close(simulation);
    return status;
}

void engine_simulation_close(embtier_simulation *simulation)
{
    host_simulation_close(simulation);
    gpu_simulation_close(simulation);
    free(simulation->tables);
    free(simulation->counts);
    free(simulation->hashes);
    free(simulation);
}

size_t engine_simulation_tables(const embtier_simulation *simulation)
{
    return simulation->table_count;
}

/* Gives each table its hashes, and resets its counts. */
static embtier_status begin_call(embtier_simulation *simulation, const int64_t *keys,
                                 const size_t *key_counts, const size_t *call_keys)
{
    size_t total = 0;
    for (size_t t = 0; t < simulation->table_count; t++) total += key_counts[t];
    if (total >= simulation->hash_capacity) {
        uint64_t *grown = realloc(simulation->hashes, 4 * (total + 1) * sizeof *grown);
        if (!grown) return fail_memory();
        simulation->hashes = grown;
        simulation->hash_capacity = 2 * (total + 1);
    }
    for (size_t t = 0, done = 0; t < simulation->table_count; done += key_counts[t++]) {
        struct simulated_table *table = &simulation->tables[t];
        uint64_t *hashes = simulation->hashes + done;
        /* Each table has a seed, as in a store. The caller may also have sampled the keys by a
         * range of the unseeded hash. */
        uint64_t seed = UINT64_C(0x5bd1e995c6a4a793) * (t + 1);
        for (size_t i = 0; i < key_counts[t]; i++) hashes[i] = mix((uint64_t)keys[done + i] ^ seed);
        uint64_t keys_due = table->remainder_keys + call_keys[t];
        table->remainder_keys = keys_due % simulation->one_in;
        table->keys = (struct simulated_keys){hashes, key_counts[t], keys_due / simulation->one_in};
        table->evicted = (struct simulated_keys){.hashes = hashes + total};
        simulation->counts[t] = (embtier_simulated){0};
    }
    return EMBTIER_OK;
}

embtier_status engine_simulate(embtier_simulation *simulation, bool applies, const int64_t *keys,
                               const size_t *key_counts, const size_t *call_keys,
                               const embtier_simulated **counts_out)
{
    embtier_status status = begin_call(simulation, keys, key_counts, call_keys);
    /* The host sees only the GPU's distinct misses, and then its dirty victims. */
    if (status == EMBTIER_OK && simulation->gpu_shares)
        status = gpu_simulate(simulation, call_keys, applies);
    if (status == EMBTIER_OK)
        status = host_simulate(simulation, applies ? CALL_WRITE : CALL_LOOKUP);
    for (size_t t = 0; t < simulation->table_count && applies; t++) {
        if (call_keys[t] == 0) continue;
        simulation->tables[t].step++;
        simulation->tables[t].placement.protected_keys = 0;
    }
    if (status == EMBTIER_OK && simulation->gpu_shares) status = host_simulate_puts(simulation);
    *counts_out = simulation->counts;
    return status;
}
