/* Seeded random calls on a mirror. The same seed and plan give the same calls. */
#ifndef TESTS_MODEL_DRIVER_H
#define TESTS_MODEL_DRIVER_H

#include "mirror.h"
#include "rng.h"

enum driver_call {
    /* Each of these three takes one feature or several, pooled or not, with random options. */
    DRIVER_LOOKUP,
    DRIVER_APPLY,
    DRIVER_TRAIN, /* A lookup, then an apply of the same features. It may prefetch them first. */
    DRIVER_PREFETCH,
    DRIVER_CONTAINS,
    DRIVER_UPSERT,
    DRIVER_INSERT,
    DRIVER_REMOVE,
    DRIVER_RESTRICT,
    DRIVER_EXPIRE,
    DRIVER_REMOVE_SMALL,
    DRIVER_SET_STEP,
    DRIVER_WARM_START, /* Makes a table from another, in place of any that it made before. */
    DRIVER_SCAN,       /* Opens a scan, or reads on. It stays open across the other calls. */
    DRIVER_CREATE,
    DRIVER_DROP,
    DRIVER_COMMIT,
    DRIVER_COMPACT,
    DRIVER_REOPEN,
    DRIVER_ABANDON, /* And open again. */
    DRIVER_CALL_KINDS
};

struct driver_plan {
    uint32_t odds[DRIVER_CALL_KINDS]; /* Relative; 0 leaves a call out. */
    uint32_t dims[8];                 /* One table is made for each, up to the first 0. */
    size_t key_range;                 /* Distinct keys that a table may get. */
    size_t max_keys;                  /* In one call. */
    size_t min_features;              /* In a call that takes several; up to 5. */
    const char *prefix;               /* Of the tables' names. */
};

struct driver {
    struct mirror *mirror;
    struct driver_plan plan;
    struct rng rng;
    uint64_t calls;   /* Made so far. */
    const char *last; /* The name of the latest. */
    struct scan_check *scan;
    char scan_table[EMBTIER_MAX_NAME_BYTES + 1];
};

/* Every kind of call, on three tables of unlike dims that together outgrow 1 MiB. The first
 * of a plan is float32, and the others may have any row type. */
struct driver_plan driver_default_plan(void);

void driver_init(struct driver *driver, struct mirror *mirror, const struct driver_plan *plan,
                 uint64_t seed);

/* Make one call, or open the store if it is closed, or create a table if it has none. Gives the
 * store's status, or MIRROR_WRONG; mirror_error has the message. The driver may go on after a
 * failure of the store. */
embtier_status driver_step(struct driver *driver);

/* The same for a call of the caller's choice. */
embtier_status driver_call(struct driver *driver, enum driver_call call);

/* One of the calls before DRIVER_SCAN, on that table. Any further features take the next tables in
 * turn, and come round to share them. */
embtier_status driver_call_on(struct driver *driver, enum driver_call call, size_t table);

/* Close any open scan. Call this before closing or abandoning the mirror yourself. */
void driver_stop(struct driver *driver);

/* Distinct keys for distinct numbers: the special keys first, then small and scattered ones. */
int64_t driver_key(uint64_t number);

#endif
