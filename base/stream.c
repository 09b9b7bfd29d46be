/* A file written once, in order, as checksummed LZ4 frames: a manifest or a delta. */
#include "base/stream.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/bits.h"
#include "base/codec.h"

#define FRAME_BYTES (256 * KIB)
#define COPY_ALIGNMENT (4 * KIB)

struct stream_head {
    struct file_header header;
    uint32_t checksum;
};

/* A frame of no bytes ends the file. */
struct frame_head {
    uint32_t checksum; /* Covers the rest of the frame. */
    uint32_t raw_bytes, packed_bytes;
};

bool stream_keep(struct stream *stream, embtier_status status)
{
    if (stream->status == EMBTIER_OK) stream->status = status;
    return stream->status == EMBTIER_OK;
}

bool stream_require(struct stream *stream, bool holds, const char *cause)
{
    if (!holds && stream->status == EMBTIER_OK)
        stream->status = fail_damaged(stream->path.text, cause);
    return stream->status == EMBTIER_OK;
}

static bool start(struct stream *stream, const char *path)
{
    *stream = (struct stream){.path = path_format("%s", path), .fd = -1};
    stream->raw = malloc(2 * FRAME_BYTES + sizeof(struct frame_head));
    if (!stream->raw) return stream_keep(stream, fail_memory());
    stream->packed = stream->raw + FRAME_BYTES;
    return true;
}

static uint32_t frame_checksum(const struct stream *stream, const struct frame_head *head)
{
    uint32_t checksum = crc32c(stream->checksum, &head->raw_bytes, 2 * sizeof(uint32_t));
    return crc32c(checksum, stream->packed + sizeof *head, head->packed_bytes);
}

static void write_bytes(struct stream *stream, const void *data, size_t bytes)
{
    int64_t result = file_write(stream->fd, data, bytes, stream->offset);
    if (result < 0) stream->status = fail_io(result, "write", stream->temporary.text);
    stream->offset += bytes;
}

static void write_frame(struct stream *stream)
{
    if (stream->status != EMBTIER_OK) return;
    struct frame_head head = {.raw_bytes = stream->position};
    head.packed_bytes = pack(stream->raw, head.raw_bytes, stream->packed + sizeof head);
    head.checksum = stream->checksum = frame_checksum(stream, &head);
    memcpy(stream->packed, &head, sizeof head);
    write_bytes(stream, stream->packed, sizeof head + head.packed_bytes);
    stream->position = 0;
}

void stream_create(struct stream *stream, const char *path, const char magic[8])
{
    if (!start(stream, path)) return;
    stream->temporary =
        path_format("%s/%016" PRIx64 ".partial", path_parent(path).text, fs->random());
    stream->fd = fs->open(stream->temporary.text, O_RDWR | O_CREAT | O_EXCL);
    if (stream->fd < 0) {
        stream->status = fail_io(stream->fd, "create", path);
        return;
    }
    stream->writing = true;
    struct stream_head head = {.header = file_header_make(magic)};
    head.checksum = stream->checksum = crc32c(0, &head.header, sizeof head.header);
    write_bytes(stream, &head, sizeof head);
}

void stream_put(struct stream *stream, const void *data, size_t bytes)
{
    for (size_t done = 0; done < bytes && stream->status == EMBTIER_OK;) {
        size_t piece = min_u64(bytes - done, FRAME_BYTES - stream->position);
        memcpy(stream->raw + stream->position, (const uint8_t *)data + done, piece);
        stream->position += (uint32_t)piece;
        done += piece;
        if (stream->position == FRAME_BYTES) write_frame(stream);
    }
}

void stream_put32(struct stream *stream, uint32_t value)
{
    stream_put(stream, &value, sizeof value);
}

void stream_put64(struct stream *stream, uint64_t value)
{
    stream_put(stream, &value, sizeof value);
}

void stream_put_array(struct stream *stream, const void *items, size_t count, size_t item_bytes)
{
    stream_put32(stream, (uint32_t)count);
    stream_put(stream, items, count * item_bytes);
}

static void write_second_copy(struct stream *stream)
{
    uint64_t end = stream->offset;
    stream->offset = round_up(end, COPY_ALIGNMENT);
    for (uint64_t done = 0; done < end && stream->status == EMBTIER_OK; done += FRAME_BYTES) {
        size_t bytes = min_u64(end - done, FRAME_BYTES);
        int64_t result = file_read(stream->fd, stream->raw, bytes, done);
        if (result == (int64_t)bytes)
            write_bytes(stream, stream->raw, bytes);
        else
            stream->status = fail_io(result < 0 ? result : -EIO, "read", stream->temporary.text);
    }
}

/* Ends and syncs the temporary file, renames it to its path, and syncs the directory. */
static void publish(struct stream *stream)
{
    if (stream->position > 0) write_frame(stream);
    write_frame(stream);
    if (stream->two_copies) write_second_copy(stream);
    if (stream->status == EMBTIER_OK)
        stream->status = file_sync(stream->fd, stream->temporary.text);
    /* Closed first, so that a stream never needs two descriptors at once. */
    fs->close(stream->fd);
    stream->fd = -1;
    if (stream->status == EMBTIER_OK)
        stream->status =
            file_publish(stream->temporary.text, stream->path.text, &stream->published);
    if (!stream->published) fs->remove(stream->temporary.text);
}

/* Returns the bytes read, which are fewer only at the end of the file or after a failure. */
static size_t read_some(struct stream *stream, void *data_out, size_t bytes)
{
    if (stream->status != EMBTIER_OK) return 0;
    int64_t result = file_read(stream->fd, data_out, bytes, stream->offset);
    if (result >= 0) {
        stream->offset += (size_t)result;
        return (size_t)result;
    }
    stream->media_error = is_media_error(result);
    stream->status = fail_io(result, "read", stream->path.text);
    return 0;
}

static bool read_bytes(struct stream *stream, void *data_out, size_t bytes)
{
    return stream_require(stream, read_some(stream, data_out, bytes) == bytes, "it is cut short");
}

static bool read_frame(struct stream *stream)
{
    struct frame_head head = {0};
    if (!read_bytes(stream, &head, sizeof head)) return false;
    uint8_t *packed = stream->packed + sizeof head;
    bool sized = head.raw_bytes <= FRAME_BYTES && head.packed_bytes <= head.raw_bytes;
    if (!stream_require(stream, sized, "a frame has a bad length") ||
        !read_bytes(stream, packed, head.packed_bytes) ||
        !stream_require(stream, head.checksum == frame_checksum(stream, &head),
                        "a frame fails its checksum"))
        return false;
    stream->checksum = head.checksum;
    stream->raw_bytes = head.raw_bytes;
    stream->position = 0;
    return stream_require(stream, unpack(packed, head.packed_bytes, stream->raw, head.raw_bytes),
                          "a frame does not decompress");
}

static void read_head(struct stream *stream, const char magic[8], uint64_t offset)
{
    struct stream_head head = {0};
    stream->offset = offset;
    stream->raw_bytes = stream->position = 0;
    if (!read_bytes(stream, &head, sizeof head)) return;
    stream->checksum = crc32c(0, &head.header, sizeof head.header);
    if (stream_require(stream, memcmp(head.header.magic, magic, sizeof head.header.magic) == 0,
                       "it is another kind of file, or its first bytes are lost") &&
        stream_require(stream, head.checksum == stream->checksum, "its header fails its checksum"))
        stream->status = file_header_check(&head.header, stream->path.text);
    stream->version = head.header.version;
}

void stream_rewind(struct stream *stream, const char magic[8])
{
    read_head(stream, magic, 0);
}

/* The two copies are equally long, so the second starts at the first page boundary at or after the
 * middle. */
void stream_seek_copy(struct stream *stream, const char magic[8])
{
    int64_t bytes = fs->size(stream->fd);
    stream->media_error = false;
    stream->status = bytes < 0 ? fail_io(bytes, "measure", stream->path.text) : EMBTIER_OK;
    read_head(stream, magic, round_up((uint64_t)bytes / 2, COPY_ALIGNMENT));
}

void stream_open(struct stream *stream, const char *path, const char magic[8])
{
    if (!start(stream, path)) return;
    stream->fd = fs->open(path, O_RDONLY);
    if (stream->fd < 0) stream->status = fail_io(stream->fd, "open", path);
    if (stream->fd == -ENOENT) stream->status = EMBTIER_NOT_FOUND;
    stream_rewind(stream, magic);
}

void stream_get(struct stream *stream, void *data_out, size_t bytes)
{
    for (size_t done = 0; done < bytes && stream->status == EMBTIER_OK;) {
        if (stream->position == stream->raw_bytes &&
            !(read_frame(stream) && stream_require(stream, stream->raw_bytes > 0, "it ends early")))
            break;
        size_t piece = min_u64(bytes - done, stream->raw_bytes - stream->position);
        memcpy((uint8_t *)data_out + done, stream->raw + stream->position, piece);
        stream->position += (uint32_t)piece;
        done += piece;
    }
    if (stream->status != EMBTIER_OK && bytes > 0) memset(data_out, 0, bytes);
}

uint32_t stream_get32(struct stream *stream)
{
    uint32_t value = 0;
    stream_get(stream, &value, sizeof value);
    return value;
}

uint64_t stream_get64(struct stream *stream)
{
    uint64_t value = 0;
    stream_get(stream, &value, sizeof value);
    return value;
}

void *stream_get_array(struct stream *stream, size_t limit, size_t item_bytes, size_t *count_out)
{
    size_t count = stream_get32(stream), bytes = count * item_bytes;
    stream_require(stream, count <= limit, "a count is out of range");
    uint8_t *items = NULL;
    for (size_t done = 0; done < bytes && stream->status == EMBTIER_OK;) {
        size_t piece = min_u64(bytes - done, max_u64(done, FRAME_BYTES));
        uint8_t *grown = realloc(items, done + piece);
        if (!grown) {
            stream->status = fail_memory();
            break;
        }
        items = grown;
        stream_get(stream, items + done, piece);
        done += piece;
    }
    *count_out = stream->status == EMBTIER_OK ? count : 0;
    return items;
}

static const char PAST_END[] = "it goes on past its end";

void stream_expect_last_frame(struct stream *stream)
{
    if (stream_require(stream, stream->position == stream->raw_bytes, PAST_END) &&
        read_frame(stream))
        stream_require(stream, stream->raw_bytes == 0, PAST_END);
}

static void expect_no_byte(struct stream *stream)
{
    stream_require(stream, read_some(stream, &(uint8_t){0}, 1) == 0, PAST_END);
}

void stream_expect_end(struct stream *stream)
{
    stream_expect_last_frame(stream);
    expect_no_byte(stream);
}

void stream_skip_to_end(struct stream *stream)
{
    while (read_frame(stream) && stream->raw_bytes > 0) continue;
    expect_no_byte(stream);
}

embtier_status stream_close(struct stream *stream)
{
    if (stream->writing) publish(stream);
    if (stream->fd >= 0) fs->close(stream->fd);
    free(stream->raw);
    return stream->status;
}
