/* An allocator that counts the library's requests and can refuse them. The linker puts it in place
 * of the C library's. */
#ifndef FAULTS_MEMORY_H
#define FAULTS_MEMORY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct memory {
    _Atomic int64_t blocks, mapped_bytes; /* What the library and the tests hold now. */
    _Atomic uint64_t requests;            /* The number of requests that the library has made. */
    uint64_t refuse_at;                   /* The number of the one request to refuse. */
    size_t limit_bytes;                   /* A larger request fails the test. */
    bool refuses_remaps;                  /* Every mremap is refused, whatever its number. */
    bool refused;
    /* Keep small mappings for reuse, since page faults are half the cost of a short-lived store.
     * Only for a test of one thread that does not fork. */
    bool recycles;
};

extern struct memory memory;

/* These allocate the tests' own memory. They are never refused, and never return NULL. */
void *fault_free_calloc(size_t count, size_t item_bytes);
void *fault_free_realloc(void *block, size_t bytes);

#endif
