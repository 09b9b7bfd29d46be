/* A store and its tables, as the engine's files share them.
 *
 * Locks, in the order they are taken:
 *   commit_lock   One commit, refresh, or change to the list of tables at a time.
 *   writes        Shared by each write call. A commit takes it whole, so it holds whole calls only.
 *   write_lock    A table's writes run one at a time. Several are taken in order of serial.
 *                 With a GPU, the front's one lock stands for them all, and lookups take it too.
 *   compact_lock  One segment is compacted at a time.
 *   catalog_lock          Shared by every call on rows. Taken whole to add or drop a table, or to
 * move all tables to another commit. move_lock     Held while compaction has records appended but
 * not yet pointed to. a stripe's     Over that stripe's cache and key index in all tables. Never
 * held across I/O. the log's
 *
 *   S1  A cached row is the newest. If it is clean, the key index points at the same content.
 *   S2  A dirty row leaves the cache only as it enters the log, under one hold of its stripe. */
#ifndef ENGINE_CORE_STORE_H
#define ENGINE_CORE_STORE_H

#include "base/pool.h"
#include "engine/core/handle.h"
#include "engine/gpu/gpu_stage.h"
#include "ops/ops.h"
#include "tiers/dram/cache.h"
#include "tiers/dram/dram.h"
#include "tiers/pmem/pmem.h"
#include "tiers/ssd/record_set.h"

_Static_assert((int)MAX_STRIPE_BITS <= (int)KEY_TABLE_BITS, "a key table lies within one shard");

struct stripe {
    pthread_rwlock_t lock;
    char own_line[LINE_BYTES];
    struct arena arena;
    uint32_t next_donor, next_dram_donor;
};

/* Zero is empty. A moved row is the same as before, at the place where compaction put it. */
struct arrivals {
    struct key_index changed, moved;
    int64_t added_rows;
    bool active; /* Changed under the whole catalog_lock. */
};

struct embtier_table {
    embtier_store *store;
    struct table_definition definition;
    /* Random, so that keys in another table's hash order do not pile up in this one's indexes. */
    uint64_t hash_seed;
    uint64_t max_batch; /* In force during this open. */
    uint64_t serial;    /* Rises in the order that tables are made. */
    struct row_format format;
    uint32_t weight_bytes, state_bytes;
    struct state_layout slot_layout;
    void *zero_row, *fresh_state; /* One allocation. */
    embtier_table *counts; /* For admit_after. This table's write_lock stands for that one's. */
    bool listed, dropped;
    struct handle_cell *cell;
    _Atomic bool tentative; /* It is being made, and leaves no trace if that fails. */
    _Atomic bool pruning;   /* Its dirty rows stay in the cache, where the pruning judges them. */
    _Atomic uint64_t removed_in_epoch; /* The store's export_epoch when it last lost a key. */
    embtier_table *next_made;
    pthread_mutex_t write_lock;
    _Atomic uint64_t step, rows;
    uint64_t loaded_keys; /* Added by the last run of writes that sent only new keys to the log. */
    /* The keys looked up since the last apply, and the tick of the first: see room.c. */
    _Atomic uint64_t protected_keys, protected_tick;
    /* The keys prefetched but not yet looked up, and the ticks of the last two prefetches. */
    _Atomic uint64_t prefetched_keys, prefetch_ticks[2];
    _Atomic uint64_t pmem_hits;              /* That have not yet paid for promotion. */
    const struct arrivals *_Atomic arrivals; /* While a reader moves to another commit. */
    struct gpu_stage_table gpu_stage;
    struct ssd_table log;
    struct table_cache caches[]; /* One for each stripe. */
};

struct counters {
    _Atomic uint64_t lookups, cache_hits, pmem_hits, ssd_hits, absent, misses, oversized_calls,
        evictions;
    _Atomic uint64_t ssd_rows_read, ssd_reads, compacted_segments, compacted_rows;
    _Atomic uint64_t prefetched_rows, ssd_waits, background_failures;
    _Atomic uint64_t cache_ns, promotion_ns, ssd_ns;
};

/* A lookup's share of the counters, which it adds only once it has succeeded. */
struct lookup_tally {
    _Atomic uint64_t lookups, cache_hits, pmem_hits, ssd_hits, absent, misses, oversized_calls,
        prefetched_rows, cache_ns;
};

/* Its lock is taken after the catalog_lock. */
struct prefetcher {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct prefetch_job *jobs; /* Oldest first, with those under way. */
    size_t job_count, key_count;
    uint64_t jobs_made;
    pthread_t thread;
    bool started, stopping;
};

struct reloader {
    struct path path;
    pthread_t thread;
    bool started;
    _Atomic bool running, stopping;
    _Atomic uint64_t rows, refused_rows;
};

/* The work whose failure no call returns. */
enum background_task { TASK_LOG, TASK_FILES, BACKGROUND_TASKS };

struct embtier_store {
    embtier_store_options options;
    struct path directory;
    uint32_t fork_generation;
    const struct policy *policy;
    const struct kernels *kernels;
    struct pool *pool;
    struct scratch_pool scratch;
    struct cache_geometry geometry;
    struct dram dram;
    struct pmem pmem;
    struct gpu_stage *gpu_stage; /* NULL with no GPU. */
    bool opened;
    struct stripe *stripes;
    uint32_t stripe_count;
    struct io *io;
    struct log *log; /* NULL with no directory. */
    bool spills;     /* Rows may leave the caches: there is a log, or this is a simulation. */

    pthread_mutex_t commit_lock, compact_lock, move_lock;
    pthread_rwlock_t write_barrier, catalog_lock;
    embtier_table **tables; /* Changed under both commit_lock and the whole catalog_lock. */
    size_t table_count;
    uint64_t max_batch_total;
    embtier_table *made; /* Newest first, with those that wait to be freed. */
    struct handles handles;

    /* The last commit. Only a reader keeps its bitmaps. Changed under commit_lock and state_lock.
     */
    struct manifest manifest;
    pthread_mutex_t state_lock; /* Also guards scans, last_export and failures. */
    embtier_scan *scans;
    _Atomic uint64_t export_epoch; /* The exports of a delta that have begun. */
    struct {
        struct bridge end;
        uint64_t epoch;
    } last_export;
    struct failure failures[BACKGROUND_TASKS]; /* Of each kind's last attempt. */

    /* The writer's, under commit_lock. */
    uint64_t id, writer_epoch_id;
    bool needs_full_manifest; /* The chain is damaged, or a failed commit lost track of the changed
                                 words. */
    uint64_t next_floor, checked_link, first_history;
    uint64_t whole_manifest_bytes;
    _Atomic uint64_t reserve_bytes; /* Writes read it too. */
    uint64_t abandoned_commit; /* While a repair goes back: the highest that it leaves behind. */
    bool going_back;
    bool reserve_in_use; /* It is not refilled until the work on a full disk is over. */
    _Atomic bool changed, compacted;
    _Atomic int64_t admitted_bytes; /* What writes may add before the disk is looked at again. */
    /* The writer's locks on the directory and, on NFS, on its lock file; or a reader's on its
     * commit, and on the one it moves to. */
    struct file_lock locks[2];

    pthread_t background;
    bool background_runs;
    _Atomic bool stopping;
    struct prefetcher prefetcher;
    struct reloader reloader;

    /* Keys given to calls so far. The policies' tick is this, shifted to suit the budget. */
    _Atomic uint64_t clock;
    uint32_t clock_shift;
    struct counters counters;
};

static inline uint64_t table_hash(const embtier_table *table, int64_t key)
{
    return mix((uint64_t)key ^ table->hash_seed);
}

static inline int64_t table_key(const embtier_table *table, uint64_t hash)
{
    return (int64_t)(unmix(hash) ^ table->hash_seed);
}

static inline uint32_t stripe_of(uint64_t hash, uint32_t stripe_count)
{
    return (uint32_t)((hash >> 32) * stripe_count >> 32);
}

static inline struct table_cache *cache_of(embtier_table *table, uint64_t hash)
{
    return &table->caches[stripe_of(hash, table->store->stripe_count)];
}

static inline pthread_rwlock_t *stripe_lock_of(embtier_store *store, uint64_t hash)
{
    return &store->stripes[stripe_of(hash, store->stripe_count)].lock;
}

/* Whether a row that could take a step is extreme (O1). */
static inline bool table_row_is_extreme(const embtier_table *table, const struct ssd_record *record)
{
    return !table->store->options.readonly && row_type_is_trained(table->format.type) &&
           !table->store->kernels->is_moderate(table->format, table->slot_layout, record->weights,
                                               record->state);
}

/* An embtier_feature, checked. Calls take them in order of their tables' serials. */
struct feature {
    embtier_table *table;
    const int64_t *keys;
    size_t count;
    const int64_t *offsets;
    size_t bag_count;
    /* Rows, or if there are gradients too, the weights' gradients. NULL in a prefetch. */
    void *out;
    const float *gradients;
    embtier_call_options options; /* With row_stride set. */
    uint32_t uses;                /* What a reload credits its rows with. */
};

/* How many features, from the first, share its table; and their keys. */
static inline size_t features_of_table(const struct feature *first, const struct feature *end,
                                       size_t *keys_out)
{
    const struct feature *feature = first;
    for (*keys_out = 0; feature < end && feature->table == first->table; feature++)
        *keys_out += feature->count;
    return (size_t)(feature - first);
}

static inline bool feature_is_on_gpu(const struct feature *feature)
{
    return feature->options.memory == EMBTIER_MEMORY_DEVICE;
}

static inline bool feature_pads(const struct feature *feature, int64_t key)
{
    return feature->options.has_padding_key && key == feature->options.padding_key;
}

/* All of the calls below take arguments that api/c has checked. */

/* ---- store.c ---- */

embtier_status store_open(const embtier_store_options *options, embtier_store **store_out);
/* Open as the writer of a repair: at the newest commit, or with to_commit at that one. */
embtier_status store_open_for_repair(const char *path, uint64_t to_commit,
                                     embtier_store **store_out);
embtier_status store_close(embtier_store *store);
void store_free(embtier_store *store);
embtier_status store_check_process(const embtier_store *store);
/* These also check the process. what is the feature that needs a directory. */
embtier_status store_check_stored(const embtier_store *store, const char *what);
embtier_status store_check_writable(embtier_store *store);

/* ---- table.c ---- */

/* A table from a manifest or delta, whose max_batch the store's options may replace. It is not yet
 * listed, and the store frees it unless it is by the time commit_lock is let go. */
embtier_status table_make_stored(embtier_store *store, const struct table_definition *definition,
                                 embtier_table **table_out);
/* These two need commit_lock and the whole catalog_lock. Dropping suits a table that is not listed,
 * too. */
void table_list(embtier_table *table);
void table_drop(embtier_table *table);
void table_free(embtier_table *table);
/* With no lock held: free the tables that are not listed and no longer needed. */
void store_collect_tables(embtier_store *store);
/* After entering to write. */
void table_set_step(embtier_table *table, uint64_t step);
/* These need commit_lock or the catalog_lock. NULL if there is none. */
embtier_table *table_named(const embtier_store *store, const char *name);
embtier_table *table_with_id(const embtier_store *store, uint64_t id);

/* These three give handles. source is NULL, or the table to start from. */
embtier_status store_create_table(embtier_store *store, struct table_definition *definition,
                                  bool exist_ok, embtier_table *source, embtier_table **table_out);
embtier_status store_open_table(embtier_store *store, const char *name, embtier_table **table_out);
embtier_status store_list_tables(embtier_store *store, embtier_table **tables_out, size_t capacity,
                                 size_t *count_out);
embtier_status store_drop_table(embtier_store *store, const char *name);

/* ---- enter.c ---- */

/* Bracket a call that reads the features' tables, and one that writes them. Leave only after a
 * success. Leaving a write gives the status of the call. */
embtier_status store_enter(embtier_store *store, const struct feature *features, size_t count);
/* WOULD_WAIT if the catalog_lock is shut, or is waiting to be: calls under way may be reading the
 * SSD. */
embtier_status store_try_enter(embtier_store *store, const struct feature *features, size_t count);
void store_leave(embtier_store *store);
embtier_status store_enter_writing(embtier_store *store, const struct feature *features,
                                   size_t count);
embtier_status store_leave_writing(embtier_store *store, const struct feature *features,
                                   size_t count, embtier_status status);
/* Take the locks of a write, also in a store that takes none. */
embtier_status store_lock_tables(embtier_store *store, const struct feature *features,
                                 size_t count);
void store_unlock_tables(embtier_store *store, const struct feature *features, size_t count);

/* The same for one table. */
embtier_status table_enter(embtier_table *table);
void table_leave(embtier_table *table);
embtier_status table_enter_writing(embtier_table *table);
embtier_status table_leave_writing(embtier_table *table, embtier_status status);

/* EMBTIER_CORRUPT if the table has lost rows together with their keys. It then cannot say that a
 * key is absent, nor take a write, which might give a key a second record. */
embtier_status table_check_named(const embtier_table *table);

static inline void table_mark_changed(const embtier_table *table)
{
    if (!table->store->changed && !table->tentative) table->store->changed = true;
}

/* After table_mark_changed, so that an export which starts a new epoch commits the removal. */
static inline void table_mark_removal(embtier_table *table)
{
    table->removed_in_epoch = table->store->export_epoch;
}

/* ---- warm.c ---- */

embtier_status clone_check(const struct table_definition *definition, const embtier_table *source);
/* Needs commit_lock. */
embtier_status clone_rows(embtier_table *table, embtier_table *source);

/* ---- sizing.c ---- */

struct table_span {
    embtier_table *const *tables;
    size_t count;
};

/* Check that the batches of the added tables fit the first tier beside those of the kept ones, and
 * that beside PMEM both tiers are large enough to be of use to each. */
embtier_status sizing_check_batches(const embtier_store *store, struct table_span kept,
                                    struct table_span added);
embtier_status sizing_dram_for_rows(const embtier_store_options *options,
                                    const struct table_definition *definition, uint64_t rows,
                                    uint64_t *dram_bytes_out);
embtier_status sizing_describe(const embtier_store_options *options,
                               const struct table_definition *definition, uint64_t rows,
                               embtier_sizing *sizing_out);

/* ---- room.c ---- */

uint32_t placement_clock_shift(const embtier_store_options *options);
/* Advance the clock for a call, and give its tick. A lookup's rows are spared until the apply, and
 * a prefetch's until the lookup. A store of one tier keeps no scores, and gives NO_TICK. */
enum call_kind { CALL_WRITE, CALL_LOOKUP, CALL_PREFETCH, CALL_RELOAD };
struct touch placement_begin_call(embtier_table *table, size_t key_count, enum call_kind kind);
struct victim_rules victim_rules_for(const struct table_cache *cache);
/* With the stripe held exclusive. */
void placement_age_if_due(embtier_store *store, uint32_t stripe);
/* With the stripe held exclusive: free up to wanted slots in the table's part. Without may_evict it
 * uses only memory that holds no row. */
embtier_status cache_reserve(embtier_table *table, uint32_t stripe, size_t wanted, bool may_evict,
                             size_t *slots_out);
/* The same: free a run of that many pages of DRAM, where the part has that slab. */
bool placement_clear_dram(struct table_cache *cache, uint32_t stripe, uint32_t slab,
                          uint32_t pages);
/* With the stripe held: a cached row as a record that points at it, and the reverse. */
struct ssd_record cached_record(const struct table_cache *cache, uint32_t slot);
void cache_write(struct table_cache *cache, uint32_t slot, const struct ssd_record *record);
/* With the stripe held exclusive: drop a key's cached row. Gives whether it had one. */
bool cache_forget(struct table_cache *cache, uint64_t hash);

/* ---- promote.c ---- */

/* After a call, with the catalog_lock and no stripe held. */
void table_promote(embtier_table *table);

/* ---- persist.c: these do nothing unless PMEM is persistent ---- */

/* With the stripe held exclusive: these rows equal their keys' records. */
enum { CHECKSUM_ROWS = 64 };
void pmem_checksum_rows(struct table_cache *cache, const uint32_t *slots, size_t count);
/* The same for a key whose record has moved, if its row is cached and clean. */
void pmem_checksum_moved_row(struct table_cache *cache, uint64_t hash);
/* These two need the store to themselves, with no row dirty. */
void pmem_restore(embtier_store *store);
embtier_status pmem_save(embtier_store *store);

/* ---- hot_set.c: these do nothing without a hot_set_path ---- */

embtier_status hot_set_open(embtier_store *store);
embtier_status hot_set_reload(embtier_store *store);
void hot_set_stop(embtier_store *store);
/* It needs the store to itself. */
embtier_status hot_set_save(embtier_store *store);

/* ---- flush.c ---- */

/* With the stripe held exclusive: give the dirty ones among these rows to the log. */
enum { WRITE_BACK_ROWS = CHECKSUM_ROWS };
embtier_status cache_write_back(struct table_cache *cache, const uint32_t *slots, size_t count);
/* Do that for about so many dirty rows of one table, or with NULL of all, in one pass. UNTIL_CLEAN
 * makes as many passes as it takes, and needs their writes held off. */
#define ONE_PASS (UINT64_MAX - 1)
#define UNTIL_CLEAN UINT64_MAX
embtier_status store_flush(embtier_store *store, const embtier_table *table, uint64_t rows);

/* ---- lookup.c, contains.c and prefetch.c: after entering ---- */

embtier_status store_lookup(embtier_store *store, const struct feature *features, size_t count,
                            enum call_kind kind);
void counters_add(struct counters *counters, const struct lookup_tally *tally);
/* It enters by itself, and gives WOULD_WAIT, with no message, rather than wait for the SSD. */
#define WOULD_WAIT EMBTIER_INTERRUPTED
embtier_status store_try_lookup(embtier_store *store, const struct feature *features, size_t count);
embtier_status table_contains(embtier_table *table, const int64_t *keys, size_t count,
                              uint8_t *found_out);
embtier_status store_prefetch(embtier_store *store, const struct feature *features, size_t count);
/* If keys[positions[i]], or with NULL positions the keys, look like the keys of a prefetch that is
 * not done, see it through. */
void prefetch_await(embtier_table *table, const int64_t *keys, const uint32_t *positions,
                    size_t count);
/* With no call under way. */
void prefetch_stop(embtier_store *store);

/* ---- apply.c, gradients.c, upsert.c, prune.c: after entering to write, but for the norm ---- */

embtier_status store_apply(embtier_store *store, const struct feature *features, size_t count);
embtier_status store_gradient_norm(embtier_store *store, const struct feature *features,
                                   size_t count, double *norm_out);
embtier_status table_upsert(embtier_table *table, const int64_t *keys, size_t count,
                            const void *rows, const embtier_call_options *options);
/* Upsert rows that come down from the GPU. If used, they displace others under any policy. */
embtier_status table_put_records(embtier_table *table, const int64_t *keys,
                                 const struct ssd_record *records, size_t count, bool used);
embtier_status table_insert(embtier_table *table, const int64_t *keys, size_t count,
                            const void *rows, const embtier_call_options *options,
                            size_t *inserted_out);
/* Gives how many were present. It cannot fail. */
size_t table_remove(embtier_table *table, const int64_t *keys, size_t count);

embtier_status table_restrict(embtier_table *table, uint64_t rows, embtier_ranking by);
embtier_status table_expire(embtier_table *table, uint64_t older_than);
embtier_status table_remove_small(embtier_table *table, double min_norm);

/* ---- scan.c ---- */

embtier_status scan_open(embtier_table *table, embtier_scan **scan_out);
embtier_status scan_next(embtier_scan *scan, size_t capacity, int64_t *keys_out, void *rows_out,
                         size_t *count_out, const embtier_call_options *options);
void scan_close(embtier_scan *scan);

/* ---- commit.c ---- */

struct commit_request {
    const void *meta; /* NULL keeps the last. */
    size_t meta_bytes;
    bool only_if_changed;
    bool barrier_held; /* The caller has the whole of writes. */
    const struct staged_delta *delta;
};

/* A delta whose rows are in the log, but not yet in the tables. Its commit holds the tables of its
 * head. Once that is durable it calls prepare, and then publish with the whole catalog_lock. The
 * caller has the whole of writes, and compact_lock. */
struct staged_delta {
    const struct manifest *head;
    embtier_table **tables; /* In the head's order. */
    void (*prepare)(const struct staged_delta *delta);
    void (*publish)(const struct staged_delta *delta);
};

/* These need commit_lock. commit_locked compacts first, and draws on the reserve if the disk is
 * full. commit_once does neither. */
embtier_status commit_locked(embtier_store *store, const struct commit_request *request);
embtier_status commit_once(embtier_store *store, const struct commit_request *request);
/* Needs commit_lock. Make manifest the last commit, and give back the one that was. */
void store_swap_manifest(embtier_store *store, struct manifest *manifest);
embtier_status store_commit(embtier_store *store, const struct commit_request *request,
                            uint64_t *number_out);
embtier_status store_get_meta(embtier_store *store, void *meta_out, size_t capacity,
                              size_t *meta_bytes_out);
/* Commit what changed, if this is the writer, and keep that commit's files while lock is held. */
embtier_status store_pin_commit(embtier_store *store, bool seal, struct file_lock *lock,
                                uint64_t *number_out);

/* ---- files.c: the writer's directory. These need commit_lock. ---- */

/* C4. If the directory has moved, the writing ends: segments may have gone to another one. */
embtier_status files_check_place(embtier_store *store);
/* List the directory, and see that the next commit rewrites what is missing from it, or damaged
 * among so many manifests of the chain. */
embtier_status files_check(embtier_store *store, uint64_t manifests, struct listing *listing_out);
/* The same for the whole chain and, with footers, for every footer. */
embtier_status files_check_all(embtier_store *store, bool footers);
/* Remove the files that nothing needs, and fill the reserve. A failure shows in the health. */
void files_delete_obsolete(embtier_store *store);
/* The same after a commit, given the one before it and the listing that files_check made. */
void files_after_commit(embtier_store *store, const struct manifest *previous,
                        const struct listing *listing);
/* Claim the directory for the writer that has just loaded it. */
embtier_status files_start(embtier_store *store);

/* ---- full_disk.c ---- */

/* Before a write of up to that many keys, with the catalog_lock and no stripe held. EMBTIER_IO if
 * the log is paused, or the disk has no room for the rows that are changed already. */
embtier_status full_disk_admit(embtier_table *table, size_t key_count);

/* The rest need commit_lock. */

/* The size that the reserve should have. */
uint64_t full_disk_reserve_goal(embtier_store *store);
bool full_disk_is_near(embtier_store *store);
/* Commit with writes held off, then compact and commit again for as long as that frees
 * space. Only a failure of the first commit is returned. */
embtier_status full_disk_commit(embtier_store *store, const struct commit_request *request,
                                enum victim_kind victims);

/* ---- health.c ---- */

/* Record how an attempt at some upkeep ended. A failure's message is this thread's. */
void health_note(embtier_store *store, enum background_task kind, embtier_status status);
bool health_is_failing(embtier_store *store, enum background_task kind);
embtier_status store_check_health(embtier_store *store);

/* ---- compact.c ---- */

/* The log's size, in percent of what its live records need, above which compaction starts; and
 * above which a commit waits for it. Records and footers add a sixth to a row of 64 floats, so the
 * second keeps the disk under twice the rows' bytes. */
enum { BACKGROUND_PERCENT = 160, COMMIT_PERCENT = 168 };

/* Run a round. EMBTIER_FULL if the disk lacks the room: a victim's space returns only at the next
 * commit. Rows found damaged do not end it, and their cause is kept in damage. */
embtier_status compact_round(embtier_store *store, struct compaction round, struct failure *damage);
/* A round whose failure, unless it is for want of room, shows in the store's health. */
embtier_status compact_automatically(embtier_store *store, struct compaction round);
/* Rewrite the damaged segments, and compact until the log is within the bound that a commit
 * promises, as far as that works. */
void compact_for_commit(embtier_store *store);
embtier_status store_compact(embtier_store *store);

/* ---- lost_rows.c ---- */

/* Visit the keys that lead to a record set's records, by a pass over the key index. No stripe is
 * held during a visit. */
typedef embtier_status key_visit(void *context, uint64_t hash, uint64_t address);
embtier_status table_find_keys(embtier_table *table, const struct record_set *set, key_visit *visit,
                               void *context);
/* With compact_lock, after a segment's readable rows have moved: write each other row anew from
 * the host's cache or, if its record has a bit in damaged, as a mark that it is lost. It counts the
 * marks, and the rows that stay because they may yet be read. */
embtier_status lost_rows_replace(embtier_table *table, struct segment *segment,
                                 const uint64_t *damaged, uint64_t *marked_out,
                                 uint64_t *unread_out);
/* With no lock but commit_lock and writes: write anew the cached rows whose records a read has
 * found lost since the last call, before they are evicted. */
embtier_status lost_rows_rescue(embtier_store *store);

/* ---- background.c ---- */

embtier_status background_start(embtier_store *store);
void background_stop(embtier_store *store);
/* With no lock held: do the background's work here, if it has no thread. */
void background_catch_up(embtier_store *store);

/* ---- arrivals.c: in this order ---- */

/* old_out gets the key's address so far. After a failure, the record is still the caller's. */
embtier_status arrivals_add(struct arrivals *arrivals, embtier_table *table, uint64_t hash,
                            uint64_t address, bool same_row, uint64_t *old_out);
embtier_status arrivals_remove(struct arrivals *arrivals, embtier_table *table, uint64_t hash,
                               uint64_t address);
void arrivals_announce(struct arrivals *arrivals, embtier_table *table);
/* Needs the whole catalog_lock. */
void arrivals_enforce(struct arrivals *arrivals, embtier_table *table);
/* Move them into the key index if they are in force, and otherwise discard them. */
void arrivals_finish(struct arrivals *arrivals, embtier_table *table);

uint64_t arrivals_address(const struct arrivals *arrivals, const embtier_table *table,
                          uint64_t hash);

/* With the stripe held: where a key's record is, or 0; and whether its row may not be cached. */
static inline uint64_t table_address(const embtier_table *table, uint64_t hash)
{
    const struct arrivals *arrivals = table->arrivals;
    return arrivals ? arrivals_address(arrivals, table, hash)
                    : key_index_get(&table->log.index, hash);
}

static inline bool table_is_about_to_change(const embtier_table *table, uint64_t hash)
{
    const struct arrivals *arrivals = table->arrivals;
    return arrivals && !arrivals->active && key_index_get(&arrivals->changed, hash);
}

/* ---- load.c ---- */

/* Move the store to a stored commit, from the one that it has or from nothing. */
embtier_status store_load(embtier_store *store, uint64_t number);
embtier_status store_refresh(embtier_store *store);

/* ---- snapshot.c, delta_export.c, delta_apply.c, verify.c, stats.c ---- */

embtier_status store_snapshot(embtier_store *store, const char *path);
embtier_status store_restore(const char *snapshot_path, const char *path);
embtier_status store_export_delta(embtier_store *store, const char *file, const char *since_path);
embtier_status store_apply_delta(embtier_store *store, const char *file);
embtier_status store_verify(const char *path, const embtier_verify_options *options);
embtier_status store_repair(const char *path, const embtier_repair_options *options);
embtier_status store_stats(embtier_store *store, embtier_stats *stats_out);
embtier_status store_tier_stats(embtier_store *store, embtier_tier tier,
                                embtier_tier_stats *stats_out);
embtier_status table_info(embtier_table *table, embtier_table_info *info_out);

#endif
