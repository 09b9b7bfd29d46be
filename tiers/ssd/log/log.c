/* The log's creation and totals, and the life cycle of its segments: liveness, pins and
 * deletion. */
#include "tiers/ssd/log/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* The manifest always exists, so it shows whether this file system takes direct I/O. */
static embtier_status probe_direct_io(struct log *log, const struct log_options *options)
{
    uint64_t id = options->version_id;
    struct path path;
    int fd = -ENOENT;
    for (enum file_kind kind = id ? FILE_TEMPORARY : FILE_MANIFEST;
         fd == -ENOENT && kind <= (id ? FILE_UNTAGGED : FILE_HISTORY); kind++) {
        path = stored_path(log->directory.text, kind, id ? id : options->commit);
        fd = fs->open(path.text, O_RDONLY | O_DIRECT);
    }
    if (fd < 0) return fd == -EINVAL ? EMBTIER_OK : fail_io(fd, "open", path.text);
    log->direct = fs->alignment(fd) <= BLOCK_ALIGNMENT;
    fs->close(fd);
    return EMBTIER_OK;
}

embtier_status log_create(const struct log_options *options, struct log **log_out)
{
    struct log *log = calloc(1, sizeof *log);
    if (!log) return fail_memory();
    *log_out = log;
    log->directory = path_format("%s", options->directory);
    log->io = options->io;
    log->kernels = options->kernels ? options->kernels : kernels_select(EMBTIER_SIMD_AUTO);
    log->salvages_media = options->salvages_media;
    log->accepts_copies = options->accepts_copies;
    log->segment_bytes = options->segment_bytes;
    log->queue_limit_bytes = options->buffer_bytes;
    log->commit = (uint32_t)options->commit + 1;
    log->queue_end = &log->queue;
    log->first_free_index = 1;
    mutex_init(&log->lock, LOG_LOCK);
    mutex_init(&log->write_lock, LOG_WRITE_LOCK);
    pthread_cond_init(&log->wanted, NULL);
    pthread_cond_init(&log->written, NULL);
    log->columns = malloc(MAX_FOOTER_COLUMN_BYTES); /* NOLINT(clang-analyzer-unix.MallocSizeof) */
    /* Index 0 stays empty, so that no address is 0. */
    if (!log->columns || !ARRAY_ADD(log->segments, log->segment_count)) return fail_memory();
    embtier_status status = descriptors_init(&log->descriptors);
    return status == EMBTIER_OK ? probe_direct_io(log, options) : status;
}

/* An attached segment's bitmap is mapped, so that its pages stay untouched while they are zeros. */
static uint64_t *bitmap_create(uint32_t records, bool attached)
{
    return attached ? pages_map(bitmap_words(records) * sizeof(uint64_t))
                    : calloc(bitmap_words(records), sizeof(uint64_t));
}

static void bitmap_free(uint64_t *bitmap, uint32_t records, bool attached)
{
    if (attached)
        pages_unmap(bitmap, bitmap_words(records) * sizeof *bitmap);
    else
        free(bitmap);
}

/* Closes a segment, and removes its file if this log created it and no manifest names it. */
static void segment_free(struct segment *segment)
{
    assert_not_held(LOG_LOCK); /* L3 */
    segment_close(segment);
    if (segment->writable && segment->on_disk && !segment->in_manifest)
        log_remove_paced(segment->table->log, segment_path(segment).text);
    mapping_close(&segment->index_view);
    bitmap_free(segment->live, segment->record_limit, segment->attached);
    free(segment->changed);
    free(segment->lost);
    segment->table->segment_count--;
    free(segment);
}

void log_free(struct log *log)
{
    if (!log) return;
    log_sweep(log);
    blocks_free(log);
    for (size_t index = 0; index < log->segment_count; index++)
        if (log->segments[index]) segment_free(log->segments[index]);
    free(log->descriptors.holders);
    free(log->segments);
    free(log->columns);
    free(log);
}

embtier_status segment_create(struct ssd_table *table, uint64_t id, uint32_t record_limit,
                              bool attached, struct segment **segment_out)
{
    struct log *log = table->log;
    while (log->first_free_index < log->segment_count && log->segments[log->first_free_index])
        log->first_free_index++;
    if (log->first_free_index > MAX_SEGMENTS)
        return fail(
            EMBTIER_FULL,
            "the store has %d segments, the most it can; compact it, with a larger segment_bytes",
            MAX_SEGMENTS);
    if (log->first_free_index == log->segment_count &&
        !ARRAY_ADD(log->segments, log->segment_count))
        return fail_memory();

    struct segment *segment = malloc(sizeof *segment);
    uint64_t *live = bitmap_create(record_limit, attached);
    uint64_t *changed = calloc(bitmap_words(bitmap_words(record_limit)), sizeof *changed);
    if (!segment || !live || !changed) {
        free(segment);
        bitmap_free(live, record_limit, attached);
        free(changed);
        return fail_memory();
    }
    *segment = (struct segment){.id = id,
                                .table = table,
                                .index = (uint32_t)log->first_free_index,
                                .record_limit = record_limit,
                                .live = live,
                                .attached = attached,
                                .changed = changed,
                                .fd = -1};
    *segment_out = log->segments[segment->index] = segment;
    table->segment_count++;
    return EMBTIER_OK;
}

void log_signal_work(struct log *log)
{
    if (!log->has_work) pthread_cond_signal(&log->wanted);
    log->has_work = true;
}

void segment_retire_if_unused(struct segment *segment)
{
    assert_held(LOG_LOCK);
    if (!segment->sealed || segment->live_count || segment->pins || segment->blocks) return;
    struct log *log = segment->table->log;
    log->segments[segment->index] = NULL;
    log->first_free_index = min_u64(log->first_free_index, segment->index);
    if (segment->in_manifest && !segment->in_version) log->released_bytes += segment->synced_bytes;
    segment->next_dead = log->dead;
    log->dead = segment;
    log_signal_work(log);
}

static void flip_live(struct segment *segment, uint32_t record)
{
    uint64_t *word = &segment->live[record / 64];
    __atomic_store_n(word, *word ^ UINT64_C(1) << record % 64, __ATOMIC_RELAXED);
}

static void count_live(struct segment *segment, int64_t change)
{
    segment->live_count += (uint32_t)change;
    segment->table->live_count += (uint64_t)change;
    if (segment->packed.kind) segment->table->packed_count += (uint64_t)change;
    if (segment->attached) segment->table->attached_count += (uint64_t)change;
}

void segment_set_live(struct segment *segment, uint32_t record)
{
    assert(record < segment->record_limit && !bit_get(segment->live, record));
    flip_live(segment, record);
    count_live(segment, 1);
}

void segment_set_all_live(struct segment *segment, const struct manifest_segment *stored)
{
    assert(segment->packed.kind && segment->live_count == 0);
    size_t words = bitmap_words(segment->packed.records);
    uint32_t records = segment->packed.records;
    const uint64_t *live = stored ? stored->live : NULL;
    segment->flipped = segment->attached;
    for (size_t word = 0; (live || !segment->flipped) && word < words; word++) {
        uint64_t bits = live ? live[word] : full_word(records, word);
        if (bits != segment_live_word(segment, word))
            segment->live[word] = segment->flipped ? bits ^ full_word(records, word) : bits;
    }
    count_live(segment, live ? (int64_t)bit_count(live, words) : records);
}

void segment_mark_dead_words(struct segment *segment)
{
    if (segment->live_count == segment->packed.records) return;
    for (size_t word = 0; word < bitmap_words(segment->packed.records); word++)
        if (segment_live_word(segment, word) != full_word(segment->packed.records, word))
            bit_set(segment->changed, word);
}

void segment_set_dead(struct segment *segment, uint32_t record)
{
    if (!segment_is_live(segment, record)) return;
    flip_live(segment, record);
    bit_set(segment->changed, record / 64);
    count_live(segment, -1);
    segment->table->log->discarded_bytes += segment->table->layout.record_bytes;
    if (segment->live_count > 0) return;
    if (segment->in_base) log_signal_work(segment->table->log); /* Compaction takes it out. */
    segment_retire_if_unused(segment);
}

void ssd_table_drop(struct ssd_table *table)
{
    if (!table) return;
    struct log *log = table->log;
    key_index_clear(&table->index);
    if (!log) return;
    base_free(base_swap(table, NULL));
    mutex_lock(&log->lock);
    for (enum log_stream stream = 0; stream < STREAMS; stream++) stream_seal(table, stream, true);
    for (size_t index = 0; index < log->segment_count; index++) {
        struct segment *segment = log->segments[index];
        if (!segment || segment->table != table) continue;
        if (!segment->flipped || segment->live_count < segment->record_limit)
            memset(segment->live, 0, bitmap_words(segment->record_limit) * sizeof *segment->live);
        segment->flipped = false;
        segment->live_count = segment->unnamed_count = 0;
        segment_retire_if_unused(segment);
    }
    table->live_count = table->packed_count = 0;
    table->attached_count = 0;
    mutex_unlock(&log->lock);
    if (table->is_attached) ssd_close_tensor(table);
}

struct segment *segment_at(const struct log *log, uint64_t address)
{
    struct segment *segment = log->segments[address >> RECORD_BITS];
    assert(segment && "L1: a live or pinned record's segment keeps its index");
    return segment;
}

void ssd_pin(const struct ssd_table *table, const struct ssd_record *records, size_t count)
{
    struct log *log = table->log;
    if (!log || count == 0) return;
    assert_held(STRIPE_LOCK);
    mutex_lock(&log->lock);
    for (size_t i = 0; i < count; i++) {
        if (!records[i].address) continue;
        struct segment *segment = segment_at(log, records[i].address);
        assert(segment->table == table && "L1");
        segment->pins++;
    }
    mutex_unlock(&log->lock);
}

void ssd_identify(const struct ssd_table *table, const struct ssd_record *records, size_t count,
                  uint64_t *ids_out)
{
    mutex_lock(&table->log->lock);
    for (size_t i = 0; i < count; i++) {
        uint64_t address = records[i].address;
        ids_out[i] = address ? segment_at(table->log, address)->id + address_record(address) : 0;
    }
    mutex_unlock(&table->log->lock);
}

/* Needs LOG_LOCK. */
static void unpin(struct segment *segment)
{
    assert(segment->pins > 0 && "L1");
    if (--segment->pins == 0) segment_retire_if_unused(segment);
}

void ssd_unpin(const struct ssd_table *table, const struct ssd_record *records, size_t count)
{
    struct log *log = table->log;
    if (!log || count == 0) return;
    mutex_lock(&log->lock);
    for (size_t i = 0; i < count; i++)
        if (records[i].address) unpin(segment_at(log, records[i].address));
    mutex_unlock(&log->lock);
}

void log_unpin_segment(struct segment *segment)
{
    struct log *log = segment->table->log;
    mutex_lock(&log->lock);
    unpin(segment);
    mutex_unlock(&log->lock);
}

const struct packed *segment_packing(const struct segment *segment)
{
    return &segment->packed;
}

bool segment_has_live(const struct segment *segment)
{
    mutex_lock(&segment->table->log->lock);
    bool has_live = segment->live_count > 0;
    mutex_unlock(&segment->table->log->lock);
    return has_live;
}

uint32_t log_commit_field(const struct log *log)
{
    return log->commit;
}

void *segment_owner(const struct segment *segment)
{
    return segment->table->owner;
}

void ssd_discard(struct ssd_table *table, struct ssd_record *records, size_t count)
{
    struct log *log = table->log;
    if (!log || count == 0) return;
    mutex_lock(&log->lock);
    for (size_t i = 0; i < count; i++) {
        if (!records[i].address) continue;
        segment_set_dead(segment_at(log, records[i].address), address_record(records[i].address));
        records[i].address = 0;
    }
    if (log->discarded_bytes >= MIB) {
        log->discarded_bytes = 0;
        log_signal_work(log);
    }
    mutex_unlock(&log->lock);
}

void log_sweep(struct log *log)
{
    mutex_lock(&log->lock);
    struct segment *segment = log->dead;
    log->dead = NULL;
    mutex_unlock(&log->lock);
    while (segment) {
        struct segment *next = segment->next_dead;
        segment_free(segment);
        segment = next;
    }
}

/* The caller listed the directory before this collects the ids of the log's segments. So a new
 * segment is safe: either its file is not in the listing, or its id is among those kept. */
embtier_status log_delete_obsolete(struct log *log, const struct listing *listing, struct keep keep)
{
    const struct versions *versions = log->versions;
    size_t in_versions = 0;
    for (size_t v = 0; v < versions->count; v++) in_versions += versions->items[v].segment_count;
    log_sweep(log);
    mutex_lock(&log->lock);
    uint64_t *ids = malloc((log->segment_count + in_versions) * sizeof *ids);
    for (size_t index = 0; ids && index < log->segment_count; index++)
        if (log->segments[index]) ids[keep.segment_count++] = log->segments[index]->id;
    mutex_unlock(&log->lock);
    for (size_t v = 0; ids && v < versions->count; v++) {
        keep.all_segments |= versions->items[v].unreadable;
        for (size_t s = 0; s < versions->items[v].segment_count; s++)
            ids[keep.segment_count++] = versions->items[v].segments[s].id;
    }
    keep.segments = ids;
    keep.remove = log_remove_paced;
    keep.context = log;
    embtier_status status =
        ids ? directory_delete_obsolete(log->directory.text, listing, keep) : fail_memory();
    free(ids);
    return status;
}

static bool has_segment(const struct version *version, uint64_t id)
{
    return bsearch(&id, version->segments, version->segment_count, sizeof *version->segments,
                   compare_u64);
}

void log_keep_versions(struct log *log, const struct versions *versions)
{
    log->versions = versions;
    mutex_lock(&log->lock);
    for (size_t index = 0; index < log->segment_count; index++) {
        struct segment *segment = log->segments[index];
        if (!segment) continue;
        segment->in_version = false;
        for (size_t v = versions->count; v-- > 0 && !segment->in_version;)
            segment->in_version = has_segment(&versions->items[v], segment->id);
    }
    mutex_unlock(&log->lock);
}

/* It skips a file with a second hard link, which another store's writer may be appending to. */
void log_cut_tails(struct log *log)
{
    for (size_t index = 0; index < log->segment_count; index++) {
        const struct segment *segment = log->segments[index];
        if (!segment || segment->in_version || segment->attached) continue;
        int fd = fs->open(segment_path(segment).text, O_RDWR);
        if (fd < 0) continue;
        struct file_stamp stamp;
        if (fs->stamp(fd, &stamp) == 0 && stamp.bytes > segment->written_bytes && stamp.links == 1)
            fs->resize(fd, segment->written_bytes);
        fs->close(fd);
    }
}

bool log_take_work(struct log *log, uint32_t wait_s)
{
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += wait_s;
    mutex_lock(&log->lock);
    while (wait_s && !log->has_work && !log->stopping &&
           pthread_cond_timedwait(&log->wanted, &log->lock.raw, &deadline) == 0)
        continue;
    bool taken = log->has_work && !log->stopping;
    log->has_work = false;
    mutex_unlock(&log->lock);
    return taken;
}

void log_wake(struct log *log)
{
    mutex_lock(&log->lock);
    log_signal_work(log);
    mutex_unlock(&log->lock);
}

void log_stop(struct log *log)
{
    mutex_lock(&log->lock);
    log->stopping = true;
    pthread_cond_signal(&log->wanted);
    mutex_unlock(&log->lock);
}

/* Needs LOG_LOCK. */
static void count_damage(const struct segment *segment, struct log_totals *totals)
{
    uint64_t rows = 0;
    for (size_t word = 0; segment->lost && word < bitmap_words(segment->record_limit); word++)
        rows += (uint64_t)__builtin_popcountll(segment->lost[word] & segment->live[word]);
    if (segment->missing) rows = segment->live_count;
    if (!segment->live_count || !(rows || segment->damaged)) return;
    totals->damaged_rows += rows;
    totals->damaged_files++;
    totals->files_to_rewrite += segment->damaged && !segment->unnamed_count;
}

uint64_t log_table_bytes(struct log *log, const struct ssd_table *table)
{
    uint64_t bytes = 0;
    if (!log) return 0;
    mutex_lock(&log->lock);
    for (size_t index = 0; index < log->segment_count; index++) {
        const struct segment *segment = log->segments[index];
        if (segment && segment->table == table && !segment->attached)
            bytes += footer_block_end(segment->last_footer);
    }
    mutex_unlock(&log->lock);
    return bytes;
}

struct log_totals log_totals(struct log *log)
{
    struct log_totals totals = {0};
    if (!log) return totals;
    mutex_lock(&log->lock);
    for (size_t index = 0; index < log->segment_count; index++) {
        const struct segment *segment = log->segments[index];
        if (!segment) continue;
        totals.live_records += segment->live_count;
        if (segment->attached) continue;
        totals.segments++;
        uint64_t bytes = footer_block_end(segment->last_footer);
        totals.disk_bytes += bytes;
        totals.largest_segment_bytes = max_u64(totals.largest_segment_bytes, bytes);
        totals.packed_records += segment->packed.kind ? segment->live_count : 0;
        totals.live_bytes += (uint64_t)segment->live_count * segment->table->layout.row_bytes;
        count_damage(segment, &totals);
        for (const struct block *block = segment->blocks;
             block && segment->live_count && !segment->held; block = block->next_in_segment)
            totals.unwritten_bytes += block->record_count * (segment->table->layout.record_bytes +
                                                             sizeof(struct record_head)) +
                                      BLOCK_ALIGNMENT;
    }
    totals.queued_bytes = log->queued_bytes;
    totals.bytes_read = log->bytes_read;
    totals.bytes_written = log->bytes_written;
    totals.fresh_bytes = log->fresh_bytes;
    totals.direct_io = log->direct;
    totals.buffer_bytes = log->open_bytes + log->queued_bytes + log->spare_bytes;
    mutex_unlock(&log->lock);
    return totals;
}
