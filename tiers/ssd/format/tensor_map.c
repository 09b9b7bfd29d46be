/* Making, checking and serializing tensor maps. */
#include "tiers/ssd/format/tensor_map.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

struct tensor_map *tensor_map_hold(struct tensor_map *map)
{
    if (map) map->holders++;
    return map;
}

static void map_free(struct tensor_map *map)
{
    for (size_t f = 0; f < map->file_count; f++) free(map->files[f].path);
    free(map->files);
    free(map->extents);
    free(map);
}

void tensor_map_release(struct tensor_map *map)
{
    if (map && --map->holders == 0) map_free(map);
}

static embtier_status check_encoding(const struct tensor_map *map)
{
    const struct scaling *scaling = &map->scaling;
    if (map->encoding < EMBTIER_ENCODING_FLOAT32 || map->encoding > EMBTIER_ENCODING_Q4_0)
        return fail(EMBTIER_INVALID, "encoding %d is unknown", (int)map->encoding);
    if (encoding_is_gguf(map->encoding) && map->dim % GGUF_BLOCK)
        return fail(EMBTIER_INVALID,
                    "the tensor's rows have %u weights, which are not blocks of %d", map->dim,
                    GGUF_BLOCK);
    if (scaling->type == SCALE_NONE) return EMBTIER_OK;
    if (!encoding_is_float8(map->encoding))
        return fail(EMBTIER_INVALID, "only a float8 tensor can have scales; leave them out");
    if ((unsigned)scaling->type > SCALE_E8M0 || !scaling->block_rows || !scaling->block_columns)
        return fail(EMBTIER_INVALID, "the tensor's scales have an unknown type, or empty blocks");
    return EMBTIER_OK;
}

/* Checks the map, and fills in all that follows from its stored fields. */
static embtier_status complete(struct tensor_map *map)
{
    embtier_status status = check_encoding(map);
    if (status != EMBTIER_OK) return status;
    struct scaling *scaling = &map->scaling;
    if (scaling->type == SCALE_NONE) *scaling = (struct scaling){SCALE_NONE, map->dim, UINT64_MAX};
    scaling->block_columns = (uint32_t)min_u64(scaling->block_columns, map->dim);
    scaling->block_rows = min_u64(scaling->block_rows, MAX_ATTACHED_ROWS);
    map->format = encoded_format(map->encoding, map->dim, scaling->block_columns);
    map->row_bytes = encoded_file_bytes(map->encoding, map->dim);
    map->scale_row_bytes =
        (uint32_t)divide_up(map->dim, scaling->block_columns) * scale_bytes(scaling->type);
    for (struct mapped_extent *extent = map->extents; extent < map->extents + map->extent_count;
         extent++) {
        if (extent->rows == 0 || extent->rows > MAX_ATTACHED_ROWS - map->rows)
            return fail(EMBTIER_INVALID, "an attached tensor must have from 1 to %" PRIu64 " rows",
                        MAX_ATTACHED_ROWS);
        extent->first_row = map->rows;
        map->rows += extent->rows;
        extent->ranges[RANGE_WEIGHTS].bytes = extent->rows * map->row_bytes;
        extent->ranges[RANGE_SCALES].bytes =
            divide_up(extent->rows, scaling->block_rows) * map->scale_row_bytes;
        for (int r = 0; r < RANGES; r++)
            if (extent->ranges[r].file >= map->file_count || extent->ranges[r].offset > INT64_MAX)
                return fail(EMBTIER_INVALID, "a part of the tensor lies outside its files");
    }
    return map->rows ? EMBTIER_OK : fail(EMBTIER_INVALID, "the tensor has no rows");
}

/* Sets a range from a place, and adds its file to the map unless that has it. */
static embtier_status add_place(struct tensor_map *map, struct file_place place,
                                struct mapped_range *range)
{
    struct path path;
    embtier_status status = path_absolute(place.path, &path);
    if (status != EMBTIER_OK) return status;
    size_t f = map->file_count;
    while (f > 0 && strcmp(map->files[f - 1].path, path.text) != 0) f--;
    *range = (struct mapped_range){(uint32_t)(f ? f - 1 : map->file_count), .offset = place.offset};
    if (f) return EMBTIER_OK;
    struct mapped_file *file = ARRAY_ADD(map->files, map->file_count);
    return file && (file->path = strdup(path.text)) ? EMBTIER_OK : fail_memory();
}

embtier_status tensor_map_create(const struct attachment *attachment, struct tensor_map **map_out)
{
    if (attachment->extent_count > MAX_EXTENTS)
        return fail(EMBTIER_INVALID, "the tensor has %zu parts, and the most is %d; merge some",
                    attachment->extent_count, MAX_EXTENTS);
    struct tensor_map *map = malloc(sizeof *map);
    if (!map) return fail_memory();
    *map = (struct tensor_map){1, attachment->encoding, attachment->dim,
                               .scaling = attachment->scaling};
    embtier_status status = EMBTIER_OK;
    for (size_t e = 0; e < attachment->extent_count && status == EMBTIER_OK; e++) {
        const struct tensor_extent *given = &attachment->extents[e];
        struct mapped_extent *extent = ARRAY_ADD(map->extents, map->extent_count);
        if (extent) extent->rows = given->rows;
        status =
            extent ? add_place(map, given->weights, &extent->ranges[RANGE_WEIGHTS]) : fail_memory();
        if (status == EMBTIER_OK && map->scaling.type != SCALE_NONE)
            status = add_place(map, given->scales, &extent->ranges[RANGE_SCALES]);
    }
    if (status == EMBTIER_OK) status = complete(map);
    if (status == EMBTIER_OK)
        *map_out = map;
    else
        map_free(map);
    return status;
}

uint64_t tensor_map_id(const struct tensor_map *map)
{
    const struct scaling *scaling = &map->scaling;
    uint64_t id = mix(mix(mix(mix(map->encoding) + scaling->type) + scaling->block_columns) +
                      scaling->block_rows);
    for (size_t e = 0; e < map->extent_count; e++) {
        id = mix(id + map->extents[e].rows);
        for (int r = 0; r < RANGES; r++) id = mix(id + map->extents[e].ranges[r].hash);
    }
    return id | 1;
}

bool tensor_map_same_files(const struct tensor_map *a, const struct tensor_map *b)
{
    bool same = a->file_count == b->file_count && a->extent_count == b->extent_count;
    for (size_t f = 0; same && f < a->file_count; f++)
        same = strcmp(a->files[f].path, b->files[f].path) == 0 &&
               a->files[f].bytes == b->files[f].bytes &&
               a->files[f].identity == b->files[f].identity;
    for (size_t e = 0; same && e < a->extent_count; e++)
        for (int r = 0; r < RANGES; r++)
            same &= a->extents[e].ranges[r].file == b->extents[e].ranges[r].file &&
                    a->extents[e].ranges[r].offset == b->extents[e].ranges[r].offset;
    return same;
}

const struct mapped_extent *tensor_map_find(const struct tensor_map *map, uint64_t row)
{
    const struct mapped_extent *extent = map->extents;
    for (size_t count = map->extent_count; count > 1; count -= count / 2)
        if (extent[count / 2].first_row <= row) extent += count / 2;
    return extent;
}

void tensor_map_put(struct stream *stream, const struct tensor_map *map)
{
    stream_put32(stream, map ? map->encoding : EMBTIER_ENCODING_NONE);
    if (!map) return;
    stream_put32(stream, map->scaling.type);
    stream_put32(stream, map->scaling.block_columns);
    stream_put64(stream, map->scaling.block_rows);
    stream_put32(stream, (uint32_t)map->file_count);
    for (const struct mapped_file *file = map->files; file < map->files + map->file_count; file++) {
        stream_put_array(stream, file->path, strlen(file->path), 1);
        stream_put64(stream, file->bytes);
        stream_put64(stream, file->identity);
    }
    stream_put32(stream, (uint32_t)map->extent_count);
    for (size_t e = 0; e < map->extent_count; e++) {
        stream_put64(stream, map->extents[e].rows);
        for (int r = 0; r < RANGES; r++) {
            stream_put32(stream, map->extents[e].ranges[r].file);
            stream_put64(stream, map->extents[e].ranges[r].offset);
            stream_put64(stream, map->extents[e].ranges[r].hash);
        }
    }
}

static void get_file(struct stream *stream, struct tensor_map *map)
{
    size_t bytes = stream_get32(stream);
    if (!stream_require(stream, bytes < PATH_MAX, "a path is too long")) return;
    struct mapped_file *file = ARRAY_ADD(map->files, map->file_count);
    if (!file || !(file->path = calloc(bytes + 1, 1))) {
        stream_keep(stream, fail_memory());
        return;
    }
    stream_get(stream, file->path, bytes);
    stream_require(stream, file->path[0] == '/', "a path is not absolute");
    file->bytes = stream_get64(stream);
    file->identity = stream_get64(stream);
}

static void get_extent(struct stream *stream, struct tensor_map *map)
{
    struct mapped_extent *extent = ARRAY_ADD(map->extents, map->extent_count);
    if (!extent) {
        stream_keep(stream, fail_memory());
        return;
    }
    extent->rows = stream_get64(stream);
    for (int r = 0; r < RANGES; r++) {
        extent->ranges[r].file = stream_get32(stream);
        extent->ranges[r].offset = stream_get64(stream);
        extent->ranges[r].hash = stream_get64(stream);
    }
}

static void get_list(struct stream *stream, struct tensor_map *map, size_t limit,
                     void (*get)(struct stream *, struct tensor_map *))
{
    size_t count = stream_get32(stream);
    stream_require(stream, count <= limit, "a tensor has too many parts");
    for (size_t i = 0; i < count && stream->status == EMBTIER_OK; i++) get(stream, map);
}

struct tensor_map *tensor_map_get(struct stream *stream, uint32_t dim)
{
    embtier_encoding encoding = (embtier_encoding)stream_get32(stream);
    if (encoding == EMBTIER_ENCODING_NONE) return NULL;
    struct tensor_map *map = malloc(sizeof *map);
    if (!map) {
        stream_keep(stream, fail_memory());
        return NULL;
    }
    *map = (struct tensor_map){1, encoding, .dim = dim};
    map->scaling.type = (enum scale_type)stream_get32(stream);
    map->scaling.block_columns = stream_get32(stream);
    map->scaling.block_rows = stream_get64(stream);
    get_list(stream, map, (size_t)RANGES * MAX_EXTENTS, get_file);
    get_list(stream, map, MAX_EXTENTS, get_extent);
    if (stream->status == EMBTIER_OK &&
        stream_require(stream, complete(map) == EMBTIER_OK, "an attached tensor is not valid"))
        return map;
    map_free(map);
    return NULL;
}

uint64_t tensor_map_bytes(const struct tensor_map *map)
{
    uint64_t bytes = map ? 32 + 48 * map->extent_count : 0;
    for (size_t f = 0; map && f < map->file_count; f++) bytes += 20 + strlen(map->files[f].path);
    return bytes;
}
