/* The script of the workload, and its steps. A step adapts to what a crash has left. */
#include "workload.h"

#include <stdlib.h>
#include <string.h>

#include "base/bits.h"
#include "harness.h"
#include "model/arithmetic.h"
#include "model/compare.h"
#include "model/driver.h"
#include "model/scan_check.h"

enum { KEY_RANGE = 288, CALL_KEYS = 48 };

/* clang-format off */
const enum step workload_script[] = {
    STEP_OPEN, STEP_CREATE, STEP_APPLY, STEP_COMMIT,
    STEP_CREATE, STEP_FILL, STEP_APPLY, STEP_LOOKUP, STEP_COMMIT, STEP_READ,
    STEP_REMOVE, STEP_TRAIN, STEP_UPSERT, STEP_SNAPSHOT,
    STEP_CREATE, STEP_APPLY, STEP_INSERT, STEP_RESTRICT, STEP_WARM_START, STEP_COMMIT,
    STEP_DROP, STEP_TRAIN, STEP_COMPACT, STEP_READ, STEP_SET_STEP, STEP_UPSERT, STEP_CLOSE,
    STEP_OPEN, STEP_FILL, STEP_SCAN, STEP_ABANDON,
    STEP_OPEN, STEP_LOAD, STEP_TRAIN, STEP_REMOVE_SMALL, STEP_EXPIRE, STEP_EXPORT, STEP_VERIFY,
    STEP_RESTORE, STEP_OPEN_REPLICA, STEP_APPLY_DELTA, STEP_RESHARD, STEP_END};

/* Each crash is followed by a comparison of every version, so they have a short script of their
 * own. Its rollbacks meet dirty rows, a reader, a table made since and one dropped since. */
const enum step workload_versions_script[] = {
    STEP_OPEN, STEP_CREATE, STEP_CREATE, STEP_APPLY, STEP_TAG,
    STEP_UPSERT, STEP_APPLY, STEP_TAG_PRESENT, STEP_READ, STEP_APPLY, STEP_KEEP,
    STEP_CREATE, STEP_UPSERT, STEP_COMPACT, STEP_TRAIN, STEP_ROLL_BACK_ONE, STEP_READ,
    STEP_DROP, STEP_UPSERT, STEP_TAG_BEFORE, STEP_SNAPSHOT, STEP_REMOVE, STEP_TAG_PRESENT,
    STEP_ABANDON,
    STEP_OPEN, STEP_FILL, STEP_ROLL_BACK, STEP_READ, STEP_UNTAG, STEP_APPLY, STEP_EXPORT,
    STEP_PUBLISH, STEP_TAG_PRESENT, STEP_CLOSE, STEP_END};

/* The tables pack themselves here too, and the delta is large enough to rebuild them. */
const enum step workload_packing_script[] = {
    STEP_OPEN, STEP_CREATE, STEP_CREATE, STEP_CREATE, STEP_APPLY, STEP_PACK, STEP_READ,
    STEP_UPSERT, STEP_REMOVE, STEP_TAG_PRESENT, STEP_SNAPSHOT, STEP_LOAD_PACKED, STEP_TRAIN,
    STEP_COMMIT, STEP_READ, STEP_ROLL_BACK_ONE, STEP_FILL, STEP_INSERT, STEP_CLOSE,
    STEP_OPEN, STEP_RESTRICT, STEP_COMPACT, STEP_READ, STEP_EXPORT, STEP_VERIFY,
    STEP_RESTORE, STEP_OPEN_REPLICA, STEP_APPLY_DELTA, STEP_PUBLISH, STEP_END};
/* clang-format on */

static void set_model(struct model **place, const struct model *model)
{
    struct model *copy = model ? model_clone(model) : NULL;
    model_free(*place);
    *place = copy;
}

static void start(struct workload *workload, struct disk *disk, embtier_store_options tiers)
{
    *workload = (struct workload){.disk = disk, .rng = {rng_next(&disk->rng)}};
    embtier_store_options options = small_store_options(STORE_PATH);
    options.policy = tiers.policy;
    if (tiers.pmem_bytes) {
        pmem_file_make(&workload->pmem);
        tiers.pmem_path = workload->pmem.directory;
    }
    mirror_init(&workload->store, &tiers);
    options.pack_above_rows = tiers.pack_above_rows;
    options.path = REPLICA_PATH;
    options.create = false;
    mirror_init(&workload->replica, &options);
}

void workload_init(struct workload *workload, uint64_t seed, bool has_pmem)
{
    static const uint32_t alignments[] = {0, 512, 4096};
    static const char *const parents[] = {"/a", "/b", "/c", "/d", "/e"};
    struct disk *disk = disk_create(seed);
    disk->alignment = alignments[seed % 3];
    disk->refuses_links = seed % 2 == 0;
    for (size_t i = 0; i < COUNT_OF(parents); i++) disk_put_directory(parents[i]);
    embtier_store_options tiers = small_store_options(STORE_PATH);
    tiers.policy = (embtier_policy)rng_below(&disk->rng, list_length(EMBTIER_LIST_POLICIES));
    if (has_pmem) {
        tiers.dram_bytes *= seed % 2 == 0;
        tiers.pmem_bytes = EMBTIER_MIN_PMEM_BYTES;
        tiers.pmem_kind = EMBTIER_PMEM_LIBPMEM;
    }
    start(workload, disk, tiers);
}

void workload_pack_early(struct workload *workload)
{
    workload->store.options.pack_above_rows = KEY_RANGE / 2;
    workload->replica.options.pack_above_rows = KEY_RANGE / 2;
    workload->store.options.segment_bytes *= 4; /* Each file adds its operations to a sweep. */
}

void workload_inherit(struct workload *workload, const struct workload *from, struct disk *disk)
{
    start(workload, disk, from->store.options);
    if (from->store.options.pmem_bytes)
        pmem_file_copy_torn(&workload->pmem, &from->pmem, &workload->rng);
    set_model(&workload->store.committed, from->store.committed);
    set_model(&workload->store.attempted, from->store.attempted);
    mirror_versions_set(&workload->store.versions, &from->store.versions);
    set_model(&workload->replica.committed, from->replica.committed);
    set_model(&workload->replica.attempted, from->replica.attempted);
    set_model(&workload->snapshot.state, from->snapshot.state);
    set_model(&workload->delta.state, from->delta.state);
    workload->snapshot.promised = from->snapshot.promised;
    workload->delta.promised = from->delta.promised;
    workload->replica_promised = from->replica_promised;
    workload->shard_promised = from->shard_promised;
}

void workload_free(struct workload *workload)
{
    disk_mount(workload->disk);
    embtier_abandon(workload->reader);
    mirror_free(&workload->store);
    mirror_free(&workload->replica);
    pmem_file_remove(&workload->pmem);
    model_free(workload->reader_state);
    model_free(workload->snapshot.state);
    model_free(workload->delta.state);
    check(disk_open_descriptors(workload->disk) == 0, "a descriptor was left open");
    disk_free(workload->disk);
}

embtier_status look_up_all(embtier_store *store, const struct model *state,
                           const struct model *other)
{
    int64_t keys[KEY_RANGE];
    for (size_t i = 0; i < KEY_RANGE; i++) keys[i] = driver_key(i);
    embtier_status status = EMBTIER_OK;
    for (size_t t = 0; t < state->table_count && status == EMBTIER_OK; t++) {
        const struct model_table *model = state->tables[t];
        const struct model_table *second = other ? model_find(other, model->spec.name) : NULL;
        embtier_table *table;
        status = embtier_table_open(store, model->spec.name, &table);
        if (status == EMBTIER_NOT_FOUND && other && !second) {
            status = EMBTIER_OK;
            continue;
        }
        float *rows = model_allocate(KEY_RANGE, model->width * sizeof *rows);
        if (status == EMBTIER_OK) status = embtier_lookup(table, keys, KEY_RANGE, rows, NULL);
        for (size_t i = 0; i < KEY_RANGE && status == EMBTIER_OK; i++) {
            const float *row = rows + i * model->width;
            const char *wrong = model_compare_lookup(model, &keys[i], 1, row, NULL);
            if (wrong && second) wrong = model_compare_lookup(second, &keys[i], 1, row, NULL);
            check(!wrong, "%s", wrong);
        }
        free(rows);
    }
    return status;
}

/* Creates the first missing table. Rows of 4 KB fill the cache with few keys, and narrow rows share
 * sectors. */
static embtier_status create(struct workload *workload)
{
    const embtier_store_options *options = &workload->store.options;
    uint32_t mebibytes = (uint32_t)((options->dram_bytes + options->pmem_bytes) / MIB);
    struct model_spec specs[] = {model_spec("wide", 500 * mebibytes, EMBTIER_ADAGRAD),
                                 model_spec("brief", 67, EMBTIER_SGD),
                                 model_spec("narrow", 3, EMBTIER_ADAM)};
    specs[1].admit_after = specs[2].admit_after = 2;
    specs[1].max_rows = CALL_KEYS;
    specs[1].key_type = EMBTIER_KEY_TEXT;
    specs[2].expire_after = 3;
    specs[2].row_type = EMBTIER_FLOAT16;
    for (size_t i = 0; i < COUNT_OF(specs); i++)
        if (!model_find(workload->store.live, specs[i].name))
            return mirror_create(&workload->store, &specs[i]);
    return EMBTIER_OK;
}

static embtier_status call_on_table(struct workload *workload, enum step step,
                                    const struct model_table *table)
{
    struct mirror *store = &workload->store;
    const char *name = table->spec.name;
    if (step == STEP_APPLY && !is_trained(&table->spec)) return EMBTIER_OK;
    int64_t keys[KEY_RANGE];
    size_t count = step == STEP_FILL ? KEY_RANGE : 1 + rng_below(&workload->rng, CALL_KEYS);
    for (size_t i = 0; i < count; i++)
        keys[i] = driver_key(step == STEP_FILL ? i : rng_below(&workload->rng, KEY_RANGE));
    /* The lookup before an apply brings its rows to the GPU, where the apply leaves them dirty. */
    if (step == STEP_LOOKUP || (step == STEP_APPLY && store->options.gpu_bytes)) {
        embtier_status status = mirror_lookup(store, name, keys, count, EMBTIER_MISSING_INITIAL);
        if (step == STEP_LOOKUP || status != EMBTIER_OK) return status;
    }

    float *values = model_allocate(count, table->spec.dim * sizeof *values);
    rng_fill(&workload->rng, values, count * table->spec.dim);
    embtier_status status =
        step == STEP_APPLY    ? mirror_apply(store, name, keys, count, values, NULL)
        : step == STEP_REMOVE ? mirror_remove(store, name, keys, count, NULL)
                              : mirror_upsert(store, name, keys, count, values, NULL);
    free(values);
    return status;
}

static embtier_status call_on_tables(struct workload *workload, enum step step)
{
    const struct model *live = workload->store.live;
    embtier_status status = EMBTIER_OK;
    for (size_t i = 0; i < live->table_count && status == EMBTIER_OK; i++)
        status = call_on_table(workload, step, live->tables[i]);
    /* A new key's first step leaves its row clean on the GPU, so a second one follows. */
    bool again = step == STEP_APPLY && workload->store.options.gpu_bytes;
    for (size_t i = 0; again && i < live->table_count && status == EMBTIER_OK; i++)
        status = call_on_table(workload, step, live->tables[i]);
    return status;
}

static embtier_status load(struct workload *workload)
{
    enum { ROWS = 640, CALL = 16, DIM = 3 };
    struct mirror *store = &workload->store;
    if (!model_find(store->live, "narrow")) return EMBTIER_OK;
    int64_t keys[ROWS];
    float rows[(ROWS + 1) * DIM];
    for (size_t i = 0; i < ROWS; i++) keys[i] = driver_key(i);
    rng_fill(&workload->rng, rows, COUNT_OF(rows));
    embtier_status status = mirror_upsert(store, "narrow", keys, ROWS - CALL / 2, rows, NULL);
    if (status != EMBTIER_OK) return status;

    pretend_long_load(store->store, "narrow");
    uint64_t before = dirty_rows_of(store->store, "narrow");
    status = mirror_upsert(store, "narrow", keys + ROWS - CALL, CALL, rows + DIM, NULL);
    workload->loaded |= dirty_rows_of(store->store, "narrow") < before;
    return status;
}

static embtier_status drive(struct workload *workload, enum step step)
{
    static const enum driver_call calls[] = {[STEP_TRAIN] = DRIVER_TRAIN,
                                             [STEP_INSERT] = DRIVER_INSERT,
                                             [STEP_RESTRICT] = DRIVER_RESTRICT,
                                             [STEP_EXPIRE] = DRIVER_EXPIRE,
                                             [STEP_REMOVE_SMALL] = DRIVER_REMOVE_SMALL,
                                             [STEP_SET_STEP] = DRIVER_SET_STEP,
                                             [STEP_LOAD_PACKED] = DRIVER_LOAD,
                                             [STEP_WARM_START] = DRIVER_WARM_START};
    const struct driver_plan plan = {
        .key_range = KEY_RANGE, .max_keys = CALL_KEYS, .min_features = 4, .prefix = "warm"};
    struct driver driver;
    driver_init(&driver, &workload->store, &plan, rng_next(&workload->rng));
    const struct model *live = workload->store.live;
    embtier_status status = EMBTIER_OK;
    for (size_t t = live->table_count; t-- > 0 && status == EMBTIER_OK;) {
        size_t rows = live->tables[t]->row_count;
        status = driver_call_on(&driver, calls[step], t);
        if (step == STEP_WARM_START || step == STEP_TRAIN) break;
        workload->pruned_rows += rows - min_u64(rows, live->tables[t]->row_count);
    }
    return status;
}

/* A scan that fails keeps its position, so this one continues after its first failure. */
static embtier_status scan(struct mirror *store)
{
    if (!store->live->table_count) return EMBTIER_OK;
    const struct model_table *model = store->live->tables[0];
    embtier_table *table;
    struct scan_check *pass;
    check_ok(embtier_table_open(store->store, model->spec.name, &table));
    embtier_status first = scan_check_open(model, table, &pass);
    if (first != EMBTIER_OK) return first;
    for (bool ended = false; !ended;) {
        const char *wrong = NULL;
        embtier_status status = scan_check_next(pass, 100, &ended, &wrong);
        check(!wrong, "%s", wrong);
        check(status == EMBTIER_OK || first == EMBTIER_OK, "a scan failed twice: %s",
              embtier_last_error());
        if (status != EMBTIER_OK) first = status;
    }
    scan_check_close(pass);
    return first;
}

static embtier_status read_beside(struct workload *workload)
{
    embtier_store_options options = small_store_options(STORE_PATH);
    options.readonly = true;
    embtier_status status = workload->reader ? embtier_refresh(workload->reader)
                                             : embtier_open(&options, &workload->reader);
    if (status != EMBTIER_OK) return status;
    set_model(&workload->reader_state, workload->store.committed);
    return look_up_all(workload->reader, workload->reader_state, NULL);
}

static embtier_status commit(struct workload *workload)
{
    uint64_t meta[8];
    for (size_t i = 0; i < COUNT_OF(meta); i++) meta[i] = rng_next(&workload->rng);
    return mirror_commit(&workload->store, meta, 8 + rng_below(&workload->rng, sizeof meta - 8));
}

static embtier_status make_artifact(struct workload *workload, enum step step)
{
    struct artifact *artifact = step == STEP_SNAPSHOT ? &workload->snapshot : &workload->delta;
    set_model(&artifact->state, workload->store.live);
    embtier_status status = step == STEP_SNAPSHOT
                                ? mirror_snapshot(&workload->store, SNAPSHOT_PATH)
                                : mirror_export_delta(&workload->store, DELTA_PATH, SNAPSHOT_PATH);
    artifact->promised = status == EMBTIER_OK;
    return status;
}

static embtier_status restore(struct workload *workload)
{
    set_model(&workload->replica.committed, workload->snapshot.state);
    embtier_status status = embtier_restore(SNAPSHOT_PATH, REPLICA_PATH);
    workload->replica_promised = status == EMBTIER_OK;
    return status;
}

static embtier_status apply_delta(struct workload *workload)
{
    struct mirror *replica = &workload->replica;
    const struct model *end = workload->delta.state;
    embtier_status status = embtier_apply_delta(replica->store, DELTA_PATH);
    set_model(status == EMBTIER_OK ? &replica->committed : &replica->attempted, end);
    set_model(status == EMBTIER_OK ? &replica->live : &replica->intended, end);
    return status;
}

static embtier_status reshard(struct workload *workload)
{
    embtier_status status =
        embtier_reshard((const char *[]){SNAPSHOT_PATH}, 1, (const char *[]){SHARD_PATH}, 1, NULL);
    workload->shard_promised = status == EMBTIER_OK;
    return status;
}

static embtier_status publish(struct workload *workload)
{
    embtier_publish_options options;
    embtier_publish_options_init(&options, sizeof options);
    options.force = true;
    if (workload->store.options.pack_above_rows < KEY_RANGE) options.pack_above_rows = 0;
    return mirror_publish(&workload->store, SNAPSHOT_PATH, workload->snapshot.state, &options);
}

static embtier_status close_store(struct workload *workload, enum step step)
{
    embtier_stats stats;
    check_ok(embtier_get_stats(workload->store.store, &stats, sizeof stats));
    workload->evictions += stats.evictions;
    workload->compacted_rows += stats.compacted_rows;
    workload->packed_rows += stats.packed_rows;
    embtier_tier_stats gpu = {0};
    if (workload->store.options.gpu_bytes)
        check_ok(embtier_get_tier_stats(workload->store.store, EMBTIER_TIER_GPU, &gpu, sizeof gpu));
    workload->gpu_hits += gpu.hits;
    const struct model_table *narrow = model_find(workload->store.live, "narrow");
    if (narrow) workload->waiting_keys += narrow->waiting->row_count;
    if (step == STEP_CLOSE) return mirror_close(&workload->store);
    mirror_abandon(&workload->store);
    return EMBTIER_OK;
}

static embtier_status call_on_versions(struct mirror *store, enum step step)
{
    const struct model_version *present = model_find_version(store->versions.known, "present");
    if (step <= STEP_TAG_PRESENT) {
        embtier_tag_options options;
        embtier_tag_options_init(&options, sizeof options);
        options.commit = step != STEP_TAG_PRESENT;
        options.temporary = !options.commit;
        options.before = step == STEP_TAG_BEFORE;
        options.meta = &(uint8_t){(uint8_t)step};
        options.meta_bytes = 1;
        return mirror_tag(store,
                          options.commit ? "tagged"
                          : present      ? "spare"
                                         : "present",
                          &options);
    }
    if (!present) return EMBTIER_OK;
    if (step == STEP_KEEP) return mirror_keep_version(store, "present");
    if (step == STEP_UNTAG) return mirror_untag(store, "present");
    if (step == STEP_ROLL_BACK) return mirror_rollback(store, "present", NULL, 0);
    if (!model_find(present->state, "wide")) return EMBTIER_OK;
    return mirror_rollback(store, "present", (const char *[]){"wide"}, 1);
}

static embtier_status call(struct workload *workload, enum step step)
{
    struct mirror *store = &workload->store;
    switch (step) {
    case STEP_OPEN:
        return store->store ? EMBTIER_OK : mirror_open(store);
    case STEP_CREATE:
        return create(workload);
    case STEP_DROP:
        return model_find(store->live, "brief") ? mirror_drop(store, "brief") : EMBTIER_OK;
    case STEP_LOAD:
        return load(workload);
    case STEP_SCAN:
        return scan(store);
    case STEP_COMMIT:
        return commit(workload);
    case STEP_COMPACT:
        return mirror_compact(store);
    case STEP_PACK:
        return mirror_pack(store);
    case STEP_CLOSE:
    case STEP_ABANDON:
        return close_store(workload, step);
    case STEP_READ:
        return read_beside(workload);
    case STEP_VERIFY:
        return embtier_verify(STORE_PATH, NULL);
    /* A snapshot or delta may exist although its call failed. No later step uses such a one. */
    case STEP_SNAPSHOT:
        return disk_exists(SNAPSHOT_PATH) ? EMBTIER_OK : make_artifact(workload, step);
    case STEP_EXPORT:
        if (!workload->snapshot.promised || disk_exists(DELTA_PATH)) return EMBTIER_OK;
        return make_artifact(workload, step);
    case STEP_RESTORE:
        if (!workload->snapshot.promised || disk_exists(REPLICA_PATH)) return EMBTIER_OK;
        return restore(workload);
    case STEP_OPEN_REPLICA:
        if (!workload->replica_promised || workload->replica.store) return EMBTIER_OK;
        return mirror_open(&workload->replica);
    case STEP_APPLY_DELTA:
        if (!workload->replica.store || !workload->delta.promised) return EMBTIER_OK;
        return apply_delta(workload);
    case STEP_RESHARD:
        return workload->snapshot.promised ? reshard(workload) : EMBTIER_OK;
    case STEP_PUBLISH:
        return workload->snapshot.promised && workload->delta.promised ? publish(workload)
                                                                       : EMBTIER_OK;
    default:
        if (step >= STEP_TAG) return call_on_versions(store, step);
        return step < STEP_TRAIN ? call_on_tables(workload, step) : drive(workload, step);
    }
}

embtier_status workload_step(struct workload *workload, enum step step)
{
    set_model(&workload->store.intended, NULL);
    set_model(&workload->replica.intended, NULL);
    embtier_status status = call(workload, step);
    check(status != MIRROR_WRONG, "step %d: %s", step,
          step == STEP_OPEN_REPLICA ? workload->replica.wrong : workload->store.wrong);
    return status;
}

void workload_run(struct workload *workload, const enum step *steps)
{
    for (; *steps != STEP_END; steps++) check_ok(workload_step(workload, *steps));
}
