/* A second reader of the stored files, which follows docs/internals/format.md and shares no code
 * with the library. It reads the mounted disk, and fails the test at whatever the page does not
 * allow. */
#ifndef FAULTS_DECODER_H
#define FAULTS_DECODER_H

#include "model/model.h"

/* The name under which a model has the pages of a table of texts, with their hash seed as its seed.
 */
#define DECODED_TEXTS "(texts)"

/* Returns the store's newest commit, with the delta file applied unless delta is NULL. */
struct model *decode(const char *directory, const char *delta);

/* Returns the permanent version of that name, or NULL if there is none. */
struct model *decode_version(const char *directory, const char *name);

#endif
