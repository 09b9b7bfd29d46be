/* The locks that more than one module takes, and the order in which a thread may take them.
 *
 * A build with assertions tracks what each thread holds. It aborts on a lock that is taken out of
 * order, whether or not that would have deadlocked on this run. In a release build these are plain
 * pthread calls. */
#ifndef BASE_LOCK_H
#define BASE_LOCK_H

#include <assert.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

/* A thread may wait only for a lock that is further down this list than all that it holds.
 * Comments name a lock by its rank: CATALOG_LOCK is store->catalog_lock, TABLE_WRITE_LOCK is
 * table->write_lock, LOG_WRITE_LOCK is log->write_lock, and LOG_LOCK is log->lock. */
enum lock_rank {
    /* One commit, refresh, or change to the list of tables runs at a time. */
    COMMIT_LOCK,
    /* Each write call holds it shared. A commit holds it exclusively while it captures the state,
     * so that it never records part of a call. */
    WRITE_BARRIER,
    /* One range of a table is packed at a time, which bounds the memory of packing. */
    PACK_LOCK,
    /* One segment is compacted, or one packed segment written, at a time. */
    COMPACT_LOCK,
    /* A table's writes run one at a time. A call on several tables takes their locks in the order
     * of their serials. A store with a GPU has one for all tables, which lookups take too. */
    TABLE_WRITE_LOCK,
    /* Every call on rows holds it shared. It is held exclusively to add or drop a table, or to move
     * all tables to another commit. */
    CATALOG_LOCK,
    /* Compaction holds it while it has appended copies that the key index does not yet point at. */
    MOVE_LOCK,
    /* One thread at a time writes the log's queued blocks. No lock below it in this list is held
     * across I/O. */
    LOG_WRITE_LOCK,
    /* Guards one stripe of every table's cache and key index. */
    STRIPE_LOCK,
    /* Guards the queue of prefetches. */
    PREFETCH_LOCK,
    /* Guards a few small fields of the store, which say so. */
    STATE_LOCK,
    /* Guards the log's segments, blocks and liveness bitmaps. */
    LOG_LOCK
};

enum lock_mode { LOCK_MODE_SHARED = 1, LOCK_MODE_EXCLUSIVE = 2, LOCK_MODE_ANY = 3 };

#ifdef NDEBUG
#define lock_order_check(rank) ((void)0)
#define lock_order_note(rank, mode) ((void)0)
#else
void lock_order_check(enum lock_rank rank);
/* Records how this thread now holds the locks of that rank. A mode of 0 means not at all. */
void lock_order_note(enum lock_rank rank, unsigned mode);
/* Returns whether this thread holds a lock of that rank. It exists only for use in assertions. */
bool lock_is_held(enum lock_rank rank, enum lock_mode mode);
#endif

#define assert_held(rank) assert(lock_is_held(rank, LOCK_MODE_ANY))
#define assert_held_exclusively(rank) assert(lock_is_held(rank, LOCK_MODE_EXCLUSIVE))
#define assert_not_held(rank) assert(!lock_is_held(rank, LOCK_MODE_ANY))

struct mutex {
    pthread_mutex_t raw; /* For a condition variable to wait on. */
    enum lock_rank rank;
};

/* It prefers writers, so a steady stream of readers cannot starve one. A thread must therefore not
 * take it shared twice. */
struct rwlock {
    pthread_rwlock_t raw;
    enum lock_rank rank;
};

void mutex_init(struct mutex *mutex, enum lock_rank rank);
void rwlock_init(struct rwlock *lock, enum lock_rank rank);

static inline void mutex_lock(struct mutex *mutex)
{
    lock_order_check(mutex->rank);
    pthread_mutex_lock(&mutex->raw);
    lock_order_note(mutex->rank, LOCK_MODE_EXCLUSIVE);
}

static inline bool mutex_try_lock(struct mutex *mutex)
{
    if (pthread_mutex_trylock(&mutex->raw) != 0) return false;
    lock_order_note(mutex->rank, LOCK_MODE_EXCLUSIVE);
    return true;
}

static inline void mutex_unlock(struct mutex *mutex)
{
    lock_order_note(mutex->rank, 0);
    pthread_mutex_unlock(&mutex->raw);
}

static inline void rwlock_lock_shared(struct rwlock *lock)
{
    lock_order_check(lock->rank);
    pthread_rwlock_rdlock(&lock->raw);
    lock_order_note(lock->rank, LOCK_MODE_SHARED);
}

static inline bool rwlock_try_lock_shared(struct rwlock *lock)
{
    if (pthread_rwlock_tryrdlock(&lock->raw) != 0) return false;
    lock_order_note(lock->rank, LOCK_MODE_SHARED);
    return true;
}

static inline void rwlock_lock_exclusive(struct rwlock *lock)
{
    lock_order_check(lock->rank);
    pthread_rwlock_wrlock(&lock->raw);
    lock_order_note(lock->rank, LOCK_MODE_EXCLUSIVE);
}

static inline void rwlock_unlock(struct rwlock *lock)
{
    lock_order_note(lock->rank, 0);
    pthread_rwlock_unlock(&lock->raw);
}

#endif
