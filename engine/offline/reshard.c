/* Resharding: checks that the source stores are shards of the same tables, and streams their rows
 * into new shards.
 *
 * The counts for admit_after are the rows of a hidden table, which is copied like any other. Texts
 * are copied with their rows. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/interrupt.h"
#include "engine/access/access.h"
#include "engine/access/texts.h"
#include "engine/bulk/scan.h"
#include "engine/core/locks.h"
#include "engine/durability/background.h"
#include "engine/engine.h"
#include "engine/offline/reshard_targets.h"

/* A batch of one table's rows, in the layout that both a scan and an upsert use. */
struct rows {
    int64_t *keys;
    uint8_t *weights;
    embtier_call_options state;
    struct text *texts; /* NULL unless these are the rows of a text table. */
};

struct reshard {
    const embtier_reshard_options *options;
    struct target *targets;
    uint32_t target_count;
    /* The manifests of the first source, and of the first source that has meta. */
    struct manifest first, with_meta;
    const char *first_path, *meta_path;
    uint64_t rows_done, rows_total;
    bool has_packed_rows; /* In any source so far. */
    /* Whether any key has fallen in each of SLICES equal parts of the hash's range. */
    bool *has_key;
    /* For each table of the first manifest, the rows of each shard. Shards that are not being made
     * count too, so that hosts which each make their own arrive at the same max_rows. */
    uint64_t *shard_rows;

    /* The current batch, and those of its rows that go to one target. */
    struct rows read, gathered;
    /* Each row's shard, and a linked list of each shard's rows: heads is indexed by shard, and
     * nexts by row. */
    uint32_t *shards, *heads, *nexts;
    uint8_t *found;
};

enum { END = UINT32_MAX >> 1, SLICES = EMBTIER_MAX_SHARDS };

/* This hash is frozen: stored shards depend on it. */
void engine_shard_keys(const int64_t *keys, size_t count, uint32_t shard_count,
                       uint32_t *shards_out)
{
    for (size_t i = 0; i < count; i++)
        shards_out[i] =
            (uint32_t)((__uint128_t)XXH3_64bits(&keys[i], sizeof *keys) * shard_count >> 64);
}

/* ---- Checks ---- */

/* Checks that manifest has every table that other has. */
static embtier_status check_has_tables(const struct manifest *manifest, const char *path,
                                       const struct manifest *other, const char *other_path)
{
    for (size_t t = 0; t < other->table_count; t++)
        if (!manifest_table_named(manifest, other->tables[t].definition.name))
            return fail(EMBTIER_MISMATCH,
                        "'%s' has table '%s' and '%s' does not, so they are not shards of the same "
                        "tables; name the stores of one run",
                        other_path, other->tables[t].definition.name, path);
    return EMBTIER_OK;
}

static bool was_served(const char *path)
{
    return access(path_format("%s/" EMBTIER_SHARD_FILE, path).text, F_OK) == 0;
}

/* Among the stores of parameter servers, this raises the first's step to the table's. */
static embtier_status check_table(const struct reshard *job, const struct manifest_table *table,
                                  const char *path)
{
    if (table->tensor)
        return fail(EMBTIER_INVALID,
                    "table '%s' of '%s' is attached to a file, which cannot be split by hash; copy "
                    "it to an ordinary table and drop it, or attach the file in each new store",
                    table->definition.name, path);
    struct manifest_table *first = manifest_table_named(&job->first, table->definition.name);
    if (definition_check_same(&table->definition, &first->definition) != EMBTIER_OK) {
        const char *cause = embtier_last_error();
        return fail(EMBTIER_MISMATCH,
                    "in '%s', %.*s as in '%s', so they are not shards of one table; name the "
                    "stores of one run",
                    path, (int)(strrchr(cause, ';') - cause), cause, job->first_path);
    }
    if (table->step == first->step) return EMBTIER_OK;
    if (was_served(path) && was_served(job->first_path)) {
        if (table->step > first->step) first->step = table->step;
        return EMBTIER_OK;
    }
    return fail(EMBTIER_MISMATCH,
                "table '%s' is at step %" PRIu64 " in '%s', but at step %" PRIu64
                " in '%s'; name the stores of one checkpoint",
                table->definition.name, first->step, job->first_path, table->step, path);
}

/* Checks that a source agrees with the first on its tables and their steps, and on any meta. */
static embtier_status check_source(const struct reshard *job, const struct manifest *manifest,
                                   const char *path)
{
    embtier_status status = check_has_tables(manifest, path, &job->first, job->first_path);
    if (status == EMBTIER_OK)
        status = check_has_tables(&job->first, job->first_path, manifest, path);
    for (size_t t = 0; t < manifest->table_count && status == EMBTIER_OK; t++)
        if (!definition_is_hidden(&manifest->tables[t].definition))
            status = check_table(job, &manifest->tables[t], path);
    if (status != EMBTIER_OK || !job->meta_path || !manifest->meta_bytes) return status;
    if (manifest->meta_bytes == job->with_meta.meta_bytes &&
        memcmp(manifest->meta, job->with_meta.meta, manifest->meta_bytes) == 0)
        return EMBTIER_OK;
    return fail(EMBTIER_MISMATCH,
                "the commits of '%s' and '%s' have different meta (%zu and %zu bytes), and a new "
                "store can hold one; name the stores of one checkpoint, or drop the meta",
                job->meta_path, path, job->with_meta.meta_bytes, manifest->meta_bytes);
}

/* Checks a source and counts its rows. It reads only manifests, so that a wrong store is refused
 * before any copying. */
static embtier_status inspect_source(struct reshard *job, const char *given_path)
{
    struct path path;
    struct file_lock lock = {0};
    struct manifest manifest = {0};
    uint64_t number = 0;
    embtier_status status = path_absolute(given_path, &path);
    if (status == EMBTIER_OK) status = directory_pin_newest(path.text, &lock, &number);
    if (status == EMBTIER_OK) status = manifest_load(path.text, number, NULL, &manifest);
    if (status != EMBTIER_OK) goto done;

    if (!job->first_path) {
        job->first_path = given_path;
        status = manifest_read(path.text, number, &job->first);
        if (status != EMBTIER_OK) goto done;
    }
    if (!job->meta_path && manifest.meta_bytes && !job->options->drop_meta) {
        job->meta_path = given_path;
        status = manifest_read(path.text, number, &job->with_meta);
        if (status != EMBTIER_OK) goto done;
    }
    status = check_source(job, &manifest, given_path);
    if (status == EMBTIER_OK) job->rows_total += manifest_live_records(&manifest);
done:
    manifest_free(&manifest);
    file_lock_release(&lock);
    return status;
}

/* Estimates the fraction of the hash's range whose source was left out. A shard is a range of the
 * hash, so a missing one shows as consecutive empty slices. The chance that n distinct keys all
 * miss a fraction f of the range is about e^(-n f), so a gap counts only if n f is large. */
static double missing_fraction(const struct reshard *job)
{
    enum { BEYOND_CHANCE = 32 };
    uint64_t distinct = 0; /* The occupied slices: a lower bound on the distinct keys. */
    uint64_t empty_slices = 0, missing = 0;
    for (size_t s = 0; s < SLICES; s++) distinct += job->has_key[s];
    for (size_t s = 0; s <= SLICES; s++) {
        /* An empty slice matters only if its target is being made. With a partition function, any
         * slice's keys might have gone to such a target. */
        if (s < SLICES && !job->has_key[s] &&
            (job->options->partition || job->targets[s * job->target_count / SLICES].store)) {
            empty_slices++;
            continue;
        }
        if (empty_slices * distinct / SLICES >= BEYOND_CHANCE) missing += empty_slices;
        empty_slices = 0;
    }
    return (double)missing / SLICES;
}

static embtier_status check_complete(const struct reshard *job)
{
    double fraction = missing_fraction(job);
    if (job->options->missing_share_out) *job->options->missing_share_out = fraction;
    if (fraction == 0 || job->options->partial) return EMBTIER_OK;
    return fail(EMBTIER_MISMATCH,
                "a source was left out: the keys miss %.1f%% of the hash's range, so the new "
                "stores would lack those rows; name every shard, or set the option 'partial'",
                100 * fraction);
}

/* ---- Copying ---- */

static embtier_status create_tables(embtier_store *store, const struct manifest *manifest)
{
    for (size_t t = 0; t < manifest->table_count; t++) {
        struct table_definition definition = manifest->tables[t].definition;
        if (definition_is_hidden(&definition)) continue;
        embtier_table *handle = NULL;
        definition.max_batch = 0; /* It is stored, but need not fit this open's budget. */
        embtier_status status = engine_create_table(store, &definition, false, NULL, &handle);
        if (status != EMBTIER_OK) return status;
        embtier_table *table = table_named(store, definition.name);
        table->definition.max_batch = manifest->tables[t].definition.max_batch;
        table_set_step(table, manifest->tables[t].step);
    }
    return EMBTIER_OK;
}

static struct rows rows_alloc(struct scratch *scratch, const embtier_table *table, size_t count)
{
    return (struct rows){
        .keys = scratch_alloc(scratch, count * sizeof(int64_t)),
        .texts = table->texts ? scratch_alloc(scratch, count * sizeof(struct text)) : NULL,
        .weights = scratch_alloc(scratch, count * table->layout.weight_bytes),
        .state = {.slots = scratch_alloc(scratch, count * table->layout.state_bytes),
                  .counts = scratch_alloc(scratch, count * sizeof(uint32_t)),
                  .timestamps = scratch_alloc(scratch, count * sizeof(uint64_t)),
                  .stored_rows = true}};
}

/* Assigns each row of the batch to a shard, and builds each shard's list of rows. */
static embtier_status chain_by_shard(struct reshard *job, uint32_t count)
{
    const embtier_reshard_options *options = job->options;
    const int64_t *keys = job->read.keys;
    engine_shard_keys(keys, count, SLICES, job->shards);
    for (uint32_t i = 0; i < count; i++) job->has_key[job->shards[i]] = true;
    if (options->partition) {
        embtier_status status =
            options->partition(options->context, keys, count, job->target_count, job->shards);
        if (status != EMBTIER_OK) return fail(status, "the partition function failed");
    } else {
        engine_shard_keys(keys, count, job->target_count, job->shards);
    }
    for (uint32_t t = 0; t < job->target_count; t++) job->heads[t] = END;
    for (uint32_t i = count; i-- > 0;) {
        uint32_t shard = job->shards[i];
        if (shard >= job->target_count)
            return fail(EMBTIER_INVALID,
                        "the partition function gave shard %u for key %" PRId64
                        ", but the shards run from 0 to %u",
                        shard, keys[i], job->target_count - 1);
        job->nexts[i] = job->heads[shard];
        job->heads[shard] = i;
    }
    return EMBTIER_OK;
}

/* Copies one shard's rows from job->read to job->gathered, and returns their number. */
static size_t gather_shard(const struct reshard *job, const embtier_table *table, uint32_t shard)
{
    const struct rows *from = &job->read, *to = &job->gathered;
    size_t count = 0, weights = table->layout.weight_bytes,
           slots = table->layout.state_bytes / sizeof(float);
    for (size_t i = job->heads[shard]; i != END; i = job->nexts[i], count++) {
        to->keys[count] = from->keys[i];
        if (to->texts) to->texts[count] = from->texts[i];
        memcpy(to->weights + count * weights, from->weights + i * weights, weights);
        memcpy(to->state.slots + count * slots, from->state.slots + i * slots,
               table->layout.state_bytes);
        to->state.counts[count] = from->state.counts[i];
        to->state.timestamps[count] = from->state.timestamps[i];
    }
    return count;
}

/* Checks that the target has none of the gathered keys yet. Needs the table locked for writing. */
static embtier_status check_absent(const struct reshard *job, embtier_table *table, size_t count,
                                   const char *source_path)
{
    embtier_status status = table_contains(table, job->gathered.keys, count, job->found);
    const uint8_t *duplicate = status == EMBTIER_OK ? memchr(job->found, 1, count) : NULL;
    if (!duplicate) return status;
    return fail(EMBTIER_MISMATCH,
                "key %" PRId64 " of table '%s' is in '%s' and in an earlier source, but a key has "
                "one shard; name each store once, or remove the key from one",
                job->gathered.keys[duplicate - job->found], table->definition.name, source_path);
}

static embtier_status write_shard(const struct reshard *job, const embtier_table *source,
                                  uint32_t shard)
{
    const char *path = source->store->directory.text;
    size_t count = gather_shard(job, source, shard);
    embtier_table *table = table_named(job->targets[shard].store, source->definition.name);
    embtier_status status = table_lock_writing(table);
    if (status != EMBTIER_OK) return status;
    status = check_absent(job, table, count, path);
    if (status == EMBTIER_OK && table->counts)
        status = check_absent(job, table->counts, count, path);
    if (status == EMBTIER_OK && source->texts)
        status = texts_store(table, job->gathered.texts, count);
    if (status == EMBTIER_OK)
        status =
            table_upsert(definition_is_counts(&source->definition) ? table->counts : table,
                         job->gathered.keys, count, job->gathered.weights, &job->gathered.state);
    table_unlock_writing(table);
    return background_catch_up(table, status);
}

static uint64_t *shard_rows_of(const struct reshard *job, const struct table_definition *definition)
{
    size_t index =
        (size_t)(manifest_table_named(&job->first, definition->name) - job->first.tables);
    return job->shard_rows + (index + definition_is_counts(definition)) * job->target_count;
}

static embtier_status copy_batch(struct reshard *job, embtier_table *source, size_t count)
{
    struct scratch *scratch = scratch_borrow(&source->store->scratch);
    embtier_status status = chain_by_shard(job, (uint32_t)count);
    if (status == EMBTIER_OK && source->texts)
        status = texts_read(source, job->read.keys, count, scratch, &job->read.texts);
    uint64_t *shard_rows = shard_rows_of(job, &source->definition);
    for (size_t i = 0; i < count && status == EMBTIER_OK; i++) shard_rows[job->shards[i]]++;
    for (uint32_t t = 0; t < job->target_count && status == EMBTIER_OK; t++)
        if (job->targets[t].store && job->heads[t] != END) status = write_shard(job, source, t);
    scratch_return(&source->store->scratch, scratch);
    job->rows_done += count;
    if (status == EMBTIER_OK && job->options->on_progress)
        job->options->on_progress(job->options->context, job->rows_done,
                                  max_u64(job->rows_total, job->rows_done));
    return status == EMBTIER_OK ? interrupt_poll() : status;
}

static embtier_status copy_table(struct reshard *job, embtier_table *source)
{
    size_t capacity =
        clamp(8 * MIB / (source->layout.weight_bytes + source->layout.state_bytes), 1, 65536);
    struct scratch *scratch = scratch_borrow(&source->store->scratch);
    job->read = rows_alloc(scratch, source, capacity);
    job->gathered = rows_alloc(scratch, source, capacity);
    job->shards = scratch_alloc(scratch, capacity * sizeof *job->shards);
    job->nexts = scratch_alloc(scratch, capacity * sizeof *job->nexts);
    job->heads = scratch_alloc(scratch, job->target_count * sizeof *job->heads);
    job->found = scratch_alloc(scratch, capacity);
    embtier_scan *scan = NULL;
    embtier_status status = scratch_failed(scratch) ? fail_memory() : scan_open(source, &scan);
    for (size_t count = 1; count > 0 && status == EMBTIER_OK;) {
        status =
            scan_next(scan, capacity, job->read.keys, job->read.weights, &count, &job->read.state);
        if (status == EMBTIER_OK && count > 0) status = copy_batch(job, source, count);
    }
    if (scan) scan_close(scan);
    scratch_return(&source->store->scratch, scratch);
    return status;
}

static embtier_status copy_source(struct reshard *job, const char *path)
{
    embtier_store_options options = engine_default_options();
    options.path = path;
    options.readonly = true;
    options.threads = 1;
    options.background = fs->native;
    options.dram_bytes = EMBTIER_MIN_DRAM_BYTES; /* A scan caches nothing. */
    embtier_store *store = NULL;
    embtier_status status = engine_open(&options, &store);
    if (status != EMBTIER_OK) return status;
    status = check_source(job, &store->manifest, path); /* Its writer may have committed since. */
    job->has_packed_rows |= log_totals(store->log).packed_records > 0;
    for (size_t t = 0; t < store->table_count && status == EMBTIER_OK; t++)
        if (!definition_is_texts(&store->tables[t]->definition))
            status = copy_table(job, store->tables[t]);
    engine_abandon(store);
    return status;
}

/* Shares the sources' total max_rows among the targets. The keys do not spread exactly evenly, so
 * it is raised to the fullest shard, which would otherwise lose rows at its next write. */
static void scale_max_rows(const struct reshard *job, const struct table_definition *definition,
                           size_t source_count)
{
    __uint128_t share = (__uint128_t)definition->max_rows * source_count / job->target_count;
    uint64_t max_rows = share > INT64_MAX ? INT64_MAX : max_u64((uint64_t)share, 1);
    const uint64_t *shard_rows = shard_rows_of(job, definition);
    size_t tables = definition->admit_after > 1 ? 2 : 1; /* The table of counts comes next. */
    for (size_t i = 0; i < tables * job->target_count; i++)
        max_rows = max_u64(max_rows, shard_rows[i]);
    for (uint32_t t = 0; t < job->target_count; t++)
        if (job->targets[t].store)
            table_named(job->targets[t].store, definition->name)->definition.max_rows = max_rows;
}

/* Does all of a reshard except for the last commit and for publishing the targets. */
static embtier_status fill_targets(struct reshard *job, const char *const *source_paths,
                                   size_t source_count, const char *const *target_paths)
{
    embtier_status status;
    for (size_t s = 0; s < source_count; s++) {
        status = inspect_source(job, source_paths[s]);
        if (status != EMBTIER_OK) return status;
    }

    job->shard_rows =
        calloc(max_u64(job->first.table_count, 1) * job->target_count, sizeof *job->shard_rows);
    if (!job->shard_rows) return fail_memory();
    status = targets_begin(job->targets, target_paths, job->target_count);
    if (status != EMBTIER_OK) return status;
    for (uint32_t t = 0; t < job->target_count; t++) {
        if (!job->targets[t].store) continue;
        status = create_tables(job->targets[t].store, &job->first);
        if (status != EMBTIER_OK) return status;
    }

    for (size_t s = 0; s < source_count; s++) {
        status = copy_source(job, source_paths[s]);
        if (status != EMBTIER_OK) return status;
    }
    for (size_t t = 0; t < job->first.table_count; t++)
        if (job->first.tables[t].definition.max_rows)
            scale_max_rows(job, &job->first.tables[t].definition, source_count);
    status = check_complete(job);
    for (uint32_t t = 0; t < job->target_count && status == EMBTIER_OK; t++)
        if (job->has_packed_rows && job->targets[t].store)
            status = engine_pack(job->targets[t].store);
    return status;
}

embtier_status engine_reshard(const char *const *source_paths, size_t source_count,
                              const char *const *target_paths, uint32_t target_count,
                              const embtier_reshard_options *options)
{
    struct target *targets = calloc(target_count, sizeof *targets);
    if (!targets) return fail_memory();
    struct reshard job = {.options = options, .targets = targets, .target_count = target_count};
    job.has_key = calloc(SLICES, sizeof *job.has_key);
    embtier_status status =
        job.has_key ? fill_targets(&job, source_paths, source_count, target_paths) : fail_memory();
    status =
        targets_end(targets, target_count, job.with_meta.meta, job.with_meta.meta_bytes, status);
    manifest_free(&job.first);
    manifest_free(&job.with_meta);
    free(job.has_key);
    free(job.shard_rows);
    free(targets);
    return status;
}
