/* The SSD tier, as one table's rows: where a key's record is, and reading, adding and erasing
 * records. The engine reaches stored rows only through this header and its neighbours. Segments,
 * blocks and the key index are private to log/.
 *
 * The tier is a log-structured store. Records are appended and never changed, and a hash index in
 * RAM maps each key to the address of its live record. A write has three steps: append the record,
 * link the key to it, and discard the record that it replaces.
 *
 * Under the log lies the table's "base": immutable packed segments, whose keys are not in the key
 * index. packer.h writes them. Their records have addresses too, and are discarded like any others.
 *
 *   B1  The base finds every key that it has. For about one other key in 170, it finds another
 *       key's record. So its answer is "unconfirmed" until it is read, unless the key is known to
 *       be stored.
 *   B2  Every live packed record is in the base, within the range that its segment answers for.
 *
 * Locks: the key index has no lock of its own. It is cut into partitions, each of which lies within
 * one stripe of the engine. A call marked "stripe shared" or "stripe exclusive" needs that lock for
 * every key that it is given. Only ssd_read does I/O, so all others may be called under a stripe's
 * lock. */
#ifndef TIERS_SSD_SSD_H
#define TIERS_SSD_SSD_H

#include "base/io.h"
#include "base/memory.h"
#include "tiers/ssd/format/definition.h"
#include "tiers/ssd/format/record.h"

struct log;
struct ssd_table;

/* The top bits of a key's hash are its partition. */
enum { SSD_PARTITION_BITS = 6, SSD_PARTITIONS = 1 << SSD_PARTITION_BITS };
/* Adjacent records share a read request, up to this size. */
#define SSD_MAX_READ_BYTES (256 * KIB)

/* The hash is a bijection, so an index that holds hashes need not hold keys. */
static inline uint64_t key_to_hash(int64_t key, uint64_t seed)
{
    return mix((uint64_t)key ^ seed);
}

static inline int64_t hash_to_key(uint64_t hash, uint64_t seed)
{
    return (int64_t)(unmix(hash) ^ seed);
}

/* Why the last read did not deliver a record. */
enum loss_cause {
    LOST_NOT,
    LOST_UNREAD,  /* A shortage, such as of descriptors, that says nothing about the record. */
    LOST_MEDIA,   /* The disk failed to read it. */
    LOST_MISSING, /* Its file is not there, or ends before it: someone may be putting it back. */
    LOST_DAMAGED, /* It fails its checksum. */
    LOST_NAMED,   /* So does this one, but it is packed and its key is known all the same. */
    LOST_MARKED   /* It passes its checksum, but has RECORD_LOST. Its head and row were filled. */
};

/* One row on its way to or from the SSD. It points at the row's bytes, and does not own them. */
struct ssd_record {
    struct record_head head;
    void *weights, *state; /* A read fills both, but skips one that is NULL. */
    uint64_t address;      /* 0 if the key has no record. */
    enum loss_cause lost;
    bool unconfirmed; /* The address may be another key's (B1). A read then sets it to 0. */
    /* The key has no record yet. For a key that is linked or erased, this must be right (B1). */
    bool is_new;
    /* If the record is attached, a read gives weights in its tensor's format, and no state. */
    bool as_stored;
};

typedef embtier_status record_visit(void *context, struct ssd_record *records, size_t count);

/* ---- A table's life ---- */

/* Returns NULL if memory is short. log is NULL in a store with no directory, whose tables have no
 * records. owner is what segment_owner returns. */
struct ssd_table *ssd_table_create(struct log *log, const struct table_definition *definition,
                                   uint64_t hash_seed, void *owner);
/* Discards every record and empties the key index. No other call may be using the table. */
void ssd_table_drop(struct ssd_table *table);
/* Needs CATALOG_LOCK exclusively, for a table that is about to be dropped. Takes the indexes of its
 * base out of the resident size, before lookups bring in those of the table that replaces it. */
void ssd_evict_base(const struct ssd_table *table);
/* A dropped table may be freed once it has no segments. Any table may be freed after log_free. */
bool ssd_table_has_segments(const struct ssd_table *table);
void ssd_table_free(struct ssd_table *table);

/* Needs the table's writes and compaction held off. */
uint64_t ssd_live_records(const struct ssd_table *table);
/* Counts the live records that were lost together with their footers, so that their keys are
 * unknown. While there are any, a key that the index lacks may still be present. */
uint64_t ssd_unnamed_records(const struct ssd_table *table);
/* The live records of the log, and those of the base. It takes LOG_LOCK. */
struct ssd_counts {
    uint64_t logged, packed;
};
struct ssd_counts ssd_counts(const struct ssd_table *table);
/* Stripe shared. Returns how many keys of a partition are in the key index. */
uint64_t ssd_logged_keys(const struct ssd_table *table, uint32_t partition);
/* Only a holder of the table's TABLE_WRITE_LOCK gives it a base, or moves keys there. */
bool ssd_has_base(const struct ssd_table *table);
uint64_t ssd_hash_seed(const struct ssd_table *table);
/* Compaction leaves a hidden table alone. */
void ssd_set_hidden(struct ssd_table *table, bool hidden);
/* For a hidden table whose rows are all packed: sets their commit fields as if they were appended
 * now. */
void ssd_stamp_base(struct ssd_table *table);
/* The RAM of the key index, and of the base's indexes and bitmaps. */
uint64_t ssd_index_bytes(const struct ssd_table *table);
/* Estimates the RAM of the key index at that many keys. */
uint64_t ssd_usual_index_bytes(uint64_t keys);

/* ---- Finding and reading ---- */

/* Stripe shared. Returns the address of a key's live record. For a key with none it returns 0, or
 * now and then another key's (B1). */
uint64_t ssd_address(const struct ssd_table *table, int64_t key);
/* Stripe shared. Returns the address that the key index has for a key, or 0. */
uint64_t ssd_logged_address(const struct ssd_table *table, int64_t key);
/* Stripe shared. Returns whether a pinned record, already read, is still its key's live one. */
bool ssd_is_current(const struct ssd_table *table, const struct ssd_record *record);
/* Stripe shared. Returns a number that stays the same only while the keys of that many partitions
 * keep their addresses, if CATALOG_LOCK is held meanwhile. It is 0 if that cannot be told, because
 * the table has a base. */
uint64_t ssd_index_changes(const struct ssd_table *table, uint32_t first_partition, uint32_t count);
/* Stripe shared. Sets each record's address from its key, and whether it is unconfirmed. */
void ssd_locate(const struct ssd_table *table, struct ssd_record *records, size_t count);
/* Stripe shared. Starts loading the keys' index entries into the CPU's cache. */
void ssd_prefetch(const struct ssd_table *table, const struct ssd_record *records, size_t count);
/* Stripe shared. Returns whether a refresh or a delta is about to change the key's row: see A1 in
 * index_overlay.h. */
bool ssd_is_about_to_change(const struct ssd_table *table, int64_t key);
/* Stripe shared. Gives each located record a number that names the same record in any process, or
 * 0 if its address is 0. */
void ssd_identify(const struct ssd_table *table, const struct ssd_record *records, size_t count,
                  uint64_t *ids_out);

/* Keeps live records readable until the unpin, even if they are replaced or compacted meanwhile.
 * Pin under the same hold of the stripe that located them. Both skip an address of 0. */
void ssd_pin(const struct ssd_table *table, const struct ssd_record *records, size_t count);
void ssd_unpin(const struct ssd_table *table, const struct ssd_record *records, size_t count);

/* Points each record at a row of scratch. Returns false if memory is short. */
bool ssd_alloc_rows(const struct ssd_table *table, struct scratch *scratch,
                    struct ssd_record *records, size_t count);
/* Reads pinned records of any of the log's tables, all in flight at once, and verifies their
 * checksums. An unconfirmed record that turns out to be another key's is unpinned, and gets address
 * 0. A record that fails gets a loss_cause, and the others are still read. The number of I/O
 * requests is added to *reads_out, unless that is NULL. No stripe may be held. */
embtier_status ssd_read(struct log *log, struct scratch *scratch, struct ssd_record *const *records,
                        size_t count, struct io_caller caller, uint64_t *reads_out);

/* What becomes of an unconfirmed record whose own key is damaged. */
enum read_purpose {
    FOR_READING, /* The read fails. */
    FOR_UPSERT,  /* It is the key's if its checksum proves that. Otherwise it stays, as lost. */
    FOR_REMOVAL  /* It is the key's, since nothing else could make that key read as absent. */
};

/* Reads unconfirmed records only to learn whether they are their keys', and fails unless it does.
 */
embtier_status ssd_confirm(struct log *log, struct scratch *scratch,
                           struct ssd_record *const *records, size_t count,
                           enum read_purpose purpose);

/* ---- Writing ---- */

/* Rows that survive compaction are colder than new ones, so they fill segments of their own. */
enum log_stream { STREAM_FRESH, STREAM_MOVED, STREAMS };

/* Copies the records into a block in memory, and gives each an address, or after a failure none.
 * They are live and readable at once, and the caller must link or discard each. Call log_throttle
 * afterwards, with no stripe held. */
embtier_status ssd_append(struct ssd_table *table, enum log_stream stream,
                          struct ssd_record *records, size_t count);
/* Marks records as dead, unless they are already, and sets their addresses to 0. */
void ssd_discard(struct ssd_table *table, struct ssd_record *records, size_t count);

/* Stripe exclusive. Makes room in the index for a key that it lacks, so that linking it cannot
 * fail. Each reservation must be given up again, whether the key was linked or not. */
embtier_status ssd_reserve_key(struct ssd_table *table, int64_t key);
void ssd_unreserve_key(struct ssd_table *table, int64_t key);
/* Stripe exclusive. Points the keys at these records; one that the index lacks needs a reservation.
 * Each address is replaced by the key's previous one, for the caller to discard. */
void ssd_link(struct ssd_table *table, struct ssd_record *records, size_t count);
/* Stripe exclusive. Erases the keys from the index. Each record gets its key's previous address,
 * for the caller to discard. */
void ssd_unlink(struct ssd_table *table, struct ssd_record *records, size_t count);

/* Stripe exclusive. Appends the records, links them, and discards those that they replace. A
 * failure changes nothing. */
embtier_status ssd_put(struct ssd_table *table, struct ssd_record *records, size_t count);
/* Links records in a table that no other thread can see yet, with no reservations. Afterwards each
 * address is one to discard: the key's previous one or, from a failure on, the record's own. */
embtier_status ssd_link_unseen(struct ssd_table *table, struct ssd_record *records, size_t count);

#endif
