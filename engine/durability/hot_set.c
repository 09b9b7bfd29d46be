/* The hot set file: the keys that were cached at a close, most used first, for the next open to
 * read back. It names keys and holds no rows, so a stale or foreign one can only waste reads. */
#include "engine/durability/hot_set.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "base/stream.h"
#include "engine/access/access.h"
#include "engine/gpu/gpu_stage.h"

#define HOT_SET_MAGIC "EMBTHOTS"
enum { BLOCK_KEYS = 4096, SORTED_KEYS = 1 << 20 };

struct hot_set {
    struct path path;
    pthread_t thread;
    bool started;
    _Atomic bool reloading; /* It stays set if the reload was stopped before its end. */
    _Atomic bool stopping;
};

/* ---- Saving ---- */

/* The file is a series of blocks: an array of keys, their table's id, and their use count. An empty
 * array ends it. */
static void put_block(struct stream *stream, const embtier_table *table, uint32_t uses,
                      const int64_t *keys, size_t count)
{
    if (count == 0) return;
    stream_put_array(stream, keys, count, sizeof *keys);
    stream_put64(stream, table->definition.id);
    stream_put32(stream, uses);
}

struct located_key {
    uint64_t address;
    int64_t key;
};

/* Writes keys in the order of their addresses, so that a reload reads each disk page once. */
static void put_sorted(struct stream *stream, const embtier_table *table, uint32_t uses,
                       struct located_key *located, size_t count)
{
    int64_t keys[BLOCK_KEYS];
    qsort(located, count, sizeof *located, compare_u64);
    for (size_t first = 0; first < count; first += BLOCK_KEYS) {
        size_t block_keys = min_u64(count - first, BLOCK_KEYS);
        for (size_t i = 0; i < block_keys; i++) keys[i] = located[first + i].key;
        put_block(stream, table, uses, keys, block_keys);
    }
}

/* Writes the keys of the table's cached rows that have at least min_uses uses, and fewer than
 * end_uses. located is scratch for SORTED_KEYS entries. */
static void put_rows(struct stream *stream, const embtier_table *table, uint32_t min_uses,
                     uint32_t end_uses, struct located_key *located)
{
    size_t count = 0;
    for (const struct table_cache *cache = table->caches;
         cache < table->caches + table->store->stripe_count; cache++) {
        for (uint32_t number = 0; number < cache->bucket_count; number++) {
            const struct bucket *bucket = cache_bucket(cache, number);
            for (unsigned lane = 0; lane < LANES && bucket->slots[lane] != NO_SLOT; lane++) {
                uint32_t uses = bucket->scores[lane] & MAX_USES;
                if (uses < min_uses || uses >= end_uses) continue;
                int64_t key = table_key(table, bucket->hashes[lane]);
                located[count++] = (struct located_key){ssd_address(table->ssd, key), key};
            }
            if (count + LANES <= SORTED_KEYS) continue;
            put_sorted(stream, table, min_uses, located, count);
            count = 0;
        }
    }
    put_sorted(stream, table, min_uses, located, count);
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
    struct located_key *located = malloc(SORTED_KEYS * sizeof *located);
    if (!located) return fail_memory();
    struct stream stream;
    stream_create(&stream, store->options.hot_set_path, HOT_SET_MAGIC);
    /* The GPU's rows go first: they are the hottest, though they look cold in DRAM. */
    for (size_t t = 0; t < store->table_count; t++)
        stream_keep(&stream, gpu_stage_list(store->tables[t], put_gpu_keys, &stream));
    for (size_t c = 1; c < sizeof classes / sizeof *classes; c++)
        for (size_t t = 0; t < store->table_count; t++)
            put_rows(&stream, store->tables[t], classes[c], classes[c - 1], located);
    free(located);
    stream_put32(&stream, 0);
    return stream_close(&stream);
}

/* ---- Reloading ---- */

/* Reads one block's rows into the cache, and returns whether to continue. A reload evicts nothing,
 * and stops once the cache refuses too many rows. It takes CATALOG_LOCK shared. */
static bool reload_block(embtier_store *store, struct stream *stream)
{
    int64_t keys[BLOCK_KEYS];
    struct feature feature = {.keys = keys, .count = stream_get32(stream)};
    if (feature.count == 0 || feature.count > BLOCK_KEYS) return false;
    stream_get(stream, keys, feature.count * sizeof *keys);
    uint64_t id = stream_get64(stream);
    feature.uses = (uint32_t)min_u64(stream_get32(stream), MAX_USES);
    if (stream->status != EMBTIER_OK) return false;
    rwlock_lock_shared(&store->catalog_lock);
    feature.table = table_with_id(store, id);
    if (feature.table) store_lookup(store, &feature, 1, CALL_RELOAD);
    rwlock_unlock(&store->catalog_lock);
    return store->counters.reload_refused_rows <= BLOCK_KEYS + store->counters.reloaded_rows / 16;
}

static void *reload(void *argument)
{
    embtier_store *store = argument;
    bool more = true;
    struct stream stream; /* A missing or damaged file just ends the reload early. */
    stream_open(&stream, store->options.hot_set_path, HOT_SET_MAGIC);
    while (more && !store->hot_set->stopping) more = reload_block(store, &stream);
    stream_close(&stream);
    store->hot_set->reloading = more;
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
