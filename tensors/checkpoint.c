/* A checkpoint's list of tensors, and its messages. */
#include "internal.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

struct kept_text {
    struct kept_text *next;
    char text[];
};

void file_fault(const struct model_file *file, enum checkpoint_fault fault, const char *format, ...)
{
    struct checkpoint *checkpoint = file->checkpoint;
    checkpoint->fault = fault;
    int used = snprintf(checkpoint->message, sizeof checkpoint->message, "%.400s: ", file->path);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(checkpoint->message + used, sizeof checkpoint->message - used, format, arguments);
    va_end(arguments);
}

static void no_memory(struct checkpoint *checkpoint)
{
    checkpoint->fault = FAULT_MEMORY;
    snprintf(checkpoint->message, sizeof checkpoint->message, "out of memory");
}

const char *keep_text(struct checkpoint *checkpoint, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    size_t bytes = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    struct kept_text *kept = malloc(sizeof *kept + bytes);
    if (!kept) return no_memory(checkpoint), NULL;
    va_start(arguments, format);
    vsnprintf(kept->text, bytes, format, arguments);
    va_end(arguments);
    kept->next = checkpoint->texts;
    checkpoint->texts = kept;
    return kept->text;
}

bool add_tensor(const struct model_file *file, const char *name, const char *type,
                struct shape shape, uint64_t offset)
{
    struct checkpoint *checkpoint = file->checkpoint;
    if (checkpoint->count == checkpoint->capacity) {
        size_t capacity = 2 * checkpoint->capacity + 16;
        struct tensor *tensors = reallocarray(checkpoint->tensors, capacity, sizeof *tensors);
        if (!tensors) return no_memory(checkpoint), false;
        checkpoint->tensors = tensors;
        checkpoint->capacity = capacity;
    }
    struct tensor tensor = {keep_text(checkpoint, "%s", name), file->path,
                            keep_text(checkpoint, "%s", type), shape, offset};
    if (!tensor.name || !tensor.type) return false;
    checkpoint->tensors[checkpoint->count++] = tensor;
    return true;
}

bool check_file_bytes(const struct model_file *file, uint64_t needed)
{
    return needed == file->bytes ||
           REFUSE(file, FAULT_DAMAGE,
                  "it is %s, with %" PRIu64 " bytes where its header needs %" PRIu64
                  "; copy it again",
                  needed > file->bytes ? "cut short" : "too long", file->bytes, needed);
}

void checkpoint_free(struct checkpoint *checkpoint)
{
    for (struct kept_text *kept = checkpoint->texts, *next; kept; kept = next) {
        next = kept->next;
        free(kept);
    }
    free(checkpoint->tensors);
    *checkpoint = (struct checkpoint){0};
}

static int compare_name(const void *name, const void *tensor)
{
    return strcmp(name, ((const struct tensor *)tensor)->name);
}

const struct tensor *checkpoint_find(const struct checkpoint *checkpoint, const char *name)
{
    if (checkpoint->count == 0) return NULL;
    return bsearch(name, checkpoint->tensors, checkpoint->count, sizeof(struct tensor),
                   compare_name);
}

bool name_ends_with(const char *name, const char *ending)
{
    if (strlen(name) < strlen(ending)) return false;
    const char *at = name + strlen(name) - strlen(ending);
    return strcmp(at, ending) == 0 && (at == name || at[-1] == '.');
}

bool is_token_table_name(const char *name)
{
    static const char *const endings[] = {"word_embeddings.weight", "embed_tokens.weight",
                                          "wte.weight", "shared.weight", "token_embd.weight"};
    for (size_t i = 0; i < sizeof endings / sizeof *endings; i++)
        if (name_ends_with(name, endings[i])) return true;
    return false;
}
