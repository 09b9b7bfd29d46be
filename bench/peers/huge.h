/* Zeroed memory on transparent huge pages, for the peers' tables and for batches. */
#ifndef EMBTIER_BENCH_PEERS_HUGE_H
#define EMBTIER_BENCH_PEERS_HUGE_H

#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>

#define HUGE_PAGE_BYTES ((size_t)2 << 20)

static inline size_t huge_round(size_t bytes)
{
    return (bytes + HUGE_PAGE_BYTES - 1) & ~(HUGE_PAGE_BYTES - 1);
}

/* Returns NULL if the system refuses. */
static inline void *huge_alloc(size_t bytes)
{
    size_t kept = huge_round(bytes);
    char *mapped = (char *)mmap(NULL, kept + HUGE_PAGE_BYTES, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return NULL;
    size_t lead = huge_round((uintptr_t)mapped) - (uintptr_t)mapped;
    if (lead) munmap(mapped, lead);
    munmap(mapped + lead + kept, HUGE_PAGE_BYTES - lead);
    madvise(mapped + lead, kept, MADV_HUGEPAGE);
    return mapped + lead;
}

static inline void huge_free(void *memory, size_t bytes)
{
    if (memory) munmap(memory, huge_round(bytes));
}

#endif
