/* What all stored files share: the checksum, the version stamp and LZ4 packing. */
#ifndef BASE_CODEC_H
#define BASE_CODEC_H

#include "base/error.h"

enum { FORMAT_VERSION = 2 };

/* Standard CRC32C of at most INT_MAX bytes. Pass 0 as previous, or the CRC of the bytes before. */
uint32_t crc32c(uint32_t previous, const void *data, size_t bytes);

/* The first bytes of a manifest, a delta or a footer. */
struct stamp {
    char magic[8];
    uint32_t version;
    uint32_t features; /* Bits that a reader must understand. None is defined. */
};

struct stamp stamp_make(const char magic[8]);

/* Accepts every format up to FORMAT_VERSION. Call it once the checksum holds, so that damage is not
 * taken for a newer format. */
embtier_status stamp_check(const struct stamp *stamp, const char *path);

/* Write raw to out, which has room for raw_bytes, as an LZ4 block if that is shorter, else as it
 * is. Gives the length. */
uint32_t pack(const void *raw, uint32_t raw_bytes, void *out);
bool unpack(const void *packed, uint32_t packed_bytes, void *raw_out, uint32_t raw_bytes);

#define fail_damaged(path, cause) fail(EMBTIER_CORRUPT, "'%s' is damaged: %s", path, cause)

#endif
