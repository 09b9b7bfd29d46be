/* tierbench costs: its flags, its list of cases and its report. */
#include "costs.h"

#include "cases.h"
#include "embtier.h"
#include "tools/common/cli.h"

#include <math.h>

static const struct {
    const char *name;
    bool (*run)(struct costs *costs);
} CASES[] = {{"overwrite-zipf", costs_overwrite_zipf},
             {"overwrite-uniform", costs_overwrite_uniform},
             {"scale", costs_scale},
             {"memory", costs_memory},
             {"latency", costs_latency},
             {"pooled", costs_pooled},
             {"prefetch", costs_prefetch},
             {"serving", costs_serving},
             {"warm", costs_warm}};
enum { CASE_COUNT = COUNT_OF(CASES) };

static struct cli_number show(double value)
{
    struct cli_number number;
    if (value >= 1000 || value == floor(value)) return cli_count((uint64_t)value);
    snprintf(number.text, sizeof number.text, "%.2f", value);
    return number;
}

void costs_figure(struct costs *costs, const char *name, double value, double limit)
{
    /* A value that is not finite becomes null. */
    json_t *figure = json_pack("{s:o?}", "value", json_real(value));
    if (limit > 0) {
        json_object_set_new(figure, "limit", json_real(limit));
        json_object_set_new(figure, "met", json_boolean(value <= limit));
    }
    json_object_set_new(costs->figures, name, figure);
    if (cli_json) return;
    cli_progress_end();
    printf("  %-32s %14s", name, isfinite(value) ? show(value).text : "unknown");
    if (limit > 0) printf("  %s %s", value <= limit ? "within" : "OVER", show(limit).text);
    printf("\n");
}

void costs_begin(const struct costs *costs, struct harness *harness, uint64_t keys)
{
    struct work_shape shape = costs->shape;
    shape.keys = keys;
    harness_init(harness, costs->name, shape, SIDE_LOOKUP, costs->scratch);
}

bool costs_end(struct harness *harness)
{
    harness_draw(harness, harness->options.batch, 0);
    harness_run_checked(harness, 1, NULL);
    harness_free(harness);
    return !harness->failed;
}

/* Returns a mask with bit i set if CASES[i] is to run. */
static unsigned parse(struct costs *costs, int argc, char **argv)
{
    const char *cases = NULL;
    struct work_shape *shape = &costs->shape;
    const struct cli_flag flags[] = {
        {"cases", "A,B", "only these cases", .text = &cases},
        {"keys", "N", "rows in the table; scale also makes one of 10 N (2M)", .count = &shape->keys,
         .min = 1000, .max = 0x1p36},
        {"dim", "D", "floats in a row (64)", .count = &shape->dim, .min = 1,
         .max = EMBTIER_MAX_DIM},
        {"batch", "B", "ids in a call (4096)", .count = &shape->batch, .min = 1, .max = 1 << 24},
        {"zipf", "S", "the ids' skew (1.05)", .real = &shape->zipf, .max = 10},
        {"threads", "T", "that work on a call (2)", .count = &costs->threads, .min = 1,
         .max = EMBTIER_MAX_THREADS},
        {"rounds", "R", "repeats of each timing (5)", .count = &costs->rounds, .min = 1,
         .max = COSTS_MAX_ROUNDS},
        {"passes", "P", "how many times the table's size an overwrite run gives the log (8)",
         .count = &costs->passes, .min = 1, .max = 1e6},
        {"clients", "N", "serving: connections (200)", .count = &costs->clients, .min = 1,
         .max = 1000},
        {"rate", "R", "serving: requests a second from all of them (0: as many as are answered)",
         .count = &costs->rate},
        {"seconds", "S", "serving: how long, after a fifth as long to warm up (300)",
         .real = &costs->seconds, .min = 0.1, .max = 1e6},
        {"dir", "DIR", "where to make scratch files (here)", .text = &costs->scratch},
        {0}};
    const struct cli_usage usage = {
        .synopsis = "[--cases A,B] [options]",
        .about = "Measures what a store costs, with a tenth of its rows in DRAM. The cases are\n"
                 "  overwrite-zipf, overwrite-uniform  disk space and bytes written in a long run\n"
                 "  scale    open time, memory and commit time with ten times the keys\n"
                 "  memory   index bytes for each key, and resident size\n"
                 "  latency  lookups with and without compaction and a commit under way\n"
                 "  pooled   pooled lookups beside plain ones, all in DRAM\n"
                 "  prefetch a training step whose compute is as long as its reads\n"
                 "  serving  clients of embtier serve --follow, with a commit each second\n"
                 "  warm     reloading a hot set of all rows, beside reading into the page cache\n"
                 "A figure over its limit is marked, and does not change the exit status.",
        .examples = "  tierbench costs --dir /mnt/ssd\n"
                    "  tierbench costs --cases memory --keys 50M --dim 16\n",
        .flags = flags};
    cli_parse(&usage, argc, argv);
    const char *names[CASE_COUNT + 1] = {0};
    for (size_t i = 0; i < CASE_COUNT; i++) names[i] = CASES[i].name;
    return pick_names("cases", cases, names);
}

int costs_main(int argc, char **argv)
{
    struct costs costs = {.shape = {.keys = 2000000, .dim = 64, .batch = 4096, .zipf = 1.05},
                          .threads = 2,
                          .rounds = 5,
                          .passes = 8,
                          .clients = 200,
                          .seconds = 300};
    unsigned picked = parse(&costs, argc, argv);
    costs.scratch = cli_scratch(costs.scratch);
    if (!costs.scratch) return CLI_FAILED;

    const struct work_shape *shape = &costs.shape;
    json_t *report = json_pack("{s:I, s:I, s:I, s:f, s:I, s:[]}", "keys", (json_int_t)shape->keys,
                               "dim", (json_int_t)shape->dim, "batch", (json_int_t)shape->batch,
                               "zipf", shape->zipf, "threads", (json_int_t)costs.threads, "cases");
    if (!cli_json)
        printf("%s keys, dim %u, batches of %s, Zipf %g, %u threads\n", cli_count(shape->keys).text,
               (unsigned)shape->dim, cli_count(shape->batch).text, shape->zipf,
               (unsigned)costs.threads);
    bool ok = true;
    for (size_t i = 0; i < CASE_COUNT && ok; i++) {
        if (!(picked >> i & 1)) continue;
        costs.name = CASES[i].name;
        costs.figures = json_object();
        if (!cli_json) printf("\n%s\n", costs.name);
        fflush(stdout);
        ok = CASES[i].run(&costs);
        json_array_append_new(
            json_object_get(report, "cases"),
            json_pack("{s:s, s:o}", "name", costs.name, "figures", costs.figures));
    }
    if (ok && cli_json) return cli_print_json(report);
    json_decref(report);
    return ok ? CLI_OK : CLI_FAILED;
}
