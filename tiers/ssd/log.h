/* The SSD log: append-only segments of fixed-size records, and which of them are live.
 *
 * An address is a segment's slot above a record's number. An appended record is live and readable
 * at once; its owner then points the key index at it, or discards it.
 *
 *   L1  A slot is not reused while anyone holds a reference to its segment. So an address that was
 *       claimed, and is still in the index, is the same record.
 *   L2  Bytes that were written are never written again, and a reopened log starts new segments.
 *   L3  lock is never held across I/O, so calls marked "no I/O" may be made under a shard's lock.
 *   L4  After a failed write nothing more is written, and unwritten blocks stay readable. */
#ifndef TIERS_SSD_LOG_H
#define TIERS_SSD_LOG_H

#include "base/io.h"
#include "base/memory.h"
#include "tiers/ssd/directory.h"
#include "tiers/ssd/key_index.h"
#include "tiers/ssd/manifest.h"

struct log_record {
    struct record_head head;
    void *weights, *slots; /* A fetch fills both, or skips one that is NULL. */
    uint64_t address;      /* 0 for none: calls pass over such a record. */
    bool lost;             /* The last fetch could not read it. */
};

/* Records on their way to the disk, with their footer once the block is sealed. */
struct block {
    struct segment *segment;
    uint8_t *data;
    uint32_t buffer_bytes, offset, bytes;
    uint32_t first_record, record_count, record_limit;
    struct block *next_in_segment, *next_in_queue;
};

struct segment {
    uint64_t id;
    struct log_table *table;
    uint32_t slot;
    uint32_t record_limit; /* The bits in live. */
    struct footer_place last_footer;
    uint32_t written_bytes, synced_bytes;
    uint32_t record_count, live_count, payload_bytes;
    uint32_t references;
    uint32_t stuck_at; /* live_count after compaction last went over it. */
    uint64_t *live;
    uint64_t *changed; /* A bit for each word of live that the next manifest must hold. */
    struct block *blocks;
    struct segment *next_dead;
    bool sealed, in_manifest;
    /* Under the descriptors' lock: */
    bool ours, on_disk, recently_used;
    int fd;
    uint32_t pins, descriptor;
};

/* Compaction's survivors are colder than new rows, so they fill segments of their own. */
enum log_stream { STREAM_FRESH, STREAM_MOVED, STREAMS };

struct log_table {
    struct log *log;
    void *owner; /* For the engine to find the table. */
    const char *name;
    uint32_t weight_bytes, row_bytes, record_bytes;
    uint64_t live_count;
    _Atomic uint32_t segment_count; /* Dead ones too: the table must outlast them all. */
    uint32_t sparse_segments;       /* Counted afresh for each choice of a victim. */
    struct {
        struct segment *segment;
        struct block *block;
    } streams[STREAMS];
    struct key_index index;
};

struct descriptors {
    pthread_mutex_t lock;
    pthread_cond_t unpinned;
    struct segment **holders;
    uint32_t limit, pinned, hand;
};

struct log {
    struct path directory;
    struct io *io;
    bool direct;
    uint64_t segment_bytes, queue_limit_bytes;
    struct descriptors descriptors;
    struct failure failure; /* L4 */
    pthread_mutex_t write_lock;
    _Atomic bool directory_unsynced;
    _Atomic uint64_t bytes_read, bytes_written, fresh_bytes;

    pthread_mutex_t lock; /* Guards all below, the segments, and each table but for its index. */
    pthread_cond_t wanted;
    bool has_work, stopping;
    struct segment **slots, *dead;
    size_t slot_count, first_free_slot;
    struct block *queue, **queue_end, *spare_blocks;
    _Atomic uint64_t blocks_queued, blocks_written;
    _Atomic uint64_t queued_bytes, open_bytes;
    _Atomic uint64_t reclaimed_bytes; /* The waste in all of compaction's victims so far. */
    uint64_t spare_bytes, killed_bytes;
    uint32_t open_blocks;
    uint32_t commit; /* What fresh records are stamped with. */
    uint8_t *columns;
};

static inline uint64_t log_address(const struct segment *segment, size_t record)
{
    return (uint64_t)segment->slot << RECORD_BITS | record;
}

static inline uint32_t address_record(uint64_t address)
{
    return address & (MAX_SEGMENT_RECORDS - 1);
}

static inline struct path segment_path(const struct segment *segment)
{
    return stored_path(segment->table->log->directory.text, FILE_SEGMENT, segment->id);
}

/* ---- The log and its segments (log.c) ---- */

struct log_options {
    const char *directory;
    uint64_t commit; /* The manifest that it opens at. */
    struct io *io;
    uint64_t segment_bytes, buffer_bytes;
};

embtier_status log_create(const struct log_options *options, struct log **log_out);
/* Before any of its tables is freed. */
void log_free(struct log *log);

void log_table_init(struct log_table *table, struct log *log,
                    const struct table_definition *definition, void *owner);
/* Every record dies, and the index is emptied. */
void log_table_drop(struct log_table *table);

/* No I/O. A claim holds a record's segment until the release; the record must be live. */
void log_claim(struct log *log, const struct log_record *records, size_t count);
void log_release(struct log *log, const struct log_record *records, size_t count);
void log_release_segment(struct segment *segment);
/* No I/O. Turn the addresses of live records into numbers that mean those same records in any
 * process. 0 stays 0. */
void log_identify(struct log *log, uint64_t *addresses, size_t count);
/* No I/O. The records die, and their addresses become 0. */
void log_discard(struct log *log, struct log_record *records, size_t count);

/* Close the segments that nothing needs, and remove the files of those that no manifest named. */
void log_sweep(struct log *log);
/* After a commit or a writer's open: remove all files that nothing refers to. */
void log_tidy(struct log *log, const struct manifest *newest, bool partial_files);

/* For the thread that writes and compacts. Waiting gives false once the log is stopped. */
bool log_take_work(struct log *log, bool wait);
void log_stop(struct log *log);

struct log_totals {
    uint64_t segments, disk_bytes, live_records, live_bytes, buffer_bytes;
};
struct log_totals log_totals(struct log *log);

/* These need lock held. A new segment has no reference and is not sealed. */
embtier_status segment_create(struct log_table *table, uint64_t id, uint32_t record_limit,
                              struct segment **segment_out);
void segment_set_live(struct segment *segment, uint32_t record);
void segment_settle(struct segment *segment);
void log_want_work(struct log *log);

/* ---- Writing (append.c) ---- */

/* No I/O. Give every record an address, or none. A fresh record gets its commit stamp here. */
embtier_status log_append(struct log_table *table, enum log_stream stream,
                          struct log_record *records, size_t count);
/* No I/O. Queue all open blocks; and if segments is set, end their segments too. */
void log_seal(struct log *log, bool segments);
/* Write the blocks that are queued now. */
embtier_status log_flush(struct log *log);
/* Call after appends, with no shard locked: it writes if too much is waiting. */
embtier_status log_pace(struct log *log);
/* Whether log_pace would write. */
bool log_is_behind(const struct log *log);
/* EMBTIER_IO after a failed write. */
embtier_status log_check_writable(struct log *log);
/* Refuse writes from now on, if status is a failure. Gives status. */
embtier_status log_refuse_writes(struct log *log, embtier_status status);

uint64_t segment_bytes_for(uint64_t live_bytes);

/* These need lock held. */
uint64_t table_segment_bytes(const struct log_table *table);
void stream_seal(struct log_table *table, enum log_stream stream, bool segment_too);
void blocks_free(struct log *log);

/* ---- Reading (fetch.c) ---- */

/* Read claimed records of any tables, all at once, and check them. One that fails is marked lost
 * and the rest are still read. reads_out, if not NULL, gets the number of requests. */
embtier_status log_fetch(struct log *log, struct scratch *scratch,
                         struct log_record *const *records, size_t count, struct io_chores chores,
                         uint64_t *reads_out);

/* Give each record a row of scratch. */
bool log_lend_rows(const struct log_table *table, struct scratch *scratch,
                   struct log_record *records, size_t count);

/* Visit a segment's footers, from last back to the one after stop. */
typedef embtier_status footer_visit(void *context, struct segment *segment,
                                    const struct footer *footer, struct footer_place place);
embtier_status log_walk(struct segment *segment, struct footer_place last, struct footer_place stop,
                        struct scratch_pool *pool, footer_visit *visit, void *context);

/* ---- Descriptors (descriptors.c) ---- */

embtier_status descriptors_init(struct descriptors *descriptors);
/* Open the segment's file, and keep its fd valid until the unpin. A caller who holds pins passes
 * wait = false, and gets EMBTIER_FULL, with no message, if every descriptor is taken. */
embtier_status segment_pin(struct segment *segment, bool wait);
void segment_unpin(struct segment *segment);
void segment_close(struct segment *segment);

/* ---- Commits (capture.c) ---- */

/* Hold the table's segments in a manifest, and note their lengths. From the first of these to
 * log_capture_liveness no record may be born or die, and no block may be open. */
embtier_status log_capture_segments(struct log_table *table, struct manifest_table *out);
/* Add the words that changed since the last capture, or all of them. */
embtier_status log_capture_liveness(struct log *log, struct manifest *manifest, bool all);
/* Make durable all that the manifest names. */
embtier_status log_sync(struct log *log, const struct manifest *manifest);

/* Hold a stored segment in its manifest, with no record live yet. before is the same segment in an
 * earlier manifest that holds it, or NULL. */
embtier_status log_adopt(struct log_table *table, struct manifest_segment *stored,
                         const struct manifest_segment *before);
embtier_status segment_check_length(struct segment *segment);
/* Count a stored block, and make live those of its records that are set in live. */
void log_adopt_block(struct segment *segment, const struct footer *footer,
                     struct footer_place place, const uint64_t *live);
/* Let go of the segments that a manifest holds. */
void log_release_manifest(struct manifest *manifest);

/* ---- Choosing what to compact (space.c) ---- */

/* Hold and give the emptiest sealed segment, or NULL if the log takes at most percent of the bytes
 * that its live records need. At 100, any segment with a dead record will do. */
struct segment *log_pick_victim(struct log *log, uint32_t percent, uint64_t *live_bytes_out);
/* The reclaimed_bytes by which the waste that the log has now, beyond percent, will be gone. */
uint64_t log_reclaim_goal(struct log *log, uint32_t percent);
/* After compacting it: pass over the segment until its live records change. Gives whether it has
 * any. */
bool log_mark_stuck(struct segment *segment);
void log_forget_stuck(struct log *log);

#endif
