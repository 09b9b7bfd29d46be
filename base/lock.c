/* Ranked locks, and the record of which ones each thread holds. */
#include "base/lock.h"

void mutex_init(struct mutex *mutex, enum lock_rank rank)
{
    pthread_mutex_init(&mutex->raw, NULL);
    mutex->rank = rank;
}

void rwlock_init(struct rwlock *lock, enum lock_rank rank)
{
    pthread_rwlockattr_t attributes;
    pthread_rwlockattr_init(&attributes);
    pthread_rwlockattr_setkind_np(&attributes, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
    pthread_rwlock_init(&lock->raw, &attributes);
    pthread_rwlockattr_destroy(&attributes);
    lock->rank = rank;
}

#ifndef NDEBUG

/* A thread's value under this key is no pointer: it is two bits of lock_mode for each rank. So the
 * tracking allocates nothing, and goes on working in the tests that run out of memory. */
static pthread_key_t held_key;

__attribute__((constructor(101))) static void create_key(void)
{
    pthread_key_create(&held_key, NULL);
}

static uintptr_t held_from(enum lock_rank rank)
{
    return (uintptr_t)pthread_getspecific(held_key) >> 2 * rank;
}

void lock_order_check(enum lock_rank rank)
{
    bool may_hold_several = rank == TABLE_WRITE_LOCK;
    assert(held_from(rank + may_hold_several) == 0 && "locks are taken in the order of lock_rank");
}

void lock_order_note(enum lock_rank rank, unsigned mode)
{
    uintptr_t others = held_from(0) & ~((uintptr_t)LOCK_MODE_ANY << 2 * rank);
    pthread_setspecific(held_key, (void *)(others | (uintptr_t)mode << 2 * rank));
}

bool lock_is_held(enum lock_rank rank, enum lock_mode mode)
{
    return (held_from(rank) & mode) != 0;
}

#endif
