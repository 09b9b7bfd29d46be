/* The SSD log: append-only segments of fixed-size records, and which of them are live.
 *
 * An address is a segment's slot above a record's number. An appended record is live and readable
 * at once; its owner then points the key index at it, or discards it.
 *
 *   L1  A slot is not reused while anyone holds a reference to its segment. So an address that was
 *       claimed, and is still in the index, is the same record.
 *   L2  Bytes that were written never change, and a reopened log starts new segments.
 *   L3  lock is never held across I/O, so calls marked "no I/O" may be made under a stripe's lock.
 *   L4  A failed write pauses the log: its blocks stay queued and readable, and are tried again.
 *       After a failed sync nothing more is written. */
#ifndef TIERS_SSD_LOG_INTERNAL_H
#define TIERS_SSD_LOG_INTERNAL_H

#include "base/io.h"
#include "base/memory.h"
#include "tiers/ssd/format/directory.h"
#include "tiers/ssd/format/manifest.h"
#include "tiers/ssd/log/key_index.h"

/* Why the last fetch did not deliver a record. */
enum loss_cause {
    LOST_NOT,
    LOST_UNREAD,  /* A shortage, such as of descriptors, that says nothing about the record. */
    LOST_MEDIA,   /* The disk failed to read it. */
    LOST_MISSING, /* Its file is not there, or ends before it: someone may be putting it back. */
    LOST_DAMAGED, /* It fails its checksum. */
    LOST_MARKED   /* It is sound, and has RECORD_LOST. Its head and row were filled. */
};

struct ssd_record {
    struct record_head head;
    void *weights, *state; /* A fetch fills both, or skips one that is NULL. */
    uint64_t address;      /* 0 for none: calls pass over such a record. */
    enum loss_cause lost;
};

/* Records on their way to the disk, with their footer once the block is sealed. */
struct block {
    struct segment *segment;
    uint8_t *data;
    uint64_t serial; /* Its place in the order of the queue, from 1. */
    uint32_t buffer_bytes, offset, bytes;
    uint32_t first_record, record_count, record_limit;
    struct block *next_in_segment, *next_in_queue;
};

struct segment {
    uint64_t id;
    struct ssd_table *table;
    uint32_t segment_index;
    uint32_t record_limit; /* The bits in live. */
    struct footer_place last_footer;
    uint32_t written_bytes, synced_bytes;
    uint32_t record_count, live_count, payload_bytes;
    uint32_t references;
    uint32_t stuck_at; /* live_count after compaction last went over it. */
    uint64_t *live;
    uint64_t *changed; /* A bit for each word of live that the next manifest must hold. */
    uint64_t *lost;    /* NULL, or a bit for each record that is known to be damaged or marked. */
    _Atomic bool has_lost;
    _Atomic bool missing; /* The last attempt to open its file found none. */
    uint32_t
        unnamed_count; /* Live records that are lost with their footer, so no key leads here. */
    struct block *blocks;
    struct segment *next_dead;
    bool sealed;
    bool in_manifest; /* Some manifest on the disk names it. */
    bool damaged;     /* It has a bad footer, or was lost or unreadable, and should be rewritten. */
    /* Under the descriptors' lock: */
    bool ours, on_disk, recently_used;
    int fd;
    uint32_t pins, descriptor;
};

/* Compaction's survivors are colder than new rows, so they fill segments of their own. */
enum log_stream { STREAM_FRESH, STREAM_MOVED, STREAMS };

struct ssd_table {
    struct log *log;
    void *owner; /* For the engine to find the table. */
    const char *name;
    uint32_t weight_bytes, row_bytes, record_bytes;
    uint64_t live_count;
    /* While any segment has unnamed records, a key that the index lacks may yet be present. */
    _Atomic uint64_t unnamed_count;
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
    bool salvages_media; /* A footer that the disk fails to read counts as damaged. */
    uint64_t segment_bytes, queue_limit_bytes;
    struct descriptors descriptors;
    struct failure failure; /* A sync's: L4. */
    _Atomic bool paused;
    _Atomic bool has_new_loss; /* A record was noted as lost since the engine last cleared this. */
    pthread_mutex_t write_lock;
    _Atomic bool directory_unsynced;
    _Atomic uint64_t bytes_read, bytes_written, fresh_bytes;

    pthread_mutex_t lock; /* Guards all below, the segments, and each table but for its index. */
    pthread_cond_t wanted;
    bool has_work, stopping;
    struct segment **segments, *dead;
    size_t segment_count, first_free_index;
    struct block *queue, **queue_end, *spare_blocks;
    _Atomic uint64_t blocks_queued;
    _Atomic uint64_t queued_bytes, open_bytes;
    _Atomic uint64_t reclaimed_bytes; /* The waste in all of compaction's victims so far. */
    uint64_t spare_bytes, killed_bytes;
    uint64_t
        released_bytes; /* Of the segments that died since the last commit, which names them. */
    char pause_cause[ERROR_BYTES];
    uint32_t open_blocks;
    uint32_t commit; /* What fresh records are stamped with. */
    uint8_t *columns;
};

static inline uint64_t log_address(const struct segment *segment, size_t record)
{
    return (uint64_t)segment->segment_index << RECORD_BITS | record;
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
    bool salvages_media;
};

embtier_status log_create(const struct log_options *options, struct log **log_out);
/* Before any of its tables is freed. */
void log_free(struct log *log);

void ssd_table_init(struct ssd_table *table, struct log *log,
                    const struct table_definition *definition, void *owner);
/* Every record dies, and the index is emptied. */
void ssd_table_drop(struct ssd_table *table);

/* No I/O. A claim holds a record's segment until the release; the record must be live. */
void log_pin(struct log *log, const struct ssd_record *records, size_t count);
void log_unpin(struct log *log, const struct ssd_record *records, size_t count);
void log_unpin_segment(struct segment *segment);
/* No I/O. Turn the addresses of live records into numbers that mean those same records in any
 * process. 0 stays 0. */
void log_identify(struct log *log, uint64_t *addresses, size_t count);
/* No I/O. The records die, unless they are dead already, and their addresses become 0. */
void log_discard(struct log *log, struct ssd_record *records, size_t count);

/* Close the segments that nothing needs, and remove the files of those that no manifest named. */
void log_sweep(struct log *log);
/* Remove the listed files that nothing refers to. It adds the log's own segments to keep. */
embtier_status log_delete_obsolete(struct log *log, const struct listing *listing,
                                   struct keep keep);

/* For a writer that has appended nothing yet: cut off what the last one wrote past its commit. */
void log_cut_tails(struct log *log);

/* For the thread that writes and compacts: wait that long for work. Returns whether there is any,
 * which there never is once the log is stopped. */
#define WAIT_FOREVER UINT32_MAX
bool log_take_work(struct log *log, uint32_t wait_s);
void log_wake(struct log *log);
void log_stop(struct log *log);

struct log_totals {
    uint64_t segments, disk_bytes, live_records, live_bytes, buffer_bytes, largest_segment_bytes;
    uint64_t unwritten_bytes; /* What the queued and open blocks will take on the disk, at most. */
    uint64_t damaged_rows, damaged_files;
    uint64_t files_to_rewrite; /* Those of them that compaction should take. */
};
struct log_totals log_totals(struct log *log);

/* These need lock held. A new segment has no reference and is not sealed. */
embtier_status segment_create(struct ssd_table *table, uint64_t id, uint32_t record_limit,
                              struct segment **segment_out);
void segment_set_live(struct segment *segment, uint32_t record);
void segment_set_dead(struct segment *segment, uint32_t record);
void segment_settle(struct segment *segment);
void log_want_work(struct log *log);

/* ---- Writing (append.c) ---- */

/* No I/O. Give every record an address, or none. A fresh record gets its commit stamp here. */
embtier_status log_append(struct ssd_table *table, enum log_stream stream,
                          struct ssd_record *records, size_t count);
/* No I/O. Queue all open blocks; and if segments is set, end their segments too. */
void log_seal(struct log *log, bool segments);
/* Write the blocks that are queued now. This is what ends a pause. */
embtier_status log_flush(struct log *log);
/* Flush if the log is paused. A write calls it first: during a pause, more changed rows would only
 * make the next commit harder. */
embtier_status log_resume(struct log *log);
/* Call after appends, with no stripe locked: it writes if too much is waiting. */
embtier_status log_throttle(struct log *log);
/* Whether log_throttle would write. */
bool log_is_behind(const struct log *log);
/* No I/O. EMBTIER_IO after a failed sync. log_check_running gives it during a pause too. */
embtier_status log_check_writable(struct log *log);
embtier_status log_check_running(struct log *log);
/* Refuse writes from now on, if status is a failure. Gives status. */
embtier_status log_refuse_writes(struct log *log, embtier_status status);

uint64_t segment_bytes_for(uint64_t live_bytes);

/* These need lock held. */
uint64_t table_segment_bytes(const struct ssd_table *table);
void stream_seal(struct ssd_table *table, enum log_stream stream, bool segment_too);
void segment_seal(struct segment *segment, bool segment_too);
void blocks_free(struct log *log);

/* ---- Reading (fetch.c) ---- */

/* Read claimed records of any tables, all at once, and check them. One that fails is marked lost
 * and the rest are still read. reads_out, if not NULL, gets the number of requests. */
embtier_status log_fetch(struct log *log, struct scratch *scratch,
                         struct ssd_record *const *records, size_t count,
                         struct io_idle_hook idle_hook, uint64_t *reads_out);

/* Give each record a row of scratch. */
bool log_lend_rows(const struct ssd_table *table, struct scratch *scratch,
                   struct ssd_record *records, size_t count);

/* ---- Footers (footers.c) ---- */

/* Visit a segment's footers, from last back to the one after stop. In place of a damaged footer it
 * visits some that it rebuilds from the block's sound records, which may leave a live record out.
 * It then marks the segment as damaged, and keeps the cause in damage, unless that is NULL. */
typedef embtier_status footer_visit(void *context, struct segment *segment,
                                    const struct footer *footer, struct footer_place place);
embtier_status log_walk(struct segment *segment, struct footer_place last, struct footer_place stop,
                        struct scratch_pool *pool, footer_visit *visit, void *context,
                        struct failure *damage);

/* ---- What is known of damage (damage.c) ---- */

/* Note whether a record is lost. segment_note_lost needs lock held. */
void segment_note_lost(struct segment *segment, uint32_t record, bool lost);
void log_note_lost(struct log *log, uint64_t address, bool lost);

/* Have compaction rewrite the segment of that id, if the log has it. */
void log_note_damaged(struct log *log, uint64_t id);
/* Have it rewrite each segment whose file is gone. */
void log_note_missing(struct log *log, const struct listing *listing);

/* After a walk that met damage: make live and unnamed the stored segment's live records, from first
 * on, that no footer named. If there are any and that is not allowed, it returns EMBTIER_CORRUPT
 * with no message. */
embtier_status log_adopt_unnamed(const struct manifest_segment *stored, uint32_t first,
                                 bool allowed);
/* The unnamed records of the segment with that id die. No key may lead to another of its lost
 * records. Returns how many there were. */
uint32_t log_discard_unnamed(struct log *log, uint64_t id);

/* ---- Descriptors (descriptors.c) ---- */

embtier_status descriptors_init(struct descriptors *descriptors);
/* Open the segment's file, and keep its fd valid until the unpin. A caller who holds pins passes
 * wait = false, and gets EMBTIER_FULL, with no message, if every descriptor is taken. */
embtier_status segment_acquire_fd(struct segment *segment, bool wait);
/* The same to write or sync it. A file that was removed is made again, as a damaged one: the blocks
 * of all tables wait behind this one's. */
embtier_status segment_acquire_fd_to_write(struct segment *segment, bool wait);
void segment_release_fd(struct segment *segment);
void segment_close(struct segment *segment);

/* ---- Commits (capture.c) ---- */

/* Hold the table's segments in a manifest, and note their lengths. From the first of these to
 * log_capture_liveness no record may be born or die, and no block may be open. */
embtier_status log_capture_segments(struct ssd_table *table, struct manifest_table *out);
/* Add the words that changed since the last capture, or all of them. */
embtier_status log_capture_liveness(struct log *log, struct manifest *manifest, bool all);
/* Make durable all that the manifest names. After a failed sync the log refuses writes. */
embtier_status log_sync(struct log *log, const struct manifest *manifest);

/* The manifest is on the disk now, so its segments' files must stay until they are tidied. */
void log_published(struct log *log, const struct manifest *manifest);

/* Hold a stored segment in its manifest, with no record live yet. before is the same segment in an
 * earlier manifest that holds it, or NULL. */
embtier_status log_adopt(struct ssd_table *table, struct manifest_segment *stored,
                         const struct manifest_segment *before);
embtier_status segment_check_length(struct segment *segment);
/* Count a stored block, and make live those of its records that are set in live. */
void log_adopt_block(struct segment *segment, const struct footer *footer,
                     struct footer_place place, const uint64_t *live);
/* Let go of the segments that a manifest holds. */
void log_unpin_manifest(struct manifest *manifest);

/* ---- Choosing what to compact (space.c) ---- */

/* Which segments a round of compaction takes, beside those that are damaged. */
enum victim_kind {
    VICTIMS_TO_BOUND, /* The emptiest, until the round's percent or goal is reached. */
    VICTIMS_THOROUGH, /* All that have a dead record, or that gain from a merge. */
    VICTIMS_FOR_ROOM, /* All that free a good part of their space. */
    /* For a paused log: those whose space returns with no commit. The copies stay in memory. */
    VICTIMS_IN_MEMORY
};

struct compaction {
    enum victim_kind victims;
    uint32_t percent;      /* Of the bytes that the log's live records need. */
    uint64_t goal;         /* For reclaimed_bytes. */
    uint64_t margin_bytes; /* Of the disk, which it leaves free. */
};

/* Hold and return a damaged segment, or else the emptiest, whose copy takes at most room_bytes.
 * With NULL the round is over, and lacked_out gets the size of the least copy that did not fit, or
 * 0. */
struct segment *log_pick_victim(struct log *log, const struct compaction *round,
                                uint64_t room_bytes, uint64_t *lacked_out);
/* The disk that the next commit frees; and what VICTIMS_FOR_ROOM is sure to free in that room. */
uint64_t log_released_bytes(struct log *log);
uint64_t log_reclaimable_bytes(struct log *log, uint64_t room_bytes);
/* The reclaimed_bytes by which the waste that the log has now, beyond percent, will be gone. It
 * first ends the open segments that hold too much of that waste. */
uint64_t log_reclaim_goal(struct log *log, uint32_t percent);
/* After compacting it: pass over the segment until its live records change. Gives whether it has
 * any. */
bool log_mark_stuck(struct segment *segment);
void log_forget_stuck(struct log *log);

#endif
