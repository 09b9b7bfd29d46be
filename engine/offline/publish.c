/* Publishing: making the tables of another store, the "build", this store's next commit.
 *
 *   1. Read all of the build, and refuse it if it is damaged or looks like a mistake.
 *   2. If many of its keys are in its log, pack a copy of it, and go on with that.
 *   3. Link or copy its segments into the store's directory.
 *   4. Keep the last commit as a version, and roll "back" to the build's manifest.
 *
 * Until the commit of step 4 no manifest names the new files, so after a failure or a crash they
 * are removed as obsolete. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/catalog/catalog.h"
#include "engine/core/locks.h"
#include "engine/durability/commit.h"
#include "engine/durability/files.h"
#include "engine/durability/snapshot.h"
#include "engine/durability/verify.h"
#include "engine/durability/versions.h"
#include "engine/engine.h"

struct publish {
    embtier_store *store;
    const embtier_publish_options *options;
    struct commit_reader build;
    uint64_t build_state_id; /* As it was before step 2. */
    struct path packed_copy; /* The directory of step 2, or "". */
    float *row;              /* Scratch for one row of the build. */
    struct nonfinite {
        uint64_t rows;
        int64_t first_key;
    } * nonfinite; /* For each table of the build. */
};

/* ---- Step 1 ---- */

/* Returns the type in which lookups return a table's rows. */
static embtier_row_type returned_type(embtier_row_type type)
{
    return row_type_is_plain(type) ? type : EMBTIER_FLOAT32;
}

#define REMEDY "; nothing was changed. Check how it was made, or give --force (force=True)"

embtier_status engine_check_replacement(const embtier_table_info *present,
                                        const embtier_table_info *next, uint64_t nonfinite_rows,
                                        int64_t nonfinite_key)
{
    const char *name = next->name;
    if (next->rows == 0) return fail(EMBTIER_MISMATCH, "the new table '%s' is empty" REMEDY, name);
    if (present && present->dim != next->dim)
        return fail(
            EMBTIER_MISMATCH,
            "the new table '%s' has a dim of %u, but the one that it replaces has %u" REMEDY, name,
            next->dim, present->dim);
    if (present && returned_type(present->row_type) != returned_type(next->row_type))
        return fail(EMBTIER_MISMATCH,
                    "the new table '%s' has %s rows, but the one that it replaces has %s" REMEDY,
                    name, row_type_name(next->row_type), row_type_name(present->row_type));
    if (present && !key_types_read_alike(present->key_type, next->key_type))
        return fail(EMBTIER_MISMATCH,
                    "the new table '%s' has %s keys, but the one that it replaces has %s" REMEDY,
                    name, key_type_name(next->key_type), key_type_name(present->key_type));
    if (nonfinite_rows == 0) return EMBTIER_OK;
    return fail(EMBTIER_MISMATCH,
                "the new table '%s' has NaN or infinity in %" PRIu64
                " of its rows, such as that of key %" PRId64 REMEDY,
                name, nonfinite_rows, nonfinite_key);
}

static embtier_table_info info_of(const struct table_definition *definition, uint64_t rows)
{
    return (embtier_table_info){.name = definition->name,
                                .dim = definition->dim,
                                .row_type = definition->row_type,
                                .key_type = definition->key_type,
                                .rows = rows};
}

/* Checks each table of the build against the store's. It takes CATALOG_LOCK shared. */
static embtier_status check_tables(const struct publish *publish)
{
    const struct manifest *build = &publish->build.manifest;
    if (publish->options->force) return EMBTIER_OK;
    if (build->table_count == 0)
        return fail(EMBTIER_MISMATCH, "the build '%s' has no tables" REMEDY,
                    publish->build.directory);
    embtier_status status = EMBTIER_OK;
    rwlock_lock_shared(&publish->store->catalog_lock);
    for (size_t t = 0; t < build->table_count && status == EMBTIER_OK; t++) {
        const struct manifest_table *table = &build->tables[t];
        if (definition_is_hidden(&table->definition)) continue;
        const embtier_table *old = table_named(publish->store, table->definition.name);
        embtier_table_info next = info_of(&table->definition, 0),
                           present = old ? info_of(&old->definition, old->rows) : next;
        for (size_t s = 0; s < table->segment_count; s++)
            next.rows += manifest_segment_live(&table->segments[s]);
        status = engine_check_replacement(&present, &next, publish->nonfinite[t].rows,
                                          publish->nonfinite[t].first_key);
    }
    rwlock_unlock(&publish->store->catalog_lock);
    return status;
}

static bool is_finite(const struct publish *publish, struct row_format format, const void *weights)
{
    int finite = 1;
    if (format.type == EMBTIER_FLOAT64) {
        for (size_t i = 0; i < format.dim; i++) {
            double value;
            memcpy(&value, (const char *)weights + i * sizeof value, sizeof value);
            finite &= fabs(value) < INFINITY;
        }
    } else if (!row_type_is_plain(format.type)) {
        publish->store->kernels->gather(
            &(struct reading){format, &weights, 1, INFINITY, format.dim}, publish->row);
        for (size_t i = 0; i < format.dim; i++) finite &= fabsf(publish->row[i]) < INFINITY;
    }
    return finite;
}

static void count_nonfinite(struct verify *verify, const struct manifest_table *table,
                            const struct ssd_record *records, size_t count)
{
    const struct publish *publish = verify->options->context;
    if (definition_is_hidden(&table->definition)) return;
    struct nonfinite *nonfinite = &publish->nonfinite[table - publish->build.manifest.tables];
    struct row_format format = row_format(table->definition.row_type, table->definition.dim);
    for (const struct ssd_record *record = records; record < records + count; record++)
        if (!record->lost && !is_finite(publish, format, record->weights) && !nonfinite->rows++)
            nonfinite->first_key = record->head.key;
}

/* The tables are checked twice, so that most mistakes are refused before any row is read. */
static embtier_status check_build(struct publish *publish)
{
    struct verify verify = {.options = &(embtier_verify_options){.context = publish},
                            .on_rows = count_nonfinite};
    publish->row = malloc(EMBTIER_MAX_DIM * sizeof *publish->row);
    publish->nonfinite =
        calloc(publish->build.manifest.table_count + 1, sizeof *publish->nonfinite);
    embtier_status status =
        publish->row && publish->nonfinite ? check_tables(publish) : fail_memory();
    if (status == EMBTIER_OK) status = verify_tables(&verify, &publish->build);
    if (status == EMBTIER_OK && (status = verify_verdict(&verify)) != EMBTIER_OK)
        error_set("the build is not published, since it has %s", embtier_last_error());
    return status == EMBTIER_OK ? check_tables(publish) : status;
}

/* ---- Step 2 ---- */

/* A reader that moves to the build must index the keys of its log, at 17 B each, while it still
 * holds the old index. Packing is a rewrite, so it is left out if that memory is small in itself,
 * or beside what the packed keys take. */
static bool is_worth_packing(const struct manifest *build, uint64_t few_keys)
{
    enum { SMALL_SHARE = 64 };
    uint64_t logged = 0;
    for (size_t t = 0; t < build->table_count; t++) {
        const struct manifest_table *table = &build->tables[t];
        for (size_t s = 0; s < table->segment_count; s++)
            if (!table->segments[s].packed.kind && !definition_is_counts(&table->definition))
                logged += manifest_segment_live(&table->segments[s]);
    }
    return logged > max_u64(few_keys, manifest_live_records(build) / SMALL_SHARE);
}

static embtier_status pack_copy(struct publish *publish)
{
    embtier_store *store = publish->store, *copy = NULL;
    publish->packed_copy = stored_path(store->directory.text, FILE_PARTIAL, fs->random());
    embtier_store_options options = engine_default_options();
    options.path = publish->packed_copy.text;
    options.dram_bytes = EMBTIER_MIN_DRAM_BYTES;
    options.segment_bytes = store->options.segment_bytes;
    options.max_batch = 0;
    options.threads = 1;
    options.create = options.background = false;
    embtier_status status =
        snapshot_fill(publish->build.directory, &publish->build.manifest, options.path);
    commit_reader_close(&publish->build);
    publish->build = (struct commit_reader){0};
    if (status == EMBTIER_OK) status = engine_open(&options, &copy);
    if (status == EMBTIER_OK) status = engine_pack(copy);
    if (copy) engine_abandon(copy);
    if (status == EMBTIER_IO)
        error_set("%s. That was while packing a copy of the build, which --no-pack (pack=False) "
                  "leaves out",
                  embtier_last_error());
    return status == EMBTIER_OK
               ? commit_reader_open_newest(&publish->build, options.path, store->io)
               : status;
}

/* ---- Steps 3 and 4. These need COMMIT_LOCK. ---- */

/* The state id of a publish is as unique as its time, and shows which build it came from. */
static uint64_t published_state_id(const struct publish *publish, struct origin origin)
{
    return mix(mix(mix(origin.time_ns) + origin.commit) + publish->build_state_id);
}

/* Returns whether the store's last change published this build too, as when a job is run again. */
static bool is_repeat(const struct publish *publish)
{
    const struct manifest *last = &publish->store->manifest;
    return last->state_id == published_state_id(publish, last->origin);
}

/* If the build replaces every table, the store takes its meta too, as in a whole rollback. */
static embtier_status commit_build(embtier_store *store, void *context)
{
    struct publish *publish = context;
    struct manifest *build = &publish->build.manifest;
    const char **names = malloc((build->table_count + 1) * sizeof *names);
    if (!names) return fail_memory();
    for (size_t t = 0; t < build->table_count; t++) names[t] = build->tables[t].definition.name;
    struct origin origin = {store->manifest.number + 1, file_clock_ns()};
    bool whole = true;
    for (size_t t = 0; t < store->table_count; t++)
        whole &= manifest_table_named(build, store->tables[t]->definition.name) != NULL;
    embtier_status status = rollback_to(store, build, whole ? NULL : names, build->table_count,
                                        published_state_id(publish, origin), origin);
    free(names);
    return status;
}

static embtier_status link_and_commit(struct publish *publish)
{
    embtier_store *store = publish->store;
    struct manifest *build = &publish->build.manifest;
    /* The build may be a copy of this store, and have a file that is still being appended to here.
     * So the open segments end first. The commit also puts every change into the version. */
    log_seal(store->log, true);
    embtier_status status = commit_locked(store, &(struct commit_request){.only_if_changed = true});
    if (status != EMBTIER_OK) return status;

    log_unpin_manifest(build); /* This store's log pins its segments from here on. */
    status = snapshot_add_segments(publish->build.directory, build, store->directory.text);
    log_note_new_files(store->log);
    if (status != EMBTIER_OK) return status;
    /* Nobody wants to return to a store that has never held anything, or to trade the way back for
     * a second copy of this build. */
    bool has_way_back = versions_find(&store->durability->versions, EMBTIER_PREVIOUS_VERSION);
    return store->manifest.number == 0 || (has_way_back && is_repeat(publish))
               ? commit_build(store, publish)
               : versions_tag_before(store, EMBTIER_PREVIOUS_VERSION, commit_build, publish);
}

embtier_status engine_publish(embtier_store *store, const char *build_path,
                              const embtier_publish_options *options)
{
    struct publish publish = {.store = store, .options = options};
    struct path directory;
    embtier_status status = store_check_stored(store, "publishing");
    if (status == EMBTIER_OK) status = store_check_writable(store);
    if (status == EMBTIER_OK) status = path_absolute(build_path, &directory);
    if (status != EMBTIER_OK) return status;
    if (fs->is_at(store->durability->file_locks[0].fd, directory.text))
        return fail(EMBTIER_INVALID, "'%s' is the store itself; name the build, which is another",
                    directory.text);

    struct failure failure = {0};
    status = commit_reader_open_newest(&publish.build, directory.text, store->io);
    publish.build_state_id = publish.build.manifest.state_id;
    if (status == EMBTIER_OK) status = check_build(&publish);
    if (status == EMBTIER_OK && is_worth_packing(&publish.build.manifest, options->pack_above_rows))
        status = pack_copy(&publish);
    failure_keep(&failure, status);
    if (status == EMBTIER_OK) {
        mutex_lock(&store->commit_lock);
        failure_keep(&failure, link_and_commit(&publish));
        if (failure.status != EMBTIER_OK) files_delete_obsolete(store);
        mutex_unlock(&store->commit_lock);
    }
    commit_reader_close(&publish.build);
    if (publish.packed_copy.text[0]) directory_remove(publish.packed_copy.text);
    free(publish.row);
    free(publish.nonfinite);
    store_collect_tables(store);
    return failure_raise(&failure);
}
