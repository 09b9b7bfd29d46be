/* libFuzzer targets for the parsers. The build sets FUZZ_TARGET to pick one.
 *
 * An input takes the place of a part of the sample, which is then opened, read and written. The
 * CRC is a constant here, so every input gets past the checksums. The seeds are the sample's own
 * bytes, packed and raw, and are written to the corpus directory, which is the last argument. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "harness.h"
#include "memory.h"
#include "sample.h"
#include "tiers/ssd/format/directory.h"
#include "tiers/ssd/format/manifest.h"

#ifndef FUZZ_TARGET
#define FUZZ_TARGET MANIFEST
#endif
static const enum { MANIFEST, FOOTER, DELTA } target = FUZZ_TARGET;

/* A larger malloc or mmap can only have been sized by a field of the input. */
enum { REQUEST_LIMIT_BYTES = 16 << 20, MAX_PARTS = 16, SCAN_ROWS = 64 };

/* A whole file, or a footer in one, or a packed segment's records or index. */
struct part {
    struct path path;
    struct footer_place place;
};

/* The sample without LZ4, with it, and with packed tables. An input's first byte picks a variant
 * and one of its parts. */
static struct variant {
    struct sample sample;
    struct part parts[MAX_PARTS];
    size_t part_count;
} variants[3];

static bool packs;

unsigned __wrap_crc32_iscsi(unsigned char *data, int bytes, unsigned previous)
{
    (void)data, (void)bytes, (void)previous;
    return 0;
}

int __real_LZ4_compress_default(const char *raw, char *out, int raw_bytes, int room_bytes);
int __wrap_LZ4_compress_default(const char *raw, char *out, int raw_bytes, int room_bytes)
{
    return packs ? __real_LZ4_compress_default(raw, out, raw_bytes, room_bytes) : 0;
}

static void add_part(struct variant *variant, struct path path, struct footer_place place)
{
    check(variant->part_count < MAX_PARTS, "the sample has too many parts");
    variant->parts[variant->part_count++] = (struct part){path, place};
}

static void find_parts(struct variant *variant)
{
    const struct footer_place whole = {0};
    struct manifest manifest = {0};
    uint64_t newest;
    check_ok(directory_newest(SAMPLE_STORE, &newest));
    check_ok(manifest_read(SAMPLE_STORE, newest, &manifest));
    if (target == DELTA) add_part(variant, path_format(SAMPLE_DELTA), whole);
    for (uint64_t n = manifest.base; target == MANIFEST && n <= newest; n++)
        add_part(variant, stored_path(SAMPLE_STORE, n == newest ? FILE_MANIFEST : FILE_HISTORY, n),
                 whole);
    for (size_t t = 0; target == FOOTER && t < manifest.table_count; t++) {
        for (size_t s = 0; s < manifest.tables[t].segment_count; s++) {
            const struct manifest_segment *segment = &manifest.tables[t].segments[s];
            struct path path = stored_path(SAMPLE_STORE, FILE_SEGMENT, segment->id);
            struct row_layout row = definition_row_layout(&manifest.tables[t].definition);
            const struct packed *packed = &segment->packed;
            uint32_t index = packed->kind ? (uint32_t)packed_layout(packed, row).index_offset : 0;
            add_part(variant, path, index ? (struct footer_place){0, index} : segment->last_footer);
            if (packed->chunks) add_part(variant, path, (struct footer_place){index, CHUNK_BYTES});
        }
    }
    manifest_free(&manifest);
}

static void write_seed(const char *corpus, uint8_t choice, const struct part *part)
{
    size_t bytes;
    const uint8_t *data = disk_bytes(part->path.text, &bytes) + part->place.offset;
    if (target == FOOTER) bytes = part->place.bytes;
    FILE *file = fopen(path_format("%s/seed-%u", corpus, choice).text, "wb");
    check(file && fputc(choice, file) != EOF && fwrite(data, bytes, 1, file) == 1 &&
              fclose(file) == 0,
          "cannot write a seed in %s", corpus);
}

/* A damaged store may refuse any call. The library's promise here is only to return. */
static void use(embtier_store *store)
{
    static double rows[SCAN_ROWS * EMBTIER_MAX_DIM]; /* double is the widest row type. */
    static const float gradients[SCAN_ROWS * EMBTIER_MAX_DIM];
    int64_t keys[SCAN_ROWS] = {0, -1, 5, 7, 9, 100};
    embtier_table *tables[8];
    size_t table_count = 0, count;
    embtier_table_list(store, tables, COUNT_OF(tables), &table_count);
    for (size_t t = 0; t < table_count && t < COUNT_OF(tables); t++) {
        embtier_scan *scan = NULL;
        embtier_lookup(tables[t], keys, 6, rows, NULL);
        if (embtier_scan_open(tables[t], &scan) == EMBTIER_OK)
            while (embtier_scan_next(scan, SCAN_ROWS, keys, rows, &count, NULL) == EMBTIER_OK &&
                   count)
                continue;
        embtier_scan_close(scan);
        embtier_apply(tables[t], keys, 2, gradients, NULL);
        embtier_remove(tables[t], keys + 2, 2, NULL, NULL);
    }
    embtier_compact(store);
    embtier_pack(store);
}

/* Returns whether the library accepted the input. */
static bool try_input(const struct variant *variant, const struct part *part, const uint8_t *data,
                      size_t bytes)
{
    int64_t blocks = memory.blocks, mapped_bytes = memory.mapped_bytes;
    struct disk *disk = disk_after_exit(variant->sample.disk, 0);
    size_t file_bytes;
    if (target == FOOTER)
        memcpy(disk_bytes(part->path.text, &file_bytes) + part->place.offset, data,
               min_u64(bytes, part->place.bytes));
    else
        disk_put(part->path.text, data, bytes);

    embtier_store *store = NULL;
    if (target != DELTA) embtier_verify(SAMPLE_STORE, NULL);
    embtier_status status =
        sample_open(target == DELTA ? SAMPLE_BASE : SAMPLE_STORE, false, &store);
    if (target == DELTA && status == EMBTIER_OK) status = embtier_apply_delta(store, SAMPLE_DELTA);
    if (store) use(store);
    embtier_abandon(store);
    check(disk_open_descriptors(disk) == 0, "a descriptor was left open");
    disk_free(disk);
    check(memory.blocks == blocks && memory.mapped_bytes == mapped_bytes, "memory leaked");
    return status == EMBTIER_OK;
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    const char *corpus = (*argv)[*argc - 1];
    struct stat status;
    mkdir(corpus, 0777);
    bool has_corpus = stat(corpus, &status) == 0 && S_ISDIR(status.st_mode);
    for (size_t v = 0; v < COUNT_OF(variants); v++) {
        struct variant *variant = &variants[v];
        packs = v == 1;
        variant->sample = sample_make(v == 2, NULL);
        find_parts(variant);
        for (size_t p = 0; p < variant->part_count; p++) {
            const struct part *part = &variant->parts[p];
            size_t bytes;
            if (has_corpus) write_seed(corpus, (uint8_t)(COUNT_OF(variants) * p + v), part);
            const uint8_t *data = disk_bytes(part->path.text, &bytes) + part->place.offset;
            check(try_input(variant, part, data, bytes), "a seed fails: %s", embtier_last_error());
            disk_mount(variant->sample.disk);
        }
    }
    memory.limit_bytes = REQUEST_LIMIT_BYTES;
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    if (bytes == 0) return 0;
    const struct variant *variant = &variants[data[0] % COUNT_OF(variants)];
    try_input(variant, &variant->parts[data[0] / COUNT_OF(variants) % variant->part_count],
              data + 1, bytes - 1);
    return 0;
}
