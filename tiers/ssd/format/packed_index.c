/* The index of a hashed segment, in about 11 bits a key. It is a filter and an index in one: it
 * gives a stored key its record's number, and most absent keys none.
 *
 * Each chunk covers a range of hashes, cut into equal steps. A hash's step is its fingerprint. The
 * chunk holds its records' fingerprints in order, with the high bytes in unary (Elias-Fano coding),
 * so a fingerprint's rank is its record. A record with the same fingerprint as the one before it is
 * a "repeat", and has its whole hash stored instead. */
#include <string.h>

#include "base/memory.h"
#include "tiers/ssd/format/packed.h"

enum { BUCKETS = 256, MAX_DISTINCT = 384, UNARY_WORDS = (BUCKETS + MAX_DISTINCT) / 64 };
enum { SHARED_BYTES = 400 };

uint32_t packed_fingerprints_per_key = 171;

struct chunk {
    uint64_t first, last; /* Its first record's hash, and the hash before the next chunk's. */
    uint32_t first_record, fingerprints;
    /* For each high byte in turn: a 1 for every fingerprint that has it, and then a 0. */
    uint64_t unary[UNARY_WORDS];
    uint16_t distinct, repeats;
    uint8_t shared[SHARED_BYTES]; /* The fingerprints' low bytes, and then the repeats' hashes. */
    uint32_t checksum;
};
_Static_assert(sizeof(struct chunk) == CHUNK_BYTES, "the format fixes this");

static uint64_t step_of(const struct chunk *chunk)
{
    return (chunk->last - chunk->first) / chunk->fingerprints + 1;
}

/* Returns whether the records from first to end fit one chunk, and if so fills it. */
static bool try_chunk(const uint64_t *hashes, uint32_t count, uint32_t first, uint32_t end,
                      struct chunk *chunk)
{
    uint64_t repeats[SHARED_BYTES / sizeof(uint64_t)];
    *chunk = (struct chunk){.first = hashes[first],
                            .last = end < count ? hashes[end] - 1 : hashes[end - 1],
                            .first_record = first,
                            .fingerprints = (uint32_t)clamp(
                                (uint64_t)(end - first) * packed_fingerprints_per_key, 2, 65536)};
    uint64_t step = step_of(chunk), previous = UINT64_MAX;
    for (uint32_t record = first; record < end; record++) {
        uint64_t fingerprint = (hashes[record] - chunk->first) / step;
        bool repeat = fingerprint == previous;
        if (chunk->distinct + !repeat + (chunk->repeats + repeat) * sizeof *repeats > SHARED_BYTES)
            return false;
        if (repeat) {
            repeats[chunk->repeats++] = hashes[record];
        } else {
            bit_set(chunk->unary, fingerprint / BUCKETS + chunk->distinct);
            chunk->shared[chunk->distinct++] = (uint8_t)fingerprint;
        }
        previous = fingerprint;
    }
    memcpy(chunk->shared + chunk->distinct, repeats, chunk->repeats * sizeof *repeats);
    return true;
}

uint32_t chunk_encode(const uint64_t *hashes, uint32_t count, uint32_t first, uint8_t *chunk_out)
{
    struct chunk chunk;
    uint32_t records = (uint32_t)min_u64(count - first, MAX_DISTINCT);
    while (!try_chunk(hashes, count, first, first + records, &chunk)) records -= records / 32 + 1;
    memcpy(chunk_out, &chunk, sizeof chunk);
    return records;
}

/* Returns the position that follows that many zeros, or the end. */
static uint32_t skip_zeros(const uint64_t *unary, uint32_t zeros)
{
    for (uint32_t word = 0; word < UNARY_WORDS && zeros; word++) {
        uint64_t bits = ~unary[word];
        uint32_t here = (uint32_t)__builtin_popcountll(bits);
        if (here >= zeros) {
            while (--zeros) bits &= bits - 1;
            return word * 64 + (uint32_t)__builtin_ctzll(bits) + 1;
        }
        zeros -= here;
    }
    return zeros ? UNARY_WORDS * 64 : 0;
}

static uint64_t find_in_chunk(const struct chunk *chunk, uint64_t hash)
{
    uint64_t fingerprint = (hash - chunk->first) / step_of(chunk);
    uint32_t bucket = (uint32_t)(fingerprint / BUCKETS);
    for (uint32_t position = skip_zeros(chunk->unary, bucket), rank = position - bucket;
         rank < chunk->distinct && bit_get(chunk->unary, position); position++, rank++) {
        if (chunk->shared[rank] != (uint8_t)fingerprint) continue;
        uint64_t record = (uint64_t)chunk->first_record + rank, repeat;
        for (size_t r = 0; r < chunk->repeats; r++) {
            memcpy(&repeat, chunk->shared + chunk->distinct + r * sizeof repeat, sizeof repeat);
            record += repeat <= hash;
        }
        return record;
    }
    return UINT64_MAX;
}

/* The index is mapped, so it can change at any time. Only a verified copy of a chunk is used. */
static bool copy_chunk(const struct packed_layout *layout, uint64_t segment_id,
                       const uint8_t *index, uint64_t number, struct chunk *chunk)
{
    memcpy(chunk, index + number * CHUNK_BYTES, sizeof *chunk);
    return record_is_sound(segment_id, layout->index_offset + number * CHUNK_BYTES,
                           (const uint8_t *)chunk, CHUNK_BYTES) &&
           chunk->first <= chunk->last && chunk->fingerprints >= 2 &&
           chunk->fingerprints <= 65536 && chunk->distinct <= MAX_DISTINCT &&
           chunk->distinct + chunk->repeats * sizeof(uint64_t) <= SHARED_BYTES;
}

static double chunks_per_hash(const struct packed *packed)
{
    return packed->chunks / ((double)(packed->last - packed->origin) + 1);
}

/* An interpolation search, which hashes let end in two or three steps. It turns to bisection in
 * case they are uneven. What it reads is not verified, so the caller checks the chunk that it
 * picks. */
static uint64_t search_chunks(const struct packed *packed, const uint8_t *index, uint64_t hash)
{
    enum { GUESSES = 6 };
    double per_hash = chunks_per_hash(packed);
    uint64_t low = 0, high = packed->chunks - 1;
    uint64_t guess = (uint64_t)((double)(hash - packed->origin) * per_hash);
    for (int step = 0; low < high; step++) {
        uint64_t number = step < GUESSES ? clamp(guess, low, high) : (low + high) / 2, range[2];
        memcpy(range, index + number * CHUNK_BYTES, sizeof range);
        if (hash < range[0]) {
            high = max_u64(number, low + 1) - 1;
            guess = high - min_u64(high, (uint64_t)((double)min_u64(range[0] - hash,
                                                                    packed->last - packed->origin) *
                                                    per_hash));
        } else if (hash > range[1]) {
            low = min_u64(number + 1, high);
            guess =
                low + (uint64_t)((double)min_u64(hash - range[1], packed->last - packed->origin) *
                                 per_hash);
        } else {
            return number;
        }
    }
    return low;
}

void packed_index_prefetch_search(const struct packed *packed, const uint8_t *index, uint64_t hash)
{
    uint64_t guess = (uint64_t)((double)(hash - packed->origin) * chunks_per_hash(packed));
    for (uint64_t number = guess - (guess > 0); number <= guess + 1 && number < packed->chunks;
         number++)
        prefetch(index + number * CHUNK_BYTES);
}

uint32_t packed_index_prefetch_chunk(const struct packed *packed, const uint8_t *index,
                                     uint64_t hash)
{
    const uint8_t *chunk = index + search_chunks(packed, index, hash) * CHUNK_BYTES;
    uint32_t first_record;
    prefetch_bytes(chunk, CHUNK_BYTES);
    memcpy(&first_record, chunk + offsetof(struct chunk, first_record), sizeof first_record);
    return (uint32_t)min_u64((uint64_t)first_record + MAX_DISTINCT / 2, packed->records - 1);
}

uint32_t packed_index_find(const struct packed *packed, const struct packed_layout *layout,
                           uint64_t segment_id, const uint8_t *index, uint64_t hash)
{
    struct chunk chunk;
    if (hash < packed->origin || hash > packed->last) return NO_RECORD;
    if (!index ||
        !copy_chunk(layout, segment_id, index, search_chunks(packed, index, hash), &chunk) ||
        hash < chunk.first || hash > chunk.last)
        return UNKNOWN_RECORD;
    uint64_t record = find_in_chunk(&chunk, hash);
    if (record == UINT64_MAX) return NO_RECORD;
    return record < packed->records ? (uint32_t)record : UNKNOWN_RECORD;
}

bool packed_index_is_sound(const struct packed *packed, const struct packed_layout *layout,
                           uint64_t segment_id, const uint8_t *index)
{
    struct chunk chunk;
    for (uint32_t number = 0; number < packed->chunks; number++)
        if (!index || !copy_chunk(layout, segment_id, index, number, &chunk)) return false;
    return true;
}

static uint64_t usual_index_bytes(const struct packed *like, uint64_t records)
{
    return like->kind == SEGMENT_HASHED ? divide_up(records, MAX_DISTINCT) * CHUNK_BYTES : 0;
}

uint64_t packed_usual_bytes(const struct packed *like, struct row_layout row, uint64_t records)
{
    struct packed_layout layout = packed_layout(like, row);
    return divide_up(records, layout.group_records) * layout.group_bytes +
           usual_index_bytes(like, records);
}

uint64_t packed_usual_ram_bytes(const struct packed *like, uint64_t records)
{
    return usual_index_bytes(like, records) + records / 8;
}
