/* The hash that makes a text an int64 key, and its inverse. */
#ifndef BASE_TEXT_KEY_H
#define BASE_TEXT_KEY_H

#include <stddef.h>
#include <stdint.h>

/* Returns the XXH3-64 of the bytes. Stored keys depend on it, so it never changes. */
int64_t key_of_text(const char *text, size_t bytes);

/* Writes the one text of 8 bytes that has this key. */
void text_of_key(int64_t key, char text_out[8]);

#endif
