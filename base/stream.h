/* A file written once, in order, as checksummed LZ4 frames: a manifest or a delta.
 *
 * The first failure sticks: later writes do nothing and later reads give zeros. So a caller checks
 * status only where it loops or allocates, and takes the result from stream_close. */
#ifndef BASE_STREAM_H
#define BASE_STREAM_H

#include "base/file.h"

struct stream {
    embtier_status status;
    struct path path, temporary;
    int fd;
    bool writing;
    bool published;    /* The file has its name, though its directory's sync may have failed. */
    bool media_error;  /* The failure is a read that the disk could not serve. */
    uint32_t version;  /* The format of the file being read. */
    uint32_t checksum; /* Of the frame before, which the next one's continues. */
    uint64_t offset;
    uint8_t *raw, *packed;
    uint32_t raw_bytes, position;
};

/* Start a file under a temporary name. stream_close syncs it, renames it to path and syncs the
 * directory, or removes it if anything failed before. */
void stream_create(struct stream *stream, const char *path, const char magic[8]);
void stream_put(struct stream *stream, const void *data, size_t bytes);
void stream_put32(struct stream *stream, uint32_t value);
void stream_put64(struct stream *stream, uint64_t value);
/* A 32-bit count, then that many items. */
void stream_put_array(struct stream *stream, const void *items, size_t count, size_t item_bytes);

/* End the file's first copy and start a second, on a page of its own. Put the same content again.
 */
void stream_start_copy(struct stream *stream, const char magic[8]);

/* A missing file is EMBTIER_NOT_FOUND. */
void stream_open(struct stream *stream, const char *path, const char magic[8]);
void stream_rewind(struct stream *stream, const char magic[8]);
/* Forget any failure so far, and read from the start of the second copy. */
void stream_seek_copy(struct stream *stream, const char magic[8]);
void stream_get(struct stream *stream, void *data_out, size_t bytes);
uint32_t stream_get32(struct stream *stream);
uint64_t stream_get64(struct stream *stream);
/* The array is malloc's, and grows only as its bytes arrive, whatever the count claims. */
void *stream_get_array(struct stream *stream, size_t limit, size_t item_bytes, size_t *count_out);
/* Check that the content ends here. stream_expect_end checks that the file does too. */
void stream_expect_last_frame(struct stream *stream);
void stream_expect_end(struct stream *stream);
/* Check all frames up to the end of the file, without taking their content. */
void stream_skip_to_end(struct stream *stream);

/* Call the file damaged, for that cause, unless holds. Gives whether the stream is still good. */
bool stream_require(struct stream *stream, bool holds, const char *cause);
/* Adopt a failure from elsewhere. Gives whether the stream is still good. */
bool stream_keep(struct stream *stream, embtier_status status);

embtier_status stream_close(struct stream *stream);

#endif
