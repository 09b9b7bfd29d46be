/* Writing and reading manifests, and merging a chain of them into full bitmaps. */
#include "tiers/ssd/format/manifest.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "tiers/ssd/format/directory.h"

static const char MAGIC[8] = {'e', 'm', 'b', 't', 'm', 'a', 'n', 'i'};

static bool lists_word(const struct manifest_segment *segment, uint32_t word)
{
    return !segment->packed.kind || segment->live[word] != full_word(segment->packed.records, word);
}

static void put_segment(struct stream *stream, const struct manifest_segment *segment)
{
    stream_put64(stream, segment->id);
    stream_put(stream, &segment->last_footer, sizeof segment->last_footer);
    stream_put(stream, &segment->packed,
               segment->packed.kind ? sizeof segment->packed : sizeof segment->packed.kind);
    if (!segment->live) {
        stream_put_array(stream, segment->changes, segment->change_count, sizeof *segment->changes);
        return;
    }
    uint32_t count = 0;
    for (uint32_t word = 0; word < segment->live_words; word++) count += lists_word(segment, word);
    stream_put32(stream, count);
    enum { RUN_WORDS = 256 };
    struct live_word run[RUN_WORDS];
    for (uint32_t word = 0; word < segment->live_words;) {
        for (count = 0; word < segment->live_words && count < RUN_WORDS; word++) {
            run[count].number = word;
            memcpy(run[count].halves, &segment->live[word], sizeof *segment->live);
            count += lists_word(segment, word);
        }
        stream_put(stream, run, count * sizeof *run);
    }
}

void manifest_put_table(struct stream *stream, const struct manifest_table *table, bool whole)
{
    definition_put(stream, &table->definition);
    stream_put64(stream, table->step);
    stream_put32(stream, whole);
    stream_put64(stream, table->hash_seed);
    tensor_map_put(stream, table->tensor);
}

static void put_content(struct stream *stream, const struct manifest *manifest)
{
    stream_put64(stream, manifest->number);
    stream_put64(stream, manifest->base);
    stream_put64(stream, manifest->state_id);
    stream_put64(stream, manifest->store_id);
    stream_put64(stream, manifest->floor);
    stream_put(stream, &manifest->bridge, sizeof manifest->bridge);
    /* An incremental manifest omits the epochs that ended before its base. */
    size_t first_epoch = manifest->epoch_count - min_u64(manifest->epoch_count, MAX_WRITER_EPOCHS);
    while (manifest->base < manifest->number &&
           manifest->epochs[first_epoch].last_commit < manifest->base)
        first_epoch++;
    stream_put_array(stream, manifest->epochs + first_epoch, manifest->epoch_count - first_epoch,
                     sizeof *manifest->epochs);
    stream_put_array(stream, manifest->meta, manifest->meta_bytes, 1);
    stream_put_array(stream, manifest->name, strlen(manifest->name), 1);
    stream_put64(stream, manifest->time_ns);
    stream_put32(stream, manifest->awaits_commit);
    stream_put(stream, &manifest->origin, sizeof manifest->origin);
    stream_put32(stream, (uint32_t)manifest->table_count);
    for (size_t t = 0; t < manifest->table_count; t++) {
        const struct manifest_table *table = &manifest->tables[t];
        manifest_put_table(stream, table, table->whole);
        stream_put64(stream, table->rolled_back);
        stream_put64(stream, table->last_removal);
        stream_put32(stream, (uint32_t)table->segment_count);
        for (size_t s = 0; s < table->segment_count; s++) put_segment(stream, &table->segments[s]);
    }
}

embtier_status manifest_write(struct manifest *manifest, const char *directory)
{
    return manifest_write_at(manifest,
                             stored_path(directory, FILE_MANIFEST, manifest->number).text);
}

embtier_status manifest_write_at(struct manifest *manifest, const char *path)
{
    struct stream stream;
    stream_create(&stream, path, MAGIC);
    put_content(&stream, manifest);
    stream.two_copies = true;
    embtier_status status = stream_close(&stream);
    manifest->version = FORMAT_VERSION;
    manifest->file_bytes = stream.offset;
    manifest->published = stream.published;
    return status;
}

static bool place_is_sane(const struct manifest_table *table,
                          const struct manifest_segment *segment)
{
    const struct packed *packed = &segment->packed;
    struct row_layout row = definition_row_layout(&table->definition);
    if (!packed->kind) return footer_place_is_sane(segment->last_footer, row.record_bytes);
    if (!table->tensor || packed->kind != SEGMENT_DENSE)
        return packed_is_sane(packed, row, segment->last_footer) &&
               !definition_is_counts(&table->definition);
    uint64_t first_row = (uint64_t)dense_key(packed->origin);
    struct packed attached = packed_attached(first_row, table->tensor->rows);
    return first_row < table->tensor->rows && memcmp(packed, &attached, sizeof attached) == 0 &&
           segment->last_footer.offset == 0 && segment->last_footer.bytes == 0;
}

static void get_segment(struct stream *stream, struct manifest_table *table)
{
    struct manifest_segment *segment = ARRAY_ADD(table->segments, table->segment_count);
    if (!segment) {
        stream_keep(stream, fail_memory());
        return;
    }
    segment->id = stream_get64(stream);
    stream_get(stream, &segment->last_footer, sizeof segment->last_footer);
    struct packed *packed = &segment->packed;
    packed->kind = stream->version >= 2 ? stream_get32(stream) : SEGMENT_LOG;
    if (packed->kind)
        stream_get(stream, (uint8_t *)packed + sizeof packed->kind,
                   sizeof *packed - sizeof packed->kind);
    struct row_layout row = definition_row_layout(&table->definition);
    stream_require(stream, place_is_sane(table, segment), "a segment has a bad length");
    stream_require(stream, segment == table->segments || segment[-1].id < segment->id,
                   "its segments are out of order");
    uint32_t records =
        packed->kind ? packed->records : segment->last_footer.offset / row.record_bytes;
    segment->live_words = bitmap_words(records);
    segment->changes = stream_get_array(stream, segment->live_words, sizeof *segment->changes,
                                        &segment->change_count);
    for (size_t i = 0; i < segment->change_count; i++) {
        const struct live_word *change = &segment->changes[i];
        uint64_t bits = (uint64_t)change->halves[1] << 32 | change->halves[0];
        stream_require(stream, (uint64_t)change->number * 64 + log2_of(bits) < records,
                       "a live record lies past its segment's end");
    }
}

/* Gives the definition of the hidden table that must follow the first count tables, if one must. */
static bool hidden_table_due(const struct manifest *manifest, size_t count,
                             struct table_definition *due_out)
{
    size_t listed = 0;
    while (listed < count && definition_is_hidden(&manifest->tables[count - 1 - listed].definition))
        listed++;
    struct table_definition hidden[MAX_HIDDEN_TABLES];
    if (listed == count || listed >= definition_hidden_tables(
                                         &manifest->tables[count - 1 - listed].definition, hidden))
        return false;
    *due_out = hidden[listed];
    return true;
}

struct manifest_table *manifest_get_table(struct stream *stream, struct manifest *manifest)
{
    struct manifest_table *table = ARRAY_ADD(manifest->tables, manifest->table_count);
    if (!table) {
        stream_keep(stream, fail_memory());
        return NULL;
    }
    if (!definition_get(stream, &table->definition)) return NULL;
    bool hidden = definition_is_hidden(&table->definition);
    for (const struct manifest_table *other = manifest->tables; other < table; other++)
        stream_require(stream,
                       other->definition.id != table->definition.id &&
                           (hidden || strcmp(other->definition.name, table->definition.name) != 0),
                       "it lists a table twice");
    struct table_definition due;
    stream_require(stream,
                   hidden_table_due(manifest, manifest->table_count - 1, &due)
                       ? definition_check_same(&table->definition, &due) == EMBTIER_OK
                       : !hidden,
                   "a hidden table is out of place, or not valid");
    table->step = stream_get64(stream);
    table->whole = stream->version >= 2 && stream_get32(stream) != 0;
    table->hash_seed = stream->version >= 2 ? stream_get64(stream) : mix(table->definition.id);
    table->tensor = stream->version >= 2 ? tensor_map_get(stream, table->definition.dim) : NULL;
    if (table->tensor) {
        table->definition.tensor_id = tensor_map_id(table->tensor);
        stream_require(stream, definition_check(&table->definition) == EMBTIER_OK,
                       "an attached table is not valid");
    }
    return stream->status == EMBTIER_OK ? table : NULL;
}

static void get_table(struct stream *stream, struct manifest *manifest, size_t *segments_left)
{
    struct manifest_table *table = manifest_get_table(stream, manifest);
    if (!table) return;
    table->rolled_back = stream->version >= 2 ? stream_get64(stream) : 0;
    table->last_removal = stream->version >= 2 ? stream_get64(stream) : manifest->number;
    size_t count = stream_get32(stream);
    if (stream_require(stream, count <= *segments_left, "it lists too many segments"))
        *segments_left -= count;
    for (size_t s = 0; s < count && stream->status == EMBTIER_OK; s++) get_segment(stream, table);
}

static void get_name(struct stream *stream, struct manifest *out)
{
    size_t bytes = stream_get32(stream);
    if (stream_require(stream, bytes <= EMBTIER_MAX_NAME_BYTES, "its name is too long"))
        stream_get(stream, out->name, bytes);
    out->time_ns = stream_get64(stream);
    out->awaits_commit = stream_get32(stream) != 0;
}

/* A version's file is not named by its commit, so it may have any number. */
#define ANY_COMMIT UINT64_MAX

static void get_content(struct stream *stream, uint64_t number, struct manifest *out)
{
    out->version = stream->version;
    out->number = stream_get64(stream);
    out->base = stream_get64(stream);
    out->state_id = stream_get64(stream);
    bool is_version = number == ANY_COMMIT;
    if (is_version) number = out->base;
    if (stream->version >= 2) {
        out->store_id = stream_get64(stream);
        out->floor = stream_get64(stream);
        stream_get(stream, &out->bridge, sizeof out->bridge);
    }
    out->epochs =
        stream_get_array(stream, MAX_WRITER_EPOCHS, sizeof *out->epochs, &out->epoch_count);
    stream_require(stream,
                   out->number == number && out->base <= number &&
                       number - out->base <= MAX_CHAIN && out->epoch_count > 0 &&
                       out->epochs[out->epoch_count - 1].last_commit == number,
                   "it is not the commit that its name says");
    out->meta = stream_get_array(stream, EMBTIER_MAX_META_BYTES, 1, &out->meta_bytes);
    out->origin.commit = number;
    if (stream->version >= 2) {
        get_name(stream, out);
        stream_get(stream, &out->origin, sizeof out->origin);
    }
    stream_require(stream, is_version == (out->name[0] != 0),
                   "a version has a name, and a commit none");
    size_t count = stream_get32(stream), segments_left = MAX_SEGMENTS;
    stream_require(stream, count <= EMBTIER_MAX_TABLES, "it lists too many tables");
    for (size_t t = 0; t < count && stream->status == EMBTIER_OK; t++)
        get_table(stream, out, &segments_left);
}

static bool met_damage(const struct stream *stream)
{
    return stream->status == EMBTIER_CORRUPT || stream->media_error;
}

/* Call after reading an intact first copy. Damage to the second is counted, but is no failure. */
static void check_second_copy(struct stream *stream, struct manifest *out)
{
    uint32_t checksum = stream->checksum;
    stream_seek_copy(stream, MAGIC);
    stream_skip_to_end(stream);
    stream_require(stream, stream->checksum == checksum, "its two copies differ");
    if (!met_damage(stream)) return;
    out->damaged_files = 1;
    stream->status = EMBTIER_OK;
}

/* Call after finding the first copy damaged. If the second is too, the first's cause is
 * reported. */
static void use_second_copy(struct stream *stream, uint64_t number, struct manifest *out)
{
    struct failure first = {0};
    failure_keep(&first, stream->status);
    manifest_free(out);
    stream_seek_copy(stream, MAGIC);
    get_content(stream, number, out);
    stream_expect_end(stream);
    out->damaged_files = 1;
    if (met_damage(stream)) stream->status = failure_raise(&first);
}

/* Opens a file that is renamed from one kind to the next. Trying the names in that order means that
 * a concurrent rename cannot hide it. */
static void open_first(struct stream *stream, const char *directory, enum file_kind kind,
                       enum file_kind last_kind, uint64_t number)
{
    stream_open(stream, stored_path(directory, kind, number).text, MAGIC);
    while (stream->status == EMBTIER_NOT_FOUND && kind++ < last_kind) {
        stream_close(stream);
        stream_open(stream, stored_path(directory, kind, number).text, MAGIC);
    }
}

/* Reads whichever copy is intact, and closes the stream. */
static embtier_status read_copies(struct stream *stream, uint64_t number, struct manifest *out)
{
    get_content(stream, number, out);
    (stream->version == 1 ? stream_expect_end : stream_expect_last_frame)(stream);
    if (stream->status == EMBTIER_OK && stream->version >= 2)
        check_second_copy(stream, out);
    else if (stream->fd >= 0 && met_damage(stream))
        use_second_copy(stream, number, out);
    out->file_bytes = stream->offset;
    return stream_close(stream);
}

embtier_status manifest_read(const char *directory, uint64_t number, struct manifest *manifest_out)
{
    struct stream stream;
    open_first(&stream, directory, FILE_MANIFEST, FILE_HISTORY, number);
    if (stream.status == EMBTIER_NOT_FOUND)
        stream.status = fail_damaged(stream.path.text, "it is missing");
    return read_copies(&stream, number, manifest_out);
}

static embtier_status merge_packed(struct manifest_segment *into,
                                   const struct manifest_segment *link, const char *path)
{
    if (link->packed.kind != into->packed.kind || link->packed.records != into->packed.records)
        return fail_damaged(path, "it does not follow from the manifest before");
    bool whole = link->live && link != into;
    if (!whole && link->change_count == 0) return EMBTIER_OK;
    bool starts = !into->live;
    if (starts && !(into->live = malloc(into->live_words * sizeof *into->live)))
        return fail_memory();
    for (size_t word = 0; (starts || whole) && word < into->live_words; word++)
        into->live[word] = whole ? link->live[word] : full_word(into->packed.records, word);
    for (size_t i = 0; !whole && i < link->change_count; i++)
        memcpy(&into->live[link->changes[i].number], link->changes[i].halves, sizeof *into->live);
    return EMBTIER_OK;
}

/* Applies one manifest of the chain to a segment's bitmap. The bitmap grows only by words that the
 * link really holds, so a forged length cannot cause a huge allocation. */
static embtier_status merge_segment(struct manifest_segment *into, size_t *words_so_far,
                                    const struct manifest_segment *link, const char *path)
{
    if (into->packed.kind || link->packed.kind) return merge_packed(into, link, path);
    bool whole = link->live && link != into;
    size_t words = link->live_words, supplied = whole ? words : link->change_count;
    if (words < *words_so_far || words > into->live_words || words - *words_so_far > supplied)
        return fail_damaged(path, "it does not follow from the manifest before");
    uint64_t *live = words > *words_so_far ? realloc(into->live, words * sizeof *live) : into->live;
    if (!live) return fail_memory();
    into->live = live;
    memset(live + *words_so_far, 0, (words - *words_so_far) * sizeof *live);
    *words_so_far = words;
    if (whole) memcpy(live, link->live, words * sizeof *live);
    for (size_t i = 0; !whole && i < link->change_count; i++)
        memcpy(&live[link->changes[i].number], link->changes[i].halves, sizeof *live);
    return EMBTIER_OK;
}

/* Prepends the writer epochs that an earlier link has, and that the newest manifest omits. */
static embtier_status merge_epochs(struct manifest *newest, const struct manifest *link)
{
    size_t older = 0;
    while (older < link->epoch_count && link->epochs[older].id != newest->epochs[0].id) older++;
    if (older == 0 || older == link->epoch_count) return EMBTIER_OK;
    struct writer_epoch *epochs = malloc((older + newest->epoch_count) * sizeof *epochs);
    if (!epochs) return fail_memory();
    memcpy(epochs, link->epochs, older * sizeof *epochs);
    memcpy(epochs + older, newest->epochs, newest->epoch_count * sizeof *epochs);
    free(newest->epochs);
    newest->epochs = epochs;
    newest->epoch_count += older;
    return EMBTIER_OK;
}

/* Applies one manifest of the chain to newest; the caller goes from oldest to newest. words_so_far
 * has the present length of each segment's bitmap. */
static embtier_status merge_link(struct manifest *newest, size_t *words_so_far,
                                 const struct manifest *link, const char *directory)
{
    struct path path =
        stored_path(directory, link == newest ? FILE_MANIFEST : FILE_HISTORY, link->number);
    if (!manifest_descends_from(newest, link))
        return fail_damaged(path.text,
                            "it belongs to another store, or to another copy of this one");
    embtier_status status = merge_epochs(newest, link);
    for (size_t t = 0; t < newest->table_count; t++) {
        struct manifest_table *table = &newest->tables[t];
        const struct manifest_table *before = manifest_find_table(link, table->definition.id);
        if (before && definition_check_same(&before->definition, &table->definition) != EMBTIER_OK)
            return fail_damaged(path.text, "it disagrees with the next about a table");
        for (size_t s = 0; s < table->segment_count && status == EMBTIER_OK; s++, words_so_far++) {
            const struct manifest_segment *segment =
                manifest_find_segment(before, table->segments[s].id);
            if (segment)
                status = merge_segment(&table->segments[s], words_so_far, segment, path.text);
        }
    }
    return status;
}

static embtier_status check_follows(const struct manifest *newest, const struct manifest *known,
                                    const char *directory)
{
    if (manifest_descends_from(newest, known)) return EMBTIER_OK;
    return fail(EMBTIER_MISMATCH,
                "commit %" PRIu64 " in '%s' does not follow from commit %" PRIu64
                ", which this reader has; open the store again",
                newest->number, directory, known->number);
}

embtier_status manifest_load(const char *directory, uint64_t number, const struct manifest *known,
                             struct manifest *manifest_out)
{
    struct manifest *newest = manifest_out;
    embtier_status status = manifest_read(directory, number, newest);
    bool known_is_link = known && known->number >= newest->base;
    if (status == EMBTIER_OK && known_is_link) status = check_follows(newest, known, directory);
    if (status != EMBTIER_OK) return status;

    size_t segment_count = 1;
    for (size_t t = 0; t < newest->table_count; t++)
        segment_count += newest->tables[t].segment_count;
    size_t *words_so_far = calloc(segment_count, sizeof *words_so_far);
    if (!words_so_far) return fail_memory();
    uint64_t next = newest->base;
    if (known_is_link) {
        status = merge_link(newest, words_so_far, known, directory);
        next = known->number + 1;
    }
    for (; next < number && status == EMBTIER_OK; next++) {
        struct manifest link = {0};
        status = manifest_read(directory, next, &link);
        if (status == EMBTIER_OK) status = merge_link(newest, words_so_far, &link, directory);
        if (next > newest->base) newest->chain_bytes += manifest_incremental_bytes(&link);
        newest->damaged_files += link.damaged_files;
        manifest_free(&link);
    }
    if (number > newest->base) newest->chain_bytes += manifest_incremental_bytes(newest);
    if (status == EMBTIER_OK) status = merge_link(newest, words_so_far, newest, directory);
    free(words_so_far);
    /* Check again, because the older epochs are known only now that the chain's base is read. */
    return status == EMBTIER_OK && known ? check_follows(newest, known, directory) : status;
}

embtier_status manifest_load_version(const char *directory, uint64_t id,
                                     struct manifest *manifest_out)
{
    struct stream stream;
    open_first(&stream, directory, FILE_TEMPORARY, FILE_UNTAGGED, id);
    embtier_status status = read_copies(&stream, ANY_COMMIT, manifest_out);
    for (size_t t = 0; t < manifest_out->table_count; t++) {
        struct manifest_table *table = &manifest_out->tables[t];
        for (size_t s = 0; s < table->segment_count && status == EMBTIER_OK; s++)
            status = merge_segment(&table->segments[s], &(size_t){0}, &table->segments[s],
                                   stream.path.text);
    }
    return status;
}

void manifest_free_liveness(struct manifest *manifest)
{
    for (size_t t = 0; t < manifest->table_count; t++) {
        for (size_t s = 0; s < manifest->tables[t].segment_count; s++) {
            struct manifest_segment *segment = &manifest->tables[t].segments[s];
            free(segment->changes);
            free(segment->live);
            *segment = (struct manifest_segment){.id = segment->id};
        }
    }
}

void manifest_free(struct manifest *manifest)
{
    manifest_free_liveness(manifest);
    for (size_t t = 0; t < manifest->table_count; t++) {
        free(manifest->tables[t].segments);
        tensor_map_release(manifest->tables[t].tensor);
    }
    free(manifest->tables);
    free(manifest->epochs);
    free(manifest->meta);
    *manifest = (struct manifest){0};
}

uint64_t manifest_live_records(const struct manifest *manifest)
{
    uint64_t records = 0;
    for (size_t t = 0; t < manifest->table_count; t++)
        for (size_t s = 0; s < manifest->tables[t].segment_count; s++)
            records += manifest_segment_live(&manifest->tables[t].segments[s]);
    return records;
}

static uint64_t segment_bytes(const struct manifest_segment *segment, size_t words)
{
    return 24 + (segment->packed.kind ? sizeof segment->packed : 0) +
           words * sizeof(struct live_word);
}

static uint64_t head_bytes(const struct manifest *manifest)
{
    uint64_t bytes = manifest->meta_bytes + 64;
    for (size_t t = 0; t < manifest->table_count; t++)
        bytes += tensor_map_bytes(manifest->tables[t].tensor);
    return bytes;
}

uint64_t manifest_incremental_bytes(const struct manifest *manifest)
{
    uint64_t bytes = head_bytes(manifest);
    for (size_t t = 0; t < manifest->table_count; t++)
        for (size_t s = 0; s < manifest->tables[t].segment_count; s++)
            bytes += segment_bytes(&manifest->tables[t].segments[s],
                                   manifest->tables[t].segments[s].change_count);
    return bytes;
}

uint64_t manifest_full_bytes(const struct manifest *manifest)
{
    uint64_t bytes = head_bytes(manifest) + manifest->epoch_count * sizeof(struct writer_epoch);
    for (size_t t = 0; t < manifest->table_count; t++) {
        for (size_t s = 0; s < manifest->tables[t].segment_count; s++) {
            const struct manifest_segment *segment = &manifest->tables[t].segments[s];
            bool untouched =
                manifest_segment_is_attached(segment) && !segment->live && !segment->has_dead;
            bytes += segment_bytes(segment, untouched ? 0 : segment->live_words);
        }
    }
    return bytes;
}

bool manifest_descends_from(const struct manifest *manifest, const struct manifest *ancestor)
{
    uint64_t id = ancestor->epochs[ancestor->epoch_count - 1].id;
    for (size_t i = manifest->epoch_count; i-- > 0;)
        if (manifest->epochs[i].id == id)
            return ancestor->number <= manifest->epochs[i].last_commit;
    return false;
}

/* The id is a segment's first field, so compare_u64 orders by it. */
void manifest_sort_segments(struct manifest_table *table)
{
    if (table->segments)
        qsort(table->segments, table->segment_count, sizeof *table->segments, compare_u64);
}

struct manifest_table *manifest_find_table(const struct manifest *manifest, uint64_t id)
{
    for (size_t t = 0; manifest && t < manifest->table_count; t++)
        if (manifest->tables[t].definition.id == id) return &manifest->tables[t];
    return NULL;
}

struct manifest_table *manifest_table_named(const struct manifest *manifest, const char *name)
{
    for (size_t t = 0; t < manifest->table_count; t++)
        if (strcmp(manifest->tables[t].definition.name, name) == 0) return &manifest->tables[t];
    return NULL;
}

struct manifest_segment *manifest_find_segment(const struct manifest_table *table, uint64_t id)
{
    if (!table || !table->segments) return NULL;
    return bsearch(&id, table->segments, table->segment_count, sizeof *table->segments,
                   compare_u64);
}
