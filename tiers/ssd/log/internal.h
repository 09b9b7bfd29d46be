/* The log's own structs, and what its files call in one another. tiers/ssd/log.h has the
 * invariants. */
#ifndef TIERS_SSD_LOG_INTERNAL_H
#define TIERS_SSD_LOG_INTERNAL_H

#include "base/lock.h"
#include "base/mapping.h"
#include "tiers/ssd/attached.h"
#include "tiers/ssd/log/key_index.h"
#include "tiers/ssd/record_set.h"
#include "tiers/ssd/tensor_files.h"

_Static_assert((int)SSD_PARTITION_BITS == (int)KEY_TABLE_BITS, "a partition is one key table");

/* Records on their way to the disk. A block is open while records are appended. Sealing adds its
 * footer and queues it, and once written it leaves its segment's list. */
struct block {
    struct segment *segment;
    uint8_t *data;
    uint64_t serial; /* Its place in the order of the queue, from 1. */
    uint32_t buffer_bytes;
    uint32_t offset, bytes; /* Its position and padded length in the file. */
    uint32_t first_record, record_count, record_limit;
    struct block *next_in_segment, *next_in_queue;
};

/* One file of the log, with records of one table. */
struct segment {
    uint64_t id; /* Random. It names the file. */
    struct ssd_table *table;
    /* Its position in log->segments, and so the high bits of its addresses. */
    uint32_t index;
    uint32_t record_limit; /* The number of bits in live. */
    /* A packed segment has no footer, and gives its file's size as the offset. */
    struct footer_place last_footer;
    /* How much of the file has been written, and how much synced. A commit advances synced_bytes
     * without LOG_LOCK, while it holds COMMIT_LOCK and a pin. */
    uint32_t written_bytes, synced_bytes;
    uint32_t paced_bytes; /* How much its writer has synced ahead of any commit. */
    uint32_t record_count, live_count;
    uint32_t payload_bytes;    /* Its records and footers, without padding. */
    uint32_t pins;             /* Held by reads, record sets, manifests and compaction. */
    uint32_t stuck_live_count; /* live_count when it was last compacted: see log_mark_stuck. */
    /* Live records that were lost with their footer, so that no key leads to them. */
    uint32_t unnamed_count;
    /* A bit for each record, by its number, which segment_live_word reads. An attached segment's
     * bits are flipped, so that they take no memory until a record dies. */
    uint64_t *live;
    bool attached, flipped;
    uint64_t *changed; /* A bit for each word of live that the next manifest must hold. */
    uint64_t *lost;    /* NULL, or a bit for each record that is known to be damaged or marked. */
    _Atomic bool has_lost;
    _Atomic bool missing; /* The last attempt to open its file found none. */
    struct block *blocks; /* Those not yet written, newest first. */
    struct segment *next_dead;
    /* These are for a packed segment. All but packed.first are fixed once it has a live record. */
    struct packed packed;
    struct packed_layout layout;
    struct mapping index_view;
    _Atomic uint64_t moved_up_to; /* While it is incoming: the last hash that it has taken over. */
    bool in_base;

    bool held;        /* Its blocks are in held_blocks, and not in the queue. */
    bool sealed;      /* Nothing more will be appended. */
    bool in_manifest; /* Some manifest on the disk names it. */
    bool in_version;  /* A version names it, so its file outlasts its records. */
    bool damaged;     /* It has a bad footer, or was lost or unreadable, and should be rewritten. */

    /* These are under the descriptors' lock. */
    bool writable; /* This open of the log started it, and may write it. */
    bool on_disk, recently_used;
    int fd;
    uint32_t fd_users;
    uint32_t descriptor; /* Its index in descriptors.holders. */
};

/* A table's packed segments: the hashed ones, and then the dense ones, each by their ranges. It
 * never changes, and pins them. A lookup uses it only while it holds a stripe. */
struct base {
    size_t hashed_count, count;
    uint64_t index_bytes;
    struct base_entry {
        uint64_t first, last;
        enum segment_kind kind;
        struct segment *segment;
    } entries[];
};

/* An attached table's tensor. Its lock is held while the files are opened, and no lock of the log
 * is taken meanwhile. */
struct attached_tensor {
    pthread_mutex_t lock;
    struct tensor_map *map;
    struct tensor_files *files; /* NULL until they are opened, and after a change. */
    struct failure failure;     /* Why they are not open. */
    bool was_opened;
};

struct ssd_table {
    struct log *log;
    void *owner;
    uint64_t hash_seed;
    struct row_layout layout;
    void *fresh_state;
    uint64_t live_count, packed_count; /* The second is part of the first. */
    _Atomic uint64_t attached_count;   /* This is part of packed_count. */
    bool is_attached;
    struct attached_tensor tensor;
    /* NULL if it has no packed segment. It is replaced under COMPACT_LOCK, or with CATALOG_LOCK
     * held exclusively. */
    struct base *_Atomic base;
    struct base *loaded_base;         /* From log_load_table until it is installed or dropped. */
    struct segment *_Atomic incoming; /* The packed segment that is being published. */
    _Atomic uint64_t base_index_bytes;
    bool hidden;                     /* It is being loaded, so compaction leaves it alone. */
    const struct record_set *doomed; /* Live records that the next commit leaves out, or NULL. */
    _Atomic uint64_t unnamed_count;
    /* This includes dead segments, because the table must outlast them all. */
    _Atomic uint32_t segment_count;
    uint32_t sparse_segments; /* Counted afresh for each choice of a victim. */
    struct {
        struct segment *segment;
        struct block *block;
    } streams[STREAMS];                          /* Where the next records go. */
    const struct index_overlay *_Atomic overlay; /* From its announcement until it is withdrawn. */
    struct key_index index;
};

/* A bounded cache of open segment files. No other lock of the log is taken while its lock is
 * held. */
struct descriptors {
    pthread_mutex_t lock;
    pthread_cond_t released;
    struct segment **holders;
    uint32_t limit, in_use, hand;
};

struct log {
    struct path directory;
    struct io *io;
    const struct kernels *kernels;
    bool direct, salvages_media, accepts_copies;
    uint64_t segment_bytes, queue_limit_bytes;
    struct descriptors descriptors;
    const struct versions *versions; /* NULL until log_keep_versions. */
    struct failure failure;          /* The failed sync that ended all writing (L4). */
    _Atomic bool paused;
    _Atomic bool has_new_loss; /* See log_swap_new_loss. */
    struct mutex write_lock;
    _Atomic bool directory_unsynced; /* A segment's file was created since the last sync. */
    _Atomic uint64_t bytes_read, bytes_written, fresh_bytes;
    _Atomic int64_t waited_read_ns; /* When a caller last waited for a read, or 0. */

    /* LOG_LOCK guards the fields below, the segments, and each table except for its index. */
    struct mutex lock;
    pthread_cond_t wanted; /* Signals has_work or stopping. */
    bool has_work, stopping;
    bool writing;              /* Some queued blocks are on their way to the disk. */
    pthread_cond_t written;    /* Signals the end of that. */
    struct segment **segments; /* By index, with NULL for a free one. */
    size_t segment_count, first_free_index;
    struct segment *dead; /* The segments that wait for log_sweep. */
    struct block *queue, **queue_end, *spare_blocks;
    struct block *held_blocks; /* Taken out of the queue by log_hold_table, oldest first. */
    _Atomic uint64_t blocks_queued;
    _Atomic uint64_t queued_bytes, open_bytes;
    uint64_t spare_bytes;
    _Atomic uint64_t reclaimed_bytes; /* The waste in all of compaction's victims so far. */
    /* The bytes discarded since discards last woke the background thread. */
    uint64_t discarded_bytes;
    /* The size of the segments that the last commit names, and that have died since. */
    uint64_t released_bytes;
    char pause_cause[ERROR_BYTES];
    uint32_t open_blocks;
    /* The commit field of new records: the low bits of the next commit's number. */
    uint32_t commit;
    uint8_t *columns; /* Scratch for encoding a footer. */
};

/* The records that a record set has in one segment. */
struct set_segment {
    struct segment *segment; /* NULL if it has no record there. */
    uint64_t *bits;
    size_t words;
};

static inline uint64_t log_address(const struct segment *segment, size_t record)
{
    return (uint64_t)segment->index << RECORD_BITS | record;
}

static inline struct path segment_path(const struct segment *segment)
{
    return stored_path(segment->table->log->directory.text, FILE_SEGMENT, segment->id);
}

static inline uint64_t hash_of(const struct ssd_table *table, int64_t key)
{
    return key_to_hash(key, table->hash_seed);
}

/* A lookup tests a packed record's bit with no LOG_LOCK, so the words are accessed atomically. */
static inline bool segment_is_live(const struct segment *segment, uint32_t record)
{
    uint64_t word = __atomic_load_n(&segment->live[record / 64], __ATOMIC_RELAXED);
    return (word >> record % 64 & 1) != segment->flipped;
}

static inline uint64_t segment_live_word(const struct segment *segment, size_t word)
{
    return segment->live[word] ^ (segment->flipped ? full_word(segment->record_limit, word) : 0);
}

/* ---- Segments and blocks (log.c, append.c, damage.c). All of these need LOG_LOCK. ---- */

struct segment *segment_at(const struct log *log, uint64_t address);

/* A new segment is neither pinned nor sealed. */
embtier_status segment_create(struct ssd_table *table, uint64_t id, uint32_t record_limit,
                              bool attached, struct segment **segment_out);
void segment_set_live(struct segment *segment, uint32_t record);
void segment_set_dead(struct segment *segment, uint32_t record);
/* Gives a packed segment with no live record those that stored has or, with NULL, all. */
void segment_set_all_live(struct segment *segment, const struct manifest_segment *stored);
/* Has the next manifest hold each word of a packed segment's bitmap that has a dead record. */
void segment_mark_dead_words(struct segment *segment);
void segment_note_lost(struct segment *segment, uint32_t record, bool lost);
/* Moves the segment to the dead list if nothing needs it. Call after any change that may cause
 * that. */
void segment_retire_if_unused(struct segment *segment);
/* Wakes the background thread. */
void log_signal_work(struct log *log);

uint64_t table_segment_bytes(const struct ssd_table *table);
/* Both calls queue the open block, if there is one. With segment_too they also seal its segment. */
void stream_seal(struct ssd_table *table, enum log_stream stream, bool segment_too);
void segment_seal(struct segment *segment, bool segment_too);

/* ---- The rest take LOG_LOCK themselves, if they need it. ---- */

void blocks_free(struct log *log);
void log_note_lost(struct log *log, uint64_t address, bool lost);

/* Adds a stored segment to the log, with no record live yet, and pins it for its manifest. before
 * is that segment's entry in an earlier manifest which has it pinned, or NULL. */
embtier_status log_adopt(struct ssd_table *table, struct manifest_segment *stored,
                         const struct manifest_segment *before);
/* Returns EMBTIER_CORRUPT if the segment's file is missing, or shorter than its manifest says. */
embtier_status segment_check_length(struct segment *segment);
/* Call after a walk of the footers that met damage. Each record from first on that is live in
 * stored, but that no footer named, becomes live and unnamed. If there are any and allowed is
 * false, it returns EMBTIER_CORRUPT with no message. */
embtier_status log_adopt_unnamed(const struct manifest_segment *stored, uint32_t first,
                                 bool allowed);

/* Adds the records that are live in stored but not in except. stored must be pinned, and except may
 * be NULL. */
embtier_status record_set_add_stored(struct record_set *set, const struct manifest_segment *stored,
                                     const struct manifest_segment *except);

/* As record_set_read_heads, but it skips the hashed segments that have no hash in that range. */
embtier_status record_set_read_heads_near(const struct record_set *set, uint64_t first_hash,
                                          uint64_t last_hash, struct scratch_pool *pool,
                                          record_visit *visit, void *context);

/* Needs the stripe shared. Returns the address of a key's record in the log, as the overlay has it
 * (A2). dead_out gets the records that count as dead, or NULL. */
uint64_t overlay_address(const struct index_overlay *overlay, uint64_t hash,
                         const struct record_set **dead_out);

/* ---- The base (base.c) ---- */

/* Needs the stripe shared. Returns the address of the only live packed record that can be the
 * key's, unless except has it, or 0. If it must be read to be sure (B1), *unconfirmed_out is set.
 * except and unconfirmed_out may be NULL. known is 0, or a pinned address at which the key was
 * read, which saves a search of that segment's index. */
uint64_t base_address(const struct ssd_table *table, int64_t key, uint64_t known,
                      const struct record_set *except, bool *unconfirmed_out);
/* Needs the stripe shared. Starts loading what base_address will read for up to that many keys. One
 * search takes three or four misses of the CPU's cache in a row, and this lets those of many
 * overlap. */
enum { BASE_PREFETCH_KEYS = 32 };
void base_prefetch(const struct ssd_table *table, const struct ssd_record *records, size_t count);
/* As packed_index_find, for either kind of packed segment. The record may be dead. */
uint32_t segment_find(const struct segment *segment, uint64_t sort_key);
/* Returns the hashed entry whose range has the hash, or else the next. */
const struct base_entry *base_seek_hash(const struct base *base, uint64_t hash);

/* Makes a new segment a packed one, whose file is complete, and maps its index. */
embtier_status segment_open_packed(struct segment *segment, const struct packed *packed);

/* Both give NULL for an empty base. The first lists the pinned segments of a stored table, and its
 * result needs base_free even after a failure. The second copies the table's base without its empty
 * segments, and lets added, which may be NULL, take over its range. */
embtier_status base_of_stored(struct ssd_table *table, const struct manifest_table *stored,
                              struct base **base_out);
embtier_status base_with(struct ssd_table *table, struct segment *added, struct base **base_out);
/* Returns the previous base, to be freed once no lookup can be using it. */
struct base *base_swap(struct ssd_table *table, struct base *base);
void base_free(struct base *base);

/* Closes an attached table's files, so that a table which was dropped does not keep them. */
void ssd_close_tensor(struct ssd_table *table);
/* Reads attached records of one table, whose heads are set (attached.c). If it fails, they stay
 * LOST_UNREAD: a changed file loses no row, and must not be repaired. */
embtier_status attached_read(struct ssd_table *table, struct tensor_io *io,
                             struct ssd_record *const *records, size_t count);

/* ---- Footers (footers.c) ---- */

/* segment_walk_footers visits a segment's footers, from last back to the one after stop. In place
 * of a damaged footer, it visits footers rebuilt from the block's intact records, which may omit a
 * live record. It then marks the segment as damaged, and keeps the cause in damage, unless that is
 * NULL. */
typedef embtier_status footer_visit(void *context, struct segment *segment,
                                    const struct footer *footer, struct footer_place place);
embtier_status segment_walk_footers(struct segment *segment, struct footer_place last,
                                    struct footer_place stop, struct scratch_pool *pool,
                                    footer_visit *visit, void *context, struct failure *damage);

/* Lists up to FOOTER_HEADS of the footer's records that have a bit in a segment's bitmap, going on
 * from *next, which starts at 0. Returns 0 at the end. The records have heads and no rows. */
enum { FOOTER_HEADS = 512 };
size_t footer_list_heads(const struct segment *segment, const struct footer *footer,
                         const uint64_t *bits, size_t words, uint32_t *next,
                         struct ssd_record *records_out);

/* ---- Descriptors (descriptors.c) ---- */

embtier_status descriptors_init(struct descriptors *descriptors);
/* Opens the segment's file, and keeps its fd valid until the release. A caller that holds another
 * passes wait = false, and gets EMBTIER_FULL, with no message, if every descriptor is in use. */
embtier_status segment_acquire_fd(struct segment *segment, bool wait);
/* Acquires the fd for a write or a sync. If the file was removed, it is created again and marked as
 * damaged, because the blocks of all tables are queued behind this segment's. */
embtier_status segment_acquire_fd_to_write(struct segment *segment, bool wait);
void segment_release_fd(struct segment *segment);
void segment_close(struct segment *segment);

/* ---- pace.c ---- */

/* Call after a write, with the segment's file acquired. While callers wait for reads, it syncs what
 * has gathered, so that the commit's own sync is short. A failure ends all writing (L4). */
embtier_status segment_pace_sync(struct segment *segment, uint32_t written_bytes);
/* Removes a file. While callers wait for reads, it then leaves the disk to them a while.
 */
int log_remove_paced(void *log, const char *path);

#endif
