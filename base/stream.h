/* A file that is written once and read in order, as checksummed LZ4 frames: a manifest or a delta.
 * A stream owns its descriptor and buffers, and serves one thread.
 *
 * The first failure is sticky: later writes do nothing and later reads return zeros. So a caller
 * checks status only where it loops or allocates, and takes the result from stream_close. */
#ifndef BASE_STREAM_H
#define BASE_STREAM_H

#include "base/file.h"

struct stream {
    embtier_status status;
    struct path path, temporary;
    int fd;
    bool writing;
    bool two_copies;   /* stream_close appends a second copy, starting on a page boundary. */
    bool published;    /* The file has its name, though its directory's sync may have failed. */
    bool media_error;  /* The failure is a read that the disk could not serve. */
    uint32_t version;  /* The format of the file being read. */
    uint32_t checksum; /* The previous frame's checksum, which the next frame's continues. */
    uint64_t offset;
    uint8_t *raw, *packed;
    uint32_t raw_bytes, position;
};

/* Starts a file under a temporary name. stream_close syncs it, renames it to path and syncs the
 * directory, or removes it if anything failed before. */
void stream_create(struct stream *stream, const char *path, const char magic[8]);
void stream_put(struct stream *stream, const void *data, size_t bytes);
void stream_put32(struct stream *stream, uint32_t value);
void stream_put64(struct stream *stream, uint64_t value);
/* Writes a 32-bit count, then that many items. */
void stream_put_array(struct stream *stream, const void *items, size_t count, size_t item_bytes);

/* Opens a file for reading. If it is missing, the status is EMBTIER_NOT_FOUND. */
void stream_open(struct stream *stream, const char *path, const char magic[8]);
void stream_rewind(struct stream *stream, const char magic[8]);
/* Clears any failure so far, and moves to the start of the second copy. */
void stream_seek_copy(struct stream *stream, const char magic[8]);
void stream_get(struct stream *stream, void *data_out, size_t bytes);
uint32_t stream_get32(struct stream *stream);
uint64_t stream_get64(struct stream *stream);
/* Reads what stream_put_array wrote; the caller frees it. The array grows only as its bytes arrive,
 * so a damaged count cannot cause a huge allocation. */
void *stream_get_array(struct stream *stream, size_t limit, size_t item_bytes, size_t *count_out);
/* Checks that the content ends here. stream_expect_end also checks that the file does. */
void stream_expect_last_frame(struct stream *stream);
void stream_expect_end(struct stream *stream);
/* Checks every frame up to the end of the file, and discards their content. */
void stream_skip_to_end(struct stream *stream);

/* Unless holds is true, fails the stream as damaged, with that cause. Returns whether the stream is
 * still good. */
bool stream_require(struct stream *stream, bool holds, const char *cause);
/* Makes status the stream's, unless it has already failed. Returns whether it is still good. */
bool stream_keep(struct stream *stream, embtier_status status);

embtier_status stream_close(struct stream *stream);

#endif
