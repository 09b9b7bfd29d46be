/* embtier: embedding tables larger than memory. This header is the reference manual of the C API.
 *
 * A store is a directory (or memory alone) that holds tables. A table maps every int64 key to a
 * row: dim weights, the optimizer's state ("slots"), a count of the applies that named the key, and
 * a timestamp (the table's step at the row's last write). A lookup reads rows, and an apply takes
 * one optimizer step on them. The hottest rows are cached on a GPU if there is one, then in DRAM,
 * then in persistent memory (PMEM) if there is any. The rest are in a log on the SSD.
 *
 * What holds for every call
 *   Results   The same calls in the same order produce the same bits, whatever the budget, policy,
 *             thread count or CPU, and across a commit and reopen.
 *   Crashes   A store reopens at the last commit that returned, or at the one under way.
 *   Errors    A call returns a status, and embtier_last_error() says why. A failed call changes
 *             nothing, and succeeds once its cause, such as a full disk, is gone. Only after a
 *             failed sync does the store refuse writes until it is reopened; lookups go on. The
 *             library never prints or aborts.
 *   Damage    Reading a damaged row returns EMBTIER_CORRUPT, never data. Other rows stay readable.
 *   Threads   Any call may run concurrently with any other, except embtier_close and
 *             embtier_abandon. No row is torn and no update lost. A lookup that overlaps a write
 *             sees each row as it was before or after that write.
 *   Fork      In a forked child, calls on inherited handles return EMBTIER_FORKED, and closing does
 *             nothing.
 *   Memory    The caller owns every array it passes, and none is kept after the call. Resident
 *             size, excluding PMEM, is at most dram_bytes + the index + 64 MiB + scratch memory
 *             in proportion to the calls under way. Scratch is kept for reuse while large calls
 *             keep coming. The index takes up to 20 B for a key in the log, and 1.5 B for a packed
 *             one. A large table packs itself: from 16M keys up, it takes at most 8 B a key and
 *             64 MiB more.
 *   Structs   A struct begins with its own size, so that it can grow. Fill options with their _init
 *             call, as in embtier_store_options_init(&options, sizeof options), then change what
 *             you need: zero is a value, not a request for the default. A NULL options pointer
 *             means the defaults. A call that fills a struct takes its sizeof too.
 *
 * Later releases
 *   Later releases keep these names and this ABI, and open what this one stored. Their CHANGELOG.md
 *   gives an upgrade step for each change in behaviour.
 *
 *   They may add calls, fields at the end of a struct, and values to an enum: treat any status
 *   other than EMBTIER_OK as a failure, and expect a table to have a row type or optimizer that you
 *   do not know. They may raise a MAX below and lower a MIN, so do not size an array by one. They
 *   may change messages, the order of a scan, what this header says about speed and about the
 *   library's internals, and the defaults that affect no result. */
#ifndef EMBTIER_H
#define EMBTIER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define EMBTIER_VERSION "0.2.0"

#define EMBTIER_MIN_DRAM_BYTES 1048576
#define EMBTIER_MIN_PMEM_BYTES 1048576
#define EMBTIER_MIN_GPU_BYTES 1048576
#define EMBTIER_CURRENT_GPU 2147483647
#define EMBTIER_MAX_DIM 16384
#define EMBTIER_MAX_TABLES 4096
#define EMBTIER_MAX_NAME_BYTES 255
#define EMBTIER_MAX_TEXT_BYTES 65535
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
    EMBTIER_FULL = 3,         /* No tier has room, or a counter such as the step is at its limit. */
    EMBTIER_IO = 4,           /* The file system or GPU failed, now or in an earlier call. */
    EMBTIER_CORRUPT = 5,      /* A file is damaged, cut short or missing. */
    EMBTIER_NOT_FOUND = 6,    /* No such store, table or file. */
    EMBTIER_EXISTS = 7,       /* The name is taken, or the directory holds something else. */
    EMBTIER_LOCKED = 8,       /* Another writer has the store open. */
    EMBTIER_READ_ONLY = 9,    /* A write to a store that was opened read-only. */
    EMBTIER_UNSUPPORTED = 10, /* A newer format, or a path that this machine or build lacks. */
    EMBTIER_FORKED = 11,      /* The handle belongs to the parent process. */
    EMBTIER_MISMATCH = 12,    /* A delta or snapshot belongs to another state or store. */
    EMBTIER_INTERRUPTED = 13  /* The interrupt check asked the call to stop. */
} embtier_status;

/* Structs hold enums as 32 bits, so this line fails to compile under -fshort-enums. */
typedef char embtier_enum_size_check[sizeof(embtier_status) == 4 ? 1 : -1];

/* Return the message of this thread's latest failure. The thread's next call may change it, even if
 * that call succeeds. */
const char *embtier_last_error(void);

/* Let this thread's long calls be interrupted, as by Ctrl-C. They call should_stop about fifty
 * times a second, on this thread. If it returns true, they return EMBTIER_INTERRUPTED and change
 * nothing. The long calls are open, refresh, compact, snapshot, restore, publish, the delta calls,
 * verify, repair, reshard, pruning and the warm start. Any other call that compacts may call
 * should_stop too, and then cuts only its compaction short. should_stop must not call embtier. Pass
 * NULL to remove the check. */
void embtier_set_interrupt_check(bool (*should_stop)(void *context), void *context);

/* Return the version of the library that is loaded. */
const char *embtier_version(void);

/* Parse a size such as "4096", "512MiB" or "1.5GB". Letter case is ignored. KB, MB, GB and TB are
 * powers of 1000; KiB to TiB, and the bare letters K to T, are powers of 1024. */
embtier_status embtier_parse_size(const char *text, uint64_t *bytes_out);

/* Return the key of a text id: the XXH3-64 of its bytes. Among n distinct texts, the probability of
 * any collision is n * n / 2^65: 1 in 3,700 at 100 million. */
int64_t embtier_hash_text(const char *text, size_t text_bytes);

/* Hash many texts as embtier_hash_text does. They are laid out as in Arrow: text i runs from
 * texts[offsets[i]] up to texts[offsets[i + 1]]. */
embtier_status embtier_hash_texts(const char *texts, const int64_t *offsets, size_t text_count,
                                  int64_t *keys_out);

/* How a table reads an id that is written as text. "Text keys" below has more. */
typedef enum {
    /* Decimal digits, with an optional minus sign, are that number if it fits an int64 or a uint64,
       whose bits are kept. Any other id is hashed, and its text is not stored. */
    EMBTIER_KEY_INT64 = 0,
    /* Every id is hashed, so "007" and "7" differ, and the table stores its text. */
    EMBTIER_KEY_TEXT = 1,
    /* Ids are read as in an int64 table, and calls pass the same keys. But exports, the server and
       the bindings give them back as unsigned numbers. */
    EMBTIER_KEY_UINT64 = 2
} embtier_key_type;

/* Return the key of an id in a table of that type. Files, the server and the bindings all read ids
 * by this rule. The server and Python's tables add one step: digits whose number has no row mean
 * their embtier_hash_text if that has one, as it does after training on strings in Keras. */
int64_t embtier_key_of_id(embtier_key_type key_type, const char *id, size_t id_bytes);

/* Do so for many ids, laid out as for embtier_hash_texts. */
embtier_status embtier_keys_of_ids(embtier_key_type key_type, const char *ids,
                                   const int64_t *offsets, size_t id_count, int64_t *keys_out);

/* ---- Stores ---- */

/* The eviction policy: which rows leave a tier first. A policy changes speed, never a result. */
typedef enum {
    EMBTIER_POLICY_LFU = 0,      /* The least frequently used, with aging. It resists scans. */
    EMBTIER_POLICY_LRU = 1,      /* The least recently used. */
    EMBTIER_POLICY_TIMESTAMP = 2 /* The least recently written. */
} embtier_policy;

/* For I/O and SIMD, AUTO takes the fastest path that works, and the stats name it. With any other
 * choice, embtier_open returns EMBTIER_UNSUPPORTED if that path is unavailable. */
typedef enum { EMBTIER_IO_AUTO = 0, EMBTIER_IO_URING = 1, EMBTIER_IO_PREAD = 2 } embtier_io_path;

typedef enum {
    EMBTIER_SIMD_AUTO = 0,
    EMBTIER_SIMD_SCALAR = 1,
    EMBTIER_SIMD_AVX2 = 2,
    EMBTIER_SIMD_AVX512 = 3,
    EMBTIER_SIMD_NEON = 4
} embtier_simd_path;

/* The library that provides PMEM. Each must be installed at run time, and enabled in this build of
 * embtier. Both also work on an ordinary directory. */
typedef enum {
    /* Volatile: an unlinked file in pmem_path, or with no path a KMEM or CXL memory node. */
    EMBTIER_PMEM_MEMKIND = 0,
    /* Persistent: the file embtier.pmem in pmem_path, for one open store at a time. The next open
       keeps each cached row that still matches the last commit. */
    EMBTIER_PMEM_LIBPMEM = 1
} embtier_pmem_kind;

/* What a writer does if the directory has a store already. */
typedef enum {
    EMBTIER_OPEN_RESUME = 0, /* Open it at its last commit. */
    EMBTIER_OPEN_NEW = 1,    /* Return EMBTIER_EXISTS. */
    /* Drop all its tables, and commit with no meta. Its versions stay. */
    EMBTIER_OPEN_OVERWRITE = 2
} embtier_open_mode;

#define EMBTIER_STORED_MAX_BATCH UINT64_MAX

typedef struct {
    size_t size;
    const char *path; /* The directory. NULL, the default, keeps the store in memory alone. */
    /* The budget for all tables' cached rows, their indexes and the log's buffers. Its pages are
     * touched only as it fills. It may be 0 if there is another tier. Default 1 GiB, or half
     * of the memory that the machine or container allows if that is less. */
    uint64_t dram_bytes;
    embtier_policy policy; /* Default LFU. */
    /* The threads that work on one call, the caller included. Default: the CPUs that the machine
     * or container allows, up to 8. */
    uint32_t threads;
    embtier_io_path io_path;
    embtier_simd_path simd_path;
    /* Replaces every stored table's max_batch during this open; 0 skips the check that batches fit.
     * Default EMBTIER_STORED_MAX_BATCH, which keeps the stored values. */
    uint64_t max_batch;
    /* The size of a log file, from 64 KiB to 1 GiB. The default, 0, lets it grow with the table. */
    uint64_t segment_bytes;
    bool readonly; /* Open as a reader, whether or not there is a writer. Default false. */
    bool create;   /* Make the store if the directory is absent or empty. Default true. */
    /* Write, compact and prefetch on the store's own threads. If false, the calls do that work, in
     * a reproducible order when threads is 1. Default true. */
    bool background;
    /* The size of a tier between DRAM and the SSD. A row is in DRAM or in PMEM, not both, so their
     * sizes add up. Default 0, for none. */
    uint64_t pmem_bytes;
    const char *pmem_path; /* An existing directory, ideally on a DAX file system. Default NULL. */
    embtier_pmem_kind pmem_kind; /* Default memkind. */
    /* A file in which embtier_close lists the cached keys (the "hot set"), and from which the next
     * open reloads them in the background. Default NULL. */
    const char *hot_set_path;
    /* CUDA's number for the device. Default EMBTIER_CURRENT_GPU: that of embtier_current_gpu. */
    uint32_t gpu_device;
    /* The size of a cache in that device's memory, in front of the other tiers. The open allocates
     * all of it, and calls allocate no more: an eighth is kept for their scratch. Such a store runs
     * one call on rows at a time, and its lookups wait for commits as writes do. Default 0, for
     * none. */
    uint64_t gpu_bytes;
    embtier_open_mode mode; /* Default resume. */
    /* The files of attached tables may be copies, at the same paths. This open then compares only
     * their sizes and samples, as the option moved of embtier_attach does, but records nothing.
     * Default false. */
    bool moved;
    /* The name of a version to open in place of the last commit. It implies readonly, and the store
     * then stays at that version, even if it is untagged. Default NULL. */
    const char *version;
    /* A table with more rows than this packs most of them by itself, as embtier_pack does, but in
     * the background. UINT64_MAX turns that off. Default 10 * 2^20. */
    uint64_t pack_above_rows;
} embtier_store_options;

void embtier_store_options_init(embtier_store_options *options, size_t size);

/* Open a store at its last commit. It reads the keys that are in the log, but no packed keys and no
 * rows, and only EMBTIER_OPEN_OVERWRITE erases data. A store has one writer and any number of
 * readers, in any processes. A damaged store opens as long as its last commit's manifests can be
 * read: embtier_check_health says what the open found.
 *
 * Returns: EMBTIER_LOCKED for a second writer; EMBTIER_EXISTS if the directory holds something
 *          else; EMBTIER_NOT_FOUND if there is no store and none may be created;
 *          EMBTIER_UNSUPPORTED for a newer format; EMBTIER_CORRUPT if a manifest is lost, or the
 *          files of two stores are mixed; EMBTIER_FULL if the tables' max_batch does not fit the
 *          fastest tier (readers skip that check); EMBTIER_IO if a writer may not write there. No
 *          file of the store is touched in any of these cases.
 *          If PMEM is unavailable: EMBTIER_NOT_FOUND (no directory), EMBTIER_IO (no space),
 *          EMBTIER_LOCKED or EMBTIER_UNSUPPORTED (not in the build, or no library or node).
 *          If the GPU is unavailable: EMBTIER_UNSUPPORTED (no such device, or a build without CUDA)
 *          or EMBTIER_NO_MEMORY (too little free memory on it). */
embtier_status embtier_open(const embtier_store_options *options, embtier_store **store_out);

/* Commit what changed, keeping the last commit's meta bytes, and free the store with its tables and
 * scans. It frees them even if the commit fails, so call embtier_commit first to be able to retry.
 * After the commit it checks the store's metadata and rewrites what is damaged, saves the hot set,
 * and moves the rows in DRAM to persistent PMEM. NULL is allowed. */
embtier_status embtier_close(embtier_store *store);

/* Free the store, discarding every change since the last commit. NULL is allowed. */
void embtier_abandon(embtier_store *store);

/* ---- Tables ---- */

/* Formulas and defaults are PyTorch's, except that row-wise Adagrad is FBGEMM's and FTRL is
 * Keras's. docs/reference/optimizers.md has them in full. All are lazy: a row and its slots change
 * only when an apply names its key, and the formulas' t is the table's step. Each comment below
 * lists the optimizer's slots in stored order. A slot is dim floats unless noted. */
typedef enum {
    EMBTIER_SGD = 0,             /* With momentum, its buffer; otherwise none. */
    EMBTIER_ADAGRAD = 1,         /* The sum of squares. */
    EMBTIER_ROWWISE_ADAGRAD = 2, /* One float: the sum of mean squares. */
    EMBTIER_ADAM = 3,            /* The first and second moments; with amsgrad, the maximum. */
    EMBTIER_ADAMW = 4,           /* As Adam. */
    EMBTIER_RMSPROP = 5, /* The mean square; if centered, the mean; with momentum, its buffer. */
    EMBTIER_FTRL = 6     /* The accumulator, then the linear term. */
} embtier_optimizer_kind;

/* A field that the kind does not use must be 0. The comments say which kinds use each field. */
typedef struct {
    size_t size;
    embtier_optimizer_kind kind;
    bool nesterov;              /* SGD with momentum. */
    bool amsgrad;               /* Adam and AdamW. */
    bool centered;              /* RMSprop. */
    double lr;                  /* Default 0.001; both Adagrads and RMSprop 0.01. */
    double eps;                 /* Adagrad 1e-10; row-wise Adagrad, Adam, AdamW, RMSprop 1e-8. */
    double initial_accumulator; /* Both Adagrads 0; FTRL 0.1. */
    double weight_decay;        /* All except FTRL. Default 0; AdamW 0.01. */
    double momentum;            /* SGD and RMSprop. Default 0. */
    double lr_decay;            /* Adagrad. Default 0. */
    double beta1, beta2;        /* Adam and AdamW. Default 0.9 and 0.999. */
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
    /* Calls pass these four types as float32. An upsert rounds to the nearest. */
    EMBTIER_FLOAT32 = 0,
    EMBTIER_FLOAT16 = 1,  /* An apply rounds stochastically, and saturates at +-65504. */
    EMBTIER_BFLOAT16 = 2, /* An apply rounds stochastically. */
    EMBTIER_INT8 = 3,     /* A byte for each weight, and a scale and bias for the row. No apply. */
    /* Plain values, which calls pass in their own type. They have no apply, pooling or max_norm,
       and their initializer is a constant, by default 0. */
    EMBTIER_INT32 = 4,
    EMBTIER_INT64 = 5,
    EMBTIER_FLOAT64 = 6
} embtier_row_type;

/* How the file of an attached table stores its weights: see "Attached tables" below. */
typedef enum {
    EMBTIER_ENCODING_NONE = 0, /* The table is not attached. */
    EMBTIER_ENCODING_FLOAT32 = 1,
    EMBTIER_ENCODING_FLOAT16 = 2,
    EMBTIER_ENCODING_BFLOAT16 = 3,
    /* The float8 types may have a scale for the tensor, for each row, or for each block. */
    EMBTIER_ENCODING_FLOAT8_E4M3FN = 4,
    EMBTIER_ENCODING_FLOAT8_E5M2 = 5,
    /* GGUF's blocks of 32 weights, each with a float16 scale. */
    EMBTIER_ENCODING_Q8_0 = 6,
    EMBTIER_ENCODING_Q4_0 = 7
} embtier_encoding;

typedef struct {
    size_t size;
    uint32_t dim;              /* Weights in a row, 1 to EMBTIER_MAX_DIM. It has no default. */
    embtier_row_type row_type; /* Default float32. */
    const embtier_optimizer *optimizer;     /* NULL: SGD with its defaults. */
    const embtier_initializer *initializer; /* NULL: a normal with its defaults. */
    /* An absent key gets a row once this many applies have named it. Until then it waits for
     * admission with an exact count, which is committed and expires as a row does, and which an
     * upsert or remove clears. Default 1. */
    uint32_t admit_after;
    bool exist_ok; /* Return the existing table of that name, if it has these options. */
    bool has_seed;
    uint64_t seed; /* A seed of 0 needs has_seed. The default seed is the hash of the name. */
    /* The most keys in one training step. All tables' batches must fit the fastest tier together,
     * so that an apply finds the rows that were just looked up. A larger call still works, and the
     * stats count it. The default, 0, declares no limit. */
    uint64_t max_batch;
    embtier_key_type key_type; /* Default int64. */
    /* The table prunes itself to these two bounds, as "Pruning" below describes. Each is below
     * 2^63, and the default, 0, sets no bound. */
    uint64_t max_rows;
    uint64_t expire_after; /* In steps. The row type must be one that can be trained. */
} embtier_table_options;

void embtier_table_options_init(embtier_table_options *options, size_t size);

/* Add a table. Like any change, it is durable from the next commit. The name is 1 to 255 bytes with
 * no control characters. The handle belongs to the store, and is valid until the store is freed.
 *
 * Returns: EMBTIER_EXISTS if the name is taken (with exist_ok: if an option differs);
 *          EMBTIER_FULL if max_batch does not fit; the message states a budget that is enough. */
embtier_status embtier_table_create(embtier_store *store, const char *name,
                                    const embtier_table_options *options,
                                    embtier_table **table_out);

/* Add a table that starts with the rows of source, which may belong to another store: a warm start.
 * The copy streams, and the store's commits wait for it.
 *
 * NULL options mean all of the source's options. Otherwise a dim of 0, a NULL optimizer, a NULL
 * initializer and no seed each mean the source's, while the other options are taken as given:
 * embtier_get_table_info has the source's values. A max_rows applies once all rows are copied.
 *
 * Weights and counts are copied; keys that wait for admission are not. Slots, timestamps and the
 * step are copied if the optimizer keeps the same slots, and otherwise start afresh. The copy of a
 * text table is a text table, with the same texts. With exist_ok, an existing table with these
 * options is returned, and no row is copied. */
embtier_status embtier_table_create_from(embtier_store *store, const char *name,
                                         const embtier_table_options *options,
                                         embtier_table *source, embtier_table **table_out);

/* Find a table by name, or return EMBTIER_NOT_FOUND. */
embtier_status embtier_table_open(embtier_store *store, const char *name,
                                  embtier_table **table_out);

/* Fill tables_out with up to capacity tables, oldest first. count_out gets the total number. */
embtier_status embtier_table_list(embtier_store *store, embtier_table **tables_out, size_t capacity,
                                  size_t *count_out);

/* Remove a table and its rows. Calls through its handle and its scans then return
 * EMBTIER_NOT_FOUND. The next commit frees its disk space and its memory, except for 8 bytes that
 * keep the handle valid and the data that embtier_get_table_info pointed to. */
embtier_status embtier_table_drop(embtier_store *store, const char *name);

/* The pointers are valid as long as the table's handle. The optimizer and initializer belong to the
 * library, whose structs may be longer than this header's. Pass the pointers on as they are; if you
 * copy a struct, set the copy's size to its own sizeof. */
typedef struct {
    size_t size;
    const char *name;
    const embtier_optimizer *optimizer;
    const embtier_initializer *initializer;
    uint32_t dim;
    uint32_t slot_floats; /* The floats of optimizer state in each row. */
    uint64_t seed;
    uint64_t max_batch;
    uint64_t rows; /* Keys present, in all tiers. */
    uint64_t step; /* Applies so far. */
    embtier_row_type row_type;
    uint32_t stored_bytes; /* A row's weights, laid out as in docs/internals/format.md. */
    uint32_t admit_after;
    uint64_t waiting_keys; /* Counted by admit_after, and not yet admitted. */
    embtier_key_type key_type;
    uint64_t max_rows, expire_after;
    embtier_encoding encoding; /* EMBTIER_ENCODING_NONE unless the table is attached. */
    uint64_t attached_rows;    /* The rows of its tensor. */
    const char *attached_path; /* The file that has the first of them, or NULL. */
} embtier_table_info;

embtier_status embtier_get_table_info(embtier_table *table, embtier_table_info *info_out,
                                      size_t size);

/* Set the table's step, which must be below 2^56. Together with an upsert that carries slots,
 * counts and timestamps, this fully restores an exported table. */
embtier_status embtier_set_step(embtier_table *table, uint64_t step);

/* Compute the dram_bytes at which a store with these options caches that many rows of such a table,
 * in DRAM and any PMEM together, and accepts the table's max_batch. */
embtier_status embtier_dram_for_rows(const embtier_store_options *store_options,
                                     const embtier_table_options *table_options, uint64_t rows,
                                     uint64_t *dram_bytes_out);

/* ---- Rows ----
 *
 * Rows and gradients have dim values for each key, in the order of the keys. They are float32,
 * except in tables of plain values. Every int64 is a valid key, and keys may repeat. An empty array
 * may be NULL, except for offsets. */

/* Return the calling thread's current CUDA device, as cudaSetDevice sets it, or 0 if it has none.
 */
uint32_t embtier_current_gpu(void);

/* With device memory, all of a call's arrays are on the store's GPU: keys, offsets, rows, gradients
 * and the arrays in the options. The call runs on the options' stream, after the work already
 * queued there. Like a kernel, a lookup, apply or prefetch may return with its work still queued.
 * Later work on that stream sees the results, and so does every later call on the store, whatever
 * its stream. But wait for the stream before anything else reads the outputs, or changes or frees
 * any of the arrays. The status is final, unless the GPU itself fails, which a later call reports.
 * Device memory returns EMBTIER_UNSUPPORTED if the
 * store has no GPU tier, and always in a scan. */
typedef enum { EMBTIER_MEMORY_HOST = 0, EMBTIER_MEMORY_DEVICE = 1 } embtier_memory;

typedef enum { EMBTIER_MISSING_INITIAL = 0, EMBTIER_MISSING_ZEROS = 1 } embtier_missing;

/* How pooling combines a bag's rows r, with weights w. An empty bag, or a divisor of 0, yields
 * zeros. */
typedef enum {
    EMBTIER_SUM = 0,  /* sum(w * r), in order of appearance */
    EMBTIER_MEAN = 1, /* sum(w * r) / sum(w) */
    EMBTIER_SQRTN = 2 /* sum(w * r) / sqrt(sum(w * w)) */
} embtier_combiner;

#define EMBTIER_TABLE_LR (-1e300)

/* Each field's comment names the calls that read it; "lookup" and "apply" include their pooled and
 * many-table forms. The arrays are optional, and have an entry for each key. */
typedef struct {
    size_t size;
    embtier_memory memory;     /* Where the call's arrays are. */
    embtier_missing missing;   /* lookup: what an absent key reads as. */
    void *stream;              /* The cudaStream_t for device memory; one for all features. */
    const int32_t *int32_keys; /* Any call with keys: used in their place if keys is NULL. */
    uint8_t *found;            /* lookup, insert: set to 1 where the key was present, else 0. */

    /* lookup and apply: */
    const float *weights;      /* Pooled: each key's weight in its bag. NULL means all 1. */
    embtier_combiner combiner; /* Pooled. Default sum. */
    bool has_padding_key;      /* Needed for a padding_key of 0. */
    int64_t padding_key;       /* Reads as zeros, counts in no bag, and takes no gradient. */
    /* The distance in values between rows of rows_out or gradients, so that features can share a
     * matrix. The default, 0, means dim. Other calls refuse it. */
    uint64_t row_stride;
    /* A row with a larger L2 norm is scaled down to this. A lookup scales it before pooling, and
     * leaves the stored row as it is. An apply starts its step from the scaled row, so rows that
     * are trained with max_norm do not drift beyond it. Default INFINITY. */
    double max_norm;

    /* apply. Each key's summed gradient is scaled, clipped by value, then by norm: */
    double lr;             /* This step's rate. Default EMBTIER_TABLE_LR: the optimizer's. */
    double gradient_scale; /* Default 1. */
    double clip_value;     /* The largest magnitude of any one value. Default INFINITY. */
    double clip_norm;      /* The largest L2 norm of a key's gradient. Default INFINITY. */

    /* scan writes these, and upsert and insert read them: */
    bool stored_rows;     /* Rows are passed as stored: stored_bytes each, unconverted. */
    float *slots;         /* slot_floats for each key. */
    uint32_t *counts;     /* Counts saturate at UINT32_MAX. */
    uint64_t *timestamps; /* Below 2^56. */

    /* scan: if not NULL, damaged rows are skipped, and their number is added to this. */
    uint64_t *damaged_rows;

    /* Any call with keys: ids as text, in host memory and laid out as for embtier_hash_texts. If
     * keys and int32_keys are NULL, these key_count ids are used in their place. Otherwise they are
     * the texts of some or all of the keys, in any order, and only a write reads them. */
    const char *texts;
    const int64_t *text_offsets;
    size_t text_count;

    /* lookup into host memory: EMBTIER_BFLOAT16 makes rows_out an array of bfloat16, which gets the
     * float32 results rounded to the nearest. Default float32, which is the only other choice. */
    embtier_row_type out_type;
    /* scan: skip the rows that an attached table still has from its file. Pass the same value to
     * every call of one scan. Default false. */
    uint32_t only_changed;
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
 * are reset, the count is 0 and the timestamp is the table's step. The old row is never read, so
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

/* Set found_out to 1 where the key is present, else 0. It reads from the SSD only for a packed key
 * that is not cached. */
embtier_status embtier_contains(embtier_table *table, const int64_t *keys, size_t key_count,
                                uint8_t *found_out, const embtier_call_options *options);

/* Start reading these keys' rows into memory, and return at once. The rows are then protected from
 * eviction until they are looked up, and a lookup of the same keys waits for these reads rather
 * than repeating them. A prefetch is a hint: it changes no result, a failed read is left for the
 * lookup to report, and it is dropped if a million keys are already queued. */
embtier_status embtier_prefetch(embtier_table *table, const int64_t *keys, size_t key_count,
                                const embtier_call_options *options);

/* Begin a scan of a table, in no set order. It reads the log sequentially and leaves the cache as
 * it is. Each key that is present throughout the scan is returned once, with a row that it had at
 * some time since the scan began. An open scan keeps log files from being freed. */
embtier_status embtier_scan_open(embtier_table *table, embtier_scan **scan_out);

/* Return up to capacity more keys and their weights. count_out is 0 only at the end. rows_out may
 * be NULL. One thread at a time may use a scan. A failure leaves the scan's position unchanged. */
embtier_status embtier_scan_next(embtier_scan *scan, size_t capacity, int64_t *keys_out,
                                 void *rows_out, size_t *count_out,
                                 const embtier_call_options *options);

/* Free a scan. NULL is allowed. Closing the store closes its scans. */
void embtier_scan_close(embtier_scan *scan);

/* ---- Text keys ----
 *
 * In a text table, an id is any string of up to EMBTIER_MAX_TEXT_BYTES bytes, and its key is its
 * embtier_hash_text. Every call works on those keys, as in any table. An apply, upsert, insert or
 * load also stores the texts in its options. They are kept on the SSD, cached within dram_bytes,
 * and go wherever the rows go: into versions, snapshots, deltas, copies and new shards.
 *
 * Such a write returns EMBTIER_EXISTS, and changes nothing, if one of its texts has the hash of
 * another text that is in the call or has a row. Every other call compares only hashes: an absent
 * id reads as one of a table's n rows with probability n / 2^64. */

/* Copy the texts of a text table's keys. offsets_out gets
 * key_count + 1 entries, as for embtier_hash_texts. If the last is above capacity, texts_out is
 * unspecified: call again with that much room.
 *
 * A key that was only ever written without its text gets the one string of 8 bytes that hashes to
 * it, and so may an absent key.
 * unnamed_out, if not NULL, gets how many of those there are.
 *
 * Returns: EMBTIER_INVALID for an int64 table; EMBTIER_CORRUPT if a text is damaged. */
embtier_status embtier_get_texts(embtier_table *table, const int64_t *keys, size_t key_count,
                                 char *texts_out, size_t capacity, int64_t *offsets_out,
                                 size_t *unnamed_out);

/* Do as embtier_scan_next does on a text table, and point texts_out and offsets_out at the keys'
 * texts, laid out as embtier_get_texts gives them. The scan owns that memory until its next call.
 *
 * A key that has been removed since the scan began is left out, since its text is gone. With the
 * option damaged_rows, so is a key whose text is damaged, and it is counted there. The option found
 * is set to 1 where the key has a stored text, else 0. */
embtier_status embtier_scan_next_texts(embtier_scan *scan, size_t capacity, int64_t *keys_out,
                                       void *rows_out, const char **texts_out,
                                       const int64_t **offsets_out, size_t *count_out,
                                       const embtier_call_options *options);

/* ---- Attached tables ----
 *
 * An attached table reads its rows from someone else's tensor, where that lies: key i is row i. The
 * files are never written or copied. The table's row type is float32. A row that is written goes to
 * the log, and hides the file's, so training gives the bits that a float32 copy would. Rows are
 * cached as the files store them until the table's first write, and from then on as float32. The
 * store needs a directory. embtier_load and embtier_reshard refuse the table, and a call waits for
 * the SSD once more for each attached table that it reads.
 *
 * It has no initial values. So a lookup or apply of an absent key, such as one outside the tensor,
 * returns EMBTIER_INVALID. A lookup with found or EMBTIER_MISSING_ZEROS reads it as zeros instead.
 *
 * The store records each file's absolute path and size, and a hash of samples of the tensor. Of a
 * tensor of over 8 MiB, each file must also keep its inode and its times of modification and of
 * status change, so it counts as moved after a rename, chmod or new hard link. If a file is missing
 * or differs, calls that need it return EMBTIER_CORRUPT, and other tables work on. If it was only
 * moved or copied, attach it again under the same name, with the option moved. Attached rows have
 * no checksums. Snapshots, versions and deltas refer to the files, and do not hold their rows. */

typedef struct {
    size_t size;
    /* The tensor's name, or an ending of it that follows a dot; ".weight" may be left out. A table
     * that is split into X.shard_0.weight, X.shard_1.weight and so on is called X.weight. For other
     * splits, put a * where the parts' names have their number. The default, NULL, takes the only
     * matrix, or else the token embeddings if no matrix has more rows. */
    const char *tensor;
    /* The name of a float8 tensor's scales, with a * if each part has its own, or "none". The
     * default, NULL, looks for X.weight_scale, X.weight_scale_inv and X.scale. It refuses a
     * float8 tensor that has none, and a tensor of another type that seems to have some. */
    const char *scales;
    /* The shape of the block of weights that shares a scale. The default, 0, takes it from the
     * scales' shape and from config.json, and refuses the tensor if they leave it open. */
    uint64_t block_rows, block_columns;
    /* With exist_ok, a table follows its files to a new path if they have its samples and, for a
     * tensor of over 8 MiB, its inodes and times. This implies exist_ok, and leaves those out,
     * since a copy changes them. So it also accepts a checkpoint that differs in a few rows. */
    bool moved;
    /* The optimizer, exist_ok and so on. A dim other than 0 must be the tensor's. Default NULL. */
    const embtier_table_options *table;
} embtier_attach_options;

void embtier_attach_options_init(embtier_attach_options *options, size_t size);

/* Add an attached table. It reads only headers and a few samples, so it takes the same time at any
 * size. Like any change, it is durable from the next commit.
 *
 * path is a .safetensors, .npy or .gguf file; any file of a split GGUF model; the index of a
 * sharded safetensors model; a model's folder; or a model's folder in Hugging Face's cache.
 *
 * Returns: EMBTIER_NOT_FOUND if there is no such file or tensor; the message lists the choices.
 *          EMBTIER_INVALID if the tensor or its scales are ambiguous, or it is no matrix;
 *          EMBTIER_UNSUPPORTED for another file format or quantization, which the message names;
 *          EMBTIER_CORRUPT if a file is damaged or cut short; others as embtier_table_create. */
embtier_status embtier_attach(embtier_store *store, const char *name, const char *path,
                              const embtier_attach_options *options, embtier_table **table_out);

/* Return EMBTIER_INVALID if path leads to a file that one of the store's tables is attached to, or
 * to the folder of one. Call it before you write an export or a model there. */
embtier_status embtier_check_unattached(embtier_store *store, const char *path);

/* ---- Bags ----
 *
 * A bag is a group of keys whose rows are pooled into one, as in torch.nn.EmbeddingBag. Bag b is
 * keys[offsets[b]] up to keys[offsets[b + 1]]. So offsets has bag_count + 1 entries, starts at 0,
 * never decreases, and ends at key_count; otherwise the call returns EMBTIER_INVALID. Rows and
 * gradients have dim floats for each bag. */

/* Look the keys up and combine each bag's rows, without an intermediate copy. */
embtier_status embtier_lookup_pooled(embtier_table *table, const int64_t *keys, size_t key_count,
                                     const int64_t *offsets, size_t bag_count, float *rows_out,
                                     const embtier_call_options *options);

/* Apply as embtier_apply does. Each key's gradient is its bag's, times the key's weight, divided by
 * the combiner's divisor. */
embtier_status embtier_apply_pooled(embtier_table *table, const int64_t *keys, size_t key_count,
                                    const int64_t *offsets, size_t bag_count,
                                    const float *gradients, const embtier_call_options *options);

/* Write the gradient of each key's weight in its bag, given the bags' gradients. It reads rows as a
 * pooled lookup with these options does, so call it before the apply. */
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

/* Look up all the features, waiting for the SSD once for each million keys. Their tables must
 * belong to the store, and several features may share a table. */
embtier_status embtier_lookup_many(embtier_store *store, const embtier_feature *features,
                                   size_t feature_count);

/* Try embtier_lookup_many without waiting for the SSD, as an event loop must. If the lookup would
 * have to wait, done_out gets false, the rows are unspecified and the stats count nothing: hand the
 * features to a thread that may wait. done_out may be false for rows in memory too; it always is
 * with a GPU tier, for a writer with PMEM, and for an absent key of a table with packed rows. */
embtier_status embtier_try_lookup_many(embtier_store *store, const embtier_feature *features,
                                       size_t feature_count, bool *done_out);

/* Take one step on each table that the features name, atomically: after a failure, no table has
 * changed. Features that share a table have their gradients summed, in order, and must agree on lr,
 * gradient_scale, clip_value, clip_norm and max_norm. */
embtier_status embtier_apply_many(embtier_store *store, const embtier_feature *features,
                                  size_t feature_count);

/* Upsert rows[f] for each feature f, or remove the features' keys, atomically: after a failure, no
 * table has changed. Only the features' tables, keys and options are read. Each table may appear
 * once, and the arrays must be on the host. removed_out, if not NULL, gets how many were present.
 */
embtier_status embtier_upsert_many(embtier_store *store, const embtier_feature *features,
                                   size_t feature_count, const void *const *rows);
embtier_status embtier_remove_many(embtier_store *store, const embtier_feature *features,
                                   size_t feature_count, size_t *removed_out);

/* Prefetch for a lookup of these features. Only their tables and keys are read. */
embtier_status embtier_prefetch_many(embtier_store *store, const embtier_feature *features,
                                     size_t feature_count);

/* Compute the L2 norm, over all tables, of the summed gradients that embtier_apply_many would
 * apply, before scaling and clipping. It is not finite if any of them is not. To clip by a global
 * norm, pass gradient_scale = fmin(1, limit / norm) to the apply. No row is read. */
embtier_status embtier_gradient_norm(embtier_store *store, const embtier_feature *features,
                                     size_t feature_count, double *norm_out);
/* Compute each table's own gradient norm, in one call. norms_out has feature_count entries, and
 * each gets the norm of its feature's table, over all of that table's features. */
embtier_status embtier_table_gradient_norms(embtier_store *store, const embtier_feature *features,
                                            size_t feature_count, double *norms_out);

/* ---- Pruning ----
 *
 * These calls stream, use one bit of memory for each record in the log, and need no disk space.
 * The table's other writes and all commits wait for them. removed_out may be NULL.
 *
 * A table with expire_after or max_rows also prunes itself, at the end of a write, in this order:
 *
 *   - An apply that brings the step to a multiple of max(expire_after / 8, 1) does what
 *     embtier_expire(expire_after) does.
 *   - An apply, upsert, insert or load that leaves more than max_rows rows restricts the table by
 *     timestamp to max_rows - max_rows / 10. The keys that wait for admission are bounded in the
 *     same way, separately.
 *
 * If that pruning fails or is interrupted, the write has happened and still returns EMBTIER_OK. The
 * next apply, upsert or insert then prunes first, and fails without writing if it cannot. */

typedef enum { EMBTIER_BY_FREQUENCY = 0, EMBTIER_BY_TIMESTAMP = 1 } embtier_ranking;

/* Keep only that many rows: those with the highest counts or timestamps, and in a tie the smaller
 * keys. It reads the packed files, but only the footers of the log. */
embtier_status embtier_restrict(embtier_table *table, uint64_t rows, embtier_ranking by,
                                uint64_t *removed_out);

/* Remove the rows where step - timestamp > older_than, and expire the admit_after counts of waiting
 * keys by the same rule. removed_out counts only rows. It reads what embtier_restrict does. */
embtier_status embtier_expire(embtier_table *table, uint64_t older_than, uint64_t *removed_out);

/* Remove the rows whose weights have an L2 norm below min_norm. It reads every row. */
embtier_status embtier_remove_small(embtier_table *table, double min_norm, uint64_t *removed_out);

/* ---- Commits, snapshots and deltas ---- */

/* Make all tables durable atomically, with the caller's meta bytes (such as a position in the
 * data, or the dense weights). A commit never holds part of a call. Writes wait while it gathers
 * the changed rows; lookups do not. number_out, if not NULL, gets the commit's number: 1 for the
 * first. A store with no directory only counts the commit and keeps the meta.
 *
 * On a full disk it fails with EMBTIER_IO, and the changed rows stay in memory for the next try.
 * The store reserves some disk space for a commit that frees space, as after a drop or pruning.
 * Such a commit also compacts, and may then use several commit numbers. */
embtier_status embtier_commit(embtier_store *store, const void *meta, size_t meta_bytes,
                              uint64_t *number_out);

/* Copy up to capacity bytes of the last commit's meta. meta_bytes_out gets its full length. */
embtier_status embtier_get_meta(embtier_store *store, void *meta_out, size_t capacity,
                                size_t *meta_bytes_out);

/* Rewrite the log files that hold dead rows, then commit, keeping the last meta. The space is freed
 * unless a reader, scan or snapshot still uses it. Compaction also runs automatically.
 *
 * Returns: EMBTIER_IO if the disk has too little space to go on; EMBTIER_CORRUPT if it found a
 *          damaged row, whose key stays marked as lost. In both cases the work that could be done
 *          is committed, and the store remains usable. */
embtier_status embtier_compact(embtier_store *store);

/* Move every row into packed files, then commit, keeping the last meta. A packed key takes
 * about 1.5 bytes of RAM, or one bit if the table's keys are consecutive, and an open does not read
 * it. A packed table is otherwise like any other, and other calls may run meanwhile. A large store
 * is committed several times on the way, which bounds the spare disk space. Keys that wait for
 * admission stay in the log, and so do rows that are marked as lost.
 *
 * Returns: EMBTIER_IO if the disk has too little space to go on; EMBTIER_CORRUPT if a packed file
 *          needs a repair. The store then remains usable, and partly packed. */
embtier_status embtier_pack(embtier_store *store);

typedef struct embtier_loader embtier_loader;

typedef struct {
    size_t size;
    /* Whether embtier_loader_add may be given slots, and counts or timestamps. Without them, the
     * temporary files are smaller. Default false. */
    bool takes_slots, takes_counts_and_timestamps;
    bool keeps_first; /* If a key repeats, its first row counts, and not its last. Default false. */
    void *context;
    /* Required. It calls embtier_loader_add for all the rows, and may not change this store in any
     * other way. A status other than EMBTIER_OK ends the load, which returns it. */
    embtier_status (*produce)(void *context, embtier_loader *loader);
    /* Called after produce has returned, while the rows are sorted and written. May be NULL. */
    void (*on_progress)(void *context, uint64_t rows_done, uint64_t rows_total);
} embtier_load_options;

void embtier_load_options_init(embtier_load_options *options, size_t size);

/* Replace all rows of a table with those that produce adds, and write them straight to packed
 * files. It takes about 50 MiB of memory for any number of rows, and little more disk than the
 * result. Calls see the old rows until the end, and what they write to the table meanwhile is
 * replaced too. The table's step stays. A table with max_rows is then pruned, as after an upsert.
 * Nothing is committed.
 *
 * Returns: EMBTIER_INVALID for a store with no directory. */
embtier_status embtier_load(embtier_table *table, const embtier_load_options *options);

/* Add rows to a load, with the arguments of embtier_upsert. As long as all keys so far are
 * consecutive and rising, they need neither sorting nor an index. After a failure, the load fails
 * too. */
embtier_status embtier_loader_add(embtier_loader *loader, const int64_t *keys, size_t key_count,
                                  const void *rows, const embtier_call_options *options);

/* Move a reader to the newest commit, at a cost in proportion to what changed. Cached rows that did
 * not change stay cached. Each call on the store sees the old commit or the new one, never a mix.
 * For a writer it does nothing. */
embtier_status embtier_refresh(embtier_store *store);

/* As embtier_refresh, but if the reader's path now leads to another directory, as when a symbolic
 * link was pointed elsewhere, move to the store that is there. That reads the log's keys as an open
 * does, and empties the cache. Find the tables by name again afterwards: another store's are other
 * tables. Until then, lookups read the old store through the files that the reader has open.
 *
 * Returns: EMBTIER_NOT_FOUND if the path has no store, or one that has made no commit yet. */
embtier_status embtier_reopen(embtier_store *store);

/* Commit, keeping the last meta, and make path a separate store that holds that commit. A reader
 * takes its current commit instead. Every row is checked, and then the files are hard-linked, or
 * copied across file systems. The snapshot appears atomically.
 *
 * Returns: EMBTIER_EXISTS unless path is absent, or is an empty directory that a rename can replace
 *          (not a link or a mount point); EMBTIER_CORRUPT if the commit has damage that a writer
 *          cannot rewrite. */
embtier_status embtier_snapshot(embtier_store *store, const char *path);

/* Make a new store at path from a snapshot (or any store's last commit), which is not changed.
 *
 * Returns: as embtier_snapshot does. */
embtier_status embtier_restore(const char *snapshot_path, const char *path);

/* Commit, keeping the last meta, and write to file everything that differs from the snapshot at
 * since_path: rows with their state, removed keys, tables added and dropped, steps and meta. A
 * reader exports its current commit instead. The file appears atomically, and replaces any file of
 * that name.
 *
 * The next snapshot through this handle records the commit at which the delta ended. A later delta
 * since that snapshot applies both to that commit and to the snapshot's own, so writes between the
 * two calls leave no gap in a chain of deltas.
 *
 * Returns: EMBTIER_MISMATCH unless since_path holds an earlier commit of this store, made within
 *          the last 65,536 times that a writer opened it. */
embtier_status embtier_export_delta(embtier_store *store, const char *file, const char *since_path);

/* Bring a store from a delta's base state to its end state, in all tables, and commit. Writes wait.
 * Lookups see the base until the end state is durable. The file is checked in full first.
 *
 * Returns: EMBTIER_MISMATCH if the store is not exactly at the base, as when a delta is out of
 *          order; EMBTIER_CORRUPT if the file is damaged or truncated; EMBTIER_FULL if a new
 *          table's max_batch does not fit, which the store's max_batch option overrides. */
embtier_status embtier_apply_delta(embtier_store *store, const char *file);

typedef struct {
    size_t size;
    /* If false, the version holds the tables as they are now, but nothing is committed: a crash
     * still reopens the last commit, with its meta. Default true. */
    bool commit;
    /* The version is removed when this writer closes or dies, unless embtier_keep_version is called
     * first. Default false. */
    bool temporary;
    /* The version holds the commit before this call's, with that commit's meta. So a writer can
     * keep what it replaces, and move the name only if the replacement is committed. It needs
     * commit. Default false. */
    bool before;
    /* The version's meta, and the commit's. With NULL, the default, a commit keeps the last meta,
     * and a version that is no commit has none. */
    const void *meta;
    size_t meta_bytes;
} embtier_tag_options;

void embtier_tag_options_init(embtier_tag_options *options, size_t size);

/* Commit, and keep that commit as a version: a named state of all tables, with their optimizer
 * state, counts and steps. It is durable when this returns. No row is copied, but the files that it
 * needs stay until it is untagged. A name follows the rules of a table's. If a version has the name
 * already, the new one replaces it atomically.
 *
 * Returns: EMBTIER_INVALID for a store with no directory; EMBTIER_EXISTS if a temporary version
 *          would replace a permanent one.
 * Failure: the versions are as they were, but the commit may have been made. */
embtier_status embtier_tag(embtier_store *store, const char *name,
                           const embtier_tag_options *options);

/* Make a temporary version permanent, durably. For any other version it does nothing.
 *
 * Returns: EMBTIER_NOT_FOUND if no version has the name. */
embtier_status embtier_keep_version(embtier_store *store, const char *name);

/* Remove a version, and delete the files that only it needed. If a reader has it open, they go at
 * the first commit after that reader closes.
 *
 * Returns: EMBTIER_NOT_FOUND if no version has the name. */
embtier_status embtier_untag(embtier_store *store, const char *name);

/* One version, valid during the callback. */
typedef struct {
    size_t size;
    const char *name;
    bool temporary;
    uint64_t commit;  /* The store's last commit when it was tagged. */
    uint64_t time_ns; /* When that was, since 1970 UTC. */
    /* The disk that it takes beyond the last commit's files. A file that several versions share
     * counts for each of them, and returns only with the last. */
    uint64_t bytes_held;
} embtier_version_info;

/* Call on_version for each version, oldest first. A reader lists those that the directory has now.
 * The callback may call embtier. */
embtier_status embtier_list_versions(embtier_store *store,
                                     void (*on_version)(void *context,
                                                        const embtier_version_info *version),
                                     void *context);

/* Make a new commit in which the named tables have a version's rows, optimizer state, counts and
 * steps. Their changes since are lost, and those of other tables are committed. With tables NULL
 * and table_count 0, the whole store returns to the version: its meta too, and tables that it lacks
 * are dropped. Every version stays, later ones too, and readers follow as they follow any commit.
 *
 * Tables are matched by name. A handle stays valid if its table has the version's options;
 * otherwise the table is dropped, and the version's takes its place. Like an open, this reads only
 * the log's keys, and leaves those tables' caches empty. Until it returns, their indexes take twice
 * the memory. Writes wait, and lookups see the old state until the new one is durable.
 *
 * Returns: EMBTIER_NOT_FOUND if there is no such version, or it lacks a named table;
 * EMBTIER_CORRUPT if it has lost keys; EMBTIER_FULL if a returning table's max_batch does not fit.
 */
embtier_status embtier_rollback(embtier_store *store, const char *name, const char *const *tables,
                                size_t table_count);

/* The version in which a publish keeps the commit that it replaces. */
#define EMBTIER_PREVIOUS_VERSION "previous"

typedef struct {
    size_t size;
    bool force; /* Publish even what embtier_check_replacement refuses. Default false. */
    /* If the build's log has more rows than this, and more than 1 in 64 of them, a packed copy of
     * it is published. That rewrites the rows, but readers then move over at once, and with little
     * more memory. UINT64_MAX turns that off. Default 65,536. */
    uint64_t pack_above_rows;
} embtier_publish_options;

void embtier_publish_options_init(embtier_publish_options *options, size_t size);

/* Make a new commit in which the tables of another store's last commit, the build, replace those of
 * the same names, as in a rollback. The other tables stay; if there are none, the store takes the
 * build's meta too. Changes are committed first, and the last commit is kept as the version
 * EMBTIER_PREVIOUS_VERSION, unless the store is new. If its last change published the same commit
 * of the same build, that version stays where it is, so a publish is safe to repeat.
 *
 * Every row is checked, and then the files are hard-linked, or copied across file systems. The
 * build is not changed, and may be deleted afterwards.
 *
 * Returns: EMBTIER_MISMATCH if the build has no tables, or embtier_check_replacement refuses one;
 *          EMBTIER_CORRUPT if it is damaged, even with force; EMBTIER_FULL as for a rollback.
 * Failure: the tables and versions are as they were, but the changes may have been committed. */
embtier_status embtier_publish(embtier_store *store, const char *build_path,
                               const embtier_publish_options *options);

/* The guard of embtier_publish, for a program that replaces a table in another way. next describes
 * the new table, and present the old one, or is NULL. nonfinite_rows is how many new rows have NaN
 * or infinity, and nonfinite_key is the key of one.
 *
 * Returns: EMBTIER_MISMATCH if the new table is empty or has such rows, or if it has another dim or
 *          key type, or if lookups would return another type of value. */
embtier_status embtier_check_replacement(const embtier_table_info *present,
                                         const embtier_table_info *next, uint64_t nonfinite_rows,
                                         int64_t nonfinite_key);

/* One finding of embtier_verify or embtier_repair, valid during the callback. */
typedef struct {
    size_t size;
    const char *file;  /* The damaged file's name within the store. */
    const char *table; /* NULL for a manifest. */
    const char *cause;
    const int64_t *keys; /* The keys whose rows are lost. */
    size_t key_count;
    uint64_t unnamed_rows; /* Lost rows whose keys are lost too. */
} embtier_damage;

typedef struct {
    size_t size;
    void *context;
    void (*on_damage)(void *context, const embtier_damage *damage);
    void (*on_progress)(void *context, uint64_t rows_done, uint64_t rows_total);
    const char *version; /* The version to check in place of the last commit. Default NULL. */
} embtier_verify_options;

void embtier_verify_options_init(embtier_verify_options *options, size_t size);

/* Check every live row and all metadata of the last commit against their checksums, and each
 * version's own file. It changes nothing, may run while a writer has the store open, and works on a
 * store too damaged to open.
 *
 * Returns: EMBTIER_CORRUPT if it found damage, which includes rows that the disk twice failed to
 *          read; EMBTIER_IO if it cannot open a file. */
embtier_status embtier_verify(const char *path, const embtier_verify_options *options);

#define EMBTIER_NEWEST_COMMIT UINT64_MAX

typedef struct {
    size_t size;
    void *context;
    void (*on_damage)(void *context, const embtier_damage *damage);
    void (*on_progress)(void *context, uint64_t rows_done, uint64_t rows_total);
    /* The commit to keep, if the newest is beyond repair or two stores are mixed. The files of all
     * other commits are removed. Default EMBTIER_NEWEST_COMMIT, which never rolls back. */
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
 * A sharded table exists in several stores, with the same options in each. Each store has its own
 * keys: no key is in two. */

/* Compute each key's shard, from 0 to shard_count - 1: h * shard_count / 2^64, rounded down, where
 * h is the XXH3-64 of the key's 8 little-endian bytes. Stored shards rely on this function, so it
 * will never change. */
embtier_status embtier_shard_keys(const int64_t *keys, size_t key_count, uint32_t shard_count,
                                  uint32_t *shards_out);

/* The next four calls are a client's part of a lookup or an apply, when the shards are on servers.
 * The client sends each distinct key once, to its shard, and gets the bits that one table would
 * give. They need no store. The features are those of one table, whose dim and row type are given.
 * Their table field is not read, their keys are int64, and their arrays are on the host.
 *
 * embtier_route_keys writes the distinct keys, without padding, to keys_out. Those of shard s run
 * from starts_out[s] up to starts_out[s + 1]. For each key of each feature in turn, places_out gets
 * its index in keys_out, or UINT32_MAX for padding. Both need room for all the features' keys. */
embtier_status embtier_route_keys(const embtier_feature *features, size_t feature_count,
                                  uint32_t shard_count, int64_t *keys_out, uint64_t *starts_out,
                                  uint32_t *places_out);

/* Finish the features' lookups, given the row of each distinct key. found has a byte for each of
 * those keys, and may be NULL unless a feature asks for it. */
embtier_status embtier_route_rows(const embtier_feature *features, size_t feature_count,
                                  uint32_t dim, embtier_row_type row_type, const uint32_t *places,
                                  const void *rows, const uint8_t *found);

/* Do what embtier_weight_gradients does, given those rows, and write to each feature's rows_out. */
embtier_status embtier_route_weight_gradients(const embtier_feature *features, size_t feature_count,
                                              uint32_t dim, embtier_row_type row_type,
                                              const uint32_t *places, const float *rows);

/* Write the summed gradient of each distinct key, before scaling and clipping. Apply those to the
 * shards with the features' options, and to every shard, so that their steps stay equal.
 *
 * Returns: EMBTIER_INVALID if a sum, or a sum times gradient_scale, is not finite. */
embtier_status embtier_route_gradients(const embtier_feature *features, size_t feature_count,
                                       uint32_t dim, embtier_row_type row_type,
                                       const uint32_t *places, size_t distinct_count,
                                       float *sums_out);

/* The file in which a parameter server notes which shard its store is. */
#define EMBTIER_SHARD_FILE "shard"

/* The callbacks run on the calling thread. */
typedef struct {
    size_t size;
    bool drop_meta; /* Give the new stores no meta, whatever the sources have. Default false. */
    void *context;
    /* Replaces embtier_shard_keys. If it fails, embtier_reshard returns its status. */
    embtier_status (*partition)(void *context, const int64_t *keys, size_t key_count,
                                uint32_t shard_count, uint32_t *shards_out);
    /* The numbers of rows include the keys that wait for admission. */
    void (*on_progress)(void *context, uint64_t rows_done, uint64_t rows_total);
    bool partial;              /* The sources may be only some of the shards. Default false. */
    double *missing_share_out; /* If not NULL, gets the share of hashes that no source covers. */
} embtier_reshard_options;

void embtier_reshard_options_init(embtier_reshard_options *options, size_t size);

/* Make a new store at each target path, and put each key of the sources' last commits into the
 * target of its shard. A NULL target is skipped, so that each host can make only its own. All
 * tables are copied bit for bit, with slots, counts, timestamps, the step and the keys that wait
 * for admission. Each target gets the meta of the sources that have any. A table's max_rows is
 * multiplied by source_count / target_count, and raised if a shard would otherwise exceed it.
 *
 * It streams, with RAM for the key indexes of one source and all the targets. The sources are not
 * changed. No target appears until all are durable, and a failure leaves none.
 *
 * The steps of sources that have an EMBTIER_SHARD_FILE may differ, because a worker can die between
 * two servers. The targets get the highest.
 *
 * Returns: EMBTIER_MISMATCH if the sources differ in tables, options, steps or meta, if two have
 *          the same key, or if a gap in the keys' hashes shows that a source was left out;
 *          EMBTIER_EXISTS as embtier_snapshot does, or if a target is named twice. */
embtier_status embtier_reshard(const char *const *source_paths, size_t source_count,
                               const char *const *target_paths, size_t target_count,
                               const embtier_reshard_options *options);

/* ---- Statistics ----  Counters start at 0 when the store is opened. */

typedef struct {
    size_t size;
    const char *io_path;   /* "io_uring", "pread", or "none" with no directory. */
    const char *simd_path; /* "avx512", "avx2", "neon" or "scalar". */
    const char *policy;    /* Its name in embtier_names, such as "lfu". */
    bool direct_io;        /* False where the file system refuses O_DIRECT. */
    bool huge_pages;       /* Whether the kernel offers them to the cache. */
    bool refusing_writes;  /* A sync, or the GPU, failed: reopen the store. */
    uint32_t threads;
    uint32_t format_version;
    uint64_t commit; /* The number of the last commit. */
    uint64_t tables;
    uint64_t rows;
    uint64_t dram_budget_bytes;
    uint64_t lookups;           /* Keys given to lookup: the tiers' hits, plus absent. */
    uint64_t absent;            /* Keys given to lookup that no tier had. */
    uint64_t misses;            /* Each lookup's distinct keys that were absent or on the SSD. */
    uint64_t oversized_calls;   /* Lookups and applies of more keys than max_batch. */
    uint64_t evictions;         /* Rows that left DRAM or PMEM for the SSD, to make room. */
    uint64_t dirty_bytes;       /* Weights and slots appended by evictions, commits and writes. */
    uint64_t ssd_rows_read;     /* Rows read for lookups, applies and prefetches. */
    uint64_t ssd_reads;         /* Read requests for those rows; adjacent rows share one. */
    uint64_t ssd_bytes_read;    /* All reads, including opening, scans and compaction. */
    uint64_t ssd_bytes_written; /* All writes, including compaction and manifests. */
    uint64_t ssd_index_bytes;   /* The RAM that finds keys in the log and in packed files. */
    uint64_t segments;          /* Log files and packed files in use. */
    uint64_t live_bytes;        /* Weights and slots of the rows in the log. */
    uint64_t compacted_segments;
    uint64_t compacted_rows;
    uint64_t prefetched_rows; /* The part of ssd_rows_read due to prefetch. They count as misses. */
    uint64_t ssd_waits;       /* Times that a lookup, apply or prefetch waited for its reads. */
    uint64_t pmem_budget_bytes;
    uint64_t reloaded_rows; /* Rows reloaded from the hot set; not in misses or ssd_rows_read. */
    bool reloading;
    uint64_t gpu_budget_bytes;
    uint64_t store_id;  /* Random. A snapshot has its own. 0 with no directory, or in format 1. */
    bool writes_paused; /* The last write to the log failed, as on a full disk. It is retried. */
    bool uncommitted;   /* Something has changed since the last commit. */
    /* Damage that has been found since the open, and is still there. */
    uint64_t damaged_rows, damaged_files;
    uint64_t background_failures; /* Failures to write, compact or remove files. */
    uint64_t packed_rows;         /* The SSD's rows that are in packed files, and not in the log. */
    uint64_t pruned_rows;         /* Rows that max_rows or expire_after removed. */
    uint64_t pruning_failures;    /* Failures to prune a table to those bounds. */
    uint64_t reopens;             /* Times that embtier_reopen has moved to another directory. */
    /* The commit that first had the last commit's contents, and when it was made, since 1970 UTC.
     * A compaction keeps both, and a rollback of the whole store brings back the version's. The
     * time is 0 if it is not known, as in format 1. */
    uint64_t origin_commit, origin_time_ns;
} embtier_stats;

embtier_status embtier_get_stats(embtier_store *store, embtier_stats *stats_out, size_t size);

/* Report whether the store is healthy, from what it already knows: this does no I/O.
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
    uint64_t demotions;  /* Rows that went from this tier to a slower one. */
    /* For the SSD, the time that calls waited for reads. For DRAM and PMEM, the time spent copying
     * and updating rows: one pass serves both, so its time is split by their hits, and moves
     * between the two count for PMEM. For the GPU, the time in its calls minus that in the other
     * tiers. */
    double seconds;
} embtier_tier_stats;

/* Returns: EMBTIER_NOT_FOUND if the store has no such tier. */
embtier_status embtier_get_tier_stats(embtier_store *store, embtier_tier tier,
                                      embtier_tier_stats *stats_out, size_t size);

/* One table's part of the store's figures, without its texts and its counts for admission. */
typedef struct {
    size_t size;
    uint64_t misses;          /* As in embtier_stats. */
    uint64_t ssd_index_bytes; /* As in embtier_stats. */
    uint64_t disk_bytes;      /* Its part of the SSD tier's bytes. */
} embtier_table_stats;

embtier_status embtier_get_table_stats(embtier_table *table, embtier_table_stats *stats_out,
                                       size_t size);

/* ---- Planning ----
 *
 * These calls describe a store that has a directory and one table of `rows` rows. They open no file
 * and no device, so they work for hardware that this machine lacks. Those that end in _many do the
 * same for several tables, which share the budgets as in a store. Their arrays have an entry for
 * each table. */

typedef struct {
    size_t size;
    uint32_t stored_bytes, row_bytes; /* A row's weights, and its weights plus slots. */
    uint32_t record_bytes;            /* A row's size in the log. */
    bool batch_fits;                  /* Whether the table's max_batch would be accepted. */
    /* The rows that each tier holds when full. DRAM and PMEM hold different rows, so those two add
     * up; the GPU's rows are copies. */
    uint64_t gpu_rows, dram_rows, pmem_rows;
    uint64_t dram_touched_bytes; /* The part of dram_bytes used once all rows that fit are in. */
    /* The next five describe the table while it trains, and so packs itself above pack_above_rows.
     */
    uint64_t ssd_index_bytes; /* The RAM that finds keys on the SSD, in addition to dram_bytes. */
    uint64_t disk_bytes;      /* After a commit, with as many dead rows as compaction tolerates. */
    uint64_t logged_rows;     /* The rows that may be in the log. The others are packed. */
    uint64_t packing_ram_bytes;   /* The further RAM in use while it packs. */
    uint64_t packing_write_bytes; /* What packing writes for each key that enters the log. */
    /* Its index and disk if all rows are packed with no optimizer state, as for serving. */
    uint64_t packed_index_bytes, packed_disk_bytes;
    uint64_t dense_index_bytes, dense_disk_bytes; /* Packed, with consecutive keys. */
    uint32_t stripes; /* The parts of the host's cache, each with its own lock. */
    /* A call takes a further thread for each so many of its keys, and of its read requests. */
    uint32_t keys_per_thread, reads_per_thread;
    uint32_t max_read_bytes; /* Adjacent rows share a read request, up to this size. */
} embtier_sizing;

/* Compute the memory and disk space that such a store needs.
 *
 * Returns: EMBTIER_FULL if a tier is too small for even one row of the table. */
embtier_status embtier_get_sizing(const embtier_store_options *store_options,
                                  const embtier_table_options *table_options, uint64_t rows,
                                  embtier_sizing *sizing_out, size_t size);

/* The sizes are the sums over the tables. A row's bytes are the mean over all rows, and the tiers'
 * rows are estimates for rows in that mix. */
embtier_status embtier_get_sizing_many(const embtier_store_options *store_options,
                                       const embtier_table_options *const *table_options,
                                       const uint64_t *rows, size_t table_count,
                                       embtier_sizing *sizing_out, size_t size);

/* Start a simulation of the caches. It begins empty, runs the engine's own policies, and holds keys
 * but no rows. With one_in above 1 it is that many times smaller, and you pass it a sample: the
 * keys in 1 / one_in of a hash's range. It takes up to 32 MiB and 60 B for each key that it caches,
 * and the same calls produce the same counts. One thread at a time may use it.
 *
 * Returns: as embtier_get_sizing; EMBTIER_INVALID if a tier would cache over 4,194,304 keys. */
embtier_status embtier_simulation_open(const embtier_store_options *store_options,
                                       const embtier_table_options *table_options, uint64_t rows,
                                       uint64_t one_in, embtier_simulation **simulation_out);
embtier_status embtier_simulation_open_many(const embtier_store_options *store_options,
                                            const embtier_table_options *const *table_options,
                                            const uint64_t *rows, size_t table_count,
                                            uint64_t one_in, embtier_simulation **simulation_out);

/* The outcome of one simulated call, counted in sampled keys. */
typedef struct {
    size_t size;
    uint64_t gpu_hits, dram_hits, pmem_hits;
    uint64_t misses;       /* Read from the SSD. */
    uint64_t rows_written; /* To the log: changed rows that left the caches, or found no room. */
    uint64_t promotions;   /* From PMEM to DRAM. */
} embtier_simulated;

/* Simulate a lookup or an apply of call_keys keys, repeats included. keys has those that are in the
 * sample, each once. Every key is assumed to have a row. */
embtier_status embtier_simulate_lookup(embtier_simulation *simulation, const int64_t *keys,
                                       size_t key_count, size_t call_keys,
                                       embtier_simulated *counts_out, size_t size);
embtier_status embtier_simulate_apply(embtier_simulation *simulation, const int64_t *keys,
                                      size_t key_count, size_t call_keys,
                                      embtier_simulated *counts_out, size_t size);

/* Simulate embtier_lookup_many, or with applies set embtier_apply_many. keys has the sampled keys
 * of each table in turn. A table whose call_keys is 0 takes no part. size is that of one entry of
 * counts_out. The two calls above are for a simulation of one table. */
embtier_status embtier_simulate_many(embtier_simulation *simulation, bool applies,
                                     const int64_t *keys, const size_t *key_counts,
                                     const size_t *call_keys, size_t table_count,
                                     embtier_simulated *counts_out, size_t size);

/* Free a simulation. NULL is allowed. */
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
    EMBTIER_LIST_PMEM_KINDS = 6,   /* embtier_pmem_kind */
    EMBTIER_LIST_KEY_TYPES = 7,    /* embtier_key_type */
    EMBTIER_LIST_ENCODINGS = 8     /* embtier_encoding */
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
    /* An upsert accepts every row whose values are within this magnitude. It is INFINITY for the
     * types that store values unchanged. */
    double limit;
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
