/* The checksum, the file header and LZ4 compression, over ISA-L and liblz4. */
#include "base/codec.h"

#include <isa-l/crc.h>
#include <lz4.h>
#include <string.h>

uint32_t crc32c(uint32_t previous, const void *data, size_t bytes)
{
    return ~crc32_iscsi((unsigned char *)data, (int)bytes, ~previous);
}

/* ISA-L picks its routine at the first call, by a plain write that threads must not race. */
__attribute__((constructor)) static void pick_crc_routine(void)
{
    crc32c(0, "", 1);
}

struct file_header file_header_make(const char magic[8])
{
    struct file_header header = {.version = FORMAT_VERSION};
    memcpy(header.magic, magic, sizeof header.magic);
    return header;
}

embtier_status file_header_check(const struct file_header *header, const char *path)
{
    if (header->version >= 1 && header->version <= FORMAT_VERSION && header->features == 0)
        return EMBTIER_OK;
    return fail(
        EMBTIER_UNSUPPORTED,
        "'%s' has format %u with features 0x%x, but embtier %s reads formats 1 to %d with none; "
        "upgrade embtier",
        path, header->version, header->features, EMBTIER_VERSION, FORMAT_VERSION);
}

uint32_t pack(const void *raw, uint32_t raw_bytes, void *out)
{
    if (raw_bytes == 0) return 0;
    int bytes = LZ4_compress_default(raw, out, (int)raw_bytes, (int)raw_bytes - 1);
    if (bytes > 0) return (uint32_t)bytes;
    memcpy(out, raw, raw_bytes);
    return raw_bytes;
}

bool unpack(const void *packed, uint32_t packed_bytes, void *raw_out, uint32_t raw_bytes)
{
    if (packed_bytes == raw_bytes) {
        memcpy(raw_out, packed, raw_bytes);
        return true;
    }
    return packed_bytes < raw_bytes && LZ4_decompress_safe(packed, raw_out, (int)packed_bytes,
                                                           (int)raw_bytes) == (int)raw_bytes;
}
