/* The SSD tier as a whole: the append-only log that all tables of a store share. It owns the
 * segment files, the blocks that wait to be written, and the bitmaps of which records are live.
 * The engine drives it: when to flush, commit and compact. ssd.h has the calls on rows.
 *
 * A "segment" is one file, with records of one table. It is written in "blocks": runs of records,
 * each with a "footer" that lists their keys. A block fills in memory while it is "open", and is
 * then "sealed" and queued for writing. A record is "live" until it is discarded, as when its key
 * gets a newer one. A "pin" keeps a segment readable even if none of its records is live.
 *
 *   L1  A segment's index, which is part of each address, is not reused while the segment is
 *       pinned. So an address that was pinned, and is still in the key index, is the same record.
 *   L2  Bytes that were written never change, and a reopened log starts new segments.
 *   L3  LOG_LOCK is never held across I/O, so calls that do none may be made under a stripe's lock.
 *   L4  A failed write pauses the log: its blocks stay queued and readable, and are tried again.
 *       After a failed sync nothing more is written.
 *
 * These calls take the log's own locks. */
#ifndef TIERS_SSD_LOG_H
#define TIERS_SSD_LOG_H

#include "tiers/ssd/format/directory.h"
#include "tiers/ssd/format/manifest.h"
#include "tiers/ssd/format/versions.h"
#include "tiers/ssd/ssd.h"

struct segment;

/* The low RECORD_BITS of an address are a record's number in its segment, and the bits above them
 * are the segment's index. */
static inline uint32_t address_record(uint64_t address)
{
    return address & (MAX_SEGMENT_RECORDS - 1);
}

/* ---- The log's life and its files (log.c) ---- */

struct log_options {
    const char *directory;
    uint64_t commit;     /* The number of the manifest that the log opens at. */
    uint64_t version_id; /* If it is not 0, the log opens at that version instead. */
    struct io *io;
    const struct kernels *kernels; /* They decode attached rows. NULL means the fastest. */
    uint64_t segment_bytes;        /* 0 to follow each table's size. */
    uint64_t buffer_bytes;         /* With more than this queued, writers are throttled. */
    bool salvages_media;           /* A footer that the disk fails to read counts as damaged. */
    bool accepts_copies;           /* Attached files may be copies when they are first opened. */
};

/* *log_out needs log_free even if this fails. */
embtier_status log_create(const struct log_options *options, struct log **log_out);
void log_free(struct log *log);

/* Closes the segments that nothing needs, and removes the files of those that no manifest named. */
void log_sweep(struct log *log);
/* Removes the listed files that neither keep nor the log's own segments refer to. */
embtier_status log_delete_obsolete(struct log *log, const struct listing *listing,
                                   struct keep keep);
/* Tells the log of the store's versions. It deletes none of their segments, and does not count on
 * those to free space. The list must stay valid, and changes only under COMMIT_LOCK. Call this
 * again after each change. */
void log_keep_versions(struct log *log, const struct versions *versions);
/* Truncates what the previous writer wrote past its last commit, except in versions' segments. Call
 * it before any append. */
void log_cut_tails(struct log *log);

/* Returns the commit field of the records that are appended now. Needs COMMIT_LOCK. */
uint32_t log_commit_field(const struct log *log);

/* Waits up to wait_s for blocks to write or garbage to collect, and returns whether there is any.
 * log_wake makes it return true. After log_stop it returns false at once. */
#define WAIT_FOREVER UINT32_MAX
bool log_take_work(struct log *log, uint32_t wait_s);
void log_wake(struct log *log);
void log_stop(struct log *log);

struct log_totals {
    uint64_t segments, disk_bytes, live_records, packed_records, live_bytes, largest_segment_bytes;
    uint64_t buffer_bytes;    /* The memory of all blocks: open, queued and spare. */
    uint64_t queued_bytes;    /* The memory of the queued ones. */
    uint64_t unwritten_bytes; /* The most that the open and queued blocks will take on the disk. */
    uint64_t damaged_rows, damaged_files;
    uint64_t files_to_rewrite; /* The damaged files that compaction can mend. */
    uint64_t bytes_read, bytes_written;
    uint64_t fresh_bytes; /* The rows appended other than by compaction. */
    bool direct_io;
};

/* All zeros for a NULL log. */
struct log_totals log_totals(struct log *log);
/* Returns one table's part of disk_bytes. log may be NULL. */
uint64_t log_table_bytes(struct log *log, const struct ssd_table *table);

/* ---- Writing blocks (append.c) ---- */

/* Queues all open blocks. With segments, it also ends their segments. It does no I/O. */
void log_seal(struct log *log, bool segments);
/* Ends a table's open segments, and keeps its unwritten blocks from being written, because it is
 * about to be dropped. Returns the bytes of its files that no version needs. */
uint64_t log_hold_table(struct ssd_table *table);
/* Ends every hold. The blocks of tables that were not dropped after all are queued again. */
void log_release_tables(struct log *log);
/* Writes the blocks that are queued now. A success ends a pause. */
embtier_status log_flush(struct log *log);
/* Returns whether so much is queued that log_throttle would write. */
bool log_is_behind(const struct log *log);
/* If status is a failure, the log refuses writes from now on (L4). Returns status. */
embtier_status log_refuse_writes(struct log *log, embtier_status status);
/* Tells the log that a caller has waited for the disk, so that it paces its syncs and deletions. */
void log_note_waited_read(struct log *log);
/* The size of the segments of a table with that many live bytes. */
uint64_t segment_bytes_for(uint64_t live_bytes);

/* The rest of this section also takes a NULL log, for a store with no directory. */

/* If too many blocks are queued, waits for the thread that is writing some, or else writes them. No
 * stripe may be held. */
embtier_status log_throttle(struct log *log);
/* Flushes if the log is paused. Each write call does this first, because more dirty rows during a
 * pause would only make the next commit harder. */
embtier_status log_resume(struct log *log);
/* L4: whether the last write failed, and whether a sync has. */
bool log_is_paused(const struct log *log);
bool log_has_failed(const struct log *log);
/* Returns EMBTIER_IO, with the cause, after a failed sync. */
embtier_status log_check_writable(struct log *log);
/* Returns EMBTIER_IO, with the cause, after a failed sync or during a pause. */
embtier_status log_check_running(struct log *log);

/* ---- Making a commit (capture.c), in this order, under the engine's COMMIT_LOCK ---- */

/* Lists and pins the table's segments in its part of a manifest. From here until
 * log_capture_liveness returns, no block may be open and no record may be appended or discarded. */
embtier_status log_capture_segments(struct ssd_table *table, struct manifest_table *out);
/* Copies into the manifest the bitmap words that changed since the last capture, or all of them. */
embtier_status log_capture_liveness(struct log *log, struct manifest *manifest, bool all);
/* In place of log_capture_liveness, for a version that is no commit: copies the whole bitmaps, and
 * leaves the log's record of changed words alone. */
embtier_status log_copy_liveness(struct manifest *manifest);
/* Has the next log_sync make the names of files durable that others have put in the directory. */
void log_note_new_files(struct log *log);
/* Writes and syncs all that the manifest names. After a failed sync the log refuses writes. */
embtier_status log_sync(struct log *log, const struct manifest *manifest);
/* Call after manifest_write, even if that failed. If the manifest was renamed into place, log_sweep
 * no longer removes the files of its segments; only log_delete_obsolete does. */
void log_note_manifest(struct log *log, const struct manifest *manifest);
/* Unpins the segments of a manifest that was captured or loaded. */
void log_unpin_manifest(struct manifest *manifest);

/* ---- Loading a stored commit (load.c) ---- */

struct table_load {
    struct manifest_table *stored;       /* Its segments get pinned. */
    const struct manifest_table *before; /* The table in the commit that is loaded now, or NULL. */
    bool allows_unnamed;                 /* Otherwise, records whose keys are lost fail the load. */
    /* Gets the heads of the live records that before lacks. It must link each and replace its
     * address with one to discard, or 0. */
    record_visit *visit;
    void *context;
};

/* Adds a commit's segments to the log, and reads the footers of their new blocks. With no before,
 * the table also gets the commit's base. Otherwise one of the next two calls must follow. */
embtier_status log_load_table(struct ssd_table *table, const struct table_load *load,
                              struct scratch_pool *pool);
/* Needs CATALOG_LOCK exclusively. Gives the table the base that was loaded from stored. */
void log_install_base(struct ssd_table *table, const struct manifest_table *stored);
void log_drop_loaded_base(struct ssd_table *table);

/* ---- Damage (damage.c, check.c) ---- */

/* Has compaction rewrite the segment of that id, if the log has it. */
void log_note_damaged(struct log *log, uint64_t id);
/* Has compaction rewrite each segment whose file is missing from the listing. */
void log_note_missing(struct log *log, const struct listing *listing);
/* Reads every footer of a table, and notes the segments with a bad one as damaged. */
embtier_status log_check_footers(struct ssd_table *table, struct scratch_pool *pool);
/* The log sets a flag when it learns that a record is lost. This replaces it, and returns it. */
bool log_swap_new_loss(struct log *log, bool flag);
/* Discards the unnamed records of the segment with that id, and returns how many there were. No key
 * may still lead to another lost record of that segment. */
uint32_t log_discard_unnamed(struct log *log, uint64_t id);
/* If the table's segment with that id is packed, reads it and discards each live record that is
 * lost. Adds their number to *count_out. No other thread may be using the table. */
embtier_status log_discard_unreadable(struct ssd_table *table, uint64_t id,
                                      struct scratch_pool *pool, uint64_t *count_out);

/* ---- Choosing what to compact (space.c) ---- */

/* Bounds on space amplification: the log's size, in percent of what its live records need. Above
 * the first, background compaction starts. Above the second, a commit waits for compaction. Heads
 * and footers add a sixth to a row of 64 floats, so the second keeps the disk under twice the rows'
 * own bytes. */
enum { BACKGROUND_PERCENT = 160, COMMIT_PERCENT = 168 };

/* Which segments a round of compaction takes, in addition to damaged ones. */
enum victim_kind {
    VICTIMS_TO_BOUND, /* The emptiest, until the round's percent or goal is reached. */
    VICTIMS_THOROUGH, /* All that have a dead record, or that gain from a merge. */
    VICTIMS_FOR_ROOM, /* All that free a good part of their space. */
    /* For a paused log: those whose space returns with no commit. The copies stay in memory. */
    VICTIMS_IN_MEMORY
};

struct compaction {
    enum victim_kind victims;
    uint32_t percent;      /* The space amplification at which the round ends. */
    uint64_t goal;         /* From log_reclaim_goal. The round also ends when it is reached. */
    uint64_t margin_bytes; /* The disk space that the round leaves free. */
};

/* Pins and returns a damaged segment, or else the emptiest, whose copy takes at most room_bytes.
 * NULL ends the round; lacked_out then gets the size of the smallest copy that did not fit, or 0.
 */
struct segment *log_pick_victim(struct log *log, const struct compaction *round,
                                uint64_t room_bytes, uint64_t *lacked_out);
void log_unpin_segment(struct segment *segment);
/* Needs COMPACT_LOCK. Returns what a manifest would say of the segment. */
const struct packed *segment_packing(const struct segment *segment);
bool segment_has_live(const struct segment *segment);
/* Returns the owner that the segment's table was created with. */
void *segment_owner(const struct segment *segment);
/* Call after compacting a victim. Returns whether it still has live records; if so it is "stuck",
 * and is not picked again until their number changes. With unreadable, it is noted as damaged. */
bool log_mark_stuck(struct segment *segment, bool unreadable);
/* Lets every stuck segment be picked again. */
void log_forget_stuck(struct log *log);

/* Returns a goal that is reached once the waste that the log has now, beyond percent, is gone. It
 * first ends the open segments that hold too much of that waste. */
uint64_t log_reclaim_goal(struct log *log, uint32_t percent);
/* Returns the disk space that the next commit frees. */
uint64_t log_released_bytes(struct log *log);
/* Returns the disk space that VICTIMS_FOR_ROOM is sure to free, given that much room for copies. */
uint64_t log_reclaimable_bytes(struct log *log, uint64_t room_bytes);

#endif
