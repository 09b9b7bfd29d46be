/* Damages each file of the sample in every place, and expects an error or the right rows.
 *
 *   test_damage [seed=1] [every=1]    try one in so many of the padding and later rows of a segment
 *               [file=PATH at=N]      try that place alone
 *
 * A file is also removed, and stamped with a newer format under valid checksums. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "harness.h"
#include "memory.h"
#include "model/compare.h"
#include "sample.h"
#include "tiers/ssd/directory.h"
#include "tiers/ssd/manifest.h"

static struct sample sample;
static uint64_t refused, reported, harmless;

/* Each row alone, so that a damaged one hides no wrong one. Gives whether any was damaged. */
static bool read_each_row(embtier_store *store, const struct model_table *model)
{
    embtier_table *table;
    bool damaged = false;
    check_ok(embtier_table_open(store, model->spec.name, &table));
    for (size_t i = 0; i < model->capacity; i++) {
        if (!model->rows[i]) continue;
        float row[8];
        embtier_status status = embtier_lookup(table, &model->rows[i]->key, 1, row, NULL);
        const char *wrong = status == EMBTIER_OK
                                ? model_compare_lookup(model, &model->rows[i]->key, 1, row, NULL)
                                : NULL;
        check(!wrong, "%s", wrong);
        check(status == EMBTIER_OK || status == EMBTIER_CORRUPT, "%s", embtier_last_error());
        damaged |= status == EMBTIER_CORRUPT;
    }
    return damaged;
}

static void try_store(struct disk *disk, embtier_status expected)
{
    embtier_store *store = NULL;
    embtier_status status = sample_open(SAMPLE_STORE, false, &store);
    if (status == EMBTIER_OK) {
        check(expected == EMBTIER_CORRUPT, "a newer format was opened");
        for (size_t t = 0; t < sample.end->table_count; t++)
            if (read_each_row(store, sample.end->tables[t])) status = EMBTIER_CORRUPT;
        const char *wrong = model_compare(sample.end, store);
        check(!wrong || (status != EMBTIER_OK && strstr(wrong, "checksum")), "%s", wrong);
        reported += status != EMBTIER_OK;
        harmless += status == EMBTIER_OK;
    } else {
        check(status == expected, "the open gave status %d: %s", status, embtier_last_error());
        check(disk->changes == 0, "an open that failed touched a file");
        refused++;
    }
    embtier_abandon(store);
    check(status == EMBTIER_OK || embtier_verify(SAMPLE_STORE, NULL) == status,
          "verify does not agree with status %d", status);
}

/* Every byte of a delta matters, so no damage may pass. */
static void try_delta(struct disk *disk, embtier_status expected)
{
    embtier_store *store;
    check_ok(sample_open(SAMPLE_BASE, false, &store));
    uint64_t changes = disk->changes;
    embtier_status status = embtier_apply_delta(store, SAMPLE_DELTA);
    check(status == expected, "the delta gave status %d: %s", status, embtier_last_error());
    check(disk->changes == changes, "a delta that was refused touched a file");
    const char *wrong = model_compare(sample.base, store);
    check(!wrong, "after a delta that was refused: %s", wrong);
    embtier_abandon(store);
    refused++;
}

/* Try a copy of the sample that has these bytes, or with NULL no file, at path. */
static void try_with(const char *path, const uint8_t *data, size_t bytes, embtier_status expected)
{
    struct disk *disk = disk_after_exit(sample.disk, 0);
    if (data)
        disk_put(path, data, bytes);
    else
        check(fs->remove(path) == 0, "cannot remove %s", path);
    disk->changes = 0;
    (strcmp(path, SAMPLE_DELTA) == 0 ? try_delta : try_store)(disk, expected);
    check(disk_open_descriptors(disk) == 0, "a descriptor was left open");
    disk_free(disk);
    disk_mount(sample.disk);
}

static void put32(uint8_t *at, uint32_t value)
{
    memcpy(at, &value, sizeof value);
}

/* The length of a segment's last footer, which the newest manifest gives. 0 if it is not listed. */
static struct footer_place last_footer(uint64_t id)
{
    struct footer_place place = {0};
    struct manifest manifest = {0};
    uint64_t newest;
    check_ok(directory_newest(SAMPLE_STORE, &newest));
    check_ok(manifest_read(SAMPLE_STORE, newest, &manifest));
    for (size_t t = 0; t < manifest.table_count; t++) {
        const struct manifest_segment *segment = manifest_find_segment(&manifest.tables[t], id);
        if (segment) place = segment->last_footer;
    }
    manifest_free(&manifest);
    return place;
}

/* Make the checksums of a manifest or a delta hold again: the header's, then each frame's. */
static void mend_stream(uint8_t *data, size_t bytes)
{
    uint32_t checksum = crc32c(0, data, sizeof(struct stamp)), packed_bytes;
    put32(data + sizeof(struct stamp), checksum);
    for (size_t at = sizeof(struct stamp) + 4; at < bytes; at += 12 + packed_bytes) {
        memcpy(&packed_bytes, data + at + 8, sizeof packed_bytes);
        checksum = crc32c(checksum, data + at + 4, 8 + packed_bytes);
        put32(data + at, checksum);
    }
}

static void try_stamp(const char *path, uint8_t *data, size_t bytes, uint32_t version,
                      uint32_t features)
{
    bool is_segment = strstr(path, ".segment") != NULL;
    uint64_t id = is_segment ? strtoull(strrchr(path, '/') + 1, NULL, 16) : 0;
    struct footer_place place = last_footer(id);
    uint8_t *stamp = is_segment ? data + place.offset + 4 : data;
    put32(stamp + offsetof(struct stamp, version), version);
    put32(stamp + offsetof(struct stamp, features), features);
    if (is_segment)
        put32(stamp - 4, placed_checksum(id, place.offset, stamp, place.bytes - 4));
    else
        mend_stream(data, bytes);
    try_with(path, data, bytes, EMBTIER_UNSUPPORTED);
}

static void try_file(const char *path, char **argv)
{
    if (strcmp(path, text_argument(argv, "file", path)) != 0) return;
    uint64_t seed = number_argument(argv, "seed", 1), every = number_argument(argv, "every", 1);
    size_t bytes;
    const uint8_t *stored = disk_bytes(path, &bytes);
    uint8_t *data = memcpy(model_allocate(bytes, 1), stored, bytes);
    for (size_t at = 0; at < bytes; at++) {
        struct rng rng = {seed << 32 | at};
        uint8_t bit = (uint8_t)(1 << rng_below(&rng, 8));
        bool may_skip = strstr(path, ".segment") && (data[at] == 0 || at > 512);
        if (number_argument(argv, "at", at) != at || (may_skip && !rng_one_in(&rng, every)))
            continue;
        set_replay("seed=%" PRIu64 " file=%s at=%zu", seed, path, at);
        data[at] ^= bit;
        try_with(path, data, bytes, EMBTIER_CORRUPT);
        data[at] ^= bit;
        try_with(path, data, at, EMBTIER_CORRUPT);
    }
    set_replay("file=%s at=%zu", path, bytes);
    if (strcmp(path, SAMPLE_DELTA) != 0) try_with(path, NULL, 0, EMBTIER_CORRUPT);
    try_stamp(path, data, bytes, FORMAT_VERSION + 1, 0);
    try_stamp(path, data, bytes, FORMAT_VERSION, UINT32_C(1) << 31);
    free(data);
}

int main(int argc, char **argv)
{
    (void)argc;
    memory.recycles = true;
    sample = sample_make(NULL);
    for (size_t i = 0; disk_entry(SAMPLE_STORE, i); i++)
        try_file(path_format("%s/%s", SAMPLE_STORE, disk_entry(SAMPLE_STORE, i)).text, argv);
    try_file(SAMPLE_DELTA, argv);
    check(refused && (reported || text_argument(argv, "file", NULL)), "no damage had any effect");
    printf("damaged files: %" PRIu64 " refused, %" PRIu64 " reported by a lookup, %" PRIu64
           " gave the right rows\n",
           refused, reported, harmless);
    sample_free(&sample);
    return 0;
}
