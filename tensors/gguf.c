/* Parses a GGUF file of version 2 or 3: counts, typed metadata, an entry for each tensor, and then
 * the tensors, from the next multiple of the file's alignment. */
#include "internal.h"

#include <inttypes.h>
#include <string.h>

enum { MAX_NAME_BYTES = 255, MAX_DIMENSIONS = 4, MAX_NESTING = 8, DEFAULT_ALIGNMENT = 32 };
enum { TYPE_UINT16 = 2, TYPE_UINT32 = 4, TYPE_STRING = 8, TYPE_ARRAY = 9 };

/* The size of a metadata value, by its type. Strings and arrays state their own. */
static const uint8_t metadata_bytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

/* ggml's tensor types, by number. Only those that a table can have need the size of their block. */
static const struct tensor_type {
    const char *name;
    uint8_t block_weights, block_bytes;
} tensor_types[] = {[0] = {"F32", 1, 4},     [1] = {"F16", 1, 2},      [2] = {"Q4_0", 32, 18},
                    [3] = {"Q4_1", 0, 0},    [6] = {"Q5_0", 0, 0},     [7] = {"Q5_1", 0, 0},
                    [8] = {"Q8_0", 32, 34},  [9] = {"Q8_1", 0, 0},     [10] = {"Q2_K", 0, 0},
                    [11] = {"Q3_K", 0, 0},   [12] = {"Q4_K", 0, 0},    [13] = {"Q5_K", 0, 0},
                    [14] = {"Q6_K", 0, 0},   [15] = {"Q8_K", 0, 0},    [16] = {"IQ2_XXS", 0, 0},
                    [17] = {"IQ2_XS", 0, 0}, [18] = {"IQ3_XXS", 0, 0}, [19] = {"IQ1_S", 0, 0},
                    [20] = {"IQ4_NL", 0, 0}, [21] = {"IQ3_S", 0, 0},   [22] = {"IQ2_S", 0, 0},
                    [23] = {"IQ4_XS", 0, 0}, [24] = {"I8", 0, 0},      [25] = {"I16", 0, 0},
                    [26] = {"I32", 0, 0},    [27] = {"I64", 0, 0},     [28] = {"F64", 0, 0},
                    [29] = {"IQ1_M", 0, 0},  [30] = {"BF16", 1, 2},    [34] = {"TQ1_0", 0, 0},
                    [35] = {"TQ2_0", 0, 0},  [39] = {"MXFP4", 0, 0},   [40] = {"NVFP4", 0, 0},
                    [41] = {"Q1_0", 0, 0}};

struct reader {
    const struct model_file *file;
    uint64_t offset;
    uint64_t alignment, file_count;
    uint64_t data_bytes; /* The end of the last tensor, from the start of the first. */
};

static bool damaged(const struct reader *reader)
{
    return REFUSE(reader->file, FAULT_DAMAGE,
                  "its GGUF header is cut short or damaged near byte %" PRIu64 "; copy it again",
                  reader->offset);
}

static bool take(struct reader *reader, void *data_out, size_t bytes)
{
    if (fread(data_out, 1, bytes, reader->file->stream) != bytes) return damaged(reader);
    reader->offset += bytes;
    return true;
}

static bool skip(struct reader *reader, uint64_t count, size_t item_bytes)
{
    if (reader->offset > reader->file->bytes ||
        count > (reader->file->bytes - reader->offset) / item_bytes)
        return damaged(reader);
    /* A vocabulary has many short strings, and each seek would be a system call. */
    char ignored[256];
    if (count * item_bytes <= sizeof ignored) return take(reader, ignored, count * item_bytes);
    reader->offset += count * item_bytes;
    return fseeko(reader->file->stream, (off_t)reader->offset, SEEK_SET) == 0 || damaged(reader);
}

/* Takes a string, and keeps its first MAX_NAME_BYTES. */
static bool take_name(struct reader *reader, char name_out[MAX_NAME_BYTES + 1])
{
    uint64_t length;
    if (!take(reader, &length, sizeof length)) return false;
    size_t kept = length < MAX_NAME_BYTES ? length : MAX_NAME_BYTES;
    name_out[kept] = '\0';
    /* An empty name is refused, so that a header whose rest is zeros fails at once. */
    return (length > 0 || damaged(reader)) && take(reader, name_out, kept) &&
           skip(reader, length - kept, 1);
}

static bool skip_values(struct reader *reader, uint32_t type, uint64_t count, int nesting)
{
    enum { MAX_ITEMS = 1 << 24 };
    if (type >= sizeof metadata_bytes || nesting > MAX_NESTING) return damaged(reader);
    if (metadata_bytes[type]) return skip(reader, count, metadata_bytes[type]);
    if (count > MAX_ITEMS) return damaged(reader);
    for (uint64_t i = 0; i < count; i++) {
        uint32_t item_type = 0; /* A string is an array of bytes, which is type 0. */
        uint64_t length;
        if ((type == TYPE_ARRAY && !take(reader, &item_type, sizeof item_type)) ||
            !take(reader, &length, sizeof length) ||
            !skip_values(reader, item_type, length, nesting + 1))
            return false;
    }
    return true;
}

static bool take_metadata(struct reader *reader)
{
    char key[MAX_NAME_BYTES + 1];
    uint32_t type;
    if (!take_name(reader, key) || !take(reader, &type, sizeof type)) return false;
    uint64_t *number = strcmp(key, "general.alignment") == 0 ? &reader->alignment
                       : strcmp(key, "split.count") == 0     ? &reader->file_count
                                                             : NULL;
    if (!number) return skip_values(reader, type, 1, 0);
    *number = 0;
    return (type == TYPE_UINT16 || type == TYPE_UINT32 || damaged(reader)) &&
           take(reader, number, metadata_bytes[type]);
}

static bool take_tensor(struct reader *reader)
{
    char name[MAX_NAME_BYTES + 1], unknown[32];
    uint32_t dimensions, number;
    uint64_t sizes[MAX_DIMENSIONS] = {1}, offset;
    if (!take_name(reader, name) || !take(reader, &dimensions, sizeof dimensions) ||
        !(dimensions <= MAX_DIMENSIONS || damaged(reader)) ||
        !take(reader, sizes, dimensions * sizeof *sizes) || !take(reader, &number, sizeof number) ||
        !take(reader, &offset, sizeof offset))
        return false;

    /* GGUF lists the innermost dimension first. */
    struct shape shape = {0, 1, 1};
    for (uint32_t i = dimensions; i > 0; i--)
        if (!shape_add(&shape, sizes[i - 1])) return damaged(reader);
    snprintf(unknown, sizeof unknown, "GGUF type %" PRIu32, number);
    struct tensor_type type = {unknown, 0, 0};
    if (number < sizeof tensor_types / sizeof *tensor_types && tensor_types[number].name)
        type = tensor_types[number];
    if (offset >> 62 || offset % reader->alignment ||
        (type.block_weights && sizes[0] % type.block_weights))
        return damaged(reader);
    uint64_t blocks = type.block_weights ? shape.rows * shape.width / type.block_weights : 0;
    uint64_t end = offset + blocks * type.block_bytes;
    if (end > reader->data_bytes) reader->data_bytes = end;
    return add_tensor(reader->file, name, type.name, shape, offset);
}

bool parse_gguf(const struct model_file *file, uint64_t *file_count_out)
{
    struct reader reader = {.file = file, .alignment = DEFAULT_ALIGNMENT};
    struct {
        uint32_t magic, version;
        uint64_t tensor_count, metadata_count;
    } start;
    if (!take(&reader, &start, sizeof start)) return false;
    if (start.version != 0 && (start.version & 0xFFFF) == 0)
        return REFUSE(file, FAULT_FORMAT,
                      "it is big-endian GGUF; convert it with gguf-convert-endian");
    if (start.version != 2 && start.version != 3)
        return REFUSE(file, FAULT_FORMAT, "it is GGUF version %" PRIu32 "; only 2 and 3 are known",
                      start.version);

    for (uint64_t i = 0; i < start.metadata_count; i++)
        if (!take_metadata(&reader)) return false;
    if (__builtin_popcountll(reader.alignment) != 1) return damaged(&reader);
    struct checkpoint *checkpoint = file->checkpoint;
    size_t first = checkpoint->count;
    for (uint64_t i = 0; i < start.tensor_count; i++)
        if (!take_tensor(&reader)) return false;

    uint64_t data = (reader.offset + reader.alignment - 1) / reader.alignment * reader.alignment;
    for (size_t i = first; i < checkpoint->count; i++) checkpoint->tensors[i].offset += data;
    *file_count_out = reader.file_count;
    /* Padding may follow the last tensor, so a longer file is sound. */
    return start.tensor_count == 0 || data + reader.data_bytes <= file->bytes ||
           check_file_bytes(file, data + reader.data_bytes);
}
