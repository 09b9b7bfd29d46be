/* A libFuzzer target for the readers of embtier import.
 *
 * An input is a byte of flags and then files, each its name, a newline and its bytes, with NEXT
 * between them. The first is imported into a store in memory. The seeds are written to the corpus
 * directory, which is the last argument. */

#include "tools/formats/arrays/npy.h"
#include "tools/formats/input.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define NEXT "\n#next#"
#define KEYS "\1\0\0\0\0\0\0\0\2\0\0\0\0\0\0\x80"
#define ROWS "abcdefghijklmnop"
#define SHARD(name, shard)                                                                         \
    name "_mht_" shard "_rank0_size1-keys\n" KEYS NEXT name "_mht_" shard                          \
         "_rank0_size1-values\n" ROWS NEXT
#define DESCRIPTION(quote)                                                                         \
    "{" quote "dim" quote ":2," quote "dtype" quote ":" quote "float16" quote "," quote            \
    "admit_after" quote ":1," quote "step" quote ":3," quote "max_batch" quote ":0," quote         \
    "seed" quote ":" quote "1" quote "," quote "optimizer" quote ":{" quote "kind" quote ":" quote \
    "adagrad" quote "}," quote "initializer" quote ":null}"

static FILE *seed;

#define PUT(text) fwrite(text, 1, sizeof(text) - 1, seed)

static void begin_seed(const char *corpus, int flags, const char *file)
{
    static int number;
    char path[4096];
    snprintf(path, sizeof path, "%s/seed-%d", corpus, number++);
    if (seed) fclose(seed);
    if (!(seed = fopen(path, "wb"))) abort();
    fprintf(seed, "%c%s", flags, file);
}

static void put_npy(const char *descr, struct shape shape, bool is_fortran)
{
    char header[NPY_MAX_HEADER_BYTES];
    size_t bytes = npy_make_header(header, descr, shape);
    if (is_fortran) memcpy(memmem(header, bytes, "False", 5), (char[]){'T', 'r', 'u', 'e', ' '}, 5);
    fwrite(header, 1, bytes, seed);
}

static void put_safetensors(const char *header)
{
    fwrite(&(uint64_t){strlen(header)}, 8, 1, seed);
    fputs(header, seed);
}

static void write_seeds(const char *corpus)
{
    begin_seed(corpus, 0, "v\nthe 0.418 -1e-3\r\n. . . nan 2\n\nthe\t3 4");
    begin_seed(corpus, 4, "v\n2 2\n1 0.5 1 \n-7 2 3\n");
    begin_seed(corpus, 0, "v.csv\nTitle\n,id,e0,e1\n0,7,0.5,1\n1,\"a\"\"\nb\",2,3e-01\n");
    begin_seed(corpus, 0, "v\nsku;v\n1.0;\"array([1, 2], dtype=f)\"\n2.0;[3 4]\n");
    begin_seed(corpus, 0,
               "v\n{\"id\":\"\\u00e9\",\"f\":{\"v\":[1,NaN]}}\n{\"f\":{\"v\":[3,4]},\"id\":7}");
    begin_seed(corpus, 1, "v.tsv\n0.5\t1\n2.5\t3\n" NEXT "meta.tsv\nword\tn\na\t9\nb\t4\n");
    begin_seed(corpus, 1, "1.csv\n1,2\n" NEXT "2.csv\n" NEXT "3.csv\nb,3\n");
    begin_seed(corpus, 0, "v\n2 1\n");
    PUT("a \0\0\x80?\nb \0\0\0@");

    begin_seed(corpus, 0, "m.npy\n");
    put_npy("'>f4'", (struct shape){2, 2, 2}, true);
    PUT(ROWS NEXT "words\na\nb\n");
    begin_seed(corpus, 0, "m.npy\n");
    put_npy("[('keys', '<i4'), ('rows', '<f2', (2,)), ('slots', '<f4', (2,)), ('counts', '<u8')]",
            (struct shape){1, 2, 1}, false);
    PUT(ROWS ROWS ROWS);
    char descr[16];
    snprintf(descr, sizeof descr, "'|S%zu'", strlen(DESCRIPTION("\"")));
    put_npy(descr, (struct shape){0}, false);
    PUT(DESCRIPTION("\""));
    begin_seed(corpus, 0, "m.npz\n");
    PUT("PK\3\4\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\5\0\0\0a.npy");
    put_npy("'<f8'", (struct shape){2, 1, 2}, false);
    PUT(ROWS "PK\1\2");

    begin_seed(corpus, 0, "m\n");
    put_safetensors("{\"__metadata__\":{\"embtier\":\"" DESCRIPTION(
        "\\\"") "\"},"
                "\"keys\":{\"dtype\":\"I64\",\"shape\":[2],\"data_offsets\":[0,16]},"
                "\"rows\":{\"dtype\":\"U8\",\"shape\":[2,2],\"data_offsets\":[32,36]},"
                "\"scale\":{\"dtype\":\"F32\",\"shape\":[2],\"data_offsets\":[16,24]},"
                "\"bias\":{\"dtype\":\"F32\",\"shape\":[2],\"data_offsets\":[24,32]}}");
    PUT(KEYS ROWS "abcd");
    begin_seed(corpus, 0, "m\n");
    put_safetensors("{\"wte.weight\":{\"dtype\":\"BF16\",\"shape\":[2,2],\"data_offsets\":[0,8]},"
                    "\"b\":{\"dtype\":\"F16\",\"shape\":[4,1],\"data_offsets\":[8,16]}}");
    PUT(ROWS);

    begin_seed(corpus, 0, "key\n");
    PUT(KEYS NEXT "emb_vector\n" ROWS);
    begin_seed(corpus, 0, "");
    PUT(SHARD("t", "1of2") SHARD("t", "2of2") SHARD("t_rms", "1of1") SHARD("t_a_momentum", "1of1"));
    begin_seed(corpus, 0, "t_emb_keys.rank_0.world_size_1\n");
    PUT(KEYS NEXT "t_emb_values.rank_0.world_size_1\n" ROWS NEXT
                  "t_emb_opt_values.rank_0.world_size_1\n" ROWS ROWS NEXT
                  "t_opt_args.json\n{\"opt_type\":\"adam\",\"iters\":2,\"embedding_dim\":2,"
                  "\"embedding_dtype\":\"float32\"}");
    fclose(seed);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    const char *corpus = (*argv)[*argc - 1];
    struct stat status;
    if (*argc > 1 && *corpus != '-') mkdir(corpus, 0777);
    if (*argc > 1 && stat(corpus, &status) == 0 && S_ISDIR(status.st_mode)) write_seeds(corpus);
    return 0;
}

/* Writes the input's files into folder. first_out receives the path of the first file. */
static void write_files(const char *folder, const char *data, const char *end, char *first_out,
                        size_t capacity)
{
    for (int count = 0; data < end && count < 16; count++) {
        const char *stop = memmem(data, (size_t)(end - data), NEXT, strlen(NEXT));
        if (!stop) stop = end;
        const char *newline = memchr(data, '\n', (size_t)(stop - data));
        if (!newline || newline - data > 255 || memchr(data, '/', (size_t)(newline - data))) return;
        char path[4096];
        snprintf(path, sizeof path, "%s/%.*s", folder, (int)(newline - data), data);
        FILE *file = fopen(path, "wb");
        if (!file) return;
        fwrite(newline + 1, 1, (size_t)(stop - newline - 1), file);
        fclose(file);
        if (count == 0) snprintf(first_out, capacity, "%s", path);
        data = stop == end ? end : stop + strlen(NEXT);
    }
}

static void load(struct input *input, const char *path, bool merges)
{
    embtier_store_options options;
    embtier_store_options_init(&options, sizeof options);
    options.path = path;
    options.dram_bytes = 4 * EMBTIER_MIN_DRAM_BYTES;
    options.threads = 1;
    options.background = false;
    embtier_store *store;
    embtier_table *table;
    embtier_table_options table_options = description_options(&input->description);
    if (embtier_open(&options, &store) != EMBTIER_OK) abort();
    struct load_result loaded;
    uint64_t keys;
    if (embtier_table_create(store, "t", &table_options, &table) == EMBTIER_OK &&
        (merges ? input_merge(input, store, table, &loaded, &keys)
                : input_load(input, store, &table, &loaded)) &&
        loaded.rows_read < input->parts.rows + input->word_count)
        abort();
    embtier_abandon(store);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    char folder[2048], first[4096] = "", words[4096], store[4096];
    const char *scratch = cli_scratch_named(".", "fuzz");
    if (!scratch) abort();
    if (bytes == 0) return 0;
    snprintf(folder, sizeof folder, "%s/files", scratch);
    snprintf(words, sizeof words, "%s/words", folder);
    snprintf(store, sizeof store, "%s/store", scratch);
    mkdir(folder, 0777);
    write_files(folder, (const char *)data + 1, (const char *)data + bytes, first, sizeof first);

    uint8_t flags = data[0];
    const char *paths[] = {flags & 1 ? folder : first, NULL};
    struct input_request request = {.paths = paths,
                                    .table = "t",
                                    .dim = flags & 2 ? 2 : 0,
                                    .has_integer_words = flags & 4,
                                    .words = flags & 8 ? words : NULL,
                                    .optimizer = flags & 16 ? "sgd,momentum=0.5" : NULL,
                                    .key_type = flags & 32 ? VALUE_INT32 : VALUE_OTHER,
                                    .value_type = flags & 64 ? VALUE_FLOAT16 : VALUE_OTHER};
    struct input input;
    if (input_open(&input, &request)) load(&input, store, flags & 128);
    input_close(&input);
    cli_remove_tree(folder);
    cli_remove_tree(store);
    return 0;
}
