/* A second reader of the stored files, which follows docs/internals/format.md and shares no code
 * with the library. It reads the mounted disk, and fails the test at whatever the page does not
 * allow. */
#ifndef FAULTS_DECODER_H
#define FAULTS_DECODER_H

#include "model/model.h"

/* The store's newest commit; or, if delta is not NULL, what that file makes of it. */
struct model *decode(const char *directory, const char *delta);

#endif
