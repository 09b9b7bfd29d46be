/* A Python process that runs parquet.py, and the messages to and from it. Parquet is left to
 * pyarrow, so this is the only place where a program needs Python.
 *
 * A function that returns false or NULL has printed the reason. The process ends by itself when
 * this one does. */
#ifndef EMBTIER_FORMATS_PYTHON_H
#define EMBTIER_FORMATS_PYTHON_H

#include "tools/common/cli.h"

struct python {
    const char *const *paths; /* The files that an error may be about. */
    size_t path_count;
    pid_t pid;
    int channel;
};

/* Starts $EMBTIER_PYTHON, or else python3, on a task. window is a descriptor for it to inherit, or
 * -1. Set the paths first. */
bool python_start(struct python *python, const char *task, int window);
/* Ends the process, if there is one. */
void python_stop(struct python *python);

bool python_send(struct python *python, const void *bytes, size_t byte_count);
/* Sends JSON, and releases it. */
bool python_send_json(struct python *python, json_t *json);
/* Returns the next reply, which the caller releases. */
json_t *python_receive(struct python *python);
/* Receives the bytes that a reply has announced. This one prints nothing if it fails. */
bool python_receive_bytes(struct python *python, void *bytes_out, size_t byte_count);

#endif
