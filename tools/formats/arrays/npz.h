/* The members of an .npz, which is a zip archive of .npy files. */
#ifndef EMBTIER_FORMATS_NPZ_H
#define EMBTIER_FORMATS_NPZ_H

#include "tools/formats/input.h"

/* A place in a file. */
struct place {
    const char *path;
    int descriptor; /* As in struct column. */
    uint64_t offset, file_bytes;
};

/* Returns false after printing the reason. */
bool place_read(const struct place *place, void *bytes_out, size_t byte_count);

/* Calls take for each member, with its name less ".npy" and the place where its bytes start. take
 * moves that place past the array. A compressed member is first unpacked into input->unpacked. */
bool npz_walk(struct input *input, struct place archive,
              bool (*take)(void *context, const char *name, struct place *member), void *context);

#endif
