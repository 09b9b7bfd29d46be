/* The side_ops of embtier serve and of Redis. A batch is split into requests, and each connection
 * sends its next request as soon as its last reply arrives. */
#include "servers.h"

#include "bench/peers/resp_client.h"
#include "embtier.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { TIMEOUT_MS = 60000, TEXT_CACHE_BYTES = 64 };

struct served {
    struct resp_client client;
    enum request_kind lookup;
    uint32_t dim;
    size_t firsts[]; /* For each connection, the batch position at which its request starts. */
};

static const char *start(const struct side_options *options, const char *const *command,
                         enum request_kind lookup, void **self_out)
{
    struct served *served = *self_out =
        calloc(1, sizeof *served + options->clients * sizeof(size_t));
    if (!served) return "out of memory";
    served->lookup = lookup;
    served->dim = options->dim;
    const char *error = resp_client_open(&served->client, command, options->clients, options->dim);
    served->client.writes_text_ids = options->work == SIDE_TEXT_LOOKUP;
    return error;
}

static const char *served_open(const struct side_options *options, void **self_out)
{
    embtier_store_options store_options;
    embtier_store_options_init(&store_options, sizeof store_options);
    store_options.path = options->dir;
    store_options.threads = options->threads;
    embtier_table_options table_options;
    embtier_table_options_init(&table_options, sizeof table_options);
    table_options.dim = options->dim;
    if (options->work == SIDE_TEXT_LOOKUP) table_options.key_type = EMBTIER_KEY_TEXT;
    embtier_store *store = NULL;
    embtier_table *table = NULL;
    uint64_t bytes = 0;
    if (embtier_dram_for_rows(&store_options, &table_options, options->cache_rows, &bytes) ||
        embtier_open(&store_options, &store) ||
        embtier_table_create(store, "t", &table_options, &table)) {
        embtier_abandon(store);
        return embtier_last_error();
    }
    if (embtier_close(store)) return embtier_last_error();

    /* Storing the ids uses the cache too, and Redis also has room for all of them. */
    if (table_options.key_type == EMBTIER_KEY_TEXT) bytes += options->keys * TEXT_CACHE_BYTES;
    char dram[24], threads[16];
    snprintf(dram, sizeof dram, "%" PRIu64, bytes);
    snprintf(threads, sizeof threads, "%u", options->threads);
    const char *const command[] = {"embtier",        "serve", options->dir, "--writable",
                                   "--commit-every", "0",     "--dram",     dram,
                                   "--threads",      threads, NULL};
    return start(options, command,
                 options->work == SIDE_PACKED_LOOKUP ? REQUEST_PACKED : REQUEST_MGET, self_out);
}

/* Starts Redis without persistence and with huge pages, which it disables by default to keep its
 * forks cheap. */
static const char *redis_open(const struct side_options *options, void **self_out)
{
    setenv("MALLOC_CONF", "thp:always", 1); /* Only Redis's allocator, jemalloc, reads this. */
    /* Redis's I/O threads spin, so they slow it down unless a CPU is left for the clients. */
    long spare_cpus = sysconf(_SC_NPROCESSORS_ONLN) - 1, count = options->threads;
    if (count > spare_cpus) count = spare_cpus > 1 ? spare_cpus : 1;
    char threads[24];
    snprintf(threads, sizeof threads, "%ld", count);
    const char *const command[] = {"redis-server",
                                   "--bind",
                                   "127.0.0.1",
                                   "--save",
                                   "",
                                   "--dbfilename",
                                   "tierbench-none.rdb",
                                   "--disable-thp",
                                   "no",
                                   "--io-threads",
                                   threads,
                                   "--io-threads-do-reads",
                                   "yes",
                                   NULL};
    return start(options, command, REQUEST_MGET, self_out);
}

static const char *exchange(struct served *served, const struct side_batch *batch,
                            const float *rows, float *rows_out)
{
    struct resp_client *client = &served->client;
    const char *error = NULL;
    for (size_t next = 0, busy = 0; !error && (next < batch->count || busy > 0);) {
        struct connection *connection = client->connections + busy;
        if (busy < client->connection_count && next < batch->count) {
            busy++;
        } else {
            error = resp_client_wait(client, TIMEOUT_MS, &connection);
            if (!connection) return error ? error : "no whole reply came; a row may be missing";
            size_t first = served->firsts[connection - client->connections];
            if (!error)
                error = resp_client_read_reply(client, connection,
                                               rows ? NULL : rows_out + first * served->dim);
            busy -= next == batch->count;
        }
        if (error || next == batch->count) continue;
        size_t count = batch->count - next < REQUEST_KEYS ? batch->count - next : REQUEST_KEYS;
        error =
            resp_client_send(client, connection, rows ? REQUEST_MSET : served->lookup,
                             batch->keys + next, count, rows ? rows + next * served->dim : NULL);
        served->firsts[connection - client->connections] = next;
        next += count;
    }
    return error;
}

static const char *served_put(void *self, const struct side_batch *batch, const float *rows)
{
    return exchange(self, batch, rows, NULL);
}

static const char *served_lookup(void *self, const struct side_batch *batch, float *rows_out)
{
    return exchange(self, batch, NULL, rows_out);
}

static void served_count(void *self, struct side_counters *counters_out)
{
    counters_out->ram_bytes = resp_client_server_bytes(&((struct served *)self)->client);
}

static void served_close(void *self)
{
    resp_client_close(&((struct served *)self)->client);
    free(self);
}

const struct side_ops served_ops = {served_open, served_put, .lookup = served_lookup,
                                    .count = served_count, .close = served_close};
const struct side_ops redis_ops = {redis_open, served_put, .lookup = served_lookup,
                                   .count = served_count, .close = served_close};
