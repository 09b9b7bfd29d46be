/* A mock of memkind whose KMEM nodes have 896 MiB. Like the real library, it lets allocations
 * exceed that. */
#include <stdlib.h>
#include <sys/types.h>

static ssize_t capacity = (ssize_t)896 << 20;
void *MEMKIND_DAX_KMEM_ALL = &capacity;

int memkind_check_available(void *kind)
{
    return kind != &capacity;
}

ssize_t memkind_get_capacity(void *kind)
{
    return *(ssize_t *)kind;
}

int memkind_posix_memalign(void *kind, void **block_out, size_t alignment, size_t bytes)
{
    return kind == &capacity ? posix_memalign(block_out, alignment, bytes) : -1;
}

void memkind_free(void *kind, void *block)
{
    if (kind == &capacity) free(block);
}
