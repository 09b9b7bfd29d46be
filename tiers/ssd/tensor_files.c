/* Opening, checking and reading the files of an attached tensor. */
#include "tiers/ssd/tensor_files.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "ops/packed.h"

/* docs/internals/format.md specifies the samples. */
enum { SAMPLES = 256, SAMPLE_BYTES = 4096 };
#define ALL_SAMPLES_BYTES (8 * MIB)
/* Scales that take no more than this are kept in memory. Larger ones are read with their rows. */
#define KEPT_SCALES_BYTES MIB

struct open_file {
    int fd;
    struct file_stamp stamp;
};

struct tensor_files {
    _Atomic size_t holders;
    struct tensor_map *map;
    uint8_t *scales;        /* Those of all extents, or NULL if they are not kept. */
    uint64_t *scale_starts; /* Where each extent's begin in it. */
    size_t count;
    struct open_file open[];
};

static embtier_status fail_changed(const struct mapped_file *file, const char *change)
{
    return fail(EMBTIER_CORRUPT,
                "the attached file '%s' %s; put the original back or, if it was only moved or "
                "copied, attach it again under the same name with the option 'moved'. At the same "
                "path, opening the store with that option will do",
                file->path, change);
}

/* ---- Reading pieces of the files, at any alignment ---- */

struct piece {
    uint32_t file, bytes;
    uint64_t offset;
    uint8_t *out;
};

struct transfer {
    const struct tensor_files *files;
    const struct piece *pieces;
    struct io_request *requests;
    /* The pieces that have bytes in each request. */
    struct cover {
        size_t first, end;
    } * covers;
};

static uint64_t page_of(uint64_t offset)
{
    return offset / PAGE_BYTES * PAGE_BYTES;
}

/* Covers the pieces with requests for whole pages, as direct I/O needs, and returns their number.
 * None is too large for the buffers that the I/O layer lends. */
static size_t plan_requests(const struct transfer *transfer, size_t piece_count)
{
    size_t count = 0;
    for (size_t p = 0; p < piece_count; p++) {
        const struct piece *piece = &transfer->pieces[p];
        int fd = transfer->files->open[piece->file].fd;
        for (uint64_t page = page_of(piece->offset); page < piece->offset + piece->bytes;
             page += PAGE_BYTES) {
            struct io_request *last = count ? &transfer->requests[count - 1] : NULL;
            if (!last || last->fd != fd || page < last->offset ||
                page > last->offset + last->bytes || page >= last->offset + IO_LENT_BYTES) {
                transfer->covers[count].first = p;
                last = &transfer->requests[count++];
                *last = (struct io_request){.fd = fd, .offset = page};
            }
            last->bytes = (uint32_t)max_u64(last->bytes, page + PAGE_BYTES - last->offset);
            transfer->covers[count - 1].end = p + 1;
        }
    }
    return count;
}

static embtier_status copy_pieces(void *context, size_t index, const void *data, int64_t result)
{
    const struct transfer *transfer = context;
    const struct io_request *request = &transfer->requests[index];
    const struct cover cover = transfer->covers[index];
    const struct mapped_file *file =
        &transfer->files->map->files[transfer->pieces[cover.first].file];
    if (result < 0) return fail_io(result, "read", file->path);
    for (const struct piece *piece = transfer->pieces + cover.first;
         piece < transfer->pieces + cover.end; piece++) {
        uint64_t start = max_u64(piece->offset, request->offset);
        uint64_t end = min_u64(piece->offset + piece->bytes, request->offset + request->bytes);
        if (end > request->offset + (uint64_t)result) return fail_changed(file, "is cut short");
        memcpy(piece->out + (start - piece->offset),
               (const uint8_t *)data + (start - request->offset), end - start);
    }
    return EMBTIER_OK;
}

/* F2. A file that was removed can still be read, but the next open of the store would not find it.
 */
static embtier_status check_unchanged(const struct tensor_files *files, size_t f)
{
    const struct mapped_file *file = &files->map->files[f];
    struct file_stamp was = files->open[f].stamp, now;
    int result = fs->stamp(files->open[f].fd, &now);
    if (result < 0) return fail_io(result, "measure", file->path);
    if (now.bytes < was.bytes) return fail_changed(file, "is cut short");
    if (was.links && !now.links) return fail_changed(file, "was removed or replaced");
    if (now.bytes == was.bytes && now.modified_ns == was.modified_ns &&
        now.changed_ns == was.changed_ns)
        return EMBTIER_OK;
    return fail_changed(file, "was written to");
}

static embtier_status read_pieces(const struct tensor_files *files, struct tensor_io *io,
                                  const struct piece *pieces, size_t count)
{
    size_t pages = 0;
    for (size_t p = 0; p < count; p++)
        pages += divide_up(pieces[p].offset % PAGE_BYTES + pieces[p].bytes, PAGE_BYTES);
    struct transfer transfer = {files, pieces,
                                scratch_alloc(io->scratch, pages * sizeof *transfer.requests),
                                scratch_alloc(io->scratch, pages * sizeof *transfer.covers)};
    size_t touched_bytes = bitmap_words(files->count) * sizeof(uint64_t);
    uint64_t *touched = scratch_alloc(io->scratch, touched_bytes);
    if (!touched) return fail_memory();
    memset(touched, 0, touched_bytes);
    for (size_t p = 0; p < count; p++) bit_set(touched, pieces[p].file);

    size_t requests = plan_requests(&transfer, count);
    io->requests += requests;
    for (size_t r = 0; r < requests; r++) io->bytes += transfer.requests[r].bytes;
    embtier_status status =
        io_read(io->io, transfer.requests, requests, copy_pieces, &transfer, io->caller);
    for (size_t f = 0; status == EMBTIER_OK && f < files->count; f++)
        if (bit_get(touched, f)) status = check_unchanged(files, f);
    return status;
}

/* ---- Opening ---- */

struct tensor_files *tensor_files_hold(struct tensor_files *files)
{
    files->holders++;
    return files;
}

static void files_free(struct tensor_files *files)
{
    if (!files) return;
    for (size_t f = 0; f < files->count; f++) fs->close(files->open[f].fd);
    tensor_map_release(files->map);
    free(files->scales);
    free(files->scale_starts);
    free(files);
}

void tensor_files_release(struct tensor_files *files)
{
    if (files && --files->holders == 0) files_free(files);
}

/* Opens a file for direct I/O where that works. Returns the descriptor, or -errno. */
static int open_direct(const char *path)
{
    int fd = fs->open(path, O_RDONLY | O_DIRECT);
    if (fd >= 0 && fs->alignment(fd) <= PAGE_BYTES) return fd;
    if (fd >= 0) fs->close(fd);
    return fd >= 0 || fd == -EINVAL ? fs->open(path, O_RDONLY) : fd;
}

/* *files_out needs files_free even if this fails. */
static embtier_status open_all(struct tensor_map *map, struct tensor_files **files_out)
{
    struct tensor_files *files = *files_out =
        calloc(1, sizeof *files + map->file_count * sizeof *files->open);
    if (!files) return fail_memory();
    files->holders = 1;
    files->map = tensor_map_hold(map);
    for (const struct mapped_file *file = map->files; file < map->files + map->file_count; file++) {
        int fd = open_direct(file->path);
        if (fd == -ENOENT || fd == -ENOTDIR) return fail_changed(file, "is missing");
        if (fd < 0) return fail_io(fd, "open", file->path);
        struct open_file *open = &files->open[files->count++];
        open->fd = fd;
        int result = fs->stamp(fd, &open->stamp);
        if (result < 0) return fail_io(result, "measure", file->path);
    }
    return EMBTIER_OK;
}

/* The ranges of a map are numbered through its extents. */
static struct mapped_range *range_at(const struct tensor_map *map, size_t number)
{
    return &map->extents[number / RANGES].ranges[number % RANGES];
}

/* The samples of one range: count runs of that many bytes, spread from its start to its end. */
struct sampling {
    uint32_t count, bytes;
};

static struct sampling sampling_of(const struct tensor_map *map, const struct mapped_range *range)
{
    uint64_t share = ALL_SAMPLES_BYTES / map->extent_count;
    if (range->bytes <= share) return (struct sampling){range->bytes > 0, (uint32_t)range->bytes};
    uint32_t count = (uint32_t)max_u64(SAMPLES / map->extent_count, 2);
    return (struct sampling){count, (uint32_t)min_u64(SAMPLE_BYTES, share / count)};
}

/* Points *hashes_out at the hash of each range's samples, in scratch. */
static embtier_status hash_samples(const struct tensor_files *files, struct tensor_io *io,
                                   uint64_t **hashes_out)
{
    const struct tensor_map *map = files->map;
    size_t ranges = map->extent_count * RANGES, count = 0, bytes = 0;
    for (size_t r = 0; r < ranges; r++) {
        struct sampling sampling = sampling_of(map, range_at(map, r));
        count += sampling.count;
        bytes += (size_t)sampling.count * sampling.bytes;
    }
    uint64_t *hashes = *hashes_out = scratch_alloc(io->scratch, ranges * sizeof *hashes);
    struct piece *pieces = scratch_alloc(io->scratch, count * sizeof *pieces), *piece = pieces;
    uint8_t *samples = scratch_alloc(io->scratch, bytes), *out = samples;
    if (!samples) return fail_memory();
    for (size_t r = 0; r < ranges; r++) {
        const struct mapped_range *range = range_at(map, r);
        struct sampling sampling = sampling_of(map, range);
        for (uint64_t s = 0; s < sampling.count; s++, out += sampling.bytes) {
            uint64_t skipped = s ? (range->bytes - sampling.bytes) * s / (sampling.count - 1) : 0;
            *piece++ = (struct piece){range->file, sampling.bytes, range->offset + skipped, out};
        }
    }
    embtier_status status = read_pieces(files, io, pieces, count);
    for (size_t r = 0; r < ranges && status == EMBTIER_OK; r++, samples += bytes) {
        struct sampling sampling = sampling_of(map, range_at(map, r));
        bytes = (size_t)sampling.count * sampling.bytes;
        hashes[r] = XXH3_64bits(samples, bytes);
    }
    return status;
}

static uint64_t identity_of(const struct open_file *file)
{
    return mix(mix(mix(file->stamp.inode) + file->stamp.modified_ns) + file->stamp.changed_ns);
}

embtier_status tensor_files_record(struct tensor_map *map, struct tensor_io *io)
{
    struct tensor_files *files = NULL;
    embtier_status status = open_all(map, &files);
    for (size_t f = 0; status == EMBTIER_OK && f < map->file_count; f++) {
        map->files[f].bytes = files->open[f].stamp.bytes;
        map->files[f].identity = identity_of(&files->open[f]);
    }
    for (size_t r = 0; status == EMBTIER_OK && r < map->extent_count * RANGES; r++) {
        const struct mapped_range *range = range_at(map, r);
        const struct mapped_file *file = &map->files[range->file];
        if (range->offset + range->bytes > file->bytes)
            status = fail(EMBTIER_CORRUPT,
                          "'%s' is cut short: it has %" PRIu64
                          " bytes, but the tensor ends at byte %" PRIu64 "; fetch it again",
                          file->path, file->bytes, range->offset + range->bytes);
    }
    uint64_t *hashes = NULL;
    if (status == EMBTIER_OK) status = hash_samples(files, io, &hashes);
    for (size_t r = 0; status == EMBTIER_OK && r < map->extent_count * RANGES; r++)
        range_at(map, r)->hash = hashes[r];
    files_free(files);
    return status;
}

const char *tensor_files_in_doubt(const struct tensor_map *old, const struct tensor_map *map)
{
    for (size_t r = 0; r < map->extent_count * RANGES; r++) {
        const struct mapped_file *file = &map->files[range_at(map, r)->file];
        if (sampling_of(map, range_at(map, r)).count > 1 &&
            file->identity != old->files[range_at(old, r)->file].identity)
            return file->path;
    }
    return NULL;
}

/* F1. */
static embtier_status check_recorded(const struct tensor_files *files, bool may_be_copies,
                                     struct tensor_io *io)
{
    const struct tensor_map *map = files->map;
    for (size_t f = 0; f < map->file_count; f++) {
        uint64_t bytes = files->open[f].stamp.bytes;
        if (bytes == map->files[f].bytes) continue;
        return fail_changed(&map->files[f],
                            path_format("%s: it has %" PRIu64 " bytes, and had %" PRIu64,
                                        bytes < map->files[f].bytes
                                            ? "is cut short, or was replaced"
                                            : "was replaced",
                                        bytes, map->files[f].bytes)
                                .text);
    }
    uint64_t *hashes = NULL;
    embtier_status status = hash_samples(files, io, &hashes);
    for (size_t r = 0; status == EMBTIER_OK && r < map->extent_count * RANGES; r++) {
        const struct mapped_range *range = range_at(map, r);
        const struct mapped_file *file = &map->files[range->file];
        if (hashes[r] != range->hash)
            status = fail_changed(file, "was replaced: the tensor has other values");
        else if (sampling_of(map, range).count > 1 && !may_be_copies &&
                 identity_of(&files->open[range->file]) != file->identity)
            status = fail_changed(file, "may have been replaced: its inode or times differ");
    }
    return status;
}

static embtier_status keep_small_scales(struct tensor_files *files, struct tensor_io *io)
{
    const struct tensor_map *map = files->map;
    uint64_t bytes = 0;
    for (size_t e = 0; e < map->extent_count; e++)
        bytes += map->extents[e].ranges[RANGE_SCALES].bytes;
    if (bytes == 0 || bytes > KEPT_SCALES_BYTES) return EMBTIER_OK;
    files->scales = malloc(bytes);
    files->scale_starts = malloc(map->extent_count * sizeof *files->scale_starts);
    struct piece *pieces = scratch_alloc(io->scratch, map->extent_count * sizeof *pieces);
    if (!files->scales || !files->scale_starts || !pieces) return fail_memory();
    for (size_t e = 0, start = 0; e < map->extent_count; start += pieces[e++].bytes) {
        const struct mapped_range *range = &map->extents[e].ranges[RANGE_SCALES];
        files->scale_starts[e] = start;
        pieces[e] = (struct piece){range->file, (uint32_t)range->bytes, range->offset,
                                   files->scales + start};
    }
    return read_pieces(files, io, pieces, map->extent_count);
}

embtier_status tensor_files_open(struct tensor_map *map, bool may_be_copies, struct tensor_io *io,
                                 struct tensor_files **files_out)
{
    struct tensor_files *files = NULL;
    embtier_status status = open_all(map, &files);
    if (status == EMBTIER_OK) status = check_recorded(files, may_be_copies, io);
    if (status == EMBTIER_OK) status = keep_small_scales(files, io);
    if (status == EMBTIER_OK)
        *files_out = files;
    else
        files_free(files);
    return status;
}

/* ---- Rows ---- */

/* Returns the bits of a stored scale as a float32. */
static uint32_t widen_scale(enum scale_type type, const uint8_t *stored)
{
    uint32_t bits = 0;
    memcpy(&bits, stored, scale_bytes(type));
    switch (type) {
    case SCALE_NONE:
        return lanes_bits(1);
    case SCALE_FLOAT16:
        return lanes_bits(lanes_from_float16((uint16_t)bits));
    case SCALE_BFLOAT16:
        return bits << 16;
    case SCALE_E8M0:
        /* The lowest value is a denormal float32, and the highest stands for NaN. */
        return bits << 23 | (bits == 0 || bits == 255 ? 1U << 22 : 0);
    default:
        return bits;
    }
}

/* A row's scales were read to the place where they belong. They grow there, from the last. */
static void widen_scales(const struct tensor_map *map, uint8_t *row)
{
    uint8_t *scales = row + round_up(map->dim, 4);
    for (size_t s = divide_up(map->dim, map->scaling.block_columns); s-- > 0;) {
        uint32_t bits = widen_scale(map->scaling.type, scales + s * scale_bytes(map->scaling.type));
        memcpy(scales + s * sizeof bits, &bits, sizeof bits);
    }
}

embtier_status tensor_files_read(const struct tensor_files *files, struct tensor_io *io,
                                 const uint64_t *rows, size_t count, uint8_t *rows_out)
{
    const struct tensor_map *map = files->map;
    size_t stored_bytes = map->format.stored_bytes, padded_bytes = round_up(map->row_bytes, 4);
    size_t piece_count = map->scale_row_bytes && !files->scales ? 2 * count : count;
    struct piece *pieces = scratch_alloc(io->scratch, piece_count * sizeof *pieces);
    if (!pieces) return fail_memory();
    for (size_t i = 0; i < count; i++) {
        const struct mapped_extent *extent = tensor_map_find(map, rows[i]);
        const struct mapped_range *weights = &extent->ranges[RANGE_WEIGHTS];
        const struct mapped_range *scales = &extent->ranges[RANGE_SCALES];
        uint64_t row = rows[i] - extent->first_row;
        uint64_t scale_offset = row / map->scaling.block_rows * map->scale_row_bytes;
        uint8_t *out = rows_out + i * stored_bytes;
        memset(out + map->row_bytes, 0, padded_bytes - map->row_bytes);
        pieces[i] = (struct piece){weights->file, map->row_bytes,
                                   weights->offset + row * map->row_bytes, out};
        if (files->scales)
            memcpy(out + padded_bytes,
                   files->scales + files->scale_starts[extent - map->extents] + scale_offset,
                   map->scale_row_bytes);
        else if (map->scale_row_bytes)
            pieces[count + i] = (struct piece){scales->file, map->scale_row_bytes,
                                               scales->offset + scale_offset, out + padded_bytes};
    }
    embtier_status status = read_pieces(files, io, pieces, piece_count);
    for (size_t i = 0; status == EMBTIER_OK && encoding_is_float8(map->encoding) && i < count; i++)
        widen_scales(map, rows_out + i * stored_bytes);
    return status;
}
