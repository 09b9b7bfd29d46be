/* What the parsers of this folder share. */
#ifndef TENSORS_INTERNAL_H
#define TENSORS_INTERNAL_H

#include "checkpoint.h"

#include <stdio.h>

/* A file that is being parsed. The checkpoint owns the path. */
struct model_file {
    struct checkpoint *checkpoint;
    const char *path;
    FILE *stream;
    uint64_t bytes;
};

/* Sets the checkpoint's fault, and its message as "path: ...". */
__attribute__((format(printf, 3, 4))) void
file_fault(const struct model_file *file, enum checkpoint_fault fault, const char *format, ...);
/* Calls file_fault, and evaluates to false. */
#define REFUSE(...) (file_fault(__VA_ARGS__), false)

/* Returns formatted text that the checkpoint owns, or NULL with the message set. */
__attribute__((format(printf, 2, 3))) const char *keep_text(struct checkpoint *checkpoint,
                                                            const char *format, ...);

bool add_tensor(const struct model_file *file, const char *name, const char *type,
                struct shape shape, uint64_t offset);

/* Fails unless the file has the size that its header implies. */
bool check_file_bytes(const struct model_file *file, uint64_t needed);

/* Each parser reads from the start of the file, and adds its tensors to the checkpoint. */
bool parse_safetensors(const struct model_file *file);
/* file_count_out gets the number of files that the model is split into. */
bool parse_gguf(const struct model_file *file, uint64_t *file_count_out);
bool parse_npy(const struct model_file *file);

#endif
