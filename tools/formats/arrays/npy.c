/* Takes the header of a NumPy .npy array from a source. */
#include "npy.h"

#include <string.h>

bool npy_recognise(struct source *source)
{
    return source_peek(source, strlen(NPY_MAGIC)) && source_begins_with(source, NPY_MAGIC);
}

bool npy_take_header(struct source *source, struct npy_header *header)
{
    size_t bytes = source_peek(source, NPY_START_BYTES) ? npy_header_bytes(source->next) : 0;
    const char *taken = bytes ? source_take(source, bytes) : NULL;
    return npy_parse(taken, taken ? bytes : 0, header) ||
           source_fail(source, 0, "%s", header->problem);
}
