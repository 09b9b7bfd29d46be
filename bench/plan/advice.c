/* Which sizes to try, and which of them to recommend. */
#include "plan.h"
#include "words.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

#define MIB (UINT64_C(1) << 20)
#define MAX_HOST_BYTES (UINT64_C(4000) << 30)

/* With no target, the recommendation may be this far below the best hit rate. */
#define TOLERATED_HIT_RATE 0.01
/* Policies that differ by less are taken to tie, and the first wins. */
#define SAME_HIT_RATE 0.002

enum { HALVINGS = 4, THIN_ROWS = 256 };

/* The DRAM that caches every id of the workload, or the most that a store takes. */
static uint64_t dram_for_all(const struct plan *plan)
{
    embtier_optimizer optimizer;
    embtier_table_options table = run_table_options(&plan->options.run, &optimizer);
    embtier_store_options store = point_store_options(plan, &(struct point){.dram_bytes = MIB});
    /* Shards do not fill evenly. */
    double rows = (double)plan->distinct_ids + 16 * sqrt((double)plan->distinct_ids);
    uint64_t bytes;
    return embtier_dram_for_rows(&store, &table, (uint64_t)rows, &bytes) == EMBTIER_OK
               ? bytes
               : MAX_HOST_BYTES;
}

/* Powers of two, up to one that holds everything; but none too small to go with the PMEM. */
static void make_ladder(const struct plan *plan, struct size_list *dram)
{
    uint64_t top = MIB, all = dram_for_all(plan), pmem = 0;
    for (size_t p = 0; p < plan->options.pmem.count; p++)
        pmem = MAX(pmem, plan->options.pmem.bytes[p]);
    uint64_t least = MAX(MIB, pmem / 256);
    while (top < MAX(all, least) && 2 * top + pmem <= MAX_HOST_BYTES) top *= 2;
    for (uint64_t bytes = top >> (MAX_LADDER_SIZES - 1); bytes <= top; bytes *= 2)
        if (bytes >= MIN(least, top)) dram->bytes[dram->count++] = bytes;
}

int plan_list_points(struct plan *plan)
{
    const struct plan_options *options = &plan->options;
    struct size_list dram = options->dram;
    if (dram.count == 0) make_ladder(plan, &dram);
    plan->size_count = options->gpu.count * options->pmem.count * dram.count;
    /* NOLINTNEXTLINE(clang-analyzer-optin.portability.UnixAPI): no list is empty. */
    plan->points = calloc(plan_point_count(plan), sizeof *plan->points);
    if (!plan->points) return cli_fail("out of memory");
    for (size_t i = 0; i < plan_point_count(plan); i++) {
        size_t size = i % plan->size_count, line = size / dram.count;
        plan->points[i].policy = (embtier_policy)(options->first_policy + i / plan->size_count);
        plan->points[i].gpu_bytes = options->gpu.bytes[line / options->pmem.count];
        plan->points[i].pmem_bytes = options->pmem.bytes[line % options->pmem.count];
        plan->points[i].dram_bytes = dram.bytes[size % dram.count];
    }
    return CLI_OK;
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

/* A line is the points of the ladder for one policy, GPU and PMEM. On each, search between the
 * first that reaches the goal and the one before. */
static int refine(struct plan *plan, struct goal goal)
{
    size_t steps = plan_dram_count(plan);
    size_t line_count = plan_point_count(plan) / steps, count = 0;
    struct point *trials = calloc(line_count, sizeof *trials);
    struct range {
        const struct point *point;
        uint64_t low, high;
    } ranges[MAX_SIZES * POLICY_COUNT];
    for (size_t line = 0; line < line_count; line++) {
        const struct point *first = &plan->points[line * steps], *point = first;
        while (point < first + steps && !reaches(point, goal)) point++;
        if (point > first && point < first + steps)
            ranges[count++] = (struct range){point, point[-1].dram_bytes, point->dram_bytes};
    }
    int status = trials ? CLI_OK : cli_fail("out of memory");
    for (int halving = 0; trials && halving < HALVINGS && status == CLI_OK; halving++) {
        size_t open = 0;
        for (size_t i = 0; i < count; i++)
            if (ranges[i].high - ranges[i].low > MIB) ranges[open++] = ranges[i];
        count = open;
        for (size_t i = 0; i < count; i++)
            trials[i] = (struct point){.gpu_bytes = ranges[i].point->gpu_bytes,
                                       .dram_bytes = (ranges[i].low + ranges[i].high) / 2,
                                       .pmem_bytes = ranges[i].point->pmem_bytes,
                                       .policy = ranges[i].point->policy};
        status = plan_evaluate(plan, trials, count);
        for (size_t i = 0; i < count && status == CLI_OK; i++) {
            consider(plan, &trials[i], goal);
            *(reaches(&trials[i], goal) ? &ranges[i].high : &ranges[i].low) = trials[i].dram_bytes;
        }
    }
    free(trials);
    return status;
}

static void explain_failure(struct plan *plan, struct goal goal, const struct point *surest,
                            const struct point *fastest)
{
    double most_hit_rate = 1 - plan->sample.total.first_uses / (double)plan->sample.total.uses;
    bool can_grow = fastest->hit_rate < most_hit_rate - SAME_HIT_RATE;
    char *advice = plan->advice;
    if (goal.hit_rate > most_hit_rate)
        snprintf(advice, SENTENCE_BYTES,
                 "No size reaches a hit rate of %s: %s of the lookups are an id's first, which "
                 "misses in any cache, so the most is %s. Lower the target, or use more ids.",
                 words_percent(goal.hit_rate).text, words_percent(1 - most_hit_rate).text,
                 words_percent(most_hit_rate).text);
    else if (goal.hit_rate > surest->hit_rate)
        snprintf(advice, SENTENCE_BYTES,
                 "None of these sizes reaches a hit rate of %s; the best is %s. %s of DRAM holds "
                 "every id, and gives %s. List larger sizes, or leave --dram out.",
                 words_percent(goal.hit_rate).text, words_percent(surest->hit_rate).text,
                 cli_bytes(dram_for_all(plan)).text, words_percent(most_hit_rate).text);
    else if (goal.ids_per_s <= fastest->ids_per_s)
        snprintf(advice, SENTENCE_BYTES,
                 "Some of these sizes reach each target, but none reaches both. List larger "
                 "sizes, or leave --dram out.");
    else
        snprintf(advice, SENTENCE_BYTES,
                 "No size here reaches %s ids a second; the best is %s, with %s of its time "
                 "spent on the SSD. %s",
                 words_rate(goal.ids_per_s).text, words_rate(fastest->ids_per_s).text,
                 words_percent(fastest->ssd_time_share).text,
                 fastest->ssd_time_share < 0.5
                     ? "The rest is the CPU's: try more --threads, a larger --batch, or --gpu."
                 : can_grow ? "List larger sizes, or plan for a faster SSD with --profile."
                            : "Those reads are of ids that come for the first time, which no cache "
                              "saves. Plan for a faster SSD with --profile, or use more ids.");
}

static void explain_choice(struct plan *plan, struct goal goal)
{
    const struct plan_options *options = &plan->options;
    char hit_rate[64] = "", speed[64] = "";
    if (options->target_hit_rate)
        snprintf(hit_rate, sizeof hit_rate, "a hit rate of %s%s", words_percent(goal.hit_rate).text,
                 options->target_ids_per_s ? " and " : "");
    if (options->target_ids_per_s)
        snprintf(speed, sizeof speed, "%s ids a second", words_rate(goal.ids_per_s).text);
    if (*hit_rate || *speed)
        snprintf(plan->advice, SENTENCE_BYTES, "This is the cheapest that reaches %s%s.", hit_rate,
                 speed);
    else
        snprintf(plan->advice, SENTENCE_BYTES,
                 "With no target given, this is the cheapest within a point of the best hit rate.");
}

static void warn_if_thin(struct plan *plan)
{
    const struct point *largest = NULL;
    for (const struct point *point = plan->points; point < plan->points + plan->size_count; point++)
        if (point->one_in > 1 && point_fewest_rows(point) < THIN_ROWS * point->one_in &&
            (!largest || point_fewest_rows(point) > point_fewest_rows(largest)))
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
    const struct point *surest = points, *fastest = points;
    for (const struct point *point = points; point < end; point++) {
        if (point->hit_rate > surest->hit_rate) surest = point;
        if (point->ids_per_s > fastest->ids_per_s) fastest = point;
    }
    struct goal goal = {plan->options.target_hit_rate, (double)plan->options.target_ids_per_s};
    if (goal.hit_rate == 0 && goal.ids_per_s == 0)
        goal.hit_rate = surest->hit_rate - TOLERATED_HIT_RATE;
    for (const struct point *point = points; point < end; point++) consider(plan, point, goal);
    warn_if_thin(plan);
    if (!plan->has_best) {
        explain_failure(plan, goal, surest, fastest);
        return CLI_OK;
    }
    explain_choice(plan, goal);
    return plan->options.dram.count ? CLI_OK : refine(plan, goal);
}
