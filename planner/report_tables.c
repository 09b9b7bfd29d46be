/* Builds the tables that the text and HTML reports share. */
#include "report.h"

#include "number_text.h"

#include <string.h>

const char report_legend[] =
    "A hit rate is the share of each batch's distinct ids that are found in memory. Steady hits "
    "and Ids a second are for one machine after a long run. Where the workload leaves room for "
    "doubt they are a range, and targets and prices go by its low end.";

const char report_details_legend[] =
    "Hits and the columns beside them are the replay's own figures, from empty caches. New ids "
    "were not seen before, so they "
    "miss in any cache. Reads are SSD requests for the mean batch of the second half, and for its "
    "worst.";

static void add_cell(struct table_row *row, const char *title, struct cli_number cell)
{
    row->titles[row->count] = title;
    row->cells[row->count++] = cell;
}

static struct cli_number range_text(struct cli_number low, struct cli_number high)
{
    struct cli_number range;
    snprintf(range.text, sizeof range.text, "%.13s to %.13s", low.text, high.text);
    return strcmp(low.text, high.text) ? range : low;
}

static struct table_row sizes_row(const struct plan *plan, const struct point *point)
{
    struct table_row row = {.is_choice = point == &plan->best};
    if (has_tier(&plan->options.gpu)) add_cell(&row, "GPU cache", cli_bytes(point->gpu_bytes));
    add_cell(&row, "Cache", cli_bytes(point->dram_bytes));
    if (has_tier(&plan->options.pmem)) add_cell(&row, "PMEM", cli_bytes(point->pmem_bytes));
    return row;
}

static struct table_row choice_row(const struct plan *plan, const struct point *point)
{
    struct table_row row = sizes_row(plan, point);
    const struct steady *bought = &point->steady[plan->outlook];
    if (plan->options.serves) add_cell(&row, "Replicas", cli_count(bought->machines));
    add_cell(&row, "Price", amount_text(bought->price));
    const struct steady *low = &point->steady[OUTLOOK_LOW], *high = &point->steady[OUTLOOK_HIGH];
    add_cell(&row, "Steady hits",
             range_text(percent_text(low->hit_rate), percent_text(high->hit_rate)));
    add_cell(&row, "Ids a second",
             range_text(rate_text(low->ids_per_s), rate_text(high->ids_per_s)));
    add_cell(&row, "RAM", cli_bytes(point->ram_bytes + point->publish_ram_bytes));
    add_cell(&row, "SSD", cli_bytes(point->drive_bytes));
    return row;
}

static struct table_row details_row(const struct plan *plan, const struct point *point)
{
    struct table_row row = sizes_row(plan, point);
    bool gpu = has_tier(&plan->options.gpu), pmem = has_tier(&plan->options.pmem);
    add_cell(&row, "Hits", percent_text(point->hit_rate));
    if (gpu) add_cell(&row, "In GPU", percent_text(point->gpu_hit_rate));
    if (gpu || pmem) add_cell(&row, "In DRAM", percent_text(point->dram_hit_rate));
    if (pmem) add_cell(&row, "In PMEM", percent_text(point->pmem_hit_rate));
    add_cell(&row, "In second half", percent_text(point->warm_hit_rate));
    add_cell(&row, "New ids", percent_text(point->first_miss_rate));
    add_cell(&row, "Ids a second", rate_text(point->ids_per_s));
    add_cell(&row, "Reads", amount_text(point->mean_batch_reads));
    add_cell(&row, "Most reads", amount_text(point->worst_batch_reads));
    if (plan->options.run.trains)
        add_cell(&row, "TB written a day", amount_text(point->written_bytes_per_day / 1e12));
    return row;
}

static struct table table_for(size_t row_count)
{
    return (struct table){.rows = cli_allocate(row_count, sizeof(struct table_row))};
}

struct table report_points(const struct plan *plan, embtier_policy policy, bool in_detail)
{
    struct table table = table_for(plan->size_count + 1);
    const struct point *points =
        &plan->points[(policy - plan->options.first_policy) * plan->size_count];
    const struct point *best = plan->has_best && plan->best.policy == policy ? &plan->best : NULL;
    struct table_row (*row_of)(const struct plan *, const struct point *) =
        in_detail ? details_row : choice_row;
    for (const struct point *point = points; point < points + plan->size_count; point++) {
        bool in_line =
            best && point->gpu_bytes == best->gpu_bytes && point->pmem_bytes == best->pmem_bytes;
        bool is_best = in_line && point->dram_bytes == best->dram_bytes;
        /* Only the default sizes have a choice between them, and they are in rising order. */
        if (is_best ||
            (in_line && !plan->options.dram.count && point->dram_bytes > best->dram_bytes)) {
            table.rows[table.count++] = row_of(plan, best);
            best = NULL;
        }
        if (!is_best) table.rows[table.count++] = row_of(plan, point);
    }
    return table;
}

struct table report_tables(const struct plan *plan)
{
    const struct run_options *run = &plan->options.run;
    struct table table = table_for(run->table_count);
    table.label_title = "Table";
    for (size_t t = 0; t < run->table_count; t++) {
        const struct plan_table *seen = &plan->tables[t];
        const struct point_table *predicted =
            &(plan->has_best ? &plan->best : plan->points)->tables[t];
        struct table_row *row = &table.rows[table.count++];
        row->label = run->tables[t].name;
        if (plan->has_best)
            add_cell(row, "Hits in second half", percent_text(predicted->warm_hit_rate));
        add_cell(row, "Dim", cli_count(run->tables[t].description.dim));
        add_cell(row, "Rows", cli_count(seen->rows));
        add_cell(row, "Rows used", cli_count(seen->distinct_ids));
        add_cell(row, "Share of ids",
                 percent_text((double)seen->ids / (double)plan->sample.total.ids));
        add_cell(row, "Index", cli_bytes(predicted->index_bytes));
        add_cell(row, "Disk", cli_bytes(predicted->disk_bytes));
    }
    return table;
}

static struct cli_number memory_text(double bytes)
{
    return cli_bytes((uint64_t)bytes);
}

struct table report_verified(const struct plan *plan)
{
    const struct point *best = &plan->best;
    const struct {
        const char *label, *field;
        double predicted;
        struct cli_number (*to_text)(double);
    } figures[] = {{"Hit rate", "hit_rate", best->hit_rate, percent_text},
                   {"Ids a second", "ids_per_s", best->ids_per_s, rate_text},
                   {"RAM", "peak_rss_bytes", (double)best->ram_bytes, memory_text},
                   {"SSD reads", "ssd_reads", best->ssd_reads, amount_text}};
    struct table table = table_for(COUNT_OF(figures));
    table.label_title = "From empty caches";
    for (size_t i = 0; i < COUNT_OF(figures); i++) {
        double predicted = figures[i].predicted,
               measured = json_number_value(json_object_get(plan->measured, figures[i].field));
        struct cli_number error;
        if (figures[i].to_text == percent_text)
            snprintf(error.text, sizeof error.text, "%+.1f points", 100 * (predicted - measured));
        else
            snprintf(error.text, sizeof error.text, "%+.0f%%", 100 * (predicted / measured - 1));
        struct table_row *row = &table.rows[table.count++];
        row->label = figures[i].label;
        add_cell(row, "Predicted", figures[i].to_text(predicted));
        add_cell(row, "Measured", figures[i].to_text(measured));
        add_cell(row, "Error", error);
    }
    return table;
}

struct table report_profile(const struct profile *profile)
{
    struct table table = table_for(FIGURE_COUNT);
    table.label_title = "Figure";
    for (int figure = 0; figure < FIGURE_COUNT; figure++) {
        struct cli_number value, source;
        snprintf(value.text, sizeof value.text, "%.10g", profile->values[figure]);
        snprintf(source.text, sizeof source.text, "%s", profile_source(profile, figure));
        struct table_row *row = &table.rows[table.count++];
        row->label = figure_infos[figure].words;
        add_cell(row, "Value", value);
        add_cell(row, "Source", source);
    }
    return table;
}
