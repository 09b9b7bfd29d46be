/* A growable byte queue: bytes are appended at the end and consumed from the front. It has no
 * lock. */
#ifndef EMBTIER_SERVER_BUFFER_H
#define EMBTIER_SERVER_BUFFER_H

#include <stdbool.h>
#include <stddef.h>

/* A zeroed struct is an empty buffer. When memory runs out, failed is set and later appends do
 * nothing. */
struct buffer {
    char *data;
    size_t start, end, capacity;
    bool failed;
};

static inline size_t buffer_size(const struct buffer *buffer)
{
    return buffer->end - buffer->start;
}

static inline void *buffer_front(const struct buffer *buffer)
{
    return buffer->data ? buffer->data + buffer->start : NULL;
}

char *buffer_grow(struct buffer *buffer, size_t bytes);

/* Returns space for at least that many bytes, or NULL. The caller adds the bytes that it writes to
 * buffer->end. */
static inline char *buffer_reserve(struct buffer *buffer, size_t bytes)
{
    return buffer->capacity - buffer->end > bytes ? buffer->data + buffer->end
                                                  : buffer_grow(buffer, bytes);
}

void buffer_add(struct buffer *buffer, const void *data, size_t bytes);
void buffer_print(struct buffer *buffer, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Appends all of from to buffer, and empties from. */
void buffer_move(struct buffer *buffer, struct buffer *from);

/* Consumes bytes from the front. The allocation shrinks with the contents, and an empty buffer
 * holds no memory. */
void buffer_drop(struct buffer *buffer, size_t bytes);
void buffer_free(struct buffer *buffer);

#endif
