/* A manifest is a commit as it is stored: the tables, their segments, and which records are live.
 *
 * Each manifest lists all tables and segments, but liveness is incremental. Manifests form a chain:
 * the full manifest, numbered base, has every word of every bitmap, and each later one has only the
 * words that changed. Writer epochs are inherited along the chain too. A file holds its content
 * twice, so that damage to one copy loses nothing. */
#ifndef TIERS_SSD_FORMAT_MANIFEST_H
#define TIERS_SSD_FORMAT_MANIFEST_H

#include "tiers/ssd/format/definition.h"
#include "tiers/ssd/format/packed.h"
#include "tiers/ssd/format/tensor_map.h"

enum {
    MAX_WRITER_EPOCHS = 65536,
    MAX_CHAIN = 512,
    MAX_SEGMENTS = (63 << (32 - RECORD_BITS)) - 1 /* What the key index can address. */
};

/* A commit's number has 16 decimal digits in the name of its file. */
#define MAX_COMMIT UINT64_C(9999999999999999)

/* One 64-bit word of a liveness bitmap. It is split in halves so that the struct has no padding. */
struct live_word {
    uint32_t number;
    uint32_t halves[2];
};

struct manifest_segment {
    uint64_t id;
    struct footer_place last_footer; /* For a packed segment, its file's size and 0. */
    struct packed packed;
    struct live_word *changes;
    size_t change_count;
    /* The full bitmap, once the chain is loaded. If it is set, it is written instead of changes. A
     * packed segment's records start out live, and it has no bitmap while they all are. */
    uint64_t *live;
    size_t live_words;
    struct segment *pinned; /* The log's segment, while this manifest pins it. */
    bool has_dead;          /* When it was captured, it had a dead record. */
};

/* An attached segment is a dense one with no file. */
static inline bool manifest_segment_is_attached(const struct manifest_segment *segment)
{
    return segment->packed.kind && segment->last_footer.offset == 0;
}

/* Returns a word of the bitmap in which all of that many records are live. */
static inline uint64_t full_word(uint32_t records, size_t word)
{
    return word < records / 64 ? UINT64_MAX : (UINT64_C(1) << records % 64) - 1;
}

/* Returns a word, below live_words, of a loaded segment's bitmap. */
static inline uint64_t manifest_live_word(const struct manifest_segment *segment, size_t word)
{
    return segment->live ? segment->live[word] : full_word(segment->packed.records, word);
}

static inline uint64_t manifest_segment_live(const struct manifest_segment *segment)
{
    return segment->live ? bit_count(segment->live, segment->live_words) : segment->packed.records;
}

struct manifest_table {
    struct table_definition definition;
    struct tensor_map *tensor; /* The manifest holds it. NULL unless the table is attached. */
    uint64_t step;
    /* Seeds the hash of its keys, by which its packed segments are sorted. It is random, so that
     * keys in another table's order do not pile up in this one's indexes. */
    uint64_t hash_seed;
    /* In a delta, this means that it has all of the table's rows. In a snapshot, it means that a
     * delta from that snapshot must have them all. */
    bool whole;
    /* The commit that last rolled the table back, or 0. It brought back old records, so their
     * commit stamps say nothing about what has changed since an earlier commit. */
    uint64_t rolled_back;
    uint64_t last_removal; /* No commit after this one has removed a key from the table. */
    struct manifest_segment *segments; /* In order of id. */
    size_t segment_count;
};

/* The commits of one writer, from its open to its close. A copy of a store continues in another
 * epoch, which distinguishes its commits from the original's of the same numbers. */
struct writer_epoch {
    uint64_t id, last_commit;
};

/* The commit at which the last delta before a snapshot ended. A delta from that snapshot covers the
 * gap between the two. All zeros if there is no gap. */
struct bridge {
    uint64_t commit, state_id;
};

/* The commit that first had some contents, and when it was made. */
struct origin {
    uint64_t commit, time_ns;
};

struct manifest {
    uint64_t number, base;
    uint64_t state_id; /* Random, and new whenever a row, table, step or the meta changed. */
    uint64_t store_id; /* 0 in format 1. */
    uint64_t floor;    /* No file named .manifest has a lower number, unless it was copied in. */
    struct bridge bridge;
    struct writer_epoch *epochs; /* The ancestry, oldest first. The last made this commit. */
    size_t epoch_count;
    uint8_t *meta;
    size_t meta_bytes;
    /* A version's name, and when it was tagged. A commit has "" and 0. */
    char name[EMBTIER_MAX_NAME_BYTES + 1];
    uint64_t time_ns;
    bool awaits_commit;   /* The version was tagged just before a commit: see V3 in versions.h. */
    struct origin origin; /* All zeros in a version that is no commit. */
    struct manifest_table *tables;
    size_t table_count;

    /* These are not stored. */
    uint32_t version;       /* The format that it was read in. */
    uint32_t damaged_files; /* The manifests of its chain with only one intact copy. */
    uint64_t chain_bytes;   /* The sum of manifest_incremental_bytes after base. */
    uint64_t file_bytes;    /* The size of its file, once written or read. */
    bool published;         /* manifest_write gave the file its name, even if it then failed. */
};

/* Writes the manifest into the directory, atomically and durably. The syncs and the rename are in
 * stream_close (base/stream.h). */
embtier_status manifest_write(struct manifest *manifest, const char *directory);

/* Writes it likewise to any path, such as a version's. */
embtier_status manifest_write_at(struct manifest *manifest, const char *path);

/* The next three calls fill a zeroed manifest, which needs manifest_free even if they fail. */

/* Reads one file. Its segments get their changes, but no bitmaps. */
embtier_status manifest_read(const char *directory, uint64_t number, struct manifest *manifest_out);
/* Reads a commit's chain, and builds its bitmaps. known is NULL, or an earlier commit that is
 * loaded; only the manifests since then are read. Returns EMBTIER_MISMATCH if it is no ancestor. */
embtier_status manifest_load(const char *directory, uint64_t number, const struct manifest *known,
                             struct manifest *manifest_out);

/* Reads the version file of that id, tagged or not, and builds its bitmaps. Returns
 * EMBTIER_NOT_FOUND if there is none. */
embtier_status manifest_load_version(const char *directory, uint64_t id,
                                     struct manifest *manifest_out);

/* These write and read a table head, which manifests and deltas share. manifest_get_table adds the
 * table to the manifest, and returns NULL if the stream has failed. */
void manifest_put_table(struct stream *stream, const struct manifest_table *table, bool whole);
struct manifest_table *manifest_get_table(struct stream *stream, struct manifest *manifest);

/* Leaves the manifest zeroed. Its segments must be unpinned first. */
void manifest_free(struct manifest *manifest);
/* Frees the bitmaps and changes, and keeps only the id of each segment. */
void manifest_free_liveness(struct manifest *manifest);

/* Needs the bitmaps that manifest_load builds. */
uint64_t manifest_live_records(const struct manifest *manifest);
/* Estimates the bytes that this manifest adds to what an open must read. */
uint64_t manifest_incremental_bytes(const struct manifest *manifest);
/* Estimates its size if it were written as a full manifest. Needs its segments' live_words. */
uint64_t manifest_full_bytes(const struct manifest *manifest);
/* Returns whether ancestor is this commit, or an earlier one in its history. */
bool manifest_descends_from(const struct manifest *manifest, const struct manifest *ancestor);
void manifest_sort_segments(struct manifest_table *table);

/* Both return NULL if the id is absent, or if the first argument is NULL. */
struct manifest_table *manifest_find_table(const struct manifest *manifest, uint64_t id);
struct manifest_segment *manifest_find_segment(const struct manifest_table *table, uint64_t id);

/* Returns the visible table of that name, or NULL. Its hidden tables share the name, but follow it.
 */
struct manifest_table *manifest_table_named(const struct manifest *manifest, const char *name);

#endif
