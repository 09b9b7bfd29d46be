/* Seeded random calls on a mirror. The same seed and plan give the same calls. */
#ifndef TESTS_MODEL_DRIVER_H
#define TESTS_MODEL_DRIVER_H

#include "list_length.h"
#include "mirror.h"
#include "rng.h"

enum driver_call {
    /* A lookup, apply or train takes one feature or several, pooled or not, with random options. */
    DRIVER_LOOKUP,
    DRIVER_APPLY,
    DRIVER_TRAIN, /* A lookup, then an apply of the same features. It may prefetch them first. */
    DRIVER_PREFETCH,
    DRIVER_CONTAINS,
    DRIVER_UPSERT,
    DRIVER_INSERT,
    DRIVER_REMOVE,
    DRIVER_LOAD, /* A store with no directory skips it. */
    DRIVER_RESTRICT,
    DRIVER_EXPIRE,
    DRIVER_REMOVE_SMALL,
    DRIVER_SET_STEP,
    DRIVER_WARM_START, /* Clones a table, after dropping any earlier clone. */
    DRIVER_SCAN,       /* Opens a scan, or continues it. It stays open across the other calls. */
    DRIVER_CREATE,
    DRIVER_DROP,
    DRIVER_COMMIT,
    DRIVER_COMPACT,
    DRIVER_PACK,
    DRIVER_REOPEN,
    DRIVER_ABANDON, /* Abandons the store and opens it again. */
    /* A store with no directory skips the calls on versions. One with no version tags instead. */
    DRIVER_TAG,
    DRIVER_KEEP,
    DRIVER_UNTAG,
    DRIVER_ROLLBACK, /* Of the whole store, or of some tables. */
    DRIVER_CHECK_VERSIONS,
    DRIVER_CALL_KINDS
};

struct driver_plan {
    uint32_t odds[DRIVER_CALL_KINDS]; /* Relative weights; 0 leaves a call out. */
    uint32_t dims[8];                 /* The plan has a table for each dim, up to the first 0. */
    size_t key_range;                 /* Distinct keys that a table may get. */
    size_t max_keys;                  /* The most keys in one call. */
    size_t min_features; /* The fewest features in a call that takes several; up to 5. */
    const char *prefix;  /* Table names begin with this. */
};

struct driver {
    struct mirror *mirror;
    struct driver_plan plan;
    struct rng rng;
    uint64_t calls;   /* The number of calls made so far. */
    const char *last; /* The name of the latest call. */
    struct scan_check *scan;
    char scan_table[EMBTIER_MAX_NAME_BYTES + 1];
};

/* Returns a plan with every kind of call but loads and packs, on three tables of different dims
 * that together outgrow 1 MiB. A plan's first table is float32, and the others may have any row
 * type. */
struct driver_plan driver_default_plan(void);
/* Returns that plan with loads and packs too. */
struct driver_plan driver_packing_plan(void);

void driver_init(struct driver *driver, struct mirror *mirror, const struct driver_plan *plan,
                 uint64_t seed);

/* Makes one random call; or opens the store if it is closed, or creates a table if it has none.
 * Returns the store's status or MIRROR_WRONG, and mirror_error has the message. The driver may go
 * on after the store fails a call. */
embtier_status driver_step(struct driver *driver);

/* Works like driver_step, but makes a call of the caller's choice. */
embtier_status driver_call(struct driver *driver, enum driver_call call);

/* Makes one of the calls listed before DRIVER_SCAN, on the table with that index. Further features
 * of the call use the next tables in turn, and wrap around, so several may share a table. */
embtier_status driver_call_on(struct driver *driver, enum driver_call call, size_t table);

/* Close any open scan. Call this before closing or abandoning the mirror yourself. */
void driver_stop(struct driver *driver);

/* Maps distinct numbers to distinct keys: the special keys first, then small and scattered ones. */
int64_t driver_key(uint64_t number);

#endif
