/* The set-associative index: probing, finding the distinct misses, and moving rows in and out. */
#ifndef TIERS_GPU_KERNELS_INDEX_CUH
#define TIERS_GPU_KERNELS_INDEX_CUH

#include "tiers/gpu/kernels/thread_group.cuh"

#include "tiers/gpu/scores.h"

struct home {
    uint32_t first_slot;
    uint8_t tag;
};

KERNEL uint32_t bucket_of(uint64_t hash, uint32_t buckets)
{
    return (uint32_t)((hash >> 32) * buckets >> 32);
}

KERNEL home home_of(const gpu_cache &cache, int64_t key)
{
    uint64_t hash = mix64((uint64_t)key ^ cache.seed);
    return {bucket_of(hash, cache.sets) * GPU_WAYS, (uint8_t)((uint32_t)hash % 255 + 1)};
}

/* Returns a bit for each byte of the word that is 0. */
KERNEL uint32_t zero_bytes(uint32_t word)
{
    uint32_t tops = ~(((word & 0x7F7F7F7FU) + 0x7F7F7F7FU) | word) & 0x80808080U;
    return tops * 0x00204081U >> 28;
}

KERNEL uint32_t matches(uint4 tags, uint8_t tag)
{
    uint32_t all = tag * 0x01010101U;
    return zero_bytes(tags.x ^ all) | zero_bytes(tags.y ^ all) << 4 |
           zero_bytes(tags.z ^ all) << 8 | zero_bytes(tags.w ^ all) << 12;
}

KERNEL uint32_t find(const gpu_cache &cache, int64_t key)
{
    if (cache.sets == 0) return PLACE_MISSED;
    home at = home_of(cache, key);
    const uint4 *tags = (const uint4 *)slot_tag(cache, at.first_slot);
    for (uint32_t ways = matches(tags[0], at.tag) | matches(tags[1], at.tag) << 16; ways;
         ways &= ways - 1) {
        uint32_t slot = at.first_slot + __ffs((int)ways) - 1;
        if (slot_head(cache, slot)->key == key) return slot;
    }
    return PLACE_MISSED;
}

/* An item is a position. */
KERNEL void probe(const probe_job &job, uint32_t i)
{
    int64_t key = job.keys ? job.keys[i] : job.int32_keys[i];
    if (job.has_padding_key && key == job.padding_key) {
        job.places_out[i] = PLACE_PADDING;
        atomicAdd(&job.tally->padded, 1U);
        return;
    }
    if (job.weights && !lanes_finite(job.weights[i])) atomicExch(&job.tally->bad_weights, 1U);
    uint32_t slot = job.places_out[i] = find(job.cache, key);
    if (slot == PLACE_MISSED) {
        job.missed_keys_out[i] = key;
        atomicAdd(&job.tally->missed, 1U);
        return;
    }
    gpu_head *head = slot_head(job.cache, slot);
    if (head->extreme) atomicExch(&job.tally->extremes, 1U);
    /* A key may be at several positions. Only the thread that changes the tick counts the use. */
    if (!job.scores || head->tick == job.use.tick) return;
    uint32_t last = atomicExch(&head->tick, job.use.tick);
    if (last != job.use.tick) head->uses = gpu_aged(head->uses, last, job.use) + job.use.uses;
}

/* An item is a position. One position of each missed key gives the key its number, and the others
 * point at that position. Which one wins changes no result. */
KERNEL void dedup(const dedup_job &job, uint32_t i)
{
    if (job.places[i] != PLACE_MISSED) return;
    int64_t key = job.keys[i];
    uint32_t bucket = bucket_of(mix64((uint64_t)key + job.seed), job.bucket_count), other;
    while ((other = atomicCAS(&job.buckets[bucket], PLACE_PADDING, i)) != PLACE_PADDING) {
        if (job.keys[other] == key) {
            job.places[i] = PLACE_REPEAT | other;
            return;
        }
        bucket = bucket + 1 == job.bucket_count ? 0 : bucket + 1;
    }
    uint32_t number = atomicAdd(&job.tally->distinct, 1U);
    job.places[i] = job.first_place + number;
    job.distinct_out[number] = key;
    if (job.repeats_out) job.repeats_out[number] = 1;
}

/* An item is a position. A repeated miss takes the place of the position that it points at. */
KERNEL void number_repeats(const dedup_job &job, uint32_t i)
{
    uint32_t place = job.places[i];
    if (place < PLACE_REPEAT || place == PLACE_PADDING) return;
    job.places[i] = place = job.places[place - PLACE_REPEAT];
    if (job.repeats_out) atomicAdd(&job.repeats_out[place - job.first_place], 1U);
}

/* An item is a distinct miss. A thread claims a slot by giving it the current tick, which the
 * last lookup's rows already have. A row whose set has no slot left to claim is not cached. */
KERNEL void claim(const admit_job &job, uint32_t i)
{
    const gpu_head &row = job.cache.scratch.heads[i];
    job.slots[i] = PLACE_PADDING;
    if (row.state != GPU_CLEAN) return;
    uint32_t first = home_of(job.cache, row.key).first_slot, tried = 0;
    gpu_head *set = slot_head(job.cache, first);
    for (;;) {
        uint64_t lowest = UINT64_MAX;
        uint32_t best = 0;
        for (uint32_t turn = 0; turn < GPU_WAYS && lowest > 0; turn++) {
            uint32_t way = (i + turn) % GPU_WAYS; /* Competing threads start at different ways. */
            if (tried >> way & 1 || set[way].tick == job.use.tick) continue;
            uint64_t rank = gpu_rank(&set[way], job.use, job.policy, job.step);
            if (rank >= lowest) continue;
            lowest = rank;
            best = way;
        }
        if (lowest == UINT64_MAX) return;
        tried |= 1U << best;
        if (atomicExch(&set[best].tick, job.use.tick) == job.use.tick) continue;
        job.slots[i] = first + best;
        return;
    }
}

KERNEL void copy_row(const gpu_cache &cache, char *to, const char *from)
{
    FOR_COLUMNS (quad, cache.row_bytes / 16) ((uint4 *)to)[quad] = ((const uint4 *)from)[quad];
}

/* An item is a distinct miss. The row that its slot held has been written back by now. */
KERNEL void install(const admit_job &job, uint32_t i)
{
    const gpu_cache &cache = job.cache;
    uint32_t slot = job.slots[i];
    if (slot == PLACE_PADDING) return;
    copy_row(cache, row_at(cache, slot), row_at(cache, slot_count(cache) + i));
    if (group_lane() != 0) return;
    gpu_head head = cache.scratch.heads[i];
    head.tick = job.use.tick;
    head.uses = job.use.uses;
    atomicAdd(*slot_tag(cache, slot) ? &job.tally->evicted : &job.tally->filled, 1U);
    *slot_head(cache, slot) = head;
    *slot_tag(cache, slot) = home_of(cache, head.key).tag;
}

/* An item is one of the job's slots. The launch must round the items up to whole warps. */
KERNEL void list_dirty(const slots_job &job, uint32_t i)
{
    uint32_t slot = i >= job.count ? PLACE_PADDING : job.places ? job.places[i] : job.first + i;
    bool dirty = slot < slot_count(job.cache) && slot_head(job.cache, slot)->state == GPU_DIRTY;
    uint32_t all = __ballot_sync(~0U, dirty), lane = threadIdx.x % 32, first = 0;
    if (all == 0) return;
    if (lane == 0) first = atomicAdd(&job.tally->listed, (uint32_t)__popc(all));
    first = __shfl_sync(~0U, first, 0);
    if (dirty) job.dirty_out[first + __popc(all & ((1U << lane) - 1))] = slot;
}

/* An item is one of the job's slots. */
KERNEL void pack(const slots_job &job, uint32_t i)
{
    const gpu_cache &cache = job.cache;
    copy_row(cache, &job.rows_out.rows[(size_t)i * cache.row_bytes], row_at(cache, job.places[i]));
    if (group_lane() == 0) job.rows_out.heads[i] = *slot_head(cache, job.places[i]);
}

/* An item is one of the job's slots. */
KERNEL void mark_clean(const slots_job &job, uint32_t i)
{
    slot_head(job.cache, job.places[i])->state = GPU_CLEAN;
}

/* An item is one of the job's slots. */
KERNEL void forget(const slots_job &job, uint32_t i)
{
    uint32_t slot = job.places[i];
    if (slot >= slot_count(job.cache)) return;
    /* A key may be at several positions. Only the thread that empties its slot goes on. */
    if (atomicExch(&slot_head(job.cache, slot)->state, (uint32_t)GPU_ABSENT) == GPU_ABSENT) return;
    *slot_tag(job.cache, slot) = 0;
    atomicAdd(&job.tally->evicted, 1U);
}

/* Takes an empty slot for a clean row's head. Returns PLACE_PADDING if its set is full. */
KERNEL uint32_t take_empty_slot(const gpu_cache &cache, const gpu_head &head, uint32_t first_way)
{
    home at = home_of(cache, head.key);
    for (uint32_t turn = 0; turn < GPU_WAYS; turn++) {
        uint32_t slot = at.first_slot + (first_way + turn) % GPU_WAYS;
        gpu_head *to = slot_head(cache, slot);
        if (atomicCAS(&to->state, (uint32_t)GPU_ABSENT, (uint32_t)GPU_CLEAN) != GPU_ABSENT)
            continue;
        /* Other threads still try the state, so it is not written again. */
        to->key = head.key;
        to->timestamp = head.timestamp;
        to->extreme = head.extreme;
        to->count = head.count;
        to->tick = head.tick;
        to->uses = head.uses;
        *slot_tag(cache, slot) = at.tag;
        return slot;
    }
    return PLACE_PADDING;
}

/* An item is a slot of the sets that were copied aside. Their rows must be clean. */
KERNEL void rehash(const rehash_job &job, uint32_t i)
{
    const gpu_head &head = *slot_head(job.from, i);
    if (head.state == GPU_ABSENT) return;
    uint32_t slot = group_lane() == 0 ? take_empty_slot(job.to, head, i) : 0;
    slot = __shfl_sync(group_mask(), slot, (int)(threadIdx.x & GPU_THREAD_GROUP));
    if (slot == PLACE_PADDING) return;
    copy_row(job.to, row_at(job.to, slot), row_at(job.from, i));
    if (group_lane() == 0) atomicAdd(&job.kept[0], 1U);
}

#endif
