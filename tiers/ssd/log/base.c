/* A table's base: its packed segments, in the order of the keys that they answer for. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "base/fs.h"
#include "tiers/ssd/log/internal.h"

/* ---- Finding a key ---- */

/* Stands in for a damaged index, by a binary search of the records. It has a descriptor of its own,
 * since the caller may hold a stripe, and so cannot wait for one of the log's. */
__attribute__((cold)) static uint32_t search_records(const struct segment *segment, uint64_t hash)
{
    const struct packed_layout *layout = &segment->layout;
    log_note_damaged(segment->table->log, segment->id);
    int fd = fs->open(segment_path(segment).text, O_RDONLY);
    if (fd < 0) return UNKNOWN_RECORD;
    uint8_t *group = malloc(layout->group_bytes);
    uint32_t low = 0, high = segment->packed.records, found = group ? NO_RECORD : UNKNOWN_RECORD;
    while (low < high && found == NO_RECORD) {
        uint32_t record = (low + high) / 2;
        struct extent extent = packed_extent(&segment->packed, layout, record);
        int64_t key;
        if (file_read(fd, group, extent.bytes, extent.offset) != extent.bytes ||
            !record_is_sound(segment->id, extent.offset, group, extent.bytes)) {
            found = UNKNOWN_RECORD;
            break;
        }
        memcpy(&key, group + extent.record_offset, sizeof key);
        uint64_t stored = hash_of(segment->table, key);
        if (stored == hash) found = record;
        if (stored < hash)
            low = record + 1;
        else
            high = record;
    }
    free(group);
    fs->close(fd);
    return found;
}

uint32_t segment_find(const struct segment *segment, uint64_t sort_key)
{
    const struct packed *packed = &segment->packed;
    if (packed->kind == SEGMENT_DENSE)
        return sort_key - packed->origin < packed->records ? (uint32_t)(sort_key - packed->origin)
                                                           : NO_RECORD;
    return packed_index_find(packed, &segment->layout, segment->id, segment->index_view.data,
                             sort_key);
}

/* Returns the entry whose range has a sort key, or else the first one above it. */
static const struct base_entry *seek(const struct base *base, enum segment_kind kind,
                                     uint64_t sort_key)
{
    size_t low = kind == SEGMENT_DENSE ? base->hashed_count : 0;
    size_t count = (kind == SEGMENT_DENSE ? base->count : base->hashed_count) - low;
    while (count > 0) {
        size_t half = count / 2;
        bool above = base->entries[low + half].last < sort_key;
        low += above ? half + 1 : 0;
        count = above ? count - half - 1 : half;
    }
    return &base->entries[low];
}

static const struct segment *segment_for(const struct base *base, enum segment_kind kind,
                                         uint64_t sort_key)
{
    if (!base) return NULL;
    const struct base_entry *entry = seek(base, kind, sort_key);
    return entry < base->entries + base->count && entry->kind == kind && entry->first <= sort_key
               ? entry->segment
               : NULL;
}

/* Returns the address of the segment's record for a sort key if that is live, and not in except. */
static uint64_t live_address(const struct segment *segment, uint64_t sort_key, uint64_t known,
                             const struct record_set *except)
{
    if (!segment) return 0;
    uint32_t record = address_record(known);
    if (log_address(segment, record) != known) record = segment_find(segment, sort_key);
    if (record == UNKNOWN_RECORD) record = search_records(segment, sort_key);
    if (record == NO_RECORD || (record != UNKNOWN_RECORD && !segment_is_live(segment, record)))
        return 0;
    uint64_t address = log_address(segment, record);
    return except && record_set_has(except, address) ? 0 : address;
}

uint64_t base_address(const struct ssd_table *table, int64_t key, uint64_t known,
                      const struct record_set *except, bool *unconfirmed_out)
{
    /* The incoming segment is read first, since it is withdrawn only once the base has it. */
    const struct segment *incoming = table->incoming;
    const struct base *base = table->base;
    if (!base && !incoming) return 0;
    enum segment_kind kind = incoming ? incoming->packed.kind : SEGMENT_LOG;

    uint64_t sort_key = dense_sort_key(key);
    uint64_t address = kind == SEGMENT_DENSE ? live_address(incoming, sort_key, known, except) : 0;
    if (!address)
        address = live_address(segment_for(base, SEGMENT_DENSE, sort_key), sort_key, known, except);
    if (address) return address;

    uint64_t hash = hash_of(table, key);
    bool has_moved =
        kind == SEGMENT_HASHED && hash >= incoming->packed.origin && hash <= incoming->moved_up_to;
    address = live_address(has_moved ? incoming : segment_for(base, SEGMENT_HASHED, hash), hash,
                           known, except);
    if (unconfirmed_out) *unconfirmed_out = address != 0;
    return address;
}

void base_prefetch(const struct ssd_table *table, const struct ssd_record *records, size_t count)
{
    const struct base *base = table->base;
    const struct segment *segments[BASE_PREFETCH_KEYS];
    uint64_t hashes[BASE_PREFETCH_KEYS];
    size_t sought = 0;
    for (size_t i = 0; base && base->hashed_count && i < count; i++) {
        uint64_t hash = hashes[sought] = hash_of(table, records[i].head.key);
        if (records[i].is_new || key_index_get(&table->index, hash)) continue;
        const struct segment *segment = segment_for(base, SEGMENT_HASHED, hash);
        if (!segment || !segment->index_view.data) continue;
        packed_index_prefetch_search(&segment->packed, segment->index_view.data, hash);
        segments[sought++] = segment;
    }
    for (size_t i = 0; i < sought; i++) {
        uint32_t record = packed_index_prefetch_chunk(&segments[i]->packed,
                                                      segments[i]->index_view.data, hashes[i]);
        prefetch(&segments[i]->live[record / 64]);
    }
}

bool record_set_may_have_packed(const struct record_set *set, int64_t key)
{
    for (enum segment_kind kind = SEGMENT_HASHED; kind < SEGMENT_KINDS; kind++) {
        uint64_t sort_key = kind == SEGMENT_DENSE ? dense_sort_key(key) : hash_of(set->table, key);
        const struct segment *segment = segment_for(set->table->base, kind, sort_key);
        uint32_t record = segment ? segment_find(segment, sort_key) : NO_RECORD;
        if (record == UNKNOWN_RECORD ||
            (record != NO_RECORD && record_set_has(set, log_address(segment, record))))
            return true;
    }
    return false;
}

bool ssd_has_base(const struct ssd_table *table)
{
    return table->base != NULL;
}

void ssd_evict_base(const struct ssd_table *table)
{
    if (!table) return; /* Memory ran out while its owner was made. */
    const struct base *base = table->base;
    for (size_t e = 0; base && e < base->hashed_count; e++)
        mapping_evict(&base->entries[e].segment->index_view);
}

const struct base_entry *base_seek_hash(const struct base *base, uint64_t hash)
{
    return seek(base, SEGMENT_HASHED, hash);
}

/* ---- Making and replacing a base ---- */

embtier_status segment_open_packed(struct segment *segment, const struct packed *packed)
{
    struct log *log = segment->table->log;
    struct packed_layout layout = packed_layout(packed, segment->table->layout);
    embtier_status status =
        packed->chunks ? mapping_open(&segment->index_view, segment_path(segment).text,
                                      layout.index_offset, (size_t)packed->chunks * CHUNK_BYTES)
                       : EMBTIER_OK;
    mutex_lock(&log->lock);
    segment->packed = *packed;
    segment->layout = layout;
    /* An attached segment takes no disk, so compaction has nothing to count. */
    segment->record_count = segment->attached ? 0 : packed->records;
    segment->payload_bytes = segment->attached ? 0 : (uint32_t)layout.file_bytes;
    mutex_unlock(&log->lock);
    /* A missing file costs only its own rows. */
    return status == EMBTIER_NOT_FOUND ? EMBTIER_OK : status;
}

static struct base *base_create(size_t capacity)
{
    return calloc(1, sizeof(struct base) + capacity * sizeof(struct base_entry));
}

/* Needs LOG_LOCK. */
static void add_entry(struct base *base, struct segment *segment, uint64_t first)
{
    base->entries[base->count++] =
        (struct base_entry){first, segment->packed.last, segment->packed.kind, segment};
    base->hashed_count += segment->packed.kind == SEGMENT_HASHED;
    base->index_bytes +=
        (uint64_t)segment->packed.chunks * CHUNK_BYTES + segment->packed.records / 8;
    segment->pins++;
}

static int compare_entries(const void *left, const void *right)
{
    const struct base_entry *a = left, *b = right;
    return a->kind != b->kind ? (int)a->kind - (int)b->kind : compare_u64(&a->first, &b->first);
}

void base_free(struct base *base)
{
    for (size_t e = 0; base && e < base->count; e++) log_unpin_segment(base->entries[e].segment);
    free(base);
}

embtier_status base_of_stored(struct ssd_table *table, const struct manifest_table *stored,
                              struct base **base_out)
{
    size_t count = 0;
    for (size_t s = 0; s < stored->segment_count; s++)
        count += stored->segments[s].packed.kind != 0;
    struct base *base = *base_out = count ? base_create(count) : NULL;
    if (!base) return count ? fail_memory() : EMBTIER_OK;
    mutex_lock(&table->log->lock);
    for (size_t s = 0; s < stored->segment_count; s++)
        if (stored->segments[s].packed.kind)
            add_entry(base, stored->segments[s].pinned, stored->segments[s].packed.first);
    mutex_unlock(&table->log->lock);
    qsort(base->entries, base->count, sizeof *base->entries, compare_entries);
    for (const struct base_entry *entry = base->entries + 1; entry < base->entries + count; entry++)
        if (entry->kind == entry[-1].kind && entry->first <= entry[-1].last)
            return fail_damaged(table->log->directory.text, "two packed segments overlap");
    return EMBTIER_OK;
}

embtier_status base_with(struct ssd_table *table, struct segment *added, struct base **base_out)
{
    const struct base *old = table->base;
    struct base *base = base_create((old ? old->count : 0) + 1);
    if (!base) return fail_memory();
    mutex_lock(&table->log->lock);
    for (size_t e = 0; old && e < old->count; e++) {
        struct base_entry entry = old->entries[e];
        bool overlaps = added && entry.kind == added->packed.kind &&
                        entry.first <= added->packed.last && entry.last >= added->packed.first;
        if ((entry.segment->live_count || entry.segment->attached) &&
            !(overlaps && entry.last <= added->packed.last))
            add_entry(base, entry.segment, overlaps ? added->packed.last + 1 : entry.first);
    }
    if (added) add_entry(base, added, added->packed.first);
    mutex_unlock(&table->log->lock);
    qsort(base->entries, base->count, sizeof *base->entries, compare_entries);
    *base_out = base->count ? base : NULL;
    if (!base->count) free(base);
    return EMBTIER_OK;
}

struct base *base_swap(struct ssd_table *table, struct base *base)
{
    struct base *old = table->base;
    mutex_lock(&table->log->lock);
    for (size_t e = 0; old && e < old->count; e++) old->entries[e].segment->in_base = false;
    for (size_t e = 0; base && e < base->count; e++) {
        base->entries[e].segment->in_base = true;
        base->entries[e].segment->packed.first = base->entries[e].first;
    }
    table->base_index_bytes = base ? base->index_bytes : 0;
    table->base = base;
    mutex_unlock(&table->log->lock);
    return old;
}
