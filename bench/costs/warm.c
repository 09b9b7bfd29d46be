/* Measures how fast a hot set of a whole table fills the cache, beside reading a plain file of the
 * same weights into the page cache on as many threads. */
#include "bench/compare/ours.h"
#include "cases.h"
#include "tools/common/cli.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

enum { BUFFER_BYTES = 1 << 18 };

struct slice {
    pthread_t thread;
    const char *path;
    uint64_t offset, end;
};

static void *read_slice(void *argument)
{
    struct slice *slice = argument;
    char *buffer = cli_allocate(BUFFER_BYTES, 1);
    int fd = open(slice->path, O_RDONLY);
    posix_fadvise(fd, 0, 0, POSIX_FADV_SEQUENTIAL);
    for (ssize_t bytes; slice->offset < slice->end &&
                        (bytes = pread(fd, buffer, BUFFER_BYTES, (off_t)slice->offset)) > 0;)
        slice->offset += (uint64_t)bytes;
    close(fd);
    free(buffer);
    return NULL;
}

/* Returns the seconds taken, and leaves the file out of the page cache again. */
static double time_page_cache(struct harness *harness, const char *path, int fd, uint64_t bytes,
                              size_t threads)
{
    struct slice slices[EMBTIER_MAX_THREADS];
    double start_s = cli_seconds();
    size_t started = 0;
    for (; started < threads; started++) {
        struct slice *slice = &slices[started];
        *slice = (struct slice){.path = path,
                                .offset = bytes * started / threads,
                                .end = bytes * (started + 1) / threads};
        if (pthread_create(&slice->thread, NULL, read_slice, slice) != 0) break;
    }
    bool is_read = started == threads;
    for (size_t i = 0; i < started; i++) {
        pthread_join(slices[i].thread, NULL);
        is_read &= slices[i].offset >= slices[i].end;
    }
    double seconds = cli_seconds() - start_s;
    if (!is_read) harness_ok(harness, NULL, "cannot read the plain file");
    posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
    return seconds;
}

static int write_plain_file(struct harness *harness, const char *path)
{
    struct work *work = &harness->work;
    int fd = open(path, O_RDWR | O_CREAT | O_EXCL, 0600);
    bool ok = fd >= 0 && work_list(work);
    for (size_t b = 0; ok && b < work_batch_count(work); b++) {
        size_t bytes = work_batch(work, b).count * work->shape.dim * sizeof(float);
        ok = write(fd, work_listed_rows(work, b), bytes) == (ssize_t)bytes;
    }
    if (!ok || fsync(fd) != 0) harness_ok(harness, NULL, "cannot write the plain file");
    posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
    return fd;
}

/* Looks every row up, so that closing the store lists them all as hot. */
static bool make_hot_set(struct harness *harness, const embtier_store_options *options)
{
    embtier_store *store = NULL;
    embtier_table *table;
    bool ok = !embtier_open(options, &store) && !embtier_table_open(store, "rows", &table);
    for (size_t b = 0; ok && b < work_batch_count(&harness->work); b++) {
        struct side_batch batch = work_batch(&harness->work, b);
        ok = !embtier_lookup(table, batch.keys, batch.count, harness->ours.rows, NULL);
    }
    if (ok) return !embtier_close(store);
    embtier_abandon(store);
    return false;
}

/* Returns the seconds from the end of the open to the end of the reload. */
static double time_reload(struct harness *harness, const embtier_store_options *options)
{
    embtier_store *store = NULL;
    embtier_stats stats = {0};
    bool ok =
        harness_ok(harness, NULL, embtier_open(options, &store) ? embtier_last_error() : NULL);
    double start_s = cli_seconds();
    while (ok && !embtier_get_stats(store, &stats, sizeof stats) && stats.reloading) usleep(5000);
    double seconds = cli_seconds() - start_s;
    if (stats.reloaded_rows != harness->options.keys)
        harness_ok(harness, NULL, "the reload did not bring every row");
    embtier_abandon(store);
    return seconds;
}

bool costs_warm(struct costs *costs)
{
    struct harness harness;
    costs_begin(costs, &harness, costs->shape.keys);
    harness.options.cache_rows = harness_cache_rows_for_all(costs->shape);
    harness_open(&harness, &harness.ours, (uint32_t)costs->threads);
    harness_load(&harness, &harness.ours);
    char plain[PATH_MAX], hot_set[PATH_MAX];
    snprintf(plain, sizeof plain, "%s/plain", costs->scratch);
    snprintf(hot_set, sizeof hot_set, "%s/hot", costs->scratch);
    embtier_store_options options;
    embtier_store_options_init(&options, sizeof options);
    options.path = harness.ours.dir;
    options.readonly = true;
    options.threads = (uint32_t)costs->threads;
    options.dram_bytes = ours_stats(harness.ours.self).dram_budget_bytes;
    options.hot_set_path = hot_set;
    int fd = write_plain_file(&harness, plain);
    if (!harness.failed &&
        (ours_close_store(harness.ours.self) || !make_hot_set(&harness, &options)))
        harness_ok(&harness, &harness.ours, embtier_last_error());

    uint64_t bytes = costs->shape.keys * costs->shape.dim * sizeof(float);
    double ours_s[COSTS_MAX_ROUNDS], plain_s[COSTS_MAX_ROUNDS];
    for (size_t round = 0; round < costs->rounds && !harness.failed; round++) {
        ours_s[round] = time_reload(&harness, &options);
        plain_s[round] = time_page_cache(&harness, plain, fd, bytes, costs->threads);
    }
    close(fd);
    unlink(plain);
    unlink(hot_set);
    harness_reopen(&harness, &harness.ours, (uint32_t)costs->threads);
    if (!costs_end(&harness)) return false;
    double ours = quantile(ours_s, costs->rounds, 0.5),
           peer = quantile(plain_s, costs->rounds, 0.5);
    costs_figure(costs, "weight_bytes", (double)bytes, 0);
    costs_figure(costs, "reload_s", ours, 0);
    costs_figure(costs, "page_cache_s", peer, 0);
    costs_figure(costs, "time_ratio", ours / peer, 1.25);
    return true;
}
