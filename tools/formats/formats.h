/* The formats that tables are imported from and exported to. */
#ifndef EMBTIER_CLI_FORMATS_FORMATS_H
#define EMBTIER_CLI_FORMATS_FORMATS_H

#include <stdbool.h>

enum format {
    FORMAT_TFRA,
    FORMAT_HUGECTR,
    FORMAT_DYNAMICEMB,
    FORMAT_NPY,
    FORMAT_SAFETENSORS,
    FORMAT_WORD2VEC, /* Text or binary. */
    FORMAT_WORD2VEC_TEXT,
    FORMAT_WORD2VEC_BINARY,
    FORMAT_GLOVE,
    FORMAT_FASTTEXT,
    FORMAT_EMBTIER,
    FORMAT_UNKNOWN
};

/* Names by format, and then NULL. */
extern const char *const format_names[];

static inline bool format_is_folder(enum format format)
{
    return format <= FORMAT_DYNAMICEMB;
}

static inline bool format_is_arrays(enum format format)
{
    return format == FORMAT_NPY || format == FORMAT_SAFETENSORS;
}

static inline bool format_is_words(enum format format)
{
    return format >= FORMAT_WORD2VEC && format <= FORMAT_FASTTEXT;
}

/* The array format that a file's name stands for, or FORMAT_UNKNOWN. */
enum format format_of_name(const char *path);

#endif
