/* Formats 1 and 2, read as docs/internals/format.md describes them. The limits here suit a fixture,
 * not any store. */
#include "decoder.h"

#include <inttypes.h>
#include <lz4.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "disk.h"
#include "harness.h"
#include "model/arithmetic.h"

enum { MAX_TABLES = 20, MAX_SEGMENTS = 32, MAX_WORDS = 64, MAX_RAW_BYTES = 65536 };

struct cursor {
    const uint8_t *at, *end;
};

enum { LOG, HASHED, DENSE };

struct description {
    uint32_t records, chunks, has_slots;
    uint64_t origin, first, last, low[3], high[3];
};

struct stored_segment {
    uint64_t id, live[MAX_WORDS];
    uint32_t footer_offset, footer_bytes, kind;
    struct description packed;
    size_t table;
};

struct stored_table {
    uint64_t id, hash_seed;
    /* For a table of counts, this is the waiting keys of the table before it. */
    struct model_table *rows;
    size_t weight_bytes, slot_bytes;
    bool is_counts, is_whole;
    struct cursor tensor; /* The rows of an attached table's file. */
};

/* A manifest. Its model has no rows until the segments are read. */
struct commit {
    uint32_t version;
    uint64_t number, base, state_id, store_id, time;
    char name[256];
    struct model *model;
    struct stored_table tables[MAX_TABLES];
    size_t table_count;
    struct stored_segment segments[MAX_SEGMENTS];
    size_t segment_count;
};

/* ---- Shared pieces ---- */

static const uint8_t *take(struct cursor *cursor, size_t bytes)
{
    check(bytes <= (size_t)(cursor->end - cursor->at), "the bytes end early");
    cursor->at += bytes;
    return cursor->at - bytes;
}

static uint32_t u32(struct cursor *cursor)
{
    const uint8_t *b = take(cursor, 4);
    return b[0] | b[1] << 8 | b[2] << 16 | (uint32_t)b[3] << 24;
}

static uint64_t u64(struct cursor *cursor)
{
    uint64_t low = u32(cursor);
    return low | (uint64_t)u32(cursor) << 32;
}

static struct cursor piece(struct cursor *cursor, size_t bytes)
{
    const uint8_t *at = take(cursor, bytes);
    return (struct cursor){at, at + bytes};
}

static struct cursor file(const char *path)
{
    size_t bytes;
    const uint8_t *data = disk_bytes(path, &bytes);
    return (struct cursor){data, data + bytes};
}

static uint32_t crc(uint32_t before, const uint8_t *data, size_t bytes)
{
    uint32_t value = ~before;
    for (size_t i = 0; i < 8 * bytes; i++)
        value = value >> 1 ^ ((value ^ data[i / 8] >> i % 8) & 1 ? 0x82F63B78 : 0);
    return ~value;
}

static uint64_t mixed(uint64_t x)
{
    x *= 0x9E3779B97F4A7C15;
    x = (x ^ x >> 32) * 0xD6E8FEB86659FD93;
    return x ^ x >> 32;
}

static uint32_t placed(const uint8_t *data, size_t bytes, uint64_t id, uint64_t offset)
{
    return crc(0, data, bytes) ^ (uint32_t)mixed(id + offset);
}

static uint32_t stamp(struct cursor *cursor, const char *magic)
{
    check(memcmp(take(cursor, 8), magic, 8) == 0, "no stamp of %s", magic);
    uint32_t version = u32(cursor);
    check((version == 1 || version == 2) && u32(cursor) == 0, "%s has format %u", magic, version);
    return version;
}

static void unpack_to(struct cursor packed, uint8_t *raw, size_t raw_bytes, size_t room_bytes)
{
    size_t bytes = (size_t)(packed.end - packed.at);
    check(raw_bytes <= room_bytes, "too much for this decoder");
    if (bytes == raw_bytes)
        memcpy(raw, packed.at, bytes);
    else
        check(bytes < raw_bytes &&
                  LZ4_decompress_safe((const char *)packed.at, (char *)raw, (int)bytes,
                                      (int)raw_bytes) == (int)raw_bytes,
              "bad packed bytes");
}

/* Returns the content of a framed file. It stays valid until the next call. */
static struct cursor stream(const char *path, const char *magic, uint32_t *version_out)
{
    static uint8_t content[MAX_RAW_BYTES];
    struct cursor in = file(path);
    uint32_t checksum = crc(0, in.at, 16), raw_bytes;
    *version_out = stamp(&in, magic);
    check(u32(&in) == checksum, "%s: the stamp's checksum", path);
    size_t bytes = 0;
    do {
        uint32_t stored = u32(&in);
        const uint8_t *start = in.at;
        raw_bytes = u32(&in);
        unpack_to(piece(&in, u32(&in)), content + bytes, raw_bytes, sizeof content - bytes);
        checksum = crc(checksum, start, (size_t)(in.at - start));
        check(stored == checksum, "%s: a frame's checksum", path);
        bytes += raw_bytes;
    } while (raw_bytes);
    if (*version_out == 2 && strcmp(magic, "embtmani") == 0) {
        const uint8_t *first = file(path).at;
        size_t length = (size_t)(in.at - first);
        take(&in, -length % 4096);
        check(memcmp(take(&in, length), first, length) == 0, "%s: its copies differ", path);
    }
    check(in.at == in.end, "%s goes on past its last frame", path);
    return (struct cursor){content, content + bytes};
}

static void doubles(struct cursor *in, double *const *values, uint32_t most)
{
    uint32_t count = u32(in);
    check(count <= most, "too many values");
    for (uint32_t i = 0; i < count; i++) memcpy(values[i], take(in, 8), 8);
}

static void meta(struct cursor *in, struct model *model)
{
    uint32_t bytes = u32(in);
    model_set_meta(model, take(in, bytes), bytes);
}

/* ---- Tables ---- */

static size_t weight_bytes_of(const struct model_spec *spec)
{
    static const size_t sizes[] = {4, 2, 2, 1, 4, 8, 8};
    check(spec->row_type < COUNT_OF(sizes), "row type %d", spec->row_type);
    return (spec->dim * sizes[spec->row_type] + 3) / 4 * 4 + (spec->row_type == 3 ? 8 : 0);
}

static size_t slot_bytes_of(const struct model_spec *spec)
{
    const embtier_optimizer *o = &spec->optimizer;
    size_t dim = spec->dim, buffer = o->momentum != 0, adam = dim * (2 + o->amsgrad);
    const size_t floats[] = {dim * buffer, dim, 1, adam, adam, dim * (1 + o->centered + buffer),
                             dim * 2};
    check(o->kind < COUNT_OF(floats), "optimizer %d", o->kind);
    return 4 * floats[o->kind];
}

static void optimizer(struct cursor *in, embtier_optimizer *o)
{
    double nesterov = 0, amsgrad = 0, centered = 0;
    embtier_optimizer_init(o, sizeof *o, (embtier_optimizer_kind)u32(in));
    doubles(in,
            (double *[]){&o->lr, &o->eps, &o->initial_accumulator, &o->weight_decay, &o->momentum,
                         &o->lr_decay, &o->beta1, &o->beta2, &o->alpha, &o->lr_power, &o->l1,
                         &o->l2, &o->l2_shrinkage, &o->beta, &nesterov, &amsgrad, &centered},
            17);
    o->nesterov = nesterov == 1;
    o->amsgrad = amsgrad == 1;
    o->centered = centered == 1;
}

/* Reads a tensor map. This decoder takes float32 rows in one extent, which is sampled whole. */
static struct cursor tensor_map(struct cursor *in, uint32_t dim)
{
    uint32_t encoding = u32(in);
    if (encoding == 0) return (struct cursor){0};
    check(encoding == 1 && u32(in) == 0 && u32(in) == dim && u64(in) == UINT64_C(1) << 36 &&
              u32(in) == 1,
          "a tensor that this decoder does not take");
    char path[128] = "";
    uint32_t path_bytes = u32(in);
    check(path_bytes < sizeof path, "too long a path for this decoder");
    memcpy(path, take(in, path_bytes), path_bytes);
    struct cursor whole = file(path);
    check(u64(in) == (uint64_t)(whole.end - whole.at), "%s has another size", path);
    u64(in);
    check(u32(in) == 1, "too many extents for this decoder");
    size_t bytes = u64(in) * dim * 4;
    check(u32(in) == 0, "an extent's file is not listed");
    take(&whole, u64(in));
    struct cursor rows = piece(&whole, bytes);
    check(u64(in) == XXH3_64bits(rows.at, bytes), "%s has other samples", path);
    check(u32(in) == 0 && u64(in) == 0 && u64(in) == XXH3_64bits("", 0), "scales of no type");
    return rows;
}

/* Reads a table's definition, and adds the table to the commit. */
static void table_head(struct cursor *in, struct commit *commit)
{
    check(commit->table_count < MAX_TABLES, "too many tables for this decoder");
    struct stored_table *table = &commit->tables[commit->table_count++];
    struct model_spec spec = {0};
    embtier_initializer *i = &spec.initializer;
    table->id = u64(in);
    uint32_t name_bytes = u32(in);
    check(name_bytes >= 1 && name_bytes <= 255, "a name of %u bytes", name_bytes);
    memcpy(spec.name, take(in, name_bytes), name_bytes);
    spec.dim = u32(in);
    spec.row_type = (embtier_row_type)u32(in);
    optimizer(in, &spec.optimizer);
    embtier_initializer_init(i, sizeof *i, (embtier_initializer_kind)u32(in));
    doubles(in, (double *[]){&i->value, &i->low, &i->high, &i->mean, &i->std}, 5);
    spec.seed = u64(in);
    spec.max_batch = u64(in);
    spec.admit_after = u32(in);
    spec.max_rows = commit->version == 2 ? u64(in) : 0;
    spec.expire_after = commit->version == 2 ? u64(in) : 0;
    spec.key_type = commit->version == 2 ? (embtier_key_type)u32(in) : 0;
    uint64_t step = u64(in);
    table->is_whole = commit->version == 2 && u32(in) == 1;
    table->hash_seed = commit->version == 2 ? u64(in) : 0;
    if (commit->version == 2) table->tensor = tensor_map(in, spec.dim);
    table->weight_bytes = weight_bytes_of(&spec);
    table->slot_bytes = slot_bytes_of(&spec);
    table->is_counts = spec.admit_after == 0 && spec.key_type == 0;
    if (spec.admit_after == 0 && spec.key_type == 1) {
        check(spec.dim == 256 && spec.row_type == 4 && !spec.seed, "a bad table of texts");
        memcpy(spec.name, DECODED_TEXTS, sizeof DECODED_TEXTS);
        spec.seed = table->hash_seed;
    }

    const struct model_table *owner = table > commit->tables ? table[-1].rows : NULL;
    check(table->is_counts == (owner && owner->waiting), "a table of counts is out of place");
    if (table->is_counts) {
        check(strcmp(spec.name, owner->spec.name) == 0 && step == owner->step && spec.dim == 1 &&
                  spec.row_type == 4 && spec.optimizer.kind == 0 && i->kind == 0 && !spec.seed &&
                  !spec.max_batch && !spec.max_rows && !spec.expire_after,
              "a bad table of counts");
        table->rows = owner->waiting;
        return;
    }
    table->rows = model_create(commit->model, &spec);
    table->rows->step = step;
    check(table->slot_bytes == 4 * table->rows->slot_floats, "the model has other slots");
}

static void require_zeros(struct cursor in)
{
    while (in.at < in.end) check(*take(&in, 1) == 0, "a byte that must be 0 is not");
}

static void weights(struct cursor in, const struct model_spec *spec, float *out)
{
    size_t bytes = (size_t)(in.end - in.at);
    if (spec->row_type == 1 || spec->row_type == 2) {
        for (size_t j = 0; j < spec->dim; j++) {
            const uint8_t *b = take(&in, 2);
            out[j] = (spec->row_type == 1 ? widen_float16 : widen_bfloat16)(b[0] | b[1] << 8);
        }
    } else if (spec->row_type == 3) {
        float scale_and_bias[2];
        in.end -= sizeof scale_and_bias;
        memcpy(scale_and_bias, in.end, sizeof scale_and_bias);
        for (size_t j = 0; j < spec->dim; j++)
            out[j] = (float)*take(&in, 1) * scale_and_bias[0] + scale_and_bias[1];
    } else {
        memcpy(out, take(&in, bytes), bytes);
    }
    require_zeros(in);
}

/* Where each field of the next row is read from. A delta has a cursor for each column; in a record,
 * consecutive fields share one. */
struct columns {
    struct cursor *keys, *timestamps, *counts, *weights, *slots;
};

static void put_row(const struct stored_table *table, struct columns from)
{
    struct model_row *row = model_new_row(table->rows, (int64_t)u64(from.keys));
    row->timestamp = u64(from.timestamps);
    row->count = u32(from.counts);
    if (table->is_counts)
        require_zeros(piece(from.weights, table->weight_bytes));
    else
        weights(piece(from.weights, table->weight_bytes), &table->rows->spec, row->values);
    memcpy(row->values + table->rows->width, take(from.slots, table->slot_bytes),
           table->slot_bytes);
    model_put(table->rows, row);
}

/* ---- Manifests ---- */

static struct stored_segment *find_segment(struct commit *commit, uint64_t id)
{
    for (size_t s = 0; s < commit->segment_count; s++)
        if (commit->segments[s].id == id) return &commit->segments[s];
    return NULL;
}

static void description(struct cursor *in, struct stored_segment *segment)
{
    struct description *packed = &segment->packed;
    packed->records = u32(in);
    packed->chunks = u32(in);
    packed->has_slots = u32(in);
    packed->origin = u64(in);
    packed->first = u64(in);
    packed->last = u64(in);
    for (size_t i = 0; i < 3; i++) packed->low[i] = u64(in);
    for (size_t i = 0; i < 3; i++) packed->high[i] = u64(in);
    check(segment->kind <= DENSE && !segment->footer_bytes &&
              (segment->kind == DENSE) == !packed->chunks,
          "a bad description");
    check(packed->records <= 64 * MAX_WORDS, "too many records for this decoder");
    memset(segment->live, 0xFF, sizeof segment->live);
}

/* Read a manifest's file, and write its words into the bitmaps of newest unless that is NULL. */
static void manifest_file(const char *path, struct commit *out, struct commit *newest)
{
    *out = (struct commit){.model = model_new()};
    struct cursor in = stream(path, "embtmani", &out->version);
    uint64_t number = out->number = u64(&in);
    out->base = u64(&in);
    out->state_id = u64(&in);
    if (out->version == 2) {
        out->store_id = u64(&in);
        check(u64(&in) <= number, "%s has a floor above its number", path);
        take(&in, 16);
    }
    take(&in, 16 * (size_t)u32(&in));
    meta(&in, out->model);
    if (out->version == 2) {
        uint32_t name_bytes = u32(&in);
        check(name_bytes <= 255, "a name of %u bytes", name_bytes);
        memcpy(out->name, take(&in, name_bytes), name_bytes);
        out->time = u64(&in);
        check(u32(&in) <= (name_bytes > 0), "%s awaits a commit, but is no version", path);
        check(u64(&in) <= number, "%s has an origin in its future", path);
        u64(&in);
    }
    for (uint32_t t = 0, tables = u32(&in); t < tables; t++) {
        table_head(&in, out);
        if (out->version == 2) check(u64(&in) <= number, "%s: a rollback in its future", path);
        if (out->version == 2) u64(&in);
        for (uint32_t segments = u32(&in); segments > 0; segments--) {
            check(out->segment_count < MAX_SEGMENTS, "too many segments for this decoder");
            struct stored_segment *segment = &out->segments[out->segment_count++];
            segment->table = t;
            segment->id = u64(&in);
            segment->footer_offset = u32(&in);
            segment->footer_bytes = u32(&in);
            segment->kind = out->version == 2 ? u32(&in) : LOG;
            if (segment->kind != LOG) description(&in, segment);
            struct stored_segment *into = newest ? find_segment(newest, segment->id) : NULL;
            for (uint32_t words = u32(&in); words > 0; words--) {
                uint32_t word = u32(&in);
                uint64_t bits = u64(&in);
                check(word < MAX_WORDS, "too many records for this decoder");
                if (into) into->live[word] = bits;
            }
        }
    }
    check(in.at == in.end, "%s has more content", path);
}

static void manifest(const char *directory, uint64_t number, struct commit *out,
                     struct commit *newest)
{
    char path[128];
    snprintf(path, sizeof path, "%s/%016" PRIu64 ".manifest", directory, number);
    if (!disk_exists(path))
        snprintf(path, sizeof path, "%s/%016" PRIu64 ".history", directory, number);
    manifest_file(path, out, newest);
    check(out->number == number, "%s has another number", path);
    check(!out->name[0] && !out->time, "%s has a name or a time", path);
}

/* ---- Segments ---- */

static struct cursor range(struct cursor whole, size_t offset, size_t bytes)
{
    take(&whole, offset);
    return piece(&whole, bytes);
}

/* Takes the bytes that end with a salted checksum, and returns them without it. */
static struct cursor checked(struct cursor *in, const uint8_t *start, size_t bytes, uint64_t id)
{
    struct cursor content = piece(in, bytes);
    check(u32(in) == placed(content.at, bytes, id, (uint64_t)(content.at - start)),
          "a checksum in the packed segment %016" PRIx64, id);
    return content;
}

/* Returns the record that a chunk gives a hash, or UINT64_MAX. */
static uint64_t find_in_chunk(struct cursor in, uint64_t hash)
{
    uint64_t first = u64(&in), last = u64(&in), record = u32(&in), fingerprints = u32(&in);
    const uint8_t *unary = take(&in, 80);
    uint32_t sizes = u32(&in), distinct = sizes & 0xFFFF, rank = 0;
    const uint8_t *low_bytes = take(&in, distinct);
    for (uint32_t repeats = sizes >> 16; repeats > 0; repeats--) record += u64(&in) <= hash;
    require_zeros(in);
    if (hash < first || hash > last) return UINT64_MAX;
    uint64_t fingerprint = (hash - first) / ((last - first) / fingerprints + 1);
    for (uint64_t bit = 0; bit < 640; bit++) {
        if (!(unary[bit / 8] >> bit % 8 & 1)) continue;
        check(rank < distinct, "a chunk has too many bits set");
        if ((bit - rank) * 256 + low_bytes[rank] == fingerprint) return record + rank;
        rank++;
    }
    return UINT64_MAX;
}

/* Each chunk must lead from its own hashes to their records, and give nothing for the others. */
static void packed_index(struct cursor *in, const uint8_t *start,
                         const struct stored_segment *segment, const uint64_t *hashes)
{
    uint32_t found = 0;
    for (uint32_t c = 0; c < segment->packed.chunks; c++) {
        struct cursor chunk = checked(in, start, 508, segment->id), head = chunk;
        check(u64(&head) == hashes[found], "a chunk does not start at its first record");
        while (found < segment->packed.records && find_in_chunk(chunk, hashes[found]) == found)
            found++;
        check(u64(&head) ==
                  (found < segment->packed.records ? hashes[found] - 1 : segment->packed.last),
              "the index does not find record %u", found);
    }
    check(segment->kind == DENSE || found == segment->packed.records, "the index ends early");
}

/* Reads one packed record, adds its row if it is live, and returns its sort key. */
static uint64_t packed_record(struct cursor *in, const struct stored_segment *segment,
                              const struct stored_table *table, const size_t *column_bytes,
                              size_t r)
{
    const struct description *packed = &segment->packed;
    uint64_t key = segment->kind == HASHED ? u64(in) : (packed->origin + r) ^ UINT64_C(1) << 63;
    uint64_t sort_key =
        segment->kind == HASHED ? mixed(key ^ table->hash_seed) : packed->origin + r;
    uint64_t columns[3] = {0};
    for (size_t i = 0; i < 3; i++) {
        for (size_t b = 0; b < column_bytes[i]; b++) columns[i] |= (uint64_t)*take(in, 1) << 8 * b;
        columns[i] += packed->low[i];
        check(columns[i] <= packed->high[i], "a packed field is above its bound");
    }
    struct cursor row_weights = piece(in, table->weight_bytes);
    size_t slot_bytes = packed->has_slots ? table->slot_bytes : 0;
    const uint8_t *slots = take(in, slot_bytes);
    if (!(segment->live[r / 64] >> r % 64 & 1)) return sort_key;
    check(sort_key >= packed->first && !model_get(table->rows, (int64_t)key),
          "a packed key is out of range, or live twice");
    struct model_row *row = model_new_row(table->rows, (int64_t)key);
    row->timestamp = columns[0];
    row->count = (uint32_t)columns[1];
    weights(row_weights, &table->rows->spec, row->values);
    memcpy(row->values + table->rows->width, slots, slot_bytes);
    model_put(table->rows, row);
    return sort_key;
}

static void packed_records(struct cursor in, const struct stored_segment *segment,
                           const struct stored_table *table)
{
    static uint64_t sort_keys[64 * MAX_WORDS];
    const struct description *packed = &segment->packed;
    const uint8_t *start = in.at;
    check(!table->is_counts && in.end - start == segment->footer_offset, "a bad packed segment");
    size_t column_bytes[3] = {0};
    size_t bytes = (segment->kind == HASHED ? 8 : 0) + table->weight_bytes +
                   (packed->has_slots ? table->slot_bytes : 0);
    for (size_t i = 0; i < 3; i++)
        for (uint64_t span = packed->high[i] - packed->low[i]; span; span >>= 8, bytes++)
            column_bytes[i]++;
    for (size_t r = 0, per_group = (128 + bytes - 1) / bytes; r < packed->records;) {
        size_t count = packed->records - r < per_group ? packed->records - r : per_group;
        for (struct cursor group = checked(&in, start, count * bytes, segment->id); count--; r++) {
            sort_keys[r] = packed_record(&group, segment, table, column_bytes, r);
            check(r ? sort_keys[r] > sort_keys[r - 1] : sort_keys[0] == packed->origin,
                  "packed record %zu is out of order", r);
        }
    }
    check(sort_keys[packed->records - 1] == packed->last, "a packed segment ends elsewhere");
    require_zeros(piece(&in, -(size_t)(in.at - start) % 512));
    packed_index(&in, start, segment, sort_keys);
    require_zeros(piece(&in, -(size_t)(in.at - start) % 4096));
    check(in.at == in.end, "a packed segment goes on");
}

static void put_attached(const struct stored_table *table, uint64_t key)
{
    struct model_row *row = model_new_row(table->rows, (int64_t)key);
    row->timestamp = 0;
    weights(range(table->tensor, key * table->weight_bytes, table->weight_bytes),
            &table->rows->spec, row->values);
    model_put(table->rows, row);
}

static void records(const char *directory, const struct stored_segment *segment,
                    const struct stored_table *table)
{
    static uint8_t raw[MAX_RAW_BYTES];
    if (table->tensor.at && segment->kind == DENSE) {
        check(segment->footer_offset == 0, "an attached segment has a file");
        for (size_t r = 0; r < segment->packed.records; r++)
            if (segment->live[r / 64] >> r % 64 & 1)
                put_attached(table, (segment->packed.origin + r) ^ UINT64_C(1) << 63);
        return;
    }
    char path[128];
    snprintf(path, sizeof path, "%s/%016" PRIx64 ".segment", directory, segment->id);
    struct cursor whole = file(path);
    if (segment->kind != LOG) packed_records(whole, segment, table);
    size_t record_bytes = table->weight_bytes + table->slot_bytes + 28;
    for (uint32_t offset = segment->footer_offset, bytes = segment->footer_bytes; bytes > 0;) {
        struct cursor footer = range(whole, offset, bytes);
        uint32_t checksum = u32(&footer);
        check(checksum == placed(footer.at, bytes - 4, segment->id, offset), "%s: a footer", path);
        stamp(&footer, "embtfoot");
        size_t first = u32(&footer), count = u32(&footer);
        check((first + count) * record_bytes == offset, "%s: a footer follows its records", path);
        offset = u32(&footer);
        bytes = u32(&footer);
        unpack_to(footer, raw, 24 * count, sizeof raw);

        for (size_t i = 0, r = first; i < count; i++, r++) {
            struct cursor in = range(whole, r * record_bytes, record_bytes);
            checksum = placed(in.at, record_bytes - 4, segment->id, r * record_bytes);
            check(memcmp(in.at, raw + 8 * i, 8) == 0 &&
                      memcmp(in.at + 8, raw + 8 * (count + i), 8) == 0 &&
                      memcmp(in.at + 16, raw + 16 * count + 4 * i, 4) == 0 &&
                      memcmp(in.at + 20, raw + 20 * count + 4 * i, 4) == 0,
                  "%s: record %zu differs from its footer", path, r);
            struct cursor head = piece(&in, 24), row = piece(&in, record_bytes - 28);
            check(u32(&in) == checksum, "%s: record %zu", path, r);
            if (r / 64 >= MAX_WORDS || !(segment->live[r / 64] >> r % 64 & 1)) continue;
            size_t rows_before = table->rows->row_count;
            put_row(table, (struct columns){&head, &head, &head, &row, &row});
            check(table->rows->row_count > rows_before, "%s: a key is live twice", path);
        }
    }
}

/* ---- Deltas ---- */

static void changes(struct cursor *in, const struct stored_table *table)
{
    for (size_t count; (count = u32(in)) > 0;) {
        struct cursor keys = piece(in, 8 * count), timestamps = piece(in, 8 * count);
        struct cursor counts = piece(in, 4 * count), rows = piece(in, count * table->weight_bytes);
        struct cursor slots = piece(in, count * table->slot_bytes);
        while (count--)
            put_row(table, (struct columns){&keys, &timestamps, &counts, &rows, &slots});
    }
    for (size_t count; (count = u32(in)) > 0;)
        while (count--) model_remove(table->rows, &(int64_t){(int64_t)u64(in)}, 1);
}

static void copy_rows(const struct model_table *from, struct model_table *to)
{
    for (size_t i = 0; i < from->capacity; i++) {
        if (!from->rows[i]) continue;
        from->rows[i]->references++;
        model_put(to, from->rows[i]);
    }
}

static struct model *apply_delta(const char *path, const struct commit *base)
{
    struct commit end = {.model = model_new()};
    struct cursor in = stream(path, "embtdelt", &end.version);
    check(u64(&in) == base->state_id, "%s has another base", path);
    take(&in, end.version == 2 ? 16 : 8);
    meta(&in, end.model);
    for (uint32_t tables = u32(&in); tables > 0; tables--) table_head(&in, &end);
    for (size_t t = 0; t < end.table_count; t++) {
        const struct stored_table *table = &end.tables[t];
        for (size_t key = 0; table->is_whole && key * table->weight_bytes <
                                                    (size_t)(table->tensor.end - table->tensor.at);
             key++)
            put_attached(table, key);
        for (size_t old = 0; old < base->table_count; old++)
            if (base->tables[old].id == end.tables[t].id && !end.tables[t].is_whole)
                copy_rows(base->tables[old].rows, end.tables[t].rows);
        changes(&in, &end.tables[t]);
    }
    check(in.at == in.end, "%s has more content", path);
    model_free(base->model);
    return end.model;
}

struct model *decode(const char *directory, const char *delta)
{
    static struct commit newest, link;
    uint64_t number = 0;
    for (size_t i = 0; disk_entry(directory, i); i++) {
        char *suffix;
        uint64_t found = strtoull(disk_entry(directory, i), &suffix, 10);
        if (strcmp(suffix, ".manifest") == 0 && found > number) number = found;
    }
    manifest(directory, number, &newest, NULL);
    char own_file[128];
    snprintf(own_file, sizeof own_file, "%s/%016" PRIx64 ".store", directory, newest.store_id);
    check(newest.version == 1 || disk_exists(own_file), "%s is missing", own_file);
    for (uint64_t k = newest.base; k <= number; k++) {
        manifest(directory, k, &link, &newest);
        model_free(link.model);
    }
    for (size_t s = 0; s < newest.segment_count; s++)
        records(directory, &newest.segments[s], &newest.tables[newest.segments[s].table]);
    return delta ? apply_delta(delta, &newest) : newest.model;
}

struct model *decode_version(const char *directory, const char *name)
{
    static struct commit version;
    uint64_t highest = 0;
    char path[128];
    for (size_t i = 0; disk_entry(directory, i); i++) {
        char *suffix;
        uint64_t id = strtoull(disk_entry(directory, i), &suffix, 16);
        if (strcmp(suffix, ".version") != 0) continue;
        snprintf(path, sizeof path, "%s/%016" PRIx64 ".version", directory, id);
        manifest_file(path, &version, NULL);
        model_free(version.model);
        check(version.name[0] && version.base == version.number, "%s is no version", path);
        if (strcmp(version.name, name) == 0 && id > highest) highest = id;
    }
    if (!highest) return NULL;
    snprintf(path, sizeof path, "%s/%016" PRIx64 ".version", directory, highest);
    manifest_file(path, &version, &version);
    for (size_t s = 0; s < version.segment_count; s++)
        records(directory, &version.segments[s], &version.tables[version.segments[s].table]);
    return version.model;
}
