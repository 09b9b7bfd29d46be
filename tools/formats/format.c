/* The list of formats, and the searches through it. */
#include "format.h"

#include <string.h>
#include <strings.h>

/* To add a format, define its struct format in a new file, and name it here. Help and messages
 * list the formats in this order. */
#define EACH_FORMAT(X)                                                                             \
    X(tfra_format)                                                                                 \
    X(hugectr_format)                                                                              \
    X(dynamicemb_format)                                                                           \
    X(npy_format)                                                                                  \
    X(safetensors_format)                                                                          \
    X(parquet_format)                                                                              \
    X(csv_format)                                                                                  \
    X(tsv_format)                                                                                  \
    X(jsonl_format)                                                                                \
    X(word2vec_format)                                                                             \
    X(word2vec_text_format)                                                                        \
    X(word2vec_binary_format)                                                                      \
    X(glove_format)                                                                                \
    X(fasttext_format)                                                                             \
    X(store_format)

#define DECLARE(name) extern const struct format name;
EACH_FORMAT(DECLARE)

#define ADDRESS(name) &(name),
const struct format *const formats[] = {EACH_FORMAT(ADDRESS) NULL};

const struct format store_format = {.name = "embtier",
                                    .traits = FORMAT_STORE | FORMAT_NAMES_TABLE | FORMAT_HOLDS_IDS};

bool format_holds_no_state(const embtier_optimizer *optimizer)
{
    (void)optimizer;
    return false;
}

const char *const *format_names(void)
{
    static const char *names[COUNT_OF(formats)];
    for (size_t i = 0; formats[i]; i++) names[i] = formats[i]->name;
    return names;
}

const char *const *format_import_labels(void)
{
    static const char *labels[COUNT_OF(formats)];
    for (size_t i = 0, count = 0; formats[i]; i++)
        if (formats[i]->open || formats[i]->open_folder)
            labels[count++] = formats[i]->label ? formats[i]->label : formats[i]->name;
    return labels;
}

struct cli_list format_names_with(enum format_trait trait, const char *conjunction)
{
    const char *names[COUNT_OF(formats)] = {0};
    for (size_t i = 0, count = 0; formats[i]; i++)
        if (formats[i]->traits & trait) names[count++] = formats[i]->name;
    return cli_join(names, conjunction);
}

struct cli_list format_folder_systems(void)
{
    const char *systems[COUNT_OF(formats)] = {0};
    for (size_t i = 0, count = 0; formats[i]; i++)
        if (formats[i]->system) systems[count++] = formats[i]->system;
    return cli_join(systems, "or");
}

const struct format *format_named(const char *name)
{
    for (size_t i = 0; formats[i]; i++)
        if (strcmp(formats[i]->name, name) == 0) return formats[i];
    return NULL;
}

static bool has_extension(const struct format *format, const char *path)
{
    size_t length = strlen(path);
    for (const char *at = format->extension; at; at = strchr(at, ' ')) {
        size_t bytes = strcspn(at += *at == ' ', " ");
        if (bytes <= length && strncasecmp(path + length - bytes, at, bytes) == 0) return true;
    }
    return false;
}

const struct format *format_of_extension(const char *path)
{
    for (size_t i = 0; formats[i]; i++)
        if (has_extension(formats[i], path)) return formats[i];
    return NULL;
}

const struct format *format_of_file(const char *path, const char start[FORMAT_MAGIC_BYTES])
{
    for (size_t i = 0; formats[i]; i++)
        if (formats[i]->detect && formats[i]->detect(start)) return formats[i];
    return format_of_extension(path);
}

int format_index(const struct format *format)
{
    int i = 0;
    while (formats[i] != format) i++;
    return i;
}
