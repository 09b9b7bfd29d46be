/* The encodings that all stored files share: the checksum, the file header and LZ4 compression. */
#ifndef BASE_CODEC_H
#define BASE_CODEC_H

#include "base/error.h"

enum { FORMAT_VERSION = 2 };

/* Standard CRC32C of at most INT_MAX bytes. Pass 0 as previous, or the CRC of the bytes before. */
uint32_t crc32c(uint32_t previous, const void *data, size_t bytes);

/* The first bytes of a manifest, a delta or a footer. */
struct file_header {
    char magic[8];
    uint32_t version;
    uint32_t features; /* Bits that a reader must understand. None is defined. */
};

struct file_header file_header_make(const char magic[8]);

/* Accepts every format up to FORMAT_VERSION. Call it after the checksum has passed, so that damage
 * is not mistaken for a newer format. */
embtier_status file_header_check(const struct file_header *header, const char *path);

/* Writes raw to out as an LZ4 block if that is shorter, and otherwise uncompressed. out has room
 * for raw_bytes. Returns the length written. */
uint32_t pack(const void *raw, uint32_t raw_bytes, void *out);
/* Reverses pack. Returns false if the input does not decode to exactly raw_bytes. */
bool unpack(const void *packed, uint32_t packed_bytes, void *raw_out, uint32_t raw_bytes);

#define fail_damaged(path, cause) fail(EMBTIER_CORRUPT, "'%s' is damaged: %s", path, cause)

#endif
