/* The serving case: many clients read through embtier serve --follow while a trainer commits.
 *
 * Commit v rewrites row 0 and the rows whose number is v modulo GROUPS. A row's values are a
 * function of its key and of the commit that wrote it. Every request starts with row 0, so a reply
 * reveals which commit it saw, and therefore what its other rows must be. */
#include "bench/latency.h"
#include "bench/peers/resp_client.h"
#include "cases.h"
#include "tools/common/cli.h"
#include "tools/workload/zipf.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { GROUPS = 500, WRITE_ROWS = 1024, TIMEOUT_S = 60 };

struct trainer {
    struct work_shape shape;
    embtier_store *store;
    embtier_table *table;
    double interval_s;
    _Atomic uint64_t version;
    _Atomic bool stopping, failed;
};

struct reader {
    uint64_t numbers[REQUEST_KEYS];
    uint64_t version; /* The newest commit that this reader has seen. */
    double due_s;
    bool waiting;
};

struct serving {
    const struct costs *costs;
    struct trainer trainer;
    struct resp_client client;
    struct zipf zipf;
    struct reader *readers;
    float *rows; /* The rows of one reply, followed by one expected row. */
    struct latency latency;
    uint64_t versions_seen, newest_version;
    uint64_t settled_bytes, peak_bytes; /* The server's resident size after the warm-up. */
};

static void fill_row(uint64_t number, uint64_t version, size_t dim, float *row)
{
    uint32_t base = (uint32_t)((uint64_t)zipf_key(number << 24 | version) >> 42);
    for (uint32_t column = 1; column < dim; column++) row[column] = (float)(int32_t)(base + column);
    row[0] = (float)version;
}

static bool write_rows(struct trainer *trainer, uint64_t first, uint64_t step, uint64_t version)
{
    int64_t keys[WRITE_ROWS];
    size_t dim = trainer->shape.dim;
    float *rows = malloc(WRITE_ROWS * dim * sizeof *rows);
    bool ok = rows || REFUSE("out of memory");
    for (uint64_t number = first; ok && number < trainer->shape.keys;) {
        size_t count = 0;
        for (; count < WRITE_ROWS && number < trainer->shape.keys; count++, number += step) {
            keys[count] = zipf_key(number);
            fill_row(number, version, dim, rows + count * dim);
        }
        ok = cli_engine_ok(embtier_upsert(trainer->table, keys, count, rows, NULL));
    }
    free(rows);
    return ok;
}

static void *train(void *argument)
{
    struct trainer *trainer = argument;
    for (double due_s = 0; !trainer->stopping && !trainer->failed; usleep(10000)) {
        if (cli_seconds() < due_s) continue;
        due_s = cli_seconds() + trainer->interval_s;
        uint64_t version = ++trainer->version;
        trainer->failed = !write_rows(trainer, version % GROUPS, GROUPS, version) ||
                          !write_rows(trainer, 0, trainer->shape.keys, version) ||
                          !cli_engine_ok(embtier_commit(trainer->store, NULL, 0, NULL));
    }
    return NULL;
}

static bool make_table(struct trainer *trainer, const char *path)
{
    embtier_store_options options;
    embtier_store_options_init(&options, sizeof options);
    options.path = path;
    options.dram_bytes = 64 << 20;
    options.threads = 1;
    embtier_table_options table;
    embtier_table_options_init(&table, sizeof table);
    table.dim = (uint32_t)trainer->shape.dim;
    return cli_engine_ok(embtier_open(&options, &trainer->store)) &&
           cli_engine_ok(embtier_table_create(trainer->store, "t", &table, &trainer->table)) &&
           write_rows(trainer, 0, 1, 0) &&
           cli_engine_ok(embtier_commit(trainer->store, NULL, 0, NULL));
}

static const char *send_lookup(struct serving *serving, size_t index)
{
    struct reader *reader = &serving->readers[index];
    int64_t keys[REQUEST_KEYS];
    for (size_t i = 0; i < REQUEST_KEYS; i++) {
        reader->numbers[i] =
            i ? work_scatter(zipf_next_rank(&serving->zipf), serving->zipf.key_count) : 0;
        keys[i] = zipf_key(reader->numbers[i]);
    }
    reader->waiting = true;
    return resp_client_send(&serving->client, &serving->client.connections[index], REQUEST_MGET,
                            keys, REQUEST_KEYS, NULL);
}

static const char *check(struct serving *serving, struct reader *reader)
{
    size_t dim = serving->costs->shape.dim;
    float *right = serving->rows + REQUEST_KEYS * dim;
    if (!(serving->rows[0] >= (float)reader->version &&
          serving->rows[0] <= (float)serving->trainer.version))
        return "a client saw an older commit than before, or one that was never made";
    uint64_t version = reader->version = (uint64_t)serving->rows[0];
    serving->versions_seen += version > serving->newest_version;
    if (version > serving->newest_version) serving->newest_version = version;
    for (size_t i = 0; i < REQUEST_KEYS; i++) {
        uint64_t number = reader->numbers[i];
        uint64_t age = number ? (version + GROUPS - number % GROUPS) % GROUPS : 0;
        fill_row(number, age <= version ? version - age : 0, dim, right);
        if (memcmp(serving->rows + i * dim, right, dim * sizeof *right) != 0)
            return "a row is wrong, or from another commit than the rest of its reply";
    }
    return NULL;
}

/* At a fixed rate, latency is measured from when the request was due rather than sent. That avoids
 * coordinated omission. */
static const char *take_reply(struct serving *serving, const struct connection *connection)
{
    const struct costs *costs = serving->costs;
    size_t index = (size_t)(connection - serving->client.connections);
    struct reader *reader = &serving->readers[index];
    latency_add(&serving->latency, cli_seconds() - reader->due_s);
    const char *error = resp_client_read_reply(&serving->client, connection, serving->rows);
    if (!error) error = check(serving, reader);
    reader->waiting = false;
    reader->due_s =
        costs->rate ? reader->due_s + (double)costs->clients / (double)costs->rate : cli_seconds();
    return error;
}

static const char *run_clients(struct serving *serving, double seconds, bool counts)
{
    const struct costs *costs = serving->costs;
    const char *error = NULL;
    double start_s = cli_seconds(), sampled_s = 0;
    for (size_t c = 0; c < costs->clients; c++)
        if (!serving->readers[c].waiting)
            serving->readers[c].due_s =
                start_s + (costs->rate ? (double)c / (double)costs->rate : 0);
    for (double now_s; !error && (now_s = cli_seconds()) < start_s + seconds;) {
        double idle_s = 0.1;
        for (size_t c = 0; c < costs->clients && !error; c++) {
            struct reader *reader = &serving->readers[c];
            if (!reader->waiting && reader->due_s <= now_s) error = send_lookup(serving, c);
            if (!reader->waiting && reader->due_s - now_s < idle_s) idle_s = reader->due_s - now_s;
            if (now_s - reader->due_s > TIMEOUT_S)
                error = "a reply is a minute late, or lacks a row";
        }
        struct connection *connection = NULL;
        if (!error)
            error = resp_client_wait(&serving->client, (int)(idle_s * 1000 + 0.999), &connection);
        if (!error && connection) error = take_reply(serving, connection);
        if (now_s - sampled_s < 0.1) continue;
        sampled_s = now_s;
        uint64_t bytes = resp_client_server_bytes(&serving->client);
        if (counts && bytes > serving->peak_bytes) serving->peak_bytes = bytes;
        cli_progress(counts ? "serving" : "warming", (uint64_t)(now_s - start_s),
                     (uint64_t)seconds + 1);
    }
    return error;
}

static void report(struct costs *costs, const struct serving *serving, uint64_t dram_bytes)
{
    const struct latency *latency = &serving->latency;
    costs_figure(costs, "requests_per_s", (double)latency->count / costs->seconds, 0);
    costs_figure(costs, "rows_checked", (double)latency->count * REQUEST_KEYS, 0);
    costs_figure(costs, "commits_seen", (double)serving->versions_seen, 0);
    costs_figure(costs, "p50_ms", latency_percentile_ms(latency, 50), 0);
    costs_figure(costs, "p99_ms", latency_percentile_ms(latency, 99), 0);
    costs_figure(costs, "p99.9_ms", latency_percentile_ms(latency, 99.9), 0);
    costs_figure(costs, "dram_budget_bytes", (double)dram_bytes, 0);
    costs_figure(costs, "resident_bytes_at_start", (double)serving->settled_bytes, 0);
    costs_figure(costs, "resident_bytes_at_end", (double)resp_client_server_bytes(&serving->client),
                 0);
    costs_figure(costs, "resident_bytes_at_peak", (double)serving->peak_bytes,
                 (double)(dram_bytes + 20 * costs->shape.keys + (64 << 20)));
}

static const char *serve(struct costs *costs, struct serving *serving, const char *path)
{
    uint64_t bytes = costs->shape.keys * costs->shape.dim * sizeof(float) / 10;
    if (bytes < EMBTIER_MIN_DRAM_BYTES) bytes = EMBTIER_MIN_DRAM_BYTES;
    char dram[24];
    snprintf(dram, sizeof dram, "%" PRIu64, bytes);
    const char *const command[] = {"embtier", "serve", path, "--follow", "--dram", dram, NULL};
    const char *error =
        resp_client_open(&serving->client, command, costs->clients, (uint32_t)costs->shape.dim);
    pthread_t thread;
    if (error) return error;
    if (pthread_create(&thread, NULL, train, &serving->trainer) != 0)
        return "cannot start a thread";
    error = run_clients(serving, costs->seconds / 5, false);
    serving->settled_bytes = resp_client_server_bytes(&serving->client);
    serving->latency = (struct latency){0};
    serving->versions_seen = 0;
    if (!error) error = run_clients(serving, costs->seconds, true);
    serving->trainer.stopping = true;
    pthread_join(thread, NULL);
    if (!error && !serving->trainer.failed) report(costs, serving, bytes);
    return error;
}

bool costs_serving(struct costs *costs)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/served", costs->scratch);
    struct serving serving = {
        .costs = costs,
        .trainer = {costs->shape, .interval_s = costs->seconds < 10 ? costs->seconds / 10 : 1},
        .readers = cli_allocate(costs->clients, sizeof(struct reader)),
        .rows = cli_allocate((REQUEST_KEYS + 1) * costs->shape.dim, sizeof(float))};
    zipf_init(&serving.zipf, costs->shape.keys, costs->shape.zipf, 1);
    cli_progress_wait("loading");
    bool loaded = make_table(&serving.trainer, path);
    const char *error = loaded ? serve(costs, &serving, path) : NULL;
    if (error) cli_fail("serving: %s", error);
    cli_progress_end();
    resp_client_close(&serving.client);
    embtier_abandon(serving.trainer.store);
    cli_remove_tree(path);
    free(serving.readers);
    free(serving.rows);
    return loaded && !error && !serving.trainer.failed;
}
