/* Builds the table cells and sentences that the text and HTML reports share. */
#include "report.h"

#include "number_text.h"

#include <inttypes.h>
#include <stdarg.h>
#include <string.h>

const char report_legend[] =
    "Hit rates are shares of each batch's distinct ids. They and Ids/s count from cold caches, "
    "and Warm is the second half alone. First is the misses of ids not seen before, which no "
    "cache saves. Reads and Worst are SSD requests for the mean and the worst warm batch. Drive "
    "is the SSD to buy: Disk, or more where its endurance needs it.";

static void add_cell(struct table_row *row, const char *title, struct cli_number cell)
{
    row->titles[row->count] = title;
    row->cells[row->count++] = cell;
}

static bool has_tier(const struct size_list *sizes)
{
    return sizes->count > 1 || sizes->bytes[0] > 0;
}

struct table_row report_point_row(const struct plan *plan, const struct point *point)
{
    struct table_row row = {0};
    bool gpu = has_tier(&plan->options.gpu), pmem = has_tier(&plan->options.pmem);
    if (gpu) add_cell(&row, "GPU", cli_bytes(point->gpu_bytes));
    add_cell(&row, "DRAM", cli_bytes(point->dram_bytes));
    if (pmem) add_cell(&row, "PMEM", cli_bytes(point->pmem_bytes));
    add_cell(&row, "Hits", percent_text(point->hit_rate));
    if (gpu) add_cell(&row, "In GPU", percent_text(point->gpu_hit_rate));
    if (gpu || pmem) add_cell(&row, "In DRAM", percent_text(point->dram_hit_rate));
    if (pmem) add_cell(&row, "In PMEM", percent_text(point->pmem_hit_rate));
    add_cell(&row, "Warm", percent_text(point->warm_hit_rate));
    add_cell(&row, "First", percent_text(point->first_miss_rate));
    add_cell(&row, "Reads", amount_text(point->mean_batch_reads));
    add_cell(&row, "Worst", amount_text(point->worst_batch_reads));
    add_cell(&row, "Ids/s", rate_text(point->ids_per_s));
    add_cell(&row, "RAM", cli_bytes(point->ram_bytes));
    add_cell(&row, "Disk", cli_bytes(point->disk_bytes));
    if (plan->options.run.trains) {
        add_cell(&row, "TB/day", amount_text(point->written_bytes_per_day / 1e12));
        add_cell(&row, "Drive", cli_bytes(point->drive_bytes));
    }
    add_cell(&row, "Cost", amount_text(point->cost));
    return row;
}

static struct cli_number memory_text(double bytes)
{
    return cli_bytes((uint64_t)bytes);
}

struct table_row report_verified_row(const struct plan *plan, size_t figure)
{
    const struct point *best = &plan->best;
    const struct {
        struct cli_number label;
        const char *field;
        double predicted;
        struct cli_number (*to_text)(double);
    } figures[VERIFIED_FIGURES] = {
        {{"Hit rate"}, "hit_rate", best->hit_rate, percent_text},
        {{"Ids/s"}, "ids_per_s", best->ids_per_s, rate_text},
        {{"RAM"}, "peak_rss_bytes", (double)best->ram_bytes, memory_text},
        {{"SSD reads"}, "ssd_reads", best->ssd_reads, amount_text}};
    double predicted = figures[figure].predicted,
           measured = json_number_value(json_object_get(plan->measured, figures[figure].field));
    struct table_row row = {0};
    struct cli_number error;
    if (figures[figure].to_text == percent_text)
        snprintf(error.text, sizeof error.text, "%+.1f points", 100 * (predicted - measured));
    else
        snprintf(error.text, sizeof error.text, "%+.0f%%", 100 * (predicted / measured - 1));
    add_cell(&row, "", figures[figure].label);
    add_cell(&row, "Predicted", figures[figure].to_text(predicted));
    add_cell(&row, "Measured", figures[figure].to_text(measured));
    add_cell(&row, "Error", error);
    return row;
}

static void append(struct sentence *sentence, const char *format, ...) CLI_PRINTF(2);
static void append(struct sentence *sentence, const char *format, ...)
{
    size_t length = strlen(sentence->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(sentence->text + length, sizeof sentence->text - length, format, arguments);
    va_end(arguments);
}

struct sentence report_workload(const struct plan *plan)
{
    const struct run_options *run = &plan->options.run;
    const struct sample *sample = &plan->sample;
    struct sentence sentence = {{0}};
    if (run->trace.path)
        append(&sentence, "%.300s",
               strcmp(run->trace.path, "-") ? run->trace.path : "Standard input");
    else
        append(&sentence, "Zipf %g", run->exponent);
    if (run->column_list) append(&sentence, ", columns %.300s", run->column_list);
    append(&sentence, ": %s ids in batches of %s; %s%s are distinct. ",
           cli_count(sample->total.ids).text, cli_count(run->batch_ids).text,
           sample->one_in > 1 ? "about " : "", cli_count(plan->distinct_ids).text);
    append(&sentence, "%s %s rows", run->trains ? "Training" : "Lookups of",
           cli_count(plan->table_rows).text);
    if (run->dim) append(&sentence, " of dim %u", run->dim);
    if (run->table_count > 1) append(&sentence, " in %zu tables", run->table_count);
    if (run->optimizer_name) append(&sentence, " with %s", run->optimizer_name);
    append(&sentence, ", on %u thread%s.", run->store.threads, run->store.threads == 1 ? "" : "s");
    return sentence;
}

/* Appends whether the figures from first to last were measured, assumed, or some of each. */
static void append_source(struct sentence *sentence, const struct profile *profile,
                          const char *what, enum figure first, enum figure last)
{
    int measured = 0, count = (int)(last - first) + 1;
    for (enum figure figure = first; figure <= last; figure++)
        measured += profile_is_measured(profile, figure);
    append(sentence, "%s %s; ", what,
           measured == count ? "measured"
           : measured        ? "partly assumed"
                             : "assumed");
}

struct sentence report_sources(const struct plan *plan)
{
    const struct profile *profile = &plan->profile;
    struct sentence sentence = {{0}};
    if (plan->options.profile_path)
        append(&sentence, "From %.300s: ", plan->options.profile_path);
    else
        append(&sentence, "This one: ");
    append_source(&sentence, profile, "CPU", THREAD_GAIN, READ_REQUEST_NS);
    append_source(&sentence, profile, "DRAM", DRAM_NS, FIRST_TOUCH_NS_PER_KIB);
    append_source(&sentence, profile, "SSD", SSD_LATENCY_US, SSD_WRITE_MB_PER_S);
    if (has_tier(&plan->options.pmem))
        append_source(&sentence, profile, "PMEM", PMEM_SLOWDOWN, PMEM_SLOWDOWN);
    if (has_tier(&plan->options.gpu))
        append_source(&sentence, profile, "GPU", GPU_CALL_US, GPU_LINK_MB_PER_S);
    append(&sentence,
           "assumed endurance %g drive writes a day, and prices of a GiB gpu=%g,dram=%g,"
           "pmem=%g,ssd=%g.",
           profile->values[SSD_DRIVE_WRITES_PER_DAY], profile->values[PRICE_GPU],
           profile->values[PRICE_DRAM], profile->values[PRICE_PMEM], profile->values[PRICE_SSD]);
    return sentence;
}

struct sentence report_outcome(const struct plan *plan)
{
    const struct point *best = &plan->best;
    struct sentence sentence = {{0}};
    append(&sentence, "%s It hits %s (%s once warm), at %s ids a second (%s).", plan->advice,
           percent_text(best->hit_rate).text, percent_text(best->warm_hit_rate).text,
           rate_text(best->ids_per_s).text, rate_text(best->warm_ids_per_s).text);
    if (!best->sizing.batch_fits)
        append(&sentence, " A whole batch does not fit its first tier, so declare no max_batch.");
    return sentence;
}

struct sentence report_purchase(const struct plan *plan)
{
    const struct point *best = &plan->best;
    struct sentence sentence = {{0}};
    if (best->gpu_bytes) append(&sentence, "%s of GPU memory, ", cli_bytes(best->gpu_bytes).text);
    append(&sentence, "%s of RAM", cli_bytes(best->ram_bytes).text);
    if (best->pmem_bytes) append(&sentence, ", %s of PMEM", cli_bytes(best->pmem_bytes).text);
    append(&sentence, " and %s of SSD, for %s.", cli_bytes(best->drive_bytes).text,
           amount_text(best->cost).text);
    if (best->drive_bytes > best->disk_bytes)
        append(
            &sentence, " The table needs %s; the rest is to endure %s TB a day at %s ids a second.",
            cli_bytes(best->disk_bytes).text, amount_text(best->written_bytes_per_day / 1e12).text,
            rate_text(point_wear_ids_per_s(plan, best)).text);
    if (!plan->options.run.trains)
        append(
            &sentence,
            " That is for a packed table, whose index takes %s, or %s if its keys are consecutive.",
            cli_bytes(best->index_bytes).text, cli_bytes(best->sizing.dense_index_bytes).text);
    else if (best->sizing.logged_rows < plan->table_rows)
        append(
            &sentence,
            " The table packs itself, and its index takes %s, or %s once it is packed for serving.",
            cli_bytes(best->index_bytes).text, cli_bytes(best->sizing.packed_index_bytes).text);
    return sentence;
}

struct sentence report_flags(const struct plan *plan)
{
    const struct point *best = &plan->best;
    struct sentence sentence = {{0}};
    if (best->gpu_bytes) append(&sentence, "--gpu %s ", size_text(best->gpu_bytes).text);
    append(&sentence, "--dram %s ", size_text(best->dram_bytes).text);
    if (best->pmem_bytes) append(&sentence, "--pmem %s ", size_text(best->pmem_bytes).text);
    if (best->pmem_bytes && plan->options.run.pmem_kind)
        append(&sentence, "--pmem-kind %s ", run_pmem_kinds[plan->options.run.pmem_kind]);
    append(&sentence, "--policy %s", cli_policy_name(best->policy));
    return sentence;
}

struct sentence report_python(const struct plan *plan)
{
    const struct point *best = &plan->best;
    struct sentence sentence = {"embtier.open(path, "};
    if (best->gpu_bytes) append(&sentence, "gpu=\"%s\", ", size_text(best->gpu_bytes).text);
    append(&sentence, "dram=\"%s\", ", size_text(best->dram_bytes).text);
    int kind = plan->options.run.pmem_kind;
    if (best->pmem_bytes)
        append(&sentence, "pmem=\"%s\", %s%s", size_text(best->pmem_bytes).text,
               kind == RUN_KMEM ? "" : "pmem_path=pmem_path, ",
               kind == EMBTIER_PMEM_LIBPMEM ? "pmem_kind=\"libpmem\", " : "");
    append(&sentence, "policy=\"%s\"", cli_policy_name(best->policy));
    append(&sentence, ", max_batch=%" PRIu64 ")",
           best->sizing.batch_fits ? plan->options.run.batch_ids : 0);
    return sentence;
}
