/* Packing: merging sorted records with a table's base, and publishing the segments that result. */
#include "tiers/ssd/packer.h"

#include <stdlib.h>
#include <string.h>

#include "base/fs.h"
#include "base/sorter.h"
#include "tiers/ssd/log/packed_writer.h"

#define SORTER_BYTES (32 * MIB)
/* About what the buffers take that records are read into and written from. */
#define BUFFER_BYTES (6 * MIB)
/* The timestamp of an entry that packer_remove added. */
#define REMOVED UINT64_MAX
/* A head's timestamp, count and commit field, which follow its key. */
#define HEAD_BYTES (sizeof(struct record_head) - sizeof(int64_t))

/* Reads the live records of the hashed segments that are being replaced, in order. */
struct old_records {
    struct segment **segments; /* Pinned. */
    size_t segment_count, next_segment;
    struct record_set set;
    struct scratch *scratch;
    struct ssd_record *records;
    size_t count, position;
};

struct packer {
    struct packer_options options;
    /* An entry has a sort key, and then those of these that the options ask for: a source, a head,
     * the weights and the state. NULL until the first record. */
    struct sorter *sorter;
    uint64_t entries;       /* At least as many as are left in it. */
    struct packed contents; /* What the added records need a file to store. */
    struct record_head first_head;
    uint64_t cursor; /* The lowest sort key that is still to be packed. */
    bool at_end;

    /* For the segment that is being written. */
    struct old_records old;
    uint64_t records_left;
    struct packed_writer writer;
    struct base *base; /* The next base until it is published, and then the previous. */
};

uint64_t packer_usual_bytes(struct row_layout row, uint64_t logged, uint64_t segment_bytes)
{
    /* The sorter fills up unless the log is small. The writer has two words for each record. */
    uint64_t records = min_u64(segment_bytes / row.record_bytes, MAX_PACKED_RECORDS);
    return min_u64(SORTER_BYTES, logged * row.record_bytes / 4) + records * 2 * sizeof(uint64_t) +
           BUFFER_BYTES;
}

struct packer *packer_create(const struct packer_options *options)
{
    struct packer *packer = calloc(1, sizeof *packer);
    if (!packer) return NULL;
    packer->options = *options;
    packer->cursor = options->first;
    packer->contents.kind = options->kind;
    memset(packer->contents.low, 0xFF, sizeof packer->contents.low);
    return packer;
}

void packer_release(struct packer *packer)
{
    struct old_records *old = &packer->old;
    record_set_free(&old->set);
    scratch_return(packer->options.pool, old->scratch);
    for (size_t s = 0; s < old->segment_count; s++) log_unpin_segment(old->segments[s]);
    free(old->segments);
    *old = (struct old_records){0};
    packed_writer_end(&packer->writer);
    base_free(packer->base);
    packer->base = NULL;
}

void packer_free(struct packer *packer)
{
    if (!packer) return;
    packer_release(packer);
    sorter_free(packer->sorter);
    free(packer);
}

/* ---- Adding ---- */

static embtier_status create_sorter(struct packer *packer)
{
    const struct packer_options *options = &packer->options;
    const struct ssd_table *table = options->table;
    uint64_t segment_bytes = table->log->segment_bytes;
    struct path path = stored_path(table->log->directory.text, FILE_PARTIAL, fs->random());
    packer->sorter = sorter_create(&(struct sorter_options){
        .path = path.text,
        .entry_bytes = (1 + options->has_sources) * sizeof(uint64_t) +
                       options->has_heads * HEAD_BYTES + table->layout.weight_bytes +
                       (options->has_state ? table->layout.state_bytes : 0),
        .memory_bytes = segment_bytes ? min_u64(segment_bytes, SORTER_BYTES) : SORTER_BYTES,
        .first = options->first,
        .last = options->last,
        .keeps = options->keeps_first ? SORTER_KEEPS_FIRST : SORTER_KEEPS_LAST});
    return packer->sorter ? EMBTIER_OK : fail_memory();
}

static uint8_t *put(uint8_t *to, const void *from, size_t bytes)
{
    if (from) memcpy(to, from, bytes);
    return to + bytes;
}

static embtier_status add_entry(struct packer *packer, const struct ssd_record *record)
{
    const struct packer_options *options = &packer->options;
    const struct ssd_table *table = options->table;
    int64_t key = record->head.key;
    uint64_t sort_key = options->kind == SEGMENT_DENSE ? dense_sort_key(key) : hash_of(table, key);
    if (sort_key < options->first || sort_key > options->last)
        return fail_damaged(table->log->directory.text, "a record has another key than its footer");
    uint8_t *entry = NULL;
    embtier_status status = packer->sorter ? EMBTIER_OK : create_sorter(packer);
    if (status == EMBTIER_OK) status = sorter_add(packer->sorter, sort_key, &entry);
    if (status != EMBTIER_OK) return status;
    if (packer->entries++ == 0) packer->first_head = record->head;
    entry += sizeof sort_key;
    if (options->has_sources) entry = put(entry, &record->address, sizeof record->address);
    if (options->has_heads)
        entry = put(entry, (const uint8_t *)&record->head + sizeof key, HEAD_BYTES);
    entry = put(entry, record->weights, table->layout.weight_bytes);
    if (options->has_state)
        put(entry, record->state ? record->state : table->fresh_state, table->layout.state_bytes);
    return EMBTIER_OK;
}

embtier_status packer_add(struct packer *packer, const struct ssd_record *records, size_t count)
{
    const struct ssd_table *table = packer->options.table;
    embtier_status status = EMBTIER_OK;
    for (size_t i = 0; i < count && status == EMBTIER_OK; i++) {
        if (records[i].lost) continue;
        if (packer->options.has_heads || packer->entries == 0)
            packed_note_head(&packer->contents, &records[i].head);
        if (packer->options.has_state && records[i].state && !packer->contents.has_state)
            packer->contents.has_state =
                memcmp(records[i].state, table->fresh_state, table->layout.state_bytes) != 0;
        status = add_entry(packer, &records[i]);
    }
    return status;
}

embtier_status packer_remove(struct packer *packer, int64_t key)
{
    return add_entry(packer, &(struct ssd_record){.head = {.key = key, .timestamp = REMOVED}});
}

size_t packer_room(const struct packer *packer)
{
    return packer->sorter ? sorter_room(packer->sorter) : 1;
}

/* ---- Writing ---- */

/* Widens what the next files store, to take in the records of a segment. */
static void take_in(struct packed *contents, const struct packed *packed)
{
    contents->has_state |= packed->has_state;
    for (int column = 0; column < COLUMNS; column++) {
        contents->low[column] = min_u64(contents->low[column], packed->low[column]);
        contents->high[column] = max_u64(contents->high[column], packed->high[column]);
    }
}

embtier_status packer_plan(struct packer *packer)
{
    struct ssd_table *table = packer->options.table;
    const struct base *base = table->base;
    struct old_records *old = &packer->old;
    packer->records_left = packer->entries;
    old->set.table = table;
    if (!base || packer->at_end || packer->options.kind != SEGMENT_HASHED ||
        packer->options.first > packer->options.last)
        return EMBTIER_OK;
    old->segments = malloc((base->hashed_count + 1) * sizeof(struct segment *));
    if (!old->segments) return fail_memory();
    mutex_lock(&table->log->lock);
    for (const struct base_entry *entry = base_seek_hash(base, packer->cursor);
         entry < base->entries + base->hashed_count && entry->first <= packer->options.last;
         entry++) {
        if (entry->segment->live_count == 0) continue;
        old->segments[old->segment_count++] = entry->segment;
        entry->segment->pins++;
        packer->records_left += entry->segment->live_count;
        take_in(&packer->contents, &entry->segment->packed);
    }
    mutex_unlock(&table->log->lock);
    return EMBTIER_OK;
}

/* Points at the next old record, or at NULL. */
static embtier_status peek_old(struct packer *packer, struct ssd_record **record_out)
{
    struct old_records *old = &packer->old;
    embtier_status status = EMBTIER_OK;
    while (old->position == old->count && status == EMBTIER_OK &&
           (old->count > 0 || old->next_segment < old->segment_count)) {
        if (old->count == 0) {
            record_set_free(&old->set);
            status = record_set_add_live(&old->set, old->segments[old->next_segment++]);
        }
        scratch_return(packer->options.pool, old->scratch);
        old->scratch = scratch_borrow(packer->options.pool);
        old->position = 0;
        if (status == EMBTIER_OK)
            status = record_set_read(&old->set, old->scratch, SIZE_MAX, &old->records, &old->count);
        if (status == EMBTIER_CORRUPT)
            log_note_damaged(old->set.table->log, old->segments[old->next_segment - 1]->id);
    }
    *record_out = old->position < old->count ? &old->records[old->position] : NULL;
    return status;
}

static void get(void *to, const uint8_t **from, size_t bytes)
{
    memcpy(to, *from, bytes);
    *from += bytes;
}

/* Decodes the sorter's next entry. Its weights are NULL at the end. */
static embtier_status peek_added(struct packer *packer, uint64_t *sort_key_out,
                                 struct ssd_record *out)
{
    const struct packer_options *options = &packer->options;
    const uint8_t *entry = NULL;
    embtier_status status = packer->sorter ? sorter_peek(packer->sorter, &entry) : EMBTIER_OK;
    *out = (struct ssd_record){.head = packer->first_head};
    if (!entry) return status;
    get(sort_key_out, &entry, sizeof *sort_key_out);
    out->head.key = options->kind == SEGMENT_DENSE
                        ? dense_key(*sort_key_out)
                        : hash_to_key(*sort_key_out, options->table->hash_seed);
    if (options->has_sources) get(&out->address, &entry, sizeof out->address);
    if (options->has_heads) get((uint8_t *)&out->head + sizeof out->head.key, &entry, HEAD_BYTES);
    out->weights = (void *)entry;
    if (options->has_state) out->state = (uint8_t *)entry + options->table->layout.weight_bytes;
    return EMBTIER_OK;
}

/* Call for a key that has both an added record and an old one. Returns whether the added one is its
 * row, and if so discards the other. Usually it is not: another packer has moved the key meanwhile.
 * But a write leaves the old record live if damage hides it. */
static bool replaces_old(struct ssd_table *table, uint64_t source, struct ssd_record *old)
{
    mutex_lock(&table->log->lock);
    bool replaces =
        !source || segment_is_live(segment_at(table->log, source), address_record(source));
    mutex_unlock(&table->log->lock);
    if (replaces) ssd_discard(table, old, 1);
    return replaces;
}

/* Merges the added and the old records into the writer, until it is full or they end. */
static embtier_status merge(struct packer *packer)
{
    struct ssd_table *table = packer->options.table;
    struct packed_writer *writer = &packer->writer;
    struct ssd_record added, *old = NULL;
    uint64_t added_key = 0;
    embtier_status status = peek_added(packer, &added_key, &added);
    if (status == EMBTIER_OK) status = peek_old(packer, &old);
    while (status == EMBTIER_OK && (added.weights || old) &&
           writer->packed.records < writer->record_limit) {
        uint64_t old_key = old ? hash_of(table, old->head.key) : 0;
        bool takes_added = added.weights && (!old || added_key <= old_key);
        bool takes_old = old && (!added.weights || old_key <= added_key);
        if (writer->packed.kind == SEGMENT_DENSE && writer->segment &&
            added_key != writer->packed.last + 1)
            return EMBTIER_OK;
        if (takes_old && !(takes_added && replaces_old(table, added.address, old)))
            status = packed_writer_add(writer, old_key, old);
        else if (added.head.timestamp != REMOVED)
            status = packed_writer_add(writer, added_key, &added);
        if (takes_added && status == EMBTIER_OK) {
            sorter_pop(packer->sorter);
            packer->entries--;
            status = peek_added(packer, &added_key, &added);
        }
        packer->old.position += takes_old;
        if (takes_old && status == EMBTIER_OK) status = peek_old(packer, &old);
    }
    packer->at_end = status == EMBTIER_OK && !added.weights && !old;
    return status;
}

embtier_status packer_write(struct packer *packer, uint64_t margin_bytes, uint32_t *records_out)
{
    struct packed_writer *writer = &packer->writer;
    const char *directory = packer->options.table->log->directory.text;
    *records_out = 0;
    /* Bounds that are still the wrong way round mean that there is no record to write. */
    if (packer->at_end || packer->records_left == 0 ||
        packer->contents.low[0] > packer->contents.high[0])
        return EMBTIER_OK;
    embtier_status status =
        packed_writer_begin(writer, packer->options.table, &packer->contents, packer->records_left);
    if (status != EMBTIER_OK) return status;
    uint64_t bytes =
        margin_bytes + writer->record_limit * (writer->layout.record_bytes + UINT64_C(6));
    uint64_t free_bytes = margin_bytes ? file_free_bytes(directory) : UINT64_MAX;
    if (bytes > free_bytes)
        return fail(EMBTIER_FULL, "packing '%s' needs %s of disk, but %s is free; free some space",
                    directory, size_text(bytes).text, size_text(free_bytes).text);
    status = merge(packer);
    if (status == EMBTIER_OK && writer->segment) status = packed_writer_finish(writer);
    if (status != EMBTIER_OK) return status;
    packer->cursor = writer->packed.last + 1;
    *records_out = writer->packed.records;
    return EMBTIER_OK;
}

/* ---- Publishing ---- */

embtier_status packer_begin_publish(struct packer *packer)
{
    return base_with(packer->options.table, packer->writer.segment, &packer->base);
}

static uint32_t partition_of(uint64_t hash)
{
    return (uint32_t)(hash >> (64 - SSD_PARTITION_BITS));
}

uint64_t packer_partitions(const struct packer *packer, uint32_t begin, uint32_t end)
{
    uint64_t partitions = 0;
    for (uint32_t record = begin; record < end; record++)
        bit_set(&partitions, partition_of(packer->writer.hashes[record]));
    return partitions;
}

void packer_move(struct packer *packer, uint32_t begin, uint32_t end, uint32_t partition,
                 void (*moved)(void *context, int64_t key), void *context)
{
    assert_held_exclusively(STRIPE_LOCK);
    assert_held(MOVE_LOCK);
    struct ssd_table *table = packer->options.table;
    struct segment *segment = packer->writer.segment;
    const uint64_t *hashes = packer->writer.hashes;
    uint64_t *sources = packer->writer.sources, last_hash = 0;
    mutex_lock(&table->log->lock);
    for (uint32_t record = begin; record < end; record++) {
        if (partition_of(hashes[record]) != partition) continue;
        struct segment *source = segment_at(table->log, sources[record]);
        /* The key index leads elsewhere only if a footer disagrees with its record. */
        bool is_live = segment_is_live(source, address_record(sources[record])) &&
                       (source->packed.kind ||
                        key_index_get(&table->index, hashes[record]) == sources[record]);
        if (is_live) {
            segment_set_live(segment, record);
            segment_set_dead(source, address_record(sources[record]));
        }
        /* From here on, a source marks only the keys that leave the key index. */
        if (!is_live || source->packed.kind) sources[record] = 0;
        last_hash = hashes[record];
    }
    mutex_unlock(&table->log->lock);
    segment->moved_up_to = last_hash;
    table->incoming = segment;
    for (uint32_t record = begin; record < end; record++) {
        if (partition_of(hashes[record]) != partition) continue;
        if (sources[record]) key_index_erase(&table->index, hashes[record]);
        if (moved) moved(context, hash_to_key(hashes[record], table->hash_seed));
    }
}

void packer_end_publish(struct packer *packer)
{
    struct ssd_table *table = packer->options.table;
    struct segment *segment = packer->writer.segment;
    packer->base = base_swap(table, packer->base);
    table->incoming = NULL;
    mutex_lock(&table->log->lock);
    if (segment) segment_mark_dead_words(segment);
    for (size_t e = 0; packer->base && e < packer->base->count; e++)
        assert((packer->base->entries[e].segment->in_base ||
                !packer->base->entries[e].segment->live_count) &&
               "B2");
    mutex_unlock(&table->log->lock);
}

embtier_status packer_finish(struct packer *packer,
                             void (*on_written)(void *context, uint64_t rows), void *context)
{
    struct log *log = packer->options.table->log;
    for (uint32_t records = 1; records > 0;) {
        embtier_status status = packer_plan(packer);
        if (status == EMBTIER_OK) status = packer_write(packer, 0, &records);
        if (status == EMBTIER_OK) status = packer_begin_publish(packer);
        if (status != EMBTIER_OK) return status;
        assert(packer->old.segment_count == 0 && "new records replace no hashed segment");
        mutex_lock(&log->lock);
        if (records) segment_set_all_live(packer->writer.segment, NULL);
        mutex_unlock(&log->lock);
        packer_end_publish(packer);
        packer_release(packer);
        if (on_written) on_written(context, records);
    }
    return EMBTIER_OK;
}
