/* The tensors of safetensors files. A function that returns false has printed the reason. */
#ifndef EMBTIER_FORMATS_SAFETENSORS_H
#define EMBTIER_FORMATS_SAFETENSORS_H

#include "input.h"

struct safetensors {
    struct arrays tensors;
    const char *description; /* The JSON that an export left in the metadata, or NULL. */
};

/* Reads one file's header. */
bool safetensors_list(struct input *input, const char *path, struct safetensors *file_out);

/* Opens one file, or a model whose tensors are spread over several. */
bool safetensors_open(struct input *input);

#endif
