/* The flags of tierbench plan. */
#include "plan.h"
#include "tensors/value.h"

#include <string.h>
#include <strings.h>

enum { MAX_CURRENCY_BYTES = 24 };

/* Parses a comma-separated list of sizes, dropping duplicates. NULL text means the single size
 * 0. */
static void parse_sizes(struct size_list *list, const char *flag, const char *text)
{
    if (!text) list->count = 1;
    for (const char *item = text; item; item = strchr(item, ','), item += item != NULL) {
        char word[64];
        uint64_t bytes;
        item += strspn(item, " ");
        snprintf(word, sizeof word, "%.*s", (int)strcspn(item, ","), item);
        if (embtier_parse_size(word, &bytes) != EMBTIER_OK)
            cli_usage_error("--%s: %s", flag, embtier_last_error());
        size_t place = 0;
        while (place < list->count && list->bytes[place] != bytes) place++;
        if (place == MAX_LIST_SIZES)
            cli_usage_error("--%s lists over %d sizes; leave some out", flag, MAX_LIST_SIZES);
        list->bytes[place] = bytes;
        list->count += place == list->count;
    }
}

static void check_sizes(const struct plan_options *options)
{
    bool has_pmem = false;
    for (size_t p = 0; p < options->pmem.count; p++) {
        has_pmem |= options->pmem.bytes[p] > 0;
        for (size_t g = 0; g < options->gpu.count; g++)
            run_check_tiers(options->gpu.bytes[g], EMBTIER_MIN_DRAM_BYTES, options->pmem.bytes[p]);
        for (size_t d = 0; d < options->dram.count; d++)
            run_check_tiers(0, options->dram.bytes[d], options->pmem.bytes[p]);
    }
    run_check_pmem(&options->run, has_pmem);
    size_t sizes = options->gpu.count * options->pmem.count *
                   (options->dram.count ? options->dram.count : MAX_DEFAULT_SIZES);
    if (sizes > MAX_SIZES)
        cli_usage_error("--gpu, --dram and --pmem make %zu sizes, and the limit is %d; leave some "
                        "out",
                        sizes, MAX_SIZES);
}

static void check_serving(const struct plan_options *options)
{
    if (options->serves && options->run.trains)
        cli_usage_error("--serve plans replicas that are only looked up; leave out --mode train");
    if (options->serves && has_tier(&options->gpu))
        cli_usage_error("'embtier serve' has no GPU cache; leave out --gpu or --serve");
}

void plan_check_currency(const struct plan *plan)
{
    const struct plan_options *options = &plan->options;
    if (strcasecmp(options->currency, "USD") == 0 || strcmp(options->currency, "$") == 0) return;
    for (enum figure figure = PRICE_GPU; figure <= PRICE_MACHINE; figure++) {
        const char *name = figure_infos[figure].name + strlen("price_");
        if ((figure == PRICE_GPU && !has_tier(&options->gpu)) ||
            (figure == PRICE_PMEM && !has_tier(&options->pmem)) ||
            plan->profile.values[figure] != figure_infos[figure].assumed ||
            (options->prices && strcasestr(options->prices, name)))
            continue;
        cli_usage_error("the default price %s=%g is in USD, not in %s; give yours with --prices",
                        name, figure_infos[figure].assumed, options->currency);
    }
}

void plan_parse_flags(struct plan_options *options, int argc, char **argv)
{
    const char *gpu = NULL, *dram = NULL, *pmem = NULL;
    int policy = 0;
    bool has_policy = false, has_hit_rate = false;
    options->commit_interval_s = 3600;
    options->currency = "USD";
    const struct cli_flag flags[] = {
        {"dram", "LIST", "sizes such as 1GiB,4GiB (default: up to what holds all ids)",
         .text = &dram},
        {"pmem", "LIST", "sizes to try with each of those; 0 is none", .text = &pmem},
        {"gpu", "LIST", "likewise", .text = &gpu},
        {"policy", "P", "{list} (default: compare them all)",
         .choices = embtier_names(EMBTIER_LIST_POLICIES), .choice = &policy, .given = &has_policy},
        {"target-hit-rate", "R",
         "recommend the cheapest sizes whose steady state reaches this, such as 0.95",
         .real = &options->target_hit_rate, .given = &has_hit_rate},
        {"target-ids-per-s", "N", "or this, such as 5M; the SSD's wear is then for this rate",
         .count = &options->target_ids_per_s, .min = 1, .max = 1e12},
        {"serve", NULL, "plan replicas of 'embtier serve' for that rate, with room for a publish",
         .on = &options->serves},
        {"table-rows", "N", "if the table has more rows than the trace names",
         .count = &options->table_rows, .min = 1, .max = 0x1p40},
        {"commit-every", "S", "seconds between commits in training (default 3600)",
         .real = &options->commit_interval_s, .min = 0.001, .max = 1e9},
        {"profile", "FILE", "the machine, as 'tierbench probe' writes it (default: probe this one)",
         .text = &options->profile_path},
        {"prices", "LIST",
         "of a bare machine and of a GiB (machine=2000,gpu=300,dram=8,pmem=4,ssd=0.15)",
         .text = &options->prices},
        {"currency", "NAME", "that the prices are in (USD)", .text = &options->currency},
        {"html", "FILE", "also write a page with charts", .text = &options->html_path},
        {"verify", NULL, "then run the real engine at the recommended point",
         .on = &options->verifies},
        {"dir", "DIR", "on the disk to probe and verify with (default: the current one)",
         .text = &options->run.directory},
        {0}};
    const struct cli_usage usage = {
        .synopsis = "(--trace FILE [--columns A,B] | --keys N --zipf S)\n"
                    "                      --dim D --batch B [FLAGS]",
        .about = "Plays the workload's keys through the engine's policies, at many sizes, and\n"
                 "predicts hit rate, speed, memory, SSD wear and cost. It stores no rows for them.",
        .examples = "  tierbench plan --trace clicks.csv --columns user,item --dim 64 --batch 4096 "
                    "--html plan.html\n"
                    "  tierbench plan --trace day_0.gz --columns 15-40 --dim 16 --batch 4096 "
                    "--mode train --target-hit-rate 0.9 --verify\n"
                    "  tierbench plan --keys 100M --zipf 1.05 --dim 128 --batch 16384 --dram "
                    "1GiB,4GiB --gpu 0,2GiB --profile server.json\n",
        .flags = flags};
    run_parse_flags(&options->run, &usage, &(bool){true}, argc, argv);

    if (has_hit_rate && (options->target_hit_rate <= 0 || options->target_hit_rate > 1))
        cli_usage_error("--target-hit-rate is above 0 and at most 1, as in 0.95 for 95%%; not %g",
                        options->target_hit_rate);
    if (options->table_rows && !options->run.trace.path)
        cli_usage_error("--table-rows needs --trace; with generated ids the table has --keys rows");
    if (options->table_rows && options->run.table_count > 1)
        cli_usage_error(
            "--table-rows is for one table; give each of the %zu its \"rows\" in --tables",
            options->run.table_count);
    if (options->table_rows) options->run.tables->rows = options->table_rows;
    options->first_policy = (embtier_policy)policy;
    options->policy_count =
        has_policy ? 1 : (size_t)name_index(embtier_names(EMBTIER_LIST_POLICIES), NULL);
    parse_sizes(&options->gpu, "gpu", gpu);
    parse_sizes(&options->pmem, "pmem", pmem);
    if (dram) parse_sizes(&options->dram, "dram", dram);
    check_sizes(options);
    check_serving(options);
    if (!*options->currency || strlen(options->currency) > MAX_CURRENCY_BYTES)
        cli_usage_error("--currency is a name of 1 to %d bytes, such as EUR", MAX_CURRENCY_BYTES);
}
