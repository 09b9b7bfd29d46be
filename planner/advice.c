/* Chooses the sizes to simulate, and searches among them for the one to recommend. */
#include "number_text.h"
#include "plan.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

#define MAX_HOST_BYTES (4000 * GIB)

/* With no target, the recommendation may be this far below the best hit rate. */
#define TOLERATED_HIT_RATE 0.01
/* Hit rates that differ by less than this are a tie, which the earlier policy wins. */
#define SAME_HIT_RATE 0.002

enum { FINENESS = 16, THIN_ROWS = 256 };

/* Rounds bytes up to a power of two that is a valid DRAM size with that much PMEM: at least 1/256
 * of the PMEM, and within MAX_HOST_BYTES in total. */
static uint64_t round_up_dram(uint64_t bytes, uint64_t pmem_bytes)
{
    uint64_t rounded = MIB;
    while (rounded < MAX(bytes, pmem_bytes / 256) && 2 * rounded + pmem_bytes <= MAX_HOST_BYTES)
        rounded *= 2;
    return rounded;
}

/* Lists powers of two, up to one that caches every id of the workload. Training also tries a size
 * that caches the whole table, because that ends evictions and their wear on the SSD. */
static void default_dram_sizes(const struct plan *plan, struct size_list *dram)
{
    uint64_t top = round_up_dram(plan_dram_for_all(plan, false), 0);
    uint64_t whole =
        plan->options.run.trains ? round_up_dram(plan_dram_for_all(plan, true), 0) : top;
    for (uint64_t bytes = MAX(top >> (MAX_DEFAULT_SIZES - 1 - (whole > top)), MIB); bytes <= top;
         bytes *= 2)
        dram->bytes[dram->count++] = bytes;
    if (whole > top) dram->bytes[dram->count++] = whole;
}

void plan_list_points(struct plan *plan)
{
    const struct plan_options *options = &plan->options;
    struct size_list dram = options->dram;
    if (dram.count == 0) default_dram_sizes(plan, &dram);
    plan->size_count = options->gpu.count * options->pmem.count * dram.count;
    plan->points = cli_allocate(plan_point_count(plan), sizeof *plan->points);
    for (size_t i = 0; i < plan_point_count(plan); i++) {
        struct point *point = &plan->points[i];
        size_t size = i % plan->size_count, line = size / dram.count, step = size % dram.count;
        point->policy = (embtier_policy)(options->first_policy + i / plan->size_count);
        point->gpu_bytes = options->gpu.bytes[line / options->pmem.count];
        point->pmem_bytes = options->pmem.bytes[line % options->pmem.count];
        point->dram_bytes = dram.bytes[step];
        /* A large PMEM needs more DRAM, so the default sizes start higher. */
        if (options->dram.count == 0)
            point->dram_bytes = round_up_dram(
                MAX(point->dram_bytes, step ? 2 * point[-1].dram_bytes : 0), point->pmem_bytes);
    }
}

struct goal {
    double hit_rate, ids_per_s;
};

static bool reaches(const struct point *point, struct goal goal)
{
    return point->hit_rate >= goal.hit_rate && point->ids_per_s >= goal.ids_per_s;
}

static uint64_t all_bytes(const struct point *point)
{
    return point->gpu_bytes + point->dram_bytes + point->pmem_bytes;
}

static bool is_better(const struct point *point, const struct point *other)
{
    if (fabs(point->cost - other->cost) > 0.001 * other->cost) return point->cost < other->cost;
    if (all_bytes(point) != all_bytes(other)) return all_bytes(point) < all_bytes(other);
    return point->hit_rate > other->hit_rate + SAME_HIT_RATE;
}

static void consider(struct plan *plan, const struct point *point, struct goal goal)
{
    if (!reaches(point, goal) || (plan->has_best && !is_better(point, &plan->best))) return;
    plan->best = *point;
    plan->has_best = true;
}

/* A bisection range, from a DRAM size that is too small or too expensive to the best point so
 * far. */
struct range {
    uint64_t low;
    struct point best;
};

/* Finds the range below a line's best point. A line is the points that differ only in DRAM size.
 * Returns false if none of them reaches the goal. */
static bool range_of_line(const struct point *line, size_t steps, struct goal goal,
                          struct range *range_out)
{
    const struct point *best = NULL;
    for (const struct point *point = line; point < line + steps; point++)
        if (reaches(point, goal) && (!best || is_better(point, best))) best = point;
    if (!best) return false;
    uint64_t min = round_up_dram(0, best->pmem_bytes);
    *range_out = (struct range){best > line ? best[-1].dram_bytes : min / 2, *best};
    return true;
}

/* Returns the range's midpoint: geometric while the range is wide, and arithmetic after that. */
static struct point trial_in(const struct range *range)
{
    const struct point *best = &range->best;
    int doublings = ilogb((double)best->dram_bytes / (double)range->low);
    return (struct point){.gpu_bytes = best->gpu_bytes,
                          .dram_bytes = doublings > 1 ? range->low << doublings / 2
                                                      : (range->low + best->dram_bytes) / 2,
                          .pmem_bytes = best->pmem_bytes,
                          .policy = best->policy};
}

/* Bisects below the best point of each line, to find a cheaper size between the listed ones. */
static int refine(struct plan *plan, struct goal goal)
{
    size_t steps = plan_dram_count(plan);
    size_t line_count = plan_point_count(plan) / steps, count = 0;
    struct point *trials = cli_allocate(line_count, sizeof *trials);
    struct range *ranges = cli_allocate(line_count, sizeof *ranges);
    int status = CLI_OK;
    for (size_t line = 0; line < line_count; line++)
        count += range_of_line(&plan->points[line * steps], steps, goal, &ranges[count]);
    while (count > 0 && status == CLI_OK) {
        size_t open = 0;
        for (size_t i = 0; i < count; i++) {
            uint64_t low = ranges[i].low, high = ranges[i].best.dram_bytes;
            if (high - low <= MAX(MIB, low / FINENESS)) continue;
            trials[open] = trial_in(&ranges[i]);
            /* A size below the minimum only bounds the range, and cannot be simulated. */
            if (trials[open].dram_bytes >= round_up_dram(0, trials[open].pmem_bytes))
                ranges[open++] = ranges[i];
        }
        count = open;
        status = plan_evaluate(plan, trials, count);
        for (size_t i = 0; i < count && status == CLI_OK; i++) {
            consider(plan, &trials[i], goal);
            if (reaches(&trials[i], goal) && is_better(&trials[i], &ranges[i].best))
                ranges[i].best = trials[i];
            else
                ranges[i].low = trials[i].dram_bytes;
        }
    }
    free(ranges);
    free(trials);
    return status;
}

static const char *speed_remedy(const struct plan *plan, const struct point *fastest, bool can_grow)
{
    const double *values = plan->profile.values;
    if (fastest->ssd_time_share < 0.5)
        return "The rest is the CPU's: try more --threads, a larger --batch, or --gpu.";
    if (values[READ_REQUEST_NS] * values[SSD_READS_PER_S] > 1e9)
        return "The limit is how fast one caller issues reads (cpu_read_request_ns), so a faster "
               "SSD would not help. Call from several threads, or cache more of a longer workload.";
    return can_grow ? "List larger sizes, or plan for a faster SSD with --profile."
                    : "Those reads are of ids that come for the first time, which no cache saves. "
                      "Plan for a faster SSD with --profile, or use more ids.";
}

/* Rounds down, so that the printed value is reachable as a target. */
static struct cli_number percent_floor_text(double hit_rate)
{
    return percent_text(floor(hit_rate * 1000) / 1000);
}

static void explain_failure(struct plan *plan, struct goal goal,
                            const struct point *highest_hit_rate, const struct point *fastest)
{
    double max_hit_rate = 1 - plan->sample.total.first_uses / (double)plan->sample.total.uses;
    bool can_grow = fastest->hit_rate < max_hit_rate - SAME_HIT_RATE;
    char *advice = plan->advice;
    if (goal.hit_rate > max_hit_rate)
        snprintf(advice, SENTENCE_BYTES,
                 "No size reaches a hit rate of %s: %s of the lookups are an id's first, which "
                 "misses in any cache, so the most is %s. Lower the target, or use more ids.",
                 percent_text(goal.hit_rate).text, percent_text(1 - max_hit_rate).text,
                 percent_floor_text(max_hit_rate).text);
    else if (goal.hit_rate > highest_hit_rate->hit_rate)
        snprintf(advice, SENTENCE_BYTES,
                 "None of these sizes reaches a hit rate of %s; the best is %s. %s of DRAM holds "
                 "every id, and gives %s. List larger sizes, or leave --dram out.",
                 percent_text(goal.hit_rate).text,
                 percent_floor_text(highest_hit_rate->hit_rate).text,
                 cli_bytes(MIN(plan_dram_for_all(plan, false), MAX_HOST_BYTES)).text,
                 percent_floor_text(max_hit_rate).text);
    else if (goal.ids_per_s <= fastest->ids_per_s)
        snprintf(advice, SENTENCE_BYTES,
                 "Some of these sizes reach each target, but none reaches both. List larger "
                 "sizes, or leave --dram out.");
    else
        snprintf(advice, SENTENCE_BYTES,
                 "No size here reaches %s ids a second; the best is %s, with %s of its time "
                 "spent on the SSD. %s",
                 rate_text(goal.ids_per_s).text, rate_text(fastest->ids_per_s).text,
                 percent_text(fastest->ssd_time_share).text, speed_remedy(plan, fastest, can_grow));
}

static void explain_choice(struct plan *plan, struct goal goal)
{
    const struct plan_options *options = &plan->options;
    const char *among = options->dram.count ? " of these sizes" : "";
    char hit_rate[64] = "", speed[64] = "";
    if (options->target_hit_rate)
        snprintf(hit_rate, sizeof hit_rate, "a hit rate of %s%s", percent_text(goal.hit_rate).text,
                 options->target_ids_per_s ? " and " : "");
    if (options->target_ids_per_s)
        snprintf(speed, sizeof speed, "%s ids a second", rate_text(goal.ids_per_s).text);
    if (*hit_rate || *speed)
        snprintf(plan->advice, SENTENCE_BYTES, "This is the cheapest%s that reaches %s%s.", among,
                 hit_rate, speed);
    else
        snprintf(
            plan->advice, SENTENCE_BYTES,
            "With no target given, this is the cheapest%s within a point of the best hit rate.",
            among);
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

int plan_advise(struct plan *plan)
{
    const struct point *points = plan->points, *end = points + plan_point_count(plan);
    const struct point *highest_hit_rate = points, *fastest = points;
    for (const struct point *point = points; point < end; point++) {
        if (point->hit_rate > highest_hit_rate->hit_rate) highest_hit_rate = point;
        if (point->ids_per_s > fastest->ids_per_s) fastest = point;
    }
    struct goal goal = {plan->options.target_hit_rate, (double)plan->options.target_ids_per_s};
    if (goal.hit_rate == 0 && goal.ids_per_s == 0)
        goal.hit_rate = highest_hit_rate->hit_rate - TOLERATED_HIT_RATE;
    for (const struct point *point = points; point < end; point++) consider(plan, point, goal);
    int status = plan->has_best && plan->options.dram.count == 0 ? refine(plan, goal) : CLI_OK;
    warn_if_thin(plan);
    if (plan->has_best)
        explain_choice(plan, goal);
    else
        explain_failure(plan, goal, highest_hit_rate, fastest);
    return status;
}
