/* The index of a hashed segment, against the sorted array of hashes that it was built from. */
#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "model/rng.h"
#include "tiers/ssd/format/packed.h"

TestSuite(packed_index, .timeout = 120);

enum { SEGMENT_ID = 99, MOST = 100000 };
enum shape { EVEN, CONSECUTIVE, UNEVEN, EXTREMES, SHAPES };

static uint64_t hashes[MOST];
static uint8_t chunks[MOST / 32 * CHUNK_BYTES];
static struct packed packed;
static const struct packed_layout layout = {.index_offset = 4096};
static struct rng rng = {1};

static void build(enum shape shape, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        uint64_t bits = rng_next(&rng);
        const uint64_t choices[SHAPES] = {bits, 1000 + i, bits >> bits % 64,
                                          i % 2 ? UINT64_MAX - i / 2 : i / 2};
        hashes[i] = choices[shape];
    }
    qsort(hashes, count, sizeof *hashes, compare_u64);
    packed = (struct packed){.origin = hashes[0], .last = hashes[count - 1]};
    for (uint32_t i = 0; i < count; i++)
        if (i == 0 || hashes[i] != hashes[packed.records - 1]) hashes[packed.records++] = hashes[i];
    for (uint32_t done = 0; done < packed.records; packed.chunks++) {
        size_t offset = (size_t)packed.chunks * CHUNK_BYTES;
        done += chunk_encode(hashes, packed.records, done, chunks + offset);
        uint32_t checksum = salted_crc(SEGMENT_ID, layout.index_offset + offset, chunks + offset,
                                       CHUNK_BYTES - sizeof checksum);
        memcpy(chunks + offset + CHUNK_BYTES - sizeof checksum, &checksum, sizeof checksum);
    }
}

static uint32_t find(uint64_t hash)
{
    return packed_index_find(&packed, &layout, SEGMENT_ID, chunks, hash);
}

Test(packed_index, every_stored_hash_finds_its_record)
{
    const uint32_t counts[] = {1, 2, 3, 383, 384, 385, 20000}, fingerprints[] = {171, 2};
    for (size_t turn = 0; turn < sizeof counts / sizeof *counts * 2 * SHAPES; turn++) {
        packed_fingerprints_per_key = fingerprints[turn % 2];
        build((enum shape)(turn / 2 % SHAPES), counts[turn / 2 / SHAPES]);
        cr_assert(packed_index_is_sound(&packed, &layout, SEGMENT_ID, chunks));
        for (uint32_t record = 0; record < packed.records; record++)
            if (find(hashes[record]) != record || find(hashes[record] + 1) == UNKNOWN_RECORD)
                cr_assert_fail("turn %zu, record %u of %u", turn, record, packed.records);
    }
}

Test(packed_index, it_takes_11_bits_a_key_and_passes_one_absent_key_in_170)
{
    enum { TRIES = 1000000 };
    build(EVEN, MOST);
    cr_assert_lt(8.0 * packed.chunks * CHUNK_BYTES / MOST, 11.1);
    int hits = 0;
    for (int i = 0; i < TRIES; i++) hits += find(rng_next(&rng)) != NO_RECORD;
    cr_assert(hits > TRIES / 185 && hits < TRIES / 160, "1 in %d", TRIES / hits);
}

Test(packed_index, a_flipped_bit_gives_the_right_record_or_an_unknown_one)
{
    build(EVEN, 1200);
    for (size_t bit = 0; bit < (size_t)packed.chunks * CHUNK_BYTES * 8; bit++) {
        chunks[bit / 8] ^= 1 << bit % 8;
        uint32_t unknown = 0, wrong = 0;
        for (uint32_t record = bit % 16; record < packed.records; record += 16) {
            uint32_t found = find(hashes[record]);
            unknown += found == UNKNOWN_RECORD;
            wrong += found != UNKNOWN_RECORD && found != record;
        }
        if (wrong || !unknown || packed_index_is_sound(&packed, &layout, SEGMENT_ID, chunks))
            cr_assert_fail("bit %zu: %u wrong, %u unknown", bit, wrong, unknown);
        chunks[bit / 8] ^= 1 << bit % 8;
    }
}
