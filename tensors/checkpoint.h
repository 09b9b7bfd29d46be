/* A checkpoint is the list of tensors in a model's files, read from their headers alone. The files
 * are safetensors, GGUF or .npy. A function that returns false has set the checkpoint's message. */
#ifndef TENSORS_CHECKPOINT_H
#define TENSORS_CHECKPOINT_H

#include "value.h"

struct tensor {
    const char *name; /* Empty for the array of an .npy file. */
    const char *path;
    /* As safetensors or GGUF names it, such as "BF16" or "Q8_0". NumPy's types are translated. */
    const char *type;
    struct shape shape;
    uint64_t offset; /* Of its first byte in the file. Its rows follow with no gaps. */
};

enum checkpoint_fault { FAULT_MISSING, FAULT_IO, FAULT_DAMAGE, FAULT_FORMAT, FAULT_MEMORY };

struct checkpoint {
    struct tensor *tensors; /* Sorted by name. No two have the same. */
    size_t count, capacity;
    const char *description; /* The JSON that an embtier export left in its file, or NULL. */
    bool is_partial;         /* The model has further files, which were not given. */
    /* The block of weights that shares a scale, if the model's config.json states one. */
    uint64_t block_rows, block_columns;

    enum checkpoint_fault fault;
    char message[768];
    struct kept_text *texts;
};

/* Reads a file, an index of safetensors files, or a folder. If wanted is not NULL, this may skip
 * the files in which no tensor's name contains it. Free the checkpoint even if this fails. */
bool checkpoint_read(struct checkpoint *checkpoint, const char *path, const char *wanted);
/* Works as checkpoint_read does, but takes any file except an index for safetensors. */
bool checkpoint_read_safetensors(struct checkpoint *checkpoint, const char *path);
void checkpoint_free(struct checkpoint *checkpoint);

/* Returns the tensor with this name, or NULL. */
const struct tensor *checkpoint_find(const struct checkpoint *checkpoint, const char *name);

/* Returns whether a file that begins with these 9 bytes is safetensors. */
bool is_safetensors(const char *start);

/* Recognizes the names that BERT, Llama, GPT-2, T5 and GGUF use for their token embeddings. */
bool is_token_table_name(const char *name);

/* Returns whether name is the ending, or has it after a dot. */
bool name_ends_with(const char *name, const char *ending);

#endif
