/* A table: its data, the hash of its keys, and the view of a cached row as a record. */
#ifndef ENGINE_CORE_TABLE_H
#define ENGINE_CORE_TABLE_H

#include "engine/core/feature.h"
#include "engine/core/last_lookup.h"
#include "engine/core/store.h"

/* One table's cache on the GPU. G4 in engine/gpu/gpu_stage.h says what guards it. */
struct gpu_stage_table {
    struct gpu_cache cache;
    uint64_t rows;
    uint64_t traffic; /* A decaying count of keys looked up, by which tables share the budget. */
    uint64_t missed;  /* Misses since its share was last reviewed. */
    struct gpu_clock clock;
    bool has_dirty_rows, under_review;
};

struct embtier_table {
    /* These are fixed once the table is made. */
    embtier_store *store;
    struct table_definition definition;

    uint64_t max_batch; /* The definition's, unless the store's options replace it for this open. */
    uint64_t serial;    /* Rises in the order that tables are made. */
    struct row_format format;
    struct row_layout layout;
    struct state_layout state_layout;
    void *zero_row, *fresh_state; /* Weights of zero, and then a new row's optimizer state. */

    /* The weights in the host's cache, and those of zeros. They have the table's own format, except
     * that an attached table caches rows "as stored" in its tensor, with no optimizer state, until
     * it is written to. Changing these needs CATALOG_LOCK exclusively. */
    bool caches_as_stored;
    struct row_format cached_format;
    void *cached_zero_row;

    struct handle_cell *cell;

    /* These change as store->tables does. */
    embtier_table *counts, *texts; /* Its hidden tables, or NULL. */
    /* For a hidden table, the visible one, whose write_lock it uses and which outlives it. */
    embtier_table *owner;
    uint32_t owned_tables; /* Those that are not yet freed. */
    bool listed, dropped;
    embtier_table *next_made;
    struct ssd_table *ssd; /* Its records, if the store has a log. A rollback replaces them all. */
    uint64_t hash_seed;    /* That of ssd, for the hot path. */
    uint64_t rolled_back;  /* The commit that last did so, or 0. */
    /* Replaced records that scans may still be reading. Under COMMIT_LOCK. */
    struct old_ssd {
        struct ssd_table *ssd;
        struct old_ssd *next;
    } * old_ssds;

    struct mutex write_lock;
    _Atomic uint64_t step, rows;
    _Atomic uint64_t misses; /* Its part of the store's counter of that name. */
    uint64_t loaded_keys;    /* The keys of the latest writes that only sent new keys to the log. */
    _Atomic bool tentative;  /* It is being made, and leaves no trace if that fails. */
    _Atomic bool pruning;    /* Its dirty rows stay in the cache, where the pruning judges them. */
    _Atomic bool leaving; /* A rollback is replacing or dropping it, so its dirty rows stay too. */
    /* The next write must first repeat a pruning that failed, and whether that one followed an
     * apply. Under write_lock. */
    bool pruning_failed, failed_after_step;
    _Atomic bool has_removal; /* It has lost a key since the last capture of a commit. */
    uint64_t last_removal;    /* See struct manifest_table. Under COMMIT_LOCK. */
    /* After packing has failed, it waits until the log has more keys than this. */
    _Atomic uint64_t pack_retry_keys;
    _Atomic uint64_t removed_in_epoch; /* The store's export_epoch when it last lost a key. */
    /* Whether each stripe has ever cached an extreme row (O3). Under that stripe's lock. */
    bool had_extreme_row[MAX_STRIPES];

    struct last_lookup last_lookup;
    struct gpu_stage_table gpu_stage;
    struct table_placement placement;
    struct table_cache caches[]; /* The host's cache: one for each stripe. */
};

/* Both need COMMIT_LOCK or CATALOG_LOCK, and return NULL if no such table is listed. */
embtier_table *table_named(const embtier_store *store, const char *name);
embtier_table *table_with_id(const embtier_store *store, uint64_t id);

static inline uint64_t table_hash(const embtier_table *table, int64_t key)
{
    return key_to_hash(key, table->hash_seed);
}

static inline int64_t table_key(const embtier_table *table, uint64_t hash)
{
    return hash_to_key(hash, table->hash_seed);
}

static inline uint32_t stripe_of_key(const embtier_table *table, int64_t key)
{
    return stripe_of(table_hash(table, key), table->store->stripe_count);
}

/* Returns the stripe that guards a partition of the key index. */
static inline uint32_t stripe_of_partition(const embtier_store *store, uint32_t partition)
{
    return partition * store->stripe_count / SSD_PARTITIONS;
}

static inline embtier_table *table_of_placement(const struct table_placement *placement)
{
    return (embtier_table *)((char *)placement - offsetof(embtier_table, placement));
}

static inline embtier_table *table_of_cache(const struct table_cache *cache)
{
    return table_of_placement(cache->owner);
}

/* Returns the keys that have a row, or that wait for admission. */
static inline uint64_t table_known_keys(const embtier_table *table)
{
    return table->rows + (table->counts ? table->counts->rows : 0);
}

/* Needs the table locked for writing. */
void table_set_step(embtier_table *table, uint64_t step);

static inline void table_mark_changed(const embtier_table *table)
{
    if (!table->store->changed && !(table->owner ? table->owner : table)->tentative)
        table->store->changed = true;
}

/* Call after table_mark_changed, so that an export which starts a new epoch commits the removal. */
static inline void table_mark_removal(embtier_table *table)
{
    table->has_removal = true;
    table->removed_in_epoch = table->store->export_epoch;
}

/* Returns whether a row has values so large that a step might overflow them (O1). Rows that can
 * take no step never count. */
static inline bool table_row_is_extreme(const embtier_table *table, const struct ssd_record *record)
{
    return !table->store->options.readonly && !table->caches_as_stored &&
           row_type_is_trained(table->format.type) &&
           !table->store->kernels->is_moderate(table->format, table->state_layout, record->weights,
                                               record->state);
}

/* Returns whether every new row of the table is moderate (O1). */
static inline bool table_starts_moderate(const embtier_table *table)
{
    return initializer_reach(&table->definition.initializer) <= MODERATE_SIZE / 2 &&
           table->definition.optimizer.initial_accumulator <= MODERATE_SIZE;
}

/* Needs CATALOG_LOCK exclusively. Sets how an attached table caches its rows, and empties its cache
 * if that changes. Rows can be cached as stored only while all of them are the tensor's. */
void table_cache_as_stored(embtier_table *table, bool as_stored);

/* An attached table has no initial values. This returns whether a lookup takes zeros instead. */
static inline bool feature_accepts_absent(const struct feature *feature)
{
    return !feature->table->definition.tensor_id || feature->options.found ||
           feature->options.missing == EMBTIER_MISSING_ZEROS;
}

/* Returns EMBTIER_INVALID, for a key that an attached table lacks. */
embtier_status table_fail_absent(const embtier_table *table, int64_t key);

/* Needs the stripe shared. Returns a record that points at a cached row. */
struct ssd_record cached_record(const struct table_cache *cache, uint32_t slot);
/* Needs the stripe shared. Returns the address of a present key's record, or 0 if it has none yet.
 */
uint64_t present_address(const struct table_cache *cache, int64_t key);
/* Needs the stripe exclusively. Copies a record's row, count and timestamp into a slot. */
void cache_write(struct table_cache *cache, uint32_t slot, const struct ssd_record *record);
/* Needs the stripe exclusively. Drops a key's cached row, and returns whether it had one. */
bool cache_forget(struct table_cache *cache, uint64_t hash);

#endif
