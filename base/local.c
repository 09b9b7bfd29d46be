/* Each thread's data, under a pthread key. */
#include "base/local.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

/* A thread often first needs its data to report that memory has run out. So this many threads at a
 * time get theirs from a static array. */
enum { RESERVED_THREADS = 256 };

static struct local reserve[RESERVED_THREADS];
static _Atomic bool in_use[RESERVED_THREADS];
static pthread_key_t key;
static _Atomic bool has_key;

static struct local *local_alloc(void)
{
    for (size_t i = 0; i < RESERVED_THREADS; i++) {
        if (atomic_exchange(&in_use[i], true)) continue;
        reserve[i] = (struct local){0};
        return &reserve[i];
    }
    return calloc(1, sizeof(struct local));
}

static void local_free(void *local)
{
    uintptr_t offset = (uintptr_t)local - (uintptr_t)reserve;
    if (offset < sizeof reserve)
        in_use[offset / sizeof *reserve] = false;
    else
        free(local); /* NOLINT(clang-analyzer-unix.Malloc): it lies outside the reserve. */
}

/* The priority puts this before the constructors of a program that links the library statically. */
__attribute__((constructor(101))) static void make_key(void)
{
    has_key = pthread_key_create(&key, local_free) == 0;
}

/* After a dlclose, a thread that ends must not call local_free, whose code is gone. */
__attribute__((destructor(101))) static void delete_key(void)
{
    if (atomic_exchange(&has_key, false)) pthread_key_delete(key);
}

struct local *local_find(void)
{
    return has_key ? pthread_getspecific(key) : NULL;
}

struct local *local_make(void)
{
    struct local *local = local_find();
    if (local || !has_key || !(local = local_alloc())) return local;
    if (pthread_setspecific(key, local) == 0) return local;
    local_free(local);
    return NULL;
}
