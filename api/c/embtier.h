/* embtier: embedding tables larger than memory. This header is the reference manual.
 *
 * A store is a directory (or memory alone) that holds tables. A table maps every int64 key to a
 * row: dim weights, the optimizer's slots, a count of the applies that named it, and a timestamp
 * (the table's step at its last write). The hottest rows stay on a GPU if there is one, then in
 * DRAM, then in PMEM if there is any, and the rest in a log on the SSD.
 *
 * What holds for every call
 *   Results   The same calls in the same order give the same bits, whatever the budget, policy,
 *             thread count or CPU, and across a commit and reopen.
 *   Crashes   A store reopens at the last commit that returned, or at the one under way.
 *   Errors    A call returns a status, and embtier_last_error() says why. A failed call changes
 *             nothing, and succeeds once its cause, such as a full disk, is gone. Only after a
 *             failed sync does the store refuse writes until it is reopened; lookups go on. The
 *             library never prints or aborts.
 *   Damage    A damaged row gives EMBTIER_CORRUPT, never data, and the other rows can be read.
 *   Threads   Any call may run beside any other, except embtier_close and embtier_abandon. No row
 *             is torn and no update lost. A lookup beside a write sees each row before or after it.
 *   Fork      In a forked child, inherited handles give EMBTIER_FORKED and closing does nothing.
 *   Memory    The caller owns every array it passes, and none is kept after the call. Resident
 *             size, PMEM apart, is at most dram_bytes + 20 B per key on the SSD + 64 MiB + scratch
 *             in proportion to the calls under way. A steady run of large calls keeps its scratch.
 *   Structs   A struct begins with its own size, so that it can grow. Fill options with their
 *             _init call, as in embtier_store_options_init(&options, sizeof options), then change
 *             what you need: zero is a value. A NULL options pointer means the defaults. A call
 *             that fills a struct takes its sizeof too.
 *
 * Later releases
 *   A program keeps working with them, built again or not, and they open what this one stored.
 *   They may add calls, fields at the end of a struct, and values to an enum: treat any status but
 *   EMBTIER_OK as a failure, and expect a table to have a row type or optimizer that you do not
 *   know. They may raise a MAX below and lower a MIN, so size no array by one. They may change
 *   messages, the order of a scan, what is said here of speed and of the library's workings, and
 *   the defaults that change no result. */
#ifndef EMBTIER_H
#define EMBTIER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define EMBTIER_VERSION "0.1.0"

#define EMBTIER_MIN_DRAM_BYTES 1048576
#define EMBTIER_MIN_PMEM_BYTES 1048576
#define EMBTIER_MIN_GPU_BYTES 1048576
#define EMBTIER_MAX_DIM 16384
#define EMBTIER_MAX_TABLES 4096
#define EMBTIER_MAX_NAME_BYTES 255
#define EMBTIER_MAX_CALL_KEYS 1073741824
#define EMBTIER_MAX_FEATURES 65536
#define EMBTIER_MAX_META_BYTES 1073741824
#define EMBTIER_MAX_THREADS 256
#define EMBTIER_MAX_SHARDS 65536

typedef struct embtier_store embtier_store;
typedef struct embtier_table embtier_table;
typedef struct embtier_scan embtier_scan;
typedef struct embtier_simulation embtier_simulation;

/* ---- Errors and helpers ---- */

typedef enum {
    EMBTIER_OK = 0,
    EMBTIER_INVALID = 1,      /* A bad argument, such as a gradient that is not finite. */
    EMBTIER_NO_MEMORY = 2,    /* The system refused memory or a thread. */
    EMBTIER_FULL = 3,         /* Rows fit no tier, or a count such as the step is at its limit. */
    EMBTIER_IO = 4,           /* The file system or GPU failed, now or in an earlier call. */
    EMBTIER_CORRUPT = 5,      /* A file is damaged, cut short or missing. */
    EMBTIER_NOT_FOUND = 6,    /* No such store, table or file. */
    EMBTIER_EXISTS = 7,       /* The name is taken, or the directory holds something else. */
    EMBTIER_LOCKED = 8,       /* Another writer has the store open. */
    EMBTIER_READ_ONLY = 9,    /* A write through a reader. */
    EMBTIER_UNSUPPORTED = 10, /* A newer format, or a path that this machine or build lacks. */
    EMBTIER_FORKED = 11,      /* The handle belongs to the parent process. */
    EMBTIER_MISMATCH = 12,    /* A delta or snapshot belongs to another state or store. */
    EMBTIER_INTERRUPTED = 13  /* The interrupt check asked the call to stop. */
} embtier_status;

/* Structs hold enums as 32 bits, so this refuses -fshort-enums. */
typedef char embtier_enum_size_check[sizeof(embtier_status) == 4 ? 1 : -1];

/* The message of this thread's latest failure. Its next call may change it, even by succeeding. */
const char *embtier_last_error(void);

/* Let this thread's long calls be stopped, as by Ctrl-C. They ask should_stop about fifty times a
 * second, on this thread, and on true give EMBTIER_INTERRUPTED and change nothing. They are open,
 * refresh, compact, snapshot, restore, the delta calls, verify, repair, reshard, pruning and the
 * warm start. Any call that compacts may ask too, and then only cuts that short. should_stop must
 * not call embtier. NULL ends the asking. */
void embtier_set_interrupt_check(bool (*should_stop)(void *context), void *context);

/* The version of the library that is loaded. */
const char *embtier_version(void);

/* Read a size such as "4096", "512MiB" or "1.5GB". Letter case is ignored. KB, MB, GB and TB are
 * powers of 1000; KiB to TiB, and the bare letters K to T, are powers of 1024. */
embtier_status embtier_parse_size(const char *text, uint64_t *bytes_out);

/* The key of a text id: XXH3-64 of its bytes. Among n distinct texts, some two share a key with
 * odds of n * n / 2^65: 1 in 3,700 at 100 million. */
int64_t embtier_hash_text(const char *text, size_t text_bytes);

/* The same for many, laid out as in Arrow: text i runs from texts[offsets[i]] up to
 * texts[offsets[i + 1]]. */
embtier_status embtier_hash_texts(const char *texts, const int64_t *offsets, size_t text_count,
                                  int64_t *keys_out);

/* ---- Stores ---- */

/* Which rows leave a tier first. A policy changes speed, never a result. */
typedef enum {
    EMBTIER_POLICY_LFU = 0,      /* The least often used of late. It resists scans. */
    EMBTIER_POLICY_LRU = 1,      /* The least recently used. */
    EMBTIER_POLICY_TIMESTAMP = 2 /* The least recently written. */
} embtier_policy;

/* AUTO takes the fastest path that works, and the stats name it. Any other choice that cannot be
 * had gives EMBTIER_UNSUPPORTED. */
typedef enum { EMBTIER_IO_AUTO = 0, EMBTIER_IO_URING = 1, EMBTIER_IO_PREAD = 2 } embtier_io_path;

typedef enum {
    EMBTIER_SIMD_AUTO = 0,
    EMBTIER_SIMD_SCALAR = 1,
    EMBTIER_SIMD_AVX2 = 2,
    EMBTIER_SIMD_AVX512 = 3,
    EMBTIER_SIMD_NEON = 4
} embtier_simd_path;

/* Where PMEM comes from. Each needs its library at run time, and a build that has not switched it
 * off. Both work on an ordinary directory too. */
typedef enum {
    /* Volatile: a nameless file in pmem_path, or with no path a KMEM or CXL memory node. */
    EMBTIER_PMEM_MEMKIND = 0,
    /* Persistent: the file embtier.pmem in pmem_path, for one open store at a time. The next open
     * keeps each row of it that is still the committed one. */
    EMBTIER_PMEM_LIBPMEM = 1
} embtier_pmem_kind;

#define EMBTIER_STORED_MAX_BATCH UINT64_MAX

typedef struct {
    size_t size;
    const char *path; /* The directory. NULL, the default, keeps the store in memory alone. */
    uint64_t
        dram_bytes; /* For all tables' cached rows, their indexes and the log's buffers. It is
                       touched as it fills. It may be 0 if there is another tier. Default 1 GiB. */
    embtier_policy policy; /* Default LFU. */
    uint32_t threads; /* That work on one call, the caller included. Default: the CPUs, up to 8. */
    embtier_io_path io_path;
    embtier_simd_path simd_path;
    uint64_t max_batch; /* Stands in for every stored table's max_batch during this open; 0 skips
                           the check. Default EMBTIER_STORED_MAX_BATCH. */
    uint64_t segment_bytes; /* The size of a log file, from 64 KiB to 1 GiB. The default, 0, lets it
                               grow with the table. */
    bool readonly;       /* Open as a reader, beside the writer if there is one. Default false. */
    bool create;         /* Make the store if the directory is absent or empty. Default true. */
    bool background;     /* Write, compact and prefetch on threads of the store's own. If false the
                            calls do that, in an order that repeats when threads is 1. Default true. */
    uint64_t pmem_bytes; /* A tier between DRAM and the SSD. A row is in DRAM or in PMEM, so their
                            sizes add. Default 0, for none. */
    const char *pmem_path; /* A directory that exists, best on a DAX file system. Default NULL. */
    embtier_pmem_kind pmem_kind; /* Default memkind. */
    const char *hot_set_path; /* A file in which embtier_close lists the cached keys, and from which
                                 the next open reloads them in the background. Default NULL. */
    uint32_t gpu_device;      /* As CUDA numbers them. Default 0. */
    uint64_t gpu_bytes; /* A cache in that device's memory, in front of the other tiers. The open
                           takes all of it, and calls take scratch beside it. Such a store runs one
                           call on rows at a time, and its lookups wait for commits as writes do.
                           Default 0, for none. */
} embtier_store_options;

void embtier_store_options_init(embtier_store_options *options, size_t size);

/* Open a store at its last commit. Opening never wipes what is there, and reads keys, not rows.
 * A store has one writer and any number of readers, in any processes. A damaged store opens as long
 * as its last commit's manifests can be read: embtier_check_health says what the open found.
 *
 * Returns: EMBTIER_LOCKED for a second writer; EMBTIER_EXISTS if the directory holds something
 *          else; EMBTIER_NOT_FOUND if there is no store and none may be made; EMBTIER_UNSUPPORTED
 *          for a newer format; EMBTIER_CORRUPT if a manifest is lost, or the files of two stores
 *          are mixed; EMBTIER_FULL if the tables' max_batch does not fit the first tier (readers
 *          skip that check); EMBTIER_IO if a writer may not write there. No file of the store is
 *          touched in any of these cases. PMEM that cannot be had gives EMBTIER_NOT_FOUND (no
 *          directory), EMBTIER_IO (no space), EMBTIER_LOCKED or EMBTIER_UNSUPPORTED (not in the
 *          build, or no library or node). A GPU gives EMBTIER_UNSUPPORTED if it or the build's CUDA
 *          is not there, and EMBTIER_NO_MEMORY if it has too little free. */
embtier_status embtier_open(const embtier_store_options *options, embtier_store **store_out);

/* Commit what changed, keeping the last meta, and free the store with its tables and scans.
 * It frees them even if the commit fails, so call embtier_commit first to be able to try again.
 * After the commit it checks the store's metadata and rewrites what is damaged, saves the hot set,
 * and moves the rows of DRAM to persistent PMEM. NULL is allowed. */
embtier_status embtier_close(embtier_store *store);

/* Free the store, discarding all since the last commit. NULL is allowed. */
void embtier_abandon(embtier_store *store);

/* ---- Tables ---- */

/* Formulas and defaults are PyTorch's, but row-wise Adagrad is FBGEMM's and FTRL is Keras's.
 * docs/reference/optimizers.md spells them out. All are lazy: a row and its slots move only when an
 * apply names it, and t is the table's step. Each slot is dim floats unless said, in the order
 * given. */
typedef enum {
    EMBTIER_SGD = 0,             /* Slots: with momentum, its buffer. */
    EMBTIER_ADAGRAD = 1,         /* The sum of squares. */
    EMBTIER_ROWWISE_ADAGRAD = 2, /* One float: the sum of mean squares. */
    EMBTIER_ADAM = 3,            /* The first and second moments; with amsgrad, the maximum. */
    EMBTIER_ADAMW = 4,           /* As Adam. */
    EMBTIER_RMSPROP = 5, /* The mean square; if centered, the mean; with momentum, its buffer. */
    EMBTIER_FTRL = 6     /* The accumulator, then the linear term. */
} embtier_optimizer_kind;

/* A kind refuses a field that it does not use, unless that is 0. */
typedef struct {
    size_t size;
    embtier_optimizer_kind kind;
    bool nesterov;              /* SGD with momentum. */
    bool amsgrad;               /* The Adams. */
    bool centered;              /* RMSprop. */
    double lr;                  /* Default 0.001; the Adagrads and RMSprop 0.01. */
    double eps;                 /* Adagrad 1e-10; row-wise Adagrad, the Adams and RMSprop 1e-8. */
    double initial_accumulator; /* The Adagrads 0, FTRL 0.1. */
    double weight_decay;        /* All but FTRL. Default 0; AdamW 0.01. */
    double momentum;            /* SGD and RMSprop. Default 0. */
    double lr_decay;            /* Adagrad. Default 0. */
    double beta1, beta2;        /* The Adams. Default 0.9 and 0.999. */
    double alpha;               /* RMSprop. Default 0.99. */
    double lr_power;            /* FTRL: -0.5, the default, or 0. */
    double l1, l2, l2_shrinkage, beta; /* FTRL. Default 0. */
} embtier_optimizer;

void embtier_optimizer_init(embtier_optimizer *optimizer, size_t size, embtier_optimizer_kind kind);

/* An absent key reads as its initial value: a pure function of (seed, key, column). */
typedef enum {
    EMBTIER_CONSTANT = 0,        /* value */
    EMBTIER_UNIFORM = 1,         /* from low to high */
    EMBTIER_NORMAL = 2,          /* mean, std */
    EMBTIER_TRUNCATED_NORMAL = 3 /* a normal of (mean, std), cut at two std from the mean */
} embtier_initializer_kind;

typedef struct {
    size_t size;
    embtier_initializer_kind kind;
    double value;     /* Default 0. */
    double low, high; /* Default -0.05 and 0.05. */
    double mean, std; /* Default 0 and 0.01. */
} embtier_initializer;

void embtier_initializer_init(embtier_initializer *initializer, size_t size,
                              embtier_initializer_kind kind);

/* How weights are stored. Slots are always float32. */
typedef enum {
    /* Calls give and take these four as float32. An upsert rounds to the nearest. */
    EMBTIER_FLOAT32 = 0,
    EMBTIER_FLOAT16 = 1,  /* An apply rounds stochastically, and stops at +-65504. */
    EMBTIER_BFLOAT16 = 2, /* An apply rounds stochastically. */
    EMBTIER_INT8 = 3,     /* A byte for each weight, and a scale and bias for the row. No apply. */
    /* Plain values, given and taken as they are. They have no apply, pooling or max_norm, and their
     * initializer is a constant, by default 0. */
    EMBTIER_INT32 = 4,
    EMBTIER_INT64 = 5,
    EMBTIER_FLOAT64 = 6
} embtier_row_type;

typedef struct {
    size_t size;
    uint32_t dim;              /* Weights in a row, 1 to EMBTIER_MAX_DIM. It has no default. */
    embtier_row_type row_type; /* Default float32. */
    const embtier_optimizer *optimizer;     /* NULL: SGD with its defaults. */
    const embtier_initializer *initializer; /* NULL: a normal with its defaults. */
    uint32_t admit_after; /* An absent key gets a row at the apply that names it for this many
                             times. Until then it has an exact count, which commits and expires as a
                             row does, and which an upsert or remove clears. Default 1. */
    bool exist_ok; /* Return the table of that name if there is one, and its options are these. */
    bool has_seed;
    uint64_t seed; /* A seed of 0 needs has_seed. With none, it is the hash of the name. */
    uint64_t
        max_batch; /* The most keys in one training step. All tables' batches must fit the first
                      tier together, so that an apply finds the rows just looked up. A larger call
                      still works, and the stats count it. The default, 0, declares none. */
} embtier_table_options;

void embtier_table_options_init(embtier_table_options *options, size_t size);

/* Add a table. Like any change, it lasts from the next commit. The name is 1 to 255 bytes with no
 * control characters. The handle belongs to the store, and is valid until the store is freed.
 *
 * Returns: EMBTIER_EXISTS if the name is taken (with exist_ok: if an option differs);
 *          EMBTIER_FULL if max_batch does not fit, with the budget that would do in the message. */
embtier_status embtier_table_create(embtier_store *store, const char *name,
                                    const embtier_table_options *options,
                                    embtier_table **table_out);

/* Add a table that starts with the rows of source, which may belong to another store: a warm start.
 * It streams, and the store's commits wait for it. NULL options stand for all of the source's.
 * Otherwise a dim of 0, a NULL optimizer or initializer and no seed stand for the source's, but
 * row_type, max_batch and admit_after are as given: embtier_get_table_info has the source's.
 * Weights and counts carry over, and keys that wait for admission do not. Slots, timestamps and
 * the step carry over if the optimizer keeps the same slots; otherwise they start afresh. With
 * exist_ok, a table that exists with these options is returned, and no row is copied. */
embtier_status embtier_table_create_from(embtier_store *store, const char *name,
                                         const embtier_table_options *options,
                                         embtier_table *source, embtier_table **table_out);

/* Find a table by name, or give EMBTIER_NOT_FOUND. */
embtier_status embtier_table_open(embtier_store *store, const char *name,
                                  embtier_table **table_out);

/* Fill tables_out with up to capacity tables, oldest first. count_out gets how many there are. */
embtier_status embtier_table_list(embtier_store *store, embtier_table **tables_out, size_t capacity,
                                  size_t *count_out);

/* Remove a table and its rows. Calls through its handle and scans then give EMBTIER_NOT_FOUND. Its
 * disk space returns at the next commit, and its memory too, but for 8 bytes that keep the handle
 * valid and what embtier_get_table_info pointed at. */
embtier_status embtier_table_drop(embtier_store *store, const char *name);

/* The pointers are valid as long as the handle. The optimizer and initializer are the library's,
 * and may be longer than this header's: pass the pointers on as they are, or set a copy's size to
 * its own sizeof. */
typedef struct {
    size_t size;
    const char *name;
    const embtier_optimizer *optimizer;
    const embtier_initializer *initializer;
    uint32_t dim;
    uint32_t slot_floats; /* The optimizer's state in each row. */
    uint64_t seed;
    uint64_t max_batch;
    uint64_t rows; /* Keys present, in all tiers. */
    uint64_t step; /* Applies so far. */
    embtier_row_type row_type;
    uint32_t stored_bytes; /* Of a row's weights, as docs/internals/format.md lays them out. */
    uint32_t admit_after;
    uint64_t waiting_keys; /* Counted by admit_after, and not yet admitted. */
} embtier_table_info;

embtier_status embtier_get_table_info(embtier_table *table, embtier_table_info *info_out,
                                      size_t size);

/* Set the step, below 2^56. With the slots, counts and timestamps of an upsert, this restores all
 * of a table that was exported. */
embtier_status embtier_set_step(embtier_table *table, uint64_t step);

/* The dram_bytes at which a store with these options caches that many rows of such a table, in
 * DRAM and any PMEM together, and accepts its max_batch. */
embtier_status embtier_dram_for_rows(const embtier_store_options *store_options,
                                     const embtier_table_options *table_options, uint64_t rows,
                                     uint64_t *dram_bytes_out);

/* ---- Rows ----
 *
 * Rows and gradients are dim values to a key, in the order of the keys. They are float32, but for
 * tables of plain values. Every int64 is a key, and keys may repeat. An array with no entries, but
 * for offsets, may be NULL. */

/* With device memory, all of a call's arrays are on the store's GPU: keys, offsets, rows, gradients
 * and those of the options. The call runs on the stream, after the work already there, and is over
 * when it returns. It gives EMBTIER_UNSUPPORTED with no GPU tier, and so does a scan. */
typedef enum { EMBTIER_MEMORY_HOST = 0, EMBTIER_MEMORY_DEVICE = 1 } embtier_memory;

typedef enum { EMBTIER_MISSING_INITIAL = 0, EMBTIER_MISSING_ZEROS = 1 } embtier_missing;

/* How a bag's rows r, with weights w, become one. An empty bag, or a divisor of 0, gives zeros. */
typedef enum {
    EMBTIER_SUM = 0,  /* sum(w * r), in order of appearance */
    EMBTIER_MEAN = 1, /* that, over sum(w) */
    EMBTIER_SQRTN = 2 /* that, over sqrt(sum(w * w)) */
} embtier_combiner;

#define EMBTIER_TABLE_LR (-1e300)

/* Each call reads the fields that name it; "lookup" and "apply" include the pooled and many-table
 * forms. The arrays are optional, with an entry for each key. */
typedef struct {
    size_t size;
    embtier_memory memory;     /* Where the call's arrays are. */
    embtier_missing missing;   /* lookup: what an absent key reads as. */
    void *stream;              /* The cudaStream_t for device memory: one for a whole call. */
    const int32_t *int32_keys; /* Any call that takes keys: stands for them, if they are NULL. */
    uint8_t *found;            /* lookup, insert: set to 1 where the key was present, else 0. */

    /* lookup and apply: */
    const float *weights;      /* Pooled: each key's weight in its bag. NULL gives all 1. */
    embtier_combiner combiner; /* Pooled. Default sum. */
    bool has_padding_key;      /* Needed for a padding_key of 0. */
    int64_t padding_key;       /* Reads as zeros, counts in no bag, and takes no gradient. */
    uint64_t row_stride;       /* Values from one row of rows_out or gradients to the next, so that
                                  features can share a matrix. The default, 0, stands for dim. Other calls
                                  refuse it. */
    double max_norm; /* lookup: a row of a larger L2 norm is scaled down to it, before pooling.
                        What is stored stays, and an apply ignores it. Default INFINITY. */

    /* apply. Each key's summed gradient is scaled, clipped by value, then by norm: */
    double lr;             /* This step's rate. Default EMBTIER_TABLE_LR: the optimizer's. */
    double gradient_scale; /* Default 1. */
    double clip_value;     /* The most that a column may be, either way. Default INFINITY. */
    double clip_norm;      /* The most that the key's L2 norm may be. Default INFINITY. */

    /* scan writes these, and upsert and insert read them: */
    bool stored_rows;     /* Rows are the stored_bytes of each, not converted. */
    float *slots;         /* slot_floats for each key. */
    uint32_t *counts;     /* They stop at UINT32_MAX. */
    uint64_t *timestamps; /* Below 2^56. */

    /* scan: if not NULL, damaged rows are passed over, and their number is added to this. */
    uint64_t *damaged_rows;
} embtier_call_options;

void embtier_call_options_init(embtier_call_options *options, size_t size);

/* Copy the weights of each key into rows_out. An absent key reads as its initial value and stays
 * absent: a lookup changes no data.
 *
 * Returns: EMBTIER_CORRUPT if a row fails its checksum. After a failure rows_out is unspecified. */
embtier_status embtier_lookup(embtier_table *table, const int64_t *keys, size_t key_count,
                              void *rows_out, const embtier_call_options *options);

/* Take one optimizer step, even with no keys. The gradients of a repeated key are summed in order
 * of appearance, then applied once. An absent key starts from its initial value. The table's step
 * advances, and the rows are stamped with it: the first apply stamps 1.
 *
 * Returns: EMBTIER_INVALID if a gradient, or a key's sum, is not finite, or if the step would turn
 *          a finite weight or slot into infinity or NaN; EMBTIER_FULL if a store with no directory
 *          has no room for the new keys, or the step is 2^56 - 1; EMBTIER_CORRUPT as for lookup. */
embtier_status embtier_apply(embtier_table *table, const int64_t *keys, size_t key_count,
                             const float *gradients, const embtier_call_options *options);

/* Set the weights of each key; the last duplicate wins. Unless the options carry them, the slots
 * start afresh, the count is 0 and the timestamp is the table's step. The old row is never read, so
 * this also repairs a damaged one.
 *
 * Returns: EMBTIER_FULL as for apply; EMBTIER_INVALID if a narrow row type cannot hold a value. */
embtier_status embtier_upsert(embtier_table *table, const int64_t *keys, size_t key_count,
                              const void *rows, const embtier_call_options *options);

/* Upsert only the keys that are absent; the first duplicate wins. inserted_out, if not NULL, gets
 * how many there were. */
embtier_status embtier_insert(embtier_table *table, const int64_t *keys, size_t key_count,
                              const void *rows, size_t *inserted_out,
                              const embtier_call_options *options);

/* Remove the keys that are present, damaged or not. removed_out, if not NULL, gets how many. */
embtier_status embtier_remove(embtier_table *table, const int64_t *keys, size_t key_count,
                              size_t *removed_out, const embtier_call_options *options);

/* Set found_out to 1 where the key is present, else 0. It reads nothing from the SSD. */
embtier_status embtier_contains(embtier_table *table, const int64_t *keys, size_t key_count,
                                uint8_t *found_out, const embtier_call_options *options);

/* Start bringing these keys' rows into memory, and return at once. The rows are then spared until
 * they are looked up, and a lookup of the same keys waits for the reads rather than repeat them. It
 * is a hint: it changes no result, a failed read is left for the lookup to report, and it is
 * dropped if a million keys are waiting already. */
embtier_status embtier_prefetch(embtier_table *table, const int64_t *keys, size_t key_count,
                                const embtier_call_options *options);

/* Begin a pass over a table, in no set order. It reads the log in sequence and leaves the cache as
 * it is. Each key that is present throughout comes once, with a row that it had at some time since
 * the scan began. An open scan keeps log files from being freed. */
embtier_status embtier_scan_open(embtier_table *table, embtier_scan **scan_out);

/* Give up to capacity more keys and their weights. count_out is 0 only at the end. rows_out may be
 * NULL. One thread at a time may use a scan. After a failure it stands where it stood. */
embtier_status embtier_scan_next(embtier_scan *scan, size_t capacity, int64_t *keys_out,
                                 void *rows_out, size_t *count_out,
                                 const embtier_call_options *options);

/* NULL is allowed. Closing the store closes its scans. */
void embtier_scan_close(embtier_scan *scan);

/* ---- Bags ----
 *
 * Bag b is keys[offsets[b]] up to keys[offsets[b + 1]]. So offsets has bag_count + 1 entries,
 * starts at 0, never falls, and ends at key_count; any other gives EMBTIER_INVALID. Rows and
 * gradients are dim floats to a bag. */

/* Look the keys up and combine each bag's rows, straight from where they lie. */
embtier_status embtier_lookup_pooled(embtier_table *table, const int64_t *keys, size_t key_count,
                                     const int64_t *offsets, size_t bag_count, float *rows_out,
                                     const embtier_call_options *options);

/* An apply in which each key takes its bag's gradient, times its weight over the bag's divisor. */
embtier_status embtier_apply_pooled(embtier_table *table, const int64_t *keys, size_t key_count,
                                    const int64_t *offsets, size_t bag_count,
                                    const float *gradients, const embtier_call_options *options);

/* Write the gradient of each key's weight, given those of the bags. It reads rows as the pooled
 * lookup with these options does, so call it before the apply. */
embtier_status embtier_weight_gradients(embtier_table *table, const int64_t *keys, size_t key_count,
                                        const int64_t *offsets, size_t bag_count,
                                        const float *gradients, float *weight_gradients_out,
                                        const embtier_call_options *options);

/* ---- Many features in one call ---- */

/* The arguments of one lookup or apply. Set size to sizeof, and zero what is not used. */
typedef struct {
    size_t size;
    embtier_table *table;
    const int64_t *keys;
    size_t key_count;
    const int64_t *offsets; /* NULL if the feature is not pooled. */
    size_t bag_count;
    void *rows_out;         /* For a lookup. */
    const float *gradients; /* For an apply. */
    const embtier_call_options *options;
} embtier_feature;

/* Look up all the features, with one wait for the SSD for each million keys. Their tables belong to
 * the store, and several may share one. */
embtier_status embtier_lookup_many(embtier_store *store, const embtier_feature *features,
                                   size_t feature_count);

/* The same, for a thread that must not wait for the SSD, such as an event loop. If it would have
 * to, done_out gets false, the rows are unspecified and the stats count nothing: hand the features
 * to a thread that may wait. It may be false for rows in memory too, as it is with a GPU tier, and
 * for a writer with PMEM. */
embtier_status embtier_try_lookup_many(embtier_store *store, const embtier_feature *features,
                                       size_t feature_count, bool *done_out);

/* Take one step on each table that is named: on all of them, or after a failure on none. Features
 * that share a table have their gradients summed, in order, and must agree on lr, gradient_scale
 * and the clipping. */
embtier_status embtier_apply_many(embtier_store *store, const embtier_feature *features,
                                  size_t feature_count);

/* Prefetch for a lookup of these features. Only their tables and keys are read. */
embtier_status embtier_prefetch_many(embtier_store *store, const embtier_feature *features,
                                     size_t feature_count);

/* Give the L2 norm, over all tables, of the summed gradients that embtier_apply_many would take,
 * before scaling and clipping. It is not finite if one of them is not. For clipping by a global
 * norm, pass gradient_scale = fmin(1, limit / norm) to the apply. No row is read. */
embtier_status embtier_gradient_norm(embtier_store *store, const embtier_feature *features,
                                     size_t feature_count, double *norm_out);

/* ---- Pruning ----
 *
 * These stream, with a bit of memory for each record in the log, and need no disk space. They hold
 * off the table's other writes and all commits. removed_out may be NULL. */

typedef enum { EMBTIER_BY_FREQUENCY = 0, EMBTIER_BY_TIMESTAMP = 1 } embtier_ranking;

/* Keep that many rows: those of the highest counts or timestamps, and in a tie the smaller keys.
 * It reads footers, not rows. */
embtier_status embtier_restrict(embtier_table *table, uint64_t rows, embtier_ranking by,
                                uint64_t *removed_out);

/* Remove the rows where step - timestamp > older_than, and the counts of admit_after likewise.
 * removed_out counts rows alone. It reads footers, not rows. */
embtier_status embtier_expire(embtier_table *table, uint64_t older_than, uint64_t *removed_out);

/* Remove the rows whose weights have an L2 norm below min_norm. It reads every row. */
embtier_status embtier_remove_small(embtier_table *table, double min_norm, uint64_t *removed_out);

/* ---- Commits, snapshots and deltas ---- */

/* Make all tables durable together, with the caller's meta bytes (a data position, say, or the
 * dense weights). A commit holds whole calls only. Writes wait while it gathers the changed rows;
 * lookups do not. number_out, if not NULL, gets the commit's number: 1 for the first. A store with
 * no directory only counts the commit and keeps the meta.
 *
 * On a full disk it fails with EMBTIER_IO, and the changed rows stay in memory for the next try.
 * The store holds some space back for a commit that frees space, as after a drop or pruning. Such a
 * commit also compacts, and may then take several numbers. */
embtier_status embtier_commit(embtier_store *store, const void *meta, size_t meta_bytes,
                              uint64_t *number_out);

/* Copy up to capacity bytes of the last commit's meta. meta_bytes_out gets its whole length. */
embtier_status embtier_get_meta(embtier_store *store, void *meta_out, size_t capacity,
                                size_t *meta_bytes_out);

/* Rewrite the log files that hold dead rows, then commit, keeping the last meta. The space returns
 * unless a reader, scan or snapshot still holds it. Compaction also runs by itself.
 *
 * Returns: EMBTIER_IO if the disk has too little room to go on; EMBTIER_CORRUPT if it found a
 *          damaged row, whose key stays marked as lost. What could be done is committed, and the
 *          store works on. */
embtier_status embtier_compact(embtier_store *store);

/* Move a reader to the newest commit, at a cost that follows what changed. Cached rows that did not
 * change stay cached. Each call on the store sees the old commit or the new one, never a mix. For a
 * writer it does nothing. */
embtier_status embtier_refresh(embtier_store *store);

/* Commit, keeping the last meta, and make path a store of its own that holds that commit. A reader
 * takes the commit that it stands at. Every row is checked, and then the files are hard-linked, or
 * copied across file systems. The snapshot appears whole or not at all.
 *
 * Returns: EMBTIER_EXISTS unless path is absent, or an empty directory that a rename can replace:
 *          not a link or a mount point; EMBTIER_CORRUPT if the commit has damage that a writer
 *          cannot rewrite. */
embtier_status embtier_snapshot(embtier_store *store, const char *path);

/* Make a new store at path from a snapshot (or any store's last commit), which stays as it is.
 * Returns as embtier_snapshot does. */
embtier_status embtier_restore(const char *snapshot_path, const char *path);

/* Commit, keeping the last meta, and write to file all that differs from a snapshot: rows with
 * their state, removed keys, tables added and dropped, steps and meta. A reader exports the commit
 * that it stands at. The file appears whole or not at all, and replaces any of that name.
 *
 * The next snapshot through this handle remembers where the delta ended. A delta since that
 * snapshot applies at either state, so the two calls leave no gap, whatever is written between.
 *
 * Returns: EMBTIER_MISMATCH unless since_path holds an earlier commit of this store, made within
 *          the last 65,536 times that a writer opened it. */
embtier_status embtier_export_delta(embtier_store *store, const char *file, const char *since_path);

/* Bring a store from a delta's base to its end, in all tables, and commit. Writes wait. Lookups go
 * on at the base until the end is durable. The file is checked in full first.
 *
 * Returns: EMBTIER_MISMATCH if the store is not exactly at the base, as when a delta is out of
 *          order; EMBTIER_CORRUPT if the file is damaged or cut short; EMBTIER_FULL if a new
 *          table's max_batch does not fit, which the store's max_batch option overrides. */
embtier_status embtier_apply_delta(embtier_store *store, const char *file);

/* One finding of embtier_verify or embtier_repair, valid during the callback. */
typedef struct {
    size_t size;
    const char *file;  /* Its name within the store. */
    const char *table; /* NULL for a manifest. */
    const char *cause;
    const int64_t *keys; /* Whose rows are lost. */
    size_t key_count;
    uint64_t unnamed_rows; /* Lost rows whose keys are lost too. */
} embtier_damage;

typedef struct {
    size_t size;
    void *context;
    void (*on_damage)(void *context, const embtier_damage *damage);
    void (*on_progress)(void *context, uint64_t rows_done, uint64_t rows_total);
} embtier_verify_options;

void embtier_verify_options_init(embtier_verify_options *options, size_t size);

/* Read every live row and all metadata of the last commit against their checksums. It changes
 * nothing, may run beside a writer, and works on a store too damaged to open.
 *
 * Returns: EMBTIER_CORRUPT if it found damage. That includes rows that the disk twice failed to
 *          read. EMBTIER_IO if it cannot open a file. */
embtier_status embtier_verify(const char *path, const embtier_verify_options *options);

#define EMBTIER_NEWEST_COMMIT UINT64_MAX

typedef struct {
    size_t size;
    void *context;
    void (*on_damage)(void *context, const embtier_damage *damage);
    void (*on_progress)(void *context, uint64_t rows_done, uint64_t rows_total);
    /* The commit to keep, where the newest is beyond repair or two stores are mixed. The files of
     * all other commits are removed. Default EMBTIER_NEWEST_COMMIT, which never goes back. */
    uint64_t to_commit;
} embtier_repair_options;

void embtier_repair_options_init(embtier_repair_options *options, size_t size);

/* Verify a store that no writer has open, rewrite its damaged files, and commit. The keys of lost
 * rows go to on_damage and are then removed, so they read as absent. A sound store is left alone.
 *
 * Returns: EMBTIER_OK if the store is sound now; EMBTIER_CORRUPT if it needs a to_commit, with the
 *          choices in the message; EMBTIER_INVALID for a to_commit that it does not need. */
embtier_status embtier_repair(const char *path, const embtier_repair_options *options);

/* ---- Shards ----
 *
 * Several stores share a table out if each has it, with the same options, and no key is in two. */

/* Give each key's shard, from 0 to shard_count - 1: h * shard_count / 2^64, rounded down, where h
 * is the XXH3-64 of the key's 8 little-endian bytes. Stored shards rely on it, so it is frozen. */
embtier_status embtier_shard_keys(const int64_t *keys, size_t key_count, uint32_t shard_count,
                                  uint32_t *shards_out);

/* The callbacks run on the calling thread. */
typedef struct {
    size_t size;
    bool drop_meta; /* Give the new stores no meta, whatever the sources have. Default false. */
    void *context;
    /* Stands in for embtier_shard_keys. A status other than EMBTIER_OK ends the call with that. */
    embtier_status (*partition)(void *context, const int64_t *keys, size_t key_count,
                                uint32_t shard_count, uint32_t *shards_out);
    /* These count the keys that wait for admission too. */
    void (*on_progress)(void *context, uint64_t rows_done, uint64_t rows_total);
    bool partial;              /* The sources may be only some of the shards. Default false. */
    double *missing_share_out; /* If not NULL, gets the share of the hash's range that they lack. */
} embtier_reshard_options;

void embtier_reshard_options_init(embtier_reshard_options *options, size_t size);

/* Make a new store at each target path, and put each key of the sources' last commits into the
 * target of its shard. A NULL target is left out, so that each host can make its own. All tables
 * carry over to the bit, with slots, counts, timestamps, the step and the keys that wait for
 * admission. Each target gets the meta of the sources that have any.
 *
 * It streams, with RAM for the key indexes of one source and all the targets. The sources stay as
 * they are. No target appears until all are durable, and a failure leaves none.
 *
 * Returns: EMBTIER_MISMATCH if the sources differ in tables, options, steps or meta, if two have
 *          the same key, or if a gap in the keys' hashes shows that one was left out;
 *          EMBTIER_EXISTS as embtier_snapshot does, or if a target is named twice. */
embtier_status embtier_reshard(const char *const *source_paths, size_t source_count,
                               const char *const *target_paths, size_t target_count,
                               const embtier_reshard_options *options);

/* ---- Statistics ----  Counters run from the open. */

typedef struct {
    size_t size;
    const char *io_path;   /* "io_uring", "pread", or "none" with no directory. */
    const char *simd_path; /* "avx512", "avx2", "neon" or "scalar". */
    const char *policy;    /* "lfu", "lru" or "timestamp". */
    bool direct_io;        /* False where the file system refuses O_DIRECT. */
    bool huge_pages;       /* Whether the kernel offers them to the cache. */
    bool refusing_writes;  /* A sync, or the GPU, failed: reopen the store. */
    uint32_t threads;
    uint32_t format_version;
    uint64_t commit; /* The number of the last commit. */
    uint64_t tables;
    uint64_t rows;
    uint64_t dram_budget_bytes;
    uint64_t lookups;         /* Keys given to lookup: the tiers' hits, plus absent. */
    uint64_t absent;          /* Those that no tier had. */
    uint64_t misses;          /* Each lookup's distinct keys that were absent or on the SSD. */
    uint64_t oversized_calls; /* Lookups and applies of more keys than max_batch. */
    uint64_t evictions;       /* Rows that left DRAM or PMEM for the SSD, to make room. */
    uint64_t dirty_bytes;   /* Weights and slots that evictions, commits and writes gave the log. */
    uint64_t ssd_rows_read; /* For lookups, applies and prefetches. */
    uint64_t ssd_reads;     /* The requests for those; neighbours share one. */
    uint64_t ssd_bytes_read;    /* In all, with opening, scans and compaction. */
    uint64_t ssd_bytes_written; /* In all, with compaction and manifests. */
    uint64_t ssd_index_bytes;   /* RAM that finds keys in the log. */
    uint64_t segments;          /* Log files in use. */
    uint64_t live_bytes;        /* Weights and slots of the rows in the log. */
    uint64_t compacted_segments;
    uint64_t compacted_rows;
    uint64_t prefetched_rows; /* Those of ssd_rows_read that prefetch read. They count as misses. */
    uint64_t ssd_waits;       /* Times that a lookup, apply or prefetch waited for its reads. */
    uint64_t pmem_budget_bytes;
    uint64_t reloaded_rows; /* Of the hot set. They are not misses, nor in ssd_rows_read. */
    bool reloading;
    uint64_t gpu_budget_bytes;
    uint64_t store_id;  /* Random. A snapshot has its own. 0 with no directory, or in format 1. */
    bool writes_paused; /* The last write to the log failed, as on a full disk. It is retried. */
    bool uncommitted;   /* Something has changed since the last commit. */
    /* The damage that this open has met, and that is still there: */
    uint64_t damaged_rows, damaged_files;
    uint64_t background_failures; /* Of writing, compacting and removing files. */
} embtier_stats;

embtier_status embtier_get_stats(embtier_store *store, embtier_stats *stats_out, size_t size);

/* Say whether the store is in good order, from what it knows already: this does no I/O.
 *
 * Returns: EMBTIER_IO while writes are refused or paused; EMBTIER_CORRUPT while the stats count
 *          damage; or the status of background work that is failing. The message has the cause. */
embtier_status embtier_check_health(embtier_store *store);

typedef enum {
    EMBTIER_TIER_DRAM = 0,
    EMBTIER_TIER_SSD = 1,
    EMBTIER_TIER_PMEM = 2,
    EMBTIER_TIER_GPU = 3
} embtier_tier;

typedef struct {
    size_t size;
    const char *name;    /* "gpu", "dram", "pmem" or "ssd". */
    bool emulated;       /* This PMEM is an ordinary file, not real persistent memory. */
    uint64_t rows;       /* A row counts in each tier that has a copy. */
    uint64_t bytes;      /* In use, with indexes and buffers (DRAM) or dead rows (SSD). */
    uint64_t hits;       /* Keys given to lookup, repeats included, that this tier served. */
    uint64_t promotions; /* Rows that went from this tier to a faster one. */
    uint64_t demotions;  /* And to a slower one. */
    double seconds;      /* That calls waited for its reads (SSD), or spent copying and updating its
                            rows. DRAM and PMEM are served in one pass, whose time is split by their
                            hits. Moves between the two count for PMEM. For the GPU, the time in its
                            calls less that in the other tiers. */
} embtier_tier_stats;

/* Returns EMBTIER_NOT_FOUND if the store has no such tier. */
embtier_status embtier_get_tier_stats(embtier_store *store, embtier_tier tier,
                                      embtier_tier_stats *stats_out, size_t size);

/* ---- Planning ----
 *
 * These describe a store that has a directory and one table, of that many rows. They open no file
 * and no device, so they work for hardware that this machine lacks. */

typedef struct {
    size_t size;
    uint32_t stored_bytes, row_bytes; /* A row's weights; and those with its slots. */
    uint32_t record_bytes;            /* What a row takes in the log. */
    bool batch_fits;                  /* Whether the table's max_batch would be accepted. */
    /* What each tier holds when it is full. The GPU's rows are copies, and the other two add. */
    uint64_t gpu_rows, dram_rows, pmem_rows;
    uint64_t dram_touched_bytes; /* Of dram_bytes, once every row that fits is cached. */
    uint64_t ssd_index_bytes;    /* The RAM beside dram_bytes that finds keys in the log. */
    uint64_t disk_bytes; /* After a commit, with as many dead rows as compaction tolerates. */
} embtier_sizing;

/* Returns: EMBTIER_FULL if a tier is too small for any row of the table. */
embtier_status embtier_get_sizing(const embtier_store_options *store_options,
                                  const embtier_table_options *table_options, uint64_t rows,
                                  embtier_sizing *sizing_out, size_t size);

/* Start a cold copy of the caches, with the engine's own policies, that holds keys and no rows.
 * With a one_in above 1 it is that many times smaller, and you give it the keys of a sample: those
 * of one in so many hashes. It takes about 60 B for each key that it caches, and the same calls
 * give the same counts. One thread at a time may use it.
 *
 * Returns: as embtier_get_sizing; EMBTIER_INVALID if a tier would cache over 4,194,304 keys. */
embtier_status embtier_simulation_open(const embtier_store_options *store_options,
                                       const embtier_table_options *table_options, uint64_t rows,
                                       uint64_t one_in, embtier_simulation **simulation_out);

/* What became of the sampled keys of one call. */
typedef struct {
    size_t size;
    uint64_t gpu_hits, dram_hits, pmem_hits;
    uint64_t misses;       /* Read from the SSD. */
    uint64_t rows_written; /* To the log: changed rows that left the caches, or found no room. */
    uint64_t promotions;   /* From PMEM to DRAM. */
} embtier_simulated;

/* Play a lookup or an apply of call_keys keys, repeats included. keys has those of them that are in
 * the sample, each once. Every key is taken to have a row. */
embtier_status embtier_simulate_lookup(embtier_simulation *simulation, const int64_t *keys,
                                       size_t key_count, size_t call_keys,
                                       embtier_simulated *counts_out, size_t size);
embtier_status embtier_simulate_apply(embtier_simulation *simulation, const int64_t *keys,
                                      size_t key_count, size_t call_keys,
                                      embtier_simulated *counts_out, size_t size);

/* NULL is allowed. */
void embtier_simulation_close(embtier_simulation *simulation);

/* ---- Introspection ----
 *
 * These calls describe the library that is loaded, so that a program or a binding needs no tables
 * of its own. They need no store. Their strings and arrays belong to the library and never change.
 * An offset is into the library's version of a struct: if the library may be newer than this
 * header, check the offset against your struct's sizeof. */

typedef enum {
    EMBTIER_LIST_POLICIES = 0,     /* embtier_policy */
    EMBTIER_LIST_OPTIMIZERS = 1,   /* embtier_optimizer_kind */
    EMBTIER_LIST_INITIALIZERS = 2, /* embtier_initializer_kind */
    EMBTIER_LIST_ROW_TYPES = 3,    /* embtier_row_type */
    EMBTIER_LIST_IO_PATHS = 4,     /* embtier_io_path */
    EMBTIER_LIST_SIMD_PATHS = 5,   /* embtier_simd_path */
    EMBTIER_LIST_PMEM_KINDS = 6    /* embtier_pmem_kind */
} embtier_list;

/* Return the names of an enum's values as flags and JSON spell them, such as "rowwise_adagrad". The
 * array is indexed by value and ends with NULL. It includes the paths that this machine or build
 * lacks. An unknown list returns NULL. */
const char *const *embtier_names(embtier_list list);

typedef struct {
    size_t size;
    bool plain;           /* Calls pass values of this type itself, rather than float32. */
    bool trained;         /* An apply can update such rows. */
    uint32_t value_bytes; /* The size of one value as calls pass it. */
    double limit; /* An upsert accepts every row whose values are within this magnitude. It is
                     INFINITY for the types that store values unchanged. */
} embtier_row_type_info;

/* Returns: EMBTIER_INVALID if the type is unknown. */
embtier_status embtier_get_row_type_info(embtier_row_type type, embtier_row_type_info *info_out,
                                         size_t size);

/* The slots that an optimizer keeps in each row. In a new row, the first slot holds the optimizer's
 * initial_accumulator and the others hold 0. */
typedef struct {
    size_t size;
    /* Slots of the same name mean the same to all optimizers of one family. The family is the kind
     * itself, except that AdamW's is EMBTIER_ADAM. */
    embtier_optimizer_kind family;
    bool row_wise; /* Each slot is one float, rather than dim floats. */
    size_t count;
    const char *const
        *names; /* count names, in stored order. They are Keras's: "m", "v", "vhat". */
} embtier_slot_info;

/* Describe an optimizer's slots, which depend on its kind and on options such as momentum. The
 * ranges of the options are not checked. NULL stands for SGD with its defaults.
 *
 * Returns: EMBTIER_INVALID if the kind is unknown. */
embtier_status embtier_get_slot_info(const embtier_optimizer *optimizer,
                                     embtier_slot_info *info_out, size_t size);

/* A field of embtier_optimizer or embtier_initializer, other than size and kind. */
typedef struct {
    size_t size;
    const char *name; /* The field's name in this header. */
    size_t offset;
    bool is_flag;   /* The field is a bool. Otherwise it is a double. */
    uint64_t kinds; /* Bit k is set if the kind with value k uses the field. */
} embtier_parameter;

/* Describe one parameter of EMBTIER_LIST_OPTIMIZERS or EMBTIER_LIST_INITIALIZERS. Indexes count
 * from 0, and later releases only add to the end.
 *
 * Returns: EMBTIER_NOT_FOUND past the last parameter; EMBTIER_INVALID for any other list. */
embtier_status embtier_get_parameter(embtier_list list, size_t index,
                                     embtier_parameter *parameter_out, size_t size);

/* A uint64_t field of embtier_stats that counts events: it starts at 0 and only grows. */
typedef struct {
    size_t size;
    const char *name; /* The field's name in this header. */
    const char *help; /* One sentence, such as a metrics exporter needs. */
    size_t offset;
} embtier_counter;

/* Describe one counter. Indexes count from 0, in no set order. The totals of bytes and
 * reloaded_rows are not listed.
 *
 * Returns: EMBTIER_NOT_FOUND past the last counter. */
embtier_status embtier_get_counter(size_t index, embtier_counter *counter_out, size_t size);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
