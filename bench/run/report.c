/* Prints the result of tierbench run, for people or as JSON. */
#include "run.h"
#include "tools/common/cli.h"

#include <sys/param.h>
#include <sys/resource.h>

/* getrusage is only the fallback, because it includes the peak of the process that forked this
 * one. */
static uint64_t peak_rss_bytes(void)
{
    uint64_t bytes = cli_process_bytes(0, "VmHWM:");
    struct rusage usage;
    return bytes || getrusage(RUSAGE_SELF, &usage) != 0 ? bytes : (uint64_t)usage.ru_maxrss * 1024;
}

static double hit_rate(const struct run_result *result)
{
    return 1 - (double)result->stats.misses / (double)result->batch_distinct_ids;
}

static double ids_per_s(const struct run_result *result)
{
    return (double)result->ids / result->batches.total_s;
}

static json_t *tiers_json(const struct run_result *result)
{
    json_t *tiers = json_object();
    for (const embtier_tier_stats *tier = result->tiers; tier < result->tiers + result->tier_count;
         tier++) {
        const struct cli_field fields[] = {{"hits", cli_json_count(tier->hits)},
                                           {"rows", cli_json_count(tier->rows)},
                                           {"bytes", cli_json_count(tier->bytes)},
                                           {"promotions", cli_json_count(tier->promotions)},
                                           {"demotions", cli_json_count(tier->demotions)},
                                           {"seconds", json_real(tier->seconds)},
                                           {"emulated", json_boolean(tier->emulated)},
                                           {0}};
        json_object_set_new(tiers, tier->name, cli_json_object(fields));
    }
    return tiers;
}

static uint64_t rows_of(const struct run_options *options, const struct run_result *result,
                        size_t t)
{
    return MAX(options->tables[t].rows, result->distinct_ids[t]);
}

/* A table with no ids has no misses. */
static double table_hit_rate(const struct table_result *table)
{
    return 1 - (double)table->stats.misses / (double)MAX(table->batch_distinct_ids, 1);
}

static json_t *tables_json(const struct run_options *options, const struct run_result *result)
{
    json_t *tables = json_object();
    for (size_t t = 0; t < options->table_count; t++) {
        const struct table_result *table = &result->tables[t];
        const struct cli_field fields[] = {
            {"hit_rate", json_real(table_hit_rate(table))},
            {"batch_distinct_ids", cli_json_count(table->batch_distinct_ids)},
            {"misses", cli_json_count(table->stats.misses)},
            {"ssd_index_bytes", cli_json_count(table->stats.ssd_index_bytes)},
            {"disk_bytes", cli_json_count(table->stats.disk_bytes)},
            {0}};
        json_t *json = run_table_json(&options->tables[t], table->ids, result->distinct_ids[t],
                                      rows_of(options, result, t));
        json_object_update_new(json, cli_json_object(fields));
        json_object_set_new(tables, options->tables[t].name, json);
    }
    return tables;
}

static int print_json(const struct run_options *options, const struct run_result *result)
{
    const embtier_stats *stats = &result->stats;
    uint64_t distinct_ids = 0;
    for (size_t t = 0; t < options->table_count; t++) distinct_ids += result->distinct_ids[t];
    const struct cli_field fields[] = {
        {"ids", cli_json_count(result->ids)},
        {"distinct_ids", cli_json_count(distinct_ids)},
        {"ids_per_s", json_real(ids_per_s(result))},
        {"hit_rate", json_real(hit_rate(result))},
        {"p50_ms", json_real(latency_percentile_ms(&result->batches, 50))},
        {"p99_ms", json_real(latency_percentile_ms(&result->batches, 99))},
        {"peak_rss_bytes", cli_json_count(peak_rss_bytes())},
        {"ssd_reads", cli_json_count(stats->ssd_reads)},
        {"ssd_rows_read", cli_json_count(stats->ssd_rows_read)},
        {"ssd_bytes_read", cli_json_count(stats->ssd_bytes_read)},
        {"ssd_bytes_written", cli_json_count(stats->ssd_bytes_written)},
        {"ssd_index_bytes", cli_json_count(stats->ssd_index_bytes)},
        {"packed_rows", cli_json_count(stats->packed_rows)},
        {"batches", cli_json_count(result->batches.count)},
        {"batch_distinct_ids", cli_json_count(result->batch_distinct_ids)},
        {"misses", cli_json_count(stats->misses)},
        {"tiers", tiers_json(result)},
        {"engine_s", json_real(result->batches.total_s)},
        {"wall_s", json_real(result->wall_s)},
        {"load_s", json_real(result->load_s)},
        {"open_s", json_real(result->open_s)},
        {"commit_s", json_real(result->commit_s)},
        {"mode", json_string(options->trains ? "train" : "lookup")},
        {"optimizer", cli_json_text(options->optimizer_name)},
        {"dim", options->dim ? cli_json_count(options->dim) : json_null()},
        {"tables", tables_json(options, result)},
        {"batch", cli_json_count(options->batch_ids)},
        {"batch_fits", json_boolean(result->batch_fits)},
        {"gpu_bytes", cli_json_count(options->store.gpu_bytes)},
        {"dram_bytes", cli_json_count(options->store.dram_bytes)},
        {"pmem_bytes", cli_json_count(options->store.pmem_bytes)},
        {"policy", json_string(stats->policy)},
        {"threads", cli_json_count(stats->threads)},
        {"io_path", json_string(stats->io_path)},
        {"direct_io", json_boolean(stats->direct_io)},
        {"simd_path", json_string(stats->simd_path)},
        {"huge_pages", json_boolean(stats->huge_pages)},
        {"store", cli_json_text(result->store_is_kept ? options->store.path : NULL)},
        {0}};
    return cli_print_json(cli_json_object(fields));
}

static void print_tables(const struct run_options *options, const struct run_result *result)
{
    printf("\n%6s%10s%15s%15s%10s%11s  %s\n", "Dim", "Type", "Rows", "Ids", "Hit rate", "Disk",
           "Table");
    for (size_t t = 0; t < options->table_count; t++) {
        const struct description *description = &options->tables[t].description;
        const struct table_result *table = &result->tables[t];
        char hits[16] = "-";
        if (table->ids) snprintf(hits, sizeof hits, "%.1f%%", 100 * table_hit_rate(table));
        printf("%6u%10s%15s%15s%10s%11s  ", description->dim,
               cli_row_type_name(description->row_type),
               cli_count(rows_of(options, result, t)).text, cli_count(table->ids).text, hits,
               cli_bytes(table->stats.disk_bytes).text);
        cli_print_text(stdout, options->tables[t].name);
        putchar('\n');
    }
}

static void print_text(const struct run_options *options, const struct run_result *result)
{
    const embtier_stats *stats = &result->stats;
    printf("Workload  %s ids in %s batches, on %s rows", cli_count(result->ids).text,
           cli_count(result->batches.count).text, cli_count(stats->rows).text);
    if (options->dim) printf(" of dim %u", options->dim);
    if (options->table_count > 1) printf(" in %zu tables", options->table_count);
    printf("; %s, %s\n", options->trains ? "train" : "lookup",
           options->optimizer_name ? options->optimizer_name : "several optimizers");
    printf("Engine    ");
    if (options->store.gpu_bytes) printf("%s of GPU, ", cli_bytes(options->store.gpu_bytes).text);
    printf("%s of DRAM, ", cli_bytes(options->store.dram_bytes).text);
    if (options->store.pmem_bytes)
        printf("%s of PMEM, ", cli_bytes(options->store.pmem_bytes).text);
    printf("%s, %u thread%s, %s, %s\n", stats->policy, stats->threads,
           stats->threads == 1 ? "" : "s", stats->simd_path, stats->io_path);
    printf("Speed     %s ids/s; a batch takes %.3f ms (p50), %.3f ms (p99)\n",
           cli_count((uint64_t)ids_per_s(result)).text, latency_percentile_ms(&result->batches, 50),
           latency_percentile_ms(&result->batches, 99));
    printf("Hit rate  %.1f%% of each batch's distinct ids, from cold\n", 100 * hit_rate(result));
    printf("SSD       %s rows in %s reads; %s written\n", cli_count(stats->ssd_rows_read).text,
           cli_count(stats->ssd_reads).text, cli_bytes(stats->ssd_bytes_written).text);
    printf("Memory    %s at the peak; the SSD's index takes %s, with %s rows packed\n",
           cli_bytes(peak_rss_bytes()).text, cli_bytes(stats->ssd_index_bytes).text,
           cli_count(stats->packed_rows).text);

    printf("\n%-5s%15s%14s%11s%13s%13s%9s\n", "Tier", "Ids served", "Rows", "Size", "Promoted",
           "Demoted", "Seconds");
    bool emulated = false;
    for (const embtier_tier_stats *tier = result->tiers; tier < result->tiers + result->tier_count;
         tier++) {
        printf("%-5s%15s%14s%11s%13s%13s%9.3f\n", tier->name, cli_count(tier->hits).text,
               cli_count(tier->rows).text, cli_bytes(tier->bytes).text,
               cli_count(tier->promotions).text, cli_count(tier->demotions).text, tier->seconds);
        emulated |= tier->emulated;
    }
    if (options->table_paths.count) print_tables(options, result);
    if (emulated) printf("\nPMEM is emulated by an ordinary file, so it has DRAM's speed.\n");
    if (result->store_is_kept) {
        printf("\nThe store is kept in ");
        cli_print_text(stdout, options->store.path);
        putchar('\n');
    }
}

int run_report(const struct run_options *options, const struct run_result *result)
{
    cli_progress_end();
    if (!result->stats.direct_io)
        cli_note("this file system refuses O_DIRECT, so the page cache may have served the SSD's "
                 "reads; name another disk with --dir");
    if (cli_json) return print_json(options, result);
    print_text(options, result);
    return CLI_OK;
}
