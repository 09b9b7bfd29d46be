/* Opening, closing and freeing a store. */
#include "engine/core/store.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>

/* A steady stream of readers must not keep a commit, or a stripe's writer, waiting for ever. */
static void rwlock_init(pthread_rwlock_t *lock)
{
    pthread_rwlockattr_t attributes;
    pthread_rwlockattr_init(&attributes);
    pthread_rwlockattr_setkind_np(&attributes, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
    pthread_rwlock_init(lock, &attributes);
    pthread_rwlockattr_destroy(&attributes);
}

static embtier_status start_memory(embtier_store *store)
{
    const embtier_store_options *options = &store->options;
    store->policy = policy_of(options->policy);
    store->kernels = kernels_select(options->simd_path);
    if (!store->kernels)
        return fail(EMBTIER_UNSUPPORTED,
                    "this CPU or build lacks simd_path %d; use EMBTIER_SIMD_AUTO",
                    options->simd_path);
    store->spills = options->path != NULL;
    store->clock_shift = placement_clock_shift(options);

    struct cache_geometry geometry = store->geometry = geometry_make(options);
    embtier_status status = dram_map(&store->dram, &geometry);
    if (status == EMBTIER_OK) status = pmem_open(&store->pmem, options, &geometry);
    store->options.pmem_path = NULL; /* It is the caller's. */
    if (status != EMBTIER_OK) return status;
    store->stripes = calloc((size_t)1 << geometry.stripe_bits, sizeof *store->stripes);
    store->tables = calloc(EMBTIER_MAX_TABLES, sizeof(embtier_table *));
    if (!store->stripes || !store->tables) return fail_memory();
    store->stripe_count = 1U << geometry.stripe_bits;
    for (uint32_t s = 0; s < store->stripe_count && status == EMBTIER_OK; s++) {
        rwlock_init(&store->stripes[s].lock);
        struct arena_memory memory = {0};
        dram_share(&store->dram, &geometry, s, &memory);
        pmem_share(&store->pmem, &geometry, s, &memory);
        status = arena_init(&store->stripes[s].arena, &geometry, memory);
    }
    return status == EMBTIER_OK ? pool_create(options->threads, POOL_COMPUTE, &store->pool)
                                : status;
}

static embtier_status start_gpu(embtier_store *store)
{
    store->gpu_stage = calloc(1, sizeof *store->gpu_stage);
    if (!store->gpu_stage) return fail_memory();
    pthread_mutex_init(&store->gpu_stage->lock, NULL);
    return gpu_open(&store->gpu_stage->gpu, (int)store->options.gpu_device,
                    store->options.gpu_bytes);
}

/* The lock is on the directory itself, so that taking it touches nothing. */
static embtier_status lock_for_writing(embtier_store *store)
{
    const char *path = store->directory.text;
    int result = file_lock_take(&store->locks[0], path, O_RDONLY | O_DIRECTORY, LOCK_EX);
    if (result == -ENOENT && store->options.create) {
        embtier_status status = directory_make_parents(path);
        if (status != EMBTIER_OK) return status;
        result = fs->mkdir(path);
        if (result < 0 && result != -EEXIST) return fail_io(result, "create", path);
        result = file_lock_take(&store->locks[0], path, O_RDONLY | O_DIRECTORY, LOCK_EX);
    }
    if (result == -ENOENT || result == -ENOTDIR) return directory_absent(path, result);
    return result < 0 ? directory_lock_failed(path, result) : EMBTIER_OK;
}

static embtier_status find_or_create(embtier_store *store, uint64_t *number_out)
{
    const char *path = store->directory.text;
    embtier_status status = lock_for_writing(store);
    if (status != EMBTIER_OK) return status;
    if (store->going_back) return directory_lock_hosts(path, *number_out, &store->locks[1]);
    status = directory_newest(path, number_out);
    if (status == EMBTIER_NOT_FOUND && store->options.create) {
        struct writer_epoch epoch = {.id = store->writer_epoch_id};
        struct manifest first = {
            .state_id = fs->random(), .store_id = fs->random(), .epochs = &epoch, .epoch_count = 1};
        *number_out = 0;
        status = manifest_write(&first, path);
    }
    if (status == EMBTIER_OK) status = directory_lock_hosts(path, *number_out, &store->locks[1]);
    /* Until now, the writer of another host could commit. */
    return status == EMBTIER_OK && store->locks[1].held ? directory_newest(path, number_out)
                                                        : status;
}

static embtier_status start_writing(embtier_store *store)
{
    embtier_status status = sizing_check_batches(
        store, (struct table_span){0}, (struct table_span){store->tables, store->table_count});
    if (status == EMBTIER_OK) status = files_start(store);
    return status == EMBTIER_OK ? background_start(store) : status;
}

/* to_commit is NULL, unless this is for a repair. */
static embtier_status start_log(embtier_store *store, const uint64_t *to_commit)
{
    const embtier_store_options *options = &store->options;
    embtier_status status = path_absolute(options->path, &store->directory);
    if (status != EMBTIER_OK) return status;
    store->options.path = store->directory.text;
    status = io_create(options->io_path, options->background, &store->io);
    if (status != EMBTIER_OK) return status;
    store->going_back = to_commit && *to_commit != EMBTIER_NEWEST_COMMIT;
    struct log_options log = {.directory = options->path,
                              .commit = store->going_back ? *to_commit : 0,
                              .io = store->io,
                              .segment_bytes = options->segment_bytes,
                              .buffer_bytes = store->geometry.buffer_bytes,
                              .salvages_media = to_commit != NULL};
    status = options->readonly ? directory_pin_newest(options->path, &store->locks[0], &log.commit)
                               : find_or_create(store, &log.commit);
    if (status == EMBTIER_OK) status = log_create(&log, &store->log);
    if (status == EMBTIER_OK) status = store_load(store, log.commit);
    if (status == EMBTIER_CORRUPT && !to_commit)
        error_set("%s; 'embtier repair' says what can be saved", embtier_last_error());
    if (status == EMBTIER_OK) pmem_restore(store);
    if (status == EMBTIER_OK && !options->readonly) status = start_writing(store);
    return status == EMBTIER_OK ? hot_set_reload(store) : status;
}

/* Opening persistent PMEM may lay it out anew, which a mistyped path must not cause. */
static embtier_status check_for_store(const embtier_store_options *options)
{
    if (!options->path || options->pmem_kind != EMBTIER_PMEM_LIBPMEM) return EMBTIER_OK;
    struct path directory;
    embtier_status status = path_absolute(options->path, &directory);
    if (status == EMBTIER_OK) status = directory_newest(directory.text, &(uint64_t){0});
    return status == EMBTIER_NOT_FOUND && options->create && !options->readonly ? EMBTIER_OK
                                                                                : status;
}

static embtier_status open_store(const embtier_store_options *options, const uint64_t *to_commit,
                                 embtier_store **store_out)
{
    embtier_store *store = calloc(1, sizeof *store);
    if (!store) return fail_memory();
    store->options = *options;
    store->fork_generation = fork_generation();
    store->writer_epoch_id = fs->random();
    pthread_mutex_init(&store->scratch.lock, NULL);
    pthread_mutex_init(&store->commit_lock, NULL);
    pthread_mutex_init(&store->compact_lock, NULL);
    pthread_mutex_init(&store->move_lock, NULL);
    pthread_mutex_init(&store->state_lock, NULL);
    pthread_mutex_init(&store->prefetcher.lock, NULL);
    pthread_cond_init(&store->prefetcher.changed, NULL);
    rwlock_init(&store->write_barrier);
    rwlock_init(&store->catalog_lock);

    embtier_status status = hot_set_open(store);
    if (status == EMBTIER_OK) status = check_for_store(options);
    if (status == EMBTIER_OK && options->gpu_bytes) status = start_gpu(store);
    if (status == EMBTIER_OK) status = start_memory(store);
    if (status == EMBTIER_OK && options->path) status = start_log(store, to_commit);
    store->opened = status == EMBTIER_OK;
    if (status == EMBTIER_OK)
        *store_out = store;
    else
        store_free(store);
    return status;
}

embtier_status store_open(const embtier_store_options *options, embtier_store **store_out)
{
    return open_store(options, NULL, store_out);
}

embtier_status store_open_for_repair(const char *path, uint64_t to_commit,
                                     embtier_store **store_out)
{
    embtier_store_options options;
    embtier_store_options_init(&options, sizeof options);
    options.path = path;
    options.dram_bytes = EMBTIER_MIN_DRAM_BYTES;
    options.max_batch = 0;
    options.threads = 1;
    options.create = options.background = false;
    return open_store(&options, &to_commit, store_out);
}

static void stop_threads(embtier_store *store)
{
    hot_set_stop(store);
    prefetch_stop(store);
    background_stop(store);
}

static embtier_status keep_warm(embtier_store *store)
{
    embtier_status status = hot_set_save(store);
    if (status == EMBTIER_OK) status = pmem_save(store);
    if (status == EMBTIER_OK) return status;
    return fail(status, "all is committed, but the next open may start cold: %s",
                embtier_last_error());
}

/* The commit comes first, so that a check which is cut short costs nothing. Damage is mended now
 * because the key index and the cache, which are about to go, may know what the files have lost. */
static embtier_status commit_and_check(embtier_store *store)
{
    const struct commit_request request = {.only_if_changed = true};
    embtier_status status = store_check_writable(store);
    if (status == EMBTIER_OK) status = commit_locked(store, &request);
    if (status != EMBTIER_OK)
        return fail(status, "the store is closed, and its last changes are not committed: %s",
                    embtier_last_error());
    /* A directory that was moved or removed is no failure once all is committed. */
    if (!fs->is_at(store->locks[0].fd, store->directory.text)) return EMBTIER_OK;
    log_forget_stuck(store->log);
    status = files_check_all(store, true);
    if (status != EMBTIER_CORRUPT) status = commit_locked(store, &request);
    return status == EMBTIER_OK ? status
                                : fail(status, "all is committed, but the store needs a repair: %s",
                                       embtier_last_error());
}

embtier_status store_close(embtier_store *store)
{
    if (store->fork_generation != fork_generation()) return EMBTIER_OK;
    embtier_status status = EMBTIER_OK;
    stop_threads(store);
    if (store->log && !store->options.readonly) status = commit_and_check(store);
    if (status == EMBTIER_OK) status = keep_warm(store);
    store_free(store);
    return status;
}

void store_free(embtier_store *store)
{
    /* In a child, the threads and mappings are gone and the files are the parent's. */
    if (store->fork_generation != fork_generation()) return;
    stop_threads(store);
    while (store->scans) scan_close(store->scans);
    manifest_free(&store->manifest);
    log_free(store->log);
    while (store->made) {
        embtier_table *table = store->made;
        store->made = table->next_made;
        table_free(table);
    }
    handles_free(&store->handles);
    for (uint32_t s = 0; s < store->stripe_count; s++) arena_free(&store->stripes[s].arena);
    file_lock_release(&store->locks[0]);
    file_lock_release(&store->locks[1]);
    io_free(store->io);
    pool_free(store->pool);
    scratch_pool_free(&store->scratch);
    dram_unmap(&store->dram);
    pmem_close(&store->pmem, store->opened);
    if (store->gpu_stage) gpu_close(&store->gpu_stage->gpu);
    free(store->gpu_stage);
    free(store->stripes);
    free(store->tables);
    free(store);
}

embtier_status store_check_process(const embtier_store *store)
{
    if (store->fork_generation == fork_generation()) return EMBTIER_OK;
    return fail(EMBTIER_FORKED,
                "this store was opened before a fork, and belongs to the parent process; "
                "open it again in the child, readonly");
}

embtier_status store_check_writable(embtier_store *store)
{
    embtier_status status = store_check_process(store);
    if (status != EMBTIER_OK) return status;
    if (store->options.readonly)
        return fail(EMBTIER_READ_ONLY, "'%s' is open readonly; open it as the writer to change it",
                    store->directory.text);
    status = store->gpu_stage ? failure_raise(&store->gpu_stage->gpu.failure) : EMBTIER_OK;
    return status == EMBTIER_OK ? log_check_writable(store->log) : status;
}

embtier_status store_check_stored(const embtier_store *store, const char *what)
{
    if (store->log) return store_check_process(store);
    return fail(EMBTIER_INVALID, "%s needs a store with a directory; open the store with a path",
                what);
}
