/* tierbench compare: its flags, its peers and its list of cases. */
#include "compare.h"

#include "bench/peers/fio.h"
#include "bench/peers/resp_client.h"
#include "embtier.h"
#include "report.h"
#include "servers.h"
#include "tools/common/cli.h"

#include <dlfcn.h>
#include <libgen.h>
#include <stdlib.h>
#include <unistd.h>

enum peer { LIBCUCKOO, GATHER, ROCKSDB, FIO, REDIS, MMAP, PEER_COUNT };

static const char *const PEER_NAMES[] = {"libcuckoo", "gather", "rocksdb", "fio",
                                         "redis",     "mmap",   NULL};
static const char *const PEER_REMEDIES[] = {"install libcuckoo-dev and g++, then build again",
                                            "install g++, then build again",
                                            "install librocksdb-dev and g++, then build again",
                                            "install fio",
                                            "install redis-server",
                                            "install g++, then build again"};

static const struct bench_case {
    const char *name;
    void (*run)(struct harness *harness, struct schedule *schedule);
    enum peer peer;
    enum side_work work;
    double target;
    size_t turn_ids;
    uint64_t max_batch; /* Unless 0, it caps --batch. */
} CASES[] = {
    {"hot-lookup", case_hot, LIBCUCKOO, SIDE_LOOKUP, 4, 4 << 20, 0},
    {"hot-limit", case_hot, GATHER, SIDE_LOOKUP, 0.7, 4 << 20, 0},
    {"hot-train", case_hot, LIBCUCKOO, SIDE_TRAIN, 8, 2 << 20, 0},
    {"train-limit", case_hot, GATHER, SIDE_TRAIN, 0.75, 2 << 20, 0},
    {"cold-lookup", case_cold, ROCKSDB, SIDE_LOOKUP, 2.5, 1 << 20, 0},
    {"cold-limit", case_cold_limit, FIO, SIDE_LOOKUP, 0.95, 1 << 17, 0},
    {"cold-mmap", case_cold_mmap, MMAP, SIDE_LOOKUP, 1.5, 1 << 16, 0},
    {"cold-mmap-256", case_cold_mmap, MMAP, SIDE_LOOKUP, 1.5, 1 << 16, 256},
    {"cold-train", case_cold, ROCKSDB, SIDE_TRAIN, 6, 2 << 20, 0},
    {"load", case_load, ROCKSDB, SIDE_LOAD, 10, 0, 0},
    {"serve", case_serve, REDIS, SIDE_LOOKUP, 2, 2 << 20, 0},
    {"serve-text", case_serve, REDIS, SIDE_TEXT_LOOKUP, 4, 2 << 20, 0},
    {"serve-packed", case_serve, REDIS, SIDE_PACKED_LOOKUP, 6, 2 << 20, 0},
};
enum { CASE_COUNT = COUNT_OF(CASES) };

struct request {
    struct work_shape shape;
    uint64_t rounds, batches, clients;
    const char *dir, *peer_dir;
    bool alone, peers_named;
    unsigned cases; /* Bit i is set if CASES[i] is to run. */
    size_t run_count;
    uint32_t threads[MAX_RUNS];
    const struct side_ops *ops[PEER_COUNT];
};

static void parse_threads(struct request *request, const char *list)
{
    for (const char *at = list;; at++) {
        char *end = NULL;
        long count = strtol(at, &end, 10);
        if (count < 1 || count > EMBTIER_MAX_THREADS || (*end && *end != ',') ||
            request->run_count == MAX_RUNS)
            cli_usage_error("--threads takes up to %d counts from 1 to %d, such as 1,2, not '%s'",
                            MAX_RUNS, EMBTIER_MAX_THREADS, list);
        request->threads[request->run_count++] = (uint32_t)count;
        at = end;
        if (!*at) return;
    }
}

static void pick_cases(struct request *request, const char *cases, const char *peers)
{
    const char *names[CASE_COUNT + 1] = {0};
    for (size_t i = 0; i < CASE_COUNT; i++) names[i] = CASES[i].name;
    unsigned named = pick_names("cases", cases, names);
    unsigned allowed = pick_names("peers", peers, PEER_NAMES);
    for (size_t i = 0; i < CASE_COUNT; i++)
        if (named >> i & allowed >> CASES[i].peer & 1) request->cases |= 1U << i;
    if (!request->cases) cli_usage_error("none of those cases is against one of those peers");
    request->peers_named = peers != NULL;
}

static void parse(struct request *request, int argc, char **argv)
{
    const char *cases = NULL, *peers = NULL, *threads = "1,2";
    struct work_shape *shape = &request->shape;
    const struct cli_flag flags[] = {
        {"peers", "A,B", "only the cases against libcuckoo, gather, rocksdb, fio, mmap or redis",
         .text = &peers},
        {"cases", "A,B", "only these cases", .text = &cases},
        {"keys", "N", "rows in the table (10M)", .count = &shape->keys, .min = 1000, .max = 0x1p40},
        {"dim", "D", "floats in a row (64)", .count = &shape->dim, .min = 1,
         .max = EMBTIER_MAX_DIM},
        {"batch", "B", "ids in a call (16384)", .count = &shape->batch, .min = 1, .max = 1 << 24},
        {"zipf", "S", "the ids' skew; 0 is uniform (1.05)", .real = &shape->zipf, .max = 10},
        {"threads", "T,U", "thread counts; the lowest ratio counts (1,2)", .text = &threads},
        {"rounds", "R", "turns for each side; publish no fewer than the default (5)",
         .count = &request->rounds, .min = 1, .max = MAX_ROUNDS},
        {"batches", "N", "batches in a turn (by case)", .count = &request->batches, .min = 1,
         .max = 1 << 24},
        {"clients", "N", "connections to a server (16)", .count = &request->clients, .min = 1,
         .max = 1000},
        {"alone", NULL, "time embtier with no peer, as for a profile", .on = &request->alone},
        {"dir", "DIR", "where to make scratch files (here)", .text = &request->dir},
        {"peer-dir", "DIR", "where the peers' modules are (../lib/tierbench from the program)",
         .text = &request->peer_dir},
        {0}};
    const struct cli_usage usage = {
        .synopsis = "[--peers A,B] [--cases A,B] [options]",
        .about =
            "Times embtier against a peer, in turns, and checks that both give the same rows.\n"
            "The cases are hot-lookup, hot-limit, hot-train, train-limit, cold-lookup,\n"
            "cold-limit, cold-mmap, cold-mmap-256, cold-train, load, serve, serve-text and\n"
            "serve-packed. The defaults need 16 GiB of RAM and 30 GB of disk.",
        .examples = "  tierbench compare --dir /mnt/ssd\n"
                    "  tierbench compare --peers libcuckoo --keys 1M --dim 16\n"
                    "  perf record -g tierbench compare --cases hot-train --alone --threads 1 "
                    "--rounds 50\n",
        .flags = flags};
    cli_parse(&usage, argc, argv);
    parse_threads(request, threads);
    pick_cases(request, cases, peers);
}

/* Returns NULL if the peer is available, or else the remedy. A loaded module is never unloaded,
 * because it may own threads. */
static const char *find_peer(struct request *request, enum peer peer)
{
    if (peer == FIO) return fio_installed() ? NULL : PEER_REMEDIES[peer];
    request->ops[REDIS] = &redis_ops;
    if (peer == REDIS) return redis_installed() ? NULL : PEER_REMEDIES[peer];
    char program[PATH_MAX] = "", path[PATH_MAX];
    if (request->peer_dir)
        snprintf(path, sizeof path, "%s/%s.so", request->peer_dir, PEER_NAMES[peer]);
    else if (readlink("/proc/self/exe", program, sizeof program - 1) > 0)
        snprintf(path, sizeof path, "%s/../lib/tierbench/%s.so", dirname(program),
                 PEER_NAMES[peer]);
    else
        return "name the directory of its module with --peer-dir";
    if (access(path, F_OK) != 0) return PEER_REMEDIES[peer];
    void *module = dlopen(path, RTLD_NOW);
    request->ops[peer] = module ? dlsym(module, "tierbench_peer") : NULL;
    return request->ops[peer] ? NULL : dlerror();
}

/* Drops the cases whose peer is missing, before any long work starts. */
static int find_peers(struct request *request, json_t *skipped)
{
    for (size_t i = 0; i < CASE_COUNT && !request->alone; i++) {
        const char *peer = PEER_NAMES[CASES[i].peer];
        const char *remedy = request->cases >> i & 1 ? find_peer(request, CASES[i].peer) : NULL;
        if (!remedy) continue;
        request->cases &= ~(1U << i);
        if (request->peers_named || !request->cases)
            return cli_fail("%s is missing: %s", peer, remedy);
        cli_note("skipping %s, since %s is missing: %s", CASES[i].name, peer, remedy);
        json_array_append_new(skipped, json_pack("{s:s, s:s, s:o}", "name", CASES[i].name, "peer",
                                                 peer, "reason", cli_json_text(remedy)));
    }
    return CLI_OK;
}

static int run_case(const struct request *request, const struct bench_case *bench, json_t *outcomes)
{
    const char *scratch = NULL, *peer = request->alone ? NULL : PEER_NAMES[bench->peer];
    if (bench->run != case_hot) {
        scratch = cli_scratch(request->dir);
        if (!scratch) return CLI_FAILED;
    }
    struct work_shape shape = request->shape;
    if (bench->max_batch && shape.batch > bench->max_batch) shape.batch = bench->max_batch;
    /* With a store on disk, a turn has no more ids than the table has rows. */
    uint64_t turn_ids = bench->turn_ids;
    if (scratch && turn_ids > shape.keys) turn_ids = shape.keys;
    struct schedule schedule = {.rounds = request->rounds,
                                .batches = (turn_ids + shape.batch - 1) / shape.batch,
                                .alone = request->alone,
                                .run_count = request->run_count};
    if (request->batches) schedule.batches = request->batches;
    for (size_t i = 0; i < schedule.run_count; i++) schedule.runs[i].threads = request->threads[i];

    struct harness harness;
    harness_init(&harness, bench->name, shape, bench->work, scratch);
    harness.options.clients = (uint32_t)request->clients;
    harness.peer.name = peer;
    harness.peer.ops = request->ops[bench->peer];
    bench->run(&harness, &schedule);
    harness_free(&harness);
    if (harness.failed) return CLI_FAILED;

    const char *unit = bench->peer == FIO ? "reads/s" : "ids/s";
    json_t *outcome = report_case(bench->name, peer, unit, bench->target, &schedule);
    if (!outcome) return cli_fail("out of memory for the report");
    if (!cli_json) report_print(outcome);
    json_array_append_new(outcomes, outcome);
    return CLI_OK;
}

int compare_main(int argc, char **argv)
{
    struct request request = {.shape = {.keys = 10000000, .dim = 64, .batch = 16384, .zipf = 1.05},
                              .rounds = 5,
                              .clients = 16};
    parse(&request, argc, argv);
    const struct work_shape *shape = &request.shape;
    json_t *report =
        json_pack("{s:I, s:I, s:I, s:f, s:I, s:[], s:[]}", "keys", (json_int_t)shape->keys, "dim",
                  (json_int_t)shape->dim, "batch", (json_int_t)shape->batch, "zipf", shape->zipf,
                  "rounds", (json_int_t)request.rounds, "cases", "skipped");

    int status = find_peers(&request, json_object_get(report, "skipped"));
    if (status == CLI_OK && !cli_json)
        printf("%s keys, dim %u, batches of %s, Zipf %g; medians of %u rounds\n",
               cli_count(shape->keys).text, (unsigned)shape->dim, cli_count(shape->batch).text,
               shape->zipf, (unsigned)request.rounds);
    for (size_t i = 0; i < CASE_COUNT && status == CLI_OK; i++)
        if (request.cases >> i & 1)
            status = run_case(&request, &CASES[i], json_object_get(report, "cases"));
    if (status == CLI_OK && cli_json) return cli_print_json(report);
    json_decref(report);
    return status;
}
