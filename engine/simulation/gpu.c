/* A model of the GPU's set-associative cache that holds no rows. It follows the steps of the
 * kernels, one key at a time. */
#include "engine/simulation/simulation.h"
#include "tiers/gpu/scores.h"

static struct gpu_head *set_of(const struct gpu_simulation *gpu, uint64_t hash)
{
    return &gpu->heads[((hash >> 32) * gpu->sets >> 32) * GPU_WAYS];
}

/* Returns a key's head, or NULL. A head holds the hash in place of the key. A set fills from its
 * front, so the search ends at the first empty slot. */
static struct gpu_head *find(const struct gpu_simulation *gpu, uint64_t hash)
{
    struct gpu_head *set = set_of(gpu, hash);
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

size_t gpu_simulate_lookup(struct gpu_simulation *gpu, embtier_policy policy, uint64_t *hashes,
                           size_t count, size_t call_keys, uint64_t *evicted_out,
                           size_t *evicted_count_out)
{
    struct gpu_use use =
        gpu_clock_advance(&gpu->clock, call_keys, gpu->real_slots, policy_of(policy), 1);
    size_t misses = 0;
    for (size_t i = 0; i < count; i++) {
        struct gpu_head *head = find(gpu, hashes[i]);
        if (!head) {
            hashes[misses++] = hashes[i];
            continue;
        }
        head->uses = gpu_aged(head->uses, head->tick, use) + use.uses;
        head->tick = use.tick;
    }
    for (size_t i = 0; i < misses; i++) {
        struct gpu_head *head = victim_in(set_of(gpu, hashes[i]), use, policy, gpu->step);
        if (!head) continue;
        if (head->state == GPU_DIRTY) evicted_out[(*evicted_count_out)++] = (uint64_t)head->key;
        *head = (struct gpu_head){
            .key = (int64_t)hashes[i], .state = GPU_CLEAN, .tick = use.tick, .uses = use.uses};
    }
    return misses;
}

size_t gpu_simulate_apply(struct gpu_simulation *gpu, uint64_t *hashes, size_t count)
{
    size_t misses = 0;
    gpu->step++;
    for (size_t i = 0; i < count; i++) {
        struct gpu_head *head = find(gpu, hashes[i]);
        if (!head) {
            hashes[misses++] = hashes[i];
            continue;
        }
        head->state = GPU_DIRTY;
        head->timestamp = gpu->step;
    }
    return misses;
}
