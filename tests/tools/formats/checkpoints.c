/* A libFuzzer target for the headers that embtier_attach reads, and for the choice of a table in
 * them. It checks that every byte of a table that is found lies within the file.
 *
 * An input is a byte that picks the tensor's name, and then a file. The seeds are written to the
 * corpus directory, which is the last argument. */
#include "engine/attach/attach.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define U32(low) low "\0\0\0"
#define U64(low) low "\0\0\0\0\0\0\0"
#define GGUF_TENSOR(name, type, offset)                                                            \
    U64("\x09") name U32("\2") U64("\x20") U64("\2") U32(type) U64(offset)
#define ENTRY(name, type, shape, offsets)                                                          \
    "\"" name "\":{\"dtype\":\"" type "\",\"shape\":" shape ",\"data_offsets\":" offsets "}"

/* clang-format off */
static const char gguf[] =
    "GGUF" U32("\3") U64("\3") U64("\4")
    U64("\x11") "general.alignment" U32("\4") U32("\x10")
    U64("\x0b") "split.count" U32("\2") "\1\0"
    U64("\1") "s" U32("\x09") U32("\x08") U64("\2") U64("\1") "x" U64("\0")
    U64("\1") "n" U32("\x09") U32("\x09") U64("\1") U32("\6") U64("\1") "1234"
    GGUF_TENSOR("e.shard_0", "\x08", "\0")
    GGUF_TENSOR("e.shard_1", "\x08", "\x50")
    GGUF_TENSOR("qq.weight", "\2", "\xa0");
static const char safetensors[] = "{"
    ENTRY("e.shard_0.weight", "F8_E4M3", "[4,8]", "[0,32]") ","
    ENTRY("e.shard_1.weight", "F8_E4M3", "[2,8]", "[32,48]") ","
    ENTRY("e.weight_scale", "U8", "[3,2]", "[48,54]") "}";
/* clang-format on */
static const char npy[] =
    "\x93NUMPY\1\0\x36\0{'descr':'<f2','fortran_order':False,'shape':(3, 4)} \n";

static const char *const names[] = {NULL, "e", "qq", "e.shard_*"};
static size_t tables_found;

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);

static void write_seed(const char *corpus, int number, const char *header, size_t header_bytes,
                       size_t data_bytes)
{
    char path[4096];
    snprintf(path, sizeof path, "%s/seed-%d", corpus, number);
    FILE *file = fopen(path, "w+b");
    if (!file) abort();
    fputc(number, file);
    if (header == safetensors) fwrite(&(uint64_t){header_bytes}, sizeof(uint64_t), 1, file);
    fwrite(header, 1, header_bytes, file);
    while (data_bytes-- > 0) fputc(1, file);
    /* A seed that is refused would leave most of the code unreached. */
    uint8_t seed[1024];
    size_t found_before = tables_found;
    rewind(file);
    LLVMFuzzerTestOneInput(seed, fread(seed, 1, sizeof seed, file));
    if (tables_found == found_before) fputs(embtier_last_error(), stderr), abort();
    fclose(file);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    const char *corpus = (*argv)[*argc - 1];
    struct stat status;
    if (*argc > 1 && *corpus != '-') mkdir(corpus, 0777);
    if (*argc < 2 || stat(corpus, &status) != 0 || !S_ISDIR(status.st_mode)) return 0;
    write_seed(corpus, 0, safetensors, sizeof safetensors - 1, 54);
    write_seed(corpus, 1, gguf, sizeof gguf - 1, 212);
    write_seed(corpus, 2, gguf, sizeof gguf - 1, 212);
    write_seed(corpus, 3, gguf, sizeof gguf - 1, 212);
    write_seed(corpus, 4, npy, sizeof npy - 1, 24);
    return 0;
}

static void check_within(const struct attachment *table, uint64_t file_bytes)
{
    static const uint64_t bytes_of_32_weights[] = {0, 128, 64, 64, 32, 32, 34, 18};
    static const uint64_t scale_bytes[] = {0, 4, 2, 2, 1};
    const struct scaling *scaling = &table->scaling;
    tables_found++;
    for (size_t i = 0; i < table->extent_count; i++) {
        const struct tensor_extent *extent = &table->extents[i];
        uint64_t bytes = extent->rows * table->dim * bytes_of_32_weights[table->encoding] / 32;
        if (extent->weights.offset + bytes > file_bytes) abort();
        if (scaling->type == SCALE_NONE) continue;
        uint64_t scales = ((extent->rows - 1) / scaling->block_rows + 1) *
                          ((table->dim - 1) / scaling->block_columns + 1);
        if (extent->scales.offset + scales * scale_bytes[scaling->type] > file_bytes) abort();
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    if (bytes == 0) return 0;
    int fd = memfd_create("checkpoint", 0);
    if (fd < 0 || write(fd, data + 1, bytes - 1) != (ssize_t)bytes - 1) abort();
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    struct found_table table;
    if (find_table(path, &(embtier_attach_options){.tensor = names[data[0] % 4]}, &table) ==
        EMBTIER_OK)
        check_within(&table.attachment, bytes - 1);
    found_table_free(&table);
    close(fd);
    return 0;
}
