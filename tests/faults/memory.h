/* The allocator as the library sees it: counted, and able to refuse. The linker puts it there. */
#ifndef FAULTS_MEMORY_H
#define FAULTS_MEMORY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct memory {
    _Atomic int64_t blocks, mapped_bytes; /* Held now, by the library and the tests. */
    _Atomic uint64_t requests;            /* Made by the library. */
    uint64_t refuse_at;                   /* The number of the one request to refuse. */
    size_t limit_bytes;                   /* A larger request fails the test. */
    bool refuses_remaps;                  /* All of them, whatever their numbers. */
    bool refused;
    /* Keep small mappings for reuse, since page faults are half the cost of a short-lived store.
     * Only for a test of one thread that does not fork. */
    bool recycles;
};

extern struct memory memory;

/* For the tests' own memory: never refused, and never NULL. */
void *fault_free_calloc(size_t count, size_t item_bytes);
void *fault_free_realloc(void *block, size_t bytes);

#endif
