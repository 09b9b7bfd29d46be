/* Times lookups of an attached bfloat16 table against mmap and pread, with caches of equal size.
 * bench/attached.py makes its inputs.
 *
 * Every side reads the same text, in turns whose order rotates, because a disk's speed drifts. Each
 * side's rows are compared with embtier's. */
#include "page_cache.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { TOKEN_ROWS = 16, PROMPT_TOKENS = 4096, TURN_TOKENS = 256, MAX_ROUNDS = 99 };

/* The peers come in several tunings, and the best of them is what embtier is compared with. */
static struct side {
    const char *name;
    void (*lookup)(const struct table_file *, int, const int64_t *, size_t, char *);
    int threads;
    char *rows;
} sides[] = {{"embtier", NULL, 0, NULL},
             {"mmap", mmap_lookup, 1, NULL},
             {"mmap, a thread a CPU", mmap_lookup, 0, NULL},
             {"pread, 4 threads", pread_lookup, 4, NULL},
             {"pread, 16 threads", pread_lookup, 16, NULL},
             {"pread, 64 threads", pread_lookup, MAX_PEER_THREADS, NULL}};
enum { SIDE_COUNT = COUNT_OF(sides) };

/* Cold: nothing is cached. Warm: the text before has filled the caches. Again: the same text. */
enum state { COLD, WARM, AGAIN, STATE_COUNT };
static const char *const state_names[] = {"Cold", "Warm", "Again"};

struct bench {
    const char *table_path;
    embtier_store_options options;
    embtier_store *store;
    embtier_table *table;
    struct table_file file;
    struct page_cache pages;
    int64_t *keys;
    size_t token_count, next_token;
    uint64_t rounds;
    double seconds[2][STATE_COUNT][SIDE_COUNT][MAX_ROUNDS]; /* For one call: a token or a prompt. */
};

static void check(embtier_status status)
{
    if (status != EMBTIER_OK) exit(cli_fail_engine());
}

/* Nothing is committed, so each open starts with no table and an empty cache. */
static void open_store(struct bench *bench)
{
    embtier_abandon(bench->store);
    check(embtier_open(&bench->options, &bench->store));
    check(embtier_attach(bench->store, "ngrams", bench->table_path, NULL, &bench->table));
    /* The first lookup opens the file and checks its samples. The peers' opening is not timed. */
    static float row[EMBTIER_MAX_DIM];
    check(embtier_lookup(bench->table, &(int64_t){0}, 1, row, NULL));
}

static const int64_t *take_tokens(struct bench *bench, size_t count)
{
    if ((bench->next_token += count) > bench->token_count)
        exit(
            cli_fail("the text has only %zu tokens; lower --warm or --rounds", bench->token_count));
    return bench->keys + (bench->next_token - count) * TOKEN_ROWS;
}

static void look_up(struct bench *bench, const struct side *side, const int64_t *keys, size_t count,
                    char *rows_out)
{
    if (side->lookup) return side->lookup(&bench->file, side->threads, keys, count, rows_out);
    embtier_call_options options;
    embtier_call_options_init(&options, sizeof options);
    options.out_type = EMBTIER_BFLOAT16;
    check(embtier_lookup(bench->table, keys, count, rows_out, &options));
}

static size_t turn_keys(bool is_prompt)
{
    return (is_prompt ? PROMPT_TOKENS : TURN_TOKENS) * TOKEN_ROWS;
}

/* Gives each side one turn: one prompt, or many tokens with a call for each. */
static void run_round(struct bench *bench, bool is_prompt, enum state state, uint64_t round,
                      const int64_t *keys)
{
    size_t count = turn_keys(is_prompt), call_keys = is_prompt ? count : TOKEN_ROWS;
    size_t row_bytes = bench->file.row_bytes;
    for (size_t turn = 0; turn < SIDE_COUNT; turn++) {
        size_t number = (turn + round) % SIDE_COUNT;
        const struct side *side = &sides[number];
        memset(side->rows, (int)number, count * row_bytes);
        page_cache_undo(&bench->pages, keys, count);
        double start = cli_seconds();
        for (size_t i = 0; i < count; i += call_keys)
            look_up(bench, side, keys + i, call_keys, side->rows + i * row_bytes);
        bench->seconds[is_prompt][state][number][round] =
            (cli_seconds() - start) * (double)call_keys / (double)count;
    }
    for (size_t i = 1; i < SIDE_COUNT; i++)
        if (memcmp(sides[i].rows, sides[0].rows, count * row_bytes) != 0)
            exit(cli_fail("%s and embtier read different rows", sides[i].name));
}

/* Each round's text is read cold, and then again. */
static void run_cold(struct bench *bench, bool is_prompt, uint64_t round)
{
    const int64_t *keys = take_tokens(bench, turn_keys(is_prompt) / TOKEN_ROWS);
    open_store(bench);
    page_cache_clear(&bench->pages);
    run_round(bench, is_prompt, COLD, round, keys);
    page_cache_use(&bench->pages, keys, turn_keys(is_prompt));
    run_round(bench, is_prompt, AGAIN, round, keys);
}

static void run_warm(struct bench *bench, uint64_t warm_tokens)
{
    open_store(bench);
    page_cache_clear(&bench->pages);
    const int64_t *keys = take_tokens(bench, warm_tokens);
    for (size_t done = 0, count = warm_tokens * TOKEN_ROWS; done < count; done += turn_keys(true)) {
        cli_progress("Warming", done, count);
        look_up(bench, sides, keys + done,
                count - done < turn_keys(true) ? count - done : turn_keys(true), sides->rows);
    }
    page_cache_use(&bench->pages, keys, warm_tokens * TOKEN_ROWS);
    for (uint64_t round = 0; round < bench->rounds; round++) {
        cli_progress("Warm", round, bench->rounds);
        for (int is_prompt = 0; is_prompt < 2; is_prompt++) {
            keys = take_tokens(bench, turn_keys(is_prompt) / TOKEN_ROWS);
            run_round(bench, is_prompt, WARM, round, keys);
            page_cache_use(&bench->pages, keys, turn_keys(is_prompt));
        }
    }
    cli_progress_end();
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values, size_t count)
{
    qsort(values, count, sizeof *values, compare_doubles);
    return values[count / 2];
}

/* Returns the median time of the fastest side that looks up in that way. */
static double best_seconds(struct bench *bench, bool is_prompt, enum state state,
                           __typeof__(sides->lookup) lookup)
{
    double best = INFINITY;
    for (size_t side = 0; side < SIDE_COUNT; side++)
        if (sides[side].lookup == lookup)
            best = fmin(best, median(bench->seconds[is_prompt][state][side], bench->rounds));
    return best;
}

static void report(struct bench *bench, bool is_prompt)
{
    double units = is_prompt ? 1e3 : 1e6;
    for (enum state state = COLD; state < STATE_COUNT; state++) {
        double ours = best_seconds(bench, is_prompt, state, NULL);
        double mapped = best_seconds(bench, is_prompt, state, mmap_lookup);
        double read = best_seconds(bench, is_prompt, state, pread_lookup);
        printf("| %s | %s | %.1f | %.1f | %.1f | %.2f |\n",
               is_prompt ? "A prompt (ms)" : "A token (µs)", state_names[state], ours * units,
               mapped * units, read * units, fmin(mapped, read) / ours);
    }
}

static bool read_keys(struct bench *bench, const char *path)
{
    enum { MAX_TOKENS = 1 << 20 };
    FILE *file = fopen(path, "rb");
    if (!file) return REFUSE("cannot open '%s'", path);
    bench->keys = cli_allocate(MAX_TOKENS, TOKEN_ROWS * sizeof *bench->keys);
    bench->token_count = fread(bench->keys, TOKEN_ROWS * sizeof *bench->keys, MAX_TOKENS, file);
    fclose(file);
    return true;
}

int main(int argc, char **argv)
{
    static struct bench bench = {.rounds = 9};
    embtier_store_options_init(&bench.options, sizeof bench.options);
    uint64_t warm_tokens = 200000;
    const char *parent = NULL;
    const struct cli_flag flags[] = {
        {"dram", "SIZE", "each side's cache", .bytes = &bench.options.dram_bytes},
        {"warm", "N", "the tokens that warm the caches", .count = &warm_tokens},
        {"rounds", "N", "the turns of each side, for each figure", .count = &bench.rounds, .min = 1,
         .max = MAX_ROUNDS},
        {"dir", "DIR", "where to make the store", .text = &parent},
        {0}};
    const struct cli_usage usage = {.synopsis = "TABLE KEYS",
                                    .about = "The timed part of bench/attached.py.",
                                    .examples = "  python bench/attached.py read\n",
                                    .flags = flags,
                                    .operand_count = 2};
    snprintf(cli_name, sizeof cli_name, "attached_bench");
    char **operands = cli_parse(&usage, argc, argv);
    bench.table_path = operands[0];
    if (!read_keys(&bench, operands[1]) || !(bench.options.path = cli_scratch(parent)))
        return CLI_FAILED;
    open_store(&bench);
    embtier_table_info info;
    check(embtier_get_table_info(bench.table, &info, sizeof info));
    if (!peers_open(&bench.file, bench.table_path, info.attached_rows, 2 * info.dim))
        return CLI_FAILED;
    page_cache_init(&bench.pages, &bench.file, bench.options.dram_bytes,
                    bench.token_count * TOKEN_ROWS);
    for (size_t i = 0; i < SIDE_COUNT; i++) {
        sides[i].rows = cli_allocate(turn_keys(true), bench.file.row_bytes);
        if (sides[i].threads == 0) sides[i].threads = (int)bench.options.threads;
    }

    for (uint64_t round = 0; round < bench.rounds; round++) {
        cli_progress("Cold", round, bench.rounds);
        run_cold(&bench, false, round);
        run_cold(&bench, true, round);
    }
    run_warm(&bench, warm_tokens);
    printf("A table of %s, with caches of %s; the peers' ended at %s.\n",
           cli_bytes(bench.file.bytes).text, cli_bytes(bench.options.dram_bytes).text,
           cli_bytes(page_cache_resident_bytes(&bench.pages)).text);
    printf("Medians of %s rounds. All sides read the same rows.\n", cli_count(bench.rounds).text);
    puts("\n| Call | State | embtier | Best mmap | Best `pread` | Ratio "
         "|\n|---|---|---|---|---|---|");
    report(&bench, false);
    report(&bench, true);
    page_cache_clear(&bench.pages);
    embtier_abandon(bench.store);
    return CLI_OK;
}
