/* The hot set file: the keys that were cached at a close, most used first, for the next open to
 * read back. It names keys and holds no rows, so a stale or foreign one can only waste reads. */
#include "engine/durability/hot_set.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/sorter.h"
#include "base/stream.h"
#include "engine/access/access.h"
#include "engine/gpu/gpu_stage.h"

#define HOT_SET_MAGIC "EMBTHOTS"
#define SORT_BYTES (24 * MIB)
enum { BLOCK_KEYS = 4096 };

struct hot_set {
    struct path path;
    pthread_t thread;
    bool started;
    _Atomic bool reloading; /* It stays set if the reload was stopped before its end. */
    _Atomic bool stopping;
};

/* ---- Saving ---- */

/* The file is a series of blocks: an array of keys, their table's id, and their use count. An empty
 * array ends it. A block with no uses has, in place of keys, the number of its table's keys that
 * are to come. */
static void put_block(struct stream *stream, const embtier_table *table, uint32_t uses,
                      const int64_t *keys, size_t count)
{
    if (count == 0) return;
    stream_put_array(stream, keys, count, sizeof *keys);
    stream_put64(stream, table->definition.id);
    stream_put32(stream, uses);
}

/* Adds the keys of a cache's rows that have at least min_uses uses, and fewer than end_uses. An
 * entry is a row's address, and then its key. */
static embtier_status add_rows(struct sorter *sorter, const embtier_table *table,
                               const struct table_cache *cache, uint32_t min_uses,
                               uint32_t end_uses)
{
    for (uint32_t number = 0; number < cache->bucket_count; number++) {
        const struct bucket *bucket = cache_bucket(cache, number);
        for (unsigned lane = 0; lane < LANES && bucket->slots[lane] != NO_SLOT; lane++) {
            uint32_t uses = bucket->scores[lane] & MAX_USES;
            if (uses < min_uses || uses >= end_uses) continue;
            int64_t key = table_key(table, bucket->hashes[lane]);
            uint8_t *entry;
            embtier_status status = sorter_add(sorter, ssd_address(table->ssd, key), &entry);
            if (status != EMBTIER_OK) return status;
            memcpy(entry + sizeof(uint64_t), &key, sizeof key);
        }
    }
    return EMBTIER_OK;
}

/* Writes those keys for a whole table, in the order of their addresses, so that a reload reads the
 * files from start to end. */
static embtier_status put_rows(struct stream *stream, const embtier_table *table, uint32_t min_uses,
                               uint32_t end_uses)
{
    struct path scratch = path_format("%s.%" PRIx64, stream->path.text, fs->random());
    struct sorter *sorter = sorter_create(&(struct sorter_options){
        scratch.text, 2 * sizeof(uint64_t), SORT_BYTES, 0, UINT64_MAX, SORTER_KEEPS_ALL});
    embtier_status status = sorter ? EMBTIER_OK : fail_memory();
    for (uint32_t s = 0; s < table->store->stripe_count && status == EMBTIER_OK; s++)
        status = add_rows(sorter, table, &table->caches[s], min_uses, end_uses);
    int64_t keys[BLOCK_KEYS];
    size_t count = 0;
    for (const uint8_t *entry;
         status == EMBTIER_OK && (status = sorter_peek(sorter, &entry)) == EMBTIER_OK && entry;
         sorter_pop(sorter)) {
        memcpy(&keys[count++], entry + sizeof(uint64_t), sizeof *keys);
        if (count < BLOCK_KEYS) continue;
        put_block(stream, table, min_uses, keys, count);
        count = 0;
    }
    put_block(stream, table, min_uses, keys, count);
    sorter_free(sorter);
    return status;
}

_Static_assert((int)GPU_STAGE_LIST_KEYS <= (int)BLOCK_KEYS, "each list is one block");

static void put_gpu_keys(void *stream, const embtier_table *table, const int64_t *keys,
                         size_t count)
{
    put_block(stream, table, 64, keys, count);
}

embtier_status hot_set_save(embtier_store *store)
{
    /* The bounds of the classes of use counts, which are saved hottest first. */
    static const uint32_t classes[] = {MAX_USES + 1, 64, 16, 8, 4, 2, 1};
    /* After an unfinished reload the cache has only part of the hot set, so keep the old file. */
    if (!store->hot_set || store->hot_set->reloading) return EMBTIER_OK;
    struct stream stream;
    stream_create(&stream, store->options.hot_set_path, HOT_SET_MAGIC);
    for (size_t t = 0; t < store->table_count; t++) {
        int64_t rows = 0;
        for (uint32_t s = 0; s < store->stripe_count; s++) rows += store->tables[t]->caches[s].rows;
        put_block(&stream, store->tables[t], 0, &rows, 1);
    }
    /* The GPU's rows go first: they are the hottest, though they look cold in DRAM. */
    for (size_t t = 0; t < store->table_count; t++)
        stream_keep(&stream, gpu_stage_list(store->tables[t], put_gpu_keys, &stream));
    for (size_t c = 1; c < sizeof classes / sizeof *classes; c++)
        for (size_t t = 0; t < store->table_count && stream.status == EMBTIER_OK; t++)
            stream_keep(&stream, put_rows(&stream, store->tables[t], classes[c], classes[c - 1]));
    stream_put32(&stream, 0);
    return stream_close(&stream);
}

/* ---- Reloading ---- */

/* Several threads reload, a block at a time, so that some read while others fill the cache. */
struct reload {
    embtier_store *store;
    pthread_mutex_t lock; /* Guards the stream. */
    struct stream stream;
    _Atomic bool ended;
};

struct key_block {
    int64_t keys[BLOCK_KEYS];
    size_t count;
    uint64_t table_id;
    uint32_t uses;
};

/* Takes the file's next block, or returns false at the end. */
static bool take_block(struct reload *reload, struct key_block *block)
{
    struct stream *stream = &reload->stream;
    pthread_mutex_lock(&reload->lock);
    block->count = reload->ended ? 0 : stream_get32(stream);
    bool taken = block->count > 0 && block->count <= BLOCK_KEYS;
    if (taken) {
        stream_get(stream, block->keys, block->count * sizeof *block->keys);
        block->table_id = stream_get64(stream);
        block->uses = (uint32_t)min_u64(stream_get32(stream), MAX_USES);
        taken = stream->status == EMBTIER_OK;
    }
    if (!taken) reload->ended = true;
    pthread_mutex_unlock(&reload->lock);
    return taken;
}

/* A reload evicts nothing, and ends once the cache refuses too many rows. It takes CATALOG_LOCK
 * shared. */
static embtier_status reload_blocks(void *context, size_t thread)
{
    (void)thread;
    struct reload *reload = context;
    embtier_store *store = reload->store;
    struct key_block block;
    while (!store->hot_set->stopping && take_block(reload, &block)) {
        rwlock_lock_shared(&store->catalog_lock);
        embtier_table *table = table_with_id(store, block.table_id);
        if (table && block.uses) table_reload(table, block.keys, block.count, block.uses);
        if (table && !block.uses) table_expect_cached(table, (uint64_t)block.keys[0]);
        rwlock_unlock(&store->catalog_lock);
        if (store->counters.reload_refused_rows > BLOCK_KEYS + store->counters.reloaded_rows / 16)
            reload->ended = true;
    }
    return EMBTIER_OK;
}

static void *reload(void *argument)
{
    embtier_store *store = argument;
    struct reload reload = {.store = store, .lock = PTHREAD_MUTEX_INITIALIZER};
    /* A missing or damaged file just ends the reload early, and a lack of threads slows it. */
    stream_open(&reload.stream, store->options.hot_set_path, HOT_SET_MAGIC);
    struct pool *pool = NULL;
    if (store->options.background && reload.stream.status == EMBTIER_OK)
        pool_create(store->options.threads + 1, POOL_BLOCKING, &pool);
    pool_run(pool, pool_threads(pool), reload_blocks, &reload);
    pool_free(pool);
    stream_close(&reload.stream);
    store->hot_set->reloading = !reload.ended;
    return NULL;
}

/* Closing the store will replace the file. So either it must be absent from a directory that
 * exists, or the bytes that it has must match the magic. */
static embtier_status check_file(const char *path)
{
    char magic[] = HOT_SET_MAGIC;
    int fd = fs->open(path, O_RDONLY);
    int64_t result = fd < 0 ? 0 : file_read(fd, magic, sizeof magic - 1, 0);
    if (fd == -ENOENT) fd = fs->open(path_parent(path).text, O_RDONLY | O_DIRECTORY);
    if (fd == -ENOENT || fd == -ENOTDIR)
        return fail(EMBTIER_NOT_FOUND, "the directory of the hot set file '%s' is missing; make it",
                    path);
    if (fd < 0) return fail_io(fd, "open", path);
    fs->close(fd);
    if (result < 0) return fail_io(result, "read", path);
    if (strcmp(magic, HOT_SET_MAGIC) == 0) return EMBTIER_OK;
    return fail(
        EMBTIER_EXISTS,
        "'%s' is not a hot set file, and a close would replace it; remove it, or name another",
        path);
}

embtier_status hot_set_open(embtier_store *store)
{
    if (!store->options.hot_set_path) return EMBTIER_OK;
    store->hot_set = calloc(1, sizeof *store->hot_set);
    if (!store->hot_set) return fail_memory();
    embtier_status status = path_absolute(store->options.hot_set_path, &store->hot_set->path);
    store->options.hot_set_path = store->hot_set->path.text;
    return status == EMBTIER_OK ? check_file(store->options.hot_set_path) : status;
}

embtier_status hot_set_reload(embtier_store *store)
{
    struct hot_set *hot_set = store->hot_set;
    if (!hot_set) return EMBTIER_OK;
    hot_set->reloading = true;
    if (!store->options.background) {
        reload(store);
        return EMBTIER_OK;
    }
    embtier_status status = thread_start(&hot_set->thread, reload, store);
    hot_set->started = status == EMBTIER_OK;
    return status;
}

bool hot_set_is_reloading(const embtier_store *store)
{
    return store->hot_set && store->hot_set->reloading;
}

void hot_set_stop(embtier_store *store)
{
    struct hot_set *hot_set = store->hot_set;
    if (!hot_set || !hot_set->started) return;
    hot_set->stopping = true;
    pthread_join(hot_set->thread, NULL);
    hot_set->started = false;
}

void hot_set_free(embtier_store *store)
{
    free(store->hot_set);
}
