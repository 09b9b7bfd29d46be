/* Walks a zip archive from its start. An array and a deflate stream both tell where they end, so
 * the archive's central directory is not needed. */
#include "npz.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

struct __attribute__((packed)) member_header {
    char magic[4];
    uint16_t version, flags, method, time, date;
    uint32_t checksum, packed_bytes, bytes;
    uint16_t name_bytes, extra_bytes;
};

/* An archive that was written to a pipe has each member's checksum and sizes after its data. */
enum { IS_ENCRYPTED = 1, HAS_TRAILER = 8, TRAILER_BYTES = 16, WIDE_TRAILER_BYTES = 24 };
enum { STORED = 0, CHUNK_BYTES = 1 << 18 };

bool place_read(const struct place *place, void *bytes_out, size_t byte_count)
{
    struct column bytes =
        column_packed(place->path, VALUE_UINT8, place->offset, (struct shape){1, byte_count, 1});
    bytes.descriptor = place->descriptor;
    return column_read(&bytes, 0, byte_count, (struct matrix){bytes_out, VALUE_UINT8, 1});
}

static bool refuse_damage(const struct place *archive)
{
    return REFUSE("%s: the archive is cut short or damaged; copy it again", archive->path);
}

/* The unpacked arrays are as large as the table, so they go on the store's file system. */
static bool create_unpacked(struct input *input)
{
    char *folder = input_text(input, "%s", input->request->store ? input->request->store : ".");
    while (strcmp(folder, ".") != 0 && file_is_absent(folder)) folder = dirname(folder);
    char *path = input_text(input, "%s/embtier-partial-XXXXXX", folder);
    int file = mkostemp(path, O_CLOEXEC);
    if (file < 0) return REFUSE("cannot write in '%s': %s", folder, strerror(errno));
    unlink(path);
    input->unpacked = fdopen(file, "w");
    return input->unpacked || (close(file), REFUSE("out of memory"));
}

/* Appends the deflate stream at archive's offset to a file, and moves the offset past it. */
static bool inflate_into(FILE *to, struct place *archive, z_stream *stream, uint32_t *checksum)
{
    static unsigned char packed[CHUNK_BYTES], bytes[CHUNK_BYTES];
    for (int status = Z_OK; status != Z_STREAM_END;) {
        if (stream->avail_in == 0) {
            uint64_t left = archive->file_bytes - archive->offset;
            stream->next_in = packed;
            stream->avail_in = left < sizeof packed ? (uInt)left : sizeof packed;
            if (!place_read(archive, packed, stream->avail_in)) return false;
            archive->offset += stream->avail_in;
        }
        stream->next_out = bytes;
        stream->avail_out = sizeof bytes;
        status = inflate(stream, Z_NO_FLUSH);
        if (status != Z_OK && status != Z_STREAM_END) return refuse_damage(archive);
        uInt count = sizeof bytes - stream->avail_out;
        *checksum = (uint32_t)crc32(*checksum, bytes, count);
        if (fwrite(bytes, 1, count, to) < count || fflush(to) != 0)
            return REFUSE("%s: cannot unpack it beside the store: %s", archive->path,
                          strerror(errno));
        cli_progress("Unpacking", archive->offset, archive->file_bytes);
    }
    archive->offset -= stream->avail_in;
    return true;
}

static bool unpack(struct input *input, struct place *archive, struct place *member_out,
                   uint32_t *checksum_out)
{
    z_stream stream = {0};
    if (!input->unpacked && !create_unpacked(input)) return false;
    if (inflateInit2(&stream, -MAX_WBITS) != Z_OK) return REFUSE("out of memory");
    member_out->descriptor = fileno(input->unpacked);
    member_out->offset = (uint64_t)ftello(input->unpacked);
    bool ok = inflate_into(input->unpacked, archive, &stream, checksum_out);
    member_out->file_bytes = member_out->offset + stream.total_out;
    inflateEnd(&stream);
    return ok;
}

/* The trailer's sizes have 4 bytes or 8. Whatever follows it begins with "PK". */
static bool skip_trailer(struct place *archive, struct member_header *header)
{
    char trailer[WIDE_TRAILER_BYTES];
    if (!place_read(archive, trailer, sizeof trailer)) return false;
    memcpy(&header->checksum, trailer + 4, sizeof header->checksum);
    const char *next = trailer + TRAILER_BYTES;
    bool is_narrow = memcmp(next, "PK\3\4", 4) == 0 || memcmp(next, "PK\1\2", 4) == 0;
    archive->offset += is_narrow ? TRAILER_BYTES : WIDE_TRAILER_BYTES;
    return true;
}

/* Reads the name that follows a member's header, and moves on to the member's data. */
static char *take_name(struct input *input, struct place *archive,
                       const struct member_header *header)
{
    size_t bytes = header->name_bytes;
    char *name = input_allocate(input, bytes + 1, 1);
    archive->offset += sizeof *header;
    if (!place_read(archive, name, bytes)) return NULL;
    archive->offset += bytes + header->extra_bytes;
    if (archive->offset > archive->file_bytes && !refuse_damage(archive)) return NULL;
    if (bytes <= 4 || strcmp(name + bytes - 4, ".npy") != 0) {
        cli_fail("%s: it is a zip archive, and no .npz; unpack it, or if it is from torch.save, "
                 "save the tensors as safetensors",
                 archive->path);
        return NULL;
    }
    name[bytes - 4] = '\0';
    return name;
}

bool npz_walk(struct input *input, struct place archive,
              bool (*take)(void *context, const char *name, struct place *member), void *context)
{
    for (;;) {
        struct member_header header;
        if (!place_read(&archive, &header, sizeof header.magic)) return false;
        if (memcmp(header.magic, "PK\1\2", 4) == 0) return true;
        if (memcmp(header.magic, "PK\3\4", 4) != 0) return refuse_damage(&archive);
        const char *name = place_read(&archive, &header, sizeof header)
                               ? take_name(input, &archive, &header)
                               : NULL;
        if (!name) return false;
        bool is_stored = header.method == STORED;
        if (header.flags & IS_ENCRYPTED || !(is_stored || header.method == Z_DEFLATED))
            return REFUSE("%s: it is encrypted, or not compressed as NumPy does it; unzip it",
                          archive.path);

        struct place member = archive;
        uint32_t checksum = 0;
        if (!(is_stored ? take(context, name, &archive)
                        : unpack(input, &archive, &member, &checksum)) ||
            (header.flags & HAS_TRAILER && !skip_trailer(&archive, &header)))
            return false;
        if (!is_stored && checksum != header.checksum) return refuse_damage(&archive);
        if (!is_stored && !take(context, name, &member)) return false;
    }
}
