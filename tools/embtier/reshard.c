/* embtier reshard: spreads the rows of some stores over another number of them. */
#include "commands.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

struct stores {
    const char **paths;
    size_t count;
};

/* The totals that the engine reports during a reshard. */
struct totals {
    uint64_t keys;
    double missing_share;
};

static volatile sig_atomic_t caught_signal;

static void on_signal(int number)
{
    caught_signal = number;
}

static bool should_stop(void *context)
{
    (void)context;
    return caught_signal != 0;
}

/* Turns signals into an interrupt, so that the engine removes its partial stores before the program
 * exits. */
static void catch_signals(void)
{
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        if (signal(numbers[i], on_signal) == SIG_IGN) signal(numbers[i], SIG_IGN);
    embtier_set_interrupt_check(should_stop, NULL);
}

static void on_progress(void *context, uint64_t rows_done, uint64_t rows_total)
{
    ((struct totals *)context)->keys = rows_done;
    cli_progress("Resharding", rows_done, rows_total);
    if (rows_done == rows_total) cli_progress_wait("Committing");
}

/* Moves the two lists of stores out of argv, so that a switch may stand inside either list. Only
 * switches remain. Returns the new argc. */
static int take_lists(int argc, char **argv, struct stores *sources, struct stores *targets)
{
    struct stores *list = sources;
    int kept = 1;
    for (int i = 1; i < argc; i++) {
        const char *word = argv[i];
        if (strcmp(word, "--into") == 0) {
            list = targets;
        } else if (strncmp(word, "--into=", strlen("--into=")) == 0) {
            list = targets;
            list->paths[list->count++] = word + strlen("--into=");
        } else if (word[0] == '-' && word[1] != '\0') {
            argv[kept++] = argv[i];
        } else {
            list->paths[list->count++] = list == targets && word[0] == '-' ? NULL : word;
        }
    }
    argv[kept] = NULL;
    return kept;
}

static int report(struct stores sources, struct stores targets, const struct totals *totals)
{
    uint64_t keys = totals->keys;
    cli_progress_end();
    if (!cli_json) {
        printf("Read %s keys from %zu %s, and made:\n", cli_count(keys).text, sources.count,
               sources.count == 1 ? "store" : "stores");
        for (size_t t = 0; t < targets.count; t++) {
            if (!targets.paths[t]) continue;
            printf("  shard %zu of %zu: ", t, targets.count);
            cli_print_text(stdout, targets.paths[t]);
            putchar('\n');
        }
        return CLI_OK;
    }
    json_t *from = json_array(), *into = json_array();
    for (size_t s = 0; s < sources.count; s++)
        json_array_append_new(from, cli_json_text(sources.paths[s]));
    for (size_t t = 0; t < targets.count; t++)
        json_array_append_new(into, cli_json_text(targets.paths[t]));
    const struct cli_field fields[] = {{"from", from},
                                       {"into", into},
                                       {"keys", cli_json_count(keys)},
                                       {"missing_share", json_real(totals->missing_share)},
                                       {0}};
    return cli_print_json(cli_json_object(fields));
}

static int run(struct stores sources, struct stores targets, bool drop_meta, bool partial)
{
    struct totals totals = {0};
    embtier_reshard_options options;
    embtier_reshard_options_init(&options, sizeof options);
    options.context = &totals;
    options.missing_share_out = &totals.missing_share;
    options.on_progress = on_progress;
    options.drop_meta = drop_meta;
    options.partial = partial;
    catch_signals();
    cli_progress_wait("Opening");
    embtier_status status =
        embtier_reshard(sources.paths, sources.count, targets.paths, targets.count, &options);
    if (status == EMBTIER_OK) return report(sources, targets, &totals);
    cli_progress_end();
    if (caught_signal) {
        signal(caught_signal, SIG_DFL);
        raise(caught_signal);
    }
    return cli_fail_engine();
}

int reshard_main(int argc, char **argv)
{
    bool drop_meta = false, partial = false;
    const struct cli_flag flags[] = {
        /* This entry exists for --help. take_lists consumes the flag itself. */
        {"into", "STORE...", "the new stores, in order of rank; - leaves one out",
         .text = &(const char *){NULL}},
        {"drop-meta", NULL, "give the new stores no commit meta, as when the sources' differs",
         .on = &drop_meta},
        {"partial", NULL, "allow sources that are only some of the shards", .on = &partial},
        {0}};
    const struct cli_usage usage = {
        .synopsis = "STORE... --into STORE...",
        .about =
            "Spreads the last commits of all the shards of a run over new stores, one for each\n"
            "rank. Every table carries over, with its optimizer state, counts, timestamps and\n"
            "step. The sources stay as they are. The new directories must be absent or empty,\n"
            "and a failure leaves none of them.",
        .examples = "  embtier reshard old/0 old/1 --into new/0 new/1 new/2\n"
                    "  embtier reshard old/* --into whole          # one store, to serve\n"
                    "  embtier reshard old/* --into - /ssd/new -   # only rank 1's, of three\n",
        .flags = flags};
    const char **paths = cli_allocate(2 * (size_t)argc, sizeof *paths);
    struct stores sources = {.paths = paths}, targets = {.paths = paths + argc};
    cli_parse(&usage, take_lists(argc, argv, &sources, &targets), argv);
    if (sources.count == 0 || targets.count == 0)
        cli_usage_error("%s missing: %s %s",
                        sources.count ? "the new stores are" : "the sources are", cli_name,
                        usage.synopsis);
    int status = run(sources, targets, drop_meta, partial);
    free(paths);
    return status;
}
