/* Damages each file of the sample in every place. A read must give an error or the right row, and
 * after a repair each key must have its right row or be among those reported as lost.
 *
 *   test_damage [seed=1] [every=1]    try one in so many of a file's zeros and later rows
 *               [packing=1]           damage the segments of the packed sample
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
#include "tiers/ssd/format/directory.h"
#include "tiers/ssd/format/manifest.h"

static struct sample sample;
static bool is_packed;
static uint64_t refused, reported, repaired, harmless;

enum harm { HARM_FLIP, HARM_CUT, HARM_NEWER };

/* What a repair reported. */
struct losses {
    struct model *model; /* The model, without the keys that the repair named. */
    uint64_t files, named, unnamed, counts;
};

/* Looks up each row by itself, so that a damaged row cannot hide a wrong one. Returns whether any
 * row was damaged. */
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

static void note_loss(void *context, const embtier_damage *damage)
{
    struct losses *losses = context;
    losses->files++;
    const char *counts = strstr(damage->cause, "for admission: ");
    if (counts) losses->counts += strtoull(strchr(counts, ':') + 1, NULL, 10);
    losses->named += damage->key_count;
    losses->unnamed += damage->unnamed_rows;
    if (damage->key_count)
        model_remove(model_find(losses->model, damage->table), damage->keys, damage->key_count);
}

/* Removes from the model the lost rows that the repair could not name, and returns their number.
 * The keys that wait for admission cannot be listed, so if any were lost, all are cleared on both
 * sides. */
static uint64_t drop_unnamed(struct model_table *model, embtier_store *store)
{
    embtier_table *table;
    embtier_table_info info;
    check_ok(embtier_table_open(store, model->spec.name, &table));
    check_ok(embtier_get_table_info(table, &info, sizeof info));
    uint64_t count = model->waiting ? model->waiting->row_count - info.waiting_keys : 0;
    struct model_table *before = model_table_clone(model);
    for (size_t i = 0; count && i < before->waiting->capacity; i++) {
        if (!before->waiting->rows[i]) continue;
        model_remove(model, &before->waiting->rows[i]->key, 1);
        check_ok(embtier_remove(table, &before->waiting->rows[i]->key, 1, NULL, NULL));
    }
    for (size_t i = 0; i < before->capacity; i++) {
        uint8_t found = 1;
        if (before->rows[i])
            check_ok(embtier_contains(table, &before->rows[i]->key, 1, &found, NULL));
        if (!found) count += model_remove(model, &before->rows[i]->key, 1);
    }
    model_table_free(before);
    return count;
}

static struct losses repair_and_compare(enum harm harm)
{
    struct losses losses = {.model = model_clone(sample.end)};
    embtier_repair_options options;
    embtier_repair_options_init(&options, sizeof options);
    options.context = &losses;
    options.on_damage = note_loss;
    check_ok(embtier_repair(SAMPLE_STORE, &options));
    /* Up to 32 packed rows share a checksum, and the bit may be in one of their keys. */
    check(harm != HARM_FLIP ||
              (losses.named + losses.counts <= (is_packed ? 32 : 1) && losses.unnamed <= is_packed),
          "one bit cost %" PRIu64 " rows", losses.named + losses.unnamed);
    check_ok(embtier_verify(SAMPLE_STORE, NULL));

    embtier_store *store;
    check_ok(sample_open(SAMPLE_STORE, false, &store));
    check_ok(embtier_check_health(store));
    uint64_t gone = 0;
    for (size_t t = 0; losses.unnamed + losses.counts && t < losses.model->table_count; t++)
        gone += drop_unnamed(losses.model->tables[t], store);
    check(gone == losses.unnamed + losses.counts,
          "%" PRIu64 " rows went unnamed, and %" PRIu64 " were reported", gone,
          losses.unnamed + losses.counts);
    const char *wrong = model_compare(losses.model, store);
    check(!wrong, "after the repair: %s", wrong);
    embtier_abandon(store);
    model_free(losses.model);
    return losses;
}

/* Only a newer format, or the loss of both copies of a manifest, may keep the store from opening.
 * No file may then be changed. */
static void expect_refusal(struct disk *disk, const char *path, enum harm harm)
{
    embtier_status expected = harm == HARM_NEWER ? EMBTIER_UNSUPPORTED : EMBTIER_CORRUPT;
    embtier_store *store = NULL;
    check(harm == HARM_NEWER || (harm == HARM_CUT && !strstr(path, ".segment")),
          "the store does not open: %s", embtier_last_error());
    check(sample_open(SAMPLE_STORE, false, &store) == expected &&
              embtier_verify(SAMPLE_STORE, NULL) == expected &&
              embtier_repair(SAMPLE_STORE, NULL) == expected,
          "a call gave another status: %s", embtier_last_error());
    check(disk->changes == 0, "a call that failed touched a file");
    refused++;
}

static void try_store(struct disk *disk, const char *path, enum harm harm)
{
    embtier_store *store = NULL;
    if (sample_open(SAMPLE_STORE, true, &store) != EMBTIER_OK) {
        expect_refusal(disk, path, harm);
        return;
    }
    check(harm != HARM_NEWER, "a newer format was opened");
    bool lost_rows = false;
    for (size_t t = 0; t < sample.end->table_count; t++)
        lost_rows |= read_each_row(store, sample.end->tables[t]);
    const char *wrong = lost_rows ? NULL : model_compare(sample.end, store);
    check(!wrong, "%s", wrong);
    bool is_noticed = embtier_check_health(store) != EMBTIER_OK;
    check(is_noticed || !lost_rows, "the store is healthy, though it has lost rows");
    embtier_abandon(store);

    bool is_damaged = embtier_verify(SAMPLE_STORE, NULL) != EMBTIER_OK;
    check(is_damaged || !is_noticed, "verify finds nothing");
    if (!is_damaged) {
        harmless++;
        return;
    }
    struct losses losses = repair_and_compare(harm);
    check(losses.files == 1, "the repair reported %" PRIu64 " files", losses.files);
    *(losses.named + losses.unnamed ? &reported : &repaired) += 1;
}

/* A version that opens gives an error or the right row, and so does the store after a rollback to
 * it. Returns whether every row was there. */
static bool read_version(bool rolls_back)
{
    embtier_store_options options = small_store_options(SAMPLE_STORE);
    options.version = rolls_back ? NULL : SAMPLE_VERSION;
    embtier_store *store = NULL;
    embtier_status status = embtier_open(&options, &store);
    if (status == EMBTIER_OK && rolls_back)
        status = embtier_rollback(store, SAMPLE_VERSION, NULL, 0);
    check(status == EMBTIER_OK || status == EMBTIER_CORRUPT || status == EMBTIER_NOT_FOUND, "%s",
          embtier_last_error());
    bool whole = status == EMBTIER_OK;
    for (size_t t = 0; status == EMBTIER_OK && t < sample.base->table_count; t++)
        whole &= !read_each_row(store, sample.base->tables[t]);
    const char *wrong = status != EMBTIER_OK && store ? model_compare(sample.end, store) : NULL;
    check(!wrong, "after a rollback that failed: %s", wrong);
    embtier_abandon(store);
    return whole;
}

/* Tries a file that only the version needs. The last commit must not suffer. */
static void try_version(struct disk *disk, const char *path, enum harm harm)
{
    bool is_own_file = strstr(path, ".version") != NULL;
    if (harm == HARM_NEWER) {
        expect_refusal(disk, path, harm);
        return;
    }
    bool whole = read_version(false);
    check(whole || !is_own_file || harm != HARM_FLIP, "one bit cost a version");
    embtier_verify_options options;
    embtier_verify_options_init(&options, sizeof options);
    options.version = SAMPLE_VERSION;
    bool sound = embtier_verify(SAMPLE_STORE, &options) == EMBTIER_OK;
    check(whole || !sound, "verify finds nothing");
    check(whole || !is_own_file || !disk_exists(path) ||
              embtier_verify(SAMPLE_STORE, NULL) == EMBTIER_CORRUPT,
          "verify does not report a lost version");
    struct losses losses = repair_and_compare(harm);
    check(losses.named + losses.unnamed == 0, "the last commit lost rows");
    check(read_version(false) == whole, "a repair changed what the version holds");
    /* Lost counts of waiting keys show in no lookup, but a rollback refuses them. */
    check(read_version(true) == whole || (!sound && !is_own_file),
          "a rollback did not give what the version holds");
    *(whole ? &repaired : &reported) += 1;
}

/* Every byte of a delta matters, so no damage may pass. */
static void try_delta(struct disk *disk, enum harm harm)
{
    embtier_status expected = harm == HARM_NEWER ? EMBTIER_UNSUPPORTED : EMBTIER_CORRUPT;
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

static struct manifest newest_manifest(void)
{
    struct manifest manifest = {0};
    uint64_t newest;
    check_ok(directory_newest(SAMPLE_STORE, &newest));
    check_ok(manifest_read(SAMPLE_STORE, newest, &manifest));
    return manifest;
}

/* Returns where the newest manifest puts a segment's last footer, or zeros if it does not list the
 * segment. */
static struct footer_place last_footer(uint64_t id)
{
    struct footer_place place = {0};
    struct manifest manifest = newest_manifest();
    for (size_t t = 0; t < manifest.table_count; t++) {
        const struct manifest_segment *segment = manifest_find_segment(&manifest.tables[t], id);
        if (segment) place = segment->last_footer;
    }
    manifest_free(&manifest);
    return place;
}

static bool is_only_in_version(const char *path)
{
    return strstr(path, ".version") ||
           (strstr(path, ".segment") &&
            !last_footer(strtoull(strrchr(path, '/') + 1, NULL, 16)).offset);
}

/* Tests a copy of the sample in which the file at path has these bytes, or is missing if data is
 * NULL. */
static void try_with(const char *path, const uint8_t *data, size_t bytes, enum harm harm)
{
    bool only_in_version = is_only_in_version(path);
    struct disk *disk = disk_after_exit(sample.disk, 0);
    if (data)
        disk_put(path, data, bytes);
    else
        check(fs->remove(path) == 0, "cannot remove %s", path);
    disk->changes = 0;
    if (strcmp(path, SAMPLE_DELTA) == 0)
        try_delta(disk, harm);
    else if (only_in_version)
        try_version(disk, path, harm);
    else
        try_store(disk, path, harm);
    check(disk_open_descriptors(disk) == 0, "a descriptor was left open");
    disk_free(disk);
    disk_mount(sample.disk);
}

static void put32(uint8_t *at, uint32_t value)
{
    memcpy(at, &value, sizeof value);
}

/* Returns whether the last commit needs the file. It needs neither the space reserve nor a history
 * file older than its full manifest. */
static bool is_needed(const char *path)
{
    struct manifest manifest = newest_manifest();
    bool is_older =
        strstr(path, ".history") && strtoull(strrchr(path, '/') + 1, NULL, 10) < manifest.base;
    manifest_free(&manifest);
    return !is_older && !strstr(path, ".store");
}

/* Recomputes the checksum of a manifest's or a delta's header. */
static void fix_header_checksum(uint8_t *data)
{
    put32(data + sizeof(struct file_header), crc32c(0, data, sizeof(struct file_header)));
}

static void try_stamp(const char *path, uint8_t *data, size_t bytes, uint32_t version,
                      uint32_t features)
{
    bool is_segment = strstr(path, ".segment") != NULL;
    uint64_t id = is_segment ? strtoull(strrchr(path, '/') + 1, NULL, 16) : 0;
    struct footer_place place = last_footer(id);
    uint8_t *stamp = is_segment ? data + place.offset + 4 : data;
    put32(stamp + offsetof(struct file_header, version), version);
    put32(stamp + offsetof(struct file_header, features), features);
    if (is_segment)
        put32(stamp - 4, salted_crc(id, place.offset, stamp, place.bytes - 4));
    else
        fix_header_checksum(data);
    try_with(path, data, bytes, HARM_NEWER);
}

static void try_file(const char *path, char **argv)
{
    if (strcmp(path, text_argument(argv, "file", path)) != 0) return;
    uint64_t seed = number_argument(argv, "seed", 1), every = number_argument(argv, "every", 1);
    size_t bytes;
    const uint8_t *stored = disk_bytes(path, &bytes);
    uint8_t *data = memcpy(model_allocate(bytes, 1), stored, bytes);
    bool needed = is_needed(path);
    for (size_t at = 0; at < (needed ? bytes : min_u64(bytes, 64)); at++) {
        struct rng rng = {seed << 32 | at};
        uint8_t bit = (uint8_t)(1 << rng_below(&rng, 8));
        bool may_skip = strcmp(path, SAMPLE_DELTA) != 0 &&
                        (data[at] == 0 || at > (is_packed                  ? 8
                                                : strstr(path, ".segment") ? 512
                                                                           : 128));
        if (number_argument(argv, "at", at) != at || (may_skip && !rng_one_in(&rng, every)))
            continue;
        set_replay("seed=%" PRIu64 " file=%s at=%zu packing=%d", seed, path, at, is_packed);
        data[at] ^= bit;
        try_with(path, data, bytes, HARM_FLIP);
        data[at] ^= bit;
        try_with(path, data, at, HARM_CUT);
    }
    set_replay("file=%s at=%zu packing=%d", path, bytes, is_packed);
    if (strcmp(path, SAMPLE_DELTA) != 0) try_with(path, NULL, 0, HARM_CUT);
    needed &= !is_packed;
    needed &= !is_only_in_version(path) || strstr(path, ".version");
    if (needed) try_stamp(path, data, bytes, FORMAT_VERSION + 1, 0);
    if (needed) try_stamp(path, data, bytes, FORMAT_VERSION, UINT32_C(1) << 31);
    free(data);
}

int main(int argc, char **argv)
{
    (void)argc;
    require_known_arguments(argv, "seed every packing file at ");
    memory.recycles = true;
    is_packed = number_argument(argv, "packing", 0);
    sample = sample_make(is_packed, NULL);
    for (size_t i = 0; disk_entry(SAMPLE_STORE, i); i++)
        if (!is_packed || strstr(disk_entry(SAMPLE_STORE, i), ".segment"))
            try_file(path_format("%s/%s", SAMPLE_STORE, disk_entry(SAMPLE_STORE, i)).text, argv);
    if (!is_packed) try_file(SAMPLE_DELTA, argv);
    check(((refused || is_packed) && reported && repaired) ||
              (text_argument(argv, "file", NULL) && refused + reported + repaired + harmless),
          "no damage had any effect");
    printf("damaged files: %" PRIu64 " refused, %" PRIu64
           " repaired with rows reported lost, %" PRIu64 " repaired whole, %" PRIu64 " harmless\n",
           refused, reported, repaired, harmless);
    sample_free(&sample);
    return 0;
}
