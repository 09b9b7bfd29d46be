/* Puts into words why a point was chosen, or why none was, and what is uncertain about it. Every
 * claim is read off the plan's points, and a remedy is offered only if it has not been tried. */
#include "number_text.h"
#include "plan.h"

#include <math.h>
#include <string.h>

enum { THIN_ROWS = 256 };
/* A cache is crowded if it has less than this for each table. */
enum { CROWDED_BYTES = 384 * 1024, CROWDED_ROWS = 256 };

/* Returns the words that ask for the tables' sizes, or NULL if they were all given. */
static const char *rows_remedy(const struct plan *plan)
{
    for (size_t t = 0; t < plan->options.run.table_count; t++)
        if (!plan_given_rows(plan, t))
            return plan->options.run.table_count > 1
                       ? "Give every table's rows in its description"
                       : "Give the table's real size with --table-rows";
    return NULL;
}

/* Returns whether the sizes were listed by hand, and stop short of caching every row. */
static bool can_list_larger(const struct plan *plan)
{
    uint64_t whole = plan_dram_for_all(plan, true);
    for (size_t i = 0; i < plan->size_count; i++)
        if (plan->points[i].dram_bytes + plan->points[i].pmem_bytes >= whole) return false;
    return plan->options.dram.count > 0;
}

static void append_targets(struct sentence *sentence, const struct plan_options *options)
{
    if (options->target_hit_rate)
        sentence_append(sentence, "a hit rate of %g%%%s", 100 * options->target_hit_rate,
                        options->target_ids_per_s ? " and " : "");
    if (options->target_ids_per_s)
        sentence_append(sentence, "%s ids a second",
                        rate_text((double)options->target_ids_per_s).text);
}

static void append_hit_rate_failure(struct sentence *advice, const struct plan *plan)
{
    /* It is rounded down, so that it is reachable as a target. */
    double best = floor(plan_utmost(plan, OUTLOOK_SEEN).hit_rate * 1000) / 1000;
    sentence_append(advice, " The best hit rate that the workload shows is %s.",
                    percent_text(best).text);
    if (can_list_larger(plan)) return;
    if (rows_remedy(plan))
        sentence_append(advice,
                        " The misses are of ids not seen before, and nothing says how many more "
                        "there are. %s.",
                        rows_remedy(plan));
    else
        sentence_append(advice, " Lower the target.");
}

static void append_speed_failure(struct sentence *advice, const struct plan *plan)
{
    const struct point *fastest = plan->points;
    double best = plan_utmost(plan, OUTLOOK_SEEN).ids_per_s;
    while (fastest->steady[OUTLOOK_SEEN].ids_per_s < best) fastest++;
    double miss_share = fmax(1 - best / point_ids_per_s_at(plan, fastest, 1), 0);
    sentence_append(advice, " The best is %s ids a second, with %s of its time spent on misses.",
                    rate_text(best).text, percent_text(miss_share).text);
    const double *values = plan->profile.values;
    if (miss_share < 0.5)
        sentence_append(advice, " The rest is the CPU's: try more threads, or larger batches.");
    else if (values[READ_REQUEST_NS] * values[SSD_READS_PER_S] >
             1e9 * profile_speedup(&plan->profile, plan->options.run.store.threads))
        sentence_append(advice, " The limit is how fast the threads issue reads, so a faster SSD "
                                "would not help. Try more threads, or larger batches.");
    else
        sentence_append(advice, " Plan for a faster SSD, in the machine's profile.");
    if (!plan->options.run.trains && !plan->options.gpu.bytes[plan->options.gpu.count - 1])
        sentence_append(advice, " Or add --serve, to spread the lookups over replicas.");
}

static void explain_failure(struct sentence *advice, const struct plan *plan)
{
    const struct plan_options *options = &plan->options;
    bool may_reach = false;
    for (size_t i = 0; i < plan_point_count(plan); i++)
        may_reach |= point_reaches(plan, &plan->points[i], OUTLOOK_HIGH);
    sentence_append(advice, may_reach ? "The workload does not show that any size here reaches "
                                      : "No size here reaches ");
    append_targets(advice, options);
    sentence_append(advice, may_reach ? ", though one may in a longer run." : ".");

    struct steady most = plan_utmost(plan, OUTLOOK_SEEN);
    if (most.hit_rate < plan->goal_hit_rate)
        append_hit_rate_failure(advice, plan);
    else if (most.ids_per_s < (double)options->target_ids_per_s)
        append_speed_failure(advice, plan);
    else
        sentence_append(advice, " Some reach each target, but none reaches both.");
    if (can_list_larger(plan)) sentence_append(advice, " List larger sizes, or leave --dram out.");
}

static void explain_choice(struct sentence *advice, const struct plan *plan)
{
    const struct plan_options *options = &plan->options;
    const char *among = options->dram.count ? " of these sizes" : "";
    if (!options->target_hit_rate && !options->target_ids_per_s) {
        sentence_append(advice,
                        "With no target given, this is the cheapest%s within a point of the best "
                        "hit rate. A target may be met with much less: give --target-hit-rate or "
                        "--target-ids-per-s.",
                        among);
        return;
    }
    sentence_append(advice, "This is the cheapest%s that %s ", among,
                    plan->outlook == OUTLOOK_LOW ? "reaches" : "reached");
    append_targets(advice, options);
    sentence_append(advice, plan->outlook == OUTLOOK_LOW
                                ? " in the steady state."
                                : " in the workload's second half. No size here is sure to keep "
                                  "that up, since the low end of its range is below the target.");
}

static void append_ranges(struct sentence *text, const struct plan *plan)
{
    double price = plan->best.steady[plan->outlook].price;
    sentence_append(text, "So the cache that you need is between %s and %s",
                    cli_bytes(plan->least.dram_bytes).text, cli_bytes(plan->best.dram_bytes).text);
    if (strcmp(amount_text(plan->least_price).text, amount_text(price).text) == 0)
        sentence_append(text, ", at about the same price. ");
    else
        sentence_append(text, ", and the price between %s and %s %s. ",
                        amount_text(plan->least_price).text, amount_text(price).text,
                        plan->options.currency);
}

static void warn_if_short(struct plan *plan)
{
    if (!plan->wanted_ids) return;
    const struct sample *sample = &plan->sample;
    uint64_t times = plan->wanted_ids / sample->total.ids;
    struct sentence text = {{0}};
    sentence_append(&text,
                    "The workload is too short to show the steady state of a large cache: at its "
                    "end, %.0f%% of a batch's ids are still new. ",
                    100 * plan_last_first_rate(plan));
    if (plan->has_best && plan->least.dram_bytes < plan->best.dram_bytes)
        append_ranges(&text, plan);
    sentence_append(&text, "About %s times as many ids (%s) should halve the range of hit rates.",
                    cli_count(times).text, rate_text((double)plan->wanted_ids).text);
    if (!plan->options.run.trace.path)
        sentence_append(&text, " That is %s batches.",
                        cli_count(times * sample->total.batches).text);
    if (rows_remedy(plan))
        sentence_append(&text, " %s: the plan counts only the rows that the trace names.",
                        rows_remedy(plan));
    plan_warn(plan, "short", "%s", text.text);
}

static bool is_thin(const struct point *point)
{
    return point->one_in > 1 && point_fewest_rows(point) < THIN_ROWS * point->one_in;
}

static void warn_if_thin(struct plan *plan)
{
    const struct point *largest = plan->has_best && is_thin(&plan->best) ? &plan->best : NULL;
    for (const struct point *point = plan->points; point < plan->points + plan->size_count; point++)
        if (is_thin(point) && (!largest || point_fewest_rows(point) > point_fewest_rows(largest)))
            largest = point;
    if (largest)
        plan_warn(plan, "thin",
                  "The sample has one key in %s, which is too few for a tier of %s rows or less: "
                  "its hit rate may be off by several points. Plan such sizes on a part of the "
                  "workload.",
                  cli_count(largest->one_in).text, cli_count(point_fewest_rows(largest)).text);
}

/* A store moves memory between tables by whole pages, and the simulation has finer ones. */
static void warn_if_crowded(struct plan *plan)
{
    size_t tables = 0;
    double widest_rows = INFINITY; /* What the whole cache holds of the widest table. */
    for (size_t t = 0; plan->has_best && t < plan->options.run.table_count; t++) {
        const embtier_sizing *sizing = &plan->best.tables[t].sizing;
        if (plan->tables[t].ids == 0) continue;
        tables++;
        widest_rows = fmin(widest_rows, (double)(sizing->dram_rows + sizing->pmem_rows));
    }
    uint64_t bytes = plan->best.dram_bytes + plan->best.pmem_bytes;
    if (tables > 1 &&
        (bytes < tables * CROWDED_BYTES || widest_rows < (double)tables * CROWDED_ROWS))
        plan_warn(plan, "crowded",
                  "A cache of %s leaves each of the %zu tables only a few pages, so one table's "
                  "hit rate may be off by several points. Check it with --verify.",
                  cli_bytes(bytes).text, tables);
}

void plan_explain(struct plan *plan)
{
    if (plan->has_best)
        explain_choice(&plan->advice, plan);
    else
        explain_failure(&plan->advice, plan);
    warn_if_crowded(plan);
    warn_if_short(plan);
    warn_if_thin(plan);
}
