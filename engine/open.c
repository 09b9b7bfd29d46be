/* Opening, closing and freeing a store. A failed open is cleaned up by engine_abandon, which
 * accepts a store at any stage of being built. */
#include "engine/open.h"

#include "base/machine.h"
#include "engine/access/prefetch.h"
#include "engine/bulk/scan.h"
#include "engine/catalog/catalog.h"
#include "engine/catalog/sizing.h"
#include "engine/core/locks.h"
#include "engine/durability/background.h"
#include "engine/durability/commit.h"
#include "engine/durability/files.h"
#include "engine/durability/hot_set.h"
#include "engine/durability/recover.h"
#include "engine/durability/versions.h"
#include "engine/gpu/gpu_stage.h"
#include "engine/writeback/pmem_restore.h"
#include "engine/writeback/writeback.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>

embtier_store_options engine_default_options(void)
{
    embtier_store_options options;
    memset(&options, 0, sizeof options); /* The padding too: it reaches the caller's struct. */
    options.size = sizeof options;
#define STORE_OPTION(field, initial, check) options.field = (initial);
#include "engine/store_options.def"
    return options;
}

/* Creates the stripes, and gives each its share of DRAM and PMEM. */
static embtier_status start_placement(embtier_store *store)
{
    const embtier_store_options *options = &store->options;
    store->placement = (struct placement){.policy = store->policy,
                                          .budget_bytes = options->dram_bytes + options->pmem_bytes,
                                          .spills = options->path != NULL,
                                          .pool = store->pool,
                                          .evictions = &store->counters.evictions,
                                          .write_back = cache_write_back,
                                          .can_write_back = table_can_write_back};
    embtier_status status = placement_init(&store->placement, &store->geometry);
    store->stripe_count = store->placement.stripe_count;
    for (uint32_t s = 0; s < store->stripe_count && status == EMBTIER_OK; s++) {
        struct arena_memory memory = {0};
        dram_share(&store->dram, &store->geometry, s, &memory);
        pmem_share(&store->pmem, &store->geometry, s, &memory);
        status = arena_init(&store->placement.stripes[s].arena, &store->geometry, memory);
    }
    return status;
}

/* Sets up the host's cache and the threads that work on it. */
static embtier_status start_memory(embtier_store *store)
{
    const embtier_store_options *options = &store->options;
    store->policy = policy_of(options->policy);
    store->kernels = kernels_select(options->simd_path);
    if (!store->kernels)
        return fail(EMBTIER_UNSUPPORTED,
                    "this CPU or build lacks simd_path %d; use EMBTIER_SIMD_AUTO",
                    options->simd_path);

    store->geometry = geometry_make(options);
    embtier_status status = dram_map(&store->dram, &store->geometry);
    if (status == EMBTIER_OK) status = pmem_open(&store->pmem, options, &store->geometry);
    store->options.pmem_path = NULL; /* The caller's string does not outlast the open. */
    if (status != EMBTIER_OK) return status;
    store->tables = calloc(EMBTIER_MAX_TABLES, sizeof(embtier_table *));
    if (!store->tables) return fail_memory();
    status = pool_create(options->threads, POOL_COMPUTE, &store->pool);
    return status == EMBTIER_OK ? start_placement(store) : status;
}

static embtier_status start_gpu(embtier_store *store)
{
    store->gpu_stage = calloc(1, sizeof *store->gpu_stage);
    if (!store->gpu_stage) return fail_memory();
    mutex_init(&store->gpu_stage->lock, TABLE_WRITE_LOCK);
    return gpu_open(&store->gpu_stage->gpu, (int)store->options.gpu_device,
                    store->options.gpu_bytes);
}

/* Takes the writer's file lock, and first creates the directory if the options allow. The lock is
 * on the directory itself, so that taking it changes no file. */
static embtier_status lock_for_writing(embtier_store *store)
{
    const char *path = store->directory.text;
    int result =
        file_lock_acquire(&store->durability->file_locks[0], path, O_RDONLY | O_DIRECTORY, LOCK_EX);
    if (result == -ENOENT && store->options.create) {
        embtier_status status = directory_make_parents(path);
        if (status != EMBTIER_OK) return status;
        result = fs->mkdir(path);
        if (result < 0 && result != -EEXIST) return fail_io(result, "create", path);
        result = file_lock_acquire(&store->durability->file_locks[0], path, O_RDONLY | O_DIRECTORY,
                                   LOCK_EX);
    }
    if (result == -ENOENT || result == -ENOTDIR) return directory_absent(path, result);
    return result < 0 ? directory_lock_failed(path, result) : EMBTIER_OK;
}

/* Locks the directory for a writer, and finds its newest commit, or writes commit 0 of a new store.
 * A repair that returns to an older commit passes that number in number_out, and keeps it. */
static embtier_status find_or_create(embtier_store *store, uint64_t *number_out)
{
    const char *path = store->directory.text;
    embtier_status status = lock_for_writing(store);
    if (status != EMBTIER_OK) return status;
    if (store->durability->repair_goes_back)
        return directory_lock_hosts(path, *number_out, &store->durability->file_locks[1]);
    status = directory_newest(path, number_out);
    if (status == EMBTIER_OK && store->options.mode == EMBTIER_OPEN_NEW)
        return fail(EMBTIER_EXISTS,
                    "'%s' has a store already, and the mode is new; choose another path, or "
                    "another mode to resume or overwrite it",
                    path);
    if (status == EMBTIER_NOT_FOUND && store->options.create) {
        struct writer_epoch epoch = {.id = store->durability->writer_epoch_id};
        struct manifest first = {
            .state_id = fs->random(), .store_id = fs->random(), .epochs = &epoch, .epoch_count = 1};
        *number_out = 0;
        status = manifest_write(&first, path);
    }
    if (status == EMBTIER_OK)
        status = directory_lock_hosts(path, *number_out, &store->durability->file_locks[1]);
    /* A writer on another host may have committed before that lock was taken, so look again. */
    return status == EMBTIER_OK && store->durability->file_locks[1].held
               ? directory_newest(path, number_out)
               : status;
}

/* Needs COMMIT_LOCK. The steps of an open that only a writer takes. */
static embtier_status start_writing(embtier_store *store)
{
    bool overwrites = store->options.mode == EMBTIER_OPEN_OVERWRITE &&
                      (store->table_count || store->manifest.meta_bytes);
    if (overwrites) {
        rwlock_lock_exclusive(&store->catalog_lock);
        store_drop_tables_except(store, NULL);
        rwlock_unlock(&store->catalog_lock);
        store->changed = true;
    }
    embtier_status status = sizing_check_batches(
        store, (struct table_span){0}, (struct table_span){store->tables, store->table_count});
    if (status == EMBTIER_OK) status = files_start(store);
    if (status == EMBTIER_OK && overwrites)
        status = commit_locked(store, &(struct commit_request){.meta = ""});
    return status == EMBTIER_OK ? background_start(store) : status;
}

/* Opens the directory, and loads the tables from a commit. It takes COMMIT_LOCK. to_commit is NULL,
 * unless this is for a repair. */
static embtier_status start_log(embtier_store *store, const uint64_t *to_commit)
{
    const embtier_store_options *options = &store->options;
    embtier_status status = path_absolute(options->path, &store->directory);
    if (status != EMBTIER_OK) return status;
    store->options.path = store->directory.text;
    status = io_create(options->io_path, options->background, &store->io);
    if (status != EMBTIER_OK) return status;
    store->durability->repair_goes_back = to_commit && *to_commit != EMBTIER_NEWEST_COMMIT;
    struct log_options log = {.directory = options->path,
                              .commit = store->durability->repair_goes_back ? *to_commit : 0,
                              .io = store->io,
                              .kernels = store->kernels,
                              .segment_bytes = options->segment_bytes,
                              .buffer_bytes = store->geometry.buffer_bytes,
                              .salvages_media = to_commit != NULL,
                              .accepts_copies = options->moved};
    struct file_lock *lock = &store->durability->file_locks[0];
    status = options->version
                 ? versions_pin(options->path, options->version, lock, &store->version_id)
             : options->readonly ? directory_pin_newest(options->path, lock, &log.commit)
                                 : find_or_create(store, &log.commit);
    store->options.version = NULL; /* The string is the caller's. */
    log.version_id = store->version_id;
    if (status == EMBTIER_OK) status = log_create(&log, &store->log);
    mutex_lock(&store->commit_lock);
    if (status == EMBTIER_OK) status = store_load(store, log.commit);
    if (status == EMBTIER_CORRUPT && !to_commit)
        error_set("%s; 'embtier repair' says what can be saved", embtier_last_error());
    if (status != EMBTIER_OK) goto done;

    pmem_restore(store);
    if (!options->readonly) status = start_writing(store);
done:
    mutex_unlock(&store->commit_lock);
    return status == EMBTIER_OK ? hot_set_reload(store) : status;
}

/* Checks that the directory has a store, or may get one, before persistent PMEM is opened. Opening
 * that may reformat it, which a mistyped path must not cause. */
static embtier_status check_for_store(const embtier_store_options *options)
{
    if (!options->path || options->pmem_kind != EMBTIER_PMEM_LIBPMEM) return EMBTIER_OK;
    struct path directory;
    embtier_status status = path_absolute(options->path, &directory);
    if (status == EMBTIER_OK) status = directory_newest(directory.text, &(uint64_t){0});
    return status == EMBTIER_NOT_FOUND && options->create && !options->readonly ? EMBTIER_OK
                                                                                : status;
}

static embtier_status start_store(embtier_store *store, const uint64_t *to_commit)
{
    const embtier_store_options *options = &store->options;
    store->durability = calloc(1, sizeof *store->durability);
    if (!store->durability) return fail_memory();
    store->durability->writer_epoch_id = fs->random();
    embtier_status status =
        prefetcher_create(store, options->gpu_bytes ? gpu_stage_finish_prefetch : NULL);
    if (status == EMBTIER_OK) status = hot_set_open(store);
    if (status == EMBTIER_OK) status = check_for_store(options);
    if (status != EMBTIER_OK) return status;

    /* The tiers start from the top down. */
    if (options->gpu_bytes) status = start_gpu(store);
    if (status == EMBTIER_OK) status = start_memory(store);
    if (status != EMBTIER_OK) return status;
    return options->path ? start_log(store, to_commit) : EMBTIER_OK;
}

static embtier_status open_store(const embtier_store_options *options, const uint64_t *to_commit,
                                 embtier_store **store_out)
{
    embtier_store *store = calloc(1, sizeof *store);
    if (!store) return fail_memory();
    store->options = *options;
    store->fork_generation = fork_generation();
    pthread_mutex_init(&store->scratch.lock, NULL);
    mutex_init(&store->commit_lock, COMMIT_LOCK);
    mutex_init(&store->pack_lock, PACK_LOCK);
    mutex_init(&store->compact_lock, COMPACT_LOCK);
    mutex_init(&store->move_lock, MOVE_LOCK);
    mutex_init(&store->state_lock, STATE_LOCK);
    rwlock_init(&store->write_barrier, WRITE_BARRIER);
    rwlock_init(&store->catalog_lock, CATALOG_LOCK);

    embtier_status status = start_store(store, to_commit);
    store->opened = status == EMBTIER_OK;
    if (status == EMBTIER_OK)
        *store_out = store;
    else
        engine_abandon(store);
    return status;
}

embtier_status engine_open(const embtier_store_options *options, embtier_store **store_out)
{
    return open_store(options, NULL, store_out);
}

embtier_status store_open_for_repair(const char *path, uint64_t to_commit,
                                     embtier_store **store_out)
{
    embtier_store_options options = engine_default_options();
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
    prefetcher_free(store);
    background_stop(store);
}

/* Saves the hot set and persistent PMEM, so that the next open starts with a warm cache. */
static embtier_status save_caches(embtier_store *store)
{
    embtier_status status = hot_set_save(store);
    if (status == EMBTIER_OK) status = pmem_save(store);
    if (status == EMBTIER_OK) return status;
    return fail(status, "all is committed, but the next open may start cold: %s",
                embtier_last_error());
}

/* Needs COMMIT_LOCK. Commits, checks the files, and commits whatever the check has mended. The
 * commit comes first, so that an interrupted check loses nothing. Damage is mended now because the
 * key index and the cache, which are about to be freed, may hold what the files have lost. */
static embtier_status commit_and_check(embtier_store *store)
{
    const struct commit_request request = {.only_if_changed = true};
    embtier_status status = store_check_writable(store);
    if (status == EMBTIER_OK) status = commit_locked(store, &request);
    if (status != EMBTIER_OK)
        return fail(status, "the store is closed, and its last changes are not committed: %s",
                    embtier_last_error());
    /* A directory that was moved or removed is no failure once all is committed. */
    if (!fs->is_at(store->durability->file_locks[0].fd, store->directory.text)) return EMBTIER_OK;
    versions_end(store); /* If it fails, the next writer does the same. */
    log_forget_stuck(store->log);
    status = files_check_all(store, true);
    if (status != EMBTIER_CORRUPT) status = commit_locked(store, &request);
    return status == EMBTIER_OK ? status
                                : fail(status, "all is committed, but the store needs a repair: %s",
                                       embtier_last_error());
}

embtier_status engine_close(embtier_store *store)
{
    if (store->fork_generation != fork_generation()) return EMBTIER_OK;
    embtier_status status = EMBTIER_OK;
    stop_threads(store);
    mutex_lock(&store->commit_lock);
    if (store->log && !store->options.readonly) status = commit_and_check(store);
    mutex_unlock(&store->commit_lock);
    if (status == EMBTIER_OK) status = save_caches(store);
    engine_abandon(store);
    return status;
}

void engine_abandon(embtier_store *store)
{
    /* A forked child has neither the threads nor the mappings, and the files are the parent's. */
    if (store->fork_generation != fork_generation()) return;
    stop_threads(store);
    while (store->scans) scan_close(store->scans);
    manifest_free(&store->manifest);
    log_free(store->log);
    catalog_free(store);
    placement_free(&store->placement);
    for (size_t i = 0; store->durability && i < 2; i++)
        file_lock_release(&store->durability->file_locks[i]);
    if (store->durability) versions_free(&store->durability->versions);
    free(store->durability);
    hot_set_free(store);
    io_free(store->io);
    pool_free(store->pool);
    scratch_pool_free(&store->scratch);
    dram_unmap(&store->dram);
    pmem_close(&store->pmem, store->opened);
    gpu_stage_free_prefetches(store);
    if (store->gpu_stage) gpu_close(&store->gpu_stage->gpu);
    free(store->gpu_stage);
    free(store);
}
