/* A model of the GPU's set-associative cache that holds no rows. It follows the steps of the
 * kernels, one key at a time. */
#include "engine/simulation/simulation.h"

#include <stdlib.h>

#include "tiers/gpu/scores.h"

static struct gpu_head *set_of(const struct simulated_table *table, uint64_t hash)
{
    return &table->gpu_heads[((hash >> 32) * table->gpu_sets >> 32) * GPU_WAYS];
}

/* Returns a key's head, or NULL. A head holds the hash in place of the key. A set fills from its
 * front, so the search ends at the first empty slot. */
static struct gpu_head *find(const struct simulated_table *table, uint64_t hash)
{
    if (table->gpu_sets == 0) return NULL;
    struct gpu_head *set = set_of(table, hash);
    for (struct gpu_head *head = set; head < set + GPU_WAYS && head->state != GPU_ABSENT; head++)
        if ((uint64_t)head->key == hash) return head;
    return NULL;
}

/* Returns the set's lowest-ranked slot, or NULL if this call has used them all. */
static struct gpu_head *victim_in(struct gpu_head *set, struct gpu_use use, embtier_policy policy,
                                  uint64_t step)
{
    struct gpu_head *victim = NULL;
    uint64_t lowest = UINT64_MAX;
    for (struct gpu_head *head = set; head < set + GPU_WAYS && lowest > 0; head++) {
        uint64_t rank = head->tick == use.tick ? UINT64_MAX : gpu_rank(head, use, policy, step);
        if (rank >= lowest) continue;
        lowest = rank;
        victim = head;
    }
    return victim;
}

embtier_status gpu_simulation_open(embtier_simulation *simulation,
                                   const struct planned_store *store, bool batches_fit)
{
    simulation->gpu_bytes = store->options.gpu_bytes;
    simulation->gpu_shares = calloc(store->table_count, sizeof *simulation->gpu_shares);
    if (!simulation->gpu_shares) return fail_memory();
    for (size_t t = 0; t < store->table_count; t++) {
        const struct table_definition *definition = &store->definitions[t];
        uint32_t row_bytes = definition_row_layout(definition).row_bytes;
        simulation->gpu_shares[t] =
            (struct gpu_share){.set_bytes = gpu_set_bytes(row_bytes),
                               .min_bytes = gpu_stage_bytes_for_batch(
                                   row_bytes, batches_fit ? definition->max_batch : 0),
                               .rows = store->rows[t]};
    }
    return EMBTIER_OK;
}

void gpu_simulation_close(embtier_simulation *simulation)
{
    for (size_t t = 0; t < simulation->table_count; t++) free(simulation->tables[t].gpu_heads);
    free(simulation->gpu_shares);
}

/* Lays a cache out anew. It keeps its rows, except where a set overflows. */
static embtier_status resize(struct simulated_table *table, uint32_t sets)
{
    struct gpu_head *old = table->gpu_heads;
    size_t old_slots = (size_t)table->gpu_sets * GPU_WAYS;
    struct gpu_head *heads = calloc((size_t)sets * GPU_WAYS, sizeof *heads);
    if (!heads) return fail_memory();
    table->gpu_heads = heads;
    table->gpu_sets = sets;
    for (size_t i = 0; i < old_slots; i++) {
        struct gpu_head *set = set_of(table, (uint64_t)old[i].key), *head = set;
        while (head < set + GPU_WAYS && head->state != GPU_ABSENT) head++;
        if (head < set + GPU_WAYS) *head = old[i];
    }
    free(old);
    return EMBTIER_OK;
}

static embtier_status review_shares(embtier_simulation *simulation, const size_t *call_keys)
{
    struct gpu_share *shares = simulation->gpu_shares;
    bool reviews = false;
    for (size_t t = 0; t < simulation->table_count; t++) {
        struct simulated_table *table = &simulation->tables[t];
        shares[t].traffic += call_keys[t];
        shares[t].under_review =
            call_keys[t] && gpu_review_is_due(table->gpu_missed, shares[t].sets);
        if (shares[t].under_review) table->gpu_missed = 0;
        reviews |= shares[t].under_review;
    }
    if (!reviews || !gpu_plan_shares(shares, simulation->table_count, simulation->gpu_bytes))
        return EMBTIER_OK;
    embtier_status status = EMBTIER_OK;
    for (size_t t = 0; t < simulation->table_count && status == EMBTIER_OK; t++) {
        struct simulated_table *table = &simulation->tables[t];
        uint32_t sets = (uint32_t)clamp(divide_nearest(shares[t].sets, simulation->one_in), 1,
                                        table->max_rows / GPU_WAYS);
        if (shares[t].sets && sets != table->gpu_sets) status = resize(table, sets);
    }
    return status;
}

/* Serves the hits, and leaves the misses in the table's keys. */
static void probe(struct simulated_table *table, bool applies)
{
    struct gpu_use use = table->gpu_use;
    uint64_t *hashes = table->keys.hashes;
    size_t misses = 0;
    for (size_t i = 0; i < table->keys.count; i++) {
        struct gpu_head *head = find(table, hashes[i]);
        if (!head) {
            hashes[misses++] = hashes[i];
        } else if (applies) {
            head->state = GPU_DIRTY;
            head->timestamp = table->step + 1;
        } else {
            head->uses = gpu_aged(head->uses, head->tick, use) + use.uses;
            head->tick = use.tick;
        }
    }
    table->keys.count = table->keys.clock_keys = misses;
}

/* Caches the misses. They are clean even after an apply, because the host has stored them. */
static void admit(struct simulated_table *table, embtier_policy policy, bool applies)
{
    struct gpu_use use = table->gpu_use;
    for (size_t i = 0; i < table->keys.count && table->gpu_sets; i++) {
        uint64_t hash = table->keys.hashes[i];
        struct gpu_head *head = victim_in(set_of(table, hash), use, policy, table->step);
        if (!head) continue;
        if (head->state == GPU_DIRTY)
            table->evicted.hashes[table->evicted.count++] = (uint64_t)head->key;
        *head = (struct gpu_head){.key = (int64_t)hash,
                                  .state = GPU_CLEAN,
                                  .timestamp = applies ? table->step + 1 : 0,
                                  .tick = use.tick,
                                  .uses = use.uses};
    }
    table->evicted.clock_keys = table->evicted.count;
}

embtier_status gpu_simulate(embtier_simulation *simulation, const size_t *call_keys, bool applies)
{
    const struct policy *policy = policy_of(simulation->policy);
    embtier_status status = applies ? EMBTIER_OK : review_shares(simulation, call_keys);
    for (size_t t = 0; t < simulation->table_count && status == EMBTIER_OK; t++) {
        struct simulated_table *table = &simulation->tables[t];
        if (call_keys[t] == 0) continue;
        uint64_t slots = (uint64_t)simulation->gpu_shares[t].sets * GPU_WAYS;
        table->gpu_use = applies
                             ? gpu_clock_use(&table->gpu_clock, policy, 1)
                             : gpu_clock_advance(&table->gpu_clock, call_keys[t], slots, policy, 1);
        size_t count = table->keys.count;
        probe(table, applies);
        admit(table, simulation->policy, applies);
        simulation->counts[t].gpu_hits = count - table->keys.count;
        table->gpu_missed += table->keys.count * simulation->one_in;
    }
    return status;
}
