/* Bytes that are added at one end and dropped from the other. */
#ifndef EMBTIER_SERVER_BUFFER_H
#define EMBTIER_SERVER_BUFFER_H

#include <stdbool.h>
#include <stddef.h>

/* Zero is empty. When memory runs out, failed is set and nothing more is added. */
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

/* Where at least that many bytes may be written, or NULL. Add what was written to end. */
static inline char *buffer_reserve(struct buffer *buffer, size_t bytes)
{
    return buffer->capacity - buffer->end > bytes ? buffer->data + buffer->end
                                                  : buffer_grow(buffer, bytes);
}

void buffer_add(struct buffer *buffer, const void *data, size_t bytes);
void buffer_print(struct buffer *buffer, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Move all of from to the end of buffer. */
void buffer_move(struct buffer *buffer, struct buffer *from);

/* Drop bytes from the front. Memory follows what is left, and an empty buffer holds none. */
void buffer_drop(struct buffer *buffer, size_t bytes);
void buffer_free(struct buffer *buffer);

#endif
