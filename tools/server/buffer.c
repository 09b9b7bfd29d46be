/* A growable byte queue. */
#include "buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SMALL_BYTES = 256 << 10 };

char *buffer_grow(struct buffer *buffer, size_t bytes)
{
    size_t size = buffer_size(buffer), capacity = size + size / 2 + bytes + 256;
    if (buffer->data && buffer->start > 0)
        memmove(buffer->data, buffer->data + buffer->start, size);
    buffer->start = 0;
    buffer->end = size;
    char *data = buffer->failed ? NULL : realloc(buffer->data, capacity);
    buffer->failed = !data;
    buffer->capacity = data ? capacity : size;
    if (!data) return NULL;
    buffer->data = data;
    return data + size;
}

void buffer_add(struct buffer *buffer, const void *data, size_t bytes)
{
    char *space = bytes ? buffer_reserve(buffer, bytes) : NULL;
    if (!space) return;
    memcpy(space, data, bytes);
    buffer->end += bytes;
}

void buffer_print(struct buffer *buffer, const char *format, ...)
{
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    int bytes = vasprintf(&text, format, arguments);
    va_end(arguments);
    buffer->failed |= bytes < 0;
    if (bytes < 0) return;
    buffer_add(buffer, text, (size_t)bytes);
    free(text);
}

void buffer_move(struct buffer *buffer, struct buffer *from)
{
    if (!buffer->data && !buffer->failed) {
        *buffer = *from;
        *from = (struct buffer){0};
        return;
    }
    buffer_add(buffer, buffer_front(from), buffer_size(from));
    buffer->failed |= from->failed;
    buffer_free(from);
}

void buffer_drop(struct buffer *buffer, size_t bytes)
{
    buffer->start += bytes;
    if (buffer->failed) return;
    if (buffer_size(buffer) == 0)
        buffer_free(buffer);
    else if (buffer->capacity > SMALL_BYTES && buffer_size(buffer) < buffer->capacity / 4)
        buffer_grow(buffer, 0);
}

void buffer_free(struct buffer *buffer)
{
    free(buffer->data);
    *buffer = (struct buffer){0};
}
